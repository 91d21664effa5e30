"""Reducing tensors that are small enough to ride with the agreement check, where Python's overhead is the cost."""

import ctypes

import torch
from torch import Tensor

from fabricore.collectives.communicator import Communicator
from fabricore.serialization.buffers import allocate, buffer_of
from fabricore.transport.reduce import reduce_local

_MOST_KEPT = 128


class ReduceScratch:
    """Memory for every member's note, with its views as tensors. Making views takes longer than adding them."""

    __slots__ = ("_address", "_is_one_sum", "_memory", "_op", "_parts", "_size", "result")

    def __init__(self, members: int, dtype: torch.dtype, size: int, op: str) -> None:
        with torch.inference_mode(False):
            rows = allocate((members, size), torch.uint8)
            self._parts = rows.view(dtype).unbind()
            self.result = self._parts[0]
        self._memory, self._address, self._size, self._op = buffer_of(rows).as_array().data, rows.data_ptr(), size, op
        self._is_one_sum = op == "sum" and members == 2 and dtype in (torch.float32, torch.float64, torch.int64)

    def reduce(self, notes: list[bytes], address: int | None) -> None:
        """Fold in rank order, for the same bits on every member, into `result` and to `address`."""
        self._memory[:] = b"".join(notes)
        if self._is_one_sum:
            self.result.add_(self._parts[1])
        else:
            reduce_local(self._parts, self._op, self.result)
        if address is not None:
            ctypes.memmove(address, self._address, self._size)

    def reduce_in_place(self, communicator: Communicator, address: int) -> None:
        """A whole call, as work for `Communicator.run`."""
        self.reduce(communicator.agree(ctypes.string_at(address, self._size)), address)


def workbench(communicator: Communicator, dtype: torch.dtype, size: int, op: str) -> ReduceScratch:
    if len(communicator.cache) >= _MOST_KEPT:
        communicator.cache.clear()
    bench: ReduceScratch | None = communicator.cache.get((dtype, size, op))
    if bench is None:
        bench = communicator.cache[dtype, size, op] = ReduceScratch(communicator.size, dtype, size, op)
    return bench


def is_plain_and_raw(tensor: Tensor) -> bool:
    """Whether a call that went well once for this dtype and shape needs no other look at the tensor."""
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
    )
