"""What earlier releases wrote still opens, whole. `stored/write.py` tells how each file was made."""

import os
import random
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from fabricore import PerRank
from recipes import make_net, reference, train, weights
from support import cpu_fabric

STORED = Path(__file__).parent / "stored"
WRITER = runpy.run_path(str(STORED / "write.py"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_series_and_entries_by_rank(tmp_path, strategy):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    training_state, own_objects, losses = WRITER["training_state"], WRITER["own_objects"], reference(5)[0]

    def job(fabric):
        for folder in (tmp_path / "ddp", tmp_path / "fsdp"):
            state, series = training_state(fabric, seed=1), fabric.checkpoints(folder / "series", keep=2)
            assert series.restore(state) == state["step"] == 3
            assert random.random() == random.Random(0).random()
            assert train(fabric, state["model"], state["optimizer"], [3, 4]) == pytest.approx(losses[3:], rel=1e-4)
            series.save(state, 5).result()
            assert sorted(os.listdir(folder / "series")) == ["step-00000003.ckpt", "step-00000005.ckpt"]

            own, right = {k: PerRank(v) for k, v in own_objects(7).items()}, own_objects(fabric.global_rank + 1)
            fabric.load(folder / "per_rank", {"model": state["model"], **own})
            assert own.pop("generator").obj.random() == right.pop("generator").random()
            assert_close({name: entry.obj for name, entry in own.items()}, right)
            assert_close(weights(state["model"]), weights(reference(3)[1]))

    cpu_fabric(2, strategy).launch(job)


def test_pickled_objects_and_raw_weights():
    fabric = cpu_fabric(1, "auto")
    assert repr(fabric.load(STORED / "ddp/pickled.pt", weights_only=False)) == repr(WRITER["pickled_objects"]())
    for name in ("raw.pt", "raw.safetensors"):
        fabric.load_raw(STORED / "ddp" / name, model := make_net(1))
        torch.testing.assert_close(weights(model), weights(reference(3)[1]))
