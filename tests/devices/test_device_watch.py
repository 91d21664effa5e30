"""When a rank that waits for its GPU is freed. No GPU is needed: the device's answers are stand-ins."""

import itertools
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch

from fabricore._utils import torch_compat
from fabricore.transport import device_watch


def entry(number, state, retired=False):
    return {"record_id": number, "state": state, "retired": retired}


@pytest.mark.parametrize(
    ("is_busy", "record_at", "is_freed"),
    [
        pytest.param(True, lambda poll: [entry(0, "completed"), entry(1, "scheduled")], True, id="stuck collective"),
        pytest.param(True, lambda poll: [], True, id="no recorder"),
        pytest.param(True, lambda poll: [entry(0, "completed")], False, id="long kernel"),
        pytest.param(True, lambda poll: [entry(0, "scheduled", retired=True)], False, id="batch that has ended"),
        pytest.param(True, lambda poll: [entry(poll, "scheduled")], False, id="collectives that get on"),
        pytest.param(False, lambda poll: [entry(0, "scheduled")], False, id="blocked elsewhere"),
    ],
)
def test_only_a_collective_that_makes_no_progress_is_aborted(monkeypatch, is_busy, record_at, is_freed):
    done, polls, seconds = [], itertools.count(), itertools.count()

    def dump(*_, **__):
        return pickle.dumps({"entries": record_at(next(polls))})

    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        monkeypatch.setattr(torch._C._distributed_c10d, name, dump, raising=False)
    monkeypatch.setattr(device_watch, "is_busy", lambda device: is_busy)
    monkeypatch.setattr(device_watch, "raise_in_main_thread", done.append)
    monkeypatch.setattr(torch_compat, "abort_process_groups", lambda: done.append("aborted"))
    watch, error = device_watch.DeviceWatch(SimpleNamespace(monotonic=lambda: next(seconds))), RuntimeError()
    ended = threading.Lock()
    ended.acquire()

    def monitor():
        try:
            # The main thread reaches its wait within the first few polls.
            for _ in range(20):
                threading.Event().wait(0.005)
                watch.check(torch.device("cuda"), error)
        finally:
            ended.release()

    thread = threading.Thread(target=monitor)
    thread.start()
    ended.acquire()
    thread.join()
    assert done == ([error, "aborted"] if is_freed else [])
