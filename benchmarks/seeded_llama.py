"""A 6.5 GB Llama with seeded weights, made on the GPU. It needs no network, and writes nonsense in letters.

python -m benchmarks.seeded_llama FOLDER
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig

from simulator.models.toy import toy_folder

_BYTES, _VOCABULARY = 256, 4096


def save_seeded_llama(folder: Path) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=4096, intermediate_size=11008, num_hidden_layers=16, vocab_size=_VOCABULARY, eos_token_id=None
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    not_letters = GenerationConfig.from_pretrained(toy_folder()).suppress_tokens
    model.generation_config.suppress_tokens = [*not_letters, *range(_BYTES, _VOCABULARY)]
    model.save_pretrained(folder)
    for path in toy_folder().glob("tokenizer*"):
        shutil.copy(path, folder)
    return model


if __name__ == "__main__":
    save_seeded_llama(Path(sys.argv[1]))
