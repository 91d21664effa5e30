"""Running one marked test on its ranks, and giving pytest the outcome as if it had run here."""

import ast
import contextlib
import functools
import importlib.abc
import importlib.util
import marshal
import sys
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

_OUTCOMES = ("fail", "xfail", "skip")
_LONGEST_EXPLANATION = 40


class _Outcome(Exception):
    """`pytest.skip`, `xfail` or `fail` on a rank. pytest's own exceptions for them cannot be pickled."""


def run_on_ranks(item: pytest.Function, arguments: dict[str, Any], wants_fabric: bool, options: dict[str, Any]) -> None:
    __tracebackhide__ = True
    token = rank_preparation.set(_RewrittenModules(_rewritten_code(item.config)).install)
    try:
        with assert_no_leaks():
            # The fixtures go as keywords, so that an error can name the one that cannot be pickled.
            Fabric(**options).launch(
                _Body(item.obj, wants_fabric, item.name), **{f"fixture {k}": v for k, v in arguments.items()}
            )
        return
    except BaseException as caught:
        if not hasattr(caught, "other_failures") and not isinstance(caught, SerializationError):
            raise
        # A skip on one rank must not hide a failure on another.
        error = min([caught, *getattr(caught, "other_failures", {}).values()], key=_mildness)
    finally:
        rank_preparation.reset(token)
    if isinstance(error, _Outcome):
        verb, reason = error.args
        if verb == "fail":
            pytest.fail("\n".join([reason, *getattr(error, "__notes__", ())]), pytrace=False)
        getattr(pytest, verb)(reason)
    if (comparison := vars(error).pop("_comparison", None)) is not None:
        _explain(error, comparison, item.config)
    raise error.with_traceback(None)


def _mildness(error: BaseException) -> int:
    return _OUTCOMES.index(error.args[0]) if isinstance(error, _Outcome) else 0


def _explain(error: BaseException, comparison: bytes, config: pytest.Config) -> None:
    """The diff of a failed comparison is made here, where pytest's settings and the user's hooks are."""
    with contextlib.suppress(Exception):
        op, left, right = from_bytes(comparison)
        lines = next(filter(None, config.hook.pytest_assertrepr_compare(config=config, op=op, left=left, right=right)))
        if config.get_verbosity() < 2 and len(lines) > _LONGEST_EXPLANATION:
            lines = [*lines[:_LONGEST_EXPLANATION], "... use -vv to see it all"]
        error.args = ("\n  ".join([str(error), *lines[1:]]),)


@dataclass
class _Body:
    test: Callable[..., Any]
    wants_fabric: bool
    name: str

    def __repr__(self) -> str:
        return self.name

    def __call__(self, fabric: Fabric, /, **fixtures: Any) -> None:
        arguments = {name.removeprefix("fixture "): value for name, value in fixtures.items()}
        compared: list[tuple[str, object, object]] = []
        previous, util._reprcompare = util._reprcompare, lambda *comparison: compared.append(comparison)
        try:
            self.test(**arguments, **({"fabric": fabric} if self.wants_fabric else {}))
        except AssertionError as error:
            # pytest reports comparisons only while it builds the message of a failing `assert`.
            if compared and "assert " in str(error):
                with contextlib.suppress(Exception):
                    vars(error)["_comparison"] = pack(compared[-1]).to_bytes()
            raise
        except (pytest.skip.Exception, pytest.fail.Exception) as outcome:
            verb = next(verb for verb in reversed(_OUTCOMES) if isinstance(outcome, getattr(pytest, verb).Exception))
            raise _Outcome(verb, outcome.msg or "").with_traceback(outcome.__traceback__) from None
        finally:
            util._reprcompare = previous


def _rewritten_code(config: pytest.Config) -> dict[str, tuple[str, bytes]]:
    """The user's modules whose asserts pytest has rewritten, by name."""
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
    def __init__(self, name: str, file: str, code: bytes) -> None:
        super().__init__(name, file)
        self._code = code

    def get_code(self, name: str) -> CodeType:
        code: CodeType = marshal.loads(self._code)
        return code
