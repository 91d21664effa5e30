import os
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]


def pytest_configure():
    # Scripts that tests start must import this checkout, wherever the package is installed from.
    root = str(Path(__file__).parent.parent)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))


@pytest.fixture(params=["shm", "torch"])
def transport(request, monkeypatch):
    """Runs the test once on each transport."""
    monkeypatch.setenv("FABRICORE_TRANSPORT", request.param)
    return request.param
