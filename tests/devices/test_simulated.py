"""Runs `test_accelerator.py` on the simulated device, in a pytest of its own."""

import os
import re
from pathlib import Path

import pytest
from torch.utils import backend_registration

from support import run_python

HERE = Path(__file__).parent


@pytest.mark.timeout(400)
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot have a device that is written in Python",
)
def test_the_device_path(tmp_path):
    info = tmp_path / "simulated-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\nsim = simulated:install\n")
    path = os.pathsep.join([str(tmp_path), str(HERE), os.environ["PYTHONPATH"]])
    environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    arguments = ("-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path / 'run'}", HERE / "test_accelerator.py")
    done = run_python(*arguments, env=environment, timeout=380)
    assert re.search(r"^\d+ passed in ", done.stdout, re.MULTILINE), done.stdout
