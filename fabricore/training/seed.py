"""The job's seed, and `fabric.rng`."""

import contextlib
import logging
import random
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fabricore._utils.env import read_variable
from fabricore._utils.rng import RngState, derive_seed, seed_cpu, seed_device
from fabricore._utils.stack import warn_once_for_job
from fabricore.training.per_rank import own_state, states_by_rank

_log = logging.getLogger("fabricore.training.randomness")
# The last seed of `seed_everything`. Not in the environment, which a launch must leave as it was.
_chosen_seed: int | None = None
_CPU = torch.device("cpu")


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


class LoopRandomness:
    """Gives each data shard its own numbers from torch's generators inside loops over divided loaders.

    Each step gets a seed. When the last such loop ends, the generators go back to where they were before the first, so
    ranks that were alike then are alike again. There is one for the process, as there is one set of generators.
    """

    def __init__(self) -> None:
        self._loops: set[object] = set()
        # By device: the states from before the loops.
        self._outside: dict[torch.device, Tensor] = {}
        self._seed: int | None = None

    def outside(self) -> dict[torch.device, Tensor]:
        """Empty outside a loop, and if the user has seeded since its last step, which then stands."""
        return self._outside if self._loops and torch.initial_seed() == self._seed else {}

    def _outside_generator(self) -> torch.Generator:
        state = self.outside().get(_CPU)
        return torch.Generator().set_state(torch.get_rng_state() if state is None else state)

    def initial_seed(self) -> int:
        return self._outside_generator().initial_seed()

    def next_seed(self, *parts: object) -> int:
        """A seed for a loop that begins now. It draws nothing, since one rank may begin a loop alone."""
        return derive_seed(_draw(self._outside_generator()), *parts)

    def seed(self, loop: object, accelerator: torch.device | None, seed: int) -> None:
        """Begin a step of `loop`."""
        if loop not in self._loops:
            if not self.outside():
                self._outside = {_CPU: torch.get_rng_state(), **RngState.of_devices([accelerator or _CPU])}
            self._loops.add(loop)
        self._seed = seed
        torch.default_generator.manual_seed(seed)
        if accelerator is not None:
            seed_device(accelerator, seed)

    def leave(self, loop: object) -> None:
        if self._loops == {loop}:
            _set_states(self.outside())
        self._loops.discard(loop)

    def advance(self) -> None:
        """An epoch has ended, and the next must get other seeds."""
        if outside := self.outside():
            _draw(generator := self._outside_generator())
            outside[_CPU] = generator.get_state()
        else:
            _draw(torch.default_generator)

    def loaded(self, outside: dict[torch.device, Tensor]) -> None:
        """The generators have been given saved states. `outside` is what `outside()` was when those were saved."""
        if not self._loops:
            _set_states(outside)
        elif outside:
            self._outside, self._seed = outside, torch.initial_seed()
        else:
            self._outside = {_CPU: torch.get_rng_state(), **RngState.of_devices(self._outside)}


def _draw(generator: torch.Generator) -> int:
    return int(torch.empty((), dtype=torch.int64, device=_CPU).random_(generator=generator))


def _set_states(states: Mapping[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


loop_randomness = LoopRandomness()


class RandomState:
    """`fabric.rng`: this rank's global generators of Python, NumPy and torch, that of its device included."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def state_dict(self) -> dict[str, Any]:
        state = RngState.capture([self._rank.root_device]).to_dict()
        if outside := loop_randomness.outside():
            state["outside_loops"] = {device.type: each for device, each in outside.items()}
        return own_state(self._rank.global_rank, self._rank.world_size, state)

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Raise if `load_state_dict` would refuse this state."""
        states = states_by_rank(state_dict, "fabric.rng").values()
        if not states or not all(isinstance(state, Mapping) and "torch" in state for state in states):
            raise ValueError("This is not a saved state of fabric.rng. Load it under the key that it was saved with.")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.check_state_dict(state_dict)
        by_rank = states_by_rank(state_dict, "fabric.rng")
        rank, device = self._rank.global_rank, self._rank.root_device
        were_alike = _were_alike(by_rank)
        if state_dict["world_size"] != self._rank.world_size and not were_alike:
            warn_once_for_job(
                rank,
                f"The random state was saved with a world size of {state_dict['world_size']}, and now it is "
                f"{self._rank.world_size}. Training goes on, but the order of random numbers changes.",
            )
        first = by_rank[min(by_rank)]
        if rank not in by_rank and not were_alike:
            # A new rank must not repeat the numbers of an old one.
            seed = derive_seed(first["torch"].tolist(), rank)
            torch.manual_seed(seed)
            seed_cpu(seed)
            loop_randomness.loaded({})
            return
        state = by_rank.get(rank, first)
        RngState.from_dict(state, device).restore()
        outside = state.get("outside_loops", {})
        loop_randomness.loaded({each: outside[each.type].cpu() for each in (_CPU, device) if each.type in outside})


def _were_alike(by_rank: Mapping[int, Any]) -> bool:
    """Whether the saved ranks drew the same numbers outside loops. For a single one: whether this rank has its seed."""
    first, *others = (state.get("outside_loops", {}).get("cpu", state["torch"]).cpu() for state in by_rank.values())
    if others:
        return all(torch.equal(first, other) for other in others)
    return torch.Generator().set_state(first).initial_seed() == loop_randomness.initial_seed()
