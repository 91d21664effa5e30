"""The weight of a loss. One that is on a device is never read, since that would make the host wait."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.training.graph import nodes_of

# A number, or a tensor without dimensions on an accelerator.
Weight = float | Tensor

_WANTED = (
    "`weight` must be one finite number that is not negative, such as the count of tokens that the loss is a mean of"
)
_CALL = Call("backward", "with a weight", "Pass a weight on every rank or on none.", UNEVEN_DATA)
_NODES_OF_A_MEAN = 16  # A division by a count of zero lies among the last few operations of a loss.


def read_weight(weight: Any, loss: Tensor) -> Weight:
    if not isinstance(weight, Real | Tensor):
        raise TypeError(f"{_WANTED}, not {type(weight).__name__}.")
    if isinstance(weight, Tensor) and weight.numel() != 1:
        raise ValueError(f"{_WANTED}, but it has the shape {tuple(weight.shape)}. Pass its sum.")
    if loss.numel() != 1:
        raise ValueError(
            f"A loss with a weight must be one number, but it has the shape {tuple(loss.shape)}. Pass its mean."
        )
    if isinstance(weight, Tensor) and not weight.is_cpu:
        value = weight.detach().reshape(()).to(loss.device, torch.float32)
        torch_compat.assert_on_device((value >= 0) & (value < math.inf), f"{_WANTED}.")
        return value
    if not 0 <= (number := float(weight.detach() if isinstance(weight, Tensor) else weight)) < math.inf:
        raise ValueError(f"{_WANTED}, not {number}.")
    return number


def as_weight(tensor: Tensor) -> Weight:
    return tensor.item() if tensor.is_cpu else tensor


def as_tensor(weight: Weight, device: torch.device) -> Tensor:
    """A new one. Filling it takes no copy from the host."""
    dtype = torch.float64 if device.type == "cpu" else torch.float32
    return weight.clone() if isinstance(weight, Tensor) else torch.full((), weight, dtype=dtype, device=device)


def ratio(part: Weight, whole: Weight) -> Weight:
    """Zero if `whole` is."""
    if isinstance(whole, Tensor):
        return torch.where(whole > 0, part / whole, torch.zeros_like(whole))
    return part / whole if whole else 0.0


def zero_if_weightless(loss: Tensor, weight: Weight) -> list[Any]:
    """A mean over nothing is NaN, and so are its gradients, even times zero. Returns the hooks that replace them."""
    if not isinstance(weight, Tensor):
        return [] if weight else [node.register_hook(_zeros) for node in nodes_of(loss) if node.next_functions]

    def choose(gradients: Any, _: Any) -> Any:
        return tuple(g if g is None or g.dim() else torch.where(weight > 0, g, torch.zeros_like(g)) for g in gradients)

    return [node.register_hook(choose) for node in nodes_of(loss, _NODES_OF_A_MEAN) if node.next_functions]


def _zeros(gradients: Any, _: Any) -> Any:
    return tuple(None if g is None else g * 0 if g.is_sparse else torch.zeros_like(g) for g in gradients)


def share_among_ranks(communicator: Communicator, weight: Weight, device: torch.device) -> Weight:
    """A collective call. The factor for this rank's loss that makes the ranks' average a weighted one."""
    communicator.all_reduce(_CALL, mean := as_tensor(weight, device), "mean")
    return ratio(weight, as_weight(mean))
