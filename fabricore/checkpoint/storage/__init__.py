"""Paths and fsspec URLs, and replacing what is at one so that a kill at any instant leaves the old or the new."""

import os

from fabricore.checkpoint.storage.access import Access
from fabricore.checkpoint.storage.local import ABANDONED_SECONDS, LOCK_FILE, LockResult, StoragePath, new_token
from fabricore.checkpoint.storage.remote import url_path

__all__ = [
    "ABANDONED_SECONDS",
    "LOCK_FILE",
    "Access",
    "LockResult",
    "StoragePath",
    "StrPath",
    "new_token",
    "storage_path",
]

StrPath = str | os.PathLike[str]


def storage_path(path: StrPath) -> StoragePath:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"The path must be a string that is not empty, or a Path, not {path!r}.")
    text = os.fsdecode(path)
    return url_path(text) if "://" in text else StoragePath(os.path.expanduser(text).rstrip("/") or "/")
