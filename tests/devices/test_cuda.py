"""What only a real GPU shows: NCCL, streams, AMP kernels, and CUDA's state in the caller."""

import functools
import os
import signal
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fabricore import Fabric
from fabricore.collectives import TorchCollective
from fabricore.errors import DesyncError, RankDiedError
from fabricore.strategies import DDPStrategy, FSDPStrategy
from recipes import (
    Block,
    Net,
    assert_same_bits,
    follow_the_reference,
    make_net,
    my_batch,
    reference,
    set_up,
    sgd,
    train,
    weights,
)
from support import free_port, run_python, write_script

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")]
on_two_gpus = functools.partial(pytest.mark.distributed, world_size=2, accelerator="cuda")
# About 50 ms on a GPU, which is long enough for the host to run far ahead of it.
BUSY_CYCLES = 10**8


def gpu_fabric(devices=2, strategy="ddp", **options):
    return Fabric(accelerator="cuda", strategy=strategy, devices=devices, **options)


def by_block(**options):
    return FSDPStrategy(auto_wrap_policy={Block}, **options)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true", "16-mixed"])
@pytest.mark.parametrize("strategy", ["ddp", by_block(), by_block(cpu_offload=True)], ids=["ddp", "fsdp", "offload"])
def test_precisions_follow_one_gpu(strategy, precision):
    def losses(fabric):
        return train(fabric, *set_up(fabric, sgd), range(4), max_norm=100)

    expected = gpu_fabric(1, "auto", precision=precision).launch(losses)
    assert gpu_fabric(2, strategy, precision=precision).launch(losses) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_fused_optimizer_skips_a_step_that_overflows(strategy):
    def job(fabric):
        model, optimizer = set_up(fabric, lambda model: torch.optim.Adam(model.parameters(), 0.01, fused=True))
        fabric.backward(model(my_batch(fabric, 0)[0]).sum() * 1e6)
        optimizer.step()
        assert_same_bits(weights(model), weights(make_net()))
        fabric.strategy.precision.scaler = torch.amp.GradScaler("cuda", 128.0)
        return train(fabric, model, optimizer, range(3))

    assert gpu_fabric(2, strategy, precision="16-mixed").launch(job) == pytest.approx(reference(3)[0], rel=0.02)


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        (1, "ddp"),
        (3, DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True, bucket_cap_mb=1e-4)),
        (2, DDPStrategy(static_graph=True)),
        (2, DDPStrategy(process_group_backend="gloo")),
        (1, "fsdp"),
        (2, by_block(activation_checkpointing_policy={Block}, sharding_strategy="SHARD_GRAD_OP")),
        (4, by_block(device_mesh=(2, 2))),
    ],
)
def test_strategies_follow_one_process(devices, strategy):
    gpu_fabric(devices, strategy).launch(follow_the_reference)


@on_two_gpus(strategy=by_block())
def test_empty_init_and_checkpoints_under_fsdp(fabric, tmp_path):
    with fabric.init_module(empty_init=True):
        model = Net()
    model, optimizer = fabric.setup(model, sgd(model))
    train(fabric, model, optimizer, range(2))
    fabric.save(tmp_path / "last", {"model": model, "optimizer": optimizer})
    expected = train(fabric, model, optimizer, range(2, 4))
    model, optimizer = set_up(fabric, sgd, seed=1)
    fabric.load(tmp_path / "last", {"model": model, "optimizer": optimizer})
    assert train(fabric, model, optimizer, range(2, 4)) == expected


@on_two_gpus()
def test_synchronised_batch_norm(fabric):
    def make(norm):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 6), norm(6), nn.Linear(6, 1))

    model, x = fabric.setup(make(nn.SyncBatchNorm)), torch.randn(8, 6, generator=torch.Generator().manual_seed(0))
    fabric.backward(model(fabric.to_device(x[fabric.global_rank :: 2])).square().mean())
    expected = make(nn.BatchNorm1d)
    expected(x).square().mean().backward()
    assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in expected.parameters()])


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore")
@on_two_gpus()
def test_a_compiled_model(fabric):
    model = make_net()
    model, optimizer = fabric.setup(torch.compile(model), sgd(model))
    assert train(fabric, model, optimizer, range(3)) == pytest.approx(reference(3, sgd)[0], rel=1e-4)


@on_two_gpus()
def test_collectives_are_ordered_with_the_callers_stream(fabric):
    me, collective = fabric.global_rank, fabric.strategy.collective

    def late(value):
        """A tensor whose values a kernel writes long after this returns."""
        tensor = torch.zeros(2**16, device=fabric.device)
        torch.cuda._sleep(BUSY_CYCLES)
        return tensor.add_(value)

    with torch.cuda.stream(torch.cuda.Stream()):
        assert fabric.all_reduce(late(me + 1), reduce_op="sum").unique().tolist() == [3]
        assert fabric.all_reduce(late(me + 1), reduce_op="max").unique().tolist() == [2]
        assert fabric.all_gather(late(me + 1)).unique().tolist() == [1, 2]
        assert fabric.broadcast(late(me + 1), 1).unique().tolist() == [2]
        assert torch.cat(fabric.gather_all_tensors(late(me + 1)[me:])).unique().tolist() == [1, 2]
        (theirs,) = collective.exchange({1 - me: late(me + 1)}, {1 - me: late(7)}).values()
        assert theirs.unique().tolist() == [2 - me]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_training_on_a_side_stream(strategy):
    def job(fabric):
        with torch.cuda.stream(torch.cuda.Stream()):
            follow_the_reference(fabric)

    gpu_fabric(2, strategy).launch(job)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@on_two_gpus()
def test_pinned_batches_arrive_on_the_gpu_and_are_gathered_there(fabric, workers):
    loader, seen = DataLoader(range(11), 2, num_workers=workers, pin_memory=True), []
    for batch in fabric.setup_dataloaders(loader):
        assert batch.device == fabric.device
        seen.append(fabric.gather_for_metrics(batch))
    assert_close(torch.cat(seen), torch.arange(11, device=fabric.device))
    assert next(iter(fabric.setup_dataloaders(loader, move_to_device=False))).is_pinned()


@on_two_gpus()
def test_a_group_with_no_backend_named_keeps_tensors_on_the_gpu(fabric):
    port, rank = fabric.broadcast(free_port()), fabric.global_rank
    os.environ["MASTER_PORT"] = str(port)
    fabric.teardown()
    collective = TorchCollective().setup(rank=rank, world_size=2)
    tensor = collective.all_reduce(torch.ones(3, device="cuda"))
    torch.cuda.set_sync_debug_mode("error")
    collective.all_reduce(tensor)
    torch.cuda.set_sync_debug_mode("default")
    assert tensor.tolist() == [4, 4, 4]
    assert collective.all_gather_object([None, None], tensor)[1 - rank].device == tensor.device
    collective.teardown()


def test_the_default_device_is_each_ranks_own():
    torch.set_default_device("cuda")
    try:
        found = gpu_fabric().launch_all(lambda f: (f.all_reduce(torch.ones(1)).device, f.device))
    finally:
        torch.set_default_device(None)
    assert [made for made, _ in found] == [own for _, own in found]


def test_ranks_take_over_the_callers_cuda_random_state():
    torch.manual_seed(3)
    torch.rand(5, device="cuda")
    drawn = gpu_fabric(1).launch(lambda fabric: torch.rand(5, device="cuda"))
    assert_same_bits(drawn, torch.rand(5, device="cuda").cpu())


def test_a_fork_is_refused_once_the_cuda_driver_has_started(tmp_path):
    source = """
        import torch
        from fabricore import Fabric
        fabric = Fabric(accelerator="cuda", devices=1, strategy="ddp_fork")
        print(fabric.launch(lambda fabric: torch.ones(1, device=fabric.device).item()))
        torch.cuda.is_available()
        print(Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(lambda fabric: fabric.world_size))
        fabric.launch(lambda fabric: torch.ones(1, device=fabric.device).item())
    """
    done = run_python(write_script(tmp_path, source), check=False)
    assert done.stdout.split() == ["1.0", "2"]
    assert "CUDA is initialised" in done.stderr and 'strategy="ddp"' in done.stderr


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_uneven_steps_are_named_with_the_users_line(strategy):
    def job(fabric):
        model = fabric.setup(make_net())
        for step in range(3):
            loss = model(my_batch(fabric, step)[0]).sum()
            if step < 2 or fabric.is_global_zero:
                fabric.backward(loss)
        fabric.barrier()

    with pytest.raises(DesyncError, match="uneven data") as caught:
        gpu_fabric(2, strategy, timeout=30).launch(job)
    assert str(caught.value).count("test_cuda.py:") == 2


@pytest.mark.parametrize(("ending", "kind"), [("raise", ZeroDivisionError), ("die", RankDiedError)])
def test_a_rank_that_waits_for_the_gpu_unwinds_when_its_peer_fails(tmp_path, ending, kind):
    def job(fabric):
        tensor = fabric.all_reduce(torch.ones(1, device=fabric.device))
        assert tensor.item() == 1
        if fabric.global_rank == 1:
            time.sleep(0.5)
            return 1 / 0 if ending == "raise" else os.kill(os.getpid(), signal.SIGKILL)
        try:
            torch.distributed.all_reduce(tensor)
            (tmp_path / "result").write_text(str(tensor.item()))
        finally:
            (tmp_path / "unwound").touch()

    with pytest.raises(kind):
        gpu_fabric().launch(job)
    assert [path.name for path in tmp_path.iterdir()] == ["unwound"]
