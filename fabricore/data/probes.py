"""What one rank finds out at set-up about its dataset, stream and sampler, so that the ranks can compare them.

All ranks try them with the same seeds in the global generators, which are then put back. A loader that has workers is
tried in workers, since its dataset may open files that must not be open when they start.
"""

import contextlib
import copy
import io
import itertools
import multiprocessing.queues
import queue
import socket
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader, Dataset

from fabricore._utils.rng import derive_seed, fork_rng, seed_cpu
from fabricore.data import libraries
from fabricore.data.checksums import checksum, checksums_of_fields
from fabricore.data.feed import generator_from
from fabricore.data.lanes import InWorker
from fabricore.data.order import Sampling, generators_of, own_copy, parts_of, remaining
from fabricore.data.randomness import GENERATORS, changed_since, get_states, seed_generators
from fabricore.data.set_epoch import has_set_epoch
from fabricore.data.stream import Opened, StreamFeed

_STREAM_SAMPLES = 256
_SLOW_SECONDS = 1.0  # After so long, a few samples will do.
_FEWEST_SAMPLES = 4
_MOST_WRAPPERS = 8  # Datasets may refer to each other.

# A checksum for each field of a sample.
Fields = tuple[int, ...]


def _until_slow(items: Iterable[Any]) -> Iterator[Any]:
    deadline = time.monotonic() + _SLOW_SECONDS
    for count, item in enumerate(items, 1):
        yield item
        if count >= _FEWEST_SAMPLES and time.monotonic() > deadline:
            return


@contextlib.contextmanager
def _without_trace() -> Iterator[None]:
    with fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _ask(probe: InWorker, loader: DataLoader[Any], workers: int, request: Any, seed: int) -> list[Any]:
    """Each worker's answer."""
    with _without_trace():
        if not workers:
            return [probe[request]]  # type: ignore[index]
        options = {"sampler": [request] * workers, "generator": generator_from(seed), "pin_memory": False}
        return list(probe.loader_like(loader, workers, **options))


# Map-style datasets


class _DatasetProbe(InWorker):
    def __getitem__(self, request: tuple[list[Any], int]) -> list[tuple[Fields, Fields]]:
        indices, seed = request
        self.dataset = _scratch_copy(self.dataset)
        return [(self._load(index, seed), self._load(index, seed)) for index in _until_slow(indices)]

    def _load(self, index: Any, seed: int) -> Fields:
        seed_cpu(seed)
        # The loop will show the error, if it comes to this sample.
        with contextlib.suppress(Exception):
            has_batches_only = type(self.dataset).__getitem__ is Dataset.__getitem__
            return checksums_of_fields(self.dataset.__getitems__([index]) if has_batches_only else self.dataset[index])
        return ()


def _scratch_copy(dataset: Any, depth: int = 0) -> Any:
    """A copy that shares the data, and keeps to itself what loading counts, caches or opens."""
    # A copy's `__del__` might close a file that both hold.
    if not hasattr(dataset, "__dict__") or hasattr(dataset, "__del__") or depth > _MOST_WRAPPERS:
        return dataset
    try:
        scratch = object.__new__(dataset.__class__)
    except TypeError:
        return dataset
    for name, value in vars(dataset).items():
        if isinstance(value, Dataset):
            value = _scratch_copy(value, depth + 1)
        elif type(value) in (list, dict, set):
            value = value.copy()
        vars(scratch)[name] = value
    # Slots are not among those attributes.
    return dataset if any(getattr(cls, "__slots__", None) for cls in type(dataset).__mro__) else scratch


def probe_dataset(loader: DataLoader[Any], indices: list[Any], seed: int) -> list[tuple[Fields, Fields]]:
    """Some of these samples, each loaded twice. A field that differs then has random numbers of its own in it."""
    samples: list[tuple[Fields, Fields]] = _ask(
        _DatasetProbe(loader), loader, min(loader.num_workers, 1), (indices, seed), seed
    )[0]
    return samples


# Streams


class StreamReport(NamedTuple):
    """The start of one order."""

    samples: list[Fields]
    has_ended: bool
    has_failed: bool
    draws: bool
    # Whether it draws more up to its first sample than for its second, as when it begins by shuffling its files.
    draws_an_order: bool


class _StreamProbe(InWorker):
    # Unless it runs in a worker: the samples, and the iterator that has the rest.
    opened: tuple[list[Any], Iterator[Any]]

    def __getitem__(self, request: tuple[int, bool, int]) -> StreamReport:
        seed, keeps_users_seeds, count = request
        seeded = [name for name in GENERATORS if not (keeps_users_seeds and name in self.seeded_by_user)]
        samples: list[Any] = []
        fields, firsts = [], []
        has_ended, has_failed, draws, iterator = False, False, False, iter(())
        seed_generators(seed := derive_seed(seed, self.worker), seeded)
        before, deadline = get_states(), time.monotonic() + _SLOW_SECONDS
        try:
            iterator = iter(self.dataset)
            while len(samples) < count and (len(samples) < _FEWEST_SAMPLES or time.monotonic() < deadline):
                samples.append(next(iterator))
                fields.append(checksums_of_fields(samples[-1]))
                if len(samples) <= 2:
                    # From the same seed, as many draws lead to the same state.
                    firsts.append(get_states(seeded))
                    draws |= bool(changed_since(before))
                    seed_generators(seed + len(samples) - 1, seeded)
                    before = get_states()
        except StopIteration:
            has_ended = True
        except Exception:
            has_failed = True
        self.opened = samples, iter(()) if has_ended else iterator
        draws |= bool(changed_since(before))
        return StreamReport(fields, has_ended, has_failed, draws, draws and firsts[:1] != firsts[1:])


def is_one_shot(loader: DataLoader[Any]) -> bool:
    """Whether the stream holds something that reading uses up. A worker uses up only its own copy of an iterator."""
    kinds: tuple[type, ...] = (io.IOBase, socket.socket, multiprocessing.queues.Queue)
    if not loader.num_workers:
        kinds += (Iterator, queue.Queue, queue.SimpleQueue)
    return any(isinstance(value, kinds) for value in getattr(loader.dataset, "__dict__", {}).values())


def probe_stream(feed: StreamFeed, seed: int) -> list[StreamReport]:
    """One report for each worker. What was read in this process is kept for the first epoch, where that can use it."""
    loader, probe = feed.loader, _StreamProbe(feed.loader)
    feed.drop_opened()
    groups = feed.epoch_groups()
    epochs = feed.epochs.tell(groups, 0, feed.epochs.state_dict(groups)["users"])
    start, was_one_shot = feed.source().start(), is_one_shot(loader)
    attributes = getattr(loader.dataset, "__dict__", {})
    before = dict(attributes)
    count = max(_STREAM_SAMPLES // max(loader.num_workers, 1), 4 * _FEWEST_SAMPLES)
    reports: list[StreamReport] = _ask(probe, loader, loader.num_workers, (seed, feed.keeps_users_seeds, count), seed)
    if not loader.num_workers:
        feed.opened = Opened(start, *probe.opened, before, dict(attributes), epochs)
        # Samples that had other random numbers than the epoch gives them could not be read again after a resume.
        is_unusable = reports[0].has_failed or not reports[0].samples or libraries.pads_itself(loader.dataset)
        if is_unusable or (reports[0].draws and not was_one_shot):
            feed.drop_opened()
    return reports


# Samplers


def probe_sampler(
    sampling: Sampling, dataset: Any, seed: int, generators: Any, most: int, epochs: int = 1
) -> list[Any]:
    """The sampler's first items of these epochs, with up to about `most` indices of each.

    It gets rank 0's seeds, and is not advanced.
    """
    original = sampling.sampler
    with _without_trace():
        seed_cpu(seed)
        if isinstance(original, Iterator) and iter(original) is original and not hasattr(original, "__len__"):
            # It cannot be copied, so what is taken from it is put back in front.
            items = _first_items(source := sampling.iterate(), sampling.gives_batches, most)
            sampling.substitute = itertools.chain(items, source)
            return items
        trial = original
        if not isinstance(original, list | tuple | range):
            attributes = [value for part in parts_of(original) for value in getattr(part, "__dict__", {}).values()]
            shared = [dataset, *(value for value in attributes if isinstance(value, Dataset | nn.Module))]
            # One that cannot be copied makes one more pass, on all ranks alike.
            with contextlib.suppress(Exception):
                trial = copy.deepcopy(original, {id(value): value for value in shared})
            generators_of(trial).set(generators)
        items = []
        for epoch in range(1 if trial is original else epochs):
            for part in filter(has_set_epoch, () if trial is original else parts_of(trial)):
                part.set_epoch(epoch)
            items += _first_items(iter(trial), sampling.gives_batches, most)
        return items


def _first_items(iterator: Iterator[Any], has_batches: bool, most: int) -> list[Any]:
    if not has_batches:
        return list(itertools.islice(remaining(iterator), most))
    batches = []
    for batch in map(own_copy, remaining(iterator)):
        batches.append(list(batch))
        if (most := most - max(len(batch), 1)) <= 0:
            break
    return batches


def numbers_of(indices: Iterable[Any]) -> list[int]:
    """A number for each index, which for most is the index itself."""
    plain = (index.tolist() if hasattr(index, "tolist") else index for index in indices)
    return [index if type(index) is int else checksum(index) for index in plain]
