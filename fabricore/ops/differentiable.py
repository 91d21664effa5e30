"""Collectives that gradients flow through.

Each rank runs `backward` on its own loss, and its input gets the gradient of the sum of all ranks' losses. DDP then
averages over ranks, so training equals one process that minimises the mean of the ranks' losses.
"""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from fabricore.collectives.communicator import Communicator
from fabricore.collectives.groups import Group, checked_communicator, guarded_by_group
from fabricore.ops import linear
from fabricore.ops.autograd import Origin


@guarded_by_group
def differentiable_all_reduce(input: Tensor, group: Group = None) -> Tensor:
    """The sum over ranks. The backward pass sums the incoming gradients over ranks."""
    origin = Origin("differentiable_all_reduce")
    communicator = checked_communicator(origin.op, group, input)
    return input if communicator.size == 1 else linear.all_reduce(communicator, origin, [input])[0]


@guarded_by_group
def differentiable_all_gather(input: Tensor, group: Group = None) -> list[Tensor]:
    """Every rank's tensor, by rank. Shapes may differ.

    The backward pass gives each rank the sum over ranks of the gradients for its own piece.
    """
    origin = Origin("differentiable_all_gather")
    communicator = checked_communicator(origin.op, group, input)
    return [input] if communicator.size == 1 else linear.all_gather(communicator, origin, [input])


@guarded_by_group
def differentiable_broadcast(input: Tensor, src: int | None = None, group: Group = None) -> Tensor:
    """A copy of the `input` of `src`, a global rank that defaults to the group's first member.

    The others pass a tensor of the same shape and dtype. The backward pass gives `src` the sum of all gradients, and
    the others zeros.
    """
    origin = Origin("differentiable_broadcast")
    communicator = checked_communicator(origin.op, group, input)
    root = communicator.group_rank_of(src, "src")
    return input if communicator.size == 1 else linear.broadcast(communicator, origin, [input], root)[0]


@guarded_by_group
def differentiable_reduce_scatter(input: Tensor | Sequence[Tensor], group: Group = None) -> Tensor:
    """The sum over ranks of the pieces for this rank. The backward pass is a gather.

    `input` is a list with a piece for each rank, or a tensor that divides evenly along dimension 0.
    """
    origin = Origin("differentiable_reduce_scatter")
    communicator = checked_communicator(origin.op, group)
    pieces = _pieces(communicator, origin.op, input)
    for piece in pieces:
        communicator.check_op(origin.op, "sum", piece.dtype)
    return pieces[0] if communicator.size == 1 else linear.reduce_scatter(communicator, origin, pieces)[0]


@overload
def differentiable_all_to_all(input: Tensor, group: Group = None) -> Tensor: ...


@overload
def differentiable_all_to_all(input: Sequence[Tensor], group: Group = None) -> list[Tensor]: ...


@guarded_by_group
def differentiable_all_to_all(input: Tensor | Sequence[Tensor], group: Group = None) -> Tensor | list[Tensor]:
    """Send the i-th piece to the i-th rank, and return what the ranks sent to this one. Gradients go back the same way.

    A list of pieces of any shapes gives a list. A tensor is divided evenly along dimension 0 and gives a tensor.
    """
    origin = Origin("differentiable_all_to_all")
    communicator = checked_communicator(origin.op, group)
    pieces = _pieces(communicator, origin.op, input)
    if communicator.size == 1:
        return input if isinstance(input, Tensor) else pieces
    received = linear.all_to_all(communicator, origin, pieces)
    return torch.cat(received) if isinstance(input, Tensor) else received


def _pieces(communicator: Communicator, op: str, input: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if isinstance(input, Tensor):
        if input.ndim == 0 or len(input) % communicator.size:
            problem = (
                f"a tensor of shape {tuple(input.shape)} does not divide into {communicator.size} equal pieces along "
                "dimension 0. Pass a list with a piece for each rank."
            )
            communicator.fail(op, ValueError(problem))
        input = (
            [input] if communicator.size == 1 else input.split([len(input) // communicator.size] * communicator.size)
        )
    communicator.check_tensor_list(op, "input", input)
    return list(input)
