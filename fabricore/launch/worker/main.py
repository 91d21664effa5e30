"""The life of a rank that `launch(fn)` started."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import logging
import multiprocessing
import multiprocessing.util
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fabricore._utils.text import name_error
from fabricore.collectives.communicator import any_communicator_aborted
from fabricore.collectives.world import World
from fabricore.errors import SerializationError
from fabricore.launch import signals
from fabricore.launch.failures import failure_of
from fabricore.launch.forkserver import messages
from fabricore.launch.forkserver.reaper import use_keepers_scratch
from fabricore.launch.forkserver.server import WORTH_PRELOADING
from fabricore.launch.job import Job
from fabricore.launch.output import flush_standard_streams, reopen_standard_streams
from fabricore.launch.worker.inheritance import ProcessEnv, State, blas_libraries, use_threads
from fabricore.launch.worker.payload import ModuleFinder, PackedObject, receive_shipment, unpack_job
from fabricore.serialization.pickler import pack

# A finished rank keeps its connections this long, since closing one can drop what a slower rank has yet to read.
_LINGER = 1.0
_THREAD_PATIENCE = 10.0
# gloo's destructor waits for its threads, which takes a tenth of a short launch. Exiting closes its sockets as well.
_left_to_the_kernel: list[object] = []


@dataclass(frozen=True)
class WorkerSpec:
    """The first message to a rank. Unless the rank is a fork of the caller, the job's shipment follows."""

    rank: int
    is_first_on_node: bool
    one_node: bool
    device: torch.device
    threads: int
    variables: dict[str, str]
    surroundings: ProcessEnv
    state: State
    module_files: dict[str, Any]
    script_file: str | None
    # Called before the job is unpickled.
    prepare: Callable[[], None] | None


def warm_up() -> None:
    """Do once, in the template, what every rank would otherwise repeat."""
    for name in ("fabricore.fabric", "numpy.random", "importlib.metadata"):
        importlib.import_module(name)
    blas_libraries()
    # Reading torch's settings imports more of it, and unpickling warning filters compiles their patterns.
    pickle.loads(pickle.dumps(State.capture()))


def spawned_main(descriptor: str) -> None:
    with socket.socket(fileno=int(descriptor)) as control:
        control.set_inheritable(False)
        main(control)
    os._exit(0)


def main(control: socket.socket, job: Job | None = None) -> None:
    """Reports `("failed", mishap, announced)`, or `("returned", has_result, was_broken, modules)` and the result."""
    ambient = sys.exc_info()[1]
    signals.raise_on_stop(ambient=ambient)
    signals.raise_on_sigterm()
    reopen_standard_streams()
    _drop_inherited_exit_work()
    use_keepers_scratch()
    pid, rank, terminated = os.getpid(), -1, False
    try:
        assignment: WorkerSpec = messages.receive(control)
        rank = assignment.rank
        job = _settle_in(control, assignment, job)
        _work(control, assignment, job)
    except BaseException as error:
        if os.getpid() != pid:
            # The user's own `os.fork` is unwinding.
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        terminated = isinstance(error, signals.Terminated)
        if not terminated:
            _report(control, error, rank, ambient)
        with contextlib.suppress(Exception):
            if job is not None:
                job.member.teardown()
    for number in (signals.STOP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    _do_exit_work()
    if terminated:
        signals.die_of_sigterm()


def _settle_in(control: socket.socket, assignment: WorkerSpec, job: Job | None) -> Job:
    load = receive_shipment(control) if job is None else None
    assignment.surroundings.apply()
    os.environ.update(assignment.variables)
    use_threads(assignment.threads)
    if load is not None:
        sys.meta_path.insert(0, ModuleFinder(assignment.module_files))
        if assignment.prepare is not None:
            assignment.prepare()
        job = unpack_job(load, assignment.device, assignment.script_file, assignment.one_node)
    assert job is not None
    assignment.state.apply()
    return job


def _work(control: socket.socket, assignment: WorkerSpec, job: Job) -> None:
    job.member.setup_environment()
    result = job.call()
    if assignment.one_node:
        results = {assignment.rank: result} if job.all_results or assignment.rank == 0 else None
    else:
        shared = job.share(result)
        results = dict(enumerate(shared)) if assignment.is_first_on_node else None
    try:
        shipment = None if results is None else PackedObject(pack(results))
    except Exception as error:
        raise SerializationError(
            f"The result of rank {assignment.rank} cannot be pickled ({name_error(error)}). Return plain data, or "
            "save it to a file."
        ) from error
    was_broken = any_communicator_aborted()
    if (world := World.current()) is not None:
        world.announce("finished")
    flush_standard_streams()
    modules = [name for name in WORTH_PRELOADING if name in sys.modules]
    messages.send(control, ("returned", shipment is not None, was_broken, modules))
    if shipment is not None:
        shipment.send(control)
    poller = select.poll()
    poller.register(control, select.POLLIN)
    poller.poll(_LINGER * 1000)
    _left_to_the_kernel.append(torch.distributed.group.WORLD)
    job.member.teardown()


def _report(control: socket.socket, error: BaseException, rank: int, ambient: BaseException | None) -> None:
    mishap = failure_of(error, rank, ambient)
    world = World.current()
    flush_standard_streams()
    with contextlib.suppress(OSError):
        messages.send(control, ("failed", mishap, world is not None))
    if world is not None:
        world.announce_failure(mishap.ended)


def _drop_inherited_exit_work() -> None:
    """What the caller or the template means to do at exit is not for their forks to do."""
    atexit._clear()
    gc.freeze()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
    process: Any = multiprocessing.current_process()
    process._config.pop("daemon", None)
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
    # The fork server, which starts loader workers from Python 3.14 on, can be used only by its own parent.
    if (module := sys.modules.get("multiprocessing.forkserver")) and module._forkserver._forkserver_pid is not None:
        os.close(module._forkserver._forkserver_alive_fd)
        vars(module._forkserver).update(_forkserver_pid=None, _forkserver_address=None, _forkserver_alive_fd=None)


def _do_exit_work() -> None:
    """What the interpreter would do at exit. Tearing the interpreter down, with torch in it, takes half a second."""
    with contextlib.suppress(Exception):
        for function in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
            function()
    deadline = time.monotonic() + _THREAD_PATIENCE
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))
    atexit._run_exitfuncs()
    with contextlib.suppress(Exception):
        multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]
    logging.shutdown()
    _flush_open_files()
    ctypes.CDLL(None).fflush(None)


def _flush_open_files() -> None:
    """Those that the rank opened and never closed. Inherited objects are frozen, so they are not listed."""
    for obj in gc.get_objects():
        if issubclass(type(obj), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(Exception):
                obj.flush()
