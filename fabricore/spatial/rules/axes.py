"""Functions that work along axes that the caller names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fabricore._utils.tree import map_leaves
from fabricore.spatial import redistribute, view_guard
from fabricore.spatial.geometry import with_padding
from fabricore.spatial.halos import take, take_copy
from fabricore.spatial.rules.pointwise import line_up
from fabricore.spatial.shard_spec import on_strip
from fabricore.spatial.tensor import Function, SpatialTensor, name_of, named, rule, wrap

# Where `dim` comes among the arguments after the input, and its default.
_DIM_ARGUMENT = {
    function: place
    for names, place in {
        "cumsum cumprod cummax cummin logcumsumexp select index_select": (0, None),
        "unbind": (0, 0),
        "glu sort argsort": (0, -1),
        "chunk split split_with_sizes tensor_split": (1, 0),
        "topk kthvalue": (1, -1),
        "normalize": (1, 1),
        "repeat_interleave": (1, None),
    }.items()
    for function in named(names)
}


def dims_of(dim: Any, ndim: int) -> list[int] | None:
    """The dimensions as they count from 0, or `None` if `dim` does not name different ones that exist."""
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    if not all(type(item) is int and -ndim <= item < ndim for item in dims):
        return None
    return [item % ndim for item in dims] if len({item % ndim for item in dims}) == len(dims) else None


def beside_split(func: Function, input: SpatialTensor, dims: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    """Call a function that works along other axes than the split one, and may drop them."""
    strips, strip = input._spec, input.to_local()
    dropped = strips._replace(dim=strips.dim - sum(dim < strips.dim for dim in dims))
    results = func(strip, *args, **kwargs)
    return map_leaves(results, Tensor, lambda result: wrap(result, strips if result.ndim == strip.ndim else dropped))


@rule(*_DIM_ARGUMENT)
def along(func: Function, input: SpatialTensor, *args: Any, **kwargs: Any) -> Any:
    place, default = _DIM_ARGUMENT[func]
    dims = dims_of(args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis", default)), input.ndim)
    if not dims or input.split_dim in dims:
        return NotImplemented
    return beside_split(func, input, dims, *args, **kwargs)


@rule(*named("softmax log_softmax"))
def softmax(func: Function, input: SpatialTensor, dim: Any, dtype: Any = None, _stacklevel: int = 3) -> Any:
    if not (dims := dims_of(dim, input.ndim)):
        return NotImplemented
    if input.split_dim not in dims:
        return beside_split(func, input, dims, dim, dtype=dtype)
    dtype = dtype or input.dtype
    wide = input.to(torch.promote_types(dtype, torch.float32))
    shifted = wide - wide.detach().amax(dim, keepdim=True)
    logs = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return (logs if "log" in name_of(func) else logs.exp()).to(dtype) if dtype.is_floating_point else NotImplemented


@rule(*named("cat concat concatenate stack"), unary=False)
def concatenate(func: Function, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Any:
    lead = next(tensor for tensor in tensors if isinstance(tensor, SpatialTensor))
    is_stack, split = func is torch.stack, lead.split_dim
    dims = dims_of(dim if axis is None else axis, lead.ndim + is_stack)
    if not dims or (dims == [split] and not is_stack):
        return NotImplemented
    if any(tensor.ndim != lead.ndim or tensor.size(split) != lead.size(split) for tensor in tensors):
        return NotImplemented
    if (lined_up := line_up(name_of(func), tensors)) is None:
        return NotImplemented
    parts, strips = lined_up
    return wrap(func(parts, dims[0]), strips._replace(dim=strips.dim + (is_stack and dims[0] <= strips.dim)))


@rule(*named("gather scatter scatter_"), unary=False)
def pick(func: Function, input: Tensor, dim: Any, index: Any, *value: Any) -> Any:
    """Along the class axis, as focal and Dice losses do."""
    tensors = [tensor for tensor in (input, index, *value) if isinstance(tensor, Tensor)]
    lead = next((tensor for tensor in tensors if isinstance(tensor, SpatialTensor)), None)
    is_in_place = func is Tensor.scatter_
    if lead is None or (is_in_place and lead is not input) or dims_of(dim, lead.ndim) in (None, [lead.split_dim]):
        return NotImplemented
    if any(t.ndim != lead.ndim or t.size(lead.split_dim) != lead._spec.length for t in tensors):
        return NotImplemented
    if (lined_up := line_up(name_of(func), tensors, lead)) is None:
        return NotImplemented
    parts, strips = lined_up
    if is_in_place:
        view_guard.check_no_live_copy(lead)
    result = func(parts[0], dim, *parts[1:], *value[len(parts) - 2 :])
    return input if is_in_place else wrap(result, strips)


@rule(functional.one_hot)
def one_hot(func: Function, input: SpatialTensor, num_classes: int = -1) -> Tensor:
    return wrap(func(input.to_local(), int(input.max()) + 1 if num_classes == -1 else num_classes), input._spec)


@rule(*named("flip"))
def flip(func: Function, input: SpatialTensor, *axes: Any, dims: Any = None) -> Any:
    if (flipped := dims_of(dims if dims is not None else axes[0] if len(axes) == 1 else axes, input.ndim)) is None:
        return NotImplemented
    strip, strips = input.to_local(), input._spec
    if strips.dim in flipped:
        mirrored = tuple((range(strips.length - held.stop, strips.length - held.start),) for held in strips.bounds)
        strip = take("flip", strip, strips, mirrored)
    return wrap(strip.flip(flipped), strips)


@rule(*named("roll"))
def roll(func: Function, input: SpatialTensor, shifts: Any, dims: Any) -> Any:
    rolled, steps = dims_of(dims, input.ndim), list(shifts) if isinstance(shifts, list | tuple) else [shifts]
    if not rolled or len(rolled) != len(steps):
        return NotImplemented
    strip, strips = input.to_local(), input._spec
    if strips.dim in rolled:
        place = rolled.index(strips.dim)
        step, steps[place] = steps[place], 0
        spans = [range(held.start - step, held.stop - step) for held in strips.bounds]
        strip = take("roll", strip, strips, tuple(with_padding(span, strips.length, "circular") for span in spans))
    return wrap(strip.roll(steps, rolled), strips)


@rule(functional.pad)
def pad(func: Function, input: SpatialTensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    strip, strips, sides = input.to_local(), input._spec, [int(side) for side in pad]
    place = 2 * (input.ndim - 1 - strips.dim)
    before, after = sides[place : place + 2] if len(sides) >= place + 2 else (0, 0)
    most = {"constant": None, "replicate": None, "reflect": strips.length - 1, "circular": strips.length}.get(mode, -1)
    is_odd = mode != "constant" and min(before, after) < 0
    if is_odd or (most is not None and max(before, after) > most) or min(before, 0) + min(after, 0) <= -strips.length:
        return NotImplemented
    result = strips
    if before or after:
        sides[place : place + 2] = 0, 0
        result = strips.resized(strips.length + before + after)
        spans = [range(held.start - before, held.stop - before) for held in result.bounds]
        wanted = tuple(with_padding(span, strips.length, mode) for span in spans)
        strip = take_copy("pad", strip, strips, wanted, value or 0)
        if not any(sides):
            return wrap(strip, result)
    return wrap(on_strip(strip, strips.dim, lambda part: func(part, sides, mode, value)), result)


@rule(functional.linear, *named("matmul __matmul__"))
def linear(func: Function, input: SpatialTensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Over the last axis, as in networks that move their channels there."""
    if input.split_dim == input.ndim - 1 or weight.ndim != 2 or (bias is not None and bias.ndim > 1):
        return NotImplemented
    parameters = redistribute.share("linear", input._spec.communicator, weight, *([] if bias is None else [bias]))
    return wrap(func(input.to_local(), *parameters), input._spec)
