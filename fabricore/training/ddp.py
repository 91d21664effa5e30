"""Keeping the ranks' copies of a module alike."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fabricore._utils import torch_compat
from fabricore._utils.text import spec_of
from fabricore.collectives import Collective
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.training.dtensor import is_sharded


class Replicated(torch_compat.FixedBuckets, DistributedDataParallel):
    """torch's DDP, adjusted so that evaluation does not communicate and a resumed run repeats its bits.

    torch hands out rank 0's buffers at the start of the forward pass that follows a training step. If that is an
    evaluation on one rank, it waits for ever. So the strategy calls `share_buffers` when the step is over instead.
    """

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        if options.get("init_sync", True):
            self.require_forward_param_sync = False
        self.has_synced = False
        self._has_sync_norm = any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_sync_norm and self.module.training:
            # It talks over torch's own group, where nothing would notice a rank that has stopped.
            self.process_group.barrier()
        if not self.has_synced and torch.is_grad_enabled():
            self.has_synced = self.require_backward_grad_sync
        if torch.is_grad_enabled() and (self.module.training or any(layer.training for layer in self.module.modules())):
            return super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        is_due, self.require_forward_param_sync = self.require_forward_param_sync, False
        try:
            return super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self.require_forward_param_sync = is_due

    def share_buffers(self) -> None:
        if self.modules_buffers and self.will_sync_module_buffers():  # type: ignore[no-untyped-call]
            torch_compat.broadcast_buffers(self)
            self.require_forward_param_sync = False


def share_statistics(norms: Iterable[nn.Module], collective: Collective) -> None:
    """Give every rank the running statistics of rank 0, in one exchange."""
    buffers = [buffer.data for norm in norms for buffer in norm.buffers(recurse=False) if buffer.is_floating_point()]
    if buffers := [buffer for buffer in buffers if not is_sharded(buffer)]:
        flat = torch.cat([buffer.flatten() for buffer in buffers])
        call = Call("optimizer.step", spec_of(flat), order_hint=UNEVEN_DATA)
        resolve_communicator(collective).broadcast(call, flat, root=0)
        for buffer, values in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(values.view_as(buffer))
