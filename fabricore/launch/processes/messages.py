"""The messages on the control socket between the caller and one rank.

The caller sends a `WorkerSpec`, then any number of `Run` and `Recover`, and at last `Stop`. The rank answers each `Run`
and `Recover` with `RunEnded`. All are sent with the functions of `forkserver.messages`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from fabricore.control.events import RankExit
from fabricore.launch.failures import RankFailure
from fabricore.launch.imports import ModuleFiles
from fabricore.launch.inherit.changes import Changes
from fabricore.launch.inherit.coverage import Measurement
from fabricore.launch.inherit.logs import LoggingState
from fabricore.launch.inherit.modules import Survey
from fabricore.launch.inherit.process import ProcessEnv, ProcessNews
from fabricore.launch.inherit.torch_state import TorchState


@dataclass(frozen=True)
class WorkerSpec:
    """Tells a new process which rank it is."""

    rank: int
    is_first_on_node: bool
    one_node: bool
    # Whether the rank outlasts a run. Otherwise its first is its last.
    is_lasting: bool
    device: torch.device
    threads: int
    # RANK, MASTER_PORT and so on, which are set on top of the caller's environment.
    variables: dict[str, str]
    process_env: ProcessEnv
    torch_state: TorchState
    script_file: str | None
    # Called before the job is unpickled, and so before the user's modules are imported.
    prepare: Callable[[], None] | None
    coverage: Measurement | None
    # Whether the caller is an IPython shell, which can show what the rank displays.
    has_shell: bool


@dataclass(frozen=True)
class Run:
    """Call a function, and at the first run join the world before that. `None` stands for what has not changed."""

    # Whether the packed job follows. A fork of the caller has its first job already.
    has_job: bool
    module_files: ModuleFiles
    # The script's classes in the job. The rank must not take an earlier class of the same name for one of them.
    class_names: list[str]
    process_news: ProcessNews | None
    logging: LoggingState | None
    survey: Survey | None
    changes: list[Changes]


@dataclass(frozen=True)
class Recover:
    """Every rank has left a run that failed. Get back in step with the others."""


@dataclass(frozen=True)
class Stop:
    """No rank needs this one's connections any longer. Leave the world, and exit."""


@dataclass(frozen=True)
class RunEnded:
    """The rank has returned or raised. A failure in its teardown is reported in the same way."""

    # Whether a `PackedObject` follows, with results by rank.
    has_result: bool = False
    failure: RankFailure | None = None
    # The event that tells the other ranks. The caller publishes it only if they need it, which spares short runs the
    # calls to the store.
    rank_exit: RankExit | None = None
    # Whether a group is broken, perhaps by a timeout that the function has caught. Some rank is then known to be late.
    group_aborted: bool = False
    # Whether the rank is going to exit.
    is_last: bool = False
    # What the fork server can import ahead of the next launch, and the result of `unpatched_libraries`.
    imported: list[str] = field(default_factory=list)
    unpatched: list[str] = field(default_factory=list)
    # Whether it has failed before it had taken over the `changes` of the run.
    lacks_changes: bool = False
