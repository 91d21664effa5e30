"""What the strategies have in common that split a model over a mesh of devices."""

import contextlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from fabricore._utils import torch_compat
from fabricore.strategies.base import Strategy
from fabricore.strategies.config import Settings
from fabricore.training.ddp import share_statistics
from fabricore.training.fsdp import check_each_pass
from fabricore.training.init import copy_from_first_rank
from fabricore.training.module import FabricModule
from fabricore.training.skeleton import MetaSkeleton

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class MeshStrategy(Strategy):
    _mesh: "DeviceMesh | None" = None
    # The layers that keep running statistics, in an order that is the same on every rank. Not weak, since ranks
    # collect garbage at different times.
    _norms: tuple[nn.Module, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_mesh": None, "_norms": ()}

    def _mesh_shape(self, world_size: int) -> dict[str, int]:
        """The size of each dimension, by name, outermost first."""
        raise NotImplementedError

    def _configure(self, settings: Settings) -> None:
        if settings.devices[0].type == "mps":
            raise ValueError(f'{type(self).__name__} cannot run on MPS. Pass accelerator="cpu".')
        super()._configure(settings)
        # Sizes that do not fit are refused before any rank starts.
        self._mesh_shape(settings.world_size)

    @property
    def device_mesh(self) -> "DeviceMesh":
        """The ranks, laid out along the dimensions of parallelism."""
        self._joined_collective()
        assert self._mesh is not None
        return self._mesh

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._mesh is not None:
            return
        from torch.distributed.device_mesh import DeviceMesh

        shape = self._mesh_shape(self.world_size)
        ranks = torch.arange(math.prod(shape.values()), dtype=torch.int, device="cpu").view(*shape.values())
        groups = [self._group_among(ranks.movedim(dim, -1).reshape(-1, ranks.size(dim))) for dim in range(ranks.dim())]
        self._mesh = DeviceMesh.from_group(
            groups if len(groups) > 1 else groups[0], self.root_device.type, ranks, mesh_dim_names=tuple(shape)
        )

    def _group_among(self, lines: torch.Tensor) -> Any:
        """Ours and not torch's own, so that it has the timeout, stays on loopback and ends with the world."""
        if len(lines) == 1:
            return self.collective.group
        groups = [self.new_group(line) for line in lines.tolist()]
        return next(group.group for group in groups if group.rank >= 0)

    def teardown(self) -> None:
        self._mesh, self._norms = None, ()
        super().teardown()

    def _module_contexts(self, empty_init: bool) -> list[AbstractContextManager[Any]]:
        # Not on the device, where the whole model may not fit.
        return [torch.device("meta")] if empty_init else []

    def _move_module(self, module: nn.Module) -> None:
        """It gets there in parts, when it is sharded."""

    def _wrap_module(self, plain: nn.Module, compiled: nn.Module | None) -> FabricModule:
        copy_from_first_rank(plain, self.collective)
        blueprint = MetaSkeleton(plain)
        runner = self.setup_module(plain)
        sharded = torch_compat.uncompiled(runner)
        check_each_pass(sharded, self.collective)
        self._norms += tuple(m for m in sharded.modules() if getattr(m, "track_running_stats", False))
        if compiled is not None and runner is sharded:
            runner = torch_compat.compile_like(compiled, sharded)

        def gather(copies: dict[int, Any]) -> nn.Module:
            for unit in _fsdp_units(sharded):
                unit.reshard()
            return blueprint.build(sharded, self._joined_collective(), copies)

        return FabricModule(sharded, runner, self.precision, gather)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # As under DDP, so that all ranks evaluate with the statistics that a checkpoint holds.
        share_statistics(self._norms, self.collective)
        return super().optimizer_step(optimizer, *args, **kwargs)

    @contextlib.contextmanager
    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> Iterator[None]:
        units = _fsdp_units(module) if enabled else []
        for unit in units:
            unit.set_requires_gradient_sync(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_requires_gradient_sync(True, recurse=False)


def _fsdp_units(module: nn.Module) -> list[Any]:
    from torch.distributed.fsdp import FSDPModule

    return [layer for layer in module.modules() if isinstance(layer, FSDPModule)]
