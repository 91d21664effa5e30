"""What is saved comes back: on each rank, in the user's own objects, and without pickled code."""

import copy
import dataclasses
import datetime
import enum
import os
import pickle
import random
import sys
import typing
import uuid
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from pathlib import Path, PurePosixPath
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fabricore import PerRank
from fabricore.errors import FabricoreError
from recipes import assert_same_bits, batch, make_net, my_batch, set_up, sgd, train, weights
from support import caught_warnings, cpu_fabric


@pytest.fixture
def alone():
    return cpu_fabric(1, "auto")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.pt"


class Color(enum.Enum):
    RED = "red"


class Point(typing.NamedTuple):
    x: int
    where: Path


@dataclasses.dataclass
class Settings:
    width: int = 0
    inner: typing.Any = None

    def __post_init__(self):
        self.derived = 2 * self.width


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    width: int


def everyday_objects():
    @dataclasses.dataclass
    class Local:
        size: int

    return {
        "paths": [Path("runs/a"), PurePosixPath("/b")],
        "args": Namespace(out=Path("runs"), items=[np.float32(0.5)], nested=SimpleNamespace(color=Color.RED)),
        "settings": Settings(8, Frozen(3)),
        "local": Local(2),
        "point": Point(1, Path("c")),
        "last": deque([deque([1]), Path("d")], 5),
        "counts": [defaultdict(list, a=[1]), Counter({Color.RED: 2}), OrderedDict({(1, Path("e")): None})],
        "sets": [{1}, {Path("f")}, frozenset({(2, 3)})],
        "odd": [b"", b"x", range(3), Decimal("0.1"), uuid.UUID(int=5), np.dtype("f2"), torch.bfloat16, 1j],
        "times": [datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1, 2)],
        "arrays": [np.arange(6.0).reshape(2, 3).T, np.arange(4, dtype="u2")[::-1], np.zeros((0, 2)), np.array(3)],
        "other arrays": [np.array(["a", "bc"]), np.ones(2, ">i4"), np.zeros(1, "i1,f8"), np.array([Path("g"), None])],
        "dates": np.array(["2020-01-02"], "M8[D]"),
        "random state": [np.random.RandomState(0).get_state()[1][:3]],
    }


@pytest.mark.parametrize("blocking", [True, False])
def test_everyday_objects_load_by_default(alone, path, blocking):
    saved = everyday_objects()
    alone.save(path, saved, blocking=blocking)
    state = dict.fromkeys(saved)
    alone.load(path, state)
    assert repr(state) == repr(alone.load(path)) == repr(saved)
    assert (state["settings"].derived, state["arrays"][0].flags.writeable) == (16, True)
    plain = torch.load(path, weights_only=True)
    assert (plain["paths"], plain["settings"].width, plain["args"]["out"]) == (["runs/a", "/b"], 8, "runs")


def test_generators_come_back_where_they_were(alone, path):
    def generators(seed):
        kinds = random.Random, np.random.default_rng, np.random.RandomState, torch.Generator().manual_seed
        return [kind(seed) for kind in kinds]

    def draws(generators):
        return [generator.random() for generator in generators[:3]] + [torch.rand((), generator=generators[3])]

    alone.save(path, {"held": generators(1), "new": generators(2)})
    held = generators(0)
    rest = alone.load(path, {"held": list(held)})
    assert (draws(held), draws(rest["new"])) == (draws(generators(1)), draws(generators(2)))


def test_a_recipe_runs_no_code(alone, path, tmp_path, monkeypatch):
    (tmp_path / "booby.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)

    def rewrite(**changes):
        alone.save(path, {"x": Settings(1)})
        saved = torch.load(path)
        saved._fabricore["recipe"]["items"]["x"].update(changes)
        torch.save(saved, path)

    for details in [("booby", "Trap"), ("os", "system"), ("subprocess", "Popen")]:
        rewrite(details=details)
        with pytest.raises(FabricoreError, match=f"needs a class.*{details[1]}.*strict=False"):
            alone.load(path, {"x": None})
    assert "booby" not in sys.modules and alone.load(path)["x"].width == 1
    # The live object says what its class is, as after a script was renamed.
    alone.load(path, {"x": (settings := Settings())})
    assert settings == Settings(1)

    alone.save(path, {"x": np.array(["abcd"])})
    saved = torch.load(path)
    saved._fabricore["recipe"]["items"]["x"]["details"] = "'O'", (2,)
    torch.save(saved, path)
    with pytest.raises(ValueError, match=r"(?i)object"):
        alone.load(path)


@dataclasses.dataclass
class Sneaky:
    def __reduce__(self):
        return os.getpid, ()


def test_a_dataclass_with_its_own_pickling_is_pickled(alone, path):
    with pytest.warns(UserWarning, match="getpid"):
        alone.save(path, {"x": Sneaky()})
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        alone.load(path)


def test_containers_and_tensors_are_filled_in_place(alone, path):
    def objects(n):
        return {
            "list": [0.5] * n,
            "dict": {"ema": torch.full((2,), float(n)), "all": [n], n: "x"},
            "pair": ([n], n),
            "tensor": torch.full((2,), float(n)),
            "placeholder": torch.arange(n),
            "count": torch.tensor(n / 4 or 0),
            "array": np.full(2, n),
            "deque": deque([n], 3),
            "set": {n},
            "args": Namespace(lr=n),
            "settings": Settings(n),
            "groups": defaultdict(list, {n: [n]}),
        }

    alone.save(path, objects(2))
    held = objects(0)
    state, ema, first = dict(held), held["dict"]["ema"], held["pair"][0]
    alone.load(path, state)
    assert repr(state) == repr(objects(2)) == repr({**held, "pair": (first, 2)})
    assert all(state[key] is held[key] for key in held.keys() - {"pair"}) and held["dict"]["ema"] is ema
    # None of it is a view of the file.
    path.write_bytes(b"")
    assert repr(state) == repr(objects(2))


def test_filling_one_name_never_changes_another(alone, path):
    best, data = weights(make_net(1)), torch.arange(4.0)
    sums = [torch.ones(1), torch.full((1,), 2.0)]
    alone.save(path, {"model": make_net(0), "best": best, "a": [1], "b": [2], "sums": sums, "seen": [torch.ones(2)]})
    model, shared = make_net(2), []
    state = {"best": model.state_dict(), "model": model, "a": shared, "b": shared, "sums": [torch.zeros(1)] * 2}
    state["seen"] = [data[:2]]
    alone.load(path, state)
    assert_same_bits([weights(model), dict(state["best"]), state["sums"]], [weights(make_net(0)), best, sums])
    assert (state["a"], state["b"], state["seen"][0].tolist(), data.tolist()) == ([1], [2], [1, 1], [0, 1, 2, 3])


@dataclasses.dataclass
class Trainer:
    model: nn.Module
    step: int


def test_objects_inside_any_holder_load_in_place(tmp_path):
    def holders(fabric, seed):
        models = [fabric.setup(make_net(seed + number)) for number in range(4)]
        state = {"dataclass": Trainer(models[0], seed), "tuple": (models[1], seed)}
        state |= {"namespace": SimpleNamespace(model=models[2]), "fixed": MappingProxyType({"m": models[3], "n": seed})}
        return models, state

    def job(fabric):
        fabric.save(tmp_path / "last", holders(fabric, 1)[1])
        models, state = holders(fabric, 7)
        fabric.load(tmp_path / "last", state)
        assert_same_bits(list(map(weights, models)), [weights(make_net(seed)) for seed in range(1, 5)])
        assert (state["dataclass"], state["tuple"], state["fixed"]["n"]) == (Trainer(models[0], 1), (models[1], 1), 1)

    cpu_fabric(2, "fsdp").launch(job)


@pytest.mark.parametrize(
    ("saved", "live", "problem"),
    [
        (nn.BatchNorm1d(2), nn.Sequential(nn.BatchNorm1d(2)), "Missing key"),
        (nn.Linear(2, 2), nn.Linear(2, 2, bias=False), "Unexpected key"),
        (nn.Linear(2, 3), nn.Linear(1, 3), "size mismatch"),
        ([nn.ReLU()] * 3, [nn.ReLU()] * 2, "has 2 items, and 3"),
        (torch.ones(2), torch.zeros(3), "cannot be filled"),
        (np.ones(2), np.zeros(2, int), "cannot be filled"),
        (deque([1, 2]), deque(maxlen=1), "cannot be filled"),
        (0.5, nn.Parameter(torch.ones(())), "cannot be filled"),
        (Frozen(1), Settings(), r"has the fields \['inner'\]"),
        (3, sgd(nn.Linear(1, 1)), "not the state of an optimizer"),
    ],
)
def test_what_cannot_be_loaded_as_asked_changes_nothing(alone, path, saved, live, problem):
    alone.save(path, {"model": make_net(0), "history": [1], "step": 1, "last": saved})
    state = {"model": make_net(1), "history": [], "step": 0, "last": live}
    before = copy.deepcopy(live.state_dict()) if isinstance(live, nn.Module) else None
    with pytest.raises((RuntimeError, ValueError, TypeError), match=problem):
        alone.load(path, state)
    assert_same_bits(weights(state["model"]), weights(make_net(1)))
    assert (state["history"], state["step"]) == ([], 0) and state["last"] is live
    assert before is None or all(map(torch.equal, before.values(), live.state_dict().values()))


def test_a_modules_hooks_may_still_make_its_state_fit(alone, path):
    alone.save(path, {"model": (old := nn.Linear(2, 2)), "lazy": old})
    new, lazy = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.LazyLinear(2)
    new.register_load_state_dict_pre_hook(
        lambda _, saved, *__: saved.update(
            {"parametrizations.weight.original0": saved["weight"].norm(dim=1, keepdim=True)}
            | {"parametrizations.weight.original1": saved.pop("weight")}
        )
    )
    alone.load(path, {"model": new, "lazy": lazy})
    assert_close([new.weight, new.bias, lazy.weight], [old.weight, old.bias, old.weight])


def own_entries(fabric, rank):
    import torchmetrics

    late = torch.zeros(2**19)
    late[-1] = rank
    (metric := torchmetrics.SumMetric(sync_on_compute=False)).persistent(True)
    metric.update(rank)
    net = fabric.setup(make_net())
    net.register_buffer("visits", torch.tensor(rank))
    return {
        "tokens": 10 + 20 * rank,
        "late": late,
        "order": torch.tensor([0, 1, 2]).roll(rank),
        "replay": deque([np.full(2, rank)] * (rank + 1)),
        "best": None if rank else 0.5,
        "nested": {"model": net, "rng": fabric.rng, "args": Namespace(rank=rank), "pair": (fabric.rng, rank)},
        "metric": metric,
        "bytes": bytes([rank + 1]) * 300_000,
    }


def values_of(state):
    nested = state["nested"]
    plain = [state[key] for key in ("tokens", "order", "replay", "best")] + [state["late"].sum(), state["bytes"][-1]]
    return repr([*plain, nested["model"].visits, nested["args"], nested["pair"][1], state["metric"].sum_value])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_entries_that_differ_are_stored_for_each_rank(path, strategy, monkeypatch):
    monkeypatch.setenv("FABRICORE_MAX_OBJECT_BYTES", "100KiB")

    def job(fabric):
        me = fabric.global_rank
        for blocking in (True, False):
            state = own_entries(fabric, me) | ({"only here": me} if me == 2 else {})
            fabric.save(path, state, blocking=blocking)
            state["late"].zero_()
            state = own_entries(fabric, 7)
            assert fabric.load(path, state) == ({"only here": 2} if me == 2 else {})
            assert values_of(state) == values_of(own_entries(fabric, me))

    cpu_fabric(3, strategy).launch(job)
    plain = torch.load(path / "index.pt" if path.is_dir() else path)
    assert (plain["tokens"], plain["best"], plain["nested"]["model"]["visits"]) == (10, 0.5, 0)
    assert ("nested", "model", "visits") in plain._fabricore["extras"]["places"]


@pytest.mark.parametrize("size", [1, 3])
def test_another_world_size_drops_no_part_in_silence(path, size):
    def save(fabric):
        me = fabric.global_rank
        model, optimizer = set_up(fabric)
        train(fabric, model, optimizer, [0])
        alike = {
            "nan": [float("nan"), torch.tensor(float("nan"))],
            "order": dict(sorted({"a": 1, "b": 2}.items(), reverse=me == 1)),
            "names": Namespace(all={0, 8, 16} if me else {16, 8, 0}),
            "best": None if me else 0.5,
        }
        own = {"tokens": 10 + me, "replay": PerRank([me])}
        fabric.save(path, {"model": model, "optimizer": optimizer, "rng": fabric.rng, **alike, **own})

    def load(fabric):
        model, optimizer = set_up(fabric, seed=1)
        state = {"model": model, "optimizer": optimizer, "rng": fabric.rng, "nan": [], "order": {}, "names": None}
        with caught_warnings():
            for name, entry in [("tokens", 0), ("replay", []), *[("replay", PerRank([]))] * (size == 1)]:
                with pytest.raises(ValueError, match=f"{name}.*each of 2 rank.*now there are {size}.*strict=False"):
                    fabric.load(path, {**state, name: entry})
            assert_same_bits(weights(model), weights(make_net(1)))
            rest = fabric.load(path, state)
            fabric.load(path, lenient := {"tokens": 0}, strict=False)
        assert (rest["best"], rest["tokens"]) == (0.5, {"world_size": 2, "by_rank": {0: {"obj": 10}, 1: {"obj": 11}}})
        return lenient["tokens"]

    cpu_fabric(2).launch(save)
    assert cpu_fabric(size).launch_all(load) == [10, 11, 10][:size]


@pytest.mark.parametrize(
    ("strategy", "defers"), [("single_device", False), ("ddp", True), ("fsdp", False), ("fsdp", True)]
)
def test_a_save_in_the_middle_of_an_accumulation(path, strategy, defers):
    def passes(fabric, model, number, is_deferred=False):
        if strategy == "fsdp":
            model.set_requires_gradient_sync(not is_deferred)
        with fabric.no_backward_sync(model, is_deferred):
            x, y = my_batch(fabric, number)
            fabric.backward(nn.functional.mse_loss(model(x), y))

    def job(fabric):
        model, optimizer = set_up(fabric, sgd)
        state = {"model": model, "optimizer": optimizer}
        train(fabric, model, optimizer, [0])
        fabric.save(path.with_name("stepped"), state)
        optimizer.zero_grad()
        passes(fabric, model, 1, defers)
        if strategy == "fsdp" and defers:
            with pytest.raises(FabricoreError, match=r"gradients.*Save after `optimizer.step\(\)`"):
                fabric.save(path, state)
        else:
            fabric.save(path, state)
            model, optimizer = set_up(fabric, sgd, seed=1)
            fabric.load(path, state := {"model": model, "optimizer": optimizer})
        passes(fabric, model, 2)
        optimizer.step()
        result = weights(model)
        fabric.load(path.with_name("stepped"), state)
        assert all(parameter.grad is None for parameter in model.parameters())
        return result

    optimizer = sgd(plain := make_net())
    for numbers in ([0], [1, 2]):
        optimizer.zero_grad()
        for number in numbers:
            plain.loss(*batch(number)).backward()
        optimizer.step()
    assert_close(cpu_fabric(1 if strategy == "single_device" else 2, strategy).launch(job), weights(plain))


def test_objects_of_other_libraries(alone, path):
    import pandas as pd
    import transformers
    from omegaconf import OmegaConf
    from sklearn.preprocessing import StandardScaler

    def objects(seed):
        model = make_net(seed)
        optimizer = sgd(model)
        schedules = [torch.optim.lr_scheduler.MultiStepLR(optimizer, [seed]), torch.optim.swa_utils.SWALR(optimizer, 1)]
        return {
            "averaged": torch.optim.swa_utils.AveragedModel(model),
            "schedule": torch.optim.lr_scheduler.ChainedScheduler(schedules[:1]),
            "config": transformers.GPT2Config(n_layer=seed),
            "progress": transformers.TrainerState(global_step=seed, log_history=[{"loss": seed}]),
        }

    def pickled(seed):
        hydra = OmegaConf.create({"lr": seed})
        OmegaConf.set_readonly(hydra, True)
        return {"hydra": hydra, "scaler": StandardScaler().fit([[0], [seed]]), "table": pd.DataFrame({"a": [seed]})}

    alone.save(path, objects(1))
    alone.load(path, dict(held := objects(2)))
    assert (held["config"].n_layer, held["progress"].log_history) == (1, [{"loss": 1}])
    assert held["schedule"]._schedulers[0].milestones == {1: 1}
    assert_same_bits(weights(held["averaged"].module), weights(make_net(1)))

    def job(fabric):
        with caught_warnings():
            fabric.save(path, pickled(fabric.global_rank + 1) | {"alike": pickled(5)})
        fabric.load(path, state := pickled(9), weights_only=False)
        return state["hydra"].lr, state["scaler"].mean_.item() * 2, state["table"].a.item()

    assert cpu_fabric(2, "ddp_fork").launch_all(job) == [(1, 1, 1), (2, 2, 2)]
    alone.load(path, state := {"alike": None}, weights_only=False)
    assert state["alike"]["hydra"].lr == 5
