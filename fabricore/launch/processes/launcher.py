"""`launch(fn)`: run a job in new processes and supervise them. When it returns or raises, no child lives."""

import contextlib
import functools
import os
import resource
import socket
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fabricore._utils.accelerator import cuda_driver_has_started
from fabricore._utils.env import read_choice, read_variable
from fabricore._utils.text import name_error
from fabricore.control.watchdog import log
from fabricore.errors import RankDiedError, SerializationError, UsageError
from fabricore.launch.config import LaunchConfig
from fabricore.launch.console.debugger import wants_post_mortem
from fabricore.launch.console.host import running_shell
from fabricore.launch.forkserver import client, messages
from fabricore.launch.forkserver.client import ReaperHandle
from fabricore.launch.inherit.coverage import Measurement
from fabricore.launch.inherit.patches import find_suspects
from fabricore.launch.inherit.process import GlobalState, ProcessEnv, threads_per_rank, working_directory
from fabricore.launch.inherit.script_setup import ScriptSetup
from fabricore.launch.job import Job
from fabricore.launch.output import fill_closed_descriptors
from fabricore.launch.processes.messages import WorkerSpec
from fabricore.launch.processes.payload import Payload, pack_job
from fabricore.launch.processes.supervisor import Supervisor
from fabricore.launch.processes.worker import run_rank, spawned_main
from fabricore.launch.script.hydra import HydraJob, current_job
from fabricore.launch.signals import DeferredSignals
from fabricore.launch.store import LaunchStore, check_variables, open_launch_store
from fabricore.serialization import classes

AnySupervisor = TypeVar("AnySupervisor", bound=Supervisor)

_DESCRIPTORS_PER_RANK = 6  # Two pipes, the control socket and a connection to the store, with two to spare.
_OTHER_DESCRIPTORS = 512  # Left for the caller's own files: half of the usual soft limit.

# Lets the pytest plugin run something in each rank before the job's modules are imported.
rank_preparation: ContextVar[Callable[[], None] | None] = ContextVar("rank_preparation", default=None)

# The Hydra jobs in which this process has started ranks, with `None` for outside any. It is per process on purpose:
# script mode runs the whole script again, and so would repeat the earlier launches of every `Fabric`.
_launched_in: set[HydraJob | None] = set()


def has_launched() -> bool:
    """Whether another run of this script would repeat a launch. Of a Hydra multirun, only the current job is run."""
    return not _launched_in.isdisjoint({None, current_job()})


def record_launch(hydra_job: HydraJob | None) -> None:
    """Record for `has_launched` that ranks were started, and in which job."""
    _launched_in.add(hydra_job)


def launch_function(job: Job, config: LaunchConfig, fork_caller: bool) -> list[Any]:
    """Run the job on this node's ranks, and return the results that it wants, by rank.

    With `fork_caller`, the ranks are forks of this process and the job is not pickled. If a rank fails, this raises
    the root cause. If one dies, all are started again, up to `config.max_restarts` times.
    """
    payload, global_state = prepare_launch(job, config, fork_caller)
    restart_count = 0
    with room_for_descriptors(len(config.devices)), DeferredSignals() as deferred:
        while True:
            try:
                return Attempt(job, config, payload, global_state, deferred).run(restart_count)
            except RankDiedError as error:
                # With `remote_rank`, a live rank raised this error, for example from a launch of its own.
                if restart_count == config.max_restarts or hasattr(error, "remote_rank") or deferred.any_received:
                    raise
                restart_count += 1
                log.warning(
                    "%s Starting the ranks again (restart %d of %d).", error, restart_count, config.max_restarts
                )


def prepare_launch(job: Job, config: LaunchConfig, fork_caller: bool) -> tuple[Payload | None, GlobalState]:
    """Check what can be checked before any rank starts, and capture what the ranks take from this process."""
    check_variables(config)
    wants_post_mortem()
    fill_closed_descriptors()
    if fork_caller:
        _check_can_fork(config)
    payload = None if fork_caller else pack_job(job)
    global_state = GlobalState.capture()
    record_launch(current_job())
    return payload, global_state


def unpickle_results(loads: list[Callable[..., dict[int, Any]]]) -> list[Any]:
    """From a supervisor's `results` to a list by rank."""
    try:
        results = {rank: result for load in loads for rank, result in load().items()}
    except Exception as cause:
        raise SerializationError(f"A rank's result cannot be unpickled here: {name_error(cause)}") from cause
    return [results[rank] for rank in sorted(results)]


def _check_can_fork(config: LaunchConfig) -> None:
    """Raise `UsageError` if this process holds something that the ranks need and that does not survive a fork."""
    uses_cuda = any(device.type == "cuda" for device in config.devices)
    if torch.cuda.is_initialized() or (uses_cuda and cuda_driver_has_started()):
        raise UsageError('CUDA is initialised in this process, so its forks cannot use it. Use strategy="ddp".')
    if dist.is_initialized():
        raise UsageError('This process has a process group, which would not survive a fork. Use strategy="ddp".')


def room_for_descriptors(ranks: int) -> contextlib.ExitStack:
    """Raise the soft limit on open files for the length of a launch, if that many ranks could exceed it."""
    stack = contextlib.ExitStack()
    soft, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS_PER_RANK * ranks + _OTHER_DESCRIPTORS
    if soft != resource.RLIM_INFINITY and soft < wanted:
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    return stack


class Attempt:
    """One start of the ranks, with a reaper, a store and a supervisor of its own. A restart is a new attempt."""

    def __init__(
        self,
        job: Job,
        config: LaunchConfig,
        payload: Payload | None,
        global_state: GlobalState,
        deferred: DeferredSignals,
    ) -> None:
        self._job = job
        self._config = config
        # `None` if the ranks are forks of the caller.
        self._payload = payload
        self._global_state = global_state
        self._deferred = deferred
        # Set if the ranks are new interpreters.
        self._command: messages.Command | None = None
        self._inherited_classes: list[type] = []

    def run(self, restart_count: int) -> list[Any]:
        """Return the wanted results by rank, or raise the root cause, once every process has gone."""
        with contextlib.ExitStack() as stack:
            supervisor = self.start(stack, Supervisor, restart_count)
            while supervisor.running:
                self._deferred.forward(supervisor)
                supervisor.step()
            self._deferred.forward(supervisor)
        if self._deferred.any_fatal:
            return []
        if (error := supervisor.error()) is not None:
            raise error
        return unpickle_results(supervisor.results)

    def start(self, stack: contextlib.ExitStack, kind: type[AnySupervisor], restart_count: int = 0) -> AnySupervisor:
        """Start the ranks and give them their work, unless a fatal signal comes first. Closing `stack` ends them."""
        # The supervisor closes last, so that it forwards what the ranks' children wrote until they were ended.
        closed_last = stack.enter_context(contextlib.ExitStack())
        # The reaper starts before the store, whose sockets and threads a fork of the caller must not inherit. It also
        # ends before the store, so that no rank sees the store vanish.
        after_reaper = stack.enter_context(contextlib.ExitStack())
        reaper = stack.enter_context(self._start_reaper())
        with self._deferred.interruptible() if self._config.num_nodes > 1 else contextlib.nullcontext():
            store = after_reaper.enter_context(open_launch_store(self._config))
        closed_last.callback(store.summarise_trace)
        supervisor = closed_last.enter_context(contextlib.closing(kind(reaper, store)))
        supervisor.listen_to(self._deferred)
        self._start_ranks(supervisor, reaper, store, restart_count)
        return supervisor

    def _start_reaper(self) -> contextlib.AbstractContextManager[ReaperHandle]:
        """Choose how the ranks come to be: as forks of the caller or of the fork server, or as new interpreters."""
        if self._payload is None:
            # Classes get their tokens before the fork, so that a result's class maps back to the caller's own.
            self._inherited_classes = classes.tokenize_all()
            return client.forked_reaper(self._run_forked_rank)
        if read_choice("FABRICORE_START", "auto", "spawn") == "auto" and sys.platform == "linux":
            return client.fork_server_reaper(self._payload.needs)
        arguments = client.boot_command(spawned_main.__module__, spawned_main.__name__)
        self._command = messages.Command(arguments, dict(os.environ), working_directory())
        return client.command_reaper()

    def _run_forked_rank(self, control: socket.socket) -> None:
        if self._config.num_nodes == 1:
            classes.share(self._inherited_classes)
        run_rank(control, self._job)

    def _start_ranks(
        self, supervisor: Supervisor, reaper: ReaperHandle, store: LaunchStore, restart_count: int
    ) -> None:
        while not reaper.is_ready and not self._deferred.any_fatal:
            supervisor.step()
        if self._deferred.any_fatal:
            return
        for rank in self._config.ranks:
            supervisor.start(rank, self._command, is_script=False, reads_stdin=rank == self._config.ranks[0])
            # Unread answers would fill the socket, and the reaper and the caller would then block on each other.
            supervisor.step(0)
        self._send_work(supervisor, store, restart_count)

    def _send_work(self, supervisor: Supervisor, store: LaunchStore, restart_count: int) -> None:
        """Send each rank its `WorkerSpec` and, unless it is a fork of the caller, the job."""
        config, payload = self._config, self._payload
        # OpenMP's threads do not survive a fork, so a fork of a caller that has used them hangs with more than one.
        threads = 1 if payload is None else threads_per_rank(len(config.devices))
        make_spec = functools.partial(
            WorkerSpec,
            one_node=config.num_nodes == 1,
            threads=threads,
            process_env=ProcessEnv.capture(),
            global_state=self._global_state,
            module_files=payload.module_files if payload else {},
            script_file=payload.script_file if payload else None,
            script_setup=ScriptSetup.capture() if payload else None,
            prepare=rank_preparation.get(),
            coverage=Measurement.capture(),
            has_shell=running_shell() is not None,
        )
        for rank, device in zip(config.ranks, config.devices, strict=True):
            variables = store.variables(rank, restart_count) | supervisor.console.variables
            if not read_variable("OMP_NUM_THREADS"):
                variables["OMP_NUM_THREADS"] = str(threads)
            spec = make_spec(rank=rank, is_first_on_node=rank == config.ranks[0], device=device, variables=variables)
            # A rank that is dead already is reported by the reaper.
            with contextlib.suppress(ConnectionError):
                if (control := supervisor.control_of(rank)) is not None:
                    messages.send(control, spec)
                    if payload is not None:
                        payload.job.send(control)
        if payload is not None and 0 in config.ranks and (control := supervisor.control_of(0)) is not None:
            # The search takes tens of milliseconds, which the ranks spend on their imports and on meeting.
            with contextlib.suppress(ConnectionError):
                messages.send(control, find_suspects(self._job.function))
