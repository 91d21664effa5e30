"""One device, in the calling process."""

from fabricore.strategies.base import Strategy


class SingleDeviceStrategy(Strategy):
    """Starts no process and makes no group. Collectives behave as in a world of one."""

    runs_in_one_process = True

    def check_settings(self) -> None:
        settings = self._settings
        if len(settings.devices) > 1 and settings.devices_were_chosen:
            raise ValueError(f'One device cannot run devices={len(settings.devices)}. Use strategy="ddp".')
