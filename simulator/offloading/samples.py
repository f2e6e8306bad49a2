"""A fitting input for a text, image or speech model, with no file to download."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from simulator.errors import InputError
from simulator.models.sources import Source
from simulator.models.transformers_adapter import quiet_transformers
from simulator.offloading.tokens import find_tokenizer, generate_parameters

_SAMPLING_RATE = 16_000


@dataclass(frozen=True)
class Sample:
    inputs: dict[str, torch.Tensor]
    description: str


def sample_for(model: PreTrainedModel, source: Source, prompt: str | None, new_tokens: int = 0) -> Sample:
    """Without a `prompt`, a text model gets eight arbitrary tokens, which needs no tokenizer."""
    kind, config = model.main_input_name, model.config
    if "thinker_max_new_tokens" in generate_parameters(model):
        raise InputError(
            f"{source.name} goes on to speak after it writes, whatever number of tokens is asked for. "
            f"To run the part that writes, pass --auto-class {type(model.thinker).__name__}."
        )
    if kind == "input_ids":
        ids = _arbitrary_ids(config) if prompt is None else _token_ids(model, source, prompt, new_tokens)
        masked = "attention_mask" in inspect.signature(model.forward).parameters
        return Sample({kind: ids} | ({"attention_mask": torch.ones_like(ids)} if masked else {}), "text")
    if kind == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        size = getattr(vision, "image_size", None) or 224
        height, width = (size, size) if isinstance(size, int) else size
        y, x = torch.meshgrid(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij")
        rings = [
            torch.cos((8 + 3 * channel) * torch.hypot(x, y)) for channel in range(getattr(vision, "num_channels", 3))
        ]
        return Sample({kind: torch.stack(rings)[None].to(model.dtype)}, f"a {width}×{height} test pattern")
    tone = 0.3 * torch.sin(2 * math.pi * 440 / _SAMPLING_RATE * torch.arange(_SAMPLING_RATE))
    if kind == "input_values":
        if channels := getattr(config, "audio_channels", None):  # Codecs take an axis more than speech encoders.
            tone = tone.repeat(channels, 1)
        return Sample({kind: tone[None].to(model.dtype)}, "one second of a 440 Hz tone")
    if kind == "input_features":
        return Sample({kind: _features(source, tone).to(model.dtype)}, "one second of a 440 Hz tone")
    raise InputError(
        f"{source.name} is a {type(model).__name__}, which takes {kind}, and no sample of that can be made. "
        "Use `tracereel.load`, and call it with inputs of your own."
    )


def decoder_start(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """What an encoder-decoder model needs besides, when it is called and not asked to generate."""
    if not model.config.is_encoder_decoder or "decoder_input_ids" not in inspect.signature(model.forward).parameters:
        return {}
    # These heads read one decoder state for each input token, and make the decoder's input themselves.
    if type(model).__name__.endswith(("ForSequenceClassification", "ForQuestionAnswering")):
        return {}
    return {"decoder_input_ids": torch.tensor([[getattr(model.config, "decoder_start_token_id", None) or 0]])}


def _arbitrary_ids(config: Any) -> torch.Tensor:
    """An encoder-decoder's classifier reads the state at the token that ends the text, and so needs one."""
    end = getattr(config, "eos_token_id", None)
    ends = config.is_encoder_decoder and isinstance(end, int)
    return torch.tensor([[1] * 7 + [end if ends else 1]])


def _features(source: Source, sound: torch.Tensor) -> torch.Tensor:
    from transformers import AutoFeatureExtractor

    try:
        extractor: Any = AutoFeatureExtractor.from_pretrained(source.folder, trust_remote_code=source.trusted)
    except (OSError, ValueError, ImportError):
        raise InputError(f"{source.name} has no feature extractor that loads. Save one into its folder.") from None
    features: torch.Tensor = extractor(
        sound.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt"
    ).input_features
    return features


def _embedding_rows(model: PreTrainedModel) -> float:
    """Unlimited for a model with no one table of tokens, such as CANINE, which hashes characters."""
    try:
        return len(model.get_input_embeddings().get_parameter("weight"))
    except (NotImplementedError, AttributeError):
        return math.inf


def _longest_text(model: PreTrainedModel) -> float:
    positions = getattr(model.config, "max_position_embeddings", None) or -1  # XLNet says -1 for no limit.
    if positions <= 0:
        return math.inf
    return positions if model.can_generate() else positions - _first_position(model)


def _first_position(model: PreTrainedModel) -> int:
    """RoBERTa and its relatives number the positions from after the padding token's id, but not in `generate`."""
    for module in model.modules():
        padding = getattr(getattr(module, "position_embeddings", None), "padding_idx", None)
        if padding is not None and padding == getattr(module, "padding_idx", None):
            return int(padding) + 1
    return 0


def _token_ids(model: PreTrainedModel, source: Source, prompt: str, new_tokens: int) -> torch.Tensor:
    name, tokenizer = source.name, find_tokenizer(source.folder)
    if tokenizer is None:
        raise InputError(f"{name} has no tokenizer that loads. Save one into its folder, or use `tracereel.load`.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt is not valid UTF-8. Check the terminal's encoding.") from None
    with quiet_transformers():
        ids: torch.Tensor = tokenizer(prompt, return_tensors="pt").input_ids
    length, limit = ids.shape[1], _longest_text(model)
    if length == 0:
        raise InputError("The prompt is empty. Give --prompt some text to continue.")
    if (largest := int(ids.max())) >= (rows := _embedding_rows(model)):
        raise InputError(
            f"The prompt has token {largest}, but {name} has embeddings for only {rows}. "
            "Its tokenizer and its weights do not belong together."
        )
    if limit < (max(length, new_tokens) if model.config.is_encoder_decoder else length + new_tokens):
        more, or_fewer = (f" and {new_tokens} more were asked for", " or lower --tokens") if new_tokens else ("", "")
        raise InputError(
            f"{name} handles {limit} tokens, but the prompt has {length}{more}. Shorten --prompt{or_fewer}."
        )
    return ids
