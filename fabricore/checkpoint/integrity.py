"""Checking the CRC-32 that `torch.save` writes for each record of its zip archive, and that `torch.load` ignores.

Only this module says that a file of torch's is damaged, and only of bytes that it has read without an error.
"""

import contextlib
import struct
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from fabricore._utils import torch_compat
from fabricore._utils.text import name_error, shorten
from fabricore._utils.tree import find_leaves
from fabricore.checkpoint.shield import GuardedFile
from fabricore.serialization.buffers import Buffer, tensor_error

_CHUNK_BYTES = 2**19  # Small enough to be still in the cache when it is summed.
_FOLDER_ATTRIBUTE = 0x10  # torch leaves a tensor's memory unfilled if its record has this bit.
_ZIP_MAGIC = b"PK\x03\x04"
# Near the start of the two formats that torch had before 1.6: a pickled number, and a tar file.
_OLD_MAGICS = (0x1950A86A20F9469CFC6C.to_bytes(10, "little"), b"ustar")


class WrongBytes(Exception):
    """The text says what is wrong. `format.reading` adds the checkpoint's name."""


class Share(NamedTuple):
    """Processes that read one and the same file each check every `step`-th tensor in it, from number `first`."""

    first: int = 0
    step: int = 1


def is_old_format(file: GuardedFile) -> bool:
    """Such a file is no archive, and has no CRCs."""
    start = file.read(512)
    file.seek(0)
    return not start.startswith(_ZIP_MAGIC) and any(magic in start for magic in _OLD_MAGICS)


def crc_of_range(file: GuardedFile, start: int, length: int) -> int:
    if start + length > file.size:
        raise WrongBytes(f"it ends at byte {file.size} of {start + length}")
    crc, chunk = 0, memoryview(bytearray(min(length, _CHUNK_BYTES)))
    file.seek(start)
    for done in range(0, length, _CHUNK_BYTES):
        file.readinto(part := chunk[: length - done])
        crc = crc32(part, crc)
    return crc


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    """Whatever a parser of zip files raises is about the bytes. If reading them failed, the `GuardedFile` says so."""
    try:
        yield
    except (MemoryError, WrongBytes):
        raise
    except Exception as error:
        # torch's reader says so in words when it is short of memory, or is too old for the archive.
        if any(words in str(error) for words in ("alloc", "maximum supported version")):
            raise
        raise WrongBytes(shorten(name_error(error), 400)) from error


class Archive:
    """Opening one checks all but the tensors, since a damaged pickle could raise anything.

    Attributes:
        version: Differs between archives with different contents.
    """

    def __init__(self, file: GuardedFile) -> None:
        self._file = file
        self._tensors: list[zipfile.ZipInfo] = []
        others: list[zipfile.ZipInfo] = []
        if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
            raise WrongBytes("it does not start as a zip file")
        with _parsing():
            self._zip = zipfile.ZipFile(file)
        for record in sorted(self._zip.infolist(), key=lambda record: record.header_offset):
            is_stored = record.compress_type == zipfile.ZIP_STORED
            if (record.file_size and record.external_attr & _FOLDER_ATTRIBUTE) or (
                is_stored and record.file_size != record.compress_size
            ):
                raise WrongBytes(f"bad header for {record.filename!r}")
            (self._tensors if record.filename.split("/")[-2:-1] == ["data"] else others).append(record)
        self._check(others)
        self.version = crc32(repr([record.CRC for record in self._zip.infolist()]).encode())
        with _parsing():
            file.seek(0)
            torch_compat.open_archive(file)

    def check_tensors(self, share: Share | None = None) -> None:
        first, step = share or Share()
        self._check(self._tensors[first::step])

    def load(self, weights_only: bool) -> Any:
        """`torch.load` to the CPU, with every CRC checked. Tensors are read only once, which matters for a URL."""
        self._file.seek(0)
        try:
            content = torch.load(self._file, "cpu", weights_only=weights_only, mmap=False)  # type: ignore[arg-type]
        except Exception:
            self.check_tensors()
            raise
        # A record needs no second read if its size and CRC are those of a storage that has been loaded.
        unmatched = Counter((record.file_size, record.CRC) for record in self._tensors) - _sizes_and_crcs(content)
        self._check(record for record in self._tensors if (record.file_size, record.CRC) in unmatched)
        return content

    def _check(self, records: Iterable[zipfile.ZipInfo]) -> None:
        for record in records:
            with _parsing(), self._zip.open(record) as data:
                if record.compress_type != zipfile.ZIP_STORED:
                    # zipfile compares the CRC when it reaches the end of a record.
                    while data.read(_CHUNK_BYTES):
                        pass
                # A CRC of 0 was not computed.
                elif record.CRC and crc_of_range(self._file, self._start_of(record), record.file_size) != record.CRC:
                    raise WrongBytes(f"bad CRC-32 for {record.filename!r}")

    def _start_of(self, record: zipfile.ZipInfo) -> int:
        """A record's data follows its header of 30 bytes, which ends with the lengths of two more fields."""
        self._file.seek(record.header_offset + 26)
        return record.header_offset + 30 + int(sum(struct.unpack("<HH", self._file.read(4))))


def _sizes_and_crcs(content: Any) -> Counter[tuple[int, int]]:
    try:
        tensors = [
            tensor for tensor in find_leaves(content, torch.Tensor) if not tensor_error(tensor) and tensor.is_cpu
        ]
    except (RecursionError, ValueError):
        # The content contains itself.
        return Counter()
    storages = {(storage.data_ptr(), storage.nbytes()) for storage in map(torch.Tensor.untyped_storage, tensors)}
    return Counter((size, crc32(Buffer(address, size, content).as_array().data)) for address, size in storages if size)
