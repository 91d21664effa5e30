"""What the fork server imports ahead of the ranks: a closed list, and what the user names.

Ranks share whatever such an import has read or made, such as a data file, a seed or a lock. No check can see all of
that, so a package is listed only once it is known to keep nothing of the kind. This module imports no torch.
"""

import importlib
import itertools
import os
import sys
from collections.abc import Iterable, Mapping

from fabricore._utils.env import read_variable
from fabricore.launch.installed import file_of, is_users_file

PRELOAD = "FABRICORE_PRELOAD"

# These are slow to import. The fork server imports one, or a module below it, once a rank has.
_KNOWN = (
    "torch._dynamo.",
    "torch.distributed.checkpoint.",
    "torch.distributed.fsdp.",
    "torch.distributed.tensor.",
    "pytest.",
    "transformers.",
)
# The variables that transformers reads as it is imported. Ranks that set one must make that import themselves.
_READ_BY_TRANSFORMERS = ("HF_", "HUGGING", "TRANSFORMERS_")


def chosen_modules() -> list[str] | None:
    """Those that FABRICORE_PRELOAD names, or `None` if it turns preloading off."""
    names = (read_variable(PRELOAD) or "").replace(",", " ").split()
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError(f'{PRELOAD} must be "none" or modules such as "transformers,peft", not {names}.')
    return None if [name.lower() for name in names] == ["none"] else names


def modules_since(count: int) -> list[str]:
    """The names after the first `count` in `sys.modules`. Touching the others would copy their pages in a fork."""
    return list(itertools.islice(reversed(sys.modules), max(len(sys.modules) - count, 0)))[::-1]


def worth_importing(names: list[str], callers_environment: Mapping[str, str]) -> list[str]:
    """On a rank: those of the modules that it has imported which are on the list, and installed."""
    known = [name for name in names if f"{name}.".startswith(_KNOWN)]
    if known and any(
        name.startswith(_READ_BY_TRANSFORMERS) for name, _ in os.environ.items() ^ callers_environment.items()
    ):
        known = [name for name in known if not name.startswith("transformers")]
    return [name for name in known if (file := file_of(sys.modules.get(name))) and not is_users_file(name, file)]


def import_all(names: Iterable[str]) -> dict[str, str]:
    """Returns why each import failed that did. A rank that needs such a module imports it again, and raises."""
    problems = {}
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            problems[name] = f"it raises {error!r}"
    return problems
