"""Plain torch.distributed calls on gloo. They run no code of ours, and a stall in one is still named."""

import time

import pytest
import torch
import torch.distributed as dist

from fabricore.errors import DesyncError
from support import cpu_fabric

pytestmark = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"), reason="this torch has no flight recorder for gloo"
)


def metric_on_one_rank(fabric):
    import torchmetrics

    metric = torchmetrics.SumMetric()
    metric.update(1.0)
    if fabric.is_global_zero:
        metric.compute()
    fabric.barrier()


def other_calls(fabric):
    # Sends are counted apart from collectives, and only two of the ranks make this one.
    if fabric.global_rank < 2:
        dist.send(torch.ones(1), 1) if fabric.is_global_zero else dist.recv(torch.ones(1), 0)
    dist.all_reduce(torch.ones(1), async_op=True).wait() if fabric.is_global_zero else dist.barrier()


def other_groups(fabric):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    dist.all_reduce(torch.ones(1), group=groups[fabric.global_rank])


def both_receive(fabric):
    dist.recv(torch.ones(1), 1 - fabric.global_rank)


def other_shapes(fabric):
    dist.all_reduce(torch.ones(3 - fabric.global_rank))
    fabric.barrier()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("job", "devices", "words"),
    [
        (metric_on_one_rank, 2, ["wait for each other", "barrier"]),
        (other_calls, 3, ["all_reduce", "barrier"]),
        (other_groups, 2, ["wait for each other"]),
        (both_receive, 2, ["recv(from 1)", "recv(from 0)"]),
        (other_shapes, 2, ["(3,)", "(2,)"]),
    ],
)
@pytest.mark.slow_unless("other_calls")
def test_a_stall_is_named_with_both_lines(job, devices, words):
    with pytest.raises(DesyncError) as caught:
        cpu_fabric(devices).launch(job)
    assert all(word in str(caught.value) for word in words), caught.value
    assert str(caught.value).count(".py:") == 2, caught.value


def test_a_shape_mismatch_is_not_taken_for_a_rank_that_has_finished():
    with pytest.raises(DesyncError, match=r"(?s)all_reduce.*\(3,\).*\(2,\)") as caught:
        cpu_fabric().launch(lambda fabric: dist.all_reduce(torch.ones(3 - fabric.global_rank)))
    assert "finished" not in str(caught.value)


@pytest.mark.distributed(world_size=3)
def test_a_slow_rank_raises_nothing(fabric):
    # Rank 1 passes the gather at once and waits in the barrier for rank 0, which waits in the gather for rank 2.
    time.sleep(8 * (fabric.global_rank == 2))
    parts = [torch.zeros(1) for _ in range(3)] if fabric.is_global_zero else None
    dist.gather(torch.ones(1), parts)
    assert fabric.broadcast(parts) == [1, 1, 1]
