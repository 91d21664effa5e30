"""The messages on the control socket between the caller and one rank of `launch(fn)`.

The caller sends a `WorkerSpec`. The rank answers once, with `Returned` or `Failed`. After `Returned` it waits for
`MayExit`. Rank 0 also gets a list of `Suspect`s after the job, and may send `NotInherited` before its answer. All are
sent with the functions of `forkserver.messages`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fabricore.launch.failures import RankFailure
from fabricore.launch.forkserver.usage import Usage
from fabricore.launch.inherit.coverage import Measurement
from fabricore.launch.inherit.process import GlobalState, ProcessEnv
from fabricore.launch.inherit.script_setup import ScriptSetup
from fabricore.launch.processes.payload import ModuleFiles


@dataclass(frozen=True)
class WorkerSpec:
    """Tells a new process which rank it is. Unless it is a fork of the caller, the packed job follows."""

    rank: int
    is_first_on_node: bool
    one_node: bool
    device: torch.device
    threads: int
    # RANK, MASTER_PORT and so on, which are set on top of the caller's environment.
    variables: dict[str, str]
    process_env: ProcessEnv
    global_state: GlobalState
    module_files: ModuleFiles
    script_file: str | None
    # `None` for a fork of the caller, which has all of that.
    script_setup: ScriptSetup | None
    # Called before the job is unpickled, and so before the user's modules are imported.
    prepare: Callable[[], None] | None
    coverage: Measurement | None
    # Whether the caller is an IPython shell, which can show what the rank displays.
    has_shell: bool


@dataclass(frozen=True)
class Returned:
    """The rank's function has returned."""

    # Whether a `PackedObject` follows, with results by rank.
    has_result: bool
    # Whether the function caught an error of a collective, such as a timeout. Some rank is then known to be late.
    group_aborted: bool
    # What the rank has imported, which the fork server can import ahead of the next launch.
    imported: Usage


@dataclass(frozen=True)
class Failed:
    """The rank has raised an exception."""

    failure: RankFailure
    # Whether the rank tells the other ranks itself. Before it has joined the world it cannot, so the caller must.
    is_announced: bool


@dataclass(frozen=True)
class MayExit:
    """No rank needs this one's connections any longer, because all have returned or one has failed."""
