"""torch's distributed checkpoint, driven step by step.

`dcp.save` would talk over torch's own group, where nothing is checked, and `dcp.load` unpickles without limits.
"""

import io
import pickle
from typing import IO, Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from fabricore._utils import torch_compat
from fabricore.checkpoint.plan import LazyTensor
from fabricore.checkpoint.storage import RemoteStoragePath, StoragePath
from fabricore.errors import FabricoreError

METADATA = ".metadata"
_Storage = TypeVar("_Storage", FileSystemReader, FileSystemWriter)


class _RemoteFolder:
    """The filesystem of torch's reader and writer, for names in one folder.

    torch's own class for URLs renames and removes by pattern, and writes the URL with any password into the metadata.
    """

    def __init__(self, folder: RemoteStoragePath) -> None:
        self._folder = folder

    def concat_path(self, _: str, name: str) -> str:
        return name

    def mkdir(self, _: str) -> None:
        self._folder.make_folder()

    def create_stream(self, name: str, mode: str) -> IO[bytes]:
        return (self._folder / name).open(mode)

    def exists(self, name: str) -> bool:
        return (self._folder / name).exists()

    def rename(self, name: str, new_name: str) -> None:
        (self._folder / name).move_to(self._folder / new_name)

    def rm_file(self, name: str) -> None:
        (self._folder / name).discard()


def _in_folder(storage: _Storage, folder: StoragePath) -> _Storage:
    if isinstance(folder, RemoteStoragePath):
        vars(storage).update(fs=_RemoteFolder(folder), path=".")
    return storage


class ShardWriter:
    def __init__(self, folder: StoragePath, tensors: dict[str, Tensor], rank: int) -> None:
        self._folder, self._tensors, self._rank = folder, tensors, rank
        self._planner = DefaultSavePlanner(flatten_state_dict=False)

    def local_plan(self) -> Any:
        self._storage = _in_folder(FileSystemWriter(self._folder.path, sync_files=self._folder.is_local), self._folder)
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
        self._storage = _in_folder(FileSystemReader(folder.path), folder)
        self._storage.set_up_storage_reader(self._metadata, False)
        self._folder, self._weights_only = folder, weights_only
        # By key, the tensors to fill.
        self._requested: dict[str, Tensor] = {}

    def lazy(self, key: str) -> LazyTensor:
        entry = self._metadata.state_dict_metadata[key]
        assert isinstance(entry, TensorStorageMetadata)
        return LazyTensor(key, entry.size, entry.properties.dtype)

    def request(self, key: str, target: Tensor) -> Tensor:
        """Note that `read_requested` is to fill `target`, and return it."""
        return self._requested.setdefault(key, target)

    def check_files(self) -> None:
        """Raise unless each file that this rank needs is as long as the metadata says."""
        lengths: dict[str, int] = {}
        for item in self._planner_for(self._requested).create_local_plan().items:
            place = self._metadata.storage_data[item.storage_index]
            lengths[place.relative_path] = max(lengths.get(place.relative_path, 0), place.offset + place.length)
        for name, length in lengths.items():
            if (size := (self._folder / name).size()) < length:
                raise EOFError(f"{name} has {size} bytes, and should have at least {length}")

    def read_requested(self) -> None:
        self._read(self._requested)

    def _planner_for(self, targets: dict[str, Any]) -> _Planner:
        planner = _Planner(self._weights_only)
        planner.set_up_planner(targets, self._metadata)
        return planner

    def _read(self, targets: dict[str, Any]) -> None:
        """One plan for all, since torch opens each file once for each plan. Other values than tensors are replaced."""
        planner = self._planner_for(targets)
        self._storage.read_data(planner.create_local_plan(), planner).wait()

    def nested(self) -> dict[str, Any]:
        """The dict that `dcp.save` was given. Other values than tensors are small, and are read at once."""
        entries = self._metadata.state_dict_metadata
        values = dict.fromkeys(key for key, entry in entries.items() if not isinstance(entry, TensorStorageMetadata))
        self._read(values)
        tree: dict[Any, Any] = {}
        paths = self._metadata.planner_data or {}
        for key in self._metadata.state_dict_metadata:
            *parents, last = paths.get(key, (key,))
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = values[key] if key in values else self.lazy(key)
        return _with_lists(tree)  # type: ignore[no-any-return]


def _with_lists(tree: Any) -> Any:
    """In torch's paths, keys of dicts are strings and numbers are places in lists."""
    if type(tree) is not dict or not tree:
        return tree
    if all(isinstance(key, int) for key in tree):
        return [_with_lists(tree.get(index)) for index in range(max(tree) + 1)]
    return {key: _with_lists(value) for key, value in tree.items()}
