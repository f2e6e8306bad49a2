"""`tracereel inspect`."""

import dataclasses
import json
from typing import Any

from simulator.paths import expanded
from simulator.trace.audit import Finding, audit, require_sound, violations
from simulator.trace.quantities import counted
from simulator.trace.reader import without_collection
from simulator.trace.trace import Run, Trace
from tracereel.cli.options import AsJson, OtherTrace, TraceInput
from tracereel.cli.reports.comparison import report_comparison
from tracereel.cli.reports.dataloader import ledger_figures, print_ledgers
from tracereel.cli.reports.offload import offload_figures, print_offload
from tracereel.cli.reports.paging import paging_figures, print_paging
from tracereel.cli.reports.pipeline import pipeline_figures, print_pipeline
from tracereel.cli.terminal import read_with_warnings, say

_MOST_FINDINGS = 10
_REPORTS = {
    "offload": (offload_figures, print_offload),
    "dataloader": (ledger_figures, print_ledgers),
    "pipeline": (pipeline_figures, print_pipeline),
    "paging": (paging_figures, print_paging),
}


def inspect(
    trace: TraceInput,
    other: OtherTrace = None,
    as_json: AsJson = False,
) -> None:
    """Summarise a trace and audit its physics, or compare two."""
    if other is None:
        with without_collection():
            report(read_with_warnings(trace), as_json)
        return
    traces = read_with_warnings(trace), read_with_warnings(other)
    for each in traces:
        require_sound(each.name, audit(each.run()))
    report_comparison(traces[0].run(), traces[1].run(), as_json)


def report_file(path: str) -> None:
    """Reports on a trace that was just written, unless it went to a pipe or a device."""
    if expanded(path).is_file():
        report(read_with_warnings(path))
        say(f"Trace written to {path}")


def report(trace: Trace, as_json: bool = False) -> None:
    findings = {run: audit(run) for run in trace.runs}
    if as_json:
        print(json.dumps({"status": trace.status, "runs": [_figures(*item) for item in findings.items()]}, indent=2))
    elif not findings:
        say(f"{trace.name} holds no run.")
    else:
        for run, found in findings.items():
            say("")
            if len(findings) > 1:
                say(f"Run {run.id}", "bold underline")
            if run.kind in _REPORTS:
                _REPORTS[run.kind][1](run)
            else:
                say(f"This tracereel has no summary for a run of kind {run.kind!r}.")
            _print_audit(run, found)
    require_sound(trace.name, (finding for found in findings.values() for finding in found))


def _figures(run: Run, findings: list[Finding]) -> dict[str, Any]:
    return {
        "id": run.id,
        "kind": run.kind,
        "engine": run.engine,
        "settings": run.settings,
        **(_REPORTS[run.kind][0](run) if run.kind in _REPORTS else {}),
        "audit": {"passed": not violations(findings), "findings": [dataclasses.asdict(f) for f in findings]},
    }


def _print_audit(run: Run, findings: list[Finding]) -> None:
    if broken := violations(findings):
        say(f"Audit failed: {counted(len(broken), 'violation')}.", "bold red")
    else:
        say(f"Audit passed: {counted(len(run.events), 'event')}.", "green")
    for finding in sorted(findings, key=lambda finding: not finding.breaks_trace)[:_MOST_FINDINGS]:
        say(f"  {finding}")
    if len(findings) > _MOST_FINDINGS:
        say(f"  and {len(findings) - _MOST_FINDINGS:,} more; --json lists them all.")
