"""Calling `set_epoch` on samplers and datasets, unless the user does.

The user's calls are not intercepted, since that would mean patching the object. They show in its attributes.
"""

import contextlib
import inspect
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from fabricore.data import libraries

# By object: its `_reading` when we last set its epoch, or `_USERS`. Several loaders may share a dataset or sampler.
_last_readings = WeakIdKeyDictionary()
_USERS = "set by the user"


def has_set_epoch(obj: Any) -> bool:
    return callable(getattr(obj, "set_epoch", None))


def datasets_with_epochs(dataset: Any) -> list[Any]:
    """The dataset if it has `set_epoch`, and otherwise those that have it inside torch's wrappers of datasets."""
    if has_set_epoch(dataset):
        return [dataset]
    if isinstance(dataset, data.Subset):
        return datasets_with_epochs(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset | data.ChainDataset) and isinstance(dataset.datasets, Sequence):
        return [found for part in dataset.datasets for found in datasets_with_epochs(part)]
    return []


def _number(value: Any) -> int | None:
    """Epochs that workers must see are kept in shared tensors or in a `multiprocessing.Value`."""
    if isinstance(value, torch.Tensor):
        return int(value) if value.numel() == 1 else None
    if type(value).__module__.startswith(("multiprocessing", "ctypes")):
        value = getattr(value, "value", None)
    return int(value) if isinstance(value, numbers.Integral) else None


def _names_in_set_epoch(obj: Any) -> list[str]:
    """The attributes of `obj` that its `set_epoch` mentions."""
    names: list[str] = []
    for cls in type(obj).__mro__:
        if inspect.isfunction(method := vars(cls).get("set_epoch")):
            mentioned = inspect.unwrap(method).__code__.co_names
            names += mentioned
            if "set_epoch" not in mentioned:
                # It does not call that of a base class.
                break
    return [name for name in names if name in getattr(obj, "__dict__", ()) or hasattr(type(obj), name)]


def _epoch_of(obj: Any) -> int | None:
    names = ["epoch", *(name for name in _names_in_set_epoch(obj) if name.lower().endswith("epoch"))]
    epochs = (_number(getattr(obj, name, None)) for name in names if "per_epoch" not in name)
    return next((epoch for epoch in epochs if epoch is not None), None)


def _reading(obj: Any) -> Any:
    """A value that changes when `set_epoch` is called with another epoch."""
    if (epoch := _epoch_of(obj)) is not None:
        # Our own sampler also shows a call with the epoch that it has.
        return epoch, getattr(obj, "set_epoch_calls", None)
    values = [getattr(obj, name, None) for name in _names_in_set_epoch(obj)]
    return [
        value.initial_seed()
        if isinstance(value, torch.Generator)
        else len(value)
        if type(value) is list
        else _number(value)
        for value in values
    ]


def _record(obj: Any, reading: Any) -> None:
    # An object with slots may have no weak references. It is then always told the epoch.
    with contextlib.suppress(TypeError):
        _last_readings[obj] = reading


def _recorded(obj: Any) -> Any:
    with contextlib.suppress(TypeError):
        return _last_readings.get(obj)
    return None


def _is_users(obj: Any) -> bool:
    """Once the user has set an object's epoch it stays theirs, since a call with the same epoch cannot be seen."""
    if (last := _recorded(obj)) is not None and last != _reading(obj):
        _record(obj, _USERS)
        return True
    return False


class EpochSetter:
    """Each method takes the loader's objects that have `set_epoch`, in named groups.

    A sampler and those that it is built on are one group, since the outer one may pass the user's epoch on.
    """

    def __init__(self, groups: Mapping[str, Sequence[Any]]) -> None:
        # An object that comes with an epoch counts on from it.
        self._offsets: dict[str, int] = {}
        for name, group in groups.items():
            if all(_recorded(obj) is None for obj in group):
                self._offsets[name] = max(_epoch_of(group[0]) or 0, libraries.first_epoch_of(group[0]))
                self._observe(group)

    def _observe(self, group: Sequence[Any]) -> None:
        for obj in group:
            _record(obj, _reading(obj))

    def state_dict(self, groups: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """The epochs that the user has set. One that cannot be read is `None`."""
        users = {name: group for name, group in groups.items() if any(_is_users(obj) for obj in group)}
        epochs = {name: [_epoch_of(obj) for obj in group] for name, group in users.items()}
        return {"users": epochs, "offsets": dict(self._offsets)}

    def load_state_dict(self, groups: Mapping[str, Sequence[Any]], state: Mapping[str, Any] | None) -> None:
        """Call this after the objects have loaded their own states, whose changes are then not taken for the user's."""
        if state is not None:
            self._offsets = dict(state["offsets"])
        for name, group in groups.items():
            self._observe(group)
            for obj, epoch in zip(group, state["users"].get(name, ()) if state else (), strict=False):
                if epoch is not None:
                    obj.set_epoch(epoch)
                    _record(obj, _USERS)

    def take_back(self, groups: Mapping[str, Sequence[Any]]) -> None:
        """The user has chosen the loader's epoch, which from now on is that of all its objects."""
        self._offsets = {name: libraries.first_epoch_of(group[0]) for name, group in groups.items()}
        for group in groups.values():
            self._observe(group)

    def set_epoch(self, groups: Mapping[str, Sequence[Any]], epoch: int, users: Mapping[str, Any]) -> dict[str, int]:
        """Tell all groups but those in `users`. Returns the epoch that each group has now, where that is known."""
        epochs = {}
        for name, group in groups.items():
            if name not in users and not libraries.is_unshuffled_stream(group[0]):
                epochs[name] = epoch + self._offsets.get(name, libraries.first_epoch_of(group[0]))
                for obj in group:
                    obj.set_epoch(epochs[name])
            elif (chosen := _epoch_of(group[0])) is not None:
                epochs[name] = chosen
        for name in groups.keys() - users.keys():
            self._observe(groups[name])
        return epochs

    def end_loop(self, groups: Mapping[str, Sequence[Any]]) -> None:
        """Without an attribute for the epoch, what iterating changes cannot be told from what `set_epoch` does."""
        for group in groups.values():
            self._observe([obj for obj in group if isinstance(_recorded(obj), list)])


def dataset_group(number: int) -> str:
    return f"dataset {number}"


def set_epochs_in_worker(dataset: Any, epochs: Mapping[str, int]) -> None:
    """A persistent worker has a copy of the dataset from the epoch in which it was started."""
    for number, part in enumerate(datasets_with_epochs(dataset)):
        if (epoch := epochs.get(dataset_group(number))) is not None and _epoch_of(part) != epoch:
            part.set_epoch(epoch)
