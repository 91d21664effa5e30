"""The reduce ops, and the arithmetic that every transport shares."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_NAMES = {**{name: name for name in _COMBINE}, "avg": "mean", "prod": "product"}
_BITWISE = frozenset({"band", "bor", "bxor"})

_NATIVE = frozenset(
    getattr(torch, name) for name in "bool uint8 int8 int16 int32 int64 float32 float64 complex64 complex128".split()
)
# Narrow floats would round at every step, and torch has no arithmetic for most unsigned types.
_ACCUMULATOR = {
    **{
        dtype: torch.float32
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and str(dtype).startswith(("torch.float8", "torch.float16", "torch.bfloat16"))
    },
    torch.complex32: torch.complex64,
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}


def resolve_op(op: Any) -> str:
    """The plain name of a `ReduceOp`, or of its name in any case."""
    if isinstance(op, str):
        name = op
    elif type(op).__name__ in ("ReduceOp", "RedOpType"):
        name = getattr(op, "op", op).name
    else:
        raise TypeError(f"The reduce op must be a torch.distributed.ReduceOp or its name, not {op!r}.")
    try:
        return _NAMES[name.lower()]
    except KeyError:
        raise ValueError(f"{name!r} is not a supported reduce op. Use one of: {', '.join(_NAMES)}.") from None


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    return _ACCUMULATOR.get(dtype, dtype)


@functools.cache
def objection_to(op: str, dtype: torch.dtype) -> TypeError | None:
    """Why `op` cannot give a result of `dtype`, if it cannot."""
    exact = not (dtype.is_floating_point or dtype.is_complex)
    if dtype not in _NATIVE and dtype not in _ACCUMULATOR:
        return TypeError(f"{dtype} has no arithmetic, so it cannot be reduced. Convert it first.")
    if op == "mean" and exact:
        return TypeError(f"A mean does not fit in {dtype}. Convert to a float first, or use `fabric.all_reduce`.")
    if op in _BITWISE and not exact:
        return TypeError(f"{op!r} needs integers or bools, not {dtype}.")
    if op in ("min", "max") and dtype.is_complex:
        return TypeError(f"Complex numbers have no {op}. Reduce their `abs()`, or their parts.")
    return None


def reduce_local(parts: Sequence[Tensor], op: str, out: Tensor) -> Tensor:
    """Reduce `parts` from left to right into `out`, which may be the first part but no other."""
    if len(parts) == 1:
        return out.copy_(parts[0])
    wide = _ACCUMULATOR.get(out.dtype)
    if wide is None:
        combine = _COMBINE[op]
        combine(parts[0], parts[1], out=out)
        for part in parts[2:]:
            combine(out, part, out=out)
        return out.div_(len(parts)) if op == "mean" else out
    if out.dtype == torch.uint64:
        # Flipping the top bit makes signed order equal unsigned order. The other ops wrap alike in both.
        flip = -(2**63) if op in ("min", "max") else 0
        signed = [part.view(wide) ^ flip for part in parts]
        return out.copy_((reduce_local(signed, op, signed[0]) ^ flip).view(out.dtype))
    widened = [part.to(wide) for part in parts]
    return out.copy_(reduce_local(widened, op, widened[0]))
