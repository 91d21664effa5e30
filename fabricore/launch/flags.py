"""Passing the flags of `fabricore run` to the script's `Fabric`, through environment variables."""

import os
from collections.abc import Mapping
from typing import Any

from fabricore._utils.env import read_variable
from fabricore.launch.store import RANK_PROCESS

_PREFIX = "FABRICORE_RUN_"
# This variable is set even if no flag was given.
_IS_ACTIVE = f"{_PREFIX}ACTIVE"
# Spellings of one value, which must not count as a conflict between the script and the command line.
_ALIASES = {"gpu": "cuda", "32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def as_variables(flags: Mapping[str, object]) -> dict[str, str]:
    """The variables that carry these flags. A flag that is `None` was not given."""
    given = {f"{_PREFIX}{name.upper()}": str(value) for name, value in flags.items() if value is not None}
    return {_IS_ACTIVE: "1", **given}


def is_active() -> bool:
    """Whether `fabricore run` started this script, which then need not call `launch`."""
    return _IS_ACTIVE in os.environ and read_variable(RANK_PROCESS) in (None, str(os.getpid()))


def merged(name: str, in_script: Any) -> Any:
    """The value of an argument of `Fabric`, from the flag or the script. Raises `ValueError` if the two conflict."""
    flag = read_variable(f"{_PREFIX}{name.upper()}")
    if flag is None or flag == "auto":
        return in_script
    if in_script in ("auto", None):
        return flag
    written = ",".join(map(str, in_script)) if isinstance(in_script, list | tuple) else str(in_script)
    if _ALIASES.get(written, written) != _ALIASES.get(flag, flag):
        raise ValueError(f"The script has {name}={in_script!r}, but the command line has --{name}={flag}. Drop one.")
    return in_script
