"""Metrics as TensorBoard event files."""

import numbers
import os
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fabricore.checkpoint.storage import StrPath
from fabricore.loggers.base import FolderLogger, NullExperiment, absolute, flatten, is_writer
from fabricore.training.module import plain_module


class TensorBoardLogger(FolderLogger):
    """Writes TensorBoard's event files on global rank 0, through torch's `SummaryWriter`.

    Args:
        root_dir: A path, or a URL that TensorBoard can write to.
        name: The experiment's folder in `root_dir`, or `None` for none.
        version: The run's number or folder name. By default the next free number.
        default_hp_metric: Whether `log_hyperparams` without metrics adds a placeholder, which TensorBoard needs in
            order to list the run.
        prefix: Put before every name, with a hyphen.
        sub_dir: A folder inside that of the run.
        **kwargs: For `SummaryWriter`.

    Raises:
        ModuleNotFoundError: If TensorBoard is not installed.

    Example:
        >>> fabric = Fabric(loggers=TensorBoardLogger("logs", name="baseline"))
        >>> fabric.log("loss", 0.5, step=0)
        >>> fabric.logger.experiment.add_histogram("weights", model.weight, 0)
    """

    def __init__(
        self,
        root_dir: StrPath,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: StrPath | None = None,
        **kwargs: Any,
    ) -> None:
        from lightning_utilities.core.imports import package_available

        if not package_available("tensorboard"):
            raise ModuleNotFoundError("TensorBoardLogger needs TensorBoard: pip install 'fabricore[tensorboard]'.")
        super().__init__(root_dir, name, version, prefix)
        self.sub_dir = None if sub_dir is None else os.fspath(sub_dir)
        self._default_hp_metric, self._options = default_hp_metric, kwargs
        self._writer: Any = None
        self._calls = 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens a writer of its own, since one with its thread and its file cannot be pickled."""
        return {**vars(self), "_writer": None}

    @property
    def log_dir(self) -> str:
        """The folder of the event files: that of the run, or `sub_dir` inside it."""
        return super().log_dir if self.sub_dir is None else os.path.join(super().log_dir, self.sub_dir)

    @property
    def experiment(self) -> Any:
        """The `SummaryWriter`. On other ranks than 0, an object whose methods do nothing."""
        if not is_writer():
            return NullExperiment()
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # The writer opens its file by name for each write, and the working directory may change in between.
            self._writer = SummaryWriter(absolute(self.log_dir), **self._options)
            self._save_at_exit()
        return self._writer

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record the values of one step.

        Args:
            metrics: The values by name. The numbers in a dict share one chart, and a string is logged as text.
            step: By default, the number of earlier calls.

        Raises:
            ValueError: If a value is not a number, a string or a dict of numbers.

        Example:
            >>> logger.log_metrics({"lr": 0.1, "loss": {"train": 0.5, "val": 0.7}}, step=10)
        """
        writer, step = self.experiment, self._calls if step is None else step
        self._calls += 1
        for name, value in self._with_prefix(metrics).items():
            if isinstance(value, Mapping):
                writer.add_scalars(name, {key: _number(name, item) for key, item in value.items()}, step)
            elif isinstance(value, str):
                writer.add_text(name, value, step)
            else:
                writer.add_scalar(name, _number(name, value), step)

    def log_hyperparams(
        self, params: Mapping[str, Any] | Namespace, metrics: Any = None, step: int | None = None
    ) -> None:
        """Record the settings of the run, for TensorBoard's table of runs.

        Args:
            params: The settings by name. The names in nested mappings, namespaces and dataclasses are joined with
                slashes. A value that is neither a number nor a string is recorded as its text.
            metrics: The results to show beside them: numbers by name, or one number, which is called `hp_metric`.
            step: The step of those results.

        Example:
            >>> logger.log_hyperparams({"optimizer": {"lr": 0.1}}, {"accuracy": 0.9})
        """
        if metrics is None:
            metrics = {"hp_metric": -1} if self._default_hp_metric else {}
        metrics = self._with_prefix(metrics if isinstance(metrics, Mapping) else {"hp_metric": metrics})
        plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in flatten(params).items()}
        self.experiment.add_hparams(plain, metrics, run_name=".", global_step=step)

    def log_graph(self, model: nn.Module, input_array: Any = None) -> None:
        """Trace the model, and record its graph.

        Args:
            model: The module, before or after `setup`.
            input_array: A tensor, or a tuple of the arguments of `forward`. By default, `model.example_input_array`.

        Raises:
            TypeError: If there is no such example.

        Example:
            >>> logger.log_graph(model, torch.zeros(1, 3, 32, 32))
        """
        example = getattr(model, "example_input_array", None) if input_array is None else input_array
        if not isinstance(example, Tensor | tuple):
            raise TypeError("log_graph needs `input_array`: a tensor, or a tuple of the arguments of `forward`.")
        self.experiment.add_graph(plain_module(model), example)

    def save(self) -> None:
        """Write the buffered events to the file."""
        if self._writer is not None:
            self._writer.flush()

    def finalize(self, status: str) -> None:
        """Write what is buffered and close the file. A later value starts a new file in the same folder.

        Args:
            status: How the run ended. It is not recorded.
        """
        self._after_launch()

    def _after_launch(self) -> None:
        # The writer has a thread and an open file. The next value starts a new one.
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


def _number(name: str, value: Any) -> float:
    """A number, or a tensor or array of one element, as a float. `name` is the metric's, for the error."""
    if isinstance(value, numbers.Real) or (hasattr(value, "shape") and all(size == 1 for size in value.shape)):
        return float(value if isinstance(value, numbers.Real) else value.item())
    raise ValueError(f"{name!r} is {value!r}. Log a number, a string or a dict of numbers, or use `experiment`.")
