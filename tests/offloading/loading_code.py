"""Layers that take part in their own loading."""

import torch
from torch import nn

from tests.offloading.nets import WIDTH


class Linear(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


class StoresItTransposed(Linear):
    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight"] = state[prefix + "weight"].T.contiguous()

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, *rest)


class GoesByItsVersion(Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") != 2:
            state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class HasExtraState(GoesByItsVersion):
    def __init__(self):
        super().__init__()
        self.scale = torch.rand((), device="cpu").item()

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, scale):
        self.scale = scale

    def forward(self, x):
        return super().forward(x) * self.scale


class TagsItsWeight(Linear):
    """It stores a plain value, and copies by hand."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "scale"] = 3

    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight.scale = state.pop(prefix + "scale", 1)
        for name, parameter in self.named_parameters():
            parameter.data.copy_(state[prefix + name].clone())

    def forward(self, x):
        return super().forward(x) * self.weight.scale


class Shifts(Linear):
    def __init__(self):
        super().__init__()
        self.shift = torch.rand(WIDTH, device="cpu")

    def forward(self, x):
        return super().forward(x) + self.shift


class KeepsAStoredTensor(Shifts):
    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "shift"] = self.shift

    def _load_from_state_dict(self, state, prefix, *rest):
        self.shift = state.pop(prefix + "shift")
        super()._load_from_state_dict(state, prefix, *rest)


class ShiftsByItsExtraState(Shifts):
    def get_extra_state(self):
        return {"shift": self.shift}

    def set_extra_state(self, state):
        self.shift = state["shift"]
