"""Loading on all ranks together. Whatever fails on one rank is raised on all, and no rank changes anything before."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fabricore._utils.text import name_ranks
from fabricore._utils.tree import Stateful
from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.by_rank import with_all_parts
from fabricore.checkpoint.draft import shards_named_in
from fabricore.checkpoint.integrity import Share
from fabricore.checkpoint.plan import LoadPlan, has_shards
from fabricore.checkpoint.reader import CheckpointReader
from fabricore.checkpoint.shield import shielded
from fabricore.checkpoint.state import check_arguments
from fabricore.checkpoint.storage import StoragePath, StrPath, storage_path
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call
from fabricore.errors import CheckpointFileNotFoundError, DamagedCheckpointError, FabricoreError, UnseenCheckpointError

T = TypeVar("T")

_SAME_PATH = "Every rank must pass the same path. To use that of rank 0, pass `fabric.broadcast(path)`."
_ATTEMPTS = 20  # For a checkpoint that another job replaces while it is being opened.


def call_with_path(verb: str, path: Any) -> Call:
    return Call(verb, repr(os.fspath(path) if isinstance(path, os.PathLike) else path), _SAME_PATH)


class _Replaced(Exception):
    """Another job has saved to the path meanwhile."""


def load(communicator: Communicator, path: StrPath, state: Any, strict: bool, weights_only: bool) -> Any:
    """`state` is a dict, or one object for a file that holds only that one's state. Returns what was not asked for."""

    def locate() -> StoragePath:
        if state is not None and not isinstance(state, Stateful):
            check_arguments(state, None)
        return storage_path(path)

    call = call_with_path("load", path)
    loading = _Load(communicator, call, run_or_raise_on_all(communicator, call, locate))
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(_Replaced), contextlib.ExitStack() as readers:
            return loading.attempt(readers, state, strict, weights_only)
    raise FabricoreError(
        f"The ranks find different checkpoints at {storage_path(path)}, or another job keeps replacing it. Load from a "
        "path that all ranks share and nobody saves to."
    )


class _Load:
    def __init__(self, communicator: Communicator, call: Call, location: StoragePath) -> None:
        self._communicator, self._call, self._location = communicator, call, location
        # The subfolders of shards that the index has named when a file was missing.
        self._named: set[str] = set()

    def attempt(self, readers: contextlib.ExitStack, state: Any, strict: bool, weights_only: bool) -> Any:
        communicator, share = self._communicator, self._share_on_host()

        def open_reader() -> CheckpointReader:
            # A mapped file is copied straight into the state. But what is kept of it is deep-copied, which not every
            # pickled object allows, so then only a rank that has no room for the whole file maps it.
            is_mapped = bool(state is not None and (weights_only or has_shards(state)))
            reader = CheckpointReader(self._location, weights_only, share if is_mapped else None)
            return readers.enter_context(contextlib.closing(reader))

        reader = self._read_together(open_reader)
        # Each rank might otherwise read from a different save.
        if len(set(communicator.all_gather_inline(self._call, b"%x" % reader.version))) > 1:
            raise _Replaced
        plan, rest = self._on_all(lambda: self._plan(reader, state, strict))
        self._read_together(reader.check_files)
        self._on_all(functools.partial(shielded, reader.read_fetched))
        self._on_all(plan.apply)
        return rest

    def _plan(self, reader: CheckpointReader, state: Any, strict: bool) -> tuple[LoadPlan, Any]:
        rank, size = self._communicator.global_rank, self._communicator.size
        plan, content, extras = LoadPlan(reader, state, strict, rank, size), reader.content, {}
        if reader.is_ours:
            content = with_all_parts(content, rank, size)
            extras = content.pop(file_format.EXTRAS, {})
        if isinstance(state, Stateful):
            plan.add_object(state, content, f"the {state.__class__.__name__}")
            return plan, {}
        if state:
            plan.add_state(state, content, extras.get("gradients", {}))
        if isinstance(content, Mapping) and (state or reader.is_ours):
            return plan, {key: plan.unasked(value) for key, value in content.items() if key not in (state or ())}
        return plan, reader.read(content)

    def _on_all(self, work: Callable[[], T]) -> T:
        return run_or_raise_on_all(self._communicator, self._call, work)

    def _share_on_host(self) -> Share:
        """Ranks that read one and the same file each check only their share of it."""
        communicator, location = self._communicator, self._location
        identity = repr(location.identity()).encode()
        hosts = [process.network for process in communicator.processes.values()]
        files = list(zip(hosts, communicator.all_gather_inline(self._call, identity), strict=False))
        mine = files[communicator.group_rank]
        return Share(files[: communicator.group_rank].count(mine), files.count(mine))

    def _read_together(self, work: Callable[[], T]) -> T:
        """All ranks come to one verdict on the checkpoint, and only if none has met an error of another kind."""
        results: list[T] = []

        def attempt() -> Exception | None:
            try:
                results.append(shielded(work))
            except (DamagedCheckpointError, CheckpointFileNotFoundError) as error:
                # Its frames would keep the files open.
                return error.with_traceback(None)
            return None

        errors = list(filter(None, self._communicator.all_gather_object(self._call, self._on_all(attempt))))
        for error in errors:
            if isinstance(error, CheckpointFileNotFoundError):
                self._look_again(error.file)
        if errors:
            raise errors[0]
        return results.pop()

    def _look_again(self, missing: StoragePath) -> None:
        """Returns if the file is missing for good, and on every rank."""
        # A save removes the shards that it has replaced. They are missing only if the index goes on naming them.
        mine = self._on_all(lambda: (missing.exists(), shards_named_in(self._location)))
        seen, named = zip(*self._communicator.all_gather_object(self._call, mine), strict=True)
        if all(seen) or not self._named.issuperset(filter(None, named)):
            self._named.update(filter(None, named))
            raise _Replaced
        if any(seen):
            blind = [rank for rank, exists in zip(self._communicator.ranks, seen, strict=True) if not exists]
            raise UnseenCheckpointError(
                errno.ENOENT,
                f"{name_ranks(blind)} cannot see the checkpoint {self._location}, which the other ranks can. Keep it "
                "on a filesystem that all ranks share, or copy it to each host",
                str(missing),
            )
