"""The description of the ranks that one caller starts."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class LaunchConfig:
    """This node's part of a launch. Every node has the same number of ranks.

    Attributes:
        devices: The device of each rank on this node, by local rank.
        num_nodes: How many nodes take part, each with a caller of its own.
        node_rank: This node's number, from 0.
        timeout: How many seconds one rank or node waits for another.
        max_restarts: How often the ranks are started again after one has died.
    """

    devices: tuple[torch.device, ...]
    num_nodes: int
    node_rank: int
    timeout: float
    max_restarts: int

    @property
    def world_size(self) -> int:
        return len(self.devices) * self.num_nodes

    @property
    def ranks(self) -> range:
        """The global ranks of this node."""
        return range(self.node_rank * len(self.devices), (self.node_rank + 1) * len(self.devices))
