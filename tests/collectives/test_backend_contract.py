"""The less trodden parts of torch's `ProcessGroup` and `Work`. The reference is gloo, in a group of the same ranks."""

import contextlib
import gc
import os
import resource
import shutil
import subprocess
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from namespaces import two_hosts
from torch import nn
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx
from torch.testing import assert_close

from fabricore._utils import torch_compat
from fabricore.errors import CollectiveTimeoutError, FabricoreError
from fabricore.strategies import DDPStrategy
from support import needs_torch, wait_until, write_script

on_two_ranks = pytest.mark.distributed(world_size=2, strategy=DDPStrategy(process_group_backend="fabricore"))
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
MOMENT, MINUTE = timedelta(seconds=0.2), timedelta(seconds=60)


def waited_by_tensor(group):
    time.sleep(0.2 * group.rank())
    total = torch.ones(1)
    with allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(total, group=group, async_op=True)
        return torch.ops._c10d_functional.wait_tensor(total).clone()


def transposed_meanwhile(group):
    time.sleep(0.2 * group.rank())
    first = dist.barrier(group, async_op=True)
    total = torch.arange(4.0).view(2, 2)
    work = dist.all_reduce(total, group=group, async_op=True)
    if group.rank() == 0:
        total.t_()
    assert first.wait() and work.wait() and work.is_success()
    return total


def listed_twice(group):
    totals = [torch.ones(length) for length in (3, 300_000)]
    for total in totals:
        dist.all_reduce_coalesced([total, total, total[1:]], group=group)
    return totals


def short_forms(group):
    mine = torch.tensor([group.rank() + 1.0])
    largest, summed, sent = mine.clone(), mine.clone(), mine.clone()
    everyones = [torch.zeros(1), torch.zeros(1)]
    group.allreduce(largest, op=dist.ReduceOp.MAX).wait()
    group.reduce(summed, 0).wait()
    group.broadcast(sent, root=1).wait()
    group.allgather(everyones, mine).wait()
    group.barrier().wait()
    group.monitored_barrier(MINUTE)
    return largest, summed if group.rank() == 0 else None, sent, everyones


def counted(group):
    before = group._get_sequence_number_for_group()
    dist.all_reduce(torch.ones(1), group=group)
    return group._get_sequence_number_for_group() - before


def joined(group):
    model, gradients = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False), process_group=group), []
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + group.rank()):
            model.zero_grad()
            model(torch.ones(1) + group.rank()).backward()
            gradients.append(model.module.weight.grad.clone())
    return gradients


@on_two_ranks
def test_results_equal_those_on_gloo(fabric):
    gloo, me = dist.new_group(backend="gloo"), fabric.global_rank
    for case in (waited_by_tensor, transposed_meanwhile, listed_twice, short_forms, counted, joined):
        assert_close({case.__name__: case(dist.group.WORLD)}, {case.__name__: case(gloo)})

    # On torch 2.6, gloo refuses these two short forms on all ranks but the root.
    mine, piece, gathered = torch.tensor([me + 1.0]), torch.zeros(1), [torch.zeros(1), torch.zeros(1)]
    dist.group.WORLD.gather(gathered if me == 1 else [], mine, 1).wait()
    dist.group.WORLD.scatter(piece, [mine, 5 * mine] if me == 0 else [], 0).wait()
    assert (torch.cat(gathered).tolist(), piece.item()) == [([0, 0], 1), ([1, 2], 5)][me]

    rows, expected, strided = torch.arange(12.0).view(4, 3) + 100 * me, torch.zeros(4, 3), torch.zeros(3, 4).t()
    dist.all_to_all_single(expected, rows, group=gloo)
    dist.all_to_all_single(strided, rows)
    assert_close(strided, expected)
    dist.all_gather_into_tensor(expected, rows[:2], gloo)
    dist.all_gather_into_tensor(strided, rows[:2])
    assert_close(strided, expected)

    with torch.profiler.profile() as profile:
        dist.all_reduce(rows)
        dist.all_reduce(rows, async_op=True).wait()
        dist.barrier()
    assert [event.name for event in profile.events()].count("fabricore:all_reduce") == 2

    with allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(rows, async_op=True).wait()
    dist.barrier()
    freed = weakref.ref(rows)
    del rows, profile
    gc.collect()
    assert freed() is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@on_two_ranks
def test_a_plain_ddp_model_can_be_compiled(fabric):
    model = torch.compile(nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), backend="eager")

    @torch.compile(backend="eager")
    def doubled_sum(x):
        dist.all_reduce(x := x * 2, async_op=True).wait()
        return x + 0

    for _ in range(3):
        model(torch.ones(1) + fabric.global_rank).backward()
    assert model.module.weight.grad.item() == 4.5
    assert doubled_sum(torch.ones(2)).tolist() == [4, 4]


@on_two_ranks
def test_timeouts_and_failures(fabric):
    is_first = fabric.global_rank == 0
    groups = [dist.new_group(timeout=MINUTE) for _ in range(4)]
    patient, lowered, single, aborted = groups

    if is_first:
        work = dist.all_reduce(total := torch.ones(1), group=patient, async_op=True)
        with pytest.raises(CollectiveTimeoutError, match="still under way"):
            work.wait(MOMENT)
    dist.barrier()
    work.wait(MINUTE) if is_first else dist.all_reduce(total := torch.ones(1), group=patient)
    assert total.item() == 2

    patient.set_timeout(MOMENT)
    dist.distributed_c10d._set_pg_timeout(MINUTE, patient)
    time.sleep(0 if is_first else 0.7)
    dist.barrier(patient)

    dist.distributed_c10d._set_pg_timeout(MOMENT, lowered)
    if is_first:
        work = dist.all_reduce(torch.ones(1), group=lowered, async_op=True)
        wait_until(work.is_completed)
        assert not work.is_success() and isinstance(work.exception(), CollectiveTimeoutError)
        with pytest.raises(CollectiveTimeoutError):
            work.result()
        with pytest.raises(CollectiveTimeoutError, match=r"waited 0\.2 s"):
            single.allreduce(torch.ones(1), timeout=MOMENT).wait()
        aborted.abort()
    with pytest.raises(FabricoreError, match="rank 0 has aborted"):
        dist.barrier(aborted)
    dist.barrier()

    with pytest.raises(NotImplementedError, match="new_group"):
        patient.split_group([0, 1])
    with pytest.raises(ValueError, match="root"):
        patient.broadcast(total, -1)
    with pytest.raises(TypeError, match="root, op, timeout"):
        patient.reduce(total, dst=0)


@on_two_ranks
def test_pending_messages_share_threads(fabric):
    # On torch 2.6 a barrier starts the group's thread for asynchronous calls, which stays.
    dist.barrier()
    tags, before = [0] * 200 + list(range(1, 201)), threading.active_count()
    if fabric.global_rank == 0:
        sends = [dist.isend(torch.tensor([number]), 1, tag=tag) for number, tag in enumerate(tags)]
        assert threading.active_count() <= before + 4
        dist.barrier()
        # The receiver takes the last one first, and no more until this rank has seen that.
        wait_until(sends[-1].is_completed)
        dist.barrier()
        assert all(send.wait() and send.is_success() for send in sends)
    else:
        arrived = torch.zeros(len(tags), 1, dtype=torch.long)
        dist.barrier()
        dist.recv(arrived[-1], 0, tag=tags[-1])
        dist.barrier()
        for work in [dist.irecv(row, 0, tag=tag) for row, tag in zip(arrived[:-1], tags, strict=False)]:
            work.wait()
        assert arrived.flatten().tolist() == list(range(len(tags)))
    wait_until(lambda: threading.active_count() <= before)


@on_two_ranks
def test_a_group_without_room_is_refused_on_every_rank(fabric):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        if fabric.global_rank == 1:
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 60, limits[1]))
        for new_group in (fabric.new_group, dist.new_group):
            with pytest.raises(FabricoreError, match=r"rank 1: there is no room.*ulimit -n"):
                new_group([0, 1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    dist.all_reduce(total := torch.ones(1), group=dist.new_group([0, 1]))
    assert total.item() == 2


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("ip") and shutil.which("tc")), reason="needs ip and tc")
def test_a_message_on_a_slow_link_is_waited_for(tmp_path):
    source = """
        import datetime, sys, time, torch, torch.distributed as dist
        import fabricore

        fabricore.register_backend()
        rank = int(sys.argv[1])
        dist.init_process_group("fabricore", "tcp://192.0.2.1:29500", rank=rank, world_size=2)
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=1))
        data, began = torch.full((2_500_000,), 1.0 - rank), time.monotonic()
        (dist.irecv(data, 0) if rank else dist.isend(data, 1)).wait()
        dist.barrier()
        print(bool(data.all()), time.monotonic() - began > 8)
    """
    script, environment = write_script(tmp_path, source), {**os.environ, "GLOO_SOCKET_IFNAME": "wire"}
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts(rate="8mbit"))
        except PermissionError as error:
            pytest.skip(str(error))
        ranks = []
        for rank, host in enumerate(hosts):
            command = [*host, sys.executable, script, str(rank)]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)))
            stack.callback(ranks[-1].kill)
        assert [rank.communicate()[0].split() for rank in ranks] == [[b"True", b"True"]] * 2


@needs_torch("2.16", "NCCL finds its device at the first call")
@pytest.mark.parametrize(("given", "expected"), [(None, "cuda:3"), (torch.device("cuda:1"), "cuda:1")])
def test_nccl_is_bound_to_the_users_device_or_else_the_ranks(monkeypatch, given, expected):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(dist.distributed_c10d, "ProcessGroupNCCL2", lambda *arguments: arguments[-1], raising=False)
    if not dist.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    store, options = dist.HashStore(), torch._C._distributed_c10d._DistributedBackendOptions()
    options.group_rank, options.group_size, options.timeout = 0, 1, MINUTE
    options.process_group = dist.ProcessGroup(store, 0, 1)
    options.process_group.bound_device_id = given
    assert torch_compat.make_backend("nccl", store, options, torch.device("cuda:3")) == torch.device(expected)
