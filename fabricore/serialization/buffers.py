"""Contiguous runs of bytes in host memory, which are all that transports move, and tensors as such runs."""

import ctypes
import mmap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fabricore._utils.torch_compat import is_python_backend_tensor

CPU = torch.device("cpu")

_HUGE_PAGE = 2**21  # Bytes, on x86-64 and on ARM with 4 KiB pages.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_STRIDED = torch.strided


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
    """NumPy keeps this object as the base of the array, and so keeps the buffer's owner alive."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.__array_interface__ = {"data": (buffer.address, False), "shape": (buffer.size,), "typestr": "|u1"}


def buffer_of(dense: Any) -> Buffer:
    """The memory of bytes, or of a CPU tensor or array that has no gaps."""
    if isinstance(dense, Tensor):
        # This skips `Buffer.__new__`, which is Python code, because an object can hold many thousands of tensors.
        return tuple.__new__(Buffer, (dense.data_ptr(), dense.nbytes, dense))
    array = dense if isinstance(dense, np.ndarray) else np.frombuffer(dense, np.uint8)
    return Buffer(array.__array_interface__["data"][0], array.nbytes, array)


def total_size(buffers: Iterable[Buffer]) -> int:
    return sum([buffer.size for buffer in buffers])


def fill(buffers: Sequence[Buffer], data: bytes) -> None:
    """Copy `data` into the buffers, in order."""
    source = buffer_of(data)
    Cursor(buffers).copy_from(source.address, source.size)


class Cursor:
    """Reads or writes a list of buffers in pieces, as if they were one run of bytes."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers = iter(buffers)
        self._address = self._left = 0
        self.remaining = total_size(buffers)

    def copy_to(self, address: int, most: int) -> None:
        """Copy the next bytes of the buffers, at most `most`, to `address`."""
        self._copy(address, most, outward=True)

    def copy_from(self, address: int, most: int) -> None:
        """Fill the next bytes of the buffers, at most `most`, from `address`."""
        self._copy(address, most, outward=False)

    def _copy(self, address: int, most: int, outward: bool) -> None:
        wanted = min(most, self.remaining)
        self.remaining -= wanted
        end, memmove = address + wanted, ctypes.memmove
        position, left = self._address, self._left
        while address < end:
            if not left:
                position, left, _ = next(self._buffers)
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


def allocate_on(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor on the device of `like`."""
    return allocate(shape, dtype) if like.is_cpu else torch.empty(shape, dtype=dtype, device=like.device)


def tensor_error(tensor: Any) -> TypeError | None:
    """The error to raise if `tensor` is not a dense tensor with memory of its own, and otherwise `None`."""
    if not isinstance(tensor, Tensor):
        return TypeError(f"expected a tensor, not {type(tensor).__name__}. Other values need an object collective.")
    is_wrapper = type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_wrapper = is_wrapper and not is_python_backend_tensor(tensor)
    if is_wrapper or tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return TypeError(
            f"expected a plain dense tensor, not this {type(tensor).__name__} ({tensor.layout}, {tensor.device}). "
            "Convert it with `to_dense()`, `to_local()` or `dequantize()`, or use an object collective."
        )
    return None


def is_raw(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds exactly its values, in row-major order, on the CPU."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def is_plain_raw(value: Any) -> bool:
    """Whether `value` is an ordinary tensor that passes `tensor_error` and `is_raw`. It is quicker than the two."""
    return (
        type(value) is Tensor
        and value.is_cpu
        and value.layout is _STRIDED
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
        and value.is_contiguous()
    )


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if it is raw, else a raw copy."""
    return tensor if is_raw(tensor) else allocate(tensor.shape, tensor.dtype).copy_(tensor.detach())


class OutputStaging:
    """Raw memory for output tensors: their own where it is raw, else a temporary tensor that `finish` copies over."""

    def __init__(self) -> None:
        self._staged: list[tuple[Tensor, Tensor]] = []

    def raw_for(self, output: Tensor) -> Tensor:
        if is_raw(output):
            return output
        staged = allocate(output.shape, output.dtype)
        self._staged.append((output, staged))
        return staged

    def finish(self) -> None:
        for output, staged in self._staged:
            overwrite(output, staged)


def overwrite(output: Tensor, values: Tensor) -> None:
    """Copy without autograd recording it, as torch's own collectives do. This works on inference tensors too."""
    if output is not values:
        with torch.inference_mode():
            output.data.copy_(values)
