"""Every name of Lightning's that `install` replaces. Nothing else is patched."""

import functools
import os
import sys
import warnings
from typing import Any

import lightning
import lightning_utilities
from lightning.fabric import fabric as fabric_module
from lightning.fabric.connector import _Connector
from lightning.fabric.plugins import collectives

from fabricore._utils.stack import pass_over
from fabricore.collectives import TorchCollective
from fabricore.compat import connector
from fabricore.compat.fabric import Fabric

# The layer overrides private methods of Lightning's, which another release may have changed.
_TESTED_RELEASE = "2.6"


@functools.cache
def replace() -> None:
    """Patch Lightning, which has been imported. Only the first call does anything."""
    if lightning.__version__.split(".")[:2] != _TESTED_RELEASE.split("."):
        warnings.warn(
            f"fabricore.compat is tested with Lightning {_TESTED_RELEASE}, and this is {lightning.__version__}.",
            stacklevel=1,
        )
    pass_over(*(os.path.dirname(package.__file__ or "") + os.sep for package in (lightning, lightning_utilities)))
    collectives.Collective.register(TorchCollective)
    replacements: dict[type, type] = {
        fabric_module.Fabric: Fabric,
        # A `Fabric` that was imported before `install` finds its strategy through this too.
        _Connector: connector.Connector,
        collectives.TorchCollective: TorchCollective,
        **{cls: _refusing(cls) for cls in connector.UNSUPPORTED},
    }
    # Lightning offers most classes under several paths. The Trainer, in `lightning.pytorch`, is left alone.
    for name, module in sys.modules.copy().items():
        if name == "lightning" or (f"{name}.".startswith("lightning.fabric.") and name != _Connector.__module__):
            for original, replacement in replacements.items():
                if vars(module).get(original.__name__) is original and not _is_used_inside(name, original):
                    setattr(module, original.__name__, replacement)


def _is_used_inside(module: str, cls: type) -> bool:
    """Whether the module only imports an unsupported class for its own `isinstance` checks, which must still hold."""
    return cls in connector.UNSUPPORTED and not f"{cls.__module__}.".startswith(f"{module}.")


def _refusing(cls: type) -> type:
    """A stand-in for imports and `isinstance`. The original would tell the user to install a library in vain."""

    def refuse(self: Any, *args: Any, **kwargs: Any) -> None:
        raise connector.unsupported(cls)

    return type(cls.__name__, (cls,), {"__init__": refuse, "__module__": cls.__module__})
