"""Testing your own distributed code: run `pytest test_metrics.py`. The plugin needs no import and no settings."""

import pytest
import torch

from fabricore.errors import DesyncError


def accuracy(fabric, predictions, labels):
    """The code under test."""
    totals = fabric.all_reduce({"correct": (predictions == labels).sum(), "count": len(labels)}, reduce_op="sum")
    return totals["correct"].item() / totals["count"].item()


@pytest.fixture
def seven_samples():
    return torch.tensor([0, 1, 1, 0, 1, 0, 0]), torch.tensor([1, 1, 1, 0, 1, 0, 0])


@pytest.mark.distributed(world_size=[1, 2, 3])
def test_accuracy_does_not_depend_on_the_world_size(fabric, seven_samples):
    predictions, labels = (tensor[fabric.global_rank :: fabric.world_size] for tensor in seven_samples)
    assert accuracy(fabric, predictions, labels) == 6 / 7


@pytest.mark.distributed(world_size=2)
def test_every_rank_must_take_part(fabric, seven_samples):
    with pytest.raises(DesyncError):
        accuracy(fabric, *seven_samples) if fabric.is_global_zero else fabric.barrier()
