"""Recording where a rank's time in collectives goes. Without `FABRICORE_TRACE`, none of this is in the call path."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from fabricore._utils.env import read_variable
from fabricore._utils.text import shorten
from fabricore._utils.trace_file import RUN, Totals, TraceFile, trace_path
from fabricore.collectives.work import Work
from fabricore.control.fingerprint import FINGERPRINT_SIZE, Call
from fabricore.serialization.buffers import Buffer, total_size
from fabricore.transport.base import BuffersByPeer, Transport

T = TypeVar("T")

MOST_EVENTS = 100_000  # Calls of one rank in the timeline. Later ones only add to the totals, so the file stays usable.
_MOST_SITES = 1000  # Call sites with totals of their own. Generated code can have a new one for every call.


class TracingTransport(Transport):
    """Wraps a transport, and measures each call's bytes and the time at which the other ranks had arrived.

    A call's first step cannot end before the others have arrived, so it counts as waiting and the rest as transfer.
    """

    def __init__(self, inner: Transport) -> None:
        super().__init__(inner.group_rank, inner.size)
        self.name, self.frame_limit = inner.name, inner.frame_limit
        self.supports_tags, self.is_private = inner.supports_tags, inner.is_private
        self._inner = inner
        # The communicator sets `make_watchdog` on this object later, so it is looked up at each use.
        inner.make_watchdog = lambda: self.make_watchdog()
        self.arrived_at: float | None = None
        self.bytes = 0

    def _count_step(self, size: int) -> None:
        self.bytes += size
        if self.arrived_at is None:
            self.arrived_at = time.time()

    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        frames = self._inner.all_gather_inline(frame)
        self._count_step(max(0, max(map(len, frames)) - FINGERPRINT_SIZE))
        return frames

    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        # As the first step of a call, this only exchanges headers.
        size = 0 if self.arrived_at is None else max(_size(sends), _size(recvs))
        self._inner.send_recv(sends, recvs)
        self._count_step(size)

    def send_recv_tagged(self, sends: BuffersByPeer, recvs: BuffersByPeer, tag: int) -> None:
        self._inner.send_recv_tagged(sends, recvs, tag)

    def receive_any(self, buffer: Buffer) -> int:
        sender = self._inner.receive_any(buffer)
        self._count_step(0)
        return sender

    def all_gather_v(self, mine: Sequence[Buffer], recvs: BuffersByPeer, longest: int) -> None:
        self._inner.all_gather_v(mine, recvs, longest)
        self._count_step(total_size(mine) or _size(recvs))

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        self._inner.reduce(source, target, op)
        self._count_step(source.nbytes)

    def absent(self) -> list[int] | None:
        return self._inner.absent()

    def abort(self) -> None:
        self._inner.abort()

    def close(self) -> None:
        self._inner.close()
        del self._inner.make_watchdog


def _size(buffers: BuffersByPeer) -> int:
    return sum(map(total_size, buffers.values()))


class _TracedCall(NamedTuple):
    """Times are in seconds."""

    call: Call
    site: str
    began: float
    waited: float
    duration: float
    size: int
    error: str | None


class Recorder:
    """One rank's calls. The monitor's thread flushes them as it polls, so a killed rank loses only its last moment."""

    def __init__(self, file: TraceFile, rank: int, host: str, prints_summary: bool) -> None:
        self._file = file
        self._prints_summary = prints_summary
        self._rank = rank
        self._began = time.time()
        self._totals = Totals(rank)
        self._pending: deque[_TracedCall] = deque()
        file.add([{"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank} ({host})"}}])

    def record(self, work: Work, transport: TracingTransport, run: Callable[[], T]) -> T:
        """Time `run`, which makes the call."""
        transport.arrived_at, transport.bytes = None, 0
        site, began, error = work.call_site(), time.time(), None
        try:
            return run()
        except BaseException as caught:
            error = type(caught).__name__
            raise
        finally:
            ended = time.time()
            waited = (transport.arrived_at or ended) - began
            self._add(_TracedCall(work.call, site, began, waited, ended - began, transport.bytes, error))

    def _add(self, traced: _TracedCall) -> None:
        totals, key = self._totals, f"{traced.call.op} at {traced.site}"
        if key not in totals.sites and len(totals.sites) >= _MOST_SITES:
            key = "other places"
        totals.calls += 1
        totals.waiting += traced.waited
        totals.inside += traced.duration
        count, seconds = totals.sites.get(key, (0, 0.0))
        totals.sites[key] = (count + 1, seconds + traced.duration)
        if totals.calls <= MOST_EVENTS:
            self._pending.append(traced)

    def flush(self) -> None:
        """Write each pending call as one event, with a second one inside it for the wait."""
        events = []
        for _ in range(len(self._pending)):
            traced = self._pending.popleft()
            details: dict[str, Any] = {
                "call": shorten(str(traced.call), 200),
                "source": traced.site,
                "bytes": traced.size,
                "wait_us": _microseconds(traced.waited),
                "transfer_us": _microseconds(traced.duration - traced.waited),
            }
            if traced.error is not None:
                details["error"] = traced.error
            start = {"ph": "X", "pid": self._rank, "tid": 0, "ts": _microseconds(traced.began)}
            duration = _microseconds(traced.duration)
            events.append({**start, "name": traced.call.op, "cat": "collective", "dur": duration, "args": details})
            events.append({**start, "name": "waiting", "cat": "wait", "dur": details["wait_us"]})
        if events:
            self._file.add(events)

    def close(self, ranks_on_host: int) -> None:
        """The last rank on this host to close prints the summary, unless a launcher does."""
        self.flush()
        self._totals.wall = time.time() - self._began
        self._totals.dropped = max(0, self._totals.calls - MOST_EVENTS)
        self._file.add_totals(self._totals, ranks_on_host if self._prints_summary else None)


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 1)


# This is per process on purpose. Under another launcher it names the run, so a script's set-ups share one timeline.
_first_group_id: str | None = None


def start_recording(rank: int, host: str, group_id: str) -> Recorder | None:
    """A recorder, if FABRICORE_TRACE is set. `group_id` is new for each set-up, and the same on all ranks."""
    global _first_group_id
    if (path := trace_path()) is None:
        return None
    _first_group_id = _first_group_id or group_id
    # Our own launcher names the run, and prints the summary itself so that it appears whichever ranks survive.
    from_launcher = read_variable(RUN)
    run, launch = from_launcher.split(":") if from_launcher else (_first_group_id, group_id)
    return Recorder(TraceFile(path, run, launch), rank, host, prints_summary=from_launcher is None)
