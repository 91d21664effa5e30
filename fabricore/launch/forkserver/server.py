"""The fork server: a process that has imported torch and done nothing else, and whose forks are the ranks.

Importing torch takes seconds and a fork takes milliseconds, so the caller keeps this process between launches. It
serves one launch at a time, as that launch's reaper. It never runs the user's code, so no launch can affect the next.
Other packages are imported in a fork of it, the warm server, which then takes the launches that can use them.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import time
from typing import NoReturn

from fabricore.launch.forkserver import messages
from fabricore.launch.forkserver.reaper import PARENT_CHECK_SECONDS, Reaper


def main(caller: str, descriptor: str) -> None:
    """Serve the process with the id `caller` on the listening socket `descriptor`, until that process ends."""
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    # Without this, an import that asks whether CUDA is available starts the driver, which no fork could then use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    began = time.monotonic()
    # These import torch, so they must come after the variable is set.
    from fabricore.launch.forkserver.warm import Preloader
    from fabricore.launch.processes.worker import run_rank, warm_up

    # The connection of the request that is being served. A fork that kept it open would keep the caller waiting.
    connection = listener

    def close_inherited() -> None:
        signal.signal(signal.SIGRTMIN, signal.SIG_DFL)
        for inherited in (listener, connection, preloader.connection):
            if inherited is not None:
                inherited.close()

    def rank_main(control: socket.socket) -> None:
        close_inherited()
        run_rank(control)

    def end(*_: object) -> NoReturn:
        preloader.end()
        os._exit(0)

    warm_up()
    # A launch that waits for this long starts no later than one that has to start a fork server.
    preloader = Preloader(int(caller), rank_main, close_inherited, time.monotonic() - began)
    # How the caller ends this process. SIGTERM would not do, since a launch ignores it.
    signal.signal(signal.SIGRTMIN, end)
    # An idle server must not keep the caller's first directory in use.
    os.chdir("/")
    while os.getppid() == int(caller):
        # A garbage collection in a fork would touch, and so copy, every page that holds an object.
        gc.freeze()
        sys.path_importer_cache.clear()
        poller = select.poll()
        for source in filter(None, (listener, preloader.connection)):
            poller.register(source, select.POLLIN)
        ready = {descriptor for descriptor, _ in poller.poll(PARENT_CHECK_SECONDS * 1000)}
        if ready - {listener.fileno()}:
            preloader.read_answer()
        if listener.fileno() not in ready:
            continue
        connection = listener.accept()[0]
        with connection, contextlib.suppress(EOFError, ConnectionError):
            # An abstract address has no file permissions, so any local process can connect. Only the caller is served.
            if messages.peer_pid(connection) != int(caller):
                continue
            match request := messages.receive(connection):
                case messages.Preload(used, context):
                    preloader.learn(used, context)
                case messages.BeginLaunch() if not preloader.serve(connection, request):
                    Reaper(connection, int(caller), rank_main, spared=preloader.pid).serve()
    end()
