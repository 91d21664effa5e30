"""Helpers for nested data."""

from dataclasses import is_dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from fabricore._utils.tree import duck_type, move_to

# Dataclasses are left to `move_to`, because `apply_to_collection` does not change the fields of a frozen one.
_Movable = duck_type("Movable", lambda value: callable(getattr(type(value), "to", None)) or is_dataclass(value))


class AttributeDict(dict[Any, Any]):
    """A dict whose items are also its attributes.

    Example:
        >>> state = AttributeDict(step=0)
        >>> state.step += 1
        >>> state["step"]
        1
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This {type(self).__name__} has no item {name!r}. It has {list(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]


def move_data_to_device(batch: Any, device: torch.device | str | int) -> Any:
    """Move each tensor in nested data, and each other object that has a `to` method.

    Args:
        batch: Dicts, lists, tuples, sets and dataclasses are rebuilt, and other values are kept.
        device: Where to.

    Example:
        ```python
        batch = move_data_to_device({"image": image, "names": names}, "cpu")
        ```
    """
    return apply_to_collection(batch, _Movable, move_to, torch.device(device))
