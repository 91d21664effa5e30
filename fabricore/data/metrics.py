"""Gathering each step's rows from all ranks, each sample once and in the loader's order."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabricore._utils.tree import Path, find_leaves, map_with_paths, name_path, with_children
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.data.loader import FabricDataLoader
from fabricore.data.loops import Loop, OpenLoops
from fabricore.errors import SerializationError, UsageError

_UNEVEN = (
    "Every rank must call `gather_for_metrics` in every step. If the ranks have uneven data, iterate over "
    '`fabric.lockstep(loader, until="longest")`, and pass None where it gives None.'
)
_SAME_KEYS = "Every rank must pass the same keys and kinds of values."
_GATHER = Call("gather_for_metrics", order_hint=_UNEVEN)


def gather_for_metrics(communicator: Communicator, loops: OpenLoops, data: Any, loader: Any) -> Any:
    columns: dict[str, Any] = {}
    loop = None
    loops.gathers += 1
    try:
        if loader is not None and not isinstance(loader, FabricDataLoader):
            raise TypeError(f"loader must be a result of `fabric.setup_dataloaders`, not {type(loader).__name__}.")
        known = [
            each for each in (loops if loader is None else loader._loops).known() if loader in (None, each.loader())
        ]
        is_record = _is_record(data, known)
        _map_columns(data, columns.setdefault, is_record)
        # A rank without rows may have come to the end of its loop.
        if columns:
            loop, rows = _origin(loops if loader is None else loader._loops, loader, data, columns)
            sizes = set().union(*(each.sizes for each in known))
            columns = {path: _real_rows(path, column, sizes, rows) for path, column in columns.items()}
    except RecursionError:
        communicator.fail(_GATHER, SerializationError("the data is nested too deeply. Flatten it."))
    except (TypeError, ValueError) as error:
        communicator.fail(_GATHER, error)
    by_rank = communicator.all_gather_object(_GATHER, loop and (loop.shard.index, loop.interleaves, columns))
    given = [part for part in by_rank if part is not None]
    if not given:
        return data
    if len({_kinds_of(part[2]) for part in given}) > 1:
        # This raises the error that shows each rank's description and line.
        communicator.barrier(Call("gather_for_metrics", _kinds_of(columns or given[0][2]), _SAME_KEYS, _UNEVEN))
    # Ranks that split one model have the same samples.
    shards = {shard: its_columns for shard, _, its_columns in reversed(given)}
    parts, interleaved = [shards[shard] for shard in sorted(shards)], all(part[1] for part in given)
    joined = {path: _join([part[path] for part in parts], interleaved) for path in sorted(parts[0])}
    result = _map_columns(data, lambda path, _: joined[path], is_record)
    if len(given) == len(by_rank):
        return result
    # Ranks without rows do not know the containers that the rows belong in.
    root = next(rank for rank, part in enumerate(by_rank) if part is not None)
    shared = communicator.broadcast_object(_GATHER, result if communicator.group_rank == root else None, root)
    return result if columns else shared


def _kinds_of(columns: Mapping[str, Any]) -> str:
    return ", ".join(f"{path}: {_kind_of(columns[path])}" for path in sorted(columns))


def _origin(loops: OpenLoops, loader: Any, data: Any, columns: Mapping[str, Any]) -> tuple[Loop, int | None]:
    """The loop whose order the rows are put in, and its `real_rows` of them.

    Only a filler makes it matter which batch the rows are from. The order must not depend on that, or labels, which
    show their batch, would not line up with predictions, which do not.
    """
    if not (candidates := loops.gathering_from(loader)):
        raise UsageError(
            "Call `gather_for_metrics` inside a loop over a loader from `fabric.setup_dataloaders`, which knows how "
            "the samples are divided. For other data use `gather_all_tensors` or `all_gather_object`."
        )
    if (loop := candidates[-1]).is_for_windows:
        raise UsageError(
            "The ranks may have different numbers of micro-batches in a step, so `gather_for_metrics` cannot gather "
            "their rows. Collect them in a list and call `all_gather_object` after the step, or use `step.loss`."
        )
    if not any(each.has_had_filler for each in candidates):
        return loop, None
    given = {id(data), *map(id, columns.values())}
    for each in candidates:
        for batch, step in each.batches:
            if id(batch) in given or any(id(tensor) in given for tensor in find_leaves(batch, Tensor)):
                return loop, each.real_rows(step)
    is_current = all(each.first_gather == 1 and (loops.is_open(each) or each.delivered == 1) for each in candidates)
    if not is_current or len({(each.step.real_shards, each.step.real_rows) for each in candidates}) > 1:
        raise UsageError(
            "A step of this loader had too few samples for all ranks, so some got a filler. Batches are read ahead or "
            "come from several loaders, so `gather_for_metrics` cannot tell whether these rows are the filler's. Pass "
            "a tensor of the batch along with them, or `loader=` if there are several, or use a batch size above one."
        )
    return loop, loop.real_rows(loop.step)


def _is_strings(node: Any) -> bool:
    """`default_collate` makes a tuple of the strings in a field."""
    return type(node) is tuple and len(node) > 0 and all(isinstance(item, str | bytes) for item in node)


def _is_record(data: Any, loops: Sequence[Loop]) -> bool:
    """Whether this is a list of fields, as `default_collate` makes of tuples, and not one of rows."""
    if type(data) is not list or not data:
        return False
    if not all(_is_strings(field) or (isinstance(field, Tensor) and field.ndim > 0) for field in data):
        return False
    is_batch = any(
        loop.first_field() is data[0] or any(batch is data for batch, _ in loop.batches)
        for loop in loops
        if loop.has_default_collate
    )
    is_mixed = len({type(field) is tuple for field in data}) > 1
    sizes = set().union(*(loop.sizes for loop in loops))
    fits_no_batch = None not in sizes and len(data) not in sizes and all(len(field) in sizes for field in data)
    return is_batch or is_mixed or fits_no_batch


def _map_columns(data: Any, function: Callable[[str, Any], Any], is_record: bool) -> Any:
    """Replace each tensor, array, list or tuple of strings by `function(its path as text, it)`."""
    if is_record:
        return list(_map_columns(tuple(data), function, False))

    def visit(path: Path, leaf: Any) -> Any:
        if any(_is_derived(*step) for step in path):
            return leaf
        name = f"data{name_path(path)}"
        if leaf is not None and not isinstance(leaf, Tensor | np.ndarray | list | tuple):
            raise TypeError(
                f"{name} is a {type(leaf).__name__}, which has no rows. Pass a tensor, an array or a list, with one "
                "row for each sample. To average a number over the ranks use `all_reduce`."
            )
        return None if leaf is None else function(name, leaf)

    return map_with_paths(
        data, visit, is_leaf=lambda node: isinstance(node, list) or _is_strings(node), rebuild=_rebuild
    )


def _rebuild(container: Any, keys: Sequence[Any], children: list[Any]) -> Any:
    """Whatever a container has derived from this rank's rows would be stale in a copy that holds every rank's."""
    if isinstance(container, Mapping):
        return dict(zip(keys, children, strict=True))
    if isinstance(container, tuple):
        return with_children(container, keys, children)
    given = {name: child for name, child in zip(keys, children, strict=True) if not _is_derived(container, name)}
    return dataclasses.replace(container, **given)


def _is_derived(container: Any, key: Any) -> bool:
    """Whether this is a field of a dataclass that `__init__` computes itself."""
    return not isinstance(container, Mapping | tuple) and not container.__dataclass_fields__[key].init


def _kind_of(column: Any) -> str:
    return "tensor" if isinstance(column, Tensor) else "array" if isinstance(column, np.ndarray) else "list"


def _real_rows(path: str, column: Any, sizes: set[int | None], real: int | None) -> Any:
    """`sizes` are those of all batches that the rows may be from."""
    if not isinstance(column, list | tuple) and column.ndim == 0:
        raise ValueError(
            f"{path} is a single number, and one row for each sample is needed. For a loss pass `reduction='none'`."
        )
    if None not in sizes and len(column) not in sizes:
        hint = " A list counts as rows, so group several values in a tuple or dict." if isinstance(column, list) else ""
        expected = " or ".join(map(str, sorted(filter(None, sizes), reverse=True)[:3]))
        raise ValueError(f"{path} has {len(column)} rows, but this step's batch has {expected} samples.{hint}")
    return (column.detach() if isinstance(column, Tensor) else column)[:real]


def _join(parts: Sequence[Any], interleaved: bool) -> Any:
    """Rows whose shapes differ between the ranks are joined in a list."""
    first = parts[0]
    # A filler may have any shape, since none of it is left.
    parts = [part for part in parts if len(part)] or [first]
    is_regular = not isinstance(first, list | tuple) and len({tuple(part.shape[1:]) for part in parts}) == 1
    rows: Any
    if is_regular:
        rows = torch.cat(list(parts)) if isinstance(first, Tensor) else np.concatenate(parts)
    else:
        rows = [row for part in parts for row in part]
    if interleaved and len(parts) > 1:
        order = np.argsort(np.concatenate([np.arange(len(part)) for part in parts]), kind="stable")
        rows = rows[order] if is_regular else [rows[index] for index in order]
    return tuple(rows) if isinstance(first, tuple) else rows
