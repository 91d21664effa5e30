"""`async_op=True` on the low level."""

import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fabricore.errors import CollectiveTimeoutError, DesyncError
from fabricore.strategies import DDPStrategy
from recipes import batch, my_batch
from support import cpu_fabric, wait_until


@pytest.mark.distributed(world_size=[1, 3])
def test_calls_run_in_order_with_blocking_ones(fabric, transport):
    collective, me, size = fabric.strategy.collective, fabric.global_rank, fabric.world_size
    x, parts, part = torch.full((50_000,), me + 1.0), [torch.zeros(50_000) for _ in range(size)], torch.zeros(50_000)
    handles = [
        collective.broadcast(x, size - 1, async_op=True),
        collective.all_reduce(x, async_op=True),
        collective.all_gather(parts, x, async_op=True),
        collective.reduce_scatter(part, parts, async_op=True),
        collective.exchange({(me + 1) % size: part}, {(me - 1) % size: x}, async_op=True),
        collective.barrier(async_op=True),
    ]
    assert collective.all_reduce(x).unique().item() == size**4
    assert all(handle.is_completed() for handle in handles)
    assert handles[2].wait() is handles[2].wait() is parts


@pytest.mark.distributed(world_size=2)
def test_a_call_returns_at_once_and_completes_unwaited(fabric, tmp_path):
    collective, total = fabric.strategy.collective, torch.ones(1)
    if fabric.global_rank == 1:
        wait_until((tmp_path / "returned").exists)
        # This rank ends with its second call still in the queue.
        collective.all_reduce(total), collective.all_reduce(total, async_op=True)
        return
    handle = collective.all_reduce(total, async_op=True)
    assert not handle.is_completed()
    (tmp_path / "returned").touch()
    wait_until(handle.is_completed)
    time.sleep(0.3)
    assert collective.all_reduce(total).item() == 4


@pytest.mark.parametrize("fault", ["mismatch", "late"])
def test_errors_name_the_line_that_made_the_call(fault):
    def job(fabric):
        time.sleep(60 * (fault == "late") * fabric.global_rank)
        handle = fabric.strategy.collective.all_reduce(torch.ones(1 + fabric.global_rank), async_op=True)
        wait_until(handle.is_completed)
        handle.wait()

    kind, line = (DesyncError if fault == "mismatch" else CollectiveTimeoutError), job.__code__.co_firstlineno + 2
    with pytest.raises(kind, match=f"test_async.py:{line}"):
        cpu_fabric(timeout=60 if fault == "mismatch" else 1).launch(job)


@pytest.mark.parametrize("waits", [False, True])
def test_two_groups_in_opposite_orders_are_a_deadlock_only_if_ranks_wait(waits):
    def job(fabric):
        groups = [fabric.new_group([0, 1]) for _ in range(2)]
        first, second = groups if fabric.is_global_zero else reversed(groups)
        handle = first.barrier(async_op=True)
        time.sleep(1)
        if waits:
            handle.wait()
        second.barrier()
        handle.wait()
        return True

    if waits:
        with pytest.raises(DesyncError, match="wait for each other"):
            cpu_fabric(timeout=60).launch(job)
    else:
        assert cpu_fabric(timeout=60).launch(job)


@pytest.mark.distributed(world_size=2, strategy=DDPStrategy(bucket_cap_mb=1))
def test_ddp_overlaps_its_buckets_if_there_are_spare_cores(fabric):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 600), *(nn.Linear(600, 600) for _ in range(3)))

    with mock.patch("fabricore.training.averaging.buckets.usable_cores", lambda: 4):
        model, right, gate = fabric.setup(make()), make(), fabric.new_group([0, 1])
    for step in range(2):
        fabric.backward(model(my_batch(fabric, step)[0]).mean())
        right(batch(step)[0]).mean().backward()
        # Without overlap, rank 0 could not get to its first layer while rank 1 has not sent the bucket of the second.
        model[fabric.global_rank].weight.register_hook(lambda _: gate.barrier())
    assert_close([p.grad for p in model.parameters()], [p.grad for p in right.parameters()])
