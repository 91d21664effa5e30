"""One suite for every implementation and transport. Each member can work out every other's data, and so the result."""

import functools
import operator
from dataclasses import dataclass

import pytest
import torch
from torch.distributed import ReduceOp

from fabricore.collectives import SingleDeviceCollective
from fabricore.collectives.groups import resolve_communicator
from fabricore.transport.device import DeviceGroup
from support import cpu_fabric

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


def test_a_failure_names_its_case():
    class WrongForHalves(SingleDeviceCollective):
        def all_reduce(self, tensor, *args):
            return tensor.add_(1) if tensor.dtype is torch.float16 else tensor

    with pytest.raises(AssertionError, match=r"'matrix', torch.float16 \[2, 3\] on cpu"):
        check_everything(WrongForHalves(), 0)


def test_single_device():
    check_everything(SingleDeviceCollective().setup().create_group(), 0)


@pytest.mark.distributed(world_size=[1, 2, 3, 4])
def test_world(fabric, transport):
    collective = fabric.strategy.collective
    assert collective.transport == (transport if fabric.world_size > 1 else "none")
    check_everything(collective, fabric.global_rank)


@pytest.mark.distributed(world_size=4)
def test_subgroups_side_by_side(fabric, transport):
    groups = [fabric.new_group([3, 1]), fabric.new_group([0, 2])]
    (mine,) = [group for group in groups if group.rank >= 0]
    check_everything(mine, fabric.global_rank)
    assert mine.broadcast(torch.tensor(fabric.global_rank)).item() == fabric.global_rank % 2


@pytest.mark.distributed(world_size=3)
def test_the_accelerator_path_with_gloo_in_place_of_nccl(fabric):
    resolve_communicator(fabric.strategy.collective).device_group = DeviceGroup(
        fabric.strategy.collective.group, ["cpu"]
    )
    check_everything(fabric.strategy.collective, fabric.global_rank)


@pytest.mark.gpu
@pytest.mark.distributed(world_size=2, accelerator="cuda")
def test_nccl(fabric):
    check_everything(fabric.strategy.collective, fabric.global_rank, fabric.device)


@pytest.mark.distributed(world_size=3)
def test_outside_a_group(fabric):
    group = fabric.new_group([1, 2])
    if fabric.global_rank == 0:
        assert (group.rank, group.world_size) == (-1, -1)
        group.barrier()
        group.monitored_barrier()
        fabric.barrier(group=group)
        for call in (lambda: group.all_reduce(torch.ones(1)), lambda: fabric.all_gather_object(0, group=group)):
            with pytest.raises(ValueError, match="not in the group"):
                call()
    else:
        with pytest.raises(ValueError, match="src=0 is not in this group"):
            group.broadcast(torch.ones(1), 0)
        assert fabric.gather_object(fabric.global_rank, group=group) == ([1, 2] if fabric.global_rank == 1 else None)
    group.teardown().teardown()
    assert fabric.all_gather_object(fabric.global_rank) == [0, 1, 2]


def _reduce_noise(fabric):
    generator = torch.Generator().manual_seed(fabric.global_rank)
    reduce = fabric.strategy.collective.all_reduce
    return torch.cat([reduce(torch.randn(size, generator=generator) * 10**fabric.global_rank) for size in (7, 600_000)])


def test_a_reduction_gives_the_same_bits_on_every_rank_and_run(transport):
    first, *rest = [*cpu_fabric(3).launch_all(_reduce_noise), *cpu_fabric(3).launch_all(_reduce_noise)]
    assert all(torch.equal(first, other) for other in rest)


@pytest.mark.distributed(world_size=2)
def test_outputs_that_autograd_guards(fabric, transport):
    collective = fabric.strategy.collective
    for size in (4, 100_000):
        with torch.inference_mode():
            frozen, also_frozen = torch.ones(size, 2), torch.ones(size)
            collective.all_reduce(frozen[:, 0])
        assert collective.all_reduce(also_frozen).unique().item() == 2
        assert frozen.sum(0).tolist() == [2 * size, size]
        parameter = collective.all_reduce(torch.nn.Parameter(torch.ones(size)))
        assert parameter.is_leaf and parameter.unique().item() == 2


@pytest.mark.distributed(world_size=[1, 2])
def test_bad_arguments_on_one_rank_raise_on_all_and_leave_the_group_usable(fabric, transport):
    collective, one, last = fabric.strategy.collective, torch.ones(2), fabric.world_size - 1
    is_last = fabric.global_rank == last
    room = [torch.ones(2) for _ in range(fabric.world_size)]
    for kind, text, call in [
        (ValueError, "one item for each", lambda: collective.all_gather([] if is_last else room, one)),
        (ValueError, "must be float32", lambda: collective.gather(one, [t.int() for t in room], last)),
        (ValueError, "scatter_list", lambda: collective.scatter(one, None, last)),
        (TypeError, "expected a tensor", lambda: collective.all_reduce(1.0 if is_last else one)),
        (TypeError, "plain dense", lambda: collective.all_reduce(one.to_sparse() if is_last else one)),
        (TypeError, "mean does not fit", lambda: collective.all_reduce(one.int(), "avg")),
        (TypeError, "needs integers", lambda: collective.all_reduce(one, "band")),
        (ValueError, "one of: sum", lambda: collective.all_reduce(one, "median")),
        (ValueError, "one object for each", lambda: fabric.scatter_object([1, 2, 3], last)),
        (ValueError, "itself", lambda: collective.send(one, fabric.global_rank)),
        (ValueError, "each once", lambda: fabric.new_group([0, 0])),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert collective.all_reduce(one).tolist() == [fabric.world_size] * 2


@pytest.mark.distributed(world_size=2)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_calls_inside_a_compiled_function(fabric):
    @torch.compile(backend="eager")
    def step(tensor):
        total = fabric.strategy.collective.all_reduce(tensor * 2)
        fabric.barrier()
        return total + sum(fabric.all_gather_object(tensor))

    for size in (2, 2, 50_000):
        assert step(torch.full((size,), fabric.global_rank + 1.0)).unique().item() == 9
