"""`toy`: a small GPT with seeded random weights, saved as an ordinary checkpoint. Needs no network."""

import atexit
import functools
import shutil
import string
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from simulator.models.transformers_adapter import quiet_transformers

_BYTE_LEVEL_SPACE = "Ġ"


@functools.cache
def toy_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="tracereel-toy-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)

    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)

    config = GPT2Config(
        vocab_size=len(vocabulary),
        n_embd=256,
        n_layer=8,
        n_head=4,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), quiet_transformers():
        torch.default_generator.manual_seed(0)
        model = GPT2LMHeadModel(config)
        # Random weights write nonsense; keeping it to letters makes it printable nonsense.
        letters = {*string.ascii_lowercase, _BYTE_LEVEL_SPACE}
        model.generation_config.suppress_tokens = [i for symbol, i in vocabulary.items() if symbol not in letters]
        model.save_pretrained(folder, max_shard_size="10MB")
    return folder
