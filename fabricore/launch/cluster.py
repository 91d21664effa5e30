"""Reading this rank's place in the world from the variables that a launcher has set.

There is one detector for each launcher. It returns `None` if that launcher did not start this process, and raises
`ValueError` if the launcher's variables are there but make no sense.
"""

import contextlib
import os
import re
import socket
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch.distributed as dist

from fabricore._utils.env import read_choice, read_integer, read_variable
from fabricore.control.store import LAUNCHER_STORE, address_for_nodes, await_server, is_loopback
from fabricore.errors import CollectiveTimeoutError, UsageError
from fabricore.launch.config import ClusterEnvironment
from fabricore.launch.forkserver.messages import peer_pid
from fabricore.launch.store import LOOPBACK, LOOPBACK_MEETING_SECONDS, RANK_PROCESS, RESTART_COUNT, loopback_problem

_DEFAULT_PORT = 29500  # torch's own default, for a job that has no id to derive a port from.
_FIRST_JOB_PORT = 20000  # Ports that are derived from a job's id start here.
_JOB_PORT_COUNT = 9000  # They end below torch's defaults, and below the range that the kernel hands out.
# SLURM gives the batch script and the shell of `salloc` step numbers from here up.
_FIRST_PSEUDO_STEP = 0xFFFFFFF0
# These have connected the nodes through MASTER_ADDR before they start any rank.
_SERVING_LAUNCHERS = ("fabricore", "torchrun")


class _Variables:
    """Checked access to an environment. Where a method takes several names, the first that is set counts."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment

    def first_set(self, *names: str) -> str | None:
        return next((name for name in names if self.text(name) is not None), None)

    def text(self, *names: str) -> str | None:
        return next((value for name in names if (value := read_variable(name, self._environment))), None)

    def number(self, *names: str, lowest: int = 0, below: int | None = None) -> int | None:
        name = self.first_set(*names)
        if name is None:
            return None
        return read_integer(name, self.text(name), lowest, *([] if below is None else [below - 1]))

    def rank_and_size(self, rank: str, *sizes: str) -> tuple[int, int]:
        """The rank and the world size, which must both be set."""
        size = self.number(*sizes, lowest=1)
        position = self.number(rank, below=size)
        if size is None or position is None:
            missing, present = (sizes[-1], rank) if size is None else (rank, self.first_set(*sizes))
            raise ValueError(
                f"{present} is set but {missing} is not. Set both, or FABRICORE_CLUSTER=none to ignore them."
            )
        return position, size

    def address(self) -> str | None:
        """MASTER_ADDR, without the brackets that an IPv6 address is often written in."""
        return (self.text("MASTER_ADDR") or "").strip("[]") or None

    def address_across_hosts(self) -> str | None:
        """MASTER_ADDR, for a job that a scheduler has put on several hosts. No loopback address can work there."""
        address = self.address()
        if address is not None and is_loopback(address):
            raise UsageError(f"{loopback_problem(address)} Or unset it, and the job's first node is used.")
        return address

    def port(self, job: str | None = None) -> int | None:
        """MASTER_PORT, or else a port derived from the id `job`, so that jobs on one host do not collide."""
        port = self.number("MASTER_PORT", lowest=1, below=65536)
        return port or (None if job is None else _FIRST_JOB_PORT + zlib.crc32(job.encode()) % _JOB_PORT_COUNT)


def _standard(launcher: str, variables: _Variables, restarts: str = RESTART_COUNT) -> ClusterEnvironment:
    """Read RANK, WORLD_SIZE and the other variables that torch.distributed has made the convention."""
    rank, size = variables.rank_and_size("RANK", "WORLD_SIZE")
    local_size = variables.number("LOCAL_WORLD_SIZE", lowest=1, below=size + 1)
    num_nodes = variables.number("GROUP_WORLD_SIZE", lowest=1) if launcher == "torchrun" else None
    return ClusterEnvironment(
        launcher,
        rank,
        size,
        variables.number("LOCAL_RANK", below=local_size or size),
        local_size,
        variables.number("GROUP_RANK" if launcher == "torchrun" else "NODE_RANK"),
        num_nodes,
        variables.address(),
        variables.port(),
        variables.number(restarts) or 0,
    )


def _fabricore(variables: _Variables) -> ClusterEnvironment | None:
    return _standard("fabricore", variables) if variables.text(LAUNCHER_STORE) and variables.text("RANK") else None


def _torchrun(variables: _Variables) -> ClusterEnvironment | None:
    if variables.text("TORCHELASTIC_RUN_ID") is None:
        return None
    # With a range of nodes, `fabricore run` counts the restarts itself.
    is_counted = variables.number(RESTART_COUNT)
    return _standard("torchrun", variables, RESTART_COUNT if is_counted else "TORCHELASTIC_RESTART_COUNT")


def _plain(variables: _Variables) -> ClusterEnvironment | None:
    # WORLD_SIZE alone, beside NODE_RANK, is how people start several nodes by hand.
    found = _standard("RANK and WORLD_SIZE", variables) if variables.text("RANK") else None
    # Containers are given a world of one by default. Such a process is on its own, and may start ranks itself.
    return found if found is not None and found.world_size > 1 else None


def _mpi(launcher: str, variables: _Variables, names: tuple[str, str, str, str], job: str | None) -> ClusterEnvironment:
    """Read an MPI launcher's variables. `names` are those of the rank, size, local rank and local size."""
    rank, size = variables.rank_and_size(names[0], names[1])
    local_size = variables.number(names[3], lowest=1, below=size + 1)
    one_node = local_size == size
    if local_size is not None and not one_node and variables.address() == "localhost":
        raise UsageError(loopback_problem("localhost"))
    nodes = variables.first_set("SLURM_JOB_NODELIST", "SLURM_NODELIST")
    address = variables.address() or (
        LOOPBACK if one_node else nodes and first_host(nodes, variables.text(nodes) or "")
    )
    job = job or variables.text("SLURM_JOB_ID") or (_pmi_server(variables) if one_node else None)
    return ClusterEnvironment(
        launcher,
        rank,
        size,
        variables.number(names[2], below=local_size or size),
        local_size,
        0 if one_node else None,
        1 if one_node else None,
        address,
        variables.port(job) or _DEFAULT_PORT,
    )


def _pmi_server(variables: _Variables) -> str | None:
    """A stand-in for the job id that MPICH lacks: the proxy process that all ranks of one host are connected to."""
    try:
        with socket.socket(fileno=os.dup(int(variables.text("PMI_FD") or ""))) as connection:
            return str(peer_pid(connection))
    except (OSError, ValueError, AttributeError):
        return variables.text("PMI_PORT")


def _open_mpi(variables: _Variables) -> ClusterEnvironment | None:
    names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
    if variables.text(*names[:2]) is None:
        return None
    return _mpi("Open MPI", variables, names, variables.text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"))


def _mpich(variables: _Variables) -> ClusterEnvironment | None:
    names = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    # `srun --mpi=pmi2` sets the first two as well. SLURM's own variables tell more, so it is left to `_slurm`.
    if variables.text(*names[:2]) is None or (variables.text("SLURM_PROCID") and not variables.text(names[2])):
        return None
    return _mpi("MPICH", variables, names, None)


def _lsf(variables: _Variables) -> ClusterEnvironment | None:
    """Detect a task of LSF's `jsrun`. A step of one task is on its own, and may start ranks itself."""
    if variables.text("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE") is None:
        return None
    rank, size = variables.rank_and_size("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")
    if size == 1:
        return None
    local_size = variables.number("JSM_NAMESPACE_LOCAL_SIZE", lowest=1, below=size + 1)
    one_node = local_size == size
    if one_node:
        address = variables.address() or LOOPBACK
    else:
        address = (variables.address_across_hosts() if local_size else variables.address()) or _lsf_host(variables)
    return ClusterEnvironment(
        "LSF",
        rank,
        size,
        variables.number("JSM_NAMESPACE_LOCAL_RANK", below=local_size or size),
        local_size,
        0 if one_node else None,
        1 if one_node else None,
        address,
        # Each step of a job has its own PMIx namespace.
        variables.port(f"{variables.text('LSB_JOBID')}.{variables.text('PMIX_NAMESPACE')}"),
    )


def _lsf_host(variables: _Variables) -> str:
    """The job's first compute node. LSF lists a host for each slot, and the first slot is the launch node's."""
    slots = (variables.text("LSB_HOSTS") or "").split()
    if not slots:
        # Hosts and their numbers of slots alternate here.
        slots = (variables.text("LSB_MCPU_HOSTS") or "").split()[::2]
    with contextlib.suppress(OSError):
        slots = Path(variables.text("LSB_DJOB_RANKFILE") or "").read_text().split() or slots
    if not slots:
        raise ValueError("Neither LSB_DJOB_RANKFILE nor LSB_MCPU_HOSTS lists this job's hosts. Set MASTER_ADDR.")
    return slots[:2][-1]


def _is_slurm_shell(variables: _Variables) -> bool:
    """Whether this process comes from the shell of `srun --pty bash`, whose other tasks do not run it.

    SLURM_PTY_PORT is not enough: `srun --pty python train.py` sets it too, and an `srun` in that shell passes it on.
    """
    if variables.text("SLURM_PTY_PORT") is None or variables.number("SLURM_PROCID") != 0:
        return False
    task = f"/proc/{variables.text('SLURM_TASK_PID')}"
    try:
        has_terminal = os.readlink(f"{task}/fd/0").startswith("/dev/pts/")
        arguments = Path(task, "cmdline").read_bytes().rstrip(b"\0").split(b"\0")[1:]
    except OSError:
        return True
    return has_terminal and all(argument.startswith(b"-") for argument in arguments)


def _slurm(variables: _Variables) -> ClusterEnvironment | None:
    """Detect a task of `srun`. A batch script, a shell or a step of one task is on its own, and may start ranks."""
    sizes = ("SLURM_STEP_NUM_TASKS", "SLURM_NPROCS", "SLURM_NTASKS")
    if variables.text("SLURM_PROCID") is None or variables.text(*sizes) is None:
        return None
    step = variables.number("SLURM_STEP_ID", "SLURM_STEPID", lowest=-(2**31))
    # A batch script has SLURM_PROCID=0 and the job's task count too, but is the only process.
    is_batch_script = step is None and variables.text(sizes[0]) is None and variables.text("SLURM_GTIDS") == "0"
    if is_batch_script or (step is not None and not 0 <= step < _FIRST_PSEUDO_STEP) or _is_slurm_shell(variables):
        return None
    rank, size = variables.rank_and_size("SLURM_PROCID", *sizes)
    if size == 1:
        return None
    num_nodes = variables.number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES", lowest=1)
    local_size = size if num_nodes == 1 else None
    node_rank = variables.number("SLURM_NODEID")
    if name := variables.first_set("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"):
        counts = task_counts(name, variables.text(name) or "")
        if sum(counts) == size and (node_rank or 0) < len(counts):
            num_nodes, local_size = len(counts), counts[node_rank or 0]
    nodes = variables.first_set("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    first = nodes and first_host(nodes, variables.text(nodes) or "")
    # Nodes that are not named as their hosts may be several on one machine, where 127.0.0.1 does work.
    is_own_host = (variables.text("SLURMD_NODENAME") or "").split(".")[0] == socket.gethostname().split(".")[0]
    spans_hosts = (num_nodes or 1) > 1 and (is_own_host or variables.address() == "localhost")
    address = variables.address_across_hosts() if spans_hosts else variables.address()
    return ClusterEnvironment(
        "SLURM",
        rank,
        size,
        variables.number("SLURM_LOCALID", below=local_size or size),
        local_size,
        node_rank,
        num_nodes,
        address or (LOOPBACK if num_nodes == 1 else first),
        variables.port(f"{variables.text('SLURM_JOB_ID', 'SLURM_JOBID')}.{step}"),
        variables.number("SLURM_RESTART_COUNT") or 0,
    )


def first_host(variable: str, node_list: str) -> str:
    """The first host of a list such as `gpu[01-03,07],login2`."""
    host = r"(?:[\w.:%-]|\[\s*\d+(?:-\d+)?(?:\s*,\s*\d+(?:-\d+)?)*\s*\])+"
    match = re.fullmatch(rf"({host})(?:[,\s]+{host})*,?", node_list)
    if match is None:
        raise ValueError(f"{variable}={node_list!r} is not a node list such as gpu[01-03,07]. Set MASTER_ADDR.")
    return re.sub(r"\[\s*(\d+)[^\]]*\]", r"\1", match[1])


def task_counts(variable: str, text: str) -> list[int]:
    """Expand SLURM's list of the tasks on each node, so that `2(x3),1` becomes `[2, 2, 2, 1]`."""
    counts = []
    for part in "".join(text.split()).split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", part)
        if match is None:
            raise ValueError(f"{variable}={text!r} is not a list of task counts such as 2(x3),1.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


# The innermost launcher wins: torchrun and mpiexec are run under srun, and inherit its variables. jsrun may set
# Open MPI's variables beside its own, which tell more.
_DETECTORS = (_torchrun, _plain, _lsf, _open_mpi, _mpich, _slurm)


def detect(environment: Mapping[str, str] = os.environ) -> ClusterEnvironment | None:
    """This process's place in a world that a launcher has made, or `None` if it is on its own."""
    variables = _Variables(environment)
    if variables.text(RANK_PROCESS) not in (None, str(os.getpid())):
        # A rank has started this process, which has only inherited that rank's variables.
        return None
    ours = _fabricore(variables)
    if ours is not None or read_choice("FABRICORE_CLUSTER", "auto", "none", environment=environment) == "none":
        return ours
    return next((found for detector in _DETECTORS if (found := detector(variables)) is not None), None)


def find_outer_world() -> ClusterEnvironment | None:
    """From a launcher's variables, or else from a default group that the user has made."""
    placement = detect()
    if placement is None and dist.is_initialized() and dist.get_world_size() > 1:
        return ClusterEnvironment("torch.distributed", dist.get_rank(), dist.get_world_size())
    return placement


def node_rank_by_hand() -> int | None:
    """NODE_RANK, if the user has set it. In a rank, and in a program that one has started, it is the launcher's."""
    is_ignored = read_variable(RANK_PROCESS) or read_choice("FABRICORE_CLUSTER", "auto", "none") == "none"
    return None if is_ignored or find_outer_world() else _Variables(os.environ).number("NODE_RANK")


def check_node_may_be_alone() -> None:
    """For a job of one node: raise if this one was meant to join others."""
    if node_rank := node_rank_by_hand():
        raise UsageError(
            f"NODE_RANK={node_rank} makes this one of several nodes, but num_nodes is 1, so it would run alone. Pass "
            "`num_nodes` (or --num-nodes) on every node. To run alone, unset NODE_RANK, set FABRICORE_CLUSTER=none or "
            'pass strategy="single_device".'
        )


def variables_for_serving(environment: ClusterEnvironment, num_nodes: int) -> dict[str, str]:
    """What rank 0 of several nodes sets while it opens their store."""
    if environment.rank == 0 and num_nodes > 1 and environment.launcher not in _SERVING_LAUNCHERS:
        return {"MASTER_ADDR": address_for_nodes(environment.address)} if environment.address else {}
    return {}


def check_rank_zero_is_reachable(environment: ClusterEnvironment, num_nodes: int, timeout: float) -> None:
    """In a world of several nodes, raise soon if MASTER_ADDR is a loopback address and rank 0 is not on this machine.

    MPI and plain variables do not name the hosts, and people do run several nodes on one machine to try a script.
    """
    address, port, launcher = environment.address or "", environment.port, environment.launcher
    # With plain variables the ranks may be started by hand, one by one, and 127.0.0.1 is how to ask for the time.
    is_suspect = is_loopback(address) if launcher in ("Open MPI", "MPICH", "SLURM") else address == "localhost"
    if is_suspect and port and num_nodes > 1 and environment.rank != 0 and launcher not in _SERVING_LAUNCHERS:
        try:
            await_server(address, port, min(timeout, LOOPBACK_MEETING_SECONDS)).close()
        except CollectiveTimeoutError as error:
            raise CollectiveTimeoutError(f"{loopback_problem(address)} {error}", error.missing_ranks) from None
