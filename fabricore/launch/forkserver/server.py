"""The fork server: a process that has imported torch and done nothing else, and whose forks are the ranks.

Importing torch takes seconds and a fork takes milliseconds, so the caller keeps this process between launches. It
serves one launch at a time, as that launch's reaper. It never runs the user's code, so no launch can affect the next.
"""

import contextlib
import gc
import os
import select
import socket
import sys
import threading
from collections.abc import Iterable

from fabricore.launch.forkserver import messages, preload
from fabricore.launch.forkserver.reaper import PARENT_CHECK_SECONDS, Reaper
from fabricore.launch.installed import file_of, stamp_of

# Set for a server that has started again because its imports had spoiled it. It then imports nothing ahead.
_IS_SECOND_START = "FABRICORE_SECOND_START"


def main(caller: str, descriptor: str) -> None:
    """Serve the process with the id `caller` on the listening socket `descriptor`, until that process ends."""
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    # Without this, an import that asks whether CUDA is available starts the driver, which no fork could then use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # This imports torch, so it must come after the variable is set.
    from fabricore.launch.processes.worker import run_rank, warm_up

    def import_ahead(names: Iterable[str]) -> dict[str, str]:
        if _IS_SECOND_START in os.environ:
            problems = dict.fromkeys(names, "an import ahead has started a thread or CUDA, which no fork could use")
        else:
            problems = preload.import_all(names)
            if threading.active_count() > 1 or sys.modules["torch"].cuda.is_initialized():
                # A launch that has connected meanwhile waits in the listener's queue, which the new program takes over.
                listener.set_inheritable(True)
                os.execve(sys.executable, sys.orig_argv, {**environment, _IS_SECOND_START: "1"})
        warm_up()
        # A garbage collection in a fork would touch, and so copy, every page that holds an object.
        gc.freeze()
        return problems

    def rank_main(control: socket.socket) -> None:
        # A fork that kept the connection open would keep the caller waiting.
        for inherited in (listener, connection):
            inherited.close()
        run_rank(control)

    environment, count = dict(os.environ), len(sys.modules)
    problems = import_ahead(preload.chosen_modules() or ())
    warnings = [
        f"{preload.PRELOAD} names {name}, but each rank imports it, because {why}." for name, why in problems.items()
    ]
    files = filter(None, (file_of(sys.modules[name]) for name in preload.modules_since(count)))
    ready = messages.Ready(warnings, {file: stamp_of(file) for file in files} if preload.chosen_modules() else {})
    # An idle server must not keep the caller's first directory in use.
    os.chdir("/")
    while os.getppid() == int(caller):
        sys.path_importer_cache.clear()
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        if not poller.poll(PARENT_CHECK_SECONDS * 1000):
            continue
        connection = listener.accept()[0]
        with connection, contextlib.suppress(EOFError, ConnectionError):
            # An abstract address has no file permissions, so any local process can connect. Only the caller is served.
            if messages.peer_pid(connection) != int(caller):
                continue
            match messages.receive(connection):
                case messages.Preload(names):
                    with preload.setting_aside():
                        import_ahead(names)
                case messages.BeginLaunch():
                    Reaper(connection, int(caller), rank_main).serve(ready)
                    ready = messages.Ready()
    os._exit(0)
