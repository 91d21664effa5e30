"""The caller's side of a launch: it relays output, hears how ranks end, and stops the rest when one fails."""

import contextlib
import functools
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from fabricore._utils.text import name_ranks
from fabricore.control.events import RankExit
from fabricore.control.monitor import StatusReplies
from fabricore.control.peers import this_process
from fabricore.control.watchdog import NOTICE_AFTER, log, timeout_error
from fabricore.errors import FabricoreError
from fabricore.launch import signals
from fabricore.launch.failures import RankFailure, root_error
from fabricore.launch.forkserver import messages
from fabricore.launch.forkserver.client import ReaperHandle
from fabricore.launch.forkserver.reaper import Command
from fabricore.launch.output import OutputForwarder
from fabricore.launch.store import LaunchStore
from fabricore.launch.worker.payload import receive_shipment

TICK = 0.05
# After a failure, ranks in a collective end by themselves. The busy ones are interrupted, and in the end killed.
INTERRUPT_AFTER, KILL_AFTER = 1.0, 4.0
# The least time that ranks get to finish after the first has. More if a time-out was caught: someone is known late.
_FINISH_TIME, _FINISH_TIME_IF_BROKEN = 5.0, 30.0
_EXIT_TIME = 60.0


@dataclass
class _Rank:
    is_script: bool
    control: socket.socket | None = None
    relays: list[OutputForwarder] = field(default_factory=list)
    pid: int | None = None
    exitcode: int | None = None
    has_returned: bool = False
    has_failed: bool = False


class Supervisor:
    def __init__(self, lease: ReaperHandle, venue: LaunchStore) -> None:
        self.results: list[Callable[..., dict[int, Any]]] = []
        self.mishaps: list[RankFailure] = []
        self.failed_at: float | None = None
        self._lease = lease
        self._venue = venue
        self._process = this_process()
        self._ranks: dict[int, _Rank] = {}
        self._error: BaseException | None = None
        self._news_seen = 0
        self._interrupt_at = self._kill_at = self._finish_by = self._notice_at = float("inf")
        self.is_terminating = False
        self._roll: StatusReplies | None = None
        self._selector = selectors.PollSelector()
        self.listen(lease.connection, self._hear_keeper)

    def listen(self, source: Any, handler: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def start(self, rank: int, command: Command | None, is_script: bool, reads_stdin: bool) -> None:
        """`command` is `None` for a fork of the keeper."""
        with contextlib.ExitStack() as theirs:
            entry = self._ranks[rank] = _Rank(is_script)
            descriptors = [_standard_input(reads_stdin)]
            theirs.callback(os.close, descriptors[0])
            for name in ("stdout", "stderr"):
                relay = OutputForwarder(name)
                entry.relays.append(relay)
                descriptors.append(relay.write_end)
                theirs.callback(os.close, relay.write_end)
                self.listen(relay.descriptor, functools.partial(self._relay, relay))
            if not is_script:
                entry.control, their_end = socket.socketpair()
                entry.control.settimeout(max(self._venue.plan.timeout, _EXIT_TIME))
                descriptors.append(theirs.enter_context(their_end).fileno())
                self.listen(entry.control, functools.partial(self._hear_rank, rank))
            with contextlib.suppress(ConnectionError):  # The keeper's death is heard in the next step.
                messages.send(self._lease.connection, ("start", rank, command), descriptors)

    def control_of(self, rank: int) -> socket.socket | None:
        return self._ranks[rank].control

    @property
    def running(self) -> list[int]:
        return [rank for rank, entry in self._ranks.items() if entry.exitcode is None]

    def step(self, wait: float = TICK) -> None:
        for key, _ in self._selector.select(wait):
            if key.fd in self._selector.get_map():
                key.data()
        self._read_news()
        now = time.monotonic()
        if now >= self._kill_at:
            self.signal_all(signal.SIGKILL)
        elif now >= self._interrupt_at:
            self._interrupt_at = now + 2 * TICK
            self.signal_all(signals.STOP)
            self.signal_all(signal.SIGCONT)
        elif self.failed_at is None:
            self._watch_stragglers(now)

    def signal_all(self, number: int) -> None:
        with contextlib.suppress(OSError):
            for rank in self.running:
                messages.send(self._lease.connection, ("signal", rank, number))

    def stop(self) -> None:
        """Begin to end all ranks, gently at first."""
        if self.failed_at is None:
            self.failed_at = now = time.monotonic()
            self._release()
            if not self.is_terminating:
                self._interrupt_at = now + INTERRUPT_AFTER
                self.kill_in(KILL_AFTER)

    def interrupt(self) -> None:
        """Pass Ctrl-C on."""
        self.signal_all(signal.SIGINT)
        self.stop()

    def announce_finished(self, rank: int) -> None:
        self._venue.monitor.post(RankExit(rank, self._process.host, "finished", final=True))

    def kill_in(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def terminate(self, grace: float) -> None:
        """Pass SIGTERM on. One rank's exit must then not cut short another's saving."""
        self.is_terminating = True
        self.signal_all(signal.SIGTERM)
        self.kill_in(grace)

    def expect_finish(self, was_broken: bool = False) -> None:
        """A rank is done, so from now on the others keep it waiting."""
        if self._finish_by == float("inf"):
            now = time.monotonic()
            self._finish_by = now + max(
                self._venue.plan.timeout, _FINISH_TIME_IF_BROKEN if was_broken else _FINISH_TIME
            )
            self._notice_at = now + NOTICE_AFTER

    def carry_on(self) -> None:
        self._finish_by = self._notice_at = float("inf")

    def error(self) -> BaseException | None:
        if self._error is not None or not self.mishaps:
            return self._error
        return root_error(self.mishaps, [rank for rank, entry in self._ranks.items() if entry.has_returned])

    def close(self) -> None:
        self._selector.close()
        for entry in self._ranks.values():
            for relay in entry.relays:
                relay.close()
            if entry.control is not None:
                entry.control.close()

    def _relay(self, relay: OutputForwarder) -> None:
        if not relay.pump():
            self._selector.unregister(relay.descriptor)

    def _hear_keeper(self) -> None:
        try:
            verb, *details = messages.receive(self._lease.connection)
        except EOFError:
            # Its ranks die with it, but their children would not.
            for entry in self._ranks.values():
                if entry.pid is not None and entry.exitcode is None:
                    with contextlib.suppress(OSError):
                        os.killpg(entry.pid, signal.SIGKILL)
            self._lease.is_ready = False
            raise FabricoreError(f"The process that starts the ranks has died. {self._lease.last_words()}") from None
        if verb == "ready":
            self._lease.is_ready = True
        elif verb == "started":
            self._ranks[details[0]].pid = details[1]
        elif verb == "refused":
            raise FabricoreError(f"rank {details[0]} cannot be started: {details[1]}. Use fewer devices.")
        else:
            self._on_exit(*details)

    def _hear_rank(self, rank: int) -> None:
        entry = self._ranks[rank]
        assert entry.control is not None
        try:
            verb, *details = messages.receive(entry.control)
            if verb == "returned" and details[0]:
                self.results.append(receive_shipment(entry.control))
        except (EOFError, BlockingIOError, TimeoutError) as error:
            # It died, or froze half-way through a message. Its exit says the rest.
            if isinstance(error, TimeoutError):
                self.kill_in(0)
            self._selector.unregister(entry.control)
            entry.control.close()
            entry.control = None
            return
        if verb == "failed":
            mishap, announced = details
            entry.has_failed = True
            self._record(mishap, announce=not announced)
            return
        entry.has_returned = True
        self._lease.preload.update(details[2])
        self.expect_finish(was_broken=details[1])
        if all(other.has_returned for other in self._ranks.values()):
            self._release()
            self.carry_on()
            self.kill_in(_EXIT_TIME)

    def _release(self) -> None:
        for entry in self._ranks.values():
            if entry.control is not None and entry.has_returned:
                with contextlib.suppress(OSError):
                    entry.control.send(b".")

    def _on_exit(self, rank: int, exitcode: int) -> None:
        entry = self._ranks[rank]
        entry.exitcode = exitcode
        while entry.control is not None:
            # Its last words may still be unread, and a child of its may hold the socket open.
            entry.control.setblocking(False)
            self._hear_rank(rank)
        if entry.has_failed or entry.has_returned:
            return
        ended = RankExit(rank, self._process.host, "died", final=True, exitcode=exitcode)
        if self.failed_at is not None and time.monotonic() - self.failed_at >= INTERRUPT_AFTER:
            return  # Our own doing.
        if entry.is_script:
            self._on_script_exit(ended)
        else:
            self._record(RankFailure(ended, time.time()), announce=True)

    def _on_script_exit(self, ended: RankExit) -> None:
        """A script has no control socket, so what it raised is only in the news."""
        monitor = self._venue.monitor
        monitor.post(replace(ended, how="died" if ended.exitcode else "finished"))
        if ended.exitcode:
            raised = [other for other in monitor.exits if other.rank == ended.rank and other.is_failure]
            self._record(_mishap_from_news(raised[0] if raised else ended), announce=False)

    def _record(self, mishap: RankFailure, announce: bool) -> None:
        self.mishaps.append(mishap)
        if announce:
            self._venue.monitor.post(mishap.ended.for_the_event_log(), patience=0)
        self.stop()

    def _read_news(self) -> None:
        """Failures on other nodes, and those of scripts."""
        news = self._venue.monitor.exits[self._news_seen :]
        self._news_seen += len(news)
        for ended in news:
            entry = self._ranks.get(ended.rank)
            if ended.final and ended.is_failure and (entry is None or entry.is_script):
                self._record(_mishap_from_news(ended), announce=False)

    def _watch_stragglers(self, now: float) -> None:
        if now < min(self._finish_by, self._notice_at):
            return
        late = [rank for rank in self.running if not self._ranks[rank].has_returned]
        done = [rank for rank in self._venue.plan.ranks if rank not in late]
        if late and now < self._finish_by:
            self._notice_at = float("inf")
            log.warning("%s: finished, and waiting for %s for a minute so far.", name_ranks(done), name_ranks(late))
        elif late and self._roll is None:
            self._roll = self._venue.monitor.request_status()
        elif late and self._roll is not None and self._roll.is_over(late):
            processes = {rank: self._process._replace(pid=self._ranks[rank].pid or 0) for rank in late}
            timeout = self._venue.plan.timeout
            headline = f"{name_ranks(late)} did not finish within {timeout:g} s of {name_ranks(done)}."
            self._error = timeout_error(headline, late, self._roll, processes)
            self.stop()


def _mishap_from_news(ended: RankExit) -> RankFailure:
    moment = time.time() if ended.failure is None else ended.failure.time
    return RankFailure(ended, moment, is_secondary=ended.root_rank is not None)


def _standard_input(wanted: bool) -> int:
    if wanted:
        with contextlib.suppress(OSError):
            return os.dup(0)
    return os.open(os.devnull, os.O_RDONLY)
