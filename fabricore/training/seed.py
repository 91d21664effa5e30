"""Seeds, and the state of random generators as tensors and primitives."""

import contextlib
import hashlib
import logging
import random
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fabricore._utils.env import read_variable
from fabricore._utils.tree import map_leaves
from fabricore.training.notices import warn_once_for_job
from fabricore.training.per_rank import own_state, states_by_rank

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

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


def derive_seed(*parts: object) -> int:
    """A seed of 63 bits that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_cpu(seed: int) -> None:
    # The three are the same algorithm, so equal keys would give them equal numbers.
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def restoring_cpu() -> Iterator[None]:
    """What the block draws or seeds leaves no trace in the global generators."""
    python, numpy, tensor = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensor)


def state_of(generator: Any) -> Any:
    """`generator` is one of `GENERATOR_TYPES`, or the module `random` or `numpy.random`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if generator is random or isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return {"version": version, "words": torch.tensor(words, device="cpu"), "gauss": gauss}
    is_modern = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_modern else generator.get_state(legacy=False)
    return map_leaves(state, np.ndarray, lambda array: torch.from_numpy(array.copy()))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate((state["version"], tuple(state["words"].tolist()), state["gauss"]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = map_leaves(state, Tensor, lambda tensor: tensor.cpu().numpy())
    else:
        generator.set_state(map_leaves(state, Tensor, lambda tensor: tensor.cpu().numpy()))


_GLOBAL_GENERATORS = {"python": random, "numpy": np.random, "torch": torch.default_generator}


def cpu_state() -> dict[str, Any]:
    return {name: state_of(generator) for name, generator in _GLOBAL_GENERATORS.items()}


def set_cpu_state(state: Mapping[str, Any]) -> None:
    for name, generator in _GLOBAL_GENERATORS.items():
        set_state(generator, state[name])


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
        state, device = cpu_state(), self._rank.root_device
        if device.type != "cpu":
            state[device.type] = torch.get_device_module(device).get_rng_state(device)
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
        set_cpu_state(state)
        if device.type != "cpu" and device.type in state:
            torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)
