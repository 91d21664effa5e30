"""The warning for a line that drops the result of `fabric.all_reduce`, as code written for Lightning may."""

import dis
import sys
from types import CodeType

from fabricore._utils.stack import warn_once_for_job

_MOST_SITES = 10_000  # Bounds the memory of a program that compiles new code without end.
_LEAVES_THE_STACK_ALONE = ("NOP", "EXTENDED_ARG")
_JUMPS = ("JUMP_FORWARD", "JUMP_ABSOLUTE")

# The calls that have been looked at. Hashing a code object is slow, so the key has its id, which the value keeps taken.
_sites: dict[tuple[int, int], CodeType] = {}


def is_newly_discarded() -> bool:
    """Whether the caller's result is about to be dropped. Only the first call from a place reads its bytecode."""
    try:
        frame = sys._getframe(2)
    except ValueError:
        # The caller was called from C, as a thread's function is.
        return False
    code, offset = frame.f_code, frame.f_lasti
    if (id(code), offset) in _sites:
        return False
    if len(_sites) >= _MOST_SITES:
        _sites.clear()
    _sites[id(code), offset] = code
    for instruction in dis.get_instructions(code):
        if instruction.offset <= offset or instruction.opname in _LEAVES_THE_STACK_ALONE:
            continue
        if instruction.opname not in _JUMPS:
            return instruction.opname == "POP_TOP"
        offset = instruction.argval - 1
    return False


def warn_of_discard(rank: int) -> None:
    warn_once_for_job(
        rank,
        "The result of `fabric.all_reduce` is discarded, and its argument still has this rank's own values. Unlike "
        "Lightning's, it does not work in place. Write `x = fabric.all_reduce(x)`.",
    )
