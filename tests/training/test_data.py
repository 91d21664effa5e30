"""Dividing loaders, and gathering every sample exactly once."""

import itertools
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from fabricore.errors import DesyncError
from support import cpu_fabric

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def gathered(fabric, loader):
    return [sample for batch in loader for sample in fabric.gather_for_metrics(batch).tolist()]


class Stream(data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(self.size) if info is None else range(info.id, self.size, info.num_workers))


class Rotating:
    """A sampler with no length."""

    def __init__(self, size):
        self.size, self.epoch = size, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (-(index + self.epoch) % self.size for index in range(self.size))


class Ragged:
    """A batch sampler that fills the same list again and again."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices, batch = iter(self.sampler), []
        for size in itertools.cycle([1, 3, 2]):
            batch[:] = itertools.islice(indices, size)
            if not batch:
                return
            yield batch


@pytest.mark.distributed(world_size=[1, 2, 3])
def test_every_sample_comes_once_and_in_order(fabric):
    for size, batch_size in itertools.product([0, 1, 2, 5, 7, 12], [1, 2, 3, 20]):
        backwards = list(range(size))[::-1]
        loaders = [
            (DataLoader(range(size), batch_size), backwards[::-1]),
            (DataLoader(range(size), batch_size, sampler=backwards), backwards),
            (DataLoader(range(size), batch_sampler=data.BatchSampler(backwards, batch_size, False)), backwards),
            (DataLoader(range(size), batch_sampler=Ragged(backwards)), backwards),
            (DataLoader(torch.arange(size), None, sampler=data.BatchSampler(backwards, batch_size, False)), backwards),
            (DataLoader(Stream(size), batch_size), backwards[::-1]),
            (DataLoader(range(size), batch_size, sampler=data.DistributedSampler(range(size), shuffle=False)), None),
        ]
        for plain, expected in loaders:
            loader = fabric.setup_dataloaders(plain)
            steps = [fabric.gather_for_metrics(batch).tolist() for batch in loader]
            assert list(itertools.chain(*steps)) == (backwards[::-1] if expected is None else expected)
            assert isinstance(plain.batch_sampler, Ragged) or len(loader) == len(steps)


@pytest.mark.distributed(world_size=2)
def test_accuracy_is_not_distorted_by_padding(fabric):
    labels = torch.tensor([0, 1, 1, 1, 1, 1, 1])
    loader = fabric.setup_dataloaders(DataLoader(labels, 2))
    hits = torch.cat([fabric.gather_for_metrics(batch == 1) for batch in loader])
    assert hits.float().mean().item() == pytest.approx(6 / 7)


@pytest.mark.distributed(world_size=[2, 3])
def test_with_drop_last_only_dropped_samples_are_missing(fabric):
    for size, batch_size, kind in itertools.product([1, 7, 11, 12], [2, 4], ["default", "custom", "stream"]):
        dataset = Stream(size) if kind == "stream" else range(size)
        plain = DataLoader(dataset, batch_size, sampler=range(size) if kind == "custom" else None, drop_last=True)
        loader = fabric.setup_dataloaders(plain)
        mine = [batch.tolist() for batch in loader]
        assert [len(batch) for batch in mine] == [batch_size] * len(loader)
        delivered = {sample for batches in fabric.all_gather_object(mine) for batch in batches for sample in batch}
        assert gathered(fabric, loader) == sorted(delivered)
        assert size - len(delivered) < batch_size * fabric.world_size


@pytest.mark.distributed(world_size=3)
def test_shuffling_is_that_of_a_distributed_sampler_with_the_seed_of_rank_zero(fabric):
    fabric.seed_everything(5 + fabric.global_rank)
    loader = fabric.setup_dataloaders(DataLoader(range(10), 2, shuffle=True))
    assert isinstance(loader.sampler, data.DistributedSampler)
    for epoch in range(2):
        assert loader.epoch == epoch
        assert gathered(fabric, loader) == torch.randperm(10, generator=torch.manual_seed(5 + epoch)).tolist()


def test_the_seed_of_the_caller_reaches_the_ranks():
    def order(fabric):
        return gathered(fabric, fabric.setup_dataloaders(DataLoader(range(9), 2, shuffle=True)))

    fabric = cpu_fabric()
    fabric.seed_everything(11)
    assert fabric.launch(order) == torch.randperm(9, generator=torch.manual_seed(11)).tolist()


class NumpyShuffler:
    def __iter__(self):
        left = list(range(11))
        while left:
            yield left.pop(np.random.randint(len(left)))


@pytest.mark.distributed(world_size=2)
def test_random_samplers_agree_between_ranks_that_were_seeded_differently(fabric):
    fabric.seed_everything(fabric.global_rank)
    own_generator = torch.Generator().manual_seed(fabric.global_rank)
    for sampler in (
        data.SubsetRandomSampler(range(11)),
        data.WeightedRandomSampler([1] * 11, 11, replacement=False, generator=own_generator),
        NumpyShuffler(),
    ):
        loader = fabric.setup_dataloaders(DataLoader(range(11), 2, sampler=sampler))
        first, second = gathered(fabric, loader), gathered(fabric, loader)
        assert sorted(first) == sorted(second) == list(range(11))
        assert first != second


@pytest.mark.distributed(world_size=[1, 2])
def test_samplers_are_told_the_epoch(fabric):
    for options in ({"sampler": Rotating(7), "batch_size": 2}, {"batch_sampler": Ragged(Rotating(7))}):
        loader = fabric.setup_dataloaders(DataLoader(range(7), **options))
        for epoch in (0, 1, 2):
            assert gathered(fabric, loader) == [-(index + epoch) % 7 for index in range(7)]
        loader.epoch = 5
        assert gathered(fabric, loader)[0] == -5 % 7


@pytest.mark.distributed(world_size=2)
def test_a_sampler_may_be_endless(fabric):
    loader = fabric.setup_dataloaders(DataLoader(range(99), 2, sampler=itertools.count()))
    assert gathered(fabric, itertools.islice(loader, 3)) == list(range(12))


Pair = namedtuple("Pair", "first second")


@pytest.mark.distributed(world_size=2)
def test_structures_and_objects(fabric):
    loader, steps = fabric.setup_dataloaders(DataLoader(range(5), 2)), []
    for batch in loader:
        fields = [("names", [{"id": i} for i in batch.tolist()]), ("pair", Pair(batch.numpy(), None))]
        fields.append(("grid", batch[:, None].expand(-1, 2) * torch.ones(1, requires_grad=True)))
        steps.append(fabric.gather_for_metrics(dict(fields[:: 1 if fabric.is_global_zero else -1])))
    assert [step["names"] for step in steps] == [[{"id": i} for i in ids] for ids in ([0, 1, 2], [3, 4])]
    assert [step["pair"].first.tolist() for step in steps] == [[0, 1, 2], [3, 4]]
    assert steps[1]["grid"].tolist() == [[3, 3], [4, 4]]
    assert not steps[0]["grid"].requires_grad


@pytest.mark.distributed(world_size=2)
def test_the_innermost_loader_is_the_default(fabric):
    outer, inner = fabric.setup_dataloaders(DataLoader(range(3), 2), DataLoader(range(5), 1))
    for batch in outer:
        assert gathered(fabric, inner) == [0, 1, 2, 3, 4]
        for _ in inner:
            assert fabric.gather_for_metrics(batch, outer).tolist() == [0, 1, 2]
            break
        assert fabric.gather_for_metrics(batch).tolist() == [0, 1, 2]


@pytest.mark.distributed(world_size=2)
def test_bad_data_is_refused_on_every_rank(fabric):
    with pytest.raises(ValueError, match="inside a loop"):
        fabric.gather_for_metrics(torch.ones(2))
    for batch in fabric.setup_dataloaders(DataLoader(range(4), 2)):
        with pytest.raises(ValueError, match=r"rank 1: data\['x'\] has 1 rows, but this step's batch has 2"):
            fabric.gather_for_metrics({"x": batch[fabric.global_rank :]})
        with pytest.raises(ValueError, match="single number"):
            fabric.gather_for_metrics(batch.sum())
        with pytest.raises(TypeError, match="all_reduce"):
            fabric.gather_for_metrics(0.5)
        assert fabric.gather_for_metrics(batch).tolist() == [0, 1, 2, 3]


class Shuffled(data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(9), 9))


@pytest.mark.distributed(world_size=2)
def test_sharded_streams(fabric):
    fabric.seed_everything(fabric.global_rank)
    shuffled, with_workers = DataLoader(Shuffled(), 2), DataLoader(Stream(13), 2, num_workers=2)
    shuffled, with_workers = fabric.setup_dataloaders(shuffled, with_workers)
    assert sorted(gathered(fabric, shuffled)) == list(range(9))
    assert gathered(fabric, with_workers) == torch.cat(list(DataLoader(Stream(13), 4, num_workers=2))).tolist()


class Noise(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand((), dtype=torch.float64)], dtype=float)


@pytest.mark.distributed(world_size=2)
def test_worker_randomness_is_distinct_and_reproducible(fabric):
    runs = []
    for options in ({"num_workers": 1}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}):
        fabric.seed_everything(3)
        loader = fabric.setup_dataloaders(DataLoader(Noise(), 2, **options))
        runs.append(fabric.all_gather(torch.cat([*loader, *loader])))
        assert runs[-1].unique().numel() == 2 * 8 * 3
    assert torch.equal(runs[0], runs[1])


class Window(data.IterableDataset):
    start = 0

    def __iter__(self):
        return iter(range(self.start, self.start + 2))


def move_window(worker):
    data.get_worker_info().dataset.start = 10 * worker


def test_workers_can_configure_their_dataset():
    plain = DataLoader(Window(), 2, num_workers=2, worker_init_fn=move_window)
    assert [batch.tolist() for batch in cpu_fabric(1, "auto").setup_dataloaders(plain)] == [[0, 1], [10, 11]]


def test_one_device_shuffles_and_draws_as_plain_torch_does():
    runs = []
    for wrap in (cpu_fabric(1, "auto").setup_dataloaders, lambda loader: loader):
        torch.manual_seed(0)
        loader = wrap(DataLoader(range(10), 3, shuffle=True))
        runs.append([(batch.tolist(), torch.rand(()).item()) for _ in range(2) for batch in loader])
    assert runs[0] == runs[1]


class Negating(DataLoader):
    def __init__(self, size):
        super().__init__(range(size), 2)
        self.note = "mine"

    def __iter__(self):
        return (-batch for batch in super().__iter__())


class Detached(DataLoader):
    def __iter__(self):
        yield torch.arange(2)


@pytest.mark.distributed(world_size=2)
def test_subclasses_of_dataloader(fabric):
    loader = fabric.setup_dataloaders(Negating(5))
    assert (gathered(fabric, loader), loader.note, loader.batch_size) == ([0, -1, -2, -3, -4], "mine", 2)
    with pytest.raises(ValueError, match="use_distributed_sampler=False"):
        list(fabric.setup_dataloaders(Detached(range(4))))
    assert gathered(fabric, fabric.setup_dataloaders(Detached(range(4)), use_distributed_sampler=False)) == [0, 1] * 2


@pytest.mark.distributed(world_size=3)
def test_lockstep_stops_with_the_shortest(fabric):
    assert list(fabric.lockstep(range(2 + fabric.global_rank))) == [0, 1]
    assert list(fabric.lockstep([None] * fabric.global_rank)) == []
    loader = fabric.setup_dataloaders(DataLoader(range(3 + 2 * fabric.global_rank), 2), use_distributed_sampler=False)
    assert [number for number, _ in fabric.lockstep(enumerate(loader))] == [0, 1]
    assert loader.epoch == 1


def test_uneven_evaluation_points_to_lockstep():
    def evaluate(fabric):
        plain = DataLoader(range(1 + fabric.global_rank))
        gathered(fabric, fabric.setup_dataloaders(plain, use_distributed_sampler=False))
        fabric.barrier()

    with pytest.raises(DesyncError, match="lockstep"):
        cpu_fabric().launch(evaluate)
