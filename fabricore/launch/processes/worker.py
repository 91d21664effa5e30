"""The life of a rank that takes its jobs from the caller.

It reads its `WorkerSpec` from the control socket and takes over the caller's state. At its first run it joins the
world. It ends with `os._exit`, so it does the interpreter's exit work itself.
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
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fabricore._utils import python_compat
from fabricore._utils.env import object_limit
from fabricore._utils.text import name_error
from fabricore.collectives.communicator import any_communicator_aborted
from fabricore.collectives.world import World
from fabricore.control.peers import usable_cores
from fabricore.control.watchdog import add_forced_stacks
from fabricore.errors import DesyncError, SerializationError, UsageError
from fabricore.launch import signals
from fabricore.launch.console import debugger, display
from fabricore.launch.console.messages import ADDRESS
from fabricore.launch.failures import failure_of, is_connection_error
from fabricore.launch.forkserver import preload
from fabricore.launch.forkserver.messages import receive, send
from fabricore.launch.forkserver.reaper import use_scratch_folder
from fabricore.launch.imports import ImportWatcher, ModuleFiles, ModuleFinder
from fabricore.launch.inherit.fresh import FreshImport
from fabricore.launch.inherit.modules import RanksModules
from fabricore.launch.inherit.process import limit_thread_pools, thread_pools, use_threads
from fabricore.launch.inherit.torch_state import TorchState
from fabricore.launch.job import Job, explain
from fabricore.launch.lasting.interrupts import RunInterrupts
from fabricore.launch.lasting.modules import EditedModules
from fabricore.launch.output import flush_standard_streams, reopen_standard_streams
from fabricore.launch.processes import payload
from fabricore.launch.processes.messages import Recover, Run, RunEnded, Stop, WorkerSpec
from fabricore.launch.processes.payload import PackedObject, receive_packed
from fabricore.serialization import classes
from fabricore.serialization.pickler import Unpacker, pack

_LINGER_SECONDS = 1.0  # A finished rank stays this long at most, since closing a connection can drop unread data.
_THREAD_JOIN_SECONDS = 10.0  # For the user's threads at exit. Python would wait for ever, and the launch with it.

# Objects that must live until this process exits. gloo's destructor waits for its threads, which takes a tenth of a
# short launch, and exiting closes its sockets just as well.
_kept_until_exit: list[object] = []

# The names in `__main__` that a `%%ranks` cell has assigned. The caller's variables never replace these. It is per
# process on purpose, as `__main__` is.
own_names: set[str] = set()


def warm_up() -> None:
    """Do once, in the fork server, what every rank would otherwise repeat."""
    for name in ("fabricore.fabric", "numpy.random", "importlib.metadata"):
        importlib.import_module(name)
    thread_pools.cache_clear()
    # Changing OpenBLAS's count in a fork starts its threads again, and they spin for longer than a short launch takes.
    limit_thread_pools(1)
    # These compile regular expressions. A bad variable is reported by the caller.
    with contextlib.suppress(ValueError):
        object_limit()
    usable_cores()
    # Reading torch's settings imports more of it, and unpickling warning filters compiles their patterns.
    pickle.loads(pickle.dumps(TorchState.capture()))


def spawned_main(descriptor: str) -> None:
    """The entry point of a rank that is a new interpreter. `descriptor` is its control socket."""
    with socket.socket(fileno=int(descriptor)) as control:
        control.set_inheritable(False)
        run_rank(control)
    os._exit(0)


def run_rank(control: socket.socket, job: Job | None = None) -> None:
    """Be one rank until the caller stops it or it fails for good. Only a fork of the caller has its first `job`."""
    # A fork of a caller that is inside an `except` block inherits that exception, which is none of the rank's.
    ambient = sys.exc_info()[1]
    signals.raise_on_stop(ambient=ambient)
    signals.raise_on_sigterm()
    reopen_standard_streams()
    _drop_inherited_exit_work()
    use_scratch_folder()
    pid, terminated, worker = os.getpid(), False, None
    try:
        spec = receive(control)
        if isinstance(spec, FreshImport):
            send(control, spec.run())
        else:
            worker = _Worker(control, spec, job, ambient)
            worker.serve()
    except BaseException as error:
        if os.getpid() != pid:
            # This is a child from the user's own `os.fork`, which must not report in the rank's name.
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        terminated = isinstance(error, signals.Terminated)
        if not terminated:
            _report_last_failure(control, error, -1 if worker is None else worker.spec.rank, ambient)
        with contextlib.suppress(Exception):
            if worker is not None and worker.first_job is not None:
                worker.first_job.leave()
    for number in (signals.STOP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    # What a fresh import would do at exit, such as writing a file, is for the ranks to do.
    if worker is not None:
        _do_exit_work()
    if terminated:
        signals.die_of_sigterm()


class _Worker:
    """The loop of one rank. An exception that leaves `serve` ends the rank."""

    def __init__(
        self, control: socket.socket, spec: WorkerSpec, job: Job | None, ambient: BaseException | None
    ) -> None:
        self.spec = spec
        self.first_job = job
        self._control = control
        self._ambient = ambient
        self._pid = os.getpid()
        self._modules_at_start = len(sys.modules)
        self._module_files: ModuleFiles = {}
        self._watcher = ImportWatcher()
        self._modules = RanksModules(self._watcher, spec.device, spec.variables[ADDRESS])
        self._lacks_changes = False
        self._unpatched: list[str] = []
        self._edited = EditedModules()

    def serve(self) -> None:
        self._run_first(receive(self._control))
        assert self.first_job is not None
        if self.spec.is_lasting:
            self._serve_runs(self.first_job)
        else:
            # The only message that can arrive now is `Stop`, so there is no need to read it.
            poller = select.poll()
            poller.register(self._control, select.POLLIN)
            poller.poll(_LINGER_SECONDS * 1000)
        _kept_until_exit.append(torch.distributed.group.WORLD)
        self.first_job.leave()

    def _run_first(self, run: Run) -> None:
        """Make this process resemble the caller, join the world and call the function."""
        spec = self.spec
        # The bytes are read first, so that the caller can go on to the next rank while this one imports.
        load = receive_packed(self._control) if run.has_job else None
        spec.process_env.apply()
        os.environ.update(spec.variables)
        use_threads(spec.threads)
        debugger.install(spec.rank)
        if spec.coverage is not None:
            spec.coverage.start()
        sys.meta_path.insert(0, ModuleFinder(self._module_files))
        if load is not None:
            payload.new_main(spec.script_file)
            if spec.prepare is not None:
                spec.prepare()
        job = self.first_job = self._take_over(run, load)
        self._configure_logging(run)
        spec.torch_state.apply(spec.device, self._watcher)
        job.member.setup_environment()
        if spec.has_shell:
            display.install(self._watcher)
        packed = self._call(job)
        world = World.current()
        imported = preload.worth_importing(preload.modules_since(self._modules_at_start), spec.process_env.environment)
        rank_exit = None if spec.is_lasting or world is None else world.end_run(None)
        is_aborted, is_last = any_communicator_aborted(), not spec.is_lasting
        self._report(RunEnded(bool(packed), None, rank_exit, is_aborted, is_last, imported, self._unpatched), packed)

    def _serve_runs(self, first: Job) -> None:
        world = World.current()
        assert world is not None
        world.has_supervisor_for_runs = True
        payload.residents[:] = first.args[0], first.member
        interrupts = RunInterrupts(world, first.member, self._ambient)
        self._edited.add_new()
        while not isinstance(message := receive(self._control), Stop):
            if isinstance(message, Recover):
                first.member.recover()
                self._report(RunEnded(), None)
            else:
                self._run_again(message, world, interrupts)

    def _run_again(self, run: Run, world: World, interrupts: RunInterrupts) -> None:
        load, packed, failure = receive_packed(self._control), None, None
        world.begin_run()
        try:
            self._configure_logging(run)
            packed = interrupts.call(lambda: self._call(self._take_over(run, load)))
        except BaseException as error:
            if isinstance(error, signals.Terminated) or os.getpid() != self._pid or World.current() is not world:
                raise
            failure = failure_of(error, world.rank, self._ambient)
            display.finish_figures()
        if World.current() is not world:
            raise UsageError(f"rank {world.rank} has left its world. Leave `teardown` to `stop()`.")
        self._modules.job = None
        self._edited.add_new()
        rank_exit = world.end_run(None if failure is None else failure.rank_exit)
        is_aborted = any_communicator_aborted()
        self._report(RunEnded(bool(packed), failure, rank_exit, is_aborted, lacks_changes=self._lacks_changes), packed)

    def _take_over(self, run: Run, load: Callable[[torch.device], Unpacker] | None) -> Job:
        """Unpickle the job, and get what the caller has set in the modules which that imports."""
        job, self._modules.job = self.first_job, None
        self._module_files.update(run.module_files)
        if run.process_news is not None:
            run.process_news.apply(self.spec.variables)
        self._lacks_changes = bool(run.changes)
        with self._watcher.held():
            if run.survey is not None:
                self._modules.add(run.survey)
                self._unpatched = self._modules.unpatched_libraries() if job is None else []
            self._watcher.add_pending(self._edited.reload())
            if load is not None:
                unpacker = load(self.spec.device)
                with _defining(run.class_names) as namespace:
                    job, _, (script, its_classes) = unpacker.load()
                    namespace.update(script)
                self._modules.job = unpacker
                if self.spec.one_node:
                    classes.share(its_classes)
            for changes in run.changes:
                self._modules.apply(changes)
            self._lacks_changes = False
        assert isinstance(job, Job)
        return job

    def _configure_logging(self, run: Run) -> None:
        if run.logging is not None:
            run.logging.apply(self._watcher, self.spec.variables[ADDRESS])

    def _call(self, job: Job) -> PackedObject | None:
        """Call the function, and pickle the results that the caller wants from this rank."""
        spec, result = self.spec, job.call()
        display.finish_figures()
        if (world := World.current()) is not None:
            # The others would otherwise be told that this rank never makes the calls that are still in its queues.
            world.drain()
        if spec.one_node:
            return _pack_results({spec.rank: result}, spec.rank) if job.all_results or spec.rank == 0 else None
        # Every node's caller returns the same results, but has a control socket only to the ranks of its own node.
        shared = job.share(result)
        return _pack_results(dict(enumerate(shared)), spec.rank) if spec.is_first_on_node else None

    def _report(self, message: RunEnded, packed: PackedObject | None) -> None:
        flush_standard_streams()
        send(self._control, message)
        if packed is not None:
            packed.send(self._control)


@contextlib.contextmanager
def _defining(class_names: list[str]) -> Iterator[dict[str, Any]]:
    """A block in which the caller's definitions enter `__main__`, apart from those that the rank has its own of."""
    namespace = vars(sys.modules["__main__"])
    own = {name: namespace[name] for name in own_names if name in namespace}
    # A class is looked up by its token and then by its name, which would find the form from before an edit.
    for name in class_names:
        namespace.pop(name, None)
    try:
        yield namespace
    finally:
        namespace.update(own)


def _pack_results(results: dict[int, object], rank: int) -> PackedObject:
    """Results by rank, as the caller expects them from `rank`."""
    try:
        return PackedObject(pack(results))
    except Exception as error:
        raise SerializationError(
            f"The result of rank {rank} cannot be pickled ({name_error(error)}). Return plain data, or save it to a "
            "file."
        ) from error


def _report_last_failure(
    control: socket.socket, error: BaseException, rank: int, ambient: BaseException | None
) -> None:
    """Tell the caller first and then the other ranks, so that the cause reaches the caller before its effects."""
    # The caller finds the root cause of a lost connection, but only this rank can compare its plain calls with others'.
    if is_connection_error(error) and isinstance(cause := explain(error), DesyncError):
        cause.__cause__, error = error, cause
    add_forced_stacks(error)
    failure = failure_of(error, rank, ambient)
    world = World.current()
    flush_standard_streams()
    with contextlib.suppress(OSError):
        # Before it has joined the world, a rank cannot tell the others itself.
        event = failure.rank_exit.for_the_event_log() if world is None else None
        send(control, RunEnded(failure=failure, rank_exit=event, is_last=True))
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
