"""torch's distributed checkpoint, driven step by step.

`dcp.save` would talk over torch's own group, where nothing is checked, and `dcp.load` unpickles without limits.
"""

import io
import pickle
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from fabricore._utils import torch_compat
from fabricore.checkpoint.state import LazyTensor
from fabricore.checkpoint.storage import StoragePath
from fabricore.errors import FabricoreError

METADATA = ".metadata"


class ShardWriter:
    def __init__(self, folder: StoragePath, tensors: dict[str, Tensor], rank: int) -> None:
        self._folder, self._tensors, self._rank = folder, tensors, rank
        self._planner = DefaultSavePlanner(flatten_state_dict=False)

    def local_plan(self) -> Any:
        path = self._folder.path
        self._storage = FileSystemWriter(path) if self._folder.is_local else torch_compat.url_writer(path)
        self._planner.set_up_planner(self._tensors, is_coordinator=self._rank == 0)
        self._storage.set_up_storage_writer(self._rank == 0)
        return self._storage.prepare_local_plan(self._planner.create_local_plan())

    def divide(self, plans: Any) -> list[Any]:
        """On rank 0: who writes what, so that copies are written once."""
        plans, self._metadata = self._planner.create_global_plan(plans)
        return self._storage.prepare_global_plan(plans)

    def write(self, plan: Any) -> Any:
        return self._storage.write_data(self._planner.finish_plan(plan), self._planner).wait()

    def finish(self, results: Any) -> None:
        """On rank 0."""
        for file in {result.storage_data.relative_path for results_of_rank in results for result in results_of_rank}:
            if not _can_be_opened(self._folder / file):
                raise FabricoreError(
                    f"Rank 0 cannot see {self._folder / file}, which another rank wrote. A sharded checkpoint needs a "
                    'filesystem that all ranks share. Save to one, or use state_dict_type="full".'
                )
        self._storage.finish(self._metadata, results)
        if self._folder.is_local:
            # torch syncs this file before it has flushed it.
            (self._folder / METADATA).sync()
        self._folder.sync()


def _can_be_opened(file: StoragePath) -> bool:
    """Unlike a listing, opening is not answered from the cache of a network filesystem."""
    try:
        file.open().close()
    except FileNotFoundError:
        return False
    return True


class _MetadataUnpickler(pickle.Unpickler):
    """Knows only the plain records that torch's metadata consists of."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        is_path = module in ("pathlib", "pathlib._local") and name in ("Path", "PosixPath")
        if is_dtype or is_path or name in torch_compat.CHECKPOINT_METADATA_NAMES.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")


class _Planner(DefaultLoadPlanner):
    def __init__(self, weights_only: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._weights_only = weights_only

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, "cpu", weights_only=self._weights_only)


class ShardReader:
    """Each rank reads what it needs by itself."""

    def __init__(self, folder: StoragePath, weights_only: bool) -> None:
        with (folder / METADATA).open() as file:
            self._metadata: Metadata = (_MetadataUnpickler if weights_only else pickle.Unpickler)(file).load()
        self._storage = FileSystemReader(folder.path) if folder.is_local else torch_compat.url_reader(folder.path)
        self._storage.set_up_storage_reader(self._metadata, False)
        self._weights_only = weights_only

    def lazy(self, key: str) -> Any:
        """A stand-in for a tensor. Anything else is small, and is read at once."""
        entry = self._metadata.state_dict_metadata[key]
        return LazyTensor(key, entry.size) if isinstance(entry, TensorStorageMetadata) else self._load(key, None)

    def read(self, key: str, like: Tensor | None) -> Tensor:
        entry = self._metadata.state_dict_metadata[key]
        assert isinstance(entry, TensorStorageMetadata)
        dtype = entry.properties.dtype
        blank = (
            torch.empty(entry.size, dtype=dtype, device="cpu") if like is None else torch.empty_like(like, dtype=dtype)
        )
        self._load(key, blank)
        return blank

    def _load(self, key: str, target: Any) -> Any:
        planner, holder = _Planner(self._weights_only), {key: target}
        planner.set_up_planner(holder, self._metadata)
        self._storage.read_data(planner.create_local_plan(), planner).wait()
        return holder[key]

    def nested(self) -> dict[str, Any]:
        """The dict that `dcp.save` was given."""
        tree: dict[Any, Any] = {}
        paths = self._metadata.planner_data or {}
        for key in self._metadata.state_dict_metadata:
            *parents, last = paths.get(key, (key,))
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = self.lazy(key)
        return _with_lists(tree)  # type: ignore[no-any-return]


def _with_lists(tree: Any) -> Any:
    """In torch's paths, keys of dicts are strings and numbers are places in lists."""
    if type(tree) is not dict or not tree:
        return tree
    if all(isinstance(key, int) for key in tree):
        return [_with_lists(tree.get(index)) for index in range(max(tree) + 1)]
    return {key: _with_lists(value) for key, value in tree.items()}
