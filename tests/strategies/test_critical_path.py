"""What a training step costs where a check is a round trip, as between hosts, and that mismatches are still named."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from fabricore.errors import DesyncError
from fabricore.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from recipes import Block, assert_same_bits, my_batch, sgd, train, weights
from support import blocking_checks, cpu_fabric


@pytest.fixture(autouse=True)
def between_hosts(monkeypatch):
    monkeypatch.setenv("FABRICORE_TRANSPORT", "torch")


def shard_blocks(model, mesh):
    for layer in model.modules():
        if isinstance(layer, Block):
            fully_shard(layer, mesh=mesh["data_parallel"])
    return model


SMALL_BUCKETS = DDPStrategy(bucket_cap_mb=1e-4)
BY_BLOCK = FSDPStrategy(auto_wrap_policy={Block})
MODEL_PARALLEL = ModelParallelStrategy(shard_blocks, data_parallel_size=2)


def deep(blocks):
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(blocks)), nn.Linear(6, 1))


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        (2, SMALL_BUCKETS),
        (2, DDPStrategy(bucket_cap_mb=1e-4, find_unused_parameters=True)),
        (2, BY_BLOCK),
        (2, FSDPStrategy(auto_wrap_policy={Block}, activation_checkpointing_policy={Block})),
        (4, FSDPStrategy(auto_wrap_policy={Block}, device_mesh=(2, 2))),
        (2, MODEL_PARALLEL),
    ],
)
def test_a_step_blocks_on_at_most_four_checks(devices, strategy):
    def job(fabric):
        model = deep(16)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1e-3))
        train(fabric, model, optimizer, range(2))
        with blocking_checks() as checks:
            fabric.backward(model(my_batch(fabric, 2)[0]).mean())
            fabric.clip_gradients(model, optimizer, max_norm=10.0)
            optimizer.step()
        assert len(checks) <= 4, checks
        return weights(model)

    assert_close(cpu_fabric(devices, strategy).launch(job), cpu_fabric(1, "auto").launch(job))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, order):
        for index in order:
            x = self.blocks[index](x)
        return x.sum()


@pytest.mark.parametrize(
    ("strategy", "other_order", "has_grad"),
    [
        (BY_BLOCK, [0, 2, 1, 3], True),
        (BY_BLOCK, [0, 1, 2], True),
        (BY_BLOCK, [0, 2, 1, 3], False),
    ],
)
def test_ranks_that_run_other_layers_are_named_before_they_step(tmp_path, strategy, other_order, has_grad):
    def job(fabric):
        model, x = fabric.setup(Branches()), my_batch(fabric, 0)[0]
        for _ in range(2):
            fabric.backward(model(x, range(4)))
        with torch.set_grad_enabled(has_grad):
            loss = model(x, other_order if fabric.global_rank else range(4))
        if has_grad:
            fabric.backward(loss)
        (tmp_path / "stepped").touch()

    with pytest.raises(DesyncError) as caught:
        cpu_fabric(2, strategy, timeout=60).launch(job)
    assert "test_critical_path.py:" in str(caught.value)
    assert not (tmp_path / "stepped").exists()


class InputLayerLast(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(*(nn.Linear(600, 600) for _ in range(6)), nn.Linear(600, 1))
        self.stem = nn.Linear(6, 600)

    def forward(self, x):
        return self.body(self.stem(x))


@pytest.mark.distributed(world_size=2, strategy=DDPStrategy(bucket_cap_mb=1))
def test_buckets_start_as_early_as_in_torch(fabric):
    def gradients_before_each_bucket(runner, ddp):
        ready, starts = [], []
        for parameter in ddp.parameters():
            parameter.register_post_accumulate_grad_hook(ready.append)
        ddp.register_comm_hook(None, lambda _, bucket: starts.append(len(ready)) or allreduce_hook(None, bucket))
        for _ in range(3):
            ready.clear(), starts.clear()
            runner(my_batch(fabric, 0)[0]).sum().backward()
        return starts

    ours, theirs = (
        fabric.setup(InputLayerLast()),
        nn.parallel.DistributedDataParallel(InputLayerLast(), bucket_cap_mb=1),
    )
    starts = gradients_before_each_bucket(ours, ours._forward_module)
    assert starts == gradients_before_each_bucket(theirs, theirs)
    assert starts[0] <= 4


@pytest.mark.distributed(world_size=3, strategy=DDPStrategy(bucket_cap_mb=1))
def test_a_resumed_run_keeps_its_bits_though_buckets_are_regrouped(fabric, tmp_path):
    def start():
        model = InputLayerLast()
        return dict(zip(("model", "optimizer"), fabric.setup(model, sgd(model)), strict=True))

    unbroken, resumed = start(), start()
    train(fabric, *unbroken.values(), range(2))
    fabric.save(tmp_path / "last", unbroken)
    fabric.load(tmp_path / "last", resumed)
    for state in (unbroken, resumed):
        train(fabric, *state.values(), range(2, 4))
    assert_same_bits(weights(resumed["model"]), weights(unbroken["model"]))


@pytest.mark.parametrize("strategy", [BY_BLOCK, MODEL_PARALLEL], ids=["fsdp", "model_parallel"])
def test_mixed_precision_keeps_no_whole_weights_for_the_backward_pass(strategy):
    def job(fabric):
        model, saved = fabric.setup(deep(4)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(weakref.ref(t)) or t, lambda t: t):
            loss = model(my_batch(fabric, 0)[0][:5]).sum()
        gc.collect()
        matrices = [t for ref in saved if (t := ref()) is not None and sorted(t.shape) == [6, 12]]
        assert {(t.dtype, t.untyped_storage().nbytes()) for t in matrices} == {(torch.bfloat16, 0)}
        fabric.backward(loss)
        assert {p.grad.dtype for p in model.parameters()} == {torch.float32}

    cpu_fabric(2, strategy, precision="bf16-mixed").launch(job)


class Normed(nn.Module):
    """Layers that autocast leaves in float32, and one that the model takes out of autocast."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norms = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.GroupNorm(2, 6), nn.PReLU(), Block())
        self.batch_norm, self.recurrent, self.router = nn.BatchNorm1d(6), nn.GRUCell(6, 6), nn.Linear(6, 1)

    def forward(self, x):
        x = self.recurrent(self.batch_norm(self.norms(x.float())))
        with torch.autocast("cpu", enabled=False):
            return self.router(x.float())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("compiles", [False, True])
def test_layers_that_need_float32_work_under_mixed_fsdp(compiles):
    def job(fabric):
        model = Normed()
        model, optimizer = fabric.setup(torch.compile(model, backend="eager") if compiles else model, sgd(model))
        return train(fabric, model, optimizer, range(3))

    strategy = FSDPStrategy(auto_wrap_policy={Block, nn.BatchNorm1d}, activation_checkpointing_policy={nn.Sequential})
    ours, ddp = (cpu_fabric(2, each, precision="bf16-mixed").launch(job) for each in (strategy, "ddp"))
    assert ours == pytest.approx(ddp, rel=0.03)


def bytes_written():
    """By this process, to files and sockets."""
    with open("/proc/self/io") as file:
        return int(dict(line.split(": ") for line in file)["wchar"])


@pytest.mark.parametrize(
    ("strategy", "seeds_differ", "empty_init", "most_models"),
    [("fsdp", True, False, 0.8), ("fsdp", True, True, 0.8), ("model_parallel", False, False, 0.05)],
)
def test_set_up_does_not_send_each_peer_the_whole_model(strategy, seeds_differ, empty_init, most_models):
    def job(fabric):
        torch.manual_seed(fabric.global_rank * seeds_differ)
        with fabric.init_module(empty_init=empty_init):
            model = nn.Linear(1000, 1001)
        before = bytes_written()
        model = fabric.setup(model)
        dist.barrier()
        sent = bytes_written() - before
        torch.manual_seed(0)
        assert_same_bits(weights(model), weights(nn.Linear(1000, 1001)))
        return sent

    if strategy == "model_parallel":
        strategy = ModelParallelStrategy(shard_blocks, data_parallel_size=3)
    sent = cpu_fabric(3, strategy).launch(job) / (4 * 1000 * 1001)
    assert 0.5 * seeds_differ < sent < most_models
