"""One script under Lightning Fabric and under fabricore, with only the import changed."""

import os
import runpy
import sys
from unittest import mock

import pytest
import torch

from fabricore import Fabric
from fabricore.strategies import FSDPStrategy, SingleDeviceStrategy
from recipes import adam, assert_same_bits, make_net, my_batch, reference, set_up, split_blocks, train, weights
from support import cpu_fabric, run_python, write_script

SCRIPT = """
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from {package} import Fabric

folder, devices, precision = sys.argv[1:]
fabric = Fabric(accelerator="cpu", devices=devices, precision=precision)
fabric.launch()
fabric.seed_everything(7)
# Lightning pads uneven shards, and gives all ranks the same dropout masks.
dataset = TensorDataset(torch.randn(30, 8), torch.randint(3, (30,)))
dropout = nn.Dropout(0.5 if devices == "1" else 0.0)
with fabric.init_module():
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), dropout, nn.Linear(16, 3))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
loader, held_out = fabric.setup_dataloaders(DataLoader(dataset, 6, shuffle=True), DataLoader(dataset, 8))
for epoch in range(3):
    model.train()
    for step, (x, y) in enumerate(loader):
        with fabric.no_backward_sync(model, enabled=step == 0):
            fabric.backward(nn.functional.cross_entropy(model(x), y))
        if step > 0:
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
    scheduler.step()
    model.eval()
    with torch.no_grad():
        score = fabric.all_reduce(sum(model(x).sum() for x, _ in held_out))
state = dict(model=model, optimizer=optimizer, score=score)
fabric.save(f"{{folder}}/{package}-{{devices}}.pt", state)
"""


def run_here(script, *arguments):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with mock.patch.object(sys, "argv", [str(part) for part in (script, *arguments)]):
            runpy.run_path(str(script))
    finally:
        torch.set_num_threads(threads)


def run_lightning(fabric, folder):
    """On ranks that exist already, so that Lightning opens no port and starts no MPI."""
    os.environ.update(TORCHELASTIC_RUN_ID="test", LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
    script = write_script(folder, SCRIPT.format(package="lightning.fabric"), f"rank_{fabric.global_rank}.py")
    run_here(script, folder, "2", "bf16-mixed")
    run_here(script, folder / str(fabric.global_rank), "1", "32-true")

    from lightning.fabric import Fabric
    from lightning.fabric.strategies import ModelParallelStrategy

    theirs = Fabric(accelerator="cpu", devices=2, strategy=ModelParallelStrategy(split_blocks, 1, 2))
    theirs.launch()
    model = theirs.setup(make_net())
    optimizer = theirs.setup_optimizers(adam(model))
    theirs.backward(torch.nn.functional.mse_loss(model(my_batch(theirs, 0)[0]), my_batch(theirs, 0)[1]))
    optimizer.step()
    theirs.save(folder / "sharded", {"model": model, "optimizer": optimizer, "step": 1})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    cpu_fabric().launch(run_lightning, folder)
    return folder


pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_same_script_ends_with_the_same_bits(folder):
    script = write_script(folder, SCRIPT.format(package="fabricore"))
    run_python(script, folder, 2, "bf16-mixed", env={**os.environ, "OMP_NUM_THREADS": "1"})
    run_here(script, folder, "1", "32-true")
    for devices, place in ((1, folder / "0"), (2, folder)):
        ours = torch.load(folder / f"fabricore-{devices}.pt")
        theirs = cpu_fabric(1, "auto").load(place / f"lightning.fabric-{devices}.pt")
        assert_same_bits(ours["model"], theirs["model"])
        assert_same_bits(ours["optimizer"]["state"], theirs["optimizer"]["state"])
        assert ours["score"] == theirs["score"]


@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (3, "fsdp")])
def test_a_sharded_checkpoint_of_lightning_resumes(folder, devices, strategy):
    def resume(fabric):
        model, optimizer = set_up(fabric, seed=1)
        assert fabric.load(folder / "sharded", {"model": model, "optimizer": optimizer}) == {"step": 1}
        train(fabric, model, optimizer, [1])
        return weights(model)

    torch.testing.assert_close(cpu_fabric(devices, strategy).launch(resume), weights(reference(2)[1]))


def test_a_line_that_discards_a_reduction_gets_it_in_place():
    def run(fabric):
        rank = fabric.global_rank
        compiled = torch.compile(lambda x: fabric.all_reduce(x + 1) + 1, backend="eager")
        assert compiled(torch.ones(1)) == 3
        for _ in range(2):
            x, weight, count = (
                torch.tensor([rank + 0.0]),
                torch.tensor(rank + 0.0, requires_grad=True),
                torch.tensor(rank),
            )
            fabric.all_reduce(x).add_(1)
            _ = fabric.all_reduce(x)
            assert fabric.all_reduce(x) and x == rank
            fabric.all_reduce(x)
            nested = dict([("weight", weight), ("rest", [count, count.numpy() * [2]])][:: 1 - 2 * rank])
            fabric.all_reduce(*[nested], reduce_op="sum") if fabric.world_size else None
            assert (x, weight, count, nested["rest"][1]) == (0.5, 1, 1, 2)
        with pytest.raises(TypeError, match=r"does not fit .*int64"):
            fabric.all_reduce(torch.tensor(rank))

    cpu_fabric().launch(run)


def test_a_single_device_strategy_uses_its_device():
    for strategy in (SingleDeviceStrategy("meta"), SingleDeviceStrategy(device=torch.device("meta"), precision=None)):
        fabric = Fabric(accelerator="cpu", strategy=strategy)
        model = fabric.launch(lambda fabric: fabric.setup(torch.nn.Linear(1, 1)))
        assert fabric.device.type == model.weight.device.type == fabric.to_device(torch.ones(1)).device.type == "meta"
    for first in ("cpu:0", None):
        assert cpu_fabric(1, SingleDeviceStrategy(first, 30)).device == torch.device("cpu")
    for device, devices, error in (
        ("gloo", 1, "names no device"),
        ("cuda:99", 1, "no device cuda:99"),
        ("cpu", 2, "ddp"),
    ):
        with pytest.raises(ValueError, match=error):
            cpu_fabric(devices, SingleDeviceStrategy(device))
    with pytest.raises(TypeError, match="`precision` to `Fabric`"):
        SingleDeviceStrategy("cpu", precision="bf16-true")


def test_the_needless_arguments_of_fsdp_change_nothing():
    needless = {"limit_all_gathers": True, "use_orig_params": False, "sync_module_states": True, "device_id": 0}
    unset = {"param_init_fn": None, "ignored_modules": None, "precision": None}
    assert vars(FSDPStrategy(**needless, **unset, forward_prefetch=True, backward_prefetch=None)) == vars(
        FSDPStrategy()
    )
