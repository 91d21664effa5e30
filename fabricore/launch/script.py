"""`launch()`: the caller becomes the first rank, and its script is run again for the others."""

import atexit
import contextlib
import io
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator

import torch

from fabricore._utils.env import read_variable, variables_set
from fabricore._utils.python_compat import uncaught_exception
from fabricore.collectives.communicator import any_communicator_aborted
from fabricore.collectives.world import World
from fabricore.control.rendezvous import JoinRequests
from fabricore.errors import UsageError
from fabricore.launch import function, signals
from fabricore.launch.config import LaunchConfig
from fabricore.launch.forkserver import client
from fabricore.launch.forkserver.reaper import Command, die_with_parent, use_keepers_scratch
from fabricore.launch.interruptions import sigterm_grace
from fabricore.launch.output import flush_standard_streams
from fabricore.launch.store import check_variables, open_launch_store
from fabricore.launch.supervisor import INTERRUPT_AFTER, KILL_AFTER, Supervisor
from fabricore.launch.worker.inheritance import threads_per_rank, use_threads

# Set for the ranks that run the script again.
_IS_RERUN = "FABRICORE_SCRIPT_RANK"
_USE_A_FUNCTION = "Put the work in a function and call `fabric.launch(fn)`."

# The script may change directory before it launches, and its copies will do the same.
_first_directory = os.getcwd() if os.path.exists(".") and os.stat(".").st_nlink else None
_session: "_Session | None" = None


def start(plan: LaunchConfig) -> None:
    """Start this node's other ranks, and set the variables that make this process the first."""
    global _session
    arguments = _script_arguments() if len(plan.devices) > 1 else []
    if plan.max_restarts:
        raise UsageError(f"max_restarts cannot restart the calling script. {_USE_A_FUNCTION}")
    check_variables(plan)
    _session = _Session(plan, arguments)


def on_join() -> None:
    """Called whenever a rank has joined its world."""
    if _session is not None and _session.pid == os.getpid() and (world := World.current()) is not None:
        # This rank is the script that the user started, so it gets other ranks' exceptions as their own types.
        world.raise_root_causes()
    is_rerun = os.environ.pop(_IS_RERUN, "")
    if is_rerun and threading.current_thread() is threading.main_thread():
        use_keepers_scratch()
        signals.raise_on_stop()
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signals.raise_on_sigterm()


def on_leave() -> None:
    """Called whenever a rank has left its world. The first rank waits here until the others exit or launch again."""
    session = _session
    if session is not None and session.pid == os.getpid():
        in_flight = sys.exc_info()[1]
        error = session.finish(in_flight)
        if error is not None and in_flight is None and not session.is_delivered:
            raise error


def _script_arguments() -> list[str]:
    main = sys.modules["__main__"]
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
    module = spec.name.removesuffix(".__main__") if spec is not None else ""
    # A script that a test starts inherits pytest's variables, so only the stack tells.
    frames = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    if any(frame.f_globals.get("__name__") == "_pytest.main" for frame in frames):
        raise UsageError(f"`launch()` would run all of pytest again on every rank. {_USE_A_FUNCTION}")
    if file is None or not (spec or os.path.isfile(file)) or hasattr(sys, "ps1") or _in_ipython():
        raise UsageError(f"`launch()` runs the script again, and a notebook or prompt has none. {_USE_A_FUNCTION}")
    if function.count:
        raise UsageError(f"`launch()` would repeat this script's earlier launches on every rank. {_USE_A_FUNCTION}")
    target = ["-m", module] if module and module != "__main__" else [os.path.abspath(sys.argv[0] if spec else file)]
    return [*client.interpreter(), *target, *sys.argv[1:]]


def _in_ipython() -> bool:
    return "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None


class _Session:
    """The supervisor runs in a thread here, since the main thread is a rank."""

    def __init__(self, plan: LaunchConfig, arguments: list[str]) -> None:
        self.pid = os.getpid()
        # Whether the main thread has been told of the failure.
        self.is_delivered = False
        self._plan = plan
        self._is_finishing = self._is_over = False
        self._crash: BaseException | None = None
        self._grace = sigterm_grace()
        self._thread = threading.Thread(target=self._supervise, name="fabricore-supervisor", daemon=True)
        with contextlib.ExitStack() as stack:
            last = stack.enter_context(contextlib.ExitStack())
            self._venue = stack.enter_context(open_launch_store(plan))
            last.callback(self._venue.summarise_trace)
            lease = stack.enter_context(client.command_keeper())
            self._supervisor = last.enter_context(contextlib.closing(Supervisor(lease, self._venue)))
            while not lease.is_ready:
                self._supervisor.step()
            threads = threads_per_rank(len(plan.devices))
            extra = {_IS_RERUN: "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
            extra["OMP_NUM_THREADS"] = read_variable("OMP_NUM_THREADS") or str(threads)
            for rank in plan.ranks[1:]:
                command = Command(arguments, {**os.environ, **self._venue.variables(rank), **extra}, _first_directory)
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
        with contextlib.ExitStack() as stack:
            stack.callback(use_threads, torch.get_num_threads())
            use_threads(threads)
            for stream in (sys.stdout, sys.stderr):
                # Unbuffered, `print` writes a line in pieces, and another rank's line could land between them.
                if type(stream) is io.TextIOWrapper and not stream.closed:
                    modes = {"line_buffering": stream.line_buffering, "write_through": stream.write_through}
                    stack.callback(lambda stream=stream, modes=modes: stream.closed or stream.reconfigure(**modes))  # type: ignore[misc]
                    stream.reconfigure(line_buffering=True, write_through=False)
            stack.enter_context(variables_set(self._venue.variables(self._plan.ranks[0])))
            yield

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        # Python writes the number of every handled signal here, so SIGTERM is seen whoever handles it.
        heard, writer = socket.socketpair()
        writer.setblocking(False)

        def pass_on() -> None:
            if signal.SIGTERM in heard.recv(4096):
                self._supervisor.terminate(
                    float("inf") if signal.getsignal(signal.SIGTERM) is not ours else self._grace
                )

        self._supervisor.listen(heard, pass_on)
        before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signals.STOP)}
        if before[signal.SIGTERM] == signal.SIG_DFL:
            signals.raise_on_sigterm()
        ours = signal.getsignal(signal.SIGTERM) if before[signal.SIGTERM] == signal.SIG_DFL else None
        signals.raise_on_stop(self._deliver)
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.set_wakeup_fd(wakeup)
                signal.signal(signals.STOP, before[signals.STOP])
                if signal.getsignal(signal.SIGTERM) is ours:
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
            heard.close()
            writer.close()

    def _error(self) -> BaseException | None:
        return self._crash or self._supervisor.error()

    def _deliver(self) -> BaseException | None:
        if self.is_delivered or self._is_finishing:
            return None
        self.is_delivered = True
        return self._error()

    def _supervise(self) -> None:
        supervisor = self._supervisor
        while not self._is_over:
            if self._crash is None:
                try:
                    supervisor.step()
                except Exception as error:
                    self._crash = error
                    supervisor.stop()
            else:
                time.sleep(0.05)
            if supervisor.failed_at is None or self._is_finishing or supervisor.is_terminating:
                continue
            self.is_delivered |= any_communicator_aborted()
            since = time.monotonic() - supervisor.failed_at
            if not self.is_delivered and since > KILL_AFTER + 0.5:
                # The main thread is deep in native code. The keeper will clean up after us.
                _exit_with(self._error())
            if not self.is_delivered and since > INTERRUPT_AFTER and callable(signal.getsignal(signals.STOP)):
                signal.pthread_kill(threading.main_thread().ident or 0, signals.STOP)

    def finish(self, in_flight: BaseException | None, may_go_on: bool = True) -> BaseException | None:
        """Wait for the other ranks. Returns their failure."""
        global _session
        supervisor = self._supervisor
        self._is_finishing = True
        knocks = JoinRequests(self._venue.link.store, range(self._plan.world_size))
        try:
            if isinstance(in_flight, KeyboardInterrupt):
                supervisor.interrupt()
            elif in_flight is not None and not isinstance(in_flight, SystemExit):
                supervisor.stop()
            supervisor.expect_finish()
            while supervisor.running and self._crash is None:
                if supervisor.failed_at is None and knocks.any_unanswered():
                    if may_go_on:
                        supervisor.carry_on()
                        self._is_finishing = False
                        return None
                    supervisor.announce_finished(self._plan.ranks[0])
                time.sleep(0.01)
        finally:
            if self._is_finishing:
                self._is_over, _session = True, None
                function.count += len(self._plan.devices) > 1
                del knocks
                self._thread.join()
                self._resources.close()
        return self._error()

    def _at_exit(self) -> None:
        if self.pid == os.getpid():
            uncaught = uncaught_exception()
            error = self.finish(uncaught, may_go_on=False)
            if error is not None and uncaught is None and not self._supervisor.is_terminating:
                atexit._run_exitfuncs()
                _exit_with(error)


def _exit_with(error: BaseException | None) -> None:
    """From a thread or an exit function, this is the only way to set the exit code."""
    traceback.print_exception(error)
    flush_standard_streams()
    os._exit(1)


def _tie_fork_to_rank() -> None:
    """The keeper cannot reach the first rank's loader workers, so the kernel must end them with it."""
    if _session is not None and _session.pid == os.getppid() and threading.get_ident() == _main_thread:
        signal.set_wakeup_fd(-1)
        die_with_parent(_session.pid)


_main_thread = threading.main_thread().ident
os.register_at_fork(after_in_child=_tie_fork_to_rank)
