"""Paths and fsspec URLs, and replacing what is at one so that a kill at any instant leaves the old or the new."""

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import posixpath
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from enum import Enum, auto
from typing import IO, Any

from typing_extensions import Self

StrPath = str | os.PathLike[str]

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_PATTERN = re.compile(r"[*?[]")
# In a folder that is being written. A lock on the folder itself would not reach other hosts over NFS.
LOCK_FILE = ".lock"
ABANDONED_SECONDS = 24 * 3600  # Where there are no locks, no save is taken to last longer than this.


class LockResult(Enum):
    TAKEN = auto()
    # Or the folder has just been removed.
    HELD_BY_ANOTHER = auto()
    # The filesystem has no locks.
    UNAVAILABLE = auto()


def new_token() -> str:
    return secrets.token_hex(8)


def storage_path(path: StrPath) -> "StoragePath":
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"The path must be a string that is not empty, or a Path, not {path!r}.")
    text = os.fsdecode(path)
    if "://" not in text:
        return StoragePath(os.path.expanduser(text).rstrip("/") or "/")
    from fsspec.implementations.local import LocalFileSystem

    filesystem, inner = _open_url(text)
    return StoragePath(inner) if isinstance(filesystem, LocalFileSystem) else RemoteStoragePath(text.rstrip("/"))


class StoragePath:
    """A local path."""

    is_local = True

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Self:
        return type(self)(posixpath.join(self.path, name))

    def absolute(self) -> Self:
        """The same place, whatever the working directory becomes."""
        return type(self)(os.path.join(os.getcwd(), self.path)) if self.is_local else self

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
                (folder / entry).discard_unless_held()
        return folder / f".{stem}.{new_token()}.tmp"

    def discard_unless_held(self) -> None:
        """Remove a draft, unless its writer may be alive."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            is_old = time.time() - os.path.getmtime(self.path) > ABANDONED_SECONDS
            if self.is_folder():
                lock = stack.enter_context(self.lock_folder())
            else:
                # NFS locks only a file that is open for writing.
                mode = os.O_RDWR if os.access(self.path, os.W_OK) else os.O_RDONLY
                lock = _lock(stack.enter_context(_descriptor(self.path, mode)))
            if lock is LockResult.TAKEN or (lock is LockResult.UNAVAILABLE and is_old):
                self.discard()

    @contextlib.contextmanager
    def lock_folder(self) -> Iterator[LockResult]:
        """Try to lock this folder for the block, without waiting. The folder may be renamed meanwhile."""
        with contextlib.ExitStack() as stack:
            try:
                folder = stack.enter_context(_descriptor(self.path))
                descriptor = os.open(LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666, dir_fd=folder)
                stack.callback(os.close, descriptor)
                lock = _lock(descriptor)
                if lock is LockResult.TAKEN and not os.path.samestat(
                    os.fstat(descriptor), os.stat(LOCK_FILE, dir_fd=folder)
                ):
                    lock = LockResult.HELD_BY_ANOTHER
            except OSError as error:
                lock = LockResult.HELD_BY_ANOTHER if error.errno == errno.ENOENT else LockResult.UNAVAILABLE
            else:
                if lock is not LockResult.HELD_BY_ANOTHER:
                    stack.callback(_unlink_lock, folder)
            yield lock
        # NFS keeps a removed file while it is open, so a `discard` in the block has left an empty folder.
        if lock is LockResult.TAKEN:
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    def place_folder(self, draft: "StoragePath") -> bool:
        """Put the folder `draft` here, in place of any file. Returns false if a folder with entries is in the way."""
        folder, name = self._split()
        try:
            os.rename(draft.path, (folder / name).path)
        except NotADirectoryError:
            self.replace_with(draft)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        folder.sync()
        return True

    def move_into(self, folder: "StoragePath") -> "StoragePath":
        """Returns the new path, which has the same name."""
        moved = folder / os.path.basename(self.path)
        os.rename(self.path, moved.path)
        folder.sync()
        return moved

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
            if _lock(file.fileno()) is not LockResult.HELD_BY_ANOTHER and draft.exists():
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
    """An fsspec URL. It is written beside its destination and then moved, which is as atomic as the store makes it.

    fsspec's `mv`, `copy` and `rm` take `*`, `?` and `[` for patterns, and would miss this path or hit others. So files
    are handled one at a time, by the methods that take a name as it is.
    """

    is_local = False

    def __str__(self) -> str:
        """For messages, which must not show a password."""
        return re.sub(r"(://[^/:@]*):[^/@]*@", r"\1:***@", self.path)

    @property
    def _resolved(self) -> tuple[Any, str]:
        filesystem, path = _open_url(self.path)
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
        if not self.is_folder():
            return []
        filesystem, folder = self._resolved
        # An object store also lists the empty object with which other tools mark a folder.
        paths = {path.strip("/") for path in filesystem.ls(folder, detail=False)} - {folder.strip("/")}
        return sorted(map(posixpath.basename, paths))

    def open(self, mode: str = "rb") -> IO[bytes]:
        file: IO[bytes] = self._ask("open", mode)
        return file

    def make_folder(self) -> None:
        self._ask("makedirs", exist_ok=True)

    def sync(self) -> None:
        """The store does that."""

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            if self.is_folder():
                for name in self.names():
                    (self / name).discard()
                # An object store has no folders, and refuses this.
                self._ask("rmdir")
            else:
                self._remove_file()

    def _remove_file(self) -> None:
        try:
            self._ask("rm_file")
        except NotImplementedError:
            # This filesystem has an `rm` of its own instead, which must not match other files.
            filesystem, path = self._resolved
            filesystem.rm(glob.escape(path))

    def move_to(self, target: "RemoteStoragePath") -> None:
        """A file takes the place of any file at `target`. A folder needs a free place."""
        if self.is_folder():
            target.make_folder()
            # A sharded checkpoint's index comes after its subfolders, since it says that they are complete.
            for name in sorted(self.names(), key=lambda name: not (self / name).is_folder()):
                (self / name).move_to(target / name)
            self.discard()
            return
        (filesystem, source), destination = self._resolved, target._resolved[1]
        if _PATTERN.search(source + destination):
            try:
                filesystem.cp_file(source, destination)
            except NotImplementedError:
                # It cannot copy, so its `mv` is a rename of its own, as with SFTP.
                pass
            else:
                self._remove_file()
                return
        filesystem.mv(source, destination)

    def new_draft(self) -> "RemoteStoragePath":
        filesystem, path = self._resolved
        if (inner_folder := posixpath.dirname(path)).strip("/"):
            filesystem.makedirs(inner_folder, exist_ok=True)
        folder, _, name = self.path.rpartition("/")
        return RemoteStoragePath(f"{folder}/.{name}.{new_token()}.tmp")

    def discard_unless_held(self) -> None:
        self.discard()

    @contextlib.contextmanager
    def lock_folder(self) -> Iterator[LockResult]:
        yield LockResult.UNAVAILABLE

    def place_folder(self, draft: StoragePath) -> bool:
        self.replace_with(draft)
        return True

    def replace_with(self, draft: StoragePath) -> None:
        assert isinstance(draft, RemoteStoragePath)
        if self.is_folder() or draft.is_folder():
            self.discard()
        draft.move_to(self)

    @contextlib.contextmanager
    def rewriting(self) -> Iterator[IO[bytes]]:
        draft, is_last_copy = self.new_draft(), False
        try:
            with draft.open("wb") as file:
                yield file
            # A folder is removed to make room.
            is_last_copy = self.is_folder()
            self.replace_with(draft)
        except BaseException:
            if not is_last_copy:
                draft.discard()
            raise


def _open_url(url: str) -> tuple[Any, str]:
    """The filesystem, and the path in it. A `?` or `#` is part of the name, unless options such as `?a=1` follow."""
    from fsspec.core import url_to_fs

    if re.search(r"\?\w+=[^/]*$", url) or not re.search("[?#]", url):
        return url_to_fs(url)  # type: ignore[no-any-return]
    # Filesystems that parse the URL, such as SFTP and FTP, would cut the path there.
    masks = {"?": "fabricore-question-mark", "#": "fabricore-number-sign"}
    filesystem, path = url_to_fs(re.sub("[?#](?![^/]*@)", lambda match: masks[match[0]], url))
    for character, mask in masks.items():
        path = path.replace(mask, character)
    return filesystem, path


@contextlib.contextmanager
def _descriptor(path: str, mode: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> LockResult:
    """The lock ends with the descriptor, and so with its process."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return LockResult.HELD_BY_ANOTHER
    except OSError:
        return LockResult.UNAVAILABLE
    return LockResult.TAKEN


def _unlink_lock(folder: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(LOCK_FILE, dir_fd=folder)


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
