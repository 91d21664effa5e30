"""The decorator of every public function that makes a collective call."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_compiling

from fabricore.collectives.communicator import Communicator
from fabricore.errors import FabricoreError

P = ParamSpec("P")
T = TypeVar("T")

# What the functions raise themselves, for bad arguments or results. Such an error leaves the ranks in step.
_OWN_ERRORS = (FabricoreError, TypeError, ValueError, OverflowError)


def guarded(find: Callable[..., Communicator]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Like `no_compile`, and an interrupt anywhere in the function aborts its group.

    The communicator does that by itself only once the call has reached it. A rank that is interrupted before, as while
    it packs a large dict, has skipped the call. If it went on, its next call would be paired with the others' one.

    Args:
        find: Gets the function's arguments by name, and returns the communicator. It runs only after an interrupt.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            # The compiler cannot break its graph inside a `try` block.
            if is_compiling():
                return torch.compiler.disable(call)(*args, **kwargs)  # type: ignore[no-any-return]
            try:
                return function(*args, **kwargs)
            except _OWN_ERRORS:
                raise
            except BaseException as interruption:
                with contextlib.suppress(*_OWN_ERRORS):
                    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
                    find(**arguments).interrupt(function.__name__, interruption)
                raise

        return call

    return decorate
