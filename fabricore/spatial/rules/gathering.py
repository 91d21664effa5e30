"""The rule for every other function: gather the operands, and let each rank compute the whole result."""

import sys
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.stack import call_site
from fabricore._utils.tree import find_leaves, map_leaves
from fabricore.collectives import Collective
from fabricore.errors import UsageError
from fabricore.spatial import redistribute, view_guard
from fabricore.spatial.shard_spec import ShardSpec
from fabricore.spatial.tensor import Function, SpatialTensor, name_of, rule, wrap

_warned: weakref.WeakKeyDictionary[Collective, set[str]] = weakref.WeakKeyDictionary()


@rule(None)
def gather_and_call(func: Function, *args: Any, **kwargs: Any) -> Any:
    op = name_of(func)
    operands: dict[int, SpatialTensor] = {
        id(operand): operand for operand in find_leaves((args, kwargs), SpatialTensor)
    }
    if not operands or getattr(func, "__name__", "") == "__set__":
        raise UsageError(f"`{op}` cannot be used with a SpatialTensor like this. Use `full_tensor()` or `to_local()`.")
    copies = {key: _gathered(op, operand) for key, operand in operands.items()}
    states = {key: (torch_compat.version_of(copy), _geometry(copy)) for key, copy in copies.items()}
    whole_args, whole_kwargs = map_leaves((args, kwargs), Tensor, lambda tensor: copies.get(id(tensor), tensor))
    result = func(*whole_args, **whole_kwargs)
    if result is NotImplemented:
        return result

    for key, (version, geometry) in states.items():
        if _geometry(copies[key]) != geometry:
            raise UsageError(f"`{op}` would reshape a SpatialTensor in place. Use the version without `_` or `out=`.")
        if torch_compat.version_of(copies[key]) != version:
            view_guard.check_no_live_copy(operands[key])
            operands[key].to_local().copy_(redistribute.cut(op, copies[key], operands[key]._spec))

    longest = max(operands.values(), key=lambda operand: operand._spec.length)

    def hand_back(output: Tensor) -> Tensor:
        for key, copy in copies.items():
            if output is copy:
                return operands[key]
            if output.layout is torch.strided and output.untyped_storage() is copy.untyped_storage():
                view_guard.record(op, operands[key], copy)
                return output
        is_given = any(output is argument for argument in (*args, *kwargs.values()))
        return output if is_given else _cut_again(op, output, longest.ndim, longest._spec)

    # An axis of length 1, as after global pooling, costs nothing to gather.
    if longest._spec.length > 1:
        _warn_once(op, longest.collective)
    return map_leaves(result, Tensor, hand_back)


def _gathered(op: str, operand: SpatialTensor) -> Tensor:
    copy = redistribute.join(op, operand.to_local(), operand._spec)
    if not copy.is_inference():
        return copy
    # Inference tensors do not count their changes.
    with torch.inference_mode(False):
        return copy.clone()


def _geometry(copy: Tensor) -> object:
    return copy.shape, copy.stride()


def _cut_again(op: str, output: Tensor, ndim: int, strips: ShardSpec) -> Tensor:
    """What still has the image's axis goes back to being strips, so that the layers after it are divided again."""
    is_like = type(output) is Tensor and output.layout is torch.strided and not output.is_quantized
    if is_like and strips.length > 1 and output.ndim == ndim and output.size(strips.dim) == strips.length:
        return wrap(redistribute.cut(op, output, strips).clone(), strips)
    return output


def _warn_once(op: str, collective: Collective) -> None:
    names = _warned.setdefault(collective, set())
    if op not in names:
        names.add(op)
        warnings.warn(
            f"`{op}` ({call_site()}) cannot work on strips with these arguments, so every rank gathers the whole "
            "tensor for it. The result is right, but takes the time and memory of the unsharded operation. To do that "
            "without this warning, call `full_tensor()` first.",
            stacklevel=_user_level(),
        )


def _user_level() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").split(".")[0] in ("fabricore", "torch"):
        level, frame = level + 1, frame.f_back
    return level
