import argparse
import csv
import dataclasses
import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

from fabricore.loggers import CSVLogger, Logger, TensorBoardLogger
from support import cpu_fabric, run_python, write_script


def rows_of(logger, name="metrics.csv"):
    with fsspec.open(f"{logger.log_dir}/{name}", "r", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def log_ranks(fabric):
    for step in range(2):
        fabric.log("rank", torch.tensor([fabric.global_rank + step / 2]), step)
    return fabric.logger.log_dir


def test_rank_zero_writes_where_the_caller_looks(tmp_path):
    for version in range(2):
        logger = CSVLogger(tmp_path, name="run")
        assert cpu_fabric(loggers=logger).launch_all(log_ranks) == [str(tmp_path / "run" / f"version_{version}")] * 2
        assert rows_of(logger) == [{"rank": "0.0", "step": "0"}, {"rank": "0.5", "step": "1"}]


def test_rows_survive_an_exception(tmp_path):
    def fail(fabric):
        fabric.log("loss", 1)
        fabric.barrier()
        raise KeyError

    with pytest.raises(KeyError):
        cpu_fabric(loggers=(logger := CSVLogger(tmp_path))).launch(fail)
    assert rows_of(logger) == [{"loss": "1", "step": "0"}]


def test_rows_are_written_at_exit(tmp_path):
    script = f"from fabricore.loggers import CSVLogger; CSVLogger({str(tmp_path)!r}).log_metrics({{'a': 1}})"
    run_python(write_script(tmp_path, script))
    assert rows_of(CSVLogger(tmp_path, version=0)) == [{"a": "1", "step": "0"}]


@pytest.mark.parametrize("root", ["{}", "memory://{}"])
def test_new_columns_and_later_runs_keep_earlier_rows(tmp_path, root):
    for step, metrics in enumerate([{"a": 1}, {"a": np.float32(2)}, {"b": {"c": 'x,"é"\ny'}}]):
        logger = CSVLogger(root.format(tmp_path), version="same", prefix="p", flush_logs_every_n_steps=1)
        logger.log_metrics(metrics, step)
    expected = [("1", "", "0"), ("2.0", "", "1"), ("", 'x,"é"\ny', "2")]
    assert rows_of(logger) == [dict(zip(["p-a", "p-b/c", "step"], row, strict=True)) for row in expected]


def test_a_row_that_a_kill_cut_short_does_not_swallow_the_next(tmp_path):
    logger = CSVLogger(tmp_path, flush_logs_every_n_steps=1)
    logger.log_metrics({"a": 123})
    file = Path(logger.log_dir, "metrics.csv")
    os.truncate(file, file.stat().st_size - 5)
    logger.log_metrics({"a": 4})
    assert rows_of(logger)[-1] == {"a": "4", "step": "1"}


@pytest.mark.parametrize("new_row", [{"loss": 1}, {"other": 1}])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"loss;step\r\n0,53;0\r\n", "no column 'step'.*loss;step"),
        (b"My run,\nloss,step\n0.53,0\n", "no column 'step'.*My run"),
        (b"loss,step\n0,53,0\n", "line 2 has 3 cells"),
        (b"loss,loss,step\n1,2,0\n", "'loss' twice"),
        (b'loss,step\n"1,0\n2,1\n', "line 3"),
        ("loss,step\né,0\n".encode("cp1252"), "not UTF-8"),
        ("loss,step\n1,0\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(tmp_path, content, cause, new_row):
    logger = CSVLogger(tmp_path, flush_logs_every_n_steps=1)
    logger.log_metrics({"loss": 0})
    (file := Path(logger.log_dir, "metrics.csv")).write_bytes(content)
    with pytest.warns(UserWarning, match=f"{file} .*{cause}.*metrics-2.csv"):
        logger.log_metrics(new_row)
    logger.log_metrics(new_row)
    assert file.read_bytes() == content
    assert [row["step"] for row in rows_of(logger, "metrics-2.csv")] == ["1", "2"]


def test_a_byte_order_mark_and_long_cells_read_back(tmp_path):
    (file := tmp_path / "run" / "metrics.csv").parent.mkdir()
    file.write_text("loss,step\n0.5,0\n", "utf-8-sig")
    limit, text = csv.field_size_limit(), "x" * 200_000
    for step, metrics in enumerate([{"loss": 2}, {"note": text}, {"other": 3}], 1):
        CSVLogger(tmp_path, None, "run", flush_logs_every_n_steps=1).log_metrics(metrics, step)
    assert file.read_text().splitlines() == ["loss,note,other,step", "0.5,,,0", "2,,,1", f",{text},,2", ",,3,3"]
    assert csv.field_size_limit() == limit


@pytest.mark.distributed(world_size=1)
@pytest.mark.parametrize("name", ["loss", "other"])
def test_a_retry_after_a_full_disk_repeats_no_row(tmp_path, name):
    logger = CSVLogger(tmp_path)
    logger.log_metrics({"loss": 0}, 0)
    logger.save()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, resource.RLIM_INFINITY))
    with pytest.raises(OSError):
        for step in range(1, 100):
            logger.log_metrics({name: step}, step)
    assert len(rows_of(logger)) == 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    logger.log_metrics({name: 99}, 99)
    assert [row["step"] for row in rows_of(logger)] == [str(step) for step in range(100)]


def test_text_never_becomes_a_formula(tmp_path):
    logger, texts = CSVLogger(tmp_path), ["=1+1", "+x", "-x", "@SUM(A1)", "\t=1", " =1", "\r=1"]
    for text in texts:
        logger.log_metrics({"=name": text, "number": -1.5})
    logger.finalize("success")
    logger.log_hyperparams(argparse.Namespace(note="=1+1", nested={"lr": -1}))
    assert [(row["'=name"], row["number"]) for row in rows_of(logger)] == [(f"'{text}", "-1.5") for text in texts]
    assert [list(row.values()) for row in rows_of(logger, "hparams.csv")] == [["note", "'=1+1"], ["nested/lr", "-1"]]


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def log(fabric):
        fabric.logger.log_hyperparams({"lr": 0.1, "sizes": [1, 2]})
        fabric.logger.experiment.add_scalar("direct", 5 + fabric.global_rank, 0)
        fabric.log_dict({"note": "text"})
        with pytest.raises(ValueError, match="Log a number"):
            fabric.log("list", [1, 2])
        log_ranks(fabric)

    logger = TensorBoardLogger(tmp_path, sub_dir="train")
    cpu_fabric(loggers=[logger]).launch(log)
    events = EventAccumulator(str(tmp_path / "lightning_logs" / "version_0" / "train")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("rank")] == [(0, 0), (1, 0.5)]
    assert [event.value for name in ("direct", "hp_metric") for event in events.Scalars(name)] == [5, -1]
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")


def test_hyperparameters_in_a_nested_dataclass(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    options = dataclasses.make_dataclass("Options", ["lr", "depth"])(0.5, 3)
    logger = TensorBoardLogger(tmp_path)
    logger.log_hyperparams({"train": options, "width": np.int64(8)})
    logger.finalize("success")
    content = EventAccumulator(logger.log_dir).Reload().PluginTagToContent("hparams")["_hparams_/session_start_info"]
    values = HParamsPluginData.FromString(content).session_start_info.hparams
    logged = {name: getattr(value, value.WhichOneof("kind")) for name, value in values.items()}
    assert logged == {"train/lr": 0.5, "train/depth": 3, "width": 8}


def test_hyperparameters_with_slots_lists_and_a_cycle(tmp_path):
    model = argparse.Namespace(sizes=[1, 2], tied=np.bool_(True))
    options = dataclasses.make_dataclass("Options", ["model"], slots=True)(model)
    model.parent = options
    (logger := CSVLogger(tmp_path)).log_hyperparams(options)
    logged = {row["name"]: row["value"] for row in rows_of(logger, "hparams.csv")}
    assert logged == {"model/sizes": "[1, 2]", "model/tied": "True", "model/parent": str(options)}


def test_any_logger_gets_plain_numbers():
    class Collecting(Logger):
        def log_metrics(self, metrics, step=None):
            seen.append((metrics, step))

    seen, fabric = [], cpu_fabric(1, "auto", loggers=Collecting())
    fabric.log_dict({"a": torch.ones(1, requires_grad=True), "b": {"c": np.int64(2)}}, step=3)
    assert repr(seen) == "[({'a': 1.0, 'b': {'c': 2}}, 3)]"
    with pytest.raises(ValueError, match=r"'a' has the shape \(2,\)"):
        fabric.log("a", torch.ones(2))


def test_the_experiment_of_a_csv_logger(tmp_path):
    logger = CSVLogger(tmp_path)
    experiment = logger.experiment
    assert os.path.isdir(experiment.log_dir)
    experiment.log_metrics({"loss": 0.5}, step=3)
    experiment.save()
    assert Path(experiment.metrics_file_path).read_text().split() == ["loss,step", "0.5,3"]


def test_runs_that_start_together_get_their_own_versions(tmp_path):
    def start(barrier):
        barrier.wait()
        return CSVLogger(tmp_path).version

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(start, [threading.Barrier(8)] * 8)) == list(range(8))
    # The loggers of one run share its folder.
    assert [kind(tmp_path, "both").version for kind in (CSVLogger, TensorBoardLogger) * 2] == [0, 0, 1, 1]
