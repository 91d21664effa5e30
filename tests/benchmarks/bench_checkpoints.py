"""What the checks of a long run cost, and how long a background save blocks the loop."""

import functools
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from fabricore import Fabric
from fabricore.checkpoint import dcp, integrity
from fabricore.strategies import DDPStrategy
from harness import Row, interleave, rows_against


def blocked(start, finish):
    """Seconds until `start` returns. `finish` gets its result, and is not timed."""
    dist.barrier()
    began = time.perf_counter()
    pending = start()
    seconds = time.perf_counter() - began
    finish(pending)
    return seconds


def save_and_load(fabric, folder, kind):
    import torch.distributed.checkpoint as torch_checkpoint

    model = fabric.setup(nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(16))))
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

    def load_unchecked():
        unverified = lambda file, weights_only: torch.load(file, "cpu", weights_only=weights_only)  # noqa: E731
        with mock.patch.object(integrity, "load_verified", unverified), mock.patch.object(dcp.ShardReader, "_check"):
            fabric.load(path, state)

    samples = interleave({"fabricore": lambda: fabric.load(path, state), "the same without CRCs": load_unchecked}, 7, 0)
    return rows + rows_against(f"`load`, 256 MiB, {kind}", samples, {"the same without CRCs": 1.6}, at_most=True)


def replica_check(fabric):
    def stepper(is_checked):
        fabric.strategy.check_replicas = is_checked
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1e-3))
        return functools.partial(step, model, optimizer, fabric.strategy._averaged if is_checked else None)

    def step(model, optimizer, averaged):
        fabric.strategy._averaged = averaged
        optimizer.zero_grad()
        fabric.backward(model(batch).square().mean())
        optimizer.step()

    batch = torch.randn(32, 64)
    samples = interleave({"fabricore": stepper(True), "the same without it": stepper(False)}, 101, 0.04)
    return [Row("A small DDP step with the replica check", "the same without it", *samples.values(), 1.02, True)]


def measure():
    rows = Fabric(accelerator="cpu", devices=2, strategy=DDPStrategy()).launch(replica_check)
    for strategy, kind in (("ddp", "plain"), ("fsdp", "sharded")):
        with tempfile.TemporaryDirectory() as folder:
            rows += Fabric(accelerator="cpu", devices=2, strategy=strategy).launch(save_and_load, Path(folder), kind)
    return rows
