"""The public import path of `consolidate`. The code is in `fabricore.checkpoint.sharded`."""

from fabricore.checkpoint.sharded import consolidate

__all__ = ["consolidate"]
