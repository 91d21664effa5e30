"""Time-outs, and the environment variables that steer collectives."""

import os
import re
import sys
from collections.abc import Mapping
from datetime import timedelta
from numbers import Real

Timeout = float | timedelta

DEFAULT_TIMEOUT = 1800.0
# Stands for "no deadline" where torch wants a finite one.
FOREVER = timedelta(days=3650)

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def to_seconds(timeout: Timeout) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"timeout must be seconds or a datetime.timedelta, not {timeout!r}.")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout!r}.")
    return min(float(timeout), FOREVER.total_seconds())


def torch_timeout(seconds: float) -> timedelta:
    """The deadline for torch's own groups. Ours must pass first, because only it says who is late."""
    return timedelta(seconds=seconds + 5)


def read_variable(name: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """The value without stray spaces or quotes. An empty variable counts as unset."""
    return environment.get(name, "").strip().strip("'\"").strip() or None


def read_integer(name: str, value: object, lowest: int, highest: int = sys.maxsize) -> int:
    try:
        number = int(str(value))
    except ValueError:
        raise ValueError(f"{name} must be a whole number, not {value!r}.") from None
    if not lowest <= number <= highest:
        bounds = f"at least {lowest}" if highest == sys.maxsize else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {bounds}, not {number}.")
    return number


def read_choice(name: str, *choices: str, environment: Mapping[str, str] = os.environ) -> str:
    """One of `choices`, of which the first is the default."""
    value = (read_variable(name, environment) or choices[0]).lower()
    if value not in choices:
        raise ValueError(f"{name}={environment[name]!r} is not known. Unset it or use one of: {', '.join(choices)}.")
    return value


def wants_shared_memory() -> bool:
    return read_choice("FABRICORE_TRANSPORT", "auto", "shm", "torch") != "torch"


def object_limit() -> int:
    """The most bytes that one object collective may carry."""
    value = read_variable("FABRICORE_MAX_OBJECT_BYTES") or "16GiB"
    match = re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e\d+)?)\s*([kmgt]?)i?b?", value.lower())
    if match is None:
        raise ValueError(f"FABRICORE_MAX_OBJECT_BYTES={value!r} is not a size. Write bytes, or a size such as 32GiB.")
    return int(float(match[1].replace("_", "")) * _UNITS[match[2]])
