"""Functions that treat each position on its own, with broadcasting."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.tree import find_leaves, map_leaves
from fabricore.spatial import meshes, redistribute, view_guard
from fabricore.spatial.shard_spec import ShardSpec
from fabricore.spatial.tensor import Function, SpatialTensor, name_of, named, rule, strip_of, wrap

_NAMES = """
    add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow float_power neg negative
    positive abs absolute sign sgn signbit copysign reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p
    logaddexp logaddexp2 xlogy xlog1py entr logit expit sin cos tan asin acos atan atan2 arcsin arccos arctan arctan2
    sinh cosh tanh asinh acosh atanh sinc hypot deg2rad rad2deg erf erfc erfinv ndtr lgamma digamma angle conj
    conj_physical complex polar floor ceil round trunc fix frac clamp clip clamp_min clamp_max minimum maximum fmin fmax
    lerp addcmul addcdiv nan_to_num heaviside where masked_fill fill zero copy eq ne lt le gt ge not_equal less
    less_equal greater greater_equal isclose isnan isinf isfinite isposinf isneginf logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift relu relu6
    leaky_relu elu selu celu gelu silu mish sigmoid logsigmoid hardsigmoid hardswish hardtanh hardshrink softshrink
    tanhshrink softplus softsign threshold _threshold zeros_like ones_like empty_like full_like
""".split()
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()
_IN_PLACE = frozenset(named(" ".join([*(f"{name}_" for name in _NAMES), *(f"__i{name}__" for name in _OPERATORS)])))
_METHODS = [f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")]
_METHODS += [f"__{name}__" for name in "neg pos abs invert eq ne lt le gt ge".split()]


def line_up(
    op: str, operands: Sequence[Tensor], lead: SpatialTensor | None = None
) -> tuple[list[Tensor], ShardSpec] | None:
    """Each operand's part for this rank's strip of their broadcast, and how that is cut. `None` if they do not fit."""
    spatial = [operand for operand in operands if isinstance(operand, SpatialTensor)]
    if lead is None:
        lead = max(spatial, key=lambda operand: operand._spec.length)
    strips, from_end = lead._spec, lead.split_dim - lead.ndim
    lengths = [operand.size(from_end) if operand.ndim >= -from_end else 1 for operand in operands]
    if set(lengths) - {1, strips.length} or any(map(meshes.is_dtensor, operands)):
        return None
    for other in spatial:
        is_parallel = other.split_dim - other.ndim == from_end and other.collective.ranks == lead.collective.ranks
        if not is_parallel and other._spec.length > 1:
            return None

    parts = []
    for operand, length in zip(operands, lengths, strict=True):
        if isinstance(operand, SpatialTensor) and operand is not lead and operand._spec.length == 1:
            operand = operand.full_tensor()
        if length == strips.length and operand.ndim >= -from_end:
            parts.append(strip_of(op, operand, strips._replace(dim=operand.ndim + from_end)))
        else:
            parts.append(redistribute.share(op, strips.communicator, operand)[0])
    return parts, strips._replace(dim=max(operand.ndim for operand in operands) + from_end)


@rule(*named(" ".join([*_NAMES, *_METHODS, "expand_as broadcast_tensors"])), *_IN_PLACE, unary=False)
def pointwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    operands = find_leaves((args, kwargs), Tensor)
    target = operands[0] if func in _IN_PLACE or kwargs.get("inplace") else None
    # With one argument, `where` lists positions.
    if not isinstance(target, SpatialTensor | None) or (name_of(func) == "where" and len(args) + len(kwargs) == 1):
        return NotImplemented
    if (lined_up := line_up(name_of(func), operands, target)) is None:
        return NotImplemented
    parts, strips = lined_up
    if target is not None:
        view_guard.check_no_live_copy(target)
        # Writing through a view would cost a copy of the gradient.
        parts[0] = target
    remaining = iter(parts)
    local_args, local_kwargs = map_leaves((args, kwargs), Tensor, lambda _: next(remaining))
    if target is not None:
        done = torch_compat.call_on_plain_tensors(func, *local_args, **local_kwargs)
        return NotImplemented if done is NotImplemented else target
    result = func(*local_args, **local_kwargs)
    return map_leaves(
        result, Tensor, lambda out: wrap(out.view_as(out) if any(out is p for p in parts) else out, strips)
    )
