"""Inside a loop over a divided loader: its last steps, its random numbers, and gathering its rows."""

import io
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

from fabricore.errors import DesyncError, UsageError
from support import cpu_fabric

HITS = torch.tensor([1.0, 0, 0, 0, 0, 0, 0])


def flat(batches):
    return [sample for batch in batches for sample in batch.tolist()]


def read_ahead(batches, count=1):
    batches = iter(batches)
    waiting = list(itertools.islice(batches, count))
    for batch in batches:
        waiting.append(batch)
        yield waiting.pop(0)
    yield from waiting


@pytest.mark.distributed(world_size=[2, 3])
def test_sums_over_the_ranks_count_each_sample_once(fabric):
    for options in (
        {"batch_size": 1},
        {"batch_size": 2},
        {"batch_size": None},
        {"batch_sampler": [[0, 1, 2], [3], [4], [5, 6]]},
    ):
        batches = [batch.reshape(-1) for batch in fabric.setup_dataloaders(DataLoader(HITS, **options))]
        totals = fabric.all_reduce([sum(map(torch.sum, batches)), sum(map(len, batches))], reduce_op="sum")
        assert [total.item() for total in totals] == [1, 7], options


@pytest.mark.distributed(world_size=3)
def test_a_filler_has_no_weight_in_training(fabric):
    def train(model, optimizer, batches, backward):
        for x in batches:
            optimizer.zero_grad()
            backward(model(x).square().mean())
            optimizer.step()
        return model.weight

    def make():
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        return model, torch.optim.SGD(model.parameters(), lr=0.01)

    rows = torch.arange(1.0, 6.0)[:, None]
    with pytest.warns(UserWarning, match="no weight") if fabric.is_global_zero else torch.enable_grad():
        weight = train(*fabric.setup(*make()), fabric.setup_dataloaders(DataLoader(rows)), fabric.backward)
    torch.testing.assert_close(weight, train(*make(), rows.split(3), torch.Tensor.backward))
    with pytest.raises(UsageError, match=r"read ahead.*drop_last"):
        longer = fabric.setup_dataloaders(DataLoader(rows.repeat(2, 1)))
        train(*fabric.setup(*make()), read_ahead(longer), fabric.backward)


@pytest.mark.distributed(world_size=2)
def test_a_filler_that_would_be_counted_raises(fabric):
    with pytest.raises(UsageError, match=r"filler.*gather_for_metrics.*drop_last"):
        [fabric.all_reduce(batch) for batch in fabric.setup_dataloaders(DataLoader(HITS))]
    with pytest.raises(UsageError, match="filler"):
        list(fabric.setup_dataloaders(DataLoader(HITS[:1], 4)))
    longest = fabric.lockstep(fabric.setup_dataloaders(DataLoader(HITS)), "longest")
    assert [batch is None for batch in longest] == [False, False, False, not fabric.is_global_zero]


def test_all_gather_on_an_uneven_step_names_the_cures():
    def run(fabric):
        return [fabric.all_gather(batch) for batch in fabric.setup_dataloaders(DataLoader(HITS, 2))]

    with pytest.raises(DesyncError, match=r"gather_for_metrics.*drop_last"):
        cpu_fabric().launch(run)


@pytest.mark.distributed(world_size=2)
def test_rows_are_gathered_wherever_their_batch_came_from(fabric):
    gather = fabric.gather_for_metrics
    for size in (1, 2, 3):
        long, short = fabric.setup_dataloaders(DataLoader(range(19), size), DataLoader(range(100, 107), size))
        pairs = [(gather(a), gather(b)) for b, a in zip(short, long, strict=False)]
        assert flat(b for _, b in pairs) == list(range(100, 107))
        assert flat(a for a, _ in pairs) == list(range(2 * size * len(pairs)))
        assert flat(gather(a) for a, _ in zip(long, itertools.cycle(short))) == list(range(19))
        assert flat(map(gather, read_ahead(long, 2))) == list(range(19))
        assert gather(-next(iter(long))).tolist() == [-sample for sample in range(2 * size)]
        if size > 1:
            assert flat(gather(batch + 0) for batch in list(short)) == list(range(100, 107))
    with pytest.raises(UsageError, match="cannot tell whether these rows are the filler's"):
        [gather(batch + 0) for batch in read_ahead(fabric.setup_dataloaders(DataLoader(range(9))))]


@pytest.mark.distributed(world_size=2)
def test_strings_and_ragged_rows(fabric):
    samples = [(index, f"file {index}") for index in range(7)]
    loader, names = fabric.setup_dataloaders(DataLoader(samples, 2)), []
    for batch in loader:
        numbers, texts = fabric.gather_for_metrics(batch)
        assert fabric.gather_for_metrics({"name": batch[1]}) == {"name": texts}
        names += zip(numbers.tolist(), texts, strict=True)
        rows = fabric.gather_for_metrics(batch[0][:, None].expand(-1, 1 + fabric.global_rank))
        assert [row.tolist() for row in rows] == [[index] * (1 + index % 2) for index in numbers.tolist()]
    assert names == samples
    pairs = fabric.setup_dataloaders(DataLoader(data.TensorDataset(torch.arange(4), -torch.arange(4)), 2))
    assert [part.tolist() for part in fabric.gather_for_metrics(next(iter(pairs)))] == [[0, 1, 2, 3], [0, -1, -2, -3]]


@pytest.mark.distributed(world_size=2)
def test_lockstep_does_not_cut_an_evaluation_short(fabric):
    loader = fabric.setup_dataloaders(DataLoader(range(2 + fabric.global_rank)), use_distributed_sampler=False)
    with pytest.raises(UsageError, match='until="longest"'):
        [fabric.gather_for_metrics(batch) for batch in fabric.lockstep(loader)]
    with pytest.raises(UsageError, match='until="longest"'), torch.no_grad():
        list(fabric.lockstep(loader))
    optimizer = torch.optim.SGD([torch.ones(1)])
    assert len([(fabric.gather_for_metrics(batch), optimizer.step()) for batch in fabric.lockstep(loader)]) == 2


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


class Noise(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor(draws() if index > 4 else (0.0,) * 3, dtype=torch.float64)


class OwnNoise(data.IterableDataset):
    def __iter__(self):
        return (torch.tensor((*draws(), torch.distributed.get_rank()), dtype=torch.float64) for _ in range(4))


@pytest.mark.distributed(world_size=2)
def test_each_shard_has_its_own_numbers_inside_a_loop_only(fabric):
    def are_alike(value):
        first, second = fabric.all_gather_object(value)
        return first == second

    fabric.seed_everything(0)
    first, second, own = fabric.setup_dataloaders(DataLoader(Noise()), DataLoader(Noise()), DataLoader(OwnNoise()))
    numbers = []
    for _ in range(2):
        for batches in zip(first, second, own, strict=True):
            python, numpy, mask = draws()
            assert are_alike((python, numpy))
            numbers += [mask, *(number for batch in batches for number in batch[0, :3].tolist() if number)]
            torch.rand(fabric.global_rank)
        assert are_alike(draws())
    numbers = list(itertools.chain(*fabric.all_gather_object(numbers)))
    assert len(set(numbers)) == len(numbers) == 2 * (8 + 3 * (3 + 3 + 8))
    for leave in (lambda: next(iter(first)), lambda: [1 / (1 - number) for number, _ in enumerate(first)]):
        with pytest.raises(ZeroDivisionError):
            leave(), 1 / 0
    assert are_alike(draws())


@pytest.mark.distributed(world_size=2)
def test_a_seed_before_a_loop_decides_its_numbers(fabric):
    loader = fabric.setup_dataloaders(DataLoader(range(4)))
    runs = [[torch.rand(()).item() for _ in loader] for seed in (1, 2, 1) if torch.manual_seed(seed)]
    assert runs[0] == runs[2] != runs[1]
    next(batches := iter(loader))
    expected = torch.rand((), generator=torch.Generator().manual_seed(5))
    torch.manual_seed(5)
    del batches
    assert torch.rand(()) == expected


def test_ranks_are_alike_after_a_load_in_a_larger_world_and_the_bar_goes_on(tmp_path):
    def run(fabric, saves):
        fabric.seed_everything(0)
        state = {"loader": fabric.setup_dataloaders(DataLoader(range(25), 2)), "rng": fabric.rng}
        if saves:
            return [fabric.save(tmp_path / "last.pt", state) for _ in itertools.islice(state["loader"], 2)]
        fabric.load(tmp_path / "last.pt", state)
        outside, done = draws(), state["loader"].batches_done
        bar = fabric.progress(state["loader"], file=io.StringIO())
        return outside, bar.n == done, done + len(list(bar)) == len(state["loader"])

    cpu_fabric(2).launch(run, True)
    results = cpu_fabric(3).launch_all(run, False)
    assert results == [(results[0][0], True, True)] * 3


def test_states_that_cannot_be_loaded_are_refused_before_anything_changes(tmp_path):
    fabric = cpu_fabric(1, "auto")
    loader = fabric.setup_dataloaders(DataLoader(range(4)))
    newer = loader.state_dict()
    newer["by_rank"][0]["version"] = 99
    fabric.save(tmp_path / "last.pt", {"step": 5, "loader": newer})
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        fabric.load(tmp_path / "last.pt", state := {"step": 0, "loader": loader})
    assert state["step"] == 0


def test_a_resume_over_another_split_raises():
    splits = (data.random_split(range(50), [40, 10], torch.Generator().manual_seed(seed))[0] for seed in (0, 1))
    before, after = cpu_fabric(1, "auto").setup_dataloaders(*map(DataLoader, splits))
    next(iter(before))
    after.load_state_dict(before.state_dict())
    with pytest.raises(UsageError, match="Subset of other samples"):
        iter(after)
