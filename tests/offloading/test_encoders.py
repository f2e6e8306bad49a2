"""An encoder runs once for a whole text, so the decoder has first claim, and the encoder is not fetched in vain."""

import json
import shutil

import pytest
import torch
import transformers

import tracereel
from simulator.models.encoders import encoder_modules
from simulator.offloading.planner import POLICIES
from simulator.offloading.tokens import find_tokenizer
from simulator.offloading.trial import require_identical
from simulator.trace.events import Prompt, Step
from tests.models import arranged, decode_logits, generate, hub_folder, ids, llama_config, reference, save_model
from tests.offloading.copies import streamed

SEQ2SEQ = transformers.AutoModelForSeq2SeqLM
IMAGE_TO_TEXT = transformers.AutoModelForImageTextToText
SMALL = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    sizes = {"vocab_size": 256, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 6, "num_decoder_layers": 3}
    config = transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0, eos_token_id=None)
    return save_model(tmp_path_factory.mktemp("t5"), config, SEQ2SEQ)


def copies_by_pass(path, call):
    with tracereel.record(path), torch.no_grad():
        call()
    steps = tracereel.read(path).run().select(Step)
    return [[copy for copy in streamed(path) if step.t <= copy.t < step.end] for step in steps]


@pytest.mark.parametrize("prefetch", [0, 1])
@pytest.mark.parametrize("policy", ["static", "farthest"])
def test_where_the_decoder_fits_only_the_first_pass_copies(t5, tmp_path, policy, prefetch):
    model = tracereel.load(t5, gpu="75%", policy=policy, prefetch=prefetch)
    first, *later = copies_by_pass(tmp_path / "run.jsonl", lambda: generate(model, 4))
    assert first
    assert later == [[], [], []]


@pytest.mark.parametrize("policy", POLICIES)
def test_every_call_copies_the_encoder_ahead_and_only_once(t5, tmp_path, policy):
    model = tracereel.load(t5, gpu="40%", policy=policy, prefetch=1)
    assert torch.equal(decode_logits(model), decode_logits(reference(t5, SEQ2SEQ)))
    copies_by_pass(tmp_path / "run.jsonl", lambda: generate(model, 4))
    blocks = [copy for copy in streamed(tmp_path / "run.jsonl") if copy.unit.startswith("encoder.block")]
    assert [copy.unit for copy in blocks] == [f"encoder.block.{index}" for index in range(6)]
    assert {copy.reason for copy in blocks} == {"prefetch"}


def test_plain_calls_each_expect_the_encoder(t5, tmp_path):
    model = tracereel.load(t5, gpu="75%", prefetch=1)
    passes = copies_by_pass(tmp_path / "run.jsonl", lambda: [model(ids(), decoder_input_ids=ids()) for _ in range(2)])
    assert [{copy.reason for copy in copies} for copies in passes] == [{"prefetch"}] * 2


def test_a_decoding_loop_of_ones_own_soon_stops_fetching_the_encoder(t5, tmp_path):
    model = tracereel.load(t5, gpu="75%", prefetch=1)
    inputs = {"encoder_outputs": model.get_encoder()(ids()), "decoder_input_ids": ids()}
    assert copies_by_pass(tmp_path / "run.jsonl", lambda: [model(**inputs) for _ in range(3)])[1:] == [[], []]


def test_the_trace_marks_the_encoders_layers(t5, tmp_path):
    copies_by_pass(tmp_path / "run.jsonl", lambda: generate(tracereel.load(t5), 2))
    modules = tracereel.read(tmp_path / "run.jsonl").run().modules
    marked = {name for name, module in modules.items() if module.part == "encoder"}
    assert marked == {name for name in modules if name.startswith("encoder.")} != set()


def test_a_tokenizer_that_refuses_plain_text_does_not_stop_a_recording(t5, tmp_path):
    folder = shutil.copytree(t5, tmp_path / "model")
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((f"▁w{index}", -1.0) for index in range(253))]
    transformers.UdopTokenizer(vocab=vocabulary).save_pretrained(folder)
    with pytest.raises(ValueError, match="Words must"):
        find_tokenizer(folder)("")
    assert len(copies_by_pass(tmp_path / "run.jsonl", lambda: generate(tracereel.load(folder), 2))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("prompt", "noted"), [("A model.", "A model."), ("A</s>B", "A</s> B"), ("", "</s>")])
def test_the_recorded_prompt_lacks_the_mark_that_the_tokenizer_adds(tmp_path, prompt, noted):
    folder = hub_folder("google-t5/t5-small")
    model, tokens = tracereel.load(folder), find_tokenizer(folder)(prompt, return_tensors="pt").input_ids
    copies_by_pass(tmp_path / "run.jsonl", lambda: generate(model, 1, tokens))
    assert [event.text for event in tracereel.read(tmp_path / "run.jsonl").run().select(Prompt)] == [noted]


def test_the_decoder_has_first_claim_to_cpu_ram_too(t5):
    plan = arranged(t5, gpu="25%", cpu="50%")[1].plan
    assert {f"decoder.block.{index}" for index in range(3)} <= {*plan.on_gpu, *plan.on_cpu}
    assert "encoder.block.5" not in {*plan.on_gpu, *plan.on_cpu}


def test_the_plan_says_why_the_encoder_is_streamed(cli, t5):
    assert "an encoder has the last claim" in " ".join(cli("plan", t5, "--gpu", "75%").stdout.split())


def test_a_plain_call_between_texts_does_not_make_generate_forget_the_encoder(t5, tmp_path):
    model = tracereel.load(t5, gpu="75%", prefetch=1)
    model(encoder_outputs=model.get_encoder()(ids()), decoder_input_ids=ids())
    first, _ = copies_by_pass(tmp_path / "run.jsonl", lambda: generate(model, 2))
    assert {copy.reason for copy in first} == {"prefetch"}


def llava():
    vision = transformers.CLIPVisionConfig(**SMALL, image_size=32, patch_size=16)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama_config(width=32), image_token_id=250)
    return config, {"input_ids": torch.tensor([[250] * 4 + [70]])}


def blip():
    text = SMALL | {"vocab_size": 256, "bos_token_id": 1, "sep_token_id": 2}
    vision = SMALL | {"image_size": 32, "patch_size": 16}
    return transformers.BlipConfig(vision_config=vision, text_config=text), {}


@pytest.mark.parametrize("family", [llava, blip])
def test_an_image_tower_is_copied_ahead_in_the_first_of_the_tokens_passes(tmp_path, family):
    config, inputs = family()
    folder = save_model(tmp_path / "model", config, IMAGE_TO_TEXT)
    inputs |= {"pixel_values": torch.linspace(-1, 1, 3072).view(1, 3, 32, 32), "max_new_tokens": 3, "min_new_tokens": 3}
    model = tracereel.load(folder, gpu="50%", prefetch=1)
    assert torch.equal(model.generate(**inputs), reference(folder, IMAGE_TO_TEXT).generate(**inputs))
    passes = copies_by_pass(tmp_path / "run.jsonl", lambda: model.generate(**inputs))
    reasons = [{copy.reason for copy in copies if "vision" in copy.unit} for copies in passes]
    assert reasons == [{"prefetch"}, set(), set()]


def test_the_check_and_the_plan_see_each_token_of_a_model_that_hands_generate_on(cli, tmp_path):
    folder = save_model(tmp_path / "model", blip()[0], IMAGE_TO_TEXT)
    result, planned = cli("offload", folder, "--check", "--tokens", 3), cli("plan", folder, "--json")
    assert "the logits of 3 tokens are bit-identical" in result.stdout, result.stderr
    assert "warning" not in planned.stderr
    copied = sum(copy.bytes for copy in streamed(tmp_path / "run.jsonl"))
    assert sum(json.loads(planned.stdout)["bytes_copied_in_first_passes"][:3]) == copied


def test_a_check_of_nothing_does_not_pass():
    with pytest.raises(tracereel.TracereelError, match="Nothing could be checked"):
        require_identical([], [], "logits of token")


@pytest.mark.slow
def test_whispers_second_encoding_is_copied_ahead_too(tmp_path):
    model = tracereel.load(hub_folder("openai/whisper-tiny"), gpu="80%", prefetch=1)
    passes = copies_by_pass(tmp_path / "run.jsonl", lambda: model.generate(torch.zeros(1, 80, 3000), max_new_tokens=4))
    reasons = [{copy.reason for copy in copies if "encoder.layers" in copy.unit} for copies in passes]
    assert reasons[:2] == [{"prefetch"}] * 2


def test_an_encoder_that_runs_in_every_pass_is_not_set_apart():
    decoder = transformers.BertLMHeadModel(transformers.BertConfig(**SMALL, vocab_size=256, is_decoder=True))
    bare = transformers.T5Model(transformers.T5Config(vocab_size=256, d_model=32, d_ff=32, num_layers=1))
    for model in (decoder, bare, transformers.LlamaForCausalLM(llama_config()), torch.nn.Linear(1, 1)):
        assert encoder_modules(model) == set()


def test_the_command_runs_a_text_model_that_has_no_table_of_tokens(cli, tmp_path):
    config = transformers.CanineConfig(**SMALL, num_hash_buckets=128, max_position_embeddings=128)
    result = cli("offload", save_model(tmp_path / "model", config, transformers.AutoModel), "--check")
    assert "bit-identical" in result.stdout, result.stderr
