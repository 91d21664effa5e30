"""Convolutions, and other layers with weights or blocks of pixels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fabricore.spatial import meshes, redistribute
from fabricore.spatial.conv import Sizes, per_axis
from fabricore.spatial.geometry import Window, bounds_of
from fabricore.spatial.halos import over_windows
from fabricore.spatial.operators import convolution
from fabricore.spatial.shard_spec import crop, on_strip, with_length
from fabricore.spatial.tensor import Function, SpatialTensor, name_of, named, rule, wrap


def axes_of(func: Function) -> int:
    """2 for `conv2d` or `max_pool2d_with_indices`."""
    return next(int(letter) for letter in name_of(func) if letter.isdigit())


def split_axis(input: SpatialTensor, axes: int) -> int | None:
    """Which of a layer's spatial axes is split, if one is and the input has channels and at most a batch besides."""
    axis = input.split_dim - (input.ndim - axes)
    return axis if axis >= 0 and input.ndim - axes in (1, 2) else None


def output_length(input: SpatialTensor, axes: int, layer: Function) -> int:
    """An empty batch makes torch check the arguments against the whole image, alike on every rank, at no cost."""
    with torch.no_grad():
        whole: Tensor = layer(input.new_empty(0, *input.shape[-axes - 1 :]))
    return whole.size(input.split_dim - input.ndim)


@rule(*named("conv1d conv2d conv3d"))
def convolve(func: Function, input: SpatialTensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    if weight.ndim != axes_of(func) + 2 or split_axis(input, axes_of(func)) is None:
        return NotImplemented
    return convolution(input, weight, *args, **kwargs)


@rule(*named("conv_transpose1d conv_transpose2d conv_transpose3d"))
def convolve_transposed(
    func: Function,
    input: SpatialTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    axes, strips = axes_of(func), input._spec
    if (axis := split_axis(input, axes)) is None:
        return NotImplemented
    parameters = meshes.local_parameter("weight", weight), meshes.local_parameter("bias", bias)
    weight, bias = redistribute.share("conv_transpose", strips.communicator, *parameters)
    sides, extra = per_axis("padding", padding, axes), per_axis("output_padding", output_padding, axes)
    length = output_length(input, axes, lambda whole: func(whole, weight, bias, stride, sides, extra, groups, dilation))
    step, gap = per_axis("stride", stride, axes)[axis], per_axis("dilation", dilation, axes)[axis]
    # The window of the convolution that this is the transpose of: its readers are the inputs here.
    window = Window(weight.size(axis + 2), step, sides[axis], gap)

    def reads(outputs: range) -> range:
        """Where windows leave gaps between them, enough inputs that their output still spans the wanted range."""
        inputs = window.readers(outputs)
        first = min(inputs.start, (outputs.start + window.padding) // step)
        return range(first, max(inputs.stop, first + 1, 1 - (window.extent - window.padding - outputs.stop) // step))

    def compute(inputs: Tensor, span: range, outputs: range) -> Tensor:
        options = stride, with_length(sides, axis, 0), with_length(extra, axis, 0), groups, dilation
        start = outputs.start - window.reads(span).start
        return crop(func(inputs, weight, bias, *options), strips.dim, start, len(outputs))

    result = strips.resized(length)
    return wrap(over_windows("conv_transpose", input.to_local(), strips, result, reads, compute), result)


@rule(*named("prelu"))
def prelu(func: Function, input: SpatialTensor, weight: Tensor) -> Any:
    if input.split_dim == 1 and weight.numel() > 1:
        return NotImplemented
    return wrap(func(input.to_local(), *redistribute.share("prelu", input._spec.communicator, weight)), input._spec)


@rule(functional.pixel_shuffle)
def pixel_shuffle(func: Function, input: SpatialTensor, upscale_factor: int) -> Any:
    strips = input._spec
    if input.ndim < 3 or strips.dim < input.ndim - 2:
        return NotImplemented
    strip = on_strip(input.to_local(), strips.dim, lambda part: func(part, upscale_factor))
    return wrap(strip, strips._replace(bounds=bounds_of(len(held) * upscale_factor for held in strips.bounds)))


@rule(functional.pixel_unshuffle)
def pixel_unshuffle(func: Function, input: SpatialTensor, downscale_factor: int) -> Any:
    strips, factor = input._spec, downscale_factor
    if input.ndim < 3 or strips.dim < input.ndim - 2 or factor < 1 or strips.length % factor:
        return NotImplemented
    result, reads = strips.resized(strips.length // factor), Window(factor, factor).reads
    strip = over_windows("pixel_unshuffle", input.to_local(), strips, result, reads, lambda x, *_: func(x, factor))
    return wrap(strip, result)
