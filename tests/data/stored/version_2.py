"""The loaders whose states `version_2.pt.xz` holds, and the script that wrote it at commit 5eb91d6.

Never write the file again, and never change a loader here: users have checkpoints like these.
"""

import io
import itertools
import lzma
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

FILE = Path(__file__).with_suffix(".pt.xz")
SIZE = 24
# The states are from the second epoch: after so many steps, in its last step, and after its end.
POINTS = (2, "last step", "end")


def noise():
    return (random.random() + np.random.rand() + torch.rand(()).item()) / 4


class Noisy(data.Dataset):
    """A sample is its number plus a random fraction."""

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index + noise()


class Rotating(data.Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return (index + 5 * self.epoch) % SIZE


class LazyShuffle:
    def __len__(self):
        return SIZE

    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield left.pop(random.randrange(len(left)))


class OwnGenerator(LazyShuffle):
    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __iter__(self):
        return iter(self.generator.permutation(SIZE).tolist())


class ByEpoch(Rotating):
    def __iter__(self):
        return (self[index] for index in range(SIZE))


class CountsPasses(LazyShuffle):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((index + self.passes) % SIZE for index in range(SIZE))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Ragged:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = iter(self.sampler)
        for size in itertools.cycle([2, 1, 3]):
            if not (batch := list(itertools.islice(indices, size))):
                return
            yield batch


class Stream(data.IterableDataset):
    def __init__(self, samples=range(SIZE)):
        self.samples = samples

    def mine(self):
        info = data.get_worker_info()
        return self.samples if info is None else self.samples[info.id :: info.num_workers]

    def __iter__(self):
        return iter(self.mine())


class ShuffledStream(Stream):
    def __iter__(self):
        left = list(self.mine())
        while left:
            yield left.pop(random.randrange(len(left))) + noise()


class StreamWithState(Stream):
    place = 0

    def __iter__(self):
        for sample in self.mine()[self.place :]:
            self.place += 1
            yield sample
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Passing(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class ReadingAhead(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        ahead = next(batches, None)
        while ahead is not None:
            batch, ahead = ahead, next(batches, None)
            yield batch


class Skipping(DataLoader):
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


def own_loaders(rank, world_size):
    """By name: what makes the loader, and the options that it is set up with."""
    samples, whole, shard = range(SIZE), {"use_distributed_sampler": False}, {"shard_iterable": True}
    return {
        "in order": (lambda: DataLoader(samples, 2), {}),
        "shuffled": (lambda: DataLoader(Noisy(), 2, True), {}),
        "shuffled, odd size": (lambda: DataLoader(range(SIZE - 3), 2, True), {}),
        "shuffled, drop_last": (lambda: DataLoader(range(SIZE - 2), 2, True, drop_last=True), {}),
        "shuffled, not divided": (lambda: DataLoader(samples, 2, True), whole),
        "shuffled, not batched": (lambda: DataLoader(samples, None, True), {}),
        "shuffled, workers": (lambda: DataLoader(Noisy(), 2, True, num_workers=2), {}),
        "persistent workers": (lambda: DataLoader(Noisy(), 2, True, num_workers=1, persistent_workers=True), {}),
        "generator": (lambda: DataLoader(samples, 2, True, generator=torch.Generator().manual_seed(4)), {}),
        "dataset with epochs": (lambda: DataLoader(Rotating(), 2), {}),
        "subset sampler": (lambda: DataLoader(samples, 2, sampler=data.SubsetRandomSampler(samples)), {}),
        "lazy sampler": (lambda: DataLoader(samples, 2, sampler=LazyShuffle()), {}),
        "sampler with a generator": (lambda: DataLoader(samples, 2, sampler=OwnGenerator()), {}),
        "sampler with epochs": (lambda: DataLoader(samples, 2, sampler=ByEpoch()), {}),
        "sampler with state": (lambda: DataLoader(samples, 2, sampler=CountsPasses()), {}),
        "distributed sampler": (
            lambda: DataLoader(samples, 2, sampler=data.DistributedSampler(samples, world_size, rank)),
            {},
        ),
        "batch sampler": (lambda: DataLoader(samples, batch_sampler=Ragged(OwnGenerator())), {}),
        "subclass": (lambda: Passing(samples, 2, True), {}),
        "subclass that reads ahead": (lambda: ReadingAhead(samples, 2, True), {}),
        "subclass with state": (lambda: Skipping(samples, 2, True), {}),
        "stream": (lambda: DataLoader(Stream(), 2), shard),
        "stream, not divided": (lambda: DataLoader(Stream(), 2), whole),
        "stream, read by every rank": (lambda: DataLoader(Stream(), 2), {}),
        "stream of each rank": (lambda: DataLoader(Stream(samples[rank::world_size]), 2), {}),
        "stream, workers": (lambda: DataLoader(Stream(), 2, num_workers=2), shard),
        "stream, subclass": (lambda: ReadingAhead(Stream(), 2), shard),
        "shuffled stream": (lambda: DataLoader(ShuffledStream(), 2), shard),
        "shuffled stream, not divided": (lambda: DataLoader(ShuffledStream(), 2), whole),
        "shuffled stream, workers": (lambda: DataLoader(ShuffledStream(), 2, num_workers=2), shard),
        "stream with state": (lambda: DataLoader(StreamWithState(), 2), shard),
        "stream with state, workers": (lambda: DataLoader(StreamWithState(), 2, num_workers=2), shard),
        "stream with state, replay": (lambda: DataLoader(StreamWithState(), 2), shard | {"replay": True}),
    }


def write_datasets(folder):
    import webdataset
    from litdata.streaming import Cache

    (folder / "chunks").mkdir()
    cache = Cache(str(folder / "chunks"), chunk_size=4)
    with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=6, verbose=0) as writer:
        for index in range(SIZE):
            cache[index] = index
            writer.write({"__key__": str(index), "cls": index})
    cache.done()
    cache.merge()


def ids_of(rows):
    return torch.tensor([row.get("id", row.get("cls")) for row in rows])


def library_loaders(rank, world_size, folder):
    import datasets
    import litdata
    import webdataset
    from datasets.distributed import split_dataset_by_node
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def hub(shuffles=False):
        stream = datasets.Dataset.from_dict({"id": list(range(SIZE))}).to_iterable_dataset(num_shards=4)
        return stream.shuffle(0, buffer_size=8) if shuffles else stream

    def lit():
        # Its state names the folder, which is another one in each run.
        return litdata.StreamingDataset(str(folder / "chunks"), shuffle=True, force_override_state_dict=True)

    def web():
        tars = sorted(map(str, folder.glob("*.tar")))
        return webdataset.WebDataset(tars, shardshuffle=False, nodesplitter=webdataset.split_by_node).decode()

    samples, shard = range(SIZE), {"shard_iterable": True}
    return {
        "torchdata": (lambda: StatefulDataLoader(samples, 2, True), {}),
        "torchdata, workers": (lambda: StatefulDataLoader(samples, 2, True, num_workers=1), {}),
        "torchdata, its sampler": (
            lambda: StatefulDataLoader(samples, 2, sampler=StatefulDistributedSampler(samples, world_size, rank)),
            {},
        ),
        "torchdata, stream": (lambda: StatefulDataLoader(StreamWithState(), 2), shard),
        "datasets": (lambda: DataLoader(hub(), 2, collate_fn=ids_of), shard),
        "datasets, workers": (lambda: DataLoader(hub(), 2, collate_fn=ids_of, num_workers=2), shard),
        "datasets, shuffled": (lambda: DataLoader(hub(True), 2, collate_fn=ids_of), shard),
        "datasets, shuffled, replay": (lambda: DataLoader(hub(True), 2, collate_fn=ids_of), shard | {"replay": True}),
        "datasets, split": (
            lambda: DataLoader(split_dataset_by_node(hub(), rank, world_size), 2, collate_fn=ids_of),
            {},
        ),
        "litdata": (lambda: litdata.StreamingDataLoader(lit(), batch_size=2), {}),
        "litdata, workers": (lambda: litdata.StreamingDataLoader(lit(), batch_size=2, num_workers=2), {}),
        "litdata, torch's loader": (lambda: DataLoader(lit(), 2), {}),
        "webdataset": (lambda: DataLoader(web(), 2, collate_fn=ids_of), {}),
    }


def rows(batch):
    return torch.as_tensor(batch, dtype=torch.float64).reshape(-1).tolist()


def record(fabric, make, options):
    """By point: this rank's states, and its batches of that epoch before and after the point."""
    fabric.seed_everything(3)
    loader, batches, states = fabric.setup_dataloaders(make(), **options), [], {}
    list(loader)
    for batch in loader:
        # The loop draws too, as dropout does.
        noise()
        batches.append(rows(batch))
        states[2 if len(batches) == 2 else "last step"] = len(batches), loader.state_dict(), fabric.rng.state_dict()
    states["end"] = len(batches), loader.state_dict(), fabric.rng.state_dict()
    return {
        point: {"loader": state, "rng": rng, "seen": batches[:count], "left": batches[count:]}
        for point, (count, state, rng) in states.items()
    }


def record_all(fabric, folder):
    """By name and point: the states as `save` joins them, and the batches of each rank."""
    warnings.simplefilter("ignore")
    place, joined = (fabric.global_rank, fabric.world_size), {}
    for name, (make, options) in (own_loaders(*place) | library_loaders(*place, folder)).items():
        by_rank = fabric.all_gather_object(record(fabric, make, options))
        for point in POINTS:
            parts = [records[point] for records in by_rank]
            joined[name, point] = {key: [part[key] for part in parts] for key in ("seen", "left")}
            for key in ("loader", "rng"):
                states = {rank: part[key]["by_rank"][rank] for rank, part in enumerate(parts)}
                joined[name, point][key] = {"world_size": len(parts), "by_rank": states}
    return joined


def read():
    """`record_all` by world size."""
    return torch.load(io.BytesIO(lzma.decompress(FILE.read_bytes())), weights_only=True)


if __name__ == "__main__":
    from fabricore import Fabric

    with tempfile.TemporaryDirectory() as name:
        write_datasets(Path(name))
        stored = {size: Fabric(accelerator="cpu", devices=size).launch(record_all, Path(name)) for size in (1, 2)}
    torch.save(stored, file := io.BytesIO())
    FILE.write_bytes(lzma.compress(file.getvalue()))
