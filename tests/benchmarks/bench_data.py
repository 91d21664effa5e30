"""An epoch of a set-up loader beside one of the plain loader, on data so cheap that the wrapper's share is largest."""

import collections
import itertools

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

from fabricore import Fabric
from harness import Row, interleave, rows_against

BATCH, SAMPLES = 32, 16384


class Rows(IterableDataset):
    def __init__(self, tensors):
        self.samples = TensorDataset(*tensors)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def compare(work, plain, loader, together):
    runs = []
    for each in (plain, loader):
        torch.manual_seed(0)
        runs.append(list(each))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    contenders = {
        "fabricore": lambda: collections.deque(loader, maxlen=0),
        "plain torch": lambda: collections.deque(plain, maxlen=0),
    }
    samples = interleave(contenders, rounds=15, together=together)
    return rows_against(f"Epoch of a loader, {work}", samples, {"plain torch": 1.1}, at_most=True)


def tensors():
    return torch.randn(SAMPLES, 16, generator=torch.Generator()), torch.arange(SAMPLES)


def on_one_device(_):
    fabric, rows = Fabric(accelerator="cpu", strategy="single_device"), []
    for workers in (0, 1):
        for name, dataset in (("shuffled tensors", TensorDataset(*tensors())), ("stream", Rows(tensors()))):
            plain = DataLoader(dataset, BATCH, shuffle=name != "stream", num_workers=workers)
            work = f"{name}, {'1 worker' if workers else 'no workers'}"
            rows += compare(work, plain, fabric.setup_dataloaders(plain), together=False)
    return rows


class Samples(Dataset):
    """Nothing is known of its `__getitem__`, so each batch must get random numbers of its own."""

    def __init__(self, tensors):
        self.samples = TensorDataset(*tensors)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


def on_two_ranks(fabric):
    rows = []
    for name, dataset in (("shuffled tensors", TensorDataset(*tensors())), ("own dataset", Samples(tensors()))):
        plain = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset))
        loader = fabric.setup_dataloaders(DataLoader(dataset, BATCH, shuffle=True))
        rows += compare(f"{name}, 2 ranks", plain, loader, together=True)
    return rows


def ten_million_indices(fabric):
    """A resume in the last step draws all indices again. In linear time, this takes as long as ten of a million."""

    def resume(size):
        before, after = (fabric.setup_dataloaders(DataLoader(range(size), 1024, shuffle=True)) for _ in "ab")
        batches = iter(before)
        collections.deque(itertools.islice(batches, len(before) - 1), maxlen=0)
        after.load_state_dict(before.state_dict())
        torch.testing.assert_close(list(after), list(batches))

    contenders = {"fabricore": lambda: resume(10**7), "a tenth, ten times": lambda: [resume(10**6) for _ in range(10)]}
    samples = interleave(contenders, rounds=2, seconds=0, together=False)
    return rows_against(
        "Epoch and resume of 10 million indices, 2 ranks", samples, {"a tenth, ten times": 1.5}, at_most=True
    )


def measure() -> list[Row]:
    return [
        *Fabric(accelerator="cpu", strategy="ddp", devices=1).launch(on_one_device),
        *Fabric(accelerator="cpu", strategy="ddp", devices=2).launch(on_two_ranks),
        *Fabric(accelerator="cpu", strategy="ddp", devices=2).launch(ten_million_indices),
    ]
