"""`all_reduce` and `all_gather` of nested data, in one exchange."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabricore._utils.text import spec_of
from fabricore._utils.torch_compat import no_compile
from fabricore._utils.treespec import unflatten
from fabricore.collectives import tensors
from fabricore.collectives.arguments import UNEVEN_GATHER
from fabricore.collectives.collective import Collective, channel_of
from fabricore.collectives.communicator import Communicator
from fabricore.ops import integers, wire
from fabricore.ops.autograd import Origin, Transpose, connect, needs_grad
from fabricore.ops.buckets import Spec, make_buckets
from fabricore.ops.plan import Plan, take_apart
from fabricore.transport.reduce import accumulator_of, objection_to, resolve_op

_ALL_REDUCE, _ALL_GATHER = Origin("all_reduce"), Origin("all_gather")
_Job = tuple[Tensor, Tensor, str]


@no_compile
def all_reduce(collective: Collective, data: Any, reduce_op: Any, sync_grads: bool) -> Any:
    return reduce(channel_of(collective), _ALL_REDUCE, data, resolve_op(reduce_op), sync_grads)


@no_compile
def all_gather(collective: Collective, data: Any, sync_grads: bool) -> Any:
    return _gather(channel_of(collective), _ALL_GATHER, data, sync_grads)


def reduce(communicator: Communicator, origin: Origin, data: Any, op: str, sync_grads: bool) -> Any:
    leaves, plan = take_apart(communicator, origin, data)
    call = origin.call(f"{plan.description}, {op}, sync_grads" if sync_grads else f"{plan.description}, {op}")
    jobs: list[_Job] = []
    counts: list[_Job] = []
    for bucket in plan.buckets:
        source, is_integer = bucket.join(leaves), integers.is_integer(bucket.dtype)
        if is_integer:
            source = integers.widen(source, op)
        if (objection := objection_to(op, source.dtype)) is not None:
            communicator.refuse(call, objection)
        jobs.append((source, wire.blank(source.shape, source.dtype, source), op))
        if is_integer and op in ("sum", "product"):
            counts.append(jobs[-1])

    # What the ranks must learn about each other's data travels with it.
    bound = [integers.magnitude([job[0] for job in counts])] if counts else []
    wishes = [_wishes(leaves, plan)] if sync_grads else []
    riders = [(rider, rider, op) for rider in bound] + [(rider, rider, "sum") for rider in wishes]
    communicator.run(call, tensors.all_reduce, jobs + riders)
    if counts and not bound[0].item() < integers.SAFE:
        _refuse_overflow(communicator, origin, counts)

    pieces = [integers.split_narrowed(bucket, job[1], op) for bucket, job in zip(plan.buckets, jobs, strict=True)]
    results = plan.arrange(leaves, pieces)
    if sync_grads and (wanted := _wanted(wishes[0], plan)):
        if op in ("sum", "mean"):
            _connect(communicator, origin, leaves, results, wanted, partial(reduce, op=op, sync_grads=True))
        else:
            _select_again(communicator, origin, leaves, results, wanted, op)
    return unflatten(data, iter(results))


def _refuse_overflow(communicator: Communicator, origin: Origin, jobs: Sequence[_Job]) -> None:
    """The values are large enough to have wrapped around. Floats tell whether any did."""
    op = jobs[0][2]
    estimates = reduce(communicator, origin, [source.cpu().double() for source, _, _ in jobs], op, sync_grads=False)
    if any(integers.has_wrapped(job[1], estimate) for job, estimate in zip(jobs, estimates, strict=True)):
        raise OverflowError(
            f"The {op} of these integers over the ranks does not fit in 64 bits. Convert them to floats."
        )


def _select_again(
    communicator: Communicator, origin: Origin, leaves: Sequence[Any], results: list[Tensor], wanted: list[int], op: str
) -> None:
    """The gradient of a min, max or product depends on every rank's values, so gather them and let autograd do it."""
    stacks = _gather(communicator, origin, [leaves[position] for position in wanted], sync_grads=True)
    for position, stack in zip(wanted, stacks, strict=True):
        wide = stack.to(accumulator_of(stack.dtype))
        results[position] = {"min": wide.amin, "max": wide.amax, "product": wide.prod}[op](0).to(stack.dtype)


def _gather(communicator: Communicator, origin: Origin, data: Any, sync_grads: bool) -> Any:
    leaves, plan = take_apart(communicator, origin, data)
    call = origin.call(f"{plan.description}, sync_grads" if sync_grads else plan.description, UNEVEN_GATHER)
    sources = [bucket.join(leaves) for bucket in plan.buckets]
    stacks = communicator.run(call, wire.gather_stacks, [*sources, _wishes(leaves, plan)] if sync_grads else sources)
    results = plan.arrange(leaves, [bucket.split_rows(s) for bucket, s in zip(plan.buckets, stacks, strict=False)])
    if sync_grads and (wanted := _wanted(stacks[-1].sum(0), plan)):
        _connect(communicator, origin, leaves, results, wanted, _sum_own_rows)
    return unflatten(data, iter(results))


def _sum_own_rows(communicator: Communicator, origin: Origin, stacks: Sequence[Tensor]) -> list[Tensor]:
    """The transpose of `_gather`: each rank gets the sum over ranks of its own row of each stack."""
    buckets = make_buckets(enumerate(Spec(stack.dtype, stack.shape[1:], stack.device.type) for stack in stacks))
    rows = [[stack[member] for stack in stacks] for member in range(communicator.size)]
    call = origin.call(", ".join(map(spec_of, stacks)))
    totals, is_needed = list(rows[0]), False
    for bucket in buckets:
        pieces = dict(enumerate(map(bucket.join, rows)))
        total, is_needed = communicator.run(call, wire.sum_at_owners, pieces, needs_grad(*stacks))
        assert total is not None
        for position, piece in zip(bucket.members, bucket.split(total), strict=True):
            totals[position] = piece.to(stacks[position].device)
    return connect(communicator, origin, stacks, totals, partial(_gather, sync_grads=True)) if is_needed else totals


def _wishes(leaves: Sequence[Any], plan: Plan) -> Tensor:
    """1 for each leaf that needs a gradient on this rank."""
    flags = [isinstance(leaves[position], Tensor) and needs_grad(leaves[position]) for position in plan.order]
    return torch.from_numpy(np.array(flags, np.int32))


def _wanted(wishes: Tensor, plan: Plan) -> list[int]:
    return [position for position, count in zip(plan.order, wishes.tolist(), strict=True) if count]


def _connect(
    communicator: Communicator,
    origin: Origin,
    leaves: Sequence[Any],
    results: list[Tensor],
    wanted: list[int],
    transpose: Transpose,
) -> None:
    # Where another rank has a tensor that needs a gradient, this one may have a number.
    inputs = [leaves[position] if isinstance(leaves[position], Tensor) else torch.empty(0) for position in wanted]
    outputs = connect(communicator, origin, inputs, [results[position] for position in wanted], transpose)
    for position, output in zip(wanted, outputs, strict=True):
        results[position] = output
