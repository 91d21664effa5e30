"""From the user's state, which holds live objects, to the plain data of a checkpoint."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from fabricore._utils.rng import GENERATOR_TYPES, generator_state
from fabricore._utils.tree import NestingError, Stateful, find_leaves, map_leaves
from fabricore.training.dtensor import Sharded
from fabricore.training.module import plain_module
from fabricore.training.per_rank import PerRank, own_state

Filter = Mapping[str, Callable[[str, Any], bool]]


def check_arguments(state: Any, filter: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f'The state must be a dict such as {{"model": model}}, not {type(state).__name__}.')
    if filter is None:
        return
    if not isinstance(filter, Mapping) or not all(map(callable, filter.values())):
        raise TypeError(f'filter must be a dict such as {{"model": lambda name, value: True}}, not {filter!r}.')
    if unknown := [key for key in filter if key not in state]:
        raise ValueError(f"filter has the keys {unknown}, which the state does not. It has {list(state)}.")


def capture(state: Mapping[str, Any], filter: Filter | None, rank: int, world_size: int) -> dict[str, Any]:
    """This rank's view of the state. A filter has no effect on a value that has no entries."""

    def plain(value: Any, keeps: Callable[[str, Any], bool] | None = None) -> Any:
        if isinstance(value, PerRank):
            own = plain(map_leaves(value.obj, GENERATOR_TYPES, generator_state), keeps)
            if find_leaves(own, Sharded):
                raise TypeError("PerRank holds sharded tensors. Put them in the state without it.")
            return own_state(rank, world_size, {"obj": own})
        value = map_leaves(value, (PerRank, Stateful), lambda x: plain(x) if isinstance(x, PerRank) else _state_of(x))
        # `weights_only=True` refuses NumPy's numbers, and a best score is often one.
        value = map_leaves(value, np.number | np.bool_, lambda number: number.item())
        if keeps is None or not isinstance(value, Mapping):
            return value
        return with_items(value, {name: entry for name, entry in value.items() if keeps(name, entry)})

    content = {}
    for key, value in state.items():
        try:
            content[key] = plain(value, (filter or {}).get(key))
        except NestingError as error:
            raise NestingError(f"state[{key!r}] cannot be saved. {error}") from None
    return content


def map_in_key_order(content: dict[str, Any], kind: Any, function: Callable[[Any], Any]) -> dict[str, Any]:
    """`map_leaves` in an order that is the same on ranks that filled their state in different orders."""
    mapped = {key: map_leaves(content[key], kind, function) for key in sorted(content, key=repr)}
    return {key: mapped[key] for key in content}


def _state_of(obj: Any) -> Any:
    if isinstance(obj, nn.Module):
        entries = plain_module(obj).state_dict()
        return with_items(entries, {portable_name(name): value for name, value in entries.items()})
    if isinstance(obj, Optimizer) and hasattr(obj, "consolidate_state_dict"):
        # ZeroRedundancyOptimizer.
        obj.consolidate_state_dict()
        return obj.state_dict() if obj.rank == 0 else {}  # type: ignore[attr-defined]
    return obj.state_dict()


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
