"""Running code that was written for `lightning.fabric` on fabricore, without an edit.

Lightning keeps what is local to a process: its arguments, precision plugins, wrappers and loggers. So those behave as
they always did. What involves several ranks is fabricore's: the launch, the collectives, DDP and sharding.
"""

import importlib
import importlib.util

from fabricore.launch.imports import ImportWatcher

__all__ = ["install"]


def install() -> None:
    """Make every `lightning.fabric.Fabric` of this process run on fabricore from now on. May be repeated.

    Call it before the script imports names from Lightning. This imports neither Lightning nor torch, so the script can
    still set their variables first. `python -m fabricore.compat train.py` does the same without an edit.

    Raises:
        ModuleNotFoundError: If Lightning is not installed.

    Example:
        ```python
        import fabricore.compat

        fabricore.compat.install()

        from lightning.fabric import Fabric
        ```
    """
    if importlib.util.find_spec("lightning") is None:
        raise ModuleNotFoundError(
            "fabricore.compat runs on top of Lightning, which is not installed. Run `pip install lightning`, or import "
            "`Fabric` from fabricore.",
            name="lightning",
        )
    ImportWatcher().after_import("lightning", lambda: importlib.import_module("fabricore.compat.names").replace())


def prepare_rank() -> None:
    """`install` for a fresh rank, whose job is about to be unpickled.

    That imports this package's modules. If one of them were first to import Lightning, the replacement would need it
    while it is half imported.
    """
    install()
    importlib.import_module("lightning")
