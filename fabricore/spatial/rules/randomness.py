"""Random functions.

Each strip needs its own numbers, while the ranks' generators must stay in step for the layers that every rank
repeats, such as dropout in a linear head. So each call draws one number from the shared generator, as a seed.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fabricore._utils.rng import fork_rng, seed_device
from fabricore._utils.tree import find_leaves
from fabricore.serialization.buffers import CPU
from fabricore.spatial import view_guard
from fabricore.spatial.shard_spec import on_strip
from fabricore.spatial.tensor import Function, SpatialTensor, name_of, named, rule, wrap


@contextlib.contextmanager
def _seeded_by_rank(device: torch.device, rank: int) -> Iterator[None]:
    seed = int(torch.randint(2**62, (), device=CPU)) + rank
    with fork_rng([device]):
        seed_device(device, seed)
        yield


@rule(
    *named("dropout dropout_ alpha_dropout alpha_dropout_ rrelu rrelu_ bernoulli poisson"),
    *named("rand_like randn_like randint_like bernoulli_ uniform_ normal_ exponential_ random_"),
)
def draw(func: Function, input: SpatialTensor, *args: Any, **kwargs: Any) -> Any:
    if find_leaves((args, kwargs), Tensor) or kwargs.get("generator") is not None:
        return NotImplemented
    strip, strips = input.to_local(), input._spec
    if "dropout" in name_of(func) and (kwargs.get("training") is False or kwargs.get("p") == 0):
        return input
    is_in_place = name_of(func).endswith("_") or kwargs.get("inplace")
    if is_in_place:
        view_guard.check_no_live_copy(input)
    with _seeded_by_rank(strip.device, strips.communicator.global_rank):
        result = on_strip(strip, strips.dim, lambda part: func(part, *args, **kwargs))
    if is_in_place and result is not strip:
        strip.copy_(result)
    return input if is_in_place or result is strip else wrap(result, strips)


@rule(*named("dropout1d dropout2d dropout3d", [functional]))
def drop_channels(func: Function, input: SpatialTensor, *, p: float, training: bool, inplace: bool) -> Any:
    """A channel is dropped from the whole image, so one rank's mask is used by all."""
    is_unbatched = name_of(func) != "dropout2d" and input.ndim == int(name_of(func)[-2]) + 1
    kept = 1 if is_unbatched else 2
    if input.split_dim < kept:
        return NotImplemented
    mask = func(input.new_ones(*input.shape[:kept], *[1] * (input.ndim - kept)), p, training)
    if not training:
        return input
    input.collective.broadcast(mask)
    return input.mul_(mask) if inplace else input * mask
