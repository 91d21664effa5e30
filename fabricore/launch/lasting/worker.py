"""The life of a lasting rank between its start and its end."""

import contextlib
import linecache
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from fabricore.collectives.communicator import any_communicator_aborted
from fabricore.collectives.world import World
from fabricore.errors import UsageError
from fabricore.launch import signals
from fabricore.launch.console import display
from fabricore.launch.failures import failure_of
from fabricore.launch.forkserver.messages import receive, send
from fabricore.launch.job import Job, Member
from fabricore.launch.lasting.messages import Recover, Run, RunEnded, Stop
from fabricore.launch.lasting.modules import EditedModules
from fabricore.launch.output import flush_standard_streams
from fabricore.launch.processes import payload
from fabricore.launch.processes import worker as main
from fabricore.launch.processes.payload import ModuleFiles, ModuleFinder, PackedObject, receive_packed
from fabricore.serialization import classes

# The names in `__main__` that a `%%ranks` cell has assigned. The caller's variables never replace these. It is per
# process on purpose, as `__main__` is.
own_names: set[str] = set()

_IMPORT_GRACE_SECONDS = 15.0  # After this an import is interrupted too, since a module may train as it is imported.


def serve(fabric: object, member: Member) -> None:
    """The launched function of a lasting rank."""
    control = main.control_socket.get()
    payload.residents[:] = fabric, member
    _Worker(control, member).serve()


class _Worker:
    def __init__(self, control: socket.socket, member: Member) -> None:
        self._control = control
        self._member = member
        world = World.current()
        assert world is not None
        self._world = world
        self._pid = os.getpid()
        self._ambient = sys.exc_info()[1]
        # Signals raise only in the user's code. Anywhere else they would cut a message in two.
        self._is_in_run = False
        self._is_interrupted = False
        self._import_deadline: float | None = None
        self._module_files: ModuleFiles = {}
        self._modules = EditedModules()
        sys.meta_path.insert(0, ModuleFinder(self._module_files))

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(signals.STOP, self._on_stop)
        self._modules.add_new()
        send(self._control, RunEnded())
        while not isinstance(message := receive(self._control), Stop):
            if isinstance(message, Recover):
                self._member._recover()
                flush_standard_streams()
                send(self._control, RunEnded())
            else:
                self._run(message)
        signals.raise_on_stop(ambient=self._ambient)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if not self._is_in_run:
            return
        self._is_interrupted = True
        can_wait = self._member._has_set_up or self._waits_for_import(frame)
        if not can_wait or self._world.size == 1 or os.getpid() != self._pid:
            raise KeyboardInterrupt
        # An optimizer step needs calls that every rank has entered. If ranks stop only as they enter one, they all
        # stop after the same number of steps. `STOP` follows for a rank that makes no call.
        self._world.refuse_calls(KeyboardInterrupt())

    def _on_stop(self, number: int, frame: FrameType | None) -> None:
        # As in any rank, the signal is repeated, and does not cut the function's own clean-up short.
        if self._is_in_run and sys.exc_info()[1] in (None, self._ambient) and not self._waits_for_import(frame):
            raise KeyboardInterrupt if self._is_interrupted else signals.Stopped()

    def _waits_for_import(self, frame: FrameType | None) -> bool:
        """A package whose import is cut short can often never be imported again, and this process has later runs."""
        for caller, _ in traceback.walk_stack(frame):
            if caller.f_code is _Worker._run.__code__:
                break
            if caller.f_code.co_filename == "<frozen importlib._bootstrap>":
                self._import_deadline = self._import_deadline or time.monotonic() + _IMPORT_GRACE_SECONDS
                return time.monotonic() < self._import_deadline
        return False

    def _run(self, run: Run) -> None:
        load = receive_packed(self._control)
        world, packed, failure = self._world, None, None
        world.begin_run()
        self._is_interrupted, self._import_deadline = False, None
        try:
            try:
                self._is_in_run = True
                packed = self._call(run, load)
            finally:
                self._is_in_run = False
        except BaseException as error:
            if isinstance(error, signals.Terminated) or os.getpid() != self._pid or World.current() is not world:
                raise
            failure = failure_of(error, world.rank, self._ambient)
        if World.current() is not world:
            raise UsageError(f"rank {world.rank} has left its world. Leave `teardown` to `stop()`.")
        self._modules.add_new()
        display.finish_figures()
        flush_standard_streams()
        rank_exit = world.end_run(None if failure is None else failure.rank_exit)
        send(self._control, RunEnded(packed is not None, failure, rank_exit, any_communicator_aborted()))
        if packed is not None:
            packed.send(self._control)

    def _call(self, run: Run, load: Callable[[torch.device], Any]) -> PackedObject | None:
        linecache.cache.update(run.cells)
        self._module_files.update(run.module_files)
        if run.path is not None:
            sys.path[:] = [*run.path, *(entry for entry in sys.path if entry not in run.path)]
        if run.directory is not None:
            os.chdir(run.directory)
        os.environ.update(run.variables)
        self._modules.reload()
        with _defining(run.class_names) as namespace:
            job, _, (script, its_classes) = load(self._world.device)
            namespace.update(script)
        classes.share(its_classes)
        assert isinstance(job, Job)
        result = job.call()
        self._world.drain()
        rank = self._world.rank
        return main.pack_results({rank: result}, rank) if job.all_results or rank == 0 else None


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
