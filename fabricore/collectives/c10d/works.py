"""What the backend's calls return: torch's `Work`, and its futures."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.torch_compat import no_compile_callback
from fabricore.collectives.queue import Handle
from fabricore.errors import CollectiveTimeoutError


class PythonWork(dist.Work):
    """The part that collectives and messages share. The base class in C++ would say that every call has succeeded."""

    def __init__(self, results: Sequence[Tensor]) -> None:
        super().__init__()
        self._results = results
        self._is_registered = False

    def exception(self) -> BaseException | None:
        raise NotImplementedError

    def _wait(self, seconds: float | None) -> None:
        raise NotImplementedError

    def is_success(self) -> bool:
        return self.exception() is None

    @no_compile_callback
    def wait(self, timeout: timedelta | None = None) -> bool:
        self._wait(timeout.total_seconds() if timeout else None)
        if self._is_registered:
            # torch's register would keep the tensors for good, and only `wait_tensor` takes an entry out of it.
            self._is_registered = False
            for tensor in self._results:
                torch_compat.wait_tensor(tensor)
        return True

    def result(self) -> Any:
        self.wait()
        return self._results

    def boxed(self) -> NoReturn:
        raise NotImplementedError("The Work of the backend 'fabricore' lives in Python, and cannot be boxed.")

    def register(self) -> None:
        """Let `wait_tensor` find this call by its outputs, if the user has asked torch for that."""
        if torch_compat.registers_works():
            self._is_registered = True
            for tensor in self._results:
                torch_compat.register_work(tensor, _Entry(self))


class _Entry(dist.Work):
    """Stands for a call in torch's register. torch 2.6 never frees what it is given, so this lets go of the call."""

    def __init__(self, work: PythonWork) -> None:
        super().__init__()
        self._work: PythonWork | None = work

    @no_compile_callback
    def wait(self, timeout: timedelta | None = None) -> bool:
        work, self._work = self._work, None
        return work is None or work.wait(timeout)


class CollectiveWork(PythonWork):
    """A handle as torch expects it. Without one, the call is over."""

    def __init__(self, handle: Handle | None, results: Sequence[Tensor]) -> None:
        super().__init__(results)
        self._handle = handle
        self._future: torch.futures.Future[Any] | None = None

    def is_completed(self) -> bool:
        return self._handle is None or self._handle.is_completed()

    def exception(self) -> BaseException | None:
        return None if self._handle is None else self._handle._error

    def _wait(self, seconds: float | None) -> None:
        if (handle := self._handle) is None:
            return
        if seconds is not None:
            handle._queue.watch(handle, seconds)
            if not handle.is_completed():
                # As on gloo, only this wait has failed.
                problem = f"The call at {handle._site} timed out after a wait of {seconds:g} s. It is still under way."
                raise CollectiveTimeoutError(problem, [])
        handle.wait()

    @no_compile_callback
    def get_future(self) -> "torch.futures.Future[Any]":
        if self._future is None:
            self._future = _future_of(self._handle, self._results)
        return self._future


def completed_work(results: Any) -> dist.Work:
    """torch's own kind of `Work`, for a call that is over."""
    return torch_compat.work_from_future(_future_of(None, results))


def _future_of(handle: Handle | None, results: Any) -> "torch.futures.Future[Any]":
    """A future that has `results`, or the call's error, once the call has completed."""
    ended: torch.futures.Future[Any] = torch.futures.Future()
    if handle is None:
        ended.set_result(results)
        return ended

    def outcome(_: object) -> Any:
        handle.wait()
        return results

    def end() -> None:
        if not ended.done():
            ended.set_result(None)

    # C++ takes an exception that Python sets on a future for its value. One from a callback is an error there too.
    future = ended.then(outcome)
    handle._queue.add_callback(handle, end)
    return future
