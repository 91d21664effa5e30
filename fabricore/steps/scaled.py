"""The fast way to add up micro-batches: autograd adds weight times gradient, and the sum is divided at the end."""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.torch_compat import version_of
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.errors import UsageError
from fabricore.steps.weights import Weight, as_tensor, as_weight, ratio
from fabricore.training.dtensor import local_part

_CALL = Call("backward", "in a step", UNEVEN_DATA, UNEVEN_DATA)


def take_gradients(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    taken = {parameter: gradient for parameter in parameters if (gradient := parameter.grad) is not None}
    for parameter in taken:
        parameter.grad = None
    return taken


@torch.no_grad()
def add_gradients(gradients: dict[Tensor, Tensor]) -> None:
    for parameter, gradient in gradients.items():
        if parameter.grad is None:
            parameter.grad = gradient
        elif parameter.grad.is_sparse and not gradient.is_sparse:
            parameter.grad = gradient + parameter.grad
        else:
            parameter.grad += gradient
            if not getattr(gradient, "fabricore_is_filler", False):
                vars(parameter.grad).pop("fabricore_is_filler", None)


@torch.no_grad()
def _multiply(gradients: Iterable[Tensor | None], factor: Weight) -> None:
    parts = [local_part(gradient) for gradient in gradients if gradient is not None]
    for device in {part.device for part in parts}:
        there = factor.to(device) if isinstance(factor, Tensor) else factor
        torch_compat.multiply_all([part for part in parts if part.device == device], there)


class ScaledSum:
    """Each *term* is one of the backward calls that a micro-batch makes, and has a total weight of its own.

    The parameters hold the sum of one term at a time.

    Args:
        parameters: All that may get gradients. They have none at first.
        is_narrow: Whether gradients are computed in float16, where a loss times a count of tokens would overflow. The
            sum is then kept divided by the weight so far.
        together: The ranks whose backward passes mix their gradients, and so need one divisor.
    """

    def __init__(self, parameters: Collection[Tensor], is_narrow: bool, together: Communicator | None) -> None:
        self._parameters, self._is_narrow, self._together = parameters, is_narrow, together
        self._term = 0
        self._others: dict[int, dict[Tensor, Tensor]] = {}
        self._divisors: dict[int, Weight] = {}
        self._witness: tuple[Tensor, Tensor, int] | None = None

    def begin(self, term: int, weight: Weight, device: torch.device) -> Weight:
        """Returns the factor for the loss."""
        self._check_witness()
        if term != self._term:
            self._others[self._term], self._term = take_gradients(self._parameters), term
            add_gradients(self._others.pop(term, {}))
        if not self._is_narrow:
            return weight
        added = as_tensor(weight, device)
        if self._together is not None:
            self._together.all_reduce(_CALL, added, "max")
        before = self._divisors.get(term, 0.0)
        divisor = self._divisors[term] = before + as_weight(added)
        _multiply((parameter.grad for parameter in self._parameters), ratio(before, divisor))
        return ratio(weight, divisor)

    def end(self, term: int, weight: Weight) -> None:
        holders = ((p, p.grad, version_of(p.grad)) for p in self._parameters if p.grad is not None)
        self._witness = next(holders, None)

    def _check_witness(self) -> None:
        if self._witness is not None:
            parameter, gradient, version = self._witness
            if parameter.grad is not gradient or version_of(gradient) != version:
                raise UsageError(
                    "The gradients were changed between the micro-batches of a step. Call `zero_grad` before "
                    "`for batch in step`, use `fabric.backward` for every loss inside it, and clip after it."
                )

    def end_round(self, is_last: bool) -> None:
        self._check_witness()

    def finish(self, totals: Sequence[Weight], shards: int) -> None:
        """Leave gradients whose average over the data shards is the weighted mean."""
        self._others[self._term] = take_gradients(self._parameters)
        for term, total in enumerate(totals):
            gradients = self._others.pop(term, {})
            _multiply(gradients.values(), ratio(self._divisors.get(term, 1.0) * shards, total))
            add_gradients(gradients)
