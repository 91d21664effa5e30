"""The class that users hold. It checks their arguments, and leaves everything that involves ranks to its strategy."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from types import SimpleNamespace, TracebackType
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import Self

from fabricore._utils import torch_compat
from fabricore._utils.env import check_platform
from fabricore._utils.rng import RngState
from fabricore._utils.timeouts import DEFAULT_TIMEOUT, Timeout
from fabricore._utils.tree import Stateful, map_leaves, move_to
from fabricore.checkpoint.saver import Saver
from fabricore.checkpoint.series import Checkpoints
from fabricore.checkpoint.state import Filter
from fabricore.checkpoint.storage import StrPath
from fabricore.collectives import Collective
from fabricore.collectives.c10d import backend
from fabricore.collectives.groups import Group, is_inside_rank
from fabricore.collectives.guard import guarded
from fabricore.control.fingerprint import Call
from fabricore.data.loader import FabricDataLoader
from fabricore.errors import UsageError
from fabricore.launch import flags
from fabricore.launch.cluster import check_node_may_be_alone, find_outer_world
from fabricore.launch.config import ClusterEnvironment
from fabricore.launch.job import Job
from fabricore.launch.lasting.modes import Modes
from fabricore.launch.lasting.ranks import LastingRanks
from fabricore.launch.launcher import Launcher, choose_launcher
from fabricore.launch.script import session
from fabricore.loggers.base import agree_on_versions
from fabricore.ops.discarded import is_discarded, write_back
from fabricore.steps.step import Steps, backward_with_weight
from fabricore.strategies import DDPStrategy, Strategy
from fabricore.strategies.config import Devices, is_local_to_rank, resolve_settings
from fabricore.strategies.registry import make_strategy
from fabricore.strategies.results import is_wrapped, plain_result
from fabricore.strategies.setup import prepare_module, prepare_optimizer
from fabricore.strategies.stepping import make_steps
from fabricore.training import step_watch
from fabricore.training.module import FabricModule, LocalCopy, runner_of
from fabricore.training.optimizer import FabricOptimizer
from fabricore.training.precision import Precision, PrecisionName
from fabricore.training.replica_group import settle_gradients, share_new_parameters
from fabricore.training.replicas import check_replicas
from fabricore.training.seed import RandomState, chosen_seed, remember_seed, seed_everything
from fabricore.transport.reduce import OpName

T = TypeVar("T")
K = TypeVar("K")
P = ParamSpec("P")
# A set-up module or optimizer has all that the plain one has, so it keeps that one's type.
M = TypeVar("M", bound=nn.Module)
O1 = TypeVar("O1", bound=Optimizer)
O2 = TypeVar("O2", bound=Optimizer)

Op = OpName | ReduceOp | ReduceOp.RedOpType

_NO_FUNCTION: Any = object()
_guarded = guarded(lambda self, **_: self._strategy.context.communicator())


class Fabric:
    """Runs a function on N ranks and lets them talk.

    Every collective method, from `barrier` to `save`, must be called by all ranks in the same order. Each can raise
    `DesyncError` if they make different calls, `RemoteError` or `RankDiedError` if another rank has failed,
    `CollectiveTimeoutError` if one is late, and `FabricoreError` if the ranks are not running.

    Args:
        accelerator: `"cpu"`, `"cuda"`, `"mps"` or the type of another `torch.accelerator`. `"auto"` takes that
            accelerator if it has a device, and `"gpu"` insists on it.
        strategy: A name or a `Strategy`. `"auto"` is DDP for several ranks and this process for one.
        devices: Ranks on this node: a count, a list of GPU indices, or `"auto"` for every GPU, or one CPU rank, or
            the world that an outer launcher made. Inside a rank, 1 makes a `Fabric` of that rank alone.
        num_nodes: How many nodes run this script.
        precision: `"32-true"` (the default), `"64-true"`, `"bf16-mixed"`, `"bf16-true"`, `"16-mixed"` or `"16-true"`.
        callbacks: An object or a list of objects, whose methods `call` runs.
        loggers: A logger or a list of loggers, for `log` and `log_dict`.
        timeout: How long a rank waits for another, in seconds or as a `timedelta`.
        max_restarts: How often `launch(fn)` starts the ranks again after one has died.
        plugins: Lightning's argument. Anything but `None` is an error that says what to use instead.

    Raises:
        ValueError: If a value is not known, asks for more devices than there are, or contradicts an outer launcher.
        TypeError: If an argument is of the wrong type.

    Example:
        ```python
        def work(fabric):
            return fabric.all_reduce(fabric.global_rank, reduce_op="sum").item()


        assert Fabric(accelerator="cpu", devices=4).launch(work) == 6
        ```
    """

    seed_everything = staticmethod(seed_everything)
    is_wrapped = staticmethod(is_wrapped)

    # Whether a subclass's `run` is executing, in which case calling it again must not launch.
    _is_in_run = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.run is not Fabric.run:
            cls.run = _self_launching(cls.run)  # type: ignore[method-assign]

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        strategy: str | Strategy = "auto",
        devices: Devices = "auto",
        num_nodes: int = 1,
        precision: PrecisionName | None = None,
        callbacks: Any = None,
        loggers: Any = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
        max_restarts: int = 0,
        plugins: None = None,
    ) -> None:
        check_platform()
        session.leave_earlier_job()
        # The flags of `fabricore run` describe the world, and not a `Fabric` that is local to one of its ranks.
        takes_flags = flags.is_active() and not is_local_to_rank(find_outer_world(), devices, num_nodes)
        if takes_flags:
            accelerator, devices = flags.merged("accelerator", accelerator), flags.merged("devices", devices)
            strategy, precision = flags.merged("strategy", strategy), flags.merged("precision", precision)
        if plugins:
            raise TypeError(
                "fabricore has no plugins. For a precision plugin pass `precision`, and for a checkpoint plugin "
                "override `save_checkpoint` and `load_checkpoint` of a Strategy. Clusters are detected by themselves."
            )
        if not isinstance(strategy, str | Strategy):
            raise TypeError(f'strategy must be a name such as "ddp", or a fabricore Strategy object, not {strategy!r}.')
        chosen = None if strategy == "auto" else make_strategy(strategy) if isinstance(strategy, str) else strategy
        stays_local = chosen is not None and chosen.runs_in_one_process
        outer = None if stays_local else find_outer_world()
        if num_nodes == 1 and not stays_local:
            check_node_may_be_alone()
        if is_local_to_rank(outer, devices, num_nodes):
            chosen, outer = _for_one_device(chosen, outer)
        settings = resolve_settings(accelerator, devices, num_nodes, timeout, max_restarts, outer)
        if chosen is None:
            needs_ranks = settings.world_size > 1 or outer is not None or settings.max_restarts > 0
            chosen = make_strategy("ddp" if needs_ranks else "single_device")
        chosen.configure(settings)
        chosen.precision = Precision(precision, chosen.settings.devices[0].type)
        self._strategy = chosen
        self._callbacks = _as_list(callbacks)
        self._loggers = _as_list(loggers)
        for logger in self._loggers:
            if isinstance(logger, type) or not callable(getattr(logger, "log_metrics", None)):
                raise TypeError(
                    f'loggers must be objects with a `log_metrics` method, such as `CSVLogger("logs")`, not {logger!r}.'
                )
        if takes_flags:
            # `fabricore run` has started the ranks, and scripts written for it never call `launch`.
            self._launch_script()

    # Devices and ranks

    @property
    def strategy(self) -> Strategy:
        """The object that starts the ranks, wraps modules and owns the low-level `collective`."""
        return self._strategy

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on."""
        return self._strategy.root_device

    @property
    def global_rank(self) -> int:
        """This rank's number in the world."""
        return self._strategy.global_rank

    @property
    def local_rank(self) -> int:
        """This rank's number on its node."""
        return self._strategy.local_rank

    @property
    def node_rank(self) -> int:
        """The number of this rank's node."""
        return self._strategy.node_rank

    @property
    def world_size(self) -> int:
        """How many ranks there are, or will be once they are launched."""
        return self._strategy.world_size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self._strategy.is_global_zero

    @property
    def restart_count(self) -> int:
        """How many times the ranks have been started again after a death."""
        return self._strategy.restart_count

    # Launching

    @overload
    def launch(self) -> None: ...

    @overload
    def launch(self, function: Callable[Concatenate[Self, P], T], *args: P.args, **kwargs: P.kwargs) -> T: ...

    def launch(self, function: Callable[..., Any] = _NO_FUNCTION, *args: Any, **kwargs: Any) -> Any:
        """Run `function(fabric, *args, **kwargs)` on every rank and return the result of rank 0.

        Without a function, this process becomes rank 0 and the script is run again for the others, until `teardown`.

        Args:
            function: Any callable that cloudpickle can send, such as a closure or a function from a notebook.
            *args: Copied to every rank, like `kwargs`.

        Raises:
            Exception: The first exception of any rank, as its own type and with that rank's traceback.
            RankDiedError: If a rank was killed or exited, and no restart is left.
            SerializationError: If the function, an argument, a patch of a module or the result cannot be pickled.
            TypeError: If `function` cannot be called with these arguments.

        Example:
            ```python
            model = fabric.launch(train, epochs=3)
            ```
        """
        if function is _NO_FUNCTION:
            if kwargs:
                raise TypeError(f"launch got the arguments {list(kwargs)} but no function to pass them to.")
            self._launch_script()
            return None
        return self._launch(function, args, kwargs, all_results=False)[0]

    def launch_all(self, function: Callable[Concatenate[Self, P], T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Like `launch(function)`, with the same arguments and errors, but returns every rank's result, by rank.

        Example:
            ```python
            assert Fabric(devices=2).launch_all(lambda fabric: fabric.global_rank) == [0, 1]
            ```
        """
        return self._launch(function, args, kwargs, all_results=True)

    def start(self) -> LastingRanks[Self]:
        """Start ranks that stay up, so that a model stays on its rank from one function to the next.

        Returns:
            A context manager. Its `run(function, *args, **kwargs)` and `run_all` are like `launch` and `launch_all`,
            and its `stop()` ends the ranks. After an exception or an interrupt in a run, the next one finds the state
            as it was left. If a rank dies, `run` raises `RankDiedError`, and the state is gone.

        Raises:
            ValueError: With `num_nodes` above 1, unless an outer launcher or `start_method="popen"` starts the ranks.

        Example:
            ```python
            with fabric.start() as ranks:
                ranks.run(lambda fabric: setattr(fabric.local, "model", fabric.setup(Net())))
                loss = ranks.run(lambda fabric, x: fabric.local.model(x).sum().item(), batch)
            ```
        """
        strategy, chosen = self._strategy, self._strategy.process_group_backend
        if chosen is None and not strategy.runs_in_one_process and self.device.type == "cpu":
            # A rank cannot be interrupted in a call of gloo's, and a gloo group cannot be given new connections.
            strategy.process_group_backend = backend.NAME
        try:
            launcher = self._choose_launcher()
            around = functools.partial(self._call_on_rank, chosen_seed(), self._meeting(launcher), logger_event="save")
            job = Job(strategy, _do_nothing, (self,), {}, False, around, self._stop_lasting)
            return LastingRanks(launcher.start(job), self._job_of_run, self.world_size)
        finally:
            strategy.process_group_backend = chosen

    @functools.cached_property
    def local(self) -> SimpleNamespace:
        """This rank's own attributes. On the ranks of `start` they last from one run to the next."""
        return SimpleNamespace()

    def _job_of_run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], all_results: bool
    ) -> Job:
        return Job(self._strategy, function, (self, *args), kwargs, all_results, self._call_in_run, self._stop_lasting)

    def _call_in_run(self, function: Callable[[], Any]) -> Any:
        self._strategy.context.gradients.begin_run()
        modes = Modes.capture(self.device)
        try:
            # The seed is the rank's own, which an earlier run may have changed. Loggers stay open for the next run.
            return self._call_on_rank(chosen_seed(), None, function, logger_event="save")
        except BaseException:
            modes.restore()
            # Where there are ranks, their launcher has all of them recover together.
            if self._strategy.runs_in_one_process:
                self._strategy.recover()
            raise

    def _stop_lasting(self) -> None:
        vars(self).pop("local", None)
        self.teardown()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Override this in a subclass. Calling it then launches it, and returns the result of rank 0.

        Example:
            ```python
            class Trainer(Fabric):
                def run(self, epochs): ...


            Trainer(devices=2).run(epochs=3)
            ```
        """
        raise UsageError("Override `run` in a subclass of Fabric, or call `launch(fn)`.")

    def teardown(self) -> None:
        """Leave the world. May be repeated. Leaving a `with Fabric(...) as fabric:` block calls this.

        Raises:
            Exception: After `launch()`, rank 0 waits here for the other ranks, and raises the failure of one. The
                error of a background save that nobody has asked for is raised here too.
        """
        try:
            self._tell_loggers("_after_launch")
            if sys.exc_info()[1] is None:
                self._saver().background.finish()
        finally:
            self._strategy.teardown()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.teardown()

    def _choose_launcher(self, is_script: bool = False) -> Launcher:
        session.leave_earlier_job()
        self._tell_loggers("_before_launch")
        return choose_launcher(self._strategy, is_script)

    def _launch_script(self) -> None:
        launcher = self._choose_launcher(is_script=True)
        meet = self._meeting(launcher, shares_random_state=False) or _do_nothing
        launcher.start(Job(self._strategy, meet, (), {}, False, lambda call: call(), self.teardown))

    def _launch(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], all_results: bool
    ) -> list[Any]:
        job = Job(self._strategy, function, (self, *args), kwargs, all_results, _do_nothing, self._strategy.teardown)
        job.check()
        self._saver().background.finish()
        launcher = self._choose_launcher()
        around = functools.partial(Fabric._call_on_rank, self, chosen_seed(), self._meeting(launcher))
        return launcher.launch(dataclasses.replace(job, around=around))

    def _meeting(self, launcher: Launcher, shares_random_state: bool = True) -> Callable[[], None] | None:
        """What ranks that have each run the script do first, so as to start alike, as those of one caller do."""
        # A further `Fabric` in a running world may be launched on some ranks only, so it makes no needless call.
        if not launcher.meets_other_callers or (is_inside_rank() and not self._loggers):
            return None
        return functools.partial(Fabric._meet, self, shares_random_state and not is_inside_rank())

    def _meet(self, shares_random_state: bool) -> None:
        communicator = self._strategy.context.communicator()
        agree_on_versions(communicator, self._loggers)
        if shares_random_state:
            mine = RngState.capture([self.device]).to_dict(), chosen_seed()
            state, seed = communicator.broadcast_object(Call("launch"), mine, root=0)
            RngState.from_dict(state, self.device).restore()
            remember_seed(seed)

    def _call_on_rank(
        self,
        seed: int | None,
        meet: Callable[[], None] | None,
        function: Callable[[], Any],
        logger_event: str = "_after_launch",
    ) -> Any:
        """`seed` is that of the caller's `seed_everything`, which decides the order of shuffled loaders."""
        remember_seed(seed)
        if meet is not None:
            meet()
        try:
            result = function()
            self._saver().background.finish()
        except BaseException:
            # Once this failure is reported, the ranks have only seconds left, which a save may outlast.
            self._saver().background.wait()
            # The logs are worth most after a failure, but an error in saving them must not hide that failure.
            with contextlib.suppress(Exception):
                self._tell_loggers(logger_event)
            raise
        self._tell_loggers(logger_event)
        context = self._strategy.context
        return plain_result(result, context.collective()) if context.has_set_up else result

    # Collectives

    def new_group(self, ranks: Iterable[int] | None = None) -> Collective:
        """A collective of some ranks, to pass as `group=`. Every rank calls this, member or not.

        Args:
            ranks: Global ranks. By default all.

        Raises:
            ValueError: If a rank is repeated or not in the world.

        Example:
            ```python
            pair = fabric.new_group([0, 1])
            if fabric.global_rank < 2:
                total = fabric.all_reduce(loss, group=pair, reduce_op="sum")
            ```
        """
        return self._strategy.new_group(ranks)

    def barrier(self, name: str | None = None, group: Group = None) -> None:
        """Wait for every rank. It does not wait for work that is queued on a GPU.

        Args:
            name: Ranks that pass different names get a `DesyncError`.
            group: A result of `new_group` or a torch process group. By default the world.

        Example:
            ```python
            fabric.barrier("data is ready")
            ```
        """
        self._strategy.barrier(name, group)

    def monitored_barrier(self, timeout: Timeout | None = None, name: str | None = None, group: Group = None) -> None:
        """A barrier with its own deadline.

        Args:
            timeout: In seconds or as a `timedelta`. By default that of the `Fabric`.
            name: As for `barrier`.
            group: As for `barrier`.

        Raises:
            CollectiveTimeoutError: On every waiting rank, with the full list of absent ranks in `missing_ranks`.

        Example:
            ```python
            fabric.monitored_barrier(timeout=60)
            ```
        """
        self._strategy.monitored_barrier(timeout, name, group)

    def all_gather_object(self, obj: T, group: Group = None) -> list[T]:
        """A copy of every rank's object, by rank.

        Args:
            obj: Anything that cloudpickle can send. Tensors and arrays in it travel as raw bytes.
            group: As for `barrier`.

        Raises:
            SerializationError: On every rank, if an object cannot be pickled or is too large. The group stays usable.

        Example:
            ```python
            hosts = fabric.all_gather_object(socket.gethostname())
            ```
        """
        return self._strategy.all_gather_object(obj, group)

    def gather_object(self, obj: T, dst: int | None = None, group: Group = None) -> list[T] | None:
        """A copy of every rank's object on `dst`, and `None` elsewhere. Raises as `all_gather_object` does.

        Args:
            obj: As for `all_gather_object`.
            dst: A global rank. By default rank 0, or the group's first member.
            group: As for `barrier`.

        Example:
            ```python
            if (parts := fabric.gather_object(predictions)) is not None:
                write(parts)
            ```
        """
        return self._strategy.gather_object(obj, dst, group)

    def broadcast(self, obj: T, src: int | None = None, group: Group = None) -> T:
        """A copy of the object of `src`, on every rank. Raises as `all_gather_object` does.

        Args:
            obj: As for `all_gather_object`. It is ignored on the other ranks.
            src: A global rank. By default rank 0, or the group's first member.
            group: As for `barrier`.

        Example:
            ```python
            folder = fabric.broadcast(f"runs/{time.time()}")
            ```
        """
        return self._strategy.broadcast(obj, src, group)

    def scatter_object(self, objs: Sequence[T] | None, src: int | None = None, group: Group = None) -> T:
        """This rank's item of the list that `src` passes.

        Args:
            objs: One object for each rank. It is ignored on the other ranks.
            src: A global rank. By default rank 0, or the group's first member.
            group: As for `barrier`.

        Raises:
            ValueError: On every rank, if the list has another length.
            SerializationError: As for `all_gather_object`.

        Example:
            ```python
            files = fabric.scatter_object([all_files[rank :: fabric.world_size] for rank in range(fabric.world_size)])
            ```
        """
        return self._strategy.scatter_object(objs, src, group)

    @overload
    def all_reduce(
        self, data: Tensor | float, group: Group = None, reduce_op: Op = "mean", sync_grads: bool = False
    ) -> Tensor: ...

    @overload
    def all_reduce(
        self, data: Mapping[K, Tensor | float], group: Group = None, reduce_op: Op = "mean", sync_grads: bool = False
    ) -> dict[K, Tensor]: ...

    @overload
    def all_reduce(
        self, data: list[Tensor] | list[float], group: Group = None, reduce_op: Op = "mean", sync_grads: bool = False
    ) -> list[Tensor]: ...

    @overload
    def all_reduce(self, data: Any, group: Group = None, reduce_op: Op = "mean", sync_grads: bool = False) -> Any: ...

    def all_reduce(self, data: Any, group: Group = None, reduce_op: Op = "mean", sync_grads: bool = False) -> Any:
        """Reduce over the ranks, and return new tensors in the same nesting. `data` is left as it is.

        A line that discards the result has it written into the tensors of `data` instead, as in Lightning.

        Args:
            data: Tensors, numbers and arrays in any nesting. Entries of dicts are matched by key.
            group: As for `barrier`.
            reduce_op: `"mean"`, `"sum"`, `"min"`, `"max"`, `"product"`, a bitwise op, or torch's `ReduceOp`.
            sync_grads: Whether gradients flow through the result. Otherwise it is detached.

        Raises:
            DesyncError: If the ranks' keys, shapes or dtypes differ.
            TypeError: On every rank, if a leaf is not a tensor, array or number.
            OverflowError: If a sum or product of integers does not fit in 64 bits.

        Example:
            ```python
            totals = fabric.all_reduce({"loss": loss_sum, "count": len(batch)}, reduce_op="sum")
            ```
        """
        result = self._strategy.all_reduce(data, group, reduce_op, sync_grads)
        if is_discarded():
            write_back(data, result, self.global_rank)
        return result

    @overload
    def all_gather(self, data: Tensor | float, group: Group = None, sync_grads: bool = False) -> Tensor: ...

    @overload
    def all_gather(
        self, data: Mapping[K, Tensor | float], group: Group = None, sync_grads: bool = False
    ) -> dict[K, Tensor]: ...

    @overload
    def all_gather(
        self, data: list[Tensor] | list[float], group: Group = None, sync_grads: bool = False
    ) -> list[Tensor]: ...

    @overload
    def all_gather(self, data: Any, group: Group = None, sync_grads: bool = False) -> Any: ...

    def all_gather(self, data: Any, group: Group = None, sync_grads: bool = False) -> Any:
        """Stack each leaf of `data` to `(world_size, ...)`. The arguments and errors are those of `all_reduce`.

        Example:
            ```python
            everyone = fabric.all_gather(embeddings, sync_grads=True).flatten(0, 1)
            ```
        """
        return self._strategy.all_gather(data, group, sync_grads)

    def gather_all_tensors(self, tensor: Tensor, group: Group = None, sync_grads: bool = False) -> list[Tensor]:
        """Every rank's tensor, by rank.

        Args:
            tensor: Any dimension may differ between the ranks, or be 0.
            group: As for `barrier`.
            sync_grads: Whether gradients flow to every rank's tensor. Otherwise only this rank's entry has a graph.

        Raises:
            TypeError: On every rank, if one passes something other than a dense tensor.

        Example:
            ```python
            boxes = torch.cat(fabric.gather_all_tensors(my_boxes))
            ```
        """
        return self._strategy.gather_all_tensors(tensor, group, sync_grads)

    def rank_zero_first(self, local: bool = False) -> AbstractContextManager[None]:
        """A block that rank 0 finishes before the others start it. It may take any time.

        Args:
            local: Whether the first rank of each node goes first, for nodes that share no disk.

        Raises:
            RemoteError: On the other ranks, if the block raises on one.

        Example:
            ```python
            with fabric.rank_zero_first():
                dataset = MNIST("data", download=True)
            ```
        """
        return self._strategy.rank_zero_first(local)

    # Setting up

    @overload
    def setup(
        self, module: M, *, scheduler: None = None, move_to_device: bool = True, _reapply_compile: bool = True
    ) -> M: ...

    @overload
    def setup(
        self,
        module: M,
        optimizer: O1,
        /,
        *,
        scheduler: None = None,
        move_to_device: bool = True,
        _reapply_compile: bool = True,
    ) -> tuple[M, O1]: ...

    @overload
    def setup(
        self,
        module: M,
        first: O1,
        second: O2,
        /,
        *,
        scheduler: None = None,
        move_to_device: bool = True,
        _reapply_compile: bool = True,
    ) -> tuple[M, O1, O2]: ...

    @overload
    def setup(
        self, module: M, optimizer: O1, /, *, scheduler: T, move_to_device: bool = True, _reapply_compile: bool = True
    ) -> tuple[M, O1, T]: ...

    @overload
    def setup(
        self,
        module: nn.Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
        _reapply_compile: bool = True,
    ) -> tuple[Any, ...]: ...

    def setup(
        self,
        module: nn.Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
        _reapply_compile: bool = True,
    ) -> Any:
        """Set up a module and its optimizers. Every rank calls this.

        Args:
            module: A plain or compiled module. It is converted and moved in place.
            *optimizers: Optimizers of its parameters.
            scheduler: Returned as it is, after the optimizers.
            move_to_device: Whether to move the module to this rank's device.
            _reapply_compile: Lightning's argument. It has no effect: a compiled module stays compiled.

        Returns:
            The module alone, or a tuple of the module, the optimizers and, if one was given, the scheduler.

        Raises:
            TypeError: If an argument is not a module or an optimizer.
            ValueError: If one has been set up already.

        Example:
            ```python
            model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
            ```
        """
        _check_optimizers(optimizers)
        prepared = self.setup_module(module, move_to_device)
        ready = [self._setup_optimizer(optimizer) for optimizer in optimizers]
        self.call("on_after_setup", fabric=self, module=prepared)
        return (prepared, *ready, *([] if scheduler is None else [scheduler])) if ready else prepared

    def setup_module(self, module: M, move_to_device: bool = True, _reapply_compile: bool = True) -> M:
        """Convert a module to the precision, move it to the device, and let the strategy wrap it.

        The arguments and errors are those of `setup`.

        Example:
            ```python
            model = fabric.setup_module(model)
            optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
            ```
        """
        self._strategy.context.collective()
        if isinstance(module, LocalCopy):
            module = cast(M, module.module)
        if not isinstance(module, nn.Module):
            raise TypeError(f"setup needs a torch.nn.Module first, not {type(module).__name__}.")
        if isinstance(torch_compat.uncompiled(module), FabricModule):
            raise ValueError("This module is set up already. Set up each module only once.")
        return cast(M, prepare_module(self._strategy, module, move_to_device))

    @overload
    def setup_optimizers(self, optimizer: O1, /) -> O1: ...

    @overload
    def setup_optimizers(self, first: O1, second: O2, /) -> tuple[O1, O2]: ...

    @overload
    def setup_optimizers(self, *optimizers: O1) -> tuple[O1, ...]: ...

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """Set up optimizers whose module has been through `setup_module`. Returns one, or a tuple for several.

        Raises:
            ValueError: If none is given, one has been set up already, or one holds parameters on the meta device.
        """
        self._strategy.context.collective()
        if not optimizers:
            raise ValueError("setup_optimizers needs at least one optimizer.")
        _check_optimizers(optimizers)
        ready = tuple(self._setup_optimizer(optimizer) for optimizer in optimizers)
        return ready if len(ready) > 1 else ready[0]

    def _setup_optimizer(self, optimizer: Optimizer) -> FabricOptimizer:
        prepared = prepare_optimizer(self._strategy, optimizer)
        return FabricOptimizer(prepared, self._step, self._strategy.precision, share_new_parameters)

    @contextlib.contextmanager
    def _init_context(self, placement: AbstractContextManager[Any]) -> Iterator[None]:
        with placement, self._strategy.precision.init_context():
            yield

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        """A block in which modules are made on this rank's device, in the chosen precision.

        Args:
            empty_init: Skip random initialization, for weights that will be loaded. With a sharding strategy nothing
                is allocated instead, and `setup` initializes one layer at a time.

        Example:
            ```python
            with fabric.init_module(empty_init=True):
                model = Transformer(config)
            ```
        """
        self._strategy.context.collective()
        return self._init_context(self._strategy.module_init_context(bool(empty_init)))

    def init_tensor(self) -> AbstractContextManager[None]:
        """A block in which tensors are made on this rank's device, in the chosen precision."""
        return self._init_context(torch.device(self.device))

    def to_device(self, obj: T) -> T:
        """Move a module in place, or return the tensors in any nesting on this rank's device.

        Example:
            ```python
            batch = fabric.to_device({"image": image, "label": label})
            ```
        """
        moved: T = move_to(obj, self._strategy.root_device)
        return moved

    # Data

    @overload
    def setup_dataloaders(
        self,
        loader: DataLoader[Any],
        /,
        *,
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
        shard_iterable: bool = False,
        replay: bool = False,
    ) -> FabricDataLoader: ...

    @overload
    def setup_dataloaders(
        self,
        first: DataLoader[Any],
        second: DataLoader[Any],
        /,
        *others: DataLoader[Any],
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
        shard_iterable: bool = False,
        replay: bool = False,
    ) -> list[FabricDataLoader]: ...

    def setup_dataloaders(
        self,
        *dataloaders: DataLoader[Any],
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
        shard_iterable: bool = False,
        replay: bool = False,
    ) -> Any:
        """Give each rank its shard of each loader. Returns one, or a list for several.

        Args:
            *dataloaders: torch's `DataLoader`s, or instances of subclasses.
            use_distributed_sampler: Whether to divide the data among the ranks. Every rank must then make this call.
            move_to_device: Whether batches arrive on this rank's device.
            shard_iterable: Says that all ranks read the same stream. It is needed only where an error asks for it.
            replay: Whether to ignore the `state_dict` of a stream or a loader, and always resume by reading the saved
                epoch again. By default that is done only where the state proves to leave something out.

        Raises:
            TypeError: If an argument is not a `DataLoader`.
            ValueError: If none is given, one has been set up already, or the ranks' data differ so that it cannot be
                divided.

        Example:
            ```python
            train_loader, test_loader = fabric.setup_dataloaders(train_loader, test_loader)
            ```
        """
        if not dataloaders:
            raise ValueError("setup_dataloaders needs at least one DataLoader.")
        for loader in dataloaders:
            if isinstance(loader, FabricDataLoader):
                raise ValueError("This loader is set up already. Set up each loader only once.")
            if not isinstance(loader, DataLoader):
                raise TypeError(
                    f"setup_dataloaders needs torch DataLoaders, not {type(loader).__name__}. Wrap a dataset in one, "
                    "or move the batches of another iterable with `fabric.to_device`."
                )
        ready = [
            self._strategy.context.loaders.set_up(
                loader,
                self._strategy.context.communicator(),
                self._strategy.distributed_sampler_kwargs,
                use_distributed_sampler=use_distributed_sampler,
                move_to_device=move_to_device,
                shard_iterable=shard_iterable,
                replay=replay,
            )
            for loader in dataloaders
        ]
        return ready if len(ready) > 1 else ready[0]

    @overload
    def gather_for_metrics(self, data: None, loader: DataLoader[Any] | None = None) -> Any: ...

    @overload
    def gather_for_metrics(self, data: T, loader: DataLoader[Any] | None = None) -> T: ...

    def gather_for_metrics(self, data: Any, loader: Any = None) -> Any:
        """This step's rows from all ranks, in the loader's order and with each sample once.

        Args:
            data: Dicts and tuples are structure. Lists, tuples of strings, and dimension 0 of tensors and arrays hold
                one row for each sample of a batch. Rows whose shapes differ between ranks come back as a list. A rank
                that has no batch in this step passes `None`, which adds no rows.
            loader: The result of `setup_dataloaders` that the batch is from. By default the one that gave a batch last.

        Raises:
            ValueError: On every rank, if no loader has given a batch, or a value does not have a row for each sample.

        Example:
            ```python
            for images, labels in test_loader:
                guesses, labels = fabric.gather_for_metrics((model(images).argmax(1), labels))
            ```
        """
        return self._strategy.gather_for_metrics(data, loader)

    @overload
    def lockstep(self, iterable: Iterable[T], until: Literal["shortest"] = "shortest") -> Iterator[T]: ...

    @overload
    def lockstep(self, iterable: Iterable[T], until: Literal["longest"]) -> Iterator[T | None]: ...

    def lockstep(self, iterable: Iterable[T], until: str = "shortest") -> Iterator[T | None]:
        """Yield from `iterable` so that every rank takes the same number of steps. Each step is a collective.

        Args:
            iterable: This rank's items, of which there may be more or fewer than on other ranks.
            until: With `"shortest"` all ranks stop when the first runs out. With `"longest"` a rank that has run out
                gets `None` until all have.

        Raises:
            ValueError: If `until` is neither, or `"shortest"` leaves out samples of an evaluation.

        Example:
            ```python
            for batch in fabric.lockstep(stream_loader):
                fabric.backward(model(batch))

            for batch in fabric.lockstep(test_loader, until="longest"):
                scores = fabric.gather_for_metrics(None if batch is None else model(batch))
            ```
        """
        return self._strategy.lockstep(iterable, until=until)

    # A training step

    def autocast(self) -> AbstractContextManager[Any]:
        """A block that computes in the chosen precision, as the forward pass of a set-up module does.

        Example:
            ```python
            with fabric.autocast():
                loss = loss_function(output, target)
            ```
        """
        return self._strategy.precision.forward_context()

    def backward(
        self,
        tensor: Tensor,
        *args: Any,
        weight: float | Tensor | None = None,
        model: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        """In place of `tensor.backward(*args, **kwargs)`. Under `16-mixed` it scales the loss first.

        Args:
            tensor: The loss.
            weight: How many items, such as tokens, the loss is a mean of. In a step of `steps` the default is the
                micro-batch's number of samples. Outside one, every rank passes it or none does, and the average over
                the ranks becomes a weighted one.
            model: A result of `setup`. It is only passed on to the strategy, and no built-in one needs it.

        Raises:
            DesyncError: If the ranks have run different numbers of passes.
            TypeError: If `tensor` is not a tensor.
            ValueError: If `weight` is negative or not finite. For one on a GPU, the device raises.

        Example:
            ```python
            fabric.backward(loss)
            optimizer.step()
            ```
        """
        if not isinstance(tensor, Tensor):
            raise TypeError(f"backward needs the loss as a tensor, not {type(tensor).__name__}.")
        strategy = self._strategy
        runner = None if model is None else _runner_of(model, "backward")
        context = strategy.context

        def backward(scaled: Tensor) -> None:
            step_watch.forget_step()
            strategy.backward(scaled, runner, *args, **kwargs)

        if context.accumulator.accumulation is not None:
            return context.accumulator.backward(tensor, weight, backward)
        context.accumulator.before_other_backward()
        if weight is None:
            return backward(strategy.precision.scale(context.loaders.loops.weigh(tensor, strategy.global_rank)))
        is_filler = not context.loaders.loops.weigh(torch.ones((), device="cpu"), strategy.global_rank)
        return backward_with_weight(
            context.communicator(), tensor, weight, is_filler, lambda loss: backward(strategy.precision.scale(loss))
        )

    def steps(self, loader: DataLoader[Any], micro_batches: int) -> Steps:
        """One epoch of a set-up loader, by optimizer steps. They are the same on any number of ranks.

        Iterating a step gives this rank's micro-batches. After that loop the gradients are those of the weighted mean
        of the losses of all ranks, `step.loss` is that mean and `step.weight` the total weight. `step.index` counts
        within the epoch. The result has a length if the loader has one.

        Args:
            loader: A result of `setup_dataloaders`.
            micro_batches: How many consecutive batches of the plain loader make a step, over all ranks together. The
                last step may have fewer.

        Raises:
            TypeError: If the loader has not been set up.
            ValueError: If `micro_batches` is less than 1.
            UsageError: If the ranks have loaders with samples of their own.

        Example:
            ```python
            for step in fabric.steps(loader, micro_batches=16):
                optimizer.zero_grad()
                for batch in step:
                    fabric.backward(model(**batch).loss, weight=(batch["labels"] != -100).sum())
                optimizer.step()
            ```
        """
        return make_steps(self._strategy, cast(FabricDataLoader, loader), micro_batches)

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        """A block, around forward and backward, in which gradients add up on each rank without being exchanged.

        Args:
            module: A result of `setup`.
            enabled: If false, the block does nothing.

        Raises:
            TypeError: If the module has not been set up.

        Example:
            ```python
            with fabric.no_backward_sync(model, enabled=step % 4 != 3):
                fabric.backward(model(batch))
            ```
        """
        return self._strategy.no_backward_sync(_runner_of(module, "no_backward_sync"), enabled)

    def clip_gradients(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Unscale and clip the optimizer's gradients, whether they are whole or sharded.

        Args:
            module: The module that the optimizer trains.
            optimizer: Whose parameters' gradients are clipped.
            clip_val: Clip each value to this magnitude.
            max_norm: Scale all gradients so that their joint norm is at most this.
            norm_type: The order of that norm.
            error_if_nonfinite: Whether an infinite or NaN norm is an error. It never is under `16-mixed`.

        Returns:
            With `max_norm`, the norm before clipping.

        Raises:
            ValueError: Unless exactly one of `clip_val` and `max_norm` is given, and is not negative.
            RuntimeError: If the norm is not finite.

        Example:
            ```python
            norm = fabric.clip_gradients(model, optimizer, max_norm=1.0)
            ```
        """
        limits = [limit for limit in (clip_val, max_norm) if limit is not None]
        if len(limits) != 1:
            raise ValueError("clip_gradients needs exactly one of `clip_val` (by value) and `max_norm` (by norm).")
        if not limits[0] >= 0:
            raise ValueError(f"Gradients cannot be clipped to {limits[0]}. Pass a limit that is not negative.")
        if type(optimizer) is FabricOptimizer:  # type: ignore[comparison-overlap]
            optimizer = optimizer.optimizer
        if isinstance(torch_compat.uncompiled(module), FabricModule):
            module = _runner_of(module, "clip_gradients")
        precision = self._strategy.precision
        self._strategy.context.accumulator.require_whole("`clip_gradients`")
        settle_gradients(optimizer)
        precision.unscale(optimizer, self._strategy.collective)
        # The gradient scaler finds its scale by overflowing and skipping that step, so there it is no error.
        strict = error_if_nonfinite and not precision.scales_gradients
        return self._strategy.clip_gradients(module, optimizer, clip_val, max_norm, norm_type, strict)

    def _step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """What `step` of a set-up optimizer does."""
        self._strategy.context.accumulator.require_whole("`optimizer.step()`")
        result = self._strategy.optimizer_step(optimizer, *args, **kwargs)
        if self._callbacks:
            self.call("on_after_optimizer_step", strategy=self._strategy, optimizer=optimizer)
        return result

    # Long runs

    @_guarded
    def check_replicas(self, *objects: Any) -> None:
        """Raise unless these have the same bits on all replicas. Every rank calls this.

        Of a sharded tensor, each shard is compared among the ranks that hold it.

        Args:
            *objects: Modules, whose parameters are compared; optimizers and other objects with a `state_dict`; and
                tensors, arrays and numbers. They may be in any nesting.

        Raises:
            DivergenceError: On every rank. It names the first value that differs and, if most ranks agree, the others.
            TypeError: If there is nothing to compare.

        Example:
            ```python
            fabric.check_replicas(model, optimizer)
            ```
        """
        check_replicas(self._strategy.context.communicator(), objects)

    @_guarded
    def should_stop(self) -> bool:
        """Whether any rank, or the caller of `launch`, has had SIGTERM or SIGUSR1. Every rank calls this.

        All ranks get the same answer. From the first call until the launch ends, those signals do nothing else.

        Example:
            ```python
            if fabric.should_stop():
                fabric.save("last.pt", state)
                return
            ```
        """
        return self._strategy.context.should_stop()

    # Checkpoints

    @property
    def rng(self) -> RandomState:
        """Every rank's Python, NumPy and torch generators. Put it in the state to resume with the same numbers."""
        return RandomState(self._strategy)

    @overload
    def save(
        self, path: StrPath, state: Mapping[str, Any], filter: Filter | None = None, *, blocking: Literal[True] = True
    ) -> None: ...

    @overload
    def save(
        self, path: StrPath, state: Mapping[str, Any], filter: Filter | None = None, *, blocking: Literal[False]
    ) -> Future[None]: ...

    def save(
        self, path: StrPath, state: Mapping[str, Any], filter: Filter | None = None, *, blocking: bool = True
    ) -> Future[None] | None:
        """Flush the loggers and write a checkpoint, atomically. Every rank calls this, and gets the error of any.

        Args:
            path: A local path or an fsspec URL, the same on every rank. A sharded checkpoint is a folder.
            state: Objects with a `state_dict` are stored as that. What differs between ranks is stored for each.
            filter: Maps keys of `state` to functions of an entry's name and value, which say whether to keep it.
            blocking: If false, the state is copied to host memory and written in the background, and the result is a
                `Future`. The next `save` or `load`, and the end of the launch, wait for it and raise its error, unless
                some rank has asked the future for that.

        Raises:
            OSError: If it cannot be written. An earlier checkpoint at `path` is then still whole.
            DesyncError: If the ranks pass different paths.

        Example:
            ```python
            fabric.save("last.pt", {"model": model, "optimizer": optimizer, "loader": loader, "step": step})
            ```
        """
        future = self._saver().save(path, state, filter, blocking, self._before_save)
        return None if blocking else future

    def _saver(self) -> Saver:
        return self._strategy.context.saver

    def _before_save(self) -> None:
        if (accumulator := self._strategy.context.accumulator).accumulation is not None:
            accumulator.require_whole("A checkpoint")
        # So that a log never lacks steps that a checkpoint has.
        self._tell_loggers("save")

    def checkpoints(self, folder: StrPath, keep: int = 3) -> Checkpoints:
        """An object that saves by step in the background, keeps the newest saves, and restores the newest whole one.

        Args:
            folder: A path or URL that all ranks share. If it has checkpoints, call `restore` before the first save.
                Other files in it are left alone.
            keep: How many checkpoints stay.

        Raises:
            ValueError: If `keep` is less than 1.

        Example:
            ```python
            checkpoints = fabric.checkpoints("runs/big")
            for step in range((checkpoints.restore(state) or 0) + 1, 10_001):
                train_one_step()
                if step % 500 == 0:
                    checkpoints.save(state, step)
            ```
        """
        return Checkpoints(self._saver, self._before_save, folder, keep)

    def load(
        self,
        path: StrPath,
        state: dict[str, Any] | None = None,
        strict: bool = True,
        *,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Restore `state` in place, and return the checkpoint's other entries. Every rank calls this.

        Args:
            path: A checkpoint of either kind, saved by any number of ranks.
            state: Objects with a `load_state_dict`, containers, tensors and arrays are filled in place. Numbers and
                other fixed values are replaced in the dict.
            strict: Whether what cannot be loaded as asked is an error, which then comes before anything changes.
            weights_only: Pickled code runs only if this is `False`.

        Raises:
            FileNotFoundError: If there is no checkpoint.
            KeyError: If `strict` is set and a key is missing.
            ValueError: If a parameter does not fit. With `strict`, also if another value does not, or differed by rank
                at another world size.
            pickle.UnpicklingError: If the file holds objects that need `weights_only=False`.
            FabricoreError: If the file is damaged, or is from a newer fabricore. Nothing has been loaded then.

        Example:
            ```python
            state = {"model": model, "optimizer": optimizer, "step": 0}
            fabric.load("last.pt", state)
            step = state["step"]
            ```
        """
        if isinstance(state, Stateful):
            raise TypeError('load needs a dict such as {"model": model}. For a file of bare weights use `load_raw`.')
        rest: dict[str, Any] = self._saver().load(path, state, strict, weights_only)
        return rest

    def load_raw(
        self, path: StrPath, obj: nn.Module | Optimizer, strict: bool = True, *, weights_only: bool | None = None
    ) -> None:
        """Load a file that holds nothing but the `state_dict` of the module or optimizer `obj`.

        For a module, `path` may also be a `.safetensors` file, or a Hugging Face folder of them. Each rank then reads
        only its own shards. It is not a collective. The other arguments and the errors are those of `load`.

        Example:
            ```python
            fabric.load_raw("pretrained.pt", model)
            ```
        """
        if not isinstance(obj, Stateful):
            raise TypeError(
                f"load_raw needs a module or an optimizer, not {type(obj).__name__}. For a dict use `load`."
            )
        self._saver().load(path, obj, strict, weights_only)

    def save_raw(self, path: StrPath, module: nn.Module) -> None:
        """Write a module's whole weights as one file that needs no fabricore. Every rank calls this.

        Shards are gathered one tensor at a time, so the model need not fit on any rank.

        Args:
            path: A path or URL. A name that ends in `.safetensors` gives that format, and any other that of
                `torch.save`.
            module: Before or after `setup`.

        Raises:
            TypeError: If `module` is none, or safetensors cannot hold an entry of its `state_dict`.
            OSError: On every rank, if the file cannot be written. An earlier file is then left as it was.

        Example:
            ```python
            fabric.save_raw("tuned/model.safetensors", model)
            ```
        """
        self._saver().save_raw(path, module)

    # Output, loggers and callbacks

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on the first rank of each node only."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    def progress(self, iterable: Iterable[T], *args: Any, **kwargs: Any) -> Any:
        """A `tqdm` bar over `iterable` that only global rank 0 draws. The other arguments are those of `tqdm`.

        The bar of a set-up loader starts at its `batches_done`.

        Example:
            ```python
            for batch in fabric.progress(loader, desc="train"):
                ...
            ```
        """
        from tqdm.auto import tqdm

        if not self._strategy.is_global_zero:
            kwargs["disable"] = True
        if isinstance(iterable, FabricDataLoader):
            kwargs.setdefault("initial", iterable.batches_done)
        return tqdm(iterable, *args, **kwargs)

    @property
    def loggers(self) -> list[Any]:
        """The loggers that this `Fabric` was given."""
        return self._loggers

    @property
    def logger(self) -> Any:
        """The first logger. Raises `FabricoreError` if there is none."""
        if not self._loggers:
            raise UsageError('This Fabric has no logger. Pass one, as in `Fabric(loggers=CSVLogger("logs"))`.')
        return self._loggers[0]

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        """Give this rank's value to every logger. Nothing is reduced over ranks.

        Args:
            name: The name of the metric.
            value: A number, or a tensor or array with one element.
            step: By default each logger counts its own calls.

        Raises:
            ValueError: If `value` has several elements.

        Example:
            ```python
            fabric.log("loss", fabric.all_reduce(loss), step)
            ```
        """
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """`log` for several names and values of one step."""
        if not isinstance(metrics, Mapping):
            raise TypeError(f"log_dict needs a dict of names and values, not {type(metrics).__name__}.")
        numbers = {name: _as_numbers(name, value) for name, value in metrics.items()}
        for logger in self._loggers:
            logger.log_metrics(metrics=numbers, step=step)

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Call a method on each callback that has it.

        Args:
            hook_name: The name of the method.
            *args: Passed to every callback.
            **kwargs: Each callback gets those that its method takes.

        Example:
            ```python
            fabric.call("on_epoch_end", epoch=epoch, loss=loss)
            ```
        """
        for callback in self._callbacks:
            hook = getattr(callback, hook_name, None)
            if callable(hook):
                hook(*args, **_accepted_keywords(hook, kwargs))
            elif hook is not None:
                warnings.warn(f"{type(callback).__name__}.{hook_name} is not callable, so it is skipped.", stacklevel=2)

    def _tell_loggers(self, event: str) -> None:
        for logger in self._loggers:
            # Other libraries' loggers know nothing of launches, but must save before their process ends.
            fallback = getattr(logger, "save", None) if event == "_after_launch" else None
            if callable(method := getattr(logger, event, fallback)):
                method()


def _do_nothing(*_: object) -> None:
    pass


def _for_one_device(
    chosen: Strategy | None, outer: ClusterEnvironment | None
) -> tuple[Strategy | None, ClusterEnvironment | None]:
    """The strategy and the world of a `Fabric` that asks for one device inside a rank."""
    if chosen is not None and outer is not None and outer.local_world_size == 1:
        # With one rank on each node the count fits the world too, and naming a strategy asks for the world.
        return chosen, outer
    # A process has one default group, so the world of one is this process. DDP over one rank gives the same result.
    if chosen is not None and type(chosen) is not DDPStrategy:
        raise ValueError(
            f"devices=1 inside a rank makes a Fabric of that rank alone, which {type(chosen).__name__} cannot run. "
            "Leave out `strategy`, or leave out `devices` to use all ranks."
        )
    return make_strategy("single_device"), None


def _self_launching(run: Callable[..., Any]) -> Callable[..., Any]:
    """Make a subclass's `run` launch itself. On the ranks, and through `super()`, it is an ordinary method."""

    @functools.wraps(run)
    def launch_or_run(fabric: Fabric, /, *args: Any, **kwargs: Any) -> Any:
        if fabric._is_in_run:
            return run(fabric, *args, **kwargs)
        return fabric._launch(_run, args, kwargs, all_results=False)[0]

    return launch_or_run


def _run(fabric: Fabric, /, *args: Any, **kwargs: Any) -> Any:
    """The function that a subclass's `run` launches."""
    fabric._is_in_run = True
    try:
        return fabric.run(*args, **kwargs)
    finally:
        fabric._is_in_run = False


def _check_optimizers(optimizers: tuple[Any, ...]) -> None:
    for optimizer in optimizers:
        if isinstance(optimizer, FabricOptimizer):
            raise ValueError("This optimizer is set up already. Set up each optimizer only once.")
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(
                f"Expected an optimizer, not {type(optimizer).__name__}. Give each module its own `setup`, loaders "
                "go to `setup_dataloaders`, and a scheduler is passed as `scheduler=`."
            )


def _runner_of(module: nn.Module, method: str) -> nn.Module:
    """What the strategy's `setup_module` returned. The error names the `method` that needs it."""
    prepared = torch_compat.uncompiled(module)
    if not isinstance(prepared, FabricModule):
        raise TypeError(f"{method} needs the module that `fabric.setup` returned, not a plain {type(module).__name__}.")
    runner: nn.Module = torch_compat.uncompiled(runner_of(prepared))
    return runner


def _as_list(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def _accepted_keywords(hook: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(hook).parameters
    except (TypeError, ValueError):
        return kwargs
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return kwargs
    return {name: value for name, value in kwargs.items() if name in parameters}


def _as_numbers(name: str, value: Any) -> Any:
    def number(leaf: Any) -> Any:
        if any(size != 1 for size in leaf.shape):
            raise ValueError(
                f"{name!r} has the shape {tuple(leaf.shape)}, and only single numbers can be logged. "
                "Reduce it first, for example with `.mean()`."
            )
        return leaf.item()

    return map_leaves(value, Tensor | np.ndarray | np.generic, number)


def reconfigured(fabric: Fabric, **arguments: Any) -> Fabric:
    """A copy with other arguments. It keeps the callbacks, the loggers, and the attributes of a subclass."""
    Fabric.__init__(twin := copy.copy(fabric), callbacks=fabric._callbacks, loggers=fabric._loggers, **arguments)
    return twin
