"""A run that is stopped and resumed must be the run that was not."""

import itertools
import os
import random
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

from fabricore import Fabric
from fabricore.errors import RankDiedError
from recipes import assert_same_bits, weights
from support import cpu_fabric

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def noise():
    return random.random() + np.random.rand() + torch.rand(()).item()


class Augmented(data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((6,), index / 10 + noise()), torch.tensor([index % 3.0])


def training_run(fabric, path, workers, die_at=None):
    is_resumed = path.exists()
    fabric.seed_everything(fabric.global_rank + 100 * is_resumed)
    if fabric.strategy.precision.scaler is not None:
        # Overflows at first, and then grows, so that a forgotten scale would show.
        fabric.strategy.precision.scaler = torch.amp.GradScaler(fabric.device.type, 2.0**16, growth_interval=2)
    model = nn.Sequential(nn.Linear(6, 200), nn.BatchNorm1d(200), nn.Dropout(), nn.Linear(200, 200), nn.Linear(200, 1))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    loader = fabric.setup_dataloaders(DataLoader(Augmented(), 2, shuffle=True, num_workers=workers))
    state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": fabric.rng, "step": 0, "lr": scheduler}
    if is_resumed:
        assert fabric.load(path, state) == {}
    for _ in range(loader.epoch, 3):
        for x, y in loader:
            optimizer.zero_grad()
            fabric.backward(nn.functional.mse_loss(model(x + noise()), y))
            fabric.clip_gradients(model, optimizer, max_norm=1)
            optimizer.step()
            scheduler.step()
            state["step"] += 1
            if state["step"] == die_at:
                fabric.save(path, state)
            if state["step"] - 1 == die_at and fabric.is_global_zero:
                os.kill(os.getpid(), signal.SIGKILL)
    return weights(model), state["step"], optimizer.state_dict().get("grad_scaler")


@pytest.mark.parametrize(
    ("strategy", "devices", "precision", "workers"),
    [("ddp", 1, "32", 0), ("ddp", 2, "16-mixed", 1), ("ddp", 3, "32", 0), ("fsdp", 2, "16-mixed", 0)],
)
def test_a_killed_run_ends_with_the_same_bits(tmp_path, strategy, devices, precision, workers):
    check_killed_run(cpu_fabric(devices, strategy, precision=precision), tmp_path / "last.pt", workers)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("strategy", "precision", "workers"),
    [("ddp", "16-mixed", 1), ("fsdp", "16-mixed", 0), ("fsdp_cpu_offload", "bf16-mixed", 0)],
)
def test_a_killed_run_ends_with_the_same_bits_on_gpus(tmp_path, strategy, precision, workers):
    fabric = Fabric(accelerator="cuda", devices=2, strategy=strategy, precision=precision)
    check_killed_run(fabric, tmp_path / "last.pt", workers)


def check_killed_run(fabric, path, workers):
    unbroken = fabric.launch_all(training_run, path, workers)[-1]
    with pytest.raises(RankDiedError):
        fabric.launch(training_run, path, workers, die_at=unbroken[1] // 2)
    resumed = fabric.launch_all(training_run, path, workers)[-1]
    assert_same_bits(resumed[0], unbroken[0])
    assert resumed[1:] == unbroken[1:]


class Numbered(data.Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.loaded.append(index)
        return index + noise() / 10


class LazilyRandom:
    def __iter__(self):
        return (random.randrange(7) for _ in range(7))


class OwnGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __iter__(self):
        return iter(self.generator.permutation(7).tolist())


class Counting:
    """Its order depends on how often it was iterated."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return ((index + self.passes) % 7 for index in range(7))


class StatefulCounting(Counting):
    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Replayed(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        size = 7 if info is None else 3 + 4 * info.id
        return (index + noise() / 10 for index in random.sample(range(size), size))


class Resumable(data.IterableDataset):
    def __init__(self):
        self.next, self.loaded = 0, []

    def __iter__(self):
        info = data.get_worker_info()
        while self.next < (7 if info is None else 7 - 4 * info.id):
            self.loaded.append(self.next)
            self.next += 1
            yield self.next + noise() / 10
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


LOADERS = {
    "shuffled": lambda **options: DataLoader(Numbered(), 2, shuffle=True, **options),
    "generator": lambda **options: DataLoader(Numbered(), 2, True, generator=torch.Generator(), **options),
    "weighted": lambda **options: DataLoader(Numbered(), 2, sampler=data.WeightedRandomSampler([1] * 7, 7), **options),
    "lazily random": lambda **options: DataLoader(Numbered(), 2, sampler=LazilyRandom(), **options),
    "own generator": lambda **options: DataLoader(Numbered(), 2, sampler=OwnGenerator(), **options),
    "stateful sampler": lambda **options: DataLoader(Numbered(), 2, sampler=StatefulCounting(), **options),
    "replayed": lambda **options: DataLoader(Replayed(), 2, **options),
    "resumable": lambda **options: DataLoader(Resumable(), 2, **options),
}


def events(fabric, make_loader, folder, resume_from=None, epochs=2):
    """Everything seen, with a checkpoint after each batch and each epoch."""
    fabric.seed_everything(0 if resume_from is None else 1)
    loader = fabric.setup_dataloaders(make_loader())
    state = {"loader": loader, "rng": fabric.rng, "seen": []}
    if resume_from is not None:
        fabric.load(folder / f"{resume_from}.pt", state)

    def note(event):
        state["seen"].append(fabric.all_gather_object((event, noise())))
        if resume_from is None:
            fabric.save(folder / f"{len(state['seen'])}.pt", state)

    for _ in range(loader.epoch, epochs):
        for batch in loader:
            note(fabric.gather_for_metrics(batch).tolist())
        note("end of epoch")
    return state["seen"]


@pytest.mark.distributed(world_size=[1, 2], strategy="auto")
def test_loaders_resume_from_every_point(fabric, tmp_path):
    for kind, make_loader in LOADERS.items():
        unbroken = events(fabric, make_loader, tmp_path)
        for point in range(1, len(unbroken) + 1):
            assert events(fabric, make_loader, tmp_path, point) == unbroken, (kind, point)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", ["lazily random", "replayed", "resumable"])
@pytest.mark.distributed(world_size=1)
def test_loaders_with_workers_resume(fabric, tmp_path, kind, persistent):
    def make_loader():
        return LOADERS[kind](num_workers=2, persistent_workers=persistent)

    unbroken = events(fabric, make_loader, tmp_path)
    for point in (1, 4, len(unbroken) // 2, len(unbroken) // 2 + 2):
        assert events(fabric, make_loader, tmp_path, point) == unbroken, point


@pytest.mark.parametrize(("kind", "again"), [("shuffled", []), ("resumable", [2, 3])])
def test_skipped_batches_are_not_loaded(kind, again):
    """A stream gives its last batch again, to prove its state."""
    fabric = cpu_fabric(1, "auto")
    before, after = fabric.setup_dataloaders(LOADERS[kind](), LOADERS[kind]())
    list(itertools.islice(before, 2))
    after.load_state_dict(before.state_dict())
    # Saving again before going on loses nothing.
    after.load_state_dict(after.state_dict())
    assert len(list(after)) == 2
    assert sorted(before.dataset.loaded + after.dataset.loaded) == sorted([*range(7), *again])


def test_a_sampler_that_cannot_be_repeated_is_refused():
    fabric = cpu_fabric(1, "auto")
    before, after = (fabric.setup_dataloaders(DataLoader(range(7), sampler=Counting())) for _ in range(2))
    list(before), next(iter(before))
    after.load_state_dict(before.state_dict())
    with pytest.raises(ValueError, match=r"Counting does not repeat.*loader.epoch \+= 1"):
        next(iter(after))
    after.epoch += 1
    assert (len(list(after)), after.epoch) == (7, 3)


@pytest.mark.parametrize("devices", [1, 3])
def test_another_world_size_goes_on_and_warns(tmp_path, devices):
    def run(fabric, saves):
        loader = fabric.setup_dataloaders(DataLoader(range(24), 3))
        state = {"loader": loader, "rng": fabric.rng}
        if saves:
            list(itertools.islice(loader, 3))
            return fabric.save(tmp_path / "last.pt", state)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fabric.load(tmp_path / "last.pt", state)
        rest = [sample for batch in loader for sample in fabric.gather_for_metrics(batch).tolist()]
        return rest, [str(warning.message) for warning in caught], fabric.all_gather_object(noise())

    def seeded(fabric, saves):
        fabric.seed_everything(fabric.global_rank)
        return run(fabric, saves)

    cpu_fabric(2).launch(seeded, True)
    rest, messages, draws = cpu_fabric(devices).launch(seeded, False)
    assert rest == list(range(18, 24))
    assert len(messages) == 1 and all("world size of 2" in text and "order" in text for text in messages)
    assert len(set(draws)) == devices


def loaders_for_the_record(fabric):
    for kind, workers in [
        ("generator", 0),
        ("lazily random", 1),
        *itertools.product(["replayed", "resumable"], [0, 2]),
    ]:
        fabric.seed_everything(0)
        yield (
            f"{kind}, {workers} workers",
            fabric.setup_dataloaders(LOADERS[kind](num_workers=workers), shard_iterable=True),
        )


def rest_of_epoch(batches):
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    return [batch.tolist() for batch in batches]


def states_for_the_record(fabric):
    states = {}
    for name, loader in loaders_for_the_record(fabric):
        list(loader)
        next(batches := iter(loader))
        states[name] = loader.state_dict(), rest_of_epoch(batches)
    return states


@pytest.mark.distributed(world_size=[1, 2], strategy="auto")
def test_stored_loader_states_still_resume(fabric):
    """The file holds each rank's `states_for_the_record` by world size, from version 0.1.0. Never write it again."""
    states = torch.load(Path(__file__).parent / "stored" / "version_1_loaders.pt")[fabric.world_size][
        fabric.global_rank
    ]
    for name, loader in loaders_for_the_record(fabric):
        state, rest = states[name]
        loader.load_state_dict(state)
        # The state may be saved again before the epoch goes on.
        loader.load_state_dict(loader.state_dict())
        assert loader.epoch == 1, name
        if fabric.world_size == 1:
            assert rest_of_epoch(loader) == rest, name
            continue
        # That version padded the last step of a map-style dataset, and gave all ranks the same random numbers.
        rests = zip(*fabric.all_gather_object(rest), strict=True)
        samples = [sample for batches in rests for turn in itertools.zip_longest(*batches) for sample in turn]
        samples = [sample for sample in samples if sample is not None]
        if not isinstance(loader.dataset, data.IterableDataset):
            samples.pop()
        left = list(itertools.chain(*rest_of_epoch(map(fabric.gather_for_metrics, loader))))
        assert list(map(int, left)) == list(map(int, samples)), name


def test_states_under_the_wrong_key_are_refused():
    fabric = cpu_fabric(1, "auto")
    indexed, stream = fabric.setup_dataloaders(LOADERS["shuffled"](), LOADERS["replayed"]())
    for target, source in ((indexed, stream), (stream, indexed), (indexed, fabric.rng), (fabric.rng, nn.Linear(1, 1))):
        with pytest.raises(ValueError, match="state"):
            target.load_state_dict(source.state_dict())
