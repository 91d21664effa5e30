"""Runs of raw bytes, which are all that transports move."""

import ctypes
import mmap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")

_HUGE_PAGE = 2**21
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Buffer(NamedTuple):
    """`size` bytes at `address`, which stay valid while `owner` lives."""

    address: int
    size: int
    owner: object

    def part(self, start: int, stop: int) -> "Buffer":
        return Buffer(self.address + start, stop - start, self.owner)

    def read(self) -> bytes:
        return ctypes.string_at(self.address, self.size) if self.size else b""

    def as_array(self) -> np.ndarray:
        """A byte array over the same memory, which keeps the owner alive."""
        return np.asarray(_ArrayInterface(self))

    def as_tensor(self) -> Tensor:
        return torch.from_numpy(self.as_array())


class _ArrayInterface:
    def __init__(self, span: Buffer) -> None:
        self.span = span
        self.__array_interface__ = {"data": (span.address, False), "shape": (span.size,), "typestr": "|u1"}


def buffer_of(dense: Any) -> Buffer:
    """The memory of bytes, or of a CPU tensor or array that has no gaps."""
    if isinstance(dense, Tensor):
        # Past `Buffer.__new__`, which is Python code: an object can hold many thousands of tensors.
        return tuple.__new__(Buffer, (dense.data_ptr(), dense.nbytes, dense))
    array = dense if isinstance(dense, np.ndarray) else np.frombuffer(dense, np.uint8)
    return Buffer(array.__array_interface__["data"][0], array.nbytes, array)


def total_size(spans: Iterable[Buffer]) -> int:
    return sum([span.size for span in spans])


def fill(spans: Sequence[Buffer], data: bytes) -> None:
    """Copy `data` into the spans, in order."""
    source = buffer_of(data)
    Cursor(spans).copy_from(source.address, source.size)


class Cursor:
    """Walks over spans as if they were one run of bytes."""

    def __init__(self, spans: Sequence[Buffer]) -> None:
        self._spans = iter(spans)
        self._address = self._left = 0
        self.remaining = total_size(spans)

    def copy_to(self, address: int, most: int) -> None:
        self._copy(address, most, outward=True)

    def copy_from(self, address: int, most: int) -> None:
        self._copy(address, most, outward=False)

    def _copy(self, address: int, most: int, outward: bool) -> None:
        wanted = min(most, self.remaining)
        self.remaining -= wanted
        end, memmove = address + wanted, ctypes.memmove
        position, left = self._address, self._left
        while address < end:
            if not left:
                position, left, _ = next(self._spans)
            count = left if address + left <= end else end - address
            if outward:
                memmove(address, position, count)
            else:
                memmove(position, address, count)
            position, left, address = position + count, left - count, address + count
        self._address, self._left = position, left


def allocate(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    """An empty CPU tensor that is about to be filled."""
    if strides is None:
        tensor = torch.empty(size=shape, dtype=dtype, device=CPU)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
    if tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Faulting in small pages takes longer than the copy that fills them.
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        _madvise(start, tensor.nbytes - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return tensor


def is_raw(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds exactly its values, in row-major order, on the CPU."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if it is raw, else a raw copy."""
    return tensor if is_raw(tensor) else allocate(tensor.shape, tensor.dtype).copy_(tensor.detach())


class Landing:
    """Raw memory for output tensors: their own where it is raw, else a stand-in that `finish` copies over."""

    def __init__(self) -> None:
        self._stand_ins: list[tuple[Tensor, Tensor]] = []

    def place(self, output: Tensor) -> Tensor:
        if is_raw(output):
            return output
        stand_in = allocate(output.shape, output.dtype)
        self._stand_ins.append((output, stand_in))
        return stand_in

    def finish(self) -> None:
        for output, stand_in in self._stand_ins:
            overwrite(output, stand_in)


def overwrite(output: Tensor, values: Tensor) -> None:
    """Copy behind autograd's back, as torch's own collectives do. Inference tensors allow no other way."""
    if output is not values:
        with torch.inference_mode():
            output.data.copy_(values)
