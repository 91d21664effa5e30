"""Seeing the batches that loaders give to a program, and making one of several."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader

from fabricore._utils import torch_compat
from fabricore._utils.tree import children_of, find_leaves, move_to, with_children
from fabricore.data.checksums import checksum
from fabricore.data.loader import Batches, FabricDataLoader, plain_loader
from fabricore.data.randomness import Isolation
from fabricore.data.setup import LoaderSetup
from fabricore.testing.compare import draws
from fabricore.testing.compare.trace import Batch

# Gets an iterator, its loader and what gives its next batch. Returns the batch that the program is to get.
OnNext = Callable[[Any, Any, Callable[[], Any]], Any]


def write(path: Path, value: Any) -> None:
    (draft := path.with_name(uuid.uuid4().hex)).write_bytes(cloudpickle.dumps(value))
    os.replace(draft, path)


def read(path: Path) -> Any:
    return cloudpickle.loads(path.read_bytes())


class Collating:
    """Stands in for a collate function, perhaps in a worker, and keeps each batch's samples under its checksum."""

    # While one is running in this process: what gets its draws.
    on_draw: draws.OnDraw | None = None

    def __init__(self, collate: Any, folder: Path | None) -> None:
        self.collate, self._folder = collate, folder

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "collate":
            raise AttributeError(name)
        return getattr(self.collate, name)

    def __call__(self, samples: Any) -> Any:
        if self._folder is None or not isinstance(samples, list):
            return self.collate(samples)
        # It may change them, and a row of a tensor would be pickled with the whole.
        kept, drawn = cloudpickle.dumps([_compact(sample) for sample in samples]), []

        def keep(name: str, value: Any) -> Any:
            drawn.append(draws.copy_of(value))
            return value

        batch = self.run(samples, keep)
        write(self._folder / f"samples-{checksum(batch)}", (kept, drawn))
        return batch

    def run(self, samples: list[Any], on_draw: draws.OnDraw) -> Any:
        Collating.on_draw = on_draw
        try:
            return self.collate(samples)
        finally:
            Collating.on_draw = None


def _compact(value: Any) -> Any:
    if (found := children_of(value)) is None:
        return value.detach().cpu().clone() if isinstance(value, Tensor) else value
    return with_children(value, found[0], [_compact(child) for child in found[1]])


def watch_loaders(on_next: OnNext, folder: Path | None) -> None:
    """For the rest of this process. Only the outermost iterator counts, and not those that it is built on."""
    depth = [0]

    @contextlib.contextmanager
    def inside() -> Iterator[None]:
        depth[0] += 1
        try:
            yield
        finally:
            depth[0] -= 1

    def patch(kind: Any) -> None:
        start, advance = kind.__init__, kind.__next__

        def initialize(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            self.compared_loader = loader
            start(self, loader, *args, **kwargs)

        def next_batch(self: Any) -> Any:
            if depth[0]:
                return advance(self)
            with inside():
                if isinstance(self, Batches) and self.is_for_windows:
                    return advance(self)
                return on_next(self, self.compared_loader, lambda: advance(self))

        kind.__init__, kind.__next__ = initialize, next_batch

    patch(torch_compat.LoaderIterator)
    patch(Batches)
    # Setting up looks at some batches.
    LoaderSetup.set_up = inside()(LoaderSetup.set_up)  # type: ignore[method-assign]
    assign = DataLoader.__setattr__

    def set_attribute(self: Any, name: str, value: Any) -> None:
        is_own = name == "collate_fn" and value not in (None, data.default_collate, data.default_convert)
        is_new = is_own and not depth[0] and not isinstance(value, Collating)
        assign(self, name, Collating(value, folder) if is_new else value)

    DataLoader.__setattr__ = set_attribute  # type: ignore[assignment]


def shorten_loaders(factor: int) -> None:
    """Give loaders the length that they would have with larger batches, since schedules are built from it."""
    is_inside = [False]

    def shortened(measure: Callable[[Any], int], loader: Any) -> int:
        if is_inside[0] or draws.is_part_of_a_source():
            return measure(loader)
        is_inside[0] = True
        try:
            return measure(loader) // factor if loader.drop_last else -(-measure(loader) // factor)
        finally:
            is_inside[0] = False

    kinds: list[Any] = [DataLoader, FabricDataLoader]
    for kind in kinds:
        kind.__len__ = (lambda measure: lambda loader: shortened(measure, loader))(kind.__len__)


def whole_dataset(loader: Any) -> int | None:
    """A checksum of some of its samples, if the loader goes through all of them on each rank that has it."""
    if isinstance(loader, FabricDataLoader):
        return None
    batches, sampler = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    is_plain = type(batches) is data.BatchSampler and type(sampler) in (data.SequentialSampler, data.RandomSampler)
    if not is_plain or getattr(sampler, "replacement", False) or (size := len(loader.dataset)) != len(batches.sampler):
        return None
    # Augmentation may differ by rank, and must not hide that the samples are the same.
    return Isolation().call(0, lambda: checksum([size, *(loader.dataset[index] for index in {0, size // 2, size - 1})]))


def keep(batch: Any, path: Path | None) -> Batch:
    if path is not None:
        write(path, _compact(batch))
    rows = next((len(leaf) for leaf in find_leaves(batch, Tensor | np.ndarray) if leaf.ndim), None)
    return Batch(str(path), checksum(batch), rows)


def join(parts: Sequence[Batch], loader: Any, doubt: Callable[[str], None]) -> Any:
    """The batch that the loader would have made of the samples of all `parts`."""
    is_ours = isinstance(loader, FabricDataLoader)
    collating = (plain_loader(loader) if is_ours else loader).collate_fn
    files = [Path(part.file).with_name(f"samples-{part.checksum}") for part in parts]
    if len(parts) > 1 and isinstance(collating, Collating) and all(file.exists() for file in files):
        samples, drawn = zip(*map(read, files), strict=True)
        on_draw = functools.partial(_next_draw, zip(*drawn, strict=False), doubt)
        batch = collating.run([sample for some in samples for sample in cloudpickle.loads(some)], on_draw)
    else:
        batch = _concatenate([read(Path(part.file)) for part in parts])
    return move_to(batch, loader.device) if is_ours and loader.device is not None else batch


def _next_draw(drawn: Iterator[Any], doubt: Callable[[str], None], name: str, fresh: Any) -> Any:
    if (parts := next(drawn, None)) is None or (joined := draws.join(name, fresh, parts, None)) is None:
        doubt("its collate function draws random numbers that cannot be joined")
        return fresh
    return joined


def _concatenate(parts: list[Any]) -> Any:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError("The ranks' batches have different shapes, and no collate function joins their samples.")
        return torch.cat(parts) if isinstance(first, Tensor) else np.concatenate(parts)
    if (found := children_of(first)) is None:
        return first
    if isinstance(first, list | tuple) and all(isinstance(item, str | bytes) for item in first):
        return type(first)(item for part in parts for item in part)
    columns = zip(*(children_of(part)[1] for part in parts), strict=True)  # type: ignore[index]
    return with_children(first, found[0], [_concatenate(list(column)) for column in columns])
