"""From the `group` argument of a call to the collective and the communicator that it stands for."""

import torch.distributed as dist
from torch import Tensor

from fabricore.collectives.collective import Collective
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.guard import guarded
from fabricore.collectives.single_device import SingleDeviceCollective
from fabricore.collectives.torch_collective import TorchCollective, wrap_process_group

Group = Collective | dist.ProcessGroup | None

# The collectives of the strategies that are set up, innermost last. This is per process on purpose: functions such as
# `ops.differentiable_all_reduce` are given no Fabric, and `group=None` must still find the running one's world.
running: list[Collective] = []


def is_inside_rank() -> bool:
    """Whether a strategy has made this process a rank of a world, and has not left it."""
    is_joined = any(not isinstance(collective, SingleDeviceCollective) for collective in running)
    return is_joined and TorchCollective.is_initialized()


def resolve_group(group: Group) -> Collective:
    """`None` is the running strategy's collective, else torch's default group, else this process alone."""
    if group is None:
        if running:
            return running[-1]
        if not TorchCollective.is_initialized():
            return SingleDeviceCollective()
        group = dist.group.WORLD
    if isinstance(group, Collective):
        return group
    if isinstance(group, dist.ProcessGroup):
        return wrap_process_group(group)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("This rank is not a member of the group. Only members may make calls in it.")
    raise TypeError(f"group must be a Collective, a torch process group or None, not {group!r}.")


def resolve_communicator(group: Group) -> Communicator:
    """The communicator of a `group` argument. Raises `ValueError` on a rank outside the group."""
    return resolve_group(group)._communicator()


def communicator_if_member(group: Group) -> Communicator | None:
    return resolve_group(group)._communicator_if_member()


def has_group(collective: Collective) -> bool:
    """Whether a collective from `create_group` has not been torn down."""
    return not isinstance(collective, TorchCollective) or collective._ranks is not None


# For a function whose argument `group` or `collective` says where it communicates.
guarded_by_group = guarded(lambda group=None, collective=None, **_: resolve_communicator(collective or group))


def checked_communicator(op: str, group: Group, *tensors: Tensor) -> Communicator:
    """`resolve_communicator` for the function `op`. If one of `tensors` cannot be sent, every member raises."""
    communicator = resolve_communicator(group)
    for tensor in tensors:
        communicator.check_tensor(op, tensor)
    return communicator
