"""The messages on the control socket of a lasting rank, between its `WorkerSpec` and its `Returned`.

The rank sends `RunEnded` once it has started, and then in answer to each `Run` and `Recover`.
"""

from dataclasses import dataclass
from typing import Any

from fabricore.control.events import RankExit
from fabricore.launch.failures import RankFailure
from fabricore.launch.processes.payload import ModuleFiles


@dataclass(frozen=True)
class Run:
    """Call a function. The packed job follows."""

    module_files: ModuleFiles
    # The script's classes in the job. The rank must not take an earlier class of the same name for one of them.
    class_names: list[str]
    # The source of the notebook cells that are new since the last run.
    cells: dict[str, Any]
    # The caller's `sys.path` and working directory, if they have changed since the last run.
    path: list[str] | None
    directory: str | None
    # The caller's values of the variables that turn debugging on and off.
    variables: dict[str, str]


@dataclass(frozen=True)
class Recover:
    """Every rank has left a run that failed. Get back in step with the others."""


@dataclass(frozen=True)
class Stop:
    """Return from `serve`, and so end as the rank of any launch does."""


@dataclass(frozen=True)
class RunEnded:
    """The rank waits for its next message."""

    # Whether a `PackedObject` follows, with the result by rank.
    has_result: bool = False
    failure: RankFailure | None = None
    # The event that tells the other ranks. The caller publishes it only if they need it, which spares short runs the
    # calls to the store.
    rank_exit: RankExit | None = None
    # Whether a group is broken, perhaps by an error that the function has caught.
    group_aborted: bool = False
