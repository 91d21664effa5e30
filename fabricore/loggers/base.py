"""The base classes of loggers."""

import atexit
import os
import re
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from fabricore.checkpoint.storage import StrPath, storage_path
from fabricore.launch import cluster


class Logger(ABC):
    """`Fabric` calls a logger on every rank. Only `log_metrics` must be written."""

    @property
    def name(self) -> str | None:
        return None

    @property
    def version(self) -> int | str | None:
        return None

    @property
    def root_dir(self) -> str | None:
        return None

    @property
    def log_dir(self) -> str | None:
        return None

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record the values of one step."""

    def log_hyperparams(self, params: Mapping[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:  # noqa: B027
        """Record the settings of the run."""

    def log_graph(self, model: Any, input_array: Any = None) -> None:  # noqa: B027
        """Record the model's graph, if this kind of logger can."""

    def save(self) -> None:  # noqa: B027
        """Write what is buffered. `Fabric` calls this when a launch ends, and in `teardown`."""

    def finalize(self, status: str) -> None:
        """The run is over."""
        self.save()

    def _before_launch(self) -> None:  # noqa: B027
        """The ranks are about to get copies of this logger."""

    def _after_launch(self) -> None:
        self.save()


class FolderLogger(Logger):
    """Writes to `root_dir/name/version_N`, on global rank 0 only."""

    def __init__(self, root_dir: StrPath, name: str | None, version: int | str | None, prefix: str) -> None:
        self._root_dir = os.path.expanduser(os.fspath(root_dir))
        self._name, self._version, self._prefix = name or "", version, prefix
        self._exit_pid: int | None = None

    @property
    def name(self) -> str:
        return self._name

    @property
    def root_dir(self) -> str:
        return self._root_dir

    @property
    def version(self) -> int | str:
        """By default, one more than the highest that exists."""
        if self._version is None:
            names = storage_path(os.path.join(self._root_dir, self._name) or ".").names()
            numbers = [int(match[1]) for name in names if (match := re.fullmatch(r"version_([0-9]+)", name))]
            self._version = max(numbers, default=-1) + 1
        return self._version

    @property
    def log_dir(self) -> str:
        folder = self.version if isinstance(self.version, str) else f"version_{self.version}"
        return os.path.join(self._root_dir, self._name, folder)

    def _before_launch(self) -> None:
        # Settled now, so that the caller and every rank know the same folder.
        self._version = self.version
        self._after_launch()

    def _save_at_exit(self) -> None:
        """For scripts that end without a teardown. A fork must not write what its parent still holds."""
        if self._exit_pid != (pid := os.getpid()):
            self._exit_pid = pid
            atexit.register(lambda: self.save() if os.getpid() == pid else None)

    def _named(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{self._prefix}-{name}" if self._prefix else str(name): value for name, value in metrics.items()}


def is_writer() -> bool:
    """Whether this process is global rank 0, or no rank at all."""
    if dist.is_initialized():
        return dist.get_rank() == 0
    placement = cluster.detect()
    return placement is None or placement.rank == 0


def flatten(values: Mapping[str, Any] | Namespace, prefix: str = "") -> dict[str, Any]:
    """Nested names are joined with slashes."""
    flat = {}
    for name, value in (values if isinstance(values, Mapping) else vars(values)).items():
        if isinstance(value, Mapping | Namespace):
            flat.update(flatten(value, f"{prefix}{name}/"))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
