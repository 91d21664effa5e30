"""Run a function on N PyTorch ranks and let them talk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__: list[str] = []
