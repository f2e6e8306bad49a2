"""The text generation that `tracereel offload` runs, and its check against the model in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel, StoppingCriteriaList

from simulator.errors import InputError, RunError
from simulator.offloading.loading import Prepared
from simulator.offloading.tokens import EachToken, find_tokenizer
from simulator.offloading.transformers_adapter import quiet_transformers


@dataclass(frozen=True)
class Generation:
    """Greedy decoding of one prompt."""

    ids: torch.Tensor
    tokens: int
    tokenizer: Any

    @classmethod
    def checked(cls, prepared: Prepared, prompt: str, tokens: int) -> "Generation":
        model, name = prepared.model, prepared.source.name
        if not model.can_generate() or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
            raise InputError(
                f"{name} is a {type(model).__name__}, and this command runs causal language models. "
                "Use `tracereel.load` and call it with inputs of your own."
            )
        tokenizer = find_tokenizer(prepared.source.folder)
        if tokenizer is None:
            raise InputError(f"{name} has no tokenizer that loads. Save one into its folder, or use `tracereel.load`.")
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid UTF-8. Check the terminal's encoding.") from None
        with quiet_transformers():
            ids = tokenizer(prompt, return_tensors="pt").input_ids
        length, limit = ids.shape[1], getattr(model.config, "max_position_embeddings", None)
        if length == 0:
            raise InputError("The prompt is empty. Give --prompt some text to continue.")
        if (largest := int(ids.max())) >= (rows := len(model.get_input_embeddings().get_parameter("weight"))):
            raise InputError(
                f"The prompt has token {largest}, but {name} has embeddings for only {rows}. "
                "Its tokenizer and its weights do not belong together."
            )
        if limit is not None and length + tokens > limit:
            raise InputError(
                f"{name} handles {limit} tokens, but the prompt has {length} and {tokens} more were asked for. "
                "Shorten --prompt or lower --tokens."
            )
        return cls(ids, tokens, tokenizer)

    def run(self, model: Any, on_token: Callable[[], None], keep_logits: bool) -> tuple[torch.Tensor, ...]:
        with quiet_transformers():
            output = model.generate(
                self.ids,
                attention_mask=torch.ones_like(self.ids),
                max_new_tokens=self.tokens,
                tokenizer=self.tokenizer,
                do_sample=False,
                num_beams=1,
                output_logits=keep_logits,
                return_dict_in_generate=True,
                stopping_criteria=StoppingCriteriaList([_Progress(lambda ids: on_token())]),
            )
        return tuple(output.logits or ())


class _Progress(EachToken):
    """A class of its own, because `generate` expects one stopping criterion of each."""


def load_reference(prepared: Prepared) -> PreTrainedModel:
    """The whole model in memory. Its weights are cloned because a file's alignment changes the kernels chosen."""
    with quiet_transformers():
        model = type(prepared.model).from_pretrained(prepared.source.folder, dtype=prepared.model.config.dtype)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    return model


def require_identical(logits: tuple[torch.Tensor, ...], reference: tuple[torch.Tensor, ...]) -> None:
    for number, (ours, theirs) in enumerate(zip(logits, reference, strict=False), start=1):
        if not torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
            raise RunError(
                f"Check failed: the logits of token {number} differ from the in-memory model's "
                f"by up to {(ours - theirs).abs().max():.3g}."
            )
    if len(logits) != len(reference):
        raise RunError(f"Check failed: {len(logits)} tokens were made, but {len(reference)} by the in-memory model.")
