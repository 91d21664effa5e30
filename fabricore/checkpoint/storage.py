"""Paths and fsspec URLs, and replacing what is at one so that a kill at any instant leaves the old or the new."""

import contextlib
import ctypes
import fcntl
import os
import posixpath
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from typing import IO, Any

StrPath = str | os.PathLike[str]

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def new_token() -> str:
    return secrets.token_hex(8)


def storage_path(path: StrPath) -> "StoragePath":
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"The path must be a string that is not empty, or a Path, not {path!r}.")
    text = os.fsdecode(path)
    if "://" not in text:
        return StoragePath(os.path.expanduser(text))
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    filesystem, inner = url_to_fs(text)
    return StoragePath(inner) if isinstance(filesystem, LocalFileSystem) else RemoteStoragePath(text.rstrip("/"))


class StoragePath:
    """A local path."""

    is_local = True

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "StoragePath":
        return type(self)(posixpath.join(self.path, name))

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def size(self) -> int:
        return os.path.getsize(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def names(self) -> list[str]:
        return os.listdir(self.path) if self.is_folder() else []

    def open(self, mode: str = "rb") -> IO[bytes]:
        return open(self.path, mode)

    def make_folder(self) -> None:
        if not self.is_folder():
            parent = self._split()[0]
            if not parent.exists():
                parent.make_folder()
            os.makedirs(self.path, exist_ok=True)
            parent.sync()

    def sync(self) -> None:
        """Make a file, or the entries of a folder, survive a power cut. Not every filesystem can."""
        with contextlib.suppress(OSError), _descriptor(self.path) as descriptor:
            os.fsync(descriptor)

    def discard(self) -> None:
        if self.is_folder():
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                os.unlink(self.path)

    def _split(self) -> tuple["StoragePath", str]:
        """The folder and name. A link is followed, so that saving through it changes its target."""
        folder, name = os.path.split(os.path.realpath(self.path))
        return StoragePath(folder), name

    def new_draft(self) -> "StoragePath":
        """An unused name beside this one, after removing the drafts that killed writers left there."""
        folder, name = self._split()
        folder.make_folder()
        # Short enough for any filesystem that takes the name itself.
        stem = name if len(os.fsencode(name)) < 200 else name[:50]
        for entry in folder.names():
            if re.fullmatch(rf"\.{re.escape(stem)}\.[0-9a-f]{{16}}\.tmp", entry):
                (folder / entry)._discard_unless_held()
        return folder / f".{stem}.{new_token()}.tmp"

    def _discard_unless_held(self) -> None:
        with contextlib.suppress(OSError), _descriptor(self.path) as descriptor:
            if _lock(descriptor):
                self.discard()

    def replace_with(self, draft: "StoragePath") -> None:
        """Either may be a file or a folder."""
        folder, name = self._split()
        target = folder / name
        if target.exists() and (target.is_folder() or draft.is_folder()):
            _exchange(draft.path, target.path)
            folder.sync()
            draft.discard()
        else:
            os.replace(draft.path, target.path)
            folder.sync()

    @contextlib.contextmanager
    def rewriting(self) -> Iterator[IO[bytes]]:
        """A file that takes this one's place if the block ends well."""
        if self.exists() and not self.is_folder() and not os.path.isfile(self.path):
            # A device or a pipe must not be replaced.
            with self.open("wb") as file:
                yield file
            return
        while True:
            draft = self.new_draft()
            file = draft.open("xb")
            # Another writer may have taken the draft for a leftover before it was locked.
            if _lock(file.fileno()) and draft.exists():
                break
            file.close()
        try:
            with file:
                if os.path.isfile(self.path):
                    with contextlib.suppress(OSError):
                        os.fchmod(file.fileno(), stat.S_IMODE(os.stat(self.path).st_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
                self.replace_with(draft)
        except BaseException:
            draft.discard()
            raise


class RemoteStoragePath(StoragePath):
    """An fsspec URL. It is written beside its destination and then moved, which is as atomic as the store makes it."""

    is_local = False

    @property
    def _resolved(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        filesystem, path = url_to_fs(self.path)
        # Other ranks write there too.
        filesystem.invalidate_cache()
        return filesystem, path

    def _ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        filesystem, path = self._resolved
        return getattr(filesystem, method)(path, *args, **kwargs)

    def exists(self) -> bool:
        return bool(self._ask("exists"))

    def size(self) -> int:
        return int(self._ask("size"))

    def is_folder(self) -> bool:
        return bool(self._ask("isdir"))

    def names(self) -> list[str]:
        paths = self._ask("ls", detail=False) if self.is_folder() else []
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def open(self, mode: str = "rb") -> IO[bytes]:
        file: IO[bytes] = self._ask("open", mode)
        return file

    def make_folder(self) -> None:
        self._ask("makedirs", exist_ok=True)

    def sync(self) -> None:
        """The store does that."""

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self._ask("rm", recursive=True)

    def new_draft(self) -> StoragePath:
        filesystem, path = self._resolved
        if (folder := posixpath.dirname(path)).strip("/"):
            filesystem.makedirs(folder, exist_ok=True)
        return RemoteStoragePath(f"{self.path}.{new_token()}.tmp")

    def replace_with(self, draft: StoragePath) -> None:
        assert isinstance(draft, RemoteStoragePath)
        if self.is_folder() or draft.is_folder():
            self.discard()
        draft._ask("mv", self._resolved[1], recursive=draft.is_folder())

    @contextlib.contextmanager
    def rewriting(self) -> Iterator[IO[bytes]]:
        draft = self.new_draft()
        try:
            with draft.open("wb") as file:
                yield file
            self.replace_with(draft)
        except BaseException:
            draft.discard()
            raise


@contextlib.contextmanager
def _descriptor(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> bool:
    """False only if another process is known to hold the file. The lock ends with the descriptor."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True


def _exchange(draft: str, target: str) -> None:
    """Swap a file and a folder, which a plain rename refuses."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(_AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(target), _RENAME_EXCHANGE) == 0:
        return
    # Without the atomic call, a kill in between leaves the old one under this name, which nothing cleans up.
    aside = f"{target}.{new_token()}.old"
    os.rename(target, aside)
    try:
        os.rename(draft, target)
    except BaseException:
        os.rename(aside, target)
        raise
    os.rename(aside, draft)
