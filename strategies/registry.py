"""The names of strategies."""

import difflib
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points

from fabricore.strategies.base import Strategy
from fabricore.strategies.ddp import DDPStrategy
from fabricore.strategies.dp import DataParallelStrategy
from fabricore.strategies.fsdp import FSDPStrategy
from fabricore.strategies.single_device import SingleDeviceStrategy
from fabricore.strategies.spatial import SpatialStrategy

ENTRY_POINT_GROUP = "fabricore.strategies"

_factories: dict[str, Callable[[], Strategy]] = {
    "single_device": SingleDeviceStrategy,
    "dp": DataParallelStrategy,
    "spatial": SpatialStrategy,
    "ddp": DDPStrategy,
    "ddp_spawn": DDPStrategy,
    "ddp_notebook": DDPStrategy,
    "ddp_fork": partial(DDPStrategy, start_method="fork"),
    "ddp_find_unused_parameters_true": partial(DDPStrategy, find_unused_parameters=True),
    "ddp_find_unused_parameters_false": DDPStrategy,
    "fsdp": FSDPStrategy,
    "fsdp_cpu_offload": partial(FSDPStrategy, cpu_offload=True),
}
# For the families of names that Lightning has.
_INSTEAD = {
    "deepspeed": ' To shard a model, use "fsdp".',
    "xla": ' TPUs are not supported: use "ddp" or "fsdp" on GPUs.',
    "model_parallel": " Pass `ModelParallelStrategy(parallelize_fn)`.",
}


def register_strategy(name: str, factory: Callable[[], Strategy], *, override: bool = False) -> None:
    """Make `Fabric(strategy=name)` call `factory()`.

    Args:
        name: The new name. A package can also offer one through the entry point group `fabricore.strategies`.
        factory: A class or function that takes no arguments and returns a `Strategy`.
        override: Whether a name that is taken may be replaced.

    Raises:
        ValueError: If the name is taken.

    Example:
        ```python
        register_strategy("ddp_static", functools.partial(DDPStrategy, static_graph=True))
        ```
    """
    if not isinstance(name, str) or not callable(factory):
        raise TypeError("register_strategy needs a name, and a class or function that returns a Strategy.")
    taken = _factories.get(name)
    # Running a notebook cell again makes a new class with the old name.
    if name == "auto" or not (override or taken is None or _identity(taken) == _identity(factory)):
        raise ValueError(f"The strategy name {name!r} is taken. Choose another, or pass override=True.")
    _factories[name] = factory


def _identity(factory: Callable[[], Strategy]) -> tuple[object, object]:
    return getattr(factory, "__module__", None), getattr(factory, "__qualname__", factory)


def available_strategies() -> list[str]:
    """Every name that `Fabric(strategy=...)` takes, those of installed packages included."""
    return sorted({"auto", *_factories, *entry_points(group=ENTRY_POINT_GROUP).names})


def make_strategy(name: str) -> Strategy:
    factory = _factories.get(name)
    if factory is None:
        factory = next((entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP, name=name)), None)
    if factory is None:
        names = available_strategies()
        nearest = difflib.get_close_matches(name.strip().lower(), names, n=1)
        suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
        suggestion = next((advice for family, advice in _INSTEAD.items() if family in name), suggestion)
        raise ValueError(f"There is no strategy {name!r}.{suggestion} The names are: {', '.join(names)}.")
    strategy = factory()
    if not isinstance(strategy, Strategy):
        raise TypeError(f"The factory of the strategy {name!r} returned {strategy!r}, which is not a Strategy.")
    return strategy
