"""Tensors that may be split over ranks, handled without importing DTensor where there is none."""

import inspect
import math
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


def class_name(module: nn.Module) -> str:
    """As the user knows it. `fully_shard` gives a module another class."""
    return type(module).__name__.removeprefix("FSDP" if is_fsdp_unit(module) else "")


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def count_pieces(tensor: Tensor) -> int:
    """Into how many different parts the tensor is cut. Any other ranks hold copies of those."""
    if not is_sharded(tensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def shard_of(tensor: Tensor) -> tuple[int, ...]:
    """Equal on ranks that hold the same part of the tensor."""
    if not is_sharded(tensor):
        return ()
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return tuple(index for placement, index in places if not placement.is_replicate())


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
