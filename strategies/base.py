"""The base class of strategies."""

from typing import Any

from torch import Tensor, nn

from fabricore.strategies.membership import Membership


class Strategy(Membership):
    """Picks devices, owns one `Collective`, wraps modules and decides how they are saved.

    As it stands it runs one process for each device and leaves modules alone.

    Args:
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
    """

    def setup_module(self, module: nn.Module) -> nn.Module:
        """Wrap a module that is already on `root_device`."""
        return module

    def backward(self, tensor: Tensor, module: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        tensor.backward(*args, **kwargs)
