"""The job's seed, and `fabric.rng`."""

import contextlib
import logging
import random
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch

from fabricore._utils.env import read_variable
from fabricore._utils.rng import RngState, derive_seed, seed_cpu
from fabricore._utils.stack import warn_once_for_job
from fabricore.training.per_rank import own_state, states_by_rank

_log = logging.getLogger("fabricore.training.randomness")
# The last seed of `seed_everything`. Not in the environment, which a launch must leave as it was.
_chosen_seed: int | None = None


def seed_everything(seed: int | None = None, workers: bool | None = None, verbose: bool = True) -> int:
    """Seed Python, NumPy and torch, and the order of shuffled loaders. Returns the seed.

    Args:
        seed: From 0 to 2**32 - 1. By default the last one, or else `PL_GLOBAL_SEED`, or else 0.
        workers: Has no effect, since the workers of a set-up loader are always seeded.
        verbose: Whether to log the seed, at the level INFO.
    """
    number = (chosen_seed() or 0) if seed is None else _read_seed(seed, "seed")
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)
    remember_seed(number)
    if verbose:
        _log.info("The seed is %d.", number)
    return number


def _read_seed(seed: Any, source: str) -> int:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 <= (number := int(seed)) < 2**32:
            return number
    raise ValueError(f"{source} must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")


def chosen_seed() -> int | None:
    if _chosen_seed is None and (text := read_variable("PL_GLOBAL_SEED")) is not None:
        return _read_seed(text, "PL_GLOBAL_SEED")
    return _chosen_seed


def remember_seed(seed: int | None) -> None:
    global _chosen_seed
    _chosen_seed = seed


class Rank(Protocol):
    """What this package needs to know of a strategy."""

    @property
    def global_rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def root_device(self) -> torch.device: ...


class RandomState:
    """`fabric.rng`: this rank's global generators of Python, NumPy and torch, that of its device included."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def state_dict(self) -> dict[str, Any]:
        state = RngState.capture([self._rank.root_device]).to_dict()
        return own_state(self._rank.global_rank, self._rank.world_size, state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        by_rank = states_by_rank(state_dict, "fabric.rng")
        rank, device = self._rank.global_rank, self._rank.root_device
        if state_dict["world_size"] != self._rank.world_size:
            warn_once_for_job(
                rank,
                f"The random state was saved with a world size of {state_dict['world_size']}, and now it is "
                f"{self._rank.world_size}. Training goes on, but the order of random numbers changes.",
            )
        if (state := by_rank.get(rank)) is None:
            # A new rank must not repeat the numbers of an old one.
            seed = derive_seed(by_rank[min(by_rank)]["torch"].tolist(), rank)
            torch.manual_seed(seed)
            seed_cpu(seed)
            return
        RngState.from_dict(state, device).restore()
