"""`fabricore compare` on programs that are known to be right or wrong."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fabricore.cli import main
from fabricore.errors import UsageError
from fabricore.loggers import CSVLogger
from fabricore.strategies import ModelParallelStrategy
from fabricore.testing import assert_same_as_one_process
from recipes import batch, set_up, split_blocks
from support import cpu_fabric, needs_torch

CORPUS = Path(__file__).with_name("corpus")
LIBRARIES = ("accelerate", "fabricore", "lightning", "trainer")
LOSS = "outputs agree, so the loss is the cause"

RIGHT = [
    "",
    "no seed, dropout, clipping",
    "attention, dropout",
    "augmentation, workers",
    "noise, seed by rank",
    "numpy noise, seed by rank",
    "accumulation, schedule",
    "global accumulation, noise, seed by rank, schedule",
    "global batch, schedule",
    "mixed, clipping",
    "two optimizers",
    "stream, workers",
    "short epochs, schedule, evaluation",
    "text, global count",
    "text, global count, masking, workers",
    "contrastive, gather, differentiable",
    "own part",
    "fsdp, dropout",
    "accelerate",
    "accelerate, stream",
    "lightning",
    "trainer, uneven",
    "fabricore, fsdp",
    "fabricore, stream, uneven, weight",
    "fabricore, steps, uneven, weight, fsdp",
]
WRONG = {
    "text": LOSS,
    "class weights": LOSS,
    "contrastive": LOSS,
    "dice": LOSS,
    "advantages": LOSS,
    "batchnorm": "BatchNorm `norm` is the first layer whose output differs",
    "centring": "input of Dropout `drop` is the first that differs",
    "sum": r"0\.5 times",
    "divided": r"0\.5 times",
    "multiplied": "2 times",
    "summed again": "2 times",
    "text, global count, no factor": r"0\.5 times",
    "contrastive, gather": r"0\.5 times.*all_gather",
    "noise": r"same random numbers, from `randn_like` at with_torchrun\.py:\d+",
    "numpy noise": "same random numbers, from `normal`",
    "no sampler": "same samples",
    "no sampler, shuffle, seed by rank, augmentation": "same samples",
    "whole stream": "same samples",
    "scaled rate": "learning rate differs. It is 0.02 on the ranks, and 0.01 in one process",
    "rate by rank": "learning rate differs between ranks",
    "schedule by rank": "Step 2.*learning rate differs",
    "plain module": "gradient of `stem.weight` differs between ranks",
    "no wrapper, no seed": "weight `stem.weight` differs between ranks",
    "outside": "gradient of `parameter 6` differs between ranks",
    "fsdp, text": LOSS,
    "accelerate, unprepared": "same samples",
    "accelerate, late schedule": "learning rate differs",
    "lightning, batchnorm": "BatchNorm `1` is the first",
    "trainer, uneven, own loss": "loss is the cause",
    "fabricore, uneven": LOSS,
    "fabricore, sum": r"0\.5 times",
}
UNCLEAR = {"no loader": "does not come from a `DataLoader`", "clock": "does not repeat itself"}
QUICK = ("text, global count, masking, workers", "fabricore, fsdp", "text", "noise", "sum", "no loader")


@pytest.fixture
def compare(capsys, tmp_path, monkeypatch):
    def run(habits, *flags):
        words = [word for word in habits.split(", ") if word]
        script = "with_libraries.py" if words and words[0] in LIBRARIES else "with_torchrun.py"
        code = main(["compare", *flags, str(CORPUS / script), *words])
        assert not list(tmp_path.iterdir())
        return code, " ".join(capsys.readouterr().out.split())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return run


def marked(habits):
    marks = [] if habits in QUICK else [pytest.mark.slow]
    if "fsdp" in habits:
        marks.append(needs_torch("2.9", "FSDP is not supported"))
    return pytest.param(habits, marks=marks)


@pytest.mark.parametrize("habits", [marked(habits) for habits in (*RIGHT, *WRONG, *UNCLEAR)])
def test_the_verdict_names_the_cause(compare, habits):
    code, report = compare(habits)
    assert code == (1 if habits in WRONG else 3 if habits in UNCLEAR else 0), report
    assert re.search({**WRONG, **UNCLEAR}.get(habits, "2 ranks agree with one process"), report, re.DOTALL), report


@pytest.mark.slow
def test_a_difference_that_is_meant_does_not_hide_the_next(compare):
    habits, flags = "batchnorm, scaled rate, sum, noise", ["--devices", "3"]
    for name in ("draws", "settings", "batchnorm", "scale"):
        code, report = compare(habits, *flags)
        assert code == 1 and f"--allow {name}" in report
        flags += ["--allow", name]
    assert compare(habits, *flags)[0] == 0


def train(fabric, path, reduction):
    model, optimizer = set_up(fabric)
    for x, y in fabric.setup_dataloaders(DataLoader(TensorDataset(*batch(0)), 2, shuffle=True)):
        optimizer.zero_grad()
        fabric.backward(loss := nn.functional.mse_loss(model(x), y, reduction=reduction))
        optimizer.step()
        fabric.log("loss", fabric.gather_for_metrics(y).mean() + loss), fabric.logger.log_hyperparams({"a": 1})
        fabric.checkpoints(path).save({"model": model}, 1)


@pytest.mark.parametrize("strategy", ["ddp", ModelParallelStrategy(split_blocks)], ids=["ddp", "tensor parallel"])
def test_a_function(strategy, tmp_path):
    fabric, backward = cpu_fabric(2, strategy, loggers=CSVLogger(tmp_path)), torch.autograd.backward
    assert_same_as_one_process(fabric, train, tmp_path / "run", reduction="mean", steps=2)
    if strategy == "ddp":
        with pytest.raises(AssertionError, match=r"(?s)Step 1 of Adam.*0\.5 times"):
            assert_same_as_one_process(fabric, train, tmp_path / "run", "sum")
    assert not list(tmp_path.iterdir()) and torch.autograd.backward is backward


def test_what_is_not_compared_does_not_pass():
    with pytest.raises(UsageError, match="takes no step"):
        assert_same_as_one_process(cpu_fabric(), lambda fabric: None)
    with pytest.raises(UsageError, match=r"(?s)fails on 2 ranks.*ZeroDivisionError"):
        assert_same_as_one_process(cpu_fabric(), lambda fabric: 1 / 0)
    with pytest.raises(UsageError, match="at least 2 ranks"):
        assert_same_as_one_process(cpu_fabric(1), train)
    with pytest.raises(ValueError, match="batchnorm, samples"):
        assert_same_as_one_process(cpu_fabric(), train, allow=["norm"])
