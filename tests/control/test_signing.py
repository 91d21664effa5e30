"""Nothing from a network is unpickled unless it is signed with the job's secret."""

import contextlib
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from fabricore.collectives.communicator import Communicator
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.events import EventLog, RankExit
from fabricore.control.fingerprint import Call
from fabricore.control.monitor import Monitor
from fabricore.control.rendezvous import Rendezvous
from fabricore.control.signing import Signer
from fabricore.control.store import StoreConnection
from fabricore.errors import FabricoreError, UsageError
from fabricore.launch.config import LaunchConfig
from fabricore.launch.store import open_launch_store
from support import cpu_fabric, free_port, run_python, started, wait_until, without_gloo_lines, write_script


class Marker:
    """Leaves a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_monitor_passes_over_what_is_not_signed_and_reads_on(tmp_path, caplog):
    store, signer, marker = dist.HashStore(), Signer("ours"), Marker(tmp_path / "unpickled")
    genuine = EventLog(store, "events", signer)
    genuine.add(RankExit(1, "host", "left"))
    store.append("events/entries", pickle.dumps(marker))
    EventLog(store, "events", Signer("theirs")).add(marker)
    # This has the right secret, but for another key.
    EventLog(store, "elsewhere", signer).add(marker)
    store.append("events/entries", store.get("elsewhere/entries"))
    genuine.add(RankExit(2, "host", "left"))
    store.set("edge/1", pickle.dumps(marker))
    monitor = Monitor(StoreConnection(store, signer=signer), 0, 2)
    try:
        monitor.request_edges()
        replies = monitor.request_status()
        EventLog(store, replies.log_name, Signer("theirs")).add(marker)
        wait_until(lambda: 0 in replies.by_rank)
        assert [event.rank for event in monitor.exits] == [1, 2] and not monitor.store_is_lost
    finally:
        monitor.stop()
    assert not marker.path.exists() and caplog.text.count("wrong signature") == 1


def test_ranks_with_different_secrets_are_told_at_once(tmp_path):
    store, marker = dist.HashStore(), Marker(tmp_path / "unpickled")

    def join(rank):
        connection = StoreConnection(store, signer=Signer(f"secret {rank}"))
        monitor = Monitor(connection, rank, 2)
        try:
            with pytest.raises(FabricoreError, match=f"rank {1 - rank} have a wrong signature.*FABRICORE_SECRET"):
                Rendezvous(connection, monitor, (0, 1), rank, 30).all_gather("peer", marker)
        finally:
            monitor.stop()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(join, (0, 1)))
    assert not marker.path.exists()


def test_nodes_with_different_secrets_are_told_at_once(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setattr("fabricore.control.signing.read_variable", lambda name: str(threading.get_ident()))

    def join(node):
        # The last comes when the others have found out already.
        time.sleep(node // 2)
        with (
            pytest.raises(UsageError, match="FABRICORE_SECRET"),
            open_launch_store(LaunchConfig((None,), 3, node, 30, 0)),
        ):
            pass

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(join, range(3)))


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.delenv("FABRICORE_SECRET")
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".fabricore" / "secret"


def test_ranks_that_start_at_once_make_one_key_file_that_is_theirs_alone(key_file):
    together, umask = threading.Barrier(16), os.umask(0)
    try:
        with ThreadPoolExecutor(16) as pool:
            (secret,) = set(pool.map(lambda _: (together.wait(), Signer().secret)[1], range(16)))
    finally:
        os.umask(umask)
    assert key_file.read_text() == secret + "\n" and len(secret) == 64 and list(key_file.parent.iterdir()) == [key_file]
    assert [path.stat().st_mode & 0o777 for path in (key_file, key_file.parent)] == [0o600, 0o700]


def test_the_variable_wins_unless_it_is_blank_and_may_hold_the_files_text(key_file, monkeypatch):
    monkeypatch.setenv("FABRICORE_SECRET", "set")
    assert Signer().secret == "set" and not key_file.parent.exists()
    monkeypatch.setenv("FABRICORE_SECRET", " '' ")
    secret = Signer("").secret
    monkeypatch.setenv("FABRICORE_SECRET", key_file.read_text())
    assert Signer().secret == secret != ""


@pytest.mark.parametrize("fault", ["is empty", "open to other users", "another user", "Is a directory", "no home"])
def test_a_key_file_that_cannot_be_trusted_stops_every_rank_with_the_reason(key_file, monkeypatch, fault):
    Signer()
    if fault == "is empty":
        key_file.write_text(" \n")
    elif fault == "open to other users":
        key_file.chmod(0o640)
    elif fault == "another user":
        if os.geteuid() == 0:
            os.chown(key_file, 4321, -1)
        monkeypatch.setattr(os, "geteuid", lambda: 1234)
    elif fault == "Is a directory":
        key_file.unlink()
        key_file.mkdir()
    else:
        monkeypatch.setenv("HOME", "~")
    store = dist.HashStore()

    def join(rank):
        with pytest.raises(FabricoreError, match=f"{fault}.*FABRICORE_SECRET"):
            Communicator.from_store(store, rank, 2, 30)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(join, (0, 1)))
    Communicator.from_store(dist.HashStore(), 0, 1, 30).close()


def test_ranks_on_one_node_need_no_home_folder(key_file, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert Signer().secret != Signer().secret
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert Signer().secret == Signer().secret


def test_every_way_to_join_uses_the_key_file(key_file, tmp_path):
    source = """
        import os, sys, torch.distributed as dist, fabricore
        from fabricore.collectives import TorchCollective

        def own_group():
            dist.init_process_group("gloo")
            return fabricore.Fabric(accelerator="cpu").launch(lambda fabric: fabric.barrier())

        def backend():
            fabricore.register_backend()
            dist.init_process_group("fabricore")

        def fabric():
            fabricore.Fabric(accelerator="cpu").launch(lambda fabric: fabric.barrier())

        def collective():
            TorchCollective().setup(backend="gloo").teardown()

        ports, shared = iter(sys.argv[1:]), os.environ["HOME"]
        for home in (shared, f"{shared}/{os.environ['RANK']}"):
            os.makedirs(home, exist_ok=True)
            for join in (own_group, backend, fabric, collective):
                os.environ.update(HOME=home, MASTER_PORT=next(ports))
                try:
                    join()
                    print("joined")
                except fabricore.errors.FabricoreError as error:
                    print("refused" if "FABRICORE_SECRET" in str(error) and home in str(error) else error)
                if dist.is_initialized():
                    dist.destroy_process_group()
    """
    command = [sys.executable, write_script(tmp_path, source), *(free_port() for _ in range(8))]
    world = {**os.environ, "MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(started(*command, env={**world, "RANK": rank})) for rank in "01"]
        for output, errors in [rank.communicate(timeout=60) for rank in ranks]:
            assert without_gloo_lines(output).split() == ["joined"] * 4 + ["refused"] * 4, errors


def test_no_pickle_from_gloo_is_loaded_without_the_right_signature(monkeypatch, tmp_path):
    def work(fabric, path):
        rank, marker = fabric.global_rank, Marker(path)
        large = [marker, bytes(100_000)]
        calls = [
            lambda group: group.all_gather_object(Call("small"), marker),
            lambda group: group.all_gather_object(Call("with a tensor"), (marker, torch.ones(1))),
            lambda group: group.gather_object(Call("large"), large, 0),
            lambda group: group.scatter_object(Call("scatter"), [large, None], 1),
            lambda group: group.barrier(Call(f"mismatch {rank}")),
            lambda group: group.exchange(Call("send"), {1 - rank: torch.ones(1)}, {}),
        ]
        for call in calls:
            group = resolve_communicator(fabric.new_group([0, 1]))
            # The ranks met with one secret. From here on, rank 1 stands for somebody who lacks it.
            if rank == 1:
                group._group.signer = Signer("other")
            with pytest.raises(FabricoreError, match="wrong signature"):
                call(group)
                group.barrier(Call("next"))

    monkeypatch.setenv("FABRICORE_TRANSPORT", "torch")
    cpu_fabric().launch(work, tmp_path / "unpickled")
    assert not (tmp_path / "unpickled").exists()


def test_run_on_one_node_listens_on_loopback_only(tmp_path):
    source = """
        import psutil, torch.distributed as dist
        dist.init_process_group("gloo")
        for process in (psutil.Process(), psutil.Process().parent()):
            print(*{each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"})
    """
    done = run_python("-m", "fabricore", "run", "--main-address", "192.0.2.1", write_script(tmp_path, source))
    assert without_gloo_lines(done.stdout).splitlines() == ["127.0.0.1"] * 2


def test_each_launch_has_a_secret_of_its_own_that_is_on_no_command_line(monkeypatch, tmp_path):
    def work(fabric, marker):
        secret, process = os.environ["FABRICORE_SECRET"], psutil.Process()
        assert not any(secret in " ".join(each.cmdline()) for each in (process, process.parent()))
        port, prefix = os.environ["FABRICORE_STORE"].split(":")
        store = dist.PrefixStore(prefix, dist.TCPStore("127.0.0.1", int(port)))
        EventLog(store, "events", Signer("inherited")).add(Marker(marker))
        fabric.barrier()
        raise KeyError(secret)

    monkeypatch.setenv("FABRICORE_SECRET", "inherited")
    secrets = set()
    for _ in range(2):
        with pytest.raises(KeyError) as caught:
            cpu_fabric().launch(work, tmp_path / "unpickled")
        secrets.add(caught.value.args[0])
    assert len(secrets - {"inherited"}) == 2 and not (tmp_path / "unpickled").exists()
    assert os.environ["FABRICORE_SECRET"] == "inherited"
