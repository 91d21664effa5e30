"""The rule for ranks that hold one model: a step moves the weights only with averaged gradients, and on all alike."""

import functools
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from fabricore._utils import torch_compat
from fabricore._utils.torch_compat import version_of
from fabricore.collectives import Collective
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.errors import DivergenceError, UsageError
from fabricore.training import drift, step_watch
from fabricore.training.averaging.averager import STEP_IN_BACKWARD, Averager
from fabricore.training.averaging.buckets import BucketOptions
from fabricore.training.averaging.registry import Owner, Registry, Unit
from fabricore.training.dtensor import is_sharded, local_part, shard_of
from fabricore.training.init import broadcast_together
from fabricore.training.module import plain_module
from fabricore.training.replicas import crc_of, describe_difference
from fabricore.training.step_watch import Arguments

_EVERY_STEP = (
    "Every rank must step the same optimizers, in the same order. To skip a step, decide that on all ranks together, "
    f"as with `fabric.all_reduce`. {drift.IF_MEANT}"
)
_SAME_PARAMETERS = (
    "Parameters of a set-up optimizer are shared by all ranks, so each rank needs the same ones. For parameters that "
    "are a rank's own, use an optimizer that is not set up."
)
_NEW_PARAMETER = (
    "It was added after `setup`, with other values on each rank. Give it to a set-up optimizer before its first use, "
    "with `add_param_group` or `fabric.setup_optimizers`, which copy the values of rank 0."
)
_TENSOR_PARALLEL = (
    "Ranks that split a model must compute the same for what the plan leaves whole. Put that layer in the plan, as "
    "with `SequenceParallel`, and seed those ranks alike."
)
_AT_SAVE = Call("save", "comparing the replicas")
_HAS_GRADIENTS, _HAS_FILLERS = 1, 2

_groups: weakref.WeakSet["ReplicaGroup"] = weakref.WeakSet()


class _Progress:
    """How far one optimizer has got."""

    def __init__(self, owner: Owner) -> None:
        self.call = Call("optimizer.step", owner.label, _EVERY_STEP, f"{_EVERY_STEP} Otherwise: {UNEVEN_DATA}")
        self.sampler = drift.Sampler()
        self.steps = 0
        self.is_stepping = False
        # Why it may not step, after a failure.
        self.problem: str | None = None

    def forgive(self) -> None:
        self.problem = None


class ReplicaGroup:
    """The modules and optimizers of some ranks.

    Args:
        everyone: The ranks that step together.
        replicas: Those of them that get different data, over which gradients are averaged.

    Attributes:
        is_checked: Whether steps are compared between the ranks.
        compares_gradients: Whether ranks that get the same data compare their CPU gradients before each step.
        progress: By optimizer.
    """

    priority = 0

    def __init__(self, everyone: Collective, replicas: Collective | None) -> None:
        self.communicator, self.registry = resolve_communicator(everyone), Registry()
        has_replicas = replicas is not None and resolve_communicator(replicas).size > 1
        self.averager = Averager(replicas, self.registry) if replicas and has_replicas else None
        self.is_checked, self.compares_gradients = True, False
        self.progress: weakref.WeakKeyDictionary[Owner, _Progress] = weakref.WeakKeyDictionary()
        # For modules that no optimizer has stepped, whose weights the user may be changing by hand.
        self._samplers: weakref.WeakKeyDictionary[Owner, drift.Sampler | None] = weakref.WeakKeyDictionary()
        if self.averager is not None:
            self.averager.on_averaged = self._after_averaging
        _groups.add(self)
        step_watch.watch(self)

    def close(self) -> None:
        step_watch.unwatch(self)
        _groups.discard(self)
        self.registry.clear()

    @property
    def compares(self) -> bool:
        """Under `Join` the ranks take different numbers of steps, and their optimizers differ ever after."""
        return self.is_checked and self.communicator.size > 1 and not (self.averager and self.averager.is_joined)

    def _refresh(self) -> None:
        self.registry.scan() if self.averager is None else self.averager.refresh()

    def progress_of(self, owner: Owner) -> _Progress:
        if (progress := self.progress.get(owner)) is None:
            progress = self.progress[owner] = _Progress(owner)
        return progress

    def restart_samples(self) -> None:
        """Count from nothing again, after a failure that has stopped the ranks in different steps."""
        self._samplers.clear()
        for progress in self.progress.values():
            progress.sampler = drift.Sampler()

    # Setting up

    def add_module(
        self, module: nn.Module, options: BucketOptions, ignored: Iterable[str] = (), is_sharded: bool = False
    ) -> Owner:
        owner = self.registry.add_module(module, options, ignored, is_fixed=is_sharded)
        self._refresh()
        return owner

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Its parameters that no set-up module had get the values of the first rank, so then every rank calls this."""
        self._refresh()
        for unit in self.registry.add_optimizer(optimizer).units:
            if not unit.is_alike:
                call = Call("setup_optimizers", unit.label, _SAME_PARAMETERS, _SAME_PARAMETERS)
                broadcast_together(self.communicator, call, [unit.parameters[position] for position in unit.averaged])
                unit.is_alike = True
        self._refresh()

    # A backward pass

    def before_backward(self) -> None:
        if self.averager is not None:
            self.averager.before_backward()

    def after_backward(self) -> None:
        if self.averager is not None:
            self.averager.after_backward()

    def _after_averaging(self, units: list[Unit], modules: list[Owner]) -> None:
        step_watch.forget_step()
        if not self.compares or self.averager is None:
            return
        communicator = self.averager.communicator
        for unit in units:
            if not unit.is_alike:
                sums = _checksums(drift.replicated([unit], communicator.size), crc_of)
                _compare(communicator, Call("DDP backward", unit.label), sums, "at its first use", _NEW_PARAMETER)
                unit.is_alike = True
        for owner in modules:
            if (sampler := self._samplers.setdefault(owner, drift.Sampler())) is not None and sampler.count_step():
                sums = sampler.take(drift.replicated(owner.units, communicator.size))
                _compare(
                    communicator, Call("DDP backward", owner.label), sums, f"after {sampler.steps} backward passes"
                )

    # A step

    def holds(self, optimizer: Optimizer) -> bool:
        if self.registry.owner_of(optimizer) is None:
            self._refresh()
        return self.registry.holds_any_of(optimizer)

    def before_plain_step(self, optimizer: Optimizer, arguments: Arguments) -> Arguments:
        return self.before_step(optimizer, arguments) if self.holds(optimizer) else arguments

    def after_step(self, optimizer: Optimizer) -> None:
        if (owner := self.registry.owner_of(optimizer)) is not None and owner in self.progress:
            self.progress[owner].steps += 1
            self.progress[owner].is_stepping = False
            owner.exchanges_seen = {unit.key: unit.exchanges for unit in owner.units}

    @torch_compat.no_compile
    def before_step(self, optimizer: Optimizer, arguments: Arguments) -> Arguments:
        """Average what is left, and raise on every rank unless all are about to take the same step."""
        owner = self.registry.add_optimizer(optimizer)
        if torch_compat.is_in_backward():
            # FSDP runs a sharded parameter's hooks once its gradient is averaged.
            if self.averager and any(not is_sharded(p) for group in optimizer.param_groups for p in group["params"]):
                raise UsageError(STEP_IN_BACKWARD)
            return arguments
        progress, modules = self.progress_of(owner), self._modules_of(owner)
        if progress.problem is not None:
            raise DivergenceError(progress.problem)
        for module in modules:
            module.before_step()
        if self.compares:
            self._check(optimizer, owner, modules, progress)
        else:
            self.settle(owner)
        progress.is_stepping = True
        args, kwargs = arguments
        if callable(closure := args[0] if args else kwargs.get("closure")) and self.averager is not None:
            closure = functools.partial(self._call_closure, closure, optimizer, owner)
            return ((closure, *args[1:]), kwargs) if args else (args, {**kwargs, "closure": closure})
        return arguments

    def settle(self, owner: Owner) -> None:
        """Average the gradients that no backward pass has. Ranks that have none make no call."""
        if self.averager is not None and (units := self._unaveraged(owner)[0]):
            self.averager.average(units, self._modules_of(owner))

    def _call_closure(self, closure: Callable[[], Any], optimizer: Optimizer, owner: Owner) -> Any:
        loss = closure()
        self.settle(owner)
        if not isinstance(optimizer, LBFGS) or self.averager is None:
            return loss
        # It steers by the loss as well.
        mean = torch.as_tensor(loss).detach().clone()
        self.averager.communicator.all_reduce(Call("optimizer.step", "the loss of LBFGS", UNEVEN_DATA), mean, "mean")
        return mean

    def _modules_of(self, owner: Owner) -> list[Owner]:
        return [o for o in self.registry.owners if o.is_module and any(unit in owner.units for unit in o.units)]

    def _unaveraged(self, owner: Owner) -> tuple[list[Unit], list[tuple[Unit, int]]]:
        """The units with gradients that are a rank's own, and the gradients that were changed after their exchange."""
        changed = []
        for unit in owner.units:
            for position in unit.averaged:
                if (gradient := unit.parameters[position].grad) is None:
                    unit.dirty.pop(position, None)
                elif (version := getattr(gradient, "fabricore_averaged_at", None)) is None:
                    unit.dirty[position] = None
                elif version != version_of(gradient):
                    changed.append((unit, position))
                    if owner.exchanges_seen.get(unit.key) == unit.exchanges:
                        # No pass has come since the last step, so the user has filled it.
                        unit.dirty[position] = None
        return [unit for unit in owner.units if unit.dirty], changed

    def _check(self, optimizer: Optimizer, owner: Owner, modules: list[Owner], progress: _Progress) -> None:
        communicator = self.communicator
        units, changed = self._unaveraged(owner) if self.averager else ([], [])
        # Clipping changes gradients alike on all ranks, and a term that is added by hand may not. Only a checksum can
        # tell, and on a device it would take a wait. There the comparison of weights finds it later.
        gradients: list[Any] = [unit.parameters[position].grad for unit, position in changed]
        edits = zlib.crc32(repr([crc_of(gradient) for gradient in gradients if gradient.is_cpu]).encode())
        is_pending = bool(units) or any(module.buffers_are_due for module in modules)
        fillers = _fillers(owner)
        settings = settings_of(optimizer)
        sums: drift.Sums = {}
        for module in modules:
            self._samplers[module] = None
        if progress.sampler.count_step():
            sums = progress.sampler.take(drift.replicated(owner.units, communicator.size))
        flags = bytes([_HAS_GRADIENTS * is_pending | _HAS_FILLERS * bool(fillers)])
        head = flags + edits.to_bytes(4, "big") + zlib.crc32(repr(settings).encode()).to_bytes(4, "big")
        said = set(communicator.all_gather_inline(progress.call, head + drift.digest(sums)))

        if len({text[5:9] for text in said}) > 1:
            self._raise_for_settings(progress.call, owner, settings)
        when = f"before step {progress.steps + 1}"
        drift.raise_if_different(communicator, progress.call, [text[9:] for text in said], sums, when)
        if edits_differ := len({text[1:5] for text in said}) > 1:
            for unit, position in changed:
                unit.dirty[position] = None
        if self.averager is not None and (edits_differ or any(text[0] & _HAS_GRADIENTS for text in said)):
            self.averager.average(owner.units, modules)
        if all(text[0] & _HAS_FILLERS for text in said):
            for key in set.intersection(*communicator.all_gather_object(progress.call, set(fillers))):
                fillers[key].grad = None
        if self.compares_gradients:
            named = drift.replicated(owner.units, communicator.size)
            whole = {f"the gradient of {name}": p.grad for name, p in named.items() if _is_comparable(p.grad)}
            _compare(communicator, progress.call, _checksums(whole, crc_of), when, _TENSOR_PARALLEL)

    def _raise_for_settings(self, call: Call, owner: Owner, settings: list[tuple[int, str, Any]]) -> None:
        texts = {(number, name): repr(value) for number, name, value in settings}
        by_rank = dict(zip(self.communicator.ranks, self.communicator.all_gather_object(call, texts), strict=True))
        for key in dict.fromkeys(key for theirs in by_rank.values() for key in theirs):
            values = {rank: theirs.get(key, "missing") for rank, theirs in by_rank.items()}
            if found := describe_difference(values):
                raise DivergenceError(
                    f"the replicas would diverge: `{key[1]}` in parameter group {key[0]} of {owner.label} differs "
                    f"{found[0]} ({', '.join(list(dict.fromkeys(values.values()))[:4])}). No weight has moved. Give a "
                    "scheduler the same input on every rank, such as `fabric.all_reduce(loss)`, and step it on all. "
                    f"{drift.IF_MEANT}",
                    found[1],
                )


def settings_of(optimizer: Optimizer) -> list[tuple[int, str, Any]]:
    """The numbers and words in its groups. Other objects may show addresses, and reading a device takes a wait."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        if isinstance(value, Tensor):
            return value.item() if value.is_cpu and value.numel() == 1 else None
        return float(value) if isinstance(value, float) else value if isinstance(value, Number | str) else None

    return [
        (number, name, len(value) if name == "params" else value if type(value) in _PLAIN else plain(value))
        for number, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
    ]


_PLAIN = (float, bool, int, type(None))


def _fillers(owner: Owner) -> dict[tuple[str, int], Tensor]:
    """The sharded parameters for which this rank has given FSDP nothing but zeros. One process would have `None`."""
    return {
        (unit.key, position): parameter
        for unit in owner.units
        if len(unit.averaged) < len(unit.parameters)
        for position, parameter in enumerate(unit.parameters)
        if getattr(parameter.grad, "fabricore_is_filler", False)
    }


def _is_comparable(gradient: Tensor | None) -> bool:
    if gradient is None or not gradient.is_cpu or gradient.is_sparse:
        return False
    return not is_sharded(gradient) or not any(placement.is_partial() for placement in gradient.placements)


def _checksums(tensors: dict[str, Any], checksum_of: Callable[[Tensor], int], scope: object = None) -> drift.Sums:
    return {name: ((scope, shard_of(t)), checksum_of(local_part(t.detach()))) for name, t in tensors.items()}


def _compare(communicator: Communicator, call: Call, sums: drift.Sums, *texts: str) -> None:
    drift.raise_if_different(communicator, call, communicator.all_gather_inline(call, drift.digest(sums)), sums, *texts)


def _groups_with(optimizer: Optimizer) -> list[ReplicaGroup]:
    return sorted((group for group in _groups if group.holds(optimizer)), key=lambda group: group.communicator.ranks)


def share_new_parameters(optimizer: Optimizer) -> None:
    """Every rank calls this, after it has added parameters to a set-up optimizer."""
    for group in _groups_with(optimizer):
        group.add_optimizer(optimizer)


def settle_gradients(optimizer: Optimizer) -> None:
    """Average the optimizer's gradients now, if its step would have to. They are about to be clipped."""
    for group in _groups_with(optimizer):
        group.settle(group.registry.add_optimizer(optimizer))


def compare_at_save(world: Communicator, modules: Sequence[nn.Module], checksum_of: Callable[[Tensor], int]) -> None:
    """A collective call, which compares all weights of the set-up ones among `modules`."""
    sums: drift.Sums = {}
    for group in list(_groups):
        owners = filter(None, (group.registry.owner_of(plain_module(module)) for module in modules))
        # A parameter that was added and never used may still be each rank's own.
        units = [unit for owner in owners for unit in owner.units if unit.is_alike and group.compares]
        sums |= _checksums(drift.replicated(units, group.communicator.size), checksum_of, group.communicator.ranks)
    _compare(world, _AT_SAVE, dict(sorted(sums.items())), "at this save, so nothing was written")
