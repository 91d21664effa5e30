"""The errors of a distributed run. A bad argument is a plain `ValueError` or `TypeError` instead."""

from collections.abc import Iterable

__all__ = [
    "CollectiveTimeoutError",
    "DesyncError",
    "FabricoreError",
    "RankDiedError",
    "RemoteError",
    "SerializationError",
]


class FabricoreError(RuntimeError):
    """The base of all errors here. Raised itself for a call made in the wrong state, such as before `launch`."""


class RemoteError(FabricoreError):
    """Another rank raised an exception, which this one carries as text.

    Ranks that were waiting for the failed one get it. The caller of `launch` gets the exception itself, and a
    `RemoteError` only if that cannot be rebuilt. A rank that ended without an exception is a `RankDiedError`.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class RankDiedError(FabricoreError):
    """A rank's process was killed or exited. One that lives but does not arrive is a `CollectiveTimeoutError`.

    `exitcode` is negative for a signal, and `None` where only another launcher knows it.
    """

    def __init__(self, message: str, rank: int | None = None, exitcode: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.exitcode = exitcode


class DesyncError(FabricoreError):
    """The ranks made different calls, or one finished while others waited for it. Waiting longer cannot help."""


class CollectiveTimeoutError(FabricoreError):
    """The global ranks in `missing_ranks` did not arrive in time. Unlike after a `DesyncError`, they might have."""

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = sorted(missing_ranks)


class SerializationError(FabricoreError):
    """An object cannot be pickled or is over the size limit. Unlike the other errors, it leaves the group usable."""


class _UsageError(FabricoreError, ValueError):
    """A call that cannot work in this state or place. Like `io.UnsupportedOperation`, it is both kinds of error."""


class _UnpicklableArgumentError(SerializationError, TypeError):
    """An argument of `launch` cannot be sent to the ranks."""
