"""Guarding views that had to be copies.

A view such as `x.view(-1)` is made from a gathered copy of `x`, so writing to one of the two does not change the other.
That is an error as soon as it could matter.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore.errors import UsageError


class _Loan(NamedTuple):
    op: str
    # Shares the copy's count of changes, and none of its memory.
    witness: Tensor
    version: int
    memory: weakref.ref[torch.UntypedStorage]

    @property
    def was_written(self) -> bool:
        return torch_compat.version_of(self.witness) != self.version


# By the strip's memory, which its own views share.
_loans: weakref.WeakKeyDictionary[torch.UntypedStorage, list[_Loan]] = weakref.WeakKeyDictionary()


def record(op: str, strip: Tensor, copy: Tensor) -> None:
    with torch.inference_mode(False):
        witness = copy.detach()
        witness.data = witness.new_empty(0)
    loan = _Loan(op, witness, torch_compat.version_of(witness), weakref.ref(copy.untyped_storage()))
    earlier = _loans.get(strip.untyped_storage(), [])
    _loans[strip.untyped_storage()] = [*(old for old in earlier if old.memory() is not None), loan]


def check_unwritten(strip: Tensor) -> None:
    """Before the strip is read."""
    for loan in _loans.get(strip.untyped_storage(), ()) if _loans else ():
        if loan.was_written:
            raise _refusal(loan, "was changed in place, which has not changed the SpatialTensor")


def check_returned(strip: Tensor) -> None:
    """Before the strip is written."""
    for loan in _loans.get(strip.untyped_storage(), ()) if _loans else ():
        if loan.memory() is not None:
            raise _refusal(loan, "is still in use, and would miss this in-place change of the SpatialTensor")


def _refusal(loan: _Loan, problem: str) -> UsageError:
    return UsageError(
        f"`{loan.op}` of a SpatialTensor gave a gathered copy instead of a view. That copy {problem}. Use an "
        f"out-of-place operation, or call `.clone()` on the result of `{loan.op}`."
    )
