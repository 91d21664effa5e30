"""Asynchronous calls: a communicator's queue of them, and the handles that users wait on."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from fabricore.control.deadlock import blocked_threads, calling_threads
from fabricore.errors import FabricoreError

_LOOK_AGAIN_SECONDS = 0.1  # An interrupt can cut a wake-up short, so no thread relies on getting one.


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
        # Whether its callbacks have run too, so that the next call may start.
        self._is_retired = False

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

    There is no lock, because Ctrl-C can leave that of a `threading.Condition` held. Python switches threads and runs
    signal handlers only at calls and loops, so a test and an assignment with neither between them are one step. A
    thread that is interrupted gives up its turn, and the next one goes on from wherever it stopped.

    Args:
        on_interrupt: Is told of an interrupt inside a call, which the other ranks may then make without this one.

    Attributes:
        site: The user's line of the call that is running, if one is.
    """

    def __init__(self, on_interrupt: Callable[[BaseException], None]) -> None:
        self.site: str | None = None
        self._on_interrupt = on_interrupt
        # The first of these is the one that runs.
        self._pending: deque[Handle] = deque()
        # The thread that runs a call, or that call's callbacks.
        self._runner: threading.Thread | None = None
        # Each thread that waits has one, and gets an item in it when a turn ends. The first is that of our own thread.
        self._wake_ups: list[SimpleQueue[None]] = [SimpleQueue()]
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="async-collectives", daemon=True)
        blocked_threads[self._thread] = lambda: not self._pending or self._runner not in (None, self._thread)
        calling_threads.add(self._thread)
        self._thread.start()

    def submit(self, function: Callable[[], Any], site: str) -> Handle:
        handle = Handle(self, function, site)
        calling_threads.add(threading.current_thread())
        if threading.current_thread() is self._runner:
            # A callback, such as a comm hook's, may wait for a call of its own. That cannot queue behind the callback.
            self._execute(handle)
            return handle
        self._pending.append(handle)
        self._wake_ups[0].put(None)
        return handle

    def add_callback(self, handle: Handle, callback: Callable[[], None]) -> None:
        """Run `callback` once the call has completed, and before the next one starts if it has not yet.

        If it is interrupted, it is run again.
        """
        if handle._function is not None:
            handle._callbacks.append(callback)
        else:
            callback()

    def drain(self) -> None:
        """Wait for all calls so far. Their errors stay with their handles."""
        if self._pending and threading.current_thread() is not self._runner and self._pending:
            last = self._pending[-1]
            self._run_while(lambda: not last._is_retired)

    def run_until(self, handle: Handle) -> None:
        self._run_while(lambda: not handle.is_completed())

    def watch(self, handle: Handle, seconds: float) -> None:
        """Wait at most so long for a call. It is left to the queue's thread, since a runner cannot leave half-way."""
        self._sleep_while(lambda: not handle.is_completed(), seconds)

    def close(self) -> None:
        """End the thread once the queue is empty."""
        self._is_closed = True
        self._wake_ups[0].put(None)
        if not self._pending and self._thread is not threading.current_thread():
            self._thread.join()

    def _run_while(self, is_unfinished: Callable[[], bool]) -> None:
        me = threading.current_thread()
        while is_unfinished():
            if self._runner is me:
                raise FabricoreError(
                    "A callback or a signal handler waits for a call that cannot end until it has returned. "
                    "Wait for that call outside it."
                )
            if not self._take_turn(me, is_unfinished):
                try:
                    # While this thread can make no call, the one that runs may look for a deadlock.
                    blocked_threads[me] = is_unfinished
                    self._sleep_while(lambda: self._runner is not None and is_unfinished())
                finally:
                    blocked_threads.pop(me, None)

    def _sleep_while(self, condition: Callable[[], bool], seconds: float = math.inf) -> None:
        wake_up: SimpleQueue[None] = SimpleQueue()
        deadline = time.monotonic() + seconds
        try:
            self._wake_ups.append(wake_up)
            while condition() and (left := deadline - time.monotonic()) > 0:
                with contextlib.suppress(Empty):
                    wake_up.get(timeout=min(left, _LOOK_AGAIN_SECONDS))
        finally:
            if wake_up in self._wake_ups:
                self._wake_ups.remove(wake_up)

    def _serve(self) -> None:
        while self._pending or not self._is_closed:
            if not (self._pending and self._take_turn(self._thread, lambda: bool(self._pending))):
                with contextlib.suppress(Empty):
                    self._wake_ups[0].get(timeout=_LOOK_AGAIN_SECONDS if self._pending else None)
        del blocked_threads[self._thread]

    def _take_turn(self, me: threading.Thread, is_needed: Callable[[], bool]) -> bool:
        """Run the first call if that is still needed. Returns `False` if another thread has the turn."""
        try:
            self._runner = self._runner or me
            if self._runner is not me:
                return False
            if is_needed():
                self._execute(self._pending[0])
                self._pending.popleft()
            return True
        finally:
            if self._runner is me:
                self._runner = None
                # Our own thread needs waking only if a caller has left it something to do.
                is_needed_too = me is not self._thread and (self._pending or self._is_closed)
                for wake_up in self._wake_ups[0 if is_needed_too else 1 :]:
                    wake_up.put(None)

    def _execute(self, handle: Handle) -> None:
        """Run what is left of the call and its callbacks."""
        if handle._function is not None:
            outer_site, self.site = self.site, handle._site
            try:
                handle._result = handle._function()
            except BaseException as error:
                handle._error = error
                # An interrupt is meant for the caller that runs this, whichever call it waits for.
                if not isinstance(error, Exception) and threading.current_thread() is not self._thread:
                    self._on_interrupt(error)
                    raise
            finally:
                self.site, handle._function = outer_site, None
        while handle._callbacks:
            handle._callbacks[0]()
            del handle._callbacks[0]
        handle._is_retired = True
