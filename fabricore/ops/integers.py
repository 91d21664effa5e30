"""Keeping sums and products of integers exact, with at most one wait for an accelerator."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fabricore.ops.buckets import Bucket

# Well below 2**63, to leave room for rounding in the float that estimates a result.
SAFE = 2.0**62
# In 64 bits, and with the tests of the results, an element takes up to 40 bytes. So many are reduced in pieces.
MOST_AT_ONCE = 2**20
_PIECE_ON_CPU = 2**16  # Elements. Longer ones leave the cache, and the allocator keeps many times their size.


def is_integer(dtype: torch.dtype) -> bool:
    """Bools count."""
    return not (dtype.is_floating_point or dtype.is_complex)


def widen(source: Tensor, op: str) -> Tensor:
    """Integers in the dtype that `op` is worked out in."""
    if op == "mean":
        return source.to(torch.float32 if source.is_mps else torch.float64)
    return source.to(torch.int64) if op in ("sum", "product") and source.element_size() < 8 else source


def may_wrap(dtype: torch.dtype, op: str) -> bool:
    """Whether reducing this dtype in 64 bits can overflow."""
    return is_integer(dtype) and (op == "product" or (op == "sum" and dtype.itemsize == 8))


def magnitude(source: Tensor) -> Tensor:
    """The largest absolute value in these 64-bit integers, on their device. Reduced like them, it bounds the result."""
    if not source.numel():
        return torch.zeros((), dtype=torch.float32, device=source.device)
    return source.float().abs().amax()


def is_widened(dtype: torch.dtype, op: str) -> bool:
    return op in ("sum", "product", "mean") and is_integer(dtype)


def reduce_in_pieces(bucket: Bucket, source: Tensor, op: str, reduce: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
    """The results of a bucket, from a function that reduces one piece. All ranks see the same, so all widen alike."""
    flat = source.contiguous().view(-1)
    length = _PIECE_ON_CPU if flat.is_cpu else MOST_AT_ONCE
    is_copy = len(bucket.members) > 1 or not source.is_contiguous()
    total = None
    for start in range(0, max(len(flat), 1), length):
        piece = reduce(flat[start : start + length])
        if total is None:
            total = flat if is_copy and piece.dtype is flat.dtype else piece.new_empty(flat.shape)
        elif piece.element_size() > total.element_size():
            total = total.to(piece.dtype)
        total[start : start + length] = piece
    assert total is not None
    pieces = bucket.split(total.view(source.shape))
    # Of several members, those whose values fit keep their dtype.
    is_mixed = len(pieces) > 1 and _goes_back(bucket, total, op)
    return [_narrowed(piece, bucket.dtype) for piece in pieces] if is_mixed else pieces


def has_wrapped(total: Tensor, estimate: Tensor) -> bool:
    return bool(((total.cpu().double() - estimate).abs() > SAFE).any())


def check_and_split(
    buckets: Sequence[Bucket], totals: Sequence[Tensor], bounds: Sequence[Tensor], op: str
) -> tuple[bool, list[Sequence[Tensor]]]:
    """Whether all reduced `bounds` are safe, and each bucket's results, in their own dtype where the values fit."""
    narrow = {
        index: total.to(bucket.dtype)
        for index, (bucket, total) in enumerate(zip(buckets, totals, strict=True))
        if _goes_back(bucket, total, op)
    }
    tests = [(values.to(totals[index].dtype) == totals[index]).all() for index, values in narrow.items()]
    answers = _read_together([*tests, *(bound < SAFE for bound in bounds)])
    pieces = [bucket.split(total) for bucket, total in zip(buckets, totals, strict=True)]
    for (index, values), fits in zip(narrow.items(), answers, strict=False):
        bucket = buckets[index]
        pieces[index] = bucket.split(values) if fits else [_narrowed(piece, bucket.dtype) for piece in pieces[index]]
    return all(answers[len(tests) :]), pieces


def split_unchecked(bucket: Bucket, total: Tensor, op: str) -> Sequence[Tensor]:
    """For floats, and for a group of one, whose results are its inputs and so always fit."""
    return bucket.split(total.to(bucket.dtype) if _goes_back(bucket, total, op) else total)


def _goes_back(bucket: Bucket, total: Tensor, op: str) -> bool:
    """Whether a widened result returns to its own dtype. A mean is a float, and a sum of bools is a count."""
    return total.dtype is not bucket.dtype and op != "mean" and not (bucket.dtype is torch.bool and op == "sum")


def _read_together(flags: Sequence[Tensor]) -> list[bool]:
    """Each read of a value on an accelerator waits for all its queued work, so those are read in one copy."""
    on_device = [flag for flag in flags if not flag.is_cpu]
    values = iter(torch.stack([flag.to(on_device[0].device) for flag in on_device]).cpu() if on_device else ())
    return [bool(flag if flag.is_cpu else next(values)) for flag in flags]


def _narrowed(total: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = total.to(dtype)
    return narrow if torch.equal(narrow.to(total.dtype), total) else total
