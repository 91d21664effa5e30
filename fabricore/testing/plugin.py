"""The pytest plugin, with the `distributed` marker and the `fabric` fixture.

It loads in every pytest run wherever fabricore is installed, so it imports torch only when a marked test runs.
"""

import inspect
import unittest
from typing import Any

import pytest

from fabricore._utils.env import check_platform
from fabricore.launch.console.host import hosts
from fabricore.testing.debugging import PytestHost
from fabricore.testing.fixtures import RANK_FIXTURES, RankFixture, defer

_MARKER_HELP = (
    "distributed(world_size=2, **fabric_kwargs): run the test on every rank of a fabricore launch, with a `fabric` "
    "fixture. A list of world sizes, strategies or precisions runs it once for each."
)
# By argument of the marker, the hidden parameter through which a list becomes several tests.
_PARAMETERS = {name: f"_fabricore_{name}" for name in ("world_size", "strategy", "precision")}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER_HELP)
    hosts.append(host := PytestHost(config))
    config.add_cleanup(lambda: hosts.remove(host))
    config.pluginmanager.register(host, "fabricore-debugging")


def _options(node: Any) -> dict[str, Any] | None:
    """The arguments of the test's markers, or `None` without any. Its own win over those of its class and module."""
    markers = list(node.iter_markers("distributed"))
    options: dict[str, Any] = {}
    for marker in reversed(markers):
        if len(marker.args) > 1:
            pytest.fail("`distributed` takes one world size or a list of them, and keywords.", pytrace=False)
        options.update(marker.kwargs, **({"world_size": marker.args[0]} if marker.args else {}))
    return options if markers else None


def _world_sizes(options: dict[str, Any]) -> list[int]:
    """The world sizes that the marker asks for. Fails the test if they are not valid."""
    given = options.get("world_size", 2)
    sizes = list(given) if isinstance(given, list | tuple | range) else [given]
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        pytest.fail(f"world_size must be a positive whole number or a list of them, not {given!r}.", pytrace=False)
    if "world_size" in options and "devices" in options:
        pytest.fail("`distributed` takes world_size or devices, not both.", pytrace=False)
    return sizes


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make one test for each combination of the marker's lists."""
    options = _options(metafunc.definition) or {}
    for name, parameter in _PARAMETERS.items():
        if isinstance(options.get(name), list | tuple | range):
            values = _world_sizes(options) if name == "world_size" else list(options[name])
            if not values:
                pytest.fail(f"The list of `distributed({name}=...)` is empty.", pytrace=False)
            labels = [value if isinstance(value, str | int | None) else type(value).__name__ for value in values]
            metafunc.fixturenames.append(parameter)
            metafunc.parametrize(parameter, values, ids=[f"{name}={label}" for label in labels])


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Refuse unittest's methods. They bypass `pytest_pyfunc_call`, and so would silently run in one process."""
    if _options(item) is not None and isinstance(getattr(item, "instance", None), unittest.TestCase):
        pytest.fail("`distributed` cannot run unittest.TestCase methods. Use a plain function or class.", pytrace=False)


@pytest.fixture
def fabric(request: pytest.FixtureRequest) -> Any:
    """This rank's launched `Fabric`, in a test marked `distributed`. A fixture that uses it runs on each rank."""
    if _options(request.node) is None:
        pytest.fail("The `fabric` fixture needs `@pytest.mark.distributed(world_size=...)` on the test.", pytrace=False)
    request.node.stash[RANK_FIXTURES] = [placeholder := RankFixture("fabric")]
    return placeholder


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest) -> RankFixture | None:
    """Leave a fixture that uses `fabric` to the ranks. pytest has set up its arguments by now."""
    return defer(fixturedef, request) if RANK_FIXTURES in request.node.stash else None


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Run a marked test on its ranks. Returning `None` leaves any other test to pytest."""
    __tracebackhide__ = True
    options = _options(pyfuncitem)
    if options is None:
        return None
    if inspect.iscoroutinefunction(pyfuncitem.obj):
        pytest.fail("`distributed` cannot run async tests. Call `asyncio.run` in a plain one.", pytrace=False)
    check_platform()
    from fabricore.testing.runner import run_on_ranks

    # `funcargs` lacks them, because pytest drops the names that no function has as an argument.
    chosen = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    options |= {name: chosen[parameter] for name, parameter in _PARAMETERS.items() if parameter in chosen}
    size = _world_sizes(options)[0]
    options.pop("world_size", None)
    run_on_ranks(pyfuncitem, {"accelerator": "cpu", "strategy": "ddp", "devices": size, **options})
    return True
