"""Helpers that tests and their ranks import."""

import contextlib
import socket
import subprocess
import sys
import textwrap
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from fabricore import Fabric

ROOT = Path(__file__).parent.parent

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def needs_torch(version, otherwise):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"before torch {version}, {otherwise}")


def cpu_fabric(devices=2, strategy="ddp", **options):
    return Fabric(accelerator="cpu", strategy=strategy, devices=devices, **options)


def write_script(folder, source, name="script.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source))
    return path


@contextlib.contextmanager
def started(*command, **options):
    """A process that is ended with the block. Its stdout and stderr are pipes of text."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_python(*arguments, check=True, timeout=100, **options):
    """Run a new interpreter to its end. It costs seconds, so prefer a launch where one will do."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, f"exit code {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def without_gloo_lines(text):
    """The gloo of torch 2.9 reports each connection on standard output."""
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith("[Gloo]"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.02)
    return value


def printed(error):
    """What the user sees of an uncaught exception."""
    return "".join(traceback.format_exception(error))


@contextlib.contextmanager
def caught_warnings():
    """A list that gets the text of each warning at once. Unlike `pytest.warns`, it may stay empty."""
    texts = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: texts.append(str(message))
        yield texts


@contextlib.contextmanager
def blocking_checks():
    """A list that gets the op of each call in which this rank waits for the others' fingerprints."""
    from fabricore.collectives.work import Work

    ops, check = [], Work.check_and_gather
    with mock.patch.object(
        Work, "check_and_gather", lambda work, *args: ops.append(work.call.op) or check(work, *args)
    ):
        yield ops
