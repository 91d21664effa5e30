"""Tensors that may be split over ranks, handled without importing DTensor where there is none."""

import inspect
import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn

from fabricore._utils.tree import duck_type

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(value: Any) -> TypeGuard["DTensor"]:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


Sharded = duck_type("Sharded", is_sharded)


def is_fsdp_unit(module: nn.Module) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return kind is not None and isinstance(module, kind)


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def shard_like(whole: Tensor, like: Tensor, device: torch.device | None = None) -> Tensor:
    """This rank's part of a tensor that every rank has, placed as `like` is. Needs no communication."""
    if not is_sharded(like) or is_sharded(whole):
        return whole.to(like.device)
    from torch.distributed.tensor import DTensor, distribute_tensor

    if "src_data_rank" in inspect.signature(distribute_tensor).parameters:
        part = distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)
    else:
        # torch 2.6 would scatter from one rank.
        part = DTensor.from_local(whole.detach(), like.device_mesh).redistribute(placements=like.placements)
    # A view would keep the whole tensor alive.
    return part.to(device or like.device, copy=True)


def gather_whole(tensor: Tensor) -> Tensor:
    """Every rank that has a part must call this."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor().detach() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def whole_copy(tensor: Tensor, copies: dict[int, Any]) -> Tensor:
    """A whole copy on the CPU. `copies` is a memo as for `deepcopy`, so that a tensor met twice stays one."""
    if id(tensor) not in copies:
        whole = gather_whole(tensor).detach().to("cpu", copy=True)
        copies[id(tensor)] = nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else whole
    return copies[id(tensor)]  # type: ignore[no-any-return]
