"""What a rank does beside its collectives: further Fabrics and collectives, warnings, signals, and finding its node."""

import importlib.util
import os
import signal
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fabricore import Fabric, ops
from fabricore._utils.stack import warn_once_for_job
from fabricore.collectives import TorchCollective
from fabricore.errors import CollectiveTimeoutError, RankDiedError
from fabricore.launch.processes.supervisor import Supervisor
from fabricore.launch.signals import replace_handler, restore_handler
from fabricore.strategies import FSDPStrategy
from support import cpu_fabric, free_port, run_python, wait_until, write_script


@pytest.mark.distributed(world_size=2)
def test_a_fabric_of_one_device_is_local_and_does_not_hide_the_world(fabric):
    def look(local):
        total = ops.differentiable_all_reduce(torch.ones(1)).item()
        return local.global_rank, local.world_size, local.all_reduce(1, reduce_op="sum").item(), total

    for strategy in ("auto", "single_device", "ddp"):
        assert cpu_fabric(1, strategy).launch(look) == (0, 1, 1, 2)
        with cpu_fabric(1, strategy) as local:
            local.launch()
            assert look(local) == (0, 1, 1, 2)
    if fabric.global_rank == 1:
        model = cpu_fabric(1, "auto").launch(lambda local: local.setup(torch.nn.Linear(1, 1)))
        model(torch.ones(1)).backward()
    with pytest.raises(ValueError, match="FSDPStrategy cannot run"):
        cpu_fabric(1, "fsdp")
    with pytest.raises(ValueError, match="devices=3"):
        cpu_fabric(3)
    assert fabric.all_gather_object(fabric.global_rank) == [0, 1]


@pytest.mark.distributed(world_size=3)
def test_a_warning_is_shown_once_whichever_ranks_run_into_it(fabric):
    rank = fabric.global_rank
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if rank == 0:
            time.sleep(0.1)
        warn_once_for_job(rank, f"all, rank {rank} with its own number")
        if rank == 2:
            warn_once_for_job(rank, "the last")
        fabric.barrier()
        if rank > 0:
            warn_once_for_job(rank, "all but the first")
        fabric.barrier()
        if rank == 0:
            warn_once_for_job(rank, "the last")
    first, second, third = fabric.all_gather_object([str(warning.message) for warning in caught])
    assert first == ["all, rank 0 with its own number"]
    assert sorted(second + third) == ["all but the first", "the last"]


def test_a_collective_on_the_open_default_group_has_its_own_timeout(transport, tmp_path):
    def work(fabric):
        hasty, patient = TorchCollective(timeout=0.3), TorchCollective().setup(timeout=60)
        fabric.monitored_barrier(60)
        time.sleep(0.6 * fabric.global_rank)
        # The calls of two collectives on one group still match.
        assert (patient if fabric.is_global_zero else hasty).all_reduce(torch.ones(1)) == 2
        # Looking at one collective leaves the others' timeouts alone.
        assert hasty.transport == transport
        time.sleep(0.6 * fabric.global_rank)
        assert fabric.all_gather_object(1) == [1, 1]
        if fabric.is_global_zero:
            with pytest.raises(CollectiveTimeoutError, match=r"0\.3 s"):
                hasty.barrier()
            (tmp_path / "timed out").touch()
        wait_until((tmp_path / "timed out").exists)

    cpu_fabric(timeout=100).launch(work)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_user_signals_reach_the_ranks_and_the_callers_handler(strategy):
    def work(fabric, caller):
        seen = []
        signal.signal(signal.SIGUSR1, lambda number, _: seen.append(number))
        # Rank 1 has no handler for this one, and lives because the caller has one.
        if fabric.is_global_zero:
            signal.signal(signal.SIGUSR2, lambda number, _: seen.append(number))
        fabric.barrier()
        if fabric.is_global_zero:
            os.kill(caller, signal.SIGUSR2)
            wait_until(lambda: seen)
            os.kill(caller, signal.SIGUSR1)
        wait_until(lambda: signal.SIGUSR1 in seen)
        return seen

    here = []
    previous = signal.signal(signal.SIGUSR2, lambda number, _: here.append(number))
    try:
        seen = cpu_fabric(strategy=strategy).launch_all(work, os.getpid())
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert (seen, here) == ([[signal.SIGUSR2, signal.SIGUSR1], [signal.SIGUSR1]], [signal.SIGUSR2])
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_a_user_signal_is_passed_on_before_the_caller_has_heard_that_the_rank_runs(monkeypatch):
    def work(_, caller):
        seen = []
        signal.signal(signal.SIGUSR2, lambda number, _: seen.append(number))
        os.kill(caller, signal.SIGUSR2)
        return wait_until(lambda: seen, timeout=20)

    # A busy host may not run the caller again until its rank is at work. A fork asks the caller nothing first.
    here, send_work = [], Supervisor.begin_run
    monkeypatch.setattr(Supervisor, "begin_run", lambda *args: (send_work(*args), wait_until(lambda: here)))
    previous = signal.signal(signal.SIGUSR2, lambda number, _: here.append(number))
    try:
        assert cpu_fabric(1, "ddp_fork").launch(work, os.getpid()) == [signal.SIGUSR2]
    finally:
        signal.signal(signal.SIGUSR2, previous)


@pytest.mark.parametrize(
    ("setup", "stacks"),
    [("import faulthandler; faulthandler.register(signal.SIGUSR1)", 2), ("from mpi4py import MPI", 0)],
    ids=["faulthandler", "mpi4py"],
)
def test_a_native_handler_in_the_caller_still_runs_and_hides_no_warning_from_the_ranks(tmp_path, setup, stacks):
    if "mpi4py" in setup and importlib.util.find_spec("mpi4py") is None:
        pytest.skip("needs mpi4py")
    source = f"""
        import os, signal, time
        from fabricore import Fabric
        {setup}

        def work(fabric, caller):
            assert not fabric.should_stop()
            if fabric.is_global_zero:
                os.kill(caller, signal.SIGUSR1)
            return any(time.sleep(0.01) or fabric.should_stop() for _ in range(2000))

        assert Fabric(accelerator="cpu", devices=2).launch(work, os.getpid())
        assert not Fabric(accelerator="cpu", devices=1).launch(lambda fabric: fabric.should_stop())
        # This would end the process if either launch had lost the handler.
        signal.raise_signal(signal.SIGUSR1)
    """
    assert run_python(write_script(tmp_path, source)).stderr.count("Current thread") == stacks


@pytest.fixture
def no_handler_for_sigusr1():
    """Earlier tests in this process may have started MPI, which sets one."""
    previous = replace_handler(signal.SIGUSR1, print)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    yield
    restore_handler(signal.SIGUSR1, previous)


def test_a_user_signal_that_nobody_handles_is_named(no_handler_for_sigusr1):
    with pytest.raises(RankDiedError, match="SIGUSR1"):
        cpu_fabric(1).launch(lambda _, caller: (os.kill(caller, signal.SIGUSR1), time.sleep(60)), os.getpid())


def as_if_launched_by(fabric, port, hosts=None, **variables):
    """Leave the world, and become a process that another launcher has started. `hosts` has a letter for each rank."""
    fabric.barrier()
    rank = fabric.global_rank
    fabric.teardown()
    for name in ("FABRICORE_STORE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"):
        del os.environ[name]
    os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_PORT=str(port))
    if hosts is not None:
        mock.patch("fabricore.control.peers._network", return_value=hosts[rank]).start()


@pytest.mark.parametrize(("hosts", "shape"), [(None, (2, 2)), ("aabb", (2, 2)), ("abab", (4,)), ("aaab", (4,))])
def test_hybrid_sharding_under_mpirun_goes_by_node_or_says_why_not(hosts, shape):
    def work(fabric, port):
        rank, nodes = fabric.global_rank, hosts or "aabb"
        place = {"RANK": rank, "SIZE": 4, "LOCAL_RANK": nodes[:rank].count(nodes[rank])}
        place["LOCAL_SIZE"] = nodes.count(nodes[rank])
        as_if_launched_by(fabric, port, hosts, **{f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hybrid = Fabric(accelerator="cpu", strategy=FSDPStrategy(sharding_strategy="HYBRID_SHARD"))
            found = hybrid.launch(lambda hybrid: (hybrid.strategy.device_mesh.shape, hybrid.node_rank))
        assert found == (shape, 0)
        return sum("HYBRID_SHARD" in str(warning.message) for warning in caught)

    assert cpu_fabric(4).launch_all(work, free_port()) == [len(shape) == 1, 0, 0, 0]


def test_without_a_local_rank_nccl_is_bound_to_the_device_of_the_fabric():
    def work(fabric, port):
        rank, bound = fabric.global_rank, []
        as_if_launched_by(fabric, port, "abab", RANK=rank, WORLD_SIZE=4)

        def init_group(backend, device_id, **options):
            bound.append(device_id)
            dist.init_process_group("gloo", **options)

        def look(inner):
            local = Fabric(accelerator="cuda", devices=1)
            return *bound, set_device.call_args.args[0], inner.device, local.device

        with (
            mock.patch("torch.cuda.device_count", return_value=2),
            mock.patch("torch.accelerator.set_device_index") as set_device,
            mock.patch.object(TorchCollective, "init_group", staticmethod(init_group)),
            Fabric(accelerator="cuda") as inner,
        ):
            inner.launch()
            return {device.index for device in look(inner)}

    assert cpu_fabric(4).launch_all(work, free_port()) == [{0}, {0}, {1}, {1}]
