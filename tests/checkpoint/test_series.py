"""A run never begins again while its folder has a checkpoint, and never removes those of another run."""

import errno
import os
import shutil
import string
import threading
import time
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

from fabricore.checkpoint import format as file_format
from fabricore.checkpoint.storage import StoragePath
from fabricore.errors import FabricoreError, RankDiedError
from fabricore.loggers import CSVLogger
from read_errors import failing_reads
from support import caught_warnings, cpu_fabric, wait_until

both_kinds = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


def new_run():
    return cpu_fabric(1, "auto")


def save_steps(folder, steps, keep=3, **entries):
    series = new_run().checkpoints(folder, keep)
    for step in steps:
        series.save({"step": step, **entries}, step).result()


def steps_in(folder):
    return sorted(int(name[5:13]) for name in os.listdir(folder) if name.startswith("step-"))


@both_kinds
def test_an_error_at_any_read_is_raised_on_all_ranks(tmp_path, strategy):
    errors = [OSError(errno.EIO, "bad disk"), TimeoutError("bad link"), MemoryError("bad luck"), OSError(22, "bad")]

    def job(fabric):
        state, series = {"model": fabric.setup(nn.Linear(2, 2, bias=False))}, fabric.checkpoints(tmp_path)
        for step in (1, 2):
            series.save(state, step).result()
        for number in range(1, 1000):
            error, countdown = errors[number % len(errors)], [number if fabric.global_rank == 1 else -1]
            with failing_reads(tmp_path, countdown, error):
                try:
                    assert series.restore(state) == 2
                    assert fabric.broadcast(countdown[0], 1) > 0
                    return number
                except type(error) as raised:
                    assert "bad" in str(raised) and "damaged" not in str(raised)

    assert cpu_fabric(2, strategy).launch(job) > 10


@pytest.mark.parametrize("method", ["info", "ls", "_open"])
@pytest.mark.parametrize("error", [PermissionError("403 Forbidden"), fsspec.exceptions.FSTimeoutError()])
def test_an_outage_of_a_store_is_raised(method, error):
    url = f"memory://outage-{time.time_ns()}"
    save_steps(url, [100])
    with mock.patch.object(MemoryFileSystem, method, side_effect=error), pytest.raises(type(error)):
        new_run().checkpoints(url).restore({"step": 0})
    assert new_run().checkpoints(url).restore({"step": 0}) == 100


def test_a_folder_that_cannot_be_listed_is_not_empty(tmp_path):
    save_steps(tmp_path, [100])
    with mock.patch("os.listdir", side_effect=PermissionError(errno.EACCES, "denied")), pytest.raises(PermissionError):
        new_run().checkpoints(tmp_path).restore({})


class Edited:
    def __setstate__(self, state):
        raise FileNotFoundError("the vocabulary")


def test_what_cannot_be_unpickled_is_no_damage(tmp_path):
    (edited := Edited()).size = 1
    with caught_warnings(), mock.patch.object(Edited, "__deepcopy__", lambda self, _: self, create=True):
        fabric = new_run()
        fabric.checkpoints(tmp_path).save({"other": [edited, string.Template("")]}, 1)
        fabric.teardown()
    with pytest.raises(Exception, match="weights_only=False"):
        new_run().checkpoints(tmp_path).restore({})
    with pytest.raises(FileNotFoundError, match="the vocabulary"):
        new_run().checkpoints(tmp_path).restore({}, weights_only=False)


def test_damaged_checkpoints_stay_and_stop_the_run_if_they_are_all(tmp_path):
    save_steps(tmp_path, [1, 2, 3])
    os.truncate(tmp_path / "step-00000003.ckpt", 100)
    series = new_run().checkpoints(tmp_path, keep=1)
    with pytest.warns(UserWarning, match="step 3"):
        assert series.restore({}) == 2
    series.save({}, 4).result()
    assert steps_in(tmp_path) == [3, 4]
    (tmp_path / "step-00000004.ckpt").write_bytes(bytes(1000))
    (tmp_path / "step-00000005.ckpt/shards-0123456789abcdef").mkdir(parents=True)
    series = new_run().checkpoints(tmp_path, keep=1)
    with pytest.raises(FabricoreError, match=r"All 3 checkpoint.* are damaged.*another folder"):
        series.restore({})
    with pytest.raises(FileExistsError):
        series.save({}, 6)
    assert steps_in(tmp_path) == [3, 4, 5]


def test_a_second_run_neither_removes_nor_replaces_those_of_the_first(tmp_path):
    early = new_run().checkpoints(tmp_path)
    assert early.restore({}) is None
    save_steps(tmp_path, [100, 200])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def second(fabric):
        for step in (1, 200, 300):
            with pytest.raises(FileExistsError, match=r"another run, up to step 200.*`restore`.*another folder"):
                fabric.checkpoints(tmp_path, keep=1).save({}, step)

    cpu_fabric().launch(second)
    with pytest.raises(FileExistsError, match="another run"):
        early.save({}, 300)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_each_launch_is_a_run(tmp_path):
    fabric = new_run()
    fabric.launch(lambda fabric: [fabric.checkpoints(tmp_path, 1).save({}, step).result() for step in (1, 2)])
    with pytest.raises(FileExistsError, match="another run"):
        fabric.launch(lambda fabric: fabric.checkpoints(tmp_path, 1).save({}, 3))
    assert steps_in(tmp_path) == [2]


@both_kinds
def test_restore_beside_a_job_that_prunes(tmp_path, strategy):
    def write(fabric):
        state, series = {"model": fabric.setup(nn.Linear(2, 2)), "step": 0}, fabric.checkpoints(tmp_path / "run", 1)
        while not fabric.broadcast((tmp_path / "stop").exists()):
            state["step"] += 1
            series.save(state, state["step"]).result()
            (tmp_path / "started").touch()
            time.sleep(0.02)

    def read(fabric):
        state, steps = {"model": fabric.setup(nn.Linear(2, 2)), "step": 0}, set()
        while len(steps) < 25:
            steps.add(step := fabric.checkpoints(tmp_path / "run").restore(state))
            assert step == state["step"]

    (writer := threading.Thread(target=cpu_fabric(1, strategy).launch, args=(write,))).start()
    try:
        wait_until((tmp_path / "started").exists)
        cpu_fabric(2, strategy).launch(read)
    finally:
        (tmp_path / "stop").touch()
        writer.join()


@both_kinds
def test_ranks_that_cannot_see_a_checkpoint_are_named(tmp_path, strategy):
    def job(fabric):
        state = {"model": fabric.setup(nn.Linear(2, 2))}
        fabric.checkpoints(tmp_path / "full/run").save(state, 5).result()
        for blind in (0, 1):
            (folder := tmp_path / ("empty" if fabric.global_rank == blind else "full")).mkdir(exist_ok=True)
            os.chdir(folder)
            with pytest.raises(FileNotFoundError, match=f"rank {blind} cannot see .*all ranks share"):
                fabric.load("run/step-00000005.ckpt", state)
            # As on two hosts, one path leads to different folders.
            with mock.patch.object(StoragePath, "absolute", lambda self: self):
                series = fabric.checkpoints("run")
            with pytest.raises(FileNotFoundError, match=f"rank {blind} cannot see"):
                series.restore(state)

    cpu_fabric(2, strategy).launch(job)


def test_ranks_check_their_own_copies_in_full(tmp_path):
    def job(fabric):
        state = {"tensors": [torch.full((4,), 1.5 + number) for number in range(2)]}
        fabric.save(tmp_path / "last", state)
        (folder := tmp_path / str(fabric.global_rank)).mkdir()
        os.chdir(folder)
        for tensor in state["tensors"]:
            old = tensor.numpy().tobytes()
            Path("last").write_bytes(
                (tmp_path / "last").read_bytes().replace(old, bytes(16) if fabric.local_rank else old)
            )
            with pytest.raises(FabricoreError, match="damaged"):
                fabric.load("last", {"tensors": []})

    cpu_fabric().launch(job)


def test_a_checkpoint_that_is_whole_has_not_failed(tmp_path, capfd):
    def job(fabric):
        with mock.patch.object(StoragePath, "discard", side_effect=OSError("no right to remove")):
            for step in (1, 2):
                fabric.checkpoints(tmp_path, keep=1).save({}, step).result()
        write = file_format.write_file

        def write_and_lose_a_rank(*args):
            write(*args)
            (tmp_path / "written").touch()
            time.sleep(0.5)

        file_format.write_file = write_and_lose_a_rank
        fabric.save(tmp_path / "last", {"step": 3}, blocking=False)
        if fabric.global_rank == 1:
            wait_until((tmp_path / "written").exists)
            os._exit(1)
        fabric.barrier()

    with pytest.raises(RankDiedError):
        cpu_fabric(3).launch(job)
    assert torch.load(tmp_path / "last") == {"step": 3}
    assert "has failed" not in capfd.readouterr().err


def test_a_log_has_every_step_that_a_checkpoint_has(tmp_path):
    def job(fabric):
        series = fabric.checkpoints(tmp_path / "run")
        for step in range((series.restore({}) or 0) + 1, 6):
            fabric.log("loss", step, step)
            series.save({}, step).result()
            if step == 2:
                os._exit(1)
            fabric.barrier()
        fabric.log("loss", 6, 6)
        fabric.save(tmp_path / "last", {})
        return Path(fabric.logger.log_dir, "metrics.csv").read_text().split()

    rows = cpu_fabric(loggers=CSVLogger(tmp_path), max_restarts=1).launch(job)
    assert rows == ["loss,step", *(f"{step},{step}" for step in range(1, 7))]
    shutil.rmtree(tmp_path / "lightning_logs/version_0")
    assert not os.listdir(tmp_path / "lightning_logs")
