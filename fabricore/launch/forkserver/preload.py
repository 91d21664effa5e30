"""What the fork server imports ahead of the ranks: a closed list, and what the user names.

Ranks share whatever such an import has read or made, such as a data file, a seed or a lock. No check can see all of
that, so a package is listed only once it is known to keep nothing of the kind. This module imports no torch.
"""

import contextlib
import importlib
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType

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
# transformers, and those of its imports that hold parts of it or of the hub's client, with the variables that they read
# as they are imported. A function may set one before its import, so these stay out of `sys.modules` until then.
_HUB = "huggingface_hub"
_HUGGING_FACE = frozenset((_HUB, "transformers", "accelerate", "datasets", "diffusers", "kernels", "peft", "timm"))
_READ_BY_HUGGING_FACE = ("HF_", "HUGGING", "TRANSFORMERS_", "DATASETS_", "XDG_CACHE_HOME")

# Their modules, and the environment that they were imported in. Both are per process, as `sys.modules` is.
_aside: dict[str, ModuleType] = {}
_environment: dict[str, str] = {}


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
    known = [name for name in names if f"{name}.".startswith(_KNOWN) and name not in _aside]
    if known and _has_other_variables(callers_environment):
        known = [name for name in known if not name.startswith("transformers")]
    return [name for name in known if (file := file_of(sys.modules.get(name))) and not is_users_file(name, file)]


def _has_other_variables(environment: Mapping[str, str]) -> bool:
    return any(name.startswith(_READ_BY_HUGGING_FACE) for name, _ in os.environ.items() ^ environment.items())


@contextlib.contextmanager
def setting_aside() -> Iterator[None]:
    """In the fork server: a block of imports. A package that the user has had imported before it stays in place."""
    packages = _HUGGING_FACE - sys.modules.keys()
    _environment.update(os.environ)
    sys.modules.update(_aside)
    yield
    _aside.update({name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages})


@contextlib.contextmanager
def looking_at(names: Iterable[str]) -> Iterator[None]:
    """A block that imports nothing, and finds these modules in `sys.modules` even if they are set aside."""
    lent = {} if _aside.keys().isdisjoint(names) or _aside.keys() & sys.modules.keys() else _aside
    sys.modules.update(lent)
    yield
    for name in lent:
        del sys.modules[name]


def packages_aside() -> set[str]:
    return {name for name in _HUGGING_FACE if name in _aside}


def take_aside(package: str) -> dict[str, ModuleType]:
    """In a fork that imports `package`: the modules that this stands for, or none if they have read other variables."""
    if _aside and _has_other_variables(_environment):
        _undo_imports([name for name in packages_aside() if name not in sys.modules or name == package])
        _aside.clear()
    # The hub's client imports none of the others.
    return {
        name: module
        for name, module in _aside.items()
        if (package != _HUB or name.startswith(_HUB)) and (name == package or name not in sys.modules)
    }


def _undo_imports(packages: list[str]) -> None:
    """Remove what they have left in other packages, where a second import would add to it or fail."""
    for name in packages:
        logging.getLogger(name).handlers.clear()
    if "datasets" in packages:
        warnings.filterwarnings("ignore", "A filesystem protocol was already set")
        for rank in range(2, 6):
            with contextlib.suppress(KeyError):
                sys.modules["pyarrow"].unregister_extension_type(
                    f"datasets.features.features.Array{rank}DExtensionType"
                )


def import_all(names: Iterable[str]) -> dict[str, str]:
    """Returns why each import failed that did. A rank that needs such a module imports it again, and raises."""
    problems = {}
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            problems[name] = f"it raises {error!r}"
    return problems
