import json
import os

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tracereel
from simulator.offloading.cache import Cache, Order
from simulator.offloading.planner import POLICIES
from simulator.trace.events import Compute, Copy
from tests.models import GPT2, hub_folder, ids, save_model, smallest


def misses(policy, sequence, room):
    """In the second pass, when the order has been seen."""
    order = Order([])
    cache = Cache(policy, dict.fromkeys(sequence, 1), room, order)
    for _ in range(2):
        held, count = list(cache.offsets), 0
        for unit in sequence:
            order.see((unit,))
            count += len(cache.admit([unit], ()).offsets)
            cache.touch([unit])
        order.end_pass()
    return held, count


def fewest_misses(held, sequence, room):
    if not sequence:
        return 0
    if sequence[0] in held:
        return fewest_misses(held, sequence[1:], room)
    options = [held] if len(held) < room else [held - {victim} for victim in held]
    return 1 + min(fewest_misses(kept | {sequence[0]}, sequence[1:], room) for kept in options)


@given(st.lists(st.sampled_from("abcde"), min_size=1, max_size=9), st.integers(1, 3))
def test_lru_is_the_textbooks_and_farthest_cannot_be_beaten(sequence, room):
    held, count = misses("lru", sequence, room)
    for unit in sequence:
        count -= unit not in held
        held = [*(other for other in held if other != unit), unit][-room:]
    assert count == 0
    held, count = misses("farthest", sequence, room)
    assert count == fewest_misses(set(held), sequence, room)


def streamed(path):
    return [copy for copy in tracereel.read(path).run().select(Copy) if copy.dst == "gpu" and copy.reason != "place"]


def check_plan(cli, tmp_path, model, *options):
    planned = cli("plan", model, "--json", *options)
    assert "warning" not in planned.stderr
    result = cli("offload", model, "--tokens", 6, *options)
    assert result.returncode == 0, result.stderr
    passes = len([event for event in tracereel.read(tmp_path / "run.jsonl").events if event.type == "step"])
    figures = json.loads(planned.stdout)
    assert (
        sum(figures["bytes_copied_in_first_passes"][:passes])
        == sum(copy.bytes for copy in streamed(tmp_path / "run.jsonl"))
        > 0
    )
    return figures


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("options", [[], ["--prefetch", 2], ["--gpu", "1.2MB", "--prefetch", 1]])
def test_the_plans_byte_count_is_what_a_run_records(cli, tmp_path, policy, options):
    check_plan(cli, tmp_path, "toy", "--policy", policy, *options)


@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "google-bert/bert-base-uncased",
                "google/vit-base-patch16-224",
                "openai/whisper-tiny",
                "microsoft/resnet-50",
            )
        ),
    ],
)
def test_the_plan_follows_models_that_do_not_run_each_layer_once(cli, tmp_path, name):
    check_plan(cli, tmp_path, hub_folder(name), "--cpu", 0)


@pytest.mark.parametrize(
    "config",
    [
        transformers.XLNetConfig(vocab_size=256, d_model=32, n_layer=3, n_head=2, d_inner=64, eos_token_id=None),
        transformers.MiniMaxM2Config(
            vocab_size=256,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=3,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=16,
            num_local_experts=4,
            num_experts_per_tok=2,
            bos_token_id=None,
            eos_token_id=None,
        ),
    ],
    ids=lambda config: config.model_type,
)
def test_the_plan_follows_two_streams_and_float32_experts(cli, tmp_path, config):
    folder = save_model(tmp_path / "model", config)
    check_plan(cli, tmp_path, folder, "--gpu", smallest(folder))


def test_the_plan_gives_places_reasons_slots_and_counts(cli):
    text = " ".join(cli("plan", hub_folder(GPT2), "--gpu", "256MB", "--cpu", "128MB").stdout.split())
    for expected in (
        "transformer.wte 154 MB gpu shared by 2 layers",
        "transformer.h.2–4 28 MB cpu no room on the GPU",
        "28 MB of slots on the GPU, 28 MB of staging",
        "124,439,808, of which 124,439,808 trainable",
        "(154389504 bytes)",
        "284 MB per pass (283514880 bytes)",
    ):
        assert expected in text


@pytest.mark.slow
def test_the_plan_of_a_hub_model_downloads_no_weights(python, tmp_path):
    hub_folder(GPT2)
    result = python(
        "-m", "tracereel", "plan", GPT2, "--gpu", "256MB", "--json", env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    )
    assert json.loads(result.stdout)["bytes_copied_per_pass"] == 283514880
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("policy", POLICIES)
def test_prefetched_copies_overlap_compute_and_never_beat_the_paced_link(tmp_path, policy):
    with tracereel.record(tmp_path / "run.jsonl"), torch.no_grad():
        tracereel.load("toy", policy=policy, link="500MB/s")(ids(150))
    copies, computes = streamed(tmp_path / "run.jsonl"), tracereel.read(tmp_path / "run.jsonl").run().select(Compute)
    assert all(copy.dur >= copy.bytes * 2 for copy in copies)
    assert any(copy.reason == "prefetch" and copy.t < c.end and c.t < copy.end for copy in copies for c in computes)


def test_the_plan_knows_that_cross_attention_is_cached_and_marian_computes_its_positions(cli, tmp_path):
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("ffn_dim", 32), ("attention_heads", 2))
    }
    config = transformers.MarianConfig(
        vocab_size=256,
        d_model=16,
        max_position_embeddings=64,
        pad_token_id=0,
        decoder_start_token_id=0,
        forced_eos_token_id=None,
        **sizes,
    )
    folder = save_model(tmp_path / "marian", config, transformers.AutoModelForSeq2SeqLM)
    assert cli("offload", folder, "--check", "--tokens", 2).returncode == 0
    folder = save_model(
        tmp_path / "bart",
        transformers.BartConfig.from_dict(config.to_diff_dict() | {"model_type": "bart"}),
        transformers.AutoModelForSeq2SeqLM,
    )
    check_plan(cli, tmp_path, folder, "--gpu", smallest(folder))
