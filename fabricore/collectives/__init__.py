"""Low-level collectives, the only way to the wire. They work without a `Fabric`."""

from fabricore.collectives.collective import Collective
from fabricore.collectives.single_device import SingleDeviceCollective
from fabricore.collectives.torch_collective import TorchCollective

__all__ = ["Collective", "SingleDeviceCollective", "TorchCollective"]
