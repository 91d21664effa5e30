"""Normalisation, with statistics over the whole image."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fabricore.spatial import redistribute
from fabricore.spatial.rules.reductions import moments
from fabricore.spatial.tensor import Function, SpatialTensor, name_of, named, rule, wrap
from fabricore.transport.reduce import accumulator_of


def _fits(input: SpatialTensor, *per_channel: Tensor | None) -> bool:
    is_spatial = input.split_dim >= 2 and input.is_floating_point()
    return is_spatial and all(tensor is None or tensor.shape == (input.size(1),) for tensor in per_channel)


def _normalize(
    op: str,
    input: SpatialTensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """One multiply-add with factors for each channel, so that the input is all that autograd keeps."""
    strip, shape = input.to_local(), (-1, *[1] * (input.ndim - 2))
    scale = (variance.to(accumulator_of(strip.dtype)) + eps).rsqrt()
    scale = scale if weight is None else scale * weight.view(shape)
    shift = -mean * scale if bias is None else bias.view(shape) - mean * scale
    shift, scale = redistribute.share(op, input._spec.communicator, shift, scale)
    # Autocast would save a float32 copy of the strip.
    with torch.autocast(strip.device.type, enabled=False):
        return wrap(torch.addcmul(shift, strip, scale).to(strip.dtype), input._spec)


@rule(functional.batch_norm, functional.instance_norm)
def batch_or_instance_norm(
    func: Function,
    input: SpatialTensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    training: bool = False,
    use_input_stats: bool = False,
) -> Any:
    op, measures = name_of(func), training or use_input_stats
    dims = [*([0] if func is functional.batch_norm else []), *range(2, input.ndim)]
    count = math.prod(input.size(dim) for dim in dims)
    if not _fits(input, running_mean, running_var, weight, bias) or (measures and count <= 1):
        return NotImplemented
    if not measures:
        if running_mean is None or running_var is None:
            return NotImplemented
        # Copies, since a later training pass changes the buffers before this pass's backward.
        mean, variance = (stat.clone().view(-1, *[1] * (input.ndim - 2)) for stat in (running_mean, running_var))
        return _normalize(op, input, mean, variance, weight, bias, eps)
    mean, variance = moments(op, input.to_local(), input._spec, dims)
    with torch.no_grad():
        for running, now in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None:
                running.copy_(running * (1 - momentum) + now.mean(0).flatten() * momentum)
    return _normalize(op, input, mean, variance, weight, bias, eps)


@rule(functional.group_norm)
def group_norm(
    func: Function, input: SpatialTensor, num_groups: int, *, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    if not _fits(input, weight, bias) or num_groups < 1 or input.size(1) % num_groups:
        return NotImplemented
    width, strips = input.size(1) // num_groups, input._spec
    grouped = input.to_local().unflatten(1, (num_groups, width))
    statistics = moments("group_norm", grouped, strips._replace(dim=strips.dim + 1), range(2, grouped.ndim))
    mean, variance = (value.expand(-1, -1, width, *value.shape[3:]).flatten(1, 2) for value in statistics)
    return _normalize("group_norm", input, mean, variance, weight, bias, eps)


@rule(*named("layer_norm rms_norm", [functional]))
def layer_norm(
    func: Function, input: SpatialTensor, normalized_shape: Sequence[int], *, eps: float | None, **parameters: Any
) -> Any:
    first = input.ndim - len(normalized_shape)
    if input.split_dim < first:
        shared = redistribute.share(name_of(func), input._spec.communicator, *parameters.values())
        result = func(input.to_local(), normalized_shape, eps=eps, **dict(zip(parameters, shared, strict=True)))
        return wrap(result, input._spec)
    if func is not functional.layer_norm or input.shape[first:] != tuple(normalized_shape):
        return NotImplemented
    mean, variance = moments("layer_norm", input.to_local(), input._spec, range(first, input.ndim))
    result = (input - mean) * (variance + eps).rsqrt()  # type: ignore[operator]
    weight, bias = parameters.get("weight"), parameters.get("bias")
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(input.dtype)
