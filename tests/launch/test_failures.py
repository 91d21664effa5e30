"""What the caller of `launch(fn)` gets when something goes wrong, and what becomes of the ranks."""

import atexit
import contextlib
import dataclasses
import json
import multiprocessing.util
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from fabricore.errors import RankDiedError, RemoteError
from support import cpu_fabric, is_alive, printed, started, wait_until, write_script


class TwoArguments(Exception):
    def __init__(self, step, loss):
        super().__init__(f"step {step} gave {loss}")
        self.step = step


class Prefixing(Exception):
    def __init__(self, text):
        super().__init__(f"failed: {text}")


class KeywordOnly(OSError):
    def __init__(self, *, path):
        super().__init__(2, "gone", path)


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock, self.step = threading.Lock(), 3


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    step: int


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


class Falsy(BaseException):
    def __bool__(self):
        return False


def fail_on_rank_1(fabric, make):
    if fabric.global_rank == 1:
        raise make()
    fabric.barrier()


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError("bad"),
        lambda: KeyError("key"),
        lambda: TwoArguments(3, 0.5),
        lambda: Prefixing("once"),
        lambda: KeywordOnly(path="/data"),
        lambda: HoldsALock(),
        lambda: Frozen(3),
        lambda: Falsy("still an error"),
        lambda: RuntimeError("x" * 30_000_000),
        lambda: SystemExit(3),
        lambda: KeyboardInterrupt(),
        lambda: StopIteration(4),
        lambda: json.JSONDecodeError("bad", "doc", 1),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: subprocess.CalledProcessError(returncode=2, cmd="ls"),
        lambda: torch.OutOfMemoryError("full"),
    ],
    ids=lambda make: type(make()).__name__,
)
def test_an_exception_arrives_as_it_was(make):
    expected = make()
    with pytest.raises(type(expected)) as caught:
        cpu_fabric().launch(fail_on_rank_1, make)
    error = caught.value
    assert type(error) is type(expected) and str(error) == str(expected)
    assert all(getattr(error, name, None) == getattr(expected, name, None) for name in ("step", "code", "filename"))
    assert (error.remote_rank, error.other_failures) == (1, {})
    assert "rank 1" in printed(error) and "in fail_on_rank_1" in printed(error)


def test_exceptions_that_resist():
    with pytest.raises(Unprintable):
        cpu_fabric().launch(fail_on_rank_1, Unprintable)

    def unpicklable_class():
        return type("Unpicklable", (Exception,), {"lock": threading.Lock()})("the text")

    with pytest.raises(RemoteError, match=r"(?s)rank 1 .*Unpicklable: the text.*fail_on_rank_1"):
        cpu_fabric().launch(fail_on_rank_1, unpicklable_class)


def test_a_frozen_exception_keeps_its_cause():
    def work(fabric):
        raise Frozen(3) from KeyError("first")

    with pytest.raises(Frozen) as caught:
        cpu_fabric(1).launch(work)
    assert caught.value.__cause__.args == ("first",)


def test_the_chain_and_a_local_class_survive():
    class Local(Exception):
        pass

    def work(fabric):
        try:
            try:
                raise HoldsALock
            except HoldsALock:
                {}["missing"]
        except KeyError as error:
            raise Local(threading.Lock()) from error

    with pytest.raises(Local) as caught:
        cpu_fabric(1).launch(work)
    assert type(caught.value.__cause__) is KeyError and type(caught.value.__cause__.__context__) is HoldsALock


def test_the_earliest_failure_is_raised_and_the_others_are_attached(tmp_path):
    def work(fabric):
        if fabric.global_rank == 2:
            raise KeyError("first")
        with pytest.raises(RemoteError):
            fabric.barrier()
        if fabric.global_rank == 0:
            raise OSError("second")
        fabric.barrier()

    with pytest.raises(KeyError) as caught:
        cpu_fabric(3).launch(work)
    assert {rank: type(error) for rank, error in caught.value.other_failures.items()} == {0: OSError}
    assert "OSError: second" in printed(caught.value)


@pytest.mark.parametrize(
    "victim", ["plain torch", "wraps the error", "root rank has a barrier in finally", "tears down"]
)
@pytest.mark.parametrize("root_rank", ["raises", "dies"])
def test_always_the_root_cause(transport, victim, root_rank):
    def work(fabric):
        if fabric.global_rank == 1:
            try:
                os.kill(os.getpid(), signal.SIGSEGV) if root_rank == "dies" else int("root cause")
            finally:
                if victim == "root rank has a barrier in finally":
                    fabric.barrier()
                if victim == "tears down":
                    fabric.teardown()
                    time.sleep(0.3)
        if victim == "plain torch":
            dist.all_reduce(torch.ones(1))
        try:
            fabric.all_reduce(1)
        except RuntimeError as error:
            if victim == "wraps the error":
                raise OSError("victim") from error
            raise

    with pytest.raises(RankDiedError if root_rank == "dies" else ValueError, match=r"SIGSEGV|root cause"):
        cpu_fabric().launch(work)


def test_busy_ranks_run_their_finally_blocks_and_stubborn_ones_are_killed(tmp_path):
    def work(fabric):
        try:
            pids = fabric.all_gather_object(os.getpid())
            if fabric.global_rank == 0:
                raise ValueError(pids)
            if fabric.global_rank == 2:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                sum(range(10**15))
            time.sleep(100)
        finally:
            time.sleep(0.4)
            (tmp_path / str(fabric.global_rank)).touch()

    with pytest.raises(ValueError) as caught:
        cpu_fabric(3).launch(work)
    assert {path.name for path in tmp_path.iterdir()} == {"0", "1"}
    assert not any(map(is_alive, caught.value.args[0])) and caught.value.other_failures == {}


class BreaksOnRank1:
    def __reduce__(self):
        return eval, ("1 / (1 - int(__import__('os').environ['RANK']))",)


def test_a_failure_before_the_ranks_have_met():
    with pytest.raises(ZeroDivisionError):
        cpu_fabric().launch(lambda fabric, _: None, BreaksOnRank1())


@pytest.mark.filterwarnings("ignore")
def test_killed_loader_workers_leave_no_folder(tmp_path):
    def work(fabric):
        folder = lambda batch: (torch.ones(1), multiprocessing.util.get_temp_dir())  # noqa: E731
        batches = iter(
            torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=folder, multiprocessing_context="fork")
        )
        (tmp_path / "name").write_text(next(batches)[1])
        os.killpg(0, signal.SIGKILL)

    with pytest.raises(RankDiedError):
        cpu_fabric(1).launch(work)
    assert not os.path.exists((tmp_path / "name").read_text())


def test_restarts_follow_deaths_only(tmp_path, caplog):
    def work(fabric, deaths):
        if fabric.restart_count < deaths and fabric.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return fabric.all_gather_object(fabric.restart_count)

    fabric = cpu_fabric(max_restarts=2)
    assert fabric.launch(work, 2) == [2, 2] and "restart 2 of 2" in caplog.text
    assert fabric.launch(work, 0) == [0, 0]
    with pytest.raises(RankDiedError):
        fabric.launch(work, 3)
    with pytest.raises(ZeroDivisionError):
        fabric.launch(lambda fabric: (tmp_path / str(fabric.restart_count)).touch() or 1 / 0)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


CALLER = """
import os, signal, sys, time, torch
from pathlib import Path
from fabricore import Fabric
from fabricore.testing import assert_no_leaks

def work(fabric, folder, own_handler):
    if own_handler:
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(fabric.global_rank), sys.exit(0)))
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(range(9), collate_fn=lambda _: os.getpid(), **options))
    try:
        pids = fabric.all_gather_object([os.getpid(), os.getppid(), next(batches)])
        fabric.print(*pids[0], *pids[1], flush=True)
        fabric.barrier() if fabric.global_rank else time.sleep(100)
    finally:
        Path(folder, f"saved{fabric.global_rank}").touch()

fabric = Fabric(accelerator="cpu", strategy=sys.argv[2], devices=2)
if sys.argv[3] == "script":
    fabric.launch()
    work(fabric, sys.argv[1], False)
with assert_no_leaks():
    try:
        fabric.launch(work, sys.argv[1], sys.argv[3] == "own handler")
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print("interrupted, then", fabric.launch(lambda fabric: fabric.all_gather_object(1)))
"""


def caller(tmp_path, strategy="ddp", mode="function"):
    return started(sys.executable, write_script(tmp_path, CALLER), tmp_path, strategy, mode, start_new_session=True)


@pytest.mark.parametrize(("strategy", "mode"), [("ddp", "function"), ("ddp_fork", "function"), ("ddp", "script")])
def test_killing_the_caller_ends_ranks_and_loader_workers(tmp_path, strategy, mode):
    with caller(tmp_path, strategy, mode) as process:
        pids = set(map(int, process.stdout.readline().split())) - {os.getpid()}
        assert len(pids) == 5
        process.kill()
        # torch's workers would notice by themselves after 5 s.
        wait_until(lambda: not any(map(is_alive, pids)), timeout=4)


@pytest.mark.parametrize("presses", [1, 3])
def test_ctrl_c(tmp_path, presses):
    with caller(tmp_path) as process:
        pids = process.stdout.readline().split()
        for _ in range(presses):
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.002)
        out, err = process.communicate()
        assert (process.returncode, out) == (0, "interrupted, then [1, 1]\n"), err
    assert not any(is_alive(int(pid)) for pid in pids)
    assert presses > 1 or len(list(tmp_path.glob("saved*"))) == 2


def test_ctrl_c_in_script_mode(tmp_path):
    with caller(tmp_path, mode="script") as process:
        pids = set(map(int, process.stdout.readline().split())) - {os.getpid()}
        os.killpg(process.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1] and process.returncode == -signal.SIGINT
    wait_until(lambda: not any(map(is_alive, pids)), timeout=4)
    assert len(list(tmp_path.glob("saved*"))) == 2


@pytest.mark.parametrize("mode", ["function", "own handler", "script"])
def test_sigterm_reaches_the_ranks(tmp_path, mode):
    with caller(tmp_path, mode=mode) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() in (-15, 143)
    assert len(list(tmp_path.glob("saved*"))) == 2


@pytest.mark.slow
def test_a_run_killed_at_random_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    def train(fabric, path, kills):
        fabric.seed_everything(3, verbose=False)
        data = torch.utils.data.TensorDataset(torch.randn(44, 4), torch.randn(44, 1))
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
        loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(data, 4, shuffle=True))
        state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": fabric.rng, "step": 0}
        if path.exists():
            fabric.load(path, state)
        while state["step"] < 18:
            for inputs, targets in loader:
                if kills[fabric.restart_count :][:1] == [(state["step"], fabric.global_rank)]:
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                fabric.backward((model(inputs) - targets).square().mean())
                optimizer.step()
                state["step"] += 1
                if state["step"] % 4 == 0:
                    fabric.save(path, state)
        return fabric.restart_count, model.state_dict()

    draw = random.Random(0)
    kills = [(step, draw.randrange(2)) for step in sorted(draw.sample(range(1, 18), 3))]
    restarts, weights = cpu_fabric(max_restarts=3).launch(train, tmp_path / "broken", kills)
    assert restarts == 3
    torch.testing.assert_close(weights, cpu_fabric().launch(train, tmp_path / "whole", [])[1], rtol=0, atol=0)


def test_sigterm_to_one_rank_is_its_death_and_no_desync():
    def work(fabric):
        if fabric.global_rank == 1:
            # The others learn that it has left well before its process is gone.
            atexit.register(time.sleep, 0.5)
            signal.raise_signal(signal.SIGTERM)
        fabric.barrier()

    with pytest.raises(RankDiedError, match=r"rank 1 .*SIGTERM"):
        cpu_fabric().launch(work)


def test_a_ranks_own_nccl_error_is_the_cause_and_a_lost_peer_is_not():
    def work(fabric):
        if fabric.is_global_zero:
            raise torch.distributed.DistBackendError("ncclRemoteError: A call failed possibly due to a network error")
        with contextlib.suppress(Exception):
            fabric.barrier()
        raise torch.distributed.DistBackendError("ncclUnhandledCudaError: Cuda failure 2 'out of memory'")

    with pytest.raises(torch.distributed.DistBackendError, match="out of memory"):
        cpu_fabric().launch(work)
