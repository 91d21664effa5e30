"""Committing a sharded save, so that its path holds a whole checkpoint whatever is killed and whoever else saves there.

A save writes a new subfolder of shards and then replaces the index. Its subfolder is locked until then, so a subfolder
that is not locked, and that the index does not name, can never be named again and may be removed.
"""

import contextlib
import errno
import time
import zipfile
from collections.abc import Callable
from typing import Any

from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.storage import ABANDONED_SECONDS, LockResult, StoragePath, new_token


class Draft:
    """Where a save puts its files until they are complete. It lives on rank 0.

    Attributes:
        shards: The folder for torch's distributed checkpoint.
        access: For the files, so that they are no more readable than the checkpoint that they replace.
    """

    def __init__(self, location: StoragePath) -> None:
        self._location = self._folder = location
        self._locks = contextlib.ExitStack()
        self.access = file_format.access_of(location)
        if location.is_file() or (not location.exists() and location.is_local):
            # A first checkpoint is built under another name, so that no folder without an index has this one.
            self._folder = self._make_locked(location.new_draft)
            if not location.exists() and not self._rename_draft():
                self._folder.discard()
                self._folder = location
        if self._folder is location and not (location / file_format.INDEX).exists():
            # Where folders cannot be renamed, this tells a save that never ended from a checkpoint that lost its index.
            location.make_folder()
            (location / file_format.UNFINISHED).touch()
        self.shards: StoragePath = self._make_locked(self._name_shards)

    def _rename_draft(self) -> bool:
        """A trial, before any shard is written."""
        renamed = self._location.new_draft()
        if is_possible := self._folder.rename_to(renamed):
            self._folder = renamed
        return is_possible

    def _name_shards(self) -> StoragePath:
        self._name = f"shards-{int(time.time()):08x}{new_token()[:8]}"
        return self._folder / self._name

    def _make_locked(self, choose: Callable[[], StoragePath]) -> StoragePath:
        while True:
            folder = choose()
            folder.make_folder(self.access)
            # Another job may have taken the folder for a leftover before it was locked.
            if self._locks.enter_context(folder.lock_folder()) is not LockResult.HELD_BY_ANOTHER:
                return folder

    def abandon(self) -> None:
        with self._locks:
            self.shards.discard()
        with contextlib.suppress(Exception):
            if self._folder is not self._location or self._folder.names() == [file_format.UNFINISHED]:
                self._folder.discard()

    def commit(self, index: dict[str, Any], **header: Any) -> list[str]:
        """Make this the checkpoint. Returns what `file_format.write_file` does."""
        with self._locks:
            replaced = shards_named_in(self._location)
            unsafe = self._write_index(index, header)
            try:
                if self._folder is not self._location:
                    self._folder.move_to(self._location)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                # Another job's first checkpoint has arrived meanwhile, and that job may be saving into it again.
                emptied, self._folder = self._folder, self._location
                self.shards.move_to(self._location / self._name)
                self.shards = self._location / self._name
                emptied.discard()
                self._write_index(index, header)
        # The checkpoint is whole, and the next save removes what this one cannot.
        with contextlib.suppress(Exception):
            self._remove_leftovers(replaced)
        return unsafe

    def _write_index(self, index: dict[str, Any], header: dict[str, Any]) -> list[str]:
        file = self._folder / file_format.INDEX
        try:
            return file_format.write_file(file, index, self.access, **header, shards=self._name)
        except Exception:
            # The error may have come after the index was replaced.
            if shards_named_in(self._folder) not in (self._name, None) and file.spare() is None:
                self.abandon()
            raise

    def _remove_leftovers(self, replaced: str | None) -> None:
        """Without locks, only this save's shards, those that it has replaced and old ones are known to be done."""
        for name in self._location.names():
            if name == file_format.UNFINISHED:
                (self._location / name).discard()
            if not file_format.SHARDS.fullmatch(name):
                continue
            with (self._location / name).lock_folder() as lock:
                is_done = name in (replaced, self._name)
                is_old = abs(time.time() - int(name[-16:-8], 16)) > ABANDONED_SECONDS
                is_idle = lock is LockResult.TAKEN or (lock is LockResult.UNAVAILABLE and (is_done or is_old))
                # The index is read after the lock was taken, since the folder's writer may have committed just before.
                if is_idle and shards_named_in(self._location) not in (name, None):
                    (self._location / name).discard()


def is_unfinished(location: StoragePath) -> bool:
    """Whether this is the folder of a first sharded save that is under way or was killed, and so no checkpoint."""
    if not location.is_folder():
        return False
    names = location.names()
    return file_format.INDEX not in names and (not names or file_format.UNFINISHED in names)


def shards_named_in(folder: StoragePath) -> str | None:
    """The subfolder that the index names. Empty if there is no index, and `None` if that cannot be told."""
    try:
        # Unpickling might need the user's classes. The name is the last thing in the pickle.
        with (folder / file_format.INDEX).open() as file, zipfile.ZipFile(file) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        return str(file_format.SHARDS.findall(pickled.decode("latin-1"))[-1])
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except Exception:
        return None
