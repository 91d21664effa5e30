"""Reductions. Over the split axis, each rank reduces its strip and all ranks then reduce those results alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fabricore.spatial import redistribute
from fabricore.spatial.geometry import bounds_of
from fabricore.spatial.rules.axes import beside_split, dims_of
from fabricore.spatial.rules.pointwise import pointwise
from fabricore.spatial.shard_spec import ShardSpec, on_strip
from fabricore.spatial.tensor import Function, SpatialTensor, name_of, named, rule
from fabricore.transport.reduce import accumulator_of


def partials(op: str, strip: Tensor, strips: ShardSpec, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """The results for the strips that are not empty, side by side. `reduce` leaves the split axis with length 1."""
    one_each = strips._replace(bounds=bounds_of(min(len(held), 1) for held in strips.bounds))
    return redistribute.join(op, on_strip(strip, strips.dim, reduce), one_each)


def moments(op: str, strip: Tensor, strips: ShardSpec, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance over `dims`, which are kept. They are at least float32."""
    both = partials(op, strip, strips, lambda part: torch.stack(_Moments.apply(part, tuple(dims)), -1))
    means, variances = both.unbind(-1)
    shares = means.new_tensor([len(held) / strips.length for held in strips.bounds if held])
    shares = shares.view(-1, *[1] * (strip.ndim - 1 - strips.dim))
    mean = (means * shares).sum(strips.dim, keepdim=True)
    return mean, ((variances + (means - mean).square()) * shares).sum(strips.dim, keepdim=True)


class _Moments(torch.autograd.Function):
    """Saves only its input, in that one's dtype, and is faster than `var_mean` on the CPU."""

    @staticmethod
    def forward(ctx: Any, strip: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        mean = strip.mean(dims, keepdim=True, dtype=accumulator_of(strip.dtype))
        ctx.save_for_backward(strip, mean)
        return mean, (strip - mean).square_().mean(dims, keepdim=True)

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> tuple[Tensor, None]:
        strip, mean = ctx.saved_tensors
        share = mean.numel() / max(strip.numel(), 1)
        return torch.addcmul(of_mean * share, strip - mean, of_variance * (2 * share)).to(strip.dtype), None


def _reduced_dims(input: SpatialTensor, dim: Any) -> list[int] | None:
    is_all = dim is None or (isinstance(dim, list | tuple) and not dim)
    return list(range(input.ndim)) if is_all else dims_of(dim, input.ndim)


def _finish(result: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    return result if keepdim else result.squeeze(tuple(dims))


@rule(*named("sum nansum mean"))
def add(func: Function, input: SpatialTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    op, dims = name_of(func), _reduced_dims(input, dim)
    kind = dtype or input.dtype
    is_float = kind.is_floating_point or kind.is_complex
    if dims is None or (op == "mean" and not is_float):
        return NotImplemented
    if input.split_dim not in dims:
        return beside_split(func, input, dims, dim, keepdim, dtype=dtype)
    wide = accumulator_of(kind) if is_float else dtype
    reduce = torch.nansum if op == "nansum" else torch.sum
    parts = partials(op, input.to_local(), input._spec, lambda part: reduce(part, dims, True, dtype=wide))
    total = parts.sum(input.split_dim, keepdim=True, dtype=wide)
    if op == "mean":
        total = total / math.prod(input.size(dim) for dim in dims)
    return _finish(total.to(kind) if is_float else total, dims, keepdim)


@rule(*named("count_nonzero"))
def count_nonzero(func: Function, input: SpatialTensor, dim: Any = None) -> Tensor:
    return (input != 0).sum(dim)


@rule(*named("any all"))
def decide(func: Function, input: SpatialTensor, dim: Any = None, keepdim: bool = False) -> Any:
    if (dims := _reduced_dims(input, dim)) is None or dim in ((), []):
        return NotImplemented
    if input.split_dim not in dims:
        return beside_split(func, input, dims, dim, keepdim)
    parts = partials(name_of(func), input.to_local(), input._spec, lambda part: func(part, dims, True))
    return _finish(func(parts, input.split_dim, True), dims, keepdim)


@rule(*named("prod"))
def product(func: Function, input: SpatialTensor, dim: Any = None, keepdim: bool = False) -> Any:
    if (dims := _reduced_dims(input, dim)) is None:
        return NotImplemented
    if input.split_dim not in dims:
        return beside_split(func, input, dims, dim, keepdim)
    parts = partials("prod", input.to_local(), input._spec, lambda part: part.prod(input.split_dim, True))
    return parts.prod() if dim is None else parts.prod(dim, keepdim)


@rule(*named("amax amin"))
def extreme(func: Function, input: SpatialTensor, dim: Any = None, keepdim: bool = False) -> Any:
    if (dims := _reduced_dims(input, dim)) is None:
        return NotImplemented
    if input.split_dim not in dims:
        return beside_split(func, input, dims, dim, keepdim)
    op, strip, strips = name_of(func), input.to_local(), input._spec
    parts = partials(op, strip, strips, lambda part: func(part, dims, True))
    result = func(parts, strips.dim, True)
    if result.requires_grad:
        # The gradient is divided evenly among tied positions, so a strip's share goes by how many it has.
        best = result.detach()
        ties = partials(op, strip.detach(), strips, lambda part: (part == best).sum(dims, True))
        result = _Shares.apply(parts, best, ties.to(accumulator_of(parts.dtype)) / ties.sum(strips.dim, keepdim=True))
    return _finish(result, dims, keepdim)


class _Shares(torch.autograd.Function):
    """Returns `value`, and gives each of `parts` its share of the gradient."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, value: Tensor, shares: Tensor) -> Tensor:
        ctx.save_for_backward(shares)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return (grad * ctx.saved_tensors[0]).to(grad.dtype), None, None


@rule(*named("max min"), unary=False)
def max_or_min(func: Function, input: Tensor, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
    op = name_of(func)
    if isinstance(other := dim if other is None else other, Tensor):
        return pointwise(func, input, other)
    assert isinstance(input, SpatialTensor)
    if dim is None:
        return extreme(getattr(torch, f"a{op}"), input)
    if not (dims := dims_of(dim, input.ndim)):
        return NotImplemented
    if input.split_dim not in dims:
        return beside_split(func, input, dims, dim, keepdim)
    strip, strips = input.to_local(), input._spec
    values, winners = func(partials(op, strip, strips, lambda part: func(part, dim, True).values), dim, True)
    places = partials(op, strip.detach(), strips, lambda part: func(part, dim, True).indices + strips.own.start)
    results = [_finish(result, dims, keepdim) for result in (values, places.gather(dim, winners))]
    return getattr(torch.return_types, op)(results)


@rule(*named("argmax argmin"))
def position(func: Function, input: SpatialTensor, dim: Any, keepdim: bool = False) -> Any:
    if not (dims := dims_of(dim, input.ndim)):
        return NotImplemented
    if input.split_dim not in dims:
        return beside_split(func, input, dims, dim, keepdim)
    return getattr(input.detach(), name_of(func).removeprefix("arg"))(dim, keepdim).indices


@rule(*named("logsumexp"))
def logsumexp(func: Function, input: SpatialTensor, dim: Any, keepdim: bool = False) -> Any:
    if not (dims := dims_of(dim, input.ndim)) or not input.is_floating_point():
        return NotImplemented
    if input.split_dim not in dims:
        return beside_split(func, input, dims, dim, keepdim)
    wide = input.to(accumulator_of(input.dtype))
    shift = wide.detach().amax(dims, keepdim=True).nan_to_num(0, 0, 0)
    return _finish(((wide - shift).exp().sum(dims, keepdim=True).log() + shift).to(input.dtype), dims, keepdim)


@rule(*named("var std var_mean std_mean"))
def spread(
    func: Function,
    input: SpatialTensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = int(unbiased) if correction is None else correction
    if (dims := _reduced_dims(input, dim)) is None or not input.is_floating_point():
        return NotImplemented
    op, strips = name_of(func), input._spec
    if strips.dim not in dims:
        # An empty strip would make torch warn that there is nothing to average.
        mean = input.mean(dims, keepdim=True, dtype=accumulator_of(input.dtype))
        variance = (input - mean).square().mean(dims, keepdim=True)
    else:
        mean, variance = moments(op, input.to_local(), strips, dims)
    count = math.prod(input.size(dim) for dim in dims)
    result = variance * count / max(count - correction, 0)
    if op.startswith("std"):
        # As in torch, a constant has a zero gradient instead of NaN.
        result = result.masked_fill(is_zero := result == 0, 1).sqrt().masked_fill(is_zero, 0)
    result, mean = (_finish(value.to(input.dtype), dims, keepdim) for value in (result, mean))
    return (result, mean) if op.endswith("mean") else result


@rule(torch.linalg.vector_norm)
def vector_norm(
    func: Function, input: SpatialTensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if (dims := _reduced_dims(input, dim)) is None or not isinstance(ord, int | float) or ord <= 0:
        return NotImplemented
    if input.split_dim not in dims:
        return beside_split(func, input, dims, ord, dim, keepdim, dtype=dtype)
    if ord == math.inf:
        return input.to(dtype or input.dtype).abs().amax(dims, keepdim)
    parts = partials("norm", input.to_local(), input._spec, lambda part: func(part, ord, dims, True, dtype=dtype))
    return _finish(func(parts, ord, input.split_dim, True), dims, keepdim)


@rule(*named("norm"))
def norm(
    func: Function,
    input: SpatialTensor,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
) -> Any:
    return vector_norm(torch.linalg.vector_norm, input, 2 if p in ("fro", None) else p, dim, keepdim, dtype)
