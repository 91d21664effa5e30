"""On a rank that a notebook has started: making `display` and matplotlib's inline figures show in that notebook.

Both need an IPython shell, which formats an object and hands the result to its publisher. So the rank gets a shell
whose publisher sends to the caller. IPython is slow to import, so that happens only once the rank has imported it.
"""

import builtins
import contextlib
import sys
from typing import Any

from fabricore.launch.console.host import running_shell
from fabricore.launch.console.messages import Publish, connect
from fabricore.launch.forkserver.messages import send
from fabricore.launch.imports import ImportWatcher
from fabricore.launch.output import flush_standard_streams

# This rank's, once it has one. It is per process on purpose, as IPython's own is.
_shell: Any = None


def install(watcher: ImportWatcher) -> None:
    """In a rank whose caller has a shell."""
    vars(builtins).setdefault("display", _display)
    watcher.after_import("IPython", rank_shell)


def _display(*objects: Any, **options: Any) -> Any:
    """A notebook has `display` without an import."""
    from IPython.display import display

    return display(*objects, **options)  # type: ignore[no-untyped-call]


def rank_shell() -> Any:
    """This rank's shell, which is made at the first call."""
    global _shell
    from IPython.core.displaypub import DisplayPublisher
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    if _shell is not None:
        return _shell

    class Publisher(DisplayPublisher):
        def publish(self, data: Any, metadata: Any = None, source: Any = None, **options: Any) -> None:
            _ask(Publish("publish", {"data": data, "metadata": metadata, **options}))

        def clear_output(self, wait: bool = False) -> None:
            _ask(Publish("clear_output", {"wait": wait}))

    class RankShell(InteractiveShell):
        """It takes over nothing of the process, which is not interactive."""

        def init_sys_modules(self) -> None:
            pass

        def init_prompts(self) -> None:
            pass

        def init_virtualenv(self) -> None:
            pass

        def enable_gui(self, gui: object = None) -> None:
            pass

    # A fork of the caller has the caller's own shell.
    shell = running_shell() or RankShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.display_pub = Publisher(shell=shell)  # type: ignore[no-untyped-call]
    _shell = shell
    return shell


def finish_figures() -> None:
    """Show the figures that are still open, as a notebook does at the end of a cell."""
    if _shell is not None and (backend := sys.modules.get("matplotlib_inline.backend_inline")) is not None:
        backend.flush_figures()


def _ask(request: Publish) -> None:
    # What was printed before the object must show before it.
    flush_standard_streams()
    if (connection := connect()) is not None:
        with connection, contextlib.suppress(ConnectionError):
            send(connection, request)
            connection.recv(1)
