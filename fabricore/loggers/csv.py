"""Metrics as a table in a CSV file."""

import numbers
import os
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from fabricore.checkpoint.storage import StrPath, storage_path
from fabricore.loggers.base import FolderLogger, absolute, flatten, is_writer
from fabricore.loggers.table import Table


class CSVLogger(FolderLogger):
    """Writes `metrics.csv`, with a row for each call and a column for each name. An existing file is continued.

    A file that is not such a table, as after a spreadsheet has saved it with semicolons, is left as it is. A warning
    then says why, and the rows go to `metrics-2.csv`.

    Args:
        root_dir: A path or an fsspec URL.
        name: The experiment's folder in `root_dir`, or `None` for none.
        version: The run's number or folder name. By default the next free number.
        prefix: Put before every name, with a hyphen.
        flush_logs_every_n_steps: How many rows may wait in memory.

    Raises:
        ValueError: If `flush_logs_every_n_steps` is less than 1.

    Example:
        >>> fabric = Fabric(loggers=CSVLogger("logs", name="baseline"))
        >>> fabric.log("loss", 0.5, step=0)  # Goes to logs/baseline/version_0/metrics.csv.
    """

    def __init__(
        self,
        root_dir: StrPath,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(root_dir, name, version, prefix)
        if flush_logs_every_n_steps < 1:
            raise ValueError(f"flush_logs_every_n_steps must be at least 1, not {flush_logs_every_n_steps}.")
        self._flush_every = flush_logs_every_n_steps
        self._rows: list[dict[str, str]] = []
        # Where the buffered rows go. Hydra changes the working directory back before they are saved at exit.
        self._rows_folder = ""
        self._calls = 0
        self._metrics, self._hparams = Table("metrics", ["step"]), Table("hparams", ["name", "value"])
        self._has_failed_to_save = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts without buffered rows, which would otherwise be written twice."""
        return {**vars(self), "_rows": []}

    @property
    def experiment(self) -> "_Experiment":
        """What Lightning's logger has here: `log_dir`, `metrics_file_path`, `log_metrics` and `save`."""
        return _Experiment(self)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Add one row. On other ranks than 0, this does nothing.

        Args:
            metrics: The values by name. The names of nested values are joined with slashes.
            step: The value of the column `step`. By default it is the metric of that name, or else the number of
                earlier calls.

        Example:
            >>> logger.log_metrics({"loss": 0.5, "val": {"accuracy": 0.9}}, step=10)
        """
        if not is_writer():
            return
        row = {"step": self._calls, **self._with_prefix(flatten(metrics)), **({} if step is None else {"step": step})}
        self._save_at_exit()
        if not self._rows:
            self._rows_folder = absolute(self.log_dir)
        cells = {_cell(name): _cell(value) for name, value in row.items()}
        # A call that raised has left its row waiting, and may be made again.
        if not (self._has_failed_to_save and self._rows[-1:] == [cells]):
            self._rows.append(cells)
            self._calls += 1
        if len(self._rows) >= self._flush_every or (step is not None and (step + 1) % self._flush_every == 0):
            self.save()

    def log_hyperparams(self, params: Mapping[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        """Add a row for each setting to `hparams.csv`. On other ranks than 0, this does nothing.

        Args:
            params: The settings by name. The names in nested mappings, namespaces and dataclasses are joined with
                slashes.
            *args: Ignored, so that a call that is written for another logger works.
            **kwargs: Ignored as well.

        Example:
            >>> logger.log_hyperparams({"optimizer": {"lr": 0.1}, "seed": 0})
        """
        if is_writer():
            rows = [{"name": _cell(name), "value": _cell(value)} for name, value in flatten(params).items()]
            self._hparams.add(storage_path(self.log_dir), rows)
            self._hparams.warn_of_other_files()

    def save(self) -> None:
        """Write the buffered rows to `metrics.csv`. If that fails, the file is as it was and the rows still wait."""
        if self._rows:
            self._has_failed_to_save = True
            self._metrics.add(storage_path(self._rows_folder), self._rows)
            self._rows, self._has_failed_to_save = [], False
            self._metrics.warn_of_other_files()


class _Experiment:
    NAME_METRICS_FILE = "metrics.csv"

    def __init__(self, logger: CSVLogger) -> None:
        self._logger, self.save, self.log_dir = logger, logger.save, logger.log_dir
        self.metrics_file_path = os.path.join(self.log_dir, self.NAME_METRICS_FILE)
        if is_writer():
            # Programs ask for the experiment in order to have its folder.
            storage_path(self.log_dir).make_folder()

    @property
    def metrics(self) -> list[dict[str, str]]:
        """The rows that have not been written yet."""
        return self._logger._rows

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        self._logger.log_metrics(metrics_dict, step)


def _cell(value: Any) -> str:
    """The text of one cell. A tensor or array of one element is written as a plain number."""
    if getattr(value, "shape", None) is not None and all(size == 1 for size in value.shape):
        value = value.item()
    text = "" if value is None else str(value)
    # Spreadsheets run text that starts like this as a formula, unless an apostrophe comes first.
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r", "\n"))
    return f"'{text}" if is_formula and not isinstance(value, numbers.Number) else text
