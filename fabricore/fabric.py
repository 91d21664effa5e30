"""The facade that users hold. It talks to its strategy and to nothing else."""

from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, TypeVar, overload

import torch
from typing_extensions import Self

from fabricore._utils.timeouts import DEFAULT_TIMEOUT, Timeout
from fabricore.collectives import Collective
from fabricore.collectives.groups import Group
from fabricore.errors import UsageError
from fabricore.launch import flags
from fabricore.session import FabricJob, launching
from fabricore.strategies import Strategy
from fabricore.strategies.config import Devices, find_outer_world, resolve_settings
from fabricore.strategies.registry import make_strategy
from fabricore.training.seed import chosen_seed
from fabricore.verbs import TrainingVerbs

T = TypeVar("T")

_NO_FUNCTION: Any = object()


class Fabric(TrainingVerbs):
    """Runs a function on N ranks and lets them talk.

    Args:
        accelerator: `"cpu"`, `"cuda"`, `"gpu"`, `"mps"` or `"auto"`.
        strategy: A name or a `Strategy`. `"auto"` is DDP for several ranks and this process for one.
        devices: Ranks on this node: a count, a list of GPU indices, or `"auto"` for every GPU, or one CPU rank, or
            the world that an outer launcher made.
        num_nodes: How many nodes run this script.
        precision: `"32-true"` (the default), `"64-true"`, `"bf16-mixed"`, `"bf16-true"`, `"16-mixed"` or `"16-true"`.
        callbacks: An object or a list of objects, whose methods `call` runs.
        loggers: A logger or a list of loggers, for `log` and `log_dict`.
        timeout: How long a rank waits for another, in seconds or as a `timedelta`.
        max_restarts: How often `launch(fn)` starts the ranks again after one has died.
    """

    _is_in_run = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.run is not Fabric.run:
            cls.run = launching(cls.run)  # type: ignore[method-assign]

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        strategy: str | Strategy = "auto",
        devices: Devices = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        callbacks: Any = None,
        loggers: Any = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
        max_restarts: int = 0,
        plugins: None = None,
    ) -> None:
        if flags.is_active():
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
        outer = None if chosen is not None and chosen._one_process else find_outer_world()
        settings = resolve_settings(accelerator, devices, num_nodes, timeout, max_restarts, outer)
        if chosen is None:
            needs_ranks = settings.world_size > 1 or outer is not None or settings.max_restarts > 0
            chosen = make_strategy("ddp" if needs_ranks else "single_device")
        chosen._configure(settings)
        chosen._choose_precision(precision)
        super().__init__(chosen, callbacks, loggers)
        if flags.is_active():
            chosen._launch_script()

    @property
    def strategy(self) -> Strategy:
        return self._strategy

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on."""
        return self._strategy.root_device

    @property
    def global_rank(self) -> int:
        return self._strategy.global_rank

    @property
    def local_rank(self) -> int:
        return self._strategy.local_rank

    @property
    def node_rank(self) -> int:
        return self._strategy.node_rank

    @property
    def world_size(self) -> int:
        return self._strategy.world_size

    @property
    def is_global_zero(self) -> bool:
        return self._strategy.is_global_zero

    @property
    def restart_count(self) -> int:
        """How many times the ranks have been started again after a death."""
        return self._strategy.restart_count

    @overload
    def launch(self) -> None: ...

    @overload
    def launch(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T: ...

    def launch(self, function: Callable[..., Any] = _NO_FUNCTION, *args: Any, **kwargs: Any) -> Any:
        """Run `function(fabric, *args, **kwargs)` on every rank and return the result of rank 0.

        Without a function, this process becomes rank 0 and the script is run again for the others, until `teardown`.
        """
        if function is _NO_FUNCTION:
            if kwargs:
                raise TypeError(f"launch got the arguments {list(kwargs)} but no function to pass them to.")
            self._tell_loggers("_before_launch")
            self._strategy._launch_script()
            return None
        return self._launch(function, args, kwargs, all_results=False)[0]

    def launch_all(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> list[T]:
        """Like `launch(function)`, but returns every rank's result, by rank."""
        return self._launch(function, args, kwargs, all_results=True)

    def _launch(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], all_results: bool
    ) -> list[Any]:
        job = FabricJob(self._strategy, function, (self, *args), kwargs, all_results, chosen_seed())
        job.check()
        self._tell_loggers("_before_launch")
        return self._strategy._launch_job(job)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Override this in a subclass. Calling it then launches it, and returns the result of rank 0."""
        raise UsageError("Override `run` in a subclass of Fabric, or call `launch(fn)`.")

    def teardown(self) -> None:
        """Leave the world. After `launch()`, rank 0 waits here for the other ranks and raises if one failed."""
        try:
            self._tell_loggers("_after_launch")
        finally:
            self._strategy.teardown()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.teardown()

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on the first rank of each node only."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    def new_group(self, ranks: Iterable[int] | None = None) -> Collective:
        """A collective of some global ranks, to pass as `group=`. Every rank calls this, member or not."""
        return self._strategy.new_group(ranks)

    def barrier(self, name: str | None = None, group: Group = None) -> None:
        """Wait for every rank. Ranks must agree on `name`."""
        self._strategy.barrier(name, group)

    def monitored_barrier(self, timeout: Timeout | None = None, name: str | None = None, group: Group = None) -> None:
        """A barrier with its own deadline. Every waiting rank learns the full list of absent ranks."""
        self._strategy.monitored_barrier(timeout, name, group)

    def all_gather_object(self, obj: T, group: Group = None) -> list[T]:
        """Every rank's object, by rank."""
        return self._strategy.all_gather_object(obj, group)

    def gather_object(self, obj: T, dst: int | None = None, group: Group = None) -> list[T] | None:
        """Every rank's object on `dst`, and `None` elsewhere. `dst` defaults to rank 0, or a group's first member."""
        return self._strategy.gather_object(obj, dst, group)

    def broadcast(self, obj: T, src: int | None = None, group: Group = None) -> T:
        """A copy of the object of `src`, which defaults to rank 0, or a group's first member."""
        return self._strategy.broadcast(obj, src, group)

    def scatter_object(self, objs: Sequence[T] | None, src: int | None = None, group: Group = None) -> T:
        """This rank's item of the list that `src` passes. `src` defaults to rank 0, or a group's first member."""
        return self._strategy.scatter_object(objs, src, group)

    def all_reduce(self, data: Any, group: Group = None, reduce_op: Any = "mean", sync_grads: bool = False) -> Any:
        """Reduce tensors, numbers and arrays in any nesting, matched by key.

        Returns new tensors, which are detached unless `sync_grads` is set.
        """
        return self._strategy.all_reduce(data, group, reduce_op, sync_grads)

    def all_gather(self, data: Any, group: Group = None, sync_grads: bool = False) -> Any:
        """Stack each tensor, number or array in `data` to `(world_size, ...)`. Detached unless `sync_grads` is set."""
        return self._strategy.all_gather(data, group, sync_grads)

    def gather_all_tensors(
        self, tensor: torch.Tensor, group: Group = None, sync_grads: bool = False
    ) -> list[torch.Tensor]:
        """Every rank's tensor, by rank. Any dimension may differ or be 0.

        Only this rank's entry keeps its autograd graph, unless `sync_grads` is set.
        """
        return self._strategy.gather_all_tensors(tensor, group, sync_grads)
