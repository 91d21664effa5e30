"""Metrics as a run of Weights & Biases."""

import os
import secrets
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from torch import nn

from fabricore.checkpoint.storage import StrPath
from fabricore.loggers.base import Logger, NullExperiment, is_writer, settings_by_path
from fabricore.training.module import plain_module

# Lightning's name for the step. wandb's own step must never go back, which it would after a resume.
_STEP = "trainer/global_step"


class WandbLogger(Logger):
    """Logs to one run for the whole job, on global rank 0. The run starts when it is first needed.

    Args:
        name: The run's name in the interface.
        save_dir: Where wandb keeps its files.
        version: The run's id. Pass that of an earlier run to continue it.
        offline: Only write files, for `wandb sync` to send later.
        dir: Another name for `save_dir`.
        id: Another name for `version`.
        project: By default `WANDB_PROJECT`, or else `"lightning_logs"`.
        log_model: Has no effect, as with Lightning Fabric. Upload a checkpoint with `experiment.log_artifact`.
        experiment: A run to use. By default it is `wandb.run` if there is one, and otherwise a new one.
        prefix: Put before every name, with a hyphen.
        **kwargs: For `wandb.init`, such as `entity`, `group`, `tags` or `config`.

    Raises:
        ModuleNotFoundError: If wandb is not installed.

    Example:
        >>> fabric = Fabric(loggers=WandbLogger(project="digits", name="baseline"))
        >>> fabric.log("loss", 0.5, step=0)
    """

    def __init__(
        self,
        name: str | None = None,
        save_dir: StrPath = ".",
        version: str | None = None,
        offline: bool = False,
        dir: StrPath | None = None,
        id: str | None = None,
        *,
        project: str | None = None,
        log_model: bool | str = False,
        experiment: Any = None,
        prefix: str = "",
        **kwargs: Any,
    ) -> None:
        from lightning_utilities.core.imports import package_available

        if not package_available("wandb"):
            raise ModuleNotFoundError("WandbLogger needs wandb: pip install 'fabricore[wandb]'.")
        self._options = {
            "name": name,
            "project": project or os.environ.get("WANDB_PROJECT", "lightning_logs"),
            "dir": os.path.abspath(os.path.expanduser(dir or save_dir or ".")),
            # Chosen now, so that the caller knows it, and a later launch continues the run.
            "id": version or id or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4),
            **({"mode": "offline"} if offline else {}),
            **{key: value for key, value in kwargs.items() if key != "checkpoint_name"},
        }
        self._prefix, self._run = prefix, experiment
        # The processes that made this logger and that started its run.
        self._creator_pid = os.getpid()
        self._run_pid: int | None = None

    @property
    def name(self) -> str:
        """The project, as in Lightning."""
        return str(self._options["project"])

    @property
    def version(self) -> str:
        """The run's id."""
        return str(self._options["id"] if self._run is None else self._run.id)

    @property
    def root_dir(self) -> str:
        """The folder in which wandb makes its own."""
        return str(self._options["dir"])

    save_dir = root_dir

    @property
    def experiment(self) -> Any:
        """The `wandb.Run`. On other ranks than 0, an object that does nothing."""
        if not is_writer():
            return NullExperiment()
        if self._run is None:
            import wandb

            self._run = wandb.run or self._start(wandb)
        return self._run

    def _start(self, wandb: Any) -> Any:
        os.makedirs(self.root_dir, exist_ok=True)
        is_offline = self._options.get("mode", os.environ.get("WANDB_MODE")) in ("offline", "dryrun")
        run = wandb.init(**({} if is_offline else {"resume": "allow"}) | self._options)
        run.define_metric(_STEP)
        run.define_metric("*", step_metric=_STEP, step_sync=True)
        self._run_pid = os.getpid()
        return run

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record the values of one step. On other ranks than 0, this does nothing.

        Args:
            metrics: By name, numbers or wandb's own types, such as `wandb.Image`.
            step: Logged as `trainer/global_step`, which is the axis of all charts.

        Example:
            >>> logger.log_metrics({"loss": 0.5}, step=10)
        """
        row = {f"{self._prefix}-{name}" if self._prefix else name: value for name, value in metrics.items()}
        self.experiment.log(row if step is None else {**row, _STEP: step})

    def log_hyperparams(self, params: Mapping[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        """Add settings to the run's config. On other ranks than 0, this does nothing.

        Args:
            params: The settings by name. Nested mappings, namespaces and dataclasses become nested dicts.
            *args: Ignored, so that a call that is written for another logger works.
            **kwargs: Ignored as well.

        Example:
            >>> logger.log_hyperparams({"optimizer": {"lr": 0.1}})
        """
        config: dict[str, Any] = {}
        for (*parents, name), value in settings_by_path(params).items():
            branch = config
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[name] = value
        self.experiment.config.update(config, allow_val_change=True)

    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Log histograms of a model's gradients or parameters. The arguments are those of `wandb.watch`."""
        self.experiment.watch(plain_module(model), log=log, log_freq=log_freq, log_graph=log_graph)

    def finalize(self, status: str) -> None:
        """Finish the run, if this logger started it in this process.

        Args:
            status: Any other than `"success"` or `"finished"` marks the run as failed.
        """
        if self._run_pid == os.getpid():
            run, self._run, self._run_pid = self._run, None, None
            run.finish(exit_code=int(status not in ("success", "finished")))

    def _before_launch(self) -> None:
        # Ranks attach to a run that the caller has started, also one of its own `wandb.init`.
        self._run = self._run or getattr(sys.modules.get("wandb"), "run", None)

    def _after_launch(self) -> None:
        """A rank's process is about to end. In the caller the run stays open, and wandb finishes it at exit."""
        if os.getpid() == self._creator_pid or self._run is None or not is_writer():
            return
        if self._run_pid == os.getpid():
            self.finalize("success" if sys.exc_info()[0] is None else "failed")
        else:
            # This waits for an answer from the caller's wandb service, which has then received all that was logged.
            self._run.status()
