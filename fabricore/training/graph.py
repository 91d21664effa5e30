"""Walking autograd's graph."""

import math
from typing import Any

from torch import Tensor


def nodes_of(loss: Tensor, limit: float = math.inf) -> list[Any]:
    """Those of its graph, the nearest first."""
    nodes: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        if len(nodes) >= limit:
            break
        for other, _ in node.next_functions:
            if other not in seen:
                seen.add(other)
                nodes.append(other)
    return nodes


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors that its backward pass gives gradients."""
    return [node.variable for node in nodes_of(loss) if hasattr(node, "variable")]
