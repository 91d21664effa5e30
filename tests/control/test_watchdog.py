"""The watchdog's decisions, with no process started and no real deadline."""

import dataclasses

import pytest

from fabricore.control.events import COLLECTIVES, AbortEvent, RankExit
from fabricore.control.fingerprint import Call
from fabricore.control.peers import this_process
from fabricore.control.traffic import Traffic
from fabricore.control.watchdog import NOTICE_AFTER, PendingOp, Watchdog
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError, RankDiedError
from fabricore.serialization.exceptions import ExceptionInfo

# Rank 0 waits in its fifth collective.
OP = PendingOp("world", 0, dict.fromkeys(range(3), this_process()), Call("barrier"), "train.py:7", 600, 5)


def entered(count):
    return {"world": {COLLECTIVES: count}}


@pytest.fixture
def start(monitor_of):
    """Starts the monitors of ranks that have entered so many collectives. `None` is a rank that does not answer."""

    def start(*counts):
        monitors = {rank: monitor_of(rank) for rank, count in enumerate(counts) if count is not None}
        for rank, monitor in monitors.items():
            monitor.sequence_numbers.update(entered(counts[rank]))
        return monitors

    return start


def settle(monitors):
    """Let a request reach every monitor, and their replies come back. `post` returns once the log has been read."""
    for _ in range(3):
        for monitor in monitors.values():
            monitor.post("nothing", patience=60)


def check_at(seconds, watchdog, monitors, clock):
    """Move the clock, and check until a status request that this starts is over."""
    clock.now += seconds
    watchdog.check()
    settle(monitors)
    clock.now += 2
    watchdog.check()


def test_a_late_rank_is_named_at_the_deadline_and_not_before(start, clock):
    monitors = start(5, 5, 4)
    watchdog = Watchdog(monitors[0], OP)
    check_at(590, watchdog, monitors, clock)
    with pytest.raises(CollectiveTimeoutError, match=r"rank 2 did not arrive.*barrier\(\).*train.py:7") as caught:
        check_at(10, watchdog, monitors, clock)
    assert caught.value.missing_ranks == [2]
    settle(monitors)
    assert str(monitors[1].aborts["world"]) == str(caught.value)


def test_a_rank_that_does_not_answer_counts_as_late(start, clock):
    monitors = start(5, None, 4)
    with pytest.raises(CollectiveTimeoutError) as caught:
        check_at(600, Watchdog(monitors[0], OP), monitors, clock)
    assert caught.value.missing_ranks == [1, 2]


@pytest.mark.parametrize("silent", [1, 2], ids=["on this host", "on the other"])
def test_across_hosts_a_reply_gets_time_to_cross_the_link(start, clock, silent):
    monitors = start(*(None if rank == silent else 5 for rank in range(3)))
    monitors[0].traffic["world"] = Traffic()
    processes = {**OP.processes, 2: this_process()._replace(network="another", pid_namespace="")}
    watchdog = Watchdog(monitors[0], dataclasses.replace(OP, processes=processes))
    check_at(600, watchdog, monitors, clock)
    with pytest.raises(CollectiveTimeoutError) as caught:
        check_at(5, watchdog, monitors, clock)
    assert caught.value.missing_ranks == [silent]


def test_the_deadline_is_extended_once_if_every_rank_has_arrived(start, clock):
    monitors = start(5, 5, 5)
    watchdog = Watchdog(monitors[0], OP)
    check_at(600, watchdog, monitors, clock)
    with pytest.raises(CollectiveTimeoutError, match="Every rank is there"):
        check_at(600, watchdog, monitors, clock)


def test_a_long_wait_is_logged_once(start, clock, caplog):
    monitors = start(5, 4, 5)
    watchdog = Watchdog(monitors[0], OP)
    for _ in range(3):
        check_at(NOTICE_AFTER, watchdog, monitors, clock)
    (record,) = caplog.records
    assert "waiting for rank 1 in barrier()" in record.getMessage()


def test_a_rank_that_has_finished_too_early_is_a_desync(start):
    monitors = start(5, 4, 5)
    monitors[0].post(RankExit(1, "host", "finished", entered(4), final=True), patience=60)
    with pytest.raises(DesyncError, match="rank 1 has finished"):
        Watchdog(monitors[0], OP).check()


@pytest.mark.parametrize("how", ["finished", "died"])
def test_a_rank_that_ended_after_doing_its_part_is_not_blamed(start, clock, how):
    monitors = start(5, None, 4)
    monitors[0].post(RankExit(1, "host", how, entered(5), final=True), patience=60)
    with pytest.raises(CollectiveTimeoutError) as caught:
        check_at(600, Watchdog(monitors[0], OP), monitors, clock)
    assert caught.value.missing_ranks == [2]


def test_an_exit_code_that_follows_within_the_grace_period_makes_it_a_death(start, clock):
    monitors = start(5, None, 5)
    watchdog = Watchdog(monitors[0], OP)
    monitors[0].post(RankExit(1, "host", "exiting", entered(4), final=True), patience=60)
    watchdog.check()
    monitors[0].post(RankExit(1, "host", "died", final=True, exitcode=3), patience=60)
    watchdog.check()
    clock.now += 0.1
    with pytest.raises(RankDiedError) as caught:
        watchdog.check()
    assert (caught.value.rank, caught.value.exitcode) == (1, 3)


def test_an_exception_on_another_rank_is_raised_with_its_text(start):
    monitors = start(5, 5, None)
    failure = ExceptionInfo.capture(KeyError("label"), 2)
    monitors[0].post(RankExit(2, "host", "raised", entered(4), final=True, failure=failure), patience=60)
    with pytest.raises(FabricoreError, match="KeyError: 'label'") as caught:
        Watchdog(monitors[0], OP).check()
    assert caught.value.rank == 2


def test_every_rank_raises_the_first_abort(start):
    monitors = start(5, 5, 5)
    for rank in (2, 1):
        monitors[rank].post(AbortEvent("world", DesyncError(f"from rank {rank}")), patience=60)
    settle(monitors)
    for rank, monitor in monitors.items():
        with pytest.raises(DesyncError, match="from rank 2"):
            Watchdog(monitor, dataclasses.replace(OP, rank=rank)).check()


def test_two_ranks_that_both_send_are_a_deadlock(start, clock, monkeypatch):
    # The test runner has threads of its own.
    monkeypatch.setattr("fabricore.control.watchdog.is_only_caller", lambda: True)
    monitors = start(0, 0, None)
    # Each waits in another communicator, in which the other has made no call.
    watchdogs = []
    for rank, (own, other) in enumerate([("a", "b"), ("b", "a")]):
        monitors[rank].sequence_numbers.update({own: {1 - rank: 1}, other: {}})
        op = dataclasses.replace(
            OP, communicator_id=own, rank=rank, call=Call("send"), peer_sequence_numbers={1 - rank: 1}
        )
        watchdogs.append(Watchdog(monitors[rank], op))
    clock.now += 1
    watchdogs[1].check()
    settle(monitors)
    # The edges are only there until the next poll, so the watchdog must look in between.
    with pytest.raises(DesyncError, match="wait for each other"):
        while True:
            clock.sleep(0.001)
            watchdogs[0].check()
