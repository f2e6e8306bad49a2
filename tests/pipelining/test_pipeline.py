import json
import multiprocessing
from functools import partial
from itertools import combinations, pairwise

import pytest
import torch

import tracereel
from simulator.pipelining.placement import cut, place
from simulator.ranks.launcher import launch
from simulator.trace.audit import audit, violations
from simulator.trace.events import Receive, Send, Stage, Work
from simulator.trace.schedule import Chart, retimed
from tests.commands import assert_bad_input
from tests.models import GPT2, SMOLLM2, edit_config, hub_folder, llama_config, save_model
from tests.pipelining.stacks import (
    die_in_the_second_step,
    load_layers_with_closures,
    load_layers_with_their_own_code,
    match_the_unsplit_model,
    train_through_a_spectrum,
    work_in_place_and_change_shape,
)


def size_of(layers):
    return sum({key: size for layer in layers for key, size in layer.items()}.values())


def test_no_placement_has_a_smaller_largest_stage():
    generator = torch.Generator().manual_seed(0)
    for count, stages in [(n, p) for n in range(1, 9) for p in range(1, n + 1)] * 5:
        sizes, keys = (
            torch.randint(1, 50, (9,), generator=generator).tolist(),
            torch.randint(9, (count, 2), generator=generator).tolist(),
        )
        layers = [{key: sizes[key] for key in pair} for pair in keys]
        spans = place(layers, stages)
        best = min(
            max(size_of(layers[a:b]) for a, b in pairwise((0, *edges, count)))
            for edges in combinations(range(1, count), stages - 1)
        )
        assert [index for span in spans for index in span] == list(range(count))
        assert (len(spans), max(size_of(layers[span.start : span.stop]) for span in spans)) == (stages, best)


def test_every_row_is_in_one_micro_batch():
    assert (cut(10, "gpipe", 2, 4), cut(30, "1f1b", 4, None), cut(5, "1f1b", 4, None)) == (
        [3, 3, 2, 2],
        [2] * 15,
        [1] * 5,
    )


def test_outputs_and_gradients_match_through_structures_ties_frozen_layers_and_uneven_batches(tmp_path):
    assert launch(partial(match_the_unsplit_model, tmp_path), 3) == [True] * 3


def test_gradients_flow_back_through_complex_tensors():
    assert launch(train_through_a_spectrum, 2) == [True] * 2


@pytest.mark.gpu
def test_on_gpus_outputs_and_gradients_match(tmp_path):
    if torch.cuda.device_count() < 3:
        pytest.skip("needs three GPUs")
    assert launch(partial(match_the_unsplit_model, tmp_path), 3, range(3)) == [True] * 3


def test_the_known_case_falls_by_dependency_depth(recording):
    run = tracereel.read(recording("known_case")).run()
    depths = {}
    for work in retimed(run.select(Work), 4, lambda work: 1):
        depths.setdefault(work.t, set()).add((work.rank, work.microbatch))
    assert list(depths.values()) == [{(0, 0)}, {(1, 0), (0, 1)}, {(2, 0), (1, 1)}, {(3, 0), (2, 1)}, {(3, 1)}]
    assert [stage.layers for stage in sorted(run.select(Stage), key=lambda s: s.rank)] == [
        ["0"],
        ["1", "2", "3"],
        ["4", "5"],
        ["6", "7"],
    ]
    assert [event.bytes for event in (*run.select(Send), *run.select(Receive))] == [16 * 40 * 256 * 4] * 12
    assert len(run.select(Work)) == 8


def test_each_schedule_holds_what_it_should_and_unit_times_give_the_textbook_bubble(recording):
    for name, counts in (("gpipe", [8] * 4), ("1f1b", [4, 3, 2, 1])):
        chart = Chart(tracereel.read(recording(name)).run())
        assert [chart.final.peak_count[stage] for stage in range(4)] == counts
        # Each of a middle stage's two layers keeps its input and its tanh, and one's tanh is the other's input.
        assert chart.final.peak_bytes[1] == counts[1] * 3 * (2 * 40 * 256 * 4)
        assert 1 - 16 / max(work.end for work in retimed(chart.works, 4, lambda work: 1)) == pytest.approx(
            chart.textbook_bubble
        )


@pytest.mark.parametrize(
    ("event_type", "phase", "change", "rule"),
    [
        ("work", "forward", lambda line: {"dur": 10**9}, "input"),
        ("work", "backward", lambda line: {"microbatch": 0}, "declared-twice"),
        ("receive", "forward", lambda line: {"dur": line["dur"] + 1}, "input"),
        ("send", "backward", lambda line: {"t": line["t"] + 10**9}, "input"),
        ("work", "forward", lambda line: {"t": line["t"] - 10**5, "dur": 10**9}, "input"),
    ],
)
def test_the_audit_finds_work_that_cannot_have_happened(recording, tmp_path, event_type, phase, change, rule):
    lines = [json.loads(line) for line in recording("gpipe").read_text().splitlines()]
    victim = next(
        e
        for e in lines
        if (e.get("type"), e.get("phase"), e.get("rank"), e.get("microbatch")) == (event_type, phase, 1, 2)
    )
    victim.update(change(victim))
    (tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rules = {finding.rule for finding in violations(audit(tracereel.read(tmp_path / "run.jsonl").run()))}
    assert rule in rules
    assert ("busy" in rules) == (victim.get("dur") == 10**9)


def test_a_shape_that_changes_between_micro_batches_is_refused():
    with pytest.raises(tracereel.TracereelError, match="same shapes"):
        launch(work_in_place_and_change_shape, 2)


def test_a_closure_gets_the_checkpoints_weight_or_is_refused(tmp_path):
    assert launch(partial(load_layers_with_closures, tmp_path), 1) == [True]


def test_a_layers_own_loading_code_is_followed(tmp_path):
    assert launch(partial(load_layers_with_their_own_code, tmp_path), 1) == [[True, True]]


def test_a_stage_that_dies_ends_the_run_cleanly(tmp_path):
    with pytest.raises(tracereel.TracereelError, match="Rank 1 exited with status 9"):
        launch(die_in_the_second_step, 3, trace=tmp_path / "run.jsonl")
    run = tracereel.read(tmp_path / "run.jsonl").run()
    assert (multiprocessing.active_children(), audit(run), Chart(run).cut.step) == ([], [], 0)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("toy", ["--stages", 2, "--microbatches", 3]),
        pytest.param(GPT2, ["--stages", 3, "--schedule", "gpipe", "--microbatches", 2], marks=pytest.mark.slow),
        pytest.param(SMOLLM2, ["--stages", 2, "--microbatches", 3], marks=pytest.mark.slow),
        pytest.param(SMOLLM2, ["--stages", 2, "--schedule", "forward", "--microbatches", 2], marks=pytest.mark.slow),
    ],
)
def test_the_command_checks_real_models(cli, tmp_path, model, options):
    result = cli(
        "pipeline",
        model if model == "toy" else hub_folder(model),
        *options,
        "--rows",
        5,
        "--length",
        8,
        "--steps",
        1,
        "--check",
        "--live",
        "-o",
        tmp_path / "run.jsonl",
    )
    assert "Check passed: the logits" in result.stdout, result.stderr
    assert all(words in result.stdout for words in ("Trainable", "passes done", "Audit passed"))
    stages = tracereel.read(tmp_path / "run.jsonl").run().select(Stage)
    assert sorted(name for stage in stages for name in stage.shared) == ["embed", "head"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--stages", 11], "there are 10"),
        (["--stages", 4, "--microbatches", 3], "at least 4 micro-batches"),
        (["--stages", 2, "--microbatches", 5, "--rows", 4], "cannot fill"),
        (["--stages", 2, "--placement", "3,3"], "does not put 10 layers"),
        (["--stages", 2, "--placement", "a"], "Cannot read"),
        (["--stages", 2, "--schedule", "zigzag"], "gpipe"),
        (["--stages", 2, "--length", 2000], "1024"),
    ],
)
def test_what_cannot_work_is_refused_before_any_process_starts(cli, monkeypatch, options, words):
    monkeypatch.setattr("simulator.ranks.launcher.launch", lambda *_, **__: pytest.fail("a process was started"))
    assert_bad_input(cli("pipeline", "toy", *options), words)


@pytest.mark.parametrize(
    ("entry", "way_out"),
    [
        ({"fusion_config": {"patch_embeddings": True}}, "tracereel.pipeline"),
        ({"quantization_config": {"bits": 4}}, "which tracereel cannot run. Use the unquantised one"),
    ],
)
def test_a_refused_checkpoint_comes_with_advice_that_suits_this_command(cli, tmp_path, entry, way_out):
    folder = save_model(tmp_path, llama_config())
    edit_config(folder, **entry)
    assert_bad_input(cli("pipeline", folder, "--stages", 2), way_out)
