"""Fixtures that use `fabric`. pytest resolves them as usual, but they are called on each rank.

In pytest's process the value of such a fixture is a `RankFixture`, which holds the function and its arguments.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

import pytest
from _pytest.fixtures import resolve_fixture_function

# A test's fixtures that run on the ranks, in pytest's order. The first is `fabric` itself.
RANK_FIXTURES = pytest.StashKey["list[RankFixture]"]()

_PLAIN = (bool, int, float, str, type(None))


class RankFixture:
    """Stands for a value that exists only on the ranks. Without a function, that is the `Fabric`."""

    def __init__(self, name: str, function: Any = None, arguments: dict[str, Any] | None = None) -> None:
        self._name, self._function, self._arguments = name, function, arguments or {}

    def __repr__(self) -> str:
        return f"<the ranks' {self._name}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(
            f"`{self._name}.{name}` was used outside the ranks. Make `{self._name}` an argument of the fixture that "
            "uses it, and that fixture will run on each rank."
        )


def defer(definition: "pytest.FixtureDef[Any]", request: Any) -> RankFixture | None:
    """Put off a fixture if one of its arguments exists only on the ranks."""
    arguments = {name: request.getfixturevalue(name) for name in definition.argnames}
    if not any(isinstance(value, RankFixture) for value in arguments.values()):
        return None
    function = resolve_fixture_function(definition, request)
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        pytest.fail(f"The fixture {definition.argname} uses `fabric`, so it cannot be async.", pytrace=False)
    fixture = RankFixture(definition.argname, _ByName(function), with_rank_requests(arguments))
    definition.cached_result = (fixture, definition.cache_key(request), None)
    request.node.stash[RANK_FIXTURES].append(fixture)
    return fixture


def copied_values(fixtures: list[RankFixture], arguments: dict[str, Any]) -> dict[str, Any]:
    """By name, the values from pytest's process that these fixtures or the test's `arguments` have."""
    groups = [*(fixture._arguments for fixture in fixtures), arguments]
    return {name: value for group in groups for name, value in group.items() if not isinstance(value, RankFixture)}


@contextlib.contextmanager
def pickled_as(value: Any, *reduction: Any) -> Iterator[None]:
    """A block in which this one object is pickled as `reduction`, wherever it is referred to."""
    vars(value)["__reduce_ex__"] = lambda protocol: reduction
    try:
        yield
    finally:
        del vars(value)["__reduce_ex__"]


class _ByName:
    """A fixture's function, which a rank takes from its own import of the module.

    pickle cannot do that, because the name belongs to pytest's wrapper. It would send a copy with globals of its own.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        function = getattr(self.function, "__func__", self.function)
        module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__qualname__", "")
        if module is None or module.__name__ == "__main__" or _unwrapped(module, name) is not function:
            return _ByName, (self.function,)
        return _find, (module, name, getattr(self.function, "__self__", None))


def _unwrapped(module: ModuleType, qualified_name: str) -> Any:
    found: Any = module
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return getattr(found, "__wrapped__", None)


def _find(module: ModuleType, qualified_name: str, instance: Any) -> _ByName:
    function = _unwrapped(module, qualified_name)
    return _ByName(function if instance is None else MethodType(function, instance))


class RankRequest:
    """The parts of pytest's `request` that make sense on a rank. A fork of pytest's process has all the others too."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._whole: pytest.FixtureRequest | None = request
        self._teardown: contextlib.ExitStack | None = None

    def __getstate__(self) -> dict[str, Any]:
        request: Any = self._whole
        options = {name: value for name, value in vars(request.config.option).items() if isinstance(value, _PLAIN)}
        names = {name: name for name in vars(request.config.option)} | _destinations(request.config)
        state = {name: getattr(request, name) for name in ("fixturename", "scope", "param") if hasattr(request, name)}
        return state | {
            "_whole": None,
            "node": SimpleNamespace(name=request.node.name, nodeid=request.node.nodeid, path=request.node.path),
            "config": SimpleNamespace(
                option=SimpleNamespace(**options),
                rootpath=request.config.rootpath,
                getoption=functools.partial(_option, options, names),
            ),
        }

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._whole is not None:
            return getattr(self._whole, name)
        raise AttributeError(f"On a rank, `request` has no {name!r}. Use it in a fixture that does not take `fabric`.")

    def addfinalizer(self, finalizer: Callable[[], object]) -> None:
        assert self._teardown is not None
        self._teardown.callback(finalizer)


def _destinations(config: Any) -> dict[str, str]:
    """By flag, such as `--seed`, the name of its option."""
    groups = [config._parser._anonymous, *config._parser._groups]
    return {flag: option.dest for group in groups for option in group.options for flag in option.names()}


def _option(options: dict[str, Any], names: dict[str, str], name: str, default: Any = ...) -> Any:
    key = names.get(name, name)
    if key in options:
        return options[key]
    if default is ... or key in names.values():
        raise ValueError(f"The ranks have no option {name!r}. They get only those whose value is a number or text.")
    return default


def with_rank_requests(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: RankRequest(value) if isinstance(value, pytest.FixtureRequest) else value
        for name, value in arguments.items()
    }


class RankValues:
    """The fixtures of one rank. Their teardown goes on a stack, so it runs in reverse, whatever the test does."""

    def __init__(self, fabric: Any, teardown: contextlib.ExitStack) -> None:
        self._fabric, self._teardown = fabric, teardown
        self._values: dict[RankFixture, Any] = {}

    def set_up(self, fixture: RankFixture) -> None:
        if fixture._function is None:
            self._values[fixture] = self._fabric
            return
        function = fixture._function.function
        value = function(**self.resolve(fixture._arguments))
        if inspect.isgeneratorfunction(function):
            steps, value = value, next(value, fixture)
            if value is fixture:
                raise ValueError(f"The fixture {fixture._name} did not yield a value.")
            self._teardown.callback(_finish, fixture, steps)
        self._values[fixture] = value

    def resolve(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a fixture or of the test, as this rank has them."""
        for value in arguments.values():
            if isinstance(value, RankRequest):
                value._teardown = self._teardown
        return {name: self._values[v] if isinstance(v, RankFixture) else v for name, v in arguments.items()}


def _finish(fixture: RankFixture, steps: Iterator[Any]) -> None:
    if next(steps, fixture) is not fixture:
        raise ValueError(f"The fixture {fixture._name} has more than one `yield`.")
