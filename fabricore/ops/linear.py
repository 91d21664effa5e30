"""The differentiable collectives on checked arguments, in pairs that are each other's transpose.

Each takes and returns a list of tensors, so that it can be handed to `connect` as a backward pass.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fabricore._utils.text import spec_of
from fabricore.collectives import objects, tensors
from fabricore.collectives.communicator import Communicator
from fabricore.ops import nested, wire
from fabricore.ops.autograd import Origin, connect, needs_grad

_USUAL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
SAME_DEVICE_TYPE = "Shapes and dtypes may differ between ranks, but every rank's tensor must be on one type of device."


def all_reduce(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor]) -> list[Tensor]:
    (tensor,) = inputs
    if not tensor.is_cpu or tensor.nbytes <= communicator.inline_limit or tensor.dtype not in _USUAL_DTYPES:
        return [nested.reduce(communicator, origin, tensor, "sum", sync_grads=True)]
    # Beside a large tensor, the general way takes two more rounds to learn who needs a gradient.
    total, is_needed = communicator.run(origin.call(spec_of(tensor)), wire.sum_large, tensor, needs_grad(tensor))
    return connect(communicator, origin, inputs, [total], all_reduce) if is_needed else [total]


def all_gather(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor]) -> list[Tensor]:
    (tensor,) = inputs
    call = origin.call(tensor.device.type, SAME_DEVICE_TYPE)
    pieces, is_needed = communicator.run(call, wire.gather_uneven, tensor, needs_grad(tensor))
    pieces[communicator.index] = tensor.detach().clone()
    return connect(communicator, origin, inputs, pieces, reduce_scatter) if is_needed else pieces


def reduce_scatter(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor]) -> list[Tensor]:
    call = origin.call(f"[{', '.join(map(spec_of, inputs))}]")
    total, is_needed = communicator.run(call, wire.sum_at_owners, dict(enumerate(inputs)), needs_grad(*inputs))
    assert total is not None
    return connect(communicator, origin, inputs, [total], all_gather) if is_needed else [total]


def broadcast(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor], root: int) -> list[Tensor]:
    (tensor,) = inputs
    call = origin.call(f"{spec_of(tensor)}, src={communicator.ranks[root]}")
    copy, is_needed = communicator.run(call, wire.broadcast, tensor, root, needs_grad(tensor))
    return connect(communicator, origin, inputs, [copy], partial(_sum_at_root, root=root)) if is_needed else [copy]


def _sum_at_root(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor], root: int) -> list[Tensor]:
    (tensor,) = inputs
    call = origin.call(f"{spec_of(tensor)}, dst={communicator.ranks[root]}")
    total, is_needed = communicator.run(call, wire.sum_at_owners, {root: tensor}, needs_grad(tensor))
    outputs = [torch.zeros_like(tensor) if total is None else total]
    return connect(communicator, origin, inputs, outputs, partial(broadcast, root=root)) if is_needed else outputs


def all_to_all(communicator: Communicator, origin: Origin, inputs: Sequence[Tensor]) -> list[Tensor]:
    me, like = communicator.index, inputs[communicator.index]
    call = origin.call(", ".join(sorted({piece.device.type for piece in inputs})), SAME_DEVICE_TYPE)
    # A header for each member may not fit in a note.
    offers = [(piece.dtype, tuple(piece.shape), needs_grad(piece)) for piece in inputs]
    headers = [[wire.Header(*offer) for offer in theirs] for theirs in objects.all_gather(communicator, call, offers)]
    outputs = [wire.blank(theirs[me].shape, theirs[me].dtype, like) for theirs in headers]
    communicator.run(call, tensors.agree_and_deliver, dict(enumerate(inputs)), dict(enumerate(outputs)))
    is_needed = any(header.needs_grad for theirs in headers for header in theirs)
    return connect(communicator, origin, inputs, outputs, all_to_all) if is_needed else outputs
