"""The conformance suite on each implementation and transport, and what it does not cover."""

import pytest
import torch
from conformance import check_everything

from fabricore.collectives import SingleDeviceCollective
from fabricore.collectives.groups import resolve_communicator
from fabricore.transport.device import DeviceGroup
from support import cpu_fabric


def test_a_failure_names_its_case():
    class WrongForHalves(SingleDeviceCollective):
        def all_reduce(self, tensor, *args):
            return tensor.add_(1) if tensor.dtype is torch.float16 else tensor

    with pytest.raises(AssertionError, match=r"'matrix', torch.float16 \[2, 3\] on cpu"):
        check_everything(WrongForHalves(), 0)


def test_single_device():
    check_everything(SingleDeviceCollective().setup().create_group(), 0)


@pytest.mark.distributed(world_size=[1, 2, 3, 4])
@pytest.mark.slow_unless("world_size=1", "world_size=3")
def test_world(fabric, transport):
    collective = fabric.strategy.collective
    assert collective.transport == (transport if fabric.world_size > 1 else "none")
    check_everything(collective, fabric.global_rank)


@pytest.mark.distributed(world_size=4)
@pytest.mark.slow_unless("shm")
def test_subgroups_side_by_side(fabric, transport):
    groups = [fabric.new_group([3, 1]), fabric.new_group([0, 2])]
    (mine,) = [group for group in groups if group.rank >= 0]
    check_everything(mine, fabric.global_rank)
    assert mine.broadcast(torch.tensor(fabric.global_rank)).item() == fabric.global_rank % 2


@pytest.mark.distributed(world_size=3)
def test_the_accelerator_path_with_gloo_in_place_of_nccl(fabric):
    resolve_communicator(fabric.strategy.collective).device_group = DeviceGroup(
        fabric.strategy.collective.group, ["cpu"]
    )
    check_everything(fabric.strategy.collective, fabric.global_rank)


@pytest.mark.distributed(world_size=3)
def test_outside_a_group(fabric):
    group = fabric.new_group([1, 2])
    if fabric.global_rank == 0:
        assert (group.rank, group.world_size) == (-1, -1)
        group.barrier()
        group.monitored_barrier()
        fabric.barrier(group=group)
        for call in (lambda: group.all_reduce(torch.ones(1)), lambda: fabric.all_gather_object(0, group=group)):
            with pytest.raises(ValueError, match="not in the group"):
                call()
    else:
        with pytest.raises(ValueError, match="src=0 is not in this group"):
            group.broadcast(torch.ones(1), 0)
        assert fabric.gather_object(fabric.global_rank, group=group) == ([1, 2] if fabric.global_rank == 1 else None)
    group.teardown().teardown()
    assert fabric.all_gather_object(fabric.global_rank) == [0, 1, 2]


def _reduce_noise(fabric):
    generator = torch.Generator().manual_seed(fabric.global_rank)
    reduce = fabric.strategy.collective.all_reduce
    return torch.cat([reduce(torch.randn(size, generator=generator) * 10**fabric.global_rank) for size in (7, 600_000)])


def test_a_reduction_gives_the_same_bits_on_every_rank_and_run(transport):
    first, *rest = [*cpu_fabric(3).launch_all(_reduce_noise), *cpu_fabric(3).launch_all(_reduce_noise)]
    assert all(torch.equal(first, other) for other in rest)


@pytest.mark.distributed(world_size=2)
def test_outputs_that_autograd_guards(fabric, transport):
    collective = fabric.strategy.collective
    for size in (4, 100_000):
        with torch.inference_mode():
            frozen, also_frozen = torch.ones(size, 2), torch.ones(size)
            collective.all_reduce(frozen[:, 0])
        assert collective.all_reduce(also_frozen).unique().item() == 2
        assert frozen.sum(0).tolist() == [2 * size, size]
        parameter = collective.all_reduce(torch.nn.Parameter(torch.ones(size)))
        assert parameter.is_leaf and parameter.unique().item() == 2


@pytest.mark.distributed(world_size=[1, 2])
def test_bad_arguments_on_one_rank_raise_on_all_and_leave_the_group_usable(fabric, transport):
    collective, one, last = fabric.strategy.collective, torch.ones(2), fabric.world_size - 1
    is_last = fabric.global_rank == last
    room = [torch.ones(2) for _ in range(fabric.world_size)]
    for kind, text, call in [
        (ValueError, "one item for each", lambda: collective.all_gather([] if is_last else room, one)),
        (ValueError, "must be float32", lambda: collective.gather(one, [t.int() for t in room], last)),
        (ValueError, "scatter_list", lambda: collective.scatter(one, None, last)),
        (TypeError, "expected a tensor", lambda: collective.all_reduce(1.0 if is_last else one)),
        (TypeError, "plain dense", lambda: collective.all_reduce(one.to_sparse() if is_last else one)),
        (TypeError, "mean does not fit", lambda: collective.all_reduce(one.int(), "avg")),
        (TypeError, "needs integers", lambda: collective.all_reduce(one, "band")),
        (ValueError, "one of: sum", lambda: collective.all_reduce(one, "median")),
        (ValueError, "one object for each", lambda: fabric.scatter_object([1, 2, 3], last)),
        (ValueError, "itself", lambda: collective.send(one, fabric.global_rank)),
        (ValueError, "each once", lambda: fabric.new_group([0, 0])),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert collective.all_reduce(one).tolist() == [fabric.world_size] * 2


@pytest.mark.distributed(world_size=2)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_calls_inside_a_compiled_function(fabric):
    @torch.compile(backend="eager")
    def step(tensor):
        total = fabric.strategy.collective.all_reduce(tensor * 2)
        fabric.barrier()
        return total + sum(fabric.all_gather_object(tensor))

    for size in (2, 2, 50_000):
        assert step(torch.full((size,), fabric.global_rank + 1.0)).unique().item() == 9
