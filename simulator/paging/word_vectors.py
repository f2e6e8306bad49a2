"""What `tracereel table` runs: skip-gram word vectors with negative sampling, in one table."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from simulator.errors import InputError
from simulator.paging.embedding import PagedEmbedding
from simulator.paging.matrices import Array
from simulator.paging.optimizer import PagedOptimizer
from simulator.paths import expanded

_NEIGHBOURS = np.array([-2, -1, 1, 2])
_NEGATIVES = 16
_LONGEST_WORD = 40


@dataclass(frozen=True)
class Corpus:
    name: str
    words: list[str]  # by row
    ids: Array  # the text

    @classmethod
    def of(cls, file: Path | None, most_words: int | None) -> "Corpus":
        text = _documentation() if file is None else _text_of(file)
        tokens = [word for word in re.findall(r"[^\W\d_]+", text.lower()) if len(word) <= _LONGEST_WORD]
        words = sorted(word for word, _ in Counter(tokens).most_common(most_words))
        rows = {word: row for row, word in enumerate(words)}
        ids = np.array([rows[word] for word in tokens if word in rows], np.int64)
        if len(words) < 2 or len(ids) <= len(_NEIGHBOURS):
            raise InputError(
                f"{file or 'The text'} has too few words to learn from: {len(ids)}, of which {len(words)} differ."
            )
        return cls("Python's documentation" if file is None else file.name, words, ids)


def _documentation() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InputError("This Python comes without its documentation topics. Give --text FILE.") from None
    return "\n".join(topics.values())


def _text_of(file: Path) -> str:
    try:
        data = expanded(file).read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text, at byte {error.start}. Convert it.") from None


def train(
    table: PagedEmbedding, optimizer: PagedOptimizer, corpus: Corpus, steps: int, batch_size: int
) -> Iterator[float]:
    """Each step pulls a passage's words towards their neighbours, and away from random words. Yields losses."""
    generator, ids, reach = np.random.default_rng(0), corpus.ids, int(_NEIGHBOURS.max())
    length = min(batch_size, len(ids) - 2 * reach)
    noise = np.cumsum(np.bincount(ids) ** 0.75)
    for _ in range(steps):
        places = generator.integers(reach, len(ids) - reach - length + 1) + np.arange(length)
        centres = table(ids[places])
        near = (table(ids[places[:, None] + _NEIGHBOURS]) * centres[:, None]).sum(-1)
        far = centres @ table(np.searchsorted(noise, generator.random(_NEGATIVES) * noise[-1])).T
        loss: torch.Tensor = -logsigmoid(near).mean() - logsigmoid(-far).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
