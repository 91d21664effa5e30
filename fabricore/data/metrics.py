"""Gathering each step's rows from all ranks, each sample once and in the loader's order."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabricore._utils.stack import warn_once_for_job
from fabricore.collectives import Collective, objects
from fabricore.collectives.collective import channel_of
from fabricore.control.fingerprint import describe
from fabricore.data.loader import FabricDataLoader, Loop, open_loops
from fabricore.data.resume import MapEpochIterator
from fabricore.data.sampler import Step
from fabricore.errors import SerializationError, UsageError

_UNEVEN = (
    "Every rank must call `gather_for_metrics` in every step. If the ranks have uneven data, iterate over "
    "`fabric.lockstep(loader)`."
)
_SAME_KEYS = "Every rank must pass the same keys and kinds of values."


def gather_for_metrics(collective: Collective, data: Any, loader: Any) -> Any:
    communicator = channel_of(collective)
    columns: dict[str, Any] = {}
    try:
        loop = _current_loop(loader)
        step = loop.step
        _map_columns(data, "data", lambda path, column: columns.setdefault(path, _real_rows(path, column, step)))
    except RecursionError:
        problem = SerializationError("the data is nested too deeply. Flatten it.")
        communicator.refuse(describe("gather_for_metrics", order_hint=_UNEVEN), problem, described=False)
    except (TypeError, ValueError) as error:
        communicator.refuse(describe("gather_for_metrics", order_hint=_UNEVEN), error, described=False)
    kinds = ", ".join(f"{path}: {_kind_of(columns[path])}" for path in sorted(columns))
    call = describe("gather_for_metrics", kinds, _SAME_KEYS, _UNEVEN)
    shares: dict[int, dict[str, Any]] = {}
    for share, its_columns in objects.all_gather(communicator, call, (step.share, columns)):
        # Ranks that split one model have the same samples.
        shares.setdefault(share, its_columns)
    feed = loop.loader._feed
    if loop.position.batches == 1 and isinstance(feed, MapEpochIterator) and feed.ordering.hides_padding:
        warn_once_for_job(
            communicator.rank,
            "This loader's own DistributedSampler repeats samples in places that `gather_for_metrics` cannot know, so "
            "they are counted twice. Use a sampler that does not divide, and leave that to `setup_dataloaders`.",
        )
    parts = [shares[share] for share in sorted(shares)]
    return _map_columns(data, "data", lambda path, _: _join(path, [part[path] for part in parts], step.interleaved))


def _current_loop(loader: Any) -> Loop:
    if loader is not None and not isinstance(loader, FabricDataLoader):
        raise TypeError(f"loader must be a result of `fabric.setup_dataloaders`, not {type(loader).__name__}.")
    loops = [loop for loop in open_loops() if loader is None or loop.loader is loader]
    if not loops:
        raise UsageError(
            "Call `gather_for_metrics` inside a loop over a loader from `fabric.setup_dataloaders`, which knows what "
            "is padding. For other data use `gather_all_tensors` or `all_gather_object`."
        )
    return loops[-1]


def _map_columns(data: Any, path: str, function: Callable[[str, Any], Any]) -> Any:
    if data is None:
        return None
    if isinstance(data, Tensor | np.ndarray | list):
        return function(path, data)
    if isinstance(data, Mapping):
        return {key: _map_columns(value, f"{path}[{key!r}]", function) for key, value in data.items()}
    if isinstance(data, tuple):
        items = [_map_columns(item, f"{path}[{index}]", function) for index, item in enumerate(data)]
        return getattr(type(data), "_make", type(data))(items)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = [field.name for field in dataclasses.fields(data) if field.init]
        return dataclasses.replace(data, **{n: _map_columns(getattr(data, n), f"{path}.{n}", function) for n in names})
    raise TypeError(
        f"{path} is a {type(data).__name__}, which has no rows. Pass a tensor, an array or a list, with one row for "
        "each sample. To average a number over the ranks use `all_reduce`."
    )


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
