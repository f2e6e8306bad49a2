"""Stacks, joins, cuts and reorders tensors on disk without reading them, by noting where each part belongs."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from simulator.models.checkpoint import Part, Stored

_ALL = slice(None)


def concatenated(tensors: Sequence[Stored], dim: int) -> Stored:
    shape = list(tensors[0].shape)
    dim = _axis(tensors[0], dim)
    parts, start = [], 0
    for tensor in tensors:
        across = [*tensor.shape[:dim], *tensor.shape[dim + 1 :]]
        if len(tensor.shape) != len(shape) or across != shape[:dim] + shape[dim + 1 :]:
            raise ValueError(f"its parts have the shapes {list(tensors[0].shape)} and {list(tensor.shape)}")
        for part in tensor.parts:
            place = _place(part)
            first = start + (place[dim].start or 0)
            place[dim] = slice(first, first + part.view.shape[dim])
            parts.append(part._replace(place=tuple(place)))
        start += tensor.shape[dim]
    shape[dim] = start
    return Stored(tuple(shape), tuple(parts))


def stacked(tensors: Sequence[Stored], dim: int) -> Stored:
    dim %= len(tensors[0].shape) + 1

    def unsqueezed(tensor: Stored) -> Stored:
        parts = (Part(p.file, p.view.unsqueeze(dim), (*_place(p)[:dim], _ALL, *_place(p)[dim:])) for p in tensor.parts)
        return Stored((*tensor.shape[:dim], 1, *tensor.shape[dim:]), tuple(parts))

    return concatenated(list(map(unsqueezed, tensors)), dim)


def transposed(tensor: Stored, first: int, second: int) -> Stored:
    order = list(range(len(tensor.shape)))
    order[first], order[second] = _axis(tensor, second), _axis(tensor, first)
    parts = (Part(p.file, p.view.permute(order), tuple(_place(p)[axis] for axis in order)) for p in tensor.parts)
    return Stored(tuple(tensor.shape[axis] for axis in order), tuple(parts))


def sliced(tensor: Stored, dim: int, selection: slice) -> Stored:
    dim = _axis(tensor, dim)
    wanted, parts = range(tensor.shape[dim])[selection], []
    for part in tensor.parts:
        place = _place(part)
        first = place[dim].start or 0
        place[dim] = slice(bisect_left(wanted, first), bisect_left(wanted, first + part.view.shape[dim]))
        if (held := wanted[place[dim]]) or not wanted:
            view = part.view[(*[_ALL] * dim, slice(held.start - first, held.stop - first, held.step))]
            parts.append(Part(part.file, view, tuple(place)))
    return Stored((*tensor.shape[:dim], len(wanted), *tensor.shape[dim + 1 :]), tuple(parts))


def chunked(tensor: Stored, count: int, dim: int) -> list[Stored]:
    size = -(-tensor.shape[_axis(tensor, dim)] // count)
    return [sliced(tensor, dim, slice(index * size, (index + 1) * size)) for index in range(count)]


def split(tensor: Stored, sizes: Sequence[int], dim: int) -> list[Stored]:
    if sum(sizes) != tensor.shape[_axis(tensor, dim)]:
        raise ValueError(f"it is cut from a tensor of shape {list(tensor.shape)}, into lengths {list(sizes)}")
    return [sliced(tensor, dim, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def deinterleaved(tensor: Stored, dim: int, groups: int = 1) -> Stored:
    """Within each group, the even entries come first, and then the odd ones."""
    if tensor.shape[_axis(tensor, dim)] % (2 * groups):
        raise ValueError(f"its shape {list(tensor.shape)} does not divide into {2 * groups} equal parts")
    halves = [sliced(group, dim, slice(odd, None, 2)) for group in chunked(tensor, groups, dim) for odd in (0, 1)]
    return concatenated(halves, dim)


def _axis(tensor: Stored, dim: int) -> int:
    if not -len(tensor.shape) <= dim < len(tensor.shape):
        raise ValueError(f"its shape {list(tensor.shape)} has too few dimensions")
    return dim % len(tensor.shape)


def _place(part: Part) -> list[slice]:
    return list(part.place or [_ALL] * part.view.ndim)
