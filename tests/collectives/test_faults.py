"""Every way for ranks to fall out of step ends in the right error, naming the right rank."""

import ctypes
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from checked_calls import COLLECTIVES
from fabricore.collectives import TorchCollective
from fabricore.collectives.groups import resolve_communicator
from fabricore.control import watchdog
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError, RankDiedError, RemoteError
from support import cpu_fabric, printed


def ones(*shape, **options):
    return torch.ones(shape, **options)


# name: (what rank 1 calls, what the others call, what the message must hold)
DISAGREEMENTS = {
    "op": (lambda f, c: f.all_reduce(1.0), lambda f, c: f.barrier(), ["all_reduce", "barrier()", "is_global_zero"]),
    "name": (lambda f, c: f.barrier("a"), lambda f, c: f.barrier("b"), ["'a'", "'b'"]),
    "shape": (lambda f, c: c.all_reduce(ones(2, 3)), lambda f, c: c.all_reduce(ones(3, 2)), ["(2, 3)", "(3, 2)"]),
    "size": (lambda f, c: f.all_reduce(ones(10**6)), lambda f, c: f.all_reduce(ones(1)), ["(1000000,)", "(1,)"]),
    "dtype": (lambda f, c: f.all_reduce(ones(1).int()), lambda f, c: f.all_reduce(ones(1)), ["int32", "float32"]),
    "dtype with no mean": (
        lambda f, c: c.all_reduce(ones(1).int(), "avg"),
        lambda f, c: c.all_reduce(ones(1), "avg"),
        ["int32", "float32"],
    ),
    "reduce op": (lambda f, c: c.all_reduce(ones(1), "max"), lambda f, c: c.all_reduce(ones(1)), ["max", "sum"]),
    "level": (lambda f, c: c.all_reduce(ones(1)), lambda f, c: f.all_reduce(ones(1), None, "sum"), ["in place"]),
    "root": (lambda f, c: f.broadcast(0, src=1), lambda f, c: f.broadcast(0), ["src=1", "src=0"]),
    "gather": (lambda f, c: f.all_gather(ones(2)), lambda f, c: f.all_gather(ones(3)), ["gather_all_tensors"]),
    "keys": (lambda f, c: f.all_reduce({"acc": 1}), lambda f, c: f.all_reduce({"loss": 1}), ["acc", "loss"]),
    "one key of many": (
        lambda f, c: f.all_reduce({f"k{i:03}": 1 for i in range(500)} | {"k250x": 1}),
        lambda f, c: f.all_reduce({f"k{i:03}": 1 for i in range(500)}),
        ["k250x"],
    ),
    "pieces": (
        lambda f, c: c.all_to_all([ones(1), ones(1), ones(5)], [ones(1)] * 3),
        lambda f, c: c.all_to_all([ones(1) for _ in range(3)], [ones(1)] * 3),
        ["(5,)"],
    ),
    "group": (lambda f, c: f.new_group([0, 1]), lambda f, c: f.new_group([0, 2]), ["[0, 1]", "[0, 2]"]),
    "unpicklable too": (lambda f, c: f.all_gather_object(threading.Lock()), lambda f, c: f.barrier(), ["barrier"]),
}


@pytest.mark.distributed(world_size=3)
@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_a_disagreement_is_raised_on_every_rank_and_breaks_the_group(fabric, transport, kind):
    odd, usual, expected = DISAGREEMENTS[kind]
    fabric.barrier()
    with pytest.raises(DesyncError, match="at collective 2") as caught:
        (odd if fabric.global_rank == 1 else usual)(fabric, fabric.strategy.collective)
    for text in [*expected, "rank 1 ", "ranks 0, 2 ", f"test_faults.py:{odd.__code__.co_firstlineno}"]:
        assert text in str(caught.value)
    with pytest.raises(DesyncError, match="broken"):
        fabric.barrier()


@pytest.mark.distributed(world_size=2)
def test_the_same_call_from_different_lines_agrees(fabric, transport):
    if fabric.global_rank:
        total = fabric.all_reduce({"a": 1, "b": 10}, reduce_op="sum")
    else:
        total = fabric.all_reduce({"b": 20, "a": 2}, reduce_op=dist.ReduceOp.SUM)
    assert total == {"a": 3, "b": 30}


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("other", ["shape", "tag", "both send", "any source"])
def test_the_ends_of_a_send_must_match(fabric, transport, other):
    collective = fabric.strategy.collective
    with pytest.raises(DesyncError, match="same tag, dtype and shape"):
        if fabric.global_rank == 0:
            collective.send(ones(2), 1)
        elif other == "both send":
            collective.send(ones(2), 0)
        else:
            collective.recv(
                ones(3 if other == "shape" else 2), None if other == "any source" else 0, int(other != "shape")
            )


@pytest.mark.parametrize("where", ["world", "subgroup", "recv", "recv from any", "new_group", "plain torch"])
def test_a_rank_that_returns_early_is_named(transport, where):
    def work(fabric):
        group = fabric.new_group([0, 1])
        if fabric.global_rank == 0:
            {
                "world": lambda: fabric.all_reduce(1),
                "subgroup": lambda: fabric.all_reduce(1, group),
                "recv": lambda: group.recv(ones(1), 1),
                "recv from any": lambda: group.recv(ones(1)),
                "new_group": lambda: fabric.new_group([0]),
                "plain torch": dist.barrier,
            }[where]()

    with pytest.raises(DesyncError, match="rank 1 has finished, but rank 0 waits") as caught:
        cpu_fabric().launch(work)
    assert "test_faults.py" in printed(caught.value)


@pytest.mark.distributed(world_size=3)
def test_ranks_may_go_on_in_a_subgroup_after_another_has_returned(fabric, transport):
    group = fabric.new_group([1, 2])
    if fabric.global_rank:
        time.sleep(1.3 if fabric.global_rank == 2 else 0)
        assert fabric.all_gather_object(fabric.global_rank, group) == [1, 2]


def die_at_step(fabric, step):
    """Kill this rank as it begins the given step of the transport, counted from 0."""
    transport, steps = resolve_communicator(fabric.strategy.collective).transport, iter(range(step, -1, -1))

    def counted(method):
        def call(*args):
            if not next(steps):
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*args)

        return call

    for name in ("all_gather_inline", "all_gather_checked", "send_recv", "all_gather_v", "reduce", "reduce_checked"):
        setattr(transport, name, counted(getattr(transport, name)))


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_rank_killed_inside_a_collective(transport, name, tmp_path):
    def work(fabric):
        if fabric.global_rank == 1:
            die_at_step(fabric, 0 if "barrier" in name else 1)
        try:
            COLLECTIVES[name](fabric, 1_000_000, 1)
            fabric.barrier()
        except RankDiedError as error:
            (tmp_path / str(fabric.global_rank)).write_text(str(error.rank))
            raise

    with pytest.raises(RankDiedError, match=r"rank 1 .*SIGKILL.*out of memory") as caught:
        cpu_fabric(3).launch(work)
    assert (caught.value.rank, caught.value.exitcode, caught.value.other_failures) == (1, -9, {})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"0": "1", "2": "1"}


class Planted(Exception):
    pass


@pytest.mark.parametrize("seed", range(24))
def test_one_planted_fault_in_a_random_sequence(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setenv("FABRICORE_TRANSPORT", ["shm", "torch"][seed // 6 % 2])
    fault = ["raise", "kill", "exit", "return", "other call", "late"][seed % 6]
    size = draw.randint(3, 4)
    culprit = draw.randrange(size)
    names = [name for name in COLLECTIVES if name not in ("send", "exchange")]
    calls = [
        (draw.choice(names), draw.choice([1, 20_000, 300_000]), draw.randrange(size)) for _ in range(draw.randint(1, 8))
    ]

    def work(fabric):
        for position, (name, length, root) in enumerate(calls, 1):
            if position == len(calls) and fault == "late":
                fabric.barrier()
                resolve_communicator(fabric.strategy.collective).timeout = 0.3
            if position == len(calls) and fabric.global_rank == culprit:
                if fault == "raise":
                    raise Planted
                if fault == "return":
                    return
                {
                    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
                    "exit": lambda: os._exit(0),
                    "other call": lambda: fabric.barrier("planted"),
                    "late": lambda: time.sleep(100),
                }[fault]()
            COLLECTIVES[name](fabric, length, root)

    with pytest.raises((Planted, FabricoreError)) as caught:
        cpu_fabric(size).launch(work)
    error = caught.value
    if fault == "raise":
        assert (type(error), error.remote_rank) == (Planted, culprit)
    elif fault in ("kill", "exit"):
        assert (type(error), error.rank, error.exitcode) == (RankDiedError, culprit, -9 if fault == "kill" else 0)
    elif fault == "late":
        assert (type(error), error.missing_ranks) == (CollectiveTimeoutError, [culprit])
    else:
        blame = f"rank {culprit} has finished" if fault == "return" else f"rank {culprit} barrier('planted')"
        assert type(error) is DesyncError and blame in " ".join(str(error).split())
    assert error.other_failures == {}


def dawdle_until(path):
    while not path.exists():
        time.sleep(0.02)


@pytest.mark.parametrize("late", [[0], [1, 3]])
def test_every_waiting_rank_learns_all_absent_ranks(transport, late, tmp_path):
    def work(fabric):
        if fabric.global_rank in late:
            dawdle_until(tmp_path / "given up")
        with pytest.raises(CollectiveTimeoutError) as caught:
            # One deadline is enough for all, and a rank that comes afterwards does not pass.
            fabric.monitored_barrier(0.3 if fabric.global_rank == 2 else 100, "sync")
        (tmp_path / "given up").touch()
        return caught.value.missing_ranks, str(caught.value)

    for missing, text in cpu_fabric(4).launch_all(work):
        assert missing == late and "in dawdle_until" in text and "'sync'" in text


def hold_the_gil():
    ctypes.PyDLL(None).sleep(100)
    hold_the_gil()


def wait_in_plain_torch():
    dist.all_reduce(ones(1))


@pytest.mark.parametrize(
    ("stall", "text"),
    [
        (hold_the_gil, "in hold_the_gil"),
        (wait_in_plain_torch, "in wait_in_plain_torch"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "stopped by SIGSTOP"),
    ],
    ids=["native code", "plain torch", "stopped"],
)
def test_a_stuck_rank_is_located(transport, stall, text):
    with pytest.raises(CollectiveTimeoutError, match=text) as caught:
        cpu_fabric(timeout=1).launch(lambda fabric: stall() if fabric.global_rank == 0 else fabric.all_reduce(1))
    assert caught.value.missing_ranks == [0]


@pytest.mark.distributed(world_size=2)
def test_a_timeout_that_is_caught_forces_no_stack(fabric):
    probe = fabric.new_group()
    if fabric.global_rank == 1:
        # A signal would end this sleep early, and it would return the seconds that were left.
        assert ctypes.PyDLL(None).sleep(3) == 0
    else:
        with pytest.raises(CollectiveTimeoutError, match=r"rank 1 .* silent inside native code"):
            fabric.monitored_barrier(0.3, group=probe)
    fabric.barrier()


@pytest.mark.distributed(world_size=3)
def test_a_subgroup_inherits_the_timeout_and_reports_global_ranks(fabric, transport, tmp_path):
    group = TorchCollective().create_group(ranks=[1, 2], timeout=0.3)
    assert resolve_communicator(fabric.new_group()).timeout == 1800
    if fabric.global_rank == 1:
        with pytest.raises(CollectiveTimeoutError) as caught:
            group.recv(ones(1), 2)
        assert caught.value.missing_ranks == [2]
    assert fabric.all_gather_object(0) == [0, 0, 0]


def test_a_rank_that_never_finishes_is_a_timeout(tmp_path):
    with pytest.raises(CollectiveTimeoutError, match=r"(?s)rank 1 did not finish.*dawdle_until") as caught:
        cpu_fabric(timeout=1).launch(lambda fabric: fabric.global_rank and dawdle_until(tmp_path / "never"))
    assert caught.value.missing_ranks == [1]


def test_a_long_wait_is_logged_once(transport, capsys):
    def work(fabric):
        watchdog.NOTICE_AFTER = 0.5
        time.sleep(2.5 if fabric.global_rank == 1 else 0)
        fabric.barrier("slow")

    cpu_fabric(3).launch(work)
    (line,) = capsys.readouterr().err.splitlines()
    assert "ranks 0, 2: waiting for rank 1 in barrier('slow')" in line


def test_those_who_wait_for_a_failed_rank_are_told_why(transport, tmp_path):
    def work(fabric):
        if fabric.global_rank == 1:
            raise Planted("bad batch")
        with pytest.raises(RemoteError, match=r"rank 1 .* raised Planted: bad batch") as caught:
            fabric.barrier()
        (tmp_path / str(caught.value.rank)).touch()

    with pytest.raises(Planted):
        cpu_fabric().launch(work)
    assert (tmp_path / "1").exists()


@pytest.mark.distributed(world_size=2)
def test_two_threads_in_one_group(fabric, transport, tmp_path):
    if fabric.global_rank == 0:
        first = threading.Thread(target=fabric.barrier)
        first.start()
        while not resolve_communicator(fabric.strategy.collective).is_busy:
            time.sleep(0.01)
        with pytest.raises(FabricoreError, match="another thread"):
            fabric.all_gather_object(1)
        (tmp_path / "refused").touch()
        first.join()
    else:
        dawdle_until(tmp_path / "refused")
        fabric.barrier()
    assert fabric.all_gather_object(1) == [1, 1]


@pytest.mark.distributed(world_size=2)
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_fork_cannot_use_its_parents_group(fabric, transport):
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=fabric.all_gather_object, multiprocessing_context="fork"
    )
    with pytest.raises(FabricoreError, match="fork of rank"):
        next(iter(loader))
    assert fabric.all_gather_object(1) == [1, 1]


@pytest.mark.distributed(world_size=2)
def test_an_interrupted_call_breaks_the_group_instead_of_shifting_it(fabric, transport, tmp_path):
    def alarm(*_):
        raise Planted

    if fabric.global_rank == 0:
        signal.signal(signal.SIGALRM, alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(Planted):
            fabric.all_reduce(1)
        (tmp_path / "interrupted").touch()
    dawdle_until(tmp_path / "interrupted")
    with pytest.raises(FabricoreError, match="rank 0 was interrupted in all_reduce"):
        fabric.all_reduce(2)


@pytest.mark.distributed(world_size=3)
@pytest.mark.parametrize("kind", ["groups", "ring of sends", "recv and barrier"])
def test_ranks_that_wait_for_each_other_in_different_places(fabric, transport, kind):
    group, collective, me = fabric.new_group([0, 1]), fabric.strategy.collective, fabric.global_rank
    with pytest.raises(DesyncError, match="wait for each other") as caught:
        if kind == "ring of sends":
            collective.send(ones(1), (me + 1) % 3)
        elif me != 1:
            fabric.barrier()
        elif kind == "groups":
            fabric.all_reduce(1, group)
        else:
            collective.recv(ones(1), 2)
    assert str(caught.value).count("test_faults.py") == (3 if kind == "ring of sends" else 2)


@pytest.mark.distributed(world_size=2)
def test_waits_that_only_look_like_a_deadlock(fabric, transport):
    first, second = fabric.new_group(), fabric.new_group()
    # Each rank in turn waits long enough to say so, and then moves on.
    for turn, group in enumerate([first, second, first]):
        time.sleep(0.5 * (fabric.global_rank == turn % 2))
        group.barrier()
    # Another thread will make the missing call.
    mine, theirs = (first, second) if fabric.global_rank else (second, first)
    thread = threading.Timer(1, theirs.barrier)
    thread.start()
    assert mine.barrier() is None
    thread.join()
    assert fabric.all_gather_object(1, first) == [1, 1]
