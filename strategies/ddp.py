"""Data parallelism with one process for each device."""

import contextlib
import inspect
import weakref
from contextlib import AbstractContextManager
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fabricore.collectives.options import Timeout
from fabricore.collectives.process_group import CheckedProcessGroup
from fabricore.strategies.base import Strategy
from fabricore.training.module import FabricModule
from fabricore.training.replicas import Replicated


class DDPStrategy(Strategy):
    """Every rank has the whole model, and gradients are averaged in the backward pass.

    Args:
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
        start_method: `"fork"` makes the ranks of `launch(fn)` forks of the caller, for what cannot be pickled.
        **ddp_kwargs: For `DistributedDataParallel`.
    """

    # The set-up modules that have buffers, in an order that is the same on every rank.
    _with_buffers: tuple[weakref.ref[Replicated], ...] = ()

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

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_with_buffers": ()}

    def teardown(self) -> None:
        self._with_buffers = ()
        super().teardown()

    def setup_module(self, module: nn.Module) -> nn.Module:
        if not any(parameter.requires_grad for parameter in module.parameters()):
            # DDP refuses a module with nothing to train, such as a teacher.
            return module
        options = dict(self._ddp_kwargs)
        if "device_mesh" not in options:
            options["process_group"] = CheckedProcessGroup(self._collective_for(options.get("process_group")), "DDP")
        if self.root_device.type == "cuda" and {p.device for p in module.parameters()} == {self.root_device}:
            options.setdefault("device_ids", [self.root_device.index])
        replicated = Replicated(module, **options)
        if replicated.modules_buffers:
            self._with_buffers = (*(ref for ref in self._with_buffers if ref() is not None), weakref.ref(replicated))
        return replicated

    def _wrap_module(self, plain: nn.Module, compiled: nn.Module | None) -> FabricModule:
        # With DDP on the outside, torch.compile cuts the graph at the buckets, and `fullgraph=True` still works.
        return FabricModule(plain, self.setup_module(plain if compiled is None else compiled), self.precision)

    def backward(self, tensor: Tensor, module: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        super().backward(tensor, module, *args, **kwargs)
        self._share_buffers()

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # For loops that call `loss.backward()` themselves.
        self._share_buffers()
        return super().optimizer_step(optimizer, *args, **kwargs)

    def _share_buffers(self) -> None:
        for ref in self._with_buffers:
            if (replicated := ref()) is not None:
                replicated.share_buffers()

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        return module.no_sync() if enabled and isinstance(module, DistributedDataParallel) else contextlib.nullcontext()
