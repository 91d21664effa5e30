"""Timeouts as users give them and as torch takes them."""

from datetime import timedelta
from numbers import Real

Timeout = float | timedelta

DEFAULT_TIMEOUT = 1800.0  # Seconds, as in torch.distributed.
FOREVER = timedelta(days=3650)  # Stands for "no deadline" where torch wants a finite one.
_TORCH_MARGIN_SECONDS = 5.0  # Longer than it takes to ask the other ranks where they are.


def to_seconds(timeout: Timeout) -> float:
    """Check a user's timeout."""
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"timeout must be seconds or a datetime.timedelta, not {timeout!r}.")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout!r}.")
    return min(float(timeout), FOREVER.total_seconds())


def torch_timeout(seconds: float) -> timedelta:
    """The timeout for torch's own groups. Ours must pass first, because only our error says which rank is late."""
    return timedelta(seconds=seconds + _TORCH_MARGIN_SECONDS)
