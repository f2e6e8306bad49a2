"""Layers that return a view of their weight."""

import torch
from torch import nn

from tests.offloading.nets import WIDTH, plain

VIEWS = {
    "whole": lambda weight: weight,
    "transposed": lambda weight: weight.T,
    "rows": lambda weight: weight[1:5],
    "columns": lambda weight: weight[:, 1:5],
    "every other": lambda weight: weight[::2, ::2],
    "expanded": lambda weight: weight[1].expand(WIDTH, WIDTH),
    "conjugate": lambda weight: weight.view(torch.complex64).mH,
    "negative": lambda weight: weight.view(torch.complex64).conj().imag,
    "nothing": lambda weight: weight[:0],
}


def as_kernels_see_it(tensor):
    marks = tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
    return tensor.tolist(), marks, tensor.numel() and (tensor.stride(), tensor.data_ptr() % 64)


class GivesAView(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.weight = make().weight

    def forward(self, view):
        return view(self.weight)


def givers(make):
    return plain(lambda: GivesAView(make))
