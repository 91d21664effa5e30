"""From the user's state, which holds live objects, to the data of a checkpoint."""

import dataclasses
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from fabricore._utils import torch_compat
from fabricore._utils.rng import GENERATOR_TYPES, generator_state
from fabricore._utils.tree import (
    NestingError,
    Path,
    Stateful,
    duck_type,
    find_leaves,
    map_leaves,
    map_with_paths,
    name_path,
)
from fabricore.checkpoint.format import EXTRAS
from fabricore.checkpoint.plain_data import attributes_of
from fabricore.errors import UsageError
from fabricore.training.dtensor import Sharded, is_fsdp_unit
from fabricore.training.module import plain_module
from fabricore.training.optimizer import FabricOptimizer, pending_gradients
from fabricore.training.per_rank import PerRank, own_state
from fabricore.training.unfilled import require_filled

Filter = Mapping[str, Callable[[str, Any], bool]]


def is_record(value: Any) -> bool:
    """Whether this is a namespace or a dataclass, whose attributes are like the entries of a dict."""
    is_dataclass = dataclasses.is_dataclass(type(value)) and not isinstance(value, Mapping | list | tuple)
    return is_dataclass or isinstance(value, Namespace | SimpleNamespace)


def as_container(value: Any) -> Any:
    """A record as a dict and a deque as a list, which the tree walker can enter."""
    return attributes_of(value) if is_record(value) else list(value) if isinstance(value, deque) else value


# Such a holder is stored as a dict or list, so that every later step finds what it holds.
Holder = duck_type(
    "Holder",
    lambda value: (
        (inner := as_container(value)) is not value and bool(find_leaves(inner, (PerRank, Stateful, Sharded)))
    ),
)
_LIVE = (PerRank, Stateful, Holder)


def check_arguments(state: Any, filter: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f'The state must be a dict such as {{"model": model}}, not {type(state).__name__}.')
    if filter is None:
        return
    if not isinstance(filter, Mapping) or not all(map(callable, filter.values())):
        raise TypeError(f'filter must be a dict such as {{"model": lambda name, value: True}}, not {filter!r}.')
    if unknown := [key for key in filter if key not in state]:
        raise ValueError(f"filter has the keys {unknown}, which the state does not. It has {list(state)}.")


class Capture:
    """This rank's view of the state. A filter has no effect on a value that has no entries.

    Attributes:
        content: The entries, with each object's `state_dict` in its place.
        modules: Those of the state, as the user gave them.
        consolidated: The parts of `content` in which rank 0 has the state of all ranks.
    """

    def __init__(self, state: Mapping[str, Any], filter: Filter | None, rank: int, world_size: int) -> None:
        check_arguments(state, filter)
        self._rank, self._world_size = rank, world_size
        self.modules: list[nn.Module] = []
        self.consolidated: list[Any] = []
        # By the place of each optimizer in the state.
        self._gradients: dict[str, Any] = {}
        self.content: dict[str, Any] = {}
        for key, value in state.items():
            try:
                self.content[key] = self._plain(value, f"state[{key!r}]", (filter or {}).get(key))
            except NestingError as error:
                raise NestingError(f"state[{key!r}] cannot be saved. {error}") from None
        self.content[EXTRAS] = {"gradients": dict(sorted(self._gradients.items()))} if self._gradients else {}
        units = (layer for module in self.modules for layer in module.modules() if is_fsdp_unit(layer))
        if self._gradients and any(map(torch_compat.has_unreduced_gradients, units)):
            raise UsageError(
                "The save would lose the gradients of an accumulation, which FSDP keeps to itself after a pass with "
                "`set_requires_gradient_sync(False)`. Save after `optimizer.step()`."
            )

    def _plain(self, value: Any, name: str, keeps: Callable[[str, Any], bool] | None = None) -> Any:
        if isinstance(value, PerRank):
            own = self._plain(map_leaves(value.obj, GENERATOR_TYPES, generator_state), name, keeps)
            if find_leaves(own, Sharded):
                raise TypeError("PerRank holds sharded tensors. Put them in the state without it.")
            return own_state(self._rank, self._world_size, {"obj": own})

        def of_leaf(path: Path, leaf: Any) -> Any:
            return self._plain(leaf, name + name_path(path)) if isinstance(leaf, _LIVE) else leaf

        is_consolidated = isinstance(value, Optimizer) and hasattr(value, "consolidate_state_dict")
        if isinstance(value, Stateful):
            value = self._state_of(value, name, is_consolidated)
        elif isinstance(value, Holder):
            value = self._plain(as_container(value), name)
        elif find_leaves(value, _LIVE):
            value = map_with_paths(value, of_leaf, lambda node: isinstance(node, _LIVE))
        # A best score is often one of NumPy's numbers, and a tensor would be a poor form for it.
        value = map_leaves(value, np.number | np.bool_, lambda number: number.item())
        if keeps is not None and isinstance(value, Mapping):
            value = with_items(value, {key: entry for key, entry in value.items() if keeps(key, entry)})
        if is_consolidated:
            self.consolidated.append(value)
        return value

    def _state_of(self, obj: Any, name: str, is_consolidated: bool) -> Any:
        if isinstance(obj, nn.Module):
            self.modules.append(obj)
            require_filled(plain_module(obj))
            entries = plain_module(obj).state_dict()
            return with_items(entries, {portable_name(key): value for key, value in entries.items()})
        # Of another optimizer, nothing tells whether a step has used the gradients.
        if type(obj) is FabricOptimizer:
            self._gradients[name] = pending_gradients(obj)
        if is_consolidated:
            # ZeroRedundancyOptimizer.
            obj.consolidate_state_dict()
            return obj.state_dict() if obj.rank == 0 else {}
        return obj.state_dict()


def map_in_key_order(content: dict[str, Any], kind: Any, function: Callable[[Any], Any]) -> dict[str, Any]:
    """`map_leaves` in an order that is the same on ranks that filled their state in different orders."""
    mapped = {key: map_leaves(content[key], kind, function) for key in sorted(content, key=repr)}
    return {key: mapped[key] for key in content}


def portable_name(name: str) -> str:
    """A checkpoint must not depend on which layers were compiled."""
    return name.replace("_orig_mod.", "")


def with_items(original: Mapping[str, Any], items: dict[str, Any]) -> dict[str, Any]:
    """Other items, with the versions that a module's `state_dict` carries as an attribute."""
    if not isinstance(original, OrderedDict):
        return items
    result = OrderedDict(items)
    vars(result).update(vars(original))
    return result
