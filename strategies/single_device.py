"""One device, in the calling process."""

from dataclasses import replace
from typing import Any

import torch

from fabricore._utils.timeouts import Timeout
from fabricore.launch.config import Settings
from fabricore.strategies.base import StartMethod, Strategy
from fabricore.strategies.config import check_device


class SingleDeviceStrategy(Strategy):
    """Starts no process and makes no group. Collectives behave as in a world of one.

    Args:
        device: Such as `"cpu"` or `"cuda:1"`. It overrides the `Fabric`'s `accelerator`, which otherwise chooses.
        timeout: Overrides that of the `Fabric`.
        process_group_backend: Has no effect.
        start_method: Has no effect.

    Raises:
        ValueError: If `device` names no device, or one that this machine lacks.
        TypeError: For Lightning's `accelerator`, `precision` or `checkpoint_io`, unless it is `None`.

    Example:
        ```python
        local = Fabric(strategy=SingleDeviceStrategy(fabric.device))
        ```
    """

    runs_in_one_process = True
    _device: torch.device | None = None

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        timeout: Timeout | None = None,
        *,
        process_group_backend: str | None = None,
        start_method: StartMethod = "spawn",
        **unsupported: Any,
    ) -> None:
        super().__init__(process_group_backend, timeout, start_method=start_method)
        for name, value in unsupported.items():
            if value is not None or name not in ("accelerator", "checkpoint_io", "precision"):
                raise TypeError(
                    f"SingleDeviceStrategy does not take {name}. Pass it only a device, and pass `precision` to "
                    "`Fabric`. To change how it saves, override `save_checkpoint`."
                )
        try:
            self._device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f'device={device!r} names no device here. Pass one such as "cpu" or "cuda:1".') from error

    def configure(self, settings: Settings) -> None:
        if self._device is not None:
            _check_count(settings)
            settings = replace(settings, devices=(check_device(self._device, settings.devices[0]),))
        super().configure(settings)

    def check_settings(self) -> None:
        _check_count(self.settings)


def _check_count(settings: Settings) -> None:
    if len(settings.devices) > 1 and settings.devices_were_chosen:
        raise ValueError(f'One device cannot run devices={len(settings.devices)}. Use strategy="ddp".')
