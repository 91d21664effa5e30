"""Starting ranks in new processes, giving them runs and stopping them. Once they are stopped, no child lives."""

import contextlib
import functools
import math
import os
import resource
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fabricore._utils.accelerator import cuda_driver_has_started
from fabricore._utils.env import read_choice, read_variable
from fabricore._utils.python_compat import add_note
from fabricore._utils.text import name_error
from fabricore.control.watchdog import log
from fabricore.errors import FabricoreError, RankDiedError, SerializationError, UsageError, copy_error
from fabricore.launch.config import LaunchConfig
from fabricore.launch.console.debugger import wants_post_mortem
from fabricore.launch.console.host import running_shell
from fabricore.launch.forkserver import client, messages
from fabricore.launch.forkserver.client import ReaperHandle
from fabricore.launch.inherit import libraries
from fabricore.launch.inherit.coverage import Measurement
from fabricore.launch.inherit.process import threads_per_rank, working_directory
from fabricore.launch.job import Job
from fabricore.launch.lasting.ranks import stopped_error
from fabricore.launch.output import fill_closed_descriptors
from fabricore.launch.preemption import STOP_REQUESTED
from fabricore.launch.processes.inheritance import Inheritance
from fabricore.launch.processes.messages import Recover, Run, WorkerSpec
from fabricore.launch.processes.payload import Payload
from fabricore.launch.processes.supervisor import EXIT_SECONDS, Supervisor
from fabricore.launch.processes.worker import run_rank, spawned_main
from fabricore.launch.script.hydra import HydraJob, current_job
from fabricore.launch.signals import DeferredSignals
from fabricore.launch.store import check_variables, open_launch_store
from fabricore.serialization import classes
from fabricore.serialization.buffers import CPU
from fabricore.serialization.pickler import Unpacker

_DESCRIPTORS_PER_RANK = 6  # Two pipes, the control socket and a connection to the store, with two to spare.
_OTHER_DESCRIPTORS = 512  # Left for the caller's own files: half of the usual soft limit.

_STATE_IS_GONE = "All ranks have been ended, and their state is gone. Call `fabric.start()` for new ones."

# The Hydra jobs in which this process has started ranks, with `None` for outside any. It is per process on purpose:
# script mode runs the whole script again, and so would repeat the earlier launches of every `Fabric`.
_launched_in: set[HydraJob | None] = set()


def has_launched() -> bool:
    """Whether another run of this script would repeat a launch. Of a Hydra multirun, only the current job is run."""
    return not _launched_in.isdisjoint({None, current_job()})


def record_launch(hydra_job: HydraJob | None) -> None:
    """Record for `has_launched` that ranks were started, and in which job."""
    _launched_in.add(hydra_job)


class ProcessLauncher:
    """Makes the ranks of this node processes of their own.

    Args:
        config: The ranks.
        forks_caller: Whether they are forks of this process, so that their first job is not pickled.
    """

    def __init__(self, config: LaunchConfig, forks_caller: bool) -> None:
        self._config, self._forks_caller = config, forks_caller
        self.meets_other_callers = config.num_nodes > 1

    def launch(self, job: Job) -> list[Any]:
        """Start, run and stop. If a rank dies, that is done again, up to `max_restarts` times."""
        config, inheritance = self._config, self._prepare(job)
        restart_count, is_stop_requested = 0, False
        with DeferredSignals() as deferred:
            while True:
                ranks = _Processes(job, config, inheritance, is_lasting=False)
                try:
                    ranks.start(deferred, restart_count, is_stop_requested)
                    ranks.run_first(deferred)
                    ranks.stop(deferred)
                    return [] if deferred.any_fatal else ranks.results()
                except RankDiedError as error:
                    # With `remote_rank`, a live rank raised this error, for example from a launch of its own.
                    if restart_count == config.max_restarts or hasattr(error, "remote_rank") or deferred.any_received:
                        raise
                    restart_count += 1
                    is_stop_requested |= ranks.is_stop_requested or deferred.has_had_sigusr1
                    deferred.forget_user_signals()
                    log.warning(
                        "%s Starting the ranks again (restart %d of %d).", error, restart_count, config.max_restarts
                    )
                finally:
                    ranks.close()

    def start(self, job: Job) -> "LastingProcesses":
        """Start lasting ranks, and return once they have joined their world and run `job`."""
        if self._config.num_nodes > 1:
            raise UsageError(
                "`start` cannot keep ranks on several nodes from a caller on each. Run the script under torchrun or "
                'srun, or pass a strategy with start_method="popen".'
            )
        inheritance = self._prepare(job)
        ranks = _Processes(job, self._config, inheritance, is_lasting=True)
        with DeferredSignals() as deferred, contextlib.ExitStack() as stack:
            stack.callback(ranks.close)
            ranks.start(deferred)
            ranks.run_first(deferred)
            if deferred.any_fatal or ranks.supervisor.failed_at is not None:
                ranks.stop(deferred)
            if not deferred.any_fatal:
                ranks.results()
                stack.pop_all()
        return LastingProcesses(ranks, inheritance)

    def _prepare(self, job: Job) -> Inheritance:
        """Check what can be checked before any rank starts, and capture what the ranks take from this process."""
        check_variables(self._config)
        wants_post_mortem()
        fill_closed_descriptors()
        if self._forks_caller:
            _check_can_fork(self._config)
        inheritance = Inheritance(job, self._forks_caller)
        record_launch(current_job())
        return inheritance


def _check_can_fork(config: LaunchConfig) -> None:
    """Raise `UsageError` if this process holds something that the ranks need and that does not survive a fork."""
    uses_cuda = any(device.type == "cuda" for device in config.devices)
    if torch.cuda.is_initialized() or (uses_cuda and cuda_driver_has_started()):
        raise UsageError('CUDA is initialised in this process, so its forks cannot use it. Use strategy="ddp".')
    if dist.is_initialized():
        raise UsageError('This process has a process group, which would not survive a fork. Use strategy="ddp".')


def _room_for_descriptors(ranks: int) -> contextlib.ExitStack:
    """Raise the soft limit on open files for the length of a launch, if that many ranks could exceed it."""
    stack = contextlib.ExitStack()
    soft, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS_PER_RANK * ranks + _OTHER_DESCRIPTORS
    if soft != resource.RLIM_INFINITY and soft < wanted:
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    return stack


class _Processes:
    """One start of the ranks, with a reaper, a store and a supervisor of its own. A restart is a new one.

    Its methods take the signals that the caller is holding back meanwhile, and forward them.
    """

    supervisor: Supervisor

    def __init__(self, job: Job, config: LaunchConfig, inheritance: Inheritance, is_lasting: bool) -> None:
        self.is_stop_requested = False
        self._job, self._config, self._inheritance, self._is_lasting = job, config, inheritance, is_lasting
        self._resources = contextlib.ExitStack()
        # Set if the ranks are new interpreters.
        self._command: messages.Command | None = None
        self._inherited_classes: list[type] = []

    def start(self, deferred: DeferredSignals, restart_count: int = 0, is_stop_requested: bool = False) -> None:
        """Start the ranks and tell them who they are, unless a fatal signal comes first."""
        config, stack = self._config, self._resources
        stack.enter_context(_room_for_descriptors(len(config.devices)))
        # The supervisor closes last, so that it forwards what the ranks' children wrote until they were ended.
        closed_last = stack.enter_context(contextlib.ExitStack())
        # The reaper starts before the store, whose sockets and threads a fork of the caller must not inherit. It also
        # ends before the store, so that no rank sees the store vanish.
        after_reaper = stack.enter_context(contextlib.ExitStack())
        reaper = stack.enter_context(self._start_reaper())
        with deferred.interruptible() if config.num_nodes > 1 else contextlib.nullcontext():
            store = self._store = after_reaper.enter_context(open_launch_store(config))
        closed_last.callback(store.summarise_trace)
        supervisor = self.supervisor = Supervisor(reaper, store, self._is_lasting)
        closed_last.callback(supervisor.close)
        supervisor.listen_to(deferred)
        self._inheritance.serve(supervisor, self._command)
        supervisor.step()
        if not reaper.is_ready and self._inheritance.payload is not None:
            # The first search of this process's modules takes long. It is kept, so make it while a new server starts.
            libraries.search_all()
        while not reaper.is_ready and not deferred.any_fatal:
            supervisor.step()
        if deferred.any_fatal:
            return
        for rank in config.ranks:
            supervisor.start(rank, self._command, is_script=False, reads_stdin=rank == config.ranks[0])
            # Unread answers would fill the socket, and the reaper and the caller would then block on each other.
            supervisor.step(0)
        self._send_specs(restart_count, {STOP_REQUESTED: "1"} if is_stop_requested else {})

    def run_first(self, deferred: DeferredSignals) -> None:
        self.run(deferred, self._inheritance.first_run(), self._inheritance.payload)
        self._inheritance.modules.acquit(self.supervisor.unpatched)

    def run(self, deferred: DeferredSignals, message: Run | Recover, payload: Payload | None = None) -> None:
        """Send the message, and wait until every rank has answered or ended."""
        supervisor = self.supervisor
        supervisor.listen_to(deferred)
        # A rank may have died while nobody was watching.
        supervisor.step(0)
        if not supervisor.is_ending:
            supervisor.begin_run(message, payload.job if payload else None)
        while supervisor.busy:
            deferred.forward(supervisor)
            supervisor.step()
        deferred.forward(supervisor)

    def stop(self, deferred: DeferredSignals) -> None:
        """Let the ranks leave their world and do their exit work. A failure in that is one of the last run."""
        supervisor = self.supervisor
        supervisor.listen_to(deferred)
        try:
            supervisor.dismiss(math.inf if supervisor.is_ending else EXIT_SECONDS)
            while supervisor.running:
                deferred.forward(supervisor)
                supervisor.step()
            deferred.forward(supervisor)
            if supervisor.failed_at is not None and self._config.max_restarts:
                # `post` waits until the log has been read.
                self._store.monitor.post(None)
                self.is_stop_requested = self._store.monitor.is_stop_requested
        finally:
            self.close()

    def close(self) -> None:
        """Kill what is left. May be repeated."""
        self._resources.close()

    def results(self) -> list[Any]:
        """The wanted results of the run by rank. Raises the root cause if it has failed."""
        error, loads = self.supervisor.error(), self.supervisor.results
        self.supervisor.forget_run()
        if error is not None:
            raise error
        return _unpickle_results(loads)

    def _start_reaper(self) -> contextlib.AbstractContextManager[ReaperHandle]:
        """Choose how the ranks come to be: as forks of the caller or of the fork server, or as new interpreters."""
        if self._inheritance.payload is None:
            # Classes get their tokens before the fork, so that a result's class maps back to the caller's own.
            self._inherited_classes = classes.tokenize_all()
            return client.forked_reaper(self._run_forked_rank)
        if read_choice("FABRICORE_START", "auto", "spawn") == "auto" and sys.platform == "linux":
            return client.fork_server_reaper()
        arguments = client.boot_command(spawned_main.__module__, spawned_main.__name__)
        self._command = messages.Command(arguments, dict(os.environ), working_directory())
        return client.command_reaper()

    def _run_forked_rank(self, control: socket.socket) -> None:
        if self._config.num_nodes == 1:
            classes.share(self._inherited_classes)
        run_rank(control, self._job)

    def _send_specs(self, restart_count: int, more_variables: dict[str, str]) -> None:
        config, inheritance = self._config, self._inheritance
        # OpenMP's threads do not survive a fork, so a fork of a caller that has used them hangs with more than one.
        threads = 1 if inheritance.payload is None else threads_per_rank(len(config.devices))
        make_spec = functools.partial(
            WorkerSpec,
            one_node=config.num_nodes == 1,
            is_lasting=self._is_lasting,
            threads=threads,
            process_env=inheritance.process_env,
            torch_state=inheritance.torch_state,
            script_file=getattr(sys.modules["__main__"], "__file__", None),
            prepare=inheritance.prepare,
            coverage=Measurement.capture(),
            has_shell=running_shell() is not None,
        )
        for rank, device in zip(config.ranks, config.devices, strict=True):
            variables = self._store.variables(rank, restart_count) | self.supervisor.console.variables | more_variables
            if not read_variable("OMP_NUM_THREADS"):
                variables["OMP_NUM_THREADS"] = str(threads)
            spec = make_spec(rank=rank, is_first_on_node=rank == config.ranks[0], device=device, variables=variables)
            self.supervisor.send(rank, spec)


def _unpickle_results(loads: list[Callable[[torch.device], Unpacker]]) -> list[Any]:
    try:
        results = {rank: result for load in loads for rank, result in load(CPU).load().items()}
    except Exception as cause:
        raise SerializationError(f"A rank's result cannot be unpickled here: {name_error(cause)}") from cause
    return [results[rank] for rank in sorted(results)]


class LastingProcesses:
    """The `Ranks` of a `ProcessLauncher`. There is no thread, so the caller is idle between runs."""

    is_in_place = False

    def __init__(self, processes: _Processes, inheritance: Inheritance) -> None:
        self.end: Exception | None = None
        self._processes, self._inheritance = processes, inheritance
        self._pid = os.getpid()
        self._lock = threading.Lock()

    def run(self, job: Job) -> list[Any]:
        if os.getpid() != self._pid:
            raise UsageError("Lasting ranks can be used only in the process that started them, and this is a fork.")
        with self._lock:
            if self.end is not None:
                raise copy_error(self.end)  # type: ignore[arg-type]
            run, payload = self._inheritance.next_run(job)
            with DeferredSignals() as deferred:
                try:
                    error, loads = self._run_and_recover(deferred, run, payload)
                except BaseException:
                    self.end = UsageError(_STATE_IS_GONE)
                    self._processes.close()
                    raise
                finally:
                    self._inheritance.modules.job = None
        if error is None:
            return _unpickle_results(loads)
        try:
            raise error
        finally:
            # The traceback holds this frame, and the cycle would keep the exception's tensors until a collection.
            del error

    def stop(self) -> None:
        if os.getpid() == self._pid:
            with self._lock, DeferredSignals() as deferred:
                if self.end is None:
                    self.end = stopped_error()
                    self._processes.stop(deferred)

    def _run_and_recover(
        self, deferred: DeferredSignals, run: Run, payload: Payload
    ) -> tuple[BaseException | None, list[Callable[[torch.device], Unpacker]]]:
        processes, supervisor = self._processes, self._processes.supervisor
        processes.run(deferred, run, payload)
        error, loads, needs_recovery = None, supervisor.results, supervisor.needs_recovery
        if supervisor.lacks_changes:
            self._inheritance.modules.repeat_news()
        if not supervisor.is_ending:
            error = supervisor.error()
            supervisor.forget_run()
            if needs_recovery:
                processes.run(deferred, Recover())
        if not (supervisor.is_ending or deferred.is_terminated):
            supervisor.forget_run()
            supervisor.finish_output()
            return error, loads
        processes.stop(deferred)
        self.end = UsageError(f"An earlier run has failed for good. {_STATE_IS_GONE}")
        if deferred.any_fatal and not deferred.is_terminated:
            log.warning(_STATE_IS_GONE)
        return self._final_error(error), []

    def _final_error(self, of_run: BaseException | None) -> BaseException:
        """The failure that has ended the ranks. `of_run` may be what left them unable to recover."""
        error = self._processes.supervisor.error() or FabricoreError("The ranks have ended.")
        if of_run is not None and not isinstance(error, RankDiedError) and error.args != of_run.args:
            add_note(of_run, str(error))
            error = of_run
        if isinstance(error, FabricoreError):
            error.args = (f"{error} {_STATE_IS_GONE}",)
        else:
            add_note(error, _STATE_IS_GONE)
        if isinstance(error, RankDiedError):
            self.end = copy_error(error)
        return error
