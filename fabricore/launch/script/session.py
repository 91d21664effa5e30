"""`launch()`, or script mode: the caller becomes the first rank, and its script is run again for the others.

The caller's main thread is busy being a rank, so the supervisor runs in a thread. When another rank fails, that thread
sends the main thread a signal, whose handler raises the failure there.
"""

import atexit
import contextlib
import io
import json
import math
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

import torch

from fabricore._utils.env import read_variable, variables_set, where_unset
from fabricore._utils.poll import poll
from fabricore._utils.python_compat import frames_of_all_threads, run_exit_functions, uncaught_exception
from fabricore.collectives.communicator import any_communicator_aborted
from fabricore.collectives.world import World
from fabricore.control.deadlock import HelperThread
from fabricore.control.rendezvous import JoinRequests
from fabricore.control.watchdog import log
from fabricore.errors import DesyncError, UsageError
from fabricore.launch import signals
from fabricore.launch.config import LaunchConfig
from fabricore.launch.console import debugger
from fabricore.launch.console.host import DebuggerQuit, running_shell
from fabricore.launch.forkserver import client
from fabricore.launch.forkserver.messages import Command
from fabricore.launch.forkserver.reaper import die_with_parent, use_scratch_folder
from fabricore.launch.inherit.process import threads_per_rank, use_threads
from fabricore.launch.output import fill_closed_descriptors, flush_standard_streams
from fabricore.launch.processes.launcher import has_launched, record_launch
from fabricore.launch.processes.supervisor import INTERRUPT_AFTER_SECONDS, KILL_AFTER_SECONDS, STEP_SECONDS, Supervisor
from fabricore.launch.script import hydra, rerun
from fabricore.launch.script.streams import StalledStream
from fabricore.launch.store import check_variables, open_launch_store

# This variable is set for the ranks that run the script again.
_IS_RERUN = "FABRICORE_SCRIPT_RANK"
_USE_A_FUNCTION = "Put the work in a function and call `fabric.launch(fn)`."
_USE_ANOTHER_START = 'Leave out start_method="popen".'
# The variable that carries the caller's `_choices` to those ranks.
_CHOICES = "FABRICORE_SCRIPT_CHOICES"

_EXIT_AFTER_SECONDS = KILL_AFTER_SECONDS + 0.5  # From a failure to the caller's forced exit, just after the others'.
_FINISH_POLL_SECONDS = 0.01  # Short, because this wait delays `teardown` and the script's next launch.

_MAIN_THREAD_ID = threading.main_thread().ident

# The launch in which this process is the first rank. It is per process on purpose: a process has one default group,
# and the other ranks run the whole script, so they go on into the next launch of any `Fabric` that the script makes.
_session: "_Session | None" = None

# The Hydra job, key and result of each `choose_once`. It is per process on purpose: it records the script's run.
_choices: list[tuple[hydra.HydraJob | None, str, int]] = []


def start(config: LaunchConfig, leave: Callable[[], None], for_function: bool) -> None:
    """Start this node's other ranks, and set the variables that make this process the first.

    `leave` takes this process out of the world. `for_function` tells that the user called `launch(fn)`.
    """
    global _session
    call, advice = ('start_method="popen"', _USE_ANOTHER_START) if for_function else ("`launch()`", _USE_A_FUNCTION)
    hydra_job = hydra.current_job()
    arguments = _script_arguments(hydra_job, call, advice) if len(config.devices) > 1 else []
    if config.max_restarts:
        raise UsageError(f"max_restarts cannot restart the calling script. {advice}")
    check_variables(config)
    fill_closed_descriptors()
    _session = _Session(config, arguments, hydra_job, leave)


def choose_once(key: str, choose: Callable[[], int]) -> int:
    """Call `choose`, unless this is another run of a script that has done so before it launched.

    This is for what the first run changes by acting on it, such as the next free number among a folder's entries.
    """
    inherited: list[tuple[str, int]] = json.loads(os.environ.get(_CHOICES, "[]"))
    for position, (its_key, value) in enumerate(inherited):
        if its_key == key:
            os.environ[_CHOICES] = json.dumps(inherited[:position] + inherited[position + 1 :])
            return value
    value = choose()
    _choices.append((hydra.current_job(), key, value))
    return value


def leave_earlier_job() -> None:
    """In a Hydra multirun, end the launch of an earlier job that did not call `teardown`. Its ranks ran only that job.

    Raises the failure of one of them, if that is still due.
    """
    session = _session
    if session is None or session.pid != os.getpid() or session.hydra_job is None:
        return
    if hydra.current_job() not in (None, session.hydra_job):
        try:
            session.leave()
        except DesyncError as error:
            # That job has raised on this rank while the others went on. Hydra reports that error itself.
            log.warning("The other ranks of the previous Hydra job did not finish: %s", error)
        finally:
            # If they have asked for a further launch in that job, the session was kept open for it.
            if _session is session:
                session.finish(None, may_launch_again=False)


def on_join() -> None:
    """Finish setting up a rank of script mode. Every rank calls this once it has joined its world."""
    if _session is not None and _session.pid == os.getpid() and (world := World.current()) is not None:
        # This rank is the script that the user started, so it gets other ranks' exceptions as their own types.
        world.raise_root_causes()
    if (world := World.current()) is not None:
        debugger.install(world.rank, is_caller=_session is not None)
    if debugger.wants_post_mortem():
        debugger.debug_uncaught_exceptions()
    is_rerun = os.environ.pop(_IS_RERUN, "")
    if is_rerun and threading.current_thread() is threading.main_thread():
        use_scratch_folder()
        signals.raise_on_stop()
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signals.raise_on_sigterm()


def on_leave() -> None:
    """On the first rank, wait until the others exit or launch again, and raise their failure if that is still due.

    Every rank calls this once it has left its world.
    """
    debugger.uninstall()
    session = _session
    if session is not None and session.pid == os.getpid():
        in_flight = sys.exc_info()[1]
        error = session.finish(in_flight)
        if error is not None and in_flight is None and not session.is_delivered:
            raise error


def _script_arguments(hydra_job: hydra.HydraJob | None, call: str, advice: str) -> list[str]:
    """The command that runs this script again. Raises `UsageError` where there is none, or it would do harm."""
    main = sys.modules["__main__"]
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
    module = spec.name.removesuffix(".__main__") if spec is not None else ""
    # A script that a test starts inherits pytest's variables, so only the stack tells whether this is pytest itself.
    if any(frame.f_globals.get("__name__") == "_pytest.main" for frame in frames_of_all_threads()):
        raise UsageError(f"{call} would run all of pytest again on every rank. {advice}")
    if file is None or not (spec or os.path.isfile(file)) or hasattr(sys, "ps1") or running_shell():
        raise UsageError(f"{call} runs the script again, and a notebook or prompt has none. {advice}")
    if has_launched():
        raise UsageError(f"{call} would repeat this script's earlier launches on every rank. {advice}")
    target = ["-m", module] if module and module != "__main__" else [os.path.abspath(sys.argv[0] if spec else file)]
    arguments = rerun.first_arguments(module, target[-1])
    if hydra_job is not None:
        # Hydra has seen only what the script left in `sys.argv`, and the script must find the rest again.
        arguments = [*(each for each in arguments if each not in sys.argv), *hydra.arguments_for(hydra_job)]
    return [*client.interpreter(), *rerun.wrapper, *target, *arguments]


class _Session:
    """The store, the reaper and the supervisor's thread of script mode, from `launch()` until the other ranks exit."""

    def __init__(
        self, config: LaunchConfig, arguments: list[str], hydra_job: hydra.HydraJob | None, leave: Callable[[], None]
    ) -> None:
        self.hydra_job = hydra_job
        self.leave = leave
        # A fork of the first rank inherits the session, and must leave it alone.
        self.pid = os.getpid()
        # Whether the main thread has been told of the failure.
        self.is_delivered = False
        self._config = config
        self._is_finishing = self._is_over = False
        # What the supervisor itself has raised, for example because the reaper died.
        self._supervisor_error: BaseException | None = None
        self._grace = signals.sigterm_grace()
        self._streams = [StalledStream(descriptor) for descriptor in (1, 2)]
        self._thread = HelperThread(target=self._supervise, name="fabricore-supervisor", daemon=True)
        with contextlib.ExitStack() as stack:
            # The supervisor closes last, so that it forwards what the ranks' children wrote until they were ended.
            closed_last = stack.enter_context(contextlib.ExitStack())
            self._store = stack.enter_context(open_launch_store(config))
            closed_last.callback(self._store.summarise_trace)
            for stream in self._streams:
                closed_last.callback(stream.close)
            reaper = stack.enter_context(client.command_reaper())
            self._supervisor = closed_last.enter_context(contextlib.closing(Supervisor(reaper, self._store)))
            while not reaper.is_ready:
                self._supervisor.step()
            threads = threads_per_rank(len(config.devices))
            extra = {_IS_RERUN: "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
            extra["OMP_NUM_THREADS"] = read_variable("OMP_NUM_THREADS") or str(threads)
            extra[_CHOICES] = json.dumps([(key, value) for job, key, value in _choices if job in (None, hydra_job)])
            extra |= self._supervisor.console.variables | where_unset({"PYTHONBREAKPOINT": debugger.EARLY_HOOK})
            directory = rerun.first_directory if hydra_job is None else hydra_job.first_directory
            for rank in config.ranks[1:]:
                command = Command(arguments, {**os.environ, **self._store.variables(rank), **extra}, directory)
                self._supervisor.start(rank, command, is_script=True, reads_stdin=False)
                self._supervisor.step(0)
            stack.enter_context(self._as_first_rank(threads))
            if threading.current_thread() is threading.main_thread():
                stack.enter_context(self._handling_signals())
            atexit.register(self._at_exit)
            stack.callback(atexit.unregister, self._at_exit)
            self._thread.start()
            self._resources = stack.pop_all()

    @contextlib.contextmanager
    def _as_first_rank(self, threads: int) -> Iterator[None]:
        """Give this process the threads, the buffering and the variables of a rank, and undo that afterwards."""
        with contextlib.ExitStack() as stack:
            stack.callback(use_threads, torch.get_num_threads())
            use_threads(threads)
            for stream in (sys.stdout, sys.stderr):
                # Unbuffered, `print` writes a line in pieces, and another rank's line could land between them.
                if type(stream) is io.TextIOWrapper and not stream.closed:
                    modes = {"line_buffering": stream.line_buffering, "write_through": stream.write_through}
                    stack.callback(lambda stream=stream, modes=modes: stream.closed or stream.reconfigure(**modes))  # type: ignore[misc]
                    stream.reconfigure(line_buffering=True, write_through=False)
            variables = self._store.variables(self._config.ranks[0]) | self._supervisor.console.variables
            stack.enter_context(variables_set(variables))
            yield

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        """Forward signals to the other ranks, and let `STOP` raise their failure in the main thread."""
        # Python writes the number of every handled signal here, so SIGTERM is seen whoever handles it.
        reader, writer = socket.socketpair()
        writer.setblocking(False)

        def forward_signals() -> None:
            numbers = reader.recv(4096)
            for number in numbers:
                # Only signals with a handler arrive here. Without one, this rank has died of it.
                if number in signals.USER_SIGNALS:
                    self._supervisor.pass_on(number, only_if_handled=True)
            if signal.SIGINT in numbers:
                self._supervisor.output.hurry()
            if signal.SIGTERM in numbers:
                # A script that handles SIGTERM itself means to live on, so the ranks may take their time.
                self._supervisor.terminate(self._grace if signal.getsignal(signal.SIGTERM) is ours else math.inf)

        self._supervisor.watch(reader, forward_signals)
        before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signals.STOP)}
        if before[signal.SIGTERM] == signal.SIG_DFL:
            signals.raise_on_sigterm()
        ours = signal.getsignal(signal.SIGTERM) if before[signal.SIGTERM] == signal.SIG_DFL else None
        signals.raise_on_stop(self._take_error)
        suspend = signals.suspend_with(lambda: self._supervisor)
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, suspend)
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.set_wakeup_fd(wakeup)
                signal.signal(signals.STOP, before[signals.STOP])
                if signal.getsignal(signal.SIGTERM) is ours:
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                if signal.getsignal(signal.SIGTSTP) is suspend:
                    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            reader.close()
            writer.close()

    def _error(self) -> BaseException | None:
        return self._supervisor_error or self._supervisor.error()

    def _take_error(self) -> BaseException | None:
        """The failure for the main thread's signal handler to raise, unless that thread knows of it or soon will."""
        if self.is_delivered or self._is_finishing:
            return None
        self.is_delivered = (error := self._error()) is not None
        return error

    def _supervise(self) -> None:
        """The body of the supervisor's thread."""
        while not self._is_over and self._supervisor_error is None:
            try:
                self._supervisor.step()
            except Exception as error:
                self._supervisor_error = error
                self._supervisor.fail()
            self._watch_streams()
            self._stop_main_thread_after_failure()
        # A supervisor that has raised can take no more steps, but the main thread must still learn of it.
        for _ in poll(STEP_SECONDS):
            if self._is_over:
                return
            self._stop_main_thread_after_failure()

    def _watch_streams(self) -> None:
        """After a signal, the first rank must be able to save and end, whatever its streams do."""
        for stream in self._streams:
            if stream.step(self._supervisor.output.is_in_a_hurry) and callable(signal.getsignal(signals.STOP)):
                # Any handled signal makes a blocked write start again, and this one raises only what is due anyway.
                signal.pthread_kill(threading.main_thread().ident or 0, signals.STOP)

    def _stop_main_thread_after_failure(self) -> None:
        """Treat the first rank as the supervisor treats the others: wait, then interrupt it, and at last end it."""
        elapsed = self._supervisor.seconds_since_failure
        if elapsed is None or self._is_finishing or self._supervisor.is_terminating:
            return
        # A collective that was aborted has raised the failure in the main thread already.
        self.is_delivered |= any_communicator_aborted()
        if self.is_delivered:
            return
        if elapsed > _EXIT_AFTER_SECONDS and not any(stream.is_blocked for stream in self._streams):
            # The main thread is in native code, where no handler runs. The reaper cleans up once this process is gone.
            _exit_with(self._error())
        if elapsed >= INTERRUPT_AFTER_SECONDS and callable(signal.getsignal(signals.STOP)):
            signal.pthread_kill(threading.main_thread().ident or 0, signals.STOP)

    def finish(self, in_flight: BaseException | None, may_launch_again: bool = True) -> BaseException | None:
        """Wait for the other ranks to exit, end the session, and return their failure if there was one.

        `in_flight` is the exception that the first rank is leaving with. If the others ask to join a new world, the
        script has another launch ahead. With `may_launch_again`, the session then stays open for it.
        """
        global _session
        supervisor = self._supervisor
        self._is_finishing = True
        join_requests = JoinRequests(self._store.connection.store, range(self._config.world_size))
        try:
            if isinstance(in_flight, KeyboardInterrupt):
                supervisor.interrupt()
            elif in_flight is not None and not isinstance(in_flight, SystemExit):
                supervisor.fail()
            supervisor.start_finish_deadline()
            for _ in poll(_FINISH_POLL_SECONDS):
                is_stalled = supervisor.output.is_in_a_hurry and any(stream.is_blocked for stream in self._streams)
                if not (supervisor.running or is_stalled) or self._supervisor_error is not None:
                    break
                if supervisor.failed_at is None and join_requests.any_unanswered():
                    if may_launch_again:
                        supervisor.cancel_finish_deadline()
                        self._is_finishing = False
                        return None
                    supervisor.announce_finished(self._config.ranks[0])
        finally:
            if self._is_finishing:
                self._is_over, _session = True, None
                if len(self._config.devices) > 1:
                    record_launch(self.hydra_job)
                # A reference to the store would keep its server running and its port taken.
                del join_requests
                self._thread.join()
                self._resources.close()
        return self._error()

    def _at_exit(self) -> None:
        """End the session of a script that has not called `teardown`, and exit non-zero if another rank failed."""
        if self.pid == os.getpid():
            uncaught = uncaught_exception()
            error = self.finish(uncaught, may_launch_again=False)
            if error is not None and uncaught is None and not self._supervisor.is_terminating:
                run_exit_functions()
                _exit_with(error)


def _exit_with(error: BaseException | None) -> None:
    """Print the error and exit with code 1. From a thread or an exit function, only `os._exit` can set the code."""
    if not isinstance(error, DebuggerQuit):
        traceback.print_exception(error)
    flush_standard_streams()
    os._exit(1)


def _tie_fork_to_first_rank() -> None:
    """Have the kernel end the first rank's loader workers with it, since they are not the reaper's descendants."""
    # The kernel's signal comes when the forking thread ends, so forks from other threads would be killed too early.
    if _session is not None and _session.pid == os.getppid() and threading.get_ident() == _MAIN_THREAD_ID:
        # Otherwise a SIGTERM to this fork would be written to the parent's socket, and forwarded to all ranks.
        signal.set_wakeup_fd(-1)
        die_with_parent(_session.pid)


os.register_at_fork(after_in_child=_tie_fork_to_first_rank)
