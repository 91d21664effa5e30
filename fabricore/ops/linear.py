"""The differentiable collectives on checked arguments, in pairs that are each other's transpose.

Each takes and returns a list of tensors, so that it can be handed to `connect` as a backward pass. Each also learns,
through the communicator's `flag`, whether any rank needs a gradient, because then every rank must join the graph.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fabricore._utils.text import spec_of
from fabricore.collectives.communicator import Communicator
from fabricore.ops import nested
from fabricore.ops.autograd import Origin, connect, needs_grad
from fabricore.serialization.buffers import allocate_on

_USUAL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
SAME_DEVICE_TYPE = "Shapes and dtypes may differ between ranks, but every rank's tensor must be on one type of device."


def all_reduce(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor]) -> list[Tensor]:
    (tensor,) = inputs
    if not tensor.is_cpu or tensor.nbytes <= communicator.inline_limit or tensor.dtype not in _USUAL_DTYPES:
        return [nested.reduce(communicator, origin, tensor, "sum", sync_grads=True)]
    # Beside a large tensor, `nested.reduce` would take two more rounds to learn who needs a gradient.
    total = allocate_on(tensor, tensor.shape, tensor.dtype)
    call = origin.call(spec_of(tensor))
    is_needed = communicator.all_reduce(call, tensor.detach(), "sum", out=total, flag=needs_grad(tensor))
    return connect(communicator, origin, inputs, [total], all_reduce) if is_needed else [total]


def all_gather(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor]) -> list[Tensor]:
    (tensor,) = inputs
    call = origin.call(tensor.device.type, SAME_DEVICE_TYPE)
    pieces, is_needed = communicator.all_gather_v(call, tensor, flag=needs_grad(tensor))
    pieces[communicator.group_rank] = tensor.detach().clone()
    return connect(communicator, origin, inputs, pieces, reduce_scatter) if is_needed else pieces


def reduce_scatter(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor]) -> list[Tensor]:
    call = origin.call(f"[{', '.join(map(spec_of, inputs))}]")
    total, is_needed = communicator.reduce_scatter(call, dict(enumerate(inputs)), "sum", flag=needs_grad(*inputs))
    assert total is not None
    return connect(communicator, origin, inputs, [total], all_gather) if is_needed else [total]


def broadcast(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor], root: int) -> list[Tensor]:
    (tensor,) = inputs
    call = origin.call(f"{spec_of(tensor)}, src={communicator.ranks[root]}")
    copy = allocate_on(tensor, tensor.shape, tensor.dtype)
    if communicator.group_rank == root:
        copy.copy_(tensor.detach())
    is_needed = communicator.broadcast(call, copy, root, flag=needs_grad(tensor))
    return connect(communicator, origin, inputs, [copy], partial(_sum_at_root, root=root)) if is_needed else [copy]


def _sum_at_root(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor], root: int) -> list[Tensor]:
    """The transpose of `broadcast`. The other ranks get zeros."""
    (tensor,) = inputs
    call = origin.call(f"{spec_of(tensor)}, dst={communicator.ranks[root]}")
    total, is_needed = communicator.reduce_scatter(call, {root: tensor}, "sum", flag=needs_grad(tensor))
    outputs = [torch.zeros_like(tensor) if total is None else total]
    return connect(communicator, origin, inputs, outputs, partial(broadcast, root=root)) if is_needed else outputs


def all_to_all(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor]) -> list[Tensor]:
    me = communicator.group_rank
    call = origin.call(", ".join(sorted({piece.device.type for piece in inputs})), SAME_DEVICE_TYPE)
    # Receivers must first learn the shapes. One for each member may exceed the inline limit, so they go as an object.
    specs = [(tuple(piece.shape), piece.dtype) for piece in inputs]
    by_sender = communicator.all_gather_object(call, (specs, needs_grad(*inputs)))
    outputs = [allocate_on(inputs[me], *their_specs[me]) for their_specs, _ in by_sender]
    communicator.all_to_all_v(call, dict(enumerate(inputs)), dict(enumerate(outputs)))
    is_needed = any(their_flag for _, their_flag in by_sender)
    return connect(communicator, origin, inputs, outputs, all_to_all) if is_needed else outputs
