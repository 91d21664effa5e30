"""The supervisor of lasting ranks, for which a failed run is not yet a failed launch."""

import contextlib
import math
import os
import signal
from collections.abc import Callable
from typing import Any

from fabricore._utils.text import name_ranks
from fabricore.control.events import RankExit
from fabricore.errors import FabricoreError
from fabricore.launch import signals
from fabricore.launch.failures import RankFailure, root_error
from fabricore.launch.forkserver import messages
from fabricore.launch.forkserver.client import ReaperHandle
from fabricore.launch.lasting.messages import RunEnded
from fabricore.launch.processes.payload import PackedObject
from fabricore.launch.processes.supervisor import (
    INTERRUPT_AFTER_SECONDS,
    KILL_AFTER_SECONDS,
    REPEAT_STOP_SECONDS,
    STEP_SECONDS,
    Supervisor,
)
from fabricore.launch.store import LaunchStore

# From a failure to giving up on a rank that does not leave the run. Killing it loses the state of all ranks, so this
# covers a long call of native code.
_GIVE_UP_SECONDS = 30.0


class RunSupervisor(Supervisor):
    """Its owner calls `begin`, and then `step` while any rank is `busy`.

    What ends a rank's process fails the launch, as in any `Supervisor`. What only ends a run is in `run_error`.

    Attributes:
        needs_recovery: Whether the ranks may be out of step after this run.
    """

    def __init__(self, reaper: ReaperHandle, store: LaunchStore) -> None:
        super().__init__(reaper, store)
        self._reset(set(store.config.ranks))

    def _reset(self, in_run: set[int]) -> None:
        self.results.clear()
        self.needs_recovery = False
        self._in_run = in_run
        self._run_failures: list[RankFailure] = []
        self._run_caller_error: BaseException | None = None
        self._finished: list[int] = []
        self._unpublished: list[RankExit] = []
        self._run_failed_at = self._publish_at = self._stop_at = math.inf
        self._has_warned = False
        self.cancel_finish_deadline()

    def begin(self, message: object, packed: PackedObject | None = None) -> None:
        """Send every rank a message that it answers with `RunEnded`."""
        self._reset(set(self._ranks))
        self.console.allow_debuggers()
        # The ranks have outlived a SIGTERM that the caller handles.
        self.is_terminating &= self._kill_at < math.inf
        self.send_to_all(message, packed)

    def send_to_all(self, message: object, packed: PackedObject | None = None) -> None:
        for entry in self._ranks.values():
            # A rank that is dead is reported by the reaper.
            with contextlib.suppress(ConnectionError):
                if entry.control is not None:
                    messages.send(entry.control, message)
                    if packed is not None:
                        packed.send(entry.control)

    def expect_exit(self) -> None:
        """The ranks have been told to stop, so from now on they are watched as those of any launch."""
        self._reset(set(self._ranks))

    @property
    def busy(self) -> list[int]:
        return [rank for rank in super().busy if rank in self._in_run]

    def run_error(self) -> BaseException | None:
        """The exception that the run should raise, or `None` if it has not failed."""
        if self._run_caller_error is not None or not self._run_failures:
            return self._run_caller_error
        return root_error(self._run_failures, self._finished)

    def step(self, wait: float = STEP_SECONDS) -> None:
        super().step(wait)
        now = self._now()
        if now >= self._publish_at and self._in_run:
            self._publish_at = math.inf
            while self._unpublished:
                self._store.monitor.post(self._unpublished.pop(0), patience=0)
        if now >= self._stop_at and self.failed_at is None and (busy := self.busy):
            self._stop_at = now + REPEAT_STOP_SECONDS
            self._signal_busy(signals.STOP)
            if now - self._run_failed_at > _GIVE_UP_SECONDS:
                self._give_up()
            elif now - self._run_failed_at > KILL_AFTER_SECONDS and not self._has_warned:
                self._has_warned = True
                self.warn(
                    f"{name_ranks(busy)} cannot be interrupted yet. Waiting for up to {_GIVE_UP_SECONDS:g} s. An "
                    "interrupt now ends all ranks, and their state with them."
                )

    def quit(self, error: BaseException) -> None:
        self._abandon_work(error)
        self._stop_at = self._now()

    def interrupt(self) -> None:
        self.console.refuse_debuggers()
        if self._has_warned:
            self._give_up()
        else:
            self._signal_busy(signal.SIGINT)
            self._fail_run()

    def interrupt_again(self) -> None:
        """An impatient second press must not cost the ranks' state, so it counts only after the warning."""
        if self._has_warned:
            self._give_up()

    def _has_failed(self) -> bool:
        return super()._has_failed() or self._run_failed_at < math.inf

    def _give_up(self) -> None:
        if self.failed_at is None:
            self._caller_error = self.run_error() or FabricoreError(f"{name_ranks(self.busy)} did not stop.")
            self.stop()
            self.kill_in(0)

    def _fail_run(self) -> None:
        self.needs_recovery = True
        self.output.hurry()
        if self._run_failed_at == math.inf:
            self._run_failed_at = self._now()
            self._stop_at = self._run_failed_at + INTERRUPT_AFTER_SECONDS
            self.cancel_finish_deadline()

    def _signal_busy(self, number: int) -> None:
        """This does not go through the reaper, from where a late signal could reach the next run."""
        for rank in self.busy:
            if (pid := self._ranks[rank].pid) is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _abandon_work(self, error: BaseException) -> None:
        self._run_caller_error = self._run_caller_error or error
        self._fail_run()

    def _on_message(self, rank: int, message: object, load: Callable[..., Any] | None) -> None:
        if not isinstance(message, RunEnded):
            super()._on_message(rank, message, load)
            return
        self._in_run.discard(rank)
        self.needs_recovery |= message.group_aborted
        if load is not None:
            self.results.append(load)
        if message.rank_exit is not None:
            self._unpublished.append(message.rank_exit)
            self._publish_at = min(self._publish_at, self._now() + (0 if message.failure else STEP_SECONDS))
        if message.failure is not None:
            self._run_failures.append(message.failure)
            self._fail_run()
        else:
            self._finished.append(rank)
            if self._run_failed_at == math.inf:
                self.start_finish_deadline(message.group_aborted)
