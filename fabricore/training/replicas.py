"""`check_replicas`: comparing checksums of everything that should be the same on several ranks."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from zlib_ng.zlib_ng import crc32

from fabricore._utils.text import name_ranks
from fabricore._utils.tree import Stateful, children_of, find_leaves, name_path
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call
from fabricore.errors import DivergenceError
from fabricore.serialization.buffers import buffer_of, readable, tensor_error
from fabricore.training.dtensor import is_sharded, local_part, shard_of
from fabricore.training.module import plain_module

LIKELY_CAUSES = (
    "Likely causes: a change of weights that uses a rank's own data or random numbers, or an optimizer that does; or "
    "a layer that a tensor-parallel plan leaves whole although its input is split."
)
_CALL = Call("check_replicas")


class _Checksum(NamedTuple):
    # Ranks with equal values here hold the same part of the tensor.
    shard: Hashable
    value: Hashable


def check_replicas(communicator: Communicator, objects: Sequence[Any]) -> None:
    """Raise `DivergenceError` on every member if a value differs between ranks that hold the same part of it."""
    mine = run_or_raise_on_all(communicator, _CALL, lambda: _checksums_of(objects, communicator.global_rank))
    # Only one rank needs everybody's checksums, whose number grows with the square of the ranks otherwise.
    gathered = communicator.gather_object(_CALL, mine, root=0)
    error = _first_difference(dict(zip(communicator.ranks, gathered, strict=True))) if gathered else None
    if (error := communicator.broadcast_object(_CALL, error, root=0)) is not None:
        raise error


def describe_difference(values: Mapping[int, Hashable]) -> tuple[str, list[int]] | None:
    """Words such as `"on rank 2"` and the odd ranks, unless the values, by global rank, are all equal."""
    ranks_by_value: dict[Hashable, list[int]] = defaultdict(list)
    for rank, value in values.items():
        ranks_by_value[value].append(rank)
    largest, *others = sorted(ranks_by_value.values(), key=len, reverse=True)
    if not others:
        return None
    if len(largest) == len(others[0]):
        return f"between {name_ranks(values)}", []
    odd = sorted(rank for ranks in others for rank in ranks)
    return f"on {name_ranks(odd)} from the {len(largest)} other replicas", odd


def _first_difference(by_rank: Mapping[int, Mapping[str, _Checksum]]) -> DivergenceError | None:
    names = dict.fromkeys(name for checksums in by_rank.values() for name in checksums)
    errors = []
    for name in names:
        if absent := [rank for rank, checksums in by_rank.items() if name not in checksums]:
            odd = describe_difference({rank: rank in absent for rank in by_rank})
            errors.append((f"{name} is missing on {name_ranks(absent)}.", odd[1] if odd else []))
            continue
        shards: dict[Hashable, dict[int, Hashable]] = defaultdict(dict)
        for rank, checksums in by_rank.items():
            shards[checksums[name].shard][rank] = checksums[name].value
        if found := next(filter(None, map(describe_difference, shards.values())), None):
            errors.append((f"{name} differs {found[0]}.", found[1]))
    if not errors:
        return None
    more = f" {len(errors) - 1} more of the {len(names)} values differ too." if len(errors) > 1 else ""
    return DivergenceError(f"the replicas have diverged: {errors[0][0]}{more} {LIKELY_CAUSES}", errors[0][1])


def _checksums_of(objects: Sequence[Any], rank: int) -> dict[str, _Checksum]:
    if not objects:
        raise TypeError("check_replicas needs something to compare, as in `fabric.check_replicas(model, optimizer)`.")
    modules = [plain_module(module) for module in find_leaves(list(objects), nn.Module)]
    names = {id(parameter): name for module in modules for name, parameter in module.named_parameters()}
    checksums = {}
    for number, obj in enumerate(objects, 1):
        if not (isinstance(obj, Stateful) or _is_comparable(obj) or children_of(obj) is not None):
            raise TypeError(
                f"check_replicas compares modules, optimizers and tensors, not a {type(obj).__name__}. For parameters "
                "pass their module, or a list of them."
            )
        for name, value in _values_of(obj, f"argument {number}", names):
            checksums[name] = _checksum(value, rank)
    return checksums


def _is_comparable(value: Any) -> bool:
    return value is None or isinstance(value, Tensor | np.ndarray | Number | str | bytes)


def _values_of(obj: Any, place: str, names: Mapping[int, str]) -> Iterator[tuple[str, Any]]:
    """Each value with its name for the user. `names` are those of parameters, by their ids."""
    if isinstance(obj, nn.Module):
        module = plain_module(obj)
        for name, parameter in module.named_parameters():
            yield f"the parameter {name} of {type(module).__name__} ({place})", parameter
    elif isinstance(obj, Optimizer):
        # `state_dict` would communicate in some optimizers, and has no names.
        place = f"{obj.__class__.__name__} ({place})"
        for number, group in enumerate(obj.param_groups):
            options = {key: value for key, value in group.items() if key != "params"}
            yield from _values_of(options, f"{place}.param_groups[{number}]", names)
        for number, parameter in enumerate(p for group in obj.param_groups for p in group["params"]):
            name = names.get(id(parameter), f"parameter {number}")
            yield f"{name} in {place}", parameter
            yield from _values_of(obj.state.get(parameter, {}), f"{place}.state[{name}]", names)
    elif isinstance(obj, Stateful):
        yield from _values_of(obj.state_dict(), f"{type(obj).__name__} ({place})", names)
    elif _is_comparable(obj):
        yield place, obj
    elif (found := children_of(obj)) is not None:
        for key, child in zip(*found, strict=True):
            yield from _values_of(child, place + name_path(((obj, key),)), names)


def _checksum(value: Any, rank: int) -> _Checksum:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _Checksum((), (str(value.dtype), value.shape, crc32(value.tobytes())))
    if not isinstance(value, Tensor):
        return _Checksum((), repr(value))
    if is_lazy(value) or value.is_meta:
        return _Checksum((), "no data")
    shard: Hashable = shard_of(value)
    if is_sharded(value) and (any(p.is_partial() for p in value.placements) or not value.device_mesh.get_coordinate()):
        shard = ("no replica", rank)
    local = local_part(value.detach())
    return _Checksum(shard, (str(local.dtype), tuple(local.shape), crc_of(local)))


def crc_of(tensor: Tensor) -> int:
    if tensor.is_quantized:
        return crc_of(tensor.dequantize())
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return crc_of(sparse.indices()) ^ crc_of(sparse.values())
    if (error := tensor_error(tensor)) is not None:
        raise TypeError(f"check_replicas {error}")
    dense = readable(tensor)
    return crc32(buffer_of(dense).as_array().data) if dense.numel() else 0
