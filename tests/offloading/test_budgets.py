import json
import shutil
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer

import tracereel
from simulator.devices.emulated import EmulatedGpu
from simulator.offloading.loading import start
from simulator.trace.events import Copy, Prompt, Step
from simulator.trace.summary import summarise_offload
from tests.models import GPT2, arranged, generate, hub_folder, ids, llama_config, reference, save_model


def lies_in(address, nbytes, allocations):
    return any(a.data_ptr() <= address and address + nbytes <= a.data_ptr() + a.nbytes for a in allocations)


class Operands(TorchDispatchMode):
    """Sees every tensor that a kernel is given, apart from the engine's own accounts."""

    def __init__(self):
        super().__init__()
        self.weights, self.copies = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.weights += [
            (leaf.offloaded_name, leaf.data_ptr(), leaf.nbytes)
            for leaf in tree_leaves((args, kwargs))
            if isinstance(leaf, torch.nn.Parameter)
        ]
        if func is torch.ops.aten.copy_.default:
            self.copies.append(args[0])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("cpu", [0, "128MB"])
def test_every_weight_that_a_kernel_reads_lies_in_the_gpu_tier(tmp_path, cpu):
    prepared, arrangement = arranged(hub_folder(GPT2), gpu="256MB", cpu=cpu)
    allocations = start(prepared, arrangement).device.allocations
    with tracereel.record(tmp_path / "run.jsonl"), Operands() as seen:
        prepared.model(ids())
    assert sum(allocation.nbytes for allocation in allocations) <= 256_000_000
    assert len({name for name, _, _ in seen.weights}) == len(list(prepared.model.parameters())) == 148
    assert all(lies_in(address, nbytes, allocations) and address % 64 == 0 for _, address, nbytes in seen.weights)
    really_copied = sum(
        target.nbytes for target in seen.copies if lies_in(target.data_ptr(), target.nbytes, allocations)
    )
    assert really_copied == summarise_offload(tracereel.read(tmp_path / "run.jsonl").run()).totals.copied > 0


def test_the_emulated_gpu_is_capped():
    device = EmulatedGpu()
    device.capacity = 100
    device.allocate(64)
    with pytest.raises(MemoryError):
        device.allocate(64)


def test_gpt2_is_placed_as_documented_with_its_tied_weight_counted_once(recording):
    run = tracereel.read(recording("gpt2")).run()
    summary = summarise_offload(run)
    assert summary.model_bytes == 124_439_808 * 4
    assert run.modules["lm_head"].units == run.modules["transformer.wte"].units
    homes = {tier.name: " ".join(unit.split(".")[-1] for unit in tier.units) for tier in summary.tiers}
    assert homes == {"gpu": "wte wpe 0 1 ln_f", "cpu": "2 3 4", "disk": "5 6 7 8 9 10 11"}
    assert (summary.per_step(summary.totals.copied), summary.totals.copied_back) == (10 * 28_351_488, 0)
    assert summary.prompt + "".join(summary.tokens) == "The weights of a large model are not the same as the weights of"


@pytest.mark.parametrize(
    ("name", "routes"),
    [
        ("fits", set()),
        ("no_cpu", {("disk", "gpu")}),
        ("toy", {("disk", "cpu"), ("cpu", "gpu")}),
        ("nothing_resident", {("disk", "cpu"), ("cpu", "gpu"), ("disk", "gpu")}),
    ],
)
def test_disk_weights_are_staged_unless_they_cannot_be(recording, name, routes):
    copies = tracereel.read(recording(name)).run().select(Copy)
    assert {(copy.src, copy.dst) for copy in copies if copy.reason == "demand"} == routes


def test_a_character_of_several_tokens_is_credited_to_its_last(tmp_path):
    from simulator.models.sources import locate
    from simulator.offloading.tokens import find_tokenizer

    wanted = find_tokenizer(locate("toy").folder)("a你b").input_ids
    with tracereel.record(tmp_path / "run.jsonl"):
        generate(
            tracereel.load("toy"), 5, suppress_tokens=[], prefix_allowed_tokens_fn=lambda _, ids: [wanted[len(ids) - 6]]
        )
    assert [step.token for step in tracereel.read(tmp_path / "run.jsonl").run().select(Step)] == [
        "a",
        "",
        "",
        "你",
        "b",
    ]


def test_a_deleted_model_is_freed_before_the_next_takes_its_budgets(monkeypatch):
    earlier, still_held = [], []

    def allocate(self, nbytes, original=EmulatedGpu.allocate):
        still_held.extend(storage for storage in earlier if storage() is not None)
        earlier.append(weakref.ref((memory := original(self, nbytes)).untyped_storage()))
        return memory

    monkeypatch.setattr(EmulatedGpu, "allocate", allocate)
    for _ in range(4):
        tracereel.offload(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(9))), device="cpu")
    assert (len(earlier), still_held) == (4, [])


def test_beam_search_is_recorded_as_passes_without_tokens(tmp_path, llama):
    with tracereel.record(tmp_path / "run.jsonl"):
        output = generate(tracereel.load(llama), 3, num_beams=2)
    assert torch.equal(output, generate(reference(llama), 3, num_beams=2))
    assert [step.token for step in tracereel.read(tmp_path / "run.jsonl").run().select(Step)] == [None] * 3


@pytest.mark.parametrize("drafts", [lambda _: {"assistant_early_exit": 1}, lambda model: {"assistant_model": model}])
def test_a_models_own_drafts_are_not_recorded_as_its_text(tmp_path, llama, drafts):
    model, twin = tracereel.load(llama), reference(llama)
    options = {"min_new_tokens": None}
    with tracereel.record(tmp_path / "run.jsonl"):
        output = generate(model, 4, **options, **drafts(model))
        generate(model, 1)
    assert torch.equal(output, generate(twin, 4, **options, **drafts(twin)))
    run = tracereel.read(tmp_path / "run.jsonl").run()
    *drafted, last = (step.token for step in run.select(Step))
    assert (set(drafted), last is None, len(run.select(Prompt))) == ({None}, False, 1)


def test_the_prompt_of_a_batch_is_recorded_without_its_padding(tmp_path, llama):
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    with tracereel.record(tmp_path / "run.jsonl"):
        tracereel.load(llama).generate(ids(4).repeat(2, 1), attention_mask=mask, max_new_tokens=1)
    (prompt,) = tracereel.read(tmp_path / "run.jsonl").run().select(Prompt)
    assert prompt.text == AutoTokenizer.from_pretrained(llama).decode(ids(4)[0, 2:])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_1_gb_checkpoint_runs_within_its_budgets(tmp_path, python, llama):
    folder = save_model(tmp_path / "big", llama_config(20, 1024, intermediate_size=2816), max_shard_size="300MB")
    try:
        assert sum(path.stat().st_size for path in folder.glob("*.safetensors")) > 10**9
        result = python("-m", "tests.offloading.peak_memory", folder, "200MB", "100MB", llama)
    finally:
        shutil.rmtree(folder)
    assert result.returncode == 0, result.stderr
    growth = json.loads(result.stdout)["growth"]
    print(f"peak RssAnon grew by {growth / 1e6:.0f} MB")
    # The activations of ten tokens are a few MB, and get no allowance of their own.
    assert 150e6 < growth <= 300e6 * 1.15
