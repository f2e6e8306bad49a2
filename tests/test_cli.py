import json
import os
import re
import shutil

import pytest

import tracereel
from simulator.devices.emulated import EmulatedGpu
from simulator.trace.quantities import format_bytes
from tests.commands import assert_bad_input
from tests.models import generate
from tests.offloading.nets import X, offloaded
from tests.recordings import AWKWARD_TEXT
from tests.trace import by_hand


def test_offload_chooses_budgets_records_and_checks(cli, tmp_path):
    result = cli("offload", "toy", "--tokens", 3, "--check")
    assert result.returncode == 0, result.stderr
    for expected in ("GPU 13 MB (chosen for you)", "GPU emulated in RAM", "Audit passed", "3 tokens are bit-identical"):
        assert expected in result.stdout
    assert tracereel.read(tmp_path / "run.jsonl").status == "ok"


def test_check_fails_when_a_copy_goes_wrong(cli, monkeypatch):
    def send_badly(self, copies, *marks, send=EmulatedGpu.send):
        return send(self, [(to, of * 1.0001 if of.is_floating_point() else of) for to, of in copies], *marks)

    monkeypatch.setattr(EmulatedGpu, "send", send_badly)
    result = cli("offload", "toy", "--tokens", 2, "--check")
    assert result.returncode == 1
    assert "logits of token 1 differ" in result.stderr


def test_the_smallest_budget_named_works_and_a_byte_less_does_not(cli):
    result = cli("offload", "toy", "--gpu", "1MB")
    assert_bad_input(result, "too small")
    rounded, exact = re.search(r"works is (\S+) \((\d+) bytes", result.stderr).groups()
    assert [
        cli("offload", "toy", "--tokens", 1, "--gpu", gpu).returncode for gpu in (rounded, exact, int(exact) - 1)
    ] == [0, 0, 2]
    assert_bad_input(cli("offload", "toy", "--gpu", int(exact) - 1), f"of {int(exact) - 1} bytes is too small")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["toy", "--gpu", "lots"], ["GPU budget", "'lots'"]),
        (["toy", "--cpu", "0.5"], ["CPU budget", "unit"]),
        (["toy", "--dtype", "int8"], ["dtype", "int8"]),
        (["toy", "--policy", "whim"], ["policy", "static"]),
        (["toy", "--device", "tpu"], ["tpu"]),
        (["toy", "--device", "cuda:63"], ["cuda:63", "auto or cpu"]),
        (["toy", "--link", "fast"], ["link speed", "2GB/s"]),
        (["toy", "--prompt", ""], ["empty"]),
        (["toy", "--prompt", "x" * 10_000], ["1024", "10000"]),
        (["./no/such/folder"], ["no folder"]),
        (["."], ["config.json"]),
        (["run.jsonl"], ["not a folder"]),
        (["toy", "-o", "."], ["Cannot write"]),
        (["toy", "-o", "traces/"], ["Cannot write", "folder"]),
        (["toy", "-o", "x" * 300], ["Cannot write", "too long"]),
        (["toy", "-o", "run.jsonl/inside.jsonl"], ["Cannot write"]),
    ],
)
def test_bad_input_gets_one_message_and_loses_nothing(cli, tmp_path, arguments, words):
    (tmp_path / "run.jsonl").write_text("precious")
    assert_bad_input(cli("offload", *arguments), *words)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("pattern", "content", "words"),
    [
        ("model-00002-*", None, ["lacks model-00002"]),
        ("model-00002-*", b"\0" * 20, ["model-00002", "damaged"]),
        ("*.index.json", b"{}", ["weight_map"]),
        ("*.index.json", None, ["no model.safetensors"]),
        ("config.json", b"{", ["config.json"]),
        ("config.json", b'{"model_type": "unheard-of"}', ["unheard-of"]),
        ("config.json", b'{"model_type": "llama", "quantization_config": {"bits": 4}}', ["quantised"]),
        ("tokenizer.json", None, ["tokenizer"]),
    ],
)
def test_a_damaged_folder_is_explained(cli, llama, tmp_path, pattern, content, words):
    (victim,) = shutil.copytree(llama, tmp_path / "model").glob(pattern)
    victim.unlink()
    if content is not None:
        victim.write_bytes(content)
    assert_bad_input(cli("offload", "model"), *words)


@pytest.mark.parametrize(
    ("name", "changes"), [("config.json", {"architectures": None}), ("generation_config.json", {"stop_strings": ["x"]})]
)
def test_a_folder_that_transformers_accepts_runs(cli, llama, tmp_path, name, changes):
    path = shutil.copytree(llama, tmp_path / "model") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert cli("offload", "model", "--tokens", 2, "--check").returncode == 0


def test_a_terminal_without_unicode_gets_the_report(python):
    result = python(
        "-m", "tracereel", "inspect", "assets/offload.jsonl", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "Audit passed" in result.stdout


def test_users_text_stays_text_in_the_terminal(cli):
    result = cli("offload", "toy", "--tokens", 1, "--prompt", AWKWARD_TEXT)
    assert "<b>&amp; --> [red]{x}¶·[2J 你好 😀" in result.stdout
    assert "\x1b" not in result.stdout


def test_inspect_prints_the_figures_as_text_and_json(cli, tmp_path):
    path = by_hand.write(tmp_path, by_hand.text())
    text = cli("inspect", path).stdout
    assert "100 B per token to the GPU, 0 B back" in text
    assert "40% of the time" in text
    (run,) = json.loads(cli("inspect", path, "--json").stdout)["runs"]
    assert (run["bytes_copied_per_step"], run["waiting_share"], run["audit"]["passed"]) == (100, 0.4, True)
    assert [tier["peak_bytes"] for tier in run["tiers"]] == [200, 100, 200]


@pytest.mark.parametrize("passes", [0, 1])
def test_inspect_counts_what_is_loaded_outside_the_passes(cli, tmp_path, passes):
    net = offloaded()
    with tracereel.record(tmp_path / "run.jsonl"):
        for _ in range(passes):
            net(X)
        net[2:](X)
    outside = 2 * tracereel.read(tmp_path / "run.jsonl").run().units["3"].bytes
    assert json.loads(cli("inspect", "run.jsonl", "--json").stdout)["runs"][0]["bytes_loaded_outside_steps"] == outside
    assert f"{format_bytes(outside)} loaded outside" in cli("inspect", "run.jsonl").stdout


@pytest.mark.parametrize("texts", [1, 2])
def test_inspect_says_if_the_text_is_from_only_some_of_the_passes(cli, tmp_path, llama, texts):
    model = tracereel.load(llama)
    with tracereel.record(tmp_path / "run.jsonl"):
        for _ in range(texts):
            generate(model, 2)
    report = cli("inspect", "run.jsonl").stdout
    assert (f"from 2 of its {2 * texts} passes" in report, "loaded outside" in report) == (texts > 1, False)


def test_inspect_warns_of_a_killed_run(cli, recording):
    result = cli("inspect", recording("killed"))
    assert (result.returncode, result.stderr[:8]) == (0, "warning:")


@pytest.mark.parametrize("command", ["inspect", "render"])
def test_a_trace_that_fails_the_audit_is_refused(cli, tmp_path, command):
    result = cli(command, by_hand.write(tmp_path, by_hand.text({"drop": {"t": 139}})))
    assert result.returncode == 1
    assert f"line {by_hand.line_of('drop')}: b is evicted from gpu while B is using it" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["inspect", "render"])
def test_a_damaged_or_missing_trace_is_bad_input(cli, tmp_path, command):
    assert_bad_input(cli(command, by_hand.write(tmp_path, by_hand.text({"run": {"t": "x"}}))), "line 2")
    assert_bad_input(cli(command, by_hand.write(tmp_path, "")), "empty")
    assert_bad_input(cli(command, "absent.jsonl"), "absent.jsonl", "No such file")


def test_render_refuses_bad_settings_before_it_starts(cli, recording, tmp_path):
    (tmp_path / "file").touch()
    assert_bad_input(cli("render", recording("toy"), "-o", "file"), "Cannot write")
    assert_bad_input(cli("render", recording("toy"), "--quality", "imax"), "imax", "preview")
    assert_bad_input(cli("render", recording("toy"), "--run", 3), "no run 3")


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [(["offload", "toy", "-o", os.devnull], "manim"), (["inspect", "assets/offload.jsonl"], "torch")],
)
def test_commands_work_without_the_libraries_they_do_not_need(python, arguments, absent):
    result = python(
        "-c", f"import sys; sys.modules['{absent}'] = None; import tracereel.__main__ as m; m.main()", *arguments
    )
    assert result.returncode == 0, result.stderr
