"""Pixel losses. A mean is over the whole image, not a mean of the strips' means."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fabricore.spatial import redistribute
from fabricore.spatial.rules.pointwise import pointwise
from fabricore.spatial.shard_spec import crop, never_empty
from fabricore.spatial.tensor import Function, SpatialTensor, name_of, named, rule, strip_of, wrap
from fabricore.transport.reduce import accumulator_of

_ELEMENTWISE = (
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div "
    "poisson_nll_loss soft_margin_loss hinge_embedding_loss"
)


def _uses_old_arguments(options: dict[str, Any]) -> bool:
    return options.get("size_average") is not None or options.get("reduce") is not None


@rule(*named(_ELEMENTWISE, [functional]), unary=False)
def elementwise(func: Function, input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any) -> Any:
    op = name_of(func)
    known = ("none", "sum", "mean", "batchmean") if op == "kl_div" else ("none", "sum", "mean")
    if reduction not in known or input.shape != target.shape or _uses_old_arguments(options):
        return NotImplemented
    weight = options.get("weight") if op in ("mse_loss", "l1_loss", "huber_loss") else None
    if weight is not None and weight.shape != input.shape:
        return NotImplemented
    losses = pointwise(func, input, target, reduction="none", **options)
    if losses is NotImplemented or reduction == "none":
        return losses
    total = losses.sum(dtype=accumulator_of(losses.dtype))
    if reduction == "mean":
        total = total / (losses.numel() if weight is None or op == "huber_loss" else weight.sum())
    return (total / len(input) if reduction == "batchmean" else total).to(losses.dtype)


@rule(functional.cross_entropy, functional.nll_loss, unary=False)
def over_classes(
    func: Function,
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    **options: Any,
) -> Any:
    if not isinstance(input, SpatialTensor) or isinstance(weight, SpatialTensor) or input.ndim < 2:
        return NotImplemented
    if input.split_dim == 1 or reduction not in ("none", "sum", "mean") or _uses_old_arguments(options):
        return NotImplemented
    op, strips = name_of(func), input._spec
    per_pixel = strips._replace(dim=max(strips.dim - 1, 0))
    has_probabilities = target.shape == input.shape
    theirs = strips if has_probabilities else per_pixel
    if not has_probabilities and target.shape != (input.shape[0], *input.shape[2:]):
        return NotImplemented
    if isinstance(target, SpatialTensor) and (target.split_dim, target.collective) != (theirs.dim, strips.collective):
        return NotImplemented

    labels = strip_of(op, target, theirs)
    (shared,) = redistribute.share(op, strips.communicator, weight)
    arguments = never_empty(input.to_local(), strips.dim), never_empty(labels, theirs.dim).contiguous()
    losses = func(*arguments, weight=shared, ignore_index=ignore_index, reduction="none", **options)
    losses = crop(losses, per_pixel.dim, 0, len(strips.own))
    if reduction == "none":
        return wrap(losses, per_pixel)

    wide = accumulator_of(losses.dtype)
    count = torch.tensor(losses.numel(), device=losses.device)
    if not has_probabilities:
        counted = labels != ignore_index
        count = counted.sum() if shared is None else (shared[labels.long() * counted] * counted).sum(dtype=wide)
    total, count = redistribute.add_up(op, strips.communicator, losses.sum(dtype=wide), count)
    return (total / count if reduction == "mean" else total).to(losses.dtype)
