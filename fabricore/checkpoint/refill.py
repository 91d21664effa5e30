"""Loading values that have no `state_dict` in place, since the user's own variables refer to them too.

An object is filled at most once, and never if its memory is a weight's. `best = model.state_dict()` and `best = last`
are common, and filling both names of one object would leave one of them wrong. The second is replaced instead.
"""

import bisect
import copy
import functools
from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fabricore._utils.rng import GENERATOR_TYPES, generator_state, set_generator_state
from fabricore._utils.tree import Stateful, duck_type, find_leaves, with_children
from fabricore.checkpoint.format import LazyTensor
from fabricore.checkpoint.plain_data import OfMissingClass, attributes_of
from fabricore.checkpoint.reader import CheckpointReader
from fabricore.checkpoint.state import is_record
from fabricore.serialization.buffers import tensor_error
from fabricore.training.dtensor import is_sharded, local_part

# An optimizer may hold such a tensor, and would go on with the old one if it were replaced.
Trainable = duck_type(
    "Trainable",
    lambda value: (
        isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad and value.is_leaf)
    ),
)


class Level(Enum):
    """Where a value stands, which decides what happens if it cannot be filled."""

    # An entry of the state. That is an error, unless it is an empty placeholder.
    ENTRY = auto()
    # The object of a `PerRank`, or an item of a container that is filled. It is replaced.
    OWN = auto()
    ITEM = auto()


class Refills:
    """Changes that cannot fail, to be made once everything has been checked.

    Args:
        reader: The checkpoint.
        state: All that is being loaded.
        refuse: Raises for a problem and its cure, if the load is strict.
    """

    def __init__(self, reader: CheckpointReader, state: Any, refuse: Callable[[str, str], None]) -> None:
        self._reader, self._state, self._refuse = reader, state, refuse
        self._changes: list[Callable[[], object]] = []
        # By the id of each live object that has been met: it, what it is to hold, and what stands in its place.
        self._met: dict[int, tuple[Any, Any, Any]] = {}

    @torch.no_grad()
    def apply(self) -> None:
        for change in self._changes:
            change()

    def assign(self, container: Any, items: Mapping[Any, Any]) -> None:
        # This works on a frozen dataclass too.
        put = functools.partial(object.__setattr__, container) if is_record(container) else None
        self._changes += [functools.partial(put or container.__setitem__, *item) for item in items.items()]

    def add(self, live: Any, saved: Any, path: str, level: Level) -> Any:
        """Returns what is to stand in the place of `live`, which is `live` itself if that is filled."""
        if live is None or type(live) in (bool, int, float, str):
            return self._reader.read(saved)
        if id(live) in self._met and not isinstance(live, Trainable):
            _, wanted, result = self._met[id(live)]
            return result if wanted is saved else self._reader.read(saved, live)
        self._met[id(live)] = live, saved, live
        self._met[id(live)] = live, saved, self._add_new(live, saved, path, level)
        return self._met[id(live)][2]

    def _add_new(self, live: Any, saved: Any, path: str, level: Level) -> Any:
        change: Callable[[], object] | None = None
        if isinstance(live, Tensor):
            change = self._of_tensor(live, saved, path, level)
        elif isinstance(live, GENERATOR_TYPES):
            change = self._of_generator(live, saved)
        elif type(live) is np.ndarray and type(saved) is np.ndarray:
            change = self._of_array(live, saved, path, level)
        elif isinstance(live, dict) and isinstance(saved, dict):
            change = _of_dict(live, self._items(live, saved, path))
        elif isinstance(live, list | tuple) and isinstance(saved, list if isinstance(live, list) else tuple):
            # Lists of different lengths, such as replay buffers, hold other things at the same positions.
            pairs = dict(enumerate(live)) if len(live) == len(saved) else {}
            items = list(self._items(pairs, dict(enumerate(saved)), path).values()) if pairs else None
            if isinstance(live, tuple):
                return with_children(saved, range(len(items)), items) if items else self._reader.read(saved)
            change = functools.partial(live.__setitem__, slice(None), items or self._reader.read(saved))
        elif isinstance(live, set | deque | bytearray) and type(saved) is type(live):
            change = self._of_collection(live, saved, path, level)
        elif _is_attributes(live) and (type(saved) is type(live) or (is_record(live) and is_record(saved))):
            for name, value in self._items(attributes_of(live), attributes_of(saved), path).items():
                self._changes.append(functools.partial(object.__setattr__, live, name, value))
            return live
        elif is_record(live) and isinstance(saved, OfMissingClass):
            self.assign(twin := copy.copy(live), self._reader.read(attributes_of(saved)))
            return twin
        if change is None:
            return self._reader.read(saved, live)
        self._changes.append(change)
        return live

    def _items(self, live: Mapping[Any, Any], saved: Mapping[Any, Any], path: str) -> dict[Any, Any]:
        return {key: self.add(live.get(key), item, f"{path}[{key!r}]", Level.ITEM) for key, item in saved.items()}

    def _misfit(self, path: str, live: object, saved: object, is_trainable: bool = False) -> None:
        problem = f"{path} cannot be filled: it is {live}, and {saved} in the checkpoint {self._reader.location}."
        if is_trainable:
            # Also without `strict`, as torch refuses a module's weight of another shape.
            raise ValueError(
                f"{problem} If it were replaced, an optimizer would go on training the old one. Give it the saved "
                "shape or leave it out of the state. To get the saved value, put None in its place."
            )
        self._refuse(problem, "Give it the saved size, or put None in its place. To replace it")

    def _of_tensor(self, live: Tensor, saved: Any, path: str, level: Level) -> Callable[[], object] | None:
        is_tensor, is_trainable = isinstance(saved, Tensor | LazyTensor), isinstance(live, Trainable)
        fits = is_tensor and tuple(saved.shape) == live.shape
        if not fits and (is_trainable or (is_tensor and level is Level.ENTRY and live.numel())):
            there = tuple(saved.shape) if is_tensor else f"a {type(saved).__name__}"
            self._misfit(path, tuple(live.shape), there, is_trainable)
        is_dense = isinstance(saved, LazyTensor) or tensor_error(saved) is None
        if not (is_trainable or (is_dense and self._claim(live, level))):
            return None
        if fits and (is_trainable or live.dtype == saved.dtype):
            target = live.detach()
            return functools.partial(target.copy_, self._reader.read(saved, target, in_place=True, is_copied=True))
        if is_sharded(live) or level is Level.ITEM:
            return None
        # A placeholder takes the saved shape and dtype, and stays the same object.
        value = self._reader.read(saved)
        return lambda: setattr(live, "data", value.detach().to(live.device))

    def _claim(self, tensor: Tensor, level: Level) -> bool:
        """Whether the tensor may be written to. If so, no other with the same memory may."""
        if tensor.requires_grad or tensor.is_inference() or tensor_error(local := local_part(tensor)):
            return False
        is_expanded = any(size > 1 and not stride for size, stride in zip(local.shape, local.stride(), strict=True))
        # An item that is a view is often a sample, and filling it would change the dataset.
        if is_expanded or (level is Level.ITEM and local.untyped_storage().nbytes() > local.nbytes):
            return False
        return self._memory.take(local)

    @functools.cached_property
    def _memory(self) -> "_Memory":
        tensors: list[Tensor] = []
        for leaf in find_leaves(self._state, (Stateful, Trainable)):
            is_module = isinstance(leaf, nn.Module)
            tensors += [*leaf.parameters(), *leaf.buffers()] if is_module else find_leaves(leaf, Tensor)
        memory = _Memory()
        for tensor in (local_part(tensor.detach()) for tensor in tensors if not is_lazy(tensor)):
            if tensor_error(tensor) is None:
                memory.take(tensor)
        return memory

    def _of_generator(self, live: Any, saved: Any) -> Callable[[], object] | None:
        # Inside a `PerRank`, a generator is stored as its state.
        state = generator_state(saved) if isinstance(saved, GENERATOR_TYPES) else self._reader.read(saved)
        try:
            set_generator_state(copy.deepcopy(live), state)
        except Exception:
            return None
        return functools.partial(set_generator_state, live, state)

    def _of_array(self, live: Any, saved: Any, path: str, level: Level) -> Callable[[], object] | None:
        if (live.shape, live.dtype) == (saved.shape, saved.dtype):
            is_own = live.flags.writeable and (live.flags.owndata or level is not Level.ITEM)
            return functools.partial(np.copyto, live, self._reader.read(saved)) if is_own else None
        if level is Level.ENTRY and live.size:
            self._misfit(path, f"{live.dtype} {live.shape}", f"{saved.dtype} {saved.shape}")
        return None

    def _of_collection(self, live: Any, saved: Any, path: str, level: Level) -> Callable[[], object] | None:
        if (most := getattr(live, "maxlen", None)) is not None and most < len(saved):
            if level is not Level.ITEM:
                self._misfit(path, f"at most {most} long", f"{len(saved)} long")
            return None
        items, add = self._reader.read(saved), live.update if isinstance(live, set) else live.extend
        return lambda: (live.clear(), add(items))


def _of_dict(live: dict[Any, Any], items: dict[Any, Any]) -> Callable[[], object] | None:
    def fill(target: dict[Any, Any]) -> None:
        target.clear()
        for key, value in items.items():
            target[key] = value

    try:
        # A subclass may be frozen.
        fill({} if type(live) is dict else copy.copy(live))
    except Exception:
        return None
    return functools.partial(fill, live)


def _is_attributes(obj: Any) -> bool:
    """Whether an object is nothing but its attributes, and may change. One that hashes by its value may not."""
    cls: Any = type(obj)
    is_in_python = cls.__new__ is object.__new__ or is_record(obj)
    return is_in_python and cls.__hash__ in (None, object.__hash__) and not callable(obj) and cls is not object


class _Memory:
    """The addresses that something is loaded into."""

    def __init__(self) -> None:
        # By device: the start and the end of each range in turn, ascending. An odd position is inside a range.
        self._bounds: dict[torch.device, list[int]] = {}

    def take(self, tensor: Tensor) -> bool:
        """Returns whether all of the tensor's memory was free."""
        if not (start := tensor.data_ptr()) or not tensor.numel():
            return True
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end, bounds = start + (last + 1) * tensor.element_size(), self._bounds.setdefault(tensor.device, [])
        left, right = bisect.bisect_right(bounds, start), bisect.bisect_left(bounds, end)
        bounds[left:right] = [start] * (left % 2 == 0) + [end] * (right % 2 == 0)
        return left == right and left % 2 == 0
