"""Stacks, joins and cuts tensors on disk without reading them, by noting where each part belongs."""

from collections.abc import Sequence

from simulator.models.checkpoint import Part, Stored

_ALL = slice(None)


def concatenated(tensors: Sequence[Stored], dim: int) -> Stored:
    shape = list(tensors[0].shape)
    dim %= len(shape)
    parts, start = [], 0
    for tensor in tensors:
        if [*tensor.shape[:dim], *tensor.shape[dim + 1 :]] != shape[:dim] + shape[dim + 1 :]:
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
    order[first], order[second] = order[second], order[first]
    parts = (Part(p.file, p.view.permute(order), tuple(_place(p)[axis] for axis in order)) for p in tensor.parts)
    return Stored(tuple(tensor.shape[axis] for axis in order), tuple(parts))


def chunked(tensor: Stored, count: int, dim: int) -> list[Stored]:
    (part,) = tensor.parts
    return [Stored.whole(part.file, view) for view in part.view.chunk(count, dim)]


def split(tensor: Stored, sizes: Sequence[int], dim: int) -> list[Stored]:
    if sum(sizes) != tensor.shape[dim]:
        raise ValueError(f"it is cut from a tensor of shape {list(tensor.shape)}, into lengths {list(sizes)}")
    (part,) = tensor.parts
    return [Stored.whole(part.file, view) for view in part.view.split_with_sizes(sizes, dim)]


def _place(part: Part) -> list[slice]:
    return list(part.place or [_ALL] * part.view.ndim)
