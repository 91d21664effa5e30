"""Seeded property tests over generated loaders. The reference is always the plain loader, or the unbroken run.

FABRICORE_TEST_CASES multiplies the number of cases.
"""

import io
import itertools
import os
import random
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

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
STREAMS.append(DividedByInit)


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


class FetchingItself(DataLoader):
    def __iter__(self):
        for indices in self.batch_sampler:
            yield self.collate_fn([self.dataset[index] for index in indices])


@dataclass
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
        kinds = [DataLoader, DataLoader, Doubling, ReadingAhead, Twice, Skipping, StatefulDataLoader]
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
        return fabric.setup_dataloaders(self.make(), shard_iterable=True, replay=self.replay)


def cases(first, count):
    return map(Case.generate, range(first * 100_000, first * 100_000 + count * SCALE))


def rows(batch):
    return torch.as_tensor(batch, dtype=torch.float64).reshape(-1).tolist()


def length_of(loader):
    try:
        return len(loader)
    except TypeError:
        return None


def test_one_rank_gives_the_batches_of_plain_torch():
    fabric = cpu_fabric(1, "auto")
    for case in cases(1, 80):
        # Workers that load a map-style dataset are seeded for each batch, and a sampler is kept apart from a dataset
        # that draws from the same generator.
        case.is_noisy &= case.is_stream or not (
            case.workers or case.sampling in ("lazy", "ragged") or case.kind is Twice
        )
        runs = []
        for make in (case.make, lambda case=case: case.set_up(fabric)):
            fabric.seed_everything(0)
            loader = make()
            runs.append(([[rows(batch) for batch in loader] for _ in range(2)], noise(), length_of(loader)))
        assert runs[0] == runs[1], case


@pytest.mark.distributed(world_size=[2, 3])
@pytest.mark.slow_unless("world_size=2")
def test_several_ranks_give_each_sample_once(fabric):
    for case in cases(fabric.world_size, 30):
        fabric.seed_everything(fabric.global_rank)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create|'set_vital'")
            loader = case.set_up(fabric)
            for _ in range(2):
                steps = [fabric.gather_for_metrics(rows(batch)) for batch in loader if noise()]
                samples = sorted(int(sample) for step in steps for sample in step)
                assert samples == sorted(list(range(case.size)) * (2 if case.kind is Twice else 1)), case
                assert case.is_stream or length_of(loader) in (None, len(steps)), case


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
        for batch in loader:
            note(rows(batch))
        note("end of epoch")
    return seen, checkpoints


@pytest.mark.distributed(world_size=[1, 2], strategy="auto")
@pytest.mark.slow_unless("world_size=2")
def test_a_resumed_run_is_the_unbroken_one(fabric):
    for number, case in enumerate(cases(3 + fabric.world_size, 30)):
        if case.kind in (Skipping, StatefulDataLoader) and not case.replay:
            # Their own states hold no random numbers.
            case.is_noisy = False
            case.dataset = Stream if case.dataset in (ShuffledAtOnce, ShuffledLazily) else case.dataset
            case.sampling = (
                case.sampling if case.sampling in ("in order", "shuffled") or fabric.world_size > 1 else "list"
            )
        # What a subclass has read ahead is loaded again, with other random numbers.
        case.is_noisy &= case.is_stream or case.kind is not ReadingAhead
        is_torchdatas_stream = case.kind is StatefulDataLoader and case.is_stream
        if is_torchdatas_stream:
            case.persistent = False
            # torchdata itself starts such a dataset over if a worker had come to its end.
            case.dataset = OwnIteratorWithState if case.dataset is RewindsAtItsEnd else case.dataset
        draw, loop_draws = random.Random(number), number % 3 > 0
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create|'set_vital'")
            unbroken, checkpoints = events(fabric, case, loop_draws)
            point = draw.randrange(len(checkpoints))
            resumed, later = events(fabric, case, loop_draws, checkpoints[point])
            assert resumed == unbroken, (case, point, loop_draws)
            # torchdata counts the batches twice when it reads a stream again, so its next state is wrong.
            if later and not is_torchdatas_stream:
                assert events(fabric, case, loop_draws, draw.choice(later))[0] == unbroken, (case, point, loop_draws)
