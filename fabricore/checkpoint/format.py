"""The checkpoint file: what `torch.save` makes of a dict, with a header attached. Here errors get their meaning too."""

import contextlib
import errno
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import torch

from fabricore._utils.python_compat import add_note
from fabricore.checkpoint.integrity import Archive, Share, WrongBytes, is_old_format
from fabricore.checkpoint.plain_data import Decoder, Encoder, Recipe
from fabricore.checkpoint.shield import GuardedFile
from fabricore.checkpoint.storage import LOCK_FILE, Access, StoragePath
from fabricore.errors import CheckpointFileNotFoundError, DamagedCheckpointError, FabricoreError

VERSION = 1
# An attribute of the dict, as torch keeps a `state_dict`'s versions, so that the keys are only the user's.
HEADER = "_fabricore"
# The key of our own entry, which travels with the user's entries and is stored in the header.
EXTRAS = "__fabricore__"
# What the folder of a sharded checkpoint holds. It has the last of these only until it has its first index.
INDEX = "index.pt"
SHARDS = re.compile(r"shards-[0-9a-f]{16}")
UNFINISHED = ".unfinished"


class LazyTensor:
    """A tensor that is still on disk."""

    def __init__(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.key, self.shape, self.dtype = key, shape, dtype


@dataclass
class Stored:
    """What a file holds.

    Attributes:
        version: Equal on ranks that have read the same checkpoint.
        is_mapped: Whether tensors and arrays are views of the file, and must be copied to be kept.
        lacks_classes: Whether `content` holds an `OfMissingClass`.
    """

    content: Any
    header: Mapping[str, Any] = field(default_factory=dict)
    version: int = 0
    is_mapped: bool = False
    lacks_classes: bool = False


@contextlib.contextmanager
def _naming(action: str, location: StoragePath) -> Iterator[None]:
    """An error of the disk or the store keeps its type, and says which checkpoint it is about."""
    try:
        yield
    except (FabricoreError, CheckpointFileNotFoundError):
        raise
    except Exception as error:
        text = f"Cannot {action} the checkpoint {location}"
        if not isinstance(error, OSError) or type(error).__module__ != "builtins":
            add_note(error, f"{text}.")
            raise
        if error.errno is None:
            raise type(error)(f"{text}: {error}") from error
        raise type(error)(error.errno, f"{text}: {error.strerror}") from error


@contextlib.contextmanager
def writing(location: StoragePath) -> Iterator[None]:
    with _naming("write", location):
        yield


@contextlib.contextmanager
def reading(location: StoragePath) -> Iterator[None]:
    """Only `WrongBytes` is damage. After any other error the checkpoint may be whole, and must not be given up."""
    with _naming("read", location):
        try:
            yield
        except CheckpointFileNotFoundError as error:
            raise _missing(location, error.file) from None
        except WrongBytes as error:
            raise DamagedCheckpointError(
                f"The checkpoint {location} is truncated, damaged or no checkpoint at all. Use an earlier one. "
                f"({error})"
            ) from None
        except pickle.UnpicklingError as error:
            needed = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
            if needed is None:
                raise
            raise pickle.UnpicklingError(
                f"The checkpoint {location} holds {needed[1] or needed[2]}, and unpickling that could run any code. If "
                "you trust the file, pass weights_only=False, or allow the type with "
                "`torch.serialization.add_safe_globals`."
            ) from None
        except (ImportError, AttributeError) as error:
            raise FabricoreError(f"The checkpoint {location} needs a class that is not here: {error}") from error


def open_part(file: StoragePath) -> IO[bytes]:
    """One of a checkpoint's files. Only here does a `FileNotFoundError` mean that the checkpoint is missing."""
    try:
        return file.open()
    except (FileNotFoundError, NotADirectoryError):
        raise _missing(file, file) from None


def _missing(location: StoragePath, file: StoragePath) -> CheckpointFileNotFoundError:
    error = CheckpointFileNotFoundError(errno.ENOENT, f"The checkpoint {location} is missing or incomplete", str(file))
    error.file = file
    return error


def access_of(location: StoragePath) -> Access | None:
    """Who can read the checkpoint that is here. For a sharded one, that takes each of its folders and files."""
    if not location.is_folder():
        return location.access()
    if (access := (location / INDEX).access()) is not None:
        folders = [location / name for name in location.names() if SHARDS.fullmatch(name)]
        files = [folder / name for folder in folders for name in folder.names() if name != LOCK_FILE]
        for part in (location, *folders, *files):
            if (other := part.access()) is not None:
                access = access.behind(other, is_folder=part not in files)
    return access


def write_file(
    location: StoragePath,
    content: Mapping[str, Any],
    access: Access | None = None,
    recipe: Recipe = None,
    **header: Any,
) -> list[str]:
    """Replace the checkpoint at `location`. Returns the types in it that `weights_only=True` refuses.

    With a `recipe`, the content is in its plain form already.
    """
    if location.is_folder():
        ours = (INDEX, LOCK_FILE, UNFINISHED)
        if not all(n in ours or SHARDS.fullmatch(n) or n.startswith(f".{INDEX}.") for n in location.names()):
            raise IsADirectoryError(errno.EISDIR, "It is a folder with other files in it. Name a file instead")
        access = access_of(location)
    encoder = Encoder()
    plain, recipe = (content, recipe) if recipe else encoder.encode(dict(content))
    stamped = OrderedDict(plain)
    optional = {"extras": stamped.pop(EXTRAS, None), "recipe": recipe}
    setattr(stamped, HEADER, {"version": VERSION, **{name: part for name, part in optional.items() if part}, **header})
    with location.rewriting(access) as file, GuardedFile(file, is_read=False) as guarded:
        torch.save(stamped, guarded)  # type: ignore[arg-type]
    # The checkpoint is safe by now, so nothing here may make the save fail.
    with contextlib.suppress(Exception):
        if encoder.pickled and location.is_file():
            with location.open() as file:
                return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    return []


def read_file(location: StoragePath, weights_only: bool, mapped: Share | None = None, decodes: bool = True) -> Stored:
    """Raises unless the file's CRCs are right.

    With `mapped`, the file is mapped where that can be had. This process then checks only that share of its tensors.
    Without `decodes`, objects stay in their plain form, which needs none of the user's classes.
    """
    try:
        stored = _read_archive(location, weights_only, mapped)
    except (DamagedCheckpointError, CheckpointFileNotFoundError):
        if (spare := location.spare()) is None:
            raise
        stored = _read_archive(spare, weights_only, mapped and Share())
    header = stored.header = getattr(stored.content, "__dict__", {}).get(HEADER, {})
    if (version := header.get("version", VERSION)) > VERSION:
        raise FabricoreError(
            f"The checkpoint {location} has format version {version}, and this fabricore reads up to {VERSION}. "
            "Upgrade fabricore."
        )
    if header:
        decoder, recipe = Decoder(may_import=not weights_only), header.get("recipe") if decodes else None
        content = {**stored.content, **({EXTRAS: header["extras"]} if "extras" in header else {})}
        with reading(location):
            stored.content, stored.lacks_classes = decoder.decode(content, recipe), decoder.lacks_classes
    return stored


def _read_archive(location: StoragePath, weights_only: bool, mapped: Share | None) -> Stored:
    with reading(location), open_part(location) as opened, GuardedFile(opened) as file:
        if is_old_format(file):
            try:
                opened.seek(0)
                return Stored(torch.load(opened, "cpu", weights_only=weights_only, mmap=False))
            except pickle.UnpicklingError as error:
                if "not in the zipfile format" not in str(error):
                    raise
                raise FabricoreError(
                    f"{location} is in the format from before PyTorch 1.6. If you trust it, pass weights_only=False."
                ) from None
        archive = Archive(file)
        if mapped is None or not location.is_local:
            return Stored(archive.load(weights_only), version=archive.version)
        # These reads also report an error of the disk, which in a mapping would be a SIGBUS.
        archive.check_tensors(mapped)
        try:
            opened.seek(0)
            # By its descriptor, since another job may have replaced or removed the file since it was checked.
            content = torch.load(f"/dev/fd/{opened.fileno()}", "cpu", weights_only=weights_only, mmap=True)
        except Exception:
            archive.check_tensors()
            raise
        return Stored(content, version=archive.version, is_mapped=True)
