"""The base classes of loggers, and what the built-in loggers share."""

import atexit
import dataclasses
import os
import re
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist

from fabricore._utils.env import read_variable
from fabricore._utils.tree import children_of
from fabricore.checkpoint.storage import StrPath, storage_path
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.launch import cluster
from fabricore.launch.script import session

_LAUNCH = Call("launch")
# By experiment, the version that this process has claimed last, and the kinds of logger that use it.
_last_claims: dict[str, tuple[int, set[type]]] = {}


class Logger(ABC):
    """The base class of loggers. A subclass must define `log_metrics`, and may leave the rest as it is.

    `Fabric` calls a logger on every rank, each with that rank's own values. A logger that writes to one place must
    therefore check the rank itself, as the built-in ones do.

    Example:
        >>> class PrintLogger(Logger):
        ...     def log_metrics(self, metrics, step=None):
        ...         print(step, metrics)
        >>> Fabric(loggers=PrintLogger()).log("loss", 0.5, step=1)
        1 {'loss': 0.5}
    """

    @property
    def name(self) -> str | None:
        """The name of the experiment, if this kind of logger has one."""
        return None

    @property
    def version(self) -> int | str | None:
        """The number or name of this run within the experiment, if this kind of logger has one."""
        return None

    @property
    def root_dir(self) -> str | None:
        """The folder that holds all experiments, or `None` if the logger writes no files."""
        return None

    @property
    def log_dir(self) -> str | None:
        """The folder of this run, or `None` if the logger writes no files."""
        return None

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record the values of one step.

        Args:
            metrics: The values by name. `Fabric.log` has already turned tensors into plain numbers.
            step: The step that they belong to, or `None` if the caller gave none.
        """

    def log_hyperparams(self, params: Mapping[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:  # noqa: B027
        """Record the settings of the run. By default this does nothing.

        Args:
            params: The settings by name, which may be nested.
            *args: For a subclass to define.
            **kwargs: For a subclass to define.
        """

    def log_graph(self, model: Any, input_array: Any = None) -> None:  # noqa: B027
        """Record the model's graph. By default this does nothing.

        Args:
            model: The module.
            input_array: An example of its input, to trace it with.
        """

    def save(self) -> None:  # noqa: B027
        """Write what is buffered. `Fabric` calls this before each checkpoint, and when a launch ends."""

    def finalize(self, status: str) -> None:
        """End the run. By default this calls `save`.

        Args:
            status: How the run ended, such as `"success"` or `"failed"`.
        """
        self.save()

    def _before_launch(self) -> None:  # noqa: B027
        """`Fabric` calls this just before the ranks get their copies of this logger."""

    def _after_launch(self) -> None:
        """`Fabric` calls this when a launch ends, and in `teardown`."""
        self.save()


class FolderLogger(Logger):
    """The base of loggers that write to `root_dir/name/version_N`, on global rank 0 only."""

    def __init__(self, root_dir: StrPath, name: str | None, version: int | str | None, prefix: str) -> None:
        self._root_dir = os.path.expanduser(os.fspath(root_dir))
        self._name, self._version, self._prefix = name or "", version, prefix
        self._chooses_version = version is None
        self._exit_pid: int | None = None

    @property
    def name(self) -> str:
        return self._name

    @property
    def root_dir(self) -> str:
        return self._root_dir

    @property
    def version(self) -> int | str:
        """The run's number or name. By default it is the next free number, whose folder is made to claim it."""
        if self._version is None:
            folder = os.path.join(self._root_dir, self._name) or "."
            # In script mode, rank 0 may have made its run's folder before the other ranks get to this line.
            key = f"{type(self).__name__} in {absolute(folder)}"
            self._version = session.choose_once(key, lambda: _claim_version(folder, type(self)))
        return self._version

    @property
    def log_dir(self) -> str:
        folder = self.version if isinstance(self.version, str) else f"version_{self.version}"
        return os.path.join(self._root_dir, self._name, folder)

    def _before_launch(self) -> None:
        # The version is chosen now. Later, a rank could see the folder that rank 0 has made, and pick the next one.
        self._version = self.version
        self._after_launch()

    def _save_at_exit(self) -> None:
        """Save at exit, for scripts that end without a teardown. A fork must not write its parent's rows again."""
        if self._exit_pid != (pid := os.getpid()):
            self._exit_pid = pid
            atexit.register(lambda: self.save() if os.getpid() == pid else None)

    def _with_prefix(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """The metrics with the prefix before each name."""
        return {f"{self._prefix}-{name}" if self._prefix else str(name): value for name, value in metrics.items()}


def _claim_version(folder: str, kind: type) -> int:
    """Of runs that start together, each gets its own number. Loggers of different kinds in one run share theirs."""
    experiment = storage_path(absolute(folder))
    number, kinds = _last_claims.get(experiment.path, (0, set()))
    if kinds and kind not in kinds and (experiment / f"version_{number}").is_claimed_and_empty():
        kinds.add(kind)
        return number
    matches = [re.fullmatch(r"version_([0-9]+)", name) for name in experiment.names()]
    number = max((int(match[1]) for match in matches if match), default=-1) + 1
    # Other ranks, and the callers on other nodes, are told the number of rank 0 when they meet.
    if is_writer() and (read_variable("NODE_RANK") or "0") == "0":
        while not (experiment / f"version_{number}").claim_folder():
            number += 1
        _last_claims[experiment.path] = number, {kind}
    return number


def absolute(folder: str) -> str:
    """A path or URL that means the same after the working directory has changed."""
    return folder if "://" in folder else os.path.abspath(folder)


def agree_on_versions(communicator: Communicator, loggers: Sequence[object]) -> None:
    """Give the loggers that choose their own version that of rank 0. Every rank calls this, with or without loggers.

    Ranks that each run the script look at the folder at different times, or on hosts that do not share it.
    """
    choosing = [logger for logger in loggers if isinstance(logger, FolderLogger) and logger._chooses_version]
    mine = [(type(logger).__name__, logger.version) for logger in choosing]
    versions: list[tuple[str, int | str]] = communicator.broadcast_object(_LAUNCH, mine, root=0)
    for kind in {kind for kind, _ in mine}:
        alike = (logger for logger in choosing if type(logger).__name__ == kind)
        for logger, version in zip(alike, (version for other, version in versions if other == kind), strict=False):
            logger._version = version


def global_rank() -> int:
    """This process's global rank, or 0 if it is no rank at all."""
    if dist.is_initialized():
        return dist.get_rank()
    environment = cluster.detect()
    return 0 if environment is None else environment.rank


def is_writer() -> bool:
    return global_rank() == 0


class NullExperiment:
    """Stands in for a logger's `experiment` on other ranks than 0. Whatever is done with it does nothing."""

    def __getattr__(self, name: str) -> "NullExperiment":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def flatten(values: Mapping[str, Any] | Namespace) -> dict[str, Any]:
    """Turn nested mappings, namespaces and dataclasses into one dict, whose names are joined with slashes."""
    return {"/".join(path): value for path, value in settings_by_path(values).items()}


def settings_by_path(values: Mapping[str, Any] | Namespace) -> dict[tuple[str, ...], Any]:
    """The values in nested mappings, namespaces and dataclasses, each under the names that lead to it.

    A list or tuple stays one value. A NumPy scalar becomes a Python number, which TensorBoard would not take it for.
    """
    flat: dict[tuple[str, ...], Any] = {}

    def visit(node: Any, path: tuple[str, ...], ancestors: tuple[int, ...]) -> None:
        children = children_of(vars(node) if isinstance(node, Namespace) else node)
        # A configuration that refers back to its parent would otherwise be followed for ever.
        if children is None or isinstance(node, list | tuple) or id(node) in ancestors:
            is_scalar = isinstance(node, np.number | np.bool_) or (isinstance(node, np.ndarray) and node.ndim == 0)
            flat[path] = node.item() if is_scalar else node
            return
        for name, child in zip(*children, strict=True):
            visit(child, (*path, f"{name}"), (*ancestors, id(node)))

    # At the top, any object stands for its attributes. A dataclass with slots has no `vars`, but has fields.
    has_slots = dataclasses.is_dataclass(values) and not hasattr(values, "__dict__")
    visit(values if isinstance(values, Mapping) or has_slots else vars(values), (), ())
    return flat
