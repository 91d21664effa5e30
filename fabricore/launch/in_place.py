"""Lasting ranks of which the caller is one: the only one, or one among those of another launcher or of script mode."""

import os
from collections.abc import Callable
from typing import Any

from fabricore.collectives.communicator import any_communicator_aborted
from fabricore.collectives.world import World
from fabricore.errors import RankDiedError, copy_error
from fabricore.launch.failures import failure_of
from fabricore.launch.job import Job, Member, explain
from fabricore.launch.lasting.ranks import stopped_error
from fabricore.launch.signals import Terminated


class InPlaceRunner:
    """Every rank makes the same runs by itself, and gets their results and errors.

    Args:
        member: It has joined its world.
        one_process: Whether that world is this process alone.
        leave: Called by `stop`.
    """

    is_in_place = True

    def __init__(self, member: Member, one_process: bool, leave: Callable[[], None]) -> None:
        self.end: Exception | None = None
        self._member = member
        self._world = None if one_process else World.current()
        self._leave = leave
        self._pid = os.getpid()

    def run(self, job: Job) -> list[Any]:
        if self.end is not None:
            raise copy_error(self.end)  # type: ignore[arg-type]
        if (world := self._world) is None:
            return [job.call()]
        world.begin_run()
        try:
            results = job.share(job.call())
        except BaseException as error:
            cause = explain(error)
            if isinstance(cause, Terminated | RankDiedError):
                self.end = stopped_error()
                world.end_run(None)
            else:
                # No rank has got past `share`, so all of them come here.
                world.monitor.post(world.end_run(failure_of(error, world.rank, None).rank_exit))
                self._member._recover()
            if cause is error:
                raise
            raise cause from cause.__cause__
        world.end_run(None)
        # A subgroup may be broken on some ranks only, by an error that the function has caught.
        if job.on_any_rank(any_communicator_aborted()):
            self._member._recover()
        return results

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self.end = stopped_error()
            self._leave()
