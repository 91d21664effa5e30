"""Running one marked test on its ranks, and giving pytest the outcome as if the test had run in its own process.

Three things need help to cross between the processes: pytest's rewritten `assert` statements go to the ranks, and
outcomes such as a skip and the operands of a failed comparison come back.
"""

import ast
import contextlib
import functools
import importlib.abc
import importlib.util
import marshal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

import pytest
from _pytest.assertion import rewrite, util

from fabricore.errors import SerializationError
from fabricore.fabric import Fabric
from fabricore.launch.function import rank_preparation
from fabricore.serialization.pickler import from_bytes, pack
from fabricore.testing.leaks import assert_no_leaks

# The names of pytest's functions that end a test, from the most severe to the least.
_OUTCOMES = ("fail", "xfail", "skip")
# Fixtures go to `launch` as keywords with this prefix, so that an error can name the one that cannot be pickled.
_FIXTURE_PREFIX = "fixture "
_MAX_DIFF_LINES = 40  # About a screenful. As in pytest itself, -vv shows all.


class _Outcome(Exception):
    """`pytest.skip`, `xfail` or `fail` on a rank. pytest's own exceptions for them cannot be pickled."""


def run_on_ranks(item: pytest.Function, arguments: dict[str, Any], wants_fabric: bool, options: dict[str, Any]) -> None:
    """Run the test with the fixtures in `arguments` on every rank of `Fabric(**options)`, and raise its outcome."""
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(prefix="fabricore-test-") as folder:
        comparisons = Path(folder)
        error = _launch(_Body(item.obj, wants_fabric, item.name, comparisons), arguments, options, item.config)
        if error is None:
            return
        if isinstance(error, AssertionError) and hasattr(error, "remote_rank"):
            _add_diff(error, comparisons / str(error.remote_rank), item.config)
    if isinstance(error, _Outcome):
        outcome, reason = error.args
        if outcome == "fail":
            pytest.fail("\n".join([reason, *getattr(error, "__notes__", ())]), pytrace=False)
        getattr(pytest, outcome)(reason)
    # The frames of the launcher are of no use to the reader. The rank's own are in the error's notes.
    raise error.with_traceback(None)


def _launch(
    body: "_Body", fixtures: dict[str, Any], options: dict[str, Any], config: pytest.Config
) -> BaseException | None:
    """Return the most severe exception of any rank. One that does not come from the test is raised as it is."""
    __tracebackhide__ = True
    token = rank_preparation.set(_RewrittenModules(_rewritten_code(config)).install)
    try:
        with assert_no_leaks():
            Fabric(**options).launch(body, **{_FIXTURE_PREFIX + name: value for name, value in fixtures.items()})
    except BaseException as caught:
        if not hasattr(caught, "other_failures") and not isinstance(caught, SerializationError):
            raise
        # A skip on one rank must not hide a failure on another.
        errors: list[BaseException] = [caught, *getattr(caught, "other_failures", {}).values()]
        return min(errors, key=lambda error: _OUTCOMES.index(error.args[0]) if isinstance(error, _Outcome) else 0)
    finally:
        rank_preparation.reset(token)
    return None


def _add_diff(error: BaseException, comparison_file: Path, config: pytest.Config) -> None:
    """Add pytest's diff of the comparison that a rank has saved, if it saved one that can be unpickled.

    The diff is made here and not on the rank, because pytest's settings and the user's hooks are in this process.
    """
    with contextlib.suppress(Exception):
        op, left, right = from_bytes(comparison_file.read_bytes())
        lines = next(filter(None, config.hook.pytest_assertrepr_compare(config=config, op=op, left=left, right=right)))
        if config.get_verbosity() < 2 and len(lines) > _MAX_DIFF_LINES:
            lines = [*lines[:_MAX_DIFF_LINES], "... use -vv to see it all"]
        error.args = ("\n  ".join([str(error), *lines[1:]]),)


@dataclass
class _Body:
    """The function that is launched. It calls the test on one rank."""

    test: Callable[..., Any]
    wants_fabric: bool
    name: str
    # The folder where a rank saves the operator and operands of a failed comparison, in a file named after the rank.
    comparisons: Path

    def __repr__(self) -> str:
        # The errors of `launch` name the function by this.
        return self.name

    def __call__(self, fabric: Fabric, /, **fixtures: Any) -> None:
        arguments = {name.removeprefix(_FIXTURE_PREFIX): value for name, value in fixtures.items()}
        comparison_file = self.comparisons / str(fabric.global_rank)
        compared: list[tuple[str, object, object]] = []
        # A rewritten `assert` calls this private hook of pytest's to get the diff of a comparison.
        previous, util._reprcompare = util._reprcompare, lambda *comparison: compared.append(comparison)
        try:
            self.test(**arguments, **({"fabric": fabric} if self.wants_fabric else {}))
        except AssertionError as error:
            # pytest reports comparisons only while it builds the message of a failing `assert`.
            if compared and "assert " in str(error):
                with contextlib.suppress(Exception):
                    comparison_file.write_bytes(pack(compared[-1]).to_bytes())
            raise
        except (pytest.skip.Exception, pytest.fail.Exception) as outcome:
            # In reverse, because the exception of `xfail` is a subclass of that of `fail`.
            name = next(name for name in reversed(_OUTCOMES) if isinstance(outcome, getattr(pytest, name).Exception))
            raise _Outcome(name, outcome.msg or "").with_traceback(outcome.__traceback__) from None
        finally:
            util._reprcompare = previous


def _rewritten_code(config: pytest.Config) -> dict[str, tuple[str, bytes]]:
    """The file and the marshalled code of each of the user's modules whose asserts pytest has rewritten, by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if isinstance(getattr(spec, "loader", None), rewrite.AssertionRewritingHook):
            file = spec.origin  # type: ignore[union-attr]
            if "site-packages" not in file and not name.startswith("fabricore."):
                with contextlib.suppress(OSError):
                    found[name] = (file, _rewrite(file, Path(file).stat().st_mtime_ns))
    return found


@functools.cache
def _rewrite(file: str, modified: int) -> bytes:
    """Compile a file with its asserts rewritten. `modified` only keeps the cache from serving an edited file."""
    source = Path(file).read_bytes()
    tree = ast.parse(source, file)
    rewrite.rewrite_asserts(tree, source, file)
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True))


class _RewrittenModules(importlib.abc.MetaPathFinder):
    """Gives the ranks the rewritten code, so that their asserts explain themselves too."""

    def __init__(self, modules: dict[str, tuple[str, bytes]]) -> None:
        self._modules = modules

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        file, code = self._modules[name]
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file, code))


class _Loader(SourceFileLoader):
    """Runs the given code, while tracebacks and `inspect` still find the source in the file."""

    def __init__(self, name: str, file: str, code: bytes) -> None:
        super().__init__(name, file)
        self._code = code

    def get_code(self, name: str) -> CodeType:
        code: CodeType = marshal.loads(self._code)
        return code
