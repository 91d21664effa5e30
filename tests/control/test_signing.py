"""Nothing from the store is unpickled unless it is signed with the job's secret."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from fabricore.control.events import EventLog, RankExit
from fabricore.control.monitor import Monitor
from fabricore.control.rendezvous import Rendezvous
from fabricore.control.signing import Signer
from fabricore.control.store import StoreConnection
from fabricore.errors import FabricoreError, UsageError
from fabricore.launch.config import LaunchConfig
from fabricore.launch.store import open_launch_store
from support import cpu_fabric, free_port, wait_until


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
        with (
            pytest.raises(UsageError, match="FABRICORE_SECRET"),
            open_launch_store(LaunchConfig((None,), 2, node, 30, 0)),
        ):
            pass

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(join, (0, 1)))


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
