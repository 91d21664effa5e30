"""Data parallelism with one process for each device."""

import inspect
from typing import Any, Literal

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fabricore.collectives.options import Timeout
from fabricore.collectives.process_group import CheckedProcessGroup
from fabricore.strategies.base import Strategy


class DDPStrategy(Strategy):
    """Every rank has the whole model, and gradients are averaged in the backward pass.

    Args:
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
        start_method: `"fork"` makes the ranks of `launch(fn)` forks of the caller, for what cannot be pickled.
        **ddp_kwargs: For `DistributedDataParallel`.
    """

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: Timeout | None = None,
        *,
        start_method: Literal["spawn", "fork"] = "spawn",
        **ddp_kwargs: Any,
    ) -> None:
        super().__init__(process_group_backend, timeout)
        if start_method not in ("spawn", "fork"):
            raise ValueError(f'start_method must be "spawn" or "fork", not {start_method!r}.')
        known = inspect.signature(DistributedDataParallel.__init__).parameters.keys() - {"self", "module"}
        if unknown := sorted(ddp_kwargs.keys() - known):
            raise TypeError(
                f"DDPStrategy does not take {', '.join(unknown)}. Devices and precision are arguments of `Fabric`, "
                f"and DistributedDataParallel takes: {', '.join(sorted(known))}."
            )
        self._forks_caller = start_method == "fork"
        self._ddp_kwargs = ddp_kwargs

    def setup_module(self, module: nn.Module) -> nn.Module:
        options = dict(self._ddp_kwargs)
        if "device_mesh" not in options:
            options["process_group"] = CheckedProcessGroup(self._collective_for(options.get("process_group")), "DDP")
        if self.root_device.type == "cuda":
            options.setdefault("device_ids", [self.root_device.index])
        return DistributedDataParallel(module, **options)
