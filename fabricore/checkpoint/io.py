"""Saving and loading on all ranks together. Whatever fails on one rank is raised on all."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fabricore._utils.tree import Stateful, find_leaves
from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.background import Write
from fabricore.checkpoint.differences import checksums, warn_of_differences
from fabricore.checkpoint.draft import shards_named_in
from fabricore.checkpoint.integrity import Share
from fabricore.checkpoint.plan import LoadPlan, has_shards
from fabricore.checkpoint.sharded import CheckpointReader, write_sharded
from fabricore.checkpoint.snapshot import Snapshots
from fabricore.checkpoint.state import Filter, capture, check_arguments, map_in_key_order
from fabricore.checkpoint.storage import StoragePath, StrPath, storage_path
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call
from fabricore.errors import CheckpointFileNotFoundError, FabricoreError
from fabricore.training.dtensor import Sharded, gather_whole
from fabricore.training.per_rank import RankStates

_SAME_PATH = "Every rank must pass the same path. To use that of rank 0, pass `fabric.broadcast(path)`."
_SAME_STATE = "Every rank must have the same loaders, random state, `PerRank` entries and sharded tensors in its state."
_LOAD_ATTEMPTS = 20  # For a sharded checkpoint that another job replaces while it is being opened.


def _call(verb: str, path: Any) -> Call:
    return Call(verb, repr(os.fspath(path) if isinstance(path, os.PathLike) else path), _SAME_PATH)


def prepare_save(
    communicator: Communicator,
    path: StrPath,
    state: Mapping[str, Any],
    filter: Filter | None,
    sharded: bool,
    writes: bool,
    snapshots: Snapshots | None = None,
) -> Write:
    """Do the part of a save that needs the live objects, and return the rest.

    `writes` is true on the one rank that writes what is not sharded. With `snapshots`, the state is copied, so that it
    may change before the rest is called.
    """
    call = _call("save", path)
    # First, since a `state_dict` may communicate.
    communicator.barrier(call)

    def prepare() -> Any:
        check_arguments(state, filter)
        content = capture(state, filter, communicator.global_rank, communicator.size)
        location = storage_path(path) if snapshots is None else storage_path(path).absolute()
        return location, content, checksums(state, content) if communicator.size > 1 else {}

    location, content, sums = run_or_raise_on_all(communicator, call, prepare)
    sums_by_rank = communicator.gather_object(call, sums, root=0)
    content = _merge_rank_states(communicator, content)

    def whole(tensor: Tensor) -> Tensor | None:
        # One at a time, and only the writer keeps them.
        gathered = gather_whole(tensor)
        return gathered.to("cpu", copy=snapshots is not None) if writes else None

    copy_errors = []
    if snapshots is not None:
        # Of what is not sharded, only the writer's is stored.
        content = content if writes else {key: find_leaves(value, Sharded) for key, value in content.items()}
        try:
            content = snapshots.take(content, copies_shards=sharded)
        except Exception as error:
            # The ranks learn of it in the background, so that none has to wait for the writer's copy.
            copy_errors.append(error)

    def raise_copy_error() -> None:
        if copy_errors:
            raise copy_errors.pop()

    if not sharded:
        content = map_in_key_order(content, Sharded, whole)

    def write(communicator: Communicator) -> Callable[[], None]:
        if snapshots is not None:
            run_or_raise_on_all(communicator, call, raise_copy_error)
        if sharded:
            unsafe = write_sharded(communicator, call, location, content)
        else:
            work = file_format.writing(location)(lambda: file_format.write_file(location, content) if writes else [])
            unsafe = run_or_raise_on_all(communicator, call, work)
        return functools.partial(_warn, location, unsafe, sums_by_rank or [])

    return write


def _warn(location: StoragePath, unsafe: list[str], sums_by_rank: list[Any]) -> None:
    """Warnings come last. If they are turned into errors, the checkpoint is whole and no rank is left in a call."""
    file_format.warn_of_unsafe(location, unsafe)
    warn_of_differences(sums_by_rank)


def _merge_rank_states(communicator: Communicator, content: dict[str, Any]) -> dict[str, Any]:
    ordered = [content[key] for key in sorted(content, key=repr)]
    mine, shapes = find_leaves(ordered, RankStates), [tuple(tensor.shape) for tensor in find_leaves(ordered, Sharded)]
    call = Call("save", f"{len(mine)} entries by rank, sharded tensors {shapes}", _SAME_STATE)
    by_rank = communicator.gather_object(call, mine, root=0)
    if by_rank is None:
        return content
    parts = zip(*by_rank, strict=True)

    def merged(first: dict[str, Any]) -> dict[str, Any]:
        return {**first, "by_rank": {rank: state for part in next(parts) for rank, state in part["by_rank"].items()}}

    return map_in_key_order(content, RankStates, merged)


def load(communicator: Communicator, path: StrPath, state: Any, strict: bool, weights_only: bool) -> Any:
    """`state` is a dict, or one object for a file that holds only that one's state. Returns what was not asked for."""
    call = _call("load", path)
    communicator.barrier(call)

    def read(readers: contextlib.ExitStack) -> tuple[CheckpointReader, LoadPlan, Any]:
        is_single = isinstance(state, Stateful)
        if not is_single and state is not None:
            check_arguments(state, None)
        location, is_sharded = storage_path(path), has_shards(state)
        # A rank with a part of the model has no room for the whole file.
        reader = CheckpointReader(location, weights_only, _share_on_host(communicator) if is_sharded else None)
        readers.callback(reader.close)
        plan = LoadPlan(
            reader.fetch, strict, f"the checkpoint {location}", is_sharded, communicator.global_rank, communicator.size
        )
        if is_single:
            plan.add_object(state, reader.content, f"the {state.__class__.__name__}")
            reader.check_files()
            return reader, plan, {}
        rest = reader.content
        if state:
            plan.add_entries(state, rest)
        if isinstance(rest, Mapping) and (state or file_format.header_of(rest)):
            rest = {key: plan.own_part(value) for key, value in rest.items() if key not in (state or ())}
        rest = plan.read(rest)
        reader.check_files()
        return reader, plan, rest

    def read_unless_replaced(readers: contextlib.ExitStack) -> tuple[CheckpointReader, LoadPlan, Any] | None:
        try:
            return read(readers)
        except CheckpointFileNotFoundError:
            # A save removes the shards that it has replaced. They are missing only if the index goes on naming them.
            if not (shards := shards_named_in(storage_path(path))) or shards in named_at_failures:
                raise
            named_at_failures.add(shards)
            return None

    named_at_failures: set[str] = set()
    for _ in range(_LOAD_ATTEMPTS):
        with contextlib.ExitStack() as readers:
            found = run_or_raise_on_all(communicator, call, functools.partial(read_unless_replaced, readers))
            # While another job saves to this path, each rank might otherwise read its shards from a different save.
            versions = communicator.all_gather_inline(call, found[0].shards.encode() if found else b"")
            if found is not None and len(set(versions)) == 1:
                reader, plan, rest = found
                run_or_raise_on_all(communicator, call, reader.read_fetched)
                run_or_raise_on_all(communicator, call, plan.apply)
                return rest
    raise FabricoreError(
        f"The ranks find different checkpoints at {storage_path(path)}, or another job keeps replacing it. Load from a "
        "path that all ranks share and nobody saves to."
    )


def _share_on_host(communicator: Communicator) -> Share:
    """The ranks of one host read the same file, so each checks only its share."""
    hosts = [process.network for process in communicator.processes.values()]
    here = hosts[communicator.group_rank]
    return Share(hosts[: communicator.group_rank].count(here), hosts.count(here))
