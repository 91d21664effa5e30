"""Wrote the checkpoints in this folder, with the release 5eb91d6. They must never be written again.

`test_stored.py` loads them into the same state.
"""

import random
from argparse import Namespace
from collections import deque
from pathlib import Path

import numpy as np
import torch

from fabricore import PerRank
from recipes import set_up, train
from support import cpu_fabric


def training_state(fabric, seed):
    fabric.seed_everything(seed)
    model, optimizer = set_up(fabric, seed=seed)
    return {"model": model, "optimizer": optimizer, "rng": fabric.rng, "step": 0}


def own_objects(number):
    return {
        "replay": [number] * number,
        "mean": torch.full((2,), float(number)),
        "seen": 10 * number,
        "generator": random.Random(number),
    }


def pickled_objects():
    return {"args": Namespace(out=Path("runs")), "last": deque([1, 2], 5), "mean": np.arange(2.0)}


def write(fabric, folder):
    state = training_state(fabric, seed=0)
    series = fabric.checkpoints(folder / "series", keep=2)
    for state["step"] in (1, 2, 3):
        train(fabric, state["model"], state["optimizer"], [state["step"] - 1])
        series.save(state, state["step"])
    own = {name: PerRank(obj) for name, obj in own_objects(fabric.global_rank + 1).items()}
    fabric.save(folder / "per_rank", {"model": state["model"], **own})
    if not fabric.strategy.saves_shards:
        fabric.save(folder / "pickled.pt", pickled_objects())
        fabric.save_raw(folder / "raw.pt", state["model"])
        fabric.save_raw(folder / "raw.safetensors", state["model"])


if __name__ == "__main__":
    for strategy in ("ddp", "fsdp"):
        cpu_fabric(2, strategy).launch(write, Path(strategy))
