"""Reshaping and indexing. The results are views of the strip wherever torch's are views of the whole."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from fabricore.spatial.geometry import bounds_of
from fabricore.spatial.rules.pointwise import pointwise
from fabricore.spatial.shard_spec import with_length
from fabricore.spatial.tensor import Function, SpatialTensor, getters, named, rule, wrap


def _outline(tensor: Any) -> Any:
    """A tensor of the same shape without memory, on which torch works out a result's shape."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if isinstance(tensor, Tensor) else tensor


@rule(*named("view reshape flatten unflatten squeeze unsqueeze"))
@rule(*named("view_as reshape_as"), unary=False)
def reshape(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Works where the split axis stays the outermost of those that it is merged with."""
    if func in (Tensor.view_as, Tensor.reshape_as):
        (other,) = (*args, *kwargs.values())
        func, args, kwargs = Tensor.reshape, (other.shape,), {}
    if not isinstance(input, SpatialTensor):
        return func(input, *args, **kwargs)
    whole, strips = func(_outline(input), *args, **kwargs), input._spec
    if whole.dtype != input.dtype:
        return NotImplemented
    before = math.prod(input.shape[: strips.dim])
    for dim, length in enumerate(whole.shape):
        divides = all(len(held) * length % strips.length == 0 for held in strips.bounds)
        # Axes of length 1 have the same product before them as the one that is meant.
        if math.prod(whole.shape[:dim]) == before and divides and (length > 1 or strips.length == 1):
            result = strips._replace(dim=dim, bounds=bounds_of(len(b) * length // strips.length for b in strips.bounds))
            strip = input.to_local().reshape(with_length(whole.shape, dim, len(result.own)))
            return wrap(strip, result)
    return NotImplemented


@rule(*named("permute transpose swapaxes swapdims movedim moveaxis t"), *getters("T mT"))
def reorder(func: Function, input: SpatialTensor, *args: Any, **kwargs: Any) -> Tensor:
    marked = torch.empty(with_length([1] * input.ndim, input.split_dim, 2), device="meta")
    dim = func(marked, *args, **kwargs).shape.index(2)
    return wrap(func(input.to_local(), *args, **kwargs), input._spec._replace(dim=dim))


@rule(*named("expand broadcast_to repeat"))
def expand(func: Function, input: SpatialTensor, *sizes: Any) -> Any:
    wanted = list(sizes[0] if len(sizes) == 1 and not isinstance(sizes[0], int) else sizes)
    strips = input._spec._replace(dim=input.split_dim + len(wanted) - input.ndim)
    unchanged = (1,) if func is Tensor.repeat else (-1, strips.length)
    if len(wanted) < input.ndim or wanted[strips.dim] not in unchanged:
        return NotImplemented
    return wrap(func(input.to_local(), with_length(wanted, strips.dim, unchanged[0])), strips)


def _is_basic(item: Any) -> bool:
    if isinstance(item, slice):
        return not any(isinstance(part, Tensor) for part in (item.start, item.stop, item.step))
    return item is None or item is Ellipsis or (hasattr(item, "__index__") and not isinstance(item, bool | Tensor))


@rule(Tensor.__getitem__)
def index(func: Function, input: SpatialTensor, key: Any) -> Any:
    """A slice of the split axis leaves each position on its rank."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not all(_is_basic(item) and not getattr(item, "ndim", 0) for item in items):
        return NotImplemented
    _outline(input)[key]
    missing = [slice(None)] * (input.ndim - sum(item is not None and item is not Ellipsis for item in items))
    gap = items.index(Ellipsis) if Ellipsis in items else len(items)
    items[gap : gap + 1] = missing
    strips = input._spec
    place = [position for position, item in enumerate(items) if item is not None][strips.dim]
    if not isinstance(items[place], slice) or not (chosen := range(strips.length)[items[place]]):
        return NotImplemented

    # How many chosen positions come before each strip's end.
    counts = [len(range(chosen.start, min(chosen.stop, held.stop), chosen.step)) for held in strips.bounds]
    bounds = bounds_of(map(operator.sub, counts, [0, *counts]))
    result = strips._replace(dim=sum(item is None or isinstance(item, slice) for item in items[:place]), bounds=bounds)
    mine, offset = chosen[result.own.start : result.own.stop], strips.own.start
    items[place] = slice(mine[0] - offset, mine[-1] - offset + 1, mine.step) if mine else slice(0)
    return wrap(input.to_local()[tuple(items)], result)


@rule(*named("narrow"))
def narrow(func: Function, input: SpatialTensor, dim: int, start: int, length: int) -> Any:
    func(_outline(input), dim, start, length)
    start = int(start) + (input.size(dim) if start < 0 else 0)
    return index(func, input, (*[slice(None)] * (dim % input.ndim), slice(start, start + length)))


@rule(Tensor.__setitem__, unary=False)
def assign(func: Function, input: Tensor, key: Any, value: Any) -> Any:
    if not isinstance(input, SpatialTensor) or not isinstance(value, Tensor | int | float | complex):
        return NotImplemented
    is_mask = isinstance(key, Tensor) and key.dtype is torch.bool and key.shape == input.shape
    if is_mask and not isinstance(value, Tensor):
        done = pointwise(Tensor.masked_fill_, input, key, value)
    elif (part := index(func, input, key)) is NotImplemented or getattr(value, "ndim", 0) > part.ndim:
        return NotImplemented
    else:
        done = pointwise(Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_, part, value)
    return NotImplemented if done is NotImplemented else None
