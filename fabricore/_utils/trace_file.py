"""The trace file, in the JSON format that Perfetto opens, and its summary.

Ranks add to one file under a lock, and each write leaves it valid. So no rank has to survive for it to be written.
"""

import contextlib
import fcntl
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, BinaryIO

from fabricore._utils.env import read_variable

TRACE = "FABRICORE_TRACE"
# Launches of one caller share a timeline. Any other run starts the file afresh.
RUN = "FABRICORE_TRACE_RUN"

_TAIL = b"\n]}\n"
_TOTALS = b'{"name": "totals"'


@dataclass
class Totals:
    """One rank's seconds."""

    rank: int
    wall: float = 0.0
    inside: float = 0.0
    waiting: float = 0.0
    calls: int = 0
    dropped: int = 0
    # (calls, seconds) by op and source line.
    sites: dict[str, tuple[int, float]] = field(default_factory=dict)


def trace_path() -> str | None:
    """The file that FABRICORE_TRACE names. It is opened here, so that a bad path fails now and not after the run."""
    value = read_variable(TRACE)
    if value is None:
        return None
    path = os.path.abspath(os.path.expanduser(value))
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
    except OSError as error:
        raise ValueError(
            f"{TRACE}={value!r} cannot be written ({error.strerror}). Name a file such as run.json."
        ) from None
    return path


class TraceFile:
    """One launch's writer. A file that begins with another `run` is emptied, and one with the same is added to."""

    def __init__(self, path: str, run: str, launch: str) -> None:
        self._path = path
        self._launch = launch
        self._head = (
            b'{"run": "%s", "traceEvents": [\n{"ph": "M", "name": "fabricore", "pid": 0, "args": {}}' % run.encode()
        )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            if file.read(len(self._head)) != self._head:
                file.truncate(0)
                os.pwrite(file.fileno(), self._head + _TAIL, 0)
            yield file

    def _append(self, file: BinaryIO, events: Sequence[dict[str, Any]]) -> None:
        file.seek(-len(_TAIL), os.SEEK_END)
        file.write("".join(f",\n{json.dumps(event)}" for event in events).encode() + _TAIL)

    def add(self, events: Sequence[dict[str, Any]]) -> None:
        with self._tolerating_errors(), self._locked() as file:
            self._append(file, events)

    def add_totals(self, totals: Totals, summarise_with: int | None) -> None:
        """Add one rank's totals, and print the summary if that makes `summarise_with` ranks."""
        event = {"name": "totals", "ph": "M", "pid": totals.rank, "launch": self._launch, "args": asdict(totals)}
        with self._tolerating_errors(), self._locked() as file:
            self._append(file, [event])
            if summarise_with is not None and len(found := self._totals_in(file)) == summarise_with:
                print(summary(found, self._path), file=sys.stderr)

    def summarise(self) -> None:
        with self._tolerating_errors(), self._locked() as file:
            print(summary(self._totals_in(file), self._path), file=sys.stderr)

    def _totals_in(self, file: BinaryIO) -> list[Totals]:
        with open(file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            events = [json.loads(line.rstrip(b",\n")) for line in lines if line.startswith(_TOTALS)]
        return [Totals(**event["args"]) for event in events if event["launch"] == self._launch]

    @contextlib.contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        """A full disk should cost the trace and not the job."""
        try:
            yield
        except (OSError, ValueError) as error:
            print(f"fabricore: cannot write the trace {self._path}: {error}", file=sys.stderr)


def summary(ranks: Sequence[Totals], path: str) -> str:
    """What is printed at the end of a traced launch."""
    lines = [f"fabricore trace: {path} (open it at ui.perfetto.dev)"]
    wall = sum(totals.wall for totals in ranks)
    if not wall or not any(totals.calls for totals in ranks):
        return lines[0]
    inside, waiting = (sum(getattr(totals, part) for totals in ranks) / wall for part in ("inside", "waiting"))
    lines.append(
        f"  {inside:.1%} of the ranks' time was in collectives: {waiting:.1%} waiting, {inside - waiting:.1%} transfer."
    )
    seconds: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for totals in ranks:
        for site, (count, spent) in totals.sites.items():
            seconds[site] += spent / len(ranks)  # type: ignore[assignment]
            counts[site] = max(counts[site], count)
    lines.append("  Costliest call sites, in seconds a rank:")
    lines += [f"    {spent:9.4f}  {site} ({counts[site]} calls)" for site, spent in seconds.most_common(5)]
    if len(ranks) > 1:
        slowest, *others = sorted(ranks, key=lambda totals: totals.waiting)
        theirs = sum(totals.waiting for totals in others) / len(others)
        if theirs > 1.25 * slowest.waiting:
            lines.append(
                f"  The others wait for rank {slowest.rank}: {theirs:.3f} s each, against its {slowest.waiting:.3f} s."
            )
        else:
            lines.append("  No one rank keeps the others waiting.")
    if dropped := max(totals.dropped for totals in ranks):
        lines.append(f"  The last {dropped} calls are in these totals but not in the timeline.")
    return "\n".join(lines)
