import pytest
import torch
from torch.testing import assert_close

from fabricore.ops import class_reduce, reduce


def test_reduce():
    x = torch.tensor([[1, 2], [3, 5]])
    assert reduce(x, "elementwise_mean").item() == reduce(x.double(), "elementwise_mean").item() == 2.75
    assert reduce(x, "sum").item() == 11
    assert reduce(x, "none") is x and reduce(x, None) is x


def test_class_reduce():
    num, denom, weights = torch.tensor([1, 0, 3]), torch.tensor([2, 0, 4]), torch.tensor([1, 1, 2])
    expected = {"micro": 4 / 6, "macro": 1.25 / 3, "weighted": 0.5, "none": [0.5, 0, 0.75], None: [0.5, 0, 0.75]}
    for reduction, value in expected.items():
        assert_close(class_reduce(num, denom, weights, reduction), torch.tensor(value))
        assert not class_reduce(0 * num, 0 * denom, 0 * weights, reduction).any()
    assert_close(class_reduce(num, denom, weights), torch.tensor(expected["none"]))


def test_zero_over_zero_has_a_zero_gradient_and_other_nans_stay():
    num, denom = torch.tensor([1.0, 0], requires_grad=True), torch.tensor([2.0, 0], requires_grad=True)
    class_reduce(num, denom, torch.ones(2), "macro").backward()
    assert (num.grad.tolist(), denom.grad.tolist()) == ([0.25, 0], [-0.125, 0])
    assert class_reduce(torch.tensor([torch.nan]), torch.ones(1), torch.ones(1)).isnan().all()


def test_unknown_choices_list_the_known():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="'elementwise_mean', 'sum', 'none', None"):
        reduce(x, "mean")
    with pytest.raises(ValueError, match="'micro', 'macro', 'weighted', 'none', None"):
        class_reduce(x, x, x, "samples")


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.float64])
def test_agrees_with_torchmetrics(dtype):
    from torchmetrics.utilities import distributed as theirs

    generator = torch.Generator().manual_seed(0)
    for _ in range(20):
        num, extra, weights = torch.randint(0, 3, (3, 6), generator=generator).to(dtype)
        for reduction in ("micro", "macro", "weighted", "none", None):
            arguments = num, num + extra, weights + 1, reduction
            assert_close(class_reduce(*arguments), theirs.class_reduce(*arguments))
        for reduction in ("elementwise_mean", "sum", "none", None):
            assert_close(reduce(num / 3, reduction), theirs.reduce(num / 3, reduction))
