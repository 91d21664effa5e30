"""`fabricore.utilities` beside Lightning's."""

import collections
import dataclasses
import logging
import pickle
import random
import types
import warnings

import pytest
import torch
from lightning.fabric import utilities as theirs

from fabricore import utilities
from fabricore.loggers import Logger
from fabricore.utilities import AttributeDict, rank_zero_info, rank_zero_only, rank_zero_warn
from support import cpu_fabric


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("extras", [(), ("lengths",), ("lengths", "flops")])
def test_throughput_is_lightnings(world_size, extras):
    draw, totals = random.Random(0), collections.Counter()
    pair = [library.Throughput(1e4, world_size, 3, "|") for library in (utilities, theirs)]
    for number in range(12):
        totals.update(time=draw.random(), batches=1, samples=draw.randint(1, 4), lengths=draw.randint(4, 99))
        values = {**totals, "flops": draw.randint(1, 999)}
        for throughput in pair:
            if number == 6:
                throughput.reset()
            throughput.update(**{name: values[name] for name in ("time", "batches", "samples", *extras)})
        assert pair[0].compute() == pytest.approx(pair[1].compute())


def test_throughput_refuses_totals_that_make_no_sense():
    throughput = utilities.Throughput()
    with pytest.raises(RuntimeError, match="before `compute`"):
        throughput.compute()
    throughput.update(time=1, batches=1, samples=2)
    for values, error in (((2, 2, 2), "samples is a running total"), ((2, 4, 3), "batches <= samples")):
        with pytest.raises(ValueError, match=error):
            throughput.update(**dict(zip(("time", "batches", "samples"), values, strict=True)))
    assert throughput.compute() == {"time": 1, "batches": 1, "samples": 2}


class Rows(Logger, list):
    def log_metrics(self, metrics, step=None):
        self.append((step, metrics.get("samples_per_sec")))


def test_rank_zero_is_looked_up_at_each_call():
    @rank_zero_only
    def speak():
        return "zero"

    def run(fabric):
        monitor = utilities.ThroughputMonitor(fabric, window_size=2)
        for step in (1, 2):
            monitor.update(time=step, batches=step, samples=3 * step)
            monitor.compute_and_log()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rank_zero_warn("careful", category=FutureWarning)
        return speak(), list(fabric.logger), [(warning.category, warning.filename) for warning in caught]

    first, second = cpu_fabric(loggers=[Rows()]).launch_all(run)
    assert first == ("zero", [(0, None), (1, 6)], [(FutureWarning, __file__)])
    assert (second, speak()) == ((None, [], []), "zero")


def test_information_is_shown_once_with_or_without_logging(caplog, capsys, monkeypatch):
    rank_zero_info("%d samples", 3)
    assert [(record.message, record.pathname) for record in caplog.records] == [("3 samples", __file__)]
    monkeypatch.setattr(logging.getLogger("fabricore.utilities"), "propagate", False)
    rank_zero_info("plain")
    assert capsys.readouterr().err == "plain\n"


@pytest.mark.parametrize(("name", "peak"), [("NVIDIA A100-SXM4-80GB", 312e12), ("NVIDIA L4", 121e12), ("L40S", None)])
def test_a_gpus_peak_is_known_by_its_name_or_asked_for(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    strategy = cpu_fabric(1, "auto", precision="bf16-mixed").strategy
    fabric = types.SimpleNamespace(device=torch.device("cuda", 0), strategy=strategy, world_size=1, global_rank=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert utilities.ThroughputMonitor(fabric).available_flops == peak
    assert ["available_flops" in str(warning.message) for warning in caught] == [True] * (peak is None)


def test_measure_flops():
    model, x = torch.nn.Linear(3, 5, device="meta"), torch.ones(7, 3, device="meta")
    assert utilities.measure_flops(model, lambda: model(x)) == 2 * 7 * 3 * 5
    assert utilities.measure_flops(model, lambda: model(x), torch.sum) == 2 * (2 * 7 * 3 * 5)


def test_moving_data_keeps_its_containers():
    pair = dataclasses.make_dataclass("Pair", ["x", "name"], frozen=True)
    batch = AttributeDict(pairs=[pair(torch.ones(1), "a")], number=2)
    moved = utilities.move_data_to_device(batch, "meta")
    assert (moved.pairs[0].x.is_meta, moved.pairs[0].name, moved.number) == (True, "a", 2)
    assert not batch.pairs[0].x.is_meta


def test_an_attribute_dict_is_a_state(tmp_path):
    fabric, state = cpu_fabric(1, "auto"), AttributeDict(step=0, model=torch.nn.Linear(1, 1))
    state.step += 4
    fabric.save(tmp_path / "last.pt", state)
    fabric.load(tmp_path / "last.pt", other := AttributeDict(step=0))
    assert (pickle.loads(pickle.dumps(other)).step, hasattr(other, "model")) == (4, False)
