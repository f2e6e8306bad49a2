"""Models for the tests: real ones from the Hub, and small seeded ones built from a config."""

import json
import os
import shutil
import sys
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, LlamaConfig, MimiConfig

from simulator.errors import InputError
from simulator.models.skeleton import Skeleton
from simulator.models.sources import locate
from simulator.offloading.arrangement import Options
from simulator.offloading.loading import arrange

GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def hub_folder(name):
    """Skips the test when working offline, but never in CI."""
    try:
        return locate(name).folder
    except InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def llama_config(layers=4, width=64, **overrides):
    sizes = {"vocab_size": 256, "intermediate_size": 2 * width, "num_attention_heads": 2} | overrides
    return LlamaConfig(num_hidden_layers=layers, hidden_size=width, eos_token_id=None, bos_token_id=None, **sizes)


def both_sides(**sizes):
    return {name.replace("side", side): size for side in ("encoder", "decoder") for name, size in sizes.items()}


def save_model(folder, config, auto_class=AutoModelForCausalLM, **save_options):
    """Saves seeded weights, with the toy's byte tokenizer and its taste for letters."""
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    toy = locate("toy").folder
    if model.can_generate():
        model.generation_config.suppress_tokens = type(model.generation_config).from_pretrained(toy).suppress_tokens
    model.save_pretrained(folder, **save_options)
    for path in toy.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def save_mimi(folder, causal):
    """Its convolutions keep their paddings in plain attributes, and read them only if they are not causal."""
    sizes = {
        "hidden_size": 32,
        "num_filters": 4,
        "num_hidden_layers": 1,
        "intermediate_size": 32,
        "upsample_groups": 32,
    }
    config = MimiConfig(**sizes, num_quantizers=2, codebook_size=16, use_causal_conv=causal)
    return save_model(folder, config, AutoModel)


@contextmanager
def edited_checkpoint(folder):
    """Gives the stored tensors, and saves what is left of them. They are cloned, since the file is mapped."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_own_code(llama, tmp_path, monkeypatch, methods=""):
    folder = shutil.copytree(llama, tmp_path / "custom")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", [*sys.path])
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n" + methods
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, model_type="own", architectures=["OwnModel"], auto_map=auto_map)
    return folder


def reference(folder, auto_class=AutoModelForCausalLM, dtype="auto", **options):
    model = auto_class.from_pretrained(folder, **options, **({"dtype": dtype} if dtype else {}))
    for parameter in (*model.parameters(), *model.buffers()):
        parameter.data = parameter.data.clone()
    return model


def arranged(model, dtype=None, **options):
    skeleton = Skeleton.of(model, dtype)
    return skeleton, arrange(skeleton, Options.checked(**options))


def smallest(model, **options):
    return arranged(model, **options)[1].smallest_budget


def ids(length=6):
    return torch.arange(65, 65 + length)[None]


def generate(model, tokens, prompt=None, **options):
    prompt = (ids() if prompt is None else prompt).to(model.device)
    options = {"do_sample": False, "min_new_tokens": tokens} | options
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, **options)


def decode_logits(model, tokens=4):
    return torch.stack(generate(model, tokens, output_logits=True, return_dict_in_generate=True).logits)
