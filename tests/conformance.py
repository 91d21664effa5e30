"""One suite for every implementation and transport. Each member can work out every other's data, and so the result."""

import functools
import operator
from dataclasses import dataclass

import torch
from torch.distributed import ReduceOp

DTYPES = [
    getattr(torch, name)
    for name in "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float16 bfloat16 "
    "float32 float64 complex64 complex128".split()
]
LAYOUTS = {
    "0-dim": ((), lambda t: t),
    "empty": ((0, 3), lambda t: t),
    "matrix": ((2, 3), lambda t: t),
    "column": ((5, 3), lambda t: t[:, 1]),
    "transposed": ((4, 3), lambda t: t.T),
    "too large for a frame": ((40_001,), lambda t: t),
    "large with gaps": ((20_000, 4), lambda t: t[:, 1:3]),
}


@dataclass
class Case:
    layout: str
    dtype: torch.dtype
    shape: tuple
    view: object
    device: torch.device

    def of(self, *seeds):
        """Values from 0 to 2, whose sums and products are exact in every dtype."""
        generator = torch.Generator().manual_seed(hash(seeds) % 2**31)
        values = torch.randint(0, 3, self.shape, generator=generator)
        return self.view(values.to(self.dtype).to(self.device))

    def __str__(self):
        return f"{self.layout!r}, {self.dtype} {list(self.shape)} on {self.device}"

    def blank(self):
        return self.of(-7)


def cases(device):
    for name in ("matrix", "too large for a frame"):
        yield from (Case(name, dtype, *LAYOUTS[name], device) for dtype in DTYPES)
    yield from (Case(name, torch.float32, *layout, device) for name, layout in LAYOUTS.items())
    yield Case("several slots", torch.float32, (700_001,), lambda t: t, device)
    yield Case("lazily conjugated", torch.complex64, (3,), lambda t: t.add(1j).conj(), device)


def same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.to(torch.complex128), expected.to(torch.complex128))


def total(tensors):
    return sum(t.to(torch.complex128) for t in tensors) if tensors[0].is_complex() else sum(t.double() for t in tensors)


def check_rooted(collective, me, case):
    ranks = collective.ranks
    for root in ranks:
        tensor = case.of(me)
        assert collective.broadcast(tensor, root) is tensor
        same(tensor, case.of(root))

        tensor = case.of(me)
        assert collective.reduce(tensor, root) is tensor
        same(tensor, total([case.of(r) for r in ranks]).to(case.dtype) if me == root else case.of(me))

        outputs = [case.blank() for _ in ranks] if me == root else None
        returned = collective.gather(case.of(me), outputs, root)
        if me == root:
            assert returned is outputs
            for rank, output in zip(ranks, outputs, strict=True):
                same(output, case.of(rank))

        tensor = case.blank()
        assert collective.scatter(tensor, [case.of(root, r) for r in ranks] if me == root else None, root) is tensor
        same(tensor, case.of(root, me))


def check_symmetric(collective, me, case):
    ranks = collective.ranks
    tensor = case.of(me)
    assert collective.all_reduce(tensor) is tensor
    same(tensor, total([case.of(r) for r in ranks]).to(case.dtype))

    outputs = [case.blank() for _ in ranks]
    assert collective.all_gather(outputs, case.of(me)) is outputs
    for rank, output in zip(ranks, outputs, strict=True):
        same(output, case.of(rank))

    output = case.blank()
    assert collective.reduce_scatter(output, [case.of(me, r) for r in ranks]) is output
    same(output, total([case.of(r, me) for r in ranks]).to(case.dtype))

    outputs = [case.blank() for _ in ranks]
    assert collective.all_to_all(outputs, [case.of(me, r) for r in ranks]) is outputs
    for rank, output in zip(ranks, outputs, strict=True):
        same(output, case.of(rank, me))

    recvs = {rank: case.blank() for rank in ranks}
    assert collective.exchange({rank: case.of(me, rank) for rank in ranks}, recvs) is recvs
    for rank, output in recvs.items():
        same(output, case.of(rank, me))


def check_ops(collective, me, device):
    ranks = collective.ranks
    references = {
        ("SUM", "Sum"): operator.add,
        ("PRODUCT", "prod"): operator.mul,
        ("MIN", "min"): min,
        ("MAX", "MAX"): max,
        ("BAND", "band"): operator.and_,
        ("BOR", "bor"): operator.or_,
        ("BXOR", "bxor"): operator.xor,
    }
    for (member, name), combine in references.items():
        expected = [functools.reduce(combine, [(rank + 1) * k % 7 for rank in ranks]) for k in range(5)]
        for op, repeats, dtype in [(getattr(ReduceOp, member), 1, torch.int32), (name, 9000, torch.uint64)]:
            tensor = torch.tensor([(me + 1) * k % 7 for k in range(5)] * repeats, dtype=dtype, device=device)
            assert collective.all_reduce(tensor, op).tolist() == expected * repeats
    for size in (1, 20_000):
        full = functools.partial(torch.full, (size,), device=device)
        for op in ("avg", "mean", ReduceOp.AVG, ReduceOp(ReduceOp.AVG)):
            assert collective.all_reduce(full(12.0 * me), op).unique().item() == 12 * sum(ranks) / len(ranks)
        for op in ("min", "max"):
            assert collective.all_reduce(full(torch.nan if me == ranks[-1] else 1.0), op).isnan().all()
        # In half precision, 40,000 + 40,000 is infinite.
        assert collective.all_reduce(full(40_000, dtype=torch.half), "mean").unique().item() == 40_000
        high = torch.tensor([2**63 + 5 if me == ranks[-1] else 1] * size, dtype=torch.uint64, device=device)
        assert set(collective.all_reduce(high, "max").tolist()) == {2**63 + 5}


def check_pairs(collective, me, device):
    first, *others = collective.ranks
    for size in (1, 400_000):
        if me == first:
            for rank in others:
                collective.send(torch.full((size,), rank + 0.5, device=device), rank, tag=3)
            # Tags pick the sender, in an order that differs from that of arrival.
            for rank in reversed(others):
                assert collective.recv(torch.zeros(size, device=device), tag=rank).unique().item() == rank
        else:
            assert collective.recv(torch.zeros(size, device=device), first, tag=3).unique().item() == me + 0.5
            collective.send(torch.full((size,), float(me), device=device), first, tag=me)
    outputs = [torch.zeros(rank, me, device=device) for rank in collective.ranks]
    collective.all_to_all(outputs, [torch.full((me, rank), me + 1.0, device=device) for rank in collective.ranks])
    assert [output.sum().item() for output in outputs] == [rank * me * (rank + 1) for rank in collective.ranks]
    # The outputs are the inputs.
    pieces = [torch.full((300_000,), 10.0 * me + rank, device=device) for rank in collective.ranks]
    collective.all_to_all(pieces, pieces)
    assert [piece.unique().item() for piece in pieces] == [10 * rank + me for rank in collective.ranks]


def check_objects(collective, me):
    ranks = collective.ranks
    for make in (lambda r: {"rank": r}, lambda r: None, lambda r: bytes([r]) * (r % 2 * 1_500_000)):
        outputs = [0] * len(ranks)
        assert collective.all_gather_object(outputs, make(me)) is outputs
        assert outputs == [make(rank) for rank in ranks]
        for root in ranks:
            items = [make(me), me]
            assert collective.broadcast_object_list(items, root) is items
            assert items == [make(root), root]
            gathered = collective.gather_object(make(me), [0] * len(ranks) if me == root else None, root)
            assert gathered == ([make(rank) for rank in ranks] if me == root else [])
            inputs = [make(rank + root) for rank in ranks] if me == root else None
            assert collective.scatter_object_list([0], inputs, root) == [make(me + root)]


def check_everything(collective, me, device=None):
    device = device or torch.device("cpu")
    assert (collective.rank, collective.world_size) == (collective.ranks.index(me), len(collective.ranks))
    for case in cases(device):
        try:
            check_rooted(collective, me, case)
            check_symmetric(collective, me, case)
        except Exception as error:
            raise AssertionError(f"rank {me} of {collective.ranks} failed in the case {case}") from error
    check_ops(collective, me, device)
    check_pairs(collective, me, device)
    check_objects(collective, me)
    collective.barrier()
    collective.monitored_barrier(60, wait_all_ranks=True)
