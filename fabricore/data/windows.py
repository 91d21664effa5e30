"""An epoch by optimizer steps, each a window of consecutive batches of the plain loader.

Nothing here may depend on the number of ranks. So every rank goes through the epoch as the only data shard, with seeds
from the job's, and keeps the batches that are its own. Of a map-style dataset it loads only those.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from fabricore._utils.rng import RngState, derive_seed, seed_device
from fabricore._utils.tree import move_to
from fabricore.data.feed import Feed
from fabricore.data.indexed import Cut, IndexEpoch
from fabricore.data.loader import Batches, FabricDataLoader
from fabricore.data.loops import Loop
from fabricore.data.randomness import Isolation
from fabricore.data.share import DataShard
from fabricore.errors import UsageError

# A batch and its number of samples.
_Read = tuple[Any, int | None]
_NOT_LOADED: _Read = (None, None)


class MicroBatch(NamedTuple):
    batch: Any
    # Within the step. Number j belongs to data shard j % shards, and a filler has the next that would be this shard's.
    number: int
    # `None` if the size of the batch is not known.
    rows: int | None
    # Whether it only repeats a real batch.
    is_filler: bool
    # From the job's seed, the epoch and the batch's number in the epoch.
    seed: int


class Window:
    """One optimizer step. Iterating it gives this shard's micro-batches, once."""

    def __init__(
        self, index: int, micro_batches: Iterator[MicroBatch], device: torch.device, isolation: Isolation
    ) -> None:
        self._isolation = isolation
        self.index, self._micro_batches, self._device = index, micro_batches, device

    def __iter__(self) -> Iterator[MicroBatch]:
        return self._micro_batches

    @contextlib.contextmanager
    def drawing(self, micro_batch: MicroBatch) -> Iterator[None]:
        """A block in which the global generators draw from the micro-batch's seed. It leaves no trace in them."""
        on_devices = RngState.of_devices([self._device])
        self._isolation.seed(micro_batch.seed)
        try:
            for device in on_devices:
                seed_device(device, micro_batch.seed)
            yield
        finally:
            self._isolation.end()
            for device, state in on_devices.items():
                torch.get_device_module(device).set_rng_state(state, device)


def windows(loader: FabricDataLoader, micro_batches: int, with_fillers: bool) -> "Windows":
    """Each loop over the result is one epoch. With `with_fillers`, all shards get equally many batches in a window."""
    if not isinstance(loader, FabricDataLoader):
        raise TypeError(
            f"steps needs a result of `fabric.setup_dataloaders`, not {type(loader).__name__}. Set the loader up first."
        )
    if isinstance(micro_batches, bool) or not isinstance(micro_batches, int) or micro_batches < 1:
        raise ValueError(f"micro_batches must be a whole number of at least 1, not {micro_batches!r}.")
    if loader._feed.shard.count > 1 and loader._feed.division != "shared":
        raise UsageError(
            "steps deals out the batches of one loader that is the same on all ranks, but here each rank has its own "
            "samples. Leave out use_distributed_sampler=False, and let neither the sampler nor the stream divide by "
            "rank."
        )
    return Windows(loader, micro_batches, with_fillers)


@functools.cache
def _class_for_one_shard(kind: type[Feed]) -> type[Feed]:
    """Ranks that split one model already get the same batches, so this is a feed like theirs."""
    overrides = {
        "shard": property(lambda _: DataShard(1, 0, has_model_parallel_peers=True)),
        "division": property(lambda _: "shared"),
        "is_alone": property(lambda _: False),
        "common_seed": property(lambda feed: feed.job_seed),
        "is_for_windows": True,
    }
    return type(kind.__name__, (kind,), overrides)


def _as_one_shard(feed: Feed) -> Feed:
    """A view that shares all else with `feed`, such as its persistent workers."""
    view = object.__new__(_class_for_one_shard(type(feed)))
    view.__dict__ = vars(feed)
    return view


class Windows:
    def __init__(self, loader: FabricDataLoader, size: int, with_fillers: bool) -> None:
        self._loader, self._size, self._with_fillers = loader, size, with_fillers
        self._shard, self._feed = loader._feed.shard, _as_one_shard(loader._feed)

    def __len__(self) -> int:
        return -(-len(self._feed) // self._size)

    def __iter__(self) -> Iterator[Window]:
        selection = _Selection(self._size, self._shard, self._with_fillers)
        with contextlib.closing(Batches(self._loader, self._feed, selection.select)) as loop:
            if (epoch := loop.enter()) is None:
                return
            # What this shard has not loaded it knows by its indices. Any other batch it must read to get past it.
            read = (
                selection.read(loop, epoch)
                if isinstance(epoch, IndexEpoch) and selection.is_used
                else self._read_all(loop)
            )
            done, isolation = epoch.progress.batches, Isolation()
            for batches in read:
                micro_batches = self._deal(batches, done, epoch.position.epoch)
                yield Window(-(-done // self._size), micro_batches, self._loader._rank.root_device, isolation)
                for _ in batches:
                    pass
                done += self._size

    def _read_all(self, loop: Batches) -> Iterator[Iterator[_Read]]:
        ended: list[Loop] = []

        def read() -> _Read:
            # A short last window meets the end of the epoch, and the loader must stay in that until the step is over.
            with self._loader._loops.collecting_ends(ended, may_end_early=False):
                batch = next(loop, _NOT_LOADED)
            return _NOT_LOADED if batch is _NOT_LOADED else (batch, loop.step.rows)

        while (first := read()) is not _NOT_LOADED:
            rest = (read() for _ in range(self._size - 1))
            yield itertools.chain([first], itertools.takewhile(lambda each: each is not _NOT_LOADED, rest))
        for each in ended:
            each.end_epoch()

    def _deal(self, batches: Iterator[_Read], done: int, epoch: int) -> Iterator[MicroBatch]:
        def make(read: _Read, number: int, is_filler: bool) -> MicroBatch:
            (batch, rows), device = read, self._loader.device
            seed = derive_seed("micro-batch", self._feed.job_seed, epoch, done + number)
            return MicroBatch(batch if device is None else move_to(batch, device), number, rows, is_filler, seed)

        shards, index, count, last = self._shard.count, self._shard.index, 0, _NOT_LOADED
        for count, read in enumerate(batches, 1):
            is_mine = (count - 1) % shards == index
            if is_mine or last is _NOT_LOADED:
                last = read
            if is_mine:
                yield make(read, count - 1, False)
        if self._with_fillers and 0 < count % shards <= index:
            yield make(last, count - count % shards + index, True)


class _Selection:
    """Has torch's iterator load only the batches that this shard needs."""

    def __init__(self, size: int, shard: DataShard, with_fillers: bool) -> None:
        self._size, self._shard, self._with_fillers = size, shard, with_fillers
        self.is_used = False

    def select(self, cuts: Iterator[Cut]) -> Iterator[Cut]:
        self.is_used = True
        grouped: Iterator[list[Cut]] = iter(lambda: list(itertools.islice(cuts, self._size)), [])
        if self._shard.index >= self._size and not self._with_fillers:
            # It would look through the whole epoch for a batch of its own.
            self._windows = grouped
            return iter(())
        # Workers ask for indices ahead of the loop.
        self._windows, ahead = itertools.tee(grouped)
        return (cut for window in ahead for cut in self._needed(window))

    def _needed(self, window: list[Cut]) -> list[Cut]:
        return window[self._shard.index :: self._shard.count] or window[: self._with_fillers]

    def read(self, loop: Batches, epoch: IndexEpoch) -> Iterable[Iterator[_Read]]:
        def batches(window: list[Cut]) -> Iterator[_Read]:
            needed = {cut.number for cut in self._needed(window)}
            for cut in window:
                if cut.number in needed:
                    yield next(loop), cut.step.rows
                else:
                    epoch.pass_over(cut)
                    yield _NOT_LOADED

        yield from map(batches, self._windows)
        # This ends the epoch.
        next(loop, None)
