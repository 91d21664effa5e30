"""An epoch of a set-up loader beside one of the plain loader, on data so cheap that the wrapper's share is largest."""

import collections

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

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


def on_two_ranks(fabric):
    dataset = TensorDataset(*tensors())
    plain = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset))
    loader = fabric.setup_dataloaders(DataLoader(dataset, BATCH, shuffle=True))
    return compare("shuffled tensors, 2 ranks", plain, loader, together=True)


def measure() -> list[Row]:
    return [
        *Fabric(accelerator="cpu", strategy="ddp", devices=1).launch(on_one_device),
        *Fabric(accelerator="cpu", strategy="ddp", devices=2).launch(on_two_ranks),
    ]
