"""Doing something on global rank 0 only.

The versions in lightning-utilities read the rank from one attribute, which Lightning sets when it is imported. These
look it up at each call, so they are right in every way of launching, and beside Lightning.
"""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from fabricore.loggers.base import global_rank

P = ParamSpec("P")
T = TypeVar("T")

_log = logging.getLogger("fabricore.utilities")
_log.setLevel(logging.INFO)


def rank_zero_only(fn: Callable[P, T], default: T | None = None) -> Callable[P, T | None]:
    """Make a function or method do nothing on other ranks than global rank 0. Outside a launch it runs.

    Args:
        fn: The function. It must make no collective call, since the other ranks would not.
        default: What the other ranks get in place of its result.

    Example:
        ```python
        @rank_zero_only
        def write_report(text):
            Path("report.txt").write_text(text)
        ```
    """

    @functools.wraps(fn)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return fn(*args, **kwargs) if global_rank() == 0 else default

    return on_rank_zero


def rank_zero_info(message: object, *args: Any, stacklevel: int = 4, **kwargs: Any) -> None:
    """Log at the level INFO on global rank 0. Where logging is not configured, the message goes to standard error.

    Args:
        message: As for `logging.info`.
        *args: The values for its `%` fields.
        stacklevel: Counted as in Lightning, where 4 is the caller's line.
        **kwargs: As for `logging.info`.

    Example:
        ```python
        rank_zero_info("Training on %d samples.", len(dataset))
        ```
    """
    if global_rank() != 0:
        return
    handler = logging.NullHandler() if _log.hasHandlers() else logging.StreamHandler()
    _log.addHandler(handler)
    try:
        _log.info(message, *args, stacklevel=max(stacklevel - 2, 1), **kwargs)
    finally:
        _log.removeHandler(handler)


def rank_zero_warn(message: str | Warning, stacklevel: int = 4, **kwargs: Any) -> None:
    """Warn on global rank 0.

    Args:
        message: As for `warnings.warn`.
        stacklevel: Counted as in Lightning, where 4 is the caller's line.
        **kwargs: As for `warnings.warn`, such as `category`.

    Example:
        ```python
        rank_zero_warn("The validation set is empty.")
        ```
    """
    if global_rank() == 0:
        warnings.warn(message, stacklevel=max(stacklevel - 2, 1), **kwargs)
