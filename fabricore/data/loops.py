"""The loops over set-up loaders that are under way, which `gather_for_metrics` and `lockstep` need to know."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.data.resume import Position
from fabricore.data.sampler import Step

T = TypeVar("T")

_LOCKSTEP = Call("lockstep", order_hint="Every rank must go through the same `lockstep` loop, and leave it together.")
_END: Any = object()


@dataclasses.dataclass(eq=False)
class Loop:
    """One `for` loop over a `FabricDataLoader`."""

    loader: Any
    position: Position
    step: Step


class OpenLoops:
    """The loops of one strategy's loaders."""

    def __init__(self) -> None:
        # How many batches all loops have delivered, and for each loop what that count was at its last batch.
        self.batches = 0
        self._last_batch: dict[Loop, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """No loop is under way in a copy."""
        return OpenLoops, ()

    def advance(self, loop: Loop, step: Step) -> None:
        """Record that `loop` is delivering the batch of `step`."""
        self.batches += 1
        loop.step, self._last_batch[loop] = step, self.batches

    def remove(self, loop: Loop) -> None:
        del self._last_batch[loop]

    def innermost(self, loader: Any = None) -> Loop | None:
        """The loop that delivered a batch last, among all or among those over `loader`."""
        loops = [loop for loop in self._last_batch if loader is None or loop.loader is loader]
        return max(loops, key=self._last_batch.__getitem__, default=None)

    def advanced_since(self, batches: int) -> list[Loop]:
        """The loops that have delivered a batch since `self.batches` had this value."""
        return [loop for loop, last in self._last_batch.items() if last > batches]


def lockstep(communicator: Communicator, loops: OpenLoops, iterable: Iterable[T], until: str) -> Iterator[T | None]:
    """See `Fabric.lockstep`."""
    if until not in ("shortest", "longest"):
        raise ValueError(f'until must be "shortest" or "longest", not {until!r}.')
    return _lockstep(communicator, loops, iter(iterable), until)


def _lockstep(communicator: Communicator, loops: OpenLoops, items: Iterator[T], until: str) -> Iterator[T | None]:
    goes_on = all if until == "shortest" else any
    item: Any = None
    while True:
        batches = loops.batches
        item = _END if item is _END else next(items, _END)
        if not goes_on(communicator.all_gather_inline(_LOCKSTEP, b"" if item is _END else b"+")):
            break
        yield None if item is _END else item
    # Otherwise a checkpoint would find the ranks with more data still in this epoch.
    for loop in loops.advanced_since(batches):
        loop.loader._end_epoch(loop.position)
