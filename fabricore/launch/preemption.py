"""`should_stop`: turning a scheduler's signal into an answer that all ranks get in the same step."""

import multiprocessing.util
import os
import signal
import threading
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from fabricore._utils.stack import warn_once_for_job
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.world import World
from fabricore.control.events import SigtermHandled
from fabricore.control.fingerprint import Call
from fabricore.launch.signals import replace_handler, restore_handler

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_SHOULD_STOP = Call("should_stop")


class StopRequests:
    """One strategy's handlers and flag, from its first `poll` until `close`."""

    def __init__(self) -> None:
        self._is_requested = False
        self._has_ranks = False
        self._pid = os.getpid()
        # `None` until the first poll.
        self._previous_handlers: dict[int, Any] | None = None
        multiprocessing.util.register_after_fork(self, StopRequests._in_child)

    def poll(self, communicator: Communicator, has_ranks: bool) -> bool:
        """Whether any member has had one of the signals."""
        is_first = self._previous_handlers is None
        if is_first:
            self._has_ranks = has_ranks
            self._install(communicator.global_rank)
        if any(communicator.all_gather_inline(_SHOULD_STOP, b"1" if self._is_requested else b"")):
            self._is_requested = is_stopping = True
        else:
            is_stopping = False
        if is_first and has_ranks and communicator.group_rank == 0 and (world := World.current()) is not None:
            # Only now is it certain that no rank would die of the signal.
            world.monitor.post(SigtermHandled())
        return is_stopping

    def _install(self, rank: int) -> None:
        self._previous_handlers, self._pid = {}, os.getpid()
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: replace_handler(number, self._handle) for number in _SIGNALS}
        else:
            warn_once_for_job(rank, "should_stop was first called outside the main thread, so it sees no signals.")

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._is_requested = True
        if os.getpid() != self._pid and number == signal.SIGTERM:
            # A fork has inherited the handler, and its owner must still be able to terminate it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _in_child(self) -> None:
        """Schedulers and torchrun signal loader workers too, and torch raises in the rank when one dies."""
        if self._previous_handlers and hasattr(signal, "sigwaitinfo"):
            # torch replaces a worker's handler, and a handler could not tell who has sent the signal.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=_await_sigterm, name="fabricore-sigterm", daemon=True).start()

    def close(self) -> None:
        """Put the earlier handlers back.

        Ranks that are stopping keep these. A scheduler signals a rank and its launcher, and the launcher's copy may
        arrive after the rank has finished.
        """
        handlers, self._previous_handlers = self._previous_handlers or {}, None
        is_stopping, self._is_requested = self._is_requested and self._has_ranks, False
        if not is_stopping and threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if signal.getsignal(number) == self._handle:
                    restore_handler(number, handler)


def _await_sigterm() -> None:
    """A loader worker ends only at its parent's signal, quietly as in torch. Other children end at anybody's."""
    while True:
        sender = signal.sigwaitinfo({signal.SIGTERM}).si_pid
        if get_worker_info() is None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait()
        if sender == os.getppid():
            os._exit(0)
