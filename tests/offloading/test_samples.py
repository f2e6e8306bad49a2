"""What `tracereel offload` says when the input that was asked for does not suit the model."""

import pytest
import transformers
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from tests.commands import assert_bad_input
from tests.models import both_sides, edit_config, hub_folder, llama_config, save_model

SIZES = {"vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize(("model_type", "limit"), [("bert", 34), ("roberta", 32), ("mpnet", 32)])
def test_the_longest_prompt_named_works_and_a_token_more_does_not(cli, tmp_path, model_type, limit):
    config = transformers.AutoConfig.for_model(model_type, max_position_embeddings=34, intermediate_size=16, **SIZES)
    folder = save_model(tmp_path / "model", config, transformers.AutoModelForMaskedLM)
    assert cli("offload", folder, "--tokens", 1, "--prompt", "x" * limit).returncode == 0
    result = cli("offload", folder, "--tokens", 1, "--prompt", "x" * (limit + 1))
    assert_bad_input(result, f"handles {limit} tokens", "Shorten --prompt.")


def test_a_text_that_outgrows_the_decoder_is_put_down_to_its_length(cli, tmp_path):
    sizes = both_sides(side_layers=1, side_ffn_dim=16, side_attention_heads=2)
    config = transformers.LEDConfig(
        vocab_size=256, d_model=16, attention_window=4, max_decoder_position_embeddings=5, **sizes
    )
    folder = save_model(tmp_path / "model", config, transformers.AutoModelForSeq2SeqLM)
    assert_bad_input(cli("offload", folder, "--tokens", 9), "failed after 5 tokens", "Lower --tokens")
    assert cli("offload", folder, "--tokens", 5).returncode == 0


def test_so_is_one_that_fails_with_torchs_own_error(cli, tmp_path):
    config = transformers.MptConfig(vocab_size=256, d_model=16, n_heads=2, n_layers=2, max_seq_len=8)
    result = cli("offload", save_model(tmp_path / "model", config), "--prompt", "four", "--tokens", 9)
    assert_bad_input(result, "failed after 5 tokens", "Lower --tokens")


def test_a_bad_setting_is_not_put_down_to_the_length(cli, tmp_path):
    folder = save_model(tmp_path / "model", llama_config())
    (folder / "generation_config.json").write_text('{"bad_words_ids": [[5000]]}')
    result = cli("offload", folder)
    assert_bad_input(result, "5000", "Check its generation settings")


def test_nor_is_a_fault_of_the_device(cli, monkeypatch):
    def fail_later(self, hidden, forward=GPT2MLP.forward):
        if hidden.shape[1] == 1:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return forward(self, hidden)

    monkeypatch.setattr(GPT2MLP, "forward", fail_later)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        cli("offload", "toy")


def test_whisper_names_too_many_tokens(cli):
    result = cli("offload", hub_folder("openai/whisper-tiny"), "--tokens", 500)
    assert_bad_input(result, "cannot write 500 tokens", "448", "Lower --tokens")


@pytest.mark.parametrize("prompt", [[], ["--prompt", "hola"]])
def test_a_prompt_that_is_not_used_gets_a_warning(cli, tmp_path, prompt):
    config = transformers.ViTConfig(image_size=32, intermediate_size=16, **SIZES)
    result = cli("offload", save_model(tmp_path / "model", config, transformers.AutoModel), "--tokens", 1, *prompt)
    assert (result.returncode, "--prompt is not used" in result.stderr) == (0, bool(prompt))


@pytest.mark.parametrize("named", [["LlamaForCausalLM"], None])
def test_a_head_that_is_left_out_comes_with_advice_if_no_class_is_named(cli, tmp_path, named):
    folder = save_model(tmp_path / "model", llama_config(), transformers.AutoModelForSequenceClassification)
    edit_config(folder, architectures=named, tie_word_embeddings=True)
    said = " ".join(cli("plan", folder).stderr.split())
    assert "no place for score.weight" in said
    assert ("choose one with --auto-class" in said) == (not named)
