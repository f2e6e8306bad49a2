"""Copies that keep their original's strides and alignment. `clone()` does not, and other kernels round differently."""

import torch
from torch.utils.dlpack import from_dlpack

from simulator.devices.base import CPU_ALIGNMENT, GPU_ALIGNMENT
from simulator.models.tensors import spanned_bytes
from simulator.offloading.weights import Layout, raw_bytes


def own_storage(memory: torch.Tensor) -> torch.UntypedStorage:
    """The same bytes under a use count of their own, and from any address; a slice would share its base's."""
    return (torch.empty_like(memory) if memory.is_meta else from_dlpack(torch._C._to_dlpack(memory))).untyped_storage()


def copy_of_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    source = raw_bytes(storage)
    return raw_bytes(_aligned_as(source.data_ptr(), len(source), source.device)).copy_(source).untyped_storage()


def copy_of(tensor: torch.Tensor, address: int | None = None) -> torch.Tensor:
    """`address` is for a placeholder, which has none. Autograd follows the copy, as it does a clone."""
    if tensor.is_nested or torch.func.debug_unwrap(tensor) is not tensor:  # Neither has strides of its own.
        return tensor.clone()
    if tensor.is_conj():
        copy = copy_of(tensor.conj()).conj()
    elif tensor.is_neg():
        copy = torch._neg_view(copy_of(torch._neg_view(tensor)))
    else:
        copy = _strided_copy(tensor, tensor.data_ptr() if address is None else address)
    if copy.requires_grad != tensor.requires_grad:  # Even with grad off, `matmul` chooses by this flag.
        copy.requires_grad = True  # `vmap` refuses the method.
    return copy


def _strided_copy(tensor: torch.Tensor, address: int) -> torch.Tensor:
    nbytes = spanned_bytes(tensor.shape, tensor.stride(), tensor.dtype) if tensor.numel() else 0
    span = Layout(0, (nbytes // tensor.itemsize,), (1,), tensor.dtype)
    memory = span.on(_aligned_as(address, nbytes, tensor.device))
    return memory.copy_(tensor.as_strided(span.shape, span.stride)).as_strided(tensor.shape, tensor.stride())


def _aligned_as(address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
    lead = address % (CPU_ALIGNMENT if device.type == "cpu" else GPU_ALIGNMENT)
    memory = torch.empty(lead + nbytes, dtype=torch.uint8, device=device)
    return own_storage(memory[lead:]) if lead else memory.untyped_storage()
