"""The high-level collectives, implemented once for every strategy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from fabricore._utils.timeouts import Timeout, to_seconds
from fabricore._utils.torch_compat import no_compile
from fabricore.collectives import Collective, objects
from fabricore.collectives.arguments import index_of
from fabricore.collectives.collective import channel_of, named_barrier
from fabricore.collectives.groups import Group, resolve_group
from fabricore.control.fingerprint import describe
from fabricore.ops import nested, uneven

T = TypeVar("T")

_BARRIER = describe("barrier")
_ALL_GATHER_OBJECT = describe("all_gather_object")


class Communication(ABC):
    """These return new values and never change their input. `group` is a collective from `new_group`; `src` and
    `dst` are global ranks and default to the group's first member."""

    @abstractmethod
    def _joined_collective(self) -> Collective:
        """The collective of the whole world, which must have been joined."""

    def _collective_for(self, group: Group) -> Collective:
        return self._joined_collective() if group is None else resolve_group(group)

    @no_compile
    def barrier(self, name: str | None = None, group: Group = None) -> None:
        """Wait for every rank. Ranks must agree on `name`."""
        named_barrier(self._collective_for(group), _BARRIER if name is None else describe("barrier", repr(name)))

    @no_compile
    def monitored_barrier(self, timeout: Timeout | None = None, name: str | None = None, group: Group = None) -> None:
        """A barrier with its own deadline. Every waiting rank learns the full list of absent ranks."""
        call = describe("monitored_barrier", "" if name is None else repr(name))
        named_barrier(self._collective_for(group), call, None if timeout is None else to_seconds(timeout))

    @no_compile
    def all_gather_object(self, obj: T, group: Group = None) -> list[T]:
        """Every rank's object, by rank."""
        return objects.all_gather(channel_of(self._collective_for(group)), _ALL_GATHER_OBJECT, obj)

    @no_compile
    def gather_object(self, obj: T, dst: int | None = None, group: Group = None) -> list[T] | None:
        """Every rank's object on `dst`, and `None` elsewhere."""
        communicator = channel_of(self._collective_for(group))
        root = index_of(communicator, dst, "dst")
        return objects.gather(communicator, describe("gather_object", f"dst={communicator.ranks[root]}"), obj, root)

    @no_compile
    def broadcast(self, obj: T, src: int | None = None, group: Group = None) -> T:
        """A copy of the object of `src`."""
        communicator = channel_of(self._collective_for(group))
        root = index_of(communicator, src, "src")
        received: T = objects.broadcast(
            communicator, describe("broadcast", f"src={communicator.ranks[root]}"), obj, root
        )
        return received

    @no_compile
    def scatter_object(self, objs: Sequence[T] | None, src: int | None = None, group: Group = None) -> T:
        """This rank's item of the list that `src` passes."""
        communicator = channel_of(self._collective_for(group))
        root = index_of(communicator, src, "src")
        item: T = objects.scatter(
            communicator, describe("scatter_object", f"src={communicator.ranks[root]}"), objs, root
        )
        return item

    def all_reduce(self, data: Any, group: Group = None, reduce_op: Any = "mean", sync_grads: bool = False) -> Any:
        """Reduce tensors, numbers and arrays in any nesting, matched by key."""
        return nested.all_reduce(self._collective_for(group), data, reduce_op, sync_grads)

    def all_gather(self, data: Any, group: Group = None, sync_grads: bool = False) -> Any:
        """Stack each tensor, number or array in `data` to `(world_size, ...)`."""
        return nested.all_gather(self._collective_for(group), data, sync_grads)

    def gather_all_tensors(self, tensor: Tensor, group: Group = None, sync_grads: bool = False) -> list[Tensor]:
        """Every rank's tensor, by rank. Any dimension may differ or be 0."""
        return uneven.gather_copies(self._collective_for(group), tensor, sync_grads)
