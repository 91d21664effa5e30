"""The queue of asynchronous calls, on its own."""

import random
import signal
import sys
import threading

import pytest

from fabricore.collectives.queue import WorkQueue
from fabricore.errors import FabricoreError
from support import run_python, write_script


def interrupt_at_random():
    """Calls run in order and at most once, none is dropped unreported, and the queue still drains and closes."""
    draw, ran, handles, is_armed = random.Random(0), [], [], False
    queue = WorkQueue(lambda error: None)

    def interrupt(*_):
        if is_armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    for _ in range(2000):
        try:
            is_armed = True
            signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-6, 2e-4))
            for _ in range(20):
                handles.append(number := [len(handles), None])
                number[1] = queue.submit(lambda number=number[0]: ran.append(number), "")
                number[1].wait() if number[0] % 2 else queue.drain()
            is_armed = False
        except KeyboardInterrupt:
            is_armed = False
    queue.drain()
    queue.close()
    assert ran == sorted(set(ran)) and threading.active_count() == 1
    for number in set(range(len(handles))) - set(ran):
        if (handle := handles[number][1]) is not None:
            with pytest.raises(KeyboardInterrupt):
                handle.wait()


def test_interrupts_leave_the_queue_working(tmp_path):
    # The alarm is pytest-timeout's in this process.
    source = f"import runpy, sys; sys.path[:0] = {sys.path!r}; runpy.run_path({__file__!r})"
    run_python(write_script(tmp_path, source + "['interrupt_at_random']()"))


def test_a_long_queue_drains_in_order():
    queue, gate, ran = WorkQueue(lambda error: None), threading.Event(), []
    queue.submit(gate.wait, "")
    for number in range(50_000):
        queue.submit(lambda number=number: ran.append(number), "")
    gate.set()
    queue.drain()
    queue.close()
    assert ran == list(range(50_000))


def test_a_call_that_waits_for_a_later_one_is_refused():
    queue, gate = WorkQueue(lambda error: None), threading.Event()
    first = queue.submit(lambda: gate.wait() and second.wait(), "")
    second = queue.submit(lambda: 2, "")
    gate.set()
    with pytest.raises(FabricoreError, match="cannot end until"):
        first.wait()
    assert second.wait() == 2
    queue.close()
