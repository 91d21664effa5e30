"""`all_reduce` and `all_gather` of nested data, in one exchange."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabricore._utils.text import name_tensor, spec_of
from fabricore._utils.treespec import unflatten
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import UNEVEN_GATHER, Call
from fabricore.ops import integers
from fabricore.ops.autograd import Origin, Transpose, connect, needs_grad
from fabricore.ops.buckets import Bucket, Spec, make_buckets
from fabricore.ops.plan import Plan, flatten_and_plan
from fabricore.serialization.buffers import allocate_on, is_plain_raw
from fabricore.transport.reduce import accumulator_of, op_error, resolve_op

_ALL_REDUCE, _ALL_GATHER = Origin("all_reduce"), Origin("all_gather")
_SMALL_BYTES = 2**15  # Above this, reducing into a new tensor is faster than copying first.
# A source, a target and an op.
_Reduction = tuple[Tensor, Tensor, str]


def all_reduce(communicator: Communicator, data: Any, reduce_op: Any, sync_grads: bool) -> Any:
    is_bare = not sync_grads and type(reduce_op) is str and is_plain_raw(data)
    if is_bare and (known := _bare_float_reduction(reduce_op, data.dtype, data.shape)):
        result = data.detach().clone() if data.requires_grad else data.clone()
        communicator.all_reduce_raw(known[0], result, known[1])
        return result
    return reduce(communicator, _ALL_REDUCE, data, resolve_op(reduce_op), sync_grads)


@lru_cache(maxsize=1024)
def _bare_float_reduction(op: str, dtype: torch.dtype, shape: torch.Size) -> tuple[Call, str] | None:
    """For one small CPU tensor of floats, which needs no plan: the call that `reduce` would make, and the op."""
    op = resolve_op(op)
    is_simple = dtype.is_floating_point and not op_error(op, dtype) and shape.numel() * dtype.itemsize <= _SMALL_BYTES
    return (_ALL_REDUCE.call(f"{name_tensor(dtype, shape, 'cpu')}, {op}"), op) if is_simple else None


def all_gather(communicator: Communicator, data: Any, sync_grads: bool) -> Any:
    return _gather(communicator, _ALL_GATHER, data, sync_grads)


def reduce(communicator: Communicator, origin: Origin, data: Any, op: str, sync_grads: bool) -> Any:
    leaves, plan = flatten_and_plan(communicator, origin, data)
    call = origin.call(f"{plan.description}, {op}, sync_grads" if sync_grads else f"{plan.description}, {op}")
    reductions: list[_Reduction] = []
    at_risk: list[_Reduction] = []
    has_integers = False
    buckets, in_pieces = _at_once_and_in_pieces(plan, op)
    for bucket in buckets:
        source = bucket.join(leaves)
        if integers.is_integer(bucket.dtype):
            source, has_integers = integers.widen(source, op), True
        communicator.check_op(call, op, source.dtype)
        reductions.append((source, allocate_on(source, source.shape, source.dtype), op))
        if has_integers and communicator.size > 1 and integers.may_wrap(bucket.dtype, op):
            at_risk.append(reductions[-1])

    # More values are piggybacked on the same call: bounds on the integers, and which leaves need gradients.
    bounds = [integers.magnitude(source) for source, _, _ in at_risk]
    masks = [_requires_grad_mask(leaves, plan)] if sync_grads else []
    piggybacked = [(bound, bound, op) for bound in bounds] + [(mask, mask, "sum") for mask in masks]
    communicator.all_reduce_coalesced(call, reductions + piggybacked)

    totals = [total for _, total, _ in reductions]
    if has_integers and communicator.size > 1:
        is_safe, pieces = integers.check_and_split(buckets, totals, bounds, op)
        if not is_safe:
            _check_overflow(communicator, origin, at_risk)
    else:
        pieces = [integers.split_unchecked(bucket, total, op) for bucket, total in zip(buckets, totals, strict=True)]
    for index, bucket in in_pieces:
        reduce_piece = partial(reduce, communicator, origin, op=op, sync_grads=False)
        pieces.insert(index, integers.reduce_in_pieces(bucket, bucket.join(leaves), op, reduce_piece))
    results = plan.arrange(leaves, pieces)
    if sync_grads and (wanted := _positions_needing_grad(masks[0], plan)):
        if op in ("sum", "mean"):
            _connect(communicator, origin, leaves, results, wanted, partial(reduce, op=op, sync_grads=True))
        else:
            _reduce_with_autograd(communicator, origin, leaves, results, wanted, op)
    return unflatten(data, iter(results))


def _at_once_and_in_pieces(plan: Plan, op: str) -> tuple[Sequence[Bucket], Sequence[tuple[int, Bucket]]]:
    """Many integers would take several times their memory if all were widened together. They come with their index."""
    if plan.length > integers.MOST_AT_ONCE:
        widened = {index: b for index, b in enumerate(plan.buckets) if integers.is_widened(b.dtype, op)}
        if sum(bucket.length for bucket in widened.values()) > integers.MOST_AT_ONCE:
            return [bucket for index, bucket in enumerate(plan.buckets) if index not in widened], list(widened.items())
    return plan.buckets, ()


def _check_overflow(communicator: Communicator, origin: Origin, reductions: Sequence[_Reduction]) -> None:
    """The values are large enough to have wrapped around. Floats tell whether any did."""
    op = reductions[0][2]
    estimates = reduce(
        communicator, origin, [source.cpu().double() for source, _, _ in reductions], op, sync_grads=False
    )
    if any(
        integers.has_wrapped(total, estimate) for (_, total, _), estimate in zip(reductions, estimates, strict=True)
    ):
        raise OverflowError(
            f"The {op} of these integers over the ranks does not fit in 64 bits. Convert them to floats."
        )


def _reduce_with_autograd(
    communicator: Communicator, origin: Origin, leaves: Sequence[Any], results: list[Tensor], wanted: list[int], op: str
) -> None:
    """The gradient of a min, max or product depends on every rank's values, so gather them and let autograd do it."""
    stacks = _gather(communicator, origin, [leaves[position] for position in wanted], sync_grads=True)
    for position, stack in zip(wanted, stacks, strict=True):
        wide = stack.to(accumulator_of(stack.dtype))
        results[position] = {"min": wide.amin, "max": wide.amax, "product": wide.prod}[op](0).to(stack.dtype)


def _gather(communicator: Communicator, origin: Origin, data: Any, sync_grads: bool) -> Any:
    leaves, plan = flatten_and_plan(communicator, origin, data)
    call = origin.call(f"{plan.description}, sync_grads" if sync_grads else plan.description, UNEVEN_GATHER)
    sources = [bucket.join(leaves) for bucket in plan.buckets]
    piggybacked = [_requires_grad_mask(leaves, plan)] if sync_grads else []
    stacks = communicator.all_gather_stacked(call, sources + piggybacked)
    results = plan.arrange(leaves, [bucket.split_rows(s) for bucket, s in zip(plan.buckets, stacks, strict=False)])
    if sync_grads and (wanted := _positions_needing_grad(stacks[-1].sum(0), plan)):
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
        total, is_needed = communicator.reduce_scatter(call, pieces, "sum", flag=needs_grad(*stacks))
        assert total is not None
        for position, piece in zip(bucket.members, bucket.split(total), strict=True):
            totals[position] = piece.to(stacks[position].device)
    return connect(communicator, origin, stacks, totals, partial(_gather, sync_grads=True)) if is_needed else totals


def _requires_grad_mask(leaves: Sequence[Any], plan: Plan) -> Tensor:
    """1 for each leaf that needs a gradient on this rank."""
    flags = [isinstance(leaves[position], Tensor) and needs_grad(leaves[position]) for position in plan.order]
    return torch.from_numpy(np.array(flags, np.int32))


def _positions_needing_grad(summed_mask: Tensor, plan: Plan) -> list[int]:
    """The leaves that need a gradient on any rank."""
    return [position for position, count in zip(plan.order, summed_mask.tolist(), strict=True) if count]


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
