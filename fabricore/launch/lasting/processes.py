"""Lasting ranks in processes of their own."""

import contextlib
import os
import sys
import threading
from dataclasses import replace
from types import FunctionType
from typing import Any

from fabricore._utils.python_compat import add_note
from fabricore.control.watchdog import log
from fabricore.errors import FabricoreError, RankDiedError, UsageError, copy_error
from fabricore.launch.config import LaunchConfig
from fabricore.launch.console.debugger import POST_MORTEM
from fabricore.launch.inherit.process import notebook_cells, working_directory
from fabricore.launch.job import Job
from fabricore.launch.lasting import worker
from fabricore.launch.lasting.messages import Recover, Run, Stop
from fabricore.launch.lasting.ranks import stopped_error
from fabricore.launch.lasting.supervisor import RunSupervisor
from fabricore.launch.processes.launcher import Attempt, prepare_launch, room_for_descriptors, unpickle_results
from fabricore.launch.processes.payload import Payload, can_pickle, pack_job
from fabricore.launch.signals import DeferredSignals

_STATE_IS_GONE = "All ranks have been ended, and their state is gone. Call `fabric.start()` for new ones."


class ProcessRunner:
    """Starts the ranks, and returns once they have joined their world. It has no thread, so it is idle between runs.

    Args:
        job: Any job of the `Fabric`. Its function is not called.
        config: The ranks.
        fork_caller: Whether they are forks of this process.
    """

    is_in_place = False

    def __init__(self, job: Job, config: LaunchConfig, fork_caller: bool) -> None:
        if config.num_nodes > 1:
            raise UsageError(
                "`start` cannot keep ranks on several nodes from a caller on each. Run the script under torchrun or "
                'srun, or pass a strategy with start_method="popen".'
            )
        self.end: Exception | None = None
        self._pid = os.getpid()
        self._lock = threading.Lock()
        # The objects that the ranks have their own of.
        self._residents = (job.args[0], job.member)
        self._cells = set(notebook_cells())
        self._path, self._directory = list(sys.path), working_directory()
        # The script's functions that the ranks have, by name, and the classes that results may name by token.
        self._functions: dict[str, FunctionType] = {}
        self._classes: set[type] = set()
        job = replace(job, function=worker.serve, args=self._residents, kwargs={})
        payload, global_state = prepare_launch(job, config, fork_caller)
        with DeferredSignals() as deferred, contextlib.ExitStack() as stack:
            stack.enter_context(room_for_descriptors(len(config.devices)))
            self._attempt = Attempt(job, config, payload, global_state, deferred)
            self._supervisor = self._attempt.start(stack, RunSupervisor)
            self._resources = stack.pop_all()
            self._wait(deferred)
            if deferred.any_fatal:
                self._close(stopped_error())
            elif (error := self._supervisor.error()) is not None:
                raise error

    def run(self, job: Job) -> list[Any]:
        if os.getpid() != self._pid:
            raise UsageError("Lasting ranks can be used only in the process that started them, and this is a fork.")
        with self._lock:
            if self.end is not None:
                raise copy_error(self.end)  # type: ignore[arg-type]
            payload, supervisor = pack_job(job, self._residents, self._edited_functions()), self._supervisor
            with DeferredSignals() as deferred:
                self._wait(deferred, self._describe(payload), payload)
                results, error = list(supervisor.results), supervisor.run_error()
                if supervisor.needs_recovery and self.end is None:
                    self._wait(deferred, Recover())
                if deferred.is_terminated:
                    self._stop(deferred)
                elif self.end is not None and deferred.any_fatal:
                    log.warning(_STATE_IS_GONE)
                supervisor.results.clear()
            if self.end is not None:
                raise self._final_error(error)
        if error is not None:
            raise error
        return unpickle_results(results)

    def stop(self) -> None:
        if os.getpid() == self._pid:
            with self._lock, DeferredSignals() as deferred:
                self._stop(deferred)

    def _stop(self, deferred: DeferredSignals) -> None:
        """Let the ranks leave their world and do their exit work."""
        if self.end is not None:
            return
        supervisor = self._supervisor
        supervisor.listen_to(deferred)
        try:
            supervisor.send_to_all(Stop())
            supervisor.expect_exit()
            while supervisor.running:
                deferred.forward(supervisor)
                supervisor.step()
        finally:
            self._close(stopped_error())

    def _close(self, end: Exception) -> None:
        self.end = end
        self._resources.close()

    def _wait(self, deferred: DeferredSignals, message: object = None, payload: Payload | None = None) -> None:
        """Send the message, if any, and wait until every rank has answered. If one ends instead, end them all."""
        supervisor = self._supervisor
        supervisor.listen_to(deferred)
        try:
            # A rank may have died while nobody was watching.
            supervisor.step(0)
            if message is not None and supervisor.failed_at is None:
                supervisor.begin(message, None if payload is None else payload.job)
            while supervisor.busy:
                deferred.forward(supervisor)
                supervisor.step()
            supervisor.finish_output()
        except BaseException:
            self._close(UsageError(_STATE_IS_GONE))
            raise
        if supervisor.failed_at is not None:
            self._stop(deferred)
            self.end = UsageError(f"An earlier run has failed for good. {_STATE_IS_GONE}")

    def _final_error(self, of_run: BaseException | None) -> BaseException:
        """The failure that has ended the ranks. `of_run` may be what left them unable to recover."""
        error = self._supervisor.error() or FabricoreError("The ranks have ended.")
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

    def _edited_functions(self) -> list[FunctionType]:
        """The new forms of functions that the ranks have. Objects there may call one that the job does not name."""
        namespace = vars(sys.modules["__main__"])
        edited = (namespace.get(name) for name, sent in self._functions.items() if namespace.get(name) is not sent)
        return [function for function in edited if isinstance(function, FunctionType) and can_pickle(function)]

    def _describe(self, payload: Payload) -> Run:
        """The message for a run, with what has changed in this process since the last one."""
        self._classes.update(payload.classes)
        self._functions.update((name, each) for name, each in payload.script.items() if isinstance(each, FunctionType))
        cells = {name: entry for name, entry in notebook_cells().items() if name not in self._cells}
        self._cells.update(cells)
        path, directory = list(sys.path), working_directory()
        run = Run(
            payload.module_files,
            [name for name, each in payload.script.items() if isinstance(each, type)],
            cells,
            None if path == self._path else [entry for entry in path if isinstance(entry, str)],
            None if directory == self._directory else directory,
            {name: os.environ.get(name, "") for name in (POST_MORTEM, "PYTHONBREAKPOINT")},
        )
        self._path, self._directory = path, directory
        return run
