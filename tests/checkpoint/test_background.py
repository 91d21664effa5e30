"""Saves in the background, and the folder of checkpoints by step."""

import os
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fabricore import Fabric, PerRank
from fabricore.checkpoint import format as file_format
from fabricore.strategies import DDPStrategy, FSDPStrategy
from support import caught_warnings, cpu_fabric, run_python, write_script


def hold_writes():
    """This rank writes no checkpoint file until the event is set."""
    released, write = threading.Event(), file_format.write_file
    file_format.write_file = lambda *args, **kwargs: released.wait(60) and write(*args, **kwargs)
    return released


def train(fabric, model, optimizer):
    optimizer.zero_grad()
    fabric.backward(model(torch.randn(4, 8)).square().mean())
    optimizer.step()


def assert_same(first, second):
    if isinstance(first, dict):
        assert list(first) == list(second)
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        assert type(first) is type(second) and np.array_equal(first, second)


@pytest.mark.parametrize("strategy", ["single_device", "ddp", "fsdp", FSDPStrategy(state_dict_type="full")])
def test_a_background_save_holds_the_state_of_its_call(tmp_path, strategy, monkeypatch):
    monkeypatch.setattr(file_format, "write_file", file_format.write_file)

    def job(fabric):
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        model[2].weight = model[0].weight
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
        state = {"model": model, "optimizer": optimizer, "rng": fabric.rng, "history": [], "array": np.zeros(3)}
        state |= {"mine": PerRank(torch.zeros(2)), "loader": fabric.setup_dataloaders(DataLoader(range(8)))}
        for number in range(3):
            train(fabric, model, optimizer)
            with torch.inference_mode(number == 0):
                fabric.save(tmp_path / f"blocking{number}", state)
                released = hold_writes()
                future = fabric.save(tmp_path / f"background{number}", state, blocking=False)
            train(fabric, model, optimizer)
            state["history"].append(number)
            state["array"] += 1
            state["mine"].obj += 1 + fabric.global_rank
            assert isinstance(future, Future) and not future.done() and not future.cancel()
            assert not (tmp_path / f"background{number}").exists()
            fabric.barrier()
            released.set()

    cpu_fabric(1 if strategy == "single_device" else 2, strategy).launch(job)
    reader = Fabric(accelerator="cpu", devices=1)
    for number in range(3):
        both = [reader.load(tmp_path / f"{kind}{number}") for kind in ("blocking", "background")]
        assert_same(*both)
        assert both[0]["model"]._metadata == both[1]["model"]._metadata


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_failure_reaches_every_rank_once(tmp_path, strategy):
    (tmp_path / "file").touch()
    bad, good = tmp_path / "file/last", tmp_path / "last"

    def job(fabric):
        state = {"model": fabric.setup(nn.Linear(8, 8))}
        assert isinstance(fabric.save(bad, state, blocking=False).exception(), OSError)
        # If one rank has seen the error, none raises it again. If none has, all do.
        future = fabric.save(bad, state, blocking=False)
        if fabric.global_rank == 1:
            with pytest.raises(OSError, match="Cannot write"):
                future.result()
        for later in (fabric.save, fabric.load):
            fabric.save(bad, state, blocking=False)
            with pytest.raises(OSError, match="Cannot write"):
                later(good, state)
        fabric.save(good, state, blocking=False)
        fabric.load(good, state)
        fabric.save(bad, state, blocking=False)

    with pytest.raises(OSError, match="Cannot write the checkpoint"):
        cpu_fabric(2, strategy).launch(job)
    assert good.exists()


def test_a_launch_that_fails_still_finishes_its_save(tmp_path):
    def job(fabric):
        threading.Timer(1.5, hold_writes().set).start()
        fabric.save(tmp_path / "last", {"step": 3}, blocking=False)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        cpu_fabric().launch(job)
    assert torch.load(tmp_path / "last") == {"step": 3}


def test_a_script_that_just_ends_waits_and_fails(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        from fabricore import Fabric

        fabric = Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        fabric.save("good.pt", {"step": 1}, blocking=False)
        os.chdir("/")
        fabric.save(__file__ + "/bad.pt", {"step": 2}, blocking=False)
        """,
    )
    done = run_python(script, cwd=tmp_path, check=False)
    assert done.returncode == 1 and "Cannot write the checkpoint" in done.stderr
    assert torch.load(tmp_path / "good.pt") == {"step": 1}


def test_a_strategy_with_its_own_save_checkpoint_is_called(tmp_path):
    class Marking(DDPStrategy):
        def save_checkpoint(self, path, state, filter=None):
            super().save_checkpoint(path, {**state, "mark": True}, filter)

    def job(fabric):
        with caught_warnings() as texts:
            fabric.save(tmp_path / "last", {}, blocking=False).result()
        return texts

    assert ["do not run in the background" in text for text in cpu_fabric(2, Marking()).launch(job)] == [True]
    assert torch.load(tmp_path / "last") == {"mark": True}


def test_buffers_are_kept_and_tied_weights_share_one(tmp_path):
    fabric, weight = Fabric(accelerator="cpu", devices=1), torch.ones(500, 500)
    snapshots = fabric.strategy.context.saver.background.snapshots
    addresses = [snapshots.take([weight, weight.detach(), torch.ones(n)], True)[0].data_ptr() for n in (1, 2)]
    assert addresses[0] == addresses[1] != weight.data_ptr()
    assert sorted(buffer.numel() for kept in snapshots._buffers.values() for buffer in kept) == [2, 250_000]
    fabric.save(tmp_path / "tied", {"a": weight, "b": weight.detach()}, blocking=False).result()
    assert (tmp_path / "tied").stat().st_size < 1.1 * weight.nbytes


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_checkpoints_are_pruned_and_a_damaged_one_is_skipped(tmp_path, strategy):
    theirs = ["notes.txt", "step-5.ckpt", "step-00000001.ckpt.bak"]
    for name in theirs:
        (tmp_path / name).write_text("mine")

    def steps():
        return [int(name[5:-5]) for name in sorted(os.listdir(tmp_path)) if name not in theirs]

    def job(fabric):
        state = {"model": fabric.setup(nn.Linear(8, 8)), "step": 0}
        checkpoints = fabric.checkpoints(tmp_path, keep=2)
        assert checkpoints.restore(state) is None
        for state["step"] in (0, 9, 10, 100):
            checkpoints.save(state, state["step"])
        checkpoints.wait()
        assert steps() == [10, 100]
        fabric.barrier()
        if fabric.is_global_zero:
            newest = tmp_path / "step-00000100.ckpt"
            os.truncate(next(newest.glob("*/__1_0.distcp")) if newest.is_dir() else newest, 100)
        checkpoints = fabric.checkpoints(tmp_path, keep=1)
        with caught_warnings() as texts:
            assert checkpoints.restore(state) == state["step"] == 10
        assert ["step 100" in text for text in texts] == [True] * fabric.is_global_zero
        # Whether or not it knows of the damage, a series keeps the last whole checkpoint.
        for series, step, left in [(checkpoints, 20, [20, 100]), (fabric.checkpoints(tmp_path, 1), 30, [30, 100])]:
            series.save(state, step).result()
            assert steps() == left
            fabric.barrier()
        checkpoints.save(state, torch.tensor(110))

    cpu_fabric(2, strategy).launch(job)
    assert steps() == [110]
    assert all((tmp_path / name).read_text() == "mine" for name in theirs)


def test_checkpoints_at_a_url_and_bad_arguments(tmp_path):
    fabric = Fabric(accelerator="cpu", devices=1)
    checkpoints = fabric.checkpoints(f"memory://{time.time_ns()}/run[1]", keep=2)
    for step in range(4):
        checkpoints.save({"step": step}, step)
    state = {"step": None}
    assert checkpoints.restore(state) == state["step"] == 3
    assert checkpoints._listed() == {2, 3}
    with pytest.raises(KeyError, match="other"):
        checkpoints.restore({"other": 1})
    with pytest.raises(ValueError, match="keep must be at least 1"):
        fabric.checkpoints(tmp_path, keep=0)
    with pytest.raises(TypeError, match="step must be a whole number"):
        checkpoints.save(state, 1.5)
    with pytest.raises(NotADirectoryError, match="is a file"):
        fabric.checkpoints(__file__).restore(state)
