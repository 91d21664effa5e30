"""A CSV file that grows by rows and columns, and never loses what it has."""

import csv
import io
import itertools
import os
from collections import Counter
from collections.abc import Iterable

from fabricore._utils.stack import warn_at_users_line
from fabricore.checkpoint.storage import StoragePath

Row = dict[str, str]


class _OtherFile(Exception):
    """The file is not a table as we write them. The text says how."""


class Table:
    """The file `name.csv` in a folder, or else the first of `name-2.csv` and so on that is ours or does not exist.

    Args:
        name: The file's name without its ending.
        required: The columns that every such file has.
    """

    def __init__(self, name: str, required: list[str]) -> None:
        self._name, self._required = name, required
        # By path and `_stamp`, the columns of a file as we left it, or why it is not ours. Neither is read again.
        self._known: dict[str, tuple[object, list[str] | str]] = {}
        self._warnings: list[str] = []

    def add(self, folder: StoragePath, rows: list[Row]) -> None:
        """Write all the rows, or raise and leave the file as it was."""
        others = []
        for number in itertools.count(1):
            file = folder / f"{self._name}{'' if number == 1 else f'-{number}'}.csv"
            stamp, known = self._known.get(file.path, (None, None))
            known = known if stamp == _stamp(file) else None
            if isinstance(known, str):
                continue
            try:
                columns = self._add_to(file, known, rows)
            except _OtherFile as cause:
                others.append((file, str(cause)))
                continue
            self._known[file.path] = _stamp(file), columns
            break
        for other, problem in others:
            self._known[other.path] = _stamp(other), problem
            self._warnings.append(
                f"{other} is left as it is, because {problem}. New rows go to {file}. To have a file continued, save "
                "it as UTF-8 with commas, and with the names of the columns in its first line."
            )

    def warn_of_other_files(self) -> None:
        """A step of its own, since a warning may be turned into an error, and the rows are written by then."""
        while self._warnings:
            warn_at_users_line(self._warnings.pop(0))

    def _add_to(self, file: StoragePath, columns: list[str] | None, rows: list[Row]) -> list[str]:
        """Append if the file has the rows' columns. Otherwise replace it, so that a kill loses nothing."""
        names = {name for row in rows for name in row}
        if columns is None or not file.is_local or not names <= set(columns):
            columns, earlier, is_complete = self._read(file)
            if not (file.is_local and is_complete and names <= set(columns)):
                columns = sorted({*self._required, *names, *columns})
                with file.rewriting() as stream:
                    stream.write(_encode(columns, [*earlier, *rows], header=True))
                return columns
        size = file.size()
        try:
            with file.open("ab") as stream:
                stream.write(_encode(columns, rows, header=False))
        except BaseException:
            # A full disk takes some of the rows, which a retry would repeat.
            if file.size() > size:
                os.truncate(file.path, size)
            raise
        return columns

    def _read(self, file: StoragePath) -> tuple[list[str], list[Row], bool]:
        """The columns, the rows, and whether the last line has its end, which it may lack after a kill."""
        if not file.exists():
            return [], [], False
        with file.open() as stream:
            try:
                text = stream.read().decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise _OtherFile(f"it is not UTF-8 (at byte {error.start})") from None
        if not text.strip():
            return [], [], False
        reader = csv.reader(io.StringIO(text, newline=""), strict=True)
        # The limit is global, and a cell that we have written may exceed it.
        limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        try:
            columns, rows = self._checked_columns(next(reader)), []
            for cells in filter(None, reader):
                if len(cells) > len(columns):
                    raise _OtherFile(f"line {reader.line_num} has {len(cells)} cells for {len(columns)} columns")
                rows.append(dict(zip(columns, cells, strict=False)))
        except csv.Error as error:
            raise _OtherFile(f"line {reader.line_num} is not CSV ({error})") from None
        finally:
            csv.field_size_limit(limit)
        return columns, rows, text.endswith("\n")

    def _checked_columns(self, columns: list[str]) -> list[str]:
        for name in self._required:
            if name not in columns:
                raise _OtherFile(f"it has no column {name!r} in its first line, {','.join(columns)[:80]!r}")
        name, count = Counter(columns).most_common(1)[0]
        if count > 1:
            raise _OtherFile(f"it has the column {name!r} twice")
        return columns


def _stamp(file: StoragePath) -> object:
    """Something that changes when another program saves the file."""
    if not file.exists():
        return None
    if not file.is_local:
        return file.size()
    status = os.stat(file.path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _encode(columns: list[str], rows: Iterable[Row], header: bool) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")
