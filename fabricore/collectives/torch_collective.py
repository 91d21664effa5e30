"""The collective over torch's process groups."""

import operator
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import Self

from fabricore._utils import torch_compat
from fabricore._utils.env import variables_set, where_unset
from fabricore._utils.timeouts import DEFAULT_TIMEOUT, Timeout, to_seconds, torch_timeout
from fabricore.collectives.collective import Collective
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.room import agree_on_room
from fabricore.collectives.world import World, join_world
from fabricore.control.fingerprint import Call
from fabricore.errors import FabricoreError

_NEW_GROUP_HINT = "Every rank of the world must make every group, with the same ranks, even if it is not a member."


class _WithTimeout(Communicator):
    """A communicator as seen by a collective with another timeout. All its other state is shared with the original.

    A group has one communicator, so that a call on one collective matches the same call on another.
    """

    # A slot hides the entry of the same name in the shared `__dict__`.
    __slots__ = ("timeout",)

    def __init__(self, communicator: Communicator, timeout: float) -> None:
        self.__dict__ = communicator.__dict__
        self.timeout = timeout


class TorchCollective(Collective):
    """Works on torch's default group, or on its own after `create_group`.

    Members on one Linux host exchange objects and CPU tensors through shared memory, and others through gloo.
    Accelerator tensors use the group's backend.

    Args:
        timeout: How long a call waits for the other ranks. By default, as long as the default group's calls do.

    Example:
        ```python
        collective = TorchCollective(timeout=60).setup()  # Under torchrun, which sets RANK and the other variables.
        collective.all_reduce(torch.ones(1))
        collective.teardown()
        ```
    """

    def __init__(self, timeout: Timeout | None = None) -> None:
        self._timeout = None if timeout is None else to_seconds(timeout)
        self._reset()

    def _reset(self) -> None:
        self._world: World | None = None
        self._own_communicator: Communicator | None = None
        # Set when this works on a subgroup. Outside the group there are ranks but no group.
        self._ranks: tuple[int, ...] | None = None
        self._group: weakref.ref[dist.ProcessGroup] | None = None
        self._owns_group = False
        # Whether this made the default group or a group in it, and so keeps it alive.
        self._holds_world = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no group."""
        return {**vars(self), **vars(TorchCollective(self._timeout))}

    @classmethod
    def is_available(cls) -> bool:
        return dist.is_available()

    @classmethod
    def is_initialized(cls) -> bool:
        return dist.is_available() and dist.is_initialized()

    @classmethod
    def init_group(cls, **kwargs: Any) -> None:
        dist.init_process_group(**kwargs)

    @classmethod
    def new_group(cls, **kwargs: Any) -> Any:
        return dist.new_group(**kwargs)

    @classmethod
    def destroy_group(cls, group: Any) -> None:
        if group in torch_compat.process_groups():
            dist.destroy_process_group(group)

    def setup(self, main_address: str | None = None, main_port: str | int | None = None, **kwargs: Any) -> Self:
        if (timeout := kwargs.pop("timeout", None)) is not None:
            self._timeout = to_seconds(timeout)
        if self.is_initialized():
            if self._ranks is None:
                # The next call looks it up again, with the timeout as it is now.
                self._own_communicator = None
            return self
        World.current()  # This closes the world of a default group that the user has destroyed.
        if kwargs.get("backend") is None and not torch.cuda.is_available():
            kwargs["backend"] = "gloo"
        port = None if main_port is None else str(main_port)
        with variables_set(where_unset({"MASTER_ADDR": main_address, "MASTER_PORT": port})):
            communicator = join_world(self._init_group_once_met, self._timeout or DEFAULT_TIMEOUT, kwargs)
        TorchCollective.manages_default_group = True
        self._use(World.of_default_group(communicator.timeout))
        self._own_communicator, self._holds_world = communicator, True
        return self

    def _init_group_once_met(self, **kwargs: Any) -> None:
        """`device_id` may be a function of the local rank, which is known only now if the launcher did not tell it."""
        if callable(kwargs.get("device_id")) and (world := World.current()) is not None:
            kwargs["device_id"] = kwargs["device_id"](world.local_rank)
        self.init_group(**kwargs)

    def create_group(self, **kwargs: Any) -> Self:
        world = self._join()
        if self._ranks is not None:
            raise FabricoreError("This collective already has a group. Call `teardown` first, or make another one.")
        ranks = _check_ranks(kwargs.pop("ranks", None), world.size)
        if (timeout := kwargs.pop("timeout", None)) is not None:
            self._timeout = to_seconds(timeout)
        seconds = self._timeout or world.timeout
        if not kwargs.get("use_local_synchronization"):
            # Late ranks and different lists are then errors, where torch would hang.
            everyone = world.communicator_for(_default_group(), world.timeout)
            agree_on_room(everyone, Call("new_group", str(list(ranks)), _NEW_GROUP_HINT, _NEW_GROUP_HINT), len(ranks))
        with variables_set(world.interfaces):
            group = self.new_group(ranks=list(ranks), timeout=torch_timeout(seconds), **kwargs)
            self._ranks, self._own_communicator, self._holds_world = ranks, None, True
            if world.rank in ranks:
                self._group, self._owns_group = weakref.ref(group), True
                self._own_communicator = world.communicator_for(group, seconds)
        return self

    def teardown(self) -> Self:
        world = World.current()
        if world is not None and world is self._world:
            if self._owns_group and self._group is not None:
                world.leave(self._own_communicator, self._group())
                self.destroy_group(self._group())
            world.collectives.discard(self)
            # The world ends with the last collective that needs it. A default group of ours also stays while the user
            # has made groups in it, since destroying it would destroy those.
            is_held = any(user._holds_world or not world.owns_default_group for user in world.collectives)
            if not is_held and (not world.owns_default_group or len(torch_compat.process_groups()) == 1):
                world.end("left", sys.exc_info()[1])
        self._reset()
        if not self.is_initialized():
            TorchCollective.manages_default_group = False
        return self

    @property
    def group(self) -> Any:
        if self._ranks is None:
            return dist.group.WORLD
        return dist.GroupMember.NON_GROUP_MEMBER if self._group is None else self._group()

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._ranks or tuple(range(_default_group().size()))

    @property
    def rank(self) -> int:
        if self._own_communicator is not None:
            return self._own_communicator.group_rank
        rank = _default_group().rank()
        if self._ranks is None:
            return rank
        return self._ranks.index(rank) if rank in self._ranks else -1

    def _use(self, world: World) -> None:
        if self._world is not world:
            self._reset()
            self._world = world
        world.collectives.add(self)

    def _join(self) -> World:
        _default_group()
        self._use(World.of_default_group(self._timeout or DEFAULT_TIMEOUT))
        assert self._world is not None
        return self._world

    def _communicator_if_member(self) -> Communicator | None:
        # A collective on the default group opens its communicator at first use, and again for a new default group.
        if self._own_communicator is None or (
            self._own_communicator.is_closed and self._ranks is None and self.is_initialized()
        ):
            if self._ranks is not None and self._group is None:
                return None
            world = self._join()
            seconds = self._timeout or world.timeout
            shared = world.communicator_for(self.group, seconds)
            self._own_communicator = shared if shared.timeout == seconds else _WithTimeout(shared, seconds)
        return self._own_communicator


def wrap_process_group(group: dist.ProcessGroup) -> TorchCollective:
    """A collective on a torch group that someone else made. It lasts as long as the default group."""
    world = World.of_default_group(DEFAULT_TIMEOUT)
    wrapper: TorchCollective | None = world.wrappers.get(group.group_name)
    if wrapper is None or wrapper.group is not group:
        wrapper = world.wrappers[group.group_name] = TorchCollective()
        wrapper._world = world
        wrapper._ranks, wrapper._group = tuple(dist.get_process_group_ranks(group)), weakref.ref(group)
        wrapper._own_communicator = world.communicator_for(group, world.timeout)
    return wrapper


def leave_world(collective: TorchCollective) -> None:
    """Tear down, and end the world even if other collectives or the user's own groups are still in it."""
    world = World.current()
    if world is not None and world is collective._world:
        world.end("left", sys.exc_info()[1])
    collective.teardown()


def _default_group() -> dist.ProcessGroup:
    if not TorchCollective.is_initialized() or dist.group.WORLD is None:
        raise FabricoreError("There is no process group. Call `setup()` on the collective, or `fabric.launch`, first.")
    return dist.group.WORLD


def _check_ranks(ranks: Any, world_size: int) -> tuple[int, ...]:
    try:
        members = sorted(map(operator.index, range(world_size) if ranks is None else ranks))
    except TypeError:
        raise TypeError(f"ranks must be a list of global ranks, not {ranks!r}.") from None
    if not members or len(set(members)) != len(members) or members[0] < 0 or members[-1] >= world_size:
        raise ValueError(f"ranks={members} must name at least one rank, each once, from 0 to {world_size - 1}.")
    return tuple(members)
