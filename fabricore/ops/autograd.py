"""Putting a finished collective into the autograd graph.

Every differentiable collective is linear, so its backward pass is another collective: its transpose. A transpose
connects its own results in the same way, which gives gradients of any order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabricore.collectives.communicator import Communicator
from fabricore.control.events import COLLECTIVES
from fabricore.control.fingerprint import SAME_ARGUMENTS, Call
from fabricore.serialization.buffers import CPU

ALL_RUN_BACKWARD = (
    "The backward pass of a differentiable collective is a collective too, so every rank's loss must depend on its "
    "result. A rank with no use for the result can add `0 * result.sum()` to its loss."
)


class Origin(NamedTuple):
    """Why a collective runs: because the user called `op`, or in the backward pass of an earlier one."""

    op: str
    # The sequence number of the collective that this is the backward pass of. It is part of the fingerprint, or ranks
    # that ran two similar backward passes in different orders would pair them wrongly.
    forward: int | None = None
    # An empty output of that collective's autograd node. Using it as an input keeps the node in the graph of a second
    # backward pass on a rank whose gradients are constants, which would otherwise skip the collective.
    anchor: Tensor | None = None

    def call(self, arguments: str = "", hint: str = SAME_ARGUMENTS) -> Call:
        if self.forward is None:
            return Call(self.op, arguments, hint)
        return Call(self.op, f"of collective {self.forward}, {arguments}", ALL_RUN_BACKWARD, ALL_RUN_BACKWARD)

    def backward(self, communicator: Communicator) -> "Origin":
        """The origin of the backward pass of the collective that has just run."""
        return Origin(f"{self.op}.backward", communicator.sequence_numbers[COLLECTIVES])


Transpose = Callable[[Communicator, Origin, Sequence[Tensor]], Sequence[Tensor | None]]


def needs_grad(*inputs: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)


def connect(
    communicator: Communicator, origin: Origin, inputs: Sequence[Tensor], outputs: list[Tensor], transpose: Transpose
) -> list[Tensor]:
    """Make the new `outputs` of the communicator's last call a function of `inputs`.

    Call it on every rank if any rank needs a gradient, because that rank needs the others' backward passes.
    """
    if not torch.is_grad_enabled():
        return outputs
    anchor = origin.anchor
    if anchor is None and not needs_grad(*inputs):
        anchor = torch.empty(0, device=CPU, requires_grad=True)
    return list(_Collective.apply(communicator, origin.backward(communicator), transpose, outputs, anchor, *inputs)[1:])


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        communicator: Communicator,
        backward: Origin,
        transpose: Transpose,
        outputs: list[Tensor],
        *_: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.communicator, ctx.origin, ctx.transpose = communicator, backward, transpose
        anchor = torch.empty(0, device=CPU)
        ctx.save_for_backward(anchor)
        return anchor, *outputs

    @staticmethod
    def backward(ctx: Any, _: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        origin = ctx.origin._replace(anchor=ctx.saved_tensors[0]) if torch.is_grad_enabled() else ctx.origin
        # An index into the result, as an embedding makes, can give a sparse gradient.
        dense = [grad.to_dense() if grad.is_sparse else grad for grad in grads]
        return None, None, None, None, None, *ctx.transpose(ctx.communicator, origin, dense)
