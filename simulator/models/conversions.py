"""What transformers does to a checkpoint's tensors on loading, done to tensors that stay on disk."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from simulator.errors import FROM_MEMORY
from simulator.models.checkpoint import Stored
from simulator.models.fusing import chunked, concatenated, deinterleaved, sliced, split, stacked, transposed

Groups = list[list[Stored]]


@dataclass(frozen=True)
class Conversion:
    converter: Any  # a `WeightConverter`
    config: Any
    shapes: list[tuple[int, ...]]  # of the model's tensors that come of it

    def apply(self, by_pattern: dict[str, list[Stored]]) -> list[Stored]:
        """Raises ValueError if the tensors do not fit, or cannot be converted without computing."""
        groups = [by_pattern[pattern] for pattern in self.converter.source_patterns if pattern in by_pattern]
        for operation in self.converter.operations:
            groups = self._step(operation, groups)
        return list(chain.from_iterable(groups))

    def _step(self, operation: Any, groups: Groups) -> Groups:
        tensors, count = list(chain.from_iterable(groups)), len(self.shapes)
        name = ("inverse " if getattr(operation, "inverse", False) else "") + type(operation).__name__
        match name, tensors:
            case "MergeModulelist", _:
                return [[stacked(group, operation.dim)] for group in groups]
            case "Concatenate", _:
                return [[concatenated(tensors, operation.dim)]]
            case "Chunk", [tensor]:
                return [chunked(tensor, count, operation.dim)]
            case "Split", [tensor]:
                return [split(tensor, [shape[operation.dim] for shape in self.shapes], operation.dim)]
            case "Transpose", [tensor]:
                as_it_is = operation.check_dims and tensor.shape == self.shapes[0]
                return [[tensor if as_it_is else transposed(tensor, operation.dim0, operation.dim1)]]
            case "Interleave", [tensor]:
                return [[deinterleaved(tensor, operation.dim)]]
            case "PermuteForRope", _:
                return [self._permuted_for_rope(operation, tensors)]
            case "ErnieFuseAndSplitTextVisionExperts", _:
                return [[_fused_experts(operation, groups, kind, count) for kind in range(count)]]
            case "Inkling2UnpadVocab", [tensor]:
                return [[sliced(tensor, 0, slice(self.config.get_text_config().unpadded_vocab_size))]]
            case "Inkling2LoopMergeMessageQueries", [outer, inner]:
                rows = ((outer, 0), (inner, 0), (inner, 1), (outer, 1))
                return [[stacked([sliced(tensor, 0, slice(first, None, 2)) for tensor, first in rows], 1)]]
            case "Inkling2LoopDequantizeExperts", [_]:
                return groups  # No scales come with it.
            case "Inkling2LoopDequantizeExperts", _:
                raise ValueError("it is quantised. Use the unquantised checkpoint")
        raise ValueError(f"it goes through {name} when loaded. Instead, {FROM_MEMORY}")

    def _permuted_for_rope(self, operation: Any, tensors: list[Stored]) -> list[Stored]:
        config = getattr(self.config, operation.subconfig_key or "", self.config)
        heads, chosen = getattr(config, "num_attention_heads", 1), operation.permute_layer_names
        sources, targets = self.converter.source_patterns, self.converter.target_patterns
        return [
            deinterleaved(tensor, 0, heads) if chosen is None or any(each in name for each in chosen) else tensor
            for name, tensor in zip(sources if len(sources) == len(tensors) else targets, tensors, strict=True)
        ]


def _fused_experts(operation: Any, groups: Groups, kind: int, kinds: int) -> Stored:
    """Ernie numbers its text experts and then its vision experts, which have another size, in one list."""
    size = len(groups[0]) // kinds
    if any(len(group) != size * kinds for group in groups):
        raise ValueError("some of its experts are missing")
    own = [stacked(group[kind * size : (kind + 1) * size], operation.stack_dim) for group in groups]
    return concatenated(own, operation.concat_dim)
