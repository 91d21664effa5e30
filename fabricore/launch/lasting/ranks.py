"""The object that `fabric.start()` returns."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from typing_extensions import Self

from fabricore.errors import UsageError
from fabricore.launch.job import Job
from fabricore.launch.lasting.mapping import Dealer, map_in_place

T = TypeVar("T")
Item = TypeVar("Item")
P = ParamSpec("P")
# The class of the `Fabric` that has started them.
F = TypeVar("F", covariant=True)

# A function with its positional and keyword arguments, and whether every rank's result is wanted.
MakeJob = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any], bool], Job]


class Ranks(Protocol):
    """Runs jobs on ranks that are up already."""

    # Whether the caller is one of the ranks.
    is_in_place: bool
    # Why no more jobs can be run, once that is so.
    end: Exception | None

    def run(self, job: Job) -> list[Any]: ...

    def stop(self) -> None: ...


class LastingRanks(Generic[F]):
    """Ranks that keep their state from one `run` to the next, until `stop` or the end of a `with` block.

    They also end when this object is collected, and with the caller.
    """

    def __init__(self, ranks: Ranks, make_job: MakeJob, size: int) -> None:
        self._ranks, self._make_job, self._size = ranks, make_job, size
        # The call of `map` that has had the ranks last.
        self._dealers: list[Dealer] = []
        self._stop = weakref.finalize(self, _stop, ranks, self._dealers)
        _started.append(weakref.ref(self, _started.remove))

    def run(self, function: Callable[Concatenate[F, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function(fabric, *args, **kwargs)` on every rank, and return the result of rank 0.

        Raises:
            Exception: The first exception of any rank, as in `Fabric.launch`. The ranks and their state remain.
            RankDiedError: If a rank has died. The other ranks are ended, and the state is gone.
            FabricoreError: If the ranks have been stopped.

        Example:
            ```python
            ranks.run(lambda fabric: setattr(fabric.local, "model", fabric.setup(Net())))
            ```
        """
        result: T = self._run(function, args, kwargs, all_results=False)[0]
        return result

    def run_all(self, function: Callable[Concatenate[F, P], T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Like `run`, with the same arguments and errors, but returns every rank's result, by rank."""
        return self._run(function, args, kwargs, all_results=True)

    def map(self, function: Callable[[F, Item], T], items: Iterable[Item], /) -> Iterator[T]:
        """Call `function(fabric, item)` on whichever rank is free, and yield the results in the order of `items`.

        Items are read as they are needed, at most 64 for each rank ahead. The function cannot make collective calls.
        Where the caller is a rank, every rank passes the same items and gets all results.

        Raises:
            Exception: That of the function, after the earlier results and with a note that names the item. The ranks
                and their state remain.
            RankDiedError: If a rank has died.

        Example:
            ```python
            vectors = list(ranks.map(lambda fabric, text: fabric.local.encode(text), texts))
            ```
        """
        self._make_job(function, (None,), {}, True).check()
        if self._ranks.is_in_place:
            return map_in_place(self.run_all, self._size, function, iter(items))

        def run_all(served: Callable[..., None], *args: Any) -> list[Any]:
            return self._ranks.run(self._make_job(served, args, {}, True))

        def take_turn(dealer: Dealer) -> None:
            _pause(self._dealers)
            self._dealers.append(dealer)

        return Dealer(run_all, self._size, function, items).results(take_turn)

    def stop(self) -> None:
        """End the ranks, and drop their state. May be repeated."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<lasting ranks, {'running' if self._ranks.end is None else 'ended'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("lasting ranks can be used only in the process that started them")

    def _run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], all_results: bool
    ) -> list[Any]:
        job = self._make_job(function, args, kwargs, all_results)
        job.check()
        _pause(self._dealers)
        return self._ranks.run(job)


def _pause(dealers: list[Dealer]) -> None:
    while dealers:
        dealers.pop().pause()


def _stop(ranks: Ranks, dealers: list[Dealer]) -> None:
    _pause(dealers)
    ranks.stop()


# The oldest first. It is per process on purpose: `%%ranks` is given no object, and takes the latest.
_started: list[weakref.ref[LastingRanks[Any]]] = []


def latest_running() -> LastingRanks[Any] | None:
    """The ranks that this process has started last, among those that are still up."""
    alive = (ranks for reference in _started[::-1] if (ranks := reference()) is not None)
    return next((ranks for ranks in alive if is_running(ranks)), None)


def is_running(ranks: LastingRanks[Any]) -> bool:
    return ranks._ranks.end is None


def is_in_place(ranks: LastingRanks[Any]) -> bool:
    return ranks._ranks.is_in_place


def stopped_error() -> UsageError:
    return UsageError("These ranks have been stopped, and their state is gone. Call `fabric.start()` for new ones.")
