import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tracereel
from tests.models import decode_logits, hub_folder, ids, llama_config, reference, save_model, smallest

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
SEQ2SEQ = transformers.AutoModelForSeq2SeqLM


def without(folder, *fragments):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    kept = {name: tensor for name, tensor in tensors.items() if not any(each in name for each in fragments)}
    assert len(kept) < len(tensors)
    save_file(kept, folder / "model.safetensors")
    return folder


@pytest.fixture
def bart(tmp_path):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=257, d_model=32, forced_eos_token_id=None, **halves)
    return without(save_model(tmp_path / "bart", config, SEQ2SEQ), "final_logits_bias")


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_an_optional_tensor_gets_the_value_that_from_pretrained_gives(bart, dtype):
    expected, state = decode_logits(reference(bart, SEQ2SEQ, dtype)), torch.get_rng_state()
    for gpu in (smallest(bart, dtype=dtype), "100%"):
        assert torch.equal(decode_logits(tracereel.load(bart, gpu=gpu, dtype=dtype)), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_computing_it_leaves_a_refused_model_as_it_was(bart):
    model = reference(bart, SEQ2SEQ)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(tracereel.TracereelError, match="in 1 tensor"):
        tracereel.offload(model, checkpoint=without(bart, "encoder.layers.0.fc1.bias"))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Optional(transformers.LlamaForCausalLM):
    _keys_to_ignore_on_load_missing = ("lm_head", "offset", "unset")

    def __init__(self, config):
        super().__init__(config)
        self.lm_head.offset = torch.nn.Parameter(torch.empty(3))
        self.lm_head.unset = torch.nn.Parameter(torch.empty(3))

    def _init_weights(self, module):
        super()._init_weights(module)
        if hasattr(module, "offset"):
            transformers.initialization.constant_(module.offset, 2)
        elif module is self and hasattr(self.lm_head, "offset"):
            transformers.initialization.constant_(self.lm_head.offset, 3)


def test_an_optional_tensor_that_would_be_random_or_unset_is_missing(tmp_path):
    folder = without(save_model(tmp_path, llama_config()), "lm_head")
    with pytest.raises(tracereel.TracereelError, match=r"2 tensors: lm_head.weight is missing and lm_head.unset is"):
        tracereel.load(folder, auto_class=Optional)


def test_an_optional_tensor_that_two_modules_initialise_ends_as_in_from_pretrained(tmp_path):
    folder = save_model(tmp_path, llama_config())
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"lm_head.unset": torch.ones(3)}, folder / "model.safetensors")
    offset = tracereel.load(folder, auto_class=Optional).state_dict()["lm_head.offset"]
    assert torch.equal(offset, reference(folder, Optional).lm_head.offset)


def test_the_vector_for_masked_sound_is_left_out_and_refused_when_used(tmp_path):
    config = transformers.Wav2Vec2Config(**SMALL, conv_dim=(8,) * 7)
    folder = without(save_model(tmp_path, config, transformers.AutoModel), "masked_spec_embed")
    sound = torch.linspace(0, 900, 4000).sin()[None]
    with pytest.warns(UserWarning, match="Left out masked_spec_embed"):
        model = tracereel.load(folder)
    expected = reference(folder, transformers.AutoModel)(sound)[0]
    assert torch.equal(model(sound)[0], expected)
    with pytest.raises(tracereel.TracereelError, match="uses masked_spec_embed"):
        model(sound, mask_time_indices=torch.ones(expected.shape[:2], dtype=torch.bool))


def save_reader(folder):
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**SMALL, image_size=32), transformers.BertConfig(**SMALL, vocab_size=257)
    )
    return save_model(folder, config, transformers.AutoModelForImageTextToText)


def test_the_pooler_of_an_encoder_that_feeds_a_decoder_is_left_out(tmp_path):
    folder = without(save_reader(tmp_path), "pooler")
    inputs = {"pixel_values": torch.linspace(-1, 1, 3072).view(1, 3, 32, 32), "decoder_input_ids": ids()}
    with pytest.warns(UserWarning, match="Left out encoder.pooler.dense.weight and encoder.pooler.dense.bias"):
        model = tracereel.load(folder)
    assert torch.equal(model(**inputs).logits, reference(folder, type(model))(**inputs).logits)


def test_half_a_pooler_or_one_that_gives_an_output_is_missing(tmp_path):
    bert = save_model(tmp_path / "bert", transformers.BertConfig(**SMALL), transformers.AutoModel)
    for folder in (without(bert, "pooler"), without(save_reader(tmp_path / "reader"), "pooler.dense.bias")):
        with pytest.raises(tracereel.TracereelError, match=r"pooler.dense.bias is missing. Check that"):
            tracereel.load(folder)


def test_a_checkpoint_without_its_head_runs_as_the_error_advises(cli, tmp_path):
    folder = without(save_model(tmp_path / "model", llama_config()), "lm_head")
    refused = cli("offload", folder)
    assert refused.returncode == 2
    assert "--auto-class AutoModel" in " ".join(refused.stderr.split())
    run = cli("offload", folder, "--auto-class", "AutoModel", "--check", "--tokens", 1)
    assert run.returncode == 0, run.stderr
    planned = json.loads(cli("plan", folder, "--auto-class", "AutoModel", "--json").stdout)
    assert planned["parameters"] == reference(folder, transformers.AutoModel).num_parameters()


@pytest.mark.parametrize("wrong", ["Nonsense", "", "AutoTokenizer", "pipeline", torch.nn.Linear, 3])
def test_what_is_no_model_class_is_refused_before_the_model_is_sought(wrong):
    with pytest.raises(tracereel.TracereelError, match="is no model class"):
        tracereel.load("./nowhere", auto_class=wrong)


@pytest.mark.parametrize("other", ["BertModel", "AutoModelForCTC", "ViTModel", "PreTrainedModel"])
def test_a_class_for_another_kind_of_model_is_refused(llama, other):
    with pytest.raises(tracereel.TracereelError, match=other):
        tracereel.load(llama, auto_class=other)


@pytest.mark.slow
def test_the_published_wav2vec2_is_bit_identical(cli):
    result = cli("offload", hub_folder("facebook/wav2vec2-base-960h"), "--check", "--tokens", 1)
    assert result.returncode == 0, result.stderr
