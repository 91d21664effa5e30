"""Spatial parallelism: the ranks share each image, as strips."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fabricore import spatial
from fabricore._utils import torch_compat
from fabricore._utils.rng import RngState
from fabricore._utils.timeouts import Timeout
from fabricore._utils.tree import find_leaves, map_leaves
from fabricore.collectives import Collective
from fabricore.strategies.ddp import DDPStrategy
from fabricore.training.module import FabricModule, Gather


class SpatialStrategy(DDPStrategy):
    """Every rank has the whole model and one strip of each image. Pass images through `shard`.

    Args:
        dim: The dimension to cut. Counted from the end, it suits images and label maps alike.
        data_parallel_size: Into how many groups of consecutive ranks the world is divided. Each group shares its own
            images, and gradients are averaged over the groups as in DDP.
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
        **ddp_kwargs: For `DistributedDataParallel`, which is used if there are several groups, and `start_method`.

    Raises:
        ValueError: If `data_parallel_size` does not divide the number of ranks.

    Example:
        ```python
        fabric = Fabric(strategy=SpatialStrategy(dim=-2), devices=4)
        # On the ranks:
        logits = model(fabric.strategy.shard(image))
        ```
    """

    _spatial_group: Collective | None = None

    def __init__(
        self,
        dim: int = -1,
        data_parallel_size: int = 1,
        process_group_backend: str | None = None,
        timeout: Timeout | None = None,
        **ddp_kwargs: Any,
    ) -> None:
        super().__init__(process_group_backend, timeout, **ddp_kwargs)
        for name, value in (("dim", dim), ("data_parallel_size", data_parallel_size)):
            if isinstance(value, bool) or not isinstance(value, int):
                raise TypeError(f"{name} must be a whole number, not {value!r}.")
        if data_parallel_size < 1:
            raise ValueError(f"data_parallel_size must be at least 1, not {data_parallel_size}.")
        if taken := sorted(ddp_kwargs.keys() & {"process_group", "device_mesh"}):
            raise TypeError(f"SpatialStrategy makes its own groups. Pass data_parallel_size instead of {taken[0]}.")
        self.dim, self.data_parallel_size = dim, data_parallel_size

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_spatial_group": None}

    def check_settings(self) -> None:
        if self.world_size % self.data_parallel_size:
            raise ValueError(
                f"data_parallel_size={self.data_parallel_size} does not divide the {self.world_size} ranks. "
                "Choose a number of devices that is a multiple of it."
            )

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._spatial_group is not None:
            return
        self._spatial_group = self.collective
        if self.data_parallel_size > 1:
            ranks, width = range(self.world_size), self.world_size // self.data_parallel_size
            rows = [self.new_group(ranks[first : first + width]) for first in ranks[::width]]
            columns = [self.new_group(ranks[first::width]) for first in range(width)]
            self._spatial_group = rows[self.global_rank // width]
            self.ddp_kwargs["process_group"] = columns[self.global_rank % width]
        self._share_random_state()

    def teardown(self) -> None:
        self._spatial_group = None
        self.ddp_kwargs.pop("process_group", None)
        super().teardown()

    @property
    def spatial_group(self) -> Collective:
        """The ranks that share this rank's images."""
        self.context.collective()
        assert self._spatial_group is not None
        return self._spatial_group

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        width = self.world_size // self.data_parallel_size
        return {"num_replicas": self.data_parallel_size, "rank": self.global_rank // width}

    def shard(self, data: Any, dim: int | None = None) -> Any:
        """This rank's strip of a tensor, or of each in any nesting, as a `SpatialTensor` on this rank's device.

        The ranks of a group pass the same whole tensors, which may be on the CPU.
        """
        group, along = self.spatial_group, self.dim if dim is None else dim
        if not find_leaves(data, Tensor):
            raise TypeError(f"shard needs a tensor, or containers of tensors, not this {type(data).__name__}.")
        return map_leaves(data, Tensor, lambda tensor: spatial.shard(tensor, along, group, device=self.root_device))

    def setup_module(self, module: nn.Module) -> nn.Module:
        for tensor in (*module.parameters(), *module.buffers()):
            if not is_lazy(tensor):
                self.collective.broadcast(tensor)
        self._share_random_state()
        if any(map(is_lazy, module.parameters())) and self.data_parallel_size == 1:
            return module
        return super().setup_module(module)

    def _collectives(self) -> tuple[Collective, Collective | None]:
        return self.context.collective(), self.ddp_kwargs.get("process_group")

    def build_wrapper(self, module: nn.Module, gather: Gather | None = None) -> FabricModule:
        plain = torch_compat.uncompiled(module)
        if module is not plain:
            warnings.warn("torch.compile cannot trace a SpatialTensor, so the module runs uncompiled.", stacklevel=4)
        prepared = super().build_wrapper(plain, gather)
        prepared.register_forward_pre_hook(self._before_forward, with_kwargs=True)
        return prepared

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # One rank may run a plain image on its own.
        if find_leaves((args, kwargs), spatial.SpatialTensor):
            self._share_random_state()

    def _share_random_state(self) -> None:
        """Every rank repeats the layers after global pooling. With other dropout masks their weights would drift."""
        state = self.broadcast(RngState.capture([self.root_device]).to_dict(), group=self.spatial_group)
        RngState.from_dict(state, self.root_device).restore()
