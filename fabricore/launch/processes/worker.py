"""The life of a rank that `launch(fn)` started.

It reads its `WorkerSpec` and the job from the control socket, takes over the caller's state, joins the world, calls
the function and reports the outcome. It ends with `os._exit`, so it does the interpreter's exit work itself.
"""

import contextlib
import ctypes
import gc
import importlib
import io
import logging
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from contextvars import ContextVar

import torch

from fabricore._utils import python_compat
from fabricore._utils.text import name_error
from fabricore.collectives.communicator import any_communicator_aborted
from fabricore.collectives.world import World
from fabricore.control.watchdog import add_forced_stacks
from fabricore.errors import DesyncError, SerializationError
from fabricore.launch import signals
from fabricore.launch.console import debugger, display
from fabricore.launch.failures import failure_of, is_connection_error
from fabricore.launch.forkserver import usage
from fabricore.launch.forkserver.messages import receive, send
from fabricore.launch.forkserver.reaper import use_scratch_folder
from fabricore.launch.imports import ImportWatcher
from fabricore.launch.inherit.process import GlobalState, blas_libraries, use_threads
from fabricore.launch.inherit.script_setup import report_losses
from fabricore.launch.job import Job, explain
from fabricore.launch.output import flush_standard_streams, reopen_standard_streams
from fabricore.launch.processes.messages import Failed, Returned, WorkerSpec
from fabricore.launch.processes.payload import ModuleFinder, PackedObject, receive_packed, unpack_job
from fabricore.serialization.pickler import pack

_LINGER_SECONDS = 1.0  # A finished rank stays this long at most, since closing a connection can drop unread data.
_THREAD_JOIN_SECONDS = 10.0  # For the user's threads at exit. Python would wait for ever, and the launch with it.

# Objects that must live until this process exits. gloo's destructor waits for its threads, which takes a tenth of a
# short launch, and exiting closes its sockets just as well.
_kept_until_exit: list[object] = []

# For the launched function of a lasting rank, which takes its runs from there.
control_socket: ContextVar[socket.socket] = ContextVar("control_socket")


def warm_up() -> None:
    """Do once, in the fork server, what every rank would otherwise repeat."""
    for name in ("fabricore.fabric", "numpy.random", "importlib.metadata"):
        importlib.import_module(name)
    blas_libraries()
    # Reading torch's settings imports more of it, and unpickling warning filters compiles their patterns.
    pickle.loads(pickle.dumps(GlobalState.capture()))


def spawned_main(descriptor: str) -> None:
    """The entry point of a rank that is a new interpreter. `descriptor` is its control socket."""
    with socket.socket(fileno=int(descriptor)) as control:
        control.set_inheritable(False)
        run_rank(control)
    os._exit(0)


def run_rank(control: socket.socket, job: Job | None = None) -> None:
    """Be one rank, and send `Returned` or `Failed`. Only a fork of the caller has the `job` already."""
    # A fork of a caller that is inside an `except` block inherits that exception, which is none of the rank's.
    ambient = sys.exc_info()[1]
    signals.raise_on_stop(ambient=ambient)
    signals.raise_on_sigterm()
    reopen_standard_streams()
    _drop_inherited_exit_work()
    usage.begin_rank()
    use_scratch_folder()
    pid, rank, terminated = os.getpid(), -1, False
    try:
        spec: WorkerSpec = receive(control)
        rank = spec.rank
        job = _set_up_process(control, spec, job)
        _run_job(control, spec, job)
    except BaseException as error:
        if os.getpid() != pid:
            # This is a child from the user's own `os.fork`, which must not report in the rank's name.
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        terminated = isinstance(error, signals.Terminated)
        if not terminated:
            _report_failure(control, error, rank, ambient)
        with contextlib.suppress(Exception):
            if job is not None:
                job.member.teardown()
    for number in (signals.STOP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    _do_exit_work()
    if terminated:
        signals.die_of_sigterm()


def _set_up_process(control: socket.socket, spec: WorkerSpec, job: Job | None) -> Job:
    """Make this process resemble the caller, and return the job."""
    # The bytes are read first, so that the caller can go on to the next rank while this one imports.
    load = receive_packed(control) if job is None else None
    spec.process_env.apply()
    os.environ.update(spec.variables)
    use_threads(spec.threads)
    debugger.install(spec.rank)
    if spec.coverage is not None:
        spec.coverage.start()
    if load is not None:
        sys.meta_path.insert(0, ModuleFinder(spec.module_files))
        if spec.prepare is not None:
            spec.prepare()
        job = unpack_job(load, spec.device, spec.script_file, spec.one_node)
    assert job is not None
    spec.global_state.apply(spec.device)
    return job


def _run_job(control: socket.socket, spec: WorkerSpec, job: Job) -> None:
    """Join the world, call the function, send the results that the caller wants, and leave the world."""
    watcher = ImportWatcher()
    lost = [] if spec.script_setup is None else spec.script_setup.apply(watcher)
    job.member.setup_environment()
    if spec.script_setup is not None and spec.rank == 0:
        report_losses(control, lost, watcher)
    if spec.has_shell:
        display.install(watcher)
    control_socket.set(control)
    result = job.call()
    display.finish_figures()
    if spec.one_node:
        results = {spec.rank: result} if job.all_results or spec.rank == 0 else None
    else:
        # Every node's caller returns the same results, but has a control socket only to the ranks of its own node.
        shared = job.share(result)
        results = dict(enumerate(shared)) if spec.is_first_on_node else None
    packed = None if results is None else pack_results(results, spec.rank)
    group_aborted = any_communicator_aborted()
    if (world := World.current()) is not None:
        world.announce("finished")
    flush_standard_streams()
    imported = usage.measure(spec.process_env.environment)
    send(control, Returned(has_result=packed is not None, group_aborted=group_aborted, imported=imported))
    if packed is not None:
        packed.send(control)
    # The only message that can arrive now is `MayExit`, so there is no need to read it.
    poller = select.poll()
    poller.register(control, select.POLLIN)
    poller.poll(_LINGER_SECONDS * 1000)
    _kept_until_exit.append(torch.distributed.group.WORLD)
    job.member.teardown()


def pack_results(results: dict[int, object], rank: int) -> PackedObject:
    """Results by rank, as the caller expects them from `rank`."""
    try:
        return PackedObject(pack(results))
    except Exception as error:
        raise SerializationError(
            f"The result of rank {rank} cannot be pickled ({name_error(error)}). Return plain data, or save it to a "
            "file."
        ) from error


def _report_failure(control: socket.socket, error: BaseException, rank: int, ambient: BaseException | None) -> None:
    """Tell the caller first and then the other ranks, so that the cause reaches the caller before its effects."""
    # The caller finds the root cause of a lost connection, but only this rank can compare its plain calls with others'.
    if is_connection_error(error) and isinstance(cause := explain(error), DesyncError):
        cause.__cause__, error = error, cause
    add_forced_stacks(error)
    failure = failure_of(error, rank, ambient)
    world = World.current()
    flush_standard_streams()
    with contextlib.suppress(OSError):
        send(control, Failed(failure, is_announced=world is not None))
    if world is not None:
        world.announce_failure(failure.rank_exit)


def _drop_inherited_exit_work() -> None:
    """Keep a fork from doing its parent's exit work, such as removing the parent's temporary folders."""
    python_compat.clear_exit_functions()
    # Frozen objects are neither collected nor listed, so the parent's files are not closed or flushed here.
    gc.freeze()
    python_compat.reset_multiprocessing_after_fork()


def _do_exit_work() -> None:
    """Do what the interpreter does at exit, in its order. A real exit, with torch loaded, takes half a second."""
    with contextlib.suppress(Exception):
        python_compat.run_threading_exit_functions()
    deadline = time.monotonic() + _THREAD_JOIN_SECONDS
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))
    python_compat.run_exit_functions()
    with contextlib.suppress(Exception):
        python_compat.run_multiprocessing_finalizers()
    logging.shutdown()
    _flush_open_files()
    # Native code buffers its output in the C library.
    ctypes.CDLL(None).fflush(None)


def _flush_open_files() -> None:
    """Flush the files that the rank opened and never closed. Inherited objects are frozen, so they are not listed."""
    for obj in gc.get_objects():
        if issubclass(type(obj), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(Exception):
                obj.flush()
