"""An fsspec URL.

fsspec's `mv`, `copy` and `rm` take `*`, `?` and `[` for patterns, and would miss a path or hit others. So files are
handled one at a time, by the methods that take a name as it is. Its `exists` and `isdir` answer "no" for any error, a
timeout included, so `info` is asked instead.
"""

import contextlib
import errno
import glob
import posixpath
import re
import stat
from collections.abc import Iterator
from typing import IO, Any

from typing_extensions import Self

from fabricore.checkpoint.storage.access import Access
from fabricore.checkpoint.storage.local import CLAIM_FILE, LockResult, StoragePath

_PATTERN = re.compile(r"[*?[]")
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci")


def url_path(url: str) -> StoragePath:
    from fsspec.implementations.local import LocalFileSystem

    filesystem, inner = _open_url(url)
    if isinstance(filesystem, LocalFileSystem):
        return StoragePath(inner)
    # In a chain such as `simplecache::s3://`, the last link is the store.
    scheme = url.rpartition("::")[2].partition("://")[0]
    return (ObjectStorePath if scheme in _OBJECT_STORES else RemotePath)(url.rstrip("/"))


class RemotePath(StoragePath):
    """A file is written beside its place and then moved, which is as atomic as the filesystem makes it."""

    is_local = False

    def __str__(self) -> str:
        """For messages, which must not show a password."""
        return re.sub(r"(://[^/:@]*):[^/@]*@", r"\1:***@", self.path)

    @property
    def _opened(self) -> tuple[Any, str]:
        filesystem, path = _open_url(self.path)
        # Other ranks write there too.
        filesystem.invalidate_cache()
        return filesystem, path

    def _ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        filesystem, path = self._opened
        return getattr(filesystem, method)(path, *args, **kwargs)

    def _split(self) -> tuple[Self, str]:
        scheme, separator, rest = self.path.rpartition("://")
        folder, _, name = rest.rpartition("/")
        return type(self)(scheme + separator + folder), name

    def _file_type(self) -> int | None:
        try:
            return stat.S_IFDIR if self._ask("info")["type"] == "directory" else stat.S_IFREG
        except (FileNotFoundError, NotADirectoryError):
            return None

    def size(self) -> int:
        return int(self._ask("size"))

    def names(self) -> list[str]:
        filesystem, folder = self._opened
        try:
            listed = filesystem.ls(folder, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        # A file lists itself, and so does the empty object with which other tools mark a folder.
        return sorted(map(posixpath.basename, {path.strip("/") for path in listed} - {folder.strip("/")}))

    def identity(self) -> None:
        return None

    def _sftp(self) -> tuple[Any, str]:
        """The client, or `None`. fsspec has no permissions, so SFTP's are reached past it."""
        filesystem, path = self._opened
        return filesystem.ftp if "sftp" in filesystem.protocol else None, path

    def access(self) -> Access | None:
        client, path = self._sftp()
        return Access(stat.S_IMODE(client.stat(path).st_mode)) if client is not None and self.exists() else None

    def _restrict(self, access: Access | None) -> None:
        if access is not None and access != self.access():
            client, path = self._sftp()
            client.chmod(path, access.mode)

    def open(self, mode: str = "rb") -> IO[bytes]:
        file: IO[bytes] = self._ask("open", mode)
        return file

    def _create(self, access: Access | None) -> IO[bytes]:
        file = self.open("wb")
        self._restrict(access)
        return file

    def make_folder(self, access: Access | None = None) -> None:
        if self._opened[1].strip("/"):
            self._ask("makedirs", exist_ok=True)
            self._restrict(access and access.for_folder())

    def claim_folder(self) -> bool:
        """Object stores have no folders, but can refuse to replace a file."""
        self.make_folder()
        try:
            with (self / CLAIM_FILE).open("xb" if self._sftp()[0] is None else "wxb") as file:
                # s3fs makes an empty file without the condition.
                file.write(b"\n")
        except (NotImplementedError, ValueError):
            # This filesystem cannot, so the listing has to do.
            return True
        except OSError:
            if not (self / CLAIM_FILE).exists():
                raise
            return False
        return True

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
            filesystem, path = self._opened
            filesystem.rm(glob.escape(path))

    def discard_unless_held(self) -> None:
        self.discard()

    @contextlib.contextmanager
    def lock_folder(self) -> Iterator[LockResult]:
        yield LockResult.UNAVAILABLE

    def rename_to(self, target: Self) -> bool:
        if self.is_folder() or target.is_folder():
            return False
        (filesystem, source), destination = self._opened, target._opened[1]
        if _PATTERN.search(source + destination):
            try:
                filesystem.cp_file(source, destination)
            except NotImplementedError:
                # It cannot copy, so its `mv` is a rename of its own, as with SFTP.
                pass
            else:
                self._remove_file()
                return True
        filesystem.mv(source, destination)
        return True

    @contextlib.contextmanager
    def rewriting(self, access: Access | None = None) -> Iterator[IO[bytes]]:
        draft, access = self.new_draft(), access or (self.access() if self.is_file() else None)
        # An upload ends when its file is closed, so that comes before the move.
        with self._replacing_with(draft), draft.creating(access) as file:
            yield file


class ObjectStorePath(RemotePath):
    """A key in a bucket. An upload appears whole or not at all, so it needs no draft."""

    def names(self) -> list[str]:
        if not (names := super().names()):
            self.make_folder()
        return names

    def make_folder(self, access: Access | None = None) -> None:
        """There are no folders to make. `makedirs` would make the bucket, however it was mistyped."""
        filesystem, path = self._opened
        bucket = path.strip("/").partition("/")[0]
        try:
            # Credentials are often limited to some keys, and a bucket that refuses them exists.
            with contextlib.suppress(PermissionError):
                filesystem.info(bucket)
        except FileNotFoundError:
            raise FileNotFoundError(
                errno.ENOENT, f"There is no bucket {bucket!r}. Check its name, or make it"
            ) from None

    @contextlib.contextmanager
    def creating(self, access: Access | None = None) -> Iterator[IO[bytes]]:
        file: Any = self.open("wb")
        try:
            yield file
            file.close()
        except BaseException:
            # Closing the file, as its finalizer would, completes the upload of what has been written.
            with contextlib.suppress(Exception):
                file.discard()
            file.closed = True
            raise

    def rewriting(self, access: Access | None = None) -> Any:
        if self.is_folder():
            return super().rewriting()
        self.make_folder()
        return self.creating()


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
