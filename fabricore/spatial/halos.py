"""Fetching ranges of the image from whoever holds them. Their gradients go back the same way and are added."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabricore.ops.autograd import Origin
from fabricore.spatial.geometry import Bounds, Run, locate
from fabricore.spatial.shard_spec import ShardSpec, blank_like, crop, plain, with_length

# For each member, the ranges that it wants, end to end.
Wanted = tuple[tuple[range, ...], ...]


class _Route(NamedTuple):
    """One member's part in a fetch. Runs are listed by the member that they come from or go to."""

    length: int
    padding: list[Run]
    own: list[Run]
    inward: dict[int, list[Run]]
    outward: dict[int, list[Run]]
    # Whether anything travels between any two members.
    is_shared: bool
    description: str


class _Fetch(NamedTuple):
    strips: ShardSpec
    route: _Route
    origin: Origin
    fill: Any = 0
    # Whether the gradient of the strip that is passed through is a fresh tensor, which may be added to in place.
    owns_gradient: bool = False

    def transposed(self) -> "_Fetch":
        return _Fetch(self.strips, self.route, self.origin.backward(self.strips.communicator))


@functools.lru_cache(maxsize=1024)
def _route(bounds: Bounds, wanted: Wanted, me: int) -> _Route:
    inward: dict[int | None, list[Run]] = {}
    outward: dict[int, list[Run]] = {}
    is_shared = False
    for member, ranges in enumerate(wanted):
        for run in locate(ranges, bounds):
            is_shared |= run.owner not in (None, member)
            if member == me:
                inward.setdefault(run.owner, []).append(run)
            elif run.owner == me:
                outward.setdefault(member, []).append(run)
    padding, own = inward.pop(None, []), inward.pop(me, [])
    foreign = {owner: runs for owner, runs in inward.items() if owner is not None}
    spans = "; ".join(" ".join(f"{span.start}:{span.stop}" for span in ranges if span) for ranges in wanted)
    return _Route(sum(map(len, wanted[me])), padding, own, foreign, outward, is_shared, f"reading {spans}")


def take(op: str, strip: Tensor, strips: ShardSpec, wanted: Wanted, fill: Any = 0) -> Tensor:
    """This member's wanted ranges, with `fill` outside the image. It may be a view of `strip`."""
    route = _route(strips.bounds, wanted, strips.collective.rank)
    if not route.is_shared and not route.padding and len(route.own) <= 1:
        source = route.own[0].source if route.own else 0
        return strip if route.length == strip.size(strips.dim) else strip.narrow(strips.dim, source, route.length)
    return take_copy(op, strip, strips, wanted, fill)


def take_copy(op: str, strip: Tensor, strips: ShardSpec, wanted: Wanted, fill: Any = 0) -> Tensor:
    route = _route(strips.bounds, wanted, strips.collective.rank)
    taken: Tensor = _Take.apply(_Fetch(strips, route, Origin(f"spatial {op}"), fill), strip)[1]
    return taken


def take_beside(op: str, strip: Tensor, strips: ShardSpec, wanted: Wanted) -> tuple[Tensor, Tensor]:
    """The strip, and what is wanted besides it. The caller's gradient for the strip must be a fresh tensor.

    The halos' gradients are then added into it, which saves two passes over the whole strip.
    """
    route = _route(strips.bounds, wanted, strips.collective.rank)
    passed, taken = _Take.apply(_Fetch(strips, route, Origin(f"spatial {op}"), owns_gradient=True), strip)
    return passed, taken


def over_windows(
    op: str,
    strip: Tensor,
    strips: ShardSpec,
    result: ShardSpec,
    reads: Callable[[range], range],
    compute: Callable[[Tensor, range, range], Tensor],
    fill: Any = 0,
) -> Tensor:
    """This member's strip of a layer: `compute(inputs, reads(outputs), outputs)` for its range of `result`."""
    # A member without outputs computes one from padding, so that its graph is like the others'.
    idle = range(-len(reads(range(1))), 0)
    window = take(op, strip, strips, tuple((reads(outputs) if outputs else idle,) for outputs in result.bounds), fill)
    outputs = result.own or range(1)
    return crop(compute(window, reads(outputs), outputs), strips.dim, 0, len(result.own))


def _send_recv(fetch: _Fetch, strip: Tensor, sends: Mapping[int, Tensor], recvs: Mapping[int, Sequence[Run]]) -> Any:
    """Exchange one tensor with each neighbour, and list each run that arrived with its values."""
    strips, route = fetch.strips, fetch.route
    if not route.is_shared:
        return []
    communicator, dim = strips.communicator, strips.dim
    # `exchange` compares only each pair's shapes, which are equal in most layers and in both directions. So this checks
    # first that all members are in the same layer.
    communicator.barrier(fetch.origin.call(f"{strips.description(strip)}, {route.description}"))
    received = {
        peer: strip.new_empty(with_length(strip.shape, dim, sum(run.length for run in runs)))
        for peer, runs in recvs.items()
    }
    if sends or received:
        strips.collective.exchange(
            {communicator.ranks[peer]: tensor for peer, tensor in sends.items()},
            {communicator.ranks[peer]: tensor for peer, tensor in received.items()},
        )
    return [
        pair
        for peer, runs in recvs.items()
        for pair in zip(runs, received[peer].split([run.length for run in runs], dim), strict=True)
    ]


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fetch: _Fetch, strip: Tensor) -> tuple[Tensor, Tensor]:
        route, dim = fetch.route, fetch.strips.dim

        def read(run: Run) -> Tensor:
            return strip.narrow(dim, run.source, run.length)

        sends = {peer: torch.cat(list(map(read, runs)), dim) for peer, runs in route.outward.items()}
        taken = blank_like(strip, dim, route.length)
        for run, values in [*_send_recv(fetch, strip, sends, route.inward), *((run, read(run)) for run in route.own)]:
            taken.narrow(dim, run.target, run.length).copy_(values)
        for run in route.padding:
            taken.narrow(dim, run.target, run.length).fill_(fetch.fill)
        ctx.fetch, ctx.owns_gradient = fetch.transposed(), fetch.owns_gradient
        ctx.shape = taken.shape
        ctx.set_materialize_grads(False)
        return strip, taken

    @staticmethod
    def backward(ctx: Any, of_strip: Tensor | None, of_taken: Tensor | None) -> tuple[None, Tensor | None]:
        if of_strip is None:
            if of_taken is None:
                return None, None
            dim, length = ctx.fetch.strips.dim, len(ctx.fetch.strips.own)
            total = blank_like(plain(of_taken), dim, length).zero_()
        else:
            total = of_strip if ctx.owns_gradient and not torch.is_grad_enabled() else of_strip.clone()
        return None, _GiveBack.apply(
            ctx.fetch, total, total.new_zeros(ctx.shape) if of_taken is None else plain(of_taken)
        )


class _GiveBack(torch.autograd.Function):
    """The transpose of `_Take`: adds what was taken to the strips that it came from, in place."""

    @staticmethod
    def forward(ctx: Any, fetch: _Fetch, strip: Tensor, taken: Tensor) -> Tensor:
        route, dim = fetch.route, fetch.strips.dim

        def read(run: Run) -> Tensor:
            return taken.narrow(dim, run.target, run.length)

        sends = {peer: torch.cat(list(map(read, runs)), dim) for peer, runs in route.inward.items()}
        for run, values in [*_send_recv(fetch, strip, sends, route.outward), *((run, read(run)) for run in route.own)]:
            strip.narrow(dim, run.source, run.length).add_(values)
        ctx.fetch = fetch.transposed()
        ctx.mark_dirty(strip)
        return strip

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_Take.apply(ctx.fetch, plain(grad))
