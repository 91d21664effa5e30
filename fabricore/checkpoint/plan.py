"""From the data of a checkpoint into the user's live objects."""

import functools
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.tree import Stateful, find_leaves, map_leaves, with_children
from fabricore.checkpoint.by_rank import Differing
from fabricore.checkpoint.format import LazyTensor
from fabricore.checkpoint.plain_data import OfMissingClass, missing_class_in
from fabricore.checkpoint.reader import CheckpointReader
from fabricore.checkpoint.refill import Level, Refills, Trainable
from fabricore.checkpoint.state import Holder, as_container, is_record, portable_name, with_items
from fabricore.errors import FabricoreError
from fabricore.training.dtensor import Sharded, is_sharded
from fabricore.training.module import plain_module
from fabricore.training.optimizer import parameters_of
from fabricore.training.per_rank import PerRank, SavedPerRank


def has_shards(state: Any) -> bool:
    def tensors_of(obj: Any) -> Any:
        if isinstance(obj, Optimizer):
            return parameters_of(obj)
        return list(obj.parameters()) if isinstance(obj, nn.Module) else []

    return bool(find_leaves(map_leaves(state, Stateful, tensors_of), Sharded))


class LoadPlan:
    """Checks all that is to be loaded, and changes nothing before the fetched tensors are read and `apply` is called.

    An object may have a method `check_state_dict`, through which it refuses a state while that is still so.

    Args:
        reader: The checkpoint.
        state: The user's dict, or one object.
        strict: Whether what cannot be loaded as asked is an error.
        rank: This rank's global rank, whose part is loaded of what differs by rank.
        world_size: The number of ranks.
    """

    def __init__(self, reader: CheckpointReader, state: Any, strict: bool, rank: int, world_size: int) -> None:
        self._reader, self._strict, self._source = reader, strict, f"the checkpoint {reader.location}"
        self._rank, self._world_size, self._in_parts = rank, world_size, has_shards(state)
        self._loads: list[Callable[[], object]] = []
        # As methods, these would make a cycle, which keeps the user's state until the next garbage collection.
        self._refuse, self._warn = functools.partial(_refuse, strict), functools.partial(warn_once_for_job, rank)
        self._refills = Refills(reader, state, self._refuse)
        # By the place of each optimizer in the state.
        self._gradients: Any = {}

    def apply(self) -> None:
        for load in self._loads:
            load()
        # Last, so that a counter does not move if an object refuses its state after all.
        self._refills.apply()

    def add_state(self, state: Any, saved: Any, gradients: Any) -> None:
        self._gradients = gradients
        if self._add_entries(state, saved, "state") is not state:
            raise TypeError(f"load cannot replace the values of a {type(state).__name__}. Pass the state as a dict.")

    def unasked(self, saved: Any) -> Any:
        """An entry that `load` returns. At another world size it has all ranks' parts, so that none is dropped."""

        def part(parts: Any) -> Any:
            is_own = parts["world_size"] == self._world_size or (isinstance(parts, Differing) and not self._strict)
            return self._own_part(parts, "") if is_own else dict(parts)

        return self._reader.read(map_leaves(saved, SavedPerRank, part))

    def _warn_unless_any_key_matches(self, keys: Any, there: Any, path: str) -> None:
        if not self._strict and keys and not any(key in there for key in keys):
            self._warn(
                f"Nothing was loaded into {path}, because none of its keys is in {self._source}. It has "
                f"{list(keys)[:3]} among others, and the checkpoint has {list(there)[:3]}."
            )

    # Each of these returns what is to stand in the place of `live`, which is `live` itself if that is filled.

    def _add(self, live: Any, saved: Any, path: str, level: Level = Level.ENTRY) -> Any:
        if isinstance(live, PerRank):
            self._add_per_rank(live, saved, path)
            return live
        inner = as_container(live)
        is_container = isinstance(inner, Mapping | list | tuple) and not isinstance(live, Stateful)
        if is_container and find_leaves(inner, (Stateful, PerRank, Trainable, Holder)):
            return self._add_entries(
                live, self._own_part(saved, path) if isinstance(saved, SavedPerRank) else saved, path
            )
        saved = self._own(saved, path)
        if isinstance(live, Stateful):
            self.add_object(live, saved, path)
            return live
        if is_record(live) and is_record(saved):
            self._check_fields(live, saved, path)
            # The live object says what the class is, wherever that is defined now.
            self._check_classes(as_container(saved), path)
        else:
            self._check_classes(saved, path)
        return self._refills.add(live, saved, path, level)

    def _add_entries(self, live: Any, saved: Any, path: str) -> Any:
        """For a container that holds objects, which keeps its keys or its length."""
        entries, saved = as_container(live), as_container(saved)
        is_dict = isinstance(entries, Mapping)
        if not isinstance(saved, Mapping if is_dict else list | tuple):
            raise TypeError(
                f"{self._source} holds a {type(saved).__name__} for {path}. For bare weights use `load_raw`."
            )
        keys, there = (list(entries), saved) if is_dict else (list(range(len(entries))), range(len(saved)))
        if self._strict and (missing := [key for key in keys if key not in there]):
            raise KeyError(
                f"{path} has the keys {missing}, which {self._source} does not. It has {list(there)[:20]}. "
                "To load what is there, pass strict=False."
            )
        if not is_dict and len(there) > len(keys):
            self._refuse(f"{path} has {len(keys)} items, and {len(there)} in {self._source}.", "To load the first ones")
        self._warn_unless_any_key_matches(keys, there, path)
        new = {key: self._add(entries[key], saved[key], f"{path}[{key!r}]") for key in keys if key in there}
        replaced = {key: value for key, value in new.items() if value is not entries[key]}
        if replaced and not (is_record(live) or isinstance(live, MutableMapping | list | deque)):
            return with_children(live, keys, [replaced.get(key, entries[key]) for key in keys])
        self._refills.assign(live, replaced)
        return live

    def _check_fields(self, live: Any, saved: Any, path: str) -> None:
        """A namespace may have gained options since the save, and keeps them. A dataclass is held to its fields."""
        fields = as_container(live).keys() & getattr(live, "__dataclass_fields__", {}).keys()
        if missing := sorted(fields - as_container(saved).keys()):
            self._refuse(f"{path} has the fields {missing}, which {self._source} does not.", "To load the others")

    def _check_classes(self, saved: Any, path: str) -> None:
        if self._strict and self._reader.lacks_classes and (name := missing_class_in(saved)):
            raise FabricoreError(
                f"For {path}, {self._source} needs a class that is not here, or has changed: {name}. Import it before "
                f"loading. To get a stand-in with the same attributes, an {OfMissingClass.__name__}, pass strict=False."
            )

    # What differs by rank

    def _own(self, saved: Any, path: str) -> Any:
        return map_leaves(saved, SavedPerRank, lambda parts: self._own(self._own_part(parts, path), path))

    def _own_part(self, parts: Any, path: str) -> Any:
        if parts["world_size"] != self._world_size and path:
            self._refuse(
                f"{getattr(parts, 'name', path)} was saved for each of {parts['world_size']} rank(s), and now there "
                f"are {self._world_size}. Leave it out of the state: `load` then returns the parts of all ranks.",
                "To give each rank its own, or else that of rank 0",
            )
        by_rank = parts["by_rank"]
        return by_rank.get(self._rank, by_rank[min(by_rank)])["obj"]

    def _add_per_rank(self, holder: PerRank[Any], saved: Any, path: str) -> None:
        if isinstance(saved, SavedPerRank) and saved["world_size"] < self._world_size:
            # Every saved part is loaded once, so none is lost or counted twice. A new rank has no past of its own.
            self._warn(
                f"{path} was saved by {saved['world_size']} rank(s), and now there are {self._world_size}. Each rank "
                "that was there then gets its own back, and the others keep what they have."
            )
            if self._rank not in saved["by_rank"]:
                return
            saved = saved["by_rank"][self._rank]["obj"]
        elif self._world_size > 1 and not find_leaves(saved, SavedPerRank):
            self._warn(f"{path} was saved without `PerRank`, so every rank gets the value of rank 0.")
        self._refills.assign(vars(holder), {"obj": self._add(holder.obj, saved, path, Level.OWN)})

    # Objects with a `state_dict`

    def add_object(self, obj: Any, saved: Any, path: str) -> None:
        if isinstance(saved, Stateful):
            # Lightning takes the `state_dict` only of top-level entries, and pickles nested objects whole.
            saved = saved.state_dict()
        saved = self._own(saved, path)
        self._check_classes(saved, path)
        if isinstance(obj, nn.Module):
            module = plain_module(obj)
            entries = self._module_state(module, saved, path)
            self._loads.append(functools.partial(module.load_state_dict, entries, strict=self._strict))
        elif isinstance(obj, Optimizer):
            self._loads.append(functools.partial(obj.load_state_dict, self._optimizer_state(obj, saved, path)))
            self._add_gradients(obj, path)
        else:
            entries = self._reader.read(saved, obj.state_dict() if self._in_parts else None, in_place=True)
            if callable(getattr(type(obj), "check_state_dict", None)):
                obj.check_state_dict(entries)
            self._loads.append(functools.partial(obj.load_state_dict, entries))

    def _module_state(self, module: nn.Module, saved: Any, path: str) -> dict[str, Any]:
        if not isinstance(saved, Mapping):
            raise TypeError(f"{self._source} holds a {type(saved).__name__} for {path}, not the state of a module.")
        live = module.state_dict()
        names = {portable_name(name): name for name in live}
        entries = with_items(saved, {names.get(portable_name(name)) or name: value for name, value in saved.items()})
        self._warn_unless_any_key_matches(live, entries, path)
        misfits = {name for name, value in entries.items() if name in live and not _fits(value, live[name])}
        for name in misfits:
            if is_sharded(like := live[name]):
                raise RuntimeError(
                    f"size mismatch for {name} of {path}: it is {tuple(getattr(entries[name], 'shape', ()))} in "
                    f"{self._source}, and {tuple(like.shape)} in the model."
                )
        if misfits or (self._strict and entries.keys() != live.keys()):
            # The module's hooks may know what to do, so it is asked, with its own values wherever the saved ones fit.
            is_kept = {name: name in live and name not in misfits and not is_lazy(live[name]) for name in entries}
            trial = {name: live[name] if is_kept[name] else _unread(value) for name, value in entries.items()}
            with _WithoutCopies():
                module.load_state_dict(with_items(entries, trial), strict=self._strict)
        return self._reader.read(entries, live, in_place=True, is_copied=True)  # type: ignore[no-any-return]

    def _optimizer_state(self, optimizer: Optimizer, saved: Any, path: str) -> Any:
        read = self._reader.read
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            if optimizer.__class__.load_state_dict is Optimizer.load_state_dict:
                raise TypeError(f"What {self._source} holds for {path} is not the state of an optimizer.")
            return read(saved)
        sizes = [
            [len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The optimizer in {self._source} has parameter groups of the sizes {sizes[0]}, but {path} has "
                f"{sizes[1]}. Build it as it was built then, or leave it out of the state."
            )
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        owners = dict(zip(keys, parameters_of(optimizer), strict=True))
        moments = {key: self._moments(entries, optimizer, owners.get(key)) for key, entries in saved["state"].items()}
        return {**read({**saved, "state": None}), "state": moments}

    def _moments(self, saved: Any, optimizer: Any, parameter: Tensor | None) -> Any:
        """What an optimizer keeps for one parameter, which must be spread over the ranks if that is."""
        read = self._reader.read
        if not is_sharded(parameter) or not isinstance(saved, Mapping):
            return read(saved)
        live = optimizer.state.get(parameter, {})

        def spread(name: str, value: Any) -> Any:
            if is_sharded(live.get(name)):
                return read(value, live[name], in_place=True)
            return map_leaves(value, Tensor | LazyTensor, lambda tensor: read(tensor, parameter))

        return {name: read(value) if name == "step" else spread(name, value) for name, value in saved.items()}

    def _add_gradients(self, optimizer: Optimizer, path: str) -> None:
        """Those of an accumulation that was under way. Any others belong to the weights that are being replaced."""
        if isinstance(self._gradients, SavedPerRank):
            self._gradients = self._own_part(self._gradients, path)
        if path not in self._gradients:
            return
        saved = self._own(self._gradients[path], path)
        for number, parameter in enumerate(parameters_of(optimizer)):
            gradient = self._reader.read(saved.get(number), parameter)
            self._loads.append(functools.partial(_set_gradient, parameter, gradient))


def _refuse(strict: bool, problem: str, cure: str) -> None:
    if strict:
        raise ValueError(f"{problem} {cure}, pass strict=False.")


def _set_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    parameter.grad = None if gradient is None else gradient.to(parameter.device, parameter.dtype)


def _fits(saved: Any, live: Any) -> bool:
    if not isinstance(live, Tensor) or is_lazy(live):
        return True
    return isinstance(saved, Tensor | LazyTensor) and tuple(saved.shape) == live.shape


def _unread(saved: Any) -> Any:
    return map_leaves(saved, LazyTensor, lambda lazy: torch.empty(lazy.shape, dtype=lazy.dtype, device="cpu"))


class _WithoutCopies(TorchFunctionMode):
    """Makes `load_state_dict` a trial."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.copy_ else func(*args, **(kwargs or {}))
