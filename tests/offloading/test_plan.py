"""`tracereel plan` says what a run then does."""

import json
import os
from dataclasses import replace

import pytest
import transformers

import tracereel
from simulator.models.checkpoint import Stored, WeightsFile
from simulator.models.sources import read_headers
from simulator.offloading.planner import POLICIES
from simulator.trace.quantities import format_bytes
from tests.models import (
    GPT2,
    both_sides,
    edit_config,
    edited_checkpoint,
    hub_folder,
    llama_config,
    save_mimi,
    save_model,
    smallest,
)
from tests.offloading.copies import check_plan, streamed


def save_tiny(folder, model_type, **sizes):
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=256, pad_token_id=0, bos_token_id=1, eos_token_id=None, decoder_start_token_id=0, **sizes
    )
    seq2seq = config.is_encoder_decoder
    return save_model(
        folder, config, transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    )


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


@pytest.mark.parametrize(("tied", "guess"), [(True, "assumed to be"), (False, "assumed not to be")])
def test_a_plan_from_headers_alone_guesses_a_stored_tie_by_the_config_and_says_so(
    cli, tmp_path, monkeypatch, tied, guess
):
    def without_values(source):
        checkpoint = read_headers(source)
        tensors = {key: Stored.whole("file", each.parts[0].view.to("meta")) for key, each in checkpoint.tensors.items()}
        return replace(checkpoint, files={"file": WeightsFile(1)}, tensors=tensors)

    folder = save_tiny(tmp_path / "model", "t5", d_model=16, d_ff=16, d_kv=4, num_heads=2, num_layers=2)
    edit_config(folder, tie_word_embeddings=tied)
    with edited_checkpoint(folder) as tensors:
        tensors["lm_head.weight"] = tensors["shared.weight"] + (not tied)
    downloaded = check_plan(cli, tmp_path, folder)
    monkeypatch.setattr("simulator.models.skeleton.read_headers", without_values)
    result = cli("plan", folder, "--json")
    assert json.loads(result.stdout) == downloaded
    assert f"lm_head.weight is a copy of shared.weight, so it is {guess}" in " ".join(result.stderr.split())


def test_the_default_budget_has_room_for_a_large_shared_table(cli, tmp_path):
    folder = save_model(tmp_path / "model", llama_config(vocab_size=4096, tie_word_embeddings=True))
    figures = check_plan(cli, tmp_path, folder)
    table = max(figures["units"], key=lambda unit: unit["bytes"])
    assert table["tier"] == "gpu"
    assert figures["model_bytes"] / 2 < table["bytes"] < figures["budgets"]["gpu"] < figures["model_bytes"]


@pytest.mark.parametrize("ends_early", [False, True])
def test_inspect_gives_the_plans_figures_and_what_was_copied_in_vain(cli, tmp_path, ends_early):
    folder = save_tiny(tmp_path / "model", "t5", d_model=16, d_ff=16, d_kv=4, num_heads=2, num_layers=6)
    if ends_early:  # The second token is the last, and nothing says so beforehand.
        (folder / "generation_config.json").write_text(
            json.dumps({"decoder_start_token_id": 0, "eos_token_id": list(range(1, 256)), "min_new_tokens": 1})
        )
    options = ["--gpu", "40%", "--prefetch", 1]
    first, second, *_ = json.loads(cli("plan", folder, "--json", *options).stdout)["bytes_copied_in_first_passes"]
    said = " ".join(cli("offload", folder, "--tokens", 6 if ends_early else 2, *options).stdout.split())
    assert f"first token needed {format_bytes(first)} of copies, and the second {format_bytes(second)}." in said
    in_vain = sum(copy.bytes for copy in streamed(tmp_path / "run.jsonl")) - first - second
    assert (in_vain > 0, f"{format_bytes(in_vain)} was copied ahead" in said) == (ends_early, ends_early)


def test_the_plan_knows_that_cross_attention_is_cached_and_marian_computes_its_positions(cli, tmp_path):
    config = transformers.MarianConfig(
        vocab_size=256,
        d_model=16,
        max_position_embeddings=64,
        pad_token_id=0,
        decoder_start_token_id=0,
        forced_eos_token_id=None,
        **both_sides(side_layers=2, side_ffn_dim=32, side_attention_heads=2),
    )
    folder = save_model(tmp_path / "marian", config, transformers.AutoModelForSeq2SeqLM)
    assert cli("offload", folder, "--check", "--tokens", 2).returncode == 0
    folder = save_model(
        tmp_path / "bart",
        transformers.BartConfig.from_dict(config.to_diff_dict() | {"model_type": "bart"}),
        transformers.AutoModelForSeq2SeqLM,
    )
    check_plan(cli, tmp_path, folder, "--gpu", smallest(folder))


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        # Reads how many tokens each expert was given.
        ("jetmoe", {"hidden_size": 32, "num_hidden_layers": 3, "kv_channels": 4, "intermediate_size": 32}),
        # Reads its attention mask.
        pytest.param(
            "led",
            {"d_model": 32, "attention_window": 4, **both_sides(side_layers=2, side_ffn_dim=32)},
            marks=pytest.mark.slow,
        ),
        # Checks its positions.
        pytest.param(
            "prophetnet", {"hidden_size": 32, **both_sides(num_side_layers=2, side_ffn_dim=32)}, marks=pytest.mark.slow
        ),
    ],
)
def test_the_plan_follows_models_whose_code_reads_values(cli, tmp_path, model_type, sizes):
    folder = save_tiny(tmp_path / "model", model_type, **sizes)
    check_plan(cli, tmp_path, folder, "--gpu", smallest(folder))


def test_the_plan_follows_a_codec_whose_buffers_decide_its_shapes(cli, tmp_path):
    check_plan(cli, tmp_path, save_mimi(tmp_path / "model", True))


def test_the_plan_warns_only_if_the_input_chooses_between_units(cli, tmp_path):
    # So few experts that random tokens would reach them all.
    sizes = {"num_experts": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 0}
    sizes |= {"num_layers": 2, "num_decoder_layers": 1}
    folder = save_tiny(tmp_path / "model", "switch_transformers", d_model=32, d_ff=128, d_kv=4, num_heads=2, **sizes)
    check_plan(cli, tmp_path, folder, "--gpu", "80%")  # Each block travels whole, with all its experts.
    assert "chooses its layers by its input" in cli("plan", folder, "--gpu", smallest(folder)).stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"guidance_scale": 2.0},
        {"prefill_chunk_size": 2},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_early_exit": 1},
        {"use_mtp": True},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"dola_layers": "high"},
        {"force_words_ids": [[70]]},
        {"token_healing": True},
        {"cache_implementation": "offloaded"},
        {"cache_implementation": "quantized"},
        {"max_time": 1e-9},
    ],
    ids=lambda settings: "{}={}".format(*next(iter(settings.items()))),
)
def test_a_model_that_is_set_to_decode_otherwise_takes_one_pass_for_each_token(cli, tmp_path, settings):
    folder = save_tiny(tmp_path / "model", "gpt2", n_embd=16, n_layer=3, n_head=2, n_positions=64)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    check_plan(cli, tmp_path, folder)
    assert [event.type for event in tracereel.read(tmp_path / "run.jsonl").events].count("step") == 6


def test_the_plan_of_a_model_that_takes_other_inputs_counts_each_layer_once(cli, tmp_path):
    config = transformers.PatchTSTConfig(d_model=16, ffn_dim=16, num_attention_heads=2)
    result = cli("plan", save_model(tmp_path / "model", config, transformers.AutoModel), "--json")
    assert "each layer is assumed to run once" in result.stderr
    figures = json.loads(result.stdout)
    assert figures["bytes_copied_per_pass"] == sum(u["bytes"] for u in figures["units"] if u["tier"] != "gpu") > 0
