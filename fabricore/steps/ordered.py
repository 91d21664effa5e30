"""Adding up micro-batches to the same bits on any number of ranks.

Each micro-batch's gradient is computed from nothing, and they are added in the order of their numbers. In one *round*
the ranks hold consecutive ones. Each rank keeps the sum of one slice, and gets that slice of every rank's gradient.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.steps.scaled import add_gradients, take_gradients
from fabricore.steps.weights import Weight, ratio

_CALL = Call("fabric.steps", "adding in order", UNEVEN_DATA, UNEVEN_DATA)
_CHUNK_BYTES = 2**22

# Of one term: its weight, and its gradients.
_Result = tuple[Weight, dict[Tensor, Tensor]]


class _Chunk:
    """Parameters of one dtype and device that travel together, and this rank's slice of their sum."""

    def __init__(self, communicator: Communicator, parameters: list[Tensor]) -> None:
        self._communicator, self._parameters = communicator, parameters
        first, sizes = parameters[0], [parameter.numel() for parameter in parameters]
        length = -(-sum(sizes) // communicator.size)
        self._sizes = [*sizes, length * communicator.size - sum(sizes)]
        # A gradient times a count of tokens would overflow float16.
        dtype = torch.float32 if first.dtype is torch.float16 else first.dtype
        self._sum = torch.zeros(length, dtype=dtype, device=first.device)
        # Whether the gradient itself can be cut into the slices, which saves a copy in each direction.
        self._is_alone = self._sizes[1:] == [0] and dtype is first.dtype and first.is_contiguous()

    def _new_rows(self) -> Tensor:
        return self._sum.new_empty(self._communicator.size, len(self._sum))

    def _weighted(self, weight: Weight, gradients: Mapping[Tensor, Tensor]) -> Tensor:
        """Apart from the addition, since a fused operation rounds otherwise in some places of a tensor."""
        if self._is_alone and (gradient := gradients.get(self._parameters[0])) is not None:
            return gradient.to_dense().mul_(weight).reshape(self._communicator.size, -1)
        rows = self._new_rows()
        *parts, padding = rows.view(-1).split(self._sizes)
        padding.zero_()
        for parameter, part in zip(self._parameters, parts, strict=True):
            if (gradient := gradients.get(parameter)) is None:
                part.zero_()
            else:
                torch.mul(gradient.to_dense().to(part.dtype), weight, out=part.view(parameter.shape))
        return rows

    def add(self, weight: Weight, gradients: Mapping[Tensor, Tensor], senders: Sequence[int]) -> None:
        communicator, rows = self._communicator, self._weighted(weight, gradients)
        me = communicator.group_rank
        sends = {member: row for member, row in enumerate(rows) if member != me and me in senders}
        received = {sender: torch.empty_like(self._sum) for sender in senders if sender != me}
        if communicator.size > 1:
            communicator.all_to_all_v(_CALL, sends, received)
        for sender in senders:
            self._sum += rows[me] if sender == me else received[sender]

    def gather(self, factor: Weight) -> dict[Tensor, Tensor]:
        whole = self._sum.mul_(factor)
        if self._communicator.size > 1:
            self._communicator.all_gather(_CALL, list(whole := self._new_rows()), self._sum)
        if self._is_alone:
            return {self._parameters[0]: whole.view(self._parameters[0].shape).detach()}
        parts = zip(self._parameters, whole.view(-1).split(self._sizes), strict=False)
        return {parameter: torch.empty_like(parameter).copy_(part.view(parameter.shape)) for parameter, part in parts}


class _Sums:
    """Of the parameters that one group shares. `keys` names them alike on all its members."""

    def __init__(self, communicator: Communicator, keys: Mapping[Tensor, Hashable]) -> None:
        self._communicator, self._keys = communicator, keys
        self._chunks: dict[int, list[_Chunk]] = {}
        self._placed: set[tuple[int, Any]] = set()
        self._sparse: set[Any] = set()

    def add_round(self, results: Mapping[int, _Result], is_last: bool) -> bool:
        """Returns whether every member has run out of micro-batches."""
        keys = self._keys
        mine = {term: {keys[p]: g.is_sparse for p, g in got.items() if p in keys} for term, (_, got) in results.items()}
        communicator = self._communicator
        said = communicator.all_gather_object(_CALL, (is_last, mine)) if communicator.size > 1 else [(is_last, mine)]
        for term in sorted({term for _, theirs in said for term in theirs}):
            senders = [member for member, (_, theirs) in enumerate(said) if term in theirs]
            used = {key: is_sparse for member in senders for key, is_sparse in said[member][1][term].items()}
            self._sparse.update(key for key, is_sparse in used.items() if is_sparse)
            self._place(term, [key for key in used if (term, key) not in self._placed])
            for chunk in self._chunks[term]:
                chunk.add(*results.get(term, (0.0, {})), senders)
        return all(is_over for is_over, _ in said)

    def _place(self, term: int, new: list[Any]) -> None:
        groups: list[list[Tensor]] = []
        by_key, size, kind = {key: parameter for parameter, key in self._keys.items()} if new else {}, 0, None
        for parameter in map(by_key.__getitem__, new):
            if size + parameter.nbytes > _CHUNK_BYTES or kind != (parameter.dtype, parameter.device):
                groups.append([])
                size, kind = 0, (parameter.dtype, parameter.device)
            groups[-1].append(parameter)
            size += parameter.nbytes
        self._placed.update((term, key) for key in new)
        self._chunks.setdefault(term, []).extend(_Chunk(self._communicator, group) for group in groups)

    def finish(self, factors: Sequence[Weight]) -> None:
        for term, chunks in sorted(self._chunks.items()):
            while chunks:
                gradients = chunks.pop().gather(factors[term])
                add_gradients({p: g.to_sparse(1) if self._keys[p] in self._sparse else g for p, g in gradients.items()})


class OrderedSum:
    """Has the methods of `ScaledSum`.

    Args:
        parameters: All that may get gradients. They have none at first.
        communicator: That of the replicas.
        shared: The parameters that those average, with their names.
    """

    def __init__(
        self, parameters: Collection[Tensor], communicator: Communicator, shared: Mapping[Tensor, Hashable]
    ) -> None:
        self._parameters, self._shared_keys = parameters, shared
        self._own_keys: dict[Tensor, Hashable] = {}
        self._shared, self._own = _Sums(communicator, shared), _Sums(Communicator.solo(), self._own_keys)
        self._round: dict[int, _Result] = {}

    def begin(self, term: int, weight: Weight, device: torch.device) -> Weight:
        return 1.0

    def end(self, term: int, weight: Weight) -> None:
        self._round[term] = weight, (gradients := take_gradients(self._parameters))
        self._own_keys.update({p: id(p) for p in gradients if p not in self._shared_keys})

    @torch.no_grad()
    def end_round(self, is_last: bool) -> None:
        results, self._round = self._round, {}
        self._own.add_round(results, is_last)
        while not self._shared.add_round(results, is_last) and is_last:
            results = {}

    @torch.no_grad()
    def finish(self, totals: Sequence[Weight], shards: int) -> None:
        self._shared.finish([ratio(1.0, total) for total in totals])
        self._own.finish([ratio(shards, total) for total in totals])
