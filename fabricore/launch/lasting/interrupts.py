"""Interrupting a run of a lasting rank only where that leaves the rank fit for the next one."""

import inspect
import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

import torch.distributed as dist

from fabricore.collectives import TorchCollective
from fabricore.collectives.world import World
from fabricore.launch import signals
from fabricore.launch.job import Member

T = TypeVar("T")

_GRACE_SECONDS = 15.0  # After this, anything is interrupted, since a module may train as it is imported.
_IMPORTLIB = "<frozen importlib._bootstrap>"
_MAKING_GROUPS = {inspect.unwrap(each).__code__ for each in (dist.new_group, TorchCollective.create_group, World.open)}


class RunInterrupts:
    """Sets the rank's handlers for Ctrl-C and `STOP`. `ambient` is an exception that a fork has inherited."""

    def __init__(self, world: World, member: Member, ambient: BaseException | None) -> None:
        self._world, self._member, self._ambient = world, member, ambient
        # Signals raise only in the user's code. Anywhere else they would cut a message in two.
        self._is_in_run = False
        self._is_interrupted = False
        self._deadline: float | None = None
        signals.set_own_handler(signal.SIGINT, self._on_interrupt)
        signals.set_own_handler(signals.STOP, self._on_stop)

    def call(self, run: Callable[[], T]) -> T:
        self._is_interrupted, self._deadline = False, None
        try:
            self._is_in_run = True
            return run()
        finally:
            self._is_in_run = False

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if not self._is_in_run:
            return
        self._is_interrupted = True
        if not (self._must_finish(frame) or (self._member.context.has_set_up and self._world.size > 1)):
            raise KeyboardInterrupt
        # An optimizer step needs calls that every rank has entered. If ranks stop only as they enter one, they all
        # stop after the same number of steps. `STOP` follows for a rank that makes no call.
        self._world.refuse_calls(KeyboardInterrupt())

    def _on_stop(self, number: int, frame: FrameType | None) -> None:
        # As in any rank, the signal is repeated, and does not cut the function's own clean-up short.
        if self._is_in_run and sys.exc_info()[1] in (None, self._ambient) and not self._must_finish(frame):
            raise KeyboardInterrupt if self._is_interrupted else signals.Stopped()

    def _must_finish(self, frame: FrameType | None) -> bool:
        """Whether the rank is importing a module or making a group.

        A package whose import is cut short can often never be imported again. A rank that left a group half made would
        leave the others in gloo's connect, which nothing interrupts.
        """
        for caller, _ in traceback.walk_stack(frame):
            if caller.f_code is RunInterrupts.call.__code__:
                break
            if caller.f_code.co_filename == _IMPORTLIB or caller.f_code in _MAKING_GROUPS:
                self._deadline = self._deadline or time.monotonic() + _GRACE_SECONDS
                return time.monotonic() < self._deadline
        return False
