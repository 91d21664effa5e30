"""The gradients and the loss of one pass over a step's micro-batches."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fabricore._utils.torch_compat import version_of
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.errors import UsageError
from fabricore.steps.ordered import OrderedSum
from fabricore.steps.scaled import ScaledSum, add_gradients, take_gradients
from fabricore.steps.weights import Weight, as_weight, ratio
from fabricore.training.averaging.averager import Averager
from fabricore.training.dtensor import is_sharded
from fabricore.training.graph import leaves_of
from fabricore.training.optimizer import parameters_of
from fabricore.training.precision import Precision

_SAME_STEPS = (
    "Every rank must iterate every step to its end. Ranks may have different numbers of micro-batches, so make "
    "collective calls after that loop."
)
_END = Call("fabric.steps", "the end of a step", _SAME_STEPS, _SAME_STEPS)


class Layout(NamedTuple):
    """How the ranks share a step.

    Attributes:
        shards: How many of them get different data.
        communicator: Ranks of all shards, each shard equally often.
        averager: What DDP averages with, if that can wait for the end of the step.
    """

    shards: int
    communicator: Communicator
    averager: Averager | None = None

    @property
    def is_in_lockstep(self) -> bool:
        """Whether each pass may communicate, so that all ranks must make equally many."""
        return self.shards > 1 and self.averager is None


class _Loss(NamedTuple):
    term: int
    number: int
    weight: Weight
    value: Tensor


class Accumulation:
    """`parameters` are those of the set-up modules and optimizers."""

    def __init__(
        self, layout: Layout, precision: Precision, parameters: Iterable[Tensor], size: int, device: torch.device
    ) -> None:
        self._layout, self._precision, self._size, self._device = layout, precision, size, device
        self._parameters = dict.fromkeys(parameters)
        self._set_up = set(self._parameters)
        self._at_start = self._versions()
        self._losses: list[_Loss] = []
        self._terms = 0
        # The gradients from before the step, which are put aside at the first backward pass.
        self._earlier: dict[Tensor, Tensor] = {}
        self._had_gradients = bool(self._at_start)
        self._sum: OrderedSum | ScaledSum
        averager = layout.averager
        if averager is not None:
            averager.hold()
        is_whole = not layout.is_in_lockstep and not any(map(is_sharded, self._parameters))
        if torch.are_deterministic_algorithms_enabled() and is_whole:
            self._sum = OrderedSum(self._parameters, layout.communicator, averager.names() if averager else {})
        else:
            together = layout.communicator if layout.is_in_lockstep else None
            self._sum = ScaledSum(self._parameters, precision.dtype is torch.float16, together)

    def _versions(self) -> dict[Tensor, int]:
        return {p.grad: version_of(p.grad) for p in self._parameters if p.grad is not None}

    def has_any_of(self, optimizer: Optimizer) -> bool:
        return not self._set_up.isdisjoint(parameters_of(optimizer))

    def add(self, term: int, number: int, loss: Tensor, weight: Weight, backward: Callable[[Tensor], None]) -> None:
        scaled = self._precision.scale(loss)
        if not self._losses:
            self._earlier = take_gradients(self._parameters)
            self._had_gradients = bool(self._earlier)
        if term == self._terms:
            self._terms += 1
            # The loss may also depend on tensors that nothing set up has.
            leaves = leaves_of(loss)
            self._earlier |= take_gradients(leaf for leaf in leaves if leaf not in self._parameters)
            self._parameters.update(dict.fromkeys(leaves))
        self._losses.append(_Loss(term, number, weight, loss.detach()))
        # A count of tokens is not exact in half precision.
        backward(scaled.to(torch.promote_types(loss.dtype, torch.float32)) * self._sum.begin(term, weight, loss.device))
        self._sum.end(term, weight)

    def end_round(self) -> None:
        if not self._losses and self._versions().items() - self._at_start.items():
            raise UsageError(
                "In a step of `fabric.steps`, call `fabric.backward(loss)`. `loss.backward()` gives no weight."
            )
        self._sum.end_round(is_last=False)

    def finish(self) -> tuple[Tensor, Tensor] | None:
        """Every rank calls this. Returns the loss and its weight, unless no rank has made a backward pass."""
        layout, averager = self._layout, self._layout.averager
        self._sum.end_round(is_last=True)
        mine = self._terms, self._had_gradients, averager.unaveraged() if averager else []
        said = layout.communicator.all_gather_object(_END, mine) if layout.shards > 1 else [mine]
        if not (terms := max(count for count, _, _ in said)):
            self.close()
            return None
        if any(had and not count for count, had, _ in said) and not any(had and count for count, had, _ in said):
            raise UsageError("Call `zero_grad` before `for batch in step`, since a rank may have no micro-batch.")
        if not self._losses:
            # The gradient scale must move on as on the other ranks.
            self._precision.scale(torch.zeros((), device=self._device))
            self._earlier = take_gradients(self._parameters)
        totals = self._totals(terms)
        weights = [as_weight(total) for total in totals[:, 0]]
        self._sum.finish(weights, layout.shards)
        self.close()
        if averager is not None:
            averager.release({key for _, _, keys in said for key in keys}, isinstance(self._sum, OrderedSum))
        means: Any = ratio(totals[:, 1], totals[:, 0])
        dtype = torch.get_default_dtype()
        return means.sum().to(dtype), totals[0, 0].to(dtype)

    @torch.no_grad()
    def _totals(self, terms: int) -> Tensor:
        """For each term, the sums of the weights and of the weighted losses. Every micro-batch has a row of its own,
        so that the order of the additions does not depend on the ranks."""
        communicator, device = self._layout.communicator, self._device
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        table = torch.zeros(terms, self._size, 2, dtype=dtype, device=device)
        for term, number, weight, value in self._losses:
            if isinstance(weight, Tensor):
                table[term, number] = torch.stack([weight, torch.where(weight > 0, weight * value.reshape(()), weight)])
            elif weight:
                table[term, number].fill_(weight)[1].mul_(value.reshape(()))
        if self._layout.shards > 1:
            communicator.all_reduce(_END, table, "sum")
        return table.sum(1) / (communicator.size // self._layout.shards)

    def abandon(self) -> None:
        """Drop what has been added up so far."""
        if self._losses:
            take_gradients(self._parameters)
        self.close()

    def close(self) -> None:
        earlier, self._earlier, self._losses = self._earlier, {}, []
        add_gradients(earlier)
        if self._layout.averager is not None:
            self._layout.averager.is_holding = False
