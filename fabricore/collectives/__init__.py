"""Low-level collectives, with the calls of torch.distributed and checks that the ranks agree. They need no `Fabric`."""

from fabricore.collectives.collective import Collective
from fabricore.collectives.single_device import SingleDeviceCollective
from fabricore.collectives.torch_collective import TorchCollective

__all__ = ["Collective", "SingleDeviceCollective", "TorchCollective"]
