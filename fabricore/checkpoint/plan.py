"""From the plain data of a checkpoint into the user's live objects."""

import functools
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from enum import Enum
from numbers import Number
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabricore._utils.rng import GENERATOR_TYPES, set_generator_state
from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.tree import Path, Stateful, duck_type, find_leaves, map_leaves, map_with_paths
from fabricore.checkpoint.state import portable_name, with_items
from fabricore.training.dtensor import Sharded, is_sharded
from fabricore.training.module import plain_module
from fabricore.training.optimizer import FabricOptimizer
from fabricore.training.per_rank import PerRank, SavedPerRank

# An optimizer may hold such a tensor, and would go on with the old one if it were replaced.
_Trainable = duck_type(
    "Trainable",
    lambda value: (
        isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad and value.is_leaf)
    ),
)


class LazyTensor:
    """A tensor that is still on disk."""

    def __init__(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.key, self.shape, self.dtype = key, shape, dtype


class Fetch(Protocol):
    def __call__(self, saved: Tensor | LazyTensor, like: Tensor | None = None, in_place: bool = False) -> Tensor:
        """The tensor that will hold `saved`: whole, or sharded as `like` is, or with `in_place` `like` itself."""


def has_shards(state: Any) -> bool:
    def tensors_of(obj: Any) -> Any:
        if isinstance(obj, Optimizer):
            return _parameters(obj)
        return list(obj.parameters()) if isinstance(obj, nn.Module) else []

    return bool(find_leaves(map_leaves(state, Stateful, tensors_of), Sharded))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _counterpart(live: Any, path: Path) -> Any:
    """What `live` holds where the saved state holds `path`, or `None` if their structures differ."""
    for container, key in path:
        if isinstance(container, Mapping) and isinstance(live, Mapping):
            live = live.get(key)
        elif isinstance(container, list) and isinstance(live, list) and len(container) == len(live):
            live = live[key]
        else:
            return None
    return live


class LoadPlan:
    """Checks all that is to be loaded, and changes nothing before the fetched tensors are read and `apply` is called.

    Args:
        fetch: The reader's.
        strict: Whether a key that the checkpoint lacks is an error.
        source: Names the checkpoint in messages.
        in_parts: Whether the state has sharded tensors.
        rank: This rank's global rank, whose part of a `PerRank` is loaded.
        world_size: The number of ranks.
    """

    def __init__(self, fetch: Fetch, strict: bool, source: str, in_parts: bool, rank: int, world_size: int) -> None:
        self._fetch, self._strict, self._source, self._in_parts = fetch, strict, source, in_parts
        self._rank, self._world_size = rank, world_size
        self._changes: list[Callable[[], object]] = []
        self._assignments: list[tuple[Any, Any, Any]] = []

    def apply(self) -> None:
        for change in self._changes:
            change()
        # Last, so that a counter does not move if a module refuses its weights.
        for container, key, value in self._assignments:
            container[key] = value

    def add_entries(self, state: Any, saved: Any, path: str = "state") -> None:
        """For a dict or list of the user's. Objects with a `state_dict` load theirs, and the rest is replaced."""
        is_dict = isinstance(state, Mapping)
        if not isinstance(saved, Mapping if is_dict else list | tuple):
            raise TypeError(
                f"{self._source} holds a {type(saved).__name__} for {path}. For bare weights use `load_raw`."
            )
        keys, there = (list(state), saved) if is_dict else (list(range(len(state))), range(len(saved)))
        if self._strict and (missing := [key for key in keys if key not in there]):
            raise KeyError(
                f"{path} has the keys {missing}, which {self._source} does not. It has {list(there)[:20]}. "
                "To load what is there, pass strict=False."
            )
        self._warn_unless_any_key_matches(keys, there, path)
        for key in filter(there.__contains__, keys):
            value, name = state[key], f"{path}[{key!r}]"
            if isinstance(value, PerRank):
                self._add_per_rank(value, saved[key], name)
                continue
            entry = self.own_part(saved[key])
            if isinstance(entry, SavedPerRank):
                self._warn(f"{name} was saved by rank, at another world size, and is not loaded. Wrap it in `PerRank`.")
            elif not self._add_in_place(value, entry, name) and isinstance(state, MutableMapping | list):
                self._assignments.append((state, key, self.read(entry, value)))

    def own_part(self, saved: Any) -> Any:
        """This rank's value if `saved` is a `PerRank` of as many ranks as there are now, and otherwise `saved`."""
        is_own = isinstance(saved, SavedPerRank) and saved["world_size"] == self._world_size
        return saved["by_rank"][self._rank]["obj"] if is_own else saved

    def _add_in_place(self, value: Any, saved: Any, path: str) -> bool:
        """Returns false for a plain value, which is to be replaced."""
        if isinstance(value, Stateful):
            self.add_object(value, saved, path)
        elif isinstance(value, _Trainable) and isinstance(saved, Tensor | LazyTensor):
            if tuple(saved.shape) != value.shape:
                self._warn(
                    f"{path} is {tuple(value.shape)}, and {tuple(saved.shape)} in {self._source}. So it is replaced, "
                    "and an optimizer that holds it goes on with the old one."
                )
                return False
            self._add_copy(value, saved)
        elif isinstance(value, Mapping | list | tuple) and (
            find_leaves(value, (Stateful, PerRank)) or (find_leaves(value, _Trainable) and _has_same_keys(value, saved))
        ):
            self.add_entries(value, saved, path)
        else:
            return False
        return True

    def _add_copy(self, tensor: Tensor, saved: Tensor | LazyTensor) -> None:
        target = tensor.detach()
        self._changes.append(functools.partial(target.copy_, self.read(saved, target, in_place=True)))

    def _add_per_rank(self, holder: PerRank[Any], saved: Any, path: str) -> None:
        if not isinstance(saved, SavedPerRank):
            if self._world_size > 1:
                self._warn(f"{path} was saved without `PerRank`, so every rank gets the value of rank 0.")
        else:
            if saved["world_size"] != self._world_size:
                self._warn(
                    f"{path} was saved by {saved['world_size']} rank(s), and now there are {self._world_size}. Each "
                    "rank that was there then gets its own back, and the others keep what they have. "
                    "`fabric.load(path)` returns the parts of all ranks."
                )
            if self._rank not in saved["by_rank"]:
                return
            saved = saved["by_rank"][self._rank]["obj"]
        self._add_own(vars(holder), "obj", saved, path)

    def _add_own(self, container: Any, key: Any, saved: Any, path: str) -> None:
        """Users hold the object inside a `PerRank`, not the wrapper. So whatever can change in place does."""
        obj = container[key]
        if isinstance(obj, GENERATOR_TYPES):
            self._changes.append(functools.partial(set_generator_state, obj, self.read(saved)))
        elif (
            isinstance(obj, Mapping | list | tuple) and find_leaves(obj, GENERATOR_TYPES) and _has_same_keys(obj, saved)
        ):
            for inner in obj if isinstance(obj, Mapping) else range(len(obj)):
                self._add_own(obj, inner, saved[inner], f"{path}[{inner!r}]")
        elif (
            isinstance(obj, Tensor)
            and isinstance(saved, Tensor)
            and (obj.shape, obj.dtype) == (saved.shape, saved.dtype)
        ):
            self._add_copy(obj, saved)
        elif not self._add_in_place(obj, saved, path):
            value = self.read(saved)
            if (refill := _refill_of(obj, value)) is not None:
                self._changes.append(refill)
            elif isinstance(container, MutableMapping | list):
                self._assignments.append((container, key, value))

    def _warn_unless_any_key_matches(self, keys: Any, there: Any, path: str) -> None:
        if not self._strict and keys and not any(key in there for key in keys):
            self._warn(
                f"Nothing was loaded into {path}, because none of its keys is in {self._source}. It has "
                f"{list(keys)[:3]} among others, and the checkpoint has {list(there)[:3]}."
            )

    def _warn(self, message: str) -> None:
        warn_once_for_job(self._rank, message)

    def add_object(self, obj: Any, saved: Any, path: str) -> None:
        if isinstance(saved, Stateful):
            # Lightning takes the `state_dict` only of top-level entries, and pickles nested objects whole.
            saved = saved.state_dict()
        if isinstance(obj, nn.Module):
            module = plain_module(obj)
            entries = self._module_state(module, saved, path)
            self._changes.append(lambda: module.load_state_dict(entries, strict=self._strict))
        elif isinstance(obj, Optimizer | FabricOptimizer):
            self._changes.append(functools.partial(obj.load_state_dict, self._optimizer_state(obj, saved, path)))
        else:
            like = obj.state_dict() if self._in_parts else None
            self._changes.append(functools.partial(obj.load_state_dict, self.read(saved, like, in_place=True)))

    def read(self, saved: Any, like: Any = None, in_place: bool = False, casts: bool = False) -> Any:
        """`saved` with its tensors made real, in parts where those of `like` are.

        With `in_place`, the shards of `like` are filled themselves, so that a rank needs no room for a second copy.
        Unless `casts` is set too, that is done only where the dtypes agree.
        """

        def fetch(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | LazyTensor):
                return leaf
            live = _counterpart(like, path)
            if not is_sharded(live) or live.shape != leaf.shape:
                return self._fetch(leaf)
            return self._fetch(leaf, live, in_place and (casts or live.dtype == leaf.dtype))

        return map_with_paths(saved, fetch)

    def _module_state(self, module: nn.Module, saved: Any, path: str) -> dict[str, Any]:
        if not isinstance(saved, Mapping):
            raise TypeError(f"{self._source} holds a {type(saved).__name__} for {path}, not the state of a module.")
        live = module.state_dict()
        names = {portable_name(name): name for name in live}
        entries = with_items(saved, {names.get(portable_name(name)) or name: value for name, value in saved.items()})
        self._warn_unless_any_key_matches(live, entries, path)
        for name, value in entries.items():
            # Otherwise the module itself complains, and its hooks may know what to do.
            if is_sharded(like := live.get(name)) and tuple(getattr(value, "shape", ())) != like.shape:
                raise RuntimeError(
                    f"size mismatch for {name} of {path}: it is {tuple(getattr(value, 'shape', ()))} in "
                    f"{self._source}, and {tuple(like.shape)} in the model."
                )
        return self.read(entries, live, in_place=True, casts=True)  # type: ignore[no-any-return]

    def _optimizer_state(self, optimizer: Any, saved: Any, path: str) -> Any:
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            return self.read(saved)
        sizes = [
            [len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The optimizer in {self._source} has parameter groups of the sizes {sizes[0]}, but {path} has "
                f"{sizes[1]}. Build it as it was built then, or leave it out of the state."
            )
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        owners = dict(zip(keys, _parameters(optimizer), strict=True))
        moments = {key: self._moments(entries, optimizer, owners.get(key)) for key, entries in saved["state"].items()}
        return {**self.read({**saved, "state": None}), "state": moments}

    def _moments(self, saved: Any, optimizer: Any, parameter: Tensor | None) -> Any:
        """What an optimizer keeps for one parameter, which must be spread over the ranks if that is."""
        if not is_sharded(parameter) or not isinstance(saved, Mapping):
            return self.read(saved)
        live = optimizer.state.get(parameter, {})

        def spread(name: str, value: Any) -> Any:
            if is_sharded(live.get(name)):
                return self.read(value, live[name], in_place=True)
            return map_leaves(value, Tensor | LazyTensor, lambda tensor: self.read(tensor, parameter))

        return {name: self.read(value) if name == "step" else spread(name, value) for name, value in saved.items()}


def _has_same_keys(container: Any, saved: Any) -> bool:
    if isinstance(container, Mapping):
        return isinstance(saved, Mapping) and container.keys() == saved.keys()
    return isinstance(saved, list | tuple) and len(container) == len(saved)


def _refill_of(obj: Any, value: Any) -> Callable[[], object] | None:
    """A function that makes `obj` equal to `value`, or `None` if `obj` cannot be changed so."""
    if isinstance(obj, np.ndarray) and isinstance(value, np.ndarray):
        fits = (obj.shape, obj.dtype) == (value.shape, value.dtype)
        return functools.partial(np.copyto, obj, value) if fits else None
    for kind, add in ((MutableMapping, "update"), (set, "update"), (list, "extend"), (deque, "extend")):
        if isinstance(obj, kind) and isinstance(value, kind):
            return lambda: (obj.clear(), getattr(obj, add)(value))
    if (
        type(obj) is type(value)
        and hasattr(obj, "__dict__")
        and not isinstance(obj, Tensor | Enum | Number | str | tuple | type)
    ):
        return lambda: vars(obj).update(vars(value))
    return None
