"""`python -m fabricore.compat`, which takes the place of `python` in a command."""

import os
import runpy
import sys

from fabricore.compat import install
from fabricore.launch.script import rerun

_USAGE = """\
usage: python -m fabricore.compat SCRIPT [ARGUMENT ...]
       python -m fabricore.compat -m MODULE [ARGUMENT ...]

Runs a program that was written for lightning.fabric on fabricore."""


def main(arguments: list[str]) -> int:
    """Run the program as Python would. Returns the exit code, unless the program exits or raises."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    is_module = arguments[:1] == ["-m"]
    command = arguments[1:] if is_module else arguments
    if not command or command[0].startswith("-"):
        return _refuse(_USAGE)
    if not is_module and not os.path.exists(command[0]):
        return _refuse(f"fabricore.compat: there is no file {command[0]!r}. For a module, write `-m {command[0]}`.")
    try:
        install()
    except ModuleNotFoundError as error:
        return _refuse(str(error))
    rerun.wrapper[:] = ["-m", "fabricore.compat"]
    sys.argv = command
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        # `python -m` has put the working directory first on the path, where a script expects its own folder.
        if not getattr(sys.flags, "safe_path", False) and not sys.flags.isolated:
            sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")
    return 0


def _refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
