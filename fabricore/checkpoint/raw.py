"""Loading and exporting a module's bare weights, while no rank holds more than its shards and one tensor."""

import contextlib
import errno
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from zlib_ng.zlib_ng import crc32

from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.text import spec_of
from fabricore._utils.tree import find_leaves
from fabricore.checkpoint import format as file_format
from fabricore.checkpoint import weight_files
from fabricore.checkpoint.hugging_face import Matches, match_names, tied_copies
from fabricore.checkpoint.shield import shielded
from fabricore.checkpoint.state import portable_name, with_items
from fabricore.checkpoint.storage import StoragePath, storage_path
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call, fingerprint_of
from fabricore.errors import UsageError
from fabricore.training.dtensor import gather_whole, is_sharded, shard_like
from fabricore.training.module import plain_module
from fabricore.training.unfilled import require_filled

_SAME_MODULE = "Every rank must call `save_raw` with the same path and the same module."


def _live_entries(module: nn.Module) -> dict[str, Any]:
    """The `state_dict`, in which a tied tensor is one object under several names."""
    entries = module.state_dict(keep_vars=True)
    if name := next((name for name, value in entries.items() if isinstance(value, Tensor) and value.is_meta), None):
        raise UsageError(
            f"{name} is on the meta device, which holds no values. Call `fabric.setup` on the module first."
        )
    return entries


def _own_rows(tensor: Tensor) -> slice | None:
    """The rows of the whole that this rank has, or `None` unless the tensor is sharded by rows once."""
    if not is_sharded(tensor):
        return None
    from torch.distributed.tensor import Shard

    cuts = [(dim, placement) for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if len(cuts) != 1 or type(cuts[0][1]) is not Shard or cuts[0][1].dim != 0:
        return None
    mesh, rows = tensor.device_mesh, len(tensor)
    each = -(-rows // mesh.size(cuts[0][0]))
    start = min(each * mesh.get_local_rank(cuts[0][0]), rows)
    return slice(start, min(start + each, rows))


# Loading


@torch.no_grad()
def load_safetensors(location: StoragePath, module: Any, strict: bool, rank: int) -> None:
    """Each rank reads by itself. Names and shapes are checked before anything changes."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"{location} holds the weights of a module, which a {type(module).__name__} cannot load.")
    module = plain_module(module)
    entries = _live_entries(module)
    live = {portable_name(name): value for name, value in entries.items() if isinstance(value, Tensor)}
    with weight_files.SafetensorsReader(location) as reader:
        matches = match_names(module, live, reader.shapes, reader.read)
        _check_names(location, live, matches, strict, rank)
        # A tied tensor is read once.
        sources = {id(live[name]): (name, key) for name, key in reversed(matches.stored_names.items())}
        for name, key in sources.values():
            _check_shape(location, name, reader.shapes[key], live[name])
        for name, key in sources.values():
            _fill(live[name], reader.shapes[key], functools.partial(reader.read, key))
        for _, convert in matches.conversions:
            for name, whole in convert().items():
                _check_shape(location, name, tuple(whole.shape), live[name])
                _fill(live[name], tuple(whole.shape), lambda rows, whole=whole: whole if rows is None else whole[rows])
    # For modules whose `state_dict` gives copies, and for their hooks. The other tensors are copied onto themselves.
    module.load_state_dict(entries, strict=False)


def _check_names(location: StoragePath, live: Mapping[str, Tensor], matches: Matches, strict: bool, rank: int) -> None:
    found = [*matches.stored_names, *(name for names, _ in matches.conversions for name in names)]
    filled = {id(live[name]) for name in found}
    missing = [name for name, tensor in live.items() if id(tensor) not in filled and name not in matches.optional]
    kinds = {"Missing key(s)": missing, "Unexpected key(s)": matches.unexpected}
    problems = " ".join(f"{kind}: {names[:8]}, {len(names)} in all." for kind, names in kinds.items() if names)
    if strict and problems:
        raise RuntimeError(f"{location} does not fit the module. {problems} To load what fits, pass strict=False.")
    if live and not found:
        warn_once_for_job(rank, f"Nothing was loaded, because no name in {location} is one of the module's. {problems}")


def _check_shape(location: StoragePath, name: str, shape: tuple[int, ...], target: Tensor) -> None:
    if not nn.parameter.is_lazy(target) and shape != target.shape:
        raise RuntimeError(
            f"size mismatch for {name}: it is {shape} in {location}, and {tuple(target.shape)} in the model."
        )


def _fill(target: Any, shape: tuple[int, ...], read: Callable[..., Tensor]) -> None:
    if nn.parameter.is_lazy(target):
        target.materialize(shape)
    if (rows := _own_rows(target)) is None:
        target.copy_(shard_like(read(None), target) if is_sharded(target) else read(None))
    elif rows.stop > rows.start:
        target.to_local().copy_(read(rows))


# Saving


def save(communicator: Communicator, path: Any, module: nn.Module) -> None:
    """Rank 0 writes. Whatever fails on one rank is raised on all."""
    call = Call("save_raw", str(path), _SAME_MODULE, _SAME_MODULE)
    communicator.barrier(call)
    location, content = run_or_raise_on_all(communicator, call, lambda: _prepare(path, module))
    tensors = list({id(tensor): tensor for tensor in find_leaves(content, Tensor)}.values())
    layout = fingerprint_of(str([spec_of(tensor) for tensor in tensors])).hex()[:8]
    communicator.barrier(Call("save_raw", f"{len(tensors)} tensors with shapes {layout}", _SAME_MODULE, _SAME_MODULE))

    def on_first(work: Callable[..., Any], *args: Any) -> Any:
        write = file_format.writing(location)(lambda: work(*args) if communicator.group_rank == 0 else None)
        return run_or_raise_on_all(communicator, call, write)

    def for_each_tensor(work: Callable[[list[Tensor]], Any]) -> list[Any]:
        return [on_first(work, _gather_pieces(communicator, call, tensor)) for tensor in tensors]

    def start() -> weight_files.Streams:
        if location.is_folder():
            raise IsADirectoryError(errno.EISDIR, "It is a folder. Name a file in it, such as model.safetensors")
        file = draft.enter_context(location.rewriting())
        streams = (
            weight_files.safetensors_streams(file, content, crcs)
            if is_safetensors
            else weight_files.pt_streams(file, content, tensors)
        )
        return draft.enter_context(contextlib.closing(streams))

    def write(pieces: list[Tensor]) -> None:
        # The first step of `pt_streams` runs torch's writer.
        stream = shielded(lambda: next(streams))
        for piece in filter(Tensor.numel, pieces):
            stream.write(weight_files.bytes_of(piece))

    def finish() -> None:
        next(streams, None)
        draft.close()

    # A safetensors file has its checksums in front, so its tensors are gathered twice.
    is_safetensors = location.path.endswith(weight_files.SAFETENSORS)
    crcs = for_each_tensor(_crc_of_pieces) if is_safetensors else []
    with contextlib.ExitStack() as draft:
        streams = on_first(start)
        for_each_tensor(write)
        on_first(finish)


def _crc_of_pieces(pieces: list[Tensor]) -> int:
    return functools.reduce(
        lambda crc, piece: crc32(weight_files.bytes_of(piece), crc), filter(Tensor.numel, pieces), 0
    )


def _prepare(path: Any, module: nn.Module) -> tuple[StoragePath, dict[str, Any]]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"save_raw needs a module, not {type(module).__name__}. For other state use `save`.")
    location, module = storage_path(path), plain_module(module)
    entries = _live_entries(module)
    require_filled(module)
    content = with_items(entries, {portable_name(name): value for name, value in entries.items()})
    if not location.path.endswith(weight_files.SAFETENSORS):
        return location, content
    if name := next((name for name, value in content.items() if not isinstance(value, Tensor)), None):
        raise TypeError(f"{name} is not a tensor, so safetensors cannot hold it. Save to a .pt file.")
    # The format has no ties, so a tied tensor is stored under one name.
    copies, names = tied_copies(module), dict[int, str]()
    for name in sorted(content, key=lambda name: name in copies):
        names.setdefault(id(content[name]), name)
    untied = {name: tensor for name, tensor in content.items() if names[id(tensor)] == name}
    return location, weight_files.in_safetensors_order(untied)


def _gather_pieces(communicator: Communicator, call: Call, tensor: Any) -> list[Tensor]:
    """On rank 0, the whole tensor cut along dimension 0."""
    if (rows := _own_rows(tensor)) is None:
        return [gather_whole(tensor)]
    place = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    is_copy = any(placement.is_replicate() and index > 0 for placement, index in place)
    sends = not is_copy and communicator.group_rank > 0
    piece = tensor.detach().to_local()
    by_rank = communicator.gather_object(call, (rows.start, piece.cpu()) if sends else None, root=0) or []
    # Ranks on other lines of a larger mesh may have the same rows.
    pieces = {start: part for start, part in [*filter(None, by_rank), (rows.start, piece)] if len(part)}
    return [pieces[start] for start in sorted(pieces)]
