"""Files of bare weights, read and written one tensor at a time."""

import contextlib
import errno
import json
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import torch
from safetensors import safe_open
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.tree import map_leaves
from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.storage import StoragePath
from fabricore.errors import UsageError

SAFETENSORS = ".safetensors"
_INDEX = "model.safetensors.index.json"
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
                    with safe_open(path, "pt") as opened:
                        shapes = {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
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


@contextlib.contextmanager
def _local_copy(file: StoragePath) -> Iterator[str]:
    with file.open() as source:
        if file.is_local:
            yield file.path
            return
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            yield copy.name


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data


class WeightWriter:
    """Writes a file whose layout is fixed first, and whose tensors then arrive one at a time.

    The writers of safetensors and torch need all tensors at once, which is the whole model.
    """

    def __init__(self, file: IO[bytes], starts: Sequence[int]) -> None:
        self._file, self._starts = file, starts

    def write(self, number: int, pieces: Sequence[Tensor]) -> None:
        """The tensor with this number in the layout, cut along dimension 0."""
        self._file.seek(self._starts[number])
        for piece in pieces:
            if piece.numel():
                self._file.write(_bytes_of(piece))


def lay_out_safetensors(file: IO[bytes], tensors: Mapping[str, Tensor]) -> WeightWriter:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    # The widest first, so that each tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        if (dtype := _DTYPE_NAMES.get(str(tensor.dtype).removeprefix("torch."))) is None:
            raise TypeError(f"{name} is {tensor.dtype}, which safetensors cannot hold. Save to a .pt file.")
        end = size + tensor.numel() * tensor.element_size()
        header[name], size = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [size, end]}, end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    return WeightWriter(file, [8 + len(text) + header[name]["data_offsets"][0] for name in tensors])


def lay_out_pt(file: IO[bytes], content: Mapping[str, Any], tensors: Sequence[Tensor]) -> WeightWriter:
    """`tensors` are the distinct ones in `content`, in its order, which is that in which torch numbers them."""
    blanks = dict(zip(map(id, tensors), torch_compat.fake_tensors_like(tensors), strict=True))
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(map_leaves(content, Tensor, lambda tensor: blanks[id(tensor)]), file)
    file.flush()
    starts = {}
    with open(file.name, "rb") as written, zipfile.ZipFile(written) as archive:
        for record in archive.infolist():
            # A record's data follows its header of 30 bytes, which ends with the lengths of two more fields.
            written.seek(record.header_offset + 26)
            starts[record.filename.partition("/")[2]] = (
                record.header_offset + 30 + sum(struct.unpack("<HH", written.read(4)))
            )
    return WeightWriter(file, [starts[f"data/{number}"] for number in range(len(tensors))])


@contextlib.contextmanager
def seekable_replacement(location: StoragePath) -> Iterator[IO[bytes]]:
    """`location.rewriting()`, but always a local file, since an upload cannot seek."""
    with location.rewriting() as file:
        if location.is_local:
            yield file
            return
        with tempfile.NamedTemporaryFile() as spool:
            yield spool
            spool.seek(0)
            shutil.copyfileobj(spool, file)
