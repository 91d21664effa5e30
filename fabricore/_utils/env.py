"""Reading and setting environment variables."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping

from fabricore.errors import UsageError

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def read_variable(name: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """The value without stray spaces or quotes. An empty variable counts as unset."""
    return environment.get(name, "").strip().strip("'\"").strip() or None


def read_integer(name: str, value: object, lowest: int, highest: int = sys.maxsize) -> int:
    """`value` as a whole number within the bounds. `name` is what an error calls it."""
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
    """Whether FABRICORE_TRANSPORT lets ranks on one host use shared memory."""
    return read_choice("FABRICORE_TRANSPORT", "auto", "shm", "torch") != "torch"


def object_limit() -> int:
    """The most bytes that one object collective may carry."""
    value = read_variable("FABRICORE_MAX_OBJECT_BYTES") or "16GiB"
    match = re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e\d+)?)\s*([kmgt]?)i?b?", value.lower())
    if match is None:
        raise ValueError(f"FABRICORE_MAX_OBJECT_BYTES={value!r} is not a size. Write bytes, or a size such as 32GiB.")
    return int(float(match[1].replace("_", "")) * _UNITS[match[2]])


@contextlib.contextmanager
def variables_set(values: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a block, and put back what they were."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def where_unset(values: Mapping[str, str | None]) -> dict[str, str]:
    """The values for those variables that are unset or empty."""
    return {name: value for name, value in values.items() if value is not None and read_variable(name) is None}


def is_windows() -> bool:
    return sys.platform == "win32" or not hasattr(os, "register_at_fork")


def check_platform() -> None:
    if is_windows():
        raise UsageError("fabricore does not support Windows: it needs `fork` and Unix sockets. Run it under WSL 2.")
