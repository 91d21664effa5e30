"""Checks of the arguments of low-level collectives, and their descriptions for the agreement check."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fabricore._utils.text import name_ranks, name_tensor, spec_of
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import SAME_ARGUMENTS, Call, describe

UNEVEN_GATHER = f"{SAME_ARGUMENTS} For shapes that differ, use `gather_all_tensors`."


def index_of(communicator: Communicator, rank: Any, name: str) -> int:
    """The position of a global rank in the group. `None` is the first member."""
    if rank is None:
        return 0
    try:
        return communicator.ranks.index(operator.index(rank))
    except TypeError:
        raise TypeError(f"{name} must be a global rank, an integer, not {rank!r}.") from None
    except ValueError:
        raise ValueError(
            f"{name}={rank} is not in this group. It has global {name_ranks(communicator.ranks)}."
        ) from None


def tensor_objection(tensor: Any) -> TypeError | None:
    """Why a collective cannot work on this memory, if it cannot."""
    if not isinstance(tensor, Tensor):
        return TypeError(f"expected a tensor, not {type(tensor).__name__}. Other values need an object collective.")
    wraps = type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wraps or tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return TypeError(
            f"expected a plain dense tensor, not this {type(tensor).__name__} ({tensor.layout}, {tensor.device}). "
            "Convert it with `to_dense()`, `to_local()` or `dequantize()`, or use an object collective."
        )
    return None


def list_objection(communicator: Communicator, name: str, items: Any, like: Tensor | None = None) -> Exception | None:
    """Why `items` is not a list with a tensor for each member, each like `like`."""
    if (objection := length_objection(communicator, name, items)) is not None:
        return objection
    for item in items:
        if (objection := tensor_objection(item)) is not None:
            return objection
        if like is not None and spec_of(item) != spec_of(like):
            return ValueError(f"every tensor in {name} must be {spec_of(like)}, but one is {spec_of(item)}.")
    return None


def length_objection(communicator: Communicator, name: str, items: Any) -> Exception | None:
    if not isinstance(items, Sequence) or len(items) != communicator.size:
        found = len(items) if isinstance(items, Sequence) else type(items).__name__
        return ValueError(
            f"{name} must be a list with one item for each of the {communicator.size} ranks, not {found}."
        )
    return None


def tensor_call(
    communicator: Communicator, op: str, tensor: Tensor, options: str = "", hint: str = SAME_ARGUMENTS
) -> Call:
    """Describe a call on one tensor, or make every member raise if this one's is no good."""
    if (objection := tensor_objection(tensor)) is not None:
        communicator.refuse(describe(op), objection, described=False)
    return _tensor_call(op, tensor.dtype, tensor.shape, "cpu" if tensor.is_cpu else tensor.device.type, options, hint)


@functools.lru_cache(maxsize=1024)
def _tensor_call(op: str, dtype: torch.dtype, shape: torch.Size, device_type: str, options: str, hint: str) -> Call:
    # The high-level calls of the same names move other bytes, so the two must never agree.
    return describe(op, ", ".join(filter(None, [name_tensor(dtype, shape, device_type), options, "in place"])), hint)
