"""`WandbLogger`, offline. What was logged is read from wandb's own files."""

import json
import os
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from support import run_python, write_script

JOB = """
import dataclasses, sys
import numpy as np
from fabricore import Fabric
from fabricore.loggers import WandbLogger

def train(fabric):
    fabric.logger.log_hyperparams({"train": dataclasses.make_dataclass("Options", ["lr"])(np.float32(0.5))})
    fabric.logger.experiment.summary["rank"] = fabric.global_rank
    for step in (5, 3):
        fabric.log("loss", step + fabric.global_rank, step)
    return fabric.logger.version

for way in sys.argv[1:]:
    settings = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True, "console": "off"}
    logger = WandbLogger("run", way, offline=True, project="tests", prefix="a", settings=settings)
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp_fork" if "fork" in way else "ddp", loggers=logger)
    if "early" in way:
        logger.log_hyperparams({"width": np.int64(8)})
    if way == "script":
        fabric.launch()
        train(fabric)
    else:
        assert fabric.launch_all(train) == [logger.version] * 2
        logger.finalize("success")
"""


def records_in(path):
    """The file is a LevelDB log: a header, and blocks of 32 KiB in which each piece has a header of 7 bytes."""
    content, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 2**15) and left < 7:
            place += left
        _, length, kind = struct.unpack_from("<IHB", content, place)
        pieces, place = pieces + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def values_of(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.parametrize("ways", [["function", "early", "early-fork"], ["script"]])
@pytest.mark.slow
def test_a_job_is_one_run_with_the_values_of_rank_zero(tmp_path, ways):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    environment |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    run_python(write_script(tmp_path, JOB), *ways, cwd=tmp_path, env=environment)
    for way in ways:
        (path,) = (tmp_path / way / "wandb").glob("offline-run-*/*.wandb")
        records = list(records_in(path))
        (run,) = {(record.run.project, record.run.display_name) for record in records if record.HasField("run")}
        rows = [values_of(record.history.item) for record in records if record.HasField("history")]
        config = values_of(item for record in records for item in record.config.update)
        assert run == ("tests", "run")
        assert [(row["a-loss"], row["trainer/global_step"]) for row in rows] == [(5, 5), (3, 3)], way
        assert (config["train"], config.get("width")) == ({"lr": 0.5}, 8 if "early" in way else None)
        assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
