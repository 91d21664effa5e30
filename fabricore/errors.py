"""The errors of a distributed run. A bad argument is a plain `ValueError` or `TypeError` instead."""

import copy
from collections.abc import Iterable
from typing import Any

__all__ = [
    "CollectiveTimeoutError",
    "DesyncError",
    "DivergenceError",
    "FabricoreError",
    "RankDiedError",
    "RemoteError",
    "SerializationError",
    "UsageError",
]


class FabricoreError(RuntimeError):
    """The base of all errors here. Raised itself for a call made in the wrong state, such as before `launch`."""

    # Set by `mark_secondary`, and read by the launcher when it looks for the root cause among the ranks' errors.
    _is_secondary: bool = False
    _rank_exit: Any = None


class RemoteError(FabricoreError):
    """Another rank raised an exception, which this one carries as text.

    Ranks that were waiting for the failed one get it. The caller of `launch` gets the exception itself, and a
    `RemoteError` only if that cannot be rebuilt. A rank that ended without an exception is a `RankDiedError`.

    Attributes:
        rank: The global rank that raised.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class RankDiedError(FabricoreError):
    """A rank's process was killed or exited. One that lives but does not arrive is a `CollectiveTimeoutError`.

    Attributes:
        rank: The global rank that died.
        exitcode: Negative for a signal, and `None` where only another launcher knows it.
    """

    def __init__(self, message: str, rank: int | None = None, exitcode: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.exitcode = exitcode


class DesyncError(FabricoreError):
    """The ranks made different calls, or one finished while others waited for it. Waiting longer cannot help."""


class DivergenceError(FabricoreError):
    """A step, a save or `Fabric.check_replicas` has found that the replicas differ. The group stays usable.

    Attributes:
        ranks: The global ranks that differ from the majority, ascending. Empty if there is no majority.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class CollectiveTimeoutError(FabricoreError):
    """Some ranks did not arrive in time. Unlike after a `DesyncError`, they might have done so later.

    Attributes:
        missing_ranks: Their global ranks, ascending.
    """

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = sorted(missing_ranks)


class SerializationError(FabricoreError):
    """An object cannot be pickled or is over the size limit. It leaves the group usable."""


# The names below are not public. Users catch these errors by their base classes.


class UsageError(FabricoreError, ValueError):
    """A call that cannot work in this state or place. Like `io.UnsupportedOperation`, it is both kinds of error."""


class UnpicklableArgumentError(SerializationError, TypeError):
    """An argument of `launch` cannot be sent to the ranks."""


class DamagedCheckpointError(FabricoreError):
    """A checkpoint's bytes are not those that were written."""


class CheckpointFileNotFoundError(FileNotFoundError):
    """A checkpoint, or one of its files, is missing."""

    # The `StoragePath` of that file.
    file: Any = None


class UnseenCheckpointError(CheckpointFileNotFoundError):
    """Only some ranks can see a checkpoint, which may well be whole."""


def mark_secondary(error: FabricoreError, rank_exit: Any = None) -> FabricoreError:
    """Record that `error` only follows from a fault on another rank, with that rank's `RankExit` if it has ended."""
    error._is_secondary, error._rank_exit = True, rank_exit
    return error


def reported_exit(error: BaseException) -> Any:
    """The `RankExit` that `mark_secondary` was given, or `None`."""
    return error._rank_exit if isinstance(error, FabricoreError) else None


def is_secondary(error: BaseException) -> bool:
    """Whether `error` only follows from a fault on another rank of the same world."""
    if isinstance(error, FabricoreError) and error._is_secondary:
        return True
    # Any exception that was rebuilt from another rank's has `remote_rank`. If `launch` raised it, it also has
    # `other_failures`, and then that other rank belongs to a world that this process started.
    return hasattr(error, "remote_rank") and not hasattr(error, "other_failures")


def copy_error(error: FabricoreError, prefix: str = "") -> FabricoreError:
    """The same error without a traceback, so that raising it again neither grows one nor keeps frames alive."""
    duplicate = copy.copy(error)
    duplicate.args = (f"{prefix}{error}",)
    return duplicate
