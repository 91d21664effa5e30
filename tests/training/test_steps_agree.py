"""Every optimizer step is the one that one process would take, or an error comes before it."""

import copy
import io
import time

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.testing import assert_close

from fabricore.errors import DesyncError, DivergenceError, FabricoreError
from fabricore.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy, SpatialStrategy
from recipes import Plain, assert_same_bits, batch, make_net, set_up, sgd, split_blocks, train, weights
from support import cpu_fabric

both_kinds = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


def rows(fabric, step=0):
    return batch(step, fabric.global_rank, fabric.world_size)


def by_autograd_grad(fabric):
    """As in meta-learning. The first step assigns the gradients, and the later ones fill them."""
    model, optimizer = set_up(fabric, sgd)
    for step in range(3):
        gradients = torch.autograd.grad(model.loss(*rows(fabric, step)), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.copy_(gradient)
        optimizer.step()
    return weights(model)


def with_a_term_by_hand(fabric):
    model, optimizer = set_up(fabric, sgd)
    fabric.backward(model.loss(*rows(fabric)))
    model.head.bias.grad += rows(fabric)[1].mean()
    optimizer.step()
    return weights(model)


def with_lbfgs(fabric):
    model, optimizer = set_up(fabric, lambda m: torch.optim.LBFGS(m.parameters(), 1, 3, line_search_fn="strong_wolfe"))

    def closure():
        optimizer.zero_grad()
        with fabric.no_backward_sync(model):
            fabric.backward(loss := model.loss(*rows(fabric)))
        return loss

    optimizer.step(closure)
    return weights(model)


def without_an_optimizer(fabric):
    model = fabric.setup(make_net().requires_grad_(False))
    model.head = nn.Linear(6, 1)
    for step in range(10):
        model.blocks.requires_grad_(step > 1)
        fabric.backward(model.loss(*rows(fabric, step)))
        for parameter in filter(lambda parameter: parameter.grad is not None, model.parameters()):
            parameter.data -= 0.05 * parameter.grad
            parameter.grad = None
    return weights(model)


def with_outside_values_by_rank(fabric):
    model, optimizer = set_up(fabric, sgd)
    first, second = (nn.Parameter(torch.tensor(1.0 + fabric.global_rank)) for _ in range(2))
    other = fabric.setup_optimizers(torch.optim.Adam([first], 0.1))
    optimizer.add_param_group({"params": [second]})
    fabric.backward(first * second * model.loss(*rows(fabric)))
    optimizer.step(), other.step()
    return weights(model), first.detach(), second.detach()


def as_a_gan(fabric):
    torch.manual_seed(0)
    maker, critic = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)), make_net()
    (maker, its_optimizer), (critic, optimizer) = fabric.setup(maker, sgd(maker)), fabric.setup(critic, sgd(critic))
    for step in range(4):
        x = rows(fabric, step)[0]
        optimizer.zero_grad()
        fabric.backward(critic(x).tanh().mean() - critic(maker(x).detach()).tanh().mean())
        optimizer.step()
        critic.requires_grad_(step < 2)
        its_optimizer.zero_grad()
        fabric.backward(critic(maker(x)).tanh().mean())
        its_optimizer.step()
        critic.requires_grad_(True)
    return weights(maker), weights(critic)


def with_a_shared_layer_and_conversions(fabric):
    first, second = make_net(0), make_net(1)
    second.blocks = first.blocks
    first, second = fabric.setup(first), fabric.setup(second)
    optimizer = fabric.setup_optimizers(sgd(nn.ModuleList([first, second])))
    for step, dtype in enumerate([torch.float32, torch.float64, torch.float64]):
        optimizer.zero_grad(), optimizer.state.clear(), first.to(dtype), second.to(dtype)
        x, y = (part.to(dtype) for part in rows(fabric, step))
        fabric.backward(first.loss(x, y) + second.loss(x, y))
        optimizer.step()
    return weights(first), weights(second)


def with_sparse_complex_and_strided(fabric):
    torch.manual_seed(0)
    model = nn.ModuleList(
        [nn.Embedding(12, 2, sparse=True), nn.Linear(6, 1, dtype=torch.cfloat), nn.Conv2d(2, 300, 12)]
    )
    model[2].to(memory_format=torch.channels_last)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(3):
        x, tokens = rows(fabric, step)[0], torch.arange(12)[fabric.global_rank :: fabric.world_size]
        picture = x[:, :2, None, None].expand(-1, 2, 12, 12)
        looked_up = model[0](tokens[tokens % 2 == 0]).square().sum() / len(x) if (tokens % 2 == 0).any() else 0
        optimizer.zero_grad()
        fabric.backward(looked_up + model[1](x.cfloat()).abs().mean() + model[2](picture).tanh().mean())
        optimizer.step()
    return weights(model)


def after_a_pass_that_raised(fabric):
    model, optimizer = set_up(fabric, sgd)
    for step, backward in enumerate([fabric.backward, torch.Tensor.backward] * 2):
        x, y = rows(fabric, step)
        x.requires_grad_().register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            backward(model.loss(x, y))
        optimizer.zero_grad()
        backward(model.loss(*rows(fabric, step)))
        gradient = model.head.weight.grad.clone()
        optimizer.step()
    return weights(model), gradient


@pytest.mark.distributed(world_size=2, strategy=DDPStrategy(bucket_cap_mb=2e-4))
def test_loops_that_go_round_the_usual_path(fabric, transport):
    for loop in (
        by_autograd_grad,
        with_a_term_by_hand,
        with_lbfgs,
        without_an_optimizer,
        with_outside_values_by_rank,
        as_a_gan,
        with_a_shared_layer_and_conversions,
        with_sparse_complex_and_strided,
        after_a_pass_that_raised,
    ):
        assert_close(loop(fabric), loop(Plain()), rtol=1e-4, atol=1e-5, msg=lambda text: f"{loop.__name__}: {text}")  # noqa: B023


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.distributed(world_size=2)
def test_a_compiled_function_with_both_passes(fabric):
    def loop(fabric, wrap):
        model, optimizer = set_up(fabric, sgd)

        @wrap
        def step(x, backward):
            backward(model(x).square().mean())
            optimizer.step()

        for number, backward in enumerate([fabric.backward, fabric.backward, torch.Tensor.backward]):
            optimizer.zero_grad()
            step(rows(fabric, number)[0], backward)
        return weights(model)

    assert_close(loop(fabric, torch.compile(backend="aot_eager")), loop(Plain(), lambda step: step))


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_step_inside_the_backward_pass_is_refused(by_hand):
    def job(fabric):
        model = fabric.setup(make_net())

        def step(parameter):
            None if by_hand else torch.optim.SGD([parameter], 0.1).step()
            parameter.grad = None

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        with pytest.raises(FabricoreError, match="inside the backward pass"):
            fabric.backward(model.loss(*rows(fabric)))
        assert_same_bits(weights(model), weights(make_net()))

    cpu_fabric().launch(job)


@pytest.mark.distributed(world_size=2)
def test_a_layer_that_is_added_with_other_values_is_named(fabric):
    model = fabric.setup(make_net())
    torch.manual_seed(fabric.global_rank)
    model.head = nn.Linear(6, 1)
    with pytest.raises(DivergenceError, match=r"head\.weight.*added after `setup`.*add_param_group"):
        fabric.backward(model.loss(*rows(fabric)))


def strategies(**options):
    kinds = DDPStrategy(**options), FSDPStrategy(**options), ModelParallelStrategy(split_blocks, **options)
    return [*kinds, SpatialStrategy(**options)]


@pytest.mark.parametrize("strategy", strategies(), ids=type)
def test_other_settings_or_steps_raise_before_the_weights_move(strategy):
    def job(fabric):
        model, optimizer = set_up(fabric, sgd)
        fabric.backward(model.loss(*batch(0)))
        for name, stepper in [("lr", optimizer), ("momentum", optimizer.optimizer), ("weight_decay", sgd(model))]:
            (group,) = stepper.param_groups
            before, group[name] = group[name], 0.25 * (1 + fabric.global_rank)
            with pytest.raises(DivergenceError, match=rf"`{name}` in parameter group 0 of SGD of Net.*0\.25, 0\.5"):
                stepper.step()
            group[name] = before
        assert_same_bits(weights(model), weights(make_net()))
        with pytest.raises(DesyncError, match=r"(?s)optimizer.step\(SGD of Net.*decide that on all ranks"):
            optimizer.step() if fabric.is_global_zero else fabric.barrier()
        assert not optimizer.state

    cpu_fabric(2, strategy).launch(job)


@pytest.mark.parametrize("strategy", strategies(check_replicas=False)[:2], ids=type)
def test_the_checks_can_be_turned_off(strategy, tmp_path):
    def job(fabric):
        model, optimizer = set_up(fabric, sgd)
        optimizer.param_groups[0]["lr"] *= 1 + fabric.global_rank
        train(fabric, model, optimizer, range(10))
        fabric.is_global_zero and optimizer.step()
        before = weights(model)
        fabric.save(tmp_path / "last", {"model": model})
        fabric.load(tmp_path / "last", {"model": (other := fabric.setup(make_net(1)))})
        assert_same_bits(weights(other), before)

    cpu_fabric(2, strategy).launch(job)


@both_kinds
@pytest.mark.parametrize("steps_between", [True, False])
def test_two_models_of_one_shape_in_another_order(strategy, steps_between):
    def job(fabric):
        twins = [set_up(fabric, sgd) for _ in range(2)]
        for model, optimizer in twins[:: -1 if fabric.global_rank else 1]:
            fabric.backward(model(batch(0)[0]).sum())
            steps_between and optimizer.step()

    with pytest.raises(DesyncError, match=r"(?s)disagree.*Net \(model 1\).*Net \(model 2\)"):
        cpu_fabric(2, strategy).launch(job)


class Heads(nn.Module):
    """Each rank applies the norm to its own heads, so it gets only a part of the norm's gradient."""

    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(6, 8), nn.LayerNorm(4), nn.Linear(8, 1)

    def forward(self, x):
        return self.down(self.norm(self.up(x).unflatten(1, (-1, 4))).flatten(1))


@pytest.mark.parametrize("devices", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_norm_that_the_plan_left_out_is_named(devices):
    def plan(model, mesh):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        return parallelize_module(model, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})

    def job(fabric):
        model = Heads()
        model, optimizer = fabric.setup(model, sgd(model))
        with pytest.raises(DivergenceError, match=r"gradient of the parameter norm\.weight.*in the plan"):
            train(fabric, model, optimizer, [0])
        return weights(model.norm)

    result = cpu_fabric(devices, ModelParallelStrategy(plan, tensor_parallel_size=2)).launch(job)
    assert_same_bits(result, weights(nn.LayerNorm(4)))


@pytest.mark.distributed(world_size=2)
def test_join_can_divide_by_the_ranks_that_are_left(fabric):
    model = fabric.setup(nn.Linear(1, 1))
    with Join([model._forward_module], divide_by_initial_world_size=False):
        for _ in range(1 + fabric.global_rank):
            model.zero_grad()
            fabric.backward(model(torch.ones(1)).sum() * (1 + fabric.global_rank))
    assert model.bias.grad == [1.5, 2][fabric.global_rank]


@pytest.mark.parametrize("strategy", ["single_device", "ddp", "fsdp"])
def test_a_failed_run_leaves_nothing_in_the_gradients(strategy):
    def start(fabric):
        fabric.local.model, fabric.local.optimizer = set_up(fabric, sgd)

    def add(fabric, factor, fails=False):
        with fabric.no_backward_sync(fabric.local.model):
            factor and fabric.backward(fabric.local.model.loss(*rows(fabric)) * factor)
        if fails and fabric.is_global_zero:
            raise KeyError("the next batch")

    with cpu_fabric(1 if strategy == "single_device" else 2, strategy).start() as ranks:
        ranks.run(start)
        for factor in (1000, 0):
            with pytest.raises(KeyError):
                ranks.run(add, factor, fails=True)
            # The second failure has computed nothing, so the gradients from before it stay.
            ranks.run(add, 0.5)
        result = ranks.run(lambda fabric: fabric.local.optimizer.step() or weights(fabric.local.model))
    model, optimizer = set_up(Plain(), sgd)
    model.loss(*batch(0)).backward()
    optimizer.step()
    assert_close(result, weights(model))


@both_kinds
def test_ranks_that_a_failure_has_parted_do_not_train_on(strategy, tmp_path):
    def start(fabric):
        own = fabric.local
        own.model, own.optimizer = set_up(fabric, sgd)
        own.scheduler = torch.optim.lr_scheduler.StepLR(own.optimizer, 1, 0.5)
        own.state = {"model": own.model, "optimizer": own.optimizer, "scheduler": own.scheduler}
        fabric.save(tmp_path / "start", own.state)

    def step(fabric, fails=False):
        def fail(*_):
            time.sleep(0.3)
            handle.remove()
            raise KeyError("in the step")

        own = fabric.local
        if fails and fabric.is_global_zero:
            handle = own.optimizer.register_step_pre_hook(fail)
        own.optimizer.zero_grad()
        fabric.backward(own.model.loss(*rows(fabric)))
        own.optimizer.step()
        own.scheduler.step()

    with cpu_fabric(2, strategy).start() as ranks:
        ranks.run(start)
        with pytest.raises(KeyError):
            ranks.run(step, fails=True)
        if strategy == "ddp":
            ranks.run(lambda fabric: fabric.check_replicas(fabric.local.model))
        with pytest.raises(DivergenceError, match="`lr`" if strategy == "ddp" else "Load a checkpoint"):
            ranks.run(step)
        ranks.run(lambda fabric: fabric.load(tmp_path / "start", fabric.local.state))
        ranks.run(step)


def test_a_step_that_every_rank_has_left_at_another_parameter():
    class Interrupted(torch.optim.SGD):
        def step(self, last):
            for parameter in self.param_groups[0]["params"][:last]:
                parameter.data -= parameter.grad
            raise KeyError("in the step")

    def step(fabric):
        model, optimizer = fabric.local.both = set_up(fabric, lambda model: Interrupted(model.parameters()))
        fabric.backward(model.loss(*rows(fabric)))
        optimizer.step(1 + fabric.global_rank)

    with cpu_fabric().start() as ranks:
        with pytest.raises(KeyError):
            ranks.run(step)
        assert_same_bits(*ranks.run_all(lambda fabric: weights(fabric.local.both[0])))


class Norms(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3, momentum=None), nn.Flatten(), nn.Linear(6, 4))
        self.extend([nn.BatchNorm1d(4, affine=False), nn.Tanh(), nn.BatchNorm1d(4, track_running_stats=False)])


@pytest.mark.parametrize(("strategy", "sizes"), [("ddp", [7, 0, 5]), ("fsdp", [1, 11])])
def test_sync_batch_norm_is_batch_norm_over_the_global_batch(strategy, sizes):
    def loop(fabric, model, sizes):
        model, optimizer = fabric.setup(model, sgd(model))
        for step in range(3):
            x, y = (part.split(sizes)[fabric.global_rank] for part in batch(step))
            optimizer.zero_grad()
            fabric.backward((model(x.view(-1, 2, 3) + 10) - y).square().sum() * fabric.world_size / 48)
            optimizer.step()
        return weights(model), model.eval()(batch(9)[0].view(-1, 2, 3)).detach(), model

    def job(fabric):
        *results, model = loop(fabric, nn.SyncBatchNorm.convert_sync_batchnorm(Norms()), sizes)
        torch.save(model, file := io.BytesIO())
        assert b"fabricore" not in file.getvalue() and type(copy.deepcopy(model)[1]) is nn.SyncBatchNorm
        return results

    for results in cpu_fabric(len(sizes), strategy).launch_all(job):
        assert_close(results, list(loop(Plain(), Norms(), [12])[:2]), rtol=1e-3, atol=1e-4)
