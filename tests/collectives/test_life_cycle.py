"""Collectives without a Fabric. The ranks come from a launch, but first leave the world that it made."""

import os
import pickle
import select
import socket
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from fabricore.collectives import TorchCollective
from fabricore.collectives.world import World
from fabricore.control.store import await_server
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError, RankDiedError
from fabricore.testing import assert_no_leaks
from support import cpu_fabric, free_port, wait_until


def on_our_own(fabric):
    port = fabric.broadcast(free_port())
    options = {"backend": "gloo", "rank": fabric.global_rank, "world_size": fabric.world_size}
    fabric.teardown()
    for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "FABRICORE_STORE"):
        del os.environ[name]
    return port, options


@pytest.mark.distributed(world_size=3)
@pytest.mark.parametrize("keeps_the_group", [False, True])
def test_many_setups_with_a_lagging_rank(fabric, transport, keeps_the_group):
    port, options = on_our_own(fabric)
    hook, kept = sys.excepthook, []
    descriptors = len(os.listdir("/proc/self/fd"))
    with assert_no_leaks():
        for turn in range(9):
            lag = 0.05 * (turn % 3 == options["rank"])
            time.sleep(lag * (turn % 2))
            collective = TorchCollective().setup("127.0.0.1", port, **options).create_group()
            assert TorchCollective.manages_default_group and "MASTER_ADDR" not in os.environ
            assert collective.all_reduce(torch.tensor(turn)).item() == 3 * turn
            dist.barrier()
            if keeps_the_group:
                kept = [dist.group.WORLD]
            time.sleep(lag)
            collective.teardown().teardown()
            assert not dist.is_initialized() and not TorchCollective.manages_default_group
    kept.clear()
    assert sys.excepthook is hook and threading.active_count() == 1
    # From torch 2.16 on, the first store opens two that libuv keeps for good.
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2 * (torch.__version__ >= (2, 16))


@pytest.mark.distributed(world_size=2)
def test_the_default_group_goes_with_its_last_user(fabric):
    port, options = on_our_own(fabric)
    first = TorchCollective().setup("localhost", str(port), **options).create_group()
    second = TorchCollective().setup("ignored", 1).create_group(ranks=[1])
    with pytest.raises(FabricoreError, match="already has a group"):
        first.create_group()
    borrower = TorchCollective().setup()
    borrower.barrier()
    first.teardown()
    assert dist.is_initialized()
    if options["rank"] == 1:
        assert second.all_gather_object([0], "alone") == ["alone"]
    second.teardown()
    assert not dist.is_initialized()


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("through", ["tcp", "file"])
def test_a_default_group_of_the_users_is_used_and_left_alone(fabric, transport, through, tmp_path):
    port, options = on_our_own(fabric)
    with assert_no_leaks():
        dist.init_process_group(
            init_method=f"tcp://127.0.0.1:{port}" if through == "tcp" else (tmp_path / "store").as_uri(), **options
        )
        for _ in range(2):
            collective = TorchCollective().setup()
            assert collective.group is dist.group.WORLD and not TorchCollective.manages_default_group
            assert collective.all_reduce(torch.ones(1)).item() == 2
            assert collective.create_group().all_reduce(torch.ones(1)).item() == 2
            collective.teardown()
        assert TorchCollective().all_gather_object([0, 0], options["rank"]) == [0, 1]
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.distributed(world_size=2)
def test_other_ways_to_rendezvous(fabric, tmp_path):
    port, options = on_our_own(fabric)
    for way in (
        lambda: {"init_method": f"tcp://127.0.0.1:{port}"},
        lambda: {"store": dist.FileStore(str(tmp_path / "store"), 2)},
    ):
        collective = TorchCollective().setup(**way(), **options)
        assert collective.all_reduce(torch.ones(1)).item() == 2
        collective.teardown()


@pytest.mark.distributed(world_size=1)
def test_variables_that_are_set_win_and_stay(fabric):
    port, options = on_our_own(fabric)
    os.environ["MASTER_PORT"] = str(port)
    collective = TorchCollective().setup("127.0.0.1", 1, **options)
    socket.create_connection(("127.0.0.1", port)).close()
    collective.teardown()
    assert os.environ["MASTER_PORT"] == str(port) and "MASTER_ADDR" not in os.environ


@pytest.mark.distributed(world_size=1)
def test_a_failed_setup_leaves_nothing(fabric):
    port, options = on_our_own(fabric)
    with assert_no_leaks(), socket.create_server(("127.0.0.1", 0)) as holder:
        for kind, text, arguments in [
            (FabricoreError, "already in use", {"main_port": holder.getsockname()[1]}),
            (ValueError, "MASTER_PORT is not set", {"main_port": None}),
            (Exception, "(?i)nonsense", {"backend": "nonsense"}),
            (CollectiveTimeoutError, "ranks 1-2 did not join", {"world_size": 3, "timeout": 0.2}),
            (CollectiveTimeoutError, "rank 0 .* did not answer", {"world_size": 2, "rank": 1, "timeout": 0.2}),
        ]:
            with pytest.raises(kind, match=text):
                TorchCollective().setup(**{"main_address": "127.0.0.1", "main_port": port, **options, **arguments})
    assert threading.active_count() == 1


@pytest.mark.distributed(world_size=2)
def test_a_collective_inside_a_launch_does_not_take_the_world_along(fabric):
    TorchCollective().setup().create_group().teardown()
    TorchCollective().setup().teardown()
    assert pickle.loads(pickle.dumps(fabric.strategy)).world_size == 2
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == 2 and fabric.all_gather_object(0) == [0, 0]
    dist.destroy_process_group()


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("leaver", [0, 1])
def test_leaving_while_another_waits(fabric, transport, leaver):
    port, options = on_our_own(fabric)
    collective = TorchCollective().setup("127.0.0.1", port, **options)
    if options["rank"] != leaver:
        with pytest.raises(DesyncError, match=f"rank {leaver} has left"):
            collective.barrier()
    collective.teardown()


@pytest.mark.filterwarnings("ignore:.*is multi-threaded:DeprecationWarning")
@pytest.mark.distributed(world_size=1)
@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_is_named_with_no_launcher_to_tell(fabric, transport, victim):
    port, _ = on_our_own(fabric)

    def rank_exits_with(rank):
        collective = TorchCollective().setup("127.0.0.1", port, backend="gloo", rank=rank, world_size=3)
        collective.barrier()
        if rank != victim:
            with pytest.raises(RankDiedError) as caught:
                collective.all_reduce(torch.ones(1))
            collective.teardown()
            return 10 + caught.value.rank
        return 0

    children = []
    for rank in range(3):
        if (pid := os.fork()) == 0:
            try:
                os._exit(rank_exits_with(rank))
            finally:
                os._exit(1)
        children.append(pid)
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]
    assert codes == [0 if rank == victim else 10 + victim for rank in range(3)]


def test_a_call_before_setup_names_the_fix():
    with pytest.raises(FabricoreError, match="setup"):
        TorchCollective().barrier()
    assert TorchCollective().teardown().group is None


@pytest.mark.distributed(world_size=3)
def test_groups_that_come_and_go_leave_nothing_to_grow(fabric, transport):
    world = World.current()

    def cycles(count):
        for _ in range(count):
            group = fabric.new_group()
            assert group.all_reduce(torch.ones(1)) == 3
            group.teardown()
        fabric.barrier()
        keys = world.connection.store.num_keys()
        fabric.barrier()
        return keys

    before = cycles(1)
    # A page of the event log may have been begun.
    assert cycles(20) <= before + 1
    assert len(world.monitor.exits) <= 2 and len(fabric.strategy.context.subgroups) == 1


def test_one_thread_waits_for_all_messages_of_a_group(monkeypatch):
    """torch loses some memory for each thread that sends or receives."""

    def work(fabric):
        before, group, seen = set(threading.enumerate()), fabric.new_group(), set()
        for number in range(20):
            peer = 1 - fabric.global_rank
            assert group.exchange({peer: torch.tensor(number)}, {peer: torch.tensor(0)})[peer] == number
            seen |= set(threading.enumerate()) - before
        group.teardown()
        (waiter,) = seen
        wait_until(lambda: not waiter.is_alive())

    monkeypatch.setenv("FABRICORE_TRANSPORT", "torch")
    cpu_fabric().launch(work)


def test_a_server_that_closes_at_the_connect_is_waited_out(monkeypatch):
    address, connect = ("127.0.0.1", free_port()), socket.create_connection
    servers = [socket.create_server(address)]

    def connect_and_replace_the_server(*args, **kwargs):
        connection = connect(*args, **kwargs)
        if len(servers) == 1:
            servers[0].close()
            select.select([connection], [], [])
            servers.append(socket.create_server(address))
        return connection

    monkeypatch.setattr(socket, "create_connection", connect_and_replace_the_server)
    with await_server(*address, 60) as connection, servers[1]:
        assert connection.getpeername() == address
