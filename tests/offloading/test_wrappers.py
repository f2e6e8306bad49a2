"""Models as other libraries hand them over: inside a wrapper, or saved under other names."""

import copy
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM, T5Config, T5ForConditionalGeneration

import tracereel
from simulator.models.sources import locate
from simulator.trace.audit import audit
from simulator.trace.events import Module, Prompt, Step, Unit
from tests.models import ids, llama_config
from tests.offloading.copies import streamed
from tests.offloading.nets import X, linear, on_meta, plain
from tracereel import TracereelError
from tracereel.cli.reports.offload import abridged

COMMIT = "a" * 40
FOUR_TOKENS = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}


def llama():
    torch.manual_seed(0)
    return LlamaForCausalLM(llama_config()).eval()


def t5():
    torch.manual_seed(0)
    config = T5Config(vocab_size=256, d_model=32, d_kv=16, d_ff=64, num_heads=2, decoder_start_token_id=0)
    return T5ForConditionalGeneration(config).eval()


class Wrapper(nn.Module):
    """As peft's, it hands `generate` to the model, so that its own forward is never called."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args, **kwargs):
        return self.model(*args, **kwargs)

    def generate(self, *args, **kwargs):
        return self.model.generate(*args, **kwargs)


def recorded(path, net, call, **options):
    with tracereel.record(path), torch.no_grad():
        output = call(tracereel.offload(net, device="cpu", **options))
    run = tracereel.read(path).run()
    assert audit(run) == []
    return output, run


@pytest.mark.parametrize("build", [llama, t5])
@pytest.mark.parametrize("policy", ["static", "farthest"])
def test_a_wrapped_model_generates_with_the_passes_and_copies_of_a_bare_one(tmp_path, build, policy):
    def story(net):
        path = tmp_path / "run.jsonl"
        text, run = recorded(path, net, lambda net: net.generate(ids(), **FOUR_TOKENS), policy=policy, prefetch=1)
        copies = [(copy.bytes, copy.reason) for copy in streamed(path)]
        return text.tolist(), [step.token for step in run.select(Step)], [m.part for m in run.select(Module)], copies

    assert story(Wrapper(build())) == story(build())


def test_tokens_are_spelled_for_a_model_that_was_loaded_by_its_hub_name(tmp_path, monkeypatch):
    repository = tmp_path / "models--some--model"
    shutil.copytree(locate("toy").folder, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    model = AutoModelForCausalLM.from_pretrained("some/model", local_files_only=True)
    prompt = AutoTokenizer.from_pretrained("some/model", local_files_only=True)("Hello", return_tensors="pt")
    _, run = recorded(tmp_path / "run.jsonl", model, lambda net: net.generate(**prompt, **FOUR_TOKENS))
    assert [each.text for each in run.select(Prompt)] == ["Hello"]


def test_a_generate_that_takes_its_prompt_second_is_followed(tmp_path):
    class PromptSecond(LlamaForCausalLM):
        def generate(self, picture, prompt, **options):
            return super().generate(prompt, **options)

    net = PromptSecond(llama_config()).eval()
    expected = net.generate(X, ids(), **FOUR_TOKENS)
    text, run = recorded(tmp_path / "run.jsonl", Wrapper(net), lambda net: net.generate(X, ids(), **FOUR_TOKENS))
    assert torch.equal(text, expected)
    assert len(run.select(Step)) == 4


def test_a_class_of_ones_own_may_be_called_as_transformers_is():
    net = Wrapper(type("PreTrainedModel", (Wrapper,), {})(plain()))
    assert torch.equal(tracereel.offload(net, device="cpu")(X), plain()(X))


def test_the_wrapped_model_can_be_copied_only_deeply():
    inner = tracereel.offload(Wrapper(llama()), device="cpu").model
    with pytest.raises(TracereelError, match="copied or pickled"):
        copy.copy(inner)
    twin = copy.deepcopy(inner)
    twin.generation_config.update(**FOUR_TOKENS)
    assert torch.equal(twin.generate(ids()), llama().generate(ids(), **FOUR_TOKENS))


def test_a_call_through_the_wrapper_is_one_pass(tmp_path):
    _, run = recorded(tmp_path / "run.jsonl", Wrapper(llama()), lambda net: net(ids()))
    assert len(run.select(Step)) == 1


def test_a_forward_that_generates_is_one_pass_with_no_token(tmp_path):
    class Captioner(Wrapper):
        def forward(self, prompt):
            return self.generate(prompt, **FOUR_TOKENS)

    texts, run = recorded(tmp_path / "run.jsonl", Captioner(llama()), lambda net: [net(ids()), net(ids())], prefetch=1)
    assert torch.equal(texts[1], Captioner(llama())(ids()))
    assert [step.token for step in run.select(Step)] == [None, None]


def test_a_model_in_a_sequential_moves_in_the_units_of_a_bare_one(tmp_path):
    def units(net):
        return [unit.bytes for unit in recorded(tmp_path / "run.jsonl", net, id, gpu="99%")[1].select(Unit)]

    assert units(nn.Sequential(llama(), nn.Linear(256, 256)))[:-1] == units(llama())


def test_a_stage_among_its_like_and_a_block_with_a_plain_stack_stay_whole(tmp_path):
    stages = [Wrapper(plain(lambda: Wrapper(linear()))) for _ in range(2)]
    block = type("Block", (Wrapper,), {})(plain())
    _, run = recorded(tmp_path / "run.jsonl", nn.Sequential(*stages, block), lambda net: net(X), gpu="90%")
    assert [unit.name for unit in run.select(Unit)] == ["0", "1", "2"]


def test_a_folder_from_diffusers_is_read_and_a_variant_in_one_is_named(tmp_path):
    save_file(plain().state_dict(), variant := tmp_path / "diffusion_pytorch_model.fp16.safetensors")
    with pytest.raises(TracereelError, match=r"It holds diffusion_pytorch_model\.fp16\.safetensors"):
        tracereel.offload(on_meta(), checkpoint=tmp_path, device="cpu")
    variant.rename(tmp_path / "diffusion_pytorch_model.safetensors")
    assert torch.equal(tracereel.offload(on_meta(), checkpoint=tmp_path, device="cpu")(X), plain()(X))


def test_the_report_stars_a_module_only_if_all_of_it_is_in_that_tier():
    inner = [f"0.h.{block}.{part}" for block in range(4) for part in "abc"]
    everything = ["0.embed", *inner, "0.h.4.a", "0.h.4.b"]
    assert abridged(everything[:-1], everything) == "0.embed, 0.h.0–3.*, 0.h.4.a"
    assert abridged(everything, everything) == "0.*"
    assert abridged(["h.0", "h.1", "h.2", "h.3.a"], everything) == "h.0–2, h.3.a"
