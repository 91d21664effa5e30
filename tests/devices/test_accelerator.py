"""The device path, on whatever accelerator there is: CUDA under `make test-gpu`, and the simulated one in CI."""

import contextlib
import functools
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from conformance import check_everything
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from fabricore import Fabric, PerRank
from fabricore.errors import DesyncError
from fabricore.strategies import DDPStrategy
from recipes import batch, follow_the_reference, make_net, my_batch, reference, set_up, sgd, train, weights
from support import blocking_checks

KIND = "sim" if hasattr(torch, "sim") else "cuda"
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")]
on_two = functools.partial(pytest.mark.distributed, world_size=2, accelerator=KIND)
layouts = pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (1, "ddp"), (2, "ddp")])


def device_fabric(devices=2, strategy="ddp", **options):
    return Fabric(accelerator=KIND, strategy=strategy, devices=devices, **options)


@contextlib.contextmanager
def counting_waits():
    """A list that, after the block, has an item for each time that the host waited for the device."""
    waits = []
    if KIND == "sim":
        log = sys.modules["simulated"].waits
        log.clear()
        yield waits
        waits += log
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


def test_the_accelerator_is_chosen_by_default():
    assert Fabric(devices=1).device == torch.device(KIND, 0)


@layouts
def test_conformance(devices, strategy):
    def job(fabric):
        check_everything(fabric.strategy.collective, fabric.global_rank, fabric.device)

    device_fabric(devices, strategy).launch(job)


@layouts
def test_results_stay_on_the_device(devices, strategy):
    def job(fabric):
        one, size = torch.ones(3, device=fabric.device), fabric.world_size
        assert_close(fabric.broadcast({"x": one, "host": one.cpu()}), {"x": one, "host": one.cpu()})
        assert_close(fabric.all_gather_object(one), [one] * size)
        assert_close(fabric.scatter_object([one] * size), one)
        assert_close(fabric.all_reduce([one, one.int()], reduce_op="sum"), [one * size, one.int() * size])
        assert_close(fabric.gather_all_tensors(one[fabric.global_rank :]), [one[rank:] for rank in range(size)])
        # One element, with a stride that is not 1.
        assert_close(fabric.all_gather(one[None, :][:, 0]), one[:1].expand(size, 1))
        assert fabric.all_reduce(one.cpu()).is_cpu

    device_fabric(devices, strategy).launch(job)


def test_collectives_on_one_device_work_before_a_launch():
    one = torch.ones(3, device=KIND)
    assert_close(device_fabric(1, "auto").broadcast(one), one)


@layouts
def test_how_often_collectives_wait_for_the_device(devices, strategy):
    def job(fabric):
        one, collective = torch.ones(3, device=fabric.device), fabric.strategy.collective
        counts = {"a": one.long(), "b": one.int(), "c": one.bool()}
        with counting_waits() as for_floats:
            total, stack = fabric.all_reduce({"a": one, "b": one[0]}, reduce_op="sum"), fabric.all_gather(one)
            fabric.all_reduce(one.half(), reduce_op="max")
            fabric.gather_all_tensors(one)
            collective.broadcast(one)
            fabric.barrier()
        with counting_waits() as for_integers:
            sums = fabric.all_reduce(counts, reduce_op="sum")
        with counting_waits() as for_reading:
            assert total["b"].item() == len(stack) == sums["b"][0].item() == devices
        # Integer sums are checked for overflow, which takes one look at the results.
        assert (for_floats, len(for_integers) <= 1, len(for_reading)) == ([], True, 2)

    device_fabric(devices, strategy).launch(job)


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [(1, "auto"), (2, "ddp"), (3, DDPStrategy(bucket_cap_mb=1e-4)), (2, DDPStrategy(process_group_backend="gloo"))],
)
def test_training_follows_one_process(devices, strategy):
    device_fabric(devices, strategy).launch(follow_the_reference)


@on_two(strategy=DDPStrategy(bucket_cap_mb=1e-4))
def test_a_step_never_waits_for_the_device_and_checks_three_times(fabric):
    model, optimizer = set_up(fabric, sgd)
    train(fabric, model, optimizer, range(2))
    x, _ = my_batch(fabric, 0)
    with counting_waits() as waits, blocking_checks() as calls:
        fabric.backward(model(x).sum())
        optimizer.step()
    assert (waits, calls) == ([], ["DDP backward", "DDP backward", "optimizer.step"])


@on_two()
def test_weights_cause_no_wait_for_the_device(fabric):
    (model, optimizer), right = set_up(fabric, sgd), make_net()
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(*batch(0)), 5))
    for step in fabric.steps(loader, 3):
        # This moves the batches to the device, and the second loop gets the same ones.
        list(step)
        with counting_waits() as waits:
            for x, y in step:
                fabric.backward(model.loss(x, y), weight=torch.ones_like(y).sum())
            optimizer.step()
        assert waits == []
    right.loss(*batch(0)).backward()
    assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in right.parameters()])


@pytest.mark.parametrize(
    ("precision", "stored", "computed"),
    [
        ("bf16-mixed", torch.float32, torch.bfloat16),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
        ("64-true", torch.float64, torch.float64),
    ],
)
def test_precision(precision, stored, computed):
    def job(fabric):
        model, optimizer = set_up(fabric, sgd)
        dtypes = set()
        model.head.register_forward_hook(lambda layer, args, output: dtypes.add((layer.weight.dtype, output.dtype)))
        return train(fabric, model, optimizer, range(3)), dtypes

    losses, dtypes = device_fabric(precision=precision).launch(job)
    assert losses == pytest.approx(reference(3, sgd)[0], rel=0.05)
    assert dtypes == {(stored, computed)}


@on_two()
def test_batches_arrive_on_the_device_and_are_gathered_there(fabric):
    seen = [fabric.gather_for_metrics(rows) for rows in fabric.setup_dataloaders(DataLoader(range(11), 2))]
    assert_close(torch.cat(seen), torch.arange(11).to(fabric.device))


@on_two()
def test_a_checkpoint_resumes_on_the_device(fabric, tmp_path):
    def start(seed):
        model, optimizer = set_up(fabric, seed=seed)
        own = torch.full((2,), seed + fabric.global_rank + 0.5, device=fabric.device)
        return model, optimizer, {"model": model, "optimizer": optimizer, "rng": fabric.rng, "own": PerRank(own)}

    model, optimizer, state = start(0)
    train(fabric, model, optimizer, range(2))
    fabric.save(tmp_path / "last", state)
    expected = train(fabric, model, optimizer, range(2, 4)), weights(model), state["own"].obj
    model, optimizer, state = start(1)
    fabric.load(tmp_path / "last", state)
    assert_close((train(fabric, model, optimizer, range(2, 4)), weights(model), state["own"].obj), expected)


@pytest.mark.parametrize("fault", ["no backward", "another model"])
def test_a_mismatch_is_named_with_the_users_line_before_the_step(tmp_path, fault):
    def job(fabric):
        (model, optimizer), other = set_up(fabric), fabric.setup(nn.Linear(6, 1))
        train(fabric, model, optimizer, range(2))
        x, _ = my_batch(fabric, 0)
        if fabric.is_global_zero or fault == "another model":
            fabric.backward((model if fabric.is_global_zero else other)(x).sum())
            (tmp_path / "stepped").touch()
        fabric.barrier()

    with pytest.raises(DesyncError, match="uneven data") as caught:
        device_fabric(2, DDPStrategy(bucket_cap_mb=1e-4), timeout=30).launch(job)
    assert str(caught.value).count("test_accelerator.py:") == 2
    assert not (tmp_path / "stepped").exists()


def test_a_model_comes_back_on_the_cpu_of_the_caller():
    assert_close(weights(device_fabric().launch(lambda fabric: fabric.setup(make_net()))), weights(make_net()))


def test_cpu_ranks_leave_the_hosts_accelerator_out_of_their_groups():
    def work(_):
        groups = torch.distributed.group.WORLD, torch.distributed.new_group()
        return {device.type for group in groups for device in group._device_types}

    strategy = DDPStrategy(process_group_backend="fabricore")
    assert Fabric(accelerator="cpu", devices=2, strategy=strategy).launch(work) == {"cpu"}


@pytest.mark.parametrize("capturable", [False, True])
def test_an_optimizers_step_count_goes_where_its_kernels_read_it(capturable):
    model = make_net()
    optimizer = torch.optim.Adam(model.parameters())
    model.loss(*batch(0)).backward()
    optimizer.step()
    optimizer.param_groups[0]["capturable"] = capturable
    _, optimizer = device_fabric(1, "auto").setup(model, optimizer)
    places = {(name, value.device.type) for state in optimizer.state.values() for name, value in state.items()}
    assert places == {("step", KIND if capturable else "cpu"), ("exp_avg", KIND), ("exp_avg_sq", KIND)}


class SerialBackend:
    """Has NCCL's rule, which gloo lacks: outside a coalesced block, a send holds up all that follows it."""

    supports_coalescing = True

    def __init__(self, group):
        self.group, self.block = group, None

    def _start_coalescing(self, device):
        self.block = []

    def _end_coalescing(self, device):
        works, self.block = [start(*arguments) for start, *arguments in self.block], None
        return SimpleNamespace(wait=lambda: [works.pop().wait() for _ in list(works)])

    def send(self, *arguments):
        assert self.block is not None, "both ranks send first, and neither gets to its receive"
        self.block.append((self.group.send, *arguments))

    def recv(self, *arguments):
        self.block.append((self.group.recv, *arguments))


@on_two(strategy=DDPStrategy(process_group_backend="fabricore"))
def test_a_batch_of_sends_and_receives_is_started_together_on_the_backend(fabric):
    group, me = dist.group.WORLD, fabric.global_rank
    # NCCL buffers a small message, which would hide a deadlock.
    mine = torch.full((2**22 if KIND == "cuda" else 3,), me + 1.0, device=fabric.device)
    first, second = torch.zeros_like(mine), torch.zeros_like(mine)
    send = dist.P2POp(dist.isend, mine, 1 - me)
    operations = [send, dist.P2POp(dist.irecv, first, 1 - me), dist.P2POp(dist.irecv, second, 1 - me), send]
    with pytest.MonkeyPatch.context() as patch:
        if KIND == "sim":
            patch.setattr(group, "unchecked", serial := SerialBackend(group.unchecked))
            patch.setitem(group._backends, KIND, serial)
        for work in dist.batch_isend_irecv(operations):
            work.wait()
    assert torch.cat([first, second]).cpu().unique().tolist() == [2 - me]
