"""Checkpoints whose tensors transformers rearranges on loading."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tracereel
from simulator.models import fusing
from simulator.models.checkpoint import Stored
from tests.models import decode_logits, reference, smallest

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 48}
TEXT = SIZES | {"vocab_size": 128, "num_key_value_heads": 2, "eos_token_id": None}
EXPERTS = TEXT | {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
LATENT = EXPERTS | {"kv_lora_rank": 8, "q_lora_rank": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
INKLING = EXPERTS | {
    "head_dim": 16,
    "swa_head_dim": 16,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "unpadded_vocab_size": 120,
}
FAMILIES = {
    # Its file holds the queries, keys and values as one tensor, of unequal parts.
    "param2moe": EXPERTS | {"num_key_value_heads": 1, "head_dim": 16, "n_routed_experts": 8, "pad_token_id": None},
    "kimi_k25": {"text_config": LATENT, "vision_config": SIZES, "projection_hidden_size": 32},
    "mistral_large4": {"text_config": LATENT | {"index_n_heads": 2}, "vision_config": SIZES | {"head_dim": 16}},
    "ernie4_5_vl_moe": {
        "text_config": TEXT
        | {
            "moe_intermediate_size": [16, 8],
            "moe_num_experts": 6,
            "moe_k": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
        },
        "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 48},
    },
    "inkling_mm_model": {
        "text_config": INKLING | {"mlp_layer_types": ["dense", "sparse"]},
        "vision_config": {"hidden_size": 32, "n_layers": 1, "patch_size": 2, "text_hidden_size": 32},
        "audio_config": {"n_mel_bins": 2, "mel_vocab_size": 4, "text_hidden_size": 32},
    },
    "inkling2_text": INKLING,
    "inkling2_loop_text": INKLING
    | {
        "num_hidden_layers": 6,
        "n_layers_per_attn_res_block": 2,
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
    },
}


def save_family(folder, model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    config = transformers.AutoConfig.for_model(model_type, **FAMILIES[model_type])
    multimodal = "vision_config" in FAMILIES[model_type]
    auto_class = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)  # Zeros and ones would look right in any order.
    model.save_pretrained(folder)
    return auto_class


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_weight_and_the_logits_equal_those_of_from_pretrained(tmp_path, model_type):
    whole = reference(tmp_path, save_family(tmp_path, model_type))
    for gpu, cpu in ((smallest(tmp_path), 0), (None, "50%")):
        model = tracereel.load(tmp_path, gpu=gpu, cpu=cpu)
        torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
        assert torch.equal(decode_logits(model), decode_logits(whole))


@pytest.mark.parametrize(
    ("model_type", "ending", "damaged", "words"),
    [
        ("kimi_k25", "wqkv.weight", lambda key, tensor: {key: tensor[:90]}, "does not divide into 4 equal parts"),
        ("inkling2_text", "w13_weight", lambda key, tensor: {key: tensor.flatten()}, "too few dimensions"),
        ("inkling2_loop_text", "w2_weight", lambda key, tensor: {f"{key}_scale": tensor.clone()}, "quantised"),
    ],
)
def test_a_tensor_that_cannot_be_converted_is_named(tmp_path, model_type, ending, damaged, words):
    save_family(tmp_path, model_type)
    tensors = load_file(tmp_path / "model.safetensors")
    key = next(key for key in tensors if key.endswith(ending))
    save_file(tensors | damaged(key, tensors[key]), tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    with pytest.raises(tracereel.TracereelError, match=rf"layers\.\d.* cannot be streamed .*{words}"):
        tracereel.load(tmp_path)


def test_a_fused_tensor_with_one_quantised_part_is_refused():
    parts = [Stored.whole("", torch.zeros(2, 2, dtype=dtype)) for dtype in (torch.float32, torch.int8)]
    with pytest.raises(tracereel.TracereelError, match="experts is stored as int8"):
        fusing.concatenated(parts, 0).problem("experts", torch.empty(4, 2))


@pytest.mark.parametrize("seed", range(30))
def test_any_chain_of_cuts_and_joins_equals_torchs(seed):
    rng, expected = random.Random(seed), torch.arange(4 * 6 * 8.0).view(4, 6, 8)
    stored = Stored.whole("", expected)
    for _ in range(6):
        dim = rng.randrange(-3, 3)
        length = expected.shape[dim]
        cut = slice(rng.randrange(length), rng.choice([None, length + 3]), rng.randint(1, 3))
        piece = expected.index_select(dim, torch.arange(length)[cut])
        stored = fusing.concatenated([fusing.sliced(stored, dim, cut), stored], dim)
        stored, expected = fusing.transposed(stored, dim, 0), torch.cat([piece, expected], dim).transpose(dim, 0)
    values = torch.full(stored.shape, torch.nan)
    for part in stored.parts:
        values[part.place] = part.view
    assert torch.equal(values, expected)
    assert sum(part.view.numel() for part in stored.parts) == expected.numel()
