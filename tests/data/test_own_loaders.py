"""Users' own loaders, samplers and datasets behave after set-up as they did before it."""

import copy
import gc
import itertools
import multiprocessing
import pickle
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from fabricore.errors import DesyncError
from support import cpu_fabric

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def set_up(loader, **options):
    return cpu_fabric(1, "auto").setup_dataloaders(loader, **options)


def ids(batches):
    """Cut off, so that a loader that never ends fails a test instead of hanging it."""
    return [int(sample) for batch in itertools.islice(batches, 200) for sample in batch]


def gathered(fabric, loader):
    return ids(fabric.gather_for_metrics(batch) for batch in loader)


# Subclasses


class Counting(DataLoader):
    served = 0

    def __iter__(self):
        for batch in super().__iter__():
            self.served += 1
            yield batch

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


@pytest.mark.distributed(world_size=2)
def test_the_users_own_loader_runs_and_is_left_as_it_was(fabric):
    plain = Counting(range(8), 2, num_workers=1, persistent_workers=True)
    attributes, loader = dict(vars(plain)), fabric.setup_dataloaders(plain)
    for _ in loader:
        assert {name: value for name, value in vars(plain).items() if name != "served"} == attributes
    assert plain.served == loader.served == 2
    assert ids(pickle.loads(pickle.dumps(plain))) == ids(plain) == list(range(8))
    assert ids(loader) == list(range(fabric.global_rank, 8, 2))


@pytest.mark.distributed(world_size=2)
def test_a_loaders_own_state_is_saved_by_rank(fabric, tmp_path):
    first, second = Counting(range(6)), Counting(range(6))
    first.served = 40 + fabric.global_rank
    fabric.save(tmp_path / "last.pt", {"loader": fabric.setup_dataloaders(first)})
    fabric.load(tmp_path / "last.pt", {"loader": fabric.setup_dataloaders(second)})
    assert second.served == 40 + fabric.global_rank


@pytest.mark.parametrize("replay", [False, True])
def test_a_loader_whose_state_does_not_hold_its_place_is_run_again(replay):
    before = set_up(Counting(range(6), 2))
    next(iter(before))
    after = set_up(Counting(range(6), 2), replay=replay)
    after.load_state_dict(before.state_dict())
    assert (ids(after), after.served) == ([2, 3, 4, 5], 3)


class StartingLater(data.Sampler):
    start = 0

    def __len__(self):
        return 7

    def __iter__(self):
        start, self.start = self.start, 0
        return iter(range(start, 7))


class MovingItsSampler(Counting):
    def load_state_dict(self, state):
        self.sampler.start = state["served"] * self.batch_size * torch.distributed.get_world_size()


@pytest.mark.distributed(world_size=2)
def test_a_loader_may_resume_through_its_sampler(fabric):
    before, after = (fabric.setup_dataloaders(MovingItsSampler(range(7), 2, sampler=StartingLater())) for _ in "ab")
    next(iter(before))
    after.load_state_dict(before.state_dict())
    assert gathered(fabric, after) == [4, 5, 6]


class Filtering(DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__() if batch[0] % 8 < 4)


class Capped(DataLoader):
    def __len__(self):
        return super().__len__() - 1

    def __iter__(self):
        return itertools.islice(super().__iter__(), len(self))


class Batching(DataLoader):
    def __iter__(self):
        assert isinstance(self.sampler, data.Sampler)
        yield from torch.tensor(list(self.sampler)).split(self.batch_size)


@pytest.mark.distributed(world_size=2)
def test_subclasses_that_drop_batches_or_make_them(fabric):
    before, after = (fabric.setup_dataloaders(Filtering(range(19), 2)) for _ in "ab")
    assert gathered(fabric, before) == [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18]
    list(itertools.islice(before, 2))
    after.load_state_dict(before.state_dict())
    assert gathered(fabric, after) == [16, 17, 18]
    capped = fabric.setup_dataloaders(Capped(range(12), 2))
    assert (len(capped), gathered(fabric, capped)) == (2, list(range(8)))
    for sampler in (None, data.SequentialSampler(range(7))):
        loader = fabric.setup_dataloaders(Batching(range(7 if sampler is None else 9), 3, sampler=sampler))
        assert gathered(fabric, loader) == list(range(7))


@pytest.mark.distributed(world_size=[1, 2], strategy="auto")
def test_later_changes_apply(fabric):
    samples = list(range(4))
    plain = DataLoader(samples, 1)
    loader = fabric.setup_dataloaders(plain)
    assert gathered(fabric, loader) == samples
    samples += [4, 5, 6, 7]
    loader.batch_sampler.batch_size = 2
    plain.collate_fn = lambda batch: -torch.tensor(batch)
    assert len(loader) == 4 // fabric.world_size
    assert gathered(fabric, loader) == [-sample for sample in samples]


class Broken(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 6 // (index - 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_can_go_on_after_an_error(workers):
    loader = set_up(DataLoader(Broken(), num_workers=workers))
    batches = iter(loader)
    assert (len(batches), next(batches)) == (4, -6)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert ids(batches) == [6, 3]


def test_two_loaders_in_one_loop_shuffle_as_in_plain_torch():
    runs = []
    for wrap in (set_up, lambda loader: loader):
        torch.manual_seed(0)
        first, second = (wrap(DataLoader(range(9), 3, shuffle=True)) for _ in "ab")
        runs.append([ids(pair) for pair in zip(first, second, strict=True)])
    assert runs[0] == runs[1]


def test_an_iterator_made_before_a_load_resumes_and_an_unused_one_is_no_epoch():
    before, after = (set_up(DataLoader(range(6), 2)) for _ in "ab")
    iter(before), next(iter(before))
    batches = iter(after)
    after.load_state_dict(before.state_dict())
    assert (after.epoch, ids(batches), ids(copy.deepcopy(before))) == (0, [2, 3, 4, 5], list(range(6)))


class EagerBatches:
    def __iter__(self):
        return iter(batch.tolist() for batch in torch.randperm(8).split(2))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_sampler_that_shuffles_when_iter_is_called(workers):
    def make():
        return DataLoader(range(8), batch_sampler=EagerBatches(), num_workers=workers)

    torch.manual_seed(0)
    expected = ids(make())
    torch.manual_seed(0)
    before, after = set_up(make()), set_up(make())
    start = ids(itertools.islice(before, 1))
    after.load_state_dict(before.state_dict())
    assert start + ids(after) == expected


# Workers


class KnowsItsWorker(data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return data.get_worker_info().dataset is self, data.get_worker_info().seed


class StreamThatKnowsItsWorker(data.IterableDataset):
    def __iter__(self):
        yield KnowsItsWorker.__getitem__(self, 0)


@pytest.mark.parametrize("kind", [KnowsItsWorker, StreamThatKnowsItsWorker])
def test_workers_see_the_users_dataset_and_torchs_seed(kind):
    runs = []
    for wrap in (set_up, lambda loader: loader):
        torch.manual_seed(0)
        runs.append(list(wrap(DataLoader(kind(), None, num_workers=2))))
    assert runs[0] == runs[1] and all(is_own for is_own, _ in runs[0])


class ShuffledThenDivided(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(random.sample(range(12), 12)[info.id :: info.num_workers])


@pytest.mark.distributed(world_size=[1, 2])
def test_workers_that_were_given_one_seed_agree_on_an_order(fabric):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        plain = DataLoader(ShuffledThenDivided(), 2, num_workers=2, worker_init_fn=lambda _: random.seed(1))
        assert ids(fabric.setup_dataloaders(plain, use_distributed_sampler=False)) == ids(plain)


class SlowAtFirst(data.Dataset):
    def __init__(self):
        self.is_released = multiprocessing.Event()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        assert index > 0 or self.is_released.wait(60)
        return index


def test_batches_may_come_out_of_order_and_are_resumed():
    loader = set_up(DataLoader(SlowAtFirst(), num_workers=2, in_order=False))
    batches, resumed, larger = iter(loader), set_up(DataLoader(range(2))), set_up(DataLoader(range(2), 2))
    assert next(batches) == 1
    loader.dataset.is_released.set()
    resumed.load_state_dict(loader.state_dict()), larger.load_state_dict(loader.state_dict())
    assert resumed.batches_done == 1
    assert ids(batches) == ids(resumed) == [0]
    with pytest.raises(ValueError, match="in_order=False"):
        iter(larger)


@pytest.mark.parametrize("kind", [DataLoader, Counting])
@pytest.mark.parametrize("dataset", [range(50), StreamThatKnowsItsWorker()])
def test_workers_end_without_the_garbage_collector(kind, dataset):
    others = set(multiprocessing.active_children())
    gc.disable()
    try:
        for is_persistent in (False, True):
            loader = set_up(kind(dataset, num_workers=1, persistent_workers=is_persistent))
            iter(loader), next(iter(loader))
            assert len(set(multiprocessing.active_children()) - others) == is_persistent
        del loader
        assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()


# Epochs


class Epochs(data.Dataset):
    def __init__(self):
        self._epoch = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self._epoch


class StreamOfEpochs(Epochs, data.IterableDataset):
    def __iter__(self):
        return iter([self._epoch] * 2)


class Reseeded(Epochs):
    """Its epoch cannot be read from it."""

    seed = 100

    def set_epoch(self, epoch):
        self.seed = 100 + epoch

    def __getitem__(self, index):
        return self.seed - 100


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("make", [Epochs, StreamOfEpochs, lambda: data.Subset(Epochs(), [0, 1])])
def test_datasets_are_told_the_epoch(make, options):
    loader = set_up(DataLoader(make(), 2, **options))
    assert [ids(loader) for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]
    loader.epoch = 7
    assert ids(loader) == [7, 7]


@pytest.mark.parametrize("kind", [Epochs, StreamOfEpochs, Reseeded])
def test_an_epoch_that_the_user_sets_wins(kind):
    dataset = kind()
    loader = set_up(DataLoader(dataset, 2))
    assert ids(loader) == [0, 0]
    for epoch in (5, 5, 0, 2):
        dataset.set_epoch(epoch)
        assert ids(loader) == [epoch] * 2
    loader.epoch = 8
    assert ids(loader) + ids(loader) == [8, 8, 9, 9]


def test_an_epoch_from_before_the_set_up_is_counted_on_and_loaders_may_share_a_dataset():
    dataset = Epochs()
    dataset.set_epoch(5)
    first, second = set_up(DataLoader(dataset, 2)), set_up(DataLoader(dataset, 2))
    assert [ids(loader)[0] for loader in (first, second, first, first, second)] == [5, 0, 6, 7, 1]


class Keeps(data.Dataset):
    """It keeps its epoch in what `hold` makes of it."""

    __slots__ = ("held", "hold", "read")

    def __init__(self, hold, read, held):
        self.hold, self.read, self.held = hold, read, held

    def set_epoch(self, epoch):
        self.held = self.hold(epoch)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.read(self.held)


def test_an_epoch_from_before_the_set_up_is_found_wherever_the_object_keeps_it():
    for hold, read, untold in (
        (int, int, -1),
        (lambda epoch: {"epoch": epoch}, lambda held: held["epoch"], {}),
        (lambda epoch: SimpleNamespace(count=multiprocessing.Value("i", epoch)), lambda held: held.count.value, None),
        (lambda epoch: np.array([epoch]), np.ndarray.item, None),
        (
            lambda epoch: torch.Generator().manual_seed(9 + epoch),
            lambda held: held.initial_seed() - 9,
            torch.Generator(),
        ),
    ):
        for first in (0, 5):
            dataset = Keeps(hold, read, untold)
            if first:
                dataset.set_epoch(first)
            loader = set_up(DataLoader(dataset))
            assert ids(loader) + ids(loader) == [first, first + 1], dataset.held


@pytest.mark.distributed(world_size=2)
def test_the_users_epoch_of_a_sampler_wins_and_is_resumed(fabric):
    def make(is_own):
        options = {"sampler": data.DistributedSampler(range(16))} if is_own else {"shuffle": True}
        return fabric.setup_dataloaders(DataLoader(range(16), 2, **options))

    for is_own, epochs in ((True, (5, 5, 3)), (False, (0, 0, 3))):
        loader, resumed = make(is_own), make(is_own)
        reference = data.DistributedSampler(range(16), seed=loader.sampler.seed)
        for epoch in epochs:
            loader.sampler.set_epoch(epoch), reference.set_epoch(epoch)
            assert ids(loader) == list(reference)
        next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        assert ids(resumed) == list(reference)[2:]


# Samplers that divide by rank


class NamesItsRank(data.Sampler):
    def __init__(self, rank):
        self._rank, self._world_size = rank, 2

    def __iter__(self):
        return iter(range(self._rank, 8, 2))


class AsksForItsRank(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(8, generator=torch.Generator())[torch.distributed.get_rank() :: 2].tolist())


@pytest.mark.distributed(world_size=2)
def test_a_sampler_that_divides_by_rank_is_not_divided_again(fabric):
    mine = range(fabric.global_rank, 8, 2)
    loader = fabric.setup_dataloaders(DataLoader(range(8), 2, sampler=NamesItsRank(fabric.global_rank)))
    assert gathered(fabric, loader) == list(range(8))
    for options in (
        {"sampler": mine},
        {"sampler": (index for index in mine)},
        {"sampler": data.SubsetRandomSampler(mine)},
        {"sampler": AsksForItsRank()},
        {"batch_sampler": [mine[:2], mine[2:]]},
    ):
        loader = fabric.setup_dataloaders(DataLoader(range(8), **options))
        assert sorted(gathered(fabric, loader)) == list(range(8))


@pytest.mark.distributed(world_size=2)
def test_samplers_that_disagree_follow_rank_zero_and_others_are_not_disturbed(fabric):
    orders = [random.Random(rank).sample(range(8), 8) for rank in range(2)]
    loader = fabric.setup_dataloaders(DataLoader(range(8), sampler=orders[fabric.global_rank]))
    assert gathered(fabric, loader) == orders[0]
    for once in (iter(range(99)), (index for index in range(99))):
        assert gathered(fabric, fabric.setup_dataloaders(DataLoader(range(99), 5, sampler=once))) == list(range(99))


# Streams


class Buffered(data.IterableDataset):
    """Its state is how far it has read, which is further than it has yielded."""

    start = place = 0

    def __len__(self):
        return 12

    def __iter__(self):
        start, self.start = self.start, 0
        for first in range(start, 12, 6):
            self.place = first + 6
            yield from range(first, self.place)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


@pytest.mark.parametrize("steps", range(1, 7))
def test_a_stream_whose_state_loses_samples_is_read_again(steps):
    before, after = (set_up(DataLoader(Buffered(), 2)) for _ in "ab")
    list(itertools.islice(before, steps))
    after.load_state_dict(before.state_dict())
    assert ids(after) == list(range(2 * steps, 12))


def test_a_state_from_the_end_of_an_epoch_does_not_make_the_next_one_empty():
    before, after = (set_up(DataLoader(Buffered(), 2)) for _ in "ab")
    list(before)
    after.load_state_dict(before.state_dict())
    assert (ids(after), after.epoch) == (list(range(12)), 2)


class DrawsFrom(data.IterableDataset):
    def __init__(self, first):
        self.first = first

    def __iter__(self):
        return (index if index < self.first else random.randrange(1000) for index in range(30))


def test_a_stream_resumes_without_the_global_generators_or_says_that_it_cannot():
    for first in (0, 2, 20):
        before, after = (set_up(DataLoader(DrawsFrom(first))) for _ in "ab")
        batches = iter(before)
        list(itertools.islice(batches, 25))
        after.load_state_dict(before.state_dict())
        rest = ids(batches)
        random.seed(first)
        if first < 20:
            assert ids(after) == rest
        else:
            with pytest.raises(ValueError, match="DrawsFrom does not repeat"):
                next(iter(after))


# Uneven shards


class Uneven(data.IterableDataset):
    def __iter__(self):
        return iter([range(3), [], range(3, 10)][torch.distributed.get_rank()])


@pytest.mark.distributed(world_size=3)
def test_uneven_streams_are_evaluated_whole(fabric):
    def make():
        return fabric.setup_dataloaders(DataLoader(Uneven(), 2), use_distributed_sampler=False)

    def evaluate(loader):
        for batch in fabric.lockstep(loader, until="longest"):
            rows = fabric.gather_for_metrics(None if batch is None else {"x": (batch, batch.tolist())})["x"]
            assert rows[0].tolist() == rows[1]
            yield rows[1]

    loader, resumed = make(), make()
    assert list(evaluate(loader)) == [[0, 1, 3, 4], [2, 5, 6], [7, 8], [9]]
    steps = evaluate(loader)
    list(itertools.islice(steps, 3))
    resumed.load_state_dict(loader.state_dict())
    assert (loader.epoch, resumed.epoch) == (1, 1)
    assert (list(evaluate(resumed)), resumed.epoch) == ([[9]], 2)
    assert len(list(evaluate(resumed))) == 4
    assert fabric.gather_for_metrics(None) is None


@pytest.mark.parametrize("mistake", ["until", "keys"])
def test_ranks_that_disagree_in_an_uneven_loop_are_told(mistake):
    def evaluate(fabric):
        loader = fabric.setup_dataloaders(DataLoader(Uneven()), use_distributed_sampler=False)
        for batch in fabric.lockstep(loader, "shortest" if mistake == "until" and fabric.global_rank else "longest"):
            fabric.gather_for_metrics(None if batch is None else {fabric.global_rank: batch})

    with pytest.raises(DesyncError, match=f"same `?{mistake}"):
        cpu_fabric(3).launch(evaluate)
