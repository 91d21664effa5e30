"""The runs of a comparison, and what follows from them."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fabricore.collectives.groups import is_inside_rank
from fabricore.errors import RankDiedError, UsageError
from fabricore.fabric import Fabric
from fabricore.launch.forkserver import client
from fabricore.testing.compare import batches, explain
from fabricore.testing.compare.process import Run, observe, run_function, run_script
from fabricore.testing.compare.trace import Plan, Trace

_TIMEOUT = 300


class CannotTell(UsageError):
    """The program has not been compared."""


def assert_same_as_one_process(
    fabric: Fabric, fn: Callable[..., Any], /, *args: Any, steps: int = 3, allow: Collection[str] = (), **kwargs: Any
) -> None:
    """Run the first optimizer steps of `fn(fabric, *args, **kwargs)` on the ranks and in one process, and compare them.

    Both start from the same weights and get the same samples and random numbers, in float32 and without dropout. Saves
    and loggers write nothing meanwhile.

    Args:
        fabric: With two ranks or more, which are not running yet.
        fn: As for `launch`. Its data must come from a `DataLoader`.
        steps: How many steps of each optimizer to compare. The function is stopped after them.
        allow: Differences that are meant: `"batchnorm"`, `"samples"`, `"draws"`, `"settings"` or `"scale"`.

    Raises:
        AssertionError: With the first difference, its likely cause and its cure.
        UsageError: If the function cannot be compared. The message says why.

    Example:
        ```python
        def test_training():
            assert_same_as_one_process(Fabric(accelerator="cpu", devices=2), train)
        ```
    """
    __tracebackhide__ = True
    if is_inside_rank() or fabric.strategy.settings.outer is not None:
        raise UsageError("The comparison starts ranks of its own. Call it from a plain process, without a launcher.")
    devices: Any = (
        fabric.world_size if fabric.device.type == "cpu" else [d.index for d in fabric.strategy.settings.devices]
    )
    compare(functools.partial(run_function, fabric, fn, args, kwargs), fabric.device.type, devices, steps, allow)


def compare_script(command: list[str], devices: int, steps: int, allow: Collection[str]) -> str:
    return compare(functools.partial(run_script, command), "cpu", devices, steps, allow)


def compare(program: Callable[[], Any], accelerator: str, devices: Any, steps: int, allow: Collection[str]) -> str:
    """Returns what was found to agree. Raises `AssertionError` or `CannotTell`."""
    __tracebackhide__ = True
    allow = [allow] if isinstance(allow, str) else list(allow)
    size = devices if isinstance(devices, int) else len(devices)
    if size < 2:
        raise UsageError(f"A comparison needs at least 2 ranks, not {size}. Ask for more devices.")
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}.")
    if unknown := set(allow) - set(explain.ALLOWANCES):
        raise ValueError(
            f"There is no difference {unknown.pop()!r} to allow. Use any of: {', '.join(explain.ALLOWANCES)}."
        )
    with tempfile.TemporaryDirectory(prefix="fabricore-compare-") as name:
        records = Path(name)

        def run(is_alone: bool, **options: Any) -> list[Trace]:
            world = Fabric(
                accelerator=accelerator, strategy="ddp", devices=1 if is_alone else devices, timeout=_TIMEOUT
            )
            return _traces(world, Run(program, Path(tempfile.mkdtemp(dir=name)), steps, allow, **options))

        ranks = run(False, records=records)
        shards = list({trace.shard: trace for trace in reversed(ranks)}.values())[::-1]
        shards = shards[:1] if explain.divide_one_batch(shards) else shards
        _check_ranks(ranks, shards, allow)
        client.preload(ranks[0].imported)
        plan = _plan(shards, *run(True))
        (replay,) = run(True, records=records, plan=plan)
        for index, step in enumerate(replay.steps[: len(shards[0].steps)]):
            if not all(math.isfinite(value) for each in step.gradient_differences for value in each):
                _cannot_tell(f"step {step.number} has gradients that are not finite")
            if len(step.gradient_differences) < len(step.names):
                break
            if report := explain.between_ranks(ranks, index):
                raise AssertionError(report)
            if index == 0 and (weight := explain.other_start(shards[0].steps[0], step)):
                _cannot_tell(f"`{weight}` starts from other values in one process. Draw it from a fixed seed")
            if report := explain.against_one_process(plan, replay, index, allow):
                _confirm(replay, run(True, records=records, plan=plan)[0], index)
                raise AssertionError(report)
    if replay.error or len(replay.steps) != len(shards[0].steps):
        _cannot_tell(f"with the batches of all ranks, one process ends after {len(replay.steps)} steps", replay.error)
    largest = max(explain.size_of(step.gradient_differences) for step in replay.steps)
    return (
        f"{size} ranks agree with one process in {len(replay.steps)} optimizer steps. "
        f"The gradients differ by at most {largest:.0e}."
    )


def _cannot_tell(reason: str, details: str | None = None) -> NoReturn:
    raise CannotTell(f"Cannot tell: {reason}." + (f"\n{details.rstrip()}" if details else ""))


def _traces(world: Fabric, run: Run) -> list[Trace]:
    # Each rank ends its own process.
    with contextlib.suppress(RankDiedError):
        world.launch(observe, run)
    paths = [run.folder / f"trace-{rank}" for rank in range(world.world_size)]
    traces: list[Trace] = [batches.read(path) for path in sorted(filter(Path.exists, paths))]
    if len(traces) < len(paths):
        rank = next(rank for rank, path in enumerate(paths) if not path.exists())
        output = (run.folder / f"output-{rank}").read_text(errors="replace")[-1000:]
        _cannot_tell(
            f"rank {rank} of {len(paths)} has not got through its steps",
            next(filter(None, (t.error for t in traces)), output),
        )
    return [batches.read(path) for path in paths]


def _check_ranks(ranks: Sequence[Trace], shards: Sequence[Trace], allow: Collection[str]) -> None:
    """What shows without a replay. That would hide equal samples and draws, since it makes them equal too."""
    __tracebackhide__ = True
    common = min(len(trace.steps) for trace in ranks)
    if error := next(filter(None, (trace.error for trace in ranks)), None):
        for index in range(common):
            if report := explain.between_ranks(ranks, index):
                raise AssertionError(report)
        if "DivergenceError" in error.splitlines()[-1]:
            raise AssertionError(error.splitlines()[-1].partition(": ")[2])
        _cannot_tell(f"the program fails on {len(ranks)} ranks", error)
    if not common or common != max(len(trace.steps) for trace in ranks):
        _cannot_tell(
            "the program takes no step with a `torch.optim.Optimizer`" + " on some ranks" * any(t.steps for t in ranks)
        )
    if not any(loop.trains for trace in ranks for loop in trace.loops.values()) and not ranks[0].has_steps:
        _cannot_tell("its data does not come from a `DataLoader`, so one process cannot be given that of all ranks")
    for name, find in [("samples", explain.same_samples), ("draws", explain.same_draws)]:
        if name not in allow and (report := find(shards)):
            raise AssertionError(report)
    if report := explain.between_ranks(ranks, 0):
        raise AssertionError(report)


def _plan(shards: list[Trace], alone: Trace) -> Plan:
    """As ranks are added, a program keeps each rank's batch, or the global one by its batch size or its passes."""
    if alone.error or not alone.steps:
        _cannot_tell("the program fails in one process", alone.error)
    if alone.has_steps:
        return Plan(shards, 1, 1, 1)
    first, size = alone.steps[0], len(shards)
    passes = round(sum(trace.steps[0].passes for trace in shards) / first.passes) if first.passes else size
    count = passes = max(passes, 1)
    if sum(bool(trace.loops) for trace in shards) < size:
        # One rank loads for all.
        count = max(round(shards[0].steps[-1].batches / max(alone.steps[-1].batches, 1)), 1)
    theirs, ours = (
        next((loop.batches[0].rows for loop in t.loops.values() if loop.trains), None) for t in (shards[0], alone)
    )
    return Plan(shards, passes, count, max(round(count * theirs / ours), 1) if theirs and ours else count)


def _confirm(replay: Trace, again: Trace, index: int) -> None:
    """A difference is the program's only if the replay was faithful, and gives the same each time."""
    if replay.doubts:
        _cannot_tell(replay.doubts[0])
    if len(again.steps) <= index or not explain.repeats(replay.steps[index], again.steps[index]):
        _cannot_tell(
            "the program does not repeat itself. Two runs in one process, on the same samples and draws, have "
            "different gradients. It may read the clock, or a generator that has no seed"
        )
