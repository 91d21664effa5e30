"""The fork server: a process that has imported torch and done nothing else, and whose forks are the ranks.

Importing torch takes seconds and a fork takes milliseconds, so the caller keeps this process between launches. It
serves one launch at a time, as that launch's reaper. It never runs the user's code, so no launch can affect the next.
"""

import contextlib
import gc
import importlib
import os
import select
import socket
import sys

from fabricore.launch.forkserver import messages
from fabricore.launch.forkserver.reaper import PARENT_CHECK_SECONDS, Reaper


def main(caller: str, descriptor: str) -> None:
    """Serve the process with the id `caller` on the listening socket `descriptor`, until that process ends."""
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    # Without this, an import that asks whether CUDA is available starts the driver, which no fork could then use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # This imports torch, so it must come after the variable is set.
    from fabricore.launch.worker.main import run_rank, warm_up

    def rank_main(control: socket.socket) -> None:
        listener.close()
        run_rank(control)

    warm_up()
    # An idle server must not keep the caller's first directory in use.
    os.chdir("/")
    while os.getppid() == int(caller):
        # A garbage collection in a fork would touch, and so copy, every page that holds an object.
        gc.freeze()
        sys.path_importer_cache.clear()
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        if not poller.poll(PARENT_CHECK_SECONDS * 1000):
            continue
        connection = listener.accept()[0]
        with connection, contextlib.suppress(EOFError):
            # An abstract address has no file permissions, so any local process can connect. Only the caller is served.
            if messages.peer_pid(connection) != int(caller):
                continue
            match messages.receive(connection):
                case messages.Preload(modules):
                    _preload(modules)
                case messages.BeginLaunch():
                    Reaper(connection, int(caller), rank_main).serve()


def _preload(modules: list[str]) -> None:
    """Import modules for later ranks. If one fails, the rank that needs it will import it again and report why."""
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    if sys.modules["torch"].cuda.is_initialized():
        sys.exit("an import initialised CUDA, so this process can no longer be forked")
