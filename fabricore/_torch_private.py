"""Every private torch name that fabricore uses, each with the reason. Look here first after a torch upgrade."""

from typing import Any

import torch
import torch.distributed as dist


def process_groups() -> list[dist.ProcessGroup]:
    """The groups that exist. torch has no public list, and destroying an unknown group is an error."""
    return list(dist.distributed_c10d._world.pg_map)


def work_from_future(future: "torch.futures.Future[Any]") -> dist.Work:
    """A finished `Work` for a Python process group. A Python subclass of `Work` costs a GIL round trip a call."""
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined,no-any-return]


def source_rank(work: Any) -> int:
    """Who sent an any-source receive. `dist.recv` asks the same way, but it cannot be waited on in a thread of ours."""
    return int(work._source_rank())


def print_options() -> dict[str, Any]:
    """The arguments of `set_printoptions`, which has no public getter."""
    return dict(vars(torch._tensor_str.PRINT_OPTS))


def abort_process_groups() -> None:
    """Destroying a NCCL group waits for its kernels, which never end once a peer is gone."""
    dist.distributed_c10d._abort_process_group()
