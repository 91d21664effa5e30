"""Seeing the random numbers that a program draws, and giving one process those of all ranks."""

import functools
import os
import random
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.stack import PACKAGE

# Gets the name of a function and what it has drawn, and returns what the program is to get.
OnDraw = Callable[[str, Any], Any]

_ATEN = torch.ops.aten
_TORCH = os.path.dirname(torch.__file__) + os.sep
# What is drawn under these is part of a batch or of the first weights, which are replayed as they are.
_SOURCES = (
    f"{_TORCH}utils/data",
    f"{_TORCH}nn/init.py",
    f"{PACKAGE}data",
    f"{PACKAGE}training/init.py",
    f"{PACKAGE}training/seed.py",
)
_OF_PYTHON = "random uniform randint randrange gauss normalvariate betavariate".split()
_OF_NUMPY = "random rand randn randint integers normal standard_normal uniform beta binomial permutation choice".split()


class _Watch(torch_compat.DispatchMode):
    """Dropout is turned off. Its masks have shapes in which the samples cannot always be found."""

    def __init__(self, on_draw: OnDraw) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_draw = on_draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if func is _ATEN.bernoulli_.float:
            # Dropout divides this by the share that it keeps.
            return args[0].fill_((args[1:] or [0.5])[0] if args[0].is_floating_point() else 1)
        if func is _ATEN.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if "dropout_p" in (names := torch_compat.argument_names(func)):
            without = [0.0 if name == "dropout_p" else value for name, value in zip(names, args, strict=False)]
            return func(*without, **kwargs)
        result = func(*args, **kwargs)
        if type(result) is not Tensor or result.is_meta or (given := self._on_draw(func.__name__, result)) is result:
            return result
        return result.copy_(given) if given.shape == result.shape else given.to(result.device)


def watch_draws(on_draw: OnDraw) -> None:
    """For the rest of this process."""
    _Watch(on_draw).__enter__()  # type: ignore[no-untyped-call]

    def watched(function: Any, name: str) -> Any:
        @functools.wraps(function)
        def draw(*args: Any, **kwargs: Any) -> Any:
            return on_draw(name, function(*args, **kwargs))

        return draw

    def methods_of(owner: Any, names: list[str]) -> dict[str, Any]:
        return {name: watched(getattr(owner, name), name) for name in names if hasattr(owner, name)}

    vars(random).update(methods_of(random, _OF_PYTHON))
    vars(np.random).update(methods_of(np.random, _OF_NUMPY))
    # NumPy's class cannot be changed, so the usual way to get one gives a subclass.
    methods = {**methods_of(np.random.Generator, _OF_NUMPY), "__slots__": ()}
    generator, make = type("Generator", (np.random.Generator,), methods), np.random.default_rng
    vars(np.random)["default_rng"] = lambda seed=None: generator(make(seed).bit_generator)


def is_part_of_a_source() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.startswith(_SOURCES):
        frame = frame.f_back
    return frame is not None


def copy_of(value: Any) -> Any:
    return value.detach().cpu().clone() if isinstance(value, Tensor) else np.copy(value) if np.ndim(value) else value


def are_equal(values: Sequence[Any]) -> bool:
    first = values[0]
    return all(torch.equal(first, v) if isinstance(v, Tensor) else np.array_equal(first, v) for v in values[1:])


def join(name: str, fresh: Any, parts: Sequence[Any], rows: int | None) -> Any:
    """What one process gets in place of `fresh`, from the ranks' `parts`. `None` if no one value stands for them.

    `rows` is the size of a rank's batch, if that of one process is larger.
    """
    shape = tuple(np.shape(fresh))
    if all(tuple(np.shape(part)) == shape for part in parts):
        if are_equal(parts):
            return parts[0]
        if not shape or shape[0] != rows:
            return None
        # The program has asked for its usual batch size, but its batch is larger now.
        shape = (shape[0] * len(parts), *shape[1:])
        fresh = fresh.new_empty(shape) if isinstance(fresh, Tensor) else np.empty(shape, fresh.dtype)
    if any(np.ndim(part) != len(shape) for part in parts):
        return None
    dim = next((dim for dim, size in enumerate(shape) if size == sum(part.shape[dim] for part in parts)), None)
    if dim is None:
        return None
    joined, start = copy_of(fresh), 0
    for part in parts:
        # In the other dimensions a batch may be padded further than its parts were.
        own = [slice(min(sizes)) for sizes in zip(shape, part.shape, strict=True)]
        place = [*own[:dim], slice(start, start + part.shape[dim]), *own[dim + 1 :]]
        joined[tuple(place)] = part[tuple(own)] + start if "perm" in name else part[tuple(own)]
        start += part.shape[dim]
    return joined
