"""Finding each other in a store. Ranks are threads here."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fabricore.collectives.communicator import Communicator
from fabricore.control.events import EventLog, RankExit
from fabricore.control.fingerprint import Call
from fabricore.control.rendezvous import JoinRequests, Rendezvous
from fabricore.errors import CollectiveTimeoutError, DesyncError, RankDiedError


def on_threads(function, ranks):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(function, ranks))


def test_members_get_one_new_id_each_time_whatever_the_store_holds(connection, monitor_of):
    monitors = {rank: monitor_of(rank, clock=time) for rank in (0, 2)}
    # Left by a rank that died before it got its reply.
    JoinRequests(connection.store, (0, 2)).add("reply/stale")

    def join(rank):
        rendezvous = Rendezvous(connection, monitors[rank], (0, 2), rank, 60)
        return rendezvous.group_id, rendezvous.all_gather("value", rank * 10)

    first, second = on_threads(join, (0, 2)), on_threads(join, (0, 2))
    assert first[0] == first[1] and second[0] == second[1]
    assert first[0][0] != second[0][0] and first[0][1] == second[0][1] == [0, 20]


@pytest.mark.parametrize(("rank", "missing"), [(0, [1, 2]), (2, [0])])
def test_the_timeout_names_who_is_missing(connection, monitor_of, clock, caplog, rank, missing):
    began = clock.now
    with pytest.raises(CollectiveTimeoutError, match="did not join within 90 s") as caught:
        Rendezvous(connection, monitor_of(rank), range(3), rank, 90).all_gather("value", None)
    assert caught.value.missing_ranks == missing and 90 < clock.now - began < 91
    assert len(caplog.records) == 1 and "to join, for 60 s so far" in caplog.text


@pytest.mark.parametrize(("how", "error"), [("died", RankDiedError), ("finished", DesyncError)])
def test_a_rank_that_has_ended_is_not_waited_for(connection, monitor_of, clock, how, error):
    monitor, began = monitor_of(0), clock.now
    monitor.post(RankExit(1, "host", how, final=True), patience=60)
    with pytest.raises(error, match="rank 1"):
        Rendezvous(connection, monitor, range(3), 0, 90).all_gather("value", None)
    assert clock.now == began


def test_an_exit_from_an_earlier_group_is_ignored(connection, monitor_of):
    monitor = monitor_of(0)
    monitor.post(RankExit(1, "host", "raised"), patience=60)
    with pytest.raises(CollectiveTimeoutError):
        Rendezvous(connection, monitor, range(2), 0, 1).all_gather("value", None)


def test_a_communicator_needs_only_a_store(transport):
    store = dist.HashStore()

    def work(rank):
        communicator = Communicator.from_store(store, rank, 3, timeout=60)
        try:
            tensor = torch.full((50_000,), rank + 1.0)
            communicator.all_reduce(Call("all_reduce"), tensor, "sum")
            names = communicator.all_gather_object(Call("all_gather_object"), f"rank {rank}")
            with pytest.raises(DesyncError, match=r"rank 2 +barrier\(True\)"):
                communicator.barrier(Call("barrier", str(rank == 2)))
            return communicator.transport.name, tensor.unique().item(), names
        finally:
            communicator.close()

    assert on_threads(work, range(3)) == [(transport, 6, ["rank 0", "rank 1", "rank 2"])] * 3
    assert not dist.is_initialized()


def test_a_rendezvous_leaves_no_key(connection, monitor_of):
    monitors = [monitor_of(rank, clock=time) for rank in range(3)]

    def join_often(rank):
        return [Rendezvous(connection, monitors[rank], range(3), rank, 60).all_gather("n", n) for n in range(30)]

    assert on_threads(join_often, range(3)) == [[[n] * 3 for n in range(30)]] * 3
    # Each monitor has one of its own, and they share the counter of the event log.
    assert connection.store.num_keys() <= 4


def test_a_long_log_has_one_order_and_is_not_downloaded_again():
    store, downloads = dist.HashStore(), []

    def write_and_read(writer):
        log, seen = EventLog(store, "log"), []
        for number in range(200):
            log.add((writer, number, "x" * (200_000 if number == 50 else 1000)))
            seen += log.read()
        return log, seen

    orders = [seen + log.read() for log, seen in on_threads(write_and_read, range(3))]
    watched = mock.Mock(wraps=store, get=lambda key: downloads.append(store.get(key)) or downloads[-1])
    late = EventLog(watched, "log")
    assert orders == [late.read()] * 3
    assert sorted(entry[:2] for entry in orders[0]) == [(writer, n) for writer in range(3) for n in range(200)]
    downloads.clear()
    EventLog(store, "log").add("last")
    assert late.read() == ["last"] and sum(map(len, downloads)) < 70_000
