"""The program in which the caller runs, as far as a debugger is concerned. pytest imports this in every run."""

import bdb
import sys
from typing import Any


class DebuggerQuit(bdb.BdbQuit, SystemExit):
    """The user has quit pdb. As a `SystemExit`, it ends a script without a traceback."""

    def __init__(self, code: int = 1) -> None:
        SystemExit.__init__(self, code)


def running_shell() -> Any:
    """The IPython shell of this process, or `None`. This imports nothing."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


class Host:
    """A script or a notebook."""

    def enter_debugger(self, is_post_mortem: bool) -> None:
        """Make the standard streams lead to the user."""

    def leave_debugger(self) -> None:
        """Undo that."""

    def quit_error(self, is_post_mortem: bool) -> BaseException | None:
        """What the launch raises after `q`. With `None`, it is the exception that the rank has raised."""
        if is_post_mortem:
            return None
        # IPython takes a `SystemExit` for an attempt to leave it.
        return DebuggerQuit() if running_shell() is None else bdb.BdbQuit()


# The innermost one is the last. It is per process on purpose, as the standard streams are.
hosts = [Host()]
