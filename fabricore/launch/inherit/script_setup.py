"""What a script has set up before `launch(fn)` and a rank that is not a fork would lack: carried over, or reported."""

import contextlib
import functools
import importlib
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fabricore._utils import torch_compat
from fabricore.launch.forkserver import usage
from fabricore.launch.forkserver.messages import receive, send
from fabricore.launch.imports import ImportWatcher
from fabricore.launch.inherit.logs import LoggingState
from fabricore.launch.inherit.patches import Suspect
from fabricore.serialization.pickler import Packer, from_bytes

_PLAIN = int | float | str | None
_MOST_NAMED = 10  # One call of a library can replace dozens of functions, and the first few identify it.


@dataclass(frozen=True)
class ScriptSetup:
    """Logging, and those settings of torch that may hold the script's own functions and classes."""

    logging: LoggingState
    # The module and name of each option that is not at its default, with its pickled value or `None`.
    options: list[tuple[str, str, bytes | None]]
    # The same for numbers and text. They are set only if the rank imports the module, which can take seconds.
    plain_options: list[tuple[str, str, object]]
    safe_globals: list[bytes]
    torch_logs: torch_compat.LogSettings

    @classmethod
    def capture(cls) -> "ScriptSetup":
        # An entry may be a pair of an object and its name. torch adds its own when their modules are imported.
        allowed = [
            _pickled(entry)
            for entry in torch.serialization.get_safe_globals()
            if not str(getattr(entry, "__module__", "")).startswith("torch.")
        ]
        options = torch_compat.changed_options()
        return cls(
            LoggingState.capture(),
            [(module, name, _pickled(value)) for module, name, value in options if not isinstance(value, _PLAIN)],
            [(module, name, value) for module, name, value in options if isinstance(value, _PLAIN)],
            [entry for entry in allowed if entry is not None],
            torch_compat.log_settings(),
        )

    def apply(self, watcher: ImportWatcher) -> list[str]:
        """Take it over, after the job's modules are imported. Returns the names of what could not be copied."""
        if self.torch_logs != torch_compat.log_settings():
            torch_compat.set_log_settings(self.torch_logs)
        lost = self.logging.apply(watcher)
        for module, name, plain in self.plain_options:
            watcher.after_import(module, functools.partial(_set_option, module, name, plain))
        for module, name, value in self.options:
            if value is None:
                lost.append(f"{module}.{name}")
            else:
                _set_option(module, name, from_bytes(value))
        for entry in self.safe_globals:
            # If one is missing, `torch.load` names it.
            with contextlib.suppress(Exception):
                torch.serialization.add_safe_globals([from_bytes(entry)])
        return lost


def _set_option(module: str, name: str, value: object) -> None:
    setattr(importlib.import_module(module), name, value)


def _pickled(value: object) -> bytes | None:
    try:
        return Packer(defining=True).pack(value).to_bytes()
    except Exception:
        return None


@dataclass(frozen=True)
class NotInherited:
    """The first rank's report to the caller, which shows it as a warning."""

    names: list[str]

    @property
    def message(self) -> str:
        more = f" and {len(self.names) - _MOST_NAMED} more" if len(self.names) > _MOST_NAMED else ""
        return (
            f"The ranks start without what this process has set up or patched here: "
            f"{', '.join(self.names[:_MOST_NAMED])}{more}. They import modules afresh. Make the change inside the "
            'launched function, or pass a strategy with start_method="popen", such as '
            'DDPStrategy(start_method="popen"), which runs the script again on each rank.'
        )


def report_losses(control: socket.socket, lost: list[str], watcher: ImportWatcher) -> None:
    """On the first rank: receive the caller's suspects, and report those that differ, each when it is imported."""
    by_modules: dict[tuple[str, str], list[Suspect]] = {}
    for suspect in receive(control):
        # One library's patch of another is of no concern to a rank that has the latter only because it was preloaded.
        if not (suspect.must_exist and suspect.module in usage.preloaded):
            by_modules.setdefault((suspect.module, suspect.origin), []).append(suspect)
    pid, names, is_starting = os.getpid(), list(lost), True

    def report() -> None:
        # Only the rank's main thread writes to the control socket. Another's findings go with the next report.
        if names and os.getpid() == pid and threading.current_thread() is threading.main_thread():
            with contextlib.suppress(OSError):
                send(control, NotInherited(names.copy()))
            names.clear()

    def compare(suspects: list[Suspect]) -> None:
        names.extend(suspect.name for suspect in suspects if suspect.differs_here())
        if not is_starting:
            report()

    for (module, origin), suspects in by_modules.items():
        # A library imports a module before it patches it, as setuptools does with distutils, so the comparison waits.
        callback: Callable[[], None] = functools.partial(compare, suspects)
        for patcher in {origin, origin.partition(".")[0]} - {module}:
            callback = watcher.not_during_import(patcher, callback)
        watcher.after_import(module, callback)
    is_starting = False
    report()
