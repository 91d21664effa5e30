"""Descriptions of a world: the ranks that one caller starts, one rank's place, and what the user has asked for."""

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


@dataclass(frozen=True)
class ClusterEnvironment:
    """One rank's place in a world. A field is `None` if the launcher does not tell it."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    num_nodes: int | None = None
    address: str | None = None
    port: int | None = None
    restart_count: int = 0

    def count_nodes(self) -> int:
        """The number of nodes. If the launcher does not tell it, all are taken to have as many ranks as this one."""
        return self.num_nodes or -(-self.world_size // (self.local_world_size or self.world_size))


@dataclass(frozen=True)
class Settings:
    """The arguments of `Fabric` that concern a strategy, read and checked."""

    # One for each rank on this node, or all of the one rank's for a strategy that stays in one process.
    devices: tuple[torch.device, ...]
    devices_were_chosen: bool
    num_nodes: int
    node_rank: int
    timeout: float
    max_restarts: int
    # The world that an outer launcher has made.
    outer: ClusterEnvironment | None

    @property
    def world_size(self) -> int:
        return self.outer.world_size if self.outer else len(self.devices) * self.num_nodes

    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(self.devices, self.num_nodes, self.node_rank, self.timeout, self.max_restarts)
