"""Epochs of a loader that has its own `__iter__`.

Such a loader may count, drop, merge or read ahead the batches that it gets from `super().__iter__()`. So its own
batches are an order too, which is read, checked and resumed as any other: from its own state if that proves right, and
otherwise by running it again.
"""

import collections
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from fabricore._utils.rng import fork_rng
from fabricore.data import libraries
from fabricore.data.checksums import checksum
from fabricore.data.feed import Epoch, ReplacedAttributes
from fabricore.data.lanes import StreamSource
from fabricore.data.position import Anchor, Frozen, Place, Progress
from fabricore.data.randomness import Draws, get_states, set_states
from fabricore.data.reader import Reader, Source, freeze, open_with_first
from fabricore.data.share import Share, Step
from fabricore.errors import UsageError

_MOST_AHEAD = 8  # So many of the last batches that a loader has taken are recognised when it passes them on.
NO_BATCH: Any = object()


class LoaderSource(Source):
    """The user's loader. A state is a pair: the loader's own, and that of its stream, each in a list that may be empty.

    Args:
        epoch: The epoch that it is read for.
        attributes: What the loader has while its code runs.
        stream: The source of its dataset, if that is a stream which it reads in this process.
    """

    cure = (
        "Derive its random choices, and those of its sampler and dataset, from a fixed seed and `set_epoch`, or give "
        "it `state_dict` and `load_state_dict`."
    )

    def __init__(self, epoch: Epoch, attributes: Mapping[str, Any], stream: StreamSource | None = None) -> None:
        feed = epoch.feed
        self._epoch, self._loader, self._stream = epoch, epoch.loader, stream
        self._replaced = ReplacedAttributes(self._loader, attributes)
        self.name = f"{type(self._loader).__name__} over {type(self._loader.dataset).__name__}"
        self._may_be_spent, self.accepts_state = feed.may_be_spent, not feed.replay
        # litdata's state is exact, and to prove that could mean reading all again, since it holds no random numbers.
        self.is_trusted = feed.uses_own_state and libraries.is_litdata_loader(self._loader)
        self.has_state = feed.uses_own_state and not self.is_trusted

    def open(self) -> tuple[list[Any], Iterator[Any]]:
        if self._may_be_spent and self._stream is not None:
            self._stream.pass_spent_epoch()
        # The rest of an order may well be empty.
        may_be_spent = self._may_be_spent and self._epoch.feed.uses_own_state and self._epoch.progress.skipped is None
        return open_with_first(self._iterate, may_be_spent)

    def _iterate(self) -> Iterator[Any]:
        with self._replaced:
            self._iterator: Iterator[Any] = iter(self._loader)
        return Watched(self._next_of_loader)

    def _next_of_loader(self) -> Any:
        with self._replaced:
            return next(self._iterator)

    def state(self) -> Any:
        return [libraries.loader_state(self._loader)], []

    def generators(self) -> dict[str, Any]:
        return {} if self._stream is None else self._stream.generators()

    def start(self) -> Anchor:
        def state() -> Any:
            # torchdata's state is that of its last iterator, and a new one starts from nothing.
            is_fresh = libraries.is_torchdata_loader(self._loader) and self._loader._iterator is not None
            own = [] if not self.has_state else [{}] if is_fresh else self.state()[0]
            stream = self._stream and self._stream.start().state
            return own, [stream.thaw()] if stream else []

        return Anchor(state=freeze(state), generators=self.generators())

    def go_to(self, anchor: Anchor) -> None:
        self._epoch.rewind()
        own, stream = anchor.state.thaw() if anchor.state is not None and self.accepts_state else ([], [])
        if self._stream is not None:
            self._stream.go_to(anchor._replace(state=Frozen(stream[0]) if stream else None))
        if own and self._epoch.feed.uses_own_state:
            libraries.load_loader_state(self._loader, own[0])
        self._may_be_spent = not anchor.items and bool(own or stream)

    def close(self) -> None:
        self._iterator = iter(())


class OwnBatches:
    """The batches of a loader that reads its dataset by itself. If it is divided, each shard takes every n-th."""

    def __init__(self, epoch: Epoch, source: LoaderSource, draws: Draws, share: Share) -> None:
        progress = epoch.progress
        assert progress.block_size is not None
        self._source, self._draws, self._share, self.step = source, draws, share, Step()
        self._reader = Reader(source, draws, progress.block_size, progress.outer or Place())

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not (size := self._share.next_step_size(self._reader.peek)):
            raise StopIteration
        batches, real_shards = self._share.deal(self._reader.take(size))
        self.step = Step(None, real_shards, order=self._reader.checksum)
        return batches[0]

    def record(self, progress: Progress) -> None:
        place = self._reader.place()
        if self._source.is_trusted and place.checksum is not None:
            anchor = Anchor(place.items, place.blocks, place.checksum, Frozen(self._source.state()), self._draws.mark())
            place = place._replace(anchor=anchor, has_ended=False)
        progress.outer, progress.draws = place, self._draws.state_dict()

    def close(self) -> None:
        self._source.close()


class _Taken(NamedTuple):
    """A batch, or the indices of one, that the loader has taken and not yet passed on."""

    number: int
    step: Step
    place: Place | None


class PassedOn(LoaderSource):
    """The batches of a loader that gets its share from us, through `super().__iter__()` or its sampler.

    Args:
        epoch: The epoch that it is read for.
        attributes: What the loader has while its code runs. Those report to `take`.
        after_call: Called each time that the loader's code has run.
    """

    def __init__(
        self, epoch: Epoch, attributes: Mapping[str, Any], after_call: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(epoch, attributes)
        self.step, self._after_call = Step(), after_call
        self._saved_random = epoch.progress.outer_random
        self._reader: Reader | None = None
        self._forget()

    def _forget(self) -> None:
        self._taken: collections.deque[_Taken] = collections.deque()
        self._count, self._place, self._mark = 0, self._epoch.progress.skipped, 0
        # By the number of a taken batch: the batch, and the global generators before it was loaded.
        self._batches: dict[int, Any] = {}
        self._random: dict[int, Any] = {}
        self._is_in_order = self._is_recognised = self._is_one_thread = True
        self._reads_ahead = self._is_replaying = False

    def take(self, step: Step, place: Place | None, batch: Any = NO_BATCH) -> None:
        self._count += 1
        self._taken.append(_Taken(self._count, step, place))
        self._batches[self._count] = batch
        self._is_one_thread &= threading.get_ident() == self._thread
        for kept in (self._batches, self._random):
            kept.pop(self._count - _MOST_AHEAD, None)

    def before_loading(self) -> None:
        """A batch that was read ahead is loaded again after a resume, and must then get the same random numbers."""
        number = self._count + 1
        if self._is_replaying and number in self._saved_random:
            set_states(self._saved_random[number])
        if self._reads_ahead or self._taken:
            self._random[number] = get_states()

    def go_to(self, anchor: Anchor) -> None:
        super().go_to(anchor)
        self._forget()
        self._is_replaying = True
        set_states(self._saved_random.get(0, {}))

    def open(self) -> tuple[list[Any], Iterator[Any]]:
        self._thread = threading.get_ident()
        return super().open()

    def _next_of_loader(self) -> Any:
        try:
            batch = super()._next_of_loader()
        except StopIteration:
            if not self._is_recognised and any(taken.step.real_shards for taken in self._taken):
                raise UsageError(
                    f"{self.name} has merged or dropped batches, one of which only repeats a sample so that every "
                    "rank has one. Pass drop_last=True to the loader, or give it a batch size above one."
                ) from None
            raise
        finally:
            self._after_call()
        if self._epoch.feed.division == "shared" and self._epoch.feed.is_divided and not self._epoch.passes:
            raise UsageError(
                f"{type(self._loader).__name__}.__iter__ uses neither that of DataLoader nor the loader's sampler, so "
                "its batches cannot be divided among the ranks. Divide them yourself, and pass "
                "use_distributed_sampler=False."
            )
        self._identify(batch)
        return batch

    def _identify(self, batch: Any) -> None:
        """Find the step of a batch that the loader yields. Batches that it has changed are assumed to be in order."""
        # By index, since another thread may be adding to them.
        count = len(self._taken)
        recent = [self._taken[place] for place in range(max(count - _MOST_AHEAD, 0), count)]
        taken = next((each for each in recent if self._batches.get(each.number, NO_BATCH) is batch), None)
        self._is_recognised = taken is not None
        self._is_in_order &= bool(self._taken) and (taken is None or taken is self._taken[0])
        if taken is not None:
            self._taken.remove(taken)
            self.step, self._mark = taken.step._replace(rows=None), taken.step.mark
        elif self._taken:
            taken = self._taken.popleft()
            # How many it has taken shows which it has dropped, unless a thread takes them when it likes.
            is_telling = self._is_one_thread and not self._epoch.feed.has_own_iterator
            self.step, self._mark = taken.step._replace(rows=None), taken.step.mark + is_telling * len(self._taken)
        if taken is not None:
            self._place = taken.place
            self._batches.pop(taken.number, None)
            self._random.pop(taken.number, None)
        self._reads_ahead |= bool(self._taken)

    @property
    def is_one_to_one(self) -> bool:
        """Whether the loader is known to have passed on one batch for each step so far."""
        return self._is_in_order and (self._is_recognised or not self._taken) and self._epoch.passes == 1

    def checksum(self, block: list[Any], behind: int, start: int) -> int:
        """Of the steps and not of the batches, which the loader may change at random."""
        return checksum(self._mark, start)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if (reader := self._reader) is None:
            reader = self._resume()
        if not reader.peek(1):
            raise StopIteration
        return reader.take(1)[0]

    def _resume(self) -> Reader:
        progress = self._epoch.progress
        reader = Reader(self, Draws(), 1, progress.outer or Place())
        if progress.outer is not None and progress.outer.items:
            # The restored generators already include what these batches draw.
            with fork_rng():
                self._is_replaying = True
                set_states(self._saved_random.get(0, {}))
                reader.resume()
        else:
            self._saved_random = {0: get_states()}
            reader.resume()
        self._reader, self._is_replaying = reader, False
        return reader

    def record(self, progress: Progress) -> None:
        if self._reader is not None:
            progress.outer = self._reader.place()
            progress.outer_random = {0: self._saved_random.get(0, {}), **self._random}
            progress.is_one_to_one = self.is_one_to_one
            if self._place is not None:
                progress.places = [self._place]

    def close(self) -> None:
        super().close()
        self._reader, self._batches = None, {}


class Watched:
    """Stands for `iterator`, but with `fetch` as its `__next__`. Unlike a generator, it goes on after an error."""

    def __init__(self, fetch: Callable[[], Any], iterator: Any = None) -> None:
        self._fetch, self._iterator = fetch, iterator

    def __iter__(self) -> "Watched":
        return self

    def __next__(self) -> Any:
        return self._fetch()

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)
