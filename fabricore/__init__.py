"""Run a function on N PyTorch ranks and let them talk."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from fabricore._utils import env as _env

if TYPE_CHECKING:
    from fabricore.collectives.c10d.backend import register_backend
    from fabricore.fabric import Fabric
    from fabricore.launch.forkserver.client import shutdown
    from fabricore.strategies import register_strategy
    from fabricore.strategies.results import is_wrapped
    from fabricore.training.per_rank import PerRank
    from fabricore.training.seed import seed_everything

__version__ = "0.1.0"
__all__ = ["Fabric", "PerRank", "is_wrapped", "register_backend", "register_strategy", "seed_everything", "shutdown"]

# Names load on first use, so that the pytest plugin can be imported without torch.
_HOMES = {
    "Fabric": "fabric",
    "PerRank": "training.per_rank",
    "register_backend": "collectives.c10d.backend",
    "register_strategy": "strategies",
    "shutdown": "launch.forkserver.client",
    "load_ipython_extension": "notebook",
    "is_wrapped": "strategies.results",
    "seed_everything": "training.seed",
}
_SUBMODULES = (
    "collectives",
    "compat",
    "errors",
    "loggers",
    "ops",
    "spatial",
    "strategies",
    "testing",
    "types",
    "utilities",
)


class _WindowsFabric:
    """`Fabric` where its module cannot be imported. A program that only imports the name still runs."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        _env.check_platform()


def __getattr__(name: str) -> object:
    if name == "Fabric" and _env.is_windows():
        return _WindowsFabric
    if name in _SUBMODULES:
        return _import_module(f"{__name__}.{name}")
    if name in _HOMES:
        _env.check_platform()
        return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES, "__version__"})
