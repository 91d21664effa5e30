"""What torch's iterator and a loader's own code find in place of its samplers, indices and collate function."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, get_worker_info

from fabricore._utils.rng import derive_seed, seed_cpu
from fabricore.data.set_epoch import set_epochs_in_worker


class BatchRequest:
    """The indices of one batch, on their way to a worker.

    A worker unpickles a request just before it fetches the batch. That seeds its generators and gives the plain
    indices, so the dataset needs no wrapper, and a batch does not depend on what its worker did before.
    """

    __slots__ = ("_arguments",)
    # In a worker: the number of the batch that it is fetching.
    current = 0

    def __init__(self, index: Any, number: int, seed: int, epochs: Mapping[str, int] | None) -> None:
        self._arguments = index, number, seed, epochs

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_request, self._arguments


def _open_request(index: Any, number: int, seed: int, epochs: Mapping[str, int] | None) -> Any:
    if epochs and (info := get_worker_info()) is not None:
        set_epochs_in_worker(info.dataset, epochs)
    seed_cpu(derive_seed(seed, number))
    BatchRequest.current = number
    return index


class Numbering:
    """A collate function for batches that may overtake each other. It adds the number of each."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> tuple[int, Any]:
        return BatchRequest.current, self._collate(samples)


class IndexSampler:
    """The sampler that torch's iterator holds. With persistent workers it outlasts the epoch.

    Between epochs it does not refer to the loader. In a reference cycle, workers would live until the garbage collector
    runs, which it may do in a new worker.
    """

    def __init__(self, plain: Any) -> None:
        # A loader that keeps its own iterator may be used without its set-up.
        self._plain = plain
        self.current: DividedSampler | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._plain if self.current is None else self.current)

    def __len__(self) -> int:
        return len(self._plain if self.current is None else self.current)


class PlacedIndexSampler(IndexSampler):
    """torchdata skips no batches of a sampler that has these methods. Ours starts at the right place."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Any) -> None:
        pass


class _StandIn:
    """Reads and writes the attributes of `_original`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_original"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)


class DividedSampler(_StandIn):
    """What a subclass of `DataLoader` finds in place of its sampler or batch sampler."""

    def __init__(self, original: Any, iterate: Callable[[], Iterator[Any]], length: Callable[[], int]) -> None:
        vars(self).update(_original=original, _iterate=iterate, _length=length)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Subclasses choose what to do by `isinstance`."""
        return self._original.__class__  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return self._length()  # type: ignore[no-any-return]


class BatchesOf(_StandIn, BatchSampler):
    """The user's batch sampler over another sampler. Changes to its size reach the user's."""

    def __init__(self, original: Any, sampler: Any) -> None:
        vars(self).update(_original=original, sampler=sampler)
