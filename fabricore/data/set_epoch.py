"""Calling `set_epoch` on samplers and datasets, unless the user does.

A call may leave no trace in the object, so it has to be seen as it is made. For that the object gets a subclass of its
own class, which no other object has, and which copies and pickles of it do not keep. What does not work: a wrapper
among the object's attributes would go along into `copy.copy` and there call the original, and one on its class would
change that class for the whole process.
"""

import contextlib
import functools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch.utils import data

from fabricore.data import libraries

Groups = Mapping[str, Sequence[Any]]

_MOST_ENTRIES = 100  # A larger dict is data, and holds no epoch.
_LAST_EPOCH = 1 << 24  # A number that is further above its value of epoch 0 is a seed that was drawn at random.
_set_class = object.__dict__["__class__"].__set__


@dataclass
class _Calls:
    """What is known of the calls of one object's `set_epoch`. Several loaders may share the object."""

    epoch: int | None = None
    # Whether the user has made one since the loader's epoch was last assigned.
    is_users: bool = False
    is_ours_now: bool = False
    # The object's attribute `epoch` after the last call. Assigning to that counts as a call.
    attribute: int | None = None


def has_set_epoch(obj: Any) -> bool:
    return callable(getattr(obj, "set_epoch", None))


def dataset_groups(dataset: Any) -> dict[str, Sequence[Any]]:
    return {f"dataset {number}": [part] for number, part in enumerate(_datasets_with_epochs(dataset))}


def _datasets_with_epochs(dataset: Any) -> list[Any]:
    """The dataset if it has `set_epoch`, and otherwise those that have it inside torch's wrappers of datasets."""
    if has_set_epoch(dataset):
        return [dataset]
    if isinstance(dataset, data.Subset):
        return _datasets_with_epochs(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset | data.ChainDataset) and isinstance(dataset.datasets, Sequence):
        return [found for part in dataset.datasets for found in _datasets_with_epochs(part)]
    return []


def _with_inner(group: Sequence[Any]) -> list[Any]:
    """The objects, and those in their attributes to which they may pass the epoch on."""
    return libraries.reachable(
        group, lambda obj: [value for value in getattr(obj, "__dict__", {}).values() if has_set_epoch(type(value))]
    )


def _number(value: Any) -> int | None:
    """Epochs that workers must see are kept in shared tensors or in a `multiprocessing.Value`."""
    if isinstance(value, torch.Tensor):
        value = value.item() if value.numel() == 1 and value.is_cpu else None
    elif isinstance(value, np.ndarray):
        value = value.item() if value.size == 1 else None
    elif type(value).__module__.startswith(("multiprocessing.sharedctypes", "ctypes")):
        value = getattr(value, "value", None)
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else None


def _parts_of(value: Any) -> Mapping[Any, Any]:
    """Where it may keep a number. A generator keeps its seed."""
    if isinstance(value, dict):
        return value if len(value) <= _MOST_ENTRIES else {}
    if isinstance(value, torch.Generator):
        return {"seed": value.initial_seed()}
    if isinstance(value, np.random.Generator):
        return {"seed": getattr(getattr(value.bit_generator, "seed_seq", None), "entropy", None)}
    members = (member for cls in type(value).__mro__ if "__slots__" in vars(cls) for member in vars(cls).items())
    slots = {name: getattr(value, name, None) for name, member in members if type(member) is MemberDescriptorType}
    return {**slots, **getattr(value, "__dict__", {})}


def _numbers_in(obj: Any) -> dict[Any, int]:
    """Those in its attributes, and in the objects that these hold, such as a dict of its state."""
    found: dict[Any, int | None] = {}
    for place, part in enumerate(_with_inner([obj])):
        for name, value in _parts_of(part).items():
            found[place, name] = _number(value)
            found |= {(place, name, key): _number(inner) for key, inner in _parts_of(value).items()}
    return {key: number for key, number in found.items() if number is not None}


def _calls_of(obj: Any) -> _Calls:
    """From the first time that this is asked, the object's calls are recorded."""
    if isinstance(calls := vars(type(obj)).get("_fabricore_calls"), _Calls):
        if calls.attribute != (attribute := _number(getattr(obj, "epoch", None))) and not calls.is_ours_now:
            calls.epoch, calls.attribute, calls.is_users = attribute, attribute, True
        return calls
    calls = _Calls(attribute=_number(getattr(obj, "epoch", None)))
    # Some classes allow no subclass. Their objects are always told the epoch.
    with contextlib.suppress(Exception):
        _set_class(obj, _recording_class(type(obj), calls))
    return calls


def _recording_class(plain: Any, calls: _Calls) -> type:
    def set_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if calls.is_ours_now and calls.is_users:
            # An outer object is passing on our epoch.
            return None
        # A wrapper may have the method through `__getattr__`.
        method = getattr(super(recording, self), "set_epoch", None) or plain.__getattr__(self, "set_epoch")
        result = method(*args, **kwargs)
        calls.epoch = _number(next(iter((*args, *kwargs.values())), None))
        calls.attribute = _number(getattr(self, "epoch", None))
        calls.is_users |= not calls.is_ours_now
        return result

    def reduce(self: Any, protocol: int) -> Any:
        _set_class(self, plain)
        try:
            return self.__reduce_ex__(protocol)
        finally:
            _set_class(self, recording)

    members = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__slots__": (), "__class__": property(lambda _: plain), "__reduce_ex__": reduce}
    members["set_epoch"] = functools.wraps(getattr(plain, "set_epoch", set_epoch))(set_epoch)
    recording: Any = type(plain)(plain.__name__, (plain,), {**members, "_fabricore_calls": calls})
    return recording  # type: ignore[no-any-return]


def _tell(group: Sequence[Any], epoch: int) -> None:
    records = [(obj, _calls_of(obj)) for obj in _with_inner(group)]
    for _, calls in records:
        calls.is_ours_now = True
    try:
        for obj in group:
            obj.set_epoch(epoch)
    finally:
        for obj, calls in records:
            calls.is_ours_now, calls.attribute = False, _number(getattr(obj, "epoch", None))


def _tell_first_epoch(group: Sequence[Any], epoch: int) -> int:
    """Returns the epoch that the group had at set-up, which it keeps, or else `epoch`.

    No call before the set-up was seen. But a number that the object keeps may go up by one with each epoch.
    """
    before = _numbers_in(group[0])
    _tell(group, epoch)
    after = _numbers_in(group[0])
    if not (fallen := [key for key, number in after.items() if 0 < before.get(key, number) - number < _LAST_EPOCH]):
        return epoch
    _tell(group, epoch + 1)
    later = _numbers_in(group[0])
    counters = [key for key in fallen if later.get(key) == after[key] + 1]
    epoch += min((before[key] - after[key] for key in counters), default=0)
    _tell(group, epoch)
    return epoch


class EpochTeller:
    """Each method takes the loader's objects that have `set_epoch`, in named groups.

    A sampler and those that it is built on are one group, since the outer one may pass the user's epoch on.
    """

    def __init__(self, groups: Groups) -> None:
        # By group: the epoch that it gets in the loader's epoch 0, once that is known.
        self._offsets: dict[str, int] = {}
        self.watch(groups)

    def watch(self, groups: Groups) -> None:
        for group in groups.values():
            for obj in _with_inner(group):
                _calls_of(obj)

    def state_dict(self, groups: Groups) -> dict[str, Any]:
        """The epochs that the user has set in the groups, and in objects inside them. `None` stands for none."""
        state: dict[str, Any] = {"users": {}, "inner": {}, "offsets": dict(self._offsets)}
        for name, group in groups.items():
            records = [_calls_of(obj) for obj in _with_inner(group)]
            if any(calls.is_users for calls in records):
                kind = "users" if any(calls.is_users for calls in records[: len(group)]) else "inner"
                state[kind][name] = [calls.epoch if calls.is_users else None for calls in records]
        return state

    def load_state_dict(self, groups: Groups, state: Mapping[str, Any] | None) -> None:
        """Call this after the objects have loaded their own states, whose changes are then not taken for the user's."""
        for group in groups.values():
            _disown(_with_inner(group))
        if state is not None:
            self._offsets = dict(state["offsets"])
            for name, epochs in (state["users"] | state.get("inner", {})).items():
                for obj, epoch in zip(_with_inner(groups.get(name, ())), epochs, strict=False):
                    if epoch is not None:
                        obj.set_epoch(epoch)

    def take_back(self, groups: Groups) -> None:
        """The user has chosen the loader's epoch, which from now on is that of all its objects."""
        self._offsets = {name: libraries.first_epoch_of(group[0]) for name, group in groups.items()}
        self.load_state_dict(groups, None)

    def tell(self, groups: Groups, epoch: int, users: Mapping[str, Any]) -> dict[str, int]:
        """Tell all groups but those in `users`. Returns the epoch that each group has now, where that is known."""
        epochs = {}
        for name, group in groups.items():
            first, known = libraries.first_epoch_of(group[0]), _calls_of(group[0]).epoch
            if name not in users and not libraries.is_unshuffled_stream(group[0]):
                # Loading a sampler's state may have changed its attribute `epoch`.
                _disown(group)
                if name not in self._offsets and epoch == 0 and known is None:
                    self._offsets[name] = _tell_first_epoch(group, first)
                else:
                    _tell(group, epoch + self._offsets.setdefault(name, first))
                epochs[name] = epoch + self._offsets[name]
            elif known is not None:
                epochs[name] = known
        return epochs


def _disown(objects: Sequence[Any]) -> None:
    for obj in objects:
        _calls_of(obj).is_users = False


def set_epochs_in_worker(dataset: Any, epochs: Mapping[str, int]) -> None:
    """A persistent worker has a copy of the dataset from the epoch in which it was started."""
    for name, group in dataset_groups(dataset).items():
        if name in epochs and _calls_of(group[0]).epoch != epochs[name]:
            _disown(group)
            _tell(group, epochs[name])
