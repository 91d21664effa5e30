"""torch's distributed checkpoint, driven step by step.

`dcp.save` would talk over torch's own group, where nothing is checked, and `dcp.load` unpickles without limits.
"""

import contextlib
import io
import pickle
import zlib
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from fabricore._utils import torch_compat
from fabricore.checkpoint.format import LazyTensor, open_part
from fabricore.checkpoint.integrity import Archive, WrongBytes
from fabricore.checkpoint.shield import GuardedFile
from fabricore.checkpoint.storage import Access, StoragePath
from fabricore.errors import FabricoreError

METADATA = ".metadata"
_MOST_OPEN_FILES = 128  # Well below the usual limit of 1,024. A checkpoint has a file for each rank that wrote it.


class _NewFolder:
    """The filesystem of torch's writer, for names in a folder that nobody reads before the index names it.

    torch's own classes rename the metadata, which mounted buckets cannot. That for URLs also removes by pattern, and
    writes the URL with any password into the metadata.
    """

    def __init__(self, folder: StoragePath, access: Access | None) -> None:
        self._folder, self._access = folder, access

    def concat_path(self, _: str, name: str) -> str:
        return name.removesuffix(".tmp")

    def mkdir(self, _: str) -> None:
        self._folder.make_folder(self._access)

    @contextlib.contextmanager
    def create_stream(self, name: str, mode: str) -> Iterator[GuardedFile]:
        with (self._folder / name).creating(self._access) as file, GuardedFile(file, is_read=False) as guarded:
            yield guarded

    def exists(self, name: str) -> bool:
        return False

    def rename(self, name: str, new_name: str) -> None:
        """`concat_path` has given the draft its final name."""


class _OpenFiles:
    """The filesystem of torch's reader. A file stays open from its check to its read, even if a save removes it."""

    def __init__(self, folder: StoragePath) -> None:
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {}

    def concat_path(self, _: str, name: str) -> str:
        return name

    @contextlib.contextmanager
    def create_stream(self, name: str, mode: str = "rb") -> Iterator[GuardedFile]:
        with self.opened(name) as file, GuardedFile(file) as guarded:
            yield guarded

    def opened(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        if name not in self._files and len(self._files) < _MOST_OPEN_FILES:
            self._files[name] = open_part(self._folder / name)
        return contextlib.nullcontext(self._files[name]) if name in self._files else open_part(self._folder / name)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class ShardWriter:
    def __init__(self, folder: StoragePath, access: Access | None, tensors: dict[str, Tensor], rank: int) -> None:
        self._folder, self._access, self._tensors, self._rank = folder, access, tensors, rank
        self._planner = DefaultSavePlanner(flatten_state_dict=False)

    def local_plan(self) -> Any:
        # Copying ahead uses the current GPU of this thread, which would be the first one on every rank.
        self._storage = FileSystemWriter(".", sync_files=False, per_thread_copy_ahead=0)
        vars(self._storage).update(fs=_NewFolder(self._folder, self._access), path=".")
        self._planner.set_up_planner(self._tensors, is_coordinator=self._rank == 0)
        self._storage.set_up_storage_writer(self._rank == 0)
        return self._storage.prepare_local_plan(self._planner.create_local_plan())

    def divide(self, plans: Any) -> list[Any]:
        """On rank 0: who writes what, so that copies are written once."""
        plans, self._metadata = self._planner.create_global_plan(plans)
        return self._storage.prepare_global_plan(plans)

    def write(self, plan: Any) -> Any:
        return self._storage.write_data(self._planner.finish_plan(plan), self._planner).wait()

    def finish(self, results: Any) -> int:
        """On rank 0. Returns the CRC-32 of the metadata, which is the only file that has none of its own."""
        for file in {result.storage_data.relative_path for results_of_rank in results for result in results_of_rank}:
            if not _can_be_opened(self._folder / file):
                raise FabricoreError(
                    f"Rank 0 cannot see {self._folder / file}, which another rank wrote. A sharded checkpoint needs a "
                    'filesystem that all ranks share. Save to one, or use state_dict_type="full".'
                )
        self._storage.finish(self._metadata, results)
        self._folder.sync()
        with (self._folder / METADATA).open() as metadata:
            return zlib.crc32(metadata.read())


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
    """Each rank reads what it needs by itself. `crc` is that of the metadata, if it is known."""

    def __init__(self, folder: StoragePath, weights_only: bool, crc: int | None = None) -> None:
        with open_part(folder / METADATA) as file, GuardedFile(file) as guarded:
            pickled = guarded.read()
        if crc not in (None, zlib.crc32(pickled)):
            raise WrongBytes(f"bad CRC-32 for {METADATA!r}")
        if not pickled.endswith(pickle.STOP):
            raise WrongBytes(f"{METADATA!r} has no end")
        unpickler = (_MetadataUnpickler if weights_only else pickle.Unpickler)(io.BytesIO(pickled))
        self._metadata: Metadata = unpickler.load()
        self._storage, self._files = FileSystemReader(folder.path), _OpenFiles(folder)
        vars(self._storage).update(fs=self._files, path=".")
        self._storage.set_up_storage_reader(self._metadata, False)
        self._weights_only = weights_only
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
        """Raise unless all that this rank will read is there, with the right CRCs."""
        self._check(self._requested)

    def _check(self, targets: dict[str, Any]) -> None:
        """Each tensor in a file of shards is an archive of `torch.save` by itself."""
        by_file: dict[str, dict[int, int]] = {}
        for item in self._planner_for(targets).create_local_plan().items:
            place = self._metadata.storage_data[item.storage_index]
            if not getattr(place, "transform_descriptors", None):
                by_file.setdefault(place.relative_path, {})[place.offset] = place.length
        for name, lengths in by_file.items():
            with self._files.opened(name) as file:
                for offset, length in sorted(lengths.items()):
                    try:
                        with GuardedFile(file, offset, length) as part:
                            Archive(part).check_tensors()
                    except WrongBytes as error:
                        raise WrongBytes(f"{name}, from byte {offset}: {error}") from None

    def close(self) -> None:
        self._files.close()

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
        self._check(values)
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
