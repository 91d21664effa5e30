"""What differs between versions of Python, and the private names of its standard library that fabricore uses.

This module imports no torch, because the reaper runs without it.
"""

import sys

from fabricore.errors import RemoteError


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`, also on Python 3.10 and on a frozen dataclass."""
    BaseException.__setattr__(error, "__notes__", [*getattr(error, "__notes__", ()), note])
    if sys.version_info < (3, 11):
        # Python 3.10 prints causes but not notes.
        last = error
        while (earlier := last.__cause__ or last.__context__) is not None:
            last = earlier
        BaseException.__setattr__(last, "__cause__", RemoteError(note))


def uncaught_exception() -> BaseException | None:
    """What ends the interpreter, for `atexit` functions. At a prompt, the last exception ended nothing."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
