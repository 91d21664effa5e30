import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from fabricore import Fabric
from fabricore.errors import DesyncError
from fabricore.strategies import FSDPStrategy
from recipes import (
    Block,
    Net,
    adam,
    assert_same_bits,
    batch,
    follow_the_reference,
    make_net,
    my_batch,
    reference,
    set_up,
    sgd,
    train,
    weights,
)
from support import cpu_fabric


def by_block(**options):
    return FSDPStrategy(auto_wrap_policy={Block}, **options)


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        (1, "fsdp"),
        (2, "fsdp_cpu_offload"),
        (3, by_block()),
        (2, by_block(activation_checkpointing_policy={Block}, sharding_strategy="SHARD_GRAD_OP")),
        (4, by_block(device_mesh=(2, 2))),
    ],
)
def test_follows_the_single_process_loss_curve(devices, strategy):
    cpu_fabric(devices, strategy).launch(follow_the_reference)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp_cpu_offload"])
def test_follows_the_single_process_loss_curve_on_gpus(strategy):
    Fabric(accelerator="cuda", devices=2, strategy=strategy).launch(follow_the_reference)


@pytest.mark.distributed(world_size=3, strategy=by_block())
def test_clipping_sees_the_whole_gradient(fabric, transport):
    cases = [
        ({"max_norm": 0.1}, functools.partial(nn.utils.clip_grad_norm_, max_norm=0.1)),
        (
            {"max_norm": 0.1, "norm_type": "inf"},
            functools.partial(nn.utils.clip_grad_norm_, max_norm=0.1, norm_type="inf"),
        ),
        ({"clip_val": 0.01}, functools.partial(nn.utils.clip_grad_value_, clip_value=0.01)),
    ]
    for options, clip in cases:
        model, optimizer = set_up(fabric, sgd)
        train(fabric, model, optimizer, range(2), **options)
        torch.testing.assert_close(weights(model), weights(reference(2, sgd, clip)[1]))


@pytest.mark.distributed(world_size=2, strategy=by_block())
def test_each_rank_holds_its_part_and_accumulates(fabric):
    model, expected = fabric.setup(make_net()), make_net()
    assert model.blocks[0].up.weight.to_local().shape == (6, 6)
    assert list(model.state_dict()) == list(expected.state_dict())
    for step in range(2):
        x, y = my_batch(fabric, step)
        with fabric.no_backward_sync(model, enabled=step == 0):
            fabric.backward(nn.functional.mse_loss(model(x), y))
        expected.loss(*batch(step)).backward()
    torch.testing.assert_close(
        [p.grad.full_tensor() for p in model.parameters()], [p.grad for p in expected.parameters()]
    )


@pytest.mark.distributed(world_size=2, strategy=by_block(activation_checkpointing_policy=lambda m: type(m) is Block))
def test_activations_are_recomputed(fabric):
    model, calls = fabric.setup(make_net()), []
    model.blocks[0].up.register_forward_hook(lambda *_: calls.append(1))
    fabric.backward(model(batch(0)[0]).sum())
    assert len(calls) == 2


def test_running_statistics_are_those_of_ddp():
    def fit(fabric):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
        model, optimizer = fabric.setup(model, sgd(model))
        train(fabric, model, optimizer, range(2))
        return weights(model)

    torch.testing.assert_close(cpu_fabric(2, "fsdp").launch_all(fit), cpu_fabric(2, "ddp").launch_all(fit))


def test_wrap_policies():
    from torch.distributed.fsdp import wrap

    from fabricore.training.fsdp.policies import select

    model = Net()
    by_size = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=100)
    for policy in (Block, [Block], wrap.ModuleWrapPolicy({Block}), by_size):
        assert select(model, policy) == list(model.blocks)
    assert select(model, None) == []
    large = nn.ModuleList([nn.Linear(1024, 1024, device="meta"), nn.Linear(4, 4)])
    assert select(large, None) == [large[0]]


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8, padding_idx=0)
        self.attention = nn.MultiheadAttention(8, 2)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 10)
        self.scale = nn.Parameter(torch.empty(8))
        self.reset_parameters()
        self.head.weight = self.embedding.weight

    def reset_parameters(self):
        nn.init.normal_(self.scale)
        nn.init.xavier_normal_(self.attention.out_proj.weight)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(self.norm(self.attention(x, x, x)[0]) * self.scale)


@pytest.mark.distributed(world_size=3, strategy=FSDPStrategy(auto_wrap_policy={nn.Linear, nn.Embedding}))
def test_empty_init_gives_the_weights_of_an_ordinary_start(fabric):
    torch.manual_seed(0)
    expected = Language()
    torch.manual_seed(fabric.global_rank)
    with fabric.init_module(empty_init=True):
        model = Language()
    assert all(parameter.is_meta for parameter in model.parameters())
    model, optimizer = fabric.setup(model, adam(model))
    assert_same_bits(weights(model), weights(expected))
    assert model.head.weight is model.embedding.weight
    tokens = torch.arange(5)
    for candidate, its_optimizer in ((model, optimizer), (expected, adam(expected))):
        candidate(tokens).square().sum().backward()
        its_optimizer.step()
    torch.testing.assert_close(weights(model)["scale"], expected.scale.detach())
    torch.testing.assert_close(model(tokens), expected(tokens), atol=0.05, rtol=0)


@pytest.mark.distributed(world_size=2, strategy="fsdp")
def test_empty_init_never_has_two_whole_layers(fabric):
    counts = []

    class Watched(nn.Linear):
        def reset_parameters(self):
            if not self.weight.is_meta:
                counts.append(sum(type(p) is nn.Parameter and not p.is_meta for p in model.parameters()))
            super().reset_parameters()

    with fabric.init_module(empty_init=True):
        model = nn.Sequential(*(Watched(4, 4, bias=False) for _ in range(3)))
        lacking = nn.ParameterList([torch.ones(2)])
    fabric.setup(model)
    assert counts == [1, 1, 1]
    assert all(p.to_local().untyped_storage().nbytes() == 2 * 4 * 4 for p in model.parameters())
    with pytest.raises(TypeError, match=r"reset_parameters.*ParameterList"):
        fabric.setup(lacking)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true", "16-mixed"])
def test_precisions(precision):
    def losses(fabric):
        return train(fabric, *set_up(fabric, sgd), range(3), max_norm=100)

    expected = cpu_fabric(1, "auto", precision=precision).launch(losses)
    assert cpu_fabric(2, by_block(), precision=precision).launch(losses) == pytest.approx(expected, rel=0.05)


@pytest.mark.distributed(world_size=2, strategy="fsdp", precision="16-mixed")
def test_an_overflow_in_one_shard_skips_the_step_everywhere(fabric):
    model, optimizer = set_up(fabric)
    fabric.backward(model(batch(0)[0]).mean() * 1e-3)
    if fabric.global_rank == 1:
        model.blocks[0].up.weight.grad.to_local().fill_(float("inf"))
    optimizer.step()
    assert_same_bits(weights(model), weights(make_net()))
    assert fabric.strategy.precision.scaler.get_scale() == 2**15


def test_the_model_comes_back_plain():
    def fit(fabric):
        model, optimizer = set_up(fabric, sgd)
        train(fabric, model, optimizer, range(2))
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fabric.all_gather_object(model)[1]]
        return [model.eval(), *copies], model.state_dict(), optimizer

    models, state, optimizer = cpu_fabric(2, by_block(activation_checkpointing_policy={Block})).launch(fit)
    expected = reference(2, sgd)[1]
    torch.testing.assert_close(dict(state), weights(expected))
    assert not models[0].blocks.training
    assert optimizer.state[models[0].blocks[0].up.weight]["momentum_buffer"].numpy().shape == (12, 6)
    for model in models:
        assert (type(model), type(model.blocks[0])) == (Net, Block)
        torch.testing.assert_close(model(batch(0)[0]), expected(batch(0)[0]))


def test_returning_the_model_on_one_rank_is_explained():
    def fit(fabric):
        model = fabric.setup(make_net())
        return model if fabric.is_global_zero else None

    with pytest.raises(DesyncError, match="every rank must do that"):
        cpu_fabric(2, "fsdp").launch(fit)


@pytest.mark.parametrize("skipped", ["step", "backward"])
def test_uneven_steps_are_named(transport, skipped):
    def uneven(fabric):
        model = fabric.setup(make_net())
        for step in range(3 if skipped == "backward" else 2 + fabric.global_rank):
            loss = model(batch(step)[0]).sum()
            if skipped == "step" or step != fabric.global_rank:
                loss.backward()
        fabric.barrier()

    with pytest.raises(DesyncError, match="uneven data"):
        cpu_fabric(2, by_block(), timeout=30).launch(uneven)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])

    def forward(self, index):
        return self.experts[index](torch.ones(2)).sum()


def use_own_expert(fabric):
    model = fabric.setup(Experts())
    fabric.backward(model(fabric.global_rank))
    return [parameter.grad.full_tensor() for parameter in model.parameters()]


@pytest.mark.parametrize("policy", [None, {nn.Linear}])
def test_ranks_that_take_different_branches_do_not_mix_gradients(policy):
    fabric = cpu_fabric(2, FSDPStrategy(auto_wrap_policy=policy))
    if policy is None and hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        assert [gradient.unique().tolist() for gradient in fabric.launch(use_own_expert)] == [[0.5]] * 4
    else:
        with pytest.raises(DesyncError, match="same units"):
            fabric.launch(use_own_expert)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"sharding_strategy": "NO_SHARD"}, "ddp"),
        ({"param_init_fn": print}, "reset_parameters"),
        ({"ignored_modules": []}, "ModelParallelStrategy"),
        ({"limit_all_gather": None}, "does not take limit_all_gather"),
        ({"auto_wrap_policy": "Block"}, "set of module classes"),
        ({"state_dict_type": "local"}, "sharded"),
        ({"device_mesh": (3, 2)}, "needs 6 ranks"),
    ],
)
def test_bad_arguments_name_the_fix(options, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        cpu_fabric(2, FSDPStrategy(**options))
