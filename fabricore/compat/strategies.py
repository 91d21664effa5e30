"""Subclasses of Lightning's strategies, which leave everything that involves other ranks to a `fabricore.Fabric`.

The user's strategy object becomes an instance of one of these. It keeps its arguments, attributes and base classes.
"""

import copy
import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import strategies as lightning
from lightning.fabric.plugins import Precision as PrecisionPlugin
from lightning.fabric.strategies.launchers.launcher import _Launcher
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities.rank_zero import rank_zero_only
from torch import Tensor, nn
from torch.optim import Optimizer

import fabricore
from fabricore import strategies
from fabricore._utils.rng import RngState
from fabricore.collectives import Collective
from fabricore.compat import prepare_rank
from fabricore.launch.processes.inheritance import rank_preparation
from fabricore.training import step_watch
from fabricore.training.precision import Precision

T = TypeVar("T")


def convert(obj: object, counterpart: Any) -> None:
    """Change the class of an object of Lightning's. A user's subclass stays in front, and `super()` reaches ours."""
    cls: Any = type(obj)
    if not issubclass(cls, counterpart):
        obj.__class__ = counterpart if issubclass(counterpart, cls) else _combined(cls, counterpart)


@functools.cache
def _combined(subclass: type, counterpart: type) -> type:
    return type(subclass.__name__, (subclass, counterpart), {"__module__": subclass.__module__})


class OnFabricore(lightning.Strategy):
    """The base of all. Attributes that Lightning's strategy lacks, such as `collective`, are those of fabricore's."""

    _core: fabricore.Fabric

    def _attach(self, num_nodes: int) -> None:
        """Make `_core`, once Lightning has chosen the devices and the precision."""
        self._make_core(strategies.SingleDeviceStrategy(), [self.root_device])

    def _make_core(self, strategy: strategies.Strategy, devices: list[torch.device], **options: Any) -> None:
        kind = devices[0].type
        wanted = len(devices) if kind == "cpu" else [device.index or 0 for device in devices]
        self._core = fabricore.Fabric(accelerator=kind, strategy=strategy, devices=wanted, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_core" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._core.strategy, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OnFabricore":
        """Every set-up module holds the strategy, and a copy of one belongs to the same world."""
        return self


class SingleDeviceStrategy(OnFabricore, lightning.SingleDeviceStrategy):
    """There are no other ranks, so nothing of Lightning's is replaced."""


class DataParallelStrategy(OnFabricore, lightning.DataParallelStrategy):
    """There are no other ranks, so nothing of Lightning's is replaced."""


class OnRanks(OnFabricore, lightning.ParallelStrategy):
    """The launch and the collectives of the strategies that have a process for each device."""

    _process_group_backend: str | None
    _timeout: Any

    def _core_strategy(self, **common: Any) -> strategies.Strategy:
        """fabricore's strategy for this one's arguments. `common` are those that all of them take."""
        raise NotImplementedError

    def _core_precision(self) -> str | None:
        """By default Lightning's precision plugin casts and scales, and fabricore computes with what it is given."""
        return None

    def _attach(self, num_nodes: int) -> None:
        # Lightning's "spawn" and "forkserver" both mean fresh processes. Its sharding strategies always use "popen".
        method = vars(self).get("_start_method", "popen").replace("forkserver", "spawn")
        strategy = self._core_strategy(
            process_group_backend=self._process_group_backend, timeout=self._timeout, start_method=method
        )
        assert self.parallel_devices is not None
        self._make_core(strategy, self.parallel_devices, num_nodes=num_nodes, precision=self._core_precision())
        self._launcher = _RanksLauncher(self._core, method)
        self._backward_sync_control = _SyncControl(self._core)
        self._set_world_ranks()

    @property
    def _has_ranks(self) -> bool:
        return "_core" in vars(self) and self._core.strategy.context.is_joined

    def _place(self, name: str) -> int:
        """Lightning asks while it is still reading the arguments, and then only its cluster environment can answer."""
        return int(getattr(self._core if "_core" in vars(self) else super(), name))

    global_rank = property(operator.methodcaller("_place", "global_rank"))
    local_rank = property(operator.methodcaller("_place", "local_rank"))
    node_rank = property(operator.methodcaller("_place", "node_rank"))
    world_size = property(operator.methodcaller("_place", "world_size"))

    def _set_world_ranks(self) -> None:
        if "_core" in vars(self) and self.cluster_environment is not None:
            self.cluster_environment.set_global_rank(self.global_rank)
            self.cluster_environment.set_world_size(self.world_size)
            rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def setup_environment(self) -> None:
        # The launcher has done this already, unless Lightning's `fabric run` has started the ranks.
        self._core.strategy.setup_environment()
        if self._core_precision() is None:
            self._core.strategy.precision = _StepsThrough(self.precision)
        assert self.accelerator is not None
        self.accelerator.setup_device(self.root_device)
        self._process_group_backend = str(dist.get_backend())
        self._set_world_ranks()

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        return self._core.strategy.optimizer_step(optimizer, **kwargs)

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Lightning ignores the name, so it may differ by rank. It does wait for the GPU, as NCCL's barrier does."""
        if self._has_ranks:
            if self.root_device.type == "cuda":
                torch.cuda.synchronize(self.root_device)
            self._core.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        if not self._has_ranks:
            return obj
        received = self._core.broadcast(obj, src)
        return obj if src == self.global_rank else received

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return self._core.all_gather(tensor, _subgroup(group), sync_grads) if self._has_ranks else tensor

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """In place, so the mean of integers is rounded towards zero."""
        if not isinstance(tensor, Tensor) or not self._has_ranks:
            return tensor
        collective = self._core.strategy.context.collective(_subgroup(group))
        if collective.rank < 0:
            return tensor
        is_mean = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
        # Autograd does not see the exchange, as it does not see torch's.
        data = tensor.data if tensor.requires_grad else tensor
        if is_mean and tensor.is_floating_point() and self._process_group_backend != "gloo":
            collective.all_reduce(data, "mean")
            return tensor
        collective.all_reduce(data, "sum" if is_mean or reduce_op is None else reduce_op)
        if not is_mean:
            return tensor
        # On gloo Lightning divides afterwards, and that step is part of the graph.
        size = collective.world_size
        return tensor.div_(size) if tensor.is_floating_point() else tensor.copy_(tensor / size)


def _subgroup(group: Any) -> Any:
    """Lightning passes the default group for `None`."""
    return None if group is dist.group.WORLD else group


class DDPStrategy(OnRanks, lightning.DDPStrategy):
    """Checkpoints and clipping need no other rank, so they stay Lightning's."""

    def _core_strategy(self, **common: Any) -> strategies.Strategy:
        return strategies.DDPStrategy(**common)

    def setup_module(self, module: nn.Module) -> Any:
        return self._replicate(module)

    def _replicate(self, module: nn.Module, **options: Any) -> nn.Module:
        strategy: Any = self._core.strategy
        # Scripts change `_ddp_kwargs` between models, to find unused parameters in only one of them.
        strategy.ddp_kwargs = {**self._ddp_kwargs, **options}
        # The errors of drift name this argument, which Lightning takes for one of torch's.
        strategy.check_replicas = strategy.ddp_kwargs.pop("check_replicas", True)
        replicated: nn.Module = strategy.setup_module(module)
        if replicated is not module:
            # torch copies and pickles DDP only on its default group. A copy is made without waiting for other ranks.
            vars(replicated).update(
                __deepcopy__=lambda memo: self._replicate(copy.deepcopy(module, memo), init_sync=False),
                __reduce_ex__=lambda protocol: (operator.getitem, ((module,), 0)),
            )
        return replicated


class _StepsThrough(Precision):
    """Lets Lightning's plugin take the step, between the checks that fabricore's strategy makes around it."""

    def __init__(self, plugin: PrecisionPlugin) -> None:
        super().__init__()
        self._plugin = plugin

    def step(self, optimizer: Optimizer, collective: Collective, /, *args: Any, **kwargs: Any) -> Any:
        return step_watch.unwatched(self._plugin.optimizer_step, optimizer, **kwargs)


class _SyncControl(_BackwardSyncControl):
    def __init__(self, core: fabricore.Fabric) -> None:
        self._core = core

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[Any]:
        return self._core.strategy.no_backward_sync(module, enabled)


class _RanksLauncher(_Launcher):
    def __init__(self, core: fabricore.Fabric, start_method: str) -> None:
        self._core = core
        self.start_method = start_method

    @property
    def is_interactive_compatible(self) -> bool:
        return self.start_method != "popen"

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.start_method == "popen":
            # As in Lightning, each rank gets its own result, and the ranks stay together afterwards.
            self._core.launch()
            return function(*args, **kwargs)

        def call(_: fabricore.Fabric, random_state: RngState) -> Any:
            # Under an outer launcher, Lightning's ranks each keep their own.
            random_state.restore()
            return function(*args, **kwargs)

        # Fresh ranks import the user's modules, which must find the same names in Lightning as they did here.
        token = rank_preparation.set(prepare_rank)
        try:
            return self._core.launch(call, RngState.capture([]))
        finally:
            rank_preparation.reset(token)
