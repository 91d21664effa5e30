"""`interpolate`, which treats each axis on its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fabricore.serialization.buffers import CPU
from fabricore.spatial.geometry import overlap
from fabricore.spatial.halos import over_windows
from fabricore.spatial.rules.layers import output_length
from fabricore.spatial.shard_spec import crop, with_length
from fabricore.spatial.tensor import Function, SpatialTensor, rule, wrap
from fabricore.transport.reduce import accumulator_of

# How many neighbours on each side an input's outputs depend on.
_REACH = {"nearest": 0, "nearest-exact": 0, "linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2}


@rule(functional.interpolate)
def interpolate(
    func: Function,
    input: SpatialTensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    axes, strips = input.ndim - 2, input._spec
    dim, axis, old = strips.dim, strips.dim - 2, strips.length
    if axis < 0 or mode not in _REACH or antialias or (_REACH[mode] and not input.is_floating_point()):
        return NotImplemented
    new = output_length(
        input, axes, lambda whole: func(whole, size, scale_factor, mode, align_corners, recompute_scale_factor)
    )
    given = size if scale_factor is None else scale_factor
    targets = list(given) if isinstance(given, Sequence) else [given] * axes
    # Torch maps positions by the given factor, unless told to work one out from the sizes.
    factor = None if scale_factor is None or recompute_scale_factor else float(targets[axis])

    def resize(inputs: Tensor, times: int) -> Tensor:
        """The other axes as asked, and the split one by a whole factor."""
        if scale_factor is None:
            return func(inputs, with_length(targets, axis, inputs.size(dim) * times), None, mode, align_corners)  # type: ignore[no-any-return]
        return func(inputs, None, with_length(targets, axis, times), mode, align_corners, recompute_scale_factor)  # type: ignore[no-any-return]

    times, reach = new // old, _REACH[mode]
    is_whole = new % old == 0 and factor in (None, times) and not align_corners
    # For other factors, positions in float32 are rounded differently in a strip than in the image.
    if is_whole and (times & (times - 1) == 0 or mode == "bicubic"):

        def reads(outputs: range) -> range:
            return overlap(range(outputs.start // times - reach, (outputs.stop - 1) // times + 1 + reach), range(old))

        def compute(inputs: Tensor, span: range, outputs: range) -> Tensor:
            return crop(resize(inputs, times), dim, outputs.start - span.start * times, len(outputs))

    elif mode == "bicubic" or (new == old and factor not in (None, 1)):
        return NotImplemented
    else:
        if reach:
            low, high, weights = _linear_sources(old, new, factor, bool(align_corners), accumulator_of(input.dtype))
        else:
            low = high = _nearest_sources(old, new, factor, mode, axes, axis, input.dtype)

        def reads(outputs: range) -> range:
            return range(int(low[outputs.start]), int(high[outputs.stop - 1]) + 1)

        def compute(inputs: Tensor, span: range, outputs: range) -> Tensor:
            mine = slice(outputs.start, outputs.stop)
            picked = inputs.index_select(dim, (low[mine] - span.start).to(inputs.device))
            if reach:
                later = inputs.index_select(dim, (high[mine] - span.start).to(inputs.device))
                weight = weights[mine].to(inputs.device).view(-1, *[1] * (axes - 1 - axis))
                picked = (picked * (1 - weight) + later * weight).to(inputs.dtype)
            return resize(picked, 1)

    result = strips.resized(new)
    return wrap(over_windows("interpolate", input.to_local(), strips, result, reads, compute), result)


def _nearest_sources(
    old: int, new: int, factor: float | None, mode: str, axes: int, axis: int, dtype: torch.dtype
) -> Tensor:
    """The input that each output copies. Torch is asked, because its rounding decides."""
    kind = torch.float64 if dtype is torch.float64 or old > 2**24 else torch.float32
    line = torch.arange(old, dtype=kind, device=CPU).view(1, 1, *with_length([1] * axes, axis, old))
    if factor is None:
        return functional.interpolate(line, with_length([1] * axes, axis, new), mode=mode).flatten().long()
    factors = [factor if index == axis else 1.0 for index in range(axes)]
    return functional.interpolate(line, scale_factor=factors, mode=mode).flatten().long()


def _linear_sources(
    old: int, new: int, factor: float | None, align_corners: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The two inputs that each output lies between, and the weight of the second."""
    outputs = torch.arange(new, dtype=dtype, device=CPU)
    if align_corners:
        positions = outputs * ((old - 1) / max(new - 1, 1))
    else:
        positions = ((outputs + 0.5) * (old / new if factor is None else 1 / factor) - 0.5).clamp(min=0)
    low = positions.long().clamp(max=old - 1)
    return low, (low + 1).clamp(max=old - 1), (positions - low).clamp(0, 1)
