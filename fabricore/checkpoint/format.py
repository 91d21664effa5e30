"""The checkpoint file: what `torch.save` makes of a dict, with the format's version attached."""

import contextlib
import errno
import os
import pickle
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.text import name_error, shorten
from fabricore.checkpoint import integrity
from fabricore.checkpoint.storage import LOCK_FILE, StoragePath
from fabricore.errors import CheckpointFileNotFoundError, DamagedCheckpointError, FabricoreError
from fabricore.launch.signals import Terminated

VERSION = 1
# An attribute of the dict, as torch keeps a `state_dict`'s versions, so that the keys are only the user's.
HEADER = "_fabricore"
# What the folder of a sharded checkpoint holds.
INDEX = "index.pt"
SHARDS = re.compile(r"shards-[0-9a-f]{16}")


def header_of(content: Any) -> Mapping[str, Any]:
    return getattr(content, "__dict__", {}).get(HEADER, {})  # type: ignore[no-any-return]


@contextlib.contextmanager
def _uncovering_exits() -> Iterator[None]:
    """SIGTERM and Ctrl-C raise inside torch's calls of the file, and torch then raises an error of its own instead."""
    ambient, terminations = sys.exc_info()[1], Terminated.count
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not ambient and isinstance(cause, Exception):
            cause = cause.__context__
        if cause is not None and cause is not ambient:
            raise cause from None
        if Terminated.count == terminations or threading.current_thread() is not threading.main_thread():
            raise
    # torch's reader may also drop the exception without a trace.
    if Terminated.count != terminations and threading.current_thread() is threading.main_thread():
        raise Terminated


@contextlib.contextmanager
def writing(location: StoragePath) -> Iterator[None]:
    """Errors say which checkpoint they are about. torch's writer hides that of the disk behind one of its own."""
    try:
        with _uncovering_exits():
            yield
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        if cause is None:
            raise
        if cause.errno is None:
            raise OSError(f"Cannot write the checkpoint {location}: {cause}") from error
        raise OSError(cause.errno, f"Cannot write the checkpoint {location}: {cause.strerror}") from error


def write_file(location: StoragePath, content: Mapping[str, Any], **header: Any) -> list[str]:
    """Replace the checkpoint at `location`. Returns the types in it that `weights_only=True` refuses."""
    if location.is_folder() and (names := location.names()):
        is_ours = all(n in (INDEX, LOCK_FILE) or SHARDS.fullmatch(n) or n.startswith(f".{INDEX}.") for n in names)
        if not is_ours:
            raise IsADirectoryError(errno.EISDIR, "It is a folder with other files in it. Name a file instead")
    stamped = OrderedDict(content)
    setattr(stamped, HEADER, {"version": VERSION, **header})
    with location.rewriting() as file:
        torch.save(stamped, file)
    # The checkpoint is safe by now, so nothing here may make the save fail.
    with contextlib.suppress(Exception), _uncovering_exits():
        if not location.is_local or os.path.isfile(location.path):
            with location.open() as file:
                return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    return []


def warn_of_unsafe(location: StoragePath, names: list[str]) -> None:
    if names:
        warn_once_for_job(
            0,
            f"The checkpoint {location} is saved, but holds {', '.join(names)}, so loading it needs "
            "weights_only=False. Keep to tensors, numbers, strings, lists and dicts, or give such objects a "
            "`state_dict`.",
        )


@contextlib.contextmanager
def reading(location: StoragePath) -> Iterator[None]:
    """Errors name the file and what is wrong with it."""
    try:
        with _uncovering_exits():
            yield
    except (FabricoreError, MemoryError, CheckpointFileNotFoundError):
        raise
    except Exception as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            missing = error.filename or str(location)
            raise CheckpointFileNotFoundError(
                errno.ENOENT, f"The checkpoint {location} is missing or incomplete", missing
            ) from None
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise OSError(error.errno, f"Cannot read the checkpoint {location}: {error.strerror}") from error
        if isinstance(error, pickle.UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", str(error))):
            raise pickle.UnpicklingError(
                f"The checkpoint {location} holds {needed[1]}, and unpickling that could run any code. If you trust "
                "the file, pass weights_only=False, or allow the type with `torch.serialization.add_safe_globals`."
            ) from None
        if isinstance(error, pickle.UnpicklingError) and "not in the zipfile format" in str(error):
            raise DamagedCheckpointError(
                f"The checkpoint {location} is truncated, damaged or no checkpoint at all, unless it is in the format "
                "from before PyTorch 1.6. If it is and you trust the file, pass weights_only=False."
            ) from None
        if isinstance(error, ImportError | AttributeError):
            raise FabricoreError(f"The checkpoint {location} needs a class that is not here: {error}") from error
        raise DamagedCheckpointError(
            f"The checkpoint {location} is truncated, damaged or no checkpoint at all. Use an earlier one. "
            f"({shorten(name_error(error), 400)})"
        ) from error


def read_file(location: StoragePath, weights_only: bool, mapped: integrity.Share | None = None) -> Any:
    """Raises unless the file's CRCs are right.

    With `mapped`, tensors are views of the file where that can be had, and must be copied to be kept. This process then
    checks only that share of them.
    """
    with reading(location), location.open() as file:
        if mapped is not None and location.is_local and integrity.verify(file, mapped):
            content = torch.load(location.path, "cpu", weights_only=weights_only, mmap=True)
        else:
            content = integrity.load_verified(file, weights_only)
    if (version := header_of(content).get("version", VERSION)) > VERSION:
        raise FabricoreError(
            f"The checkpoint {location} has format version {version}, and this fabricore reads up to {VERSION}. "
            "Upgrade fabricore."
        )
    return content
