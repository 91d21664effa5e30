"""The loops over set-up loaders that are under way, which `gather_for_metrics` and `lockstep` need to know."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.data.resume import Position
from fabricore.data.sampler import Step

T = TypeVar("T")

_ORDER_HINT = "Every rank must go through the same `lockstep` loop, and leave it together."
_END: Any = object()


@dataclasses.dataclass(eq=False)
class Loop:
    """One `for` loop over a `FabricDataLoader`."""

    loader: Any
    position: Position
    step: Step

    def end_epoch(self) -> None:
        self.loader._end_epoch(self.position)


class OpenLoops:
    """The loops of one strategy's loaders."""

    def __init__(self) -> None:
        # How many batches all loops have delivered, and for each loop what that count was at its last batch.
        self.batches = 0
        self._last_batch: dict[Loop, int] = {}
        self._ended: list[Loop] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """No loop is under way in a copy."""
        return OpenLoops, ()

    def advance(self, loop: Loop, step: Step) -> None:
        """Record that `loop` is delivering the batch of `step`."""
        self.batches += 1
        loop.step, self._last_batch[loop] = step, self.batches

    def remove(self, loop: Loop) -> None:
        self._last_batch.pop(loop, None)

    def end(self, loop: Loop) -> None:
        """Record that `loop` has run out of batches."""
        if self._ended is None:
            loop.end_epoch()
        else:
            self._ended.append(loop)

    @contextlib.contextmanager
    def collecting_ends(self, ended: list[Loop]) -> Iterator[None]:
        """Loops that run out in this block are added to `ended`, and their loaders stay in the epoch."""
        outer, self._ended = self._ended, ended
        try:
            yield
        finally:
            self._ended = outer

    def innermost(self, loader: Any = None) -> Loop | None:
        """The loop that delivered a batch last, among all or among those over `loader`."""
        loops = [loop for loop in list(self._last_batch) if loader is None or loop.loader is loader]
        return max(loops, key=lambda loop: self._last_batch.get(loop, 0), default=None)

    def advanced_since(self, batches: int) -> list[Loop]:
        """The loops that have delivered a batch since `self.batches` had this value."""
        return [loop for loop, last in list(self._last_batch.items()) if last > batches]


def lockstep(communicator: Communicator, loops: OpenLoops, iterable: Iterable[T], until: str) -> Iterator[T | None]:
    """See `Fabric.lockstep`."""
    if until not in ("shortest", "longest"):
        raise ValueError(f'until must be "shortest" or "longest", not {until!r}.')
    return _lockstep(communicator, loops, iter(iterable), until)


def _lockstep(communicator: Communicator, loops: OpenLoops, items: Iterator[T], until: str) -> Iterator[T | None]:
    """All ranks' loaders leave the epoch in the same step, so that any checkpoint finds them in the same epoch."""
    call = Call("lockstep", f"until={until!r}", "Every rank must pass the same `until`.", _ORDER_HINT)
    goes_on = all if until == "shortest" else any
    ended: list[Loop] = []
    item: Any = None
    while True:
        batches = loops.batches
        if item is not _END:
            with loops.collecting_ends(ended):
                item = next(items, _END)
        while ended and item is not _END:
            ended.pop().end_epoch()
        if not goes_on(communicator.all_gather_inline(call, b"" if item is _END else b"+")):
            break
        yield None if item is _END else item
    for loop in (*ended, *loops.advanced_since(batches)):
        loop.end_epoch()
