"""Data parallelism with parameters, gradients and optimizer state sharded over the ranks."""

import math
from typing import Any, Literal

import torch
from torch import nn

from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.timeouts import Timeout
from fabricore._utils.torch_compat import torch_is_at_least
from fabricore.collectives import Collective
from fabricore.strategies.base import StartMethod
from fabricore.strategies.mesh import MeshStrategy
from fabricore.training.fsdp import policies
from fabricore.training.fsdp.checks import require_fsdp, scalar_parameters
from fabricore.training.fsdp.policies import Policy
from fabricore.training.init import copy_from_first_rank, materialize, scatter_rows_from_first_rank, without_initializer

_SHARDING_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD")
# Arguments of `FullyShardedDataParallel` that tune it, or ask for what `fully_shard` and `setup` do anyway.
_NEEDLESS = "backward_prefetch device_id forward_prefetch limit_all_gathers sync_module_states use_orig_params".split()
# Lightning's other arguments. They are accepted with their default, which is `None`.
_UNSET = "checkpoint_io cluster_environment ignored_modules ignored_states process_group".split()
_INSTEAD = {
    "activation_checkpointing": "Pass activation_checkpointing_policy={Block}.",
    "param_init_fn": "Give each layer a `reset_parameters` method.",
    "precision": "Pass it to `Fabric`.",
    "accelerator": "Pass it to `Fabric`.",
    "parallel_devices": "Pass `devices` to `Fabric`.",
}


class FSDPStrategy(MeshStrategy):
    """torch's `fully_shard` on chosen layers and on the whole. Each such unit is gathered only while it runs.

    Args:
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
        auto_wrap_policy: The units: a set of classes, a function of a module, or a policy function from
            `torch.distributed.fsdp.wrap`. By default, items of lists and sequences with 2**20 parameters or more.
        activation_checkpointing_policy: The layers whose activations are recomputed in the backward pass.
        sharding_strategy: `"SHARD_GRAD_OP"` keeps units gathered until the backward pass. `"HYBRID_SHARD"` shards
            within each node and replicates across nodes.
        device_mesh: `(replicas, shards)`, for another hybrid layout.
        state_dict_type: Whether `save` writes a `"sharded"` folder or one `"full"` file.
        cpu_offload: Keep the shards on the CPU while they are not in use.
        mixed_precision: torch's `MixedPrecisionPolicy`, in place of the one that a mixed `precision` brings.
        find_unused_parameters: Leave a gradient of zero, and not `None`, to a parameter that no rank has used.
        check_replicas: As for `DDPStrategy`.
        start_method: As for `DDPStrategy`.
        **unsupported: Of the arguments of the older `FullyShardedDataParallel`, those that are needless here have no
            effect: `limit_all_gathers`, `use_orig_params`, `sync_module_states`, `device_id` and the two prefetches.

    Raises:
        TypeError: For another of those arguments, unless it is `None`. The message says what to use instead.
        ValueError: If `device_mesh` does not fit the number of ranks, or torch is older than 2.9.

    Example:
        ```python
        Fabric(strategy=FSDPStrategy(auto_wrap_policy={Block}), precision="bf16-mixed")
        ```
    """

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: Timeout | None = None,
        *,
        auto_wrap_policy: Policy | None = None,
        activation_checkpointing_policy: Policy | None = None,
        sharding_strategy: Any = "FULL_SHARD",
        device_mesh: tuple[int, int] | None = None,
        state_dict_type: Literal["sharded", "full"] = "sharded",
        cpu_offload: Any = False,
        mixed_precision: Any = None,
        find_unused_parameters: bool = False,
        check_replicas: bool | None = None,
        start_method: StartMethod = "spawn",
        **unsupported: Any,
    ) -> None:
        super().__init__(process_group_backend, timeout, start_method=start_method, check_replicas=check_replicas)
        for name, value in unsupported.items():
            if name in _NEEDLESS or (value is None and name in (*_UNSET, *_INSTEAD)):
                continue
            instead = _INSTEAD.get(name, "Use ModelParallelStrategy, and call `fully_shard` yourself.")
            raise TypeError(f"FSDPStrategy is built on torch's `fully_shard` and does not take {name}. {instead}")
        policies.check_policy("auto_wrap_policy", auto_wrap_policy)
        policies.check_policy("activation_checkpointing_policy", activation_checkpointing_policy)
        self._mode = str(getattr(sharding_strategy, "name", sharding_strategy)).upper()
        if self._mode not in _SHARDING_STRATEGIES:
            raise ValueError(
                f"sharding_strategy={sharding_strategy!r} is not supported. Use one of "
                f'{", ".join(_SHARDING_STRATEGIES)}, or strategy="ddp" for no sharding.'
            )
        if state_dict_type not in ("sharded", "full"):
            raise ValueError(f'state_dict_type must be "sharded" or "full", not {state_dict_type!r}.')
        is_pair = isinstance(device_mesh, tuple | list) and [type(size) for size in device_mesh] == [int, int]
        if device_mesh is not None and not (is_pair and min(device_mesh) > 0):
            raise ValueError(f"device_mesh must be two sizes, (replicas, shards), not {device_mesh!r}.")
        if mixed_precision is not None and not hasattr(mixed_precision, "param_dtype"):
            raise TypeError("mixed_precision must be a MixedPrecisionPolicy. Pass a name to `Fabric(precision=...)`.")
        self._wrap_policy, self._recompute_policy = auto_wrap_policy, activation_checkpointing_policy
        self._layout, self._mixed_precision = device_mesh, mixed_precision
        self.saves_shards = state_dict_type == "sharded"
        self._offloads = bool(getattr(cpu_offload, "offload_params", cpu_offload))
        self._finds_unused = find_unused_parameters

    def check_settings(self) -> None:
        super().check_settings()
        # The real check imports FSDP, which is slow, so the caller makes it only on a version that may fail it.
        if not torch_is_at_least("2.9"):
            require_fsdp()

    def _mesh_shape(self, world_size: int) -> dict[str, int]:
        nodes = self.context.num_nodes or self.settings.num_nodes
        by_node = self._layout is None and self._mode == "HYBRID_SHARD"
        if by_node and (world_size % nodes or not self.context.nodes_are_equal_blocks):
            by_node = False
            # Until the ranks have met, the number of nodes may be only an estimate.
            if self.context.is_joined:
                warn_once_for_job(
                    self.global_rank,
                    "HYBRID_SHARD needs the same number of consecutive ranks on each node, so here it shards over all "
                    "nodes. Place the ranks so (with mpirun, `--map-by slot`), or pass device_mesh=(replicas, shards).",
                )
        layout = self._layout or ((nodes, world_size // nodes) if by_node else (1, world_size))
        if math.prod(layout) != world_size:
            raise ValueError(f"device_mesh={layout} needs {math.prod(layout)} ranks, but there are {world_size}.")
        return {"shard": world_size} if layout[0] == 1 else {"replicate": layout[0], "shard": layout[1]}

    def _collectives(self) -> tuple[Collective, Collective | None]:
        return self.context.collective(), self.collective

    def _copy_from_first_rank(self, module: nn.Module) -> None:
        if self.world_size > 1:
            scatter_rows_from_first_rank((p for p in module.parameters() if p.dim()), self.device_mesh, self.collective)
            copy_from_first_rank((*scalar_parameters(module), *module.buffers()), self.collective)

    def setup_module(self, module: nn.Module) -> nn.Module:
        from torch.distributed.fsdp import fully_shard

        require_fsdp()
        if lacking := without_initializer(module):
            raise TypeError(
                f"With empty_init=True, each layer that has parameters or buffers of its own needs a "
                f"`reset_parameters` method that fills them. Add one to: {', '.join(lacking)}."
            )
        if self._recompute_policy is not None:
            for layer in policies.select(module, self._recompute_policy):
                policies.recompute_activations(layer)
        options = {**self._options(), "ignored_params": set(scalar_parameters(module))}
        for scalar in options["ignored_params"]:
            scalar.data = scalar.data if scalar.is_meta else scalar.data.to(self.root_device)
        for unit in (*policies.can_stand_alone(module, policies.select(module, self._wrap_policy)), module):
            fully_shard(unit, **options)
        materialize(
            module, self.collective, self.root_device, torch.device("cpu") if self._offloads else self.root_device
        )
        return module

    def _options(self) -> dict[str, Any]:
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

        options = {"mesh": self.device_mesh, "reshard_after_forward": self._mode != "SHARD_GRAD_OP"}
        if self._offloads and self.root_device.type != "cpu":
            options["offload_policy"] = CPUOffloadPolicy()
        if (mixed := self._mixed_precision) is not None:
            is_ready = isinstance(mixed, MixedPrecisionPolicy)
            options["mp_policy"] = mixed if is_ready else MixedPrecisionPolicy(mixed.param_dtype, mixed.reduce_dtype)
        return options
