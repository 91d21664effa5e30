"""An epoch by optimizer steps is the same on any number of ranks."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from data.stored.version_2 import ReadingAhead
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from fabricore.data.windows import windows
from fabricore.errors import UsageError
from support import cpu_fabric

IGNORED = "This DataLoader will create|'set_vital' is deprecated"
pytestmark = [pytest.mark.filterwarnings(f"ignore:{text}") for text in IGNORED.split("|")]
SIZE = 21


def noise():
    return (random.random() + np.random.rand() + torch.rand(()).item()) / 8


def collate(samples):
    return torch.tensor(samples, dtype=torch.float64) + noise()


class Noisy(data.Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.loaded.append(index)
        return index + noise()


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        mine = range(SIZE) if info is None else [range(5), range(5, SIZE)][info.id]
        return (index + noise() for index in random.sample(mine, len(mine)))


class LazyShuffle:
    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield left.pop(np.random.randint(len(left)))


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, True, collate_fn=collate),
    "shuffled, workers": lambda: DataLoader(
        Noisy(), 2, True, collate_fn=collate, num_workers=1, persistent_workers=True
    ),
    "sampler": lambda: DataLoader(Noisy(), 2, sampler=LazyShuffle(), collate_fn=collate),
    "batch sampler": lambda: DataLoader(Noisy(), batch_sampler=[range(3), [3], range(4, 9), range(9, 20), [20]]),
    "subclass": lambda: ReadingAhead(Noisy(), 2, True),
    "torchdata": lambda: StatefulDataLoader(Noisy(), 2, True),
    "stream": lambda: DataLoader(Stream(), 2, collate_fn=collate),
    "stream, workers": lambda: DataLoader(Stream(), 2, collate_fn=collate, num_workers=2),
}


def on_ranks(devices, function, *args):
    def run(fabric):
        warnings.filterwarnings("ignore", IGNORED)
        return function(fabric, *args)

    return cpu_fabric(devices, "ddp_fork" if devices > 1 else "auto").launch(run)


def two_epochs(fabric, folder, size, saves_after=None, resumes=False):
    """By loader and step: the real micro-batches of all ranks, each with what the loop has drawn for it."""
    runs = {}
    for name, make in LOADERS.items():
        fabric.seed_everything(0)
        state, runs[name] = {"loader": (loader := fabric.setup_dataloaders(make())), "rng": fabric.rng}, []
        if resumes:
            fabric.load(folder / name, state)
        with_fillers = len(name) % 2 == 0
        for epoch in range(loader.epoch, 2):
            for window in windows(loader, size, with_fillers):
                mine = []
                for each in window:
                    with window.drawing(each):
                        mine.append((each.number, each.is_filler, each.batch.tolist(), noise()))
                    assert each.number % fabric.world_size == fabric.global_rank
                    assert each.rows == (None if name == "subclass" else len(each.batch))
                assert loader.epoch == epoch
                by_rank = fabric.all_gather_object(mine)
                assert not with_fillers or len(set(map(len, by_rank))) == 1
                runs[name].append(
                    (epoch, window.index, sorted(each for each in itertools.chain(*by_rank) if not each[1]))
                )
                if len(runs[name]) == saves_after:
                    fabric.save(folder / name, state)
    return runs


@pytest.mark.parametrize(("size", "worlds"), [(2, [3]), (3, [2, 4])])
@pytest.mark.slow_unless("2-")
def test_the_run_does_not_depend_on_the_ranks_or_on_a_resume(tmp_path, size, worlds):
    def draws_of(steps):
        return [draw for _, _, batches in steps for *_, draw in batches]

    expected = on_ranks(1, two_epochs, tmp_path, size, 1)
    for name, steps in expected.items():
        samples = [sample for _, _, batches in steps for _, _, batch, _ in batches for sample in batch]
        assert sorted(map(int, samples)) == sorted([*range(SIZE)] * 2), name
        assert len(set(samples)) == len(samples) and len(set(draws_of(steps))) == len(draws_of(steps)), name
    saved_after = 1
    for devices in [*worlds, 1]:
        resumed = on_ranks(devices, two_epochs, tmp_path, size, None, True)
        assert resumed == {name: steps[saved_after:] for name, steps in expected.items()}, devices
        saved_after += 1
        assert on_ranks(devices, two_epochs, tmp_path, size, saved_after) == expected, devices


@pytest.mark.distributed(world_size=[1, 3], strategy="auto")
def test_windows_hold_the_plain_loaders_batches_and_only_a_ranks_own_are_loaded(fabric):
    runs = []
    for workers in (0, 2):
        fabric.seed_everything(0)
        loader = fabric.setup_dataloaders(DataLoader(Noisy(), 2, num_workers=workers))
        state, loader_state = loader.state_dict(), runs[0][1] if runs else None
        if loader_state is not None:
            loader.load_state_dict(loader_state)
        steps, plain = windows(loader, 4, False), list(DataLoader(range(SIZE), 2))
        batches = [(4 * window.index + each.number, each.batch.tolist()) for window in steps for each in window]
        mine = [number for number in range(len(plain)) if number % 4 % fabric.world_size == fabric.global_rank]
        assert [(number, list(map(int, batch))) for number, batch in batches] == [(n, plain[n].tolist()) for n in mine]
        assert (len(steps), loader.epoch) == (3, 1)
        assert workers or loader.dataset.loaded == [int(sample) for _, batch in batches for sample in batch]
        runs.append((batches, state))
    assert runs[0][0] == runs[1][0]
    assert [window.index for window in steps] == [0, 1, 2]
    assert (loader.epoch, len(list(loader))) == (2, len(loader))


@pytest.mark.distributed(world_size=2)
def test_misuse_is_refused(fabric):
    with pytest.raises(TypeError, match="setup_dataloaders"):
        windows(DataLoader(range(4)), 2, False)
    with pytest.raises(UsageError, match="use_distributed_sampler=False"):
        windows(fabric.setup_dataloaders(DataLoader(range(4)), use_distributed_sampler=False), 2, False)
    loader = fabric.setup_dataloaders(DataLoader(Stream()))
    with pytest.raises(ValueError, match="at least 1"):
        windows(loader, 0, False)
    with pytest.raises(TypeError):
        len(windows(loader, 2, False))
    with pytest.raises(UsageError, match="all_gather_object"):
        [fabric.gather_for_metrics(each.batch) for window in windows(loader, 2, False) for each in window]
