"""Tensor ops: differentiable collectives, an uneven gather, metric reductions, and copies between devices.

`group` is a `Collective` or a torch process group. `None` means the running Fabric's collective, else torch's default
group, else this process alone.
"""

from fabricore.ops.devices import Broadcast, Gather, ReduceAddCoalesced, Scatter
from fabricore.ops.differentiable import (
    differentiable_all_gather,
    differentiable_all_reduce,
    differentiable_all_to_all,
    differentiable_broadcast,
    differentiable_reduce_scatter,
)
from fabricore.ops.metrics import class_reduce, reduce
from fabricore.ops.uneven import gather_all_tensors

__all__ = [
    "Broadcast",
    "Gather",
    "ReduceAddCoalesced",
    "Scatter",
    "class_reduce",
    "differentiable_all_gather",
    "differentiable_all_reduce",
    "differentiable_all_to_all",
    "differentiable_broadcast",
    "differentiable_reduce_scatter",
    "gather_all_tensors",
    "reduce",
]
