"""Buffers that no checkpoint holds, ties that it does not keep, and tensors that it holds under other names."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import nn
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    BertConfig,
    BertForMaskedLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

import tracereel
from tests.offloading.nets import X, linear, plain
from tracereel import TracereelError

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
BART_SIDE = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
IDS = torch.arange(8)[None]


@pytest.fixture
def load_into(tmp_path):
    def load(model, state, **options):
        torch.save(state, tmp_path / "net.bin")
        return tracereel.offload(model, checkpoint=tmp_path / "net.bin", device="cpu", **options)

    return load


class Masked(PreTrainedModel):
    config_class = PreTrainedConfig

    def __init__(self, dtype, fill=None):
        super().__init__(PreTrainedConfig())
        self.layer, self.fill = linear(), fill
        self.register_buffer("mask", torch.full(X.shape, 2 if fill is None else fill, dtype=dtype), persistent=False)
        self.post_init()

    def _init_weights(self, module):
        if module is self and self.fill is not None:
            self.mask.fill_(self.fill)

    def forward(self, x):
        return self.layer(x) + self.mask


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32, torch.complex64])
def test_a_buffer_that_nothing_computes_is_refused_each_time(load_into, dtype):
    with torch.device("meta"):
        model = Masked(dtype)
    for _ in range(2):
        with pytest.raises(TracereelError, match="mask, that is neither stored nor computed"):
            load_into(model, Masked(dtype).state_dict())


@pytest.mark.parametrize("fill", [0, 1])
@pytest.mark.parametrize("dtype", [torch.bool, torch.long])
def test_a_computed_buffer_may_be_all_zeros_or_ones(load_into, dtype, fill):
    twin = Masked(dtype, fill)
    with torch.device("meta"):
        model = Masked(dtype, fill)
    assert torch.equal(load_into(model, twin.state_dict())(X), twin(X))


class Scaled(PreTrainedModel):
    config_class = PreTrainedConfig

    def __init__(self, config=None):
        super().__init__(config or PreTrainedConfig())
        self.layer = linear()
        self.register_buffer("scale", torch.ones(X.shape[-1]), persistent=False)
        self.post_init()

    def forward(self, x):
        return self.layer(x) * self.scale


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    "set_scale",
    [
        lambda net: net.scale.copy_(net.layer.weight.norm(dim=1)),
        lambda net: net.scale.copy_(torch.ones(X.shape[-1]) @ net.layer.weight),
        lambda net: net.scale.fill_(net.layer.weight.max().item()),
        lambda net: setattr(net, "scale", net.layer.weight.norm(dim=1)),
    ],
)
def test_a_buffer_that_is_computed_from_a_weight_is_refused(load_into, monkeypatch, set_scale, in_memory):
    with torch.device("cpu" if in_memory else "meta"):
        model = Scaled()
    model.scale, state = model.scale.to("meta"), Scaled().state_dict()
    monkeypatch.setattr(Scaled, "_init_weights", lambda net, module: module is net and set_scale(net))
    with pytest.raises(TracereelError, match=r"_init_weights.* read(s|ing) a weight"):
        load_into(model, state)


def test_load_gives_the_initialiser_a_buffer_that_was_built_in_memory(tmp_path):
    class BuiltInMemory(Scaled):
        def __init__(self, config):
            super().__init__(config)
            self.scale = torch.zeros(X.shape[-1], device="cpu")

        def _init_weights(self, module):
            self.scale.fill_(3)

    BuiltInMemory(PreTrainedConfig()).save_pretrained(tmp_path)
    BertConfig().save_pretrained(tmp_path)
    model = tracereel.load(tmp_path, device="cpu", auto_class=BuiltInMemory)
    assert torch.equal(model.scale, BuiltInMemory.from_pretrained(tmp_path).scale)


def test_computing_a_buffer_leaves_the_weights_and_the_other_buffers(load_into):
    model = BertForMaskedLM(BertConfig(**SMALL))
    embeddings, before = model.bert.embeddings, deepcopy(model.state_dict())
    embeddings.position_ids = embeddings.position_ids.to("meta")
    embeddings.token_type_ids.fill_(1)
    state = BertForMaskedLM(model.config).state_dict()
    with pytest.raises(TracereelError, match="budget"):
        load_into(model, state, gpu=10)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    load_into(model, state)
    assert torch.equal(embeddings.position_ids[:, :8], IDS)
    assert embeddings.token_type_ids.all()


def test_a_refused_meta_model_can_still_be_initialised(load_into):
    with torch.device("meta"):
        model = BertForMaskedLM(BertConfig(**SMALL))
    with pytest.raises(TracereelError, match="missing"):
        load_into(model, {"other": torch.zeros(1)})
    norm = model.to_empty(device="cpu").bert.embeddings.LayerNorm
    nn.init.zeros_(norm.weight)
    model.init_weights()
    assert norm.weight.all()


@pytest.mark.parametrize("stale", [{}, {"0.scale": torch.zeros(3)}])
def test_a_meta_buffer_that_is_not_persistent_is_never_loaded(load_into, stale):
    model = plain()
    model[0].register_buffer("scale", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(TracereelError, match=r"no values for 0\.scale\. A buffer that is not persistent"):
        load_into(model, plain().state_dict() | stale)


@pytest.mark.parametrize(("dropped", "gpu"), [("model.norm.weight", None), (None, 10)])
def test_a_refusal_leaves_a_tied_head_tied(load_into, dropped, gpu):
    model, untied = (LlamaForCausalLM(LlamaConfig(**SMALL, tie_word_embeddings=tie)).eval() for tie in (True, False))
    before = model(IDS).logits
    with pytest.raises(TracereelError, match=r"missing|budget"):
        load_into(model, {name: each for name, each in untied.state_dict().items() if name != dropped}, gpu=gpu)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model(IDS).logits, before)


def test_a_tie_that_was_lost_in_building_is_filled_from_its_twin(tmp_path):
    twin = BertForMaskedLM(BertConfig(**SMALL)).eval()
    nn.init.normal_(twin.cls.predictions.bias)
    twin.save_pretrained(tmp_path)
    with init_empty_weights():
        model = BertForMaskedLM(twin.config).eval()
    assert torch.equal(tracereel.offload(model, checkpoint=tmp_path, device="cpu")(IDS).logits, twin(IDS).logits)


SHARED, ENCODER, DECODER, HEAD = (
    f"{name}.weight" for name in ("model.shared", "model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head")
)


@pytest.mark.parametrize("building", [nullcontext, lambda: torch.device("meta"), init_empty_weights])
@pytest.mark.parametrize(
    "kept", [[SHARED], [HEAD], [SHARED, HEAD], [ENCODER, HEAD], [DECODER, HEAD], [ENCODER, DECODER]]
)
def test_tied_weights_that_are_stored_apart_go_where_from_pretrained_puts_them(tmp_path, building, kept):
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in BART_SIDE.items()}
    config = BartConfig(vocab_size=50, d_model=32, max_position_embeddings=16, **sizes)
    config.save_pretrained(tmp_path)
    state = {name: torch.randn_like(each) for name, each in BartForConditionalGeneration(config).state_dict().items()}
    dropped = {SHARED, ENCODER, DECODER, HEAD} - set(kept)
    save_file({name: state[name] for name in state.keys() - dropped}, tmp_path / "model.safetensors")
    expected = BartForConditionalGeneration.from_pretrained(tmp_path).state_dict()
    with building():
        built = BartForConditionalGeneration(config)
    for model in (
        tracereel.offload(built, checkpoint=tmp_path, device="cpu"),
        tracereel.load(tmp_path, device="cpu", auto_class=type(built)),
    ):
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_load_names_a_wrappers_prefix(tmp_path):
    model = LlamaForCausalLM(LlamaConfig(**SMALL))
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(prefix="_orig_mod."), tmp_path / "model.safetensors")
    with pytest.raises(TracereelError, match=r"names start with '_orig_mod\.'"):
        tracereel.load(tmp_path, device="cpu")


def test_a_stored_flag_that_equals_a_float_is_not_called_quantised(load_into):
    def flagged():
        net = nn.Sequential(nn.utils.parametrizations.weight_norm(linear()), linear())
        net.register_buffer("initialised", torch.tensor(1, dtype=torch.uint8))
        net.register_buffer("scale", torch.tensor(1.0))
        return net

    twin = flagged()
    assert torch.equal(load_into(flagged(), twin.state_dict())(X), twin(X))


@pytest.mark.parametrize(
    ("model", "state", "hint"),
    [
        (plain, lambda: nn.DataParallel(plain()).state_dict(), "checkpoint's names start with 'module.'"),
        (lambda: nn.ModuleDict({"net": plain()}), lambda: plain().state_dict(), "model's names start with 'net.'"),
        (plain, lambda: {"model": plain().state_dict(), "loss": torch.tensor(1.5)}, "weights under 'model'"),
        (plain, lambda: nn.ModuleDict({"a": plain(), "b": plain()}).state_dict(), "start with 'a.' and 'b.'"),
        (plain, lambda: {"other": torch.zeros(1)}, r"belong together\.$"),
    ],
)
def test_a_refusal_says_where_the_checkpoint_has_the_tensors(load_into, model, state, hint):
    with pytest.raises(TracereelError, match=hint):
        load_into(model(), state())
