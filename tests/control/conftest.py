"""Monitors that share a `HashStore` in this process, and a clock that the test moves."""

import time

import pytest
import torch.distributed as dist

from fabricore.control.monitor import Monitor
from fabricore.control.store import StoreConnection


class FakeClock:
    """Time passes only when someone sleeps, or when the test sets `now`."""

    now = 1000.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        # The monitors' threads are real, and need the GIL.
        time.sleep(0)


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def connection():
    return StoreConnection(dist.HashStore())


@pytest.fixture
def monitor_of(connection, clock):
    """Starts the monitor of one of 3 ranks."""
    monitors = []

    def start(rank, clock=clock):
        monitors.append(Monitor(connection, rank, 3, clock=clock))
        return monitors[-1]

    yield start
    for monitor in monitors:
        monitor.stop()
