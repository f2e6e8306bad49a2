"""What `tracereel pipeline` runs: a causal language model as a sequence of layers, on seeded random tokens."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from simulator.errors import InputError, RunError
from simulator.models.skeleton import Skeleton, load_reference
from simulator.models.transformers_adapter import match_checkpoint
from simulator.pipelining.pipeline import Pipeline
from simulator.pipelining.weights import stored_by_identity
from simulator.progress import Progress

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
_ROUNDING = 1e-3  # of a tensor's largest value; float32 sums in another order differ by about a hundredth of this


class _Embedding(nn.Module):
    def __init__(self, tokens: nn.Module, positions: nn.Module | None) -> None:
        super().__init__()
        self.tokens, self.positions = tokens, positions

    def forward(self, ids: torch.Tensor) -> Any:
        hidden = self.tokens(ids)
        return (
            hidden if self.positions is None else hidden + self.positions(torch.arange(ids.shape[1], device=ids.device))
        )


class _Block(nn.Module):
    """With no mask, transformers' `sdpa` attention is causal."""

    def __init__(self, block: nn.Module, rotary: nn.Module | None) -> None:
        super().__init__()
        self.block, self.rotary = block, rotary

    def forward(self, hidden: torch.Tensor) -> Any:
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        output = self.block(
            hidden, **({} if self.rotary is None else {"position_embeddings": self.rotary(hidden, positions)})
        )
        return output[0] if isinstance(output, tuple) else output


def as_layers(skeleton: Skeleton) -> nn.Sequential:
    model: Any = skeleton.model
    kind, body = model.config.model_type, model.base_model
    if (
        kind not in ("gpt2", *_LLAMA_LIKE)
        or not hasattr(model, "lm_head")
        or model.config._attn_implementation != "sdpa"
    ):
        raise InputError(
            f"{skeleton.source.name} is a {type(model).__name__}. This command splits causal models of the types gpt2, "
            f"{', '.join(_LLAMA_LIKE)}. For any other, give its layers to `tracereel.pipeline`."
        )
    if kind == "gpt2":
        embedding, blocks, norm = _Embedding(body.wte, body.wpe), [_Block(block, None) for block in body.h], body.ln_f
    else:
        embedding, blocks, norm = (
            _Embedding(body.embed_tokens, None),
            [_Block(block, body.rotary_emb) for block in body.layers],
            body.norm,
        )
    named = [
        ("embed", embedding),
        *((str(index), block) for index, block in enumerate(blocks)),
        ("head", nn.Sequential(norm, model.lm_head)),
    ]
    return nn.Sequential(OrderedDict(named)).eval()


def next_token_loss(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


@dataclass(frozen=True)
class Job:
    folder: Path
    settings: dict[str, Any]
    schedule: str
    microbatches: int
    placement: list[int]
    rows: int
    length: int
    steps: int
    results: Path | None  # a folder for what the check needs

    def ids(self, skeleton: Skeleton) -> torch.Tensor:
        return torch.randint(
            skeleton.model.config.vocab_size, (self.rows, self.length), generator=torch.Generator().manual_seed(0)
        )

    def __call__(self, device: torch.device, progress: Progress) -> None:
        skeleton = Skeleton.of(self.folder, "float32")
        stored = stored_by_identity(skeleton.model, match_checkpoint(skeleton.model, skeleton.checkpoint))
        model, ids, outputs = as_layers(skeleton), self.ids(skeleton), dict[int, torch.Tensor]()
        pipe = Pipeline(model, self.schedule, self.microbatches, self.placement, stored, self.settings)

        def loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            if self.results is not None and torch.is_grad_enabled():
                outputs[len(outputs)] = logits.detach().cpu()
            return next_token_loss(logits, targets)

        for step in range(self.steps):
            pipe.layers.zero_grad()
            outputs.clear()
            if self.schedule != "forward":
                pipe.step(ids, ids, loss)
            elif (logits := pipe(ids)) is not None:
                outputs[0] = logits.cpu()
            progress(step + 1, self.steps)
        if self.results is not None:
            found = {
                name: p.grad.cpu() for name, p in model.named_parameters(remove_duplicate=False) if p.grad is not None
            }
            torch.save(
                found | ({"logits": torch.cat(list(outputs.values()))} if outputs else {}),
                self.results / f"{dist.get_rank()}.pt",
            )

    def check(self, skeleton: Skeleton) -> dict[str, float]:
        """How far the logits and each gradient are from the unsplit model's, as a share of their largest value."""
        assert self.results is not None
        whole, ids = load_reference(skeleton, torch.device("cpu")), self.ids(skeleton)
        with torch.set_grad_enabled(self.schedule != "forward"):
            logits = whole(ids).logits
            if self.schedule != "forward":
                next_token_loss(logits, ids).backward()
        layers = as_layers(Skeleton(skeleton.source, whole, skeleton.checkpoint))
        expected = {name: p.grad for name, p in layers.named_parameters(remove_duplicate=False) if p.grad is not None}
        # A gradient that is zero but for rounding, as a key's bias has, is judged by the others' size.
        floor = 1e-4 * max((float(gradient.abs().max()) for gradient in expected.values()), default=0)
        expected["logits"], errors = logits.detach(), {}
        files = list(self.results.glob("*.pt"))
        for name, ours in (item for path in files for item in torch.load(path, mmap=True).items()):
            errors[name] = float((ours - expected[name]).abs().max()) / max(
                float(expected[name].abs().max()), floor, 1e-30
            )
            if not errors[name] <= _ROUNDING:
                raise RunError(
                    f"Check failed: {name} differs from the unsplit model's by {errors[name]:.2g} of its largest value."
                )
        if len(files) == len(self.placement) and (missing := expected.keys() - errors.keys()):
            raise RunError(f"Check failed: no stage has {min(missing)}.")
        return errors
