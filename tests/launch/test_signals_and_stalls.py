"""Signals in a rank's children, requests to stop, and stalls beside other threads."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from fabricore.collectives.world import World
from fabricore.errors import CollectiveTimeoutError, DesyncError
from support import cpu_fabric, wait_until


def end_a_program_and_a_fork(_):
    with subprocess.Popen(["sleep", "60"]) as program:
        program.terminate()
    if (pid := os.fork()) == 0:
        time.sleep(60)
    os.kill(pid, signal.SIGTERM)
    return program.returncode, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_children_end_at_sigterm_however_early_it_comes():
    def work(fabric):
        context = multiprocessing.get_context("fork")
        for _ in range(2):
            for _ in range(20):
                (child := context.Process(target=time.sleep, args=(60,))).start()
                child.terminate()
                child.join(10)
                assert child.exitcode == -signal.SIGTERM
            assert not fabric.should_stop()
        options = {"num_workers": 1, "collate_fn": end_a_program_and_a_fork, "multiprocessing_context": context}
        return list(torch.utils.data.DataLoader([0], **options))

    # The fork has torch's handler, which exits with 0 at its parent's signal.
    assert cpu_fabric(1).launch(work) == [(-signal.SIGTERM, 0)]


@pytest.mark.parametrize("whom", ["a rank", "the caller"])
def test_a_request_to_stop_outlives_a_restart(whom):
    def work(fabric, caller):
        if fabric.restart_count:
            return fabric.should_stop()
        assert not fabric.should_stop()
        if fabric.global_rank == 1:
            os.kill(caller if whom == "the caller" else os.getpid(), signal.SIGUSR1)
            os._exit(1)
        time.sleep(60)

    assert cpu_fabric(max_restarts=1).launch_all(work, os.getpid()) == [True, True]


def test_should_stop_in_another_thread_works_or_raises():
    def work(fabric):
        with ThreadPoolExecutor(1) as pool:
            with pytest.raises(ValueError, match="main thread"):
                pool.submit(fabric.should_stop).result()
            assert not fabric.should_stop()
            signal.raise_signal(signal.SIGUSR1)
            return pool.submit(fabric.should_stop).result()

    assert cpu_fabric().launch(work)


def test_a_deadlock_is_named_beside_an_idle_thread_but_not_beside_one_that_makes_calls():
    def work(fabric):
        first, second = fabric.new_group(), fabric.new_group()
        mine, other = (first, second) if fabric.global_rank else (second, first)
        with mock.patch("fabricore.control.deadlock._FIRST_CALL_SECONDS", 0.1), ThreadPoolExecutor(1) as pool:
            pool.submit(fabric.barrier).result()
            pool.submit(lambda: time.sleep(1) or fabric.barrier(group=other))
            fabric.barrier(group=mine)
        with mock.patch("fabricore.control.deadlock._FIRST_CALL_SECONDS", 0.1):
            threading.Thread(target=time.sleep, args=(100,), daemon=True).start()
            with pytest.raises(DesyncError, match="wait for each other"):
                fabric.barrier(group=mine)

    cpu_fabric(timeout=40).launch(work)


@pytest.mark.parametrize("kind", [KeyError, RuntimeError])
def test_the_monitor_outlives_diagnostics_that_fail(kind):
    def work(fabric):
        monitor = World.current().monitor
        monitor.stall_checks["broken"] = mock.Mock(side_effect=kind)
        with mock.patch("fabricore.control.monitor.main_stack", side_effect=kind):
            if fabric.is_global_zero:
                with pytest.raises(CollectiveTimeoutError) as caught:
                    fabric.monitored_barrier(0.1)
                assert caught.value.missing_ranks == [1]
            else:
                wait_until(lambda: monitor.aborts)
        return monitor.store_is_lost

    assert cpu_fabric().launch_all(work) == [False, False]
