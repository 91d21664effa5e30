"""A folder of checkpoints by step, of which only the newest are kept."""

import operator
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Protocol

from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.text import name_ranks
from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.state import Filter
from fabricore.checkpoint.storage import StoragePath, StrPath, storage_path
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call
from fabricore.errors import CheckpointFileNotFoundError, DamagedCheckpointError

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.ckpt")
_DRAFT = re.compile(rf"\.{_NAME.pattern}\.[0-9a-f]{{16}}\.tmp")
_SAME_FOLDER = "Every rank must pass the same folder."


class Saver(Protocol):
    """What a series needs of a strategy."""

    @property
    def global_rank(self) -> int: ...

    def load_checkpoint(self, path: StrPath, state: Any, strict: bool, weights_only: bool, /) -> Any: ...

    def _save_in_background(
        self, path: StrPath, state: Mapping[str, Any], filter: Filter | None, then: Callable[[], None] | None
    ) -> Future[None]: ...

    def _finish_save(self) -> None: ...

    def _communicator_or_solo(self) -> Communicator: ...


class Checkpoints:
    """The checkpoints `step-00000100.ckpt` and so on in one folder. Make it with `Fabric.checkpoints`.

    Every rank calls each method. Other files in the folder are left alone.
    """

    def __init__(self, saver: Saver, folder: StrPath, keep: int) -> None:
        self._saver, self._folder = saver, storage_path(folder).absolute()
        self._keep = _whole_number("keep", keep, least=1)
        # The steps that `restore` has skipped. They do not count towards `keep`.
        self._damaged: set[int] = set()

    def save(self, state: Mapping[str, Any], step: int) -> Future[None]:
        """Save in the background as `Fabric.save(..., blocking=False)` does, and then remove the older checkpoints.

        Args:
            state: As for `Fabric.save`.
            step: Orders the checkpoints. One that has this step already is replaced.

        Raises:
            OSError: If the previous save has failed and nobody has asked its future. Nothing was removed then.
            TypeError: If `step` is not a whole number.
        """
        step = _whole_number("step", step, least=0)
        return self._saver._save_in_background(self._path(step).path, state, None, lambda: self._prune(step))

    def restore(self, state: dict[str, Any], strict: bool = True, *, weights_only: bool | None = None) -> int | None:
        """Load the newest whole checkpoint and return its step, or `None` if there is none.

        A damaged or incomplete one is skipped with a warning. Arguments and other errors are those of `Fabric.load`.
        """
        self.wait()
        communicator, call = self._saver._communicator_or_solo(), Call("restore", repr(str(self._folder)), _SAME_FOLDER)
        steps = communicator.broadcast_object(call, run_or_raise_on_all(communicator, call, self._steps), 0)
        for step in steps:
            path = self._path(step)
            seen = communicator.all_gather_object(call, path.exists())
            if blind := [rank for rank, exists in zip(communicator.ranks, seen, strict=True) if seen[0] and not exists]:
                # Skipping it would start the run again from nothing, and then remove good checkpoints.
                raise FileNotFoundError(f"{name_ranks(blind)} cannot see {path}. Use a folder that all ranks share.")
            try:
                self._saver.load_checkpoint(path.path, state, strict, weights_only is not False)
            except (DamagedCheckpointError, CheckpointFileNotFoundError) as error:
                self._damaged.add(step)
                warn_once_for_job(self._saver.global_rank, f"Skipping the damaged checkpoint of step {step}. {error}")
            else:
                return int(step)
        return None

    def wait(self) -> None:
        """Wait for the save that is in flight, and raise its error unless somebody has asked its future."""
        self._saver._finish_save()

    def _path(self, step: int) -> StoragePath:
        return self._folder / f"step-{step:08d}.ckpt"

    def _steps(self) -> list[int]:
        """Newest first."""
        if self._folder.exists() and not self._folder.is_folder():
            raise NotADirectoryError(f"{self._folder} is a file. Name a folder, or read that file with `fabric.load`.")
        return sorted((int(match[1]) for match in map(_NAME.fullmatch, self._folder.names()) if match), reverse=True)

    def _prune(self, saved: int) -> None:
        """On rank 0, once step `saved` is whole. That one stays, since later ones may be damaged for all we know."""
        self._damaged.discard(saved)
        steps = self._steps()
        usable = [step for step in steps if step not in self._damaged and _is_committed(self._path(step))]
        kept = {saved, *usable[: self._keep]}
        for step in steps:
            if step not in kept and (step < saved or step in usable):
                self._path(step).discard()
        for name in self._folder.names():
            if (match := _DRAFT.fullmatch(name)) and int(match[1]) < saved:
                (self._folder / name).discard_unless_held()


def _is_committed(path: StoragePath) -> bool:
    return not path.is_folder() or (path / file_format.INDEX).exists()


def _whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number
