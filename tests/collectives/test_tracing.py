import json
import os
import signal
import time

import pytest
import torch

from fabricore.collectives import tracing
from fabricore.errors import RankDiedError
from support import cpu_fabric


@pytest.fixture
def trace(tmp_path, monkeypatch):
    path = tmp_path / "run.json"
    path.write_text("from an earlier run")
    monkeypatch.setenv("FABRICORE_TRACE", str(path))
    return lambda: [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "collective"]


def lag_and_reduce(fabric):
    time.sleep(1.0 * (fabric.global_rank == 1))
    fabric.strategy.collective.all_reduce(torch.ones(250_000))


def test_one_timeline_for_all_ranks_and_launches(trace, transport, capsys):
    cpu_fabric(3).launch(lag_and_reduce)
    site = f"test_tracing.py:{lag_and_reduce.__code__.co_firstlineno + 2}"
    events = {event["pid"]: event for event in trace()}
    assert [(e["name"], e["args"]["source"], e["args"]["bytes"]) for e in events.values()] == [
        ("all_reduce", site, 10**6)
    ] * 3
    assert events[0]["args"]["wait_us"] > events[1]["args"]["wait_us"]
    assert events[0]["dur"] == pytest.approx(events[0]["args"]["wait_us"] + events[0]["args"]["transfer_us"], abs=1)
    summary = capsys.readouterr().err
    assert summary.count("fabricore trace") == 1 and f"all_reduce at {site}" in summary and "wait for rank 1" in summary
    cpu_fabric().launch(lambda fabric: fabric.barrier())
    assert sorted(event["name"] for event in trace()) == ["all_reduce"] * 3 + ["barrier"] * 2


def test_it_is_written_when_a_rank_is_killed(trace, tmp_path):
    def work(fabric):
        fabric.barrier()
        if fabric.global_rank == 1:
            while (tmp_path / "run.json").read_text().count("barrier()") < 2:
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        fabric.all_gather_object(0)

    with pytest.raises(RankDiedError):
        cpu_fabric().launch(work)
    assert sorted((e["pid"], e["name"], e["args"].get("error", "")) for e in trace()) == [
        (0, "all_gather_object", "RankDiedError"),
        (0, "barrier", ""),
        (1, "barrier", ""),
    ]


def test_it_is_bounded(trace, capsys):
    def work(fabric):
        tracing.MOST_EVENTS = 10
        for _ in range(50):
            fabric.barrier()

    cpu_fabric().launch(work)
    summary = capsys.readouterr().err
    assert len(trace()) == 20 and "(50 calls)" in summary and "last 40 calls" in summary


def test_a_path_that_cannot_be_written_fails_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setenv("FABRICORE_TRACE", str(tmp_path))
    with pytest.raises(ValueError, match="FABRICORE_TRACE"):
        cpu_fabric().launch(lag_and_reduce)


@pytest.mark.distributed
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_collectives_show_in_torchs_profiler(fabric):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fabric.barrier()
        fabric.all_gather_object(1)
    assert {"fabricore::barrier", "fabricore::all_gather_object"} <= {event.name for event in profile.events()}
