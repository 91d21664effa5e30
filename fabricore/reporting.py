"""The part of `Fabric` that tells others how training goes: callbacks, loggers and the progress bar."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from fabricore._utils.tree import map_leaves
from fabricore.errors import UsageError
from fabricore.strategies import Strategy

T = TypeVar("T")


class Reporting:
    def __init__(self, strategy: Strategy, callbacks: Any, loggers: Any) -> None:
        self._strategy = strategy
        self._callbacks = _as_list(callbacks)
        self._loggers = _as_list(loggers)
        for logger in self._loggers:
            if isinstance(logger, type) or not callable(getattr(logger, "log_metrics", None)):
                raise TypeError(
                    f'loggers must be objects with a `log_metrics` method, such as `CSVLogger("logs")`, not {logger!r}.'
                )

    @property
    def loggers(self) -> list[Any]:
        return self._loggers

    @property
    def logger(self) -> Any:
        """The first logger."""
        if not self._loggers:
            raise UsageError('This Fabric has no logger. Pass one, as in `Fabric(loggers=CSVLogger("logs"))`.')
        return self._loggers[0]

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Call the method of this name on each callback that has one, with those keywords that it takes."""
        for callback in self._callbacks:
            hook = getattr(callback, hook_name, None)
            if callable(hook):
                hook(*args, **_accepted(hook, kwargs))
            elif hook is not None:
                warnings.warn(f"{type(callback).__name__}.{hook_name} is not callable, so it is skipped.", stacklevel=2)

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        """Give this rank's value to every logger. Nothing is reduced over ranks."""
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """`log` for several values of one step."""
        if not isinstance(metrics, Mapping):
            raise TypeError(f"log_dict needs a dict of names and values, not {type(metrics).__name__}.")
        numbers = {name: _as_numbers(name, value) for name, value in metrics.items()}
        for logger in self._loggers:
            logger.log_metrics(metrics=numbers, step=step)

    def _tell_loggers(self, event: str) -> None:
        for logger in self._loggers:
            # Other libraries' loggers only know how to save.
            fallback = getattr(logger, "save", None) if event == "_after_launch" else None
            if callable(method := getattr(logger, event, fallback)):
                method()

    def progress(self, iterable: Iterable[T], *args: Any, **kwargs: Any) -> Any:
        """A `tqdm` bar over `iterable` that only global rank 0 draws. The other arguments are those of `tqdm`."""
        from tqdm.auto import tqdm

        if not self._strategy.is_global_zero:
            kwargs["disable"] = True
        return tqdm(iterable, *args, **kwargs)


def _as_list(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def _accepted(hook: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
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
