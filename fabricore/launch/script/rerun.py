"""What script mode needs to know of how this program was started. It imports no torch, so it can be loaded early."""

import os
import sys

# The directory at import. The script may change directory before it launches, and its copies will do the same.
try:
    first_directory: str | None = os.getcwd()
except FileNotFoundError:
    first_directory = None

# The interpreter's arguments that go before the script, if a module such as `fabricore.compat` runs it.
wrapper: list[str] = []


def first_arguments(module: str, file: str) -> list[str]:
    """The script's arguments as they were typed. It may have changed `sys.argv` since, and its copies will do the same.

    They follow the name of the module or file, whatever comes before that, such as `-X dev` or `-m pdb`.
    """
    names = {module, f"{module}.__main__", f"-m{module}", os.path.basename(file)} - {"", "-m"}
    for position, word in enumerate(sys.orig_argv[1:], 1):
        if os.path.basename(os.path.normpath(word)) in names:
            return sys.orig_argv[position + 1 :]
    # Another program has run the script with `runpy`, and has made up its arguments.
    return sys.argv[1:]
