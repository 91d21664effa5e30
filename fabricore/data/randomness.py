"""Making what a sampler or a stream draws from the global generators repeatable, without changing what it draws."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from fabricore._utils.rng import RngState, fork_rng

T = TypeVar("T")

PROBED_CALLS = 4  # Reading all three generators costs more than a small batch, so unused ones are soon left out.


class GlobalGenerator(NamedTuple):
    """Its states can be compared with `==`, and `weights_only=True` loads them."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    seed: Callable[[int], object]


def _numpy_state() -> Any:
    state: Any = np.random.get_state(legacy=False)
    words = {name: part.tolist() if isinstance(part, np.ndarray) else part for name, part in state["state"].items()}
    return {**state, "state": words}


GENERATORS = {
    "python": GlobalGenerator(random.getstate, random.setstate, random.seed),
    # The same keys as in `seed_cpu`.
    "numpy": GlobalGenerator(_numpy_state, np.random.set_state, lambda s: np.random.seed([s >> 32, s & 0xFFFFFFFF, 1])),
    "torch": GlobalGenerator(
        lambda: torch.get_rng_state().numpy().tobytes(),
        lambda state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        torch.default_generator.manual_seed,
    ),
}


def get_states(names: Iterable[str] = GENERATORS) -> dict[str, Any]:
    return {name: GENERATORS[name].get() for name in names}


def set_states(states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        GENERATORS[name].set(state)


class RecordedDraws:
    """Runs one epoch's calls of a sampler or stream, so that a resumed run can give them the same random numbers.

    The calls draw from the global generators as in plain torch, and the state before the first draw is recorded. That
    is enough until other code, such as dropout, draws from the same generator between two calls. From then on each
    call gets that generator seeded by `seed_of(the call's number)`, and leaves no trace in it.

    With `always_seeded` that holds from the start, which gives several ranks the same numbers.
    """

    def __init__(
        self, seed_of: Callable[[int], int], always_seeded: bool = False, candidates: Iterable[str] = GENERATORS
    ) -> None:
        self._seed_of, self._candidates = seed_of, tuple(candidates)
        self._calls = 0
        # By generator: the first call that drew from it, and the state before that call.
        self._first_draws: dict[str, tuple[int, Any]] = {}
        # By generator: the call from which on it is seeded.
        self._seeded_from = dict.fromkeys(self._candidates, 0) if always_seeded else {}
        # The states in which the last call left the generators that are drawn from and not seeded.
        self._after: dict[str, Any] = {}
        # How many calls the saved run had made.
        self._saved_calls: int | None = None
        self._unwatched_from = PROBED_CALLS
        # Generators that a resumed run did not restore. The calls go on with their own copy of those.
        self._private: set[str] = set()
        # Generators that are known to be drawn from late, if at all.
        self.always_probed: tuple[str, ...] = ()
        # Whether a repeated call drew numbers that were not recorded.
        self.missed_draws = False

    def call(self, function: Callable[[], T]) -> T:
        number = self._calls
        self._calls += 1
        if self._saved_calls is not None and number < self._saved_calls:
            return self._repeat(number, function)
        watched = self._candidates if number < PROBED_CALLS else (*self._after, *self._seeded_from, *self.always_probed)
        if not watched:
            return function()
        before = get_states(watched)
        for name in self._used_by_others(before):
            if number == self._saved_calls:
                self._private.add(name)
            else:
                self._seeded_from[name] = number
                del self._after[name]
        set_states({name: self._after[name] for name in self._private})
        self._seed(number)
        try:
            return function()
        finally:
            for name, state in before.items():
                if name not in self._seeded_from:
                    after = GENERATORS[name].get()
                    if name in self._after or after != state:
                        self._first_draws.setdefault(name, (number, state))
                        self._after[name] = after
                if name in self._seeded_from or name in self._private:
                    GENERATORS[name].set(state)

    def pass_over(self) -> bool:
        """Whether the next call needs no watching. If so it is counted, and the caller makes it directly."""
        if self._calls < self._unwatched_from or self._after or self._seeded_from or self.always_probed:
            return False
        self._calls += 1
        return True

    def _used_by_others(self, states: Mapping[str, Any]) -> list[str]:
        return [name for name, state in self._after.items() if name not in self._private and states[name] != state]

    def _seed(self, number: int) -> list[str]:
        names = [name for name, first in self._seeded_from.items() if first <= number]
        seed = self._seed_of(number) if names else 0
        for name in names:
            GENERATORS[name].seed(seed)
        return names

    def _repeat(self, number: int, function: Callable[[], T]) -> T:
        """A call that the saved run had made, whose draws the restored global generators already include."""
        self._after |= {name: state for name, (first, state) in self._first_draws.items() if first == number}
        outer = get_states(self._candidates)
        set_states(self._after)
        seeded = self._seed(number)
        try:
            return function()
        finally:
            after = get_states(name for name in self._candidates if name not in seeded)
            self.missed_draws |= any(state != outer[name] for name, state in after.items() if name not in self._after)
            is_last = self._calls == self._saved_calls
            self._after = {
                name: after[name]
                for name in self._after
                if name in after and not (is_last and name in self._seeded_from)
            }
            set_states(outer)

    def state_dict(self) -> dict[str, Any]:
        calls, seeded_from = max(self._calls, self._saved_calls or 0), dict(self._seeded_from)
        if self._saved_calls is None or self._calls > self._saved_calls:
            # The next call would find this too, but a resumed run cannot tell it from generators that are not restored.
            seeded_from |= dict.fromkeys(self._used_by_others(get_states(self._after)), calls)
        after = {name: state for name, state in self._after.items() if name not in seeded_from}
        return {"calls": calls, "first_draws": dict(self._first_draws), "seeded_from": seeded_from, "after": after}

    def load_state_dict(self, state: Mapping[str, Any], from_start: bool) -> None:
        """The next call is the epoch's first if `from_start`, and otherwise the one after the saved ones."""
        self._first_draws = {name: draw for name, draw in state["first_draws"].items() if name in self._candidates}
        self._seeded_from = {name: call for name, call in state["seeded_from"].items() if name in self._candidates}
        self._saved_calls = state["calls"]
        self._unwatched_from = max(PROBED_CALLS, state["calls"] + 1)
        if not from_start:
            self._calls, self._after = state["calls"], dict(state["after"])


def draws_of_version_1(calls: int, start: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The `state_dict` of a run that seeded every call, apart from the first if that began with the state `start`."""
    first_draws = {}
    if start is not None:
        with fork_rng():
            RngState.from_dict(start).restore()
            first_draws = {name: (0, state) for name, state in get_states().items()}
    seeded_from = dict.fromkeys(GENERATORS, 0 if start is None else 1)
    return {"calls": calls, "first_draws": first_draws, "seeded_from": seeded_from, "after": {}}
