"""What `tracereel offload` runs, and its check against the model in memory."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from simulator.errors import InputError, RunError
from simulator.models.skeleton import Skeleton
from simulator.models.tensors import tensors_in
from simulator.models.transformers_adapter import first_line, quiet_transformers
from simulator.offloading.samples import Sample, decoder_start, sample_for
from simulator.offloading.tokens import called_for_each_token, find_tokenizer
from simulator.trace.quantities import counted

_ABOUT_SHAPES = re.compile(r"size of (the )?tensor|out of (bounds|range)")
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
# A checkpoint's own settings that would change how many passes a token takes, or need more than the model.
_SET_ASIDE = (
    "assistant_early_exit",
    "cache_implementation",
    "dola_layers",
    "force_words_ids",
    "guidance_scale",
    "max_time",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)


@dataclass(frozen=True)
class Trial:
    """Greedy decoding of a sample input, or forward passes over it if the model does not generate."""

    sample: Sample
    steps: int
    generates: bool
    tokenizer: Any

    @classmethod
    def of(cls, skeleton: Skeleton, prompt: str, steps: int) -> "Trial":
        generates = skeleton.model.can_generate()
        sample = sample_for(skeleton.model, skeleton.source, prompt, steps * generates)
        return cls(sample, steps, generates, find_tokenizer(skeleton.source.folder) if generates else None)

    def run(self, model: Any, device: torch.device, on_step: Callable[[], None], keep: bool) -> list[torch.Tensor]:
        """Each step's logits, or else its first output, if they are to be kept."""
        inputs = {name: tensor.to(device) for name, tensor in self.sample.inputs.items()}
        outputs: list[torch.Tensor] = []
        passes = Counter[str]()

        def note(module: Any, args: Any, output: Any) -> None:
            passes["ended"] += 1
            if keep:
                outputs.append(tensors_in(output)[0].cpu())
            on_step()

        stepping = called_for_each_token(model) if self.generates else model
        try:
            with (
                quiet_transformers(),
                torch.no_grad(),
                stepping.register_forward_pre_hook(lambda *_: passes.update(["begun"])),
                stepping.register_forward_hook(note),
            ):
                if self.generates:
                    model.generate(**inputs, max_new_tokens=self.steps, **self._options(model))
                for _ in range(0 if self.generates else self.steps):
                    model(**inputs, **{name: ids.to(device) for name, ids in decoder_start(model).items()})
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            in_a_later_pass = self.generates and passes["begun"] > passes["ended"] > 0
            # torch reports shapes that do not match as it does a fault in the engine or the device.
            if isinstance(error, RuntimeError) and not (in_a_later_pass and _ABOUT_SHAPES.search(str(error))):
                raise
            explanation = self._explain(first_line(error).rstrip("."), passes["ended"], in_a_later_pass)
            raise InputError(f"{type(model).__name__} {explanation}") from error
        return outputs

    def _explain(self, cause: str, passes_ended: int, in_a_later_pass: bool) -> str:
        if in_a_later_pass:  # Only its length sets that apart from the first.
            return f"failed after {counted(passes_ended, 'token')}: {cause}. Lower --tokens."
        if self.generates and passes_ended:
            return f"ran, but could not choose a token: {cause}. Check its generation settings."
        if self.generates and "max_new_tokens" in cause:
            return f"cannot write {counted(self.steps, 'token')}: {cause}. Lower --tokens."
        return (
            f"does not run on {self.sample.description} alone: {cause}. "
            "Use `tracereel.load`, and call it with inputs of your own."
        )

    def _options(self, model: Any) -> dict[str, Any]:
        settings = model.generation_config
        plain = _GREEDY | {name: None for name in _SET_ASIDE if getattr(settings, name, None) is not None}
        # Whisper would spend a pass of its own on guessing the language.
        if getattr(settings, "is_multilingual", False):
            return plain | {"language": "en"}
        return plain | ({"tokenizer": self.tokenizer} if settings.stop_strings else {})


def require_identical(outputs: list[torch.Tensor], reference: list[torch.Tensor], what: str) -> None:
    if not reference:
        raise RunError("Nothing could be checked: this model generates without calling its own forward.")
    for number, (ours, theirs) in enumerate(zip(outputs, reference, strict=False), start=1):
        if not torch.equal(ours.contiguous().view(torch.uint8), theirs.contiguous().view(torch.uint8)):
            raise RunError(
                f"Check failed: the {what} {number} differ from the in-memory model's by up to "
                f"{(ours - theirs).abs().max():.3g}."
            )
    if len(outputs) != len(reference):
        raise RunError(f"Check failed: {len(outputs)} passes ran, but {len(reference)} in the in-memory model.")
