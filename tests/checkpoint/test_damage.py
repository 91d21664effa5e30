"""A damaged checkpoint is refused before anything is loaded, and two jobs may save to one path."""

import contextlib
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fabricore import Fabric
from fabricore.checkpoint import shield
from fabricore.checkpoint.sharded import consolidate
from fabricore.errors import FabricoreError
from fabricore.launch.signals import Terminated
from fabricore.training.dtensor import local_part
from support import cpu_fabric, wait_until


def layers(value=None, width=4):
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
    for parameter in model.parameters() if value is not None else ():
        nn.init.constant_(parameter, value)
    return model


def values_of(model):
    return torch.cat([local_part(parameter.detach()).flatten() for parameter in model.parameters()])


def flip(path, bit):
    with open(path, "r+b") as file:
        file.seek(bit // 8)
        byte = file.read(1)[0]
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


def outcomes_of_flips(fabric, checkpoint, file, flips):
    """Each load gives the saved values, or else raises and changes nothing."""
    model, outcomes = fabric.setup(layers()), Counter()
    fabric.load(checkpoint, {"model": model})
    saved, bits = values_of(model), range(8 * file.stat().st_size)
    for bit in random.Random(0).sample(bits, min(flips, len(bits))):
        for parameter in model.parameters():
            local_part(parameter.detach()).zero_()
        if fabric.is_global_zero:
            flip(file, bit)
        state = {"model": model, "step": 0}
        try:
            fabric.load(checkpoint, state)
            assert torch.equal(values_of(model), saved) and state["step"] == 7, bit
            outcomes["same"] += 1
        except FabricoreError as error:
            assert "damaged" in str(error) and checkpoint.name in str(error), (bit, error)
            assert not values_of(model).any() and state["step"] == 0, (bit, error)
            outcomes["refused"] += 1
        if fabric.is_global_zero:
            flip(file, bit)
    return outcomes


@pytest.mark.parametrize(
    ("devices", "strategy", "pattern", "flips"),
    [
        (1, "auto", "", 1500),
        (2, "fsdp", "", 150),
        (2, "fsdp", "index.pt", 100),
        (2, "fsdp", "shards-*/.metadata", 30),
        (2, "fsdp", "shards-*/__1_0.distcp", 300),
    ],
)
def test_one_flipped_bit_never_loads(tmp_path, devices, strategy, pattern, flips):
    path = tmp_path / "last.ckpt"

    def job(fabric):
        fabric.save(path, {"model": fabric.setup(layers()) if pattern else layers(1.5), "step": 7})
        return outcomes_of_flips(fabric, path, next(path.glob(pattern)) if pattern else path, flips)

    if not pattern and devices > 1:
        Fabric(accelerator="cpu", devices=1).save(path, {"model": layers(), "step": 7})
        outcomes = cpu_fabric(devices, strategy).launch(outcomes_of_flips, path, path, flips)
    else:
        outcomes = cpu_fabric(devices, strategy).launch(job)
    assert outcomes["refused"] > flips / 5


def test_other_readers_refuse_a_flipped_weight(tmp_path):
    plain, sharded, fabric = tmp_path / "raw.pt", tmp_path / "sharded", Fabric(accelerator="cpu", devices=1)
    torch.save(layers(1.5).state_dict(), plain)
    cpu_fabric(2, "fsdp").launch(lambda fabric: fabric.save(sharded, {"model": fabric.setup(layers(1.5))}))
    shard = next(sharded.glob("*/__0_0.distcp"))
    for file in (plain, shard):
        flip(file, 8 * file.read_bytes().index(torch.full((4,), 1.5).numpy().tobytes()))
    with pytest.raises(FabricoreError, match="damaged"):
        fabric.load_raw(plain, layers())
    with pytest.raises(FabricoreError, match=r"damaged.*__0_0\.distcp"):
        consolidate(sharded, tmp_path / "whole.pt")
    assert not (tmp_path / "whole.pt").exists()


def test_files_without_crcs_load(tmp_path):
    fabric, state = Fabric(accelerator="cpu", devices=1), {"weights": torch.arange(5.0)}
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, tmp_path / "unsummed.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    fabric.save(f"{tmp_path}/new/", state)
    refuses_old = torch.__version__ >= (2, 16)
    if refuses_old:
        with pytest.raises(FabricoreError, match=r"before PyTorch 1\.6.*weights_only=False"):
            fabric.load(tmp_path / "old.pt")
    for name, weights_only in [("old.pt", not refuses_old), ("unsummed.pt", True), ("new/", True)]:
        assert fabric.load(f"{tmp_path}/{name}", weights_only=weights_only)["weights"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.slow
def test_two_jobs_that_save_to_one_path_leave_a_whole_checkpoint(tmp_path, has_locks):
    rounds = 8

    def job(fabric, value):
        if not has_locks:
            import fcntl

            def refuse(*_):
                raise OSError(38, "Function not implemented")

            fcntl.flock = refuse
        model, target = fabric.setup(layers(value)), fabric.setup(layers())
        for number in range(rounds):
            # Both jobs make each path's first save together, and then go on without waiting.
            (tmp_path / f"{number}-{value}").touch()
            wait_until((tmp_path / f"{number}-{3 - value}").exists, timeout=30)
            for _ in range(3):
                fabric.save(tmp_path / f"{number}.ckpt", {"model": model, "value": value})
                state = {"model": target, "value": 0}
                fabric.load(tmp_path / f"{number}.ckpt", state)
                assert values_of(target).unique().tolist() == [state["value"]]

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda value: cpu_fabric(2, "fsdp").launch(job, value), (1, 2)))
    for number in range(rounds):
        path = tmp_path / f"{number}.ckpt"
        content = Fabric(accelerator="cpu", devices=1).load(path)
        assert content["model"]["1.bias"].unique().tolist() == [content["value"]]
    cpu_fabric(2, "fsdp").launch(lambda fabric: fabric.save(path, {"model": fabric.setup(layers())}))
    assert not has_locks or len(list(path.rglob("*"))) == 5


def test_an_interrupt_in_the_start_of_the_file_thread_stays_what_it_is(monkeypatch):
    def interrupt(*_):
        raise Terminated

    def start(_):
        # This is where `Thread.start` waits, at the one instant when that does not hold its lock.
        event = threading.Event()
        event._cond._acquire_restore = interrupt
        event.wait(0)

    monkeypatch.setattr(shield._Worker, "start", start)
    with pytest.raises(Terminated):
        shield.shielded(list)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_sigterm_in_a_save_or_load_stays_what_it_is(tmp_path, strategy):
    def terminate(*_):
        raise Terminated

    def job(fabric):
        state, draw, seen = {"model": fabric.setup(layers(width=500))}, random.Random(0), 0
        signal.signal(signal.SIGALRM, terminate)
        fabric.save(tmp_path / "last", state)
        for number in range(60):
            with contextlib.suppress(Terminated):
                signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-4, 8e-3))
                (fabric.save if number % 3 else fabric.load)(tmp_path / "last", state)
                signal.setitimer(signal.ITIMER_REAL, 0)
                continue
            seen += 1
        fabric.load(tmp_path / "last", state)
        return seen

    def alone(fabric):
        from fabricore.collectives.communicator import Communicator

        # A group does not survive an interrupt, and this test needs many.
        fabric.strategy.context.saver._world = Communicator.solo
        return job(fabric)

    assert cpu_fabric(1, strategy).launch(alone) > 10
