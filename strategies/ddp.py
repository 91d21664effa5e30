"""Data parallelism with one process for each device."""

import contextlib
import inspect
from contextlib import AbstractContextManager
from typing import Any, Literal

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fabricore._utils import torch_compat
from fabricore._utils.timeouts import Timeout
from fabricore.collectives import Collective
from fabricore.collectives.c10d.ddp_group import CheckedProcessGroup
from fabricore.strategies.replicas import ReplicaStrategy
from fabricore.training.averaging.buckets import BucketOptions
from fabricore.training.ddp import Replicated
from fabricore.training.dtensor import is_sharded
from fabricore.training.init import copy_from_first_rank
from fabricore.training.module import FabricModule, Gather, plain_module
from fabricore.training.sync_norm import enable_on_cpu


class DDPStrategy(ReplicaStrategy):
    """Every rank has the whole model, and gradients are averaged in the backward pass.

    Args:
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
        start_method: `"fork"` makes the ranks of `launch(fn)` forks of the caller, for what cannot be pickled. With
            `"popen"` the caller is rank 0 and the script runs again for the others, so all that it sets up applies.
        check_replicas: Whether a step or a save raises if the ranks differ in their weights, steps or optimizer
            settings. By default the class's attribute of that name decides, which a subclass may set to false.
        **ddp_kwargs: For `DistributedDataParallel`. The attribute of that name holds them for each later `setup`.

    Raises:
        TypeError: For a keyword that `DistributedDataParallel` does not take.

    Example:
        ```python
        Fabric(strategy=DDPStrategy(bucket_cap_mb=50), devices=4)
        ```
    """

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: Timeout | None = None,
        *,
        start_method: Literal["spawn", "fork", "popen"] = "spawn",
        check_replicas: bool | None = None,
        **ddp_kwargs: Any,
    ) -> None:
        super().__init__(process_group_backend, timeout, start_method=start_method, check_replicas=check_replicas)
        known = inspect.signature(DistributedDataParallel.__init__).parameters.keys() - {"self", "module"}
        if unknown := sorted(ddp_kwargs.keys() - known):
            raise TypeError(
                f"DDPStrategy does not take {', '.join(unknown)}. Devices and precision are arguments of `Fabric`, "
                f"and DistributedDataParallel takes: {', '.join(sorted(known))}."
            )
        self.ddp_kwargs = ddp_kwargs

    def _collectives(self) -> tuple[Collective, Collective | None]:
        mesh = self.ddp_kwargs.get("device_mesh")
        collective = self.context.collective(mesh.get_group() if mesh else self.ddp_kwargs.get("process_group"))
        return collective, collective

    def setup_module(self, module: nn.Module) -> nn.Module:
        options, plain = dict(self.ddp_kwargs), plain_module(module)
        if "device_mesh" in options and any(map(is_sharded, module.parameters())):
            # Over tensor parallelism, torch swaps the parameters in every pass.
            return DistributedDataParallel(module, **options)
        collective, replicas = self._collectives()
        enable_on_cpu(plain)
        if replicas is None or not any(parameter.requires_grad for parameter in module.parameters()):
            # DDP refuses a module with nothing to train, such as a teacher. It may still be unfrozen later.
            if options.get("init_sync", True):
                copy_from_first_rank((*module.parameters(), *module.buffers()), collective)
            self._group().add_module(plain, BucketOptions(), torch_compat.ignored_by_ddp(plain))
            return module
        options.pop("device_mesh", None)
        options["process_group"] = CheckedProcessGroup(replicas, "DDP")
        if self.root_device.type != "cpu" and {p.device for p in module.parameters()} == {self.root_device}:
            options.setdefault("device_ids", [self.root_device.index])
        if options.get("mixed_precision") is not None:
            # This option is a part of torch's reducer.
            return DistributedDataParallel(module, **options)
        return Replicated(module, self._group(), **options)

    def build_wrapper(self, module: nn.Module, gather: Gather | None = None) -> FabricModule:
        # With DDP on the outside, torch.compile cuts the graph at the buckets, and `fullgraph=True` still works.
        return FabricModule(torch_compat.uncompiled(module), self.setup_module(module), self.precision, gather)

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        return module.no_sync() if enabled and isinstance(module, DistributedDataParallel) else contextlib.nullcontext()
