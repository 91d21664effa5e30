"""Keeping `torch.compile` out of code that works on raw memory."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_compiling

P = ParamSpec("P")
T = TypeVar("T")


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Like `torch.compiler.disable`, without importing the compiler for those who do not use it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        chosen: Callable[P, T] = torch.compiler.disable(function) if is_compiling() else function
        return chosen(*args, **kwargs)

    return call
