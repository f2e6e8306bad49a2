"""Small operations on tensors that the engines share."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def in_place_of(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The values, as a parameter if the original is one."""
    return nn.Parameter(values, original.requires_grad) if isinstance(original, nn.Parameter) else values
