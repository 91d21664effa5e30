import copy
import threading
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import recipes
from fabricore import Fabric
from fabricore.strategies import DataParallelStrategy
from support import cpu_fabric, needs_torchscript

Extra = namedtuple("Extra", "scale name")


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    extra: object = None


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(2, 2)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def parallel(module, **options):
    return cpu_fabric(3, "dp", **options).setup(module)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_follows_the_single_process(accelerator):
    def run(fabric):
        assert isinstance(fabric.strategy, DataParallelStrategy) and fabric.world_size == 1
        model, optimizer = recipes.set_up(fabric)
        with fabric.no_backward_sync(model):
            return recipes.train(fabric, model, optimizer, range(5), max_norm=0.1), model

    losses, model = Fabric(accelerator=accelerator, strategy="dp", devices=5 if accelerator == "cpu" else 2).launch(run)
    expected, reference = recipes.reference(5, clip=lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert_close(recipes.weights(model), recipes.weights(reference), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("rows", "shares"), [(7, [3, 2, 2]), (4, [2, 1, 1]), (2, [1, 1]), (1, [1]), (0, [0])])
def test_replicas_with_data_run_at_once(rows, shares):
    meeting, seen = threading.Barrier(len(shares), timeout=30), []

    def forward(self, x):
        meeting.wait()
        seen.append((len(x), id(self), next(self.parameters()).data_ptr()))
        return x * 2

    x = torch.arange(rows * 2.0).view(rows, 2)
    assert torch.equal(parallel(Calls(forward))(x), x * 2)
    lengths, modules, weights = zip(*seen, strict=True)
    assert sorted(lengths, reverse=True) == shares and len(set(modules)) == len(set(weights)) == len(shares)


def test_containers_go_in_and_come_out():
    def forward(self, batch, *, shifts):
        y = batch.x * batch.extra.scale + shifts["row"][0]
        return {"out": Batch(y, Extra([y + 1], batch.extra.name)), "none": None}

    x, row = torch.arange(10.0).view(5, 2), torch.tensor([[1.0, 2.0]])
    result = parallel(Calls(forward))(Batch(x, Extra(torch.tensor(2.0), "a")), shifts={"row": [row]})
    assert list(result) == ["out", "none"] and result["none"] is None and result["out"].extra.name == "a"
    assert_close([result["out"].x, result["out"].extra.scale], [x * 2 + row, [x * 2 + row + 1]])


def test_scalars_become_a_vector():
    with pytest.warns(UserWarning, match="scalars"):
        assert parallel(Calls(lambda self, x: x.sum()))(torch.ones(4)).tolist() == [2, 1, 1]


def test_modes_reach_the_threads():
    seen = []

    def forward(self, x):
        y = self.layer(x)
        seen.append((y.requires_grad, y.is_inference(), y.dtype))
        return y

    model, x = parallel(Calls(forward)), torch.ones(3, 2)
    for mode, expected in [
        (torch.enable_grad, (True, False, torch.float32)),
        (torch.no_grad, (False, False, torch.float32)),
        (torch.inference_mode, (False, True, torch.float32)),
        (lambda: torch.autocast("cpu", torch.float16), (True, False, torch.float16)),
    ]:
        seen.clear()
        with mode():
            model(x)
        assert seen == [expected] * 3
    assert parallel(Calls(forward), precision="bf16-mixed")(x).dtype is torch.float32
    assert seen[3:] == [(True, False, torch.bfloat16)] * 3


def test_an_exception_keeps_its_type():
    class Odd(Exception):
        def __init__(self, code, *, detail):
            super().__init__(f"{code}: {detail}")
            self.code = code

    def forward(self, x):
        if x.item() > 0:
            raise Odd(int(x), detail="bad row")
        return x

    threads = threading.active_count()
    with pytest.raises(Odd, match="1: bad row") as caught:
        parallel(Calls(forward))(torch.arange(3))
    assert caught.value.code == 1 and "replica 1" in caught.value.__notes__[0]
    assert threading.active_count() == threads


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rnn = nn.Embedding(5, 4, sparse=True), nn.LSTM(4, 4, batch_first=True)
        self.first, self.second, self.unused, self.frozen = (nn.Linear(4, 4) for _ in range(4))
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.finish = self.last_layers

    def last_layers(self, x):
        return self.normed(self.frozen(self.second(x)))

    def forward(self, tokens):
        return self.finish(self.first(self.rnn(self.table(tokens))[0]))

    def validation_step(self, tokens):
        return self(tokens), torch.tensor([self.first.weight.data_ptr(), id(self.finish.__self__)])[None]


def test_gradients_of_tied_sparse_frozen_and_unused_parameters():
    torch.manual_seed(0)
    reference, tokens = Varied().double(), torch.randint(5, (5, 3))
    model = parallel(copy.deepcopy(reference))
    for module in (reference, model):
        module(tokens).sin().sum().backward()
    grads = [[None if p.grad is None else p.grad.to_dense() for p in m.parameters()] for m in (model, reference)]
    assert_close(*grads)
    assert model.table.weight.grad.is_sparse

    output, places = model.validation_step(tokens)
    assert_close(output, reference(tokens))
    assert places.unique().numel() == 6


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
@needs_torchscript
def test_scripted_layers():
    reference, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(5, 2)
    model = parallel(nn.Sequential(torch.jit.script(copy.deepcopy(reference))))
    for module in (reference, model):
        module(x).sum().backward()
    assert_close(*([p.grad for p in module.parameters()] for module in (model, reference)))


def test_checkpoints_hold_the_plain_model(tmp_path):
    fabric = cpu_fabric(3, "dp", precision="16-mixed")
    model, optimizer = recipes.set_up(fabric)
    recipes.train(fabric, model, optimizer, range(2))
    fabric.save(tmp_path / "last.pt", {"model": model})
    plain, again = recipes.make_net(1), recipes.set_up(fabric, seed=2)[0]
    plain.load_state_dict(torch.load(tmp_path / "last.pt")["model"])
    fabric.load(tmp_path / "last.pt", {"model": again})
    recipes.assert_same_bits([recipes.weights(plain), recipes.weights(again)], [recipes.weights(model)] * 2)


def test_a_compiled_module_runs_uncompiled():
    layer, x = nn.Linear(2, 2), torch.randn(4, 2)
    with pytest.warns(UserWarning, match="uncompiled"):
        model = parallel(torch.compile(nn.Sequential(torch.compile(layer, backend="eager")), backend="eager"))
    assert_close(model(x), layer(x))


def test_running_statistics_are_those_of_the_first_share():
    x, reference = torch.randn(9, 2), nn.BatchNorm1d(2)
    model = parallel(nn.BatchNorm1d(2))
    model(x).sum().backward()
    reference(x[:3])
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (Calls(lambda self, x, y: x), (torch.ones(4), torch.ones(5)), r"lengths differ: \[4, 5\]"),
        (Calls(lambda self, x: len(x)), (torch.ones(4),), "only tensors can be joined"),
        (Calls(lambda self, x: {len(x): x}), (torch.ones(4),), "different containers or keys"),
        (Calls(lambda self, x: x), (nn.utils.rnn.pack_sequence([torch.ones(2)]),), "PackedSequence"),
        (nn.LazyLinear(2), (torch.ones(4, 2),), "lazy module"),
    ],
)
def test_what_cannot_be_divided_or_joined(module, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        parallel(module)(*arguments)
