"""Epochs of a loader over a map-style dataset. torch's iterator does the fetching, with this rank's indices."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader

from fabricore._utils import torch_compat
from fabricore._utils.rng import derive_seed, seed_cpu
from fabricore._utils.tree import Stateful
from fabricore.collectives.communicator import Communicator
from fabricore.data import libraries
from fabricore.data.checksums import checksum, checksum_of_indices
from fabricore.data.feed import Epoch, Feed, ReplacedAttributes, Select
from fabricore.data.order import DefaultSampler, SamplerSource, Sampling, exchanged, parts_of
from fabricore.data.position import Layout, Place, Position, Progress
from fabricore.data.randomness import GENERATORS, Draws, Isolation, RecordedDraws, SeededDraws, seed_quickly
from fabricore.data.reader import SKIP_THE_REST, Reader
from fabricore.data.set_epoch import Groups, has_set_epoch
from fabricore.data.share import DataShard, Share, Step
from fabricore.data.stand_ins import (
    BatchesOf,
    BatchRequest,
    DividedSampler,
    IndexSampler,
    Numbering,
    PlacedIndexSampler,
)
from fabricore.data.subclass import LoaderSource, OwnBatches, PassedOn, Watched
from fabricore.errors import UsageError
from fabricore.training.seed import loop_randomness

_SUBSET_SAMPLE = 1024  # So many of a `Subset`'s indices go into a checkpoint's checksum.
_PLAIN_COLLATES = (data.default_collate, data.default_convert)


class Cut(NamedTuple):
    """One step of this rank, before its batch is loaded."""

    number: int
    # A list, or one index if the loader does no batching.
    indices: Any
    step: Step
    # In the order, after this step.
    place: Place


_Report = Callable[[Cut], None]


class IndexFeed(Feed):
    def __init__(self, loader: DataLoader[Any], shard: DataShard, is_alone: bool, replay: bool) -> None:
        self.sampling = Sampling(loader)
        super().__init__(loader, shard, is_alone, replay)
        # Whether the sampler gets the same random numbers on all ranks.
        self.draws_in_common = True
        # For a sampler with an `exchange`. The last order is kept, for a rank that begins its epoch again.
        self.communicator: Communicator | None = None
        self.exchanging_shard = shard.index
        self._last_order: tuple[int, list[Any]] | None = None
        self.index_sampler = self._new_index_sampler()

    def __getstate__(self) -> dict[str, Any]:
        fresh = {"communicator": None, "index_sampler": self._new_index_sampler()}
        return super().__getstate__() | fresh

    @property
    def interleaves(self) -> bool:
        """Samplers that divide by rank do so in turns too."""
        return self.division != "whole" and self.share().batch_size is not None

    def _new_index_sampler(self) -> IndexSampler:
        kind = PlacedIndexSampler if libraries.is_library_iterator(self.loader) else IndexSampler
        return kind(self.sampling.index_sampler)

    def epoch_groups(self) -> Groups:
        sampling = self.sampling
        parts = parts_of(sampling.sampler if sampling.distributed is None else sampling.distributed)
        if sampling.batch_size is not None:
            parts.insert(0, self.loader.batch_sampler)
        samplers = [part for part in parts if has_set_epoch(part)]
        return {**({"sampler": samplers} if samplers else {}), **super().epoch_groups()}

    def snapshot(self) -> dict[str, Any]:
        return self.sampling.snapshot()

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.sampling.restore(snapshot)

    def load_own_state(self, state: Any, progress: Progress | None) -> None:
        if libraries.is_library_iterator(self.loader) and not (progress is not None and progress.is_opaque):
            # The place is ours to restore, on any number of ranks.
            has_state = isinstance(self.loader.dataset, Stateful)
            state = libraries.dataset_part_of(state, self.loader, progress is not None) if has_state else {}
        super().load_own_state(state, progress)

    def share(self) -> Share:
        sampling = self.sampling
        sampling.refresh()
        count, index = (self.shard.count, self.shard.index) if self.division == "shared" else (1, 0)
        # A batch sampler of the user's drops its own short batch, and then wants no batch split.
        return Share(count, index, sampling.batch_size, sampling.drop_last, sampling.gives_batches)

    def layout(self) -> Layout:
        return Layout(False, self.division, self.shard.count, self.share().batch_size, self.loader.num_workers)

    def _steps_in(self, items: int) -> int:
        """So that the count is the loader's length when the epoch ends."""
        share = self.share()
        with contextlib.suppress(TypeError):
            return max(share.count_steps(len(self.sampling)) - share.count_steps(len(self.sampling) - items), 0)
        return super()._steps_in(items)

    def __len__(self) -> int:
        if self.division != "shared":
            return len(self.loader)
        with ReplacedAttributes(self.loader, self.divided_samplers(self._steps_for_len)):
            return len(self.loader)

    def _steps_for_len(self, share: Share) -> Iterator[Any]:
        """For a `__len__` that counts what its sampler gives."""
        sampling = self.sampling
        iterate = sampling.iterate if sampling.distributed is None else lambda: sampling.permuted(0)
        reader = Reader(SamplerSource(sampling, iterate, False), Draws(), share.step_size, Place())
        while size := share.next_step_size(reader.peek):
            items = share.deal(reader.take(size))[0]
            yield items[0] if share.batch_size is None else items

    def shown_attributes(self) -> dict[str, Any]:
        sampler, batches = self.sampling.distributed, self.loader.batch_sampler
        if not isinstance(sampler, DefaultSampler):
            return {}
        return {"sampler": sampler} | ({} if batches is None else {"batch_sampler": BatchesOf(batches, sampler)})

    def divided_samplers(self, steps: Callable[[Share], Iterator[Any]]) -> dict[str, Any]:
        """The loader's `sampler` and `batch_sampler` as its own code must see them, given this rank's steps."""
        sampling, share, shown = self.sampling, self.share(), {**vars(self.loader), **self.shown_attributes()}
        name = "batch_sampler" if sampling.is_batched else "sampler"
        attributes = {name: DividedSampler(shown[name], lambda: steps(share), lambda: share.count_steps(len(sampling)))}
        if sampling.batch_size is not None:
            attributes["sampler"] = DividedSampler(
                sampling.sampler if sampling.distributed is None else sampling.distributed,
                # The loader makes batches of its full size from these, so no step can be shortened.
                lambda: itertools.chain.from_iterable(steps(dataclasses.replace(share, can_shorten=False))),
                lambda: -(-len(sampling) // share.count),
            )
        return attributes

    def exchanged_order(self, epoch: int) -> Iterator[Any]:
        if self.is_repeating and self._last_order is not None and self._last_order[0] == epoch:
            return iter(self._last_order[1])
        if self.communicator is None:
            raise UsageError("A copy of this loader cannot reach the other ranks. Set up the plain loader again.")
        order = exchanged(self.sampling, self.communicator, self.exchanging_shard, epoch)
        self._last_order = (epoch, order) if isinstance(order, list) else None
        return iter(order)

    def begin(self, position: Position, select: Select | None = None) -> Epoch:
        return IndexEpoch(self, position, select)


def subsets_in(dataset: Any, most: int | None = None) -> int:
    """A checksum of the indices of the `Subset`s in torch's wrappers of datasets, or of up to `most` of each."""
    if isinstance(dataset, data.Subset):
        indices = dataset.indices[:: len(dataset.indices) // most + 1 if most else 1]
        indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        return checksum_of_indices(indices, subsets_in(dataset.dataset, most))
    if isinstance(dataset, data.ConcatDataset):
        return checksum([found for part in dataset.datasets if (found := subsets_in(part, most))])
    return 0


def is_plain(dataset: Any) -> bool:
    """Whether loading a sample runs none of the user's code."""
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return type(dataset) in (data.TensorDataset, Tensor, list, tuple, range)


class IndexEpoch(Epoch):
    """Resumes by drawing the epoch's indices again, and loads nothing for those that are behind it."""

    feed: IndexFeed

    def __init__(self, feed: IndexFeed, position: Position, select: Select | None) -> None:
        super().__init__(feed, position)
        self._sampling, progress = feed.sampling, self.progress
        self._check_dataset()
        self._choose_order()
        self._draws = self._make_draws()
        self._isolation = Isolation(seed_quickly)
        # Whether what is loaded in this process needs random numbers of its own.
        may_draw = not (is_plain(self.loader.dataset) and self.loader.collate_fn in _PLAIN_COLLATES)
        self._isolates = may_draw and (feed.is_divided or feed.shard.has_model_parallel_peers)
        self._generators: list[Generator[Any, None, None]] = []
        self._outer: PassedOn | None = None
        self._offered: DividedSampler | None = None
        if progress.is_opaque:
            if self.earlier_layout is not None:
                raise self.cannot_resume(f"Only {type(self.loader).__name__}'s own state was saved")
            progress.block_size, progress.draws = 1, None
            self._batches = OwnBatches(self, LoaderSource(self, {}), Draws(), Share(1, 0, None))
        elif (feed.has_own_iter or feed.has_own_iterator) and not libraries.is_library_iterator(self.loader):
            self._batches = self._outer = self._through_subclass()
        else:
            if progress.ahead and self._is_cut_differently():
                raise self.cannot_resume("With in_order=False some batches had overtaken others")
            self._batches = self._plain_pass(select)

    def _is_cut_differently(self) -> bool:
        saved, now = self.earlier_layout, self.progress.layout
        return saved is not None and (saved.shards, saved.batch_size) != (now.shards, now.batch_size)

    def _check_dataset(self) -> None:
        saved, self.progress.subsets = self.progress.subsets, subsets_in(self.loader.dataset, _SUBSET_SAMPLE)
        if saved not in (None, self.progress.subsets):
            raise UsageError(
                "The loader's dataset is a Subset of other samples than before the checkpoint, so the samples that are "
                f"left of the epoch are not known. Give `random_split` a generator with a fixed seed. {SKIP_THE_REST}"
            )

    def _choose_order(self) -> None:
        feed, progress, sampling = self.feed, self.progress, self._sampling
        if progress.is_permuted is None:
            progress.is_permuted = sampling.distributed is not None or (feed.is_for_windows and sampling.is_default)
        # With a sampler of another kind than the saved one, the checksum decides.
        progress.is_permuted &= sampling.distributed is not None or sampling.is_default
        if progress.is_permuted and progress.permutation is None:
            sampler = sampling.distributed
            progress.permutation = (
                sampling.shuffle_seed + self.position.epoch if sampler is None else sampler.seed + sampler.epoch
            )
        if progress.eager_calls is None:
            # torch's iterator calls `iter` a second time when it has started its workers.
            starts_workers = self.loader.num_workers > 0 and not (feed.keeps_workers and self.position.seed is not None)
            progress.eager_calls = (feed.division == "whole" and sampling.draws_in_iter) * (1 + starts_workers)
        if progress.is_seeded is None:
            progress.is_seeded = feed.division != "whole" and feed.common_seed is not None

    def _make_draws(self) -> Draws:
        feed, progress = self.feed, self.progress
        if progress.is_permuted:
            return Draws()
        if progress.seed is None and progress.is_seeded:
            shard = () if feed.draws_in_common else (feed.shard.index,)
            progress.seed = derive_seed("order", feed.common_seed, self.position.epoch, *shard)
        elif progress.seed is None:
            progress.seed = derive_seed("order", loop_randomness.next_seed(), self.position.epoch)
        if progress.is_seeded:
            return SeededDraws(progress.seed)
        candidates = ["torch"] if self._sampling.is_predictable else GENERATORS
        return RecordedDraws(progress.seed, candidates, progress.draws, is_shared=feed.is_divided)

    def rewind(self, restores: bool = True) -> None:
        super().rewind(restores)
        if restores and hasattr(self, "_draws"):
            self._draws = self._make_draws()

    def progress_to_save(self) -> Progress:
        progress = super().progress_to_save()
        progress.draws = self._draws.state_dict()
        return progress

    def close(self) -> None:
        super().close()
        self._outer = None
        # An iterator that outlasts the loop would keep it alive through these.
        for generator in self._generators:
            # A subclass's thread may be running it.
            with contextlib.suppress(ValueError):
                generator.close()
        self._generators = []
        if self._offered is self.feed.index_sampler.current:
            self.feed.index_sampler.current = None
        self._offered = None

    # One pass through the sampler

    def _open_order(self, place: Place, for_iterator: bool = True) -> tuple[Reader, int | Tensor]:
        """Also makes the draws of a new iterator, in torch's order, and returns the origin of its generator."""
        progress, position, draws = self.progress, self.position, self._draws
        self.passes += 1
        source = SamplerSource(
            self._sampling, self._iterate, self._sampling.is_predictable or bool(progress.is_permuted)
        )
        seed: tuple[int | None, Tensor | None] = None, None

        def begin() -> None:
            nonlocal seed
            if progress.eager_calls:
                source.begin()
            if not (for_iterator or self.feed.is_divided):
                return
            if self.passes == 1:
                self.draw_first_seed(is_recorded=bool(progress.eager_calls))
            is_first = self.passes == 1 or self.feed.keeps_workers
            seed = (position.seed, position.seed_source) if is_first else self.draw_seed()

        if progress.eager_calls or (self.passes > 1 and not self.feed.keeps_workers):
            draws.call(begin)
        else:
            begin()
        if progress.eager_calls == 2 and for_iterator and (self.passes == 1 or not self.feed.keeps_workers):
            draws.call(source.begin)
        assert progress.block_size is not None
        reader = Reader(source, draws, progress.block_size, place._replace(start=None))
        self._resume(reader, source, place)
        return reader, self.worker_generator(*seed, self.feed.shard.index)

    def _resume(self, reader: Reader, source: SamplerSource, place: Place) -> None:
        old, self.progress.old_checksum = self.progress.old_checksum, None
        source.old_checksum = (old[0], 0) if old and place.items else None
        reader.resume()
        # In a short last step, that version had padded the indices.
        if source.old_checksum not in (None, old) and not reader.has_ended:
            raise reader.does_not_repeat()
        source.old_checksum = None

    def _iterate(self) -> Iterator[Any]:
        if self.progress.is_permuted:
            assert self.progress.permutation is not None
            return self._sampling.permuted(self.progress.permutation)
        if self._sampling.exchange is not None:
            return self.feed.exchanged_order(self.position.epoch)
        return self._sampling.iterate()

    def _cuts(self, reader: Reader, number: int) -> Iterator[Cut]:
        """This rank's steps after step `number`."""
        share, is_batched, delivered = self.share, self._sampling.is_batched, set(self.progress.ahead)
        while size := share.next_step_size(reader.peek):
            items, real_shards = share.deal(reader.take(size))
            number += 1
            if number not in delivered:
                index = items[0] if share.batch_size is None else items
                mark = 0 if self._outer is None else checksum_of_indices(items)
                step = Step(len(index) if is_batched else None, real_shards, mark, reader.checksum)
                yield Cut(number, index, step, reader.place())

    def _indices(self, cuts: Iterator[Cut], report: _Report, as_requests: bool) -> Iterator[Any]:
        """What torch's iterator or the loader's own code gets for those steps."""
        self._generators.append(generator := self._request(cuts, report, as_requests, self._pass_seed()))
        return generator

    def _request(
        self, cuts: Iterator[Cut], report: _Report, as_requests: bool, seed: int
    ) -> Generator[Any, None, None]:
        """This is no closure, since from Python 3.13 a closed generator still holds its function."""
        # Each persistent worker needs the epoch once, and the first requests go to each in turn.
        untold = self.loader.num_workers if self.feed.keeps_workers else 0
        for count, cut in enumerate(cuts):
            report(cut)
            epochs = self.told if count < untold else None
            yield BatchRequest(cut.indices, cut.number, seed, epochs) if as_requests else cut.indices

    def pass_over(self, cut: Cut) -> None:
        """Count a step that `select` has left out as taken."""
        assert isinstance(self._batches, _Pass)
        self._batches.number, self._batches.place = cut.number, cut.place
        self.progress.batches, self.step = cut.number, cut.step

    def _make_isolation(self) -> Isolation:
        """It takes the number of a batch for a seed."""
        seed = self._pass_seed()
        if self.feed.is_for_windows:
            # As in a worker, so that not even their number matters.
            return Isolation(lambda number: seed_cpu(derive_seed(seed, number)))
        return Isolation(lambda number: seed_quickly(seed + number))

    def _pass_seed(self) -> int:
        return self.own_seed() if self.passes < 2 else derive_seed(self.own_seed(), self.passes)

    def _offer(self, indices: Iterator[Any]) -> None:
        """Make them what the loader's iterator gets when it next starts."""
        share, sampling = self.share, self._sampling
        self._offered = DividedSampler(None, lambda: indices, lambda: share.count_steps(len(sampling)))
        self.feed.index_sampler.current = self._offered

    def _new_iterator(self, origin: int | Tensor, indices: Iterator[Any], **attributes: Any) -> Any:
        self._offer(indices)
        attributes["batch_sampler" if self._sampling.is_batched else "sampler"] = self.feed.index_sampler
        if not getattr(self.loader, "in_order", True):
            attributes.setdefault("in_order", True)
        return self.torch_iterator(origin, attributes)

    def _plain_pass(self, select: Select | None) -> "_Pass":
        progress, loader = self.progress, self.loader
        # Ranks that divide an order must have come equally far in it.
        overtakes = not getattr(loader, "in_order", True) and loader.num_workers > 0 and not self.feed.has_own_iter
        overtakes &= not (self.feed.is_divided or self.feed.shard.has_model_parallel_peers)
        place = progress.places[0] if progress.places else Place()
        reader, origin = self._open_order(place)
        batches = _Pass(place, progress.batches - len(progress.ahead), progress.ahead, overtakes)
        cuts = self._cuts(reader, batches.number)
        indices = self._indices(select(cuts) if select else cuts, batches.pending.append, loader.num_workers > 0)
        attributes = {"in_order": False, "collate_fn": Numbering(loader.collate_fn)} if overtakes else {}
        if self.feed.has_own_iter:
            # torchdata may make several iterators, or reuse one. None of them takes an index before the last.
            self._offer(indices)
            with ReplacedAttributes(loader, self.factory_attributes(lambda: self._new_iterator(origin, indices))):
                batches.iterator = iter(loader)
        else:
            batches.iterator = self._new_iterator(origin, indices, **attributes)
            batches.fetch = next if loader.num_workers else torch_compat.next_in_process
        if self._isolates and not loader.num_workers:
            batches.isolation = self._make_isolation()
        return batches

    # A loader with its own `__iter__`

    def _through_subclass(self) -> PassedOn:
        progress, kind = self.progress, type(self.loader)
        if self._is_cut_differently():
            start = progress.outer and progress.outer.start
            if not progress.is_one_to_one or kind.__len__ is not DataLoader.__len__ or not progress.places:
                raise self.cannot_resume(f"{kind.__name__} does not pass on its batches one by one")
            if self.feed.uses_own_state and start is None:
                raise self.cannot_resume(f"The state of {kind.__name__} counts in batches")
            # Its run cannot be repeated in other batches, so it starts again on the rest of the order.
            progress.skipped, progress.skipped_batches = progress.places[0], progress.batches
            progress.outer, progress.outer_random = Place(start=start), {}
        attributes = self.factory_attributes(self._inner_iterator)
        if self.feed.division != "whole" or not self.feed.has_own_iterator:
            attributes |= self.feed.divided_samplers(self._inner_indices)
        return PassedOn(self, attributes, self._isolation.end)

    def _inner_pass(self, for_iterator: bool = True) -> tuple[Reader, int | Tensor, int]:
        progress = self.progress
        is_skipping = self.passes == 0 and progress.skipped is not None
        place = progress.skipped if is_skipping and progress.skipped else Place()
        return *self._open_order(place, for_iterator), progress.skipped_batches * is_skipping

    def _inner_indices(self, share: Share) -> Iterator[Any]:
        """For a loader that fetches by itself."""
        reader, _, number = self._inner_pass(for_iterator=False)
        self.share = share
        return self._indices(self._cuts(reader, number), self._taking(), as_requests=False)

    def _taking(self) -> _Report:
        outer, seed = self._outer, self._pass_seed()
        assert outer is not None

        def take(cut: Cut) -> None:
            if self._isolates:
                self._isolation.seed(seed + cut.number)
            else:
                outer.before_loading()
            outer.take(cut.step, cut.place)

        return take

    def _inner_iterator(self) -> Any:
        """What `super().__iter__()` returns."""
        reader, origin, number = self._inner_pass()
        outer, workers = self._outer, self.loader.num_workers
        assert outer is not None
        if self.feed.has_own_iterator:
            # An unknown iterator may fetch in threads, where nothing would unpickle a request.
            as_requests = workers > 0 and libraries.is_torchdata_loader(self.loader)
            return self._new_iterator(origin, self._indices(self._cuts(reader, number), self._taking(), as_requests))
        batches = _Pass(Place(), number, [], False)
        indices = self._indices(self._cuts(reader, number), batches.pending.append, workers > 0)
        batches.iterator = self._new_iterator(origin, indices)
        if self._isolates and not workers:
            batches.isolation = self._make_isolation()

        def fetch() -> Any:
            if not (workers or self._isolates):
                outer.before_loading()
            batch = next(batches)
            outer.take(batches.step, batches.place, batch)
            return batch

        return Watched(fetch, batches.iterator)


class _Pass:
    """The batches of torch's iterator, each with its step.

    `place` is after step `number`. `ahead` has the later steps that have been delivered, since batches may overtake.
    """

    iterator: Any

    def __init__(self, place: Place, number: int, ahead: list[int], overtakes: bool) -> None:
        self.place, self.number, self._ahead, self._overtakes = place, number, set(ahead), overtakes
        self.pending: collections.deque[Cut] = collections.deque()
        self.step = Step()
        self.fetch: Callable[[Any], Any] = next
        # Gives each batch random numbers of its own, as it would get in a worker.
        self.isolation: Isolation | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            if self.isolation is None:
                batch = self.fetch(self.iterator)
            else:
                batch = self.isolation.call(self.number + 1, self.fetch, self.iterator)
        except Exception:
            # torch's iterator goes on with the next batch after one that could not be loaded.
            if self.pending and not self._overtakes:
                self.number, _, _, self.place = self.pending.popleft()
            raise
        if not self._overtakes:
            self.number, _, self.step, self.place = self.pending.popleft()
            return batch
        number, batch = batch
        self.step = next(cut.step for cut in self.pending if cut.number == number)
        self._ahead.add(number)
        while self.pending and self.pending[0].number in self._ahead:
            self.number, _, _, self.place = self.pending.popleft()
        return batch

    def record(self, progress: Progress) -> None:
        progress.places, progress.ahead = [self.place], sorted(each for each in self._ahead if each > self.number)
        progress.batches = self.number + len(progress.ahead)
