"""Telling the user's frames from ours, so that errors and warnings point at the user's line."""

import os
import re
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Callable
from types import FrameType

import torch

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
LAUNCHER = f"{PACKAGE}launch{os.sep}"
MAX_STACK_DEPTH = 20  # Frames of another rank that an error shows.

# The file and name of each function that calls the user's function on a rank. A test checks that they exist.
FUNCTION_CALLERS = (
    (f"{PACKAGE}fabric.py", "_call_on_rank"),
    (f"{PACKAGE}testing{os.sep}runner.py", "run_test"),
    (f"{PACKAGE}testing{os.sep}fixtures.py", "_finish"),
)
# The code that lies between the user's line and a collective call.
_LIBRARIES: tuple[str, ...] = (
    PACKAGE,
    os.path.dirname(torch.__file__) + os.sep,
    os.path.join(sysconfig.get_path("stdlib"), "contextlib.py"),
)
# The code that a warning does not point at.
_CALLERS: tuple[str, ...] = (PACKAGE,)

# One for each strategy that has joined a world. Given a rank and a topic, it tells whether that rank shows the
# warning. This is per process on purpose: the code that warns knows its rank, and nothing of the store.
warning_arbiters: list[Callable[[int, str], bool]] = []


def pass_over(*folders: str) -> None:
    """From now on, take no line in these folders for the user's. For a library that calls fabricore for the user."""
    global _LIBRARIES, _CALLERS
    _LIBRARIES += folders
    _CALLERS += folders


def call_site(thread: int | None = None) -> str:
    """The user's line that led here, such as `train.py:42`. This walks the stack, so keep it off the fast path.

    `thread` is the identifier of another thread whose line is wanted instead.
    """
    frame = _users_frame(sys._getframe(1) if thread is None else sys._current_frames().get(thread))
    if frame is None:
        # On an accelerator, autograd runs hooks on a thread of its own while the main thread waits in `backward`.
        frame = _users_frame(sys._current_frames().get(threading.main_thread().ident or 0))
    if frame is None:
        return "(inside torch)"
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def site_of(error: BaseException) -> str:
    """`call_site` for where an exception was raised."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    return f"{os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else "(inside torch)"


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def main_stack() -> str:
    """Where the main thread is, innermost frame last. Any thread may ask."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = traceback.extract_stack(frame) if frame else traceback.StackSummary()
    return "".join(traceback.format_list(without_our_frames(below_launcher(frames))[-MAX_STACK_DEPTH:]))


def below_launcher(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Drop the frames that only started the user's function, unless nothing else would be left."""
    callers = [depth for depth, frame in enumerate(frames) if (frame.filename, frame.name) in FUNCTION_CALLERS]
    return (frames[callers[-1] + 1 :] if callers else None) or list(frames)


def without_our_frames(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Drop the frames inside this package, unless nothing else would be left."""
    return [frame for frame in frames if not frame.filename.startswith(PACKAGE)] or frames


def warn_once_for_job(rank: int, message: str) -> None:
    """Warn at the user's line on one rank: on rank 0 if it finds the same, and otherwise on the first that does."""
    # Messages that differ only in their numbers, such as each rank's own count, are one warning.
    if warning_arbiters[-1](rank, re.sub(r"\d+", "", message)) if warning_arbiters else rank == 0:
        warn_at_users_line(message)


def warn_at_users_line(message: str) -> None:
    """Warn in this process, at the innermost line outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and os.path.abspath(frame.f_code.co_filename).startswith(_CALLERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
