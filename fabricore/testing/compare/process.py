"""A process in which a program is compared: in float32, in the world that it is given, and writing nothing of ours."""

import copy
import functools
import os
import runpy
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from fabricore._utils.rng import seed_cpu
from fabricore.checkpoint.series import Checkpoints
from fabricore.errors import UsageError
from fabricore.fabric import Fabric, reconfigured
from fabricore.launch import flags
from fabricore.launch.forkserver import preload
from fabricore.launch.imports import ImportWatcher
from fabricore.loggers import base as loggers
from fabricore.strategies import SpatialStrategy, Strategy
from fabricore.strategies.mesh import MeshStrategy
from fabricore.strategies.registry import make_strategy
from fabricore.testing.compare import batches
from fabricore.testing.compare.record import Recorder
from fabricore.testing.compare.replay import Replayer
from fabricore.testing.compare.trace import Plan
from fabricore.utilities import rank_zero  # noqa: F401  It must go on asking for the true rank.

_WAIT_FOR_OTHERS = 20  # Seconds. A rank that has not stopped by then takes other steps than this one.


class Run(NamedTuple):
    """One run of a program. Its traces and output go to `folder`.

    Attributes:
        records: Where the ranks' batches and tensors are kept. `None` if the run only shows how it divides data.
        plan: Makes it a replay.
    """

    program: Callable[[], Any]
    folder: Path
    steps: int
    allow: Collection[str]
    records: Path | None = None
    plan: Plan | None = None


def observe(fabric: Fabric, run: Run) -> NoReturn:
    """The function of each rank. It ends the process, since the program's `finally` blocks might write files."""
    rank, size, environment = fabric.global_rank, fabric.world_size, dict(os.environ)
    with open(run.folder / f"output-{rank}", "w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115

    def stop() -> NoReturn:
        recorder.trace.imported = preload.worth_importing(list(sys.modules), environment)
        batches.write(run.folder / f"trace-{rank}", recorder.trace)
        # The launcher would end the others.
        deadline = time.monotonic() + (1 if recorder.trace.error else _WAIT_FOR_OTHERS)
        while len(list(run.folder.glob("trace-*"))) < size and time.monotonic() < deadline:
            time.sleep(0.01)
        os._exit(0)

    if run.plan is not None and run.records is not None:
        recorder: Recorder = Replayer(run.plan, run.records, run.steps, run.allow, stop)
    else:
        recorder = Recorder(rank, run.records, run.steps, run.allow, stop)
    # Nobody sees them, and the caller may have made them errors.
    warnings.simplefilter("ignore")
    _use_float32()
    _write_nothing()
    _use_this_world(fabric)
    recorder.install()
    try:
        run.program()
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            recorder.trace.error = "".join(traceback.format_exception(error, limit=-4))
    stop()


def run_script(command: list[str]) -> None:
    rank = dist.get_rank()
    # As in a script that sets no seed, the ranks differ. But each run is to repeat the others.
    seed_cpu(20_231 + rank)
    os.environ.update(flags.as_variables({}), ACCELERATE_USE_CPU="true")
    sys.argv = command
    sys.path.insert(0, os.path.dirname(os.path.abspath(command[0])))
    runpy.run_path(command[0], run_name="__main__")


def run_function(fabric: Fabric, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    reconfigured(fabric, strategy=fabric.strategy, precision=fabric.strategy.precision.precision).launch(
        function, *args, **kwargs
    )


def _changing(owner: Any, name: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Have a method get other keyword arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def changed(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **{**kwargs, **change(kwargs)})

    setattr(owner, name, changed)


def _use_float32() -> None:
    """bfloat16 alone changes a gradient by as much as the smaller faults do."""
    from torch.distributed import fsdp

    start_autocast, start_scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__
    torch.autocast.__init__ = lambda self, device_type, *_, **__: start_autocast(self, device_type, enabled=False)  # type: ignore[method-assign]
    torch.amp.GradScaler.__init__ = lambda self, *_, **__: start_scaler(self, "cpu", enabled=False)  # type: ignore[method-assign]
    policy: Any = fsdp.MixedPrecisionPolicy
    start_policy = policy.__init__
    policy.__init__ = lambda self, *_, **__: start_policy(self)
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    torch.set_float32_matmul_precision = lambda precision: None
    torch.compiler.set_stance("force_eager")


def _write_nothing() -> None:
    done: Future[None] = Future()
    done.set_result(None)
    owners: list[tuple[Any, str]] = [(Fabric, "save"), (Fabric, "save_raw"), (Checkpoints, "save")]
    for owner, name in owners:
        setattr(owner, name, lambda *_, **__: done)
    # Our loggers write only on rank 0. Those of others are not called.
    loggers.global_rank = lambda: 1
    Fabric.log_dict = lambda *_, **__: None  # type: ignore[method-assign]


def _use_this_world(outer: Fabric) -> None:
    """Whatever devices the program asks for, it gets the ranks that are running."""
    size, made = outer.world_size, list[bool]()

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UsageError("The script starts processes itself. Let it read RANK and WORLD_SIZE, as under torchrun.")

    def for_fabricore(given: dict[str, Any]) -> dict[str, Any]:
        precision = "64" if "64" in str(given.get("precision")) else "32"
        if made and given.get("devices") == 1:
            # It is local to a rank.
            return {"precision": precision}
        made.append(True)
        world = {"accelerator": outer.device.type, "devices": "auto", "num_nodes": 1, "max_restarts": 0}
        return {**world, "precision": precision, "strategy": _strategy_for(size, given.get("strategy", "auto"))}

    def for_lightning(given: dict[str, Any]) -> dict[str, Any]:
        strategy = given.get("strategy", "auto")
        # Its FSDP needs a GPU.
        is_kept = not isinstance(strategy, str) and type(strategy).__name__ != "FSDPStrategy"
        chosen = strategy if is_kept else "ddp_find_unused_parameters_true"
        precision = "64-true" if "64" in str(given.get("precision")) else "32-true"
        return {"accelerator": "cpu", "devices": size, "num_nodes": 1, "precision": precision, "strategy": chosen}

    vars(dist).update(dict.fromkeys(["init_process_group", "destroy_process_group"], lambda *_, **__: None))
    vars(torch.multiprocessing).update(spawn=refuse, start_processes=refuse)
    _changing(Fabric, "__init__", for_fabricore)

    def change_class(module: str, kind: str) -> None:
        _changing(getattr(sys.modules[module], kind), "__init__", for_lightning)

    # Only if the program imports them, since that takes seconds.
    watcher = ImportWatcher()
    for module, kind in [
        ("lightning.fabric.fabric", "Fabric"),
        ("lightning_fabric.fabric", "Fabric"),
        ("lightning.pytorch.trainer.trainer", "Trainer"),
        ("pytorch_lightning.trainer.trainer", "Trainer"),
    ]:
        watcher.after_import(module, functools.partial(change_class, module, kind))


def _strategy_for(size: int, strategy: Strategy | str) -> Strategy | str:
    if strategy == "auto":
        return "ddp"
    chosen = make_strategy(strategy) if isinstance(strategy, str) else copy.copy(strategy)
    if chosen.runs_in_one_process:
        raise UsageError(f"{type(chosen).__name__} stays in one process, so there are no ranks to compare.")
    if size == 1 and isinstance(chosen, SpatialStrategy):
        chosen.data_parallel_size = 1
    return "ddp" if size == 1 and isinstance(chosen, MeshStrategy) else chosen
