"""Reading launchers' variables. The real launchers are in test_clusters.py."""

from dataclasses import asdict

import pytest

from fabricore import Fabric
from fabricore.launch.cluster import detect, first_host, task_counts
from fabricore.strategies import DDPStrategy
from fabricore.strategies.config import _read_devices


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
    ],
    ids=["nothing", "empty", "batch script", "one task", "salloc shell", "turned off"],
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
