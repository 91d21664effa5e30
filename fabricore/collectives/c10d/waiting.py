"""Waiting for a CPU collective that runs on torch's own group.

A rank can fail before it has started its side of the collective, and a lasting rank then keeps its connections open.
torch's own wait would see neither that nor a signal.
"""

import contextlib
from queue import Empty, SimpleQueue
from typing import Any

import torch.distributed as dist

from fabricore.collectives.communicator import Communicator
from fabricore.control.watchdog import CHECK_INTERVAL_SECONDS
from fabricore.transport.gloo import ends_soon


def wait_until_ended(work: Any, communicator: Communicator) -> None:
    """Return once a work or future has ended, well or not. Raises if a member of `communicator` fails first."""
    if isinstance(work, dist.Work):
        while not ends_soon(work):
            communicator.check_members()
        return
    # A future's wait has no timeout.
    ended: SimpleQueue[None] = SimpleQueue()
    work.add_done_callback(lambda _: ended.put(None))
    while True:
        with contextlib.suppress(Empty):
            return ended.get(timeout=CHECK_INTERVAL_SECONDS)
        communicator.check_members()
