"""What the strategies have in common that split a model over a mesh of devices."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from fabricore._utils import torch_compat
from fabricore._utils.timeouts import torch_timeout
from fabricore.collectives import TorchCollective
from fabricore.collectives.c10d import backend
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.strategies.replicas import ReplicaStrategy
from fabricore.training.averaging.buckets import BucketOptions
from fabricore.training.fsdp.checks import PassChecks, check_units, fsdp_units
from fabricore.training.fsdp.precision import gather_in
from fabricore.training.fsdp.skeleton import MetaSkeleton
from fabricore.training.fsdp.uses import ParameterUses
from fabricore.training.init import broadcast_together, copy_from_first_rank, note_constructed
from fabricore.training.module import FabricModule, Gather
from fabricore.training.sync_norm import enable_on_cpu
from fabricore.training.unfilled import RecordWrites

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class MeshStrategy(ReplicaStrategy):
    """The base of FSDP and tensor parallelism. A subclass gives `_mesh_shape`, and shards in `setup_module`."""

    _mesh: "DeviceMesh | None" = None
    _shared_groups: tuple[Any, ...] = ()
    _passes: PassChecks
    _finds_unused = False
    # The hooks of each sharded module keep its entry alive.
    _uses: tuple[weakref.ref[ParameterUses], ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_mesh": None, "_shared_groups": (), "_passes": None, "_uses": ()}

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
        groups, self._mesh, self._uses, self._shared_groups = self._shared_groups, None, (), ()
        for group in groups:
            TorchCollective.destroy_group(group)
        super().teardown()

    def recover(self) -> None:
        # First, so that the modules hold their sharded parameters again.
        for uses in filter(None, (ref() for ref in self._uses)):
            uses.abandon_pass()
        self._passes.abandon_pass()
        super().recover()

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Not on `root_device`, where the whole model may not fit.
        with contextlib.ExitStack() as stack:
            if empty_init:
                stack.enter_context(torch.device("meta"))
                stack.enter_context(RecordWrites())
            yield

    def module_to_device(self, module: nn.Module) -> None:
        """Nothing moves yet. `setup_module` moves each part as it shards it."""

    def build_wrapper(self, module: nn.Module, gather: Gather | None = None) -> FabricModule:
        plain = torch_compat.uncompiled(module)
        note_constructed(plain)
        self._copy_from_first_rank(plain)
        skeleton = MetaSkeleton(plain)
        runner = self.setup_module(plain)
        sharded = torch_compat.uncompiled(runner)
        self._watch(sharded)
        if self.precision.is_mixed and self.precision.dtype is not None:
            gather_in(self.precision.dtype, sharded, self.root_device.type)
        if module is not plain and runner is sharded:
            runner = torch_compat.compile_like(module, sharded)

        def fill_skeleton(memo: dict[int, Any]) -> nn.Module:
            # A unit that is still gathered holds plain parameters, which are stale after an optimizer step.
            for unit in fsdp_units(sharded):
                unit.reshard()
            return skeleton.build(sharded, self.context.collective(), memo)

        return FabricModule(sharded, runner, self.precision, gather or fill_skeleton)

    def _watch(self, module: nn.Module) -> None:
        """Add the checks of its passes and steps."""
        group = self._group()
        owner, averager = group.add_module(module, BucketOptions(), is_sharded=True), group.averager
        if averager is not None:
            # It has only what FSDP leaves whole, and must make no call between those of FSDP.
            averager.overlaps = False
        enable_on_cpu(module)
        check_units(module, owner.label, self._passes)
        self._passes.install(module, owner.label)
        expect = functools.partial(averager.expect, weakref.ref(owner)) if averager else lambda: None
        uses = weakref.ref(ParameterUses(module, fsdp_units(module), expect, marks_fillers=not self._finds_unused))
        self._uses = (*(ref for ref in self._uses if ref() is not None), uses)
        norms = [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
        owner.before_step = functools.partial(_before_step, uses, norms, group.communicator, owner.label)

    def _copy_from_first_rank(self, module: nn.Module) -> None:
        copy_from_first_rank((*module.parameters(), *module.buffers()), self.collective)


def _before_step(
    ref: weakref.ref[ParameterUses], norms: list[nn.Module], communicator: Communicator, name: str
) -> None:
    if (uses := ref()) is not None:
        uses.before_step()
    # As under DDP, so that all ranks evaluate with the statistics that a checkpoint holds.
    statistics = (buffer for layer in norms for buffer in layer.buffers(recurse=False))
    broadcast_together(
        communicator, Call("optimizer.step", f"the running statistics of {name}", UNEVEN_DATA, UNEVEN_DATA), statistics
    )
