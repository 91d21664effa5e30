"""The base class of strategies."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from fabricore._utils import accelerator, torch_compat
from fabricore._utils.stack import warning_arbiters
from fabricore._utils.timeouts import Timeout, to_seconds
from fabricore.checkpoint.saver import Saver
from fabricore.checkpoint.state import Filter
from fabricore.checkpoint.storage import StrPath
from fabricore.collectives import Collective, SingleDeviceCollective, TorchCollective, groups, sync
from fabricore.collectives.c10d import backend
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.groups import Group, resolve_communicator, resolve_group
from fabricore.collectives.guard import guarded
from fabricore.collectives.torch_collective import leave_world
from fabricore.collectives.world import World
from fabricore.control.fingerprint import Call
from fabricore.control.warning_owner import owns_warning
from fabricore.data import loops, metrics
from fabricore.data.loader import FabricDataLoader
from fabricore.data.setup import LoaderSetup
from fabricore.errors import UsageError
from fabricore.launch import cluster
from fabricore.launch.cluster import ClusterEnvironment
from fabricore.launch.config import LaunchConfig
from fabricore.launch.in_place import InPlaceRunner
from fabricore.launch.job import Job, explain
from fabricore.launch.lasting.ranks import Runner
from fabricore.launch.preemption import StopRequests
from fabricore.launch.processes.launcher import ProcessLauncher
from fabricore.launch.script import session
from fabricore.launch.store import RANK_PROCESS
from fabricore.ops import nested, uneven
from fabricore.strategies.config import Settings, find_outer_world, resolve_settings
from fabricore.strategies.results import plain_result
from fabricore.training.clipping import clip_by_norm, clip_by_value
from fabricore.training.fsdp.whole import make_plain
from fabricore.training.init import SkipInitialization
from fabricore.training.module import FabricModule, Gather
from fabricore.training.optimizer import apply_replacements, record_replacements
from fabricore.training.precision import Precision
from fabricore.training.replicas import check_replicas

T = TypeVar("T")
StartMethod = Literal["spawn", "fork", "popen"]

_guarded = guarded(lambda self, group=None, **_: self._communicator(group))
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
    _backend: str | None = None
    _timeout: float | None = None
    _start_method = "spawn"
    _configured: Settings | None = None
    _collective: Collective | None = None
    _precision: Precision | None = None
    # Whether a launch's result may hold wrappers or shards, which is only then worth searching for.
    _has_set_up = False
    # Whether the ranks turned out to be on their nodes in runs of one length, as a mesh over nodes assumes.
    _nodes_are_equal_blocks = True
    # These four are set between `setup_environment` and `teardown`.
    _joined: ClusterEnvironment | None = None
    _made_the_world = False
    # That of `collective`. Looking it up there would take a tenth of the time of a barrier.
    _world_communicator: Communicator | None = None
    _subgroups: tuple[Collective, ...] = ()

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: Timeout | None = None,
        *,
        start_method: StartMethod = "spawn",
    ) -> None:
        if start_method not in ("spawn", "fork", "popen"):
            raise ValueError(f'start_method must be "spawn", "fork" or "popen", not {start_method!r}.')
        self._start_method = start_method
        self._backend = process_group_backend
        self._timeout = None if timeout is None else to_seconds(timeout)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has not joined any world."""
        state = {**vars(self), "_joined": None, "_made_the_world": False, "_subgroups": ()}
        for name in ("_replaced_parameters", "_world_communicator", "_saver", "_stop_requests"):
            state.pop(name, None)
        return state

    # Devices and ranks

    @property
    def collective(self) -> Collective:
        """The low-level collective of the whole world."""
        if self._collective is None:
            self._collective = SingleDeviceCollective() if self.runs_in_one_process else TorchCollective()
        return self._collective

    @collective.setter
    def collective(self, collective: Collective) -> None:
        self._collective, self._world_communicator = collective, None

    @property
    def precision(self) -> Precision:
        """Its `precision` is the name, such as `"bf16-mixed"`, and its `scaler` the gradient scaler or `None`."""
        if self._precision is None:
            self._precision = Precision()
        return self._precision

    @property
    def root_device(self) -> torch.device:
        """The device that this rank computes on."""
        return self._device_of(self._environment)

    @property
    def global_rank(self) -> int:
        """This rank's number in the world."""
        return (self._joined or self._environment).rank

    @property
    def local_rank(self) -> int:
        """This rank's number on its node."""
        return self._environment.local_rank or 0

    @property
    def node_rank(self) -> int:
        """The number of this rank's node."""
        return self._environment.node_rank or 0

    @property
    def world_size(self) -> int:
        """How many ranks there are, or will be once they are launched."""
        return (self._joined or self._environment).world_size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.global_rank == 0

    @property
    def restart_count(self) -> int:
        """How many times the ranks have been started again after a death."""
        return self._environment.restart_count

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        """Into how many shards loaders are cut (`num_replicas`) and which is this rank's (`rank`). `None` for whole.

        Override this if several ranks split one model, and so must get the same batches.
        """
        return None if self.runs_in_one_process else {"num_replicas": self.world_size, "rank": self.global_rank}

    # Hooks of the life cycle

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
        if self._joined is not None:
            return
        environment = self._environment if self.runs_in_one_process else self._find_world()
        # A strategy that is local to a rank leaves the current device and the default group to the rank's world.
        is_local = self.runs_in_one_process and TorchCollective.is_initialized()
        device = self._device_of(environment)
        if environment.local_rank is not None and not is_local:
            self._select_device(environment.local_rank)
        options: dict[str, Any] = {"backend": self._backend or accelerator.default_backend(device)}
        if backend.NAME in options["backend"]:
            backend.register_backend()
        if "nccl" in options["backend"] and device.type == "cuda":
            # NCCL then connects at once, which point-to-point calls between only some ranks rely on. If the launcher
            # has not told the local rank, the device is chosen once the ranks have met.
            options["device_id"] = self._select_device if environment.local_rank is None else device
        options.update(rank=environment.rank, world_size=environment.world_size, timeout=self._settings.timeout)
        is_new = not self.collective.is_initialized()
        if is_new:
            cluster.check_rank_zero_is_reachable(environment, self._settings.num_nodes, self._settings.timeout)
        self.collective.setup(environment.address, environment.port, **options)
        self._made_the_world = is_new
        if is_new:
            os.environ[RANK_PROCESS] = str(os.getpid())
        communicator = self._world_communicator = resolve_communicator(self.collective)
        self._joined = self._with_node_layout(environment, communicator)
        if environment.local_rank is None:
            device = self._select_device(self.local_rank)
        communicator.device, communicator.timeout = device, self._settings.timeout
        if not is_local:
            groups.running.append(self.collective)
        if not self.runs_in_one_process:
            if (world := World.current()) is not None:
                world.device = device
            warning_arbiters.append(self._owns_warning)
            session.on_join()

    def teardown(self) -> None:
        """Leave the world, with every group made in it. May be repeated. An override calls `super()` last."""
        self._saver.close()
        self._stop_requests.close()
        self.precision.reset()
        self._loaders.reset()
        made_the_world, self._made_the_world, self._joined = self._made_the_world, False, None
        subgroups, self._subgroups, self._world_communicator = self._subgroups, (), None
        with contextlib.suppress(ValueError):
            groups.running.remove(self.collective)
        with contextlib.suppress(ValueError):
            warning_arbiters.remove(self._owns_warning)
        if made_the_world:
            os.environ.pop(RANK_PROCESS, None)
        try:
            if made_the_world and isinstance(self.collective, TorchCollective):
                leave_world(self.collective)
            for group in (*subgroups, self.collective):
                group.teardown()
        finally:
            if made_the_world:
                session.on_leave()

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
        self._saver.write(path, state, filter)

    def load_checkpoint(self, path: StrPath, state: Any = None, strict: bool = True, weights_only: bool = True) -> Any:
        """Every rank calls this with a dict or `None`. One module or optimizer is loaded without the other ranks."""
        return self._saver.read(path, state, strict, weights_only)

    # Collectives

    def new_group(self, ranks: Iterable[int] | None = None) -> Collective:
        """A collective of some global ranks, to pass as `group=`. Every rank calls this, member or not."""
        self._joined_collective()
        group = SingleDeviceCollective() if self.runs_in_one_process else TorchCollective(self._settings.timeout)
        group.create_group(ranks=None if ranks is None else list(ranks))
        # Those that have been torn down would pile up.
        self._subgroups = (*(other for other in self._subgroups if getattr(other, "_ranks", ()) is not None), group)
        return group

    @_guarded
    def barrier(self, name: str | None = None, group: Group = None) -> None:
        """Wait for every rank. Ranks must agree on `name`."""
        # As in torch, a barrier does nothing on a rank outside the group.
        communicator = self._communicator() if group is None else resolve_group(group)._communicator_if_member()
        if communicator is not None:
            communicator.barrier(_BARRIER if name is None else Call("barrier", repr(name)))

    @_guarded
    def monitored_barrier(self, timeout: Timeout | None = None, name: str | None = None, group: Group = None) -> None:
        """A barrier with its own deadline. Every waiting rank learns the full list of absent ranks."""
        call = Call("monitored_barrier", "" if name is None else repr(name))
        seconds = None if timeout is None else to_seconds(timeout)
        if (communicator := self._collective_for(group)._communicator_if_member()) is not None:
            communicator.monitored_barrier(call, seconds)

    @_guarded
    def all_gather_object(self, obj: T, group: Group = None) -> list[T]:
        """Every rank's object, by rank."""
        return self._communicator(group).all_gather_object(_ALL_GATHER_OBJECT, obj)

    @_guarded
    def gather_object(self, obj: T, dst: int | None = None, group: Group = None) -> list[T] | None:
        """Every rank's object on `dst`, and `None` elsewhere."""
        communicator = self._communicator(group)
        root = communicator.group_rank_of(dst, "dst")
        return communicator.gather_object(Call("gather_object", f"dst={communicator.ranks[root]}"), obj, root)

    @_guarded
    def broadcast(self, obj: T, src: int | None = None, group: Group = None) -> T:
        """A copy of the object of `src`."""
        communicator = self._communicator(group)
        root = communicator.group_rank_of(src, "src")
        received: T = communicator.broadcast_object(Call("broadcast", f"src={communicator.ranks[root]}"), obj, root)
        return received

    @_guarded
    def scatter_object(self, objs: Sequence[T] | None, src: int | None = None, group: Group = None) -> T:
        """This rank's item of the list that `src` passes."""
        communicator = self._communicator(group)
        root = communicator.group_rank_of(src, "src")
        item: T = communicator.scatter_object(Call("scatter_object", f"src={communicator.ranks[root]}"), objs, root)
        return item

    @_guarded
    def all_reduce(self, data: Any, group: Group = None, reduce_op: Any = "mean", sync_grads: bool = False) -> Any:
        """Reduce tensors, numbers and arrays in any nesting, matched by key."""
        return nested.all_reduce(self._communicator(group), data, reduce_op, sync_grads)

    @_guarded
    def all_gather(self, data: Any, group: Group = None, sync_grads: bool = False) -> Any:
        """Stack each tensor, number or array in `data` to `(world_size, ...)`."""
        return nested.all_gather(self._communicator(group), data, sync_grads)

    def gather_all_tensors(self, tensor: Tensor, group: Group = None, sync_grads: bool = False) -> list[Tensor]:
        """Every rank's tensor, by rank. Any dimension may differ or be 0."""
        return uneven.gather_copies(self._collective_for(group), tensor, sync_grads)

    @_guarded
    def gather_for_metrics(self, data: Any, loader: Any = None) -> Any:
        """This step's rows from all ranks, in the loader's order and without padding."""
        return metrics.gather_for_metrics(self._communicator(), self._loaders.loops, data, loader)

    def lockstep(self, iterable: Iterable[T], until: str = "shortest") -> Iterator[T | None]:
        """Yield from `iterable` while every rank has an item, or with `until="longest"` while any rank has one."""
        return loops.lockstep(self._communicator(), self._loaders.loops, iterable, until)

    def rank_zero_first(self, local: bool = False) -> AbstractContextManager[None]:
        """A block that rank 0, or with `local` the first rank of each node, finishes before the others start it."""
        return sync.first_then_rest(self._communicator(), (self.local_rank if local else self.global_rank) == 0)

    # What `Fabric` calls besides the hooks. Subclasses need not know these.

    def _configure(self, settings: Settings) -> None:
        """Take the `Fabric`'s arguments."""
        if self._joined is not None and not self.runs_in_one_process:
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

    def _choose_precision(self, precision: str | int | None) -> None:
        self._precision = Precision(precision, self._settings.devices[0].type)

    def _launch_script(self, for_function: bool = False) -> None:
        """Make this process a rank until `teardown`, and start the others unless a launcher has."""
        session.leave_earlier_job()
        if self._joined is None and not self.runs_in_one_process and find_outer_world() is None:
            session.start(self._launch_config(), self.teardown, for_function)
            try:
                self.setup_environment()
            except BaseException as error:
                cause = explain(error)
                session.on_leave()
                raise cause from cause.__cause__
        self.setup_environment()

    def _launch_job(self, job: Job) -> list[Any]:
        """Run the job on every rank, and return the wanted results by rank."""
        if self._joined is not None:
            return [job.call()] if self.runs_in_one_process else job.share(job.call())
        if self.runs_in_one_process or find_outer_world() is not None:
            return job.run_here(self.runs_in_one_process)
        if self._start_method == "popen":
            # The other ranks reach the same `launch(fn)` in their own run of the script, and take the branch above.
            self._launch_script(for_function=True)
            return job.run_here(one_process=False)
        return ProcessLauncher(self._launch_config(), self._start_method == "fork").launch(job)

    def _start_runner(self, job: Job, on_stop: Callable[[], None]) -> Runner:
        """Start lasting ranks, or join those that there are. `on_stop` tears down a world that this has joined."""
        if self._joined is not None:
            return InPlaceRunner(self, self.runs_in_one_process, leave=lambda: None)
        chosen = self._backend
        if chosen is None and not self.runs_in_one_process and self.root_device.type == "cpu":
            # A rank cannot be interrupted in a call of gloo's, and a gloo group cannot be given new connections.
            self._backend = backend.NAME
        try:
            if self.runs_in_one_process or find_outer_world() is not None or self._start_method == "popen":
                self._launch_script(for_function=True)
                return InPlaceRunner(self, self.runs_in_one_process, on_stop)
            return ProcessLauncher(self._launch_config(), self._start_method == "fork").start(job)
        finally:
            self._backend = chosen

    def _recover(self) -> None:
        """On every lasting rank, after a run has failed: get back in step, and keep all that has been set up."""
        self._saver.background.close()
        if (world := World.current()) is not None:
            world.recover()
        self.precision.abandon_step()
        self._loaders.realign(self._communicator())

    def _meets_other_callers(self) -> bool:
        """Whether `_launch_job` will join processes that have each run the script, and so made their own objects."""
        if self._joined is not None or self.runs_in_one_process:
            return False
        return self._start_method == "popen" or self._settings.num_nodes > 1 or find_outer_world() is not None

    def _plain_result(self, result: Any) -> Any:
        return plain_result(result, self._collective_or_solo()) if self._has_set_up else result

    def _prepare_module(self, module: nn.Module, move_to_device: bool) -> FabricModule:
        """All of `fabric.setup_module`. `module` may be compiled."""
        plain, self._has_set_up = torch_compat.uncompiled(module), True
        make_plain(plain)
        before = dict(plain.named_parameters(remove_duplicate=False))
        self.precision.convert_module(plain)
        if move_to_device:
            self.module_to_device(plain)
        prepared = self.build_wrapper(module)
        record_replacements(self._replaced_parameters, before, prepared.module)
        return prepared

    def _prepare_optimizer(self, optimizer: Optimizer) -> Optimizer:
        apply_replacements(self._replaced_parameters, optimizer)
        return self.setup_optimizer(optimizer)

    def _prepare_loader(self, loader: DataLoader[Any], **options: bool) -> FabricDataLoader:
        return self._loaders.set_up(loader, self._communicator(), self.distributed_sampler_kwargs, **options)

    @_guarded
    def _check_replicas(self, objects: Sequence[Any]) -> None:
        check_replicas(self._communicator(), objects)

    @_guarded
    def _should_stop(self) -> bool:
        return self._stop_requests.poll(self._communicator(), has_ranks=not self.runs_in_one_process)

    # Helpers

    @functools.cached_property
    def _saver(self) -> Saver:
        has_own_save = getattr(self.save_checkpoint, "__func__", None) is not Strategy.save_checkpoint
        return Saver(self, has_own_save, lambda: None if self._joined is None else self._communicator())

    @functools.cached_property
    def _stop_requests(self) -> StopRequests:
        return StopRequests()

    @functools.cached_property
    def _loaders(self) -> LoaderSetup:
        return LoaderSetup(self)

    @functools.cached_property
    def _replaced_parameters(self) -> WeakIdKeyDictionary:
        """What setting up has made of each parameter that it replaced, for optimizers that still hold the old ones."""
        return WeakIdKeyDictionary()

    @property
    def _settings(self) -> Settings:
        """A strategy that no `Fabric` has configured takes the default arguments."""
        if self._configured is None:
            self._configure(resolve_settings(outer=None if self.runs_in_one_process else find_outer_world()))
        assert self._configured is not None
        return self._configured

    @property
    def _environment(self) -> ClusterEnvironment:
        """This rank's place in the world. Before a launch, the caller counts as the first rank of its node."""
        settings = self._settings
        if self.runs_in_one_process:
            return ClusterEnvironment("none", 0, 1, 0, 1, 0, 1)
        if known := self._joined or settings.outer:
            return known
        count = len(settings.devices)
        return ClusterEnvironment("none", settings.node_rank * count, settings.world_size, 0, count, settings.node_rank)

    def _device_of(self, environment: ClusterEnvironment) -> torch.device:
        devices = self._settings.devices
        return devices[(environment.rank if environment.local_rank is None else environment.local_rank) % len(devices)]

    def _select_device(self, local_rank: int) -> torch.device:
        """Make the device of this local rank the current one, and return it."""
        device = self._device_of(replace(self._environment, local_rank=local_rank))
        # This comes before any tensor is made, or a default device of "cuda" would put it on GPU 0.
        accelerator.set_current_device(device)
        return device

    def _with_node_layout(self, environment: ClusterEnvironment, communicator: Communicator) -> ClusterEnvironment:
        """Fill in what the launcher did not tell of the nodes, from where the ranks turned out to be."""
        hosts = [process.network for process in communicator.processes.values()]
        here, nodes = hosts[communicator.group_rank], list(dict.fromkeys(hosts))
        node_rank = nodes.index(here)
        if len(nodes) == 1:
            # Several nodes can be run on one machine, and then only the launcher's numbers tell them apart.
            node_rank = environment.rank // (environment.local_world_size or environment.world_size)
        else:
            self._nodes_are_equal_blocks = hosts == [node for node in nodes for _ in range(len(hosts) // len(nodes))]
            # So far this was an estimate from this node's number of ranks, unless the launcher or the user gave it.
            if environment.num_nodes is None and self._settings.num_nodes == environment.count_nodes():
                self._configured = replace(self._settings, num_nodes=len(nodes))
        if environment.local_rank is None:
            environment = replace(environment, local_rank=hosts[: communicator.group_rank].count(here))
        return replace(environment, node_rank=node_rank) if environment.node_rank is None else environment

    def _owns_warning(self, rank: int, topic: str) -> bool:
        """Whether this process shows a warning that `rank` has run into."""
        world = World.current()
        # The rank of a `Fabric` that is local to this one is 0, whatever the global rank.
        if world is None or world.size == 1 or rank != world.rank:
            return rank == 0
        communicator = resolve_communicator(self.collective)
        if communicator.is_closed:
            # This is a fork of the rank, such as a loader worker, which cannot ask the others.
            return True
        return owns_warning(world.monitor, communicator.id, communicator.timeout, topic)

    def _find_world(self) -> ClusterEnvironment:
        environment = find_outer_world()
        if environment is not None:
            return environment
        if self._settings.world_size > 1:
            raise UsageError("No launcher has started the other ranks. Call `fabric.launch`, or use torchrun.")
        return ClusterEnvironment("none", 0, 1, 0, 1, 0, 1, "127.0.0.1", 0)

    def _launch_config(self) -> LaunchConfig:
        settings = self._settings
        return LaunchConfig(
            settings.devices, settings.num_nodes, settings.node_rank, settings.timeout, settings.max_restarts
        )

    def _joined_collective(self) -> Collective:
        """The collective of the whole world. Raises unless the ranks are running."""
        if self._joined is None and not self.runs_in_one_process:
            raise UsageError(
                "The ranks are not running. Make this call inside the function that you pass to `fabric.launch(fn)`, "
                "or after `fabric.launch()`."
            )
        return self.collective

    def _collective_for(self, group: Group) -> Collective:
        return self._joined_collective() if group is None else resolve_group(group)

    def _communicator(self, group: Group = None) -> Communicator:
        if group is None and (world := self._world_communicator) is not None and not world.is_closed:
            return world
        return self._collective_for(group)._communicator()

    def _collective_or_solo(self) -> Collective:
        return SingleDeviceCollective() if self._joined is None else self.collective
