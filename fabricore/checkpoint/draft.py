"""Committing a sharded save, so that its path holds a whole checkpoint whatever is killed and whoever else saves there.

A save writes a new subfolder of shards and then replaces the index. Its subfolder is locked until then, so a subfolder
that is not locked, and that the index does not name, can never be named again and may be removed.
"""

import contextlib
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
    """

    def __init__(self, location: StoragePath) -> None:
        self._location = location
        # A first checkpoint is built under another name, so that no folder without an index ever has this one.
        self._is_beside = not location.is_folder() and (location.is_local or location.exists())
        self._locks = contextlib.ExitStack()
        self._folder = self._make_locked(location.new_draft) if self._is_beside else location
        self.shards: StoragePath = self._make_locked(self._name_shards)

    def _name_shards(self) -> StoragePath:
        self._name = f"shards-{int(time.time()):08x}{new_token()[:8]}"
        return self._folder / self._name

    def _make_locked(self, choose: Callable[[], StoragePath]) -> StoragePath:
        while True:
            folder = choose()
            folder.make_folder()
            # Another job may have taken the folder for a leftover before it was locked.
            if self._locks.enter_context(folder.lock_folder()) is not LockResult.HELD_BY_ANOTHER:
                return folder

    def abandon(self) -> None:
        with self._locks:
            (self._folder if self._is_beside else self.shards).discard()

    def commit(self, index: dict[str, Any], **header: Any) -> list[str]:
        """Make this the checkpoint. Returns what `file_format.write_file` does."""
        with self._locks:
            replaced = shards_named_in(self._location)
            unsafe = self._write_index(index, header)
            if self._is_beside and not self._location.place_folder(self._folder):
                # Another job's first checkpoint has arrived meanwhile, and that job may be saving into it again.
                emptied, self._folder, self._is_beside = self._folder, self._location, False
                self.shards = self.shards.move_into(self._location)
                emptied.discard()
                self._write_index(index, header)
        self._remove_unused_shards(replaced)
        return unsafe

    def _write_index(self, index: dict[str, Any], header: dict[str, Any]) -> list[str]:
        try:
            return file_format.write_file(self._folder / file_format.INDEX, index, shards=self._name, **header)
        except Exception:
            # A signal handler may raise just after the index was replaced.
            if shards_named_in(self._folder) not in (self._name, None):
                self.abandon()
            raise

    def _remove_unused_shards(self, replaced: str | None) -> None:
        """Without locks, only this save's shards, those that it has replaced and old ones are known to be done."""
        for name in self._location.names():
            if not file_format.SHARDS.fullmatch(name):
                continue
            with (self._location / name).lock_folder() as lock:
                is_done = name in (replaced, self._name)
                is_old = abs(time.time() - int(name[-16:-8], 16)) > ABANDONED_SECONDS
                is_idle = lock is LockResult.TAKEN or (lock is LockResult.UNAVAILABLE and (is_done or is_old))
                # The index is read after the lock was taken, since the folder's writer may have committed just before.
                if is_idle and shards_named_in(self._location) not in (name, None):
                    (self._location / name).discard()


def shards_named_in(folder: StoragePath) -> str | None:
    """The subfolder that the index names. Empty if there is no index, and `None` if that cannot be told."""
    try:
        # Unpickling might need the user's classes. The header is the last thing in the pickle.
        with (folder / file_format.INDEX).open() as file, zipfile.ZipFile(file) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        return str(file_format.SHARDS.findall(pickled.decode("latin-1"))[-1])
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except Exception:
        return None
