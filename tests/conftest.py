import os
import secrets
import signal
from pathlib import Path

import pytest
import torch

pytest_plugins = ["pytester"]
pytest.register_assert_rewrite("conformance")


def pytest_configure():
    # Test processes and ranks share the cores, where OpenMP's spinning threads slow each other many times over.
    torch.set_num_threads(1)
    # A shell's background job ignores Ctrl-C, and so would the scripts that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Without a secret, a job under another launcher would make a key file in the real home folder.
    os.environ["FABRICORE_SECRET"] = secrets.token_hex(32)
    # Scripts that tests start must import this checkout, wherever the package is installed from.
    root = str(Path(__file__).parent.parent)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU need not have the libraries that only other tests import."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


# Ahead of pytest's own hook, which selects by marker.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.markexpr == "gpu":
        # Time on a GPU is short, so the main job comes first, and then the tests that were written for a device.
        items.sort(key=lambda item: ("follows_one_process" not in item.name, item.path.parent.name != "devices"))
    for item in items:
        marker = item.get_closest_marker("slow_unless")
        if marker is not None and not any(word in item.callspec.id for word in marker.args):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Tests of FSDP skip on a torch that fabricore refuses for it."""
    try:
        return (yield)
    except ValueError as error:
        if torch.__version__ < (2, 9) and str(error).startswith("FSDP needs torch 2.9"):
            pytest.skip("FSDP needs torch 2.9")
        raise


@pytest.fixture(autouse=True)
def gpus(request, monkeypatch):
    """In a test marked `gpu`, ranks share the GPUs if there are fewer GPUs than ranks.

    NCCL refuses two ranks on one GPU unless it takes them for different hosts, so each gets its own NCCL_HOSTID.
    Their traffic then goes through NCCL's socket transport, over loopback.
    """
    if request.node.get_closest_marker("gpu") is None:
        return
    accelerator = "sim" if hasattr(torch, "sim") else "cuda"
    count = torch.get_device_module(accelerator).device_count()
    if count == 0:
        pytest.skip("needs a GPU")
    from fabricore.launch.store import LaunchStore
    from fabricore.strategies import config as settings

    choose_devices, variables = settings._choose_devices, LaunchStore.variables

    def choose_shared_devices(kind, wanted, in_outer_world):
        if kind == accelerator and isinstance(wanted, int):
            return tuple(torch.device(kind, rank % count) for rank in range(wanted))
        return choose_devices(kind, wanted, in_outer_world)

    def variables_with_host_id(self, rank, *args):
        host_id = {"NCCL_HOSTID": f"rank-{rank}"} if len(self.config.devices) > count else {}
        return variables(self, rank, *args) | host_id

    monkeypatch.setattr(settings, "_choose_devices", choose_shared_devices)
    monkeypatch.setattr(LaunchStore, "variables", variables_with_host_id)


@pytest.fixture(params=["shm", "torch"])
def transport(request, monkeypatch):
    """Runs the test once on each transport."""
    monkeypatch.setenv("FABRICORE_TRANSPORT", request.param)
    return request.param
