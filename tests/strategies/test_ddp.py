import os
import signal

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from fabricore.errors import DesyncError, RankDiedError
from fabricore.strategies import DDPStrategy
from fabricore.training.averaging.buckets import Bucket
from recipes import (
    assert_same_bits,
    batch,
    follow_the_reference,
    make_net,
    my_batch,
    train,
    weights,
)
from support import cpu_fabric


@pytest.mark.distributed(world_size=[1, 3])
def test_follows_the_single_process_loss_curve(fabric, transport):
    follow_the_reference(fabric)


@pytest.mark.gpu
@pytest.mark.distributed(world_size=2, accelerator="cuda")
def test_follows_the_single_process_loss_curve_on_gpus(fabric):
    follow_the_reference(fabric)


@pytest.mark.parametrize(
    ("options", "attributes"),
    [
        ({"static_graph": True}, {"static_graph": True}),
        (
            {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4},
            {"gradient_as_bucket_view": True, "bucket_bytes_cap": 104},
        ),
    ],
)
def test_options_reach_torch(options, attributes):
    def job(fabric):
        follow_the_reference(fabric)
        ddp = fabric.setup(make_net())._forward_module
        return {name: getattr(ddp, name) for name in attributes}

    assert cpu_fabric(strategy=DDPStrategy(**options)).launch(job) == attributes


@pytest.mark.distributed(world_size=2)
def test_ranks_start_from_the_weights_of_rank_zero(fabric):
    model = fabric.setup(make_net(seed=fabric.global_rank))
    assert_same_bits(weights(model), weights(make_net(seed=0)))


@pytest.mark.distributed(world_size=2)
def test_no_backward_sync_accumulates_locally(fabric):
    model, alone, together = fabric.setup(make_net()), make_net(), make_net()
    for step in range(3):
        x, y = my_batch(fabric, step)
        with fabric.no_backward_sync(model, enabled=step < 2):
            fabric.backward(nn.functional.mse_loss(model(x), y))
        alone.loss(x, y).backward()
        together.loss(*batch(step)).backward()
        expected = alone if step < 2 else together
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in expected.parameters()])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(6, 1), nn.Linear(6, 1)

    def forward(self, x):
        return self.used(x)


def normalized():
    return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))


def uneven_steps(fabric, make_model, accumulate, afterwards):
    model = fabric.setup(make_model())
    for step in range(2 + fabric.global_rank):
        if accumulate:
            with fabric.no_backward_sync(model):
                fabric.backward(model(my_batch(fabric, step)[0]).sum())
        fabric.backward(model(my_batch(fabric, step)[0]).sum())
    if afterwards == "barrier":
        fabric.barrier()


@pytest.mark.parametrize("afterwards", ["barrier", "return"])
@pytest.mark.parametrize(
    ("strategy", "make_model", "accumulate"),
    [
        ("ddp", make_net, False),
        ("ddp", normalized, False),
        ("ddp", normalized, True),
        ("ddp_find_unused_parameters_true", Branches, False),
    ],
)
def test_uneven_steps_are_named(transport, strategy, make_model, accumulate, afterwards):
    with pytest.raises(DesyncError, match="uneven data"):
        cpu_fabric(strategy=strategy, timeout=30).launch(uneven_steps, make_model, accumulate, afterwards)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.distributed(world_size=2)
def test_one_rank_can_evaluate_alone(fabric, grad):
    model = normalized()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(3):
        if fabric.is_global_zero:
            with torch.set_grad_enabled(grad):
                for _ in range(2):
                    model.eval()(batch(0)[0])
        fabric.barrier()
        train(fabric, model.train(), optimizer, [step])
        first, second = fabric.all_gather_object(weights(model))
        assert_same_bits(first, second)
    assert model[1].num_batches_tracked == 3


@pytest.mark.distributed(world_size=2)
def test_buffers_and_weights_are_those_of_torch_ddp(fabric):
    results = []
    for wrap in (fabric.setup, nn.parallel.DistributedDataParallel):
        torch.manual_seed(0)
        model = wrap(normalized())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            fabric.backward(model(my_batch(fabric, step)[0]).square().mean())
            optimizer.step()
        with torch.no_grad():
            results.append((model.eval()(batch(9)[0]), weights(model.module)))
    assert_same_bits(*results)


@pytest.mark.distributed(world_size=3)
def test_the_first_step_rounds_like_later_ones(fabric, transport):
    model = fabric.setup(nn.Sequential(*(nn.Linear(300, 300) for _ in range(4))))
    x, gradients = torch.randn(2, 300) + fabric.global_rank, []
    for _ in range(3):
        model.zero_grad()
        fabric.backward(model(x).square().sum())
        gradients.append([p.grad.clone() for p in model.parameters()])
    assert_same_bits(gradients[0], gradients[2])


@pytest.mark.distributed(world_size=2)
def test_a_frozen_module_can_be_set_up(fabric):
    teacher = fabric.setup(make_net(fabric.global_rank).requires_grad_(False))
    assert_same_bits(teacher(batch(0)[0]), make_net()(batch(0)[0]))


@pytest.mark.distributed(world_size=2)
def test_sparse_gradients(fabric, transport):
    model = fabric.setup(nn.Embedding(3, 1, sparse=True))
    fabric.backward(model(torch.tensor([fabric.global_rank])).sum())
    assert model.weight.grad.to_dense().flatten().tolist() == [0.5, 0.5, 0]


class Halving(DDPStrategy):
    def setup_module(self, module):
        def hook(group, bucket):
            work = torch.distributed.all_reduce(bucket.buffer().div_(4), group=group, async_op=True)
            return work.get_future().then(lambda future: future.value()[0])

        replicated = super().setup_module(module)
        replicated.register_comm_hook(replicated.process_group, hook)
        return replicated


@pytest.mark.distributed(world_size=2, strategy=Halving())
def test_the_comm_hook_is_the_users(fabric):
    model = fabric.setup(nn.Linear(1, 1))
    fabric.backward(model(torch.ones(1)).sum())
    assert model.bias.grad == 0.5


@pytest.mark.parametrize("hook", [None, default_hooks.allreduce_hook], ids=["plain", "comm hook"])
def test_a_death_during_the_sum_between_hosts_is_named_in_the_backward_pass(monkeypatch, tmp_path, hook):
    class Hooked(DDPStrategy):
        def setup_module(self, module):
            replicated = super().setup_module(module)
            replicated.register_comm_hook(None, hook)
            return replicated

    def job(fabric):
        model = fabric.setup(nn.Linear(3, 1))
        if fabric.global_rank == 1:
            # This comes after the ranks have agreed on the pass, so the other one is left in gloo's own sum.
            Bucket.start = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        try:
            fabric.backward(model(torch.ones(3)).sum())
        except Exception as error:
            (tmp_path / "seen").write_text(f"{type(error).__name__}: {error}")
            raise

    monkeypatch.setenv("FABRICORE_TRANSPORT", "torch")
    with pytest.raises(RankDiedError, match="rank 1"):
        cpu_fabric(2, strategy=Hooked() if hook else "ddp").launch(job)
    assert (tmp_path / "seen").read_text().startswith("RankDiedError: rank 1")
