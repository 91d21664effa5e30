"""The running rank's collective, kept here so that `group=None` never has to import upward."""

import torch.distributed as dist

from fabricore.collectives.collective import Collective
from fabricore.collectives.single_device import SingleDeviceCollective
from fabricore.collectives.torch_collective import TorchCollective, collective_around

Group = Collective | dist.ProcessGroup | None

# Those of the strategies that are set up, innermost last.
running: list[Collective] = []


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
        return collective_around(group)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("This rank is not a member of the group. Only members may make calls in it.")
    raise TypeError(f"group must be a Collective, a torch process group or None, not {group!r}.")
