"""The interface of the ways to run a job on ranks, and the choice among them."""

from typing import Any, Protocol

from fabricore.launch.cluster import find_outer_world
from fabricore.launch.in_place import InPlaceLauncher
from fabricore.launch.job import Job, Member
from fabricore.launch.lasting.ranks import Ranks
from fabricore.launch.processes.launcher import ProcessLauncher


class Launcher(Protocol):
    """Brings a job to the ranks of its `member`."""

    @property
    def meets_other_callers(self) -> bool:
        """Whether the ranks join processes that have each run the script, and so made their own objects."""

    def start(self, job: Job) -> Ranks:
        """Have the ranks join their world and run `job`. They then take one job after another."""

    def launch(self, job: Job) -> list[Any]:
        """`start` and `stop` in one, which returns the wanted results of the job by rank."""


def choose_launcher(member: Member, is_script: bool = False) -> Launcher:
    """With `is_script`, this process is to become a rank whatever the member's `start_method`."""
    if member.context.is_joined or member.runs_in_one_process or find_outer_world() is not None:
        return InPlaceLauncher(member, runs_script_again=False)
    if is_script or member.start_method == "popen":
        return InPlaceLauncher(member, runs_script_again=True, for_function=not is_script)
    return ProcessLauncher(member.settings.launch_config(), forks_caller=member.start_method == "fork")
