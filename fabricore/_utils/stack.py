"""Telling the user's frames from ours, so that errors and warnings point at the user's line."""

import os
import sys
import sysconfig
import threading
import traceback
import warnings
from types import FrameType

import torch

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
LAUNCHER = f"{PACKAGE}launch{os.sep}"
MAX_STACK_DEPTH = 20  # Frames of another rank that an error shows.

# The file and name of each function that calls the user's function on a rank. A test checks that they exist.
FUNCTION_CALLERS = ((f"{PACKAGE}fabric.py", "_call_on_rank"), (f"{PACKAGE}testing{os.sep}runner.py", "__call__"))
# The code that lies between the user's line and a collective call.
_LIBRARIES = (
    PACKAGE,
    os.path.dirname(torch.__file__) + os.sep,
    os.path.join(sysconfig.get_path("stdlib"), "contextlib.py"),
)


def call_site() -> str:
    """The user's line that led here, such as `train.py:42`. This walks the stack, so keep it off the fast path."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return "(inside torch)"
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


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
    """Warn at the user's line, on global rank 0 only, of something that every rank has found."""
    if rank != 0:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and os.path.abspath(frame.f_code.co_filename).startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
