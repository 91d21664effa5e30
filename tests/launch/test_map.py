"""`ranks.map` gives what the built-in `map` gives, from whichever rank is free."""

import dataclasses
import itertools
import os
import signal
import threading
import time

import pytest
import torch

from fabricore.errors import RankDiedError, SerializationError, UsageError
from support import cpu_fabric


def square(fabric, item):
    return item * item


def check_results_and_errors(ranks, size):
    @dataclasses.dataclass
    class Point:
        x: torch.Tensor

    assert list(ranks.map(square, range(100))) == [n * n for n in range(100)] and not list(ranks.map(square, []))
    (moved,) = ranks.map(lambda _, point: Point(point.x + 1), [Point(torch.zeros(10**6))])
    assert type(moved).__name__ == "Point" and moved.x.sum() == 10**6
    assert list(ranks.map(square, ranks.map(square, range(9)))) == [n**4 for n in range(9)]

    endless = itertools.count()
    for result in itertools.islice(ranks.map(square, endless), 5):
        assert ranks.run(square, result) == result**2
    assert next(endless) <= 5 + 64 * size

    def divide(fabric, item):
        time.sleep(0.2 * (item == 3))
        return 6 // item

    for function, items, error, match in [
        (divide, [3, 2, 0, 1], ZeroDivisionError, "item 2 of `map`: 0"),
        (divide, (6 // n for n in (2, 3, 0)), ZeroDivisionError, "by zero"),
        (lambda f, item: 6 // item if item else threading.Lock(), [3, 2, 0], SerializationError, "result cannot be"),
        *[(lambda f, item: 6 // item if item else f.barrier(), [3, 2, 0], UsageError, "collective")] * (size > 1),
    ]:
        results = []
        with pytest.raises(error) as caught:
            results.extend(ranks.map(function, items))
        assert results == [2, 3]
        assert match in " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert ranks.run(lambda fabric: fabric.all_gather_object(1)) == [1] * size
    with pytest.raises(TypeError, match="cannot be launched"):
        ranks.map(lambda item: item, [1])


@pytest.mark.parametrize("devices", [1, 2])
def test_results_come_in_order_and_errors_after_them(devices):
    with cpu_fabric(devices, "auto").start() as ranks:
        check_results_and_errors(ranks, devices)


@pytest.mark.distributed(world_size=2)
def test_the_caller_may_be_a_rank(fabric):
    with fabric.start() as ranks:
        check_results_and_errors(ranks, 2)


def test_a_free_rank_takes_the_next_item(tmp_path):
    def work(fabric, item):
        (tmp_path / str(item)).touch()
        while item == 0 and not (tmp_path / "20").exists():
            time.sleep(0.01)
        return fabric.global_rank

    with cpu_fabric().start() as ranks:
        first, *others = ranks.map(work, range(21))
        assert others == [1 - first] * 20
        # One that is left open does not keep the ranks from stopping.
        next(results := ranks.map(square, range(100)))
    with pytest.raises(UsageError, match="stopped"):
        list(results)


def test_an_interrupt_and_a_death():
    caller = os.getpid()

    def work(fabric, item):
        if item == "interrupt":
            time.sleep(0.2), os.kill(caller, signal.SIGINT), time.sleep(600)
        if item == "die":
            time.sleep(0.5), os.kill(os.getpid(), signal.SIGKILL)
        return item

    with cpu_fabric().start() as ranks:
        with pytest.raises(KeyboardInterrupt):
            list(ranks.map(work, [1, "interrupt"]))
        results = []
        with pytest.raises(RankDiedError):
            results.extend(ranks.map(work, [1, 2, 3, "die", 5]))
        assert results == [1, 2, 3]
