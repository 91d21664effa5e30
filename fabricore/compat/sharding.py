"""Lightning's strategies that split a model, on fabricore's. Their checkpoints are fabricore's too."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

from lightning.fabric import strategies as lightning
from lightning.fabric.plugins import FSDPPrecision
from lightning.fabric.strategies.fsdp import _move_torchmetrics_to_device
from lightning.fabric.utilities.seed import reset_seed
from torch import Tensor, nn
from torch.optim import Optimizer

import fabricore
from fabricore import strategies
from fabricore.checkpoint.storage import storage_path
from fabricore.compat.strategies import OnRanks, convert
from fabricore.strategies.setup import prepare_optimizer


class _Sharded(OnRanks):
    def setup_environment(self) -> None:
        reset_seed()
        super().setup_environment()

    def setup_module(self, module: nn.Module) -> Any:
        """fabricore's wrapper keeps the result apart from `module`. Only then does Lightning route marked methods."""
        prepared = self._core.setup_module(module)
        _move_torchmetrics_to_device(prepared, self.root_device)
        return prepared

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return prepare_optimizer(self._core.strategy, optimizer)

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        return self.setup_module(module), [self.setup_optimizer(optimizer) for optimizer in optimizers], scheduler

    def clip_gradients_norm(
        self, module: Any, optimizer: Optimizer, max_norm: float, norm_type: float = 2, error_if_nonfinite: bool = True
    ) -> Any:
        # Lightning's FSDP never raises for such a norm.
        is_strict = error_if_nonfinite and not isinstance(self, lightning.FSDPStrategy)
        return self._core.clip_gradients(module, optimizer, None, max_norm, norm_type, is_strict)

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self._core.clip_gradients(module, optimizer, clip_val=clip_val)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError(f"{type(self).__name__} takes no storage_options. Put them in fsspec's configuration.")
        self._core.save(self.broadcast(path), state, filter)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = self.broadcast(path)
        if isinstance(state, nn.Module | Optimizer):
            self._core.load_raw(path, state, strict, weights_only=weights_only)
            return {}
        if weights_only is None and isinstance(self, lightning.FSDPStrategy):
            # Lightning's FSDP reads any object from a checkpoint that is one file.
            weights_only = storage_path(path).is_folder()
        return self._core.load(path, state, strict, weights_only=weights_only)


class FSDPStrategy(_Sharded, lightning.FSDPStrategy):
    """`fully_shard` in place of `FullyShardedDataParallel`, which also makes it run on a CPU."""

    def _attach(self, num_nodes: int) -> None:
        super()._attach(num_nodes)
        plugin: Any = self.precision
        convert(plugin, _ShardedPrecision)
        plugin._core = self._core

    def _core_precision(self) -> str:
        return self.precision.precision

    def _core_strategy(self, **common: Any) -> strategies.Strategy:
        options = {name: value for name, value in self._fsdp_kwargs.items() if value is not None}
        recompute = self._activation_checkpointing_kwargs
        mode, nodes, per_node = self.sharding_strategy.name, self.num_nodes, self.num_processes
        # fabricore has no names for these two, which are layouts of the others.
        layouts = {"NO_SHARD": (nodes * per_node, 1), "_HYBRID_SHARD_ZERO2": (nodes, per_node)}
        mesh = options.pop("device_mesh", layouts.get(mode))
        shape = None if mesh is None else tuple(getattr(mesh, "shape", mesh))
        return strategies.FSDPStrategy(
            auto_wrap_policy=_as_function(options.pop("auto_wrap_policy", None)),
            activation_checkpointing_policy=_as_function(recompute.get("auto_wrap_policy", recompute.get("check_fn"))),
            sharding_strategy="SHARD_GRAD_OP" if mode in layouts else mode,
            device_mesh=(1, *shape) if shape is not None and len(shape) == 1 else shape,
            state_dict_type=self._state_dict_type,
            cpu_offload=self.cpu_offload,
            mixed_precision=self.mixed_precision,
            **common,
            **options,
        )

    def module_sharded_context(self) -> AbstractContextManager[Any]:
        """Without it, `torch.distributed.fsdp.wrap.wrap` returns its argument, which `setup` then shards."""
        return contextlib.nullcontext()


def _as_function(policy: Any) -> Any:
    """torch's `CustomPolicy` is the one policy that cannot be called."""
    return getattr(policy, "_lambda_fn", policy)


class _ShardedPrecision(FSDPPrecision):
    """Lightning's plugin autocasts only on CUDA, and its scaler knows only `FullyShardedDataParallel`."""

    _core: fabricore.Fabric

    @property
    def scaler(self) -> Any:  # type: ignore[override]
        return self._core.strategy.precision.scaler

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._core.autocast()

    def backward(self, tensor: Tensor, model: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        self._core.backward(tensor, *args, **kwargs)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        self._core.strategy.precision.unscale(optimizer, self._core.strategy.collective)


class ModelParallelStrategy(_Sharded, lightning.ModelParallelStrategy):
    def _core_strategy(self, **common: Any) -> strategies.Strategy:
        if self._data_parallel_size == "auto":
            self._data_parallel_size = self.num_nodes
        if self._tensor_parallel_size == "auto":
            self._tensor_parallel_size = self.num_processes
        sizes = self._data_parallel_size, self._tensor_parallel_size
        return strategies.ModelParallelStrategy(
            self._parallelize_fn, *sizes, self._save_distributed_checkpoint, **common
        )

    def setup_environment(self) -> None:
        super().setup_environment()
        strategy: Any = self._core.strategy
        self._device_mesh = strategy.device_mesh
