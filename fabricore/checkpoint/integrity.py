"""Checking the CRC-32 that `torch.save` writes for each record of its zip archive, and that `torch.load` ignores."""

import io
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import torch

from fabricore._utils import torch_compat
from fabricore._utils.tree import find_leaves
from fabricore.serialization.buffers import Buffer, tensor_error

_CHUNK_BYTES = 2**20  # Small enough to be still in the cache when it is summed.
_FOLDER_ATTRIBUTE = 0x10  # torch leaves a tensor's memory unfilled if its record has this bit.
_ZIP_MAGIC = b"PK\x03\x04"


class Share(NamedTuple):
    """Processes that read one and the same file each check every `step`-th tensor in it, from number `first`."""

    first: int = 0
    step: int = 1


def verify(file: IO[bytes], share: Share) -> bool:
    """Raise if a record is damaged. Returns false for torch's old format, which is no archive and has no CRCs."""
    if (archive := _open_archive(file)) is None:
        return False
    tensors, others = _records_of(archive)
    _read_through(archive, others + tensors[share.first :: share.step])
    return True


def verify_part(file: IO[bytes], offset: int, length: int) -> None:
    """Raise unless these bytes of the file are a whole archive, which torch can open too."""
    part: Any = _Part(file, offset, length)
    if not verify(part, Share()):
        raise zipfile.BadZipFile("File is not a zip file")
    part.seek(0)
    torch_compat.open_archive(part)


def load_verified(file: IO[bytes], weights_only: bool) -> Any:
    """`torch.load` to the CPU, which raises if a record is damaged. Tensors are read only once, also from a URL."""
    if (archive := _open_archive(file)) is None:
        return torch.load(file, "cpu", weights_only=weights_only)
    tensors, others = _records_of(archive)
    # A damaged pickle could raise anything, so it is checked before it runs.
    _read_through(archive, others)
    file.seek(0)
    content = torch.load(file, "cpu", weights_only=weights_only)
    # A record needs no second read if its size and CRC are those of a storage that has been loaded.
    unmatched = Counter((record.file_size, record.CRC) for record in tensors) - _sizes_and_crcs(content)
    _read_through(archive, [record for record in tensors if (record.file_size, record.CRC) in unmatched])
    return content


def _sizes_and_crcs(content: Any) -> Counter[tuple[int, int]]:
    try:
        tensors = [
            tensor for tensor in find_leaves(content, torch.Tensor) if not tensor_error(tensor) and tensor.is_cpu
        ]
    except (RecursionError, ValueError):
        # The content contains itself.
        return Counter()
    storages = {(storage.data_ptr(), storage.nbytes()) for storage in map(torch.Tensor.untyped_storage, tensors)}
    return Counter(
        (size, zlib.crc32(Buffer(address, size, content).as_array().data)) for address, size in storages if size
    )


def _open_archive(file: IO[bytes]) -> zipfile.ZipFile | None:
    is_archive = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    file.seek(0)
    return zipfile.ZipFile(file) if is_archive else None


def _records_of(archive: zipfile.ZipFile) -> tuple[list[zipfile.ZipInfo], list[zipfile.ZipInfo]]:
    """Those of tensors and the others, in the order of the file. A CRC of 0 was not computed, so those are left out."""
    tensors: list[zipfile.ZipInfo] = []
    others: list[zipfile.ZipInfo] = []
    for record in sorted(archive.infolist(), key=lambda record: record.header_offset):
        is_stored = record.compress_type == zipfile.ZIP_STORED
        if (record.file_size and record.external_attr & _FOLDER_ATTRIBUTE) or (
            is_stored and record.file_size != record.compress_size
        ):
            raise zipfile.BadZipFile(f"Bad header for file {record.filename!r}")
        if record.CRC:
            (tensors if record.filename.split("/")[-2:-1] == ["data"] else others).append(record)
    return tensors, others


def _read_through(archive: zipfile.ZipFile, records: Iterable[zipfile.ZipInfo]) -> None:
    """zipfile compares the CRC when it reaches the end of a record."""
    for record in records:
        with archive.open(record) as data:
            while data.read(_CHUNK_BYTES):
                pass


class _Part(io.RawIOBase):
    """Some bytes of a file, as a file."""

    def __init__(self, file: IO[bytes], offset: int, length: int) -> None:
        self._file, self._offset, self._length, self._position = file, offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._length)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self._position)
        self._file.seek(self._offset + self._position)
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
