"""The ranks that one caller starts."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class LaunchConfig:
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
        return range(self.node_rank * len(self.devices), (self.node_rank + 1) * len(self.devices))
