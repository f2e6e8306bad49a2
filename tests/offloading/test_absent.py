import json

import pytest
import torch
import transformers

import tracereel
from simulator.models.sources import locate
from tests.models import (
    both_sides,
    decode_logits,
    edited_checkpoint,
    hub_folder,
    ids,
    llama_config,
    reference,
    save_model,
    smallest,
)

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
SEQ2SEQ = transformers.AutoModelForSeq2SeqLM


def without(folder, *fragments):
    with edited_checkpoint(folder) as tensors:
        dropped = [name for name in tensors if any(each in name for each in fragments)]
        assert dropped
        for name in dropped:
            del tensors[name]
    return folder


def bart_config(**overrides):
    halves = both_sides(side_layers=2, side_attention_heads=2, side_ffn_dim=48)
    return transformers.BartConfig(vocab_size=257, d_model=32, forced_eos_token_id=None, **halves, **overrides)


@pytest.fixture
def bart(tmp_path):
    return without(save_model(tmp_path / "bart", bart_config(), SEQ2SEQ), "final_logits_bias")


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_an_optional_tensor_gets_the_value_that_from_pretrained_gives(bart, dtype):
    expected, state = decode_logits(reference(bart, SEQ2SEQ, dtype)), torch.get_rng_state()
    for gpu in (smallest(bart, dtype=dtype), "100%"):
        assert torch.equal(decode_logits(tracereel.load(bart, gpu=gpu, dtype=dtype)), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_marians_positions_are_computed_without_its_head_too(tmp_path):
    halves = both_sides(side_layers=2, side_attention_heads=2, side_ffn_dim=48)
    tokens = {"pad_token_id": 0, "decoder_start_token_id": 0, "forced_eos_token_id": None}
    config = transformers.MarianConfig(vocab_size=257, d_model=32, **tokens, **halves)
    folder = save_model(tmp_path, config, SEQ2SEQ)
    model, expected = tracereel.load(folder, auto_class="AutoModel"), reference(folder, transformers.AutoModel)
    assert torch.equal(model(ids(), decoder_input_ids=ids())[0], expected(ids(), decoder_input_ids=ids())[0])


def test_computing_it_leaves_a_refused_model_as_it_was(bart):
    model = reference(bart, SEQ2SEQ)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(tracereel.TracereelError, match="in 1 tensor"):
        tracereel.offload(model, checkpoint=without(bart, "encoder.layers.0.fc1.bias"))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_batch_norms_counts_start_at_zero_in_a_transformers_model(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    folder = without(save_model(tmp_path, config, transformers.AutoModel), "num_batches_tracked")
    model, expected = tracereel.load(folder), reference(folder, transformers.AutoModel)
    image = torch.linspace(-1, 1, 3072).view(1, 3, 32, 32)
    assert torch.equal(model(image)[0], expected(image)[0])
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_and_in_any_module_but_its_statistics_are_still_missing(tmp_path):
    def net():
        return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)).eval()

    def offloaded_without(fragment):
        torch.save({name: value for name, value in plain.state_dict().items() if fragment not in name}, path)
        with torch.device("meta"):
            model = net()
        return tracereel.offload(model, checkpoint=path)

    plain, path, x = net(), tmp_path / "old.bin", torch.linspace(-1, 1, 16).view(2, 8)
    assert torch.equal(offloaded_without("num_batches_tracked")(x), plain(x))
    with pytest.raises(tracereel.TracereelError, match=r"1 tensor: 1.running_var is missing"):
        offloaded_without("running_var")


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


@pytest.mark.filterwarnings("ignore:The checkpoint lacks")
def test_an_optional_tensor_that_would_be_random_or_unset_is_missing(tmp_path):
    folder = without(save_model(tmp_path, llama_config()), "lm_head")
    with pytest.raises(tracereel.TracereelError, match=r"2 tensors: lm_head.weight is missing and lm_head.unset is"):
        tracereel.load(folder, auto_class=Optional)


def test_an_optional_tensor_that_two_modules_initialise_ends_as_in_from_pretrained(tmp_path):
    folder = save_model(tmp_path, llama_config())
    with edited_checkpoint(folder) as tensors:
        tensors["lm_head.unset"] = torch.ones(3)
    with pytest.warns(UserWarning, match="lacks lm_head.offset. As in from_pretrained"):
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
    with pytest.raises(tracereel.TracereelError, match="uses masked_spec_embed, which the checkpoint lacks"):
        model(sound, mask_time_indices=torch.ones(expected.shape[:2], dtype=torch.bool))


def save_reader(folder):
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**SMALL, image_size=32), transformers.BertConfig(**SMALL, vocab_size=257)
    )
    config.decoder_start_token_id = 1
    return save_model(folder, config, transformers.AutoModelForImageTextToText)


def test_the_pooler_of_an_encoder_that_feeds_a_decoder_is_left_out(tmp_path):
    folder = without(save_reader(tmp_path), "pooler")
    inputs = {"pixel_values": torch.linspace(-1, 1, 3072).view(1, 3, 32, 32), "decoder_input_ids": ids()}
    with pytest.warns(UserWarning, match="Left out encoder.pooler.dense.weight and encoder.pooler.dense.bias"):
        model = tracereel.load(folder)
    assert torch.equal(model(**inputs).logits, reference(folder, type(model))(**inputs).logits)


def test_accelerates_failure_on_a_tensor_that_is_not_stored_is_explained(cli, tmp_path):
    folder = without(save_reader(tmp_path / "model"), "pooler")
    result = cli("offload", folder, "--engine", "accelerate", "--tokens", 1, "--gpu", "30%")
    assert "Accelerate looked for encoder.pooler.dense" in result.stderr
    assert "Left out" not in result.stderr


def test_a_bare_encoder_without_its_pooler_gives_no_pooled_output(tmp_path):
    folder = save_model(tmp_path, transformers.BertConfig(**SMALL, vocab_size=257), transformers.AutoModelForMaskedLM)
    with pytest.warns(UserWarning, match="Left out pooler.dense.weight"):
        output = tracereel.load(folder, auto_class="AutoModel")(ids())
    assert torch.equal(output.last_hidden_state, reference(folder, transformers.AutoModel)(ids()).last_hidden_state)
    assert output.pooler_output is None


def test_half_a_pooler_or_one_that_a_head_reads_is_missing(tmp_path):
    config = transformers.BertConfig(**SMALL, vocab_size=257)
    bert = save_model(tmp_path / "bert", config, transformers.AutoModelForSequenceClassification)
    for folder in (without(bert, "pooler"), without(save_reader(tmp_path / "reader"), "pooler.dense.bias")):
        with pytest.raises(tracereel.TracereelError, match=r"pooler.dense.bias is missing"):
            tracereel.load(folder)


def test_no_other_class_is_advised_if_the_rest_does_not_fit_either(tmp_path):
    with pytest.raises(tracereel.TracereelError, match=r"belong together\.$"):
        tracereel.load(without(save_model(tmp_path, llama_config()), "lm_head", "model.norm"))


def test_a_class_of_another_family_reads_the_config_with_its_own_defaults(tmp_path):
    folder = save_model(tmp_path, transformers.BertConfig(**SMALL, vocab_size=257), transformers.AutoModel)
    config = json.loads((folder / "config.json").read_text())
    del config["pad_token_id"]  # RoBERTa counts positions from its own, which is not BERT's.
    (folder / "config.json").write_text(json.dumps(config))
    model = tracereel.load(folder, auto_class="RobertaModel")
    assert torch.equal(model(ids())[0], reference(folder, transformers.RobertaModel)(ids())[0])


@pytest.mark.parametrize("head", ["AutoModelForSequenceClassification", "AutoModelForQuestionAnswering"])
def test_an_encoder_decoder_with_a_head_gets_a_fitting_sample(cli, tmp_path, head):
    (end,) = transformers.AutoTokenizer.from_pretrained(locate("toy").folder)("!").input_ids
    folder = save_model(tmp_path / "model", bart_config(eos_token_id=end), getattr(transformers, head))
    result = cli("offload", folder, "--prompt", "Hello!", "--check", "--tokens", 1)
    assert result.returncode == 0, result.stderr
    assert "warning" not in cli("plan", folder).stderr


def test_a_checkpoint_without_its_head_runs_as_the_error_advises(cli, tmp_path):
    folder = without(save_model(tmp_path / "model", llama_config()), "lm_head")
    refused = cli("offload", folder)
    assert refused.returncode == 2
    assert "--auto-class AutoModel" in " ".join(refused.stderr.split())
    run = cli("offload", folder, "--auto-class", "AutoModel", "--check", "--tokens", 1)
    assert run.returncode == 0, run.stderr
    planned = json.loads(cli("plan", folder, "--auto-class", "AutoModel", "--json").stdout)
    assert planned["parameters"] == reference(folder, transformers.AutoModel).num_parameters()


@pytest.mark.parametrize("wrong", ["Nonsense", "", "AutoTokenizer", "AutoVideoProcessor", torch.nn.Linear, 3])
def test_what_is_no_model_class_is_refused_before_the_model_is_sought(wrong):
    with pytest.raises(tracereel.TracereelError, match=r"is no model class|Cannot use AutoVideoProcessor"):
        tracereel.load("./nowhere", auto_class=wrong)


@pytest.mark.parametrize("other", ["BertModel", "AutoModelForCTC", "ViTModel", "PreTrainedModel"])
@pytest.mark.filterwarnings("ignore:Left out")
def test_a_class_for_another_kind_of_model_is_refused(llama, other):
    with pytest.raises(tracereel.TracereelError, match=other):
        tracereel.load(llama, auto_class=other)


@pytest.mark.slow
def test_the_published_wav2vec2_is_bit_identical(cli):
    result = cli("offload", hub_folder("facebook/wav2vec2-base-960h"), "--check", "--tokens", 1)
    assert result.returncode == 0, result.stderr
