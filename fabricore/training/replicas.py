"""torch's DistributedDataParallel, adjusted so that evaluation is silent and a resumed run repeats its bits."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fabricore import _torch_private


class Replicated(_torch_private.FixedBuckets, DistributedDataParallel):
    """torch hands out rank 0's buffers at the start of the forward pass that follows a training step. If that is an
    evaluation on one rank, it waits for ever. So the strategy calls `share_buffers` when the step is over instead."""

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
            _torch_private.broadcast_buffers(self)
            self.require_forward_param_sync = False
