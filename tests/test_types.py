"""What `mypy --strict` finds in a user's script."""

import re

import pytest

from support import ROOT, run_python

SCRIPT = """
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fabricore import Fabric
from fabricore.types import FabricDataLoader, LastingRanks, PrecisionName, Step


class Net(nn.Linear):
    def loss(self, x: Tensor) -> Tensor:
        return x.mean()


def log(step: Step, loader: FabricDataLoader) -> float:
    return step.loss.item() + step.index + loader.epoch


def train(fabric: Fabric, epochs: int, rate: float = 0.1) -> Net:
    model, loader = Net(2, 1), DataLoader(TensorDataset(torch.ones(4, 2)))
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), rate))
    loader = fabric.setup_dataloaders(loader)
    first, second = fabric.setup_dataloaders(loader, loader)
    for step in fabric.steps(first, 2):
        for (x,) in step:
            fabric.backward(model.loss(x), weight=2)
        optimizer.step()
        log(step, second)
    total: Tensor = fabric.all_reduce({"a": 1.0}, reduce_op="sum")["a"] + fabric.gather_for_metrics(torch.ones(2))
    fabric.all_reduce(total, reduce_op=torch.distributed.ReduceOp.MAX)
    optimizer.stepp()  # wrong
    model.loss("x")  # wrong
    fabric.setup_module(model).loss()  # wrong
    fabric.setup_dataloaders(loader, loader).epoch  # wrong
    fabric.setup_dataloaders(loader).epoch = "1"  # wrong
    fabric.all_reduce(total).itm()  # wrong
    fabric.all_reduce(total, reduce_op="average")  # wrong
    words: list[str] = fabric.gather_for_metrics(total)  # wrong
    return model


def length(fabric: Fabric, text: str) -> int:
    return len(text)


precision: PrecisionName = "bf16-mixed"
fabric = Fabric(precision=precision)
trained: Net = fabric.launch(train, 3, rate=0.5)
ranks: LastingRanks[Fabric] = fabric.start()
lengths: list[int] = [*ranks.map(length, ["a"]), ranks.run(length, "b")]
Fabric(precision="bf16-mix")  # wrong
fabric.launch(train, "3")  # wrong
fabric.launch_all(train, 3, lr=0.5)  # wrong
ranks.run(length)  # wrong
ranks.map(length, [1])  # wrong
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_planted_mistakes_are_found_and_nothing_else(tmp_path):
    pytest.importorskip("mypy")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    arguments = ("-m", "mypy", "--strict", "--follow-imports=silent", script)
    report = run_python(*arguments, cwd=ROOT, check=False, timeout=580).stdout
    found = {int(number) for number in re.findall(r"script\.py:(\d+): error", report)}
    assert found == {number for number, line in enumerate(SCRIPT.split("\n"), 1) if line.endswith("# wrong")}, report
