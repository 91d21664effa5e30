import os
import signal
from pathlib import Path

import pytest
import torch

pytest_plugins = ["pytester"]


def pytest_configure():
    # Test processes and ranks share the cores, where OpenMP's spinning threads slow each other many times over.
    torch.set_num_threads(1)
    # A shell's background job ignores Ctrl-C, and so would the scripts that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Scripts that tests start must import this checkout, wherever the package is installed from.
    root = str(Path(__file__).parent.parent)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Tests of FSDP skip on a torch that fabricore refuses for it."""
    try:
        return (yield)
    except ValueError as error:
        if torch.__version__ < (2, 9) and str(error).startswith("FSDP needs torch 2.9"):
            pytest.skip("FSDP needs torch 2.9")
        raise


@pytest.fixture(params=["shm", "torch"])
def transport(request, monkeypatch):
    """Runs the test once on each transport."""
    monkeypatch.setenv("FABRICORE_TRANSPORT", request.param)
    return request.param
