"""The types of what a `Fabric` takes and returns, for annotations. Only a `Fabric` makes these objects."""

from fabricore.checkpoint.series import Checkpoints
from fabricore.data.loader import FabricDataLoader
from fabricore.launch.lasting.ranks import LastingRanks
from fabricore.steps.step import Step, Steps
from fabricore.training.module import FabricModule
from fabricore.training.precision import PrecisionName
from fabricore.transport.reduce import OpName

__all__ = [
    "Checkpoints",
    "FabricDataLoader",
    "FabricModule",
    "LastingRanks",
    "OpName",
    "PrecisionName",
    "Step",
    "Steps",
]
