"""How a tensor is cut, and helpers for one rank's strip as a plain tensor."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.text import name_tensor
from fabricore.collectives.collective import Collective
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.groups import resolve_communicator
from fabricore.spatial.geometry import Bounds, divide, overlap


class ShardSpec(NamedTuple):
    """How a tensor is cut into strips along one dimension, one for each member of `collective`."""

    collective: Collective
    # Never negative.
    dim: int
    # By group rank. Together they cover the axis, in order.
    bounds: Bounds

    @property
    def communicator(self) -> Communicator:
        return resolve_communicator(self.collective)

    @property
    def own(self) -> range:
        return self.bounds[self.collective.rank]

    @property
    def length(self) -> int:
        return self.bounds[-1].stop

    def resized(self, length: int) -> "ShardSpec":
        """Even strips. They depend only on the length, so that tensors of equal size line up without moving."""
        return self._replace(bounds=divide(length, len(self.bounds)))

    def whole_shape(self, strip: Tensor) -> torch.Size:
        return torch.Size(with_length(strip.shape, self.dim, self.length))

    def description(self, strip: Tensor) -> str:
        """For the `Call` of a collective on this tensor. It is the same on every rank that is in step."""
        whole = name_tensor(strip.dtype, self.whole_shape(strip), strip.device.type)
        return f"{whole} cut along dimension {self.dim} into {list(map(len, self.bounds))}"


def with_length(shape: Iterable[int], dim: int, length: int) -> list[int]:
    sizes = list(shape)
    sizes[dim] = length
    return sizes


def plain(grad: Tensor) -> Tensor:
    """A gradient that a user's autograd function returned arrives as the `SpatialTensor` it was."""
    return grad if type(grad) is Tensor else torch_compat.call_on_plain_tensors(Tensor.as_subclass, grad, Tensor)


def blank_like(strip: Tensor, dim: int, length: int) -> Tensor:
    """An empty tensor of another length, in the same memory format."""
    layout = torch.contiguous_format
    if strip.ndim in (4, 5) and strip.stride(1) == 1 and strip.size(1) > 1:
        layout = torch.channels_last if strip.ndim == 4 else torch.channels_last_3d
    shape = with_length(strip.shape, dim, length)
    return torch.empty(shape, dtype=strip.dtype, device=strip.device, memory_format=layout)


def assemble(pieces: Iterable[tuple[range, Tensor]], span: range, dim: int) -> Tensor:
    """A new tensor for `span`, from `(range, tensor)` pieces that follow each other without gaps. The rest is zero."""
    pieces = list(pieces)
    result = blank_like(max(pieces, key=lambda piece: len(piece[0]))[1], dim, len(span))
    covered = []
    for held, tensor in pieces:
        part = overlap(held, span)
        source, target = (part.start - held.start, part.start - span.start) if part else (0, 0)
        # An empty copy still makes an edge in the graph, which must be alike on every rank.
        result.narrow(dim, target, len(part)).copy_(tensor.narrow(dim, source, len(part)))
        covered += [target, target + len(part)] if part else []
    first, last = min(covered, default=0), max(covered, default=0)
    result.narrow(dim, 0, first).zero_()
    result.narrow(dim, last, len(span) - last).zero_()
    return result


def crop(tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Part of a fresh result, as a tensor of its own. A view would keep the rest alive."""
    return tensor if length == tensor.size(dim) else tensor.narrow(dim, start, length).clone()


def never_empty(strip: Tensor, dim: int) -> Tensor:
    """An empty strip gets one position of zeros, since many layers refuse it. Crop the result to nothing again.

    Skipping the layer instead would give this rank another graph, and then other collectives in the backward pass.
    """
    return strip if strip.size(dim) else assemble([(range(0), strip)], range(1), dim)


def on_strip(strip: Tensor, dim: int, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply what treats each position along `dim` on its own, to an empty strip too."""
    return compute(strip) if strip.size(dim) else crop(compute(never_empty(strip, dim)), dim, 0, 0)
