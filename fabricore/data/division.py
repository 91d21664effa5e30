"""Deciding how a loader is divided, by comparing what the ranks' probes have found."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils import data

from fabricore._utils.stack import warn_once_for_job
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.data import libraries, probes
from fabricore.data.checksums import checksum_of_indices
from fabricore.data.indexed import IndexFeed, is_plain, subsets_in
from fabricore.data.order import merge, parts_of
from fabricore.data.overlap import overlap, same_samples_error
from fabricore.data.probes import Fields, StreamReport
from fabricore.data.stream import StreamFeed
from fabricore.errors import UsageError

T = TypeVar("T")

SETUP = Call(
    "setup_dataloaders",
    order_hint="Every rank sets up a loader that is to be divided. For one that only some ranks use, pass "
    "use_distributed_sampler=False.",
)
_COMPARED_INDICES = 1 << 14  # Samplers that agree on so many first indices of two epochs are taken to agree on all.
_COMPARED_SAMPLES = 32
_COMPARED_PLAIN_SAMPLES = 1024  # Of a list or tensor, whose samples cost nothing to load.
_LONGEST_ORDER = 1 << 20  # So much is compared of a sampler over a dataset without a length.
_IF_OWN = "If each rank is meant to have its own, pass use_distributed_sampler=False to `setup_dataloaders`."

# What samplers that divide by rank call the number of ranks and the rank, less any leading underscores.
_COUNT_NAMES = ("num_replicas", "world_size", "num_processes", "num_shards", "num_ranks", "data_parallel_size")
_INDEX_NAMES = ("rank", "global_rank", "process_index", "shard_id", "shard_index", "data_parallel_rank")


def _by_shard(communicator: Communicator, shard: int, report: T) -> list[T]:
    """The report of each shard's first rank."""
    reports = dict(reversed(communicator.all_gather_object(SETUP, (shard, report))))
    return [reports[index] for index in sorted(reports)]


# Map-style datasets


class _SamplerReport(NamedTuple):
    # Whether it holds this rank's place among the shards, as those of torch, timm and detectron2 do.
    names_this_shard: bool
    length: int | None
    # Of its first items. `None` for an order that fabricore makes itself.
    checksum: int | None
    first_indices: list[Any]


def divide_indices(feed: IndexFeed, communicator: Communicator, seed: int, generators: Any) -> None:
    """`generators` are the states of those of rank 0's sampler."""
    sampling, size = feed.sampling, _length_of(feed.loader.dataset)
    reports = _by_shard(communicator, feed.shard.index, _examine_sampler(feed, seed, generators))
    difference = _compare_datasets(feed, communicator, reports[0].first_indices, seed)
    if len({report.checksum is None for report in reports}) > 1:
        raise UsageError(f"The ranks' loaders have different kinds of sampler, so they cannot be divided. {_IF_OWN}")
    # With one sample, shards are all padding.
    is_named = all(report.names_this_shard for report in reports) and size != 1
    is_same = len({(report.length, report.checksum) for report in reports}) == 1
    feed.division = "shared"
    if sampling.distributed is None and is_same:
        # A sampler that knows its rank, and still gives the same order, counts on other random numbers on each rank.
        feed.division, feed.draws_in_common = ("own", False) if is_named else ("shared", True)
        feed.compares_orders = not is_named
    elif sampling.distributed is None:
        _compare_whole_orders(feed, communicator, seed, generators, size, is_named, difference is None)
    is_torchs = any(isinstance(part, data.DistributedSampler) for part in parts_of(sampling.sampler))
    if difference is not None and (feed.division == "shared" or is_torchs):
        raise UsageError(
            f"This loader's dataset is not the same on all ranks: {difference}. Dividing it would lose samples, or mix "
            "up a split into training and validation data. Build it alike on all ranks: seed with the same number "
            f"before `random_split` or shuffling, and sort lists of files. {_IF_OWN}"
        )


def says_it_pads(feed: IndexFeed) -> bool:
    """Whether a sampler that is built like torch's `DistributedSampler` makes more indices than there are samples."""
    size = _length_of(feed.loader.dataset)
    totals = [_number_called(part, ("total_size",)) or 0 for part in parts_of(feed.sampling.sampler)]
    return size is not None and feed.sampling.distributed is None and max(totals) > size


def remove_padding(feed: IndexFeed, communicator: Communicator, seed: int, generators: Any) -> None:
    """For a loader that the user divides. Anything else that `divide_indices` would find is theirs to decide."""
    division = feed.division
    with contextlib.suppress(UsageError):
        divide_indices(feed, communicator, seed, generators)
    if feed.sampling.exchange != "merge":
        feed.division, feed.sampling.exchange, feed.compares_orders = division, None, False


def _number_called(sampler: Any, names: tuple[str, ...]) -> int | None:
    attributes = getattr(sampler, "__dict__", {}).items()
    return next((value for name, value in attributes if name.lstrip("_") in names and type(value) is int), None)


def _indices_in(items: list[Any], feed: IndexFeed) -> list[Any]:
    return [index for batch in items for index in batch] if feed.sampling.gives_batches else items


def _count_compared(feed: IndexFeed) -> int:
    return _COMPARED_PLAIN_SAMPLES if is_plain(feed.loader.dataset) else _COMPARED_SAMPLES


def _examine_sampler(feed: IndexFeed, seed: int, generators: Any) -> _SamplerReport:
    sampling, shard = feed.sampling, feed.shard
    if sampling.distributed is not None:
        size, count = len(sampling.distributed.dataset), _count_compared(feed)
        # From both ends inwards, in case there is time for only a few.
        spread = sorted({(size - 1) * number // (count - 1) for number in range(count)}) if size else []
        return _SamplerReport(False, None, None, [*spread[:1], *spread[:0:-1]])
    places = [(_number_called(p, _COUNT_NAMES), _number_called(p, _INDEX_NAMES)) for p in parts_of(sampling.sampler)]
    items = probes.probe_sampler(sampling, feed.loader.dataset, seed, generators, _COMPARED_INDICES, epochs=2)
    indices = _indices_in(items, feed)
    return _SamplerReport(
        (shard.count, shard.index) in places,
        _length_of(sampling.sampler),
        checksum_of_indices(items),
        indices[:: len(indices) // _count_compared(feed) + 1],
    )


def _length_of(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return None


def _compare_datasets(feed: IndexFeed, communicator: Communicator, indices: list[Any], seed: int) -> str | None:
    """How the ranks' datasets differ, if they do."""
    dataset = feed.loader.dataset
    report = _length_of(dataset), subsets_in(dataset), probes.probe_dataset(feed.loader, indices, seed)
    lengths, subsets, samples = zip(*_by_shard(communicator, feed.shard.index, report), strict=True)
    if len(set(lengths)) > 1:
        return f"its lengths are {list(lengths)}"
    if len(set(subsets)) > 1:
        return "it is a Subset of other samples on each"
    noisy = {field for each in samples for first, second in each for field in _differing_fields(first, second)}
    for index, loaded in zip(indices, zip(*samples, strict=False), strict=False):
        firsts = [first for first, _ in loaded if first]
        if any(_differing_fields(firsts[0], other) - noisy for other in firsts):
            return f"sample {index!r} differs"
    return None


def _differing_fields(first: Fields, second: Fields) -> set[int]:
    return {field for field, (a, b) in enumerate(itertools.zip_longest(first, second)) if a != b}


def _compare_whole_orders(
    feed: IndexFeed,
    communicator: Communicator,
    seed: int,
    generators: Any,
    size: int | None,
    is_named: bool,
    is_same_dataset: bool,
) -> None:
    """For samplers that differ by rank. They give shards of one order, padded or not, or each an order of its own."""
    sampling, most = feed.sampling, _LONGEST_ORDER if size is None else size + 1
    items = probes.probe_sampler(sampling, feed.loader.dataset, seed, generators, most)
    numbers = np.array(probes.numbers_of(_indices_in(items, feed)), dtype=np.int64)
    sizes = [len(batch) for batch in items] if sampling.gives_batches else None
    reports = communicator.gather_object(SETUP, (feed.shard.index, (numbers, sizes)), root=0)
    verdict = None
    if reports is not None:
        by_shard = dict(reversed(reports))
        verdict = _judge_orders([by_shard[index] for index in sorted(by_shard)], size, most, sampling.batch_size or 1)
    kind, length = communicator.broadcast_object(SETUP, verdict, root=0)
    if kind == "padded" and is_same_dataset:
        sampling.exchange, sampling.merged_length = "merge", length
    elif kind in ("disjoint", "padded") or is_named:
        feed.division = "own"
    elif kind == "alike":
        sampling.exchange = "follow"
    elif is_same_dataset:
        raise UsageError(
            f"This loader's {type(sampling.sampler).__name__} gives each rank another number of samples, some of them "
            f"the same, so it is not known what an epoch is. Give it the same seed on all ranks. {_IF_OWN}"
        )


def _judge_orders(orders: Sequence[tuple[Any, Any]], size: int | None, most: int, batch_size: int) -> tuple[str, int]:
    """What the shards' orders are to each other, and for padded ones the number of items without the padding."""
    indices = [numbers for numbers, _ in orders]
    distinct = [np.unique(each) for each in indices]
    together, total = len(np.unique(np.concatenate(distinct))), sum(map(len, indices))
    is_endless = any(len(each) >= most for each in indices)
    repeats = total - together
    # Padding fills up to one batch on each rank, and leaves no rank with all samples.
    largest = max([batch_size, *(max(sizes, default=1) for _, sizes in orders if sizes is not None)])
    is_padding = 0 < repeats < len(orders) * largest and together >= (size or 0) and not is_endless
    if is_padding and min(map(len, distinct)) < together:
        if orders[0][1] is None:
            return "padded", together
        batches = [np.split(numbers, np.cumsum(sizes)[:-1]) for numbers, sizes in orders]
        return "padded", len(merge(batches, has_batches=True))
    if together == sum(map(len, distinct)):
        return "disjoint", 0
    is_as_long = len({len(each) for each in indices}) == 1 or is_endless
    return "alike" if is_as_long or all(len(each) == together for each in distinct) else "unknown", 0


# Streams


def divide_stream(feed: StreamFeed, communicator: Communicator, seed: int, is_asked: bool) -> None:
    """`is_asked` is `shard_iterable`: the user says that all ranks read the same stream."""
    name, dataset = type(feed.loader.dataset).__name__, feed.loader.dataset
    # Samples that were read here can be handed to the first epoch, unless a worker or the loader's own iterator reads.
    would_lose = probes.is_one_shot(feed.loader) and (feed.needs_own_iterator or feed.loader.num_workers > 0)
    if libraries.stream_divides_itself(dataset):
        feed.division, feed.opens_in_common = "own", True
    elif would_lose and not is_asked:
        raise _cannot_tell(name, "holds a queue or an open file, and trying it would lose samples")
    elif would_lose:
        feed.division = "shared"
    else:
        _compare_streams(feed, communicator, seed, is_asked)
    if is_asked and feed.division == "own":
        warn_once_for_job(
            communicator.global_rank,
            f"This {name} gives each rank its own samples, so it is not divided again. Leave out shard_iterable=True.",
        )


def _cannot_tell(name: str, cause: str) -> UsageError:
    return UsageError(
        f"This loader's {name} {cause}, so it is not known whether all ranks read the same stream. If they do, pass "
        f"shard_iterable=True to `setup_dataloaders`. {_IF_OWN}"
    )


def _compare_streams(feed: StreamFeed, communicator: Communicator, seed: int, is_asked: bool) -> None:
    def probe() -> list[list[StreamReport]]:
        return _by_shard(communicator, feed.shard.index, probes.probe_stream(feed, seed))

    reports = probe()
    if _fields_that_differ(reports) and feed.loader.num_workers and feed.loader.worker_init_fn is not None:
        # It may differ only because `worker_init_fn` seeds by rank.
        feed.keeps_users_seeds = False
        if not _fields_that_differ(with_common_seeds := probe()):
            reports = with_common_seeds
        else:
            feed.keeps_users_seeds = True
    orders = [[sample for report in shard for sample in report.samples] for shard in reports]
    differing = _fields_that_differ(reports)
    if not any(orders):
        feed.division, feed.was_empty = ("shared", False) if is_asked else ("own", True)
        return
    if not differing:
        feed.division, feed.compares_orders = "shared", not is_asked
        return
    # A stream may pad its shards with a sample or two. Of a stream that short, having all in common is enough.
    if any(overlap(orders[0], other, min(2, max(len(orders[0]), len(other), 1) - 1)) for other in orders[1:]):
        raise same_samples_error(feed.loader.dataset)
    # A field that is the same on all ranks, such as a label, may belong to the same samples with other augmentation.
    columns = itertools.zip_longest(*orders[0])
    has_common_field = any(len(set(column)) > 1 for field, column in enumerate(columns) if field not in differing)
    if (is_asked or has_common_field) and not any(
        _by_shard(communicator, feed.shard.index, probes.is_one_shot(feed.loader))
    ):
        again = probe()
        noisy = set().union(
            *(_fields_that_differ([first, second]) for first, second in zip(reports, again, strict=True))
        )
        if differing <= noisy and (is_asked or len(noisy) < max(map(len, orders[0]))):
            feed.division = "shared"
            return
    feed.division, feed.compares_samples = "own", True
    feed.opens_in_common = any(report.draws_an_order for shard in reports for report in shard)


def _fields_that_differ(reports: Sequence[list[StreamReport]]) -> set[int]:
    """Between the shards, as far as all have read. The field -1 stands for the number of samples."""
    fields = set() if len({len(shard) for shard in reports}) == 1 else {-1}
    for lanes in zip(*reports, strict=False):
        longest = max(len(lane.samples) for lane in lanes)
        if any(lane.has_ended and len(lane.samples) < longest for lane in lanes):
            fields.add(-1)
        for first, *others in zip(*(lane.samples for lane in lanes), strict=False):
            fields.update(*(_differing_fields(first, other) for other in others))
    return fields
