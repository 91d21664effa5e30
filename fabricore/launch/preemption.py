"""`should_stop`: turning a scheduler's signal into an answer that all ranks get in the same step."""

import contextlib
import functools
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from fabricore._utils import torch_compat
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.world import World
from fabricore.control.events import SigtermHandled, StopRequested
from fabricore.control.fingerprint import Call
from fabricore.control.monitor import Monitor
from fabricore.errors import UsageError
from fabricore.launch.signals import replace_handler, restore_handler, set_own_handler

# Set for ranks that are started again after their predecessors, or the launcher, had been asked to stop.
STOP_REQUESTED = "FABRICORE_STOP_REQUESTED"

_SHOULD_STOP = Call("should_stop")


class StopRequests:
    """One strategy's handlers and flag, from its first `poll` until `close`."""

    def __init__(self) -> None:
        self._is_requested = False
        self._has_ranks = False
        self._pid = os.getpid()
        self._monitor: Monitor | None = None
        # `None` until the first poll.
        self._previous_handlers: dict[int, Any] | None = None
        self._undo = contextlib.ExitStack()

    def poll(self, communicator: Communicator, has_ranks: bool) -> bool:
        """Whether any member has had one of the signals."""
        is_first = self._previous_handlers is None
        if is_first:
            self._install(communicator, has_ranks)
        if is_stopping := any(communicator.all_gather_inline(_SHOULD_STOP, b"1" * self._is_requested)):
            self._is_requested = True
        if is_first and has_ranks and communicator.group_rank == 0 and (world := World.current()) is not None:
            # Only now is it certain that no rank would die of the signal.
            world.monitor.post(SigtermHandled())
        return is_stopping

    def _install(self, communicator: Communicator, has_ranks: bool) -> None:
        if threading.current_thread() is not threading.main_thread():
            problem = "only the main thread can catch signals. Call it there once, and then in any thread."
            communicator.fail(_SHOULD_STOP, UsageError(problem))
        self._has_ranks, self._is_requested = has_ranks, has_ranks and bool(os.environ.pop(STOP_REQUESTED, ""))
        self._pid, self._monitor = os.getpid(), world.monitor if has_ranks and (world := World.current()) else None
        self._previous_handlers = {
            signal.SIGTERM: set_own_handler(signal.SIGTERM, self._handle),
            # Children keep this one. Schedulers send it to the whole job, and a pool that lost a worker would hang.
            signal.SIGUSR1: replace_handler(signal.SIGUSR1, self._handle),
        }
        if hasattr(signal, "sigwaitinfo"):
            self._undo.enter_context(torch_compat.after_worker_signal_handlers(_shield_loader_worker))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        was_requested, self._is_requested = self._is_requested, True
        if not was_requested and self._monitor is not None and os.getpid() == self._pid:
            # The launcher learns of it now, in case this rank dies before its next step.
            self._monitor.post(StopRequested())

    def close(self) -> None:
        """Put the earlier handlers back.

        Ranks that are stopping keep these. A scheduler signals a rank and its launcher, and the launcher's copy may
        arrive after the rank has finished.
        """
        handlers, self._previous_handlers = self._previous_handlers or {}, None
        is_stopping, self._is_requested, self._monitor = self._is_requested and self._has_ranks, False, None
        self._undo.close()
        if not is_stopping and threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if signal.getsignal(number) == self._handle:
                    restore_handler(number, handler)


def _shield_loader_worker() -> None:
    """Schedulers and torchrun signal loader workers too, and torch raises in the rank when one dies.

    A handler could not tell who has sent the signal, so it is blocked and a thread waits for it. Programs and forks
    inherit a blocked signal, so it is let through while this worker starts one.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=_end_at_parents_sigterm, name="fabricore-sigterm", daemon=True).start()
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM}))
    for owner, name in ((subprocess.Popen, "__init__"), (os, "system"), (os, "posix_spawn"), (os, "posix_spawnp")):
        setattr(owner, name, _with_sigterm_unblocked(getattr(owner, name)))


def _end_at_parents_sigterm() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    # Quietly, as in torch.
    os._exit(0)


def _with_sigterm_unblocked(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def unblocked(*args: Any, **kwargs: Any) -> Any:
        before = signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        try:
            return start(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    return unblocked
