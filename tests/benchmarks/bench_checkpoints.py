"""What the checks of a long run cost, and how long a background save blocks the loop."""

import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from fabricore import Fabric
from harness import interleave, rows_against


def blocked(start, finish):
    """Seconds until `start` returns. `finish` gets its result, and is not timed."""
    dist.barrier()
    began = time.perf_counter()
    pending = start()
    seconds = time.perf_counter() - began
    finish(pending)
    return seconds


def large_model():
    return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(16)))


def save_and_load(fabric, folder, kind):
    import torch.distributed.checkpoint as torch_checkpoint

    model = fabric.setup(large_model())
    state, path, samples = {"model": model}, folder / "last.ckpt", {}
    contenders = {
        "fabricore": (lambda: fabric.save(path, state, blocking=False), lambda future: future.result()),
        "a blocking `save`": (lambda: fabric.save(path, state), lambda _: None),
        "torch's `async_save`": (
            lambda: torch_checkpoint.async_save(
                model.state_dict(), checkpoint_id=folder / str(len(samples["fabricore"]))
            ),
            lambda future: future.result(),
        ),
    }
    for _ in range(6):
        for name, steps in contenders.items():
            samples.setdefault(name, []).append(blocked(*steps))
    samples = {name: seconds[1:] for name, seconds in samples.items()}
    targets = {"a blocking `save`": 0.15, "torch's `async_save`": 1}
    rows = rows_against(f"Loop blocked by a background save, 256 MiB, {kind}", samples, targets, at_most=True)
    return rows if kind == "sharded" else rows + against_torch(fabric, folder, model)


def against_torch(fabric, folder, model=None):
    model = model or fabric.setup(large_model())
    state, path = {"model": model}, folder / "last.ckpt"

    def plain_save():
        if fabric.is_global_zero:
            with open(folder / "plain.pt", "wb") as file:
                torch.save(model.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())
        fabric.barrier()

    def plain_load():
        model.load_state_dict(torch.load(folder / "plain.pt"))
        fabric.barrier()

    peer = "`torch.save` and `fsync`"
    samples = interleave({"fabricore": lambda: fabric.save(path, state), peer: plain_save}, 7, 0)
    rows = rows_against(f"`save`, 256 MiB, {fabric.world_size} rank(s)", samples, {peer: 1.1}, at_most=True)
    peer = "`torch.load` and `load_state_dict`"
    samples = interleave({"fabricore": lambda: fabric.load(path, state), peer: plain_load}, 7, 0)
    return rows + rows_against(f"`load` with CRCs, 256 MiB, {fabric.world_size} rank(s)", samples, {peer: 1.5})


def measure():
    rows = []
    for strategy, kind in (("ddp", "plain"), ("fsdp", "sharded")):
        with tempfile.TemporaryDirectory() as folder:
            rows += Fabric(accelerator="cpu", devices=2, strategy=strategy).launch(save_and_load, Path(folder), kind)
    with tempfile.TemporaryDirectory() as folder:
        rows += Fabric(accelerator="cpu", strategy="ddp", devices=1).launch(against_torch, Path(folder))
    return rows
