"""Keeping sums and products of integers exact, with at most one wait for an accelerator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fabricore.ops.buckets import Bucket

# Well below 2**63, to leave room for rounding in the float that estimates a result.
SAFE = 2.0**62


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
