"""The parts of a transformers model that read its input once, however many tokens it then generates."""

from contextlib import suppress
from typing import Any

from torch import nn


def is_pretrained(model: nn.Module) -> bool:
    """By name, since importing transformers takes seconds."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def encoder_modules(model: Any) -> set[nn.Module]:
    """All within the encoder of an encoder-decoder, or the image and sound towers of a language model."""
    if not is_pretrained(model) or not model.can_generate():
        return set()
    lookups = [{"modality": "image"}, {"modality": "audio"}, *([{}] if model.config.is_encoder_decoder else [])]
    found: set[nn.Module] = set()
    for lookup in lookups:
        with suppress(TypeError, AttributeError, ValueError):  # A class's own lookup may know no modalities.
            encoder = model.get_encoder(**lookup)
            if encoder not in (model, model.base_model):  # That is how it says that there is none.
                found.update(encoder.modules())
    return found
