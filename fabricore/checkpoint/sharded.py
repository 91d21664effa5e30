"""Opening checkpoints of either kind, writing sharded ones, and turning a sharded one into a single file.

A sharded checkpoint is a folder. Its index is an ordinary checkpoint file in which each sharded tensor is a reference
into a subfolder written by torch's distributed checkpoint. Replacing the index is what commits a save.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fabricore._utils.tree import duck_type, map_leaves
from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.draft import Draft
from fabricore.checkpoint.integrity import Share
from fabricore.checkpoint.plan import LazyTensor
from fabricore.checkpoint.state import map_in_key_order
from fabricore.checkpoint.storage import StoragePath, StrPath, storage_path
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call
from fabricore.training.dtensor import Sharded, shard_like

if TYPE_CHECKING:
    from fabricore.checkpoint import dcp

_Reference = duck_type("Reference", lambda value: type(value) is dict and value.keys() == {"sharded_tensor"})


class CheckpointReader:
    """A checkpoint file or folder. The tensors in `content` may be `LazyTensor` or mapped, until they are fetched.

    What `fetch` returns has its values only after `read_fetched`, which opens each file of shards once.

    Args:
        location: The file or folder.
        weights_only: Whether pickled code is refused.
        mapped: As for `read_file`.

    Attributes:
        shards: The name of the subfolder that the index named, or `"none"`.
    """

    def __init__(self, location: StoragePath, weights_only: bool, mapped: Share | None = None) -> None:
        self._location, self._mapped, self.shards = location, mapped is not None, "none"
        self._reader: dcp.ShardReader | None = None
        # Each is a whole tensor of the checkpoint, and the sharded one that takes its part of it.
        self._copies: list[tuple[Tensor, Tensor]] = []
        if not location.is_folder():
            self.content = file_format.read_file(location, weights_only, mapped)
            return
        from fabricore.checkpoint.dcp import METADATA, ShardReader

        if (location / file_format.INDEX).exists() or not (location / METADATA).exists():
            index = file_format.read_file(location / file_format.INDEX, weights_only, mapped)
            with file_format.reading(location):
                header = file_format.header_of(index)
                self.shards = header["shards"]
                reader = self._reader = ShardReader(location / self.shards, weights_only, header.get("metadata_crc"))
                self.content = map_leaves(index, _Reference, lambda item: reader.lazy(item["sharded_tensor"]))
            return
        # Lightning's layout: torch's files, and beside them one for what is no module or optimizer.
        with file_format.reading(location):
            self._reader = ShardReader(location, weights_only)
            with contextlib.closing(self._reader):
                self.content = self._reader.nested()
        if (location / "meta.pt").exists():
            self.content.update(file_format.read_file(location / "meta.pt", weights_only))

    def fetch(self, saved: Tensor | LazyTensor, like: Tensor | None = None, in_place: bool = False) -> Tensor:
        """The tensor that will hold `saved`: whole, or sharded as `like` is, or with `in_place` `like` itself."""
        if isinstance(saved, LazyTensor):
            assert self._reader is not None
            if like is None:
                return self._reader.request(saved.key, torch.empty(saved.shape, dtype=saved.dtype, device="cpu"))
            return self._reader.request(saved.key, like if in_place else torch.empty_like(like, dtype=saved.dtype))
        if like is None:
            return saved.clone() if self._mapped and type(saved) is Tensor else saved
        if not in_place:
            return shard_like(saved, like)
        self._copies.append((saved, like))
        return like

    def check_files(self) -> None:
        """Raise if a file of shards is missing or damaged, while nothing has been overwritten yet."""
        if self._reader is not None:
            with file_format.reading(self._location):
                self._reader.check_files()

    @torch.no_grad()
    def read_fetched(self) -> None:
        if self._reader is not None:
            with file_format.reading(self._location):
                self._reader.read_requested()
        for whole, target in self._copies:
            target.copy_(shard_like(whole, target))

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()


def consolidate(source: StrPath, destination: StrPath, *, weights_only: bool = True) -> None:
    """Write the sharded checkpoint `source` as one plain file. Needs no ranks, but memory for the whole of it."""
    target = storage_path(destination)
    reader = CheckpointReader(storage_path(source), weights_only)
    if not isinstance(reader.content, Mapping):
        raise ValueError(f"{source} holds a {type(reader.content).__name__}, and a checkpoint holds a dict.")
    content = map_leaves(reader.content, LazyTensor, reader.fetch)
    with contextlib.closing(reader):
        reader.check_files()
        reader.read_fetched()
    with file_format.writing(target):
        file_format.write_file(target, content)


def write_sharded(communicator: Communicator, call: Call, location: StoragePath, content: dict[str, Any]) -> list[str]:
    """Every rank calls this. Returns on rank 0 what `file_format.write_file` does."""
    from fabricore.checkpoint.dcp import ShardWriter

    def on_all(work: Callable[[], Any]) -> Any:
        return run_or_raise_on_all(communicator, call, file_format.writing(location)(work))

    def on_first(work: Callable[[], Any]) -> Any:
        return on_all(work if communicator.group_rank == 0 else lambda: None)

    index, tensors = _take_out_shards(content)
    draft: Draft = on_first(lambda: Draft(location))
    try:
        writer = ShardWriter(
            communicator.broadcast_object(call, draft and draft.shards, 0), tensors, communicator.group_rank
        )
        plans = communicator.gather_object(call, on_all(writer.local_plan), 0)
        plan = communicator.scatter_object(call, on_first(lambda: writer.divide(plans)), 0)
        results = communicator.gather_object(call, on_all(lambda: writer.write(plan)), 0)
        crc = on_first(lambda: writer.finish(results))
    except BaseException:
        if communicator.group_rank == 0:
            draft.abandon()
        raise
    return on_first(lambda: draft.commit(index, metadata_crc=crc)) or []


def _take_out_shards(content: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}

    def refer(tensor: Tensor) -> dict[str, str]:
        tensors[name := str(len(tensors))] = tensor.detach()
        return {"sharded_tensor": name}

    return map_in_key_order(content, Sharded, refer), tensors
