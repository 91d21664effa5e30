"""What set-up finds out by comparing the ranks, and what the ranks agree on later."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from fabricore.errors import DesyncError, UsageError
from support import cpu_fabric, printed

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def everyones(fabric, loader, key=int):
    """The samples of all ranks, in a loop that makes no call between them."""
    mine = [key(sample) for batch in loader for sample in (batch[0] if isinstance(batch, list) else batch)]
    return sorted(itertools.chain(*fabric.all_gather_object(mine)))


class Stream(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        info = data.get_worker_info()
        return itertools.islice(self.make(), *((info.id, None, info.num_workers) if info else (None,)))


class Once(data.IterableDataset):
    def __init__(self, samples):
        self.samples = iter(samples)

    def __iter__(self):
        yield from self.samples


def unseeded():
    return np.random.default_rng().random()


@pytest.mark.distributed(world_size=2)
def test_a_stream_is_divided_if_it_is_the_same_on_all_ranks(fabric):
    rank = fabric.global_rank
    fabric.seed_everything(rank)
    streams = {
        "the same": lambda: range(300),
        "shuffled by a global generator": lambda: random.sample(range(300), 300),
        "with augmentation that has no seed": lambda: ((index, unseeded()) for index in range(300)),
        "its own": lambda: range(300)[rank::2],
        "its own, and uneven": lambda: [range(1), range(1, 300)][rank],
        "its own, with labels that are the same": lambda: ((150 * rank + index, index % 3) for index in range(150)),
        "its own, in no fixed order": lambda: np.random.default_rng().permutation(range(300)[rank::2]),
        "its part of a random order": lambda: torch.randperm(300)[rank::2],
    }
    for (name, make), workers in [
        *zip(streams.items(), itertools.repeat(0)),
        *zip(streams.items(), [2, 1, 1, 2], strict=False),
    ]:
        loader = fabric.setup_dataloaders(DataLoader(Stream(make), 4, num_workers=workers))
        assert everyones(fabric, loader) == everyones(fabric, loader) == list(range(300)), (name, workers)
    for samples in (range(600), range(600)[rank::2]):
        assert everyones(fabric, fabric.setup_dataloaders(DataLoader(Once(samples), 4))) == list(range(600))


@pytest.mark.distributed(world_size=2)
def test_a_stream_that_cannot_be_divided_is_refused(fabric):
    for seed in (None, fabric.global_rank):
        stream = Stream(lambda seed=seed: np.random.default_rng(seed).permutation(2000))
        with pytest.raises(UsageError, match="same samples in different orders"):
            fabric.setup_dataloaders(DataLoader(stream, 4))
    with open(__file__) as lines, pytest.raises(UsageError, match="would lose samples"):
        fabric.setup_dataloaders(DataLoader(Once(lines), num_workers=1))
    later = []
    unknown = fabric.setup_dataloaders(DataLoader(Stream(lambda: later), 2))
    declared = fabric.setup_dataloaders(DataLoader(Stream(lambda: later), 2), shard_iterable=True)
    later += range(8)
    assert everyones(fabric, declared) == later
    with pytest.raises(UsageError, match="shard_iterable=True"):
        next(iter(unknown))


@pytest.mark.parametrize("workers", [0, 1])
def test_large_streams_are_told_apart_during_their_first_epoch(workers):
    def files(rank):
        # As with shuffled files, the ranks begin with different samples.
        return np.roll(range(24_000), 12_000 * rank).tolist()

    def run(fabric):
        rank = fabric.global_rank
        own = np.random.default_rng(0).permutation(24_000)[rank::2].tolist()
        drawn = np.random.default_rng(rank).integers(100_000, size=12_000).tolist()
        for samples in (own, drawn):
            loader = fabric.setup_dataloaders(DataLoader(Stream(samples.__iter__), 500, num_workers=workers))
            assert torch.cat(list(loader)).tolist() == samples
        list(fabric.setup_dataloaders(DataLoader(Stream(lambda: files(rank)), 500, num_workers=workers)))
        return "not noticed"

    with pytest.raises(UsageError, match="same samples in different orders") as caught:
        cpu_fabric().launch(run)
    assert "files(rank)" in printed(caught.value)


class Passes(data.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from range(8) if self.passes == 1 else np.random.default_rng(torch.distributed.get_rank()).permutation(8)


def test_orders_that_come_apart_in_a_later_epoch_raise():
    def run(fabric):
        loader = fabric.setup_dataloaders(DataLoader(Passes(), 2))
        assert everyones(fabric, loader) == list(range(8))
        everyones(fabric, loader)

    with pytest.raises(UsageError, match="in epoch 1 it gives them different orders"):
        cpu_fabric().launch(run)


def test_streams_that_come_apart_after_their_start_raise():
    def run(fabric):
        stream = Stream(lambda: [*range(300), *range(300, 340)[fabric.global_rank :: 2]])
        everyones(fabric, fabric.setup_dataloaders(DataLoader(stream, 8)))

    with pytest.raises(UsageError, match="different orders"):
        cpu_fabric().launch(run)


class Rotating(data.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((index + self.passes) % 8 for index in range(8))


@pytest.mark.distributed(world_size=2)
def test_the_pass_of_set_up_does_not_count(fabric):
    before, after = (fabric.setup_dataloaders(DataLoader(Rotating(), 2)) for _ in "ab")
    assert fabric.gather_for_metrics(next(iter(before))).tolist() == [1, 2, 3, 4]
    after.load_state_dict(before.state_dict())
    assert everyones(fabric, after) == [0, 5, 6, 7]


@pytest.mark.distributed(world_size=2)
def test_a_stream_may_be_changed_between_its_set_up_and_its_first_loop(fabric):
    loader = fabric.setup_dataloaders(DataLoader(Stream(lambda: range(4)), 2))
    loader.dataset.make = lambda: range(10, 14)
    assert everyones(fabric, loader) == [10, 11, 12, 13]


class ShuffledInWorkers(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(random.sample(range(24), 24)[info.id :: info.num_workers])


@pytest.mark.distributed(world_size=2)
def test_seeds_from_worker_init_fn_are_kept_unless_they_differ_by_rank(fabric):
    for workers, seed in ((2, 1), (1, fabric.global_rank)):
        options = {"num_workers": workers, "worker_init_fn": lambda _, seed=seed: random.seed(seed)}
        loader = fabric.setup_dataloaders(DataLoader(ShuffledInWorkers(), 2, **options))
        assert everyones(fabric, loader) == list(range(24))


class Augmented(data.Dataset):
    def __init__(self, order):
        self.order, self.opened_in = order, None

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        self.opened_in = data.get_worker_info() or "the rank"
        return self.order[index], unseeded(), random.random()


@pytest.mark.distributed(world_size=2)
def test_a_dataset_that_differs_by_rank_is_refused(fabric):
    rank = fabric.global_rank
    fabric.seed_everything(rank)
    shuffled = torch.randperm(100).tolist()
    split = data.random_split(torch.zeros(100), [80, 20])[0]
    for dataset in (split, data.ConcatDataset([split]), range(8)[rank::2], range(8 + rank), Augmented(shuffled)):
        for sampler in (None, data.DistributedSampler(dataset), data.SubsetRandomSampler(range(len(dataset)))):
            with pytest.raises(UsageError, match=r"dataset is not the same.*use_distributed_sampler=False"):
                fabric.setup_dataloaders(DataLoader(dataset, 2, sampler=sampler))
        assert len(fabric.setup_dataloaders(DataLoader(dataset), use_distributed_sampler=False)) == len(dataset)
    for workers in (0, 1):
        loader = fabric.setup_dataloaders(DataLoader(Augmented(range(9)), 2, num_workers=workers))
        assert everyones(fabric, loader) == list(range(9))
    assert loader.dataset.opened_in is None
    assert fabric.setup_dataloaders(DataLoader(Augmented(range(9)))).dataset.opened_in is None


class Unseeded(data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(23).tolist())


class AlikeAtFirst(data.Sampler):
    def set_epoch(self, epoch):
        self.seed = epoch * torch.distributed.get_rank()

    def __iter__(self):
        return iter(np.random.default_rng(self.seed).permutation(23).tolist())


class Endless(Unseeded):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class Batches(data.BatchSampler):
    def __iter__(self):
        return iter(list(super().__iter__()))


class PadsByItself(data.Sampler):
    def __iter__(self):
        rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return iter([*range(23), 5][rank::count])


@pytest.mark.distributed(world_size=[2, 3])
def test_samplers_that_differ_by_rank_give_each_sample_once(fabric):
    samples = range(23)
    for options in (
        {"sampler": Unseeded(), "batch_size": 2},
        {"batch_sampler": Batches(Unseeded(), 3, False)},
        {"sampler": data.DistributedSampler(samples, seed=fabric.global_rank), "batch_size": 2},
        {"sampler": AlikeAtFirst(), "batch_size": 2},
        {"sampler": PadsByItself(), "batch_size": 2},
        {"batch_sampler": Batches(data.DistributedSampler(samples), 2, False)},
    ):
        loader = fabric.setup_dataloaders(DataLoader(samples, **options))
        for _ in range(2):
            steps = [fabric.all_gather_object(batch.tolist()) for batch in loader]
            assert sorted(sample for step in steps for batch in step for sample in batch) == list(samples), options
    endless = fabric.setup_dataloaders(DataLoader(samples, sampler=Endless()))
    assert sorted(torch.cat([fabric.gather_for_metrics(batch) for batch in itertools.islice(endless, 23)])[:23]) == [
        *samples
    ]
    for own in (data.BatchSampler, Batches):
        plain = DataLoader(samples, batch_sampler=own(data.DistributedSampler(samples), 2, False))
        assert everyones(fabric, fabric.setup_dataloaders(plain, use_distributed_sampler=False)) == list(samples)
    with pytest.raises(UsageError, match="another number of samples"):
        fabric.setup_dataloaders(DataLoader(samples, sampler=range(5 + fabric.global_rank)))


@pytest.mark.distributed(world_size=2)
def test_a_loop_on_one_rank_is_no_epoch(fabric):
    def orders(look, then):
        fabric.seed_everything(0)
        sampler = data.SubsetRandomSampler(range(16), torch.Generator())
        loaders = fabric.setup_dataloaders(DataLoader(range(16), 2, True), DataLoader(range(16), 2, sampler=sampler))
        seen = []
        for loader in loaders * 2:
            if fabric.global_rank == len(seen) % 2:
                look(loader)
            then()
            seen.append(([fabric.gather_for_metrics(batch).tolist() for batch in loader], loader.epoch))
        return seen

    def peek(loader):
        return next(iter(loader))

    held, expected = [], orders(id, list)
    assert orders(peek, list) == orders(peek, fabric.barrier) == orders(list, fabric.barrier) == expected
    assert orders(lambda loader: held.append(batches := iter(loader)) or next(batches), list) == expected


@pytest.mark.distributed(world_size=2)
def test_a_loop_that_all_ranks_leave_early_is_an_epoch(fabric):
    loader = fabric.setup_dataloaders(DataLoader(range(64), 4, True))
    firsts = [(next(iter(loader)).tolist(), loader.epoch, loader.batches_done) for _ in range(3)]
    reference = data.DistributedSampler(range(64), seed=loader.sampler.seed)
    assert firsts == [(reference.set_epoch(epoch) or list(reference)[:4], epoch, 0) for epoch in range(3)]


@pytest.mark.distributed(world_size=2)
def test_one_rank_may_look_at_a_batch_inside_a_loop_or_before_a_save(fabric, tmp_path):
    loader, resumed = (fabric.setup_dataloaders(DataLoader(range(16), 2, True)) for _ in "ab")
    for epoch in range(2):
        seen = []
        for batch in loader:
            seen += fabric.gather_for_metrics(batch).tolist()
            if fabric.is_global_zero:
                next(iter(loader))
        assert (sorted(seen), loader.epoch) == (list(range(16)), epoch + 1)
    if fabric.is_global_zero:
        next(iter(loader))
    fabric.save(tmp_path / "last.pt", {"loader": loader})
    fabric.load(tmp_path / "last.pt", {"loader": resumed})
    assert (resumed.epoch, everyones(fabric, resumed)) == (2, list(range(16)))


def test_ranks_that_exchange_their_order_must_all_begin_the_loop():
    def run(fabric):
        loader = fabric.setup_dataloaders(DataLoader(range(23), 2, sampler=Unseeded()))
        if fabric.is_global_zero:
            next(iter(loader))
        fabric.barrier()

    with pytest.raises(DesyncError, match="all must begin each loop"):
        cpu_fabric().launch(run)


# `set_epoch`


class Curriculum(data.Dataset):
    """Its epoch is in no attribute, and one is named like it."""

    __slots__ = ("calls", "warmup_epoch")

    def __init__(self):
        self.calls, self.warmup_epoch = [], 10

    def set_epoch(self, number):
        self.calls.append(number)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.calls[-1]


class Wrapper(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(vars(self).get("inner"), name)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Wrapper, lambda dataset: data.Subset(dataset, [0])])
@pytest.mark.parametrize("epochs", [[0, 0, 0], [None, None, 1, None], [7, 3, None]])
def test_the_users_set_epoch_wins_whatever_the_object_keeps(wrap, epochs):
    dataset, expected, is_users = Curriculum(), [], False
    loader = cpu_fabric(1, "auto").setup_dataloaders(DataLoader(wrap(dataset)))
    for number, epoch in enumerate(epochs):
        if epoch is not None:
            is_users = dataset.set_epoch(number=epoch) or True
        expected += [epoch] if epoch is not None else [] if is_users else [number]
        assert [batch.item() for batch in loader] == expected[-1:]
    assert dataset.calls == expected


def test_copies_of_an_object_with_epochs_are_of_its_plain_class():
    dataset = Curriculum()
    loader = cpu_fabric(1, "auto").setup_dataloaders(DataLoader(dataset))
    assert dataset.__class__ is Curriculum
    for each in (copy.copy(dataset), copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        assert type(each) is Curriculum
        each.calls = []
        each.set_epoch(9)
    assert [next(iter(loader)).item() for _ in range(2)] == [0, 1]
