"""What `all_reduce` and `all_gather` accept, and the plan that all ranks derive from it."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fabricore._utils.text import name_tensor
from fabricore._utils.treespec import flatten, outline
from fabricore.collectives.communicator import Communicator
from fabricore.errors import SerializationError
from fabricore.ops.autograd import Origin
from fabricore.ops.buckets import Bucket, Spec, make_buckets
from fabricore.serialization.buffers import tensor_error

_NUMBERS = {
    kind: Spec(dtype, (), "cpu")
    for kind, dtype in {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}.items()
}
_USE_OBJECTS = "Use `all_gather_object` for it."
_STRIDED = torch.strided


class _BadLeaf(NamedTuple):
    """Stands in the treespec for a leaf that cannot be sent, so that the error can name its path."""

    reason: str
    is_too_large: bool = False


class Plan(NamedTuple):
    """How data of one treespec is sent. Ranks whose descriptions are equal have the same buckets."""

    description: str
    buckets: list[Bucket]
    # The leaves' positions in the order that all ranks share.
    order: list[int]
    all_on_cpu: bool
    # How many elements all leaves have together.
    length: int

    def arrange(self, leaves: Sequence[Any], pieces: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        """Put each bucket's pieces where its members are, and on their devices."""
        results: list[Any] = [None] * len(leaves)
        for bucket, theirs in zip(self.buckets, pieces, strict=True):
            for member, piece in zip(bucket.members, theirs, strict=True):
                results[member] = piece
        if self.all_on_cpu:
            return results
        return [
            new.to(old.device) if isinstance(old, Tensor) else new for new, old in zip(results, leaves, strict=True)
        ]


def flatten_and_plan(communicator: Communicator, origin: Origin, data: Any) -> tuple[list[Any], Plan]:
    """The leaves of `data` and the plan for them. If a leaf cannot be sent, every rank raises."""
    leaves: list[Any] = []
    try:
        return leaves, _plan(flatten(data, leaves, _leaf_spec))
    except RecursionError:
        error: Exception = SerializationError("the data is nested too deeply, or contains itself. Flatten it.")
    except (TypeError, ValueError) as cause:
        error = cause
    communicator.fail(origin.op, error)


def _leaf_spec(leaf: Any) -> Hashable:
    kind = type(leaf)
    if kind is Tensor and leaf.is_cpu and leaf.layout is _STRIDED and not leaf.is_nested and not leaf.is_quantized:
        return leaf.dtype, leaf.shape, "cpu"
    if kind is float:
        return _NUMBERS[float]
    if isinstance(leaf, Tensor):
        if (error := tensor_error(leaf)) is not None:
            return _BadLeaf(f"is no good: {error}")
        return leaf.dtype, leaf.shape, leaf.device.type
    if isinstance(leaf, np.ndarray | np.generic):
        dtype = getattr(torch, leaf.dtype.name, None) if leaf.dtype.kind in "biufc" else None
        if dtype is None or isinstance(leaf, np.ma.MaskedArray):
            return _BadLeaf(f"is a NumPy {kind.__name__} of {leaf.dtype}, which no tensor holds. {_USE_OBJECTS}")
        return dtype, leaf.shape, "cpu"
    if isinstance(leaf, int) and not -(2**63) <= leaf < 2**63:
        return _BadLeaf(f"does not fit in 64 bits. {_USE_OBJECTS}", is_too_large=True)
    for number, spec in _NUMBERS.items():
        if isinstance(leaf, number):
            return spec
    return _BadLeaf(f"is a {kind.__name__}, not a tensor, array or number. {_USE_OBJECTS}")


@functools.lru_cache(maxsize=256)
def _plan(treespec: Hashable) -> Plan:
    leaves, containers = outline(treespec)
    specs, texts = {}, []
    for position, path, leaf in leaves:
        if isinstance(leaf, _BadLeaf):
            raise (ValueError if leaf.is_too_large else TypeError)(f"data{path} {leaf.reason}")
        spec = specs[position] = Spec(*leaf)
        texts.append(f"{path}: {name_tensor(*spec)}" if path else name_tensor(*spec))
    return Plan(
        " in ".join(filter(None, [", ".join(texts), ", ".join(containers)])),
        make_buckets(specs.items()),
        list(specs),
        all(spec.place == "cpu" for spec in specs.values()),
        sum(math.prod(spec.shape) for spec in specs.values()),
    )
