"""The pytest plugin, with the `distributed` marker and the `fabric` fixture.

It loads in every pytest run wherever fabricore is installed, so it imports torch only when a marked test runs.
"""

import inspect
import unittest
from typing import Any

import pytest

_MARKER_HELP = (
    "distributed(world_size=2, **fabric_kwargs): run the test on every rank of a fabricore launch, with a `fabric` "
    "fixture. A list of world sizes runs it once for each."
)
# The hidden parameter through which a list of world sizes becomes several tests.
_WORLD_SIZE = "_fabricore_world_size"


class _FabricPlaceholder:
    """The value of the `fabric` fixture in pytest's own process. On each rank, the real `Fabric` replaces it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(
            f"`fabric.{name}` was used in a fixture. Fixtures run once, outside the ranks: use `fabric` in the test."
        )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER_HELP)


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
    """Make one test for each of a list of world sizes."""
    options = _options(metafunc.definition)
    if options is not None and isinstance(options.get("world_size"), list | tuple | range):
        metafunc.fixturenames.append(_WORLD_SIZE)
        metafunc.parametrize(_WORLD_SIZE, _world_sizes(options), ids=lambda size: f"world_size={size}")


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Refuse unittest's methods. They bypass `pytest_pyfunc_call`, and so would silently run in one process."""
    if _options(item) is not None and isinstance(getattr(item, "instance", None), unittest.TestCase):
        pytest.fail("`distributed` cannot run unittest.TestCase methods. Use a plain function or class.", pytrace=False)


@pytest.fixture
def fabric(request: pytest.FixtureRequest) -> Any:
    """This rank's launched `Fabric`, in a test marked `distributed`."""
    if _options(request.node) is None:
        pytest.fail("The `fabric` fixture needs `@pytest.mark.distributed(world_size=...)` on the test.", pytrace=False)
    return _FabricPlaceholder()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Run a marked test on its ranks. Returning `None` leaves any other test to pytest."""
    __tracebackhide__ = True
    options = _options(pyfuncitem)
    if options is None:
        return None
    if inspect.iscoroutinefunction(pyfuncitem.obj):
        pytest.fail("`distributed` cannot run async tests. Call `asyncio.run` in a plain one.", pytrace=False)
    from fabricore.testing.runner import run_on_ranks

    size = pyfuncitem.funcargs.get(_WORLD_SIZE) or _world_sizes(options)[0]
    options.pop("world_size", None)
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    wants_fabric = isinstance(arguments.get("fabric"), _FabricPlaceholder)
    if wants_fabric:
        del arguments["fabric"]
    run_on_ranks(
        pyfuncitem, arguments, wants_fabric, {"accelerator": "cpu", "strategy": "ddp", "devices": size, **options}
    )
    return True
