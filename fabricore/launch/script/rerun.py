"""What script mode needs to know of how this program was started. It imports no torch, so it can be loaded early."""

import os

# The directory at import. The script may change directory before it launches, and its copies will do the same.
try:
    first_directory: str | None = os.getcwd()
except FileNotFoundError:
    first_directory = None

# The interpreter's arguments that go before the script, if a module such as `fabricore.compat` runs it.
wrapper: list[str] = []
