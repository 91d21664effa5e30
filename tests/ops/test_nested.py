import functools
import math
import operator
import re
import sys
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed import ReduceOp
from torch.testing import assert_close

from fabricore import Fabric
from fabricore.collectives.groups import resolve_communicator
from fabricore.errors import DesyncError, SerializationError
from support import cpu_fabric

Pair = namedtuple("Pair", "low high")


@dataclass(frozen=True)
class Stats:
    total: object
    extra: object = None


def sample(rank, leaf=lambda value: value):
    """Dicts are filled in another order on odd ranks."""
    items = [
        ("number", leaf(rank + 0.1)),
        ("count", leaf(rank + 2**40)),
        ("scalars", [leaf(torch.tensor(rank + 1.0)), leaf(torch.tensor(rank * 2.0)), leaf(np.float32(rank))]),
        ("pair", Pair(leaf(torch.full((2, 3), rank + 0.5)), (leaf(np.arange(3.0)[::-1] * rank), []))),
        (np.int64(7) if rank % 2 else 7, Stats(leaf(torch.arange(30_000.0) * rank))),
        ("empty", OrderedDict(a=leaf(torch.empty(0, 2)), b=leaf(np.array([rank], ">i4")), c=leaf(1j * rank))),
    ]
    return dict(reversed(items) if rank % 2 else items)


def leaves_of(data):
    pair, empty = data["pair"], data["empty"]
    assert (type(pair), type(pair.high), pair.high[1], type(empty)) == (Pair, tuple, [], OrderedDict)
    assert type(data[7]) is Stats and data[7].extra is None
    return [data["number"], data["count"], *data["scalars"], pair.low, pair.high[0], data[7].total, *empty.values()]


def as_tensor(value):
    array = np.asarray(value)
    return torch.tensor(array.astype(array.dtype.newbyteorder("=")))


@pytest.mark.distributed(world_size=[1, 2, 3])
def test_nested_data_in_one_exchange(fabric, transport):
    everyones = [leaves_of(sample(rank, as_tensor)) for rank in range(fabric.world_size)]
    stacks = [torch.stack(column) for column in zip(*everyones, strict=True)]
    data = sample(fabric.global_rank)
    ledger = resolve_communicator(fabric.strategy.collective).sequence_numbers
    before = sum(ledger.values())
    gathered, total, mean = fabric.all_gather(data), fabric.all_reduce(data, reduce_op="sum"), fabric.all_reduce(data)
    assert sum(ledger.values()) == before + 3
    assert list(gathered) == list(total) == list(data)
    assert_close(leaves_of(gathered), stacks, rtol=0, atol=0)
    assert_close(leaves_of(total), [stack.sum(0).to(stack.dtype) for stack in stacks])
    floats = [stack if stack.is_floating_point() or stack.is_complex() else stack.double() for stack in stacks]
    assert_close(leaves_of(mean), [stack.mean(0) for stack in floats])
    assert_close([as_tensor(leaf) for leaf in leaves_of(data)], everyones[fabric.global_rank])


@pytest.mark.gpu
@pytest.mark.distributed(world_size=2, accelerator="cuda")
def test_leaves_stay_on_their_devices(fabric):
    data = [torch.tensor(fabric.global_rank, device=device) for device in (fabric.device, "cpu", fabric.device)]
    assert_close(fabric.all_reduce(data, reduce_op="sum"), [torch.ones_like(leaf) for leaf in data])
    assert_close(fabric.all_gather(data), [torch.arange(2, device=leaf.device) for leaf in data])


@pytest.mark.distributed(world_size=3)
def test_every_op_by_name_and_by_object(fabric):
    folds = {"SUM": operator.add, "PRODUCT": operator.mul, "MIN": min, "MAX": max}
    folds.update(BAND=operator.and_, BOR=operator.or_, BXOR=operator.xor)
    values = [7, -3, 13]
    for name, fold in folds.items():
        for op in (name.lower(), getattr(ReduceOp, name)):
            mine = values[fabric.global_rank]
            result = fabric.all_reduce([mine, torch.tensor([mine], dtype=torch.int16)], reduce_op=op)
            expected = functools.reduce(fold, values)
            assert_close(result, [torch.tensor(expected), torch.tensor([expected], dtype=torch.int16)])
    assert fabric.all_reduce(values[fabric.global_rank], reduce_op=ReduceOp.AVG).item() == 17 / 3
    assert math.isnan(fabric.all_reduce([1.0, math.nan, 3.0][fabric.global_rank], reduce_op="max"))
    with pytest.raises(TypeError, match="needs integers"):
        fabric.all_reduce(1.0, reduce_op="band")
    with pytest.raises(ValueError, match="sum, mean"):
        fabric.all_reduce(1.0, reduce_op="median")


@pytest.mark.distributed(world_size=3)
def test_bools(fabric):
    flags = torch.tensor([True, False, fabric.global_rank > 0])
    every, some = [True, False, False], [True, False, True]
    meanings = {
        "sum": [3, 0, 2],
        "product": every,
        "min": every,
        "band": every,
        "max": some,
        "bor": some,
        "bxor": every,
    }
    for op, expected in meanings.items():
        assert_close(fabric.all_reduce(flags, reduce_op=op), torch.tensor(expected))
    assert fabric.all_reduce(flags).tolist() == [1, 0, 2 / 3]


@pytest.mark.distributed(world_size=3)
def test_narrow_types_lose_nothing_on_the_way(fabric, transport):
    for size in (1, 50_000):
        assert (fabric.all_reduce(torch.full((size,), 60_000.0, dtype=torch.float16)) == 60_000).all()
        small_steps = torch.full((size,), 1.0 if fabric.global_rank else 256.0, dtype=torch.bfloat16)
        assert_close(fabric.all_reduce(small_steps, reduce_op="sum"), torch.full_like(small_steps, 258), rtol=0, atol=0)
    data = [torch.tensor(value, dtype=torch.uint8) for value in (200, 2)] + [2**61 + 1]
    expected = [torch.tensor(600), torch.tensor(6, dtype=torch.uint8), torch.tensor(3 * 2**61 + 3)]
    assert_close(fabric.all_reduce(data, reduce_op="sum"), expected, rtol=0, atol=0)


@pytest.mark.distributed(world_size=2)
def test_overflow_of_64_bits_is_an_error(fabric):
    too_large = [(2**62, "sum"), (-(2**63), "sum"), (2**32, "product"), (np.uint64(2**63), "sum")]
    for value, op in too_large:
        with pytest.raises(OverflowError, match="64 bits"):
            fabric.all_reduce({"n": value}, reduce_op=op)
    assert fabric.all_reduce([2**63 - 1, -(2**63)][fabric.global_rank], reduce_op="sum").item() == -1


@pytest.mark.distributed(world_size=2)
def test_any_strides_and_inference_mode(fabric, transport):
    for side in (3, 60):
        base = torch.arange(6.0 * side * side).view(2, 3, side, side)
        layouts = [
            lambda t: t.contiguous(memory_format=torch.channels_last) if fabric.global_rank else t,
            lambda t: t[..., 1],
            lambda t: t.mT,
            lambda t: t[:1].expand(4, -1, -1, -1),
            lambda t: (t * 1j).conj(),
        ]
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                data = [layout(base * (fabric.global_rank + 1)) for layout in layouts]
                assert_close(fabric.all_reduce(data, reduce_op="sum"), [layout(base * 3) for layout in layouts])
                stacks = [torch.stack([layout(base), layout(base * 2)]) for layout in layouts]
                assert_close(fabric.all_gather(data), stacks)


def test_results_are_new_detached_and_independent():
    fabric = Fabric(accelerator="cpu")
    weight = torch.ones((), requires_grad=True)
    for call in (fabric.all_reduce, fabric.all_gather):
        data = UserDict(a=weight, b=torch.ones(()), c=defaultdict(list, d=torch.ones(2).double()))
        result = call(data)
        assert type(result) is UserDict and result["c"].default_factory is list and not result["a"].requires_grad
        product = weight * result["a"]
        result["b"] += weight
        result["c"]["d"] += 1
        product.sum().backward()
        assert data["a"] is weight and data["b"] == 1 and (data["c"]["d"] == 1).all() and result["a"] == 1


@pytest.mark.distributed(world_size=2)
def test_sync_grads_leaves_constants_detached(fabric):
    x = torch.ones(2, requires_grad=True)
    for call in (fabric.all_reduce, fabric.all_gather):
        result = call({"x": x, "plain": torch.ones(2), "n": 3}, sync_grads=True)
        assert [leaf.requires_grad for leaf in result.values()] == [True, False, False]


@pytest.mark.distributed(world_size=2)
def test_a_bad_leaf_raises_on_every_rank(fabric):
    loop = []
    loop.append(loop)
    bad = [
        ("text", TypeError, r"rank 1: data\['x'\] is a str.*all_gather_object"),
        (np.array(["text"]), TypeError, "all_gather_object"),
        (2**64, ValueError, "64 bits"),
        (torch.ones(2).to_sparse(), TypeError, "to_dense"),
        (loop, SerializationError, "nested too deeply"),
    ]
    for call in (fabric.all_reduce, fabric.all_gather):
        for leaf, kind, message in bad:
            with pytest.raises(kind, match=message):
                call({"x": leaf if fabric.global_rank else 1.0})
    assert fabric.all_reduce(fabric.global_rank).item() == 0.5


@pytest.mark.parametrize(
    ("method", "sides", "message"),
    [
        ("all_reduce", (torch.ones(2, 3), torch.ones(3, 2)), r"\(2, 3\).*\(3, 2\)"),
        ("all_reduce", (torch.ones(1), torch.ones(1).int()), "float32.*int32"),
        ("all_reduce", ({"a": 1}, {"b": 1}), "'a'.*'b'"),
        ("all_reduce", ({"a": 1, "b": []}, {"a": 1}), "empty list"),
        ("all_reduce", ({"a": 1, "b": None}, {"a": 1}), "None"),
        ("all_gather", ([1], (1,)), "list.*tuple"),
        ("all_gather", ([1], {0: 1}), "list.*dict"),
        ("all_gather", (torch.ones(2), torch.ones(3)), "gather_all_tensors"),
    ],
)
def test_differences_are_listed(method, sides, message):
    with pytest.raises(DesyncError, match=f"(?s){message}"):
        cpu_fabric().launch(lambda fabric: getattr(fabric, method)(sides[fabric.global_rank]))


@pytest.mark.distributed(world_size=[2, 5])
def test_a_mean_is_right_at_both_ends_of_the_range(fabric, transport):
    collective, sign = fabric.strategy.collective, (-1) ** fabric.global_rank
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64):
        info = torch.finfo(dtype)
        least, balance = info.tiny * info.eps, (fabric.world_size % 2) / fabric.world_size
        values = torch.tensor([info.max, -info.max, info.max * sign, least, 3, math.inf, math.nan], dtype=dtype)
        expected = torch.tensor([info.max, -info.max, info.max * balance, least, 3, math.inf, math.nan], dtype=dtype)
        if dtype.is_complex:
            values, expected = values[:5], expected[:5]
        for repeats in (1, 30_000):
            mine, wanted = values.repeat(repeats), expected.repeat(repeats)
            scattered = collective.reduce_scatter(torch.empty_like(mine), [mine] * fabric.world_size, "mean")
            for mean in (fabric.all_reduce(mine), collective.all_reduce(mine.clone(), "mean"), scattered):
                assert_close(mean, wanted, rtol=2 * info.eps, atol=0, equal_nan=True)
    assert fabric.all_reduce(1.5e308).item() == pytest.approx(1.5e308)


@pytest.mark.distributed
def test_many_integers_are_exact(fabric):
    def draw(rank):
        generator = torch.Generator().manual_seed(rank)
        small = torch.randint(0, 100, (1100, 1000), generator=generator, dtype=torch.uint8)
        late = small.clone()
        late[-1, -1] = 200
        members = {"fits": small[0].char() // 2, "does not": small[1].char() | 64, "float": torch.ones(3)}
        return {"small": small, "late": late, "turned": small.int().T, "mask": small > 50, **members}

    mine, both = draw(fabric.global_rank), [draw(0), draw(1)]
    totals, means = fabric.all_reduce(mine, reduce_op="sum"), fabric.all_reduce(mine)
    assert_close(mine, both[fabric.global_rank])
    for name, value in mine.items():
        exact = both[0][name].double() + both[1][name].double()
        assert totals[name].dtype == (torch.int64 if name in ("late", "mask", "does not") else value.dtype)
        assert torch.equal(totals[name].double(), exact) and torch.equal(means[name].double(), exact / 2)
    with pytest.raises(OverflowError):
        fabric.all_reduce(torch.arange(2**20 + 1) << 42, reduce_op="sum")


@pytest.mark.distributed
@pytest.mark.slow_unless("shm")
def test_a_reduction_takes_less_than_twice_its_result(fabric, transport):
    def status(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])

    cases = "uint8 sum, bool sum, int32 sum, int64 sum, int16 product, int32 mean, uint8 max, bfloat16 mean"
    for name, op in map(str.split, cases.split(", ")):
        dtype = getattr(torch, name)
        # Larger than the blocks that glibc keeps for reuse, which would hide the peak.
        data = torch.ones((2**23 if dtype is torch.bool else 2**26) // dtype.itemsize, dtype=dtype)
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        size = fabric.all_reduce(data, reduce_op=op).nbytes
        assert status("VmHWM") - before < 1.9 * size, (name, op)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 keeps no places of calls")
@pytest.mark.distributed(world_size=2)
def test_a_discarded_reduction_is_in_place_in_compiled_code(fabric):
    def work(x):
        first, kept, second = x + 0, x + 0, x + 0
        fabric.all_reduce(first, reduce_op="sum")
        abs(fabric.all_reduce(kept, reduce_op="sum"))
        fabric.all_reduce({"second": second}, reduce_op="sum")
        return first + 0, kept + 0, second + 0

    compiled, mine = torch.compile(work, backend="eager"), fabric.global_rank + 1
    for _ in range(2):
        assert [each.item() for each in compiled(torch.tensor(float(mine)))] == [3, mine, 3]
