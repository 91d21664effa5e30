"""Running one marked test on its ranks, and giving pytest the outcome as if the test had run in its own process.

Several things need help to cross between the processes: pytest's rewritten `assert` statements and the fixtures go to
the ranks, and outcomes such as a skip, warnings and the operands of a failed comparison come back.
"""

import ast
import contextlib
import functools
import marshal
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from _pytest.assertion import rewrite, util

from fabricore._utils.poll import poll
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError, SerializationError
from fabricore.fabric import Fabric
from fabricore.launch.console.debugger import post_mortem
from fabricore.launch.imports import CodeFinder
from fabricore.launch.processes.inheritance import rank_preparation
from fabricore.serialization.pickler import from_bytes, pack
from fabricore.testing.capture import Captures, show_warnings, warnings_written_to
from fabricore.testing.fixtures import RANK_FIXTURES, RankFixture, RankValues, copied_values, with_rank_requests
from fabricore.testing.leaks import assert_no_leaks
from fabricore.testing.patches import is_patcher, replayed_when_unpickled, undo

# The names of pytest's functions that end a test, from the most severe to the least.
_OUTCOMES = ("fail", "xfail", "skip")
# Fixtures go to `launch` as keywords with this prefix, so that an error can name the one that cannot be pickled.
_FIXTURE_PREFIX = "fixture "
_MAX_DIFF_LINES = 40  # About a screenful. As in pytest itself, -vv shows all.
# The name of the barrier before and after the teardown of fixtures.
_END = "the end of the test"
_END_SECONDS = 5.0  # How long a rank that has failed waits there. The others may never come.
_POLL_SECONDS = 0.01  # For the files with which ranks tell that their teardown is done.


class _Outcome(Exception):
    """`pytest.skip`, `xfail` or `fail` on a rank. pytest's own exceptions for them cannot be pickled."""


def run_on_ranks(item: pytest.Function, options: dict[str, Any]) -> None:
    """Run the test on every rank of `Fabric(**options)`, and raise its outcome."""
    __tracebackhide__ = True
    fabric, captures = Fabric(**options), Captures(item.funcargs.values())
    arguments = with_rank_requests({name: item.funcargs[name] for name in item._fixtureinfo.argnames})
    patchers = list({id(value): value for value in item.funcargs.values() if is_patcher(value)}.values())
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fabricore-test-")))
        stack.enter_context(captures.pickled_empty())
        if fabric.strategy.start_method != "fork" and not fabric.strategy.runs_in_one_process:
            for patcher in patchers:
                stack.enter_context(replayed_when_unpickled(patcher))
        fixtures = item.stash.get(RANK_FIXTURES, [])
        body = _Body(item.obj, item.name, arguments, fixtures, captures, patchers, folder, os.getpid())
        body.opens_pdb = item.config.getoption("usepdb", False) and item.get_closest_marker("xfail") is None
        error = _launch(fabric, body, item.config)
        show_warnings(sorted(folder.glob("warnings-*")))
        if error is None:
            return
        if isinstance(error, AssertionError) and hasattr(error, "remote_rank"):
            _add_diff(error, folder / f"comparison-{error.remote_rank}", item.config)
    if isinstance(error, _Outcome):
        outcome, reason = error.args
        if outcome == "fail":
            pytest.fail("\n".join([reason, *getattr(error, "__notes__", ())]), pytrace=False)
        getattr(pytest, outcome)(reason)
    # The frames of the launcher are of no use to the reader. The rank's own are in the error's notes.
    raise error.with_traceback(None)


def _launch(fabric: Fabric, body: "_Body", config: pytest.Config) -> BaseException | None:
    """Return the most severe exception of any rank. One that does not come from the test is raised as it is."""
    __tracebackhide__ = True
    fixtures = copied_values(body.fixtures, body.arguments)
    # The ranks get the rewritten code, so that their asserts explain themselves too.
    token = rank_preparation.set(CodeFinder(_rewritten_code(config)).install)
    try:
        with assert_no_leaks():
            fabric.launch(body, **{_FIXTURE_PREFIX + name: value for name, value in fixtures.items()})
    except BaseException as caught:
        if not hasattr(caught, "other_failures") and not isinstance(caught, SerializationError):
            raise
        # A skip on one rank must not hide a failure on another.
        errors: list[BaseException] = [caught, *getattr(caught, "other_failures", {}).values()]
        return min(errors, key=_mildness)
    finally:
        rank_preparation.reset(token)
    return None


def _mildness(error: BaseException) -> int:
    if _met_the_end(error):
        return len(_OUTCOMES)
    return _OUTCOMES.index(error.args[0]) if isinstance(error, _Outcome) else 0


def _met_the_end(error: BaseException) -> bool:
    """Whether `error` says only that another rank has left the test, perhaps because it has failed."""
    return isinstance(error, DesyncError | CollectiveTimeoutError) and _END in str(error)


def _meet(fabric: Fabric, errors: list[BaseException]) -> None:
    """Keep a call in a teardown from being paired with one that another rank still makes in the test."""
    try:
        fabric.monitored_barrier(_END_SECONDS if errors else None, name=_END)
    except FabricoreError as error:
        # Other errors are from a world that the test has left, or has broken on purpose.
        if _met_the_end(error):
            errors.append(error)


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
    name: str
    arguments: dict[str, Any]
    fixtures: list[RankFixture]
    captures: Captures
    patchers: list[Any]
    # Where each rank saves its warnings, and the operator and operands of a failed comparison.
    folder: Path
    # That of pytest, in which a strategy such as "dp" runs the test.
    pid: int
    # Whether a rank that fails opens pdb, before its fixtures are torn down.
    opens_pdb: bool = False

    def __repr__(self) -> str:
        # The errors of `launch` name the function by this.
        return self.name

    def __call__(self, fabric: Fabric, /, **fixtures: Any) -> None:
        with contextlib.ExitStack() as stack:
            if os.getpid() != self.pid:
                stack.enter_context(warnings_written_to(self.folder / f"warnings-{fabric.global_rank}"))
                self.captures.start(stack)
                for patcher in self.patchers:
                    stack.callback(undo, patcher)
            self._run_with_fixtures(fabric)

    def _run_with_fixtures(self, fabric: Fabric) -> None:
        """Raise the first error of the set-up, the test and the teardown. The teardown runs in any case."""
        teardown, errors = contextlib.ExitStack(), list[BaseException]()
        values, rank, size = RankValues(fabric, teardown), fabric.global_rank, fabric.world_size

        def run_test() -> None:
            for fixture in self.fixtures:
                values.set_up(fixture)
            self.test(**values.resolve(self.arguments))

        # `fabric` itself is the first, and has no teardown.
        has_teardown = len(self.fixtures) > 1
        for step in (run_test, teardown.close):
            try:
                with self._reporting(None if errors else self.folder / f"comparison-{rank}"):
                    step()
            except BaseException as error:
                errors.append(error)
                if self.opens_pdb and os.getpid() != self.pid and _mildness(error) == 0:
                    post_mortem(error)
            # What is no `Exception` asks the rank to stop.
            may_wait = has_teardown and all(isinstance(error, Exception) for error in errors)
            if may_wait:
                _meet(fabric, errors)
        if has_teardown:
            (self.folder / f"done-{rank}").touch()
        if errors:
            # A failure has the other ranks interrupted, perhaps in their teardown. The group may be broken by now.
            for _ in poll(_POLL_SECONDS, timeout=_END_SECONDS) if may_wait else ():
                if len(list(self.folder.glob("done-*"))) == size:
                    break
            raise errors[0]

    @contextlib.contextmanager
    def _reporting(self, comparison_file: Path | None) -> Iterator[None]:
        """Save the operands of a failed comparison, and turn pytest's outcomes into an exception that can travel."""
        compared: list[tuple[str, object, object]] = []
        # A rewritten `assert` calls this private hook of pytest's to get the diff of a comparison.
        previous, util._reprcompare = util._reprcompare, lambda *comparison: compared.append(comparison)
        try:
            yield
        except AssertionError as error:
            # pytest reports comparisons only while it builds the message of a failing `assert`.
            if comparison_file and compared and "assert " in str(error):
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
