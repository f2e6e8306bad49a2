"""Whether two weights that a model ties stay tied, if its checkpoint stores both."""

import json
import warnings
from pathlib import Path

import torch
from transformers import PreTrainedModel

from simulator.models.checkpoint import Stored


def stays_tied(model: PreTrainedModel, name: str, stored: Stored, first_name: str, first: Stored) -> bool:
    """As in `from_pretrained`, their values decide. A plan from the Hub's headers has none, and must guess."""
    if (first.shape, first.dtype, len(first.parts)) != (stored.shape, stored.dtype, len(stored.parts)):
        return False
    if not first.parts[0].view.is_meta:
        return all(torch.equal(x.view, y.view) for x, y in zip(first.parts, stored.parts, strict=True))
    tied = not _is_declared_apart(model, name, first_name)
    warnings.warn(
        f"The headers cannot show whether {name} is a copy of {first_name}, so it is assumed "
        f"{'' if tied else 'not '}to be. Once the weights are downloaded, the plan is sure of it.",
        stacklevel=1,
    )
    return tied


def _is_declared_apart(model: PreTrainedModel, *names: str) -> bool:
    """Read from the file, since T5's config class ties the head whatever that says."""
    file = Path(model.config.name_or_path or "", "config.json")
    untied = file.is_file() and json.loads(file.read_bytes()).get("tie_word_embeddings") is False
    return untied and model.get_output_embeddings() in [model.get_submodule(n.rpartition(".")[0]) for n in names]
