"""Keeping interrupts and the errors of files out of torch's zip reader and writer, which are in C++.

The reader drops an exception that a file raises, or reports it as a bad archive. If an interrupt keeps the writer from
finishing, its destructor writes to the closed file and aborts the process. Python raises interrupts only in the main
thread, so file work runs on another, and torch is given files that remember their errors.
"""

import errno
import io
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import IO, Any, TypeVar

import torch
from typing_extensions import Self

T = TypeVar("T")

_WRITE_BYTES = 2**24  # An interrupt waits for at most one write of this size.


class _Worker(threading.Thread):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="checkpoint-files", daemon=True)
        self._work, self._is_inference = work, torch.is_inference_mode_enabled()
        self.has_begun = self.has_ended = self.is_cancelled = False
        self.results: list[Any] = []
        self.errors: list[BaseException] = []

    def run(self) -> None:
        self.has_begun = True
        try:
            _check_cancelled()
            with torch.inference_mode(self._is_inference):
                self.results.append(self._work())
        except BaseException as error:
            self.errors.append(error)
        finally:
            self.has_ended = True


def _check_cancelled() -> None:
    if isinstance(thread := threading.current_thread(), _Worker) and thread.is_cancelled:
        raise InterruptedError(errno.EINTR, "Interrupted")


def shielded(work: Callable[[], T]) -> T:
    """Call `work` where no interrupt can land in it. One that comes meanwhile fails its next read or write."""
    main = threading.main_thread()
    # Python starts no threads once it has begun to exit.
    if threading.current_thread() is not main or not main.is_alive():
        return work()
    if torch.cuda.is_initialized():
        # The other thread copies on another stream.
        torch.cuda.current_stream().synchronize()
    worker, handled = _Worker(work), sys.exc_info()[1]
    try:
        worker.start()
        worker.join()
    except BaseException as error:
        # The worker sets its flag before it reads ours, so it is either seen here or does nothing.
        worker.is_cancelled = True
        # After an interrupt, `join` may take the thread for ended.
        while worker.has_begun and not worker.has_ended:
            time.sleep(0.001)
        worker.errors.clear()
        # An interrupt in the wait inside `start` can make that release a lock which it does not hold.
        if type(error) is RuntimeError and (interrupt := error.__context__) is not None and interrupt is not handled:
            raise interrupt from None
        raise
    if worker.errors:
        raise worker.errors.pop()
    result: T = worker.results.pop()
    return result


class GuardedFile(io.RawIOBase):
    """A block that ends with the first error of `file`, whatever the code inside it has made of that.

    It is either read, or written in order. With `offset` and `length`, it reads only those bytes.
    """

    def __init__(self, file: IO[bytes], offset: int = 0, length: int | None = None, *, is_read: bool = True) -> None:
        self._file, self._offset, self._limit, self._is_read = file, offset, length, is_read
        self._position = 0
        self._known_size: int | None = None
        self._errors: list[Exception] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop() from None

    def _call(self, function: Callable[..., T], *args: Any) -> T:
        try:
            _check_cancelled()
            return function(*args)
        except Exception as error:
            self._errors.append(error)
            raise

    def close(self) -> None:
        """The file belongs to whoever opened it."""

    def readable(self) -> bool:
        return self._is_read

    seekable = readable

    def writable(self) -> bool:
        return not self._is_read

    def tell(self) -> int:
        return self._position

    @property
    def size(self) -> int:
        if self._known_size is None:
            self._call(self._file.seek, 0, io.SEEK_END)
            size = max(0, self._file.tell() - self._offset)
            self._known_size = size if self._limit is None else min(size, self._limit)
        return self._known_size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """A damaged archive may point anywhere, which must not look like an error of the disk."""
        if not self._is_read:
            raise io.UnsupportedOperation("seek")
        start = self.size if whence == io.SEEK_END else self._position if whence == io.SEEK_CUR else 0
        self._position = max(0, start + offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self.size - self._position)
        buffer = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(buffer)
        return bytes(buffer)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        if len(view):
            self._call(self._fill, view)
        self._position += len(view)
        return len(view)

    def _fill(self, view: memoryview) -> None:
        file: Any = self._file
        file.seek(self._offset + self._position)
        while len(view):
            if not (count := file.readinto(view)):
                raise OSError(errno.EIO, "The file ended before its stated size")
            view = view[count:]

    def write(self, data: Any) -> int:
        if not len(view := memoryview(data)):
            return 0
        view = view.cast("B")
        for start in range(0, len(view), _WRITE_BYTES):
            self._call(self._file.write, view[start : start + _WRITE_BYTES])
        self._position += len(view)
        return len(view)
