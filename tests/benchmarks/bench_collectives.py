"""Collectives on one host. The ranks run under mpiexec, so that MPI takes its turns in the same processes."""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from fabricore import Fabric
from harness import Row, interleave, rows_against

MIB = 2**20


def checked_sum(fabric, count, reducers):
    """Timed calls add up zeros, which cannot overflow. So first each reducer must get a real sum right."""
    tensor = torch.zeros(count)
    pattern = torch.arange(count) % 100
    # mpi4py takes longer to convert a tensor than to reduce it, so it gets an array over the same memory.
    calls = {name: functools.partial(f, tensor.numpy() if name == "MPI" else tensor) for name, f in reducers.items()}
    for reduce in calls.values():
        tensor.copy_(pattern + fabric.global_rank)
        reduce()
        assert torch.equal(tensor, (pattern * fabric.world_size + sum(range(fabric.world_size))).float())
    tensor.zero_()
    return calls


def checked_gather(fabric, make, gatherers):
    mine, expected = make(fabric.global_rank), [make(rank) for rank in range(fabric.world_size)]
    for gather in gatherers.values():
        torch.testing.assert_close(gather(mine), expected, rtol=0, atol=0)
    return {name: lambda gather=gather: gather(mine) for name, gather in gatherers.items()}


def torch_gather(obj):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, obj)
    return gathered


def small_dict(rank):
    return {"rank": rank, "loss": 0.25, "step": 100}


def one_tensor(mebibytes):
    return lambda rank: torch.full((mebibytes * MIB // 4,), float(rank))


def many_tensors(count):
    return lambda rank: [torch.full((16,), float(rank + index)) for index in range(count)]


def beside_mpi(fabric):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    barriers = {"fabricore": fabric.barrier, "gloo": dist.barrier, "MPI": world.Barrier}
    rows = rows_against("`barrier`", interleave(barriers), {"gloo": 40, "MPI": 1})

    reducers = {
        "fabricore": fabric.strategy.collective.all_reduce,
        "gloo": dist.all_reduce,
        "MPI": functools.partial(world.Allreduce, MPI.IN_PLACE),
    }
    listed = {4: ("4 B", 20, 0.5), 2**14: ("16 KiB", None, 1), MIB: ("1 MiB", 8, 1.2), 64 * MIB: ("64 MiB", 3, 1.5)}
    for size in (4, 256, 2**12, 2**14, 2**16, 2**18, MIB, 8 * MIB, 64 * MIB):
        source, target = torch.zeros(2, size // 4)
        contenders = checked_sum(fabric, size // 4, reducers)
        samples = interleave({**contenders, "a copy": lambda source=source, target=target: target.copy_(source)})
        rows += rows_against(
            "In-place all_reduce, 2 ranks", samples, dict.fromkeys(["gloo", "MPI", "a copy"]), size=size
        )
        if size in listed:
            label, gloo, mpi = listed[size]
            rows += rows_against(f"In-place `all_reduce`, {label}", samples, {"gloo": gloo, "MPI": mpi, "a copy": None})

    gatherers = {"fabricore": fabric.all_gather_object, "torch": torch_gather, "mpi4py": world.allgather}
    for label, make, target, rounds in [
        ("small dict", small_dict, 50, 9),
        ("a 64 MiB tensor", one_tensor(64), 8, 5),
        ("1,000 small tensors", many_tensors(1000), 15, 5),
    ]:
        samples = interleave(checked_gather(fabric, make, gatherers), rounds)
        rows += rows_against(
            f"`all_gather_object`, {label}", samples, {"torch": target, "mpi4py": 1 if make is small_dict else None}
        )
    return rows


def on_torch_transport(fabric):
    assert fabric.strategy.collective.transport == "torch"
    gatherers = {"fabricore": fabric.all_gather_object, "torch": torch_gather}
    rows = []
    for label, make, target in [("small dict", small_dict, 1), ("a 64 MiB tensor", one_tensor(64), 3)]:
        samples = interleave(checked_gather(fabric, make, gatherers), 7)
        rows += rows_against(f"torch transport: `all_gather_object`, {label}", samples, {"torch": target})
    reducers = {"fabricore": fabric.strategy.collective.all_reduce, "gloo": dist.all_reduce}
    samples = interleave(checked_sum(fabric, 16 * MIB, reducers), 15)
    return rows + rows_against("torch transport: `all_reduce`, 64 MiB", samples, {"gloo": 1.1}, at_most=True)


def crowded(fabric, label):
    reducers = {"fabricore": fabric.strategy.collective.all_reduce, "gloo": dist.all_reduce}
    works = {
        "`barrier`": {"fabricore": fabric.barrier, "gloo": dist.barrier},
        "`all_gather_object`": checked_gather(
            fabric, small_dict, {"fabricore": fabric.all_gather_object, "gloo": torch_gather}
        ),
        "`all_reduce`, 4 B": checked_sum(fabric, 1, reducers),
        "`all_reduce`, 1 MiB": checked_sum(fabric, MIB // 4, reducers),
        "`all_reduce`, 64 MiB": checked_sum(fabric, 16 * MIB, reducers),
    }
    return [
        row
        for work, both in works.items()
        for row in rows_against(f"{label}: {work}", interleave(both, 5), {"gloo": 1})
    ]


def peak_extra_memory(work):
    def status(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    result = work()
    return status("VmHWM") - before, result


def growth(fabric):
    """Ten times the payload should cost ten times as much."""
    gather = {"fabricore": fabric.all_gather_object}
    rows = []
    for large, small, make, unit in [(640, 64, one_tensor, "MiB"), (10_000, 1000, many_tensors, "tensors")]:
        both = {count: checked_gather(fabric, make(count), gather)["fabricore"] for count in (large, small)}
        samples = interleave(both, 5)
        work, peer = f"`all_gather_object`, {large:,} {unit}", f"itself, {small:,} {unit}"
        rows.append(Row(work, peer, samples[large], samples[small], 12.5, at_most=True))
        if unit == "MiB":
            for count, function in both.items():
                peak, result = peak_extra_memory(function)
                size = sum(tensor.nbytes for tensor in result)
                rows.append(
                    Row(f"Peak extra memory, gathering {count} MiB", "the result", [peak], [size], 1.25, True, "B")
                )
    fabric.barrier()
    wall, processor = time.perf_counter(), time.process_time()
    if fabric.global_rank:
        time.sleep(1)
    fabric.barrier()
    used, waited = time.process_time() - processor, time.perf_counter() - wall
    return [*rows, Row("CPU time of a waiting rank", "the wait", [used], [waited], 0.05, at_most=True)]


@contextlib.contextmanager
def busy_neighbour():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            yield
        finally:
            neighbour.kill()


def launch(function, *args, devices=2):
    return Fabric(accelerator="cpu", strategy="ddp", devices=devices).launch(function, *args)


def measure():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.pickle"
        subprocess.run(
            [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, __file__, path], check=True
        )
        rows = pickle.loads(path.read_bytes())
    rows += launch(growth)
    for devices in (4, 8):
        rows += launch(crowded, f"{devices} ranks", devices=devices)
    with busy_neighbour():
        rows += launch(crowded, "Busy neighbour")
    os.environ["FABRICORE_TRANSPORT"] = "torch"
    try:
        return rows + launch(on_torch_transport)
    finally:
        del os.environ["FABRICORE_TRANSPORT"]


if __name__ == "__main__":
    fabric = Fabric(accelerator="cpu")
    measured = fabric.launch(beside_mpi)
    if fabric.is_global_zero:
        Path(sys.argv[1]).write_bytes(pickle.dumps(measured))
