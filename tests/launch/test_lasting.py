"""`fabric.start()`: ranks that keep their state from run to run, whatever a run does."""

import copy
import gc
import importlib
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler

from fabricore import Fabric
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError, RankDiedError, SerializationError
from fabricore.loggers import TensorBoardLogger
from fabricore.strategies import DDPStrategy, FSDPStrategy
from fabricore.testing import assert_no_leaks
from fabricore.training.averaging.buckets import Network
from support import cpu_fabric, is_alive, run_python, started, wait_until, write_script


def count(fabric):
    """Uses the state and every kind of group."""
    local = fabric.local
    if not hasattr(local, "count"):
        local.count, local.group, local.plain_group = 0, fabric.new_group(), dist.new_group()
    local.count += 1
    total = torch.tensor(local.count)
    dist.all_reduce(total)
    dist.all_reduce(total, group=local.plain_group)
    if fabric.global_rank < 2:
        (dist.recv if fabric.global_rank else dist.send)(total, 1 - fabric.global_rank)
    return fabric.all_reduce(total, group=local.group, reduce_op="max").item() // fabric.world_size**2


def on_last_rank(act, others=Fabric.barrier):
    return lambda fabric: act(fabric) if fabric.global_rank == fabric.world_size - 1 else others(fabric)


def fail(fabric):
    raise KeyError("label")


def press_ctrl_c(fabric, caller):
    fabric.barrier()
    if fabric.is_global_zero:
        os.kill(caller, signal.SIGINT)
        time.sleep(100)
    fabric.barrier()


def catch_a_desync(fabric):
    with pytest.raises(DesyncError):
        fabric.barrier(str(fabric.global_rank))


def test_the_state_outlasts_every_kind_of_failure(transport):
    caller = os.getpid()
    faults = [
        (KeyError, on_last_rank(fail)),
        (KeyError, on_last_rank(fail, lambda fabric: dist.all_reduce(torch.ones(3)))),
        (KeyError, on_last_rank(fail, lambda fabric: dist.irecv(torch.ones(3), 2).wait())),
        (KeyError, on_last_rank(fail, lambda fabric: dist.all_reduce(torch.ones(3), async_op=True) and None)),
        (KeyError, on_last_rank(fail, lambda fabric: dist.new_group())),
        (SystemExit, on_last_rank(lambda fabric: sys.exit(2))),
        (DesyncError, on_last_rank(lambda fabric: fabric.all_gather(1))),
        (DesyncError, on_last_rank(lambda fabric: None, lambda fabric: fabric.barrier(group=fabric.local.group))),
        (
            CollectiveTimeoutError,
            on_last_rank(lambda fabric: time.sleep(100), lambda fabric: fabric.monitored_barrier(0.1)),
        ),
        (SerializationError, lambda fabric: (item for item in ())),
        (KeyboardInterrupt, lambda fabric: press_ctrl_c(fabric, caller)),
    ]
    with assert_no_leaks(), cpu_fabric(3, timeout=30).start() as ranks:
        for number, (kind, function) in enumerate(faults, 1):
            assert ranks.run_all(count) == [number] * 3
            with pytest.raises(kind):
                ranks.run(function)
        ranks.run(catch_a_desync)
        assert ranks.run(count) == len(faults) + 1
        assert ranks.run(lambda fabric: fabric.all_gather_object(1, fabric.new_group())) == [1, 1, 1]
        with pytest.raises(TypeError, match="cannot be launched"):
            ranks.run(count, 1)
    with pytest.raises(FabricoreError, match="have been stopped"):
        ranks.run(count)


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 1))
    return model


def batch(step, rank):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(step * 10 + rank))


def set_up(fabric):
    model = fabric.local.model = fabric.setup(make_model())
    fabric.local.optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters(), lr=0.1))


def step(fabric, number, fails_in=None):
    model, optimizer = fabric.local.model, fabric.local.optimizer
    where = fails_in if fabric.global_rank == 1 else None

    def after_layer(layer, args, output):
        if where == "forward":
            fail(fabric)
        if where == "backward":
            output.register_hook(fail)

    optimizer.zero_grad()
    with model[1].register_forward_hook(after_layer):
        fabric.backward(model(batch(number, fabric.global_rank)).square().mean())
    if where == "step":
        fail(fabric)
    optimizer.step()


@pytest.mark.parametrize("kind", ["ddp", "ddp over gloo", "fsdp"])
def test_training_goes_on_after_a_failure_in_any_part_of_a_step(kind, monkeypatch):
    if kind == "fsdp" and torch.__version__ < (2, 13):
        pytest.skip("this torch cannot abandon a pass of FSDP")
    monkeypatch.setenv("FABRICORE_TRANSPORT", "torch" if "gloo" in kind else "shm")
    strategy = FSDPStrategy(auto_wrap_policy={nn.Linear}) if kind == "fsdp" else DDPStrategy(bucket_cap_mb=1e-4)
    reference = make_model()
    optimizer = torch.optim.Adam(reference.parameters(), lr=0.1)
    with cpu_fabric(strategy=strategy, timeout=30).start() as ranks:
        ranks.run(set_up)
        for number, part in enumerate(["backward", "forward", "backward", "step", None]):
            if part is not None:
                with pytest.raises(KeyError):
                    ranks.run(step, number, part)
            ranks.run(step, number)
            optimizer.zero_grad()
            reference(torch.cat([batch(number, 0), batch(number, 1)])).square().mean().backward()
            optimizer.step()
        for model in ranks.run_all(lambda fabric: fabric.local.model):
            torch.testing.assert_close(model.state_dict(), reference.state_dict())


def fail_before_the_sum(fabric, has_hook):
    """Both ranks have agreed to average, and only the first starts to."""
    if has_hook:
        model = fabric.strategy.setup_module(make_model())
        model.register_comm_hook(None, lambda *_: fail(fabric) if fabric.global_rank else torch.futures.Future())
        model(batch(0, 0)).sum().backward()
    with mock.patch.object(Network, "start", lambda *_: fail(fabric)) if fabric.global_rank else nullcontext():
        fabric.local.model(batch(0, 0)).sum().backward()


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_rank_that_waits_for_a_sum_learns_of_a_failure(has_hook, monkeypatch):
    monkeypatch.setenv("FABRICORE_TRANSPORT", "torch")
    reference = make_model()
    reference(torch.cat([batch(0, 0), batch(0, 1)])).square().mean().backward()
    torch.optim.Adam(reference.parameters(), lr=0.1).step()
    with cpu_fabric().start() as ranks:
        ranks.run(set_up)
        with pytest.raises(KeyError):
            ranks.run(fail_before_the_sum, has_hook)
        ranks.run(step, 0)
        torch.testing.assert_close(ranks.run(lambda fabric: fabric.local.model).state_dict(), reference.state_dict())


@pytest.mark.parametrize("devices", [1, 2])
def test_a_failure_inside_a_context_manager_leaves_no_mode_on(devices):
    def enter_and_fail(fabric):
        torch.no_grad().__enter__(), torch.autocast("cpu").__enter__()
        fail(fabric)

    def outputs(fabric):
        layer, results = nn.Linear(1, 1, bias=False), []
        for weight in (1, 2):
            nn.init.constant_(layer.weight, weight)
            with torch.autocast("cpu"):
                results.append(layer(torch.ones(1)).item())
        plain = layer(torch.ones(1))
        return results, plain.dtype, plain.requires_grad

    with cpu_fabric(devices, "auto").start() as ranks:
        with pytest.raises(KeyError):
            ranks.run(enter_and_fail)
        assert ranks.run_all(outputs) == [([1, 2], torch.float32, True)] * devices


def test_loaders_stay_in_one_epoch_and_loggers_in_one_file(tmp_path):
    def set_up_loaders(fabric):
        data, seeded = range(16), torch.Generator().manual_seed(0)
        samplers = [RandomSampler(data), SubsetRandomSampler(data, seeded), DistributedSampler(data)]
        fabric.local.loaders = fabric.setup_dataloaders(*(DataLoader(data, sampler=each) for each in samplers))

    def epoch(fabric):
        fabric.log("runs", 1.0, step=0)
        seen = [[item.item() for item in loader] for loader in fabric.local.loaders]
        return [sorted(first + second) for first, second in zip(*fabric.all_gather_object(seen), strict=True)]

    with cpu_fabric(loggers=TensorBoardLogger(tmp_path)).start() as ranks:
        ranks.run(set_up_loaders)
        with pytest.raises(KeyError):
            ranks.run(on_last_rank(fail, epoch))
        assert ranks.run(epoch) == [list(range(16))] * 3
    assert len(list(tmp_path.rglob("events*"))) == 1


def test_an_interrupt_stops_all_ranks_after_the_same_step():
    def train(fabric, caller):
        for fabric.local.steps in range(10**9):
            step(fabric, 0)
            if fabric.local.steps == 2 and fabric.global_rank == 1:
                os.kill(caller, signal.SIGINT)
                time.sleep(0.3)

    with cpu_fabric().start() as ranks:
        ranks.run(set_up)
        with pytest.raises(KeyboardInterrupt):
            ranks.run(train, os.getpid())
        assert ranks.run_all(lambda fabric: fabric.local.steps) == [3, 3]


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_a_failure_lets_an_import_finish(kind, tmp_path, monkeypatch):
    begun, caller = tmp_path / "begun", os.getpid()
    write_script(tmp_path, f"import time\nopen({str(begun)!r}, 'w').close()\ntime.sleep(2)", "slow_to_import.py")
    monkeypatch.syspath_prepend(tmp_path)

    def work(fabric):
        if fabric.is_global_zero:
            importlib.import_module("slow_to_import")
        else:
            wait_until(begun.exists)
            {}["key"] if kind is KeyError else os.kill(caller, signal.SIGINT)
        time.sleep(60)

    with cpu_fabric().start() as ranks:
        with pytest.raises(kind):
            ranks.run(work)
        assert ranks.run(lambda fabric: "slow_to_import" in sys.modules)


def test_idle_ranks_wait_quietly_and_a_death_ends_them_all():
    with assert_no_leaks():
        ranks = cpu_fabric(timeout=0.5).start()
        processes = list(map(psutil.Process, ranks.run_all(lambda fabric: os.getpid())))
        before = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(1.5)
        assert all(sum(process.cpu_times()[:2]) - used < 0.1 for process, used in zip(processes, before, strict=True))
        assert cpu_fabric().launch(lambda fabric: fabric.all_gather_object(0)) == [0, 0]
        assert ranks.run(lambda fabric: fabric.all_gather_object(0)) == [0, 0]
        processes[1].kill()
        for _ in range(2):
            with pytest.raises(RankDiedError, match=r"rank 1 .*SIGKILL.*state is gone") as caught:
                ranks.run(lambda fabric: fabric.barrier())
            assert caught.value.rank == 1
    with assert_no_leaks():
        cpu_fabric().start()
        gc.collect()


@pytest.mark.skipif(not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"), reason="needs gloo's flight recorder")
def test_a_call_that_is_left_pending_on_gloo_is_never_paired_with_a_later_one():
    pending = on_last_rank(fail, lambda fabric: dist.all_reduce(torch.ones(3), async_op=True) and None)
    with assert_no_leaks():
        ranks = cpu_fabric(strategy=DDPStrategy(process_group_backend="gloo")).start()
        with pytest.raises(KeyError) as caught:
            ranks.run(pending)
        assert "calls on gloo" in caught.value.__notes__[-2] and "state is gone" in caught.value.__notes__[-1]


def test_an_edited_module_runs_in_its_new_form(tmp_path, monkeypatch):
    with cpu_fabric().start() as ranks:
        monkeypatch.syspath_prepend(tmp_path)
        write_script(tmp_path, "def value(): return 1", "edited_helper.py")
        write_script(tmp_path, "from edited_helper import value\ndef work(fabric): return value()", "edited_user.py")
        work = importlib.import_module("edited_user").work
        assert ranks.run(work) == 1
        write_script(tmp_path, "def value(): return (", "edited_helper.py")
        with pytest.raises(SyntaxError):
            ranks.run(work)
        write_script(tmp_path, "def value(): return 2", "edited_helper.py")
        assert ranks.run_all(work) == [2, 2]


def test_one_process_is_its_own_lasting_rank():
    fabric = Fabric(accelerator="cpu", devices=1)
    with fabric.start() as ranks:
        ranks.run(lambda fabric: setattr(fabric.local, "pid", os.getpid()))
        with pytest.raises(KeyError):
            ranks.run(fail)
        assert ranks.run_all(lambda fabric: copy.copy(fabric.local.pid)) == [os.getpid()]
    assert vars(fabric.local) == {}


def test_a_scripts_definitions_may_be_edited_and_its_ranks_die_with_it(tmp_path):
    source = """
        import os, time
        from fabricore import Fabric

        for strategy in ("ddp_fork", "ddp"):
            def helper(): return 1
            class Net:
                def forward(self): return helper(), fabric.global_rank
            fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
            ranks = fabric.start()
            ranks.run(lambda fabric: setattr(fabric.local, "net", Net()))
            old = Net
            def helper(): return 2
            assert ranks.run_all(lambda fabric: fabric.local.net.forward()) == [(2, 0), (2, 1)]
            class Net:
                def forward(self): return "new"
            new, kept, value = ranks.run(lambda fabric: (Net(), fabric.local.net, Net().forward()))
            assert (type(new), type(kept), value) == (Net, old, "new")
        print(*ranks.run_all(lambda fabric: os.getpid()), flush=True)
        time.sleep(100)
    """
    with started(sys.executable, write_script(tmp_path, source)) as caller:
        pids = caller.stdout.readline().split()
        assert len(pids) == 2, caller.stderr.read()
    wait_until(lambda: not any(map(is_alive, pids)), timeout=10)


def test_ranks_that_each_run_the_script_recover_together(tmp_path):
    source = """
        import pytest, torch
        from fabricore import Fabric
        from fabricore.errors import DesyncError

        def wait_for_a_sum(fabric):
            model = fabric.strategy.setup_module(torch.nn.Linear(1, 1))
            model.register_comm_hook(None, lambda *_: {}["key"] if fabric.global_rank else torch.futures.Future())
            model(torch.ones(1)).backward()

        def count(fabric):
            fabric.local.count = getattr(fabric.local, "count", 0) + 1
            return fabric.all_reduce(fabric.local.count, reduce_op="sum").item()

        with Fabric(accelerator="cpu", devices=2).start() as ranks:
            assert ranks.run(count) == 2
            with pytest.raises(KeyError):
                ranks.run(lambda fabric: {}["key"] if fabric.global_rank else fabric.barrier())
            with pytest.raises(DesyncError):
                ranks.run(lambda fabric: fabric.global_rank or fabric.barrier())
            with pytest.raises(KeyError):
                ranks.run(wait_for_a_sum)
            print(ranks.run_all(count))
    """
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert run_python(*command, write_script(tmp_path, source)).stdout.count("[4, 4]") == 2


def test_failed_runs_leave_nothing_behind():
    def fail_with_a_tensor(fabric):
        raise ValueError(torch.rand(200_000))

    def memory():
        return sum(psutil.Process(pid).memory_info().rss for pid in pids)

    with cpu_fabric().start() as ranks:
        pids = [os.getpid(), *ranks.run_all(lambda fabric: os.getpid())]
        for number in range(25):
            before = memory() if number <= 5 else before  # noqa: F821
            with pytest.raises(ValueError):
                ranks.run(on_last_rank(fail_with_a_tensor))
        assert memory() - before < 20 * 400_000


@pytest.mark.parametrize("cause", [KeyboardInterrupt, KeyError])
def test_the_state_outlasts_an_interrupt_or_an_error_while_groups_are_made(cause):
    def make_groups(fabric, caller, delay):
        if fabric.global_rank == 1 and cause is KeyboardInterrupt:
            threading.Timer(delay, os.kill, (caller, signal.SIGINT)).start()
        began = time.monotonic()
        while True:
            for make in (fabric.new_group, dist.new_group):
                if cause is KeyError and fabric.global_rank == 1 and time.monotonic() > began + delay:
                    raise KeyError
                make()

    with cpu_fabric(3, timeout=30).start() as ranks:
        for number in range(4):
            assert ranks.run(count) == number + 1
            with pytest.raises(cause):
                ranks.run(make_groups, os.getpid(), 0.013 * (number + 1))
