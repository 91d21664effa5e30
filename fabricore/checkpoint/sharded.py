"""Writing a sharded checkpoint, and turning one into a single file. Replacing its index is what commits a save."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.draft import Draft
from fabricore.checkpoint.reader import CheckpointReader
from fabricore.checkpoint.shield import shielded
from fabricore.checkpoint.state import map_in_key_order
from fabricore.checkpoint.storage import StoragePath, StrPath, storage_path
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call
from fabricore.training.dtensor import Sharded


def consolidate(source: StrPath, destination: StrPath, *, weights_only: bool = True) -> None:
    """Write the sharded checkpoint `source` as one plain file. Needs no ranks, but memory for the whole of it."""

    def work() -> None:
        origin, target = storage_path(source), storage_path(destination)
        with contextlib.closing(CheckpointReader(origin, weights_only, decodes=False)) as reader:
            if not isinstance(reader.content, Mapping):
                raise ValueError(f"{source} holds a {type(reader.content).__name__}, and a checkpoint holds a dict.")
            content = reader.read(reader.content)
            reader.check_files()
            reader.read_fetched()
        with file_format.writing(target):
            access = file_format.access_of(origin) if origin.is_local and target.is_local else None
            file_format.write_file(target, content, None if target.exists() else access, recipe=reader.recipe)

    shielded(work)


def write_sharded(
    communicator: Communicator,
    call: Call,
    location: StoragePath,
    content: dict[str, Any],
    on_commit: Callable[[list[str]], None],
) -> None:
    """Every rank calls this. On rank 0, `on_commit` gets what `file_format.write_file` returns."""
    from fabricore.checkpoint.dcp import ShardWriter

    def on_all(work: Callable[[], Any]) -> Any:
        return run_or_raise_on_all(communicator, call, lambda: shielded(file_format.writing(location)(work)))

    def on_first(work: Callable[[], Any]) -> Any:
        return on_all(work) if communicator.group_rank == 0 else run_or_raise_on_all(communicator, call, lambda: None)

    index, tensors = _take_out_shards(content)
    drafts: list[Draft] = []
    try:
        on_first(lambda: drafts.append(Draft(location)))
        folder, access = communicator.broadcast_object(call, drafts and (drafts[0].shards, drafts[0].access), 0)
        writer = ShardWriter(folder, access, tensors, communicator.group_rank)
        plans = communicator.gather_object(call, on_all(writer.local_plan), 0)
        plan = communicator.scatter_object(call, on_first(lambda: writer.divide(plans)), 0)
        results = communicator.gather_object(call, on_all(lambda: writer.write(plan)), 0)
        crc = on_first(lambda: writer.finish(results))
        # From here on the draft looks after itself.
        on_first(lambda: on_commit(drafts.pop().commit(index, metadata_crc=crc)))
    finally:
        for draft in drafts:
            draft.abandon()


def _take_out_shards(content: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}

    def refer(tensor: Tensor) -> dict[str, str]:
        tensors[name := str(len(tensors))] = tensor.detach()
        return {"sharded_tensor": name}

    return map_in_key_order(content, Sharded, refer), tensors
