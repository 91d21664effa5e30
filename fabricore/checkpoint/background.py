"""Writing a checkpoint on a thread of each rank, and making sure that somebody learns if that fails."""

import atexit
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from fabricore._utils.python_compat import run_exit_functions, uncaught_exception
from fabricore._utils.text import name_error
from fabricore.checkpoint.snapshot import Snapshots
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.world import World
from fabricore.control.fingerprint import Call
from fabricore.control.watchdog import log
from fabricore.launch.output import flush_standard_streams

# A step of a save, which all ranks take together. It returns what is left to do on the user's thread, such as warning.
Write = Callable[[Communicator], Callable[[], None]]

_WHO_KNOWS = Call("save", "after a background save has failed")


class _SaveFuture(Future[None]):
    """Records whether the user has asked for the outcome."""

    is_observed = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_observed = True
        return error


class BackgroundSaves:
    """The one save that a strategy may have in flight.

    Attributes:
        snapshots: Where the state is copied to. Only take one after `finish`.
    """

    def __init__(self) -> None:
        self.snapshots = Snapshots()
        # The user's thread goes on using the first, so the save gets another with the same members.
        self._users_communicator = self._communicator = Communicator.solo()
        self._thread: threading.Thread | None = None
        self._future = _SaveFuture()
        self._error: BaseException | None = None
        self._afterwards: list[Callable[[], None]] = []
        self._pid = os.getpid()

    def start(self, communicator: Communicator, steps: list[Write]) -> Future[None]:
        """All members of `communicator` call this together, after `finish`."""
        if communicator.size > 1 and (communicator is not self._users_communicator or self._communicator.error):
            world = World.of_default_group(communicator.timeout)
            self._communicator = world.open(f"{communicator.id}/save", communicator.ranks, communicator.timeout)
        self._users_communicator = communicator
        self._future, self._pid = _SaveFuture(), os.getpid()
        self._future.set_running_or_notify_cancel()
        # It is no daemon, so that a script that ends without `teardown` still waits for it.
        thread = threading.Thread(
            target=self._run, args=(steps, self._communicator), name="background-save", daemon=False
        )
        thread.start()
        self._thread = thread
        atexit.register(self._at_exit)
        return self._future

    def _run(self, steps: list[Write], communicator: Communicator) -> None:
        try:
            self._afterwards = [step(communicator) for step in steps]
        except BaseException as error:
            self._error = error
            # The frames would keep the snapshot alive.
            traceback.clear_frames(error.__traceback__)
            self._future.set_exception(error)
        else:
            self._future.set_result(None)

    def wait(self) -> None:
        """Wait until no save is in flight. Its outcome is left for `finish`."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def finish(self) -> None:
        """Wait, and raise the save's error on all ranks unless the user has seen it on one. All ranks call this."""
        if (error := self._take_outcome()) is None:
            return
        is_observed = self._future.is_observed
        if self._communicator.error is None:
            # Every rank has this error, and they must agree on whether to raise it.
            is_observed = any(self._users_communicator.all_gather_inline(_WHO_KNOWS, b"1" * is_observed))
        if not is_observed:
            raise error

    def close(self) -> None:
        """Wait, and free the buffers. An error is only logged, since it would hide the one that ends this rank."""
        if (error := self._take_outcome()) is not None and not self._future.is_observed:
            log.error("A background save has failed: %s", name_error(error))
        self.snapshots.clear()
        communicator, self._communicator = self._communicator, Communicator.solo()
        self._users_communicator = self._communicator
        if communicator.size > 1 and (world := World.current()) is not None:
            world.leave(communicator)

    def _take_outcome(self) -> BaseException | None:
        if self._thread is None or self._pid != os.getpid():
            return None
        self.wait()
        error, afterwards = self._error, self._afterwards
        self._thread, self._error, self._afterwards = None, None, []
        atexit.unregister(self._at_exit)
        for function in afterwards:
            function()
        return error

    def _at_exit(self) -> None:
        """An exception in an exit function leaves the exit code 0, which would say that the checkpoint is there."""
        try:
            self.finish() if uncaught_exception() is None else self.close()
        except Exception as error:
            traceback.print_exception(error)
            run_exit_functions()
            flush_standard_streams()
            os._exit(1)
