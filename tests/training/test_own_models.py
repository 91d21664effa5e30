"""Models as users write and handle them. The reference is the same code on the plain model, in one process."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.optim import swa_utils
from torch.testing import assert_close

from fabricore.strategies import FSDPStrategy, ModelParallelStrategy
from recipes import Block, Net, batch, make_net, my_batch, set_up, sgd, split_blocks, train, weights
from support import cpu_fabric


def on_one_and_two(job, strategy, **options):
    """The job's results on one device, where nothing is wrapped but the precision, and on two ranks."""
    return cpu_fabric(1, "auto", **options).launch(job), cpu_fabric(2, strategy, **options).launch(job)


class Critic(nn.Linear):
    """Its backward pass reads a buffer that its forward pass has changed."""

    def __init__(self):
        super().__init__(6, 1)
        self.register_buffer("std", torch.full((6,), 2.0))

    def forward(self, x):
        self.std.lerp_(x.detach().std(0), 0.5)
        return super().forward(x / self.std)


@pytest.mark.parametrize("steps_between", [False, True])
@pytest.mark.distributed(world_size=2)
def test_one_models_pass_leaves_anothers_buffers_alone(fabric, steps_between):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 6), Critic())

    (actor, optimizer), critic = set_up(fabric), fabric.setup(make())
    actor_loss, critic_loss = (model(my_batch(fabric, 0)[0]).square().mean() for model in (actor, critic))
    fabric.backward(actor_loss)
    if steps_between:
        optimizer.step()
    fabric.backward(critic_loss)
    copies = [make(), make()]
    for rank, model in enumerate(copies):
        model(batch(0, rank, 2)[0]).square().mean().backward()
    assert_close(critic[0].weight.grad, (copies[0][0].weight.grad + copies[1][0].weight.grad) / 2)
    assert_close(critic[1].std, copies[0][1].std)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_patches_call_the_methods_that_they_replace(strategy):
    def job(fabric):
        model = make_net()
        model, optimizer = fabric.setup(model, sgd(model)) if fabric.world_size > 1 else (model, sgd(model))
        original, state_dict, zero_grad, calls = model.forward, model.state_dict, optimizer.zero_grad, []
        model.forward = lambda x: original(x) + 1
        first = model.forward
        model.forward = lambda x: first(x) * 2
        model.state_dict = lambda: {name: value for name, value in state_dict().items() if "head" in name}
        optimizer.zero_grad = lambda: calls.append(zero_grad())
        losses = train(fabric, model, optimizer, range(2))
        model.forward = original
        losses += train(fabric, model, optimizer, range(2))
        with mock.patch.object(model, "forward", lambda x: x):
            assert model(3) == 3
        del model.forward
        return losses + train(fabric, model, optimizer, range(1)), weights(model), len(calls)

    assert_close(*on_one_and_two(job, strategy), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_averaged_models_and_target_networks(tmp_path, strategy):
    def job(fabric):
        model, optimizer = set_up(fabric, sgd)
        averages = [
            swa_utils.AveragedModel(model),
            swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5), use_buffers=True),
            swa_utils.AveragedModel(model, avg_fn=swa_utils.get_ema_avg_fn(0.5)),
        ]
        soft, hard = copy.deepcopy(model), copy.deepcopy(model)
        for step in range(3):
            train(fabric, model, optimizer, [step])
            for average in averages:
                average.update_parameters(model)
            for target, source in zip(soft.parameters(), model.parameters(), strict=True):
                target.data.copy_(0.9 * target.data + 0.1 * source.data)
            hard.load_state_dict(model.state_dict())
        state = {"copies": [*averages, soft, hard]}
        fabric.save(tmp_path / str(fabric.world_size), state)
        fabric.load(tmp_path / str(fabric.world_size), state)
        outputs = [twin(batch(0)[0]).detach() for twin in state["copies"]]
        assert {type(output) for output in outputs} == {torch.Tensor}
        assert {type(p) for p in pickle.loads(pickle.dumps(copy.deepcopy(soft))).parameters()} == {nn.Parameter}
        return outputs, train(fabric, *fabric.setup(hard, sgd(hard)), range(2))

    assert_close(*on_one_and_two(job, strategy), rtol=1e-4, atol=1e-5)


class Tempered(Net):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.rand(()))

    def forward(self, x):
        return super().forward(x) * self.temperature.exp()


@pytest.mark.parametrize(
    "strategy",
    [FSDPStrategy(auto_wrap_policy={Block}), ModelParallelStrategy(split_blocks, data_parallel_size=2)],
    ids=["fsdp", "model_parallel"],
)
def test_a_scalar_parameter_is_trained_and_saved(tmp_path, strategy):
    def job(fabric):
        def start(seed):
            torch.manual_seed(seed + fabric.global_rank)
            model = Tempered()
            return fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, foreach=True))

        model, optimizer = start(0)
        with fabric.no_backward_sync(model):
            fabric.backward(model(my_batch(fabric, 9)[0]).mean())
        fabric.backward(model(my_batch(fabric, 8)[0]).mean())
        optimizer.step()
        fabric.save(tmp_path / str(fabric.world_size), {"model": model, "optimizer": optimizer})
        model, optimizer = start(5)
        fabric.load(tmp_path / str(fabric.world_size), {"model": model, "optimizer": optimizer})
        return train(fabric, model, optimizer, range(3), max_norm=0.5), weights(model)

    assert_close(*on_one_and_two(job, strategy), rtol=1e-4, atol=1e-5)


@pytest.mark.distributed(world_size=2)
def test_join_gives_the_weights_of_torch_ddp(fabric, transport):
    def fit(make_runner):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
        (runner, joinable), optimizer = make_runner(model), sgd(model)
        with Join([joinable]):
            for step in range(2 + 2 * fabric.global_rank):
                optimizer.zero_grad()
                fabric.backward(runner(my_batch(fabric, step)[0]).square().mean())
                optimizer.step()
        return weights(model)

    def ours(model):
        wrapper = fabric.setup(model)
        return wrapper, wrapper._forward_module

    assert_close(fit(ours), fit(lambda model: [nn.parallel.DistributedDataParallel(model)] * 2))
