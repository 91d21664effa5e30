"""What users put in a checkpoint's state besides a set-up model and its optimizer."""

import builtins
import io
import os
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fabricore import PerRank
from fabricore.errors import DesyncError, FabricoreError
from fabricore.strategies import FSDPStrategy
from recipes import Block, adam, assert_same_bits, make_net, set_up, weights
from support import caught_warnings, cpu_fabric


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def own_objects(seed):
    generators = {"torch": torch.Generator().manual_seed(seed), "python": random.Random(seed)}
    return {
        "stateful": Counter(seed),
        "module": make_net(seed),
        "tensor": torch.full((2,), float(seed)),
        "list": [seed] * seed,
        "dict": {seed: "x"},
        "nested": {"counter": Counter(seed), "step": seed},
        "generators": generators,
        "numpy": np.random.default_rng(seed),
    }


def values_of(objects):
    draws = torch.rand(1, generator=objects["generators"]["torch"]).item(), objects["generators"]["python"].random()
    counts = objects["stateful"].count, objects["nested"]["counter"].count, objects["nested"]["step"]
    tensors = objects["tensor"].tolist(), objects["module"].head.weight.tolist()
    return draws, counts, tensors, objects["list"], objects["dict"], objects["numpy"].random()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_each_rank_gets_its_own_objects_back_in_place(tmp_path, strategy):
    def job(fabric):
        mine = fabric.global_rank + 1
        state = {name: PerRank(obj) for name, obj in own_objects(mine).items()}
        fabric.save(tmp_path / "last", {**state, "deep": [PerRank(mine)], "other": PerRank(-mine)})
        fresh, number = own_objects(7), PerRank(0)
        rest = fabric.load(tmp_path / "last", {**{k: PerRank(v) for k, v in fresh.items()}, "deep": [number]})
        assert values_of(fresh) == values_of(own_objects(mine))
        assert (number.obj, rest) == (mine, {"other": -mine})
        unwrapped = {"stateful": Counter(0)}
        fabric.load(tmp_path / "last", unwrapped)
        assert unwrapped["stateful"].count == mine

    cpu_fabric(2, strategy).launch(job)


def test_per_rank_at_another_world_size_or_from_an_older_checkpoint(tmp_path):
    def save(fabric):
        fabric.save(tmp_path / "last", {"own": PerRank(fabric.global_rank + 1), "shared": 5})

    def load(fabric):
        state = {"own": PerRank(0), "shared": PerRank(0)}
        with caught_warnings() as caught:
            fabric.load(tmp_path / "last", state)
        return state["own"].obj, state["shared"].obj, caught

    cpu_fabric(2).launch(save)
    own, shared, caught = zip(*cpu_fabric(3).launch_all(load), strict=True)
    assert (own, shared) == ((1, 2, 0), (5, 5, 5))
    assert ["saved by 2 rank(s)" in text for text in caught[0]] == [True, False]
    assert "without `PerRank`" in caught[0][1]
    everything = cpu_fabric(1, "auto").load(tmp_path / "last")["own"]
    assert everything == {"world_size": 2, "by_rank": {0: {"obj": 1}, 1: {"obj": 2}}}


def test_per_rank_on_one_rank_only_is_a_desync(tmp_path):
    with pytest.raises(DesyncError, match="PerRank"):
        cpu_fabric().launch(
            lambda fabric: fabric.save(tmp_path / "last", {"x": PerRank(1) if fabric.local_rank else 1})
        )


@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_lone_parameter_loads_in_place(tmp_path, make):
    def state(value):
        first, second = make(torch.tensor(value)), make(torch.full((2,), value))
        return {"first": first, "more": {"second": second, "n": value}, "opt": torch.optim.SGD([first, second], 0.1)}

    fabric, fresh = cpu_fabric(1, "auto"), state(0.0)
    fabric.save(tmp_path / "last", state(5.0))
    fabric.load(tmp_path / "last", fresh)
    first, second = fresh["opt"].param_groups[0]["params"]
    assert first is fresh["first"] and second is fresh["more"]["second"]
    assert (first.item(), second.tolist(), fresh["more"]["n"]) == (5, [5, 5], 5)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_parameter_that_does_not_fit_is_never_taken_from_its_optimizer(tmp_path, make, strict):
    fabric, weight = cpu_fabric(1, "auto"), make(torch.zeros(3))
    for wrap in (lambda value: value, lambda value: [value], lambda value: {"inner": value}, PerRank):
        for saved, shown in [(torch.ones(2), r"\(2,\)"), (None, "a NoneType")]:
            fabric.save(tmp_path / "last", {"step": 5, "weight": wrap(saved)})
            state = {"step": 0, "weight": wrap(weight)}
            with pytest.raises(ValueError, match=rf"'weight'.* it is \(3,\), and {shown} .*optimizer.*put None"):
                fabric.load(tmp_path / "last", state, strict=strict)
            assert state["step"] == 0 and weight.tolist() == [0, 0, 0]
    fabric.save(tmp_path / "last", {"weight": make(torch.ones(2))})
    fabric.load(tmp_path / "last", state := {"weight": None}, strict=strict)
    assert state["weight"].tolist() == [1, 1]


def test_loading_nothing_warns(tmp_path):
    fabric = cpu_fabric(1, "auto")
    fabric.save(tmp_path / "last", {"model": nn.ModuleDict({"module": make_net()})})
    with pytest.warns(UserWarning, match=r"Nothing was loaded into state\['model'\].*module.blocks"):
        fabric.load(tmp_path / "last", {"model": make_net()}, strict=False)
    with pytest.warns(UserWarning, match="Nothing was loaded into state,"):
        fabric.load(tmp_path / "last", {"net": make_net()}, strict=False)
    torch.save({"state_dict": make_net().state_dict()}, tmp_path / "raw")
    with pytest.warns(UserWarning, match="Nothing was loaded into the Net"):
        fabric.load_raw(tmp_path / "raw", make_net(), strict=False)


def test_filters_and_nested_states_are_those_of_lightning(tmp_path):
    from lightning.fabric import Fabric as Lightning

    model = make_net(1)
    optimizer = adam(model)
    model(torch.ones(1, 6)).sum().backward()
    optimizer.step()
    state = {"step": 3, "gan": {"nets": [model], "optimizer": optimizer, "epoch": 2}}
    fabric, filters = cpu_fabric(1, "auto"), {"step": lambda name, value: False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        Lightning(accelerator="cpu").save(tmp_path / "theirs", state, filter=filters)
    fabric.save(tmp_path / "ours", state, filter=filters)
    for name in ("theirs", "ours"):
        fresh, stepper = set_up(fabric)
        loaded = {"step": 0, "gan": {"nets": [fresh], "optimizer": stepper, "epoch": 0}}
        fabric.load(tmp_path / name, loaded, weights_only=False)
        assert (loaded["step"], loaded["gan"]["epoch"]) == (3, 2)
        assert_same_bits(weights(fresh), weights(model))
        assert_close(stepper.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("kind", ["sharded", "full"])
def test_a_sharded_load_makes_no_second_copy_and_opens_each_file_once(tmp_path, kind):
    def job(fabric):
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
        model, optimizer = fabric.setup(model, adam(model))
        fabric.backward(model(torch.ones(256)).sum())
        optimizer.step()
        state = {"model": model, "optimizer": optimizer}
        fabric.save(tmp_path / "last", state)
        expected = weights(model)
        optimizer.step()
        opened, plain_open = [], io.open
        io.open = builtins.open = lambda path, *a, **k: opened.append(str(path)) or plain_open(path, *a, **k)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            fabric.load(tmp_path / "last", state)
        io.open = builtins.open = plain_open
        assert_same_bits(weights(model), expected)
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        # The file is mapped, which torch counts as one allocation of its size.
        sizes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()) if abs(event.nbytes()) < 2**22]
        return np.cumsum(sizes).max(), [path for path in opened if path.endswith(".distcp")]

    peak, opened = cpu_fabric(2, FSDPStrategy(auto_wrap_policy={nn.Linear}, state_dict_type=kind)).launch(job)
    one_shard = 256 * 256 * 4 // 2
    assert 0 < peak <= 6 * one_shard
    assert len(opened) == len(set(opened))
    assert bool(opened) == (kind == "sharded")


@pytest.mark.distributed(world_size=2, strategy=FSDPStrategy(auto_wrap_policy={Block}))
def test_a_truncated_shard_changes_no_rank(fabric, tmp_path):
    fabric.save(tmp_path / "last", {"model": fabric.setup(make_net())})
    if fabric.is_global_zero:
        (file,) = tmp_path.glob("last/*/__1_0.distcp")
        os.truncate(file, file.stat().st_size * 3 // 4)
    model = fabric.setup(make_net(1))
    with pytest.raises(FabricoreError, match="truncated"):
        fabric.load(tmp_path / "last", {"model": model})
    assert_same_bits(weights(model), weights(make_net(1)))
