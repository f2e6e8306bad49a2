"""Copies that keep their original's strides and alignment. `clone()` does not, and other kernels round differently."""

import torch
from torch.utils.dlpack import from_dlpack

from simulator.models.tensors import spanned_bytes
from simulator.offloading.weights import Layout, raw_bytes

_CPU_ALIGNMENT, _GPU_ALIGNMENT = 64, 256  # bytes, that a fresh tensor's address is a multiple of


def own_storage(memory: torch.Tensor) -> torch.UntypedStorage:
    """The same bytes under a use count of their own, and from any address; a slice would share its base's."""
    return (torch.empty_like(memory) if memory.is_meta else from_dlpack(torch._C._to_dlpack(memory))).untyped_storage()


def copy_of_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    source = raw_bytes(storage)
    return raw_bytes(_aligned_as(source.data_ptr(), len(source), source.device)).copy_(source).untyped_storage()


def copy_of(tensor: torch.Tensor, address: int | None = None) -> torch.Tensor:
    """`address` is for a placeholder, which has none. Autograd follows the copy, as it does a clone."""
    if torch.func.debug_unwrap(tensor) is not tensor:  # A batch of `vmap` has no storage.
        return tensor.clone()
    nbytes = spanned_bytes(tensor.shape, tensor.stride(), tensor.dtype) if tensor.numel() else 0
    span = Layout(0, (nbytes // tensor.itemsize,), (1,), tensor.dtype)
    storage = _aligned_as(tensor.data_ptr() if address is None else address, nbytes, tensor.device)
    copy = span.on(storage).copy_(tensor.as_strided(span.shape, span.stride)).as_strided(tensor.shape, tensor.stride())
    # Even with grad off, `matmul` chooses by this flag.
    return copy if copy.requires_grad == tensor.requires_grad else copy.detach().requires_grad_()


def _aligned_as(address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
    lead = address % (_CPU_ALIGNMENT if device.type == "cpu" else _GPU_ALIGNMENT)
    memory = torch.empty(lead + nbytes, dtype=torch.uint8, device=device)
    return own_storage(memory[lead:]) if lead else memory.untyped_storage()
