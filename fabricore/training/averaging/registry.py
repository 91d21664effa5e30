"""Which parameters the replicas share, under names that mean the same on every rank.

An *owner* is a set-up module or an optimizer. A *unit* is the parameters that one owner has brought in at one time.
Units never change, so a parameter that appears later begins a new one. Owners keep their units alive, and nothing here
keeps an owner alive. Ranks collect garbage at different times, so no rank relies on another having dropped one.
"""

import functools
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fabricore._utils import torch_compat
from fabricore.serialization.buffers import tensor_error
from fabricore.training.averaging.buckets import Bucket, BucketOptions
from fabricore.training.dtensor import class_name
from fabricore.training.optimizer import parameters_of

_registries: weakref.WeakSet["Registry"] = weakref.WeakSet()


class Unit:
    """Parameters are known by their position in it.

    Attributes:
        key: The same on every rank.
        ignored: The parameters that the user has told DDP to leave alone. They are neither averaged nor compared.
        averaged: The others, apart from sharded ones.
        is_of_module: Whether `setup` has brought it in.
        is_alike: Whether the ranks are known to have started from equal values.
        spec: A checksum of the dtypes and shapes.
        dirty: The parameters whose gradients have changed since they were last averaged, in that order.
        arrivals: During a backward pass that has reached this unit, each gradient that it has given so far.
        buckets: The layout, once the ranks have agreed on one.
        order: The buckets that may be sent before the pass has ended, in the order in which all ranks do.
        awaited: By parameter, the bucket of `order` that waits for its gradient.
        last_report: What this rank told the others of its last exchange.
    """

    def __init__(self, key: str, label: str, named: dict[str, Tensor], ignored: Iterable[str] = ()) -> None:
        self.key, self.label, self.names, self.parameters = key, label, list(named), list(named.values())
        self.ignored = {self.names.index(name) for name in ignored if name in named}
        plain = (position for position, parameter in enumerate(self.parameters) if tensor_error(parameter) is None)
        self.averaged = [position for position in plain if position not in self.ignored]
        self.options = BucketOptions()
        self.is_of_module = self.is_alike = False
        self.spec = 0
        self.trainable: list[int] = []
        self.dirty: dict[int, None] = {}
        self.arrivals: list[int] | None = None
        self.buckets: list[Bucket] = []
        self.laid_out_for: object = None
        self.order: list[Bucket] = []
        self.awaited: dict[int, Bucket] = {}
        self.last_report: object = None
        self.exchanges = 0
        self._signature: list[Any] = []
        # By position: autograd's node that adds to the gradient, which lives only while it is held, and our hooks.
        self._hooks: dict[int, tuple[Any, list[Any]]] = {}

    def refresh(self, on_gradient: Callable[["Unit", int], None]) -> None:
        """Follow parameters that have been unfrozen, converted or moved. The last two get a new node."""
        parameters = self.parameters
        signature = [((p := parameters[position]).requires_grad, p.dtype, p.shape) for position in self.averaged]
        if signature == self._signature:
            return
        self._signature = signature
        self.spec = zlib.crc32(repr([entry[1:] for entry in signature]).encode())
        self.trainable = [position for position in self.averaged if parameters[position].requires_grad]
        for position in self.trainable:
            with torch.inference_mode(False):
                node = get_gradient_edge(parameters[position]).node
            if position in self._hooks and self._hooks[position][0] is node:
                continue
            # These run after the user's own hooks on the parameter, as those of torch's reducer do.
            hooks = [node.register_hook(_hook(_after_gradient, self, position, on_gradient))]
            if self.options.as_views:
                hooks.append(node.register_prehook(_hook(_before_gradient, self, position)))
            self._hooks[position] = node, hooks
            if parameters[position].grad is not None and torch_compat.is_in_backward():
                self.dirty[position] = None

    def forget_plan(self) -> None:
        self.buckets, self.order, self.laid_out_for, self.last_report = [], [], None, None

    def remove_hooks(self) -> None:
        while self._hooks:
            for hook in self._hooks.popitem()[1][1]:
                hook.remove()


def _hook(function: Callable[..., None], unit: Unit, *args: Any) -> Callable[..., None]:
    """The garbage collector cannot see through autograd's nodes, so a hook must not hold its unit."""
    return functools.partial(function, weakref.ref(unit), *args)


@torch_compat.no_compile
def _after_gradient(
    ref: weakref.ref[Unit], position: int, on_gradient: Callable[[Unit, int], None], _: Any, gradients: Any
) -> None:
    if gradients[0] is not None and (unit := ref()) is not None:
        on_gradient(unit, position)


@torch_compat.no_compile
def _before_gradient(ref: weakref.ref[Unit], position: int, _: Any) -> None:
    """A gradient that is a view of its bucket must not be added to while that is on its way."""
    if (unit := ref()) is not None and unit.arrivals is not None and position not in unit.awaited:
        for bucket in unit.order:
            if position in bucket.members:
                bucket.wait()


class Owner:
    """A module or an optimizer.

    Attributes:
        key: The same on every rank.
        label: What errors call it.
        units: Those that hold its parameters, whoever brought them in.
        is_paused: Whether a module is under `no_backward_sync`.
        shares_buffers: Whether a module's buffers follow those of the first rank.
        buffers_are_due: Whether its gradients have been averaged since that last happened.
        open_passes: The forward passes whose graphs may still read its buffers. They are counted, and not watched for
            garbage collection, so that every rank comes to the same answer.
        exchanges_seen: For an optimizer, how often each unit had been averaged at its last step.
        before_step: Called before an optimizer changes any of a module's parameters.
    """

    def __init__(self, obj: nn.Module | Optimizer, key: str, label: str) -> None:
        self.ref, self.key, self.label = weakref.ref(obj), key, label
        self.is_module = isinstance(obj, nn.Module)
        self.units: list[Unit] = []
        self.ignored: set[str] = set()
        self.options = BucketOptions()
        self.is_paused = self.shares_buffers = self.buffers_are_due = False
        # FSDP puts other parameters into a module while it runs.
        self.is_fixed = False
        self.open_passes: set[object] = set()
        self.numbers = itertools.count()
        self.exchanges_seen: dict[str, int] = {}
        self.before_step: Callable[[], None] = lambda: None
        # Live views of what each layer holds. Walking the module in every step would take twenty times as long.
        self._contents: list[Iterable[Any]] = []
        # What was there at the last look. It is held, so that no id is used again.
        self._seen: list[Any] | None = None
        self._ids: list[int] = []

    def new_parameters(self) -> dict[str, Tensor] | None:
        """All of them by name, or `None` if they are the same as at the last call."""
        obj: Any = self.ref()
        if obj is None or (self.is_fixed and self._seen is not None):
            return None
        if self._seen is not None and list(map(id, self._look(obj))) == self._ids:
            return None
        if self.is_module:
            self._contents = [view for layer in obj.modules() for view in torch_compat.views_of_contents(layer)]
        self._seen = list(self._look(obj))
        self._ids = list(map(id, self._seen))
        return dict(obj.named_parameters()) if self.is_module else {f"number {n}": p for n, p in enumerate(self._seen)}

    def _look(self, obj: Any) -> Iterable[Any]:
        return itertools.chain.from_iterable(
            self._contents if self.is_module else [g["params"] for g in obj.param_groups]
        )

    def buffers(self) -> list[Tensor]:
        module: Any = self.ref()
        return [buffer for name, buffer in module.named_buffers() if name not in self.ignored]


class Registry:
    """The owners of one group of replicas.

    Attributes:
        count: Numbers the owners. Ranks that a failure has parted must agree on it again.
        has_outside_parameters: Whether an optimizer has ever had one that no module has.
    """

    def __init__(self) -> None:
        _registries.add(self)
        self.count, self.has_outside_parameters = 0, False
        self._owners = WeakIdKeyDictionary()
        # By the id of a parameter, which its unit keeps alive.
        self._unit_of: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._units: weakref.WeakValueDictionary[str, Unit] = weakref.WeakValueDictionary()

    @property
    def owners(self) -> list[Owner]:
        return list(self._owners.values())

    @property
    def units(self) -> list[Unit]:
        return list(self._units.values())

    def unit(self, key: str) -> Unit | None:
        return self._units.get(key)

    def owner_of(self, obj: nn.Module | Optimizer) -> Owner | None:
        owner: Owner | None = self._owners.get(obj)
        return owner

    def add_module(self, module: nn.Module, options: BucketOptions, ignored: Iterable[str], is_fixed: bool) -> Owner:
        """Every rank calls this, once the module has the same values on all."""
        self.count += 1
        owner = Owner(module, f"{self.count:06d}", f"{class_name(module)} (model {self.count})")
        owner.options, owner.ignored, owner.is_fixed = options, set(ignored), is_fixed
        self._owners[module] = owner
        self._scan(owner)
        for unit in owner.units:
            unit.is_alike = unit.is_of_module = True
        return owner

    def holds_any_of(self, optimizer: Optimizer) -> bool:
        return optimizer in self._owners or any(id(p) in self._unit_of for p in parameters_of(optimizer))

    def add_optimizer(self, optimizer: Optimizer) -> Owner:
        """It is named by what it holds, so that one which only some ranks have renumbers nothing."""
        if (owner := self.owner_of(optimizer)) is None:
            parameters, kind = parameters_of(optimizer), type(optimizer).__name__
            if (first := next((p for p in parameters if id(p) in self._unit_of), None)) is None:
                self.count += 1
                key, label = f"{self.count:06d}", f"{kind} (optimizer {self.count})"
            else:
                unit = self._unit_of[id(first)]
                name = unit.names[list(map(id, unit.parameters)).index(id(first))]
                key, label = f"{unit.key}/{name}/{len(parameters)}", f"{kind} of {unit.label}, from {name}"
            owner = self._owners[optimizer] = Owner(optimizer, key, label)
        self._scan(owner)
        return owner

    def scan(self) -> None:
        """Take in the parameters that have been added. Modules come first, since they have the better names."""
        for owner in sorted(self.owners, key=lambda owner: not owner.is_module):
            self._scan(owner)

    def _scan(self, owner: Owner) -> None:
        if (named := owner.new_parameters()) is None:
            return
        new = {name: parameter for name, parameter in named.items() if id(parameter) not in self._unit_of}
        if not owner.is_module:
            # One optimizer may train modules that are replicated over different groups.
            new = {name: p for name, p in new.items() if not any(id(p) in other._unit_of for other in _registries)}
        if new:
            number = next(owner.numbers)
            unit = Unit(f"{owner.key}.{number}", owner.label, new, owner.ignored)
            # A comm hook keeps its state by the number of a bucket, so it can serve only one unit.
            unit.options = BucketOptions(owner.options.limits) if number else owner.options
            self._units[unit.key] = unit
            self.has_outside_parameters |= not owner.is_module
            self._unit_of.update(dict.fromkeys(map(id, new.values()), unit))
        units = (self._unit_of.get(id(parameter)) for parameter in named.values())
        owner.units = sorted(set(filter(None, units)), key=lambda unit: unit.key)

    def clear(self) -> None:
        for unit in self.units:
            unit.remove_hooks()
        self._owners.clear()
        self._unit_of.clear()
