"""One save, on all ranks together. Whatever fails on one rank is raised on all."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.tree import find_leaves
from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.by_rank import OwnParts
from fabricore.checkpoint.checksums import Checksums
from fabricore.checkpoint.load import call_with_path
from fabricore.checkpoint.sharded import write_sharded
from fabricore.checkpoint.shield import shielded
from fabricore.checkpoint.snapshot import Snapshots
from fabricore.checkpoint.state import Capture, Filter, map_in_key_order
from fabricore.checkpoint.storage import StrPath, storage_path
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.training.dtensor import Sharded, gather_whole
from fabricore.training.replica_group import compare_at_save


class Save:
    """Making one does the part that needs the live objects, and `write` does the rest.

    Args:
        communicator: Of all ranks, or of this process alone.
        path: As for `Fabric.save`, like `state` and `filter`.
        sharded: Whether each rank writes its own parts of sharded tensors.
        writes: True on the one rank that writes what is not sharded.
        snapshots: With these, the state is copied, so that it may change before `write` is called.

    Attributes:
        is_whole: On the rank that writes, whether the checkpoint is in its place.
    """

    def __init__(
        self,
        communicator: Communicator,
        path: StrPath,
        state: Mapping[str, Any],
        filter: Filter | None,
        sharded: bool,
        writes: bool,
        snapshots: Snapshots | None = None,
    ) -> None:
        self._call, self._is_sharded, self._writes = call_with_path("save", path), sharded, writes
        self.is_whole, self._unsafe = False, list[str]()
        # First, since a `state_dict` may communicate.
        communicator.barrier(self._call)

        def prepare() -> Capture:
            self._location = storage_path(path) if snapshots is None else storage_path(path).absolute()
            return Capture(state, filter, communicator.global_rank, communicator.size)

        capture = run_or_raise_on_all(communicator, self._call, prepare)
        content, checksums = capture.content, Checksums(alike=capture.consolidated)
        self._own_parts = OwnParts(communicator, content, checksums)
        compare_at_save(communicator, capture.modules, checksums.of)

        def whole(tensor: Tensor) -> Tensor | None:
            # One at a time, and only the writer keeps them.
            gathered = gather_whole(tensor)
            return gathered.to("cpu", copy=snapshots is not None) if writes else None

        self._copy_errors: list[Exception] = []
        # Of what is not sharded, only the writer's is stored.
        content = content if writes else {key: find_leaves(value, Sharded) for key, value in content.items()}
        if snapshots is not None:
            try:
                content = snapshots.take(content, copies_shards=sharded)
            except Exception as error:
                # The ranks learn of it in the background, so that none has to wait for the writer's copy.
                self._copy_errors.append(error)
        self._content = content if sharded else map_in_key_order(content, Sharded, whole)

    def write(self, communicator: Communicator, then: Callable[[], None] | None = None) -> None:
        """`then` runs on the rank that writes, once the checkpoint is whole."""

        def raise_copy_error() -> None:
            if self._copy_errors:
                raise self._copy_errors.pop()

        def on_commit(unsafe: list[str]) -> None:
            self.is_whole, self._unsafe = True, unsafe
            if then is not None:
                then()

        @file_format.writing(self._location)
        def write_file() -> None:
            on_commit(file_format.write_file(self._location, content))

        content, self._content = self._content, {}
        run_or_raise_on_all(communicator, self._call, raise_copy_error)
        content = self._own_parts.merge(communicator, content)
        if self._is_sharded:
            write_sharded(communicator, self._call, self._location, content, on_commit)
        else:
            run_or_raise_on_all(communicator, self._call, lambda: self._writes and shielded(write_file))

    def warn(self) -> None:
        """Last, and on the user's thread. If warnings are errors, the checkpoint is whole and no rank is in a call."""
        if self._unsafe:
            warn_once_for_job(
                0,
                f"The checkpoint {self._location} is saved, but holds {', '.join(self._unsafe)}, so loading it needs "
                "weights_only=False. Give such objects a `state_dict`, or make them dataclasses.",
            )
