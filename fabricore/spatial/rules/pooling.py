"""Pooling over windows, and adaptive pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fabricore.spatial import redistribute
from fabricore.spatial.conv import Sizes, per_axis
from fabricore.spatial.geometry import Window, overlap
from fabricore.spatial.halos import over_windows
from fabricore.spatial.rules.layers import axes_of, output_length, split_axis
from fabricore.spatial.rules.reductions import partials
from fabricore.spatial.shard_spec import never_empty, on_strip, with_length
from fabricore.spatial.tensor import Function, SpatialTensor, name_of, named, rule, wrap
from fabricore.transport.reduce import accumulator_of


def _per_axis(axes: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes) -> list[list[int]]:
    sizes = {
        "kernel_size": kernel_size,
        "stride": kernel_size if stride in (None, [], ()) else stride,
        "padding": padding,
    }
    return [per_axis(name, value, axes) for name, value in sizes.items()]


@rule(*named("max_pool1d max_pool2d max_pool3d"))
def max_pool(
    func: Function,
    input: SpatialTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    axes, strips = axes_of(func), input._spec
    if (axis := split_axis(input, axes)) is None or return_indices:
        return NotImplemented
    kernel, steps, sides = _per_axis(axes, kernel_size, stride, padding)
    length = output_length(input, axes, lambda whole: func(whole, kernel, steps, sides, dilation, ceil_mode))
    window = Window(kernel[axis], steps[axis], sides[axis], per_axis("dilation", dilation, axes)[axis])

    def compute(inputs: Tensor, *_: range) -> Any:
        return func(inputs, kernel, steps, with_length(sides, axis, 0), dilation, ceil_mode)

    lowest = -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
    result = strips.resized(length)
    return wrap(over_windows(name_of(func), input.to_local(), strips, result, window.reads, compute, lowest), result)


@rule(*named("avg_pool1d avg_pool2d avg_pool3d"))
def average_pool(
    func: Function,
    input: SpatialTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    axes, strips = axes_of(func), input._spec
    if (axis := split_axis(input, axes)) is None or not input.is_floating_point():
        return NotImplemented
    kernel, steps, sides = _per_axis(axes, kernel_size, stride, padding)
    options = (ceil_mode, count_include_pad, *([] if divisor_override is None else [divisor_override]))
    length = output_length(input, axes, lambda whole: func(whole, kernel, steps, sides, *options))
    window = Window(kernel[axis], steps[axis], sides[axis])
    margin = window.padding if count_include_pad else 0
    counted = range(-margin, strips.length + margin)

    def compute(inputs: Tensor, span: range, outputs: range) -> Any:
        pooled = func(inputs, kernel, steps, with_length(sides, axis, 0), *options)
        # Here every window was divided by its full length. At the image's ends torch counts fewer positions.
        is_inside = overlap(window.reads(range(length)), counted) == window.reads(range(length))
        if divisor_override is not None or is_inside:
            return pooled
        counts = [len(overlap(window.reads(range(output, output + 1)), counted)) for output in outputs]
        factors = pooled.new_tensor([window.kernel / count for count in counts], dtype=accumulator_of(pooled.dtype))
        return (pooled * factors.view(-1, *[1] * (axes - 1 - axis))).to(pooled.dtype)

    result = strips.resized(length)
    return wrap(over_windows(name_of(func), input.to_local(), strips, result, window.reads, compute), result)


def _output_sizes(input: SpatialTensor, axes: int, output_size: Any) -> list[int] | None:
    sizes = list(output_size) if isinstance(output_size, Sequence) else [output_size] * axes
    if len(sizes) != axes:
        return None
    return [old if new is None else new for old, new in zip(input.shape[-axes:], sizes, strict=True)]


def _pool_other_axes(func: Function, input: SpatialTensor, sizes: list[int], axis: int) -> Tensor:
    dim = input.split_dim
    return on_strip(input.to_local(), dim, lambda part: func(part, with_length(sizes, axis, part.size(dim))))


@rule(*named("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"))
def adaptive_average_pool(func: Function, input: SpatialTensor, output_size: Any) -> Any:
    axes, strips = axes_of(func), input._spec
    axis, sizes = split_axis(input, axes), _output_sizes(input, axes, output_size)
    if axis is None or sizes is None or min(sizes) < 1:
        return NotImplemented
    if sizes[axis] == strips.length > 1:
        return wrap(_pool_other_axes(func, input, sizes, axis), strips)

    # Each bin's mean is the sum over the strips of their own means, weighted by how much of the bin they hold.
    strip, bins, terms = input.to_local(), sizes[axis], []
    for index in range(bins):
        span = range(index * strips.length // bins, -(-(index + 1) * strips.length // bins))
        part = overlap(span, strips.own)
        held = strip.narrow(strips.dim, part.start - strips.own.start if part else 0, len(part))
        mean = func(never_empty(held, strips.dim), with_length(sizes, axis, 1))
        terms.append(mean.to(accumulator_of(mean.dtype)) * (len(part) / len(span)))
    return redistribute.add_up(name_of(func), strips.communicator, torch.cat(terms, strips.dim))[0].to(mean.dtype)


@rule(*named("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", [functional]))
def adaptive_max_pool(func: Function, input: SpatialTensor, output_size: Any, return_indices: bool = False) -> Any:
    axes, strips = axes_of(func), input._spec
    axis, sizes = split_axis(input, axes), _output_sizes(input, axes, output_size)
    if axis is None or sizes is None or return_indices or sizes[axis] not in (1, strips.length):
        return NotImplemented
    if sizes[axis] > 1:
        return wrap(_pool_other_axes(func, input, sizes, axis), strips)

    op, strip = name_of(func), input.to_local()
    inner = math.prod(input.shape[strips.dim + 1 :])
    values, places = func(never_empty(strip, strips.dim), sizes, return_indices=True)
    row = max(len(strips.own), 1) * inner
    places = places // row * (strips.length * inner) + strips.own.start * inner + places % row
    values, places = (partials(op, strip, strips, lambda _, found=found: found) for found in (values, places))  # type: ignore[misc]
    # Among equal values, torch gives the gradient to the first in the whole image's order.
    is_best = (values == values.amax(strips.dim, keepdim=True)) | values.isnan()
    first = places.masked_fill(~is_best, torch.iinfo(torch.int64).max).argmin(strips.dim, keepdim=True)
    return values.gather(strips.dim, first)
