"""What the ranks compare before they recover from a failed run."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from fabricore._utils import torch_compat
from fabricore.errors import FabricoreError


class GroupCensus(NamedTuple):
    """One rank's groups."""

    # The id of each communicator, by the name of its group.
    communicators: dict[str, str]
    # How many collectives the rank has started on each of torch's own backends, by the names of group and backend.
    calls: dict[tuple[str, str], int]
    # torch names a new group by this count.
    groups_made: int

    @classmethod
    def take(cls, communicators: dict[str, str]) -> "GroupCensus":
        # gloo's own count includes sends, which differ between members that are in step.
        on_gloo = {entry.group: entry.number for entry in torch_compat.recorded_collectives()}
        calls: dict[tuple[str, str], int] = {}
        for group in torch_compat.process_groups():
            if type(group) is dist.ProcessGroup:
                calls[group.group_name, "gloo"] = on_gloo.get(group.group_name, 0)
            if (count := torch_compat.nccl_calls_so_far(group)) is not None:
                calls[group.group_name, "NCCL"] = count
        return cls(communicators, calls, torch_compat.groups_made())


def check_in_step(censuses: Sequence[GroupCensus]) -> None:
    """Raise if some rank has a collective pending on one of torch's backends. A later call would be paired with it."""
    first: dict[tuple[str, str], int] = {}
    for census in censuses:
        for key, count in census.calls.items():
            if first.setdefault(key, count) != count:
                raise FabricoreError(
                    f"The ranks have made different numbers of calls on {key[1]}, which cannot be brought back in step."
                )
