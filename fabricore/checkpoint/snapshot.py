"""Copying a checkpoint's content into host memory, so that training can go on while it is written."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from fabricore._utils.tree import find_leaves
from fabricore.serialization.buffers import tensor_error
from fabricore.training.dtensor import is_sharded, local_part


class Snapshots:
    """Keeps the buffers of the last copy for the next one. Fresh memory takes several times as long to fill."""

    def __init__(self) -> None:
        self._buffers: dict[object, list[Tensor]] = {}

    def clear(self) -> None:
        self._buffers = {}

    @torch.no_grad()
    def take(self, content: Any, copies_shards: bool) -> Any:
        """A deep copy with its tensors on the CPU, which is valid until the next one is taken.

        Without `copies_shards`, sharded tensors in it are the originals.
        """
        tensors = {id(tensor): tensor for tensor in find_leaves(content, Tensor)}
        memo: dict[int, Any] = {}
        # Tied weights are different objects in a `state_dict`, and get one buffer.
        aliases: dict[object, list[Tensor]] = defaultdict(list)
        for key, tensor in tensors.items():
            if is_sharded(tensor) and not copies_shards:
                memo[key] = tensor
            elif is_sharded(tensor) or _is_ordinary(tensor):
                aliases[_identity_of(tensor)].append(tensor)
            elif not tensor.is_leaf:
                memo[key] = tensor.detach().clone()
        groups = list(aliases.values())
        for group, buffer in zip(groups, self._buffers_for([group[0] for group in groups]), strict=True):
            local_part(buffer).copy_(local_part(group[0]))
            for tensor in group:
                view = buffer.detach().requires_grad_(tensor.requires_grad)
                memo[id(tensor)] = nn.Parameter(view, view.requires_grad) if type(tensor) is nn.Parameter else view
        return copy.deepcopy(content, memo)

    def _buffers_for(self, tensors: list[Tensor]) -> list[Tensor]:
        """Buffers that no longer fit are freed before new ones are made, so that there is never a second copy."""
        layouts = [_layout_of(tensor) for tensor in tensors]
        reused = [kept.pop() if (kept := self._buffers.get(layout)) else None for layout in layouts]
        kept, self._buffers = None, {}
        buffers = []
        for tensor, layout, buffer in zip(tensors, layouts, reused, strict=True):
            if buffer is None:
                buffer = torch.empty_like(tensor.detach(), device="cpu")
            buffers.append(buffer)
            self._buffers.setdefault(layout, []).append(buffer)
        return buffers


def _is_ordinary(tensor: Tensor) -> bool:
    """Other tensors, such as sparse and quantized ones and those of subclasses, know how to copy themselves."""
    return tensor_error(tensor) is None and (type(tensor) in (Tensor, nn.Parameter) or not tensor.is_cpu)


def _identity_of(tensor: Tensor) -> object:
    """Equal for tensors that show the same memory in the same way."""
    return _layout_of(tensor), tensor.device, local_part(tensor).data_ptr() or id(tensor)


def _layout_of(tensor: Tensor) -> object:
    sharding = (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg(), sharding
