"""A path on a disk, a network filesystem or a mounted bucket.

A replacement is written as a *draft* beside its place, and then renamed. Where nothing can be renamed, an empty file
marks the draft as whole, and it is then copied. A kill during the copy leaves the draft as a *spare*, which readers
fall back on.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import posixpath
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from enum import Enum, auto
from typing import IO

from typing_extensions import Self

from fabricore.checkpoint.storage.access import Access

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# In a folder that is being written. A lock on the folder itself would not reach other hosts over NFS.
LOCK_FILE = ".lock"
# In a folder that `claim_folder` has made at a URL.
CLAIM_FILE = ".claimed"
ABANDONED_SECONDS = 24 * 3600  # Where there are no locks, no save is taken to last longer than this.
_DRAFT, _WHOLE = ".tmp", ".whole"
_COPY_BYTES = 2**22
# How mounted buckets refuse a rename. gcsfuse answers EMFILE for a folder, and Mountpoint ENOSYS for anything.
_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMFILE, errno.EXDEV, errno.EPERM, errno.EBUSY)


class LockResult(Enum):
    TAKEN = auto()
    # Or the folder has just been removed.
    HELD_BY_ANOTHER = auto()
    # The filesystem has no locks.
    UNAVAILABLE = auto()


def new_token() -> str:
    return secrets.token_hex(8)


class StoragePath:
    """A local path. Questions about it raise when they cannot be answered, so that "no" means that it is not there."""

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

    def resolved(self) -> Self:
        """With links followed, so that saving through a link changes its target."""
        return type(self)(os.path.realpath(self.path)) if self.is_local else self

    def _split(self) -> tuple[Self, str]:
        folder, _, name = self.resolved().path.rpartition("/")
        return type(self)(folder or "/"), name

    # Looking

    def _file_type(self) -> int | None:
        """One of the `S_IF` constants of `stat`, or `None` if nothing is here."""
        try:
            return stat.S_IFMT(os.stat(self.path).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self) -> bool:
        return self._file_type() is not None

    def is_file(self) -> bool:
        return self._file_type() == stat.S_IFREG

    def is_folder(self) -> bool:
        return self._file_type() == stat.S_IFDIR

    def size(self) -> int:
        return os.path.getsize(self.path)

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def identity(self) -> tuple[int, int] | None:
        """Equal for processes of one host that see the same file here."""
        with contextlib.suppress(OSError):
            status = os.stat(self.path)
            return status.st_dev, status.st_ino
        return None

    def access(self) -> Access | None:
        """`None` if nothing is here, or the filesystem has no permissions."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return Access.of(self.path)
        return None

    def open(self, mode: str = "rb") -> IO[bytes]:
        return open(self.path, mode)

    # Making and removing

    def _create(self, access: Access | None) -> IO[bytes]:
        # Nobody else may open it before it has its permissions.
        mode = 0o666 if access is None else 0o600
        file = open(self.path, "xb", opener=lambda path, flags: os.open(path, flags, mode))  # noqa: SIM115
        if access is not None:
            access.give_to(file.fileno())
        return file

    @contextlib.contextmanager
    def creating(self, access: Access | None = None) -> Iterator[IO[bytes]]:
        """A new file, which is on the disk when the block has ended."""
        with self._create(access) as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())

    def touch(self) -> None:
        with contextlib.suppress(FileExistsError):
            self._create(None).close()

    def make_folder(self, access: Access | None = None) -> None:
        if not self.is_folder():
            parent = self._split()[0]
            if not parent.exists():
                parent.make_folder()
            os.makedirs(self.path, exist_ok=True)
            if access is not None:
                with _descriptor(self.path) as descriptor:
                    access.for_folder().give_to(descriptor)
            parent.sync()

    def claim_folder(self) -> bool:
        """Make this folder, and return whether it is new. Of several processes that try at once, one is told so."""
        self._split()[0].make_folder()
        try:
            os.mkdir(self.path)
        except FileExistsError:
            return False
        return True

    def is_claimed_and_empty(self) -> bool:
        return self.is_folder() and set(self.names()) <= {CLAIM_FILE}

    def sync(self) -> None:
        """Make the entries of a folder survive a power cut. Not every filesystem can."""
        with contextlib.suppress(OSError), _descriptor(self.path) as descriptor:
            os.fsync(descriptor)

    def discard(self) -> None:
        """Remove what can be removed."""
        if os.path.isdir(self.path):
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                os.unlink(self.path)

    # Drafts

    def _drafts(self) -> dict[Self, bool]:
        """The drafts for this path, each with whether it is marked as whole."""
        folder, name = self._split()
        names, pattern = set(folder.names()), re.compile(rf"(\.{re.escape(_stem(name))}\.[0-9a-f]{{16}})\{_DRAFT}")
        return {folder / match[0]: match[1] + _WHOLE in names for match in map(pattern.fullmatch, names) if match}

    def _mark(self) -> Self:
        return type(self)(self.path.removesuffix(_DRAFT) + _WHOLE)

    def spare(self) -> Self | None:
        """A whole draft whose copy to this path has not ended."""
        with contextlib.suppress(OSError):
            return next((draft for draft, is_whole in self._drafts().items() if is_whole), None)
        return None

    def new_draft(self) -> Self:
        """An unused name beside this one, after removing the drafts that killed writers left there."""
        folder, name = self._split()
        folder.make_folder()
        for draft, is_whole in self._drafts().items() if self.is_local else ():
            if not is_whole:
                draft.discard_unless_held()
        return folder / f".{_stem(name)}.{new_token()}{_DRAFT}"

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

    # Replacing

    def rename_to(self, target: Self) -> bool:
        """Take the place of whatever is at `target`, in one step. Returns false where that cannot be done."""
        target = target.resolved()
        try:
            if target.exists() and target.is_folder() != self.is_folder():
                _exchange(self.path, target.path)
                target._split()[0].sync()
                self.discard()
            else:
                os.replace(self.path, target.path)
                target._split()[0].sync()
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            return False
        return True

    def move_to(self, target: Self) -> None:
        """Rename, or else copy in steps. A sharded checkpoint's index comes last, since it says that all is there."""
        if self.rename_to(target):
            return
        if self.is_folder():
            target.discard()
            target.make_folder(self.access())
            for name in sorted(self.names(), key=lambda name: not (self / name).is_folder()):
                (self / name).move_to(target / name)
        else:
            self._copy_to(target)
        self.discard()

    def _copy_to(self, target: Self) -> None:
        target = target.resolved()
        with self.open() as source, contextlib.ExitStack() as stack:
            copy = None
            if target.is_file():
                # This way the path never stops existing. Mountpoint allows it only on request.
                with contextlib.suppress(PermissionError):
                    copy = stack.enter_context(target.open("wb"))
            if copy is None:
                target.discard()
                copy = stack.enter_context(target._create(self.access()))
            shutil.copyfileobj(source, copy, _COPY_BYTES)
            if self.is_local:
                copy.flush()
                os.fsync(copy.fileno())

    @contextlib.contextmanager
    def _replacing_with(self, draft: Self, locked: IO[bytes] | None = None) -> Iterator[None]:
        """The block writes `draft`, which then takes this one's place. `locked` is the file that holds its lock."""
        try:
            with locked or contextlib.nullcontext():
                yield
                if draft.rename_to(self):
                    return
                # While the draft is still locked. Mountpoint lets it be read only once it is closed.
                draft._mark().touch()
        except BaseException:
            draft.discard()
            raise
        draft._copy_to(self)
        for spare, is_whole in self._drafts().items():
            if is_whole:
                spare._mark().discard()
                spare.discard()

    @contextlib.contextmanager
    def rewriting(self, access: Access | None = None) -> Iterator[IO[bytes]]:
        """A file that takes this one's place if the block ends well. It has `access`, or else that of this one."""
        if self._file_type() not in (None, stat.S_IFREG, stat.S_IFDIR):
            # A device or a pipe must not be replaced.
            with self.open("wb") as file:
                yield file
            return
        while True:
            draft = self.new_draft()
            file = draft._create(access or (self.access() if self.is_file() else None))
            # Another writer may have taken the draft for a leftover before it was locked.
            if _lock(file.fileno()) is not LockResult.HELD_BY_ANOTHER and draft.exists():
                break
            file.close()
        with self._replacing_with(draft, locked=file):
            yield file
            file.flush()
            os.fsync(file.fileno())


def _stem(name: str) -> str:
    """Short enough for any filesystem that takes the name itself."""
    return name if len(os.fsencode(name)) < 200 else name[:50]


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
