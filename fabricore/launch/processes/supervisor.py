"""The caller's side of a running launch: it forwards output, learns how ranks end, and stops the rest if one fails.

The supervisor has three sources. The reaper reports the exit of each process. A rank that takes jobs reports its
result or exception on its control socket. The event log in the store has the failures of other nodes, and those of
ranks that run a script, which have no control socket.
"""

import contextlib
import functools
import math
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fabricore._utils.stack import warn_at_users_line
from fabricore._utils.text import name_ranks
from fabricore.control.events import RankExit
from fabricore.control.monitor import StatusReplies
from fabricore.control.peers import this_process
from fabricore.control.watchdog import NOTICE_AFTER, log, timeout_error
from fabricore.errors import FabricoreError
from fabricore.launch import signals
from fabricore.launch.console.server import Console
from fabricore.launch.failures import RankFailure, root_error
from fabricore.launch.forkserver import messages
from fabricore.launch.forkserver.client import ReaperHandle
from fabricore.launch.output import OutputForwarder
from fabricore.launch.processes.messages import RunEnded, Stop
from fabricore.launch.processes.payload import PackedObject, receive_packed
from fabricore.launch.store import LaunchStore
from fabricore.serialization.pickler import Unpacker

STEP_SECONDS = 0.05  # The longest wait of one step, and so how late a deadline, a signal or an event is noticed.
INTERRUPT_AFTER_SECONDS = 1.0  # From a failure to `STOP`. Ranks in a collective end by themselves in this time.
KILL_AFTER_SECONDS = 4.0  # From a failure to SIGKILL. It leaves interrupted ranks time for their `finally` blocks.
# The same for lasting ranks. Killing one loses the state of all, so this covers a long call of native code.
_GIVE_UP_SECONDS = 30.0
_REPEAT_STOP_SECONDS = 0.1  # A rank ignores `STOP` while it handles an exception, so the signal is repeated.
_MIN_FINISH_SECONDS = 5.0  # For the others once a rank has returned, so that a tiny timeout does not fail them.
_MIN_FINISH_SECONDS_AFTER_ABORT = 30.0  # The same after a caught timeout, when some rank is known to be late.
EXIT_SECONDS = 60.0  # For ranks to exit once all have returned. Their exit functions may have files to write.
_STALL_SECONDS_AFTER_SIGNAL = 1.0  # For a stream to take more output, when somebody is waiting for the caller to end.
_HELPER = -1  # Stands for the rank in the reaper's messages about a process of `start_helper`.


@dataclass
class _Rank:
    """What is known of one rank on this node."""

    is_script: bool
    # `None` for a script, and once the rank has closed its end.
    control: socket.socket | None = None
    pid: int | None = None
    exitcode: int | None = None
    # Whether it is in a run. A script is in one until it exits.
    is_busy: bool = True
    # Whether its exit is expected.
    is_leaving: bool = False


class Supervisor:
    """Watches the ranks of this node. It has no thread: its owner calls `step` while any is `busy` or `running`.

    Args:
        reaper: The ranks' parent.
        store: Where their events are.
        is_lasting: Whether the ranks outlast a run that fails. They never outlast a death.

    Attributes:
        results: For each rank that has sent results, a function that makes the unpickler of a dict of them by rank.
        failed_at: When the run first failed, in the monitor's `deadline_time`.
        needs_recovery: Whether the ranks may be out of step after this run.
        is_ending: Whether the ranks are to exit.
        is_terminating: Whether SIGTERM has been forwarded to them.
        unpatched: What they have reported under that name.
        lacks_changes: The same, for this run.
        output: Forwards what they print.
        console: Serves their debuggers and `display`.
    """

    def __init__(self, reaper: ReaperHandle, store: LaunchStore, is_lasting: bool = False) -> None:
        self.is_ending = self.is_terminating = False
        self.unpatched: set[str] = set()
        self._reaper = reaper
        self._store = store
        self._is_lasting = is_lasting
        self._process = this_process()
        self._ranks: dict[int, _Rank] = {}
        self._helpers: list[socket.socket] = []
        self._events_seen = 0
        self._status_replies: StatusReplies | None = None
        # Like the deadlines of a run, this one is infinite until something sets it.
        self._kill_at = math.inf
        self._selector = selectors.PollSelector()
        self.watch(reaper.connection, self._read_from_reaper)
        self.output = OutputForwarder(self._selector)
        self._signals: signals.DeferredSignals | None = None
        self.console = Console(self, self._selector, store.monitor)
        self.forget_run()

    def forget_run(self) -> None:
        """Drop the outcome of a run, once it has been read."""
        self.results: list[Callable[[torch.device], Unpacker]] = []
        self.failed_at: float | None = None
        self.needs_recovery = self.lacks_changes = self._has_warned = False
        self._failures: list[RankFailure] = []
        # A failure that the caller has found, and that no rank reports.
        self._caller_error: BaseException | None = None
        self._finished: list[int] = []
        self._unpublished: list[RankExit] = []
        self._interrupt_at = self._give_up_at = self._publish_at = self._finish_by = self._warn_at = math.inf
        self.cancel_finish_deadline()

    def listen_to(self, deferred: signals.DeferredSignals) -> None:
        """Let the caller's signals end the waits that are outside `step`, and Ctrl-Z reach the ranks."""
        self._signals, deferred.ranks = deferred, self

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._signals is None else self._signals.interruptible()

    def watch(self, source: Any, handler: Callable[[], None]) -> None:
        """Have `step` call `handler` whenever the socket or descriptor `source` can be read."""
        self._selector.register(source, selectors.EVENT_READ, handler)

    def start(self, rank: int, command: messages.Command | None, is_script: bool, reads_stdin: bool) -> None:
        """Ask the reaper to start a rank, as `command` or, if that is `None`, as a fork of itself."""
        # Our copies of the rank's ends are closed once they are sent, or we would never see the rank close them.
        with contextlib.ExitStack() as their_ends:
            entry = self._ranks[rank] = _Rank(is_script)
            descriptors = [_standard_input(reads_stdin)]
            their_ends.callback(os.close, descriptors[0])
            for name in ("stdout", "stderr"):
                descriptors.append(self.output.add_pipe(name))
                their_ends.callback(os.close, descriptors[-1])
            if not is_script:
                entry.control, their_control = socket.socketpair()
                entry.control.settimeout(max(self._store.config.timeout, EXIT_SECONDS))
                descriptors.append(their_ends.enter_context(their_control).fileno())
                self.watch(entry.control, functools.partial(self._read_from_rank, rank))
            # If the reaper has died, the next step reports it.
            with contextlib.suppress(ConnectionError):
                messages.send(self._reaper.connection, messages.StartRank(rank, command), descriptors)

    def start_helper(self, command: messages.Command | None, request: object, then: Callable[[Any], None]) -> None:
        """Start a process as a rank is started, but without streams. `then` gets its answer, or `None` if it dies."""
        ours, theirs = socket.socketpair()
        self._helpers.append(ours)

        def read() -> None:
            self._selector.unregister(ours)
            answer = None
            with ours, contextlib.suppress(EOFError):
                answer = messages.receive(ours)
            then(answer)

        self.watch(ours, read)
        with contextlib.suppress(ConnectionError):
            with theirs, open(os.devnull, "r+b", buffering=0) as nothing:
                descriptors = [*[nothing.fileno()] * 3, theirs.fileno()]
                messages.send(self._reaper.connection, messages.StartRank(_HELPER, command), descriptors)
            messages.send(ours, request)

    def send(self, rank: int, message: object, packed: PackedObject | None = None) -> None:
        # A rank that is dead already is reported by the reaper.
        with contextlib.suppress(ConnectionError):
            if (control := self._ranks[rank].control) is not None:
                messages.send(control, message)
                if packed is not None:
                    packed.send(control)

    def begin_run(self, message: object, packed: PackedObject | None = None) -> None:
        """Send every rank a message that it answers with `RunEnded`."""
        self.console.allow_debuggers()
        # The ranks may have outlived a Ctrl-C, or a SIGTERM that the caller handles.
        self.output.stop_hurrying()
        self.is_terminating &= self._kill_at < math.inf
        for rank, entry in self._ranks.items():
            entry.is_busy = True
            self.send(rank, message, packed)

    @property
    def running(self) -> list[int]:
        """The ranks whose processes have not exited."""
        return [rank for rank, entry in self._ranks.items() if entry.exitcode is None]

    @property
    def busy(self) -> list[int]:
        """The ranks that are still in their function or script."""
        return [rank for rank, entry in self._ranks.items() if entry.is_busy and entry.exitcode is None]

    def _now(self) -> float:
        return self._store.monitor.deadline_time()

    @property
    def seconds_since_failure(self) -> float | None:
        return None if self.failed_at is None else self._now() - self.failed_at

    def warn(self, message: str) -> None:
        """Log a warning, without waiting for a stream that may be stalled."""
        self.output.call(functools.partial(log.warning, "%s", message), len(message))

    def catch_up(self) -> None:
        """Forward all that the ranks have written so far, ahead of something else that the user is to see."""
        self.output.finish(lambda: _STALL_SECONDS_AFTER_SIGNAL)

    def finish_output(self) -> None:
        """Forward all that the ranks have written so far."""
        self.output.finish(self._output_patience)

    def _output_patience(self) -> float:
        """How long a stream may take nothing before it is given up. Until a signal comes, a pager may take its time."""
        is_signalled = self.output.is_in_a_hurry or self.is_terminating or (self._signals and self._signals.any_fatal)
        return _STALL_SECONDS_AFTER_SIGNAL if is_signalled else math.inf

    def step(self, wait: float = STEP_SECONDS) -> None:
        """Wait up to `wait` seconds for input, deal with it, and act on the deadlines that have passed."""
        for key, _ in self._selector.select(wait):
            # An earlier handler of this round may have closed the source.
            if key.fd in self._selector.get_map():
                key.data()
        self.output.step()
        self.console.step()
        self._read_events()
        now = self._now()
        if now >= self._publish_at and self.busy:
            self._publish_at = math.inf
            while self._unpublished:
                self._store.monitor.post(self._unpublished.pop(0), patience=0)
        if min(self._kill_at, self._give_up_at) < math.inf and self.output.holds_ranks_up:
            # A rank that waits for a slow reader is not stubborn, and killing it would lose what it has to say.
            self._kill_at = max(self._kill_at, now + KILL_AFTER_SECONDS)
            self._give_up_at = max(self._give_up_at, now + KILL_AFTER_SECONDS)
        if now >= self._kill_at:
            self._signal(self.running, signal.SIGKILL)
        elif now >= self._interrupt_at:
            self._interrupt_at = now + _REPEAT_STOP_SECONDS
            self._signal(self.busy, signals.STOP)
            # A suspended rank runs no handler until it is continued.
            self._signal(self.busy, signal.SIGCONT)
            self._watch_stubborn(now)
        elif self.failed_at is None:
            self._watch_stragglers(now)

    def fail(self, is_fatal: bool = False) -> None:
        """Begin to end the run: ranks get time to leave it by themselves, are then interrupted, and at last killed."""
        if self.failed_at is None:
            self.failed_at, self.needs_recovery = self._now(), True
            self.cancel_finish_deadline()
            if not self.is_terminating:
                self._interrupt_at = self.failed_at + INTERRUPT_AFTER_SECONDS
                self._give_up_at = self.failed_at + _GIVE_UP_SECONDS
        if is_fatal or not self._is_lasting:
            self.dismiss(math.inf if self.is_terminating else KILL_AFTER_SECONDS)

    def dismiss(self, seconds: float) -> None:
        """Have each rank exit once it is not busy, and kill those that are left after `seconds`."""
        self.is_ending = True
        self.kill_in(seconds)
        for rank, entry in self._ranks.items():
            if not entry.is_busy:
                entry.is_leaving = True
                self.send(rank, Stop())

    def quit(self, error: BaseException) -> None:
        """The user has quit a debugger. Stop all ranks at once, before any reports that another has left."""
        self._abandon_work(error)
        self.failed_at = self._now() - INTERRUPT_AFTER_SECONDS
        self._interrupt_at = self._now()

    def signal_groups(self, number: int) -> None:
        """Signal the ranks and their children without the reaper's help, so that a signal handler may call this."""
        for entry in self._ranks.values():
            if entry.pid is not None and entry.exitcode is None:
                with contextlib.suppress(OSError):
                    os.killpg(entry.pid, number)

    def interrupt(self) -> None:
        """Forward Ctrl-C to the ranks, and begin to end the run."""
        self.console.refuse_debuggers()
        self.output.hurry()
        if self._has_warned:
            self._give_up()
        else:
            self._signal(self.busy, signal.SIGINT)
            self.fail()

    def interrupt_again(self) -> None:
        """A second Ctrl-C kills the ranks. That would cost lasting ones their state, so a warning comes first."""
        if self._has_warned or self.is_ending:
            self._give_up()

    def terminate(self, grace: float) -> None:
        """Forward SIGTERM. Every rank gets all `grace` seconds to save, even if another exits before that."""
        self.is_terminating = True
        self.console.refuse_debuggers()
        self.output.hurry()
        self._signal(self.running, signal.SIGTERM)
        self.kill_in(grace)

    def withdraw_termination(self) -> bool:
        """If the ranks handle SIGTERM with `should_stop`, do not kill them for it. Returns whether they do."""
        monitor = self._store.monitor
        if not self.busy:
            # The ranks may have come and gone since the last poll. `post` waits until the log has been read.
            monitor.post(None)
        if monitor.is_sigterm_handled and self.is_terminating and self.failed_at is None:
            self.is_terminating, self._kill_at = False, math.inf
            if self.is_ending:
                self.kill_in(EXIT_SECONDS)
        return monitor.is_sigterm_handled

    def pass_on(self, number: int, only_if_handled: bool) -> None:
        """Send a signal to the ranks. `only_if_handled` spares those that it would kill."""
        self.output.hurry()
        # A rank that has returned is only waiting for the others, with its result delivered.
        self._signal(self.busy, number, only_if_handled)

    def kill_in(self, seconds: float) -> None:
        """Kill the ranks that are left after `seconds`, unless an earlier time is set already."""
        self._kill_at = min(self._kill_at, self._now() + seconds)

    def announce_finished(self, rank: int) -> None:
        """Tell all ranks that `rank` will make no more calls, so that none waits for it until the timeout."""
        self._store.monitor.post(RankExit(rank, self._process.host, "finished", final=True))

    def start_finish_deadline(self, group_aborted: bool = False) -> None:
        """Limit the time that the other ranks have to finish, now that one has. Only the first call counts."""
        if self._finish_by == math.inf:
            now = self._now()
            least = _MIN_FINISH_SECONDS_AFTER_ABORT if group_aborted else _MIN_FINISH_SECONDS
            self._finish_by = now + max(self._store.config.timeout, least)
            self._warn_at = now + NOTICE_AFTER

    def cancel_finish_deadline(self) -> None:
        self._finish_by = self._warn_at = math.inf
        if self._status_replies is not None:
            self._store.monitor.end_status_request(self._status_replies)
            self._status_replies = None

    def error(self) -> BaseException | None:
        """The exception that the run should raise, or `None` if nothing has failed."""
        if self._caller_error is not None or not self._failures:
            return self._caller_error
        return root_error(self._failures, self._finished)

    def close(self) -> None:
        """Forward the output that is left, and close all descriptors."""
        self._selector.close()
        self.console.close()
        for connection in filter(None, (*self._helpers, *(entry.control for entry in self._ranks.values()))):
            connection.close()
        self.output.close(self._output_patience)

    def _signal(self, ranks: list[int], number: int, only_if_handled: bool = False) -> None:
        for rank in ranks:
            with contextlib.suppress(OSError):
                # Through the reaper, a late signal could reach the next run. It alone is sure of an id, though.
                if self._is_lasting and not only_if_handled and (pid := self._ranks[rank].pid) is not None:
                    os.kill(pid, number)
                else:
                    messages.send(self._reaper.connection, messages.SignalRank(rank, number, only_if_handled))

    def _read_from_reaper(self) -> None:
        try:
            message = messages.receive(self._reaper.connection)
        except EOFError:
            # The kernel kills the ranks of a dead reaper, but not their children, which are in the ranks' groups.
            self.signal_groups(signal.SIGKILL)
            self._reaper.is_ready = False
            raise FabricoreError(f"The process that starts the ranks has died. {self._reaper.read_output()}") from None
        match message:
            case messages.Ready(warnings, files):
                self._reaper.is_ready, self._reaper.files = True, files
                for text in warnings:
                    warn_at_users_line(text)
            case messages.RankStarted(rank, pid) if rank != _HELPER:
                self._ranks[rank].pid = pid
            case messages.StartFailed(rank, error) if rank != _HELPER:
                raise FabricoreError(f"rank {rank} cannot be started: {error}. Use fewer devices.")
            case messages.RankExited(rank, exitcode) if rank != _HELPER:
                self._on_exit(rank, exitcode)

    def _read_from_rank(self, rank: int) -> None:
        entry = self._ranks[rank]
        assert entry.control is not None
        try:
            message = messages.receive(entry.control)
            if message.has_result:
                self.results.append(receive_packed(entry.control))
        except (EOFError, BlockingIOError, TimeoutError) as error:
            # The rank has exited, or has frozen half-way through a message. The reaper will report how it ended.
            if isinstance(error, TimeoutError):
                self.kill_in(0)
            self._selector.unregister(entry.control)
            entry.control.close()
            entry.control = None
            return
        self._on_run_ended(rank, message)

    def _on_run_ended(self, rank: int, message: RunEnded) -> None:
        entry = self._ranks[rank]
        entry.is_busy, entry.is_leaving = False, entry.is_leaving or message.is_last
        self.needs_recovery |= message.group_aborted
        self._reaper.preload |= dict.fromkeys(message.imported)
        self.unpatched.update(message.unpatched)
        self.lacks_changes |= message.lacks_changes
        if (event := message.rank_exit) is not None and message.failure is not None:
            if message.is_last or self.busy:
                self._store.monitor.post(event, patience=0)
        elif event is not None:
            self._unpublished.append(event)
            self._publish_at = min(self._publish_at, self._now() + STEP_SECONDS)
        if message.failure is not None:
            self._failures.append(message.failure)
            self.fail(is_fatal=message.is_last)
        else:
            self._finished.append(rank)
        if self.is_ending:
            self.dismiss(math.inf)
        elif self.failed_at is None:
            self.start_finish_deadline(message.group_aborted)

    def _on_exit(self, rank: int, exitcode: int) -> None:
        entry = self._ranks[rank]
        entry.exitcode = exitcode
        while entry.control is not None:
            # The rank's report may still be unread. A child of the rank may hold the socket open, so do not block.
            entry.control.setblocking(False)
            self._read_from_rank(rank)
        if entry.is_leaving:
            return
        if self.is_ending and (self.seconds_since_failure or 0) >= INTERRUPT_AFTER_SECONDS:
            # Our own signals have ended it, so this is no failure of the rank's.
            return
        rank_exit = RankExit(rank, self._process.host, "died", final=True, exitcode=exitcode)
        if entry.is_script:
            self._on_script_exit(rank_exit)
        else:
            self._record(RankFailure(rank_exit, time.time()), announce=True)

    def _on_script_exit(self, rank_exit: RankExit) -> None:
        """Publish the exit of a script. It has no control socket, so what it raised is only in the event log."""
        monitor = self._store.monitor
        # `post` waits until the log has been read up to this event, and so past any that the script wrote.
        monitor.post(replace(rank_exit, how="died" if rank_exit.exitcode else "finished"))
        if rank_exit.exitcode:
            reported = [event for event in monitor.exits if event.rank == rank_exit.rank and event.is_failure]
            self._record(_failure_from_event(reported[0] if reported else rank_exit), announce=False)

    def _record(self, failure: RankFailure, announce: bool) -> None:
        """Keep a failure and begin to end the ranks. `announce` also publishes it, which wakes the ranks that wait."""
        self._failures.append(failure)
        if announce:
            self._store.monitor.post(failure.rank_exit.for_the_event_log(), patience=0)
        self.fail(is_fatal=True)

    def _read_events(self) -> None:
        """Record the failures that no control socket reports: those on other nodes, and those of scripts."""
        events = self._store.monitor.exits[self._events_seen :]
        self._events_seen += len(events)
        for event in events:
            entry = self._ranks.get(event.rank)
            if event.final and event.is_failure and (entry is None or entry.is_script):
                self._record(_failure_from_event(event), announce=False)

    def _watch_stragglers(self, now: float) -> None:
        """Warn of ranks that run on long after another has finished. At the deadline, get their stacks and fail."""
        if now < min(self._finish_by, self._warn_at):
            return
        if not (late := self.busy):
            return
        done = [rank for rank in self._store.config.ranks if rank not in late]
        if now < self._finish_by:
            self._warn_at = math.inf
            self.warn(f"{name_ranks(done)}: finished, and waiting for {name_ranks(late)} for a minute so far.")
        elif self._status_replies is None:
            self._status_replies = self._store.monitor.request_status()
        elif self._status_replies.is_over(late):
            processes = {rank: self._process._replace(pid=self._ranks[rank].pid or 0) for rank in late}
            timeout = self._store.config.timeout
            headline = f"{name_ranks(late)} did not finish within {timeout:g} s of {name_ranks(done)}."
            self._abandon_work(timeout_error(headline, late, self._status_replies, processes))

    def _watch_stubborn(self, now: float) -> None:
        """Warn of lasting ranks that do not leave a run which has failed, and in the end give them up."""
        if self.is_ending or not (busy := self.busy):
            return
        if now > self._give_up_at:
            self._give_up()
        elif (self.seconds_since_failure or 0) > KILL_AFTER_SECONDS and not self._has_warned:
            self._has_warned = True
            self.warn(
                f"{name_ranks(busy)} cannot be interrupted yet. Waiting for up to {_GIVE_UP_SECONDS:g} s. An "
                "interrupt now ends all ranks, and their state with them."
            )

    def _give_up(self) -> None:
        if not self.is_ending:
            self._caller_error = self.error() or FabricoreError(f"{name_ranks(self.busy)} did not stop.")
        self.dismiss(0)

    def _abandon_work(self, error: BaseException) -> None:
        """End what the ranks are doing, because of a failure that none of them will report."""
        self._caller_error = self._caller_error or error
        self.fail()


def _failure_from_event(event: RankExit) -> RankFailure:
    moment = time.time() if event.failure is None else event.failure.time
    return RankFailure(event, moment, is_secondary=event.root_rank is not None)


def _standard_input(wanted: bool) -> int:
    """A new descriptor of the caller's standard input, or of /dev/null if that is not wanted or is closed."""
    if wanted:
        with contextlib.suppress(OSError):
            return os.dup(0)
    return os.open(os.devnull, os.O_RDONLY)
