"""Random streams that samplers and datasets draw from without knowing, and that leave the user's own untouched."""

import random

import torch
from numpy.random import MT19937, BitGenerator
from numpy.random.mtrand import get_bit_generator, set_bit_generator


def epoch_generator(seed: int, epoch: int) -> torch.Generator:
    """Seeded as `DistributedSampler` seeds its own."""
    return torch.Generator().manual_seed((seed + epoch) % 2**64)


class Randomness:
    """Inside `with`, Python's, NumPy's and torch's global generators are these. The next `with` goes on from there."""

    def __init__(self, seed: int, epoch: int) -> None:
        generator = epoch_generator(seed, epoch)
        self._torch = generator.get_state()
        self._python = random.Random(generator.initial_seed()).getstate()
        self._numpy: BitGenerator = MT19937(generator.initial_seed())

    def _swap(self, *exception: object) -> None:
        held = torch.get_rng_state(), random.getstate(), get_bit_generator()
        torch.set_rng_state(self._torch)
        random.setstate(self._python)
        set_bit_generator(self._numpy)
        self._torch, self._python, self._numpy = held

    __enter__ = __exit__ = _swap
