"""Unwrapping what a launched function returns, so that it works in the caller, where there are no ranks."""

import copy
from typing import Any

from fabricore._utils import torch_compat
from fabricore._utils.tree import NestingError, duck_type, find_leaves, map_leaves
from fabricore.collectives import Collective
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import Call
from fabricore.data.loader import FabricDataLoader, plain_loader
from fabricore.training.dtensor import Sharded, is_sharded, whole_copy
from fabricore.training.module import FabricModule, whole_module
from fabricore.training.optimizer import FabricOptimizer

_ALIKE = "Sharded tensors are put together when they are returned, so every rank must return them."


def is_wrapped(obj: object) -> bool:
    """Whether this is a module, optimizer or loader that a `Fabric` has set up."""
    return isinstance(torch_compat.uncompiled(obj), FabricModule | FabricOptimizer | FabricDataLoader)


_TiedToRanks = duck_type("TiedToRanks", lambda value: is_wrapped(value) or is_sharded(value))


def plain_result(result: Any, collective: Collective) -> Any:
    """With plain modules, optimizers and loaders, and whole tensors."""
    try:
        bound = {id(leaf): torch_compat.uncompiled(leaf) for leaf in find_leaves(result, _TiedToRanks)}
    except (NestingError, RecursionError):
        # It refers to itself. Pickling unwraps modules too.
        return result
    if shapes := [tuple(tensor.shape) for leaf in bound.values() for tensor in _shards_in(leaf)]:
        resolve_communicator(collective).barrier(Call("return", f"sharded tensors {shapes}", _ALIKE, _ALIKE))
    copies: dict[int, Any] = {}
    plain = {key: _plain(leaf, copies) for key, leaf in bound.items()}
    return map_leaves(result, _TiedToRanks, lambda leaf: plain[id(leaf)]) if plain else result


def _shards_in(leaf: Any) -> list[Any]:
    """Apart from those of a module, which gathers its own."""
    if isinstance(leaf, FabricOptimizer):
        leaf = [leaf.param_groups, [leaf.state.get(p) for group in leaf.param_groups for p in group["params"]]]
    return find_leaves(leaf, Sharded)


def _plain(leaf: Any, copies: dict[int, Any]) -> Any:
    if isinstance(leaf, FabricModule):
        return whole_module(leaf, copies)
    if isinstance(leaf, FabricDataLoader):
        return plain_loader(leaf)
    wholes = [whole_copy(tensor, copies) for tensor in _shards_in(leaf)]
    if isinstance(leaf, FabricOptimizer):
        # Through the memo, the copy works on the parameters of the module that comes back with it.
        return copy.deepcopy(leaf.optimizer, copies) if wholes else leaf.optimizer
    return wholes[0]
