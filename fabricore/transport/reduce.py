"""The reduce ops, and the arithmetic that every transport shares."""

import cmath
import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from fabricore.serialization.buffers import allocate, buffer_of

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
OpName = Literal["sum", "mean", "product", "min", "max", "band", "bor", "bxor", "avg", "prod"]
_add = torch.add
_BITWISE = frozenset({"band", "bor", "bxor"})

_REDUCED_DIRECTLY = frozenset(
    getattr(torch, name) for name in "bool uint8 int8 int16 int32 int64 float32 float64 complex64 complex128".split()
)
# The dtypes that are reduced in a wider one. Narrow floats would round at every step, and torch has no arithmetic for
# most unsigned types.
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
# float16 and the float8 types are too small to overflow the float32 in which they are added.
_OVERFLOWS_ITS_SUM = (torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
_PIECE_LENGTH = 2**22  # Elements. Long enough for the network to run at its full speed.


class Reducer(Protocol):
    """What this module needs of a transport."""

    size: int

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None: ...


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
    """The dtype in which values of `dtype` are reduced."""
    return _ACCUMULATOR.get(dtype, dtype)


@functools.cache
def op_error(op: str, dtype: torch.dtype) -> TypeError | None:
    """The error to raise if `op` cannot give a result of `dtype`, and otherwise `None`."""
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    if dtype not in _REDUCED_DIRECTLY and dtype not in _ACCUMULATOR:
        return TypeError(f"{dtype} has no arithmetic, so it cannot be reduced. Convert it first.")
    if op == "mean" and is_integer:
        return TypeError(f"A mean does not fit in {dtype}. Convert to a float first, or use `fabric.all_reduce`.")
    if op in _BITWISE and not is_integer:
        return TypeError(f"{op!r} needs integers or bools, not {dtype}.")
    if op in ("min", "max") and dtype.is_complex:
        return TypeError(f"Complex numbers have no {op}. Reduce their `abs()`, or their parts.")
    return None


def reduce_local(parts: Sequence[Tensor], op: str, out: Tensor) -> Tensor:
    """Reduce `parts` from left to right into `out`, which may be the first or second part but no later one."""
    if len(parts) == 1:
        return out.copy_(parts[0])
    wide = _ACCUMULATOR.get(out.dtype)
    if wide is None and op == "mean":
        return _mean(parts, out)
    if wide is None:
        combine = _COMBINE[op]
        combine(parts[0], parts[1], out=out)
        for part in parts[2:]:
            combine(out, part, out=out)
        return out
    if out.dtype == torch.uint64:
        # Flipping the top bit makes signed order equal unsigned order. The other ops wrap alike in both.
        flip = -(2**63) if op in ("min", "max") else 0
        signed = [part.view(wide) ^ flip for part in parts]
        return out.copy_((reduce_local(signed, op, signed[0]) ^ flip).view(out.dtype))
    widened = [part.to(wide) for part in parts]
    return out.copy_(reduce_local(widened, op, widened[0]))


def _mean(parts: Sequence[Tensor], out: Tensor) -> Tensor:
    """The sum over the count, as in torch, except where only that sum is too large for the dtype."""
    if not out.is_cpu:
        # Looking at the sum would wait for the device.
        scale = mean_scale(len(parts))
        return unscaled_mean(reduce_local([part * scale for part in parts], "sum", out), len(parts))
    # The parts must survive until the sum is known to be finite.
    total = _add(parts[0], parts[1], out=None if out.data_ptr() in (parts[0].data_ptr(), parts[1].data_ptr()) else out)
    for part in parts[2:]:
        total.add_(part)
    if cmath.isfinite(total.item() if total.numel() == 1 else total.sum().item()):
        return torch.div(total, len(parts), out=out)
    scaled = [part * mean_scale(len(parts)) for part in parts]
    repaired = unscaled_mean(reduce_local(scaled, "sum", scaled[0]), len(parts))
    return out.copy_(torch.where(total.isfinite(), total / len(parts), repaired))


def mean_scale(members: int) -> float:
    """A factor that keeps a sum of the members' values finite. As a power of two, it rounds only subnormal ones."""
    return 2.0 ** -math.ceil(math.log2(members))


def unscaled_mean(total: Tensor, members: int) -> Tensor:
    """In place: the mean, from the sum of values that were multiplied by `mean_scale`."""
    return total.div_(members * mean_scale(members))


def reduce_in_pieces(transport: Reducer, source: Tensor, target: Tensor, op: str) -> None:
    """`transport.reduce` between hosts, whose steps widen narrow floats and add before they divide."""
    may_overflow = op == "mean" and source.dtype in _OVERFLOWS_ITS_SUM
    if not may_overflow and source.dtype not in _ACCUMULATOR:
        transport.reduce(source, target, op)
        return
    # Pieces bound the memory of the wider values, and of the copy that a mean in place needs.
    for piece, result in zip(source.split(_PIECE_LENGTH), target.split(_PIECE_LENGTH), strict=True):
        kept = piece.clone() if may_overflow and piece.data_ptr() == result.data_ptr() else piece
        transport.reduce(piece, result, op)
        # All members have the same result, and this test is exact, so all or none go on.
        real = torch.view_as_real(result) if result.is_complex() else result
        if may_overflow and not all(map(math.isfinite, real.aminmax())):
            total = kept.to(accumulator_of(kept.dtype)) * mean_scale(transport.size)
            transport.reduce(total, total, "sum")
            result.copy_(torch.where(result.isfinite(), result, unscaled_mean(total, transport.size)))


@contextlib.contextmanager
def partial_results(source: Tensor, target: Tensor, op: str, members: int) -> Iterator[tuple[Tensor, str]]:
    """For a reduction in several steps: the tensor to reduce into, and the op of each step. The block ends in `target`.

    The tensor is `target` itself, or a wider copy of `source` for narrow floats, which must be rounded only once.
    """
    combine = "sum" if op == "mean" else op
    is_rounded = combine in ("sum", "product") and (source.is_floating_point() or source.is_complex())
    total = source.to(_ACCUMULATOR[source.dtype]) if is_rounded and source.dtype in _ACCUMULATOR else target
    yield total, combine
    if op == "mean":
        total.div_(members)
    if total is not target:
        target.copy_(total)


class ReduceScratch:
    """Memory for reducing the members' inline payloads, for one dtype, size and op.

    It is kept from call to call, because making tensor views of the payloads takes longer than adding them.
    """

    __slots__ = ("_address", "_is_one_addition", "_memory", "_op", "_parts", "result", "size", "views")

    def __init__(self, members: int, dtype: torch.dtype, size: int, op: str) -> None:
        # An inference tensor could not be written to by a later call outside inference mode.
        with torch.inference_mode(False):
            rows = allocate((members, size), torch.uint8)
            self._parts = rows.view(dtype).unbind()
            self.result = self._parts[0]
        self._memory = buffer_of(rows).as_array().data
        self._address = rows.data_ptr()
        self.size = size
        self._op = op
        # For a transport that has the payloads in memory of its own: tensors over that, by the parity of the round.
        self.views: list[Sequence[Tensor] | None] = [None, None]
        self._is_one_addition = op == "sum" and members == 2 and dtype in (torch.float32, torch.float64, torch.int64)

    def reduce(self, payloads: list[bytes], address: int | None) -> None:
        """Reduce into `result`, and copy that to `address`. Going in rank order gives every member the same bits."""
        self._memory[:] = b"".join(payloads)
        self.reduce_parts(self._parts, address)

    def reduce_parts(self, parts: Sequence[Tensor], address: int | None) -> None:
        """The same, for payloads that are tensors already."""
        if self._is_one_addition:
            _add(parts[0], parts[1], out=self.result)
        else:
            reduce_local(parts, self._op, self.result)
        if address is not None:
            ctypes.memmove(address, self._address, self.size)
