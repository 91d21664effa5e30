"""What the strategies have in common that split a model over a mesh of devices."""

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fabricore._utils import torch_compat
from fabricore._utils.timeouts import torch_timeout
from fabricore.collectives import TorchCollective
from fabricore.collectives.c10d import backend
from fabricore.collectives.groups import resolve_communicator
from fabricore.strategies.base import Strategy
from fabricore.training.ddp import share_statistics
from fabricore.training.fsdp.checks import PassChecks, fsdp_units
from fabricore.training.fsdp.precision import gather_in
from fabricore.training.fsdp.skeleton import MetaSkeleton
from fabricore.training.init import copy_from_first_rank
from fabricore.training.module import FabricModule, Gather

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class MeshStrategy(Strategy):
    """The base of FSDP and tensor parallelism. A subclass gives `_mesh_shape`, and shards in `setup_module`."""

    _mesh: "DeviceMesh | None" = None
    _shared_groups: tuple[Any, ...] = ()
    _passes: PassChecks
    _finds_unused = False
    # The layers that keep running statistics, in an order that is the same on every rank. Not weak, since ranks
    # collect garbage at different times.
    _norms: tuple[nn.Module, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_mesh": None, "_shared_groups": (), "_passes": None, "_norms": ()}

    def _mesh_shape(self, world_size: int) -> dict[str, int]:
        """The size of each dimension, by name, outermost first."""
        raise NotImplementedError

    def check_settings(self) -> None:
        if self.root_device.type == "mps":
            raise ValueError(f'{type(self).__name__} cannot run on MPS. Pass accelerator="cpu".')
        self._mesh_shape(self.world_size)

    @property
    def device_mesh(self) -> "DeviceMesh":
        """The ranks, laid out along the dimensions of parallelism."""
        self.context.collective()
        assert self._mesh is not None
        return self._mesh

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._mesh is not None:
            return
        from torch.distributed.device_mesh import DeviceMesh

        shape = self._mesh_shape(self.world_size)
        ranks = torch.arange(math.prod(shape.values()), dtype=torch.int, device="cpu").view(*shape.values())
        groups = [self._group_along(ranks, dim, name) for dim, name in enumerate(shape)]
        self._mesh = DeviceMesh.from_group(
            groups if len(groups) > 1 else groups[0], self.root_device.type, ranks, mesh_dim_names=tuple(shape)
        )
        self._passes = PassChecks(self.collective)
        for group in (self.collective, *groups):
            resolve_communicator(group).watch_for_stalls()

    def _group_along(self, ranks: torch.Tensor, dim: int, name: str) -> Any:
        """The process group of the ranks that differ from this one only along `dim`.

        It is made here and not by `DeviceMesh`, so that it has our timeout, stays on loopback, and is destroyed with
        the world. On the CPU it has our backend, which checks DTensor's calls.
        """
        lines = ranks.movedim(dim, -1).reshape(-1, ranks.size(dim)).tolist()
        world, timeout = resolve_communicator(self.collective), self.settings.timeout
        # FSDP sums over replicas once for each unit. Between hosts, a check before each would cost a round trip.
        is_checked = self.root_device.type == "cpu" and (name != "replicate" or world.transport.name == "shm")
        options: Any = (
            {"backend": backend.NAME} if is_checked and self.process_group_backend in (None, backend.NAME) else {}
        )
        if options:
            backend.register_backend()
        if len(lines) > 1:
            groups = [self.context.new_group(line, **options) for line in lines]
            return next(group.group for group in groups if group.rank >= 0)
        if not options or self.process_group_backend == backend.NAME:
            return self.collective.group
        # With the world's own communicator, a call on the mesh and one of `Fabric` are checked against each other.
        self._shared_groups += (dist.new_group(lines[0], torch_timeout(timeout), pg_options=world, **options),)
        return self._shared_groups[-1]

    def teardown(self) -> None:
        groups, self._mesh, self._norms, self._shared_groups = self._shared_groups, None, (), ()
        for group in groups:
            TorchCollective.destroy_group(group)
        super().teardown()

    def recover(self) -> None:
        super().recover()
        self._passes.abandon_pass()

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Not on `root_device`, where the whole model may not fit.
        with torch.device("meta") if empty_init else contextlib.nullcontext():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        """Nothing moves yet. `setup_module` moves each part as it shards it."""

    def build_wrapper(self, module: nn.Module, gather: Gather | None = None) -> FabricModule:
        plain = torch_compat.uncompiled(module)
        self._copy_from_first_rank(plain)
        skeleton = MetaSkeleton(plain)
        runner = self.setup_module(plain)
        sharded = torch_compat.uncompiled(runner)
        self._passes.install(sharded, zero_if_unused=self._finds_unused)
        if self.precision.is_mixed and self.precision.dtype is not None:
            gather_in(self.precision.dtype, sharded, self.root_device.type)
        self._norms += tuple(m for m in sharded.modules() if getattr(m, "track_running_stats", False))
        if module is not plain and runner is sharded:
            runner = torch_compat.compile_like(module, sharded)

        def fill_skeleton(memo: dict[int, Any]) -> nn.Module:
            # A unit that is still gathered holds plain parameters, which are stale after an optimizer step.
            for unit in fsdp_units(sharded):
                unit.reshard()
            return skeleton.build(sharded, self.context.collective(), memo)

        return FabricModule(sharded, runner, self.precision, gather or fill_skeleton)

    def _copy_from_first_rank(self, module: nn.Module) -> None:
        copy_from_first_rank((*module.parameters(), *module.buffers()), self.collective)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # As under DDP, so that all ranks evaluate with the statistics that a checkpoint holds.
        share_statistics(self._norms, self.collective)
        return super().optimizer_step(optimizer, *args, **kwargs)

    @contextlib.contextmanager
    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> Iterator[None]:
        units = fsdp_units(module) if enabled else []
        for unit in units:
            unit.set_requires_gradient_sync(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_requires_gradient_sync(True, recurse=False)
