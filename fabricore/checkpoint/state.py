"""Between the user's state, which holds live objects, and the plain data of a checkpoint."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from fabricore._utils.tree import Path, Stateful, find_leaves, map_leaves, map_with_paths
from fabricore.training.dtensor import Sharded, is_sharded
from fabricore.training.module import plain_module
from fabricore.training.optimizer import FabricOptimizer

Filter = Mapping[str, Callable[[str, Any], bool]]
# Makes a saved tensor real: in parts like the second argument if that is sharded, and else whole.
Fetch = Callable[[Any, Any], Tensor]


class LazyTensor:
    """A tensor that is still on disk."""

    def __init__(self, key: str, shape: tuple[int, ...]) -> None:
        self.key, self.shape = key, shape


def check_arguments(state: Any, filter: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f'The state must be a dict such as {{"model": model}}, not {type(state).__name__}.')
    if filter is None:
        return
    if not isinstance(filter, Mapping) or not all(map(callable, filter.values())):
        raise TypeError(f'filter must be a dict such as {{"model": lambda name, value: True}}, not {filter!r}.')
    if unknown := [key for key in filter if key not in state]:
        raise ValueError(f"filter has the keys {unknown}, which the state does not. It has {list(state)}.")


def capture(state: Mapping[str, Any], filter: Filter | None) -> dict[str, Any]:
    content = map_leaves(dict(state), Stateful, _state_of)
    # `weights_only=True` refuses NumPy's numbers, and a best score is often one.
    content = map_leaves(content, np.number | np.bool_, lambda number: number.item())
    for key, keeps in (filter or {}).items():
        if not isinstance(content[key], Mapping):
            raise TypeError(f"state[{key!r}] is a {type(state[key]).__name__}, which has no entries to filter.")
        content[key] = _with_items(content[key], {k: v for k, v in content[key].items() if keeps(k, v)})
    return content  # type: ignore[no-any-return]


def map_in_key_order(content: dict[str, Any], kind: Any, function: Callable[[Any], Any]) -> dict[str, Any]:
    """`map_leaves` in an order that is the same on ranks that filled their state in different orders."""
    mapped = {key: map_leaves(content[key], kind, function) for key in sorted(content, key=repr)}
    return {key: mapped[key] for key in content}


def _state_of(obj: Any) -> Any:
    if isinstance(obj, nn.Module):
        entries = plain_module(obj).state_dict()
        return _with_items(entries, {_portable(name): value for name, value in entries.items()})
    if isinstance(obj, Optimizer) and hasattr(obj, "consolidate_state_dict"):
        # ZeroRedundancyOptimizer.
        obj.consolidate_state_dict()
        return obj.state_dict() if obj.rank == 0 else {}  # type: ignore[attr-defined]
    return obj.state_dict()


def _portable(name: str) -> str:
    """A checkpoint must not depend on which layers were compiled."""
    return name.replace("_orig_mod.", "")


def _with_items(original: Mapping[str, Any], items: dict[str, Any]) -> dict[str, Any]:
    """Other items, with the versions that a module's `state_dict` carries as an attribute."""
    if not isinstance(original, OrderedDict):
        return items
    result = OrderedDict(items)
    vars(result).update(vars(original))
    return result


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
    """Reads and checks all that is to be loaded, and changes nothing before `apply`."""

    def __init__(self, fetch: Fetch, strict: bool, source: str, in_parts: bool) -> None:
        self._fetch, self._strict, self._source, self._in_parts = fetch, strict, source, in_parts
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
        for key in filter(there.__contains__, keys):
            value = state[key]
            if isinstance(value, Stateful):
                self.add_object(value, saved[key], f"{path}[{key!r}]")
            elif isinstance(value, Mapping | list | tuple) and find_leaves(value, Stateful):
                self.add_entries(value, saved[key], f"{path}[{key!r}]")
            elif isinstance(state, MutableMapping | list):
                self._assignments.append((state, key, self.read(saved[key], value)))

    def add_object(self, obj: Any, saved: Any, path: str) -> None:
        if isinstance(obj, nn.Module):
            module = plain_module(obj)
            entries = self._module_state(module, saved, path)
            self._changes.append(lambda: module.load_state_dict(entries, strict=self._strict))
        elif isinstance(obj, Optimizer | FabricOptimizer):
            self._changes.append(functools.partial(obj.load_state_dict, self._optimizer_state(obj, saved, path)))
        else:
            like = obj.state_dict() if self._in_parts else None
            self._changes.append(functools.partial(obj.load_state_dict, self.read(saved, like)))

    def read(self, saved: Any, like: Any = None) -> Any:
        """`saved` with its tensors made real, in parts where those of `like` are."""

        def fetch(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | LazyTensor):
                return leaf
            live = _counterpart(like, path)
            return self._fetch(leaf, live if is_sharded(live) and live.shape == leaf.shape else None)

        return map_with_paths(saved, fetch)

    def _module_state(self, module: nn.Module, saved: Any, path: str) -> dict[str, Any]:
        if not isinstance(saved, Mapping):
            raise TypeError(f"{self._source} holds a {type(saved).__name__} for {path}, not the state of a module.")
        live = module.state_dict()
        names = {_portable(name): name for name in live}
        entries = _with_items(saved, {names.get(_portable(name)) or name: value for name, value in saved.items()})
        for name, value in entries.items():
            # Otherwise the module itself complains, and its hooks may know what to do.
            if is_sharded(like := live.get(name)) and tuple(getattr(value, "shape", ())) != like.shape:
                raise RuntimeError(
                    f"size mismatch for {name} of {path}: it is {tuple(getattr(value, 'shape', ()))} in "
                    f"{self._source}, and {tuple(like.shape)} in the model."
                )
        return self.read(entries, live)  # type: ignore[no-any-return]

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
        moments = {key: self._moments(entries, owners.get(key)) for key, entries in saved["state"].items()}
        return {**self.read({**saved, "state": None}), "state": moments}

    def _moments(self, saved: Any, parameter: Tensor | None) -> Any:
        """What an optimizer keeps for one parameter, which must be spread over the ranks if that is."""
        if not is_sharded(parameter) or not isinstance(saved, Mapping):
            return self.read(saved)
        spread = functools.partial(self.read, like=parameter)
        return {
            k: self.read(v) if k == "step" else map_leaves(v, Tensor | LazyTensor, spread) for k, v in saved.items()
        }
