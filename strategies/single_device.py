"""One device, in the calling process."""

from fabricore.strategies.base import Strategy
from fabricore.strategies.config import Settings


class SingleDeviceStrategy(Strategy):
    """Starts no process and makes no group. Collectives behave as in a world of one."""

    _one_process = True

    def _configure(self, settings: Settings) -> None:
        if len(settings.devices) > 1 and settings.devices_were_chosen:
            raise ValueError(f'One device cannot run devices={len(settings.devices)}. Use strategy="ddp".')
        super()._configure(settings)
