"""What fabricore knows of other data libraries. None of them is imported, and all else treats their objects as any."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterDataPipe
from torch.utils.data.graph import traverse_dps
from torch.utils.data.graph_settings import get_all_graph_pipes


def is_a(obj: Any, package: str, name: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.partition(".")[0] == package for cls in type(obj).__mro__)


def reachable(roots: Iterable[Any], inner: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """The roots and all that `inner` leads to from them, breadth first and each once."""
    found = list(roots)
    for outer in found:
        found += [part for part in inner(outer) if part is not None and all(part is not known for known in found)]
    return found


def is_torchdata_loader(loader: Any) -> bool:
    return is_a(loader, "torchdata", "StatefulDataLoader")


def is_litdata_loader(loader: Any) -> bool:
    return is_a(loader, "litdata", "StreamingDataLoader")


def is_torchdatas_batch_sampler(sampler: Any) -> bool:
    return type(sampler).__name__ == "BatchSampler" and is_a(sampler, "torchdata", "BatchSampler")


def is_torchdatas_distributed_sampler(sampler: Any) -> bool:
    return type(sampler).__name__ == "StatefulDistributedSampler" and is_a(sampler, "torchdata", type(sampler).__name__)


def is_hugging_face_stream(dataset: Any) -> bool:
    return is_a(dataset, "datasets", "IterableDataset")


def _datasets_in(dataset: Any) -> list[Any]:
    """The dataset, and those that it holds in attributes."""

    def inner(outer: Any) -> Iterator[Any]:
        for value in getattr(outer, "__dict__", {}).values():
            is_list = isinstance(value, list | tuple) and value and isinstance(value[0], Dataset)
            yield from (part for part in (value if is_list else [value]) if isinstance(part, Dataset))

    return reachable([dataset], inner)


def stream_divides_itself(dataset: Any) -> bool:
    """Whether an iterable dataset is known to give each rank other samples."""
    pipes = get_all_graph_pipes(traverse_dps(dataset)) if isinstance(dataset, IterDataPipe) else []
    # torch's iterator tells such a pipe its rank.
    if any(hasattr(type(pipe), "apply_sharding") for pipe in pipes):
        return True
    if pads_itself(dataset) and dataset.num_processes > 1:
        return True
    for part in _datasets_in(dataset):
        if is_a(part, "litdata", "StreamingDataset"):
            return True
        if is_hugging_face_stream(part) and getattr(getattr(part, "_distributed", None), "world_size", 1) > 1:
            return True
        stages = part.pipeline if is_a(part, "webdataset", "DataPipeline") else ()
        if any(getattr(stage, "__name__", None) == "split_by_node" for stage in stages):
            return True
    return False


def pads_itself(dataset: Any) -> bool:
    """Whether this stream deals out another in batches, and fills the last of them with its first samples."""
    return any(is_a(dataset, package, "IterableDatasetShard") for package in ("accelerate", "transformers"))


class _Counted:
    def __init__(self, dataset: Any) -> None:
        self._dataset, self.count = dataset, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __iter__(self) -> Iterator[Any]:
        for sample in self._dataset:
            self.count += 1
            yield sample


class PaddedStream:
    """Iterates a stream that `pads_itself`, and counts the samples of the one inside it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        shard = copy.copy(self._dataset)
        shard.dataset = self._inner = _Counted(shard.dataset)
        return iter(shard)  # type: ignore[no-any-return]

    def count_real(self) -> int:
        """How many items come before the padding. The stream reads a batch for all ranks before it yields of that."""
        shard = self._dataset
        size: int = shard.batch_size // (shard.num_processes if getattr(shard, "split_batches", False) else 1)
        batches, rest = divmod(self._inner.count, size * shard.num_processes)
        return int(batches * size + min(max(rest - shard.process_index * size, 0), size))


def _stages_of(dataset: Any) -> list[Any]:
    """The steps of a Hugging Face stream's pipeline."""
    first = [getattr(dataset, "_ex_iterable", None)]
    return reachable(first, lambda stage: [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())])


def state_omits_buffer(dataset: Any) -> bool:
    """Whether the dataset reads through the shuffle buffer of Hugging Face's streams, which their state leaves out."""
    streams = filter(is_hugging_face_stream, _datasets_in(dataset))
    return any(
        is_a(stage, "datasets", "BufferShuffledExamplesIterable") for part in streams for stage in _stages_of(part)
    )


def is_unshuffled_stream(dataset: Any) -> bool:
    """`set_epoch` would shuffle the files of a Hugging Face stream that the user has left in order."""
    is_plain = is_hugging_face_stream(dataset) and type(dataset).__module__.partition(".")[0] == "datasets"
    return is_plain and all(getattr(stage, "generator", None) is None for stage in _stages_of(dataset))


def forget_loaded_state(dataset: Any) -> None:
    """A Hugging Face stream would start from a loaded state in every later loop that has the same epoch number."""
    if is_hugging_face_stream(dataset):
        dataset.load_state_dict({})


def first_epoch_of(obj: Any) -> int:
    """litdata counts epochs from 1."""
    return int(is_a(obj, "litdata", "StreamingDataset") or is_a(obj, "litdata", "_BaseStreamingDatasetWrapper"))


def set_loader_epoch(loader: Any, epoch: int) -> None:
    """litdata's loader counts the loops itself, and tells its dataset."""
    if is_litdata_loader(loader):
        loader.current_epoch, loader.restore = epoch, False


def is_library_iterator(loader: Any) -> bool:
    """Whether the loader has torchdata's `__iter__`, which like torch's gives one batch for each index."""
    return is_torchdata_loader(loader) and type(loader).__iter__.__module__.partition(".")[0] == "torchdata"


def loader_state(loader: Any) -> Any:
    """Without an iterator, torchdata's `state_dict` would begin the next epoch to have one."""
    if is_torchdata_loader(loader) and loader._iterator is None:
        return loader.next_iter_state or {}
    return loader.state_dict()


def load_loader_state(loader: Any, state: Any) -> None:
    """torchdata takes an empty state for none, and would keep one that was loaded before."""
    if is_torchdata_loader(loader):
        loader.next_iter_state = None
    loader.load_state_dict(state)


def forget_other_iterator(loader: Any, ours: Any) -> None:
    """torchdata goes on with an iterator that the plain loader has left, whose batches are not divided."""
    if is_torchdata_loader(loader) and loader._iterator not in (None, ours):
        loader.load_state_dict({})


def dataset_part_of(state: Mapping[str, Any], loader: Any, is_mid_epoch: bool) -> dict[str, Any]:
    """torchdata's state for a map-style dataset, changed so that it restores the dataset and skips no batch."""
    workers = state["_snapshot"]["_main_snapshot"]["_num_workers"] if "_snapshot" in state else 0
    # Workers that do not persist start each epoch from a fresh copy of the dataset.
    if not state or workers != loader.num_workers or not (is_mid_epoch or loader.persistent_workers or not workers):
        return {}
    return {**state, "_iterator_finished": False, "_steps_since_snapshot": 0}


def skips_to_next_epoch(loader: DataLoader[Any]) -> bool:
    """Whether a loader that has just loaded a state from the last step of an epoch will begin the next one."""
    return is_litdata_loader(loader) and not loader.restore  # type: ignore[attr-defined]


def place_in(loader: DataLoader[Any], state: Any) -> tuple[int | None, int | None]:
    """The epoch, and the batches delivered in it, as far as a loader's own state tells them."""
    if is_litdata_loader(loader) and state["current_epoch"]:
        samples = state["num_samples_yielded"]
        return state["current_epoch"] - 1, samples // (loader.batch_size or 1) if isinstance(samples, int) else None
    if is_torchdata_loader(loader) and isinstance(state, Mapping) and not state.get("_iterator_finished", True):
        if "_snapshot" in state:
            return None, state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"]
        return None, state["_num_yielded"]
    return None, None
