"""Writing a checkpoint on a thread of each rank, and making sure that somebody learns if that fails."""

import atexit
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from fabricore._utils.python_compat import call_before_executors_stop, run_exit_functions, uncaught_exception
from fabricore._utils.text import name_error
from fabricore.checkpoint.save import Save
from fabricore.checkpoint.snapshot import Snapshots
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.world import World
from fabricore.control.fingerprint import Call
from fabricore.control.watchdog import log
from fabricore.launch.output import flush_standard_streams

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
        self._save: Save | None = None
        self._pid = os.getpid()

    def start(self, communicator: Communicator, save: Save, then: Callable[[], None] | None) -> Future[None]:
        """All members of `communicator` call this together, after `finish`. `then` is for `Save.write`."""
        if communicator.size > 1 and (communicator is not self._users_communicator or self._communicator.error):
            world = World.of_default_group(communicator.timeout)
            self._communicator = world.open(f"{communicator.id}/save", communicator.ranks, communicator.timeout)
        self._users_communicator = communicator
        self._future, self._pid = _SaveFuture(), os.getpid()
        self._future.set_running_or_notify_cancel()
        # It is no daemon, so that a script that ends without `teardown` still waits for it.
        thread = threading.Thread(target=self._run, args=(save, then), name="background-save", daemon=False)
        thread.start()
        self._thread, self._save = thread, save
        _in_flight.add(self)
        atexit.register(self._at_exit)
        return self._future

    def _run(self, save: Save, then: Callable[[], None] | None) -> None:
        try:
            save.write(self._communicator, then)
        except BaseException as error:
            # The frames would keep the snapshot alive.
            traceback.clear_frames(error.__traceback__)
            # A rank that dies after the write fails only the last call of the save. The user's next call reports it.
            if not save.is_whole:
                self._error = error
                return self._future.set_exception(error)
        return self._future.set_result(None)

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
        error = self._take_outcome()
        # Once the ranks have lost each other, only the one that writes knows whether the checkpoint is whole.
        is_sure = self._communicator.error is None or self._communicator.group_rank == 0
        if error is not None and is_sure and not self._future.is_observed:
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
        error, save = self._error, self._save
        self._thread, self._error, self._save = None, None, None
        _in_flight.discard(self)
        atexit.unregister(self._at_exit)
        if save is not None and error is None:
            save.warn()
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


_in_flight: set[BackgroundSaves] = set()


def _wait_for_all() -> None:
    for saves in list(_in_flight):
        saves.wait()


# fsspec's stores need `concurrent.futures`, which takes no more work by the time that Python joins threads.
call_before_executors_stop(_wait_for_all)
