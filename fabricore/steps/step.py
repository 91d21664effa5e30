"""The steps of an epoch, and what `fabric.backward` does inside and outside them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fabricore._utils import torch_compat
from fabricore.collectives.communicator import Communicator
from fabricore.data.loader import FabricDataLoader
from fabricore.data.windows import MicroBatch, Window, windows
from fabricore.errors import UsageError
from fabricore.steps.accumulation import Accumulation, Layout
from fabricore.steps.weights import read_weight, share_among_ranks, zero_if_weightless
from fabricore.training import step_watch

Backward = Callable[[Tensor], None]


class Accumulator:
    """The step that one rank is in, if any.

    Attributes:
        accumulation: That of the step whose micro-batches are being iterated.
        micro_batch: The one that the loop has now.
        is_cut_short: Whether a step was left half-way, and no backward pass has come since.
        is_read_ahead: Whether the current step was iterated to its end without a backward pass.
    """

    priority = -1

    def __init__(self) -> None:
        self.accumulation: Accumulation | None = None
        self.micro_batch: MicroBatch | None = None
        self.is_cut_short = self.is_read_ahead = False
        self._term = 0

    def begin(self, accumulation: Accumulation) -> None:
        self.accumulation, self.is_cut_short, self.is_read_ahead = accumulation, False, False
        step_watch.watch(self)

    def deliver(self, micro_batch: MicroBatch) -> None:
        self.micro_batch, self._term = micro_batch, 0

    def end(self) -> None:
        self.accumulation = self.micro_batch = None
        if not self.is_cut_short:
            step_watch.unwatch(self)

    def abandon(self) -> None:
        if self.accumulation is not None:
            self.accumulation.abandon()
            self.is_cut_short = True
            self.end()

    def reset(self) -> None:
        self.abandon()
        self.is_cut_short = self.is_read_ahead = False
        self.end()

    def require_whole(self, action: str) -> None:
        if self.accumulation is not None or self.is_cut_short:
            state = "was left half-way" if self.is_cut_short else "has not got to its end"
            raise UsageError(
                f"{action} needs the gradients of a whole step, but `for batch in step` {state}. Call it after that "
                "loop has run to its end. To skip a micro-batch, give it a weight of 0."
            )

    def before_plain_step(self, optimizer: Optimizer, arguments: step_watch.Arguments) -> step_watch.Arguments:
        # An optimizer of the loop's own may work on a micro-batch, as for an adversarial example.
        if self.accumulation is None or self.accumulation.has_any_of(optimizer):
            self.require_whole("`optimizer.step()`")
        return arguments

    def after_step(self, optimizer: Optimizer) -> None:
        """Nothing is left to do."""

    @torch_compat.no_compile
    def backward(self, loss: Tensor, weight: Any, backward: Backward) -> None:
        """In a step."""
        assert self.accumulation is not None and self.micro_batch is not None
        if weight is None and (weight := self.micro_batch.rows) is None:
            raise UsageError("The number of samples in this batch cannot be told. Pass it as `weight` to `backward`.")
        weight = read_weight(weight, loss)
        weight, term = 0.0 if self.micro_batch.is_filler else weight, self._term
        self._term += 1
        with _removing(zero_if_weightless(loss, weight)):
            self.accumulation.add(term, self.micro_batch.number, loss, weight, backward)

    def before_other_backward(self) -> None:
        if self.is_read_ahead:
            raise UsageError(
                "The micro-batches of this step were read before their backward passes, as by `list(step)`. Call "
                "`fabric.backward` inside `for batch in step`. Its `weight` makes counting tokens ahead needless."
            )
        if self.is_cut_short:
            self.reset()


@torch_compat.no_compile
def backward_with_weight(
    communicator: Communicator, loss: Tensor, weight: Any, is_filler: bool, backward: Backward
) -> None:
    """Outside a step, where the weights are those of the ranks."""
    weight = 0.0 if is_filler else read_weight(weight, loss)
    with _removing(zero_if_weightless(loss, weight)):
        backward(loss * share_among_ranks(communicator, weight, loss.device))


@contextlib.contextmanager
def _removing(hooks: list[Any]) -> Iterator[None]:
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


class Step:
    """One optimizer step. Iterating it gives this rank's micro-batches, and iterating it again gives the same ones.

    Attributes:
        index: Its number in the epoch, from 0, also after a resume.
    """

    def __init__(self, window: Window, accumulator: Accumulator, start: Callable[[], Accumulation]) -> None:
        self.index = window.index
        self._window: Window | None = window
        self._accumulator, self._start = accumulator, start
        self._unread, self._read = iter(window), list[MicroBatch]()
        self._accumulation: Accumulation | None = None
        self._result: tuple[Tensor, Tensor] | None = None

    def __iter__(self) -> Iterator[Any]:
        accumulator, window = self._accumulator, self._window
        if window is None:
            raise UsageError("This step is over. Iterate each step before asking for the next, so not `list(steps)`.")
        accumulator.abandon()
        accumulation = self._accumulation = self._start()
        accumulator.begin(accumulation)
        try:
            for micro_batch in self._micro_batches():
                accumulator.deliver(micro_batch)
                with window.drawing(micro_batch):
                    yield micro_batch.batch
                if accumulator.accumulation is not accumulation:
                    raise UsageError("This loop over a step was given up when another one began.")
                accumulation.end_round()
            result = accumulation.finish()
            self._result, accumulator.is_read_ahead = result or self._result, result is None
            accumulator.end()
        finally:
            if accumulator.accumulation is accumulation:
                accumulator.abandon()

    def _micro_batches(self) -> Iterator[MicroBatch]:
        yield from list(self._read)
        for micro_batch in self._unread:
            self._read.append(micro_batch)
            yield micro_batch

    def _close(self) -> None:
        # The garbage collector may close a forgotten loop in the middle of a later one.
        if self._accumulator.accumulation is self._accumulation:
            self._accumulator.abandon()
        self._accumulator.is_read_ahead = False
        self._window, self._accumulation, self._unread, self._read = None, None, iter(()), []

    def _totals(self) -> tuple[Tensor, Tensor]:
        if self._result is None:
            raise UsageError(
                "A step has a loss and a weight once `for batch in step` has ended, with `fabric.backward` in it."
            )
        return self._result

    @property
    def loss(self) -> Tensor:
        """The weighted mean of the losses of all ranks' micro-batches. It is 0 if all weights are."""
        return self._totals()[0]

    @property
    def weight(self) -> Tensor:
        """The sum of their weights."""
        return self._totals()[1]


class Steps:
    """What `fabric.steps` returns. Each loop over it is one epoch of the loader."""

    def __init__(
        self,
        loader: FabricDataLoader,
        micro_batches: int,
        accumulator: Accumulator,
        find_layout: Callable[[], Layout],
        start: Callable[[Layout], Accumulation],
    ) -> None:
        self._loader, self._size, self._accumulator = loader, micro_batches, accumulator
        self._find_layout, self._start = find_layout, start
        # This also checks the arguments.
        self._windows = windows(loader, micro_batches, False)

    def __len__(self) -> int:
        return len(self._windows)

    def __iter__(self) -> Iterator[Step]:
        layout = self._find_layout()
        for window in windows(self._loader, self._size, layout.is_in_lockstep):
            step = Step(window, self._accumulator, lambda: self._start(layout))
            try:
                yield step
            finally:
                step._close()
