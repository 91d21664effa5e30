"""Seeded property tests over generated loaders. The reference is always the plain loader, or the unbroken run.

FABRICORE_TEST_CASES multiplies the number of cases.
"""

import dataclasses
import io
import itertools
import os
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from fabricore.errors import UsageError
from support import cpu_fabric

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")
SCALE = int(os.environ.get("FABRICORE_TEST_CASES", "1"))


def noise():
    return (random.random() + np.random.rand() + torch.rand(()).item()) / 4


# Datasets. Each sample is its number, plus a fraction from the global generators if the dataset is noisy.


class Numbers(data.Dataset):
    def __init__(self, size, is_noisy):
        self.size, self.is_noisy = size, is_noisy

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + noise() if self.is_noisy else float(index)


class Batched(Numbers):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Stream(data.IterableDataset):
    def __init__(self, size, is_noisy):
        self.samples = Numbers(size, is_noisy)

    def mine(self):
        """Uneven among the workers."""
        info, indices = data.get_worker_info(), range(len(self.samples))
        return [index for index in indices if info is None or (index % 3 > 0) % info.num_workers == info.id]

    def __iter__(self):
        return (self.samples[index] for index in self.mine())


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples)


class ShuffledAtOnce(Stream):
    def __iter__(self):
        mine = self.mine()
        return (self.samples[index] for index in random.sample(mine, len(mine)))


class ShuffledLazily(Stream):
    def __iter__(self):
        left = self.mine()
        while left:
            yield self.samples[left.pop(np.random.randint(len(left)))]


class OwnIterator(Stream):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == len(self.mine()):
            raise StopIteration
        self.place += 1
        return self.samples[self.mine()[self.place - 1]]


class OwnIteratorWithState(OwnIterator):
    place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class RewindsAtItsEnd(Stream):
    place = 0
    state_dict, load_state_dict = OwnIteratorWithState.state_dict, OwnIteratorWithState.load_state_dict

    def __iter__(self):
        for index in self.mine()[self.place :]:
            self.place += 1
            yield self.samples[index]
        self.place = 0


class Buffered(Stream):
    """Its state is how far it has read, and leaves out its shuffle buffer."""

    start = place = 0
    state_dict = OwnIteratorWithState.state_dict

    def load_state_dict(self, state):
        self.start = state["place"]

    def __iter__(self):
        self.place, self.start, buffer = self.start, 0, []
        for index in self.mine()[self.place :]:
            self.place += 1
            buffer.append(index)
            if len(buffer) == 4:
                yield self.samples[buffer.pop(self.place % 3)]
        yield from (self.samples[index] for index in buffer)


class DividedByInit(Stream):
    start, step = 0, 1

    def mine(self):
        return list(range(self.start, len(self.samples), self.step))


def divide_among_workers(worker):
    info = data.get_worker_info()
    if isinstance(info.dataset, DividedByInit):
        info.dataset.start, info.dataset.step = worker, info.num_workers


MAP_STYLE = [Numbers, Batched]
STREAMS = [Stream, SizedStream, ShuffledAtOnce, ShuffledLazily, OwnIterator, OwnIteratorWithState, RewindsAtItsEnd]
STREAMS += [Buffered, DividedByInit]


# Samplers


class LazyShuffle(data.Sampler):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        left = list(range(self.size))
        while left:
            yield left.pop(random.randrange(len(left)))


class OwnGenerator(LazyShuffle):
    def __init__(self, size):
        self.size, self.generator = size, np.random.default_rng(3)

    def __iter__(self):
        return iter(self.generator.permutation(self.size).tolist())


class Padding(data.DistributedSampler):
    """It puts its padding first."""

    def __iter__(self):
        return reversed(list(super().__iter__()))


class SeededByRank(LazyShuffle):
    def __iter__(self):
        return iter(np.random.default_rng(place()["rank"]).permutation(self.size).tolist())


def place():
    is_rank = torch.distributed.is_initialized()
    size, rank = (torch.distributed.get_world_size(), torch.distributed.get_rank()) if is_rank else (1, 0)
    return {"num_replicas": size, "rank": rank}


class Ragged(data.Sampler):
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = iter(self.sampler)
        for size in itertools.cycle([2, 1, 3]):
            if not (batch := list(itertools.islice(indices, size))):
                return
            yield batch


SAMPLING = {
    "in order": lambda size, batch: {"batch_size": batch},
    "shuffled": lambda size, batch: {"batch_size": batch, "shuffle": True},
    "generator": lambda size, batch: {"batch_size": batch, "shuffle": True, "generator": torch.Generator()},
    "list": lambda size, batch: {"batch_size": batch, "sampler": list(range(size))[::-1]},
    "subset": lambda size, batch: {"batch_size": batch, "sampler": data.SubsetRandomSampler(range(size))},
    "lazy": lambda size, batch: {"batch_size": batch, "sampler": LazyShuffle(size)},
    "own generator": lambda size, batch: {"batch_size": batch, "sampler": OwnGenerator(size)},
    "by rank": lambda size, batch: {"batch_size": batch, "sampler": SeededByRank(size)},
    "distributed": lambda size, batch: {
        "batch_size": batch,
        "sampler": data.DistributedSampler(range(size), **place()),
    },
    "padding": lambda size, batch: {"batch_size": batch, "sampler": Padding(range(size), **place())},
    "ragged": lambda size, batch: {"batch_sampler": Ragged(LazyShuffle(size))},
}


# Subclasses of DataLoader


class Doubling(DataLoader):
    def __iter__(self):
        return (batch * 2 / 2 for batch in super().__iter__())


class ReadingAhead(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        ahead = next(batches, None)
        while ahead is not None:
            batch, ahead = ahead, next(batches, None)
            yield batch


class Twice(DataLoader):
    def __len__(self):
        return 2 * super().__len__()

    def __iter__(self):
        yield from super().__iter__()
        yield from super().__iter__()


class Skipping(DataLoader):
    """Resumes itself."""

    done = resume_at = 0

    def __iter__(self):
        self.done, self.resume_at = self.resume_at, 0
        for batch in itertools.islice(super().__iter__(), self.done, None):
            self.done += 1
            yield batch
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = self.resume_at = state["done"]


class Counting(DataLoader):
    """Each sample shows how many batches came before it in the loop."""

    def __iter__(self):
        for number, batch in enumerate(super().__iter__()):
            yield torch.as_tensor(batch, dtype=torch.float64) + number / 1000


class FetchingItself(DataLoader):
    def __iter__(self):
        for indices in self.batch_sampler:
            yield self.collate_fn([self.dataset[index] for index in indices])


@dataclasses.dataclass
class Case:
    dataset: type
    size: int
    is_noisy: bool
    sampling: str
    batch_size: int | None
    kind: type
    workers: int
    persistent: bool
    replay: bool

    @classmethod
    def generate(cls, seed):
        draw = random.Random(seed)
        is_stream, workers = draw.random() < 0.5, draw.choice([0] * 7 + [1, 2, 2])
        kinds = [DataLoader, DataLoader, Doubling, ReadingAhead, Twice, Skipping, Counting, StatefulDataLoader]
        kind = draw.choice(kinds if is_stream else [*kinds, FetchingItself])
        return cls(
            dataset=draw.choice(STREAMS if is_stream else MAP_STYLE),
            size=draw.randint(1, 13),
            is_noisy=draw.random() < 0.5,
            sampling="in order" if is_stream else draw.choice(list(SAMPLING)),
            batch_size=draw.choice([1, 2, 3, 4] if kind is FetchingItself else [None, 1, 2, 3, 4]),
            kind=kind,
            workers=workers,
            persistent=workers > 0 and draw.random() < 0.5,
            replay=draw.random() < 0.2,
        )

    @property
    def is_stream(self):
        return self.dataset in STREAMS

    def make(self):
        return self.kind(
            self.dataset(self.size, self.is_noisy),
            **SAMPLING[self.sampling](self.size, self.batch_size),
            num_workers=self.workers,
            persistent_workers=self.persistent,
            worker_init_fn=divide_among_workers,
        )

    def set_up(self, fabric):
        return fabric.setup_dataloaders(self.make(), replay=self.replay)


def cases(first, count):
    return map(Case.generate, range(first * 100_000, first * 100_000 + count * SCALE))


def rows(batch):
    return torch.as_tensor(batch, dtype=torch.float64).reshape(-1).tolist()


def length_of(loader):
    try:
        return len(loader)
    except TypeError:
        return None


def numbers(batches):
    return [int(sample) for batch in batches for sample in batch]


def all_samples(case):
    return sorted(list(range(case.size)) * (2 if case.kind is Twice else 1))


def on_ranks(devices, function, *args):
    """Forked ranks need not import torchdata again."""

    def run(fabric):
        warnings.filterwarnings("ignore", "This DataLoader will create|'set_vital'")
        return function(fabric, *args)

    return cpu_fabric(devices, "ddp_fork" if devices > 1 else "auto").launch(run)


def test_one_rank_gives_the_batches_of_plain_torch():
    fabric = cpu_fabric(1, "auto")
    for case in cases(1, 70):
        runs = []
        for make in (case.make, lambda case=case: case.set_up(fabric)):
            fabric.seed_everything(0)
            loader = make()
            epochs = []
            for epoch in range(2):
                if make == case.make and hasattr(loader.sampler, "set_epoch"):
                    loader.sampler.set_epoch(epoch)
                epochs.append([rows(batch) for batch in loader])
            runs.append((epochs, noise(), length_of(loader)))
        # The manual lists two departures. Workers get a seed for each batch of a map-style dataset, and so does a
        # sampler whose generator the dataset draws from between its own draws.
        if case.is_noisy and not case.is_stream and case.workers and case.kind is not FetchingItself:
            runs = [(list(map(numbers, epochs)), *rest) for epochs, *rest in runs]
        elif case.is_noisy and not case.is_stream and (case.sampling in ("lazy", "ragged") or case.kind is Twice):
            runs = [([sorted(numbers(epoch)) for epoch in epochs], length) for epochs, _, length in runs]
        assert runs[0] == runs[1], case


def gathered(fabric, loader):
    """Step by step: the rows of all ranks, and the numbers that each has drawn in the loop."""
    return ((fabric.gather_for_metrics(rows(batch)), torch.rand(2).tolist()) for batch in loader)


def check_epochs(fabric, case):
    """Returns the state after some steps of a third epoch, and the samples up to there."""
    fabric.seed_everything(0)
    loader = case.set_up(fabric)
    if fabric.is_global_zero and fabric.world_size > 1 and case.sampling not in ("by rank", "padding"):
        next(iter(loader))
    for epoch in range(2):
        steps, draws = zip(*gathered(fabric, loader), strict=True)
        assert (sorted(numbers(steps)), loader.epoch) == (all_samples(case), epoch + 1), case
        assert case.is_stream or length_of(loader) in (None, len(steps)), case
        fractions = [sample % 1 for step in steps for sample in step]
        assert not case.is_noisy or len(set(fractions)) == len(fractions), case
        draws, outside = zip(*fabric.all_gather_object((draws, noise())), strict=True)
        assert len({tuple(draw) for each in draws for draw in each}) == fabric.world_size * len(steps), case
        assert len(set(outside)) == 1, case
    done, steps = random.Random(case.size).randint(1, len(steps)), gathered(fabric, loader)
    seen = numbers(step for step, _ in itertools.islice(steps, done))
    assert loader.batches_done == done, case
    by_rank = {rank: state["by_rank"][rank] for rank, state in enumerate(fabric.all_gather_object(loader.state_dict()))}
    torch.save({"world_size": fabric.world_size, "by_rank": by_rank}, file := io.BytesIO())
    return file.getvalue(), seen


def may_refuse(case, changed, is_same_world):
    """Whether the samples that are left cannot be known."""
    is_same_cut = is_same_world and case.batch_size == changed.batch_size
    is_same_loader = (case.batch_size, case.workers) == (changed.batch_size, changed.workers)
    if case.kind is StatefulDataLoader:
        # The generators in torchdata's own persistent workers cannot be put back.
        draws = case.is_noisy or case.dataset in (ShuffledAtOnce, ShuffledLazily)
        if case.is_stream:
            return not is_same_loader or (case.persistent and draws)
    elif case.is_stream:
        return case.kind is not DataLoader and not (is_same_world and is_same_loader)
    return (case.kind is Twice and not is_same_cut) or (case.sampling == "padding" and not is_same_world)


def check_resume(fabric, case, state, seen, saved_world_size):
    draw = random.Random(case.size + fabric.world_size)
    changed = dataclasses.replace(case)
    if case.batch_size is not None and draw.random() < 0.4:
        changed.batch_size = draw.randint(1, 4)
    if case.workers and draw.random() < 0.4:
        changed.workers, changed.persistent = draw.choice([0, 1, 2]), False
    fabric.seed_everything(1)
    loader = changed.set_up(fabric)
    loader.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
    left, where = [], (case, changed, saved_world_size, fabric.world_size)
    try:
        for step, _ in gathered(fabric, loader):
            left += step
    except UsageError as error:
        assert not left and may_refuse(case, changed, saved_world_size == fabric.world_size), (where, error)
        loader.epoch += 1
    else:
        assert sorted(seen + numbers([left])) == all_samples(case), where
    assert loader.epoch == 3, where
    assert sorted(numbers(step for step, _ in gathered(fabric, loader))) == all_samples(case), where


@pytest.mark.timeout(120 * SCALE)
def test_each_sample_comes_once_on_any_number_of_ranks_and_across_a_change():
    def save(fabric):
        return [(case, *check_epochs(fabric, case), fabric.world_size) for case in cases(fabric.world_size, 8)]

    def resume(fabric, saved):
        for each in saved:
            check_resume(fabric, *each)

    saved = {devices: on_ranks(devices, save) for devices in (1, 2, 3, 4)}
    for devices in saved:
        on_ranks(devices, resume, [each for some in saved.values() for each in some[devices - 1 :: 4]])


def events(fabric, case, loop_draws, saved=None):
    """All that two epochs give, and a checkpoint after each batch and each epoch."""
    fabric.seed_everything(0 if saved is None else 1)
    loader, seen, checkpoints = case.set_up(fabric), [], []
    if saved is not None:
        state, generators, seen = torch.load(io.BytesIO(saved), weights_only=True)
        loader.load_state_dict(state)
        fabric.rng.load_state_dict(generators)

    def note(event):
        seen.append((event, noise() if loop_draws else None))
        torch.save((loader.state_dict(), fabric.rng.state_dict(), seen), file := io.BytesIO())
        checkpoints.append(file.getvalue())

    for _ in range(loader.epoch, 2):
        for number, batch in enumerate(loader, loader.batches_done):
            note((number, fabric.gather_for_metrics(rows(batch))))
        note("end of epoch")
    return seen, checkpoints


@pytest.mark.timeout(120 * SCALE)
@pytest.mark.parametrize("devices", [1, 2])
def test_a_resumed_run_is_the_unbroken_one(devices):
    def run(fabric):
        for number, case in enumerate(cases(4 + devices, 25)):
            draw, loop_draws = random.Random(number), number % 3 > 0
            unbroken, checkpoints = events(fabric, case, loop_draws)
            for _ in range(2):
                point = draw.randrange(len(checkpoints))
                try:
                    resumed, later = events(fabric, case, loop_draws, checkpoints[point])
                except UsageError as error:
                    assert may_refuse(case, case, True), (case, point, loop_draws, error)
                    break
                assert resumed == unbroken, (case, point, loop_draws)
                checkpoints = later or checkpoints

    on_ranks(devices, run)
