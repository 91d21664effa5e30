"""A folder of checkpoints by step, of which only the newest are kept."""

import errno
import operator
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.text import name_error
from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.draft import is_unfinished
from fabricore.checkpoint.saver import Saver, Steps
from fabricore.checkpoint.storage import StoragePath, StrPath, storage_path
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call
from fabricore.control.watchdog import log
from fabricore.errors import (
    CheckpointFileNotFoundError,
    DamagedCheckpointError,
    FabricoreError,
    UnseenCheckpointError,
)

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.ckpt")
_DRAFT = re.compile(rf"\.{_NAME.pattern}\.[0-9a-f]{{16}}\.(tmp|whole)")
_SAME_FOLDER = "Every rank must pass the same folder."
_ATTEMPTS = 200  # For a folder whose checkpoints another job removes before they can be read.


class Checkpoints:
    """The checkpoints `step-00000100.ckpt` and so on in one folder. Make it with `Fabric.checkpoints`.

    Every rank calls each method. Other files in the folder are left alone.
    """

    def __init__(self, saver: Callable[[], Saver], before_save: Callable[[], None], folder: StrPath, keep: int) -> None:
        self._saver, self._before_save, self._folder = saver, before_save, storage_path(folder).absolute()
        self._keep = _whole_number("keep", keep, least=1)

    def save(self, state: Mapping[str, Any], step: int) -> Future[None]:
        """Save in the background as `Fabric.save(..., blocking=False)` does, and then remove the older checkpoints.

        Args:
            state: As for `Fabric.save`.
            step: Orders the checkpoints. One of this run that has this step already is replaced.

        Raises:
            FileExistsError: If the folder has checkpoints that this run has neither restored from nor written.
            OSError: If the previous save has failed and nobody has asked its future. Nothing was removed then.
            TypeError: If `step` is not a whole number.
        """
        step, saver, known = _whole_number("step", step, least=0), self._saver(), self._known()

        def before() -> None:
            if saver.communicator.group_rank == 0:
                with file_format.writing(self._path(step)):
                    others = self._steps(known.own) - known.own - known.damaged
                if others:
                    raise FileExistsError(
                        errno.EEXIST,
                        f"{self._folder} holds checkpoints of another run, up to step {max(others)}. Call `restore` "
                        "before the first save to go on from them, or use another folder",
                    )
            self._before_save()
            # What a save that fails leaves behind is this run's too, but is no reason to remove an older one.
            known.damaged.update({step} - known.own)
            known.own.add(step)

        def after() -> None:
            known.damaged.discard(step)
            try:
                self._prune(known, step)
            except Exception as error:
                log.warning("Step %d is saved, but older checkpoints were not removed: %s", step, name_error(error))

        return saver.save(self._path(step).path, state, None, False, before, after)

    def restore(self, state: dict[str, Any], strict: bool = True, *, weights_only: bool | None = None) -> int | None:
        """Load the newest whole checkpoint and return its step. `None` means that no rank sees any checkpoint.

        A damaged or incomplete one is skipped with a warning. Arguments and other errors are those of `Fabric.load`.

        Raises:
            FabricoreError: If all checkpoints are damaged.
            FileNotFoundError: If only some ranks can see the newest.
        """
        self.wait()
        saver, known, skipped = self._saver(), self._known(), dict[int, Exception]()
        # A listing may miss both checkpoints while another job replaces one by the next.
        steps = self._steps_of_all_ranks() or self._steps_of_all_ranks()
        for _ in range(len(steps) + _ATTEMPTS):
            if (step := max(steps - skipped.keys(), default=None)) is None:
                break
            try:
                saver.load(self._path(step).path, state, strict, weights_only)
            except (DamagedCheckpointError, CheckpointFileNotFoundError) as error:
                steps = self._steps_of_all_ranks() or self._steps_of_all_ranks()
                # Otherwise another job has removed it, after saving a newer one.
                if step >= max(steps - skipped.keys(), default=step):
                    if isinstance(error, UnseenCheckpointError):
                        raise
                    skipped[step] = error.with_traceback(None)
                continue
            known.own.update(other for other in steps if other <= step)
            known.damaged = (known.damaged | skipped.keys()) - {step}
            for other, reason in skipped.items():
                message = f"Skipping the damaged checkpoint of step {other}. {reason}"
                warn_once_for_job(saver.communicator.global_rank, message)
            return step
        else:
            raise FabricoreError(f"Another job removes the checkpoints in {self._folder} faster than they can be read.")
        if skipped:
            raise DamagedCheckpointError(
                f"All {len(skipped)} checkpoint(s) in {self._folder} are damaged or incomplete. Mend one, or to begin "
                f"again, move them away or use another folder. {skipped[max(skipped)]}"
            )
        return None

    def wait(self) -> None:
        """Wait for the save that is in flight, and raise its error unless somebody has asked its future."""
        self._saver().background.finish()

    def _known(self) -> Steps:
        return self._saver().series.setdefault(self._folder.resolved().path, Steps())

    def _path(self, step: int) -> StoragePath:
        return self._folder / f"step-{step:08d}.ckpt"

    def _listed(self) -> set[int]:
        if not (names := self._folder.names()) and self._folder.is_file():
            raise NotADirectoryError(f"{self._folder} is a file. Name a folder, or read that file with `fabric.load`.")
        return {int(match[1]) for match in map(_NAME.fullmatch, names) if match}

    def _steps(self, trusted: set[int]) -> set[int]:
        """Without saves that never ended. Those in `trusted` are not looked at, which at a URL takes requests."""
        return {step for step in self._listed() if step in trusted or not is_unfinished(self._path(step))}

    def _steps_of_all_ranks(self) -> set[int]:
        communicator, call = self._saver().communicator, Call("restore", repr(str(self._folder)), _SAME_FOLDER)
        mine = run_or_raise_on_all(communicator, call, file_format.reading(self._folder)(lambda: self._steps(set())))
        return set().union(*communicator.all_gather_object(call, mine))

    def _prune(self, known: Steps, saved: int) -> None:
        """On rank 0, once step `saved` is whole. That one stays, since later ones may be damaged for all we know."""
        listed = self._listed()
        usable = sorted(listed & known.own - known.damaged, reverse=True)
        for step in sorted(listed - {saved, *usable[: self._keep]}):
            is_leftover = step < saved and (step in known.own or is_unfinished(self._path(step)))
            if step in usable or is_leftover:
                self._path(step).discard()
        for match in filter(None, map(_DRAFT.fullmatch, self._folder.names())):
            step = int(match[1])
            # A spare may be the only whole copy of a checkpoint that stays.
            if step < saved and not (step in usable[: self._keep] and self._path(step).spare()):
                (self._folder / match[0]).discard_unless_held()


def _whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number
