"""A line that drops the result of `fabric.all_reduce`, as code written for Lightning may, needs it to work in place.

Nothing but the caller's next instruction tells such a line from one that uses the result and keeps its argument.
"""

import dis
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.torch_compat import code_before_compiling, no_compile
from fabricore._utils.tree import find_leaves
from fabricore.serialization.buffers import overwrite

_MOST_SITES = 10_000  # Bounds the memory of a program that compiles new code without end.
_LEAVES_THE_STACK_ALONE = ("NOP", "EXTENDED_ARG")
_JUMPS = ("JUMP_FORWARD", "JUMP_ABSOLUTE")
# Whose frames lie between `is_discarded` and the user's line. How many there are depends on what has been compiled.
_BETWEEN = frozenset((__name__, "fabricore.fabric", "torch._dynamo.eval_frame"))

# The calls that have been looked at. Hashing a code object is slow, so the key has its id, which the value keeps taken.
_sites: dict[tuple[int, int], tuple[bool, CodeType]] = {}


def is_discarded() -> bool:
    """Whether the caller's result is about to be dropped. Only the first call from a place reads its bytecode."""
    if is_compiling():
        return torch.compiler.disable(is_discarded)()  # type: ignore[no-any-return]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") in _BETWEEN:
        frame = frame.f_back
    if frame is None:
        # The caller was called from C, as a thread's function is.
        return False
    code, offset = frame.f_code, frame.f_lasti
    if (known := _sites.get((id(code), offset))) is None:
        if len(_sites) >= _MOST_SITES:
            _sites.clear()
        known = _sites[id(code), offset] = _is_dropped(code, offset), code
    return known[0]


def _is_dropped(code: CodeType, offset: int) -> bool:
    """Compiled code ends at the call, and hands every result on. So the same call is looked for in the original."""
    if (original := code_before_compiling(code)) is code:
        return _is_popped(code, offset)
    place = [place for at, place in _calls_in(code) if at <= offset][-1]
    return {_is_popped(original, at) for at, other in _calls_in(original) if place and other == place} == {True}


def _calls_in(code: CodeType) -> Iterator[tuple[int, object]]:
    """The offset of each call, and its place in the source. Python 3.10 keeps no such places."""
    for each in dis.get_instructions(code):
        if each.opname.startswith("CALL"):
            yield each.offset, getattr(each, "positions", None)


def _is_popped(code: CodeType, offset: int) -> bool:
    for instruction in dis.get_instructions(code):
        if instruction.offset <= offset or instruction.opname in _LEAVES_THE_STACK_ALONE:
            continue
        if instruction.opname not in _JUMPS:
            return instruction.opname == "POP_TOP"
        offset = instruction.argval - 1
    return False


@no_compile
def write_back(data: Any, result: Any, rank: int) -> None:
    """Put each tensor of `result` into the tensor or array of `data` that it was reduced from."""
    kinds = Tensor | np.ndarray | np.generic | int | float | complex
    for own, reduced in zip(find_leaves(data, kinds), find_leaves(result, kinds), strict=True):
        if not isinstance(own, Tensor | np.ndarray):
            warn_once_for_job(
                rank,
                "The result of `fabric.all_reduce` is discarded, and a number cannot be changed in place. Write "
                "`x = fabric.all_reduce(x)`.",
            )
            continue
        target = torch.as_tensor(own)
        is_whole = not (target.is_floating_point() or target.is_complex())
        if (
            is_whole
            and target.dtype != reduced.dtype
            and not torch.equal(reduced.to(target.dtype).to(reduced), reduced)
        ):
            raise TypeError(
                f"The result of `fabric.all_reduce` is discarded, and does not fit its argument of {target.dtype}. "
                "Write `x = fabric.all_reduce(x)`."
            )
        target.copy_(reduced) if reduced.requires_grad else overwrite(target, reduced)
