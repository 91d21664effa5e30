"""Putting torch's modes back after a run that has failed.

An interrupt inside the `__enter__` or `__exit__` of `no_grad` or `autocast` would leave that mode on for later runs.
"""

from typing import NamedTuple

import torch


class Modes(NamedTuple):
    """Those of the calling thread. `autocast` goes by device type."""

    grad: bool
    autocast: dict[str, bool]
    autocast_depth: int

    @classmethod
    def capture(cls, device: torch.device) -> "Modes":
        kinds = filter(torch.amp.is_autocast_available, {"cpu", device.type})
        return cls(
            torch.is_grad_enabled(), {kind: torch.is_autocast_enabled(kind) for kind in kinds}, _autocast_depth()
        )

    def restore(self) -> None:
        torch.set_grad_enabled(self.grad)
        for kind, is_enabled in self.autocast.items():
            torch.set_autocast_enabled(kind, is_enabled)
        # Autocast keeps its copies of the weights until the depth is 0, so they would go stale.
        for _ in range(_autocast_depth() - self.autocast_depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
