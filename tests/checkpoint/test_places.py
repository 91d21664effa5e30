"""Saving to mounted buckets, and over checkpoints that only some people may read."""

import errno
import os
import shutil
import signal
import struct
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from fabricore.checkpoint import format as file_format
from fabricore.errors import RankDiedError
from recipes import assert_same_bits, make_net, weights
from support import cpu_fabric


def mount(kind):
    """Refuses what the documentation of each mount says it does. A real one needs a cloud account."""
    rename = os.rename

    def refuse(source, target):
        if kind == "mountpoint" or os.path.isdir(source):
            code = errno.ENOSYS if kind == "mountpoint" else errno.EMFILE
            raise OSError(code, os.strerror(code))
        rename(source, target)

    os.rename = os.replace = refuse


@pytest.mark.parametrize("kind", ["gcsfuse", "mountpoint"])
def test_every_kind_of_save_on_a_mounted_bucket(tmp_path, kind):
    def job(fabric):
        mount(kind)
        series = fabric.checkpoints(tmp_path / "run", keep=1)
        for seed, is_sharded in enumerate([False, False, True, True, False]):
            fabric.strategy.saves_shards = is_sharded
            state, other = {"model": fabric.setup(make_net(seed))}, {"model": fabric.setup(make_net(9))}
            fabric.save(tmp_path / "last", state)
            fabric.load(tmp_path / "last", other)
            assert_same_bits(weights(other["model"]), weights(make_net(seed)))
            series.save(state, seed)
            assert series.restore(other) == seed
            assert sorted(os.listdir(tmp_path)) == ["last", "run"] and len(os.listdir(tmp_path / "run")) == 1
            assert not is_sharded or len(os.listdir(tmp_path / "last")) == 2
        for name in ("w.pt", "w.safetensors"):
            fabric.save_raw(tmp_path / name, state["model"])
            fabric.load_raw(tmp_path / name, plain := make_net(9))
            assert_same_bits(weights(plain), weights(make_net(seed)))

    cpu_fabric(2, "fsdp").launch(job)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_kill_on_a_mounted_bucket_loses_nothing(tmp_path, strategy):
    def die(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    def job(fabric, value, dies_in=None):
        mount("mountpoint")
        state, series = {"model": fabric.setup(nn.Linear(2, 2)), "value": None}, fabric.checkpoints(tmp_path)
        restored = series.restore(state), state["value"]
        if dies_in == "write":
            file_format.write_file = die
        if dies_in == "copy":
            shutil.copyfileobj = lambda source, target, _: die(target.write(source.read(100)), target.flush())
        series.save({**state, "value": value}, 1)
        return restored

    fabric = cpu_fabric(1, strategy)
    with pytest.raises(RankDiedError):
        fabric.launch(job, "lost", "write")
    assert fabric.launch(job, "first") == (None, None)
    with pytest.raises(RankDiedError):
        fabric.launch(job, "second", "copy")
    with pytest.raises(RankDiedError):
        fabric.launch(job, "lost", "write")
    assert fabric.launch(job, "third") == (1, "second")
    assert not list(tmp_path.rglob("*.tmp")) + list(tmp_path.rglob("*.whole"))


def modes_in(path):
    return {(file.is_dir(), file.stat().st_mode & 0o777) for file in [path, *path.rglob("*")]}


@pytest.mark.distributed(world_size=2, strategy="fsdp")
def test_a_checkpoint_is_no_more_readable_than_the_one_it_replaces(fabric, tmp_path):
    path, state = tmp_path / "last", {"model": fabric.setup(make_net())}

    def replace(is_sharded, change=lambda: None):
        if fabric.is_global_zero:
            change()
        fabric.strategy.saves_shards = is_sharded
        fabric.save(path, state)
        return fabric.broadcast(modes_in(path))

    os.umask(0o022)
    assert replace(False) == {(False, 0o644)}
    assert replace(True, lambda: path.chmod(0o640)) == {(True, 0o750), (False, 0o640)}
    shard = "*/__1_0.distcp"
    assert replace(True, lambda: next(path.glob(shard)).chmod(0o600)) == {(True, 0o750), (True, 0o700), (False, 0o600)}
    assert replace(False) == {(False, 0o600)}
    assert replace(True, lambda: path.chmod(0o644)) == {(True, 0o755), (False, 0o644)}
    assert replace(False, lambda: path.chmod(0o700)) == {(False, 0o600)}


def test_the_group_and_acl_are_kept_and_the_draft_is_never_open(tmp_path):
    fabric, path, modes = cpu_fabric(1, "auto"), tmp_path / "last.pt", []
    fabric.save(path, {})
    path.chmod(0o640)
    with mock.patch("os.fchmod", lambda file, _: modes.append(os.fstat(file).st_mode & 0o777)):
        fabric.save(path, {})
    assert modes == [0o600]
    if os.getuid() != 0:
        return
    os.chown(path, -1, 4242)
    path.chmod(0o640)
    # The owner and user 4243 may read, and the group may not.
    entries = [(1, 6, -1), (2, 4, 4243), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(path, "system.posix_acl_access", acl)
    fabric.save(path, {"step": torch.ones(1)})
    assert (Path(path).stat().st_gid, os.getxattr(path, "system.posix_acl_access")) == (4242, acl)
    with mock.patch("os.fchown", side_effect=PermissionError):
        fabric.save(path, {})
    assert path.stat().st_mode & 0o777 == 0o600
