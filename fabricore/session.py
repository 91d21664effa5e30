"""What a `Fabric` does on each rank around the launched function."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fabricore.launch.job import Job
from fabricore.training.seed import remember_seed


@dataclass(frozen=True)
class FabricJob(Job):
    # Of the caller's `seed_everything`, which decides the order of shuffled loaders.
    seed: int | None

    def call(self) -> Any:
        fabric = self.args[0]
        remember_seed(self.seed)
        try:
            result = super().call()
        except BaseException:
            # What was logged is worth most after a failure, but must not hide it.
            with contextlib.suppress(Exception):
                fabric._tell_loggers("_after_launch")
            raise
        fabric._tell_loggers("_after_launch")
        return fabric.strategy._plain_result(result)


def launching(run: Callable[..., Any]) -> Callable[..., Any]:
    """Make a subclass's `run` launch itself. On the ranks, and through `super()`, it is an ordinary method."""

    @functools.wraps(run)
    def launch_or_run(fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
        if fabric._is_in_run:
            return run(fabric, *args, **kwargs)
        return fabric._launch(_run, args, kwargs, all_results=False)[0]

    return launch_or_run


def _run(fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
    fabric._is_in_run = True
    try:
        return fabric.run(*args, **kwargs)
    finally:
        fabric._is_in_run = False
