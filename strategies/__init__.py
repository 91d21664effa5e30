"""Strategies: how ranks are started, how they talk, and how modules are wrapped and saved."""

if __name__ != "fabricore.strategies":
    raise ImportError("This folder installs as part of fabricore. Write `import fabricore.strategies` instead.")

from fabricore.strategies.base import Strategy
from fabricore.strategies.ddp import DDPStrategy
from fabricore.strategies.dp import DataParallelStrategy
from fabricore.strategies.fsdp import FSDPStrategy
from fabricore.strategies.model_parallel import ModelParallelStrategy
from fabricore.strategies.registry import available_strategies, register_strategy
from fabricore.strategies.single_device import SingleDeviceStrategy
from fabricore.strategies.spatial import SpatialStrategy

__all__ = [
    "DDPStrategy",
    "DataParallelStrategy",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "SingleDeviceStrategy",
    "SpatialStrategy",
    "Strategy",
    "available_strategies",
    "register_strategy",
]
