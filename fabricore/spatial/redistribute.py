"""Converting between strips and plain tensors, in two pairs of functions that are each other's backward pass.

A plain tensor is one value of which every rank has a copy, and each copy gets the whole gradient. So where a plain
tensor meets strips, its gradient is collected from all of them. Where strips make a plain one, no gradient travels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fabricore.collectives.communicator import Communicator
from fabricore.ops import nested
from fabricore.ops.autograd import Origin, needs_grad
from fabricore.spatial.shard_spec import ShardSpec, plain


def share(op: str, communicator: Communicator, *tensors: Any) -> Sequence[Any]:
    """The same tensors, for use on a strip: their gradients will be summed over the strips. `None`s pass through."""
    wanted = [index for index, tensor in enumerate(tensors) if tensor is not None and needs_grad(tensor)]
    if not wanted or communicator.size == 1:
        return tensors
    shared = dict(
        zip(wanted, _Share.apply(communicator, Origin(f"spatial {op}"), *(tensors[i] for i in wanted)), strict=True)
    )
    return [shared.get(index, tensor) for index, tensor in enumerate(tensors)]


def add_up(op: str, communicator: Communicator, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The sums over the strips."""
    totals: tuple[Tensor, ...] = _AddUp.apply(communicator, Origin(f"spatial {op}"), *tensors)
    return totals


def join(op: str, strip: Tensor, strips: ShardSpec) -> Tensor:
    """The whole tensor, as a new one."""
    whole: Tensor = _Join.apply(strips, Origin(f"spatial {op}"), strip)
    return whole


def cut(op: str, whole: Tensor, strips: ShardSpec) -> Tensor:
    """This rank's strip, as a view that must not be written to."""
    if not needs_grad(whole):
        return whole.narrow(strips.dim, strips.own.start, len(strips.own))
    strip: Tensor = _Cut.apply(strips, Origin(f"spatial {op}"), whole)
    return strip


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, communicator: Communicator, origin: Origin, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.arguments = communicator, origin.backward(communicator)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_AddUp.apply(*ctx.arguments, *map(plain, grads))


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, communicator: Communicator, origin: Origin, *tensors: Tensor) -> tuple[Tensor, ...]:
        totals = tuple(nested.reduce(communicator, origin, tensors, "sum", sync_grads=False))
        ctx.arguments = communicator, origin.backward(communicator)
        return totals

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Share.apply(*ctx.arguments, *grads)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, strips: ShardSpec, origin: Origin, strip: Tensor) -> Tensor:
        pieces, _ = strips.communicator.all_gather_v(origin.call(strips.description(strip)), strip)
        ctx.arguments = strips, origin.backward(strips.communicator)
        return torch.cat(pieces, strips.dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _Cut.apply(*ctx.arguments, grad)


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, strips: ShardSpec, origin: Origin, whole: Tensor) -> Tensor:
        ctx.arguments = strips, origin.backward(strips.communicator)
        return whole.narrow(strips.dim, strips.own.start, len(strips.own))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _Join.apply(*ctx.arguments, plain(grad))
