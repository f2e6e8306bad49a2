"""Adds the prompt and each token's text to the trace of a `generate` call."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import (
    AutoTokenizer,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
    StoppingCriteria,
    StoppingCriteriaList,
)

from simulator.devices.base import Mark
from simulator.devices.journal import Journal
from simulator.models.transformers_adapter import quiet_transformers
from simulator.offloading.cloning import allow_only_deep_copies
from simulator.offloading.engine import Engine
from simulator.offloading.graphs import uncompiled
from simulator.offloading.wrapping import wrap_method
from simulator.trace import events

_UNFINISHED_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = 4
_OPEN_ENDED = 2**62
_DRAFTING = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
# A model may make its own drafts, in calls of `generate` within that call. They can be thrown away.
_WITHOUT_TOKENS: ContextVar[object] = ContextVar("the model whose passes make no one token", default=None)


def folder_of(model: Any) -> Path:
    """Where `from_pretrained` found the model: a local folder, or one in the Hub's cache. Nothing is downloaded."""
    name = str(getattr(model, "name_or_path", "") or os.devnull)
    with suppress(ValueError):  # It is no Hub name.
        if not Path(name).exists() and isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached).parent
    return Path(name)


@functools.lru_cache(maxsize=4)
def find_tokenizer(folder: Path) -> Any:
    """The folder's tokenizer, or None if it has none that loads."""
    # Without its files, AutoTokenizer builds an empty tokenizer and raises nothing.
    if not any(path for pattern in ("tokenizer.json", "vocab.*", "*.model") for path in folder.glob(pattern)):
        return None
    try:
        with quiet_transformers():
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # The tokenizers library raises plain Exception for a damaged file.
        return None


class EachToken(StoppingCriteria):
    """Calls back with the ids so far after each token, and never stops the generation."""

    def __init__(self, callback: Callable[[torch.Tensor], None]) -> None:
        self._callback = callback

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        self._callback(input_ids)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


class _Speller:
    """The text that each new token adds. A character that takes several tokens is credited to the last."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._unspelled = 0

    def text(self, ids: torch.Tensor) -> str:
        if self._tokenizer is None:
            return "".join(f" #{id}" for id in ids.tolist())
        return str(self._tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))

    def prompt(self, ids: torch.Tensor) -> str:
        """Without the marks that the tokenizer puts around any text, such as T5's `</s>`."""
        marks: list[int] = []
        with suppress(Exception):  # Some tokenizers refuse plain text, each in its own way.
            marks = self._tokenizer("").input_ids if self._tokenizer is not None else []
        written = [index for index, id in enumerate(ids.tolist()) if id not in marks]
        return self.text(ids[written[0] : written[-1] + 1] if written else ids)

    def newest(self, ids: torch.Tensor) -> str:
        self._unspelled += 1
        # Some tokenizers spell a token differently at the start of a text, so decode it in context.
        recent = ids[-(self._unspelled + _CONTEXT_TOKENS) :]
        text = self.text(recent)
        if text.endswith(_UNFINISHED_CHARACTER) and self._unspelled < 4:
            return ""
        before, self._unspelled = self.text(recent[: -self._unspelled]), 0
        return text[len(before) :]


def follow_generation(model: PreTrainedModel, engine: Engine, folder: Path) -> None:
    journal = engine.journal

    @uncompiled
    def generate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with engine.session(), ExitStack() as stack:
            if engine.in_forward:  # The whole text is then part of that one pass.
                return original(*args, **kwargs)
            args, kwargs = engine.on_device(args, kwargs)
            config = _config_of(model, args, kwargs)
            if journal.recording and takes_criteria:
                stack.enter_context(noting_tokens(model, journal, engine.device.mark(), folder, args, kwargs))
            engine.begin_text(kwargs.get("max_new_tokens", getattr(config, "max_new_tokens", None)) or _OPEN_ENDED)
            if model.config.is_encoder_decoder:  # Even if its encoder has no weights of its own.
                engine.begin_step()
            return original(*args, **kwargs)

    if model.can_generate():
        # A checkpoint's own `generate` may take fewer options.
        parameters = generate_parameters(model).values()
        takes_criteria = any(each.kind is each.VAR_KEYWORD or each.name == "stopping_criteria" for each in parameters)
        wrap_method(model, "generate", generate)
        allow_only_deep_copies(model, engine)
        if (decoder := called_for_each_token(model)) is not model:
            wrap_method(decoder, "forward", engine.run_step)
            allow_only_deep_copies(decoder, engine)


def generate_parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.generate).parameters if model.can_generate() else {}


def called_for_each_token(model: PreTrainedModel) -> PreTrainedModel:
    """The model itself, unless it hands `generate` to its language model, as BLIP does."""
    if getattr(type(model), "generate", None) in (None, GenerationMixin.generate):
        return model
    parts = (getattr(model, name, None) for name in ("language_model", "text_decoder", "text_model", "thinker"))
    return next((part for part in parts if isinstance(part, PreTrainedModel) and part.can_generate()), model)


def _config_of(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A class's own `generate` may take something else second, as BLIP's takes the prompt."""
    given = (*args[1:2], kwargs.get("generation_config"))
    return next((each for each in given if isinstance(each, GenerationConfig)), model.generation_config)


@contextmanager
def noting_tokens(
    model: PreTrainedModel, journal: Journal, now: Mark, folder: Path, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[None]:
    """Goes around a call of `generate`. Notes the prompt, and adds to the `kwargs` what will note each token."""
    is_draft = _WITHOUT_TOKENS.get() is model
    if is_draft or len(args) >= 4 or not _one_token_per_pass(_config_of(model, args, kwargs), kwargs):
        before = _WITHOUT_TOKENS.set(model)
        try:
            yield
        finally:
            _WITHOUT_TOKENS.reset(before)
    else:
        _note_text(journal, now, _Speller(find_tokenizer(folder)), args, kwargs)
        yield


def _note_text(journal: Journal, now: Mark, speller: _Speller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    prompt: Any = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    is_text = isinstance(prompt, torch.Tensor) and prompt.ndim == 2 and not prompt.is_floating_point()
    text = speller.prompt(_first_row(prompt, kwargs.get("attention_mask"))) if is_text else ""
    journal.note(events.Prompt, now, text=text)

    def note_token(ids: torch.Tensor) -> None:
        journal.amend_last(events.Step, token=speller.newest(ids[0]))
        journal.flush()

    kwargs["stopping_criteria"] = StoppingCriteriaList(
        [EachToken(note_token), *(kwargs.get("stopping_criteria") or [])]
    )


def _first_row(ids: torch.Tensor, mask: Any) -> torch.Tensor:
    """Without its padding."""
    is_padded = isinstance(mask, torch.Tensor) and mask.shape == ids.shape
    return ids[0].cpu()[mask[0].cpu().bool()] if is_padded else ids[0]


def _one_token_per_pass(config: Any, kwargs: dict[str, Any]) -> bool:
    """Beam search and speculative decoding have no one token to show for a pass."""
    beams, *drafts = (kwargs.get(name, getattr(config, name, None)) for name in ("num_beams", *_DRAFTING))
    return beams in (None, 1) and not any(drafts) and kwargs.get("assistant_model") is None
