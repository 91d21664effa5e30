"""Tensor parallelism, alone or together with FSDP, laid out by a function of the user's."""

from collections.abc import Callable
from typing import Any, Literal

from torch import nn

from fabricore._utils import torch_compat
from fabricore._utils.timeouts import Timeout
from fabricore.collectives import Collective
from fabricore.strategies.base import StartMethod
from fabricore.strategies.mesh import MeshStrategy
from fabricore.training.dtensor import is_sharded
from fabricore.training.fsdp.checks import require_fsdp, scalar_parameters
from fabricore.training.init import materialize
from fabricore.training.replica_group import ReplicaGroup

Size = int | Literal["auto"]


class ModelParallelStrategy(MeshStrategy):
    """A mesh with the dimensions `"data_parallel"` and `"tensor_parallel"`. Ranks along the latter share a batch.

    Args:
        parallelize_fn: Gets the module and the mesh, and returns the parallelized module. What it leaves unsharded
            along `"data_parallel"` is sharded with `fully_shard`, so that its gradients are averaged.
        data_parallel_size: By default, what the other size leaves, or else the number of nodes.
        tensor_parallel_size: By default, what the other size leaves.
        save_distributed_checkpoint: Whether `save` writes a sharded folder, or else one file.
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
        check_replicas: As for `DDPStrategy`.
        start_method: As for `DDPStrategy`.

    Raises:
        ValueError: If the product of the two sizes is not the number of ranks.

    Example:
        ```python
        def parallelize(model, mesh):
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            return parallelize_module(model, mesh["tensor_parallel"], plan)


        Fabric(strategy=ModelParallelStrategy(parallelize, tensor_parallel_size=2), devices=4)
        ```
    """

    def __init__(
        self,
        parallelize_fn: Callable[[Any, Any], nn.Module],
        data_parallel_size: Size = "auto",
        tensor_parallel_size: Size = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: Timeout | None = None,
        *,
        check_replicas: bool | None = None,
        start_method: StartMethod = "spawn",
    ) -> None:
        super().__init__(process_group_backend, timeout, start_method=start_method, check_replicas=check_replicas)
        if not callable(parallelize_fn):
            raise TypeError(f"parallelize_fn must be a function of a module and a mesh, not {parallelize_fn!r}.")
        for name, size in (("data_parallel_size", data_parallel_size), ("tensor_parallel_size", tensor_parallel_size)):
            if size != "auto" and (type(size) is not int or size < 1):
                raise ValueError(f'{name} must be "auto" or a whole number of at least 1, not {size!r}.')
        self._parallelize = parallelize_fn
        self._sizes = (data_parallel_size, tensor_parallel_size)
        self.saves_shards = save_distributed_checkpoint

    def _mesh_shape(self, world_size: int) -> dict[str, int]:
        data, tensor = self._sizes
        if data == "auto":
            data = (
                (self.context.num_nodes or self.settings.num_nodes)
                if tensor == "auto"
                else max(world_size // tensor, 1)
            )
        if tensor == "auto":
            tensor = max(world_size // data, 1)
        if data * tensor != world_size:
            raise ValueError(
                f"data_parallel_size={data} times tensor_parallel_size={tensor} must be the world size, which is "
                f"{world_size}. Change the sizes, or `devices`."
            )
        return {"data_parallel": data, "tensor_parallel": tensor}

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        replicas, width = self._mesh_shape(self.world_size).values()
        return {"num_replicas": replicas, "rank": self.global_rank // width}

    def _collectives(self) -> tuple[Collective, Collective | None]:
        return self.context.collective(), self.context.collective(self.device_mesh.get_group("data_parallel"))

    def _group(self) -> ReplicaGroup:
        group = super()._group()
        group.compares_gradients = self.device_mesh["tensor_parallel"].size() > 1
        return group

    def setup_module(self, module: nn.Module) -> nn.Module:
        from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard

        result = self._parallelize(module, self.device_mesh)
        if not isinstance(result, nn.Module):
            raise TypeError(f"parallelize_fn must return the module, not {type(result).__name__}.")
        module = torch_compat.uncompiled(result)
        if any(isinstance(m, FullyShardedDataParallel | nn.parallel.DistributedDataParallel) for m in module.modules()):
            raise TypeError("parallelize_fn must not wrap modules in FSDP's or DDP's classes. Use `fully_shard`.")
        replicas = self.device_mesh["data_parallel"]
        if replicas.size() > 1 and not isinstance(module, FSDPModule):
            require_fsdp()
            fully_shard(
                module, mesh=replicas, reshard_after_forward=True, ignored_params=set(scalar_parameters(module))
            )
        materialize(module, self.collective, self.root_device, self.root_device)
        for tensor in (*module.parameters(), *module.buffers()):
            if not is_sharded(tensor) and tensor.device != self.root_device:
                tensor.data = tensor.data.to(self.root_device)
        return result
