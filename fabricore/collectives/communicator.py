"""One group's line to the wire. Every call passes here: one at a time, checked for agreement, under a deadline."""

import contextlib
import functools
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch.profiler import record_function

from fabricore._utils.stack import call_site
from fabricore._utils.text import name_error, name_ranks
from fabricore._utils.torch_compat import is_profiling
from fabricore.collectives.tracing import Recorder, TracingTransport
from fabricore.control.events import EVERYONE, AbortEvent, SequenceNumbers, root_cause
from fabricore.control.fingerprint import FINGERPRINT_SIZE, Call, Report, describe, explain_disagreement
from fabricore.control.monitor import Monitor
from fabricore.control.peers import Process
from fabricore.control.watchdog import PendingOp, Watchdog
from fabricore.errors import DesyncError, FabricoreError, copy_error, mark_secondary
from fabricore.serialization.buffers import CPU, buffer_of
from fabricore.transport.base import Transport

T = TypeVar("T")

_OBJECTION = bytes(FINGERPRINT_SIZE)
_channels: weakref.WeakSet["Communicator"] = weakref.WeakSet()


class Refusal(Exception):
    """Carries an error that every member has reached at the same point, so that the group stays usable."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Communicator:
    """`rank` and `ranks` are global. `index` is the position in the group, which transports and lists go by."""

    # Set in the process that called `launch()` and became rank 0: it gets other ranks' exceptions as they were.
    raises_root_causes = False

    def __init__(
        self,
        transport: Transport,
        processes: Mapping[int, Process],
        timeout: float,
        object_limit: int,
        monitor: Monitor | None = None,
        token: str = "",
    ) -> None:
        self.transport = transport
        self.processes = processes
        self.ranks = tuple(processes)
        self.index, self.size = transport.index, transport.size
        self.rank = self.ranks[self.index]
        self.timeout = timeout
        self.object_limit = object_limit
        self.token = token
        # The most bytes that `agree` can carry.
        self.inline_limit = transport.frame_limit - FINGERPRINT_SIZE
        # Where received accelerator tensors land.
        self.device: torch.device = CPU
        # The torch group, and the device types whose tensors it carries.
        self.native: weakref.ref[dist.ProcessGroup] | None = None
        self.native_devices: frozenset[str] = frozenset()
        self.ledger: SequenceNumbers = {EVERYONE: 0}
        self.recorder: Recorder | None = None
        self.fault: FabricoreError | None = None
        # The state of the call under way.
        self.call = describe("another call")
        self.partners: Sequence[int] | None = None
        self.any_partner = False
        # Headers of point-to-point calls that arrived before their turn, by index.
        self.early_headers: dict[int, bytes] = {}
        # What small reductions keep from one call to the next.
        self.cache: dict[tuple[object, ...], Any] = {}
        self._call_timeout: float | None = None
        self._monitor = monitor
        self._verdicts = monitor.verdicts if monitor else {}
        self._lock = threading.Lock()
        self._closed = False
        transport.watch = self._watch
        _channels.add(self)

    def run(
        self, call: Call, work: Callable[..., T], *args: Any, timeout: float | None = None, paired: bool = False
    ) -> T:
        """Make a call: `work(communicator, *args)`, which starts with `agree` or `object` unless it is `paired`."""
        if not self._lock.acquire(False):
            raise FabricoreError(
                f"{call} was entered while {self.call} is under way in the same group, from another thread or a "
                "signal handler. Make a group's calls from one thread, or give each thread its own `new_group`."
            )
        try:
            if self.fault is not None or self.token in self._verdicts:
                self._raise_fault()
            self.call, self._call_timeout, self.partners = call, timeout, None
            if not paired:
                self.ledger[EVERYONE] += 1
            try:
                if self.recorder is None and not is_profiling():
                    return work(self, *args)
                return self._observed(functools.partial(work, self, *args))
            except Refusal as refusal:
                error: BaseException = refusal.error
            except BaseException as breakage:
                self._break(breakage)
                if not self.raises_root_causes or (error := root_cause(breakage)) is breakage:
                    raise
            raise error
        finally:
            self._lock.release()

    def _observed(self, make_call: Callable[[], T]) -> T:
        with record_function(f"fabricore::{self.call.op}") if is_profiling() else contextlib.nullcontext():
            if self.recorder is not None and isinstance(self.transport, TracingTransport):
                return self.recorder.record(self.call, self.transport, make_call)
            return make_call()

    def agree(self, note: bytes = b"") -> list[bytes]:
        """Check that every member is in the same call. Returns their notes, which ride along for free."""
        digest = self.call.digest
        notes = []
        for frame in self.transport.all_gather_inline(digest + note):
            if not frame.startswith(digest):
                self.disagree()
            notes.append(frame[FINGERPRINT_SIZE:])
        return notes

    def refuse(self, call: Call, error: Exception, described: bool = True) -> NoReturn:
        """Enter `call` only to make every member raise `error`. The group stays usable.

        `described` is false if the error kept this rank from working out the call's arguments.
        """
        self.run(call, Communicator._object, error, described)
        raise AssertionError("unreachable")

    def _object(self, error: Exception, described: bool) -> NoReturn:
        self.transport.all_gather_inline(_OBJECTION)
        self.disagree(objection=error, described=described)

    def disagree(
        self, call: Call | None = None, objection: Exception | None = None, described: bool = True
    ) -> NoReturn:
        """All members come here together, having seen the same frames. Compare notes, and raise."""
        report = Report(call or self.call, call_site(), self.processes[self.rank].host)
        # Only the type and the text travel, since the error may hold anything.
        complaint = objection and (type(objection), str(objection))
        sides = self._gather((report, complaint, described))
        reports = {rank: side[0] for rank, side in zip(self.ranks, sides, strict=True)}
        complaints = {rank: side[1] for rank, side in zip(self.ranks, sides, strict=True) if side[1]}
        same_op = len({report.call.op for report in reports.values()}) == 1
        if complaints and same_op and len({report.call.digest for report, _, whole in sides if whole}) <= 1:
            kind, text = next(iter(complaints.values()))
            who = name_ranks(rank for rank, complaint in complaints.items() if complaint == (kind, text))
            error = kind(f"{self.call.op} failed on {who}: {text}" if self.size > 1 else text)
            error.__cause__ = objection and objection.__cause__
            raise Refusal(error)
        raise DesyncError(explain_disagreement(f"at collective {self.ledger[EVERYONE]}", reports))

    def _gather(self, value: object) -> list[Any]:
        data = pickle.dumps(value)
        buffers = [bytearray(int(length)) for length in self.transport.all_gather_inline(b"%d" % len(data))]
        recvs = {peer: [buffer_of(buffers[peer])] for peer in self.transport.peers}
        self.transport.all_gather_v([buffer_of(data)], recvs, max(map(len, buffers)))
        buffers[self.index][:] = data
        return [pickle.loads(buffer) for buffer in buffers]

    def _watch(self) -> Watchdog:
        assert self._monitor is not None
        situation = PendingOp(
            self.token,
            self.rank,
            self.processes,
            self.call,
            self.ledger,
            self._call_timeout or self.timeout,
            self.partners,
            self.partners is not None and self.any_partner,
            self._absent,
        )
        return Watchdog(self._monitor, situation)

    def _absent(self) -> list[int] | None:
        absent = self.transport.absent()
        return absent and [self.ranks[index] for index in absent]

    def _break(self, error: BaseException) -> None:
        """A member that leaves a call half-way can never fall back into step, so tell the others."""
        if self._monitor is None:
            return
        if isinstance(error, FabricoreError):
            self.fault = copy_error(error)
        else:
            self.fault = FabricoreError(f"rank {self.rank} was interrupted in {self.call} by {name_error(error)}")
            mark_secondary(self.fault)
        if self.token not in self._verdicts:
            self._monitor.post(AbortEvent(self.token, self.fault))
        self.transport.abort()

    def _raise_fault(self) -> NoReturn:
        if self.fault is not None:
            raise copy_error(self.fault, "" if self._closed else "the group is broken by an earlier error: ")
        self.fault = self._verdicts[self.token]
        self.transport.abort()
        error = copy_error(self.fault)
        raise root_cause(error) if self.raises_root_causes else error

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    @property
    def is_closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        if not self._closed:
            self._retire("This group has been torn down.")
            if self.is_busy:
                # Another thread is in a call, and still uses the memory. It finds this verdict and lets go.
                self._verdicts[self.token] = FabricoreError("This group was torn down during the call.")
                return
            self.transport.close()
            del self.transport.watch

    def _retire(self, reason: str) -> None:
        self._closed = True
        self.fault = FabricoreError(reason)


def open_communicators() -> list[Communicator]:
    return [communicator for communicator in _channels if not communicator.is_closed and communicator.token]


def any_communicator_aborted() -> bool:
    return any(communicator.fault for communicator in open_communicators())


def _disown() -> None:
    for communicator in open_communicators():
        communicator._lock = threading.Lock()
        communicator._retire(
            f"This process is a fork of rank {communicator.rank}, such as a DataLoader worker, and cannot use that rank's "
            "collectives. Make the call in the rank itself."
        )


os.register_at_fork(after_in_child=_disown)
