"""Accelerator tensors, which stay on their device and travel on the torch group's own backend (NCCL).

The communicator has compared fingerprints on the host before it calls anything here. All ranks are group ranks.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.accelerator import default_backend
from fabricore.serialization.buffers import overwrite
from fabricore.transport.reduce import accumulator_of, mean_scale, reduce_local, unscaled_mean

# The backends' sums of these dtypes are what the CPU path computes.
_SUMMED_BY_BACKEND = frozenset({torch.float32, torch.float64, torch.int32, torch.int64, torch.int8, torch.uint8})


class DeviceGroup:
    """A torch process group, and the types of device whose tensors it carries."""

    def __init__(self, group: dist.ProcessGroup, device_types: Iterable[str]) -> None:
        # A strong reference would keep the group's connections open after `destroy_process_group`.
        self._group = weakref.ref(group)
        self.device_types = frozenset(device_types)
        self._group_rank = group.rank()
        self._global_ranks = dist.get_process_group_ranks(group)

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        assert group is not None
        return group

    def all_reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        """`target` may be `source`."""
        wide = accumulator_of(source.dtype)
        if op in ("sum", "mean") and wide in _SUMMED_BY_BACKEND:
            total = source.detach().to(wide, memory_format=torch.contiguous_format, copy=source is not target)
            # Without a copy, `to` ignores the memory format of a tensor that has gaps.
            total = total.contiguous()
            size = len(self._global_ranks)
            # A mean is scaled first, since its sum may be too large for the dtype.
            dist.all_reduce(total.mul_(mean_scale(size)) if op == "mean" else total, group=self.group)
            overwrite(target, unscaled_mean(total, size) if op == "mean" else total)
        else:
            # The backends differ from the CPU path on NaNs, bools and bitwise ops, so do the arithmetic here.
            parts = self.all_gather_stacked(source).unbind()
            overwrite(target, reduce_local(parts, op, parts[0]))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        staged = tensor if self._group_rank == root else _empty_like(tensor)
        if tensor.numel():
            dist.broadcast(_as_bytes(staged), self._global_ranks[root], group=self.group)
        overwrite(tensor, staged)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        for output, part in zip(outputs, self.all_gather_stacked(tensor), strict=True):
            overwrite(output, part)

    def all_gather_stacked(self, tensor: Tensor) -> Tensor:
        """A new tensor of shape `(size, ...)`, which the backend fills directly."""
        stack = torch.empty((len(self._global_ranks), *tensor.shape), dtype=tensor.dtype, device=tensor.device)
        if tensor.numel():
            torch_compat.all_gather_single(_as_bytes(stack), _as_bytes(tensor), group=self.group)
        return stack

    def send_recv(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
        staged = {peer: _empty_like(tensor) for peer, tensor in recvs.items()}
        operations = [
            dist.P2POp(function, _as_bytes(tensor), self._global_ranks[peer], self.group)
            for function, tensors in ((dist.isend, sends), (dist.irecv, staged))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        # On NCCL, `wait` only orders the current stream after the transfer. It does not block the host.
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        for peer, part in staged.items():
            overwrite(recvs[peer], part)


class SoloDeviceGroup(DeviceGroup):
    """A group of one, whose collectives are copies on the device."""

    def __init__(self) -> None:
        """It needs no process group."""

    def all_reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        overwrite(target, source)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        """The root has the tensor already."""

    def all_gather_stacked(self, tensor: Tensor) -> Tensor:
        return tensor.detach()[None].clone(memory_format=torch.contiguous_format)


def device_group_of(group: dist.ProcessGroup) -> DeviceGroup | None:
    """The group as a `DeviceGroup`, if it has an accelerator backend. gloo does not count: it lacks most calls."""
    # Unlike `get_backend`, which says "undefined" if none was named, this gives text such as "cpu:gloo,cuda:nccl".
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    # Our own backend hands each kind of tensor to the default backend for it.
    backends |= {kind: default_backend(torch.device(kind)) for kind, name in backends.items() if name == "fabricore"}
    device_types = [kind for kind, name in backends.items() if kind != "cpu" and name not in ("gloo", "fabricore")]
    return DeviceGroup(group, device_types) if device_types else None


def _as_bytes(tensor: Tensor) -> Tensor:
    """The backends lack several dtypes, and all of them have bytes. A contiguous tensor gives a view."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # One element counts as contiguous whatever its stride, and a view as bytes needs a stride of 1.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _empty_like(tensor: Tensor) -> Tensor:
    """Contiguous, so that `_as_bytes` gives a view for the backend to fill."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
