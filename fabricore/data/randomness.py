"""Making what samplers and datasets draw from the global generators repeatable.

An order is read in numbered calls. Each class here runs those calls so that a resumed run can make them again with the
same random numbers.
"""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from fabricore._utils.rng import GENERATOR_TYPES, derive_seed, generator_state, seed_cpu, set_generator_state

T = TypeVar("T")

_np_random: Any = np.random  # Its type stubs lack the functions that swap the bit generator.
_PROBED_CALLS = 4  # Reading all three generators costs more than a small batch, so unused ones are soon left out.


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


def seed_generators(seed: int, names: Iterable[str] = GENERATORS) -> None:
    for name in names:
        GENERATORS[name].seed(seed)


def changed_since(states: Mapping[str, Any]) -> dict[str, Any]:
    """The present states of those generators that have left `states`."""
    return {name: state for name, state in get_states(states).items() if state != states[name]}


class OwnGenerators:
    """The generators among some attributes, such as those of a sampler."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self._generators = {
            name: value
            for name, value in attributes.items()
            if isinstance(value, GENERATOR_TYPES)
            and not isinstance(value, random.SystemRandom)
            and value is not torch.default_generator
        }

    def get(self) -> dict[str, Any]:
        return {name: generator_state(generator) for name, generator in self._generators.items()}

    def set(self, states: Mapping[str, Any]) -> None:
        for name in self._generators.keys() & states.keys():
            set_generator_state(self._generators[name], states[name])


def seed_quickly(seed: int) -> None:
    """Like `seed_cpu`, for seeds that count up. NumPy takes a single word five times as fast."""
    random.seed(seed)
    # With torch's word it would draw torch's numbers.
    np.random.seed(~seed & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


class Isolation:
    """Lends the global generators to code that must get its own numbers, and leave no trace in them."""

    def __init__(self, seed_all: Callable[[int], None] = seed_cpu) -> None:
        self._seed_all = seed_all
        # NumPy's state takes ten times as long to read and write as to seed, so its bit generator is swapped.
        self._bits = np.random.MT19937(0)
        self._outer: tuple[Any, Any, Any] | None = None

    def seed(self, seed: int) -> None:
        """Begin the loan, or go on with it from a new seed."""
        if self._outer is None:
            self._outer = random.getstate(), _np_random.get_bit_generator(), torch.default_generator.get_state()
            _np_random.set_bit_generator(self._bits)
        self._seed_all(seed)

    def end(self) -> None:
        if self._outer is not None:
            (python, bits, cpu), self._outer = self._outer, None
            random.setstate(python)
            _np_random.set_bit_generator(bits)
            torch.default_generator.set_state(cpu)

    def call(self, seed: int, function: Callable[..., T], *args: Any) -> T:
        self.seed(seed)
        try:
            return function(*args)
        finally:
            self.end()


class Draws:
    """Leaves the generators alone."""

    calls = 0

    def call(self, function: Callable[[], T]) -> T:
        self.calls += 1
        return function()

    def mark(self) -> dict[str, Any]:
        """What `seek` needs to make the next call again, apart from `state_dict`."""
        return {}

    def seek(self, calls: int, mark: Mapping[str, Any]) -> None:
        self.calls = calls

    def state_dict(self) -> dict[str, Any] | None:
        return None


class SeededDraws(Draws):
    """Gives each call a seed of its own, so ranks with the same `seed` get the same numbers."""

    def __init__(self, seed: int | None) -> None:
        self._seed, self._isolation = seed, Isolation()

    def call(self, function: Callable[[], T]) -> T:
        self.calls += 1
        return self._isolation.call(derive_seed(self._seed, self.calls - 1), function)


class WorkerDraws(Draws):
    """In a worker no other code draws. The generators in `seeded` get a seed for each call, and the others run on."""

    def __init__(self, seed: int | None, seeded: Iterable[str]) -> None:
        self._seed, self._seeded = seed, tuple(seeded)
        self._start = get_states(name for name in GENERATORS if name not in self._seeded)
        self._drawn: set[str] = set()

    def call(self, function: Callable[[], T]) -> T:
        if self._seeded:
            seed_generators(derive_seed(self._seed, self.calls), self._seeded)
        return super().call(function)

    def mark(self) -> dict[str, Any]:
        if self.calls == 0:
            return self._start
        # Generators that were not drawn from early on are looked at less and less often.
        if self.calls <= _PROBED_CALLS or self.calls.bit_count() == 1:
            self._drawn.update(changed_since(self._start))
        return get_states(self._drawn)

    def seek(self, calls: int, mark: Mapping[str, Any]) -> None:
        self.calls = calls
        if calls == 0:
            self._start = {name: mark.get(name, state) for name, state in self._start.items()}
        else:
            self._drawn.update(mark.keys() & self._start.keys())
        set_states({**self._start, **mark})


class RecordedDraws(Draws):
    """Lets the calls draw from the global generators as in plain torch, and records the state before the first draw.

    That is enough until other code, such as dropout, draws from the same generator between two calls. From then on each
    call gets that generator seeded by its number, and leaves no trace in it.

    Args:
        seed: The base of those seeds.
        candidates: The generators that the calls may draw from.
        saved: The `state_dict` of the run that this one resumes.
        is_shared: Whether several ranks resume from `saved`, and must all get the same numbers.
    """

    def __init__(
        self,
        seed: int | None,
        candidates: Iterable[str] = GENERATORS,
        saved: Mapping[str, Any] | None = None,
        is_shared: bool = False,
    ) -> None:
        self._base, self._candidates, self._is_shared = seed, tuple(candidates), is_shared
        # By generator: the first call that drew from it, and the state before that call.
        self._first_draws: dict[str, tuple[int, Any]] = {}
        # By generator: the call from which on it is seeded.
        self._seeded_from: dict[str, int] = {}
        # The states in which the last call left the generators that are drawn from and not seeded.
        self._after: dict[str, Any] = {}
        # Generators that a resumed run did not restore. The calls go on with their own copy of those.
        self._private: set[str] = set()
        # Generators that are known to be drawn from late, if at all.
        self.always_probed: tuple[str, ...] = ()
        self._saved_calls = -1
        if saved is not None:
            self._saved_calls = saved["calls"]
            self._first_draws = {name: draw for name, draw in saved["first_draws"].items() if name in self._candidates}
            self._seeded_from = {name: call for name, call in saved["seeded_from"].items() if name in self._candidates}

    def call(self, function: Callable[[], T]) -> T:
        number = self.calls
        self.calls += 1
        if number < self._saved_calls:
            return self._repeat(number, function)
        if self._is_shared:
            self._private.update(self._after)
            self._seeded_from = {
                name: number for name in self._candidates if name not in self._after
            } | self._seeded_from
        if number >= _PROBED_CALLS and not (self._after or self._seeded_from or self.always_probed):
            return function()
        return self._watch(number, function)

    def _watch(self, number: int, function: Callable[[], T]) -> T:
        known = (*self._after, *self._seeded_from, *self.always_probed)
        before = get_states(self._candidates if number < _PROBED_CALLS else known)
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

    def _used_by_others(self, states: Mapping[str, Any]) -> list[str]:
        return [name for name, state in self._after.items() if name not in self._private and states[name] != state]

    def _seed(self, number: int) -> None:
        if names := [name for name, first in self._seeded_from.items() if first <= number]:
            seed_generators(derive_seed(self._base, number), names)

    def _repeat(self, number: int, function: Callable[[], T]) -> T:
        """A call that the saved run had made, whose draws the restored global generators already include."""
        self._after |= {name: state for name, (first, state) in self._first_draws.items() if first == number}
        outer = get_states({*self._after, *self._seeded_from})
        set_states(self._after)
        self._seed(number)
        try:
            return function()
        finally:
            self._after = get_states(name for name in self._after if self._seeded_from.get(name, np.inf) > self.calls)
            set_states(outer)

    def mark(self) -> dict[str, Any]:
        return dict(self._after)

    def seek(self, calls: int, mark: Mapping[str, Any]) -> None:
        self.calls, self._after = calls, {name: state for name, state in mark.items() if calls}

    def state_dict(self) -> dict[str, Any]:
        calls, seeded_from = max(self.calls, self._saved_calls), dict(self._seeded_from)
        if self.calls > self._saved_calls:
            # The next call would find this too, but a resumed run cannot tell it from generators that are not restored.
            seeded_from |= dict.fromkeys(self._used_by_others(get_states(self._after)), calls)
        return {"calls": calls, "first_draws": dict(self._first_draws), "seeded_from": seeded_from}
