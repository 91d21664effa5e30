"""The loops over set-up loaders that are under way, which `gather_for_metrics`, `backward` and `lockstep` must know.

A step with fewer samples than shards cannot be cut so that every rank has a batch. What the other ranks get then
depends on the loop. If it calls `gather_for_metrics` or `backward`, they get a filler, which those two leave out. If
the ranks do not talk in each step, they get nothing. Any other loop would count the filler, and raises.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import default_collate

from fabricore._utils.stack import warn_once_for_job
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.data.feed import Feed
from fabricore.data.position import Position
from fabricore.data.share import Step
from fabricore.errors import UsageError
from fabricore.training.seed import loop_randomness

T = TypeVar("T")

_ORDER_HINT = "Every rank must go through the same `lockstep` loop, and leave it together."
_END: Any = object()
_RECENT = 8  # So many loops that have ended are remembered, and so many batches of a loop that is read ahead.
_NO_FILLERS = "pass drop_last=True to the loader, or give it a batch size above one"


class Loop:
    """One `for` loop over a `FabricDataLoader`. It outlasts the loop, so it keeps no loader or worker alive."""

    def __init__(self, loader: Any, position: Position, feed: Feed) -> None:
        self.loader, self.position = weakref.ref(loader), position
        self.shard, self.interleaves = feed.shard, feed.interleaves
        self.is_for_windows = feed.is_for_windows
        self.has_default_collate = feed.loader.collate_fn is default_collate
        self.delivered = 0
        # The last batches, each with its step, and the sizes of all.
        self.batches: collections.deque[tuple[Any, Step]] = collections.deque(maxlen=1)
        self.sizes: set[int | None] = set()
        self.step = Step()
        # A stream's own padding counts as one.
        self.has_had_filler = False
        # What is left of the last batch once the loop has ended, if that was a list of tensors.
        self.first_field: Callable[[], Tensor | None] = lambda: None
        # How many batches it had delivered when `gather_for_metrics` or `backward` was first called.
        self.first_gather = self.first_backward = 0
        # In how many of its steps this rank has talked to others.
        self.steps_with_calls = 0

    @property
    def handles_fillers(self) -> bool:
        return bool(self.first_gather or self.first_backward)

    @property
    def is_quiet(self) -> bool:
        """Whether nothing shows that the other ranks are in this loop too."""
        return not (self.steps_with_calls or self.handles_fillers)

    def is_filler(self, step: Step) -> bool:
        return step.real_shards is not None and self.shard.index >= step.real_shards

    def real_rows(self, step: Step) -> int | None:
        """How many of the batch's first rows are neither a filler nor padding. `None` stands for all."""
        return 0 if self.is_filler(step) else step.real_rows

    def takes_filler_step(self, may_end_early: bool) -> bool:
        """Whether all ranks take a step that has fillers. Otherwise those without a sample leave it out."""
        assert self.position.progress is not None
        if self.first_backward > 1:
            raise self._would_count("Its batches are read ahead, so `backward` cannot tell which that is")
        if self.handles_fillers or self.position.progress.batches == 1:
            return True
        if self.delivered == 0:
            return self.position.progress.handles_fillers
        if self.steps_with_calls == self.delivered and not may_end_early:
            raise self._would_count("The loop calls neither `gather_for_metrics` nor `fabric.backward`")
        return False

    def check_last_step(self) -> None:
        """A loop's first step gets its fillers on trust."""
        if self.step.real_shards is not None and self.has_had_filler and not self.handles_fillers:
            raise self._would_count("The loop has called neither `gather_for_metrics` nor `fabric.backward`")

    def _would_count(self, cause: str) -> UsageError:
        return UsageError(
            f"A step of this loader has too few samples for its {self.shard.count} data shards, so some get a filler, "
            f"which repeats a sample as padding. {cause}, and it would be counted. Pass an evaluation's results "
            f"through `gather_for_metrics`, or {_NO_FILLERS}."
        )

    def end_epoch(self) -> None:
        if (loader := self.loader()) is not None:
            loader._end_epoch(self)


class OpenLoops:
    """The loops of one strategy's loaders."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # How many batches all loops have delivered, and for each open loop what that count was at its last batch.
        self.batches = 0
        self._last_batch: dict[Loop, int] = {}
        self.closed: collections.deque[Loop] = collections.deque(maxlen=_RECENT)
        # What that count was at the last call of each of these.
        self._last_gather = self._last_backward = 0
        self.gathers = self.backwards = 0
        self._gathered: list[Loop] = []
        # While `lockstep` fetches an item: the loops that have run out, and whether this rank may go without one.
        self._ended: list[Loop] | None = None
        self.may_end_early = False

    def __reduce__(self) -> tuple[Any, ...]:
        """No loop is under way in a copy."""
        return OpenLoops, ()

    def advance(self, loop: Loop, step: Step, batch: Any) -> None:
        """Record that `loop` is delivering this batch."""
        self.batches += 1
        loop.delivered += 1
        loop.step, self._last_batch[loop] = step, self.batches
        loop.batches.append((batch, step))
        loop.sizes.add(step.rows)
        if step.real_rows is not None:
            loop.has_had_filler = True

    def remove(self, loop: Loop) -> None:
        if self._last_batch.pop(loop, None) is not None:
            self.closed.append(loop)
        if loop.batches and type(batch := loop.batches[-1][0]) is list and batch and isinstance(batch[0], Tensor):
            loop.first_field = weakref.ref(batch[0])
        if not loop.has_had_filler:
            loop.batches.clear()

    def end(self, loop: Loop) -> None:
        """Record that `loop` has run out of batches."""
        if self._ended is None:
            loop.end_epoch()
        else:
            self._ended.append(loop)

    @contextlib.contextmanager
    def collecting_ends(self, ended: list[Loop], may_end_early: bool) -> Iterator[None]:
        """Loops that run out in this block are added to `ended`, and their loaders stay in the epoch."""
        outer, self._ended, self.may_end_early = (self._ended, self.may_end_early), ended, may_end_early
        try:
            yield
        finally:
            self._ended, self.may_end_early = outer

    def is_open(self, loop: Loop) -> bool:
        return loop in self._last_batch

    def advanced_since(self, batches: int) -> list[Loop]:
        """The open loops that have delivered a batch since `self.batches` had this value, the latest last."""
        last_batches = sorted(self._last_batch.copy().items(), key=lambda item: item[1])
        return [loop for loop, last in last_batches if last > batches]

    def known(self) -> list[Loop]:
        """All whose batches the user may still hold, the likeliest last."""
        return [*self.closed, *self.advanced_since(0)]

    def gathering_from(self, loader: Any) -> list[Loop]:
        """The loops whose batches a call of `gather_for_metrics` may be about, the likeliest last."""
        known = [loop for loop in self.known() if loader is None or loop.loader() is loader]
        loops = [loop for loop in self.advanced_since(self._last_gather) if loop in known]
        if not loops:
            loops = [loop for loop in self._gathered if self.is_open(loop) and loop in known] or known[-1:]
        self._last_gather, self._gathered = self.batches, loops
        for loop in loops:
            if not loop.first_gather:
                loop.first_gather = loop.delivered
                if loop.delivered > 1 or len(loops) > 1:
                    loop.batches = collections.deque(loop.batches, maxlen=_RECENT)
        return loops

    def weigh(self, loss: Tensor, rank: int) -> Tensor:
        """The loss that `backward` is to use, so that the ranks' average leaves out a filler."""
        self.backwards += 1
        if not self._last_batch:
            return loss
        loops = self.advanced_since(self._last_backward) or self.advanced_since(0)[-1:]
        self._last_backward = self.batches
        for loop in loops:
            loop.first_backward = loop.first_backward or loop.delivered
        if (loop := next((each for each in loops if each.step.real_shards is not None), None)) is None:  # type: ignore[assignment]
            return loss
        if any(each.step.real_shards != loop.step.real_shards for each in loops):
            raise loop._would_count("The loss may also come from another loader's batch")
        assert loop.step.real_shards is not None
        warn_once_for_job(
            rank,
            "A step of this loader has too few samples for all ranks, so some get a filler, which repeats a sample. "
            f"`backward` gives it no weight, but sums that the loop keeps itself include it. To avoid it, "
            f"{_NO_FILLERS}.",
        )
        return loss * (0.0 if loop.is_filler(loop.step) else loop.shard.count / loop.step.real_shards)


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
    gathers, backwards = loops.gathers, loops.backwards
    stepped: set[bool] = set()
    # A loop that trains with `loss.backward()` shows that only by its optimizer.
    hook = register_optimizer_step_pre_hook(lambda *_: stepped.add(True))
    try:
        while True:
            batches = loops.batches
            if item is not _END:
                with loops.collecting_ends(ended, until == "longest"):
                    item = next(items, _END)
            while ended and item is not _END:
                ended.pop().end_epoch()
            is_evaluation = loops.gathers > gathers or (loops.batches > batches and not torch.is_grad_enabled())
            is_evaluation &= not stepped and loops.backwards == backwards
            answers = communicator.all_gather_inline(call, b"" if item is _END else b"e" if is_evaluation else b"+")
            if not goes_on(answers):
                break
            yield None if item is _END else item
        for loop in (*ended, *loops.advanced_since(batches)):
            # Its steps were common ones, however few.
            loop.steps_with_calls += 1
            loop.end_epoch()
    finally:
        hook.remove()
        for loop in ended:
            loop_randomness.leave(loop)
    if b"e" in answers:
        raise UsageError(
            "`lockstep` has stopped an evaluation when the first rank ran out of data, so the other ranks' last "
            'samples are missing. Pass until="longest", and None to `gather_for_metrics` where that gives None.'
        )
