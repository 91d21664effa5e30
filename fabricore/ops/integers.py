"""Keeping sums and products of integers exact."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fabricore.ops.buckets import Bucket
from fabricore.serialization.buffers import CPU

# Well below 2**63, to leave room for rounding in the float64 that estimates a result.
SAFE = 2.0**62


def is_integer(dtype: torch.dtype) -> bool:
    """Bools count."""
    return not (dtype.is_floating_point or dtype.is_complex)


def widen(source: Tensor, op: str) -> Tensor:
    """Integers in the dtype that `op` is worked out in."""
    if op == "mean":
        return source.to(torch.float32 if source.is_mps else torch.float64)
    return source.to(torch.int64) if op in ("sum", "product") and source.element_size() < 8 else source


def magnitude(sources: Sequence[Tensor]) -> Tensor:
    """The largest absolute value in these 64-bit integers. Reduced like them, it bounds every result."""
    largest = 0.0
    for source in sources:
        if source.numel():
            low, high = (source if source.dtype is torch.int64 else source.cpu().double()).aminmax()
            largest = max(largest, -float(low), float(high))
    return torch.tensor(largest, dtype=torch.float64, device=CPU)


def has_wrapped(total: Tensor, estimate: Tensor) -> bool:
    return bool(((total.cpu().double() - estimate).abs() > SAFE).any())


def split_narrowed(bucket: Bucket, total: Tensor, op: str) -> Sequence[Tensor]:
    """Each member's result, back in its own dtype if every value fits. A sum of bools is a count."""
    if total.dtype is bucket.dtype or op == "mean" or (bucket.dtype is torch.bool and op == "sum"):
        return bucket.split(total)
    narrow = _narrowed(total, bucket.dtype)
    if narrow is not total:
        return bucket.split(narrow)
    return [_narrowed(piece, bucket.dtype) for piece in bucket.split(total)]


def _narrowed(total: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = total.to(dtype)
    return narrow if torch.equal(narrow.to(total.dtype), total) else total
