"""The commands on a GPU. The models have the shapes of well-known ones, and seeded weights."""

import os

import pytest
import torch
import transformers

import tracereel
from simulator.offloading.planner import POLICIES
from simulator.trace.audit import audit
from tests.models import decode_logits, generate, llama_config, reference, save_model, smallest
from tests.offloading.copies import check_plan

pytestmark = pytest.mark.gpu
GPU = "cuda:0"
EXPERTS = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 256}
SHAPES = {
    "gpt2": ("AutoModelForCausalLM", {}),
    "t5": ("AutoModelForSeq2SeqLM", {"decoder_start_token_id": 0}),
    "bert": ("AutoModelForMaskedLM", {}),
    "vit": ("AutoModelForImageClassification", {}),
    "whisper": ("AutoModelForSpeechSeq2Seq", {}),
    "resnet": ("AutoModelForImageClassification", {}),
    "mixtral": ("AutoModelForCausalLM", EXPERTS),
}


@pytest.fixture(scope="module", params=SHAPES)
def shaped(request, tmp_path_factory):
    auto_class, options = SHAPES[request.param]
    config = transformers.AutoConfig.for_model(request.param, **options)
    folder = save_model(tmp_path_factory.mktemp(request.param), config, getattr(transformers, auto_class))
    if request.param == "whisper":
        transformers.WhisperFeatureExtractor().save_pretrained(folder)
    return folder


def succeeded(result, tmp_path):
    assert result.returncode == 0, result.stderr
    run = tracereel.read(tmp_path / "run.jsonl").run()
    assert audit(run) == []
    assert torch.cuda.get_device_name(0) in str(run.settings) or run.settings.get("backend") == "nccl"
    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_kind_of_model_passes_the_check_from_the_smallest_budget_up(cli, tmp_path, shaped, dtype):
    for options in (["--gpu", smallest(shaped, dtype=dtype), "--cpu", 0], [], ["--gpu", "80%", "--policy", "farthest"]):
        succeeded(cli("offload", shaped, "--check", "--tokens", 3, "--dtype", dtype, *options), tmp_path)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_plans_byte_count_is_what_a_run_records(cli, tmp_path, policy):
    assert check_plan(cli, tmp_path, "toy", "--policy", policy)["prefetch"] == 1


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True}, {"cache_implementation": "static"}])
def test_other_ways_to_generate_give_the_same_tokens(llama, options):
    def tokens(model, **more):
        torch.manual_seed(0)
        return generate(model, 8, **options, **more)

    assert torch.equal(tokens(tracereel.load(llama)), tokens(reference(llama).to(GPU), disable_compile=True))


def test_weights_may_be_cast_on_their_way(tmp_path):
    folder = save_model(tmp_path, llama_config(dtype="bfloat16"))
    expected = decode_logits(reference(folder, dtype="float16").to(GPU))
    for cpu in (0, "30%", "100%"):
        assert torch.equal(decode_logits(tracereel.load(folder, cpu=cpu, dtype="float16")), expected)


def test_accelerates_run_is_recorded_with_no_copy_back(cli, tmp_path):
    pytest.importorskip("accelerate")
    run = succeeded(cli("offload", "toy", "--engine", "accelerate", "--check", "--tokens", 3), tmp_path)
    assert {event.dst for event in run.events if event.type == "copy"} == {GPU}


@pytest.mark.parametrize(
    "command",
    [
        ["pipeline", "toy", "--stages", 1, "--check"],
        ["shard", "--samples", 10, "--batch-size", 3, "--ranks", 1],
        ["table"],
    ],
    ids=lambda command: command[0],
)
def test_the_other_engines_run_on_one_gpu(cli, tmp_path, command):
    succeeded(cli(*command, "--device", GPU), tmp_path)


def test_the_command_follows_the_mask(python, tmp_path):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    for mask, words in ((first, f"Device: {GPU}"), ("", "GPU emulated in RAM")):
        command = ["-m", "tracereel", "offload", "toy", "--check", "-o", tmp_path / "run.jsonl"]
        result = python(*command, env=os.environ | {"CUDA_VISIBLE_DEVICES": mask})
        assert (result.returncode, words in result.stdout) == (0, True), result.stderr
