"""Gathering each step's rows from all ranks, each sample once and in the loader's order."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabricore._utils.tree import Path, map_with_paths, name_path, with_children
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.data.loader import FabricDataLoader
from fabricore.data.loops import Loop, OpenLoops
from fabricore.data.map_style import MapDriver
from fabricore.data.sampler import Step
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
    try:
        if loader is not None and not isinstance(loader, FabricDataLoader):
            raise TypeError(f"loader must be a result of `fabric.setup_dataloaders`, not {type(loader).__name__}.")
        _map_columns(data, columns.setdefault)
        # A rank without rows may have come to the end of its loop.
        if columns:
            loop = _current_loop(loops, loader)
            columns = {path: _real_rows(path, column, loop.step) for path, column in columns.items()}
    except RecursionError:
        communicator.fail(_GATHER, SerializationError("the data is nested too deeply. Flatten it."))
    except (TypeError, ValueError) as error:
        communicator.fail(_GATHER, error)
    by_rank = communicator.all_gather_object(_GATHER, loop and (loop.step.shard, loop.step.interleaved, columns))
    given = [part for part in by_rank if part is not None]
    if not given:
        return data
    if len({_kinds_of(part[2]) for part in given}) > 1:
        # This raises the error that shows each rank's description and line.
        communicator.barrier(Call("gather_for_metrics", _kinds_of(columns or given[0][2]), _SAME_KEYS, _UNEVEN))
    if loop is not None:
        _warn_of_hidden_padding(loop)
    # Ranks that split one model have the same samples.
    shards = {shard: its_columns for shard, _, its_columns in reversed(given)}
    parts, interleaved = [shards[shard] for shard in sorted(shards)], all(part[1] for part in given)
    joined = {path: _join(path, [part[path] for part in parts], interleaved) for path in sorted(parts[0])}
    result = _map_columns(data, lambda path, _: joined[path])
    if len(given) == len(by_rank):
        return result
    # Ranks without rows do not know the containers that the rows belong in.
    root = next(rank for rank, part in enumerate(by_rank) if part is not None)
    shared = communicator.broadcast_object(_GATHER, result if communicator.group_rank == root else None, root)
    return result if columns else shared


def _kinds_of(columns: Mapping[str, Any]) -> str:
    return ", ".join(f"{path}: {_kind_of(columns[path])}" for path in sorted(columns))


def _warn_of_hidden_padding(loop: Loop) -> None:
    driver = loop.loader._feed
    if loop.position.batches == 1 and isinstance(driver, MapDriver) and driver.sampler.hides_padding:
        driver.warn(
            "This loader's own sampler repeats samples in places that `gather_for_metrics` cannot know, so they are "
            "counted twice. Use a sampler that does not divide, and leave that to `setup_dataloaders`."
        )


def _current_loop(loops: OpenLoops, loader: Any) -> Loop:
    loop = (loops if loader is None else loader._loops).innermost(loader)
    if loop is None:
        raise UsageError(
            "Call `gather_for_metrics` inside a loop over a loader from `fabric.setup_dataloaders`, which knows what "
            "is padding. For other data use `gather_all_tensors` or `all_gather_object`."
        )
    return loop


def _map_columns(data: Any, function: Callable[[str, Any], Any]) -> Any:
    """Replace each tensor, array or list by `function(its path as text, it)`."""

    def visit(path: Path, leaf: Any) -> Any:
        if any(_is_derived(*step) for step in path):
            return leaf
        name = f"data{name_path(path)}"
        if leaf is not None and not isinstance(leaf, Tensor | np.ndarray | list):
            raise TypeError(
                f"{name} is a {type(leaf).__name__}, which has no rows. Pass a tensor, an array or a list, with one "
                "row for each sample. To average a number over the ranks use `all_reduce`."
            )
        return None if leaf is None else function(name, leaf)

    return map_with_paths(data, visit, is_leaf=lambda node: isinstance(node, list), rebuild=_rebuild)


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
    return "list" if isinstance(column, list) else "tensor" if isinstance(column, Tensor) else "array"


def _real_rows(path: str, column: Any, step: Step) -> Any:
    if not isinstance(column, list) and column.ndim == 0:
        raise ValueError(
            f"{path} is a single number, and one row for each sample is needed. For a loss pass `reduction='none'`."
        )
    if step.rows is not None and len(column) != step.rows:
        hint = " A list counts as rows, so group several values in a tuple or dict." if isinstance(column, list) else ""
        raise ValueError(f"{path} has {len(column)} rows, but this step's batch has {step.rows} samples.{hint}")
    return (column.detach() if isinstance(column, Tensor) else column)[: step.real]


def _join(path: str, parts: Sequence[Any], interleaved: bool) -> Any:
    first = parts[0]
    if isinstance(first, list):
        rows: Any = [row for part in parts for row in part]
    else:
        # Padding may have any shape, since none of it is left.
        parts = [part for part in parts if len(part)] or [first]
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            raise ValueError(
                f"The rows of {path} have different shapes on different ranks: {sorted(shapes)}. Pad them alike, or "
                "pass `list(tensor)` to get a list of rows."
            )
        rows = torch.cat(list(parts)) if isinstance(first, Tensor) else np.concatenate(parts)
    if not interleaved or len(parts) == 1:
        return rows
    order = np.argsort(np.concatenate([np.arange(len(part)) for part in parts]), kind="stable")
    return [rows[index] for index in order] if isinstance(first, list) else rows[order]
