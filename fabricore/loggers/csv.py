"""Metrics as a table in a CSV file."""

import csv
import io
import numbers
import os
from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from fabricore.checkpoint.storage import StoragePath, StrPath, storage_path
from fabricore.loggers.base import FolderLogger, absolute, flatten, is_writer


class CSVLogger(FolderLogger):
    """Writes `metrics.csv`, with a row for each call and a column for each name. An existing file is continued.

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
        self._rows.append({_cell(name): _cell(value) for name, value in row.items()})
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
            _add_rows(storage_path(self.log_dir) / "hparams.csv", rows)

    def save(self) -> None:
        """Write the buffered rows to `metrics.csv`."""
        if self._rows:
            _add_rows(storage_path(self._rows_folder) / "metrics.csv", self._rows)
            self._rows = []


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


def _add_rows(file: StoragePath, rows: list[dict[str, str]]) -> None:
    """Append the rows if the file has their columns. Otherwise replace the file, so that a kill loses nothing."""
    names = {name for row in rows for name in row}
    earlier: list[dict[str, str]] = []
    if file.exists():
        with file.open() as stream:
            # After a kill the last row may be cut short, and an appended row would then run into it.
            stream.seek(max(stream.seek(0, os.SEEK_END) - 1, 0))
            ends_with_newline = stream.read(1) == b"\n"
            stream.seek(0)
            with io.TextIOWrapper(stream, "utf-8", "replace", newline="") as text:
                reader = csv.DictReader(text)
                columns = list(reader.fieldnames or ())
                can_append = file.is_local and ends_with_newline and names <= set(columns)
                earlier = [] if can_append else list(reader)
        if can_append:
            with file.open("ab") as stream:
                stream.write(_table(columns, rows, header=False))
            return
        names.update(columns)
    with file.rewriting() as stream:
        stream.write(_table(sorted(names), [*earlier, *rows], header=True))


def _table(columns: list[str], rows: Iterable[dict[str, str]], header: bool) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")
