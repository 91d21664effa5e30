"""The flags of `fabricore run`, on their way to the script's `Fabric`."""

import os
from collections.abc import Mapping
from typing import Any

from fabricore._utils.env import read_variable
from fabricore.launch.store import RANK_PROCESS

_PREFIX = "FABRICORE_RUN_"
_MARK = f"{_PREFIX}ACTIVE"


def as_variables(flags: Mapping[str, object]) -> dict[str, str]:
    given = {f"{_PREFIX}{name.upper()}": str(value) for name, value in flags.items() if value is not None}
    return {_MARK: "1", **given}


def is_active() -> bool:
    """Whether `fabricore run` started this script, which then need not call `launch`."""
    return _MARK in os.environ and read_variable(RANK_PROCESS) in (None, str(os.getpid()))


def merged(name: str, in_script: Any) -> Any:
    """The flag's value, unless the script has chosen, in which case the two must agree."""
    flag = read_variable(f"{_PREFIX}{name.upper()}")
    if flag is None or flag == "auto":
        return in_script
    if in_script in ("auto", None):
        return flag
    written = ",".join(map(str, in_script)) if isinstance(in_script, list | tuple) else str(in_script)
    if _ALIASES.get(written, written) != _ALIASES.get(flag, flag):
        raise ValueError(f"The script has {name}={in_script!r}, but the command line has --{name}={flag}. Drop one.")
    return in_script


_ALIASES = {"gpu": "cuda", "32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
