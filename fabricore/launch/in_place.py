"""Ranks of which the caller is one: the only one, or one among those of another launcher or of script mode."""

import os
from collections.abc import Callable
from typing import Any

from fabricore.collectives.communicator import any_communicator_aborted
from fabricore.collectives.world import World
from fabricore.errors import RankDiedError, copy_error
from fabricore.launch.failures import failure_of
from fabricore.launch.job import Job, Member, explain
from fabricore.launch.lasting.ranks import stopped_error
from fabricore.launch.script import session
from fabricore.launch.signals import Terminated


class InPlaceLauncher:
    """Every rank calls the job's function by itself, and gets the results.

    Args:
        member: It may have joined its world already, and then stays in it.
        runs_script_again: Whether to start the other ranks first. They reach the same call in their own run.
        for_function: Whether the user has passed a function, which decides the advice in errors.
    """

    def __init__(self, member: Member, runs_script_again: bool, for_function: bool = False) -> None:
        self._member, self._runs_script_again, self._for_function = member, runs_script_again, for_function
        self._was_joined = member.context.is_joined
        self.meets_other_callers = not (self._was_joined or member.runs_in_one_process)

    def launch(self, job: Job) -> list[Any]:
        if self._was_joined:
            return self._call(job)
        self._join()
        try:
            return self._call(job)
        except Exception as error:
            if (cause := explain(error)) is error:
                raise
            raise cause from cause.__cause__
        finally:
            job.leave()

    def start(self, job: Job) -> "InPlaceRanks":
        self._join()
        job.call()
        return InPlaceRanks(self._member, (lambda: None) if self._was_joined else job.leave)

    def _call(self, job: Job) -> list[Any]:
        return [job.call()] if self._member.runs_in_one_process else job.share(job.call())

    def _join(self) -> None:
        member = self._member
        if not self._runs_script_again:
            member.setup_environment()
            return
        session.start(member.settings.launch_config(), member.teardown, self._for_function)
        try:
            member.setup_environment()
        except BaseException as error:
            cause = explain(error)
            session.on_leave()
            raise cause from cause.__cause__


class InPlaceRanks:
    """Every rank makes the same runs by itself, and gets their results and errors.

    Args:
        member: It has joined its world.
        leave: Called by `stop`.
    """

    is_in_place = True

    def __init__(self, member: Member, leave: Callable[[], None]) -> None:
        self.end: Exception | None = None
        self._member = member
        self._world = None if member.runs_in_one_process else World.current()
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
                self._member.recover()
            if cause is error:
                raise
            raise cause from cause.__cause__
        world.end_run(None)
        # A subgroup may be broken on some ranks only, by an error that the function has caught.
        if job.on_any_rank(any_communicator_aborted()):
            self._member.recover()
        return results

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self.end = stopped_error()
            self._leave()
