import argparse
import errno
import os
import pickle
import random
import resource
import shutil
import signal
import string
import threading
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fabricore.checkpoint.sharded import consolidate
from fabricore.errors import DesyncError, FabricoreError, RankDiedError
from fabricore.strategies import FSDPStrategy, ModelParallelStrategy
from recipes import Block, adam, assert_same_bits, make_net, reference, set_up, split_blocks, train, weights
from support import cpu_fabric

STORED = Path(__file__).parent / "stored"
both_kinds = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


@pytest.fixture
def alone():
    return cpu_fabric(1, "auto")


def test_the_file_is_plain_torch(tmp_path):
    def save(fabric):
        model, optimizer = set_up(fabric)
        loader = fabric.setup_dataloaders(DataLoader(range(5), shuffle=True))
        train(fabric, model, optimizer, range(2))
        state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": fabric.rng, "best": np.float32(0.5)}
        fabric.save(tmp_path / "new" / "last.pt", state)

    cpu_fabric().launch(save)
    saved, model = torch.load(tmp_path / "new" / "last.pt", weights_only=True), make_net(1)
    assert list(saved) == ["model", "optimizer", "loader", "rng", "best"]
    assert (saved["best"], list(saved["rng"]["by_rank"])) == (0.5, [0, 1])
    model.load_state_dict(saved["model"])
    adam(model).load_state_dict(saved["optimizer"])
    torch.testing.assert_close(weights(model), weights(reference(2)[1]))
    assert os.listdir(tmp_path / "new") == ["last.pt"]


def test_loading_fills_the_state_and_returns_the_rest(alone, tmp_path):
    path, source, target = tmp_path / "last.pt", make_net(0), alone.setup(make_net(1))
    alone.save(path, {"models": {"a": [source]}, "step": 3, "note": torch.ones(2)})
    state = {"models": {"a": [target]}, "step": 0}
    assert alone.load(path, state).keys() == {"note"}
    assert state == {"models": {"a": [target]}, "step": 3}
    assert_same_bits(weights(target), weights(source))
    assert alone.load(path).keys() == {"models", "step", "note"}

    state = {"step": 0, "epoch": 7}
    with pytest.raises(KeyError, match=r"epoch.*last\.pt.*strict=False"):
        alone.load(path, state)
    assert state["step"] == 0
    alone.load(path, state, strict=False)
    assert state == {"step": 3, "epoch": 7}


def test_filter_and_partial_loading(alone, tmp_path):
    path, target = tmp_path / "last.pt", make_net(1)
    alone.save(path, {"step": 1, "model": make_net()}, filter={"model": lambda name, _: name.startswith("head")})
    state = {"step": 0, "model": target}
    with pytest.raises(RuntimeError, match="Missing key"):
        alone.load(path, state)
    assert state["step"] == 0
    alone.load(path, state, strict=False)
    assert_same_bits(weights(target.head), weights(make_net().head))
    assert_same_bits(weights(target.blocks), weights(make_net(1).blocks))
    with pytest.raises(ValueError, match="modle"):
        alone.save(path, state, filter={"modle": print})
    with pytest.raises(TypeError, match="must be a dict"):
        alone.save(path, target)
    with pytest.raises(TypeError, match="load_raw"):
        alone.load(path, target)


@both_kinds
def test_load_raw(tmp_path, strategy):
    def load(fabric):
        model, optimizer = set_up(fabric, seed=1)
        fabric.load_raw(tmp_path / "model.pt", model)
        fabric.load_raw(tmp_path / "optimizer.pt", optimizer)
        train(fabric, model, optimizer, [1])
        return weights(model)

    model, optimizer = set_up(fabric := cpu_fabric(1, "auto"))
    train(fabric, model, optimizer, [0])
    torch.save(model.state_dict(), tmp_path / "model.pt")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    torch.testing.assert_close(cpu_fabric(2, strategy).launch(load), weights(reference(2)[1]))


def test_checkpoints_move_between_strategies_and_world_sizes(tmp_path):
    def go_on(fabric, step):
        model, optimizer = set_up(fabric, seed=step)
        state = {"model": model, "optimizer": optimizer, "step": 0}
        if step:
            fabric.load(tmp_path / "last", state)
        assert state["step"] == step
        loss = train(fabric, model, optimizer, [step])[0]
        fabric.save(tmp_path / "last", {**state, "step": step + 1})
        return loss, (tmp_path / "last").is_dir(), os.listdir(tmp_path)

    stages = [
        (2, FSDPStrategy(auto_wrap_policy={Block}), True),
        (3, "fsdp", True),
        (2, "ddp", False),
        (4, ModelParallelStrategy(split_blocks, 2, 2), True),
        (2, FSDPStrategy(state_dict_type="full"), False),
        (2, ModelParallelStrategy(split_blocks), True),
        (1, "single_device", False),
    ]
    for step, (expected, (devices, strategy, is_folder)) in enumerate(zip(reference(7)[0], stages, strict=True)):
        assert cpu_fabric(devices, strategy).launch(go_on, step) == (pytest.approx(expected, 1e-4), is_folder, ["last"])


def save_trained(fabric, path):
    model, optimizer = set_up(fabric)
    train(fabric, model, optimizer, range(2))
    fabric.save(path, {"model": model, "optimizer": optimizer, "step": 2})


def test_the_caller_of_launch_can_save_and_load(tmp_path):
    fabric = cpu_fabric(2, "fsdp")
    fabric.save(tmp_path / "last.pt", {"step": 1})
    assert fabric.load(tmp_path / "last.pt") == torch.load(tmp_path / "last.pt") == {"step": 1}


def test_consolidate(tmp_path):
    cpu_fabric(2, "fsdp").launch(save_trained, tmp_path / "sharded")
    consolidate(tmp_path / "sharded", tmp_path / "whole.pt")
    saved = torch.load(tmp_path / "whole.pt", weights_only=True)
    torch.testing.assert_close(dict(saved["model"]), weights(reference(2)[1]))
    assert (saved["step"], saved["optimizer"]["state"][0]["exp_avg"].shape) == (2, (12, 6))
    with pytest.raises(FileNotFoundError, match="absent"):
        consolidate(tmp_path / "absent", tmp_path / "whole.pt")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        consolidate(tmp_path / "sharded", tmp_path)


@pytest.mark.parametrize("name", ["version_1.pt", "version_1_sharded"])
def test_stored_checkpoints_still_resume(name):
    """Written by two ranks after `save_for_the_record`. They must never be written again."""

    def resume(fabric):
        state = state_for_the_record(fabric, seed=1)
        fabric.load(STORED / name, state)
        rest = [fabric.gather_for_metrics(batch).tolist() for batch in state["loader"]]
        return state["step"], rest, random.random(), train(fabric, state["model"], state["optimizer"], [2, 3])

    step, rest, draw, losses = cpu_fabric().launch(resume)
    assert (step, draw) == (2, random.Random(0).random())
    assert rest == [torch.randperm(8, generator=torch.manual_seed(0))[4:].tolist()]
    assert losses == pytest.approx(reference(4)[0][2:], rel=1e-4)


def state_for_the_record(fabric, seed):
    fabric.seed_everything(seed)
    model, optimizer = set_up(fabric, seed=seed)
    loader = fabric.setup_dataloaders(DataLoader(range(8), 2, shuffle=True))
    return {"model": model, "optimizer": optimizer, "loader": loader, "rng": fabric.rng, "step": 0}


def save_for_the_record(fabric, path):
    state = state_for_the_record(fabric, seed=0)
    train(fabric, state["model"], state["optimizer"], range(2))
    next(iter(state["loader"]))
    fabric.save(path, {**state, "step": 2})


def test_a_newer_format_is_refused(alone, tmp_path):
    alone.save(tmp_path / "last.pt", {"step": 1})
    saved = torch.load(tmp_path / "last.pt")
    saved._fabricore["version"] += 1
    torch.save(saved, tmp_path / "last.pt")
    with pytest.raises(FabricoreError, match=r"version 2.*Upgrade"):
        alone.load(tmp_path / "last.pt")


def save_until_killed(fabric, path, delay):
    model = fabric.setup(nn.Linear(300, 300))
    if fabric.global_rank == int(delay * 1000) % 2:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    for step in range(10**6):
        nn.init.constant_(model.weight, step)
        fabric.save(path, {"model": model, "step": step})


@both_kinds
def test_a_kill_at_any_instant_leaves_a_whole_checkpoint(alone, tmp_path, strategy):
    path, fabric, chance = tmp_path / "last", cpu_fabric(2, strategy), random.Random(0)
    for attempt in range(6):
        existed = path.exists()
        with pytest.raises(RankDiedError):
            fabric.launch(save_until_killed, path, chance.uniform(0, 0.03 * (1 + attempt)))
        if existed or path.exists():
            saved = alone.load(path)
            assert saved["model"]["weight"].unique().tolist() == [saved["step"]]
    fabric.launch(save_trained, path)
    assert os.listdir(tmp_path) == ["last"]
    assert strategy == "ddp" or len(os.listdir(path)) == 2


class Lethal:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


@both_kinds
def test_a_kill_just_before_the_end_keeps_the_old_one(alone, tmp_path, strategy):
    def die(fabric):
        fabric.save(tmp_path / "last", {"model": fabric.setup(make_net(5)), "last": Lethal()})

    fabric = cpu_fabric(2, strategy)
    with pytest.raises(RankDiedError):
        fabric.launch(die)
    assert not (tmp_path / "last").exists()
    fabric.launch(save_trained, tmp_path / "last")
    with pytest.raises(RankDiedError):
        fabric.launch(die)
    torch.testing.assert_close(dict(alone.load(tmp_path / "last")["model"]), weights(reference(2)[1]))


@both_kinds
def test_a_write_error_is_raised_on_every_rank(tmp_path, strategy):
    def run(fabric):
        path, model = tmp_path / "last", fabric.setup(nn.Linear(300, 300))
        fabric.save(path, {"model": model, "step": 1})
        files = sorted(tmp_path.rglob("*"))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if fabric.global_rank == (strategy == "fsdp"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        with pytest.raises(OSError, match="last") as caught:
            fabric.save(path, {"model": model, "step": 2})
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        with pytest.raises(TypeError, match="pickle"):
            fabric.save(path, {"model": model, "lock": threading.Lock()})
        with pytest.raises(OSError, match="inside"):
            fabric.save(Path(__file__) / "inside", {"model": model})
        assert (fabric.load(path)["step"], sorted(tmp_path.rglob("*"))) == (1, files)

    cpu_fabric(2, strategy).launch(run)


@both_kinds
def test_saving_on_one_rank_is_a_desync(tmp_path, strategy):
    def run(fabric):
        model = fabric.setup(make_net())
        if fabric.is_global_zero:
            fabric.save(tmp_path / "last.pt", {"model": model})
        fabric.barrier()

    with pytest.raises(DesyncError, match=r"(?s)rank 0 +save\(.*last.pt'\).*is_global_zero"):
        cpu_fabric(2, strategy).launch(run)
    assert not os.listdir(tmp_path)


@both_kinds
def test_damage_is_named_on_every_rank(tmp_path, strategy):
    def run(fabric):
        good, bad = tmp_path / "good", tmp_path / "bad"
        save_trained(fabric, good)
        model = fabric.setup(make_net(1))
        with pytest.raises(FileNotFoundError, match="bad"):
            fabric.load(bad, {"model": model})
        files = [file for file in sorted([good, *good.rglob("*")]) if file.is_file()]
        for file, size in [(one, size) for one in files for size in (0, 100, one.stat().st_size // 2)]:
            with fabric.rank_zero_first():
                if fabric.is_global_zero:
                    (shutil.copytree if good.is_dir() else shutil.copy)(good, bad)
                    os.truncate(bad / file.relative_to(good), size)
            with pytest.raises(FabricoreError, match=r"bad.* is truncated"):
                fabric.load(bad, {"model": model})
            if fabric.is_global_zero:
                (shutil.rmtree if good.is_dir() else os.unlink)(bad)
        assert_same_bits(weights(model), weights(make_net(1)))
        with pytest.raises(RuntimeError, match="size mismatch"):
            fabric.load(good, {"model": fabric.setup(nn.Sequential(OrderedDict(head=nn.Linear(5, 1))))}, strict=False)

    cpu_fabric(2, strategy).launch(run)


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_pickled_code_runs_only_on_request(alone, tmp_path):
    sprung, sharded = tmp_path / "sprung", tmp_path / "sharded"
    torch.save({"step": Trap(sprung)}, tmp_path / "plain.pt")
    shutil.copytree(STORED / "version_1_sharded", sharded)
    next(sharded.glob("*/.metadata")).write_bytes(pickle.dumps(Trap(sprung)))
    for path in (tmp_path / "plain.pt", sharded):
        with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
            alone.load(path)
    assert not sprung.exists()
    alone.load(tmp_path / "plain.pt", weights_only=False)
    assert sprung.exists()


def test_saving_an_object_that_needs_pickle_warns(alone, tmp_path):
    with pytest.warns(UserWarning, match="string.Template"):
        alone.save(tmp_path / "last.pt", {"args": argparse.Namespace(prompt=string.Template("$x"))})
    assert alone.load(tmp_path / "last.pt", weights_only=False)["args"].prompt.substitute(x=1) == "1"


@pytest.mark.parametrize("url", ["memory://runs/last", "file://{}/last"])
@both_kinds
def test_urls(tmp_path, strategy, url):
    def run(fabric, url):
        for _ in range(2):
            save_trained(fabric, url)
        model = fabric.setup(make_net(1))
        assert fabric.load(url, {"model": model})["step"] == 2
        with pytest.raises(FileNotFoundError, match="last-but-one"):
            fabric.load(f"{url}-but-one")
        return weights(model)

    loaded = cpu_fabric(1, strategy).launch(run, url.format(tmp_path))
    torch.testing.assert_close(loaded, weights(reference(2)[1]))


def test_the_file_keeps_its_links_and_permissions(alone, tmp_path):
    target, link = tmp_path / ("long" * 62), tmp_path / "last.pt"
    alone.save(target, {"step": 1})
    target.chmod(0o640)
    link.symlink_to(target)
    alone.save(link, {"step": 2})
    assert (link.is_symlink(), target.stat().st_mode & 0o777, alone.load(target)) == (True, 0o640, {"step": 2})


def test_the_data_is_on_disk_before_it_gets_its_name(alone, tmp_path, monkeypatch):
    path, synced, fsync = tmp_path / "last.pt", [], os.fsync

    def watched(descriptor):
        synced.append((os.fstat(descriptor).st_ino, path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    alone.save(path, {"step": 1})
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_save_leaves_another_that_is_under_way_alone(alone, tmp_path):
    class Interrupting:
        def __reduce__(self):
            cpu_fabric(1, "auto").save(tmp_path / "last.pt", {"step": 1})
            return set, ()

    alone.save(tmp_path / "last.pt", {"step": 2, "other": Interrupting()})
    assert alone.load(tmp_path / "last.pt")["step"] == 2
