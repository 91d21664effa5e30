"""The `fabricore` command."""

from fabricore.cli.commands import main

__all__ = ["main"]
