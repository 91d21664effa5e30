"""One script under the real launchers, and on two hosts made of namespaces."""

import contextlib
import getpass
import json
import os
import pty
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from namespaces import two_hosts

from fabricore import Fabric
from fabricore.cli import main
from fabricore.control.store import await_server
from fabricore.errors import UsageError
from fabricore.launch.forkserver.reaper import parents
from fabricore.transport import segment
from support import cpu_fabric, free_port, run_python, started, wait_until, without_gloo_lines, write_script

JOB = Path(__file__).with_name("cluster_job.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--no-python"]


def job(*names, **options):
    return [sys.executable, JOB, json.dumps([(name, options) if isinstance(name, str) else name for name in names])]


def outcomes(*processes):
    """What each caller got, by the name of the work."""
    found = {}
    for process in processes:
        out, err = process.communicate()
        print(err, file=sys.stderr)
        for line in without_gloo_lines(out).splitlines():
            name, outcome = json.loads(line)
            found.setdefault(name, []).append(outcome)
    return found


def program(name):
    path = shutil.which(name)
    if path is None:
        pytest.skip(f"needs {name}")
    return path


def all_start_with(prefix, results, count, *more):
    return len(results) == count and all(text.startswith(prefix) and all(m in text for m in more) for text in results)


def check_two_ranks_under(*launcher, **options):
    with started(
        *launcher, *job("healthy", "raises", "disagrees", "healthy", ("dies", {"devices": 3})), **options
    ) as process:
        found = outcomes(process)
    assert found["healthy"] == [[[0, 0, 0, "shm", 2], [1, 1, 0, "shm", 2]]] * 4
    assert all_start_with("ValueError: invalid literal", found["raises"], 2)
    assert sum("Raised on rank 1" in text for text in found["raises"]) >= 1
    assert all_start_with("DesyncError", found["disagrees"], 2, "rank 1  barrier()")
    assert all_start_with("ValueError: devices=3", found["dies"], 2, "2 rank")
    assert process.returncode == 0


def test_torchrun():
    check_two_ranks_under(*TORCHRUN, "--nproc-per-node=2")


@pytest.mark.slow
def test_torchrun_restarts():
    with started(*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", *job("dies once")) as process:
        assert outcomes(process)["dies once"][-2:] == [[1, 1], [1, 1]]


def stop_when_ready(process, send):
    """Returns the steps in which the ranks stopped, as the first caller has them."""
    while "ready" not in (line := process.stdout.readline()):
        assert line, process.stderr.read()
    send(json.loads(line)[1])
    steps = outcomes(process)["until warned"][0]
    assert len(steps) == 2 and steps[0] == steps[1] >= 5, steps


def descendants(pid):
    children = [child for child, parent in parents().items() if parent == pid]
    return [pid, *(each for child in children for each in descendants(child))]


@pytest.mark.parametrize(
    ("launcher", "number", "whom"),
    [
        ("function", signal.SIGTERM, "caller"),
        ("function", signal.SIGTERM, "all"),
        ("function", signal.SIGUSR1, "all"),
        ("script", signal.SIGTERM, "all"),
        ("script", signal.SIGUSR1, "caller"),
        ("torchrun", signal.SIGTERM, "caller"),
        ("mpiexec", signal.SIGUSR1, "caller"),
    ],
)
@pytest.mark.slow_unless("function-15-all", "script-10-caller")
def test_should_stop(launcher, number, whom):
    command = {
        "function": job("until warned", devices=2),
        "script": job("until warned", devices=2, strategy="popen"),
        "torchrun": [*TORCHRUN, "--nproc-per-node=2", *job("until warned")],
        "mpiexec": [Path(sys.executable).with_name("mpiexec"), "-n", "2", *job("until warned")],
    }[launcher]
    with started(*command, env={**os.environ, "FABRICORE_SIGTERM_GRACE": "0.5"}) as process:
        targets = (lambda: descendants(process.pid)) if whom == "all" else lambda: [process.pid]
        stop_when_ready(process, lambda _: [os.kill(pid, number) for pid in targets()])
    # torchrun reports its own signal, whatever its ranks do.
    assert process.returncode == 0 or launcher == "torchrun"


def test_should_stop_for_one_ranks_signal_and_only_within_a_launch():
    def work(fabric):
        for step in range(10):
            if step == 3 and fabric.global_rank == fabric.world_size - 1:
                signal.raise_signal(signal.SIGTERM)
            if fabric.should_stop():
                return step, fabric.should_stop()

    assert cpu_fabric(3).launch_all(work) == [(3, True)] * 3
    alone = cpu_fabric(1, "single_device")
    assert [alone.launch(work) for _ in range(2)] == [(3, True)] * 2
    assert signal.getsignal(signal.SIGTERM) == signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_mpich():
    check_two_ranks_under(program(str(Path(sys.executable).with_name("mpiexec"))), "-n", "2")


@pytest.mark.slow
def test_open_mpi():
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    check_two_ranks_under(program("mpiexec.openmpi"), *flags, "-n", "2")


@pytest.fixture
def slurm(tmp_path):
    """A cluster of this one machine, on loopback. Yields the environment for its commands."""
    daemons = [program("slurmctld"), program("slurmd")]
    if os.geteuid() != 0:
        pytest.skip("SLURM's daemons need root")
    settings = f"""
        ClusterName=test
        SlurmctldHost={socket.gethostname().partition(".")[0]}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        SlurmUser={getpass.getuser()}
        AuthType=auth/munge
        AuthInfo=socket={tmp_path}/munge
        StateSaveLocation={tmp_path}
        SlurmdSpoolDir={tmp_path}
        SlurmctldPidFile={tmp_path}/controller.pid
        SlurmdPidFile={tmp_path}/node.pid
        ProctrackType=proctrack/linuxproc
        MpiDefault=none
        SlurmdParameters=config_overrides
        NodeName=node1 NodeAddr=127.0.0.1 NodeHostname=localhost CPUs=4
        PartitionName=all Nodes=node1 Default=YES State=UP
    """
    environment = {**os.environ, "SLURM_CONF": str(write_script(tmp_path, settings, "slurm.conf"))}
    (tmp_path / "key").write_bytes(os.urandom(128))
    (tmp_path / "key").chmod(0o600)
    files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(tmp_path / "daemons.log", "w"))
        quiet = {"env": environment, "stdout": log, "stderr": log}
        stack.enter_context(
            started(program("munged"), "-F", "-f", *(f"--{k}={tmp_path / v}" for k, v in files.items()), **quiet)
        )
        wait_until((tmp_path / "munge").exists)
        stack.enter_context(started(daemons[0], "-D", **quiet))
        stack.enter_context(started(daemons[1], "-D", "-N", "node1", **quiet))
        wait_until(
            lambda: b"idle\n" in subprocess.run(["sinfo", "-ho", "%t"], env=environment, capture_output=True).stdout
        )
        yield environment


SLURM_PROBE = "from fabricore.launch.cluster import detect; print(getattr(detect(), 'rank', None))"


@pytest.mark.slow
def test_slurm(slurm, tmp_path):
    check_two_ranks_under("srun", "-n", "2", env=slurm)
    with started("srun", "-n", "2", "-J", "warned", *job("until warned"), env=slurm) as step:
        stop_when_ready(step, lambda _: subprocess.run(["scancel", "-s", "USR1", "-n", "warned"], env=slurm))
    # The batch script of a job with several tasks is still one process, and may launch its own ranks.
    command = subprocess.list2cmdline(map(str, job("healthy", devices=2)))
    subprocess.run(["sbatch", "-n", "3", "-o", tmp_path / "out", "--wrap", command], env=slurm, check=True)
    line = wait_until(lambda: (tmp_path / "out").exists() and (tmp_path / "out").read_text())
    assert json.loads(line) == ["healthy", [[0, 0, 0, "shm", 2], [1, 1, 0, "shm", 2]]]
    # In the shell of `srun --pty` a script is on its own, but a step that is started from there has ranks.
    probe = write_script(tmp_path, SLURM_PROBE, "probe.py")
    ours, theirs = pty.openpty()
    with open(ours, "wb", 0) as keyboard, open(theirs, "rb") as terminal:
        streams = {"stdin": terminal, "stdout": terminal}
        with started("srun", "-n", "2", "--pty", "bash", "--norc", env=slurm, **streams) as shell:
            run = f"{sys.executable} {probe}"
            wait_until(lambda: b"$ " in (text := os.read(ours, 4096)) or b"# " in text)
            keyboard.write(f"{run} >{tmp_path}/seen; srun --overlap -n 2 {run} >>{tmp_path}/seen; exit\n".encode())
            shell.wait(100)
    assert sorted((tmp_path / "seen").read_text().splitlines()) == ["0", "1", "None"]
    wait_until(lambda: not subprocess.run(["squeue", "-h"], env=slurm, capture_output=True).stdout)


@pytest.mark.slow
def test_submitit_brings_back_the_result_of_a_slurm_job(slurm, tmp_path):
    pytest.importorskip("submitit")
    source = """
        import submitit
        from fabricore import Fabric

        def train(fabric):
            return fabric.all_gather_object(fabric.global_rank)

        executor = submitit.SlurmExecutor("slurm-logs")
        executor.update_parameters(nodes=1, ntasks_per_node=2, time=60)
        job = executor.submit(lambda: Fabric(accelerator="cpu").launch(train))
        print(job.results()[0])
    """
    # Before that line, submitit warns that this cluster keeps no accounts.
    assert run_python(write_script(tmp_path, source), cwd=tmp_path, env=slurm).stdout.splitlines()[-1] == "[0, 1]"
    wait_until(lambda: not subprocess.run(["squeue", "-h"], env=slurm, capture_output=True).stdout)


def test_a_process_that_is_told_of_a_world_of_one_launches_its_own_ranks(monkeypatch):
    for name, value in rendezvous(free_port(), "localhost", RANK=0, LOCAL_RANK=0, WORLD_SIZE=1).items():
        monkeypatch.setenv(name, value)
    assert cpu_fabric(2).launch_all(lambda fabric: (fabric.global_rank, fabric.local_rank)) == [(0, 0), (1, 1)]


def test_a_node_that_was_given_a_number_does_not_run_alone(monkeypatch, capsys):
    monkeypatch.setenv("NODE_RANK", "0")
    assert main(["check"]) == 2 and "--num-nodes" in capsys.readouterr().err
    assert Fabric(accelerator="cpu").world_size == 1
    monkeypatch.setenv("NODE_RANK", "1")
    assert main(["run", __file__]) == 2 and "--num-nodes" in capsys.readouterr().err
    for devices in (1, 2):
        with pytest.raises(UsageError, match=r"NODE_RANK=1.*num_nodes"):
            Fabric(accelerator="cpu", devices=devices)
    assert Fabric(accelerator="cpu", strategy="single_device").world_size == 1
    monkeypatch.setenv("FABRICORE_CLUSTER", "none")
    assert Fabric(accelerator="cpu", devices=2).world_size == 2


def test_memory_is_shared_without_a_file_system_for_it():
    def work(fabric):
        segment.DIRECTORY = "/proc"
        group = fabric.new_group([0, 1])
        is_mapped = "/memfd:fabricore" in Path("/proc/self/maps").read_text()
        return is_mapped, group.transport, fabric.all_gather_object(fabric.global_rank, group=group)

    assert cpu_fabric(2).launch_all(work) == [(True, "shm", [0, 1])] * 2


def rendezvous(port, address="127.0.0.1", **more):
    return {**os.environ, "MASTER_ADDR": address, "MASTER_PORT": str(port), **{k: str(v) for k, v in more.items()}}


def test_plain_variables_with_no_launcher_to_report_a_death():
    port, command = free_port(), job("healthy", "raises", "healthy", "dies")
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(started(*command, env=rendezvous(port, "[::1]", RANK=r, WORLD_SIZE=2))) for r in (1, 0)
        ]
        found = outcomes(*ranks)
    assert found["healthy"] == [[[0, 0, 0, "shm", 2], [1, 1, 0, "shm", 2]]] * 4
    assert all_start_with("ValueError", found["raises"], 2)
    assert all_start_with("RankDiedError: rank 1", found["dies"], 1)


@pytest.mark.parametrize(
    ("node_ranks", "options", "expected"),
    [
        ([0], {"timeout": 1}, "CollectiveTimeoutError: nodes 1-2 (ranks 2-5) did not arrive"),
        ([1], {"timeout": 1}, "CollectiveTimeoutError: rank 0 (node 0) did not answer"),
        ([1, 0, 1], {"timeout": 60}, "Duplicate node rank: NODE_RANK=1"),
    ],
)
@pytest.mark.slow_unless("did not arrive")
def test_nodes_that_are_missing_or_twice_there(node_ranks, options, expected):
    port, command = free_port(), job("healthy", num_nodes=3, devices=2, **options)
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(started(*command, env=rendezvous(port, NODE_RANK=n))) for n in node_ranks]
        results = outcomes(*nodes)["healthy"]
    assert len(results) == len(nodes) and all(expected in text for text in results), results


def test_a_node_that_connects_while_the_last_launchs_store_closes(monkeypatch):
    port = free_port()
    stale, closed = socket.socketpair()
    closed.close()
    # The race cannot be timed from outside: the first connection is to the old store, the next to the new one.
    first = [stale]
    monkeypatch.setattr(
        "fabricore.launch.store.await_server", lambda *args: first.pop() if first else await_server(*args)
    )
    options = {"num_nodes": 2, "devices": 1, "timeout": 30}
    with started(*job("healthy", **options), env=rendezvous(port, NODE_RANK=0)) as node_0:
        for name, value in rendezvous(port, NODE_RANK=1).items():
            monkeypatch.setenv(name, value)
        await_server("127.0.0.1", port, 60).close()
        results = cpu_fabric(**options).launch_all(runpy.run_path(str(JOB))["healthy"])
        assert [results] == outcomes(node_0)["healthy"] == [[[0, 0, 0, "shm", 2], [1, 0, 1, "shm", 2]]]


@pytest.mark.slow
def test_nodes_in_script_mode(tmp_path):
    source = """
        from fabricore import Fabric
        fabric = Fabric(accelerator="cpu", num_nodes=2, devices=2)
        fabric.launch()
        fabric.print(fabric.all_gather_object(fabric.node_rank), fabric.strategy.collective.transport)
    """
    port, script = free_port(), write_script(tmp_path, source)
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(started(sys.executable, script, env=rendezvous(port, NODE_RANK=n))) for n in (1, 0)
        ]
        assert [(*node.communicate(), node.returncode) for node in nodes] == [("[0, 0, 1, 1] shm\n", "", 0)] * 2


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as stack:
        try:
            prefixes = stack.enter_context(two_hosts(program("ip")))
        except PermissionError as error:
            pytest.skip(str(error))
        yield prefixes


def test_two_hosts(hosts):
    world = {"num_nodes": 2, "devices": 2}
    command = job(
        "healthy", "raises", "disagrees", "dies",
        ("dies once", {**world, "max_restarts": 1}),
        ("cut", {**world, "timeout": 4}),
        **world,
    )  # fmt: skip
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*hosts[node], *command, env=rendezvous(29500, "192.0.2.1", NODE_RANK=node)))
            for node in (1, 0)
        ]
        found = outcomes(*nodes)
    host = f"(host {socket.gethostname()})"
    assert found["healthy"] == [[[rank, rank % 2, rank // 2, "torch", 4] for rank in range(4)]] * 2
    assert all_start_with("ValueError", found["raises"], 2, f"rank 3 {host}")
    assert all_start_with("DesyncError", found["disagrees"], 2, "rank 3", "barrier()")
    assert all_start_with("RankDiedError", found["dies"], 2, f"rank 3 {host}", "SIGKILL")
    assert found["dies once"] == [[1, 1, 1, 1]] * 2
    assert all_start_with("CollectiveTimeoutError", found["cut"], 2, "no answer", "link"), found["cut"]
    assert "ranks 0-1 did not arrive" in found["cut"][0] and "ranks 2-3 did not arrive" in found["cut"][1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    ["for _ in range(4): fabric.launch(lambda _: None)", "fabric.launch(); time.sleep(4 * fabric.global_rank)"],
    ids=["launches in a row", "a script that outlasts node 0"],
)
def test_a_clean_run_on_two_hosts_prints_no_stack_of_the_store(hosts, tmp_path, ending):
    source = f"""
        import time
        from fabricore import Fabric
        fabric = Fabric(accelerator="cpu", num_nodes=2, devices=1)
        {ending}
    """
    command = sys.executable, write_script(tmp_path, source)
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*hosts[node], *command, env=rendezvous(29500, "192.0.2.1", NODE_RANK=node)))
            for node in (0, 1)
        ]
        for node in nodes:
            errors = node.communicate()[1]
            assert node.returncode == 0 and "frame #" not in errors, errors


@pytest.mark.parametrize("form", ["NODE_RANK", "RANK", "run"])
@pytest.mark.slow_unless("NODE_RANK")
def test_rank_0_alone_may_call_itself_localhost(hosts, form):
    port, command = 29500, job("healthy", num_nodes=2, devices=1, timeout=60)

    def start(node, address):
        if form == "run":
            flags = ["--accelerator=cpu", "--devices=1", "--num-nodes=2", f"--node-rank={node}"]
            run = [sys.executable, "-m", "fabricore", "run", *flags, f"--main-address={address}", f"--main-port={port}"]
            return started(*hosts[node], *run, *command[1:])
        return started(*hosts[node], *command, env=rendezvous(port, address, WORLD_SIZE=2, **{form: node}))

    with start(1, "192.0.2.1") as other, start(0, "localhost") as first:
        assert outcomes(first, other)["healthy"] == [[[rank, 0, rank, "torch", 2] for rank in range(2)]] * 2


@pytest.mark.slow
def test_a_slow_link_is_waited_for(hosts):
    program("tc")
    # The first launch brings the nodes together. They would otherwise start further apart than that timeout.
    command = job(("healthy", {"num_nodes": 2, "devices": 2}), ("slow", {"num_nodes": 2, "devices": 2, "timeout": 1}))
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*hosts[node], *command, env=rendezvous(29500, "192.0.2.1", NODE_RANK=node)))
            for node in (0, 1)
        ]
        found = outcomes(*nodes)["slow"]
    assert not any(isinstance(results, str) for results in found), found[0]
    assert [[(total, seconds > 7) for total, seconds in results] for results in found] == [[(4, True)] * 4] * 2


@pytest.mark.slow
def test_a_death_on_another_host_with_no_launcher_to_report_it(hosts):
    # In a process namespace of its own, the other host's ranks cannot be looked up.
    apart = [[], ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; true', "-"]]
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started(
                    *hosts[r],
                    *apart[r],
                    *job("healthy", "dies"),
                    env=rendezvous(29500, "192.0.2.1", RANK=r, WORLD_SIZE=2),
                )
            )
            for r in (0, 1)
        ]
        found = outcomes(*ranks)
    assert found["healthy"] == [[[0, 0, 0, "torch", 2], [1, 0, 1, "torch", 2]]] * 2
    assert all_start_with("RankDiedError: rank 1", found["dies"], 1)


@pytest.mark.slow
def test_under_another_launcher_a_function_starts_from_the_random_state_of_rank_0(tmp_path):
    source = """
        import os, random, numpy, torch
        from fabricore import Fabric

        def draw(fabric=None):
            return random.random(), numpy.random.rand(), torch.rand(1).item()

        Fabric.seed_everything(0)
        expected = draw()
        Fabric.seed_everything(int(os.environ["RANK"]))
        assert Fabric(accelerator="cpu").launch_all(draw) == [expected] * 2
    """
    command = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    run_python(*command, "--nproc-per-node=2", write_script(tmp_path, source))
