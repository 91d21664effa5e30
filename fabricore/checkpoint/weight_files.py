"""Files of bare weights, read and written one tensor at a time."""

import contextlib
import errno
import functools
import json
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.tree import map_leaves
from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.integrity import WrongBytes, crc_of_range
from fabricore.checkpoint.shield import GuardedFile, shielded
from fabricore.checkpoint.storage import StoragePath
from fabricore.errors import UsageError

Streams = Generator[IO[bytes], None, None]

SAFETENSORS = ".safetensors"
_INDEX = "model.safetensors.index.json"
_CRCS = "fabricore.crc32"
_ALIGNMENT = 64  # Bytes, as in torch's own archives.
# The names that the safetensors format has for torch's dtypes.
_DTYPE_NAMES = {
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


def holds_safetensors(location: StoragePath) -> bool:
    if not location.is_folder():
        return location.path.endswith(SAFETENSORS)
    names = location.names()
    return file_format.INDEX not in names and any(name.endswith((SAFETENSORS, _INDEX)) for name in names)


class SafetensorsReader(contextlib.ExitStack):
    """One file, or the files of a Hugging Face folder. Files at a URL are downloaded for the time of a `with` block."""

    def __init__(self, location: StoragePath) -> None:
        super().__init__()
        self._location = location
        self._paths: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}

    def __enter__(self) -> "SafetensorsReader":
        with contextlib.ExitStack() as downloads:
            for file in self._files():
                with file_format.reading(file):
                    path = downloads.enter_context(_local_copy(file))
                    shapes = shielded(functools.partial(_checked_shapes, path))
                if repeated := shapes.keys() & self.shapes.keys():
                    raise UsageError(f"Several files in {self._location} hold {min(repeated)}. Pass the one to load.")
                self.shapes |= shapes
                self._paths |= dict.fromkeys(shapes, path)
            self.push(downloads.pop_all())
        return self

    def _files(self) -> list[StoragePath]:
        """In a folder, those that `from_pretrained` would read. Others may be the same weights in another form."""
        folder = self._location
        if not folder.is_folder():
            return [folder]
        names = sorted(folder.names())
        if f"model{SAFETENSORS}" in names:
            return [folder / f"model{SAFETENSORS}"]
        indexes = (
            [_INDEX] if _INDEX in names else [name for name in names if name.endswith(f"{SAFETENSORS}.index.json")]
        )
        if len(indexes) != 1:
            return [folder / name for name in names if name.endswith(SAFETENSORS)]
        with file_format.reading(folder / indexes[0]), (folder / indexes[0]).open() as file:
            listed = sorted(set(json.load(file)["weight_map"].values()))
        if absent := [name for name in listed if name not in names]:
            raise FileNotFoundError(errno.ENOENT, f"The checkpoint {folder} is incomplete", absent[0])
        return [folder / name for name in listed]

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """A view of the mapped file. Each has its own mapping, whose pages leave this process's memory with it."""
        with file_format.reading(self._location), safe_open(self._paths[name], "pt") as opened:
            tensor: Tensor = opened.get_tensor(name) if rows is None else opened.get_slice(name)[rows]
        return tensor


def _checked_shapes(path: str) -> dict[str, tuple[int, ...]]:
    """The format has no checksums, so `save_raw` puts a CRC-32 for each tensor into its metadata."""
    try:
        with safe_open(path, "pt") as opened:
            shapes = {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
            crcs = json.loads((opened.metadata() or {}).get(_CRCS, "{}"))
    except (SafetensorError, json.JSONDecodeError) as error:
        raise WrongBytes(str(error)) from None
    with open(path, "rb") as opened_file, GuardedFile(opened_file) as file:
        start = 8 + struct.unpack("<Q", file.read(8))[0]
        header = json.loads(file.read(start - 8)) if crcs else {}
        for name, crc in crcs.items():
            begin, end = header[name]["data_offsets"] if name in header else (0, 0)
            if name not in header or crc != crc_of_range(file, start + begin, end - begin):
                raise WrongBytes(f"bad CRC-32 for {name!r}. If it was edited, remove {_CRCS!r} from its metadata")
    return shapes


@contextlib.contextmanager
def _local_copy(file: StoragePath) -> Iterator[str]:
    with file_format.open_part(file) as source:
        if file.is_local:
            yield file.path
            return
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            yield copy.name


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data


# The writers of safetensors and torch need all tensors at once, which is the whole model. These two are generators
# that yield the stream for each tensor in turn. They never seek, which an upload and a mounted bucket cannot.


def in_safetensors_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The widest first, so that each tensor is aligned."""
    for name, tensor in tensors.items():
        if str(tensor.dtype).removeprefix("torch.") not in _DTYPE_NAMES:
            raise TypeError(f"{name} is {tensor.dtype}, which safetensors cannot hold. Save to a .pt file.")
    return dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))


def safetensors_streams(file: IO[bytes], tensors: Mapping[str, Tensor], crcs: Sequence[int]) -> Streams:
    header: dict[str, Any] = {
        "__metadata__": {"format": "pt", _CRCS: json.dumps(dict(zip(tensors, crcs, strict=True)))}
    }
    size = 0
    for name, tensor in tensors.items():
        dtype, end = _DTYPE_NAMES[str(tensor.dtype).removeprefix("torch.")], size + _size_of(tensor)
        header[name], size = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [size, end]}, end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for _ in tensors:
        yield file


def pt_streams(file: IO[bytes], content: Mapping[str, Any], tensors: Sequence[Tensor]) -> Streams:
    """`tensors` are the distinct ones in `content`, in its order, which is that in which torch numbers them."""
    blanks = dict(zip(map(id, tensors), torch_compat.fake_tensors_like(tensors), strict=True))
    # torch writes the pickle, and leaves holes for the tensors. zipfile then writes each record with its CRC.
    with tempfile.TemporaryFile() as skeleton, GuardedFile(file, is_read=False) as counted:
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save(map_leaves(content, Tensor, lambda tensor: blanks[id(tensor)]), skeleton)
        with zipfile.ZipFile(skeleton) as source, zipfile.ZipFile(counted, "w") as archive:
            for name in source.namelist():
                if "/data/" in name:
                    record = zipfile.ZipInfo(name)
                    # For `mmap=True`. The data follows 30 bytes of header, the name, 20 of sizes, and this padding.
                    padding = -(counted.tell() + 30 + len(name) + 20 + 4) % _ALIGNMENT
                    record.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
                    with archive.open(record, "w", force_zip64=True) as stream:
                        yield stream
                # That one promises the offsets of torch's own writer.
                elif not name.endswith("/.format_version"):
                    archive.writestr(zipfile.ZipInfo(name), source.read(name))


def _size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
