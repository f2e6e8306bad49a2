"""A paged table's summary, as text and as JSON."""

from typing import Any

from simulator.trace.quantities import counted, format_bytes, format_fine_share
from simulator.trace.replay import final_state
from simulator.trace.summary import run_conditions
from simulator.trace.trace import Run
from tracereel.cli.terminal import say


def paging_figures(run: Run) -> dict[str, Any]:
    pages = final_state(run).pages
    return {
        "matrices": {
            name: {"tier": m.tier, "rows": m.rows, "row_bytes": m.row_bytes} for name, m in pages.matrices.items()
        },
        "steps": pages.steps,
        "share_touched_per_step": pages.share_touched,
        "bytes_copied": pages.bytes_in,
        "bytes_written_back": pages.bytes_out,
        "peak_gpu_bytes": pages.peak,
    }


def print_paging(run: Run) -> None:
    pages = final_state(run).pages
    say(" · ".join([run.setting("model", str) or "table", *run_conditions(run)]), "bold")
    for matrix in pages.matrices.values():
        title = "Table" if matrix is pages.table else "State"
        whose = f" ({matrix.owner})" * bool(matrix.owner)
        say(
            f"{title:11}{format_bytes(matrix.rows * matrix.row_bytes)} on {matrix.tier}: {counted(matrix.rows, 'row')} "
            f"of {format_bytes(matrix.row_bytes)}{whose}"
        )
    if pages.steps:
        say(f"Steps      {pages.steps:,}, each touching {format_fine_share(pages.share_touched)} of the rows")
        say(
            f"Copied     {format_bytes(pages.bytes_in / pages.steps)} per step to the GPU, "
            f"{format_bytes(pages.bytes_out / pages.steps)} back"
        )
        say(f"Peak       {format_bytes(pages.peak)} of rows and state on the GPU, of {format_bytes(pages.total)}")
