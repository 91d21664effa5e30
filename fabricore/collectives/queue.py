"""Asynchronous calls: a communicator's queue of them, and the handles that users wait on."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from fabricore.control.deadlock import blocked_threads, calling_threads


class Handle:
    """A call that was made with `async_op=True`. Leave its tensors alone until it has completed.

    Example:
        ```python
        handle = collective.all_reduce(gradient, async_op=True)
        compute_something_else()
        handle.wait()
        ```
    """

    def __init__(self, queue: "WorkQueue", function: Callable[[], Any], site: str) -> None:
        self._queue = queue
        self._function: Callable[[], Any] | None = function
        self._site = site
        self._result: Any = None
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[], None]] = []

    def is_completed(self) -> bool:
        """Whether the call has ended, with a result or an error. This never waits."""
        return self._function is None

    def wait(self) -> Any:
        """Return what the blocking call would have returned, or raise what it would have raised. May be repeated."""
        self._queue.run_until(self)
        if self._error is not None:
            raise self._error
        return self._result


class WorkQueue:
    """Runs calls one at a time, in the order in which they were made.

    A thread of its own runs them, unless a caller that waits gets there first. A call that is waited for at once then
    costs no switch between threads.

    Attributes:
        site: The user's line of the call that is running, if one is.
    """

    def __init__(self) -> None:
        self.site: str | None = None
        # The first of these is the one that runs.
        self._pending: deque[Handle] = deque()
        self._changed = threading.Condition()
        # The thread that runs a call, or that call's callbacks.
        self._runner: threading.Thread | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="async-collectives", daemon=True)
        blocked_threads[self._thread] = lambda: not self._pending or self._runner not in (None, self._thread)
        calling_threads.add(self._thread)
        self._thread.start()

    def submit(self, function: Callable[[], Any], site: str) -> Handle:
        handle = Handle(self, function, site)
        calling_threads.add(threading.current_thread())
        if self._runner is threading.current_thread():
            # A callback, such as a comm hook's, may wait for a call of its own. That cannot queue behind the callback.
            self._execute(handle)
            return handle
        with self._changed:
            self._pending.append(handle)
            self._changed.notify_all()
        return handle

    def add_callback(self, handle: Handle, callback: Callable[[], None]) -> None:
        """Run `callback` once the call has completed, and before the next one starts if it has not yet."""
        with self._changed:
            if not handle.is_completed():
                handle._callbacks.append(callback)
                return
        callback()

    def drain(self) -> None:
        """Wait for all calls so far. Their errors stay with their handles."""
        if self._pending and self._runner is not threading.current_thread():
            with self._changed:
                last = self._pending[-1] if self._pending else None
            self._run_while(lambda: last in self._pending.copy())

    def run_until(self, handle: Handle) -> None:
        self._run_while(lambda: not handle.is_completed())

    def close(self) -> None:
        """End the thread once the queue is empty."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if not self._pending and self._thread is not threading.current_thread():
            self._thread.join()

    def _run_while(self, is_unfinished: Callable[[], bool]) -> None:
        me = threading.current_thread()
        while True:
            with self._changed:
                if self._runner is not None and is_unfinished():
                    # While this thread can make no call, the one that runs may look for a deadlock.
                    blocked_threads[me] = is_unfinished
                    try:
                        self._changed.wait_for(lambda: self._runner is None or not is_unfinished())
                    finally:
                        del blocked_threads[me]
                if not is_unfinished():
                    return
                self._runner = me
            self._run_first()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._runner is None if self._pending else self._is_closed)
                if not self._pending:
                    break
                self._runner = self._thread
            self._run_first()
        del blocked_threads[self._thread]

    def _run_first(self) -> None:
        try:
            self._execute(self._pending[0])
        finally:
            with self._changed:
                self._pending.popleft()
                self._runner = None
                self._changed.notify_all()

    def _execute(self, handle: Handle) -> None:
        assert handle._function is not None
        outer_site, self.site = self.site, handle._site
        try:
            handle._result = handle._function()
        except BaseException as error:
            handle._error = error
            # An interrupt is meant for the caller that runs this, whichever call it waits for.
            if not isinstance(error, Exception) and threading.current_thread() is not self._thread:
                raise
        finally:
            self.site = outer_site
            with self._changed:
                handle._function = None
            for callback in handle._callbacks:
                callback()
            handle._callbacks.clear()
