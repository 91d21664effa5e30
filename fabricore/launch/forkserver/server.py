"""The template: a process that has imported torch and done nothing else. It keeps one launch at a time, and its
forks are the ranks."""

import contextlib
import gc
import importlib
import os
import select
import socket
import struct
import sys

from fabricore.launch.forkserver import messages
from fabricore.launch.forkserver.reaper import PARENT_POLL, Reaper

# Slow to import, and safe to hold because nobody edits them. They are loaded once ranks have been seen to use them.
WORTH_PRELOADING = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.distributed.tensor.parallel",
    "pytest",
)


def main(caller: str, descriptor: str) -> None:
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    # Otherwise an import that asks whether CUDA is available would spoil it for every fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    from fabricore.launch.worker import main as worker

    def rank_main(control: socket.socket) -> None:
        listener.close()
        worker.main(control)

    worker.warm_up()
    os.chdir("/")
    while os.getppid() == int(caller):
        # A collection in a fork would touch, and so copy, every page that holds an object.
        gc.freeze()
        sys.path_importer_cache.clear()
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        if not poller.poll(PARENT_POLL * 1000):
            continue
        connection = listener.accept()[0]
        with connection, contextlib.suppress(EOFError):
            # The address is abstract, so any local process can connect. Only the caller is listened to.
            if _peer_of(connection) != int(caller):
                continue
            verb, modules = messages.receive(connection)
            if verb == "preload":
                _preload(modules)
            else:
                Reaper(connection, int(caller), rank_main).serve()


def _peer_of(connection: socket.socket) -> int:
    return int(struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def _preload(modules: list[str]) -> None:
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    if sys.modules["torch"].cuda.is_initialized():
        sys.exit("an import initialised CUDA, so this process can no longer be forked")
