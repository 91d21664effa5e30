"""Warnings that concern the whole job."""

import os
import sys
import warnings

from fabricore.control.peers import PACKAGE


def warn_once_for_job(rank: int, message: str) -> None:
    """Only global rank 0 warns, at the user's line."""
    if rank != 0:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and os.path.abspath(frame.f_code.co_filename).startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
