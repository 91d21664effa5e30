"""Set-up modules and optimizers, precision, and the smaller verbs."""

import copy
import dataclasses
import io
import os
import pickle
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fabricore
from fabricore import Fabric
from fabricore.errors import DesyncError, RankDiedError, RemoteError
from fabricore.strategies import FSDPStrategy
from recipes import Block, Net, adam, assert_same_bits, batch, make_net, reference, set_up, sgd, train, weights
from support import cpu_fabric, run_python


def alone(**options):
    return cpu_fabric(1, "auto", **options)


def test_one_device_is_plain_torch_bit_for_bit():
    model, optimizer = set_up(fabric := alone())
    losses, expected = reference(3, clip=lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1))
    assert train(fabric, model, optimizer, range(3), max_norm=0.1) == losses
    assert_same_bits(weights(model), weights(expected))


def test_return_shapes_and_is_wrapped():
    fabric, plain = alone(), make_net()
    first, second = adam(plain), sgd(plain)
    scheduler = torch.optim.lr_scheduler.StepLR(first, 1)
    model, *optimizers, same_scheduler = fabric.setup(plain, first, second, scheduler=scheduler)
    assert (model.module, [o.optimizer for o in optimizers], same_scheduler) == (plain, [first, second], scheduler)
    assert type(fabric.setup_optimizers(adam(plain), adam(plain))) is tuple
    loaders = fabric.setup_dataloaders(DataLoader([1]), DataLoader([2]))
    assert type(loaders) is list
    assert all(map(fabricore.is_wrapped, [model, *optimizers, *loaders]))
    assert not any(map(fabric.is_wrapped, [plain, first, DataLoader([1]), None]))
    for verb, again in ((fabric.setup, model), (fabric.setup_optimizers, optimizers[0])):
        with pytest.raises(ValueError, match="only once"):
            verb(again)
    with pytest.raises(ValueError, match="only once"):
        fabric.setup_dataloaders(loaders[0])


@pytest.mark.distributed(world_size=[1, 2], strategy="auto")
def test_a_module_stands_for_the_plain_one(fabric):
    plain = make_net()
    model = fabric.setup(plain)
    model.note = "set later"
    model.register_buffer("count", torch.zeros(1))
    assert (plain.note, model.head, model.device, model.dtype) == (
        "set later",
        plain.head,
        fabric.device,
        torch.float32,
    )
    assert model.eval() is model
    assert not (model.training or plain.training or plain.head.training)
    assert dict(model.named_parameters()) == dict(plain.named_parameters())
    assert list(model.state_dict()) == list(plain.state_dict())
    parent = nn.ModuleDict({"inner": model})
    parent.load_state_dict({f"inner.{name}": torch.ones_like(value) for name, value in plain.state_dict().items()})
    assert plain.count == plain.head.bias == 1
    assert parent.double()["inner"].head.weight.dtype is torch.float64
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'absent'"):
        _ = model.absent
    sequence = fabric.setup(nn.Sequential(nn.Linear(1, 1), nn.ReLU()))
    assert (len(sequence), list(sequence)[1]) == (2, sequence[1])


@pytest.mark.parametrize("devices", [1, 2])
def test_what_leaves_a_rank_is_plain(devices):
    def fit(fabric):
        model, optimizer = set_up(fabric)
        train(fabric, model, optimizer, range(2))
        torch.save(model, file := io.BytesIO())
        assert b"fabricore" not in file.getvalue()
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        copies = [copy.deepcopy(model), fabric.broadcast({"model": model})["model"], saved]
        assert all(type(twin) is Net and twin.head.weight is not model.head.weight for twin in copies)
        return {"models": [model, *copies], "optimizer": optimizer}

    result = cpu_fabric(devices, "auto").launch(fit)
    assert type(result["optimizer"]) is torch.optim.Adam
    assert result["optimizer"].param_groups[0]["params"][-1] is result["models"][0].head.bias
    for model in result["models"]:
        assert type(model) is Net
        torch.testing.assert_close(weights(model), weights(reference(2)[1]))


def test_a_copy_keeps_the_precision():
    fabric = alone(precision="bf16-true")
    model, x = fabric.setup(make_net()), batch(0)[0]
    twin = copy.deepcopy(model)
    assert_same_bits(twin(x), model(x))
    assert_same_bits(fabric.setup(twin)(x), model(x))
    assert twin.head.weight is not model.head.weight


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # At any graph break.
@pytest.mark.parametrize("strategy", ["single_device", "ddp", FSDPStrategy(auto_wrap_policy={Block})])
def test_torch_compile_before_or_after_setup(tmp_path, strategy):
    def run(fabric):
        for compiles_first in (True, False):
            graphs = []

            def backend(graph, inputs, graphs=graphs):
                graphs.append(graph)
                return graph.forward

            torch.compiler.reset()
            model = torch.compile(make_net(), backend=backend) if compiles_first else make_net()
            model, optimizer = fabric.setup(model, sgd(model))
            model = model if compiles_first else torch.compile(model, backend=backend)
            assert train(fabric, model, optimizer, range(2), max_norm=1e9) == pytest.approx(reference(2, sgd)[0], 1e-4)
            assert graphs and fabric.is_wrapped(model)
            fabric.save(tmp_path / "last", {"model": model})
            assert list(fabric.load(tmp_path / "last")["model"]) == list(make_net().state_dict())
            assert fabric.load(tmp_path / "last", {"model": model}) == {}

    cpu_fabric(1 if strategy == "single_device" else 2, strategy).launch(run)


def test_a_set_up_module_compiles_to_one_graph():
    model, x = alone(precision="bf16-mixed").setup(make_net()), batch(0)[0]
    assert_same_bits(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_an_optimizer_stands_for_the_plain_one(scheduler_first):
    fabric, model = alone(), make_net()
    plain = adam(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5) if scheduler_first else None
    model, optimizer = fabric.setup(model, plain)
    scheduler = scheduler or torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    train(fabric, model, optimizer, [0])
    scheduler.step()
    assert isinstance(optimizer, torch.optim.Adam)
    assert optimizer.param_groups[0]["lr"] == plain.param_groups[0]["lr"] == 0.005
    assert optimizer.step(lambda: 7) == 7
    assert type(pickle.loads(pickle.dumps(fabric.setup_optimizers(adam(model))))) is torch.optim.Adam


@pytest.mark.parametrize(
    ("names", "stored", "computed"),
    [
        ((None, 32, "32", "32-true"), torch.float32, torch.float32),
        ((64, "64-true"), torch.float64, torch.float64),
        (("bf16", "bf16-mixed"), torch.float32, torch.bfloat16),
        ((16, "16", "16-mixed"), torch.float32, torch.float16),
        (("bf16-true",), torch.bfloat16, torch.bfloat16),
        (("16-true",), torch.float16, torch.float16),
    ],
)
def test_precision(names, stored, computed):
    for name in names:
        fabric, seen = alone(precision=name), []
        model, optimizer = set_up(fabric, sgd)
        model.head.register_forward_hook(lambda module, args, output, seen=seen: seen.append(output.dtype))
        assert (model(batch(0)[0]).dtype, seen, model.head.weight.dtype) == (torch.float32, [computed], stored)
        with fabric.init_module():
            layer = nn.Linear(2, 2)
        with fabric.init_tensor():
            x = torch.ones(2, 2)
        with fabric.autocast():
            assert (x.dtype, layer.weight.dtype, layer(x).dtype) == (stored, stored, computed)
        assert torch.get_default_dtype() is torch.float32
        if fabric.strategy.precision.scaler is not None:
            fabric.strategy.precision.scaler = torch.amp.GradScaler("cpu", 1024.0)
        assert train(fabric, model, optimizer, range(3)) == pytest.approx(reference(3, sgd)[0], rel=0.05)


def follow_torch_amp(fabric):
    """Two optimizers under one scale, as torch's manual has it."""
    device = fabric.device
    model, expected, scaler = fabric.setup(make_net()), make_net().to(device), torch.amp.GradScaler(device.type)
    ours = fabric.setup_optimizers(sgd(model.blocks), sgd(model.head))
    theirs = sgd(expected.blocks), sgd(expected.head)
    for step in range(8):
        x, y = fabric.to_device(batch(step))
        model.zero_grad(), expected.zero_grad()
        fabric.backward(nn.functional.mse_loss(model(x), y) * 8)
        with torch.autocast(device.type, torch.float16):
            output = expected(x)
        scaler.scale(nn.functional.mse_loss(output.float(), y) * 8).backward()
        for optimizer, plain in zip(ours, theirs, strict=True):
            fabric.clip_gradients(model, optimizer, max_norm=1)
            scaler.unscale_(plain)
            nn.utils.clip_grad_norm_(plain.param_groups[0]["params"], 1)
        for optimizer, plain in zip(ours, theirs, strict=True):
            optimizer.step()
            scaler.step(plain)
        scaler.update()
    assert 2**8 < fabric.strategy.precision.scaler.get_scale() == scaler.get_scale() < 2**16
    assert_same_bits(weights(model), weights(expected))


def test_gradient_scaling_is_that_of_torch():
    follow_torch_amp(alone(precision="16-mixed"))


@pytest.mark.gpu
def test_gradient_scaling_is_that_of_torch_on_a_gpu():
    follow_torch_amp(Fabric(accelerator="cuda", devices=1, precision="16-mixed"))


def test_unscaled_gradients_are_refused():
    model, optimizer = set_up(alone(precision="16-mixed"))
    model(batch(0)[0]).sum().backward()
    with pytest.raises(RuntimeError, match=r"fabric.backward\(loss\)"):
        optimizer.step()


def test_a_step_that_is_given_up_after_clipping_leaves_no_trace():
    fabric, model = alone(precision="16-mixed"), nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, sgd(model))
    for _ in range(2):
        optimizer.zero_grad()
        fabric.backward(model(torch.zeros(1)).sum() / 4)
        assert fabric.clip_gradients(model, optimizer, max_norm=9) == 0.25


def test_clipping():
    fabric, model = alone(), nn.Linear(2, 1, bias=False)
    model, optimizer = fabric.setup(model, sgd(model))
    fabric.backward(model(torch.tensor([3.0, -4.0])), torch.ones(1))
    assert fabric.clip_gradients(model, optimizer, max_norm=2.5) == 5
    assert fabric.clip_gradients(model, optimizer, clip_val=1.75) is None
    assert model.weight.grad[0].tolist() == pytest.approx([1.5, -1.75])
    model.weight.grad.fill_(float("nan"))
    with pytest.raises(RuntimeError, match="non-finite"):
        fabric.clip_gradients(model, optimizer, max_norm=1)
    for limits in ({}, {"clip_val": 1, "max_norm": 1}, {"max_norm": -1}):
        with pytest.raises(ValueError, match=r"exactly one|negative"):
            fabric.clip_gradients(model, optimizer, **limits)


def test_empty_init_draws_no_random_numbers():
    before = torch.get_rng_state()
    with alone().init_module(empty_init=True):
        layers = nn.Linear(3, 3), nn.Embedding(3, 3), nn.LayerNorm(3)
    assert torch.equal(torch.get_rng_state(), before)
    assert layers[0].weight.is_cpu and layers[2].weight.tolist() == [1, 1, 1]


@dataclasses.dataclass(frozen=True)
class Sample:
    pixels: torch.Tensor
    name: str


def test_moving_nested_data():
    from fabricore._utils.tree import move_to

    packed = nn.utils.rnn.pack_sequence([torch.ones(2)])
    data = {"sample": Sample(torch.ones(1), "a"), "rest": [packed, nn.Linear(1, 1), 3]}
    moved = move_to(data, torch.device("meta"))
    assert moved["sample"].pixels.is_meta and data["sample"].pixels.is_cpu
    assert moved["rest"][0].data.is_meta and moved["rest"][0].batch_sizes.is_cpu and moved["rest"][1].weight.is_meta
    assert alone().to_device(data["sample"]) is data["sample"]


def test_seed_everything():
    assert fabricore.seed_everything(7) == Fabric.seed_everything() == 7
    drawn = random.random(), np.random.rand(), torch.rand(())
    generator = torch.Generator().manual_seed(7)
    assert drawn == (random.Random(7).random(), np.random.RandomState(7).rand(), torch.rand((), generator=generator))
    for bad in (-1, 2**32, "x"):
        with pytest.raises(ValueError, match="from 0 to 4294967295"):
            fabricore.seed_everything(bad)


class Recorder:
    not_a_hook = 1

    def __init__(self):
        self.calls = []

    def on_step(self, step, loss=None):
        self.calls.append((step, loss))

    def on_after_setup(self, module):
        self.calls.append(type(module.module))

    def on_after_optimizer_step(self, strategy, optimizer):
        self.calls.append(type(optimizer))


def test_callbacks():
    fabric = alone(callbacks=[recorder := Recorder(), object()])
    train(fabric, *set_up(fabric), [0])
    fabric.call("on_step", 1, loss=2, unknown=3)
    assert recorder.calls == [Net, torch.optim.Adam, (1, 2)]
    with pytest.warns(UserWarning, match="not_a_hook"):
        fabric.call("not_a_hook")


class Base(Fabric):
    def run(self, number):
        return self.all_reduce(number + self.global_rank, reduce_op="sum").item()


class Derived(Base):
    def run(self, number, factor=1):
        return factor * super().run(number)


def test_run_launches_itself():
    class Local(Base):
        def run(self):
            return -super().run(0)

    assert Derived(accelerator="cpu", devices=2).run(10, factor=2) == 42
    assert Local(accelerator="cpu", devices=2).run() == -1
    fabric = Derived(accelerator="cpu")
    assert (fabric.run(1), fabric.run(2)) == (1, 2)


def test_progress_is_one_bar(capfd):
    def count(fabric):
        bar = fabric.progress(range(3), desc=f"rank{fabric.global_rank}")
        bar.set_postfix(loss=1)
        return list(bar)

    assert cpu_fabric().launch_all(count) == [[0, 1, 2]] * 2
    shown = capfd.readouterr().err
    assert "rank0" in shown and "3/3" in shown and "rank1" not in shown


@pytest.mark.distributed(world_size=3, timeout=0.5)
def test_rank_zero_may_take_longer_than_the_timeout(fabric, tmp_path):
    with fabric.rank_zero_first(local=True), fabric.rank_zero_first():
        if fabric.is_global_zero:
            time.sleep(1.2)
            (tmp_path / "data").write_text("ready")
        assert (tmp_path / "data").read_text() == "ready"


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.distributed(world_size=3)
def test_an_error_in_turn_releases_the_others(fabric, culprit):
    entered = []
    expected = KeyError if fabric.global_rank == culprit else RemoteError
    with pytest.raises(expected, match="no data"), fabric.rank_zero_first():
        entered.append(fabric.global_rank)
        if fabric.global_rank == culprit:
            raise KeyError("no data")
    assert fabric.all_gather_object(entered) == ([[0], [1], [2]] if culprit else [[0], [], []])


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda fabric: 1 / 0, ZeroDivisionError),
        (lambda fabric: os._exit(3), RankDiedError),
        (lambda fabric: fabric.barrier(), DesyncError),
    ],
)
def test_rank_zero_first_never_hangs(action, error):
    def run(fabric):
        with fabric.rank_zero_first():
            action(fabric)

    with pytest.raises(error):
        cpu_fabric().launch(run)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: Fabric(plugins=[object()]), "pass `precision`"),
        (lambda: Fabric(precision="transformer-engine"), "bf16-mixed"),
        (lambda: Fabric(strategy="deepspeed_stage_3"), "fsdp"),
        (lambda: Fabric(loggers="logs"), "CSVLogger"),
        (lambda: cpu_fabric().setup(Net()), "launch"),
        (lambda: alone().setup(Net(), Net()), "its own `setup`"),
        (lambda: alone().setup_dataloaders([1, 2]), "DataLoader"),
        (lambda: alone().no_backward_sync(Net()), "fabric.setup"),
        (lambda: alone().run(), "subclass"),
    ],
)
def test_mistakes_name_the_fix(call, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        call()


def test_heavy_libraries_load_only_when_used():
    heavy = (
        "torch._dynamo torch.distributed.tensor torch.distributed.fsdp torch.distributed.checkpoint tensorboard fsspec"
    )
    code = "import sys, fabricore.fabric, fabricore.loggers; print(*sys.modules)"
    assert not set(heavy.split()) & set(run_python("-c", code).stdout.split())
