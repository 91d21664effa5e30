import collections
import dataclasses
import enum
import functools
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from fabricore import Fabric
from fabricore.errors import SerializationError
from support import cpu_fabric

MIB = 2**20


class Tagged(torch.Tensor):
    pass


def assortment(rank, length):
    base = torch.arange(length * 6.0).reshape(length, 6) + rank
    array = base.numpy()
    return {
        "dtypes": [base.to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool)],
        "views": [base[:, 2], base.T, base[:0], base[0, 0], base[:1].expand(3, 6), (base * 1j).conj()],
        "channels_last": base.reshape(1, 6, length, 1).repeat(2, 1, 1, 2).to(memory_format=torch.channels_last),
        "sparse": base.to_sparse(),
        "parameter": torch.nn.Parameter(base.clone()),
        "arrays": [array, array.T, array[::2, 1], array[:0], np.array(rank), array.astype(">i4")],
    }


@pytest.mark.distributed(world_size=[1, 3])
@pytest.mark.parametrize("length", [2, 30_000])
@pytest.mark.slow_unless("world_size=3")
def test_tensors_and_arrays_arrive_equal_by_every_route(fabric, transport, length):
    me, ranks, last = fabric.global_rank, range(fabric.world_size), fabric.world_size - 1
    mine = assortment(me, length)
    routes = [
        *zip(fabric.all_gather_object(mine), ranks, strict=True),
        *zip(fabric.gather_object(mine, last) or (), ranks, strict=False),
        (fabric.broadcast(mine, last), last),
        (fabric.scatter_object([assortment(rank + 1, length) for rank in ranks], last), me + 1),
    ]
    for received, rank in routes:
        expected = assortment(rank, length)
        for ours, theirs in zip(received.pop("arrays"), expected.pop("arrays"), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
            assert ours.flags.owndata and ours.flags.writeable
        for ours, theirs in zip(received.pop("dtypes"), expected.pop("dtypes"), strict=True):
            assert ours.dtype == theirs.dtype and torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
        torch.testing.assert_close(received, expected, rtol=0, atol=0)
        assert received["channels_last"].is_contiguous(memory_format=torch.channels_last)
        assert type(received["parameter"]) is torch.nn.Parameter and received["parameter"].requires_grad


@pytest.mark.distributed(world_size=[1, 2])
@pytest.mark.parametrize("length", [4, 100_000])
def test_results_own_exactly_their_memory(fabric, transport, length):
    whole = torch.ones(10, length)
    row, array = whole[3], np.ones(length)
    gathered = fabric.all_gather_object([row, row, array, array])
    fabric.all_gather_object(torch.zeros(2 * length))
    for first, second, third, fourth in gathered:
        assert first is second and third is fourth
        assert first.untyped_storage().nbytes() == 4 * length
        assert first.sum() == length == third.sum()
        first.zero_().resize_(2 * length)
        third[:] = 0
    assert whole.all() and array.all()


@pytest.mark.distributed(world_size=2)
def test_unusual_values(fabric):
    tagged = torch.ones(3).as_subclass(Tagged)
    tagged.label = "mine"
    values = {
        "tagged": tagged,
        "graph": torch.ones(2, requires_grad=True) * 3,
        "meta": torch.empty(5, device="meta"),
        "objects": np.array([{"a": 1}, None]),
        "records": np.array([(1, "2020-01-02")], dtype=[("n", "i2"), ("day", "M8[D]")]),
        "masked": np.ma.array([1, 2], mask=[0, 1]),
        "closure": lambda rank=fabric.global_rank: (rank, torch.ops.aten.add(1, 2), torch.backends.cudnn.enabled),
        "module": torch.ops,
    }
    values["cycle"] = values
    got = fabric.broadcast(values, 1)
    assert type(got["tagged"]) is Tagged and got["tagged"].label == "mine"
    assert got["graph"].requires_grad and got["graph"].tolist() == [3, 3]
    assert got["meta"].is_meta and got["module"] is torch.ops and got["cycle"] is got
    assert got["objects"].tolist() == [{"a": 1}, None] and got["masked"].tolist() == [1, None]
    assert got["records"].tolist() == values["records"].tolist()
    assert got["closure"]() == (1, 3, True)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_classes_that_cannot_be_imported_keep_their_identity_and_are_not_altered(strategy):
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Record:
        rank: int
        colour: Colour
        setting = "caller"

        def double(self):
            return 2 * self.rank

    Pair = collections.namedtuple("Pair", "left right")

    def work(fabric):
        Record.setting = fabric.global_rank
        gathered = fabric.all_gather_object(Pair(Record(fabric.global_rank, Colour.RED), None))
        assert [(type(pair), pair.left) for pair in gathered] == [(Pair, Record(rank, Colour.RED)) for rank in (0, 1)]
        assert Record.setting == fabric.global_rank
        return gathered

    before = dict(vars(Record))
    result = cpu_fabric(strategy=strategy).launch(work)
    assert type(result[1]) is Pair and result[1].left == Record(1, Colour.RED)
    assert dict(vars(Record)) == before


@pytest.mark.distributed(world_size=2)
def test_a_class_that_only_one_rank_has(fabric):
    class Local:
        origin = fabric.global_rank

    method = Local.__dict__["origin"]
    first, again = fabric.all_gather_object(Local()), fabric.all_gather_object(Local())
    assert [obj.origin for obj in first] == [0, 1] and Local.origin is method
    assert type(first[fabric.global_rank]) is Local
    assert [type(obj) for obj in first] == [type(obj) for obj in again]


@pytest.mark.distributed(world_size=3)
def test_what_cannot_be_sent_raises_on_every_rank_and_the_group_stays_usable(fabric, transport):
    deep = functools.reduce(lambda inner, _: [inner], range(100_000), [])
    # 4 TiB of visible elements, in 4 bytes.
    vast = torch.zeros(1).expand(2**40)
    for bad, reason in [(threading.Lock(), "rank 1.*lock"), (deep, "nested too deeply"), (vast, "limit of 16 GiB")]:
        mine = bad if fabric.global_rank == 1 else bytes(MIB)
        for call in (
            fabric.all_gather_object,
            fabric.gather_object,
            functools.partial(fabric.broadcast, src=1),
            lambda obj: fabric.scatter_object([0, 0, obj], src=1),
        ):
            with pytest.raises(SerializationError, match=reason):
                call(mine)
            assert fabric.all_gather_object(fabric.global_rank) == [0, 1, 2]


def test_the_limit_counts_all_ranks_and_can_be_set(monkeypatch):
    monkeypatch.setenv("FABRICORE_MAX_OBJECT_BYTES", "1.5 MiB")

    def work(fabric):
        assert len(fabric.broadcast(bytes(MIB))) == MIB
        fabric.all_gather_object(bytes(MIB))

    with pytest.raises(SerializationError, match=r"2 MiB, over the limit of 1\.5 MiB"):
        cpu_fabric().launch(work)
    monkeypatch.setenv("FABRICORE_MAX_OBJECT_BYTES", "lots")
    with pytest.raises(ValueError, match="FABRICORE_MAX_OBJECT_BYTES='lots'"):
        cpu_fabric().launch(work)


class FailsToLoad:
    def __reduce__(self):
        return os.stat, ("/no/such/file",)


def test_what_cannot_be_unpickled_says_so():
    with pytest.raises(SerializationError, match=r"cannot unpickle.*FileNotFoundError"):
        Fabric(accelerator="cpu").all_gather_object(FailsToLoad())


def _resident(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("kind", ["tensor", "strided", "array", "many"])
def test_no_whole_copy_is_made_besides_the_result(fabric, transport, kind):
    payload = {
        "tensor": lambda: torch.ones(16 * MIB),
        "strided": lambda: torch.ones(16 * MIB, 2)[:, 0],
        "array": lambda: np.ones(16 * MIB, np.float32),
        "many": lambda: [torch.ones(2**13) for _ in range(2**11)],
    }[kind]()
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    result = fabric.all_gather_object(payload)
    assert len(result) == 2 and _resident("VmHWM") - before <= 1.25 * 128 * MIB


@pytest.mark.distributed(world_size=2)
@pytest.mark.slow
def test_a_payload_above_2_gib(fabric, transport):
    size = 2**31 + 12_345
    payload = None
    if fabric.global_rank == 1:
        payload = np.zeros(size, np.uint8)
        payload[[0, 2**31, -1]] = 1, 2, 3
    gathered = fabric.gather_object(payload)
    if fabric.global_rank == 0:
        assert len(gathered[1]) == size and np.count_nonzero(gathered[1]) == 3
        assert gathered[1][[0, 2**31, -1]].tolist() == [1, 2, 3]


@pytest.mark.gpu
@pytest.mark.distributed(world_size=2, accelerator="cuda")
def test_tensors_land_on_the_cpu_or_the_receivers_own_gpu(fabric):
    for on_cpu, on_gpu in fabric.all_gather_object((torch.ones(1), torch.ones(1, device=fabric.device))):
        assert (on_cpu.device.type, on_gpu.device) == ("cpu", fabric.device)
