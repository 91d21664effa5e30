"""Gradient clipping, for whole and for sharded parameters."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fabricore.collectives import Collective
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.training.dtensor import count_pieces, is_sharded, local_part


@torch.no_grad()
def clip_by_value(parameters: Sequence[Tensor], limit: float) -> None:
    for gradient in _gradients(parameters):
        local_part(gradient).clamp_(-limit, limit)


@torch.no_grad()
def clip_by_norm(
    collective: Collective, parameters: Sequence[Tensor], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> Tensor:
    """Returns the norm from before clipping."""
    if not any(map(is_sharded, parameters)):
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
    gradients = _gradients(parameters)
    norm = _sharded_norm(collective, gradients, norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The norm of the gradients is non-finite ({norm.item()}), so they cannot be clipped. To scale them by it "
            "all the same, pass error_if_nonfinite=False."
        )
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for part in map(local_part, gradients):
        part.mul_(factor.to(part.device))
    return norm.to(torch.promote_types(parameters[0].dtype, torch.float32))


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    for parameter in parameters:
        gradient = parameter.grad
        # Under sequence parallelism each rank has only a summand of some gradients.
        if is_sharded(gradient) and is_sharded(parameter) and any(p.is_partial() for p in gradient.placements):
            parameter.grad = gradient.redistribute(placements=parameter.placements)
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _sharded_norm(collective: Collective, gradients: Sequence[Tensor], order: float) -> Tensor:
    """One exchange, whatever meshes the gradients are on. torch's own function needs them all on the same one."""
    if order <= 0:
        raise ValueError(f"norm_type must be positive for sharded parameters, not {order}.")
    communicator = resolve_communicator(collective)
    terms = [torch.zeros((), dtype=torch.float64, device=communicator.device)]
    for gradient in gradients:
        if (part := local_part(gradient)).numel():
            wide = torch.promote_types(part.dtype, torch.float32)
            norm = torch.linalg.vector_norm(part, order, dtype=wide).to(terms[0])
            terms.append(norm if order == math.inf else norm**order * count_pieces(gradient) / communicator.size)
    total, op = (torch.stack(terms).max(), "max") if order == math.inf else (torch.stack(terms).sum(), "sum")
    call = Call("clip_gradients", f"norm_type={order}", order_hint=UNEVEN_DATA)
    communicator.all_reduce(call, total, op)
    return total if order == math.inf else total ** (1 / order)
