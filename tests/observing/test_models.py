"""Accelerate's offloading, recorded from outside."""

import sys
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate.utils import OffloadedWeightsLoader
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, BertConfig, GenerationMixin

import tracereel
from simulator.trace.audit import audit, violations
from simulator.trace.summary import summarise_offload
from tests.commands import assert_bad_input
from tests.models import DISTILGPT2, decode_logits, hub_folder, save_model, smallest


def net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
    ).eval()


@pytest.fixture
def fetched(monkeypatch):
    """An independent count: the bytes of every tensor that Accelerate's own store hands out from disk."""
    sizes, fetch = [], OffloadedWeightsLoader.__getitem__

    def counting(store, key):
        tensor = fetch(store, key)
        sizes.append(tensor.nbytes * (key not in store.state_dict))
        return tensor

    monkeypatch.setattr(OffloadedWeightsLoader, "__getitem__", counting)
    return sizes


@pytest.mark.parametrize(
    "prepare",
    [
        lambda folder: accelerate.disk_offload(net(), folder, "cpu"),
        lambda folder: accelerate.disk_offload(
            net(), folder, "cpu", offload_buffers=True, preload_module_classes=["Sequential"]
        ),
        lambda folder: accelerate.dispatch_model(net(), {"0": "cpu", "1": "disk", "2": "disk"}, offload_dir=folder),
        lambda folder: accelerate.cpu_offload(net(), "cpu"),
    ],
    ids=["disk_offload", "whole", "dispatch_model", "cpu_offload"],
)
def test_the_recorded_bytes_are_those_that_accelerate_fetched(tmp_path, fetched, prepare):
    model, x = prepare(tmp_path / "offload"), torch.ones(2, 8)
    fetched.clear()
    with tracereel.record(tmp_path / "run.jsonl"):
        outputs = [model(x) for _ in range(3)]
    run = tracereel.read(tmp_path / "run.jsonl").run()
    summary = summarise_offload(run)
    assert all(torch.equal(output, net()(x)) for output in outputs)
    assert (audit(run), summary.steps, run.compute_tiers) == ([], 3, {"cpu"})
    assert (summary.totals.copied, summary.totals.mapped) == (sum(fetched), 0)
    assert summary.model_bytes == sum(tensor.nbytes for tensor in net().state_dict().values())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_device_map_maps_its_files_and_generates_as_before(tmp_path, llama, fetched):
    def note_mapping(module, args, output):
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "safetensors" in line]
        spans = [[int(edge, 16) for edge in line[0].split("-")] for line in lines]
        in_a_file.append(any(low <= module.up_proj.weight.data_ptr() < high for low, high in spans))

    in_a_file = []
    options = {"device_map": "auto", "max_memory": {"cpu": "500kB"}, "offload_folder": tmp_path}
    model = AutoModelForCausalLM.from_pretrained(llama, **options)
    mlp = model.model.layers[5].mlp
    mlp.up_proj._old_forward = lambda x, forward=mlp.up_proj._old_forward: (note_mapping(mlp, x, x), forward(x))[1]
    expected = decode_logits(model)
    fetched.clear()
    with tracereel.record(tmp_path / "run.jsonl"):
        assert torch.equal(decode_logits(model), expected)
    summary = summarise_offload(run := tracereel.read(tmp_path / "run.jsonl").run())
    assert all(in_a_file)
    assert (audit(run), summary.totals.mapped, summary.totals.copied) == ([], sum(fetched), 0)
    assert (summary.prompt, len(summary.tokens)) == ("bcdefg", 4)


def test_an_exception_leaves_a_sound_trace_and_every_patch_is_undone(tmp_path, llama):
    owners = (
        accelerate.hooks.AlignDevicesHook,
        accelerate.data_loader,
        accelerate.data_loader.DataLoaderShard,
        GenerationMixin,
        torch.utils.data.DataLoader,
    )
    before, finders = [dict(vars(owner)) for owner in owners], list(sys.meta_path)
    model = accelerate.disk_offload(net(), tmp_path / "offload", "cpu")
    with pytest.raises(RuntimeError), tracereel.record(tmp_path / "run.jsonl"):
        with pytest.raises(RuntimeError):
            model(torch.ones(2, 3))
        model(torch.ones(2, 8))
        model(torch.ones(2, 3))
    assert ([dict(vars(owner)) for owner in owners], sys.meta_path) == (before, finders)
    assert audit(tracereel.read(tmp_path / "run.jsonl").run()) == []


def test_the_short_way(cli, tmp_path):
    result = cli("offload", "toy", "--engine", "accelerate", "--tokens", 2)
    assert "Accelerate · on the CPU" in result.stdout, result.stderr
    assert not violations(audit(tracereel.read(tmp_path / "run.jsonl").run()))
    assert "no --policy" in cli("offload", "toy", "--engine", "accelerate", "--policy", "lru").stderr


def test_accelerate_is_checked_against_weights_that_lie_as_its_own_do(cli):
    result = cli("offload", hub_folder(DISTILGPT2), "--engine", "accelerate", "--tokens", 2, "--check")
    assert "Check passed" in result.stdout, result.stderr


@pytest.mark.slow
def test_a_model_that_accelerate_cannot_run_is_explained(cli):
    folder = hub_folder("openai/whisper-tiny")
    result = cli("offload", folder, "--engine", "accelerate", "--tokens", 1, "--gpu", smallest(folder))
    assert "Under Accelerate, WhisperForConditionalGeneration used a tensor" in " ".join(result.stderr.split())


def test_a_placement_that_fails_inside_accelerate_is_explained(cli, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64}
    folder = save_model(tmp_path / "model", BertConfig(vocab_size=8192, **sizes), AutoModelForMaskedLM)
    result = cli("offload", folder, "--engine", "accelerate", "--gpu", 1_175_000)
    assert_bad_input(result, "Accelerate failed", "another --gpu")
