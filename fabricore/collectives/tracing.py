"""Recording where a rank's time in collectives goes. Without `FABRICORE_TRACE`, none of this is in the call path."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from fabricore._utils.env import read_variable
from fabricore._utils.stack import call_site
from fabricore._utils.text import shorten
from fabricore._utils.trace_file import RUN, Totals, TraceFile, trace_path
from fabricore.control.fingerprint import FINGERPRINT_SIZE, Call
from fabricore.serialization.buffers import Buffer, total_size
from fabricore.transport.base import BuffersByPeer, Transport

T = TypeVar("T")

# Beyond this many calls a rank, only the totals grow.
MOST_EVENTS = 100_000
_MOST_SITES = 1000


class TracingTransport(Transport):
    """Stands in front of a transport. A call's first step cannot end before the others arrive, so it is the wait."""

    def __init__(self, inner: Transport) -> None:
        super().__init__(inner.index, inner.size)
        self.name, self.frame_limit = inner.name, inner.frame_limit
        self._inner = inner
        inner.watch = lambda: self.watch()
        self.arrived_at: float | None = None
        self.bytes = 0

    def _step(self, size: int, result: T) -> T:
        self.bytes += size
        if self.arrived_at is None:
            self.arrived_at = time.time()
        return result

    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        frames = self._inner.all_gather_inline(frame)
        return self._step(max(0, max(map(len, frames)) - FINGERPRINT_SIZE), frames)

    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        size = 0 if self.arrived_at is None else max(_size(sends), _size(recvs))
        self._inner.send_recv(sends, recvs)
        self._step(size, None)

    def receive_any(self, span: Buffer) -> int:
        return self._step(0, self._inner.receive_any(span))

    def all_gather_v(self, mine: Sequence[Buffer], recvs: BuffersByPeer, longest: int) -> None:
        self._inner.all_gather_v(mine, recvs, longest)
        self._step(total_size(mine) or _size(recvs), None)

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        self._inner.reduce(source, target, op)
        self._step(source.nbytes, None)

    def absent(self) -> list[int] | None:
        return self._inner.absent()

    def abort(self) -> None:
        self._inner.abort()

    def close(self) -> None:
        self._inner.close()
        del self._inner.watch


def _size(parcels: BuffersByPeer) -> int:
    return sum(map(total_size, parcels.values()))


class Recorder:
    """One rank's calls. The monitor flushes them as it polls, so a killed rank loses only its last moment."""

    def __init__(self, timeline: TraceFile, rank: int, host: str, summarises: bool) -> None:
        self._timeline = timeline
        self._summarises = summarises
        self._rank = rank
        self._began = time.time()
        self._totals = Totals(rank)
        self._pending: deque[tuple[Any, ...]] = deque()
        timeline.add([{"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank} ({host})"}}])

    def record(self, call: Call, meter: TracingTransport, make_call: Callable[[], T]) -> T:
        meter.arrived_at, meter.bytes = None, 0
        site, began, error = call_site(), time.time(), None
        try:
            return make_call()
        except BaseException as caught:
            error = type(caught).__name__
            raise
        finally:
            ended = time.time()
            waited = (meter.arrived_at or ended) - began
            totals, key = self._totals, f"{call.op} at {site}"
            if key not in totals.sites and len(totals.sites) >= _MOST_SITES:
                key = "other places"
            totals.calls += 1
            totals.waiting += waited
            totals.inside += ended - began
            count, seconds = totals.sites.get(key, (0, 0.0))
            totals.sites[key] = (count + 1, seconds + ended - began)
            if totals.calls <= MOST_EVENTS:
                self._pending.append((call, site, began, waited, ended - began, meter.bytes, error))

    def flush(self) -> None:
        events = []
        for _ in range(len(self._pending)):
            call, site, began, waited, took, size, error = self._pending.popleft()
            details = {"call": shorten(str(call), 200), "source": site, "bytes": size}
            details.update(wait_us=round(waited * 1e6, 1), transfer_us=round((took - waited) * 1e6, 1))
            slab = {"ph": "X", "pid": self._rank, "tid": 0, "ts": round(began * 1e6, 1)}
            events.append({**slab, "name": call.op, "cat": "collective", "dur": round(took * 1e6, 1), "args": details})
            events.append({**slab, "name": "waiting", "cat": "wait", "dur": details["wait_us"]})
            if error is not None:
                details["error"] = error
        if events:
            self._timeline.add(events)

    def close(self, ranks_on_host: int) -> None:
        """The last rank to close prints the summary."""
        self.flush()
        self._totals.wall = time.time() - self._began
        self._totals.dropped = max(0, self._totals.calls - MOST_EVENTS)
        self._timeline.add_totals(self._totals, ranks_on_host if self._summarises else None)


_first_token: str | None = None


def start_recording(rank: int, host: str, token: str) -> Recorder | None:
    """`token` is new for each set-up, and the same on all ranks."""
    global _first_token
    if (path := trace_path()) is None:
        return None
    _first_token = _first_token or token
    # A launcher of ours names the run, and prints the summary whichever ranks survive.
    from_launcher = read_variable(RUN)
    run, launch = from_launcher.split(":") if from_launcher else (_first_token, token)
    return Recorder(TraceFile(path, run, launch), rank, host, summarises=from_launcher is None)
