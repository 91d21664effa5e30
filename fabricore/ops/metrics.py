"""The reductions that metrics end with. They do not communicate."""

from typing import Literal

import torch
from torch import Tensor


def reduce(x: Tensor, reduction: Literal["elementwise_mean", "sum", "none"] | None) -> Tensor:
    """The mean of all elements, their sum, or `x` itself. The mean of integers is a float."""
    _check_choice("reduction", reduction, ("elementwise_mean", "sum", "none", None))
    if reduction == "elementwise_mean":
        return x.mean() if x.is_floating_point() or x.is_complex() else x.sum() / x.numel()
    return x.sum() if reduction == "sum" else x


def class_reduce(
    num: Tensor,
    denom: Tensor,
    weights: Tensor,
    class_reduction: Literal["micro", "macro", "weighted", "none"] | None = "none",
) -> Tensor:
    """Combine the ratios `num / denom` of each class. 0/0 counts as 0.

    `"micro"` is the ratio of the sums, `"macro"` the mean of the ratios, `"weighted"` their mean under `weights`, and
    `"none"` or `None` the ratios themselves.
    """
    _check_choice("class_reduction", class_reduction, ("micro", "macro", "weighted", "none", None))
    if class_reduction == "micro":
        return _ratio(num.sum(), denom.sum())
    ratios = _ratio(num, denom)
    if class_reduction == "weighted":
        weights = weights.to(torch.promote_types(ratios.dtype, torch.float32))
        return (ratios * _ratio(weights, weights.sum())).sum()
    return ratios.mean() if class_reduction == "macro" else ratios


def _ratio(num: Tensor, denom: Tensor) -> Tensor:
    undefined = (num == 0) & (denom == 0)
    # Hiding the NaN only after the division would leave it in the gradient.
    return (num / (denom + undefined)).masked_fill(undefined, 0)


def _check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Use one of: {', '.join(map(repr, choices))}.")
