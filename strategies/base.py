"""The base class of strategies."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabricore._utils import torch_compat
from fabricore._utils.timeouts import Timeout, to_seconds
from fabricore.checkpoint.state import Filter
from fabricore.checkpoint.storage import StrPath
from fabricore.collectives import Collective, SingleDeviceCollective, TorchCollective, sync
from fabricore.collectives.groups import Group, communicator_if_member
from fabricore.collectives.guard import guarded
from fabricore.context import RankContext
from fabricore.control.fingerprint import Call
from fabricore.data import loops, metrics
from fabricore.launch.cluster import find_outer_world
from fabricore.launch.config import Settings
from fabricore.ops import nested, uneven
from fabricore.strategies.config import resolve_settings
from fabricore.training.clipping import clip_by_norm, clip_by_value
from fabricore.training.module import FabricModule, Gather
from fabricore.training.precision import Precision
from fabricore.training.unfilled import SkipInitialization

T = TypeVar("T")
StartMethod = Literal["spawn", "fork", "popen"]

_guarded = guarded(lambda self, group=None, **_: self.context.communicator(group))
_BARRIER = Call("barrier")
_ALL_GATHER_OBJECT = Call("all_gather_object")


class Strategy:
    """Picks devices, owns one `Collective`, wraps modules and decides how they are saved.

    As it stands it runs one process for each device and leaves modules alone. A subclass overrides what it needs; the
    manual lists the hooks in the order in which they are called. It must be picklable before launch.

    The collective methods return new values and never change their input. `group` is a collective from `new_group`.
    `src` and `dst` are global ranks, and default to the group's first member. `Fabric` documents each of them.

    Args:
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
        start_method: `"fork"` makes the ranks of `launch(fn)` forks of the caller, for what cannot be pickled. With
            `"popen"` the caller is rank 0 and the script runs again for the others, so all that it sets up applies.

    Attributes:
        runs_in_one_process: Whether all devices belong to the calling process, so that no ranks are started.
        saves_shards: Whether `save` writes a folder in which each rank stores its own parts of DTensors. Otherwise
            they are gathered, and rank 0 writes one file.
        process_group_backend: As given.
        start_method: As given.

    Example:
        ```python
        class Logged(DDPStrategy):
            def optimizer_step(self, optimizer, *args, **kwargs):
                print("step on rank", self.global_rank)
                return super().optimizer_step(optimizer, *args, **kwargs)
        ```
    """

    runs_in_one_process: ClassVar[bool] = False
    saves_shards: bool = False

    # These are class-level defaults so that a subclass works whether or not it calls `super().__init__()`.
    process_group_backend: str | None = None
    start_method: str = "spawn"
    _timeout: float | None = None
    _configured: Settings | None = None
    _collective: Collective | None = None
    _precision: Precision | None = None

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: Timeout | None = None,
        *,
        start_method: StartMethod = "spawn",
    ) -> None:
        if start_method not in ("spawn", "fork", "popen"):
            raise ValueError(f'start_method must be "spawn", "fork" or "popen", not {start_method!r}.')
        self.process_group_backend, self.start_method = process_group_backend, start_method
        self._timeout = None if timeout is None else to_seconds(timeout)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has not joined any world."""
        return {name: value for name, value in vars(self).items() if name != "context"}

    # Devices and ranks

    @property
    def settings(self) -> Settings:
        """What `configure` was given: `devices`, `num_nodes`, `timeout` and so on. By default those of `Fabric()`."""
        if self._configured is None:
            self.configure(resolve_settings(outer=None if self.runs_in_one_process else find_outer_world()))
        assert self._configured is not None
        return self._configured

    @functools.cached_property
    def context(self) -> RankContext:
        """All that belongs to the world which this process has joined. `is_joined` tells whether it has."""
        return RankContext(self, getattr(self.save_checkpoint, "__func__", None) is not Strategy.save_checkpoint)

    @property
    def collective(self) -> Collective:
        """The low-level collective of the whole world."""
        if self._collective is None:
            self._collective = SingleDeviceCollective() if self.runs_in_one_process else TorchCollective()
        return self._collective

    @collective.setter
    def collective(self, collective: Collective) -> None:
        self._collective = collective
        self.context.forget_communicator()

    @property
    def precision(self) -> Precision:
        """Its `precision` is the name, such as `"bf16-mixed"`, and its `scaler` the gradient scaler or `None`."""
        if self._precision is None:
            self._precision = Precision()
        return self._precision

    @precision.setter
    def precision(self, precision: Precision) -> None:
        self._precision = precision

    @property
    def root_device(self) -> torch.device:
        """The device that this rank computes on."""
        return self.context.device

    @property
    def global_rank(self) -> int:
        """This rank's number in the world."""
        return self.context.environment.rank

    @property
    def local_rank(self) -> int:
        """This rank's number on its node."""
        return self.context.environment.local_rank or 0

    @property
    def node_rank(self) -> int:
        """The number of this rank's node."""
        return self.context.environment.node_rank or 0

    @property
    def world_size(self) -> int:
        """How many ranks there are, or will be once they are launched."""
        return self.context.environment.world_size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.global_rank == 0

    @property
    def restart_count(self) -> int:
        """How many times the ranks have been started again after a death."""
        return self.context.environment.restart_count

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        """Into how many shards loaders are cut (`num_replicas`) and which is this rank's (`rank`). `None` for whole.

        Override this if several ranks split one model, and so must get the same batches.
        """
        return None if self.runs_in_one_process else {"num_replicas": self.world_size, "rank": self.global_rank}

    # Hooks of the life cycle

    def configure(self, settings: Settings) -> None:
        """Take the `Fabric`'s arguments, and call `check_settings`. An override may pass changed ones to `super()`."""
        if self.context.is_joined and not self.runs_in_one_process:
            return
        if self.runs_in_one_process and settings.num_nodes > 1:
            raise ValueError(f'{type(self).__name__} stays in one process. For several nodes use strategy="ddp".')
        previous = self._configured
        self._configured = settings if self._timeout is None else replace(settings, timeout=self._timeout)
        try:
            self.check_settings()
        except BaseException:
            self._configured = previous
            raise

    def check_settings(self) -> None:
        """Raise if this strategy cannot run on `world_size` ranks, or on the type of `root_device`.

        It is called when the `Fabric` is made, so the error comes before any rank has started.
        """

    def setup_environment(self) -> None:
        """Join the world that the launcher's variables describe. Does nothing if already joined.

        It runs on every rank before the launched function. Make groups and meshes here, after calling `super()`.

        Raises:
            FabricoreError: If no launcher has started the other ranks, or they do not arrive in time.
        """
        if not self.context.is_joined:
            self.context.join(self.process_group_backend)

    def recover(self) -> None:
        """On every lasting rank, after a run has failed: drop the pass that it has left half-way.

        All that has been set up stays. An override calls `super()` first, after which collectives work again.
        """
        self.precision.abandon_step()
        self.context.recover()

    def teardown(self) -> None:
        """Leave the world, with every group made in it. May be repeated. An override calls `super()` last."""
        self.precision.reset()
        try:
            self.context.leave()
        finally:
            # What one process has set up needs no world, and so stays usable.
            if not self.runs_in_one_process:
                vars(self).pop("context", None)

    # Hooks for modules and optimizers

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """The block of `fabric.init_module`, apart from the dtype. By default, modules are made on `root_device`.

        Args:
            empty_init: Whether the initial values are not needed. A strategy that shards uses the meta device then.
        """
        with torch.device(self.root_device), SkipInitialization() if empty_init else contextlib.nullcontext():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        """Move a module before it is wrapped. A strategy that shards does nothing here, since it may not fit."""
        module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> nn.Module:
        """Wrap or shard a module that has been through `module_to_device`. The result is what forward passes call."""
        return module

    def build_wrapper(self, module: nn.Module, gather: Gather | None = None) -> FabricModule:
        """Call `setup_module`, and return the object that the user gets from `fabric.setup`.

        Args:
            module: As the user passed it. If it is compiled, `setup_module` gets the plain one and its result is
                compiled again.
            gather: A strategy that shards overrides this method to pass a function that returns a plain module with
                the whole weights. Every rank calls it when the wrapper is returned from `launch`, copied or pickled.
                Its one argument is a memo as for `copy.deepcopy`.
        """
        plain = torch_compat.uncompiled(module)
        runner = self.setup_module(plain)
        if module is not plain:
            runner = torch_compat.compile_like(module, runner)
        return FabricModule(plain, runner, self.precision, gather)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Wrap or replace an optimizer. It already holds the parameters that `setup_module` has left in the module."""
        return optimizer

    # Hooks of a training step

    def backward(self, tensor: Tensor, module: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        """`tensor` is already scaled. `module` is a result of `setup_module`, if the user named one."""
        tensor.backward(*args, **kwargs)

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        """A block in which a result of `setup_module` keeps its gradients to itself, if `enabled`."""
        return contextlib.nullcontext()

    def clip_gradients(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Clip the optimizer's gradients, which are already unscaled. Exactly one of the two limits is given.

        The default handles plain tensors and DTensors.
        """
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if max_norm is not None:
            return clip_by_norm(self.collective, parameters, max_norm, float(norm_type), error_if_nonfinite)
        assert clip_val is not None
        clip_by_value(parameters, clip_val)
        return None

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients and call `optimizer.step`, unless they have overflowed."""
        return self.precision.step(optimizer, self.collective, *args, **kwargs)

    # Hooks for checkpoints

    def save_checkpoint(self, path: StrPath, state: Mapping[str, Any], filter: Filter | None = None) -> None:
        """Every rank calls this. `state` is the user's own dict. With an override, every save blocks."""
        self.context.saver.write(path, state, filter)

    def load_checkpoint(self, path: StrPath, state: Any = None, strict: bool = True, weights_only: bool = True) -> Any:
        """Every rank calls this with a dict or `None`. One module or optimizer is loaded without the other ranks."""
        return self.context.saver.read(path, state, strict, weights_only)

    # Collectives

    def new_group(self, ranks: Iterable[int] | None = None) -> Collective:
        """A collective of some global ranks, to pass as `group=`. Every rank calls this, member or not."""
        return self.context.new_group(ranks)

    @_guarded
    def barrier(self, name: str | None = None, group: Group = None) -> None:
        """Wait for every rank. Ranks must agree on `name`."""
        # As in torch, a barrier does nothing on a rank outside the group.
        communicator = self.context.communicator() if group is None else communicator_if_member(group)
        if communicator is not None:
            communicator.barrier(_BARRIER if name is None else Call("barrier", repr(name)))

    @_guarded
    def monitored_barrier(self, timeout: Timeout | None = None, name: str | None = None, group: Group = None) -> None:
        """A barrier with its own deadline. Every waiting rank learns the full list of absent ranks."""
        call = Call("monitored_barrier", "" if name is None else repr(name))
        seconds = None if timeout is None else to_seconds(timeout)
        if (communicator := communicator_if_member(self.context.collective(group))) is not None:
            communicator.monitored_barrier(call, seconds)

    @_guarded
    def all_gather_object(self, obj: T, group: Group = None) -> list[T]:
        """Every rank's object, by rank."""
        return self.context.communicator(group).all_gather_object(_ALL_GATHER_OBJECT, obj)

    @_guarded
    def gather_object(self, obj: T, dst: int | None = None, group: Group = None) -> list[T] | None:
        """Every rank's object on `dst`, and `None` elsewhere."""
        communicator = self.context.communicator(group)
        root = communicator.group_rank_of(dst, "dst")
        return communicator.gather_object(Call("gather_object", f"dst={communicator.ranks[root]}"), obj, root)

    @_guarded
    def broadcast(self, obj: T, src: int | None = None, group: Group = None) -> T:
        """A copy of the object of `src`."""
        communicator = self.context.communicator(group)
        root = communicator.group_rank_of(src, "src")
        received: T = communicator.broadcast_object(Call("broadcast", f"src={communicator.ranks[root]}"), obj, root)
        return received

    @_guarded
    def scatter_object(self, objs: Sequence[T] | None, src: int | None = None, group: Group = None) -> T:
        """This rank's item of the list that `src` passes."""
        communicator = self.context.communicator(group)
        root = communicator.group_rank_of(src, "src")
        item: T = communicator.scatter_object(Call("scatter_object", f"src={communicator.ranks[root]}"), objs, root)
        return item

    @_guarded
    def all_reduce(self, data: Any, group: Group = None, reduce_op: Any = "mean", sync_grads: bool = False) -> Any:
        """Reduce tensors, numbers and arrays in any nesting, matched by key."""
        return nested.all_reduce(self.context.communicator(group), data, reduce_op, sync_grads)

    @_guarded
    def all_gather(self, data: Any, group: Group = None, sync_grads: bool = False) -> Any:
        """Stack each tensor, number or array in `data` to `(world_size, ...)`."""
        return nested.all_gather(self.context.communicator(group), data, sync_grads)

    def gather_all_tensors(self, tensor: Tensor, group: Group = None, sync_grads: bool = False) -> list[Tensor]:
        """Every rank's tensor, by rank. Any dimension may differ or be 0."""
        return uneven.gather_copies(self.context.collective(group), tensor, sync_grads)

    @_guarded
    def gather_for_metrics(self, data: Any, loader: Any = None) -> Any:
        """This step's rows from all ranks, in the loader's order and without padding."""
        return metrics.gather_for_metrics(self.context.communicator(), self.context.loaders.loops, data, loader)

    def lockstep(self, iterable: Iterable[T], until: str = "shortest") -> Iterator[T | None]:
        """Yield from `iterable` while every rank has an item, or with `until="longest"` while any rank has one."""
        return loops.lockstep(self.context.communicator(), self.context.loaders.loops, iterable, until)

    def rank_zero_first(self, local: bool = False) -> AbstractContextManager[None]:
        """A block that rank 0, or with `local` the first rank of each node, finishes before the others start it."""
        return sync.first_then_rest(self.context.communicator(), (self.local_rank if local else self.global_rank) == 0)
