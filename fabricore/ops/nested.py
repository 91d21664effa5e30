"""`all_reduce` and `all_gather` of nested data, under one agreement check."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fabricore.collectives import tensors
from fabricore.collectives.arguments import UNEVEN_GATHER
from fabricore.collectives.calls import SAME_ARGUMENTS, Call, describe
from fabricore.collectives.channel import Channel
from fabricore.collectives.collective import Collective, channel_of
from fabricore.collectives.reductions import objection_to, resolve_op
from fabricore.collectives.spans import allocate
from fabricore.collectives.tensors import spec_of
from fabricore.errors import SerializationError
from fabricore.ops.structure import Rebuild, flatten


def _take_apart(
    channel: Channel, op: str, data: Any, options: list[str], hint: str
) -> tuple[list[Tensor], Rebuild, Call]:
    leaves: list[Tensor] = []
    paths: list[str] = []
    try:
        rebuild = flatten(data, leaves, paths)
    except RecursionError:
        channel.refuse(describe(op), SerializationError("the data is nested too deeply. Flatten it."), described=False)
    except (TypeError, ValueError) as error:
        channel.refuse(describe(op), error, described=False)
    specs = [f"{path}: {spec_of(leaf)}" if path else spec_of(leaf) for path, leaf in zip(paths, leaves, strict=True)]
    return leaves, rebuild, describe(op, ", ".join(specs + options), hint)


def _blank(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    return allocate(shape, dtype) if like.is_cpu else torch.empty(shape, dtype=dtype, device=like.device)


def _working_dtype(leaf: Tensor, op: str) -> torch.dtype:
    if leaf.is_floating_point() or leaf.is_complex():
        return leaf.dtype
    if op == "mean":
        return torch.float32 if leaf.is_mps else torch.float64
    return torch.int64 if op in ("sum", "product") and leaf.element_size() < 8 else leaf.dtype


def _narrowed(total: Tensor, dtype: torch.dtype, op: str) -> Tensor:
    """An integer result goes back to the input's dtype if every value fits. A sum of bools is a count."""
    if total.dtype == dtype or op == "mean" or (dtype is torch.bool and op == "sum"):
        return total
    narrow = total.to(dtype)
    return narrow if torch.equal(narrow.to(total.dtype), total) else total


def all_reduce(collective: Collective, data: Any, reduce_op: Any) -> Any:
    channel, op = channel_of(collective), resolve_op(reduce_op)
    leaves, rebuild, call = _take_apart(channel, "all_reduce", data, [op], SAME_ARGUMENTS)
    jobs = []
    for leaf in leaves:
        source = leaf.detach().to(_working_dtype(leaf, op))
        if (objection := objection_to(op, source.dtype)) is not None:
            channel.refuse(call, objection)
        jobs.append((source, _blank(source.shape, source.dtype, source), op))
    channel.run(call, tensors.all_reduce, jobs)
    return rebuild(_narrowed(job[1], leaf.dtype, op) for job, leaf in zip(jobs, leaves, strict=True))


def all_gather(collective: Collective, data: Any) -> Any:
    channel = channel_of(collective)
    leaves, rebuild, call = _take_apart(channel, "all_gather", data, [], UNEVEN_GATHER)
    stacks = [_blank((channel.size, *leaf.shape), leaf.dtype, leaf) for leaf in leaves]

    def work(channel: Channel) -> None:
        if not leaves:
            channel.agree()
        for stack, leaf in zip(stacks, leaves, strict=True):
            tensors.all_gather(channel, list(stack.unbind()), leaf)

    channel.run(call, work)
    return rebuild(iter(stacks))
