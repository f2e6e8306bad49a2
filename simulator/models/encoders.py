"""The parts of a transformers model that read its input once, however many tokens it then generates."""

from contextlib import suppress
from typing import Any

from torch import nn


def is_pretrained(model: nn.Module) -> bool:
    """By name, since importing transformers takes seconds."""
    return any(
        kind.__name__ == "PreTrainedModel" and kind.__module__.startswith("transformers.")
        for kind in type(model).__mro__
    )


def generator_in(model: nn.Module) -> Any:
    """The transformers model that generates: itself, or the only one that it wraps, as peft's do. Or else None."""

    def outermost(module: Any) -> set[nn.Module]:
        if is_pretrained(module):
            return {module} if module.can_generate() else set()
        return {found for child in module.children() for found in outermost(child)}

    found = outermost(model)
    return found.pop() if len(found) == 1 else None


def encoder_modules(root: nn.Module) -> set[nn.Module]:
    """All within the encoder of an encoder-decoder, or the image and sound towers of a language model."""
    if (model := generator_in(root)) is None:
        return set()
    lookups = [{"modality": "image"}, {"modality": "audio"}, *([{}] if model.config.is_encoder_decoder else [])]
    found: set[nn.Module] = set()
    for lookup in lookups:
        with suppress(TypeError, AttributeError, ValueError):  # A class's own lookup may know no modalities.
            encoder = model.get_encoder(**lookup)
            if encoder not in (model, model.base_model):  # That is how it says that there is none.
                found.update(encoder.modules())
    return found
