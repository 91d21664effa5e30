"""Opening a checkpoint of either kind, and taking tensors out of it.

A sharded checkpoint is a folder. Its index is an ordinary checkpoint file in which each sharded tensor is a reference
into a subfolder written by torch's distributed checkpoint.
"""

import contextlib
import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fabricore._utils.tree import Path, duck_type, map_leaves, map_with_paths
from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.format import LazyTensor
from fabricore.checkpoint.integrity import Share
from fabricore.checkpoint.storage import StoragePath
from fabricore.training.dtensor import is_sharded, shard_like

if TYPE_CHECKING:
    from fabricore.checkpoint import dcp

_Reference = duck_type("Reference", lambda value: type(value) is dict and value.keys() == {"sharded_tensor"})


class CheckpointReader:
    """A checkpoint file or folder. Tensors in `content` may be `LazyTensor` or mapped, until they go through `read`.

    What `read` returns has its values only after `read_fetched`, which opens each file of shards once.

    Args:
        location: The file or folder.
        weights_only: Whether pickled code is refused.
        mapped: As for `read_file`.
        decodes: Likewise.

    Attributes:
        version: Equal on ranks that have opened the same checkpoint.
        is_ours: Whether fabricore wrote it.
        lacks_classes: Whether `content` holds an `OfMissingClass`.
        recipe: For `content` that has not been decoded.
    """

    def __init__(
        self, location: StoragePath, weights_only: bool, mapped: Share | None = None, decodes: bool = True
    ) -> None:
        self.location, self._decodes = location, decodes
        self._shards: dcp.ShardReader | None = None
        # Each is a whole tensor of the checkpoint, and the sharded one that takes its part of it.
        self._copies: list[tuple[Tensor, Tensor]] = []
        # As for `deepcopy`, so that views of one storage stay that.
        self._memo: dict[int, Any] = {}
        with file_format.reading(location):
            is_folder = location.is_folder()
            stored = self._open_folder(weights_only, mapped) if is_folder else None
        stored = stored or file_format.read_file(location, weights_only, mapped, decodes)
        self.content, self._is_mapped, self.lacks_classes = stored.content, stored.is_mapped, stored.lacks_classes
        self.version, self.is_ours, self.recipe = stored.version, bool(stored.header), stored.header.get("recipe")

    def _open_folder(self, weights_only: bool, mapped: Share | None) -> file_format.Stored:
        from fabricore.checkpoint.dcp import METADATA, ShardReader

        location = self.location
        if (location / file_format.INDEX).exists() or not (location / METADATA).exists():
            index = file_format.read_file(location / file_format.INDEX, weights_only, mapped, self._decodes)
            folder, crc = location / index.header["shards"], index.header.get("metadata_crc")
            shards = self._shards = ShardReader(folder, weights_only, crc)
            index.content = map_leaves(index.content, _Reference, lambda item: shards.lazy(item["sharded_tensor"]))
            return index
        # Lightning's layout: torch's files, and beside them one for what is no module or optimizer.
        self._shards = ShardReader(location, weights_only)
        with contextlib.closing(self._shards):
            content = self._shards.nested()
        if (location / "meta.pt").exists():
            content.update(file_format.read_file(location / "meta.pt", weights_only).content)
        return file_format.Stored(content)

    def read(self, saved: Any, like: Any = None, in_place: bool = False, is_copied: bool = False) -> Any:
        """`saved` with its tensors made real, in parts where those of `like` are.

        With `in_place`, the shards of `like` are filled themselves where the dtypes agree, so that a rank needs no room
        for a second copy. `is_copied` says that the tensors will only be copied into those of `like`. Their dtypes may
        then differ, and they may stay views of the file.
        """

        def fetch(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | LazyTensor):
                return copy.deepcopy(leaf, self._memo) if self._is_mapped else leaf
            live = _counterpart(like, path)
            if is_sharded(live) and live.shape == leaf.shape:
                return self._fetch_part(leaf, live, in_place and (is_copied or live.dtype == leaf.dtype))
            if isinstance(leaf, LazyTensor):
                return self._request(leaf, torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu"))
            is_kept = self._is_mapped and not (is_copied and isinstance(live, Tensor))
            return copy.deepcopy(leaf, self._memo) if is_kept else leaf

        return map_with_paths(saved, fetch)

    def _fetch_part(self, saved: Tensor | LazyTensor, like: Tensor, in_place: bool) -> Tensor:
        if isinstance(saved, LazyTensor):
            return self._request(saved, like if in_place else torch.empty_like(like, dtype=saved.dtype))
        if not in_place:
            return shard_like(saved, like)
        self._copies.append((saved, like))
        return like

    def _request(self, saved: LazyTensor, target: Tensor) -> Tensor:
        assert self._shards is not None
        return self._shards.request(saved.key, target)

    def check_files(self) -> None:
        """Raise if a file of shards is missing or damaged, while nothing has been overwritten yet."""
        if self._shards is not None:
            with file_format.reading(self.location):
                self._shards.check_files()

    @torch.no_grad()
    def read_fetched(self) -> None:
        if self._shards is not None:
            with file_format.reading(self.location):
                self._shards.read_requested()
        for whole, target in self._copies:
            target.copy_(shard_like(whole, target))

    def close(self) -> None:
        if self._shards is not None:
            self._shards.close()


def _counterpart(live: Any, path: Path) -> Any:
    """What `live` holds where the saved state holds `path`, or `None` if their structures differ."""
    for container, key in path:
        if isinstance(container, Mapping) and isinstance(live, Mapping):
            live = live.get(key)
        elif isinstance(container, list) and isinstance(live, list) and len(container) == len(live):
            live = live[key]
        else:
            return None
    return live
