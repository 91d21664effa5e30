"""Reading launchers' variables. The real launchers are in test_clusters.py."""

import os
import pty
import socket
from dataclasses import asdict
from pathlib import Path

import pytest

from fabricore import Fabric
from fabricore.control.peers import cpu_quotas
from fabricore.errors import CollectiveTimeoutError
from fabricore.launch.cluster import detect, first_host, task_counts
from fabricore.strategies import DDPStrategy
from fabricore.strategies.config import _read_devices
from support import free_port, started, wait_until


def variables(text):
    return dict(item.split("=", 1) for item in text.split())


PLAIN = variables("RANK=5 WORLD_SIZE=8 MASTER_ADDR=main MASTER_PORT=1234")
TORCHRUN = PLAIN | variables(
    "TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=2 "
    "LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 GROUP_RANK=1 GROUP_WORLD_SIZE=2"
)
BATCH = variables("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=9 SLURM_GTIDS=0 SLURM_JOB_NODELIST=a,gpu[01-03,07]")
SRUN = BATCH | variables(
    "SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_NODEID=3 "
    "SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=gpu[01-03,07]"
)
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=3"
)
MPICH = variables("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 MASTER_ADDR=[fd00::1]")
JSRUN = variables(
    "LSB_JOBID=9 JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=2"
) | {"LSB_MCPU_HOSTS": "batch2 1 c01 42 c02 42"}
PTY = SRUN | variables("SLURM_PTY_PORT=40405 SLURM_PROCID=0 SLURM_NODEID=0")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (PLAIN, {"rank": 5, "world_size": 8, "local_rank": None, "address": "main", "port": 1234}),
        (TORCHRUN, {"launcher": "torchrun", "local_rank": 1, "node_rank": 1, "num_nodes": 2, "restart_count": 2}),
        (SRUN, {"rank": 6, "world_size": 7, "local_world_size": 1, "node_rank": 3, "num_nodes": 4, "address": "gpu01"}),
        (OPEN_MPI, {"launcher": "Open MPI", "rank": 1, "world_size": 3, "address": "127.0.0.1"}),
        (MPICH, {"launcher": "MPICH", "rank": 2, "local_world_size": 2, "address": "fd00::1"}),
        (SRUN | TORCHRUN, {"launcher": "torchrun", "rank": 5}),
        (SRUN | OPEN_MPI, {"launcher": "Open MPI", "rank": 1}),
        (SRUN | variables("PMI_RANK=6 PMI_SIZE=7"), {"launcher": "SLURM"}),
        (PTY | variables("SLURM_PROCID=1 SLURM_LOCALID=1"), {"launcher": "SLURM", "rank": 1}),
        (JSRUN, {"launcher": "LSF", "rank": 3, "world_size": 4, "local_rank": 1, "address": "c01"}),
        (JSRUN | OPEN_MPI, {"launcher": "LSF", "rank": 3}),
        (JSRUN | variables("JSM_NAMESPACE_LOCAL_SIZE=4"), {"num_nodes": 1, "address": "127.0.0.1"}),
    ],
)
@pytest.mark.parametrize("dress", ["{}", ' "{}" ', "'{}'\r"])
def test_each_launcher(environment, expected, dress):
    detected = asdict(detect({"OMPI_COMM_WORLD_RANK": "", **{k: dress.format(v) for k, v in environment.items()}}))
    assert {name: detected[name] for name in expected} == expected


@pytest.mark.parametrize(
    "environment",
    [
        {},
        variables("RANK= WORLD_SIZE= MASTER_PORT=5"),
        BATCH,
        SRUN | variables("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0"),
        SRUN | variables("SLURM_STEP_ID=4294967290"),
        TORCHRUN | variables("FABRICORE_CLUSTER=None"),
        PTY,
        JSRUN | variables("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=1"),
    ],
    ids=["nothing", "empty", "batch script", "one task", "salloc shell", "turned off", "srun shell", "one jsrun task"],
)
def test_on_its_own(environment):
    assert detect(environment) is None


def test_job_steps_do_not_share_a_port():
    steps = [SRUN, SRUN | {"SLURM_STEP_ID": "1"}, SRUN | {"SLURM_JOB_ID": "8"}, SRUN | {"SLURM_PROCID": "1"}]
    ports = [detect(step).port for step in steps]
    assert len(set(ports)) == 3 and ports[0] == ports[3]


@pytest.mark.parametrize(
    ("environment", "text"),
    [
        (PLAIN | {"RANK": "one"}, "RANK must be a whole number"),
        (PLAIN | {"RANK": "8"}, "RANK must be from 0 to 7"),
        (PLAIN | {"MASTER_PORT": "99999"}, "MASTER_PORT"),
        ({"RANK": "0"}, "WORLD_SIZE is not"),
        (SRUN | {"SLURM_STEP_NODELIST": "gpu[01-"}, "SLURM_STEP_NODELIST"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2(3)"}, "SLURM_STEP_TASKS_PER_NODE"),
        ({"FABRICORE_CLUSTER": "slurn"}, "FABRICORE_CLUSTER"),
        (JSRUN | {"LSB_MCPU_HOSTS": ""}, "LSB_DJOB_RANKFILE"),
        (SRUN | {"MASTER_ADDR": "localhost"}, "MASTER_ADDR=localhost .* several nodes"),
        (SRUN | {"MASTER_ADDR": "127.0.0.1", "SLURMD_NODENAME": socket.gethostname()}, "127.0.0.1 .* several nodes"),
        (JSRUN | {"MASTER_ADDR": "[::1]"}, "MASTER_ADDR=::1 .* several nodes"),
        (MPICH | {"MASTER_ADDR": "localhost"}, "MASTER_ADDR=localhost .* several nodes"),
    ],
)
def test_what_cannot_be_read_names_the_variable(environment, text):
    with pytest.raises(ValueError, match=text):
        detect(environment)


def test_lists_as_people_write_them():
    lists = ["gpu[01-03,07],login2", "login2,gpu[1-3]", "rack[2-3]-n[08,10].lab", "a b", "10.0.0.7", "n[7]"]
    assert [first_host("NODES", text) for text in lists] == ["gpu01", "login2", "rack2-n08.lab", "a", "10.0.0.7", "n7"]
    assert task_counts("TASKS", "2(x3), 1") == [2, 2, 2, 1]
    written = ["0,2", " 0, 2 ", "[0,2]", "1,", "'2'", "-1", "Auto", (1, 0), range(2)]
    assert list(map(_read_devices, written)) == [[0, 2], [0, 2], [0, 2], [1], 2, None, None, [1, 0], [0, 1]]


def test_a_fabric_follows_the_launcher_or_shows_both_numbers(monkeypatch):
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    for options in ({}, {"devices": 4}, {"devices": 4, "num_nodes": 2}):
        fabric = Fabric(accelerator="cpu", **options)
        assert type(fabric.strategy) is DDPStrategy
        assert (fabric.global_rank, fabric.local_rank, fabric.node_rank, fabric.world_size) == (5, 1, 1, 8)
    with pytest.raises(ValueError, match=r"devices=3, but .* 4 rank"):
        Fabric(accelerator="cpu", devices=3)
    with pytest.raises(ValueError, match=r"num_nodes=3, but .* 2 node"):
        Fabric(accelerator="cpu", num_nodes=3)
    with pytest.raises(ValueError, match=r"devices=1, but .* 4 rank"):
        Fabric(accelerator="cpu", devices=1)


@pytest.mark.parametrize(
    ("command", "has_terminal", "is_rank"),
    [(["cat", "-u"], True, False), (["sh", "-c", "read line"], True, True), (["cat"], False, True)],
    ids=["like a shell", "a script on the terminal", "a step started from that shell"],
)
def test_only_a_task_that_reads_its_commands_from_the_terminal_is_a_shell(command, has_terminal, is_rank):
    ours, theirs = pty.openpty() if has_terminal else os.pipe()[::-1]
    with open(ours, "wb"), open(theirs, "rb") as stdin, started(*command, stdin=stdin) as task:
        wait_until(lambda: Path(f"/proc/{task.pid}/cmdline").read_text().startswith(command[0]))
        assert (detect(PTY | {"SLURM_TASK_PID": str(task.pid)}) is not None) == is_rank


def test_the_rank_file_of_lsf_starts_with_the_launch_node(tmp_path):
    (tmp_path / "hosts").write_text("batch1\nd07\nd07\nd08\nd08\n")
    assert detect(JSRUN | {"LSB_DJOB_RANKFILE": str(tmp_path / "hosts")}).address == "d07"
    assert detect(JSRUN).port != detect(JSRUN | {"LSB_JOBID": "10"}).port


@pytest.mark.parametrize(
    ("environment", "options"),
    [
        (variables("MASTER_ADDR=localhost NODE_RANK=0"), {"num_nodes": 2, "devices": 2}),
        (variables("MASTER_ADDR=localhost NODE_RANK=1"), {"num_nodes": 2, "devices": 2}),
        (PLAIN | variables("MASTER_ADDR=localhost LOCAL_WORLD_SIZE=4"), {}),
        (MPICH | variables("MASTER_ADDR=127.0.0.1"), {}),
        (SRUN | variables("MASTER_ADDR=127.0.0.1"), {}),
    ],
)
def test_nodes_that_may_share_a_machine_do_not_wait_long_on_loopback(environment, options, monkeypatch):
    for name, value in (environment | {"MASTER_PORT": str(free_port())}).items():
        monkeypatch.setenv(name, value)
    for module in ("store", "cluster"):
        monkeypatch.setattr(f"fabricore.launch.{module}.LOOPBACK_MEETING_SECONDS", 0.1)
    with pytest.raises(CollectiveTimeoutError, match=r"MASTER_ADDR=.* several nodes"):
        Fabric(accelerator="cpu", **options).launch(lambda fabric: None)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "300000 100000"}, [3]),
        ("4:cpu,cpuacct:/docker/1f", {"cpu,cpuacct/cpu.cfs_quota_us": "4", "cpu,cpuacct/cpu.cfs_period_us": "1"}, [4]),
        ("2:cpuset:/b\n1:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "50", "cpu/a/cpu.cfs_period_us": "100"}, [1]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)  # fmt: skip
def test_cpu_quotas_of_both_versions_of_cgroups(membership, files, expected, tmp_path):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cpu_quotas(tmp_path, tmp_path / "membership")) == expected
