"""Data parallelism in one process, with a thread for each device."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from fabricore._utils import torch_compat
from fabricore.ops.data_parallel import Method, ParallelModule
from fabricore.strategies.base import Strategy
from fabricore.training.module import FabricModule, Gather


class DataParallelStrategy(Strategy):
    """Each forward pass copies the model to the devices, divides the batch among them, and joins the outputs.

    There is one rank, which loads whole batches and computes the loss on the first device.

    Example:
        ```python
        model = Fabric(strategy="dp", devices=2).setup(model)
        ```
    """

    runs_in_one_process = True

    def setup_module(self, module: nn.Module) -> nn.Module:
        devices = self.settings.devices
        return module if len(devices) == 1 else ParallelModule(module, devices)

    def build_wrapper(self, module: nn.Module, gather: Gather | None = None) -> FabricModule:
        if len(self.settings.devices) == 1:
            return super().build_wrapper(module, gather)
        plain = torch_compat.uncompiled(module)
        if module is not plain:
            warnings.warn(
                'strategy="dp" makes new replicas for every call, so the module runs uncompiled. To keep it compiled, '
                'use strategy="ddp".',
                stacklevel=4,
            )
        return _WithReplicas(plain, self.setup_module(plain), self.precision, gather)


class _WithReplicas(FabricModule):
    def _call_as_forward(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Each replica must run the method on itself."""
        return self.forward(Method(method.__func__), *args, **kwargs)  # type: ignore[attr-defined]
