"""Data parallelism with one process for each device."""

import contextlib
import functools
import inspect
import weakref
from contextlib import AbstractContextManager
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fabricore._utils import torch_compat
from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.timeouts import Timeout
from fabricore.collectives.c10d.ddp_group import CheckedProcessGroup
from fabricore.collectives.groups import resolve_communicator
from fabricore.strategies.base import Strategy
from fabricore.training.ddp import Replicated, gradient_versions
from fabricore.training.drift import AveragedParameters, DriftCheck
from fabricore.training.init import copy_from_first_rank
from fabricore.training.module import FabricModule, Gather, plain_module
from fabricore.training.recovery import Replicas


class DDPStrategy(Strategy):
    """Every rank has the whole model, and gradients are averaged in the backward pass.

    Args:
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
        start_method: `"fork"` makes the ranks of `launch(fn)` forks of the caller, for what cannot be pickled. With
            `"popen"` the caller is rank 0 and the script runs again for the others, so all that it sets up applies.
        check_replicas: Whether to warn when the ranks' weights differ, or a parameter that DDP does not average is
            stepped. By default the class's attribute of that name decides, which a subclass may set to false.
        **ddp_kwargs: For `DistributedDataParallel`. The attribute of that name holds them for each later `setup`.

    Raises:
        TypeError: For a keyword that `DistributedDataParallel` does not take.

    Example:
        ```python
        Fabric(strategy=DDPStrategy(find_unused_parameters=True), devices=4)
        ```
    """

    check_replicas: bool = True

    # `None` until a module has been set up with that check on.
    _averaged: AveragedParameters | None = None
    # The set-up modules, in an order that is the same on every rank.
    _replicated: tuple[weakref.ref[Replicated], ...] = ()

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: Timeout | None = None,
        *,
        start_method: Literal["spawn", "fork", "popen"] = "spawn",
        check_replicas: bool | None = None,
        **ddp_kwargs: Any,
    ) -> None:
        super().__init__(process_group_backend, timeout, start_method=start_method)
        known = inspect.signature(DistributedDataParallel.__init__).parameters.keys() - {"self", "module"}
        if unknown := sorted(ddp_kwargs.keys() - known):
            raise TypeError(
                f"DDPStrategy does not take {', '.join(unknown)}. Devices and precision are arguments of `Fabric`, "
                f"and DistributedDataParallel takes: {', '.join(sorted(known))}."
            )
        self.ddp_kwargs = ddp_kwargs
        if check_replicas is not None:
            self.check_replicas = check_replicas

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_replicated": (), "_averaged": None}
        state.pop("_replicas", None)
        return state

    def teardown(self) -> None:
        self._replicated, self._averaged = (), None
        vars(self).pop("_replicas", None)
        super().teardown()

    def setup_module(self, module: nn.Module) -> nn.Module:
        options = dict(self.ddp_kwargs)
        collective = self.context.collective(options.get("process_group"))
        communicator = resolve_communicator(collective)
        is_checked = self.check_replicas and communicator.size > 1
        if is_checked:
            self._averaged = self._averaged or AveragedParameters(self.global_rank)
            self._averaged.add(plain_module(module))
        if not any(parameter.requires_grad for parameter in module.parameters()):
            # DDP refuses a module with nothing to train, such as a teacher.
            if options.get("init_sync", True):
                copy_from_first_rank((*module.parameters(), *module.buffers()), collective)
            return module
        if "device_mesh" not in options:
            options["process_group"] = CheckedProcessGroup(collective, "DDP")
        if self.root_device.type != "cpu" and {p.device for p in module.parameters()} == {self.root_device}:
            options.setdefault("device_ids", [self.root_device.index])
        replicated = Replicated(module, **options)
        if "device_mesh" not in options:
            self._replicas.add_model(replicated, resolve_communicator(collective))
        if is_checked and "device_mesh" not in options:
            ignored, plain = replicated.parameters_to_ignore, plain_module(module)
            parameters = {name: parameter for name, parameter in plain.named_parameters() if name not in ignored}
            replicated.drift = DriftCheck(type(plain).__name__, parameters, communicator)
        self._replicated = (*(ref for ref in self._replicated if ref() is not None), weakref.ref(replicated))
        return replicated

    def build_wrapper(self, module: nn.Module, gather: Gather | None = None) -> FabricModule:
        # With DDP on the outside, torch.compile cuts the graph at the buckets, and `fullgraph=True` still works.
        return FabricModule(torch_compat.uncompiled(module), self.setup_module(module), self.precision, gather)

    def backward(self, tensor: Tensor, module: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        # A model that expects no reduction may still get gradients, from a call that went round its wrapper.
        models = self._models
        idle = [model for model in models if not (model.expects_reduction or model.has_local_gradients)]
        before = [gradient_versions(model) for model in idle]
        super().backward(tensor, module, *args, **kwargs)
        for model, versions in zip(idle, before, strict=True):
            model.has_local_gradients = gradient_versions(model) != versions
        for model in models:
            if model.drift is not None:
                model.drift.warn()

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        for model in self._models:
            # The step ends the passes that were still open. Those of other optimizers' models need their buffers.
            if model.buffers_are_due and _trains(optimizer, model):
                model.share_buffers()
        result = super().optimizer_step(optimizer, *args, **kwargs)
        if self._averaged is not None:
            self._averaged.warn_of_others(optimizer)
        for model in self._models:
            if model.has_local_gradients and self.world_size > 1 and _trains(optimizer, model):
                model.has_local_gradients = False
                warn_once_for_job(
                    self.global_rank,
                    f"{type(plain_module(model.module)).__name__} took a step with gradients that were not averaged, "
                    "so the ranks drift apart. Call the module that `fabric.setup` returned, not the original or one "
                    "of its layers, and make the last pass before a step outside `no_backward_sync`.",
                )
        return result

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        return module.no_sync() if enabled and isinstance(module, DistributedDataParallel) else contextlib.nullcontext()

    def recover(self) -> None:
        super().recover()
        for model in self._models:
            model.abandon_pass()
        self._replicas.optimizers = self.context.optimizers
        self._replicas.realign(self.context.communicator())

    @functools.cached_property
    def _replicas(self) -> Replicas:
        return Replicas()

    @property
    def _models(self) -> list[Replicated]:
        return [model for ref in self._replicated if (model := ref()) is not None]


def _trains(optimizer: Optimizer, model: nn.Module) -> bool:
    stepped = {p for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
    return not stepped.isdisjoint(model.parameters())
