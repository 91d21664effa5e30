"""What one process has been seen to do. Batches and whole tensors lie in files beside it."""

import os
import sys
import sysconfig
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabricore._utils.stack import PACKAGE

_LIBRARIES = (PACKAGE, os.path.dirname(torch.__file__), "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib")))

# The number of an optimizer step, and of a backward pass since the step before.
Moment = tuple[int, int]
# The line that began a loop over a loader, and how many it has begun before.
LoopKey = tuple[str, int]


class Batch(NamedTuple):
    file: str
    checksum: int
    rows: int | None


@dataclass
class Loop:
    """`dataset` is a checksum of it, if the loader gives this process all of it. `trains` tells that a step has
    used its batches."""

    dataset: int | None
    batches: list[Batch] = field(default_factory=list)
    has_ended: bool = False
    trains: bool = False


class Draw(NamedTuple):
    """`rows` is the size of the latest batch, or `None` before the first."""

    value: Any
    rows: int | None


class Rows(NamedTuple):
    """One number for each row of a layer's input or output, for its whole and for its first position."""

    shape: tuple[int, ...]
    whole: Tensor
    first: Tensor


class Difference(NamedTuple):
    """Norms of the ranks' tensor, that of one process and their difference, and the product of the two tensors."""

    theirs: float
    ours: float
    between: float
    product: float


@dataclass
class Step:
    """One optimizer step. The lists go by parameter."""

    optimizer: str
    number: int
    names: list[str]
    settings: dict[tuple[int, str], Any]
    passes: int
    batches: int
    # The sum and the norm of each weight before the step, and of each gradient.
    weights: list[tuple[float, float]]
    gradients: list[tuple[float, float]]
    # The precision of its coarsest parameter.
    epsilon: float
    # Only in a replay.
    gradient_differences: list[Difference] = field(default_factory=list)
    weight_differences: list[Difference] = field(default_factory=list)


@dataclass
class Trace:
    """Draws and layers are keyed by the moment, where they are, and how many such there were in that moment.

    Attributes:
        shard: Ranks with the same one split a model, and are meant to get the same batches.
        has_steps: Whether it uses `fabric.steps`, which gives any number of ranks the same batches and draws.
        doubts: What a replay could not do as the ranks did.
        error: With which the program has ended early.
        imported: Slow modules that the later runs need not import again.
    """

    shard: int
    loops: dict[LoopKey, Loop] = field(default_factory=dict)
    draws: dict[tuple[Moment, str, int], Draw] = field(default_factory=dict)
    layers: dict[tuple[Moment, str, int], tuple[Rows | None, Rows | None]] = field(default_factory=dict)
    losses: dict[Moment, float] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    has_steps: bool = False
    doubts: list[str] = field(default_factory=list)
    error: str | None = None
    imported: list[str] = field(default_factory=list)


class Plan(NamedTuple):
    """How one process stands in for the ranks.

    Attributes:
        shards: One trace for each part of the data.
        passes: How many of their backward passes make one of its own: all ranks', or 1 if it accumulates more instead.
        batches: The same for batches.
        growth: By what factor that makes its batches larger than those which it would load.
    """

    shards: list[Trace]
    passes: int
    batches: int
    growth: int

    def sources(self, moment: Moment) -> list[tuple[Trace, Moment]]:
        """The ranks' passes that make up one of this process."""
        step, number = moment
        places = (divmod(number * self.passes + offset, len(self.shards)) for offset in range(self.passes))
        return [(self.shards[shard], (step, turn)) for turn, shard in places]


def users_line() -> str:
    """The innermost that is in no installed package, so that it is the same whichever way a library has taken."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return "an installed package" if frame is None else f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
