"""`launch(fn)`: run a job in fresh processes and supervise them. When it returns or raises, no child lives."""

import contextlib
import functools
import os
import resource
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from fabricore._utils.env import read_choice, read_variable
from fabricore._utils.text import name_error
from fabricore.control.watchdog import log
from fabricore.errors import RankDiedError, SerializationError, UsageError
from fabricore.launch.config import LaunchConfig
from fabricore.launch.forkserver import client, messages
from fabricore.launch.forkserver.client import ReaperHandle
from fabricore.launch.forkserver.reaper import Command
from fabricore.launch.interruptions import Interruptions
from fabricore.launch.job import Job
from fabricore.launch.store import LaunchStore, check_variables, open_launch_store
from fabricore.launch.supervisor import Supervisor
from fabricore.launch.worker import main as worker
from fabricore.launch.worker.inheritance import ProcessEnv, State, threads_per_rank, working_directory
from fabricore.launch.worker.payload import Payload, pack_job
from fabricore.serialization import classes

# Lets the pytest plugin run something in each rank before the job's modules are imported.
rank_preparation: ContextVar[Callable[[], None] | None] = ContextVar("rank_preparation", default=None)
# How many launches this process has made.
count = 0


def launch_function(job: Job, plan: LaunchConfig, fork_caller: bool) -> list[Any]:
    """The wanted results, by rank."""
    global count
    check_variables(plan)
    if fork_caller:
        _check_can_fork()
    payload = None if fork_caller else pack_job(job)
    state = State.capture()
    count += 1
    restart_count = 0
    with _room_for_descriptors(len(plan.devices)), Interruptions() as interruptions:
        while True:
            try:
                return _Attempt(job, plan, payload, state, interruptions).run(restart_count)
            except RankDiedError as error:
                if restart_count == plan.max_restarts or hasattr(error, "remote_rank") or interruptions.any_so_far:
                    raise
                restart_count += 1
                log.warning("%s Starting the ranks again (restart %d of %d).", error, restart_count, plan.max_restarts)


def _check_can_fork() -> None:
    if torch.cuda.is_initialized():
        raise UsageError('CUDA is initialised in this process, so its forks cannot use it. Use strategy="ddp".')
    if dist.is_initialized():
        raise UsageError('This process has a process group, which would not survive a fork. Use strategy="ddp".')


def _room_for_descriptors(ranks: int) -> contextlib.ExitStack:
    """The caller holds four descriptors a rank, and the usual soft limit is 1,024."""
    stack = contextlib.ExitStack()
    soft, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 6 * ranks + 512
    if soft != resource.RLIM_INFINITY and soft < wanted:
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    return stack


class _Attempt:
    def __init__(
        self, job: Job, plan: LaunchConfig, payload: Payload | None, state: State, interruptions: Interruptions
    ) -> None:
        self._job = job
        self._plan = plan
        self._payload = payload
        self._state = state
        self._interruptions = interruptions
        self._command: Command | None = None
        self._inherited_classes: list[type] = []

    def run(self, restart_count: int) -> list[Any]:
        with contextlib.ExitStack() as stack:
            # The supervisor closes last, so that it relays what the ranks' children wrote until they were ended.
            last = stack.enter_context(contextlib.ExitStack())
            # The keeper comes before the store, whose sockets and threads a fork of the caller must not inherit.
            with contextlib.ExitStack() as keeping:
                lease = keeping.enter_context(self._keeper())
                with self._interruptions.breaking_in() if self._plan.num_nodes > 1 else contextlib.nullcontext():
                    venue = stack.enter_context(open_launch_store(self._plan))
                last.callback(venue.summarise_trace)
                supervisor = last.enter_context(contextlib.closing(Supervisor(lease, venue)))
                self._supervise(supervisor, lease, venue, restart_count)
        if self._interruptions.are_fatal:
            return []
        if (error := supervisor.error()) is not None:
            raise error
        try:
            results = {rank: result for load in supervisor.results for rank, result in load().items()}
        except Exception as cause:
            raise SerializationError(f"A rank's result cannot be unpickled here: {name_error(cause)}") from cause
        return [results[rank] for rank in sorted(results)]

    def _keeper(self) -> contextlib.AbstractContextManager[ReaperHandle]:
        if self._payload is None:
            self._inherited_classes = classes.tokenize_all()
            return client.fork_keeper(self._forked_rank)
        if read_choice("FABRICORE_START", "auto", "spawn") == "auto" and sys.platform == "linux":
            return client.template_keeper()
        self._command = Command(
            client.boot_command("worker.main", "spawned_main"), dict(os.environ), working_directory()
        )
        return client.command_keeper()

    def _forked_rank(self, control: Any) -> None:
        if self._plan.num_nodes == 1:
            classes.share(self._inherited_classes)
        worker.main(control, self._job)

    def _supervise(self, supervisor: Supervisor, lease: ReaperHandle, venue: LaunchStore, restart_count: int) -> None:
        while not lease.is_ready and not self._interruptions.are_fatal:
            supervisor.step()
        if self._interruptions.are_fatal:
            return
        plan, payload = self._plan, self._payload
        for rank in plan.ranks:
            supervisor.start(rank, self._command, is_script=False, reads_stdin=rank == plan.ranks[0])
            supervisor.step(0)
        threads = 1 if payload is None else threads_per_rank(len(plan.devices))
        assign = functools.partial(
            worker.WorkerSpec,
            one_node=plan.num_nodes == 1,
            threads=threads,
            surroundings=ProcessEnv.capture(),
            state=self._state,
            module_files=payload.module_files if payload else {},
            script_file=payload.script_file if payload else None,
            prepare=rank_preparation.get(),
        )
        for rank, device in zip(plan.ranks, plan.devices, strict=True):
            variables = venue.variables(rank, restart_count)
            if not read_variable("OMP_NUM_THREADS"):
                variables["OMP_NUM_THREADS"] = str(threads)
            assignment = assign(rank=rank, is_first_on_node=rank == plan.ranks[0], device=device, variables=variables)
            # A rank that is dead already is reported by the keeper.
            with contextlib.suppress(ConnectionError):
                if (control := supervisor.control_of(rank)) is not None:
                    messages.send(control, assignment)
                    if payload is not None:
                        payload.shipment.send(control)
        while supervisor.running:
            self._interruptions.pass_on(supervisor)
            supervisor.step()
