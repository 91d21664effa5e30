"""Following backward passes, and agreeing at their end on what is to be averaged.

Every pass makes the same call until all ranks say in it that they have ended. Before that, a rank may use the call to
ask for a unit to be *opened*. If all ask for the same one, they are bound to send its buckets in its `order`, each as
soon as it is ready and at the latest when the pass ends. That is what lets sums overlap the pass. Whatever else any
rank has a new gradient for is sent afterwards.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.torch_compat import version_of
from fabricore.collectives import Collective
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.errors import UsageError
from fabricore.training.averaging.buckets import Network, lay_out
from fabricore.training.averaging.registry import Owner, Registry, Unit
from fabricore.training.init import broadcast_together

STEP_IN_BACKWARD = (
    "An optimizer steps, or gradients are cleared, inside the backward pass. They have not been averaged by then, so "
    "each rank would take another step. Call `optimizer.step()` after `fabric.backward(loss)`."
)
_SAME_MODELS = f"Every rank must run backward passes through the same models, in the same order. {UNEVEN_DATA}"
_SAME_PARAMETERS = "Every rank must give its modules and optimizers the same parameters, at the same point of the loop."
_PASS = Call("DDP backward", "", UNEVEN_DATA, UNEVEN_DATA)
# What a rank says in that call begins with one of these.
_OPEN, _ENDED, _ENDED_WITH_NEWS = b"o", b"e", b"n"


class _UnitReport(NamedTuple):
    spec: int
    trainable: list[int]
    # In the order in which they came.
    used: list[int]
    sparse: list[int]
    # Those that came more than once in this pass, and those that came after their bucket had gone.
    repeated: list[int]
    late: list[int]


class _Report(NamedTuple):
    """What one rank has to average. It is sent whole only if the ranks' checksums of it differ, or it has changed."""

    units: dict[str, _UnitReport]
    # By the key of each module that takes part, whether no graph needs its buffers any more.
    modules: dict[str, bool]


class _Ending:
    """The callback for the end of a pass. Autograd drops it unused if the pass raises."""

    def __init__(self, end: Callable[[], None]) -> None:
        self._end, self._turns = end, 0
        self.handles: list[Any] = []

    @torch_compat.no_compile
    def queue(self, *_: Any) -> None:
        while self.handles:
            self.handles.pop().remove()
        self._turns = 0
        torch_compat.after_backward(self._run)

    @torch_compat.no_compile
    def _run(self) -> None:
        # Re-entrant checkpointing runs a pass of its own inside a node of the outer one, which goes on after that node.
        outer = torch_compat.running_node()
        if following := [node for node, _ in getattr(outer, "next_functions", ()) if node is not None]:
            self.handles = [node.register_prehook(self.queue) for node in following]
        elif self._turns == 2:
            self._end()
        else:
            # Callbacks come in the order of the first gradients, which may differ by rank. One that is queued by a
            # callback runs after all those: FSDP's has the first turn, and the check of its pass the second.
            self._turns += 1
            torch_compat.after_backward(self._run)


class Averager:
    """Averages the gradients of a registry's parameters over one group, at the end of each pass that reaches any.

    Attributes:
        overlaps: Whether buckets may be sent during a pass.
        is_joined: Whether `Join` is in use, under which some ranks only stand in.
        divides_by_all: Whether ranks that stand in count in the mean.
        is_holding: Whether backward passes leave their gradients alone, from `hold` on.
        on_averaged: Gets the units and modules of each exchange, once they are done. It may make collective calls.
    """

    def __init__(self, collective: Collective, registry: Registry) -> None:
        self._network, self._registry = Network(collective), registry
        self.communicator = self._network.communicator
        self.overlaps, self.is_joined, self.divides_by_all = True, False, True
        self.on_averaged: Callable[[list[Unit], list[Owner]], None] = lambda *_: None
        self.is_holding, self._held = False, set[str]()
        self._dirty_before: dict[str, dict[int, None]] = {}
        self._is_refreshed = False
        self._ending: weakref.ref[_Ending] | None = None
        self._reset()

    def _reset(self) -> None:
        self._ending, self._is_refreshed = None, False
        self._reached: list[Unit] = []
        self._paused: set[Unit] = set()
        self._may_open = True
        # The units that have been opened, and how many buckets of the last one have been sent.
        self._opened: list[Unit] = []
        self._sent = 0

    def refresh(self) -> None:
        """Hook new parameters. A pass does that itself, but only once one that has a hook gets a gradient."""
        self._registry.scan()
        for unit in self._registry.units:
            unit.refresh(self._on_gradient)

    def before_backward(self) -> None:
        if self._ending is None:
            self.refresh()
            self._is_refreshed = True

    def after_backward(self) -> None:
        if not torch_compat.is_in_backward():
            self.abandon()

    def expect(self, module: weakref.ref[Owner]) -> None:
        """From a hook, on every rank: this pass reaches a sharded module.

        It becomes an exchange if any rank may get a gradient for a parameter that FSDP leaves whole.
        """
        if self._ending is None and not self._is_refreshed:
            self.refresh()
        for unit in owner.units if (owner := module()) else ():
            if unit.arrivals is None and (unit.trainable or self._registry.has_outside_parameters):
                self._reach(unit)

    def abandon(self, ending: object = None) -> None:
        """Forget a pass that was left half-way. Its gradients count as not averaged."""
        if ending is not None and ending is not self._ending:
            return
        for unit in self._reached:
            unit.dirty.update(dict.fromkeys(unit.arrivals or ()))
            unit.arrivals = None
            for bucket in unit.buckets:
                bucket.abandon()
        self._reset()

    # Several passes with one exchange

    def hold(self) -> None:
        self.refresh()
        self.is_holding, self._held = True, set()
        self._dirty_before = {unit.key: dict(unit.dirty) for unit in self._registry.units}

    def names(self) -> dict[Tensor, tuple[str, int]]:
        """For each parameter that is averaged, a name that means the same on every rank."""
        return {u.parameters[position]: (u.key, position) for u in self._registry.units for position in u.averaged}

    def unaveraged(self) -> list[str]:
        """The keys of the units that passes have reached since `hold`."""
        return list(self._held)

    def release(self, keys: Iterable[str], are_averaged: bool) -> None:
        """Every rank calls this, with the `unaveraged` of all. With `are_averaged`, the sums are done."""
        units = list(filter(None, map(self._registry.unit, keys)))
        for unit in units if are_averaged else ():
            before = self._dirty_before.get(unit.key, {})
            _mark_as_averaged(unit, [position for position in unit.averaged if position not in before])
            unit.dirty.update(before)
        self.average(units, [o for o in self._registry.owners if o.is_module and any(u in units for u in o.units)])

    # During a pass

    def _on_gradient(self, unit: Unit, position: int) -> None:
        arrivals = self._reach(unit) if unit.arrivals is None else unit.arrivals
        arrivals.append(position)
        if (bucket := unit.awaited.pop(position, None)) is not None:
            bucket.missing -= 1
            if not bucket.missing:
                self._advance(unit)

    def _reach(self, unit: Unit) -> list[int]:
        if self._ending is None:
            if not self._is_refreshed:
                self.refresh()
            paused = [owner for owner in self._registry.owners if owner.is_paused]
            self._paused = {held for owner in paused for held in owner.units}
            if self.is_holding:
                self._paused = set(self._registry.units)
            elif paused:
                # What is in no module waits with the modules.
                self._paused.update(other for other in self._registry.units if not other.is_of_module)
            ending = _Ending(self._end)
            self._ending = weakref.ref(ending, self.abandon)
            ending.queue()
        self._reached.append(unit)
        if self.is_holding:
            self._held.add(unit.key)
        unit.arrivals, unit.awaited = [], {}
        is_current = unit.laid_out_for == (unit.spec, unit.trainable)
        if self.overlaps and not self.is_joined and is_current and len(unit.order) > 1 and unit not in self._paused:
            for bucket in unit.order:
                bucket.missing = len(bucket.expected)
                unit.awaited.update(dict.fromkeys(bucket.expected, bucket))
        return unit.arrivals

    def _advance(self, unit: Unit) -> None:
        if unit not in self._opened[-1:]:
            is_free = not self._opened or self._sent == len(self._opened[-1].order)
            if not (self._may_open and is_free) or unit in self._opened or unit.order[0].missing:
                return
            wish = _OPEN + b"%x" % zlib.crc32(f"{unit.key} {unit.spec}".encode())
            # If the ranks have taken different branches, they go on without overlap.
            self._may_open = set(self.communicator.all_gather_inline(_PASS, wish)) == {wish}
            if not self._may_open:
                return
            self._opened.append(unit)
            self._sent = 0
        self._send(unit, only_ready=True)

    @torch.no_grad()
    def _send(self, unit: Unit, only_ready: bool) -> None:
        share = 1 / self.communicator.size
        while self._sent < len(unit.order) and not (only_ready and unit.order[self._sent].missing):
            bucket = unit.order[self._sent]
            self._sent += 1
            bucket.started_at = len(unit.arrivals or ())
            bucket.start(self._network, unit.options, share, is_early=True, is_blank=False)

    def _end(self) -> None:
        try:
            for unit in self._reached:
                unit.dirty.update(dict.fromkeys(unit.arrivals or ()))
            if units := [unit for unit in self._reached if unit not in self._paused]:
                if any(unit.parameters[position].grad is None for unit in units for position in unit.arrivals or ()):
                    raise UsageError(STEP_IN_BACKWARD)
                for unit in self._opened[-1:]:
                    self._send(unit, only_ready=False)
                loose = (unit for unit in self._registry.units if unit.dirty and not unit.is_of_module)
                self.average({*units, *(unit for unit in loose if unit not in self._paused)})
        except BaseException:
            self.abandon()
            raise
        for unit in self._reached:
            unit.arrivals = None
        self._reset()

    # The exchange

    def stand_in(self) -> None:
        """Take part in an exchange with zeros, and keep nothing of it."""
        self.average((), is_blank=True)

    @torch.no_grad()
    def average(self, units: Iterable[Unit], due: Sequence[Owner] = (), is_blank: bool = False) -> None:
        """Every rank calls this, with the units that it has gradients for. The passes of `due` modules are over."""
        units = sorted(units, key=lambda unit: unit.key)
        for unit in self._opened:
            for bucket in unit.order if unit.options.hook else ():
                # A hook may make calls from another thread, and those must not meet the next one here.
                bucket.wait()
        modules = {
            owner.key: owner
            for owner in self._registry.owners
            if owner.is_module and (is_blank or owner in due or any(unit in units for unit in owner.units))
        }
        mine = _Report(
            {unit.key: _report_of(unit) for unit in units},
            {key: owner in due or not owner.open_passes for key, owner in sorted(modules.items())},
        )
        has_news = is_blank or any(unit.last_report != mine.units[unit.key] for unit in units)
        reports = self._agree(None if is_blank else mine, has_news)
        active = [report for report in reports if report is not None] if reports else [mine]
        share = 1 / (len(active) if reports and not self.divides_by_all else self.communicator.size)
        if reports:
            units = self._learn(active, mine)
        uses = []
        for unit in units:
            parts = [report.units[unit.key] for report in active if unit.key in report.units]
            uses.append(self._start(unit, parts, share, is_blank))
        for unit, used in zip(units, uses, strict=True):
            for bucket in unit.buckets:
                if bucket.started_at is not None:
                    bucket.finish(() if is_blank else used)
            if not is_blank:
                _mark_as_averaged(unit, used)
        common = [owner for key, owner in sorted(modules.items()) if all(key in report.modules for report in active)]
        # Under `Join`, torch takes the buffers of the last rank that still trains.
        trainers = [member for member, report in enumerate(reports) if report] or range(self.communicator.size)
        for owner in common:
            owner.buffers_are_due = owner.shares_buffers
            if all(report.modules[owner.key] for report in active):
                self.share_buffers(owner, trainers[-1] if self.is_joined else 0)
        self.on_averaged(units, common)

    def _agree(self, mine: _Report | None, has_news: bool) -> list[_Report | None]:
        """Every rank's report, or nothing if all have this one and had it the last time."""
        summary = (_ENDED_WITH_NEWS if has_news else _ENDED) + b"%x" % zlib.crc32(repr(mine).encode())
        while True:
            said = set(self.communicator.all_gather_inline(_PASS, summary))
            if not any(text.startswith(_OPEN) for text in said):
                break
        return self.communicator.all_gather_object(_PASS, mine) if has_news or len(said) > 1 else []

    def _learn(self, reports: list[_Report], mine: _Report) -> list[Unit]:
        """Check that the reports fit together, and plan from them. Returns the units that any rank has."""
        keys = sorted({key for report in reports for key in report.units})
        found = {key: self._registry.unit(key) for key in keys}
        units = [unit for unit in found.values() if unit is not None]
        is_common = any(all(key in report.modules for report in reports) for key in reports[0].modules)
        if not is_common and all(report.modules for report in reports):
            labels = ", ".join(dict.fromkeys(unit.label for unit in units if unit.key in mine.units))
            self.communicator.barrier(Call("DDP backward", labels, _SAME_MODELS, _SAME_MODELS))
        if (
            not all(report.units.keys() == found.keys() for report in reports)
            or self.is_joined
            or any(len({report.units[key].spec for report in reports}) > 1 for key in keys)
        ):
            specs = ", ".join(f"{len(unit.names)} parameters of {unit.label} [{unit.spec:08x}]" for unit in units)
            self.communicator.barrier(Call("DDP backward", specs, _SAME_PARAMETERS, _SAME_PARAMETERS))
        for unit in units:
            self._plan(unit, [report.units[unit.key] for report in reports if unit.key in report.units])
            unit.last_report = mine.units.get(unit.key)
        return units

    def _plan(self, unit: Unit, reports: list[_UnitReport]) -> None:
        """From what all ranks have been told, so that all come to the same layout and order."""
        options, first = unit.options, reports[0]
        sparse = {position for report in reports for position in report.sparse}
        used = dict.fromkeys(position for report in reports for position in report.used if position not in sparse)
        if not used:
            return
        is_on_host = not self._network.is_on_backend(unit.parameters[next(iter(used))]) and options.hook is None
        placed = {position for bucket in unit.buckets for position in bucket.members}
        if unit.laid_out_for != (first.spec, first.trainable) or not placed.issuperset(used):
            for bucket in unit.buckets:
                if bucket.started_at is not None:
                    # Its sum is of no use, but must have ended. Gradients that are views of it are averaged again.
                    bucket.finish(())
            # With three ranks or more, rounding depends on where a gradient lies in its bucket. A resumed run gets the
            # same layout only if that follows from the model, or from a pass that is the same in every step.
            backwards = sorted({*first.trainable, *used} - sparse, reverse=True)
            order = backwards if options.is_static or is_on_host else list(dict.fromkeys([*used, *backwards]))
            unit.buckets = lay_out(unit.label, unit.parameters, order, options, large_alone=is_on_host)
            unit.laid_out_for = first.spec, first.trainable
        repeated = {position for report in reports for position in report.repeated}
        times = {position: time for time, position in enumerate(used)}
        for bucket in unit.buckets:
            bucket.expected |= used.keys() & bucket.members
        if options.hook is not None:
            # A hook sees every bucket in every pass, by number.
            unit.order = [] if repeated else unit.buckets
        elif self._network.runs_beside(unit.parameters[next(iter(used))]):
            early = [
                b for b in unit.buckets if not used.keys().isdisjoint(b.members) and repeated.isdisjoint(b.members)
            ]
            unit.order = sorted(early, key=lambda bucket: max(times.get(position, 0) for position in bucket.members))

    def _start(self, unit: Unit, reports: list[_UnitReport], share: float, is_blank: bool) -> set[int]:
        """Send what has not gone yet, or has gone too early. Returns the gradients that any rank has."""
        sparse = {position for report in reports for position in report.sparse}
        used = {position for report in reports for position in report.used} - sparse
        late = {position for report in reports for position in report.late}
        for position in sorted(sparse):
            self._network.average_sparse(unit.label, unit.parameters[position], share, is_blank)
        for bucket in unit.buckets if used else ():
            if bucket.started_at is None:
                is_wanted = unit.options.hook is not None or not used.isdisjoint(bucket.members)
            else:
                is_wanted = not late.isdisjoint(bucket.members)
            if is_wanted:
                bucket.wait()
                bucket.started_at = 0
                bucket.start(self._network, unit.options, share, is_early=False, is_blank=is_blank)
        return used | sparse

    def share_buffers(self, owner: Owner, root: int = 0) -> None:
        """In place, so no backward pass that needs the old values may follow."""
        owner.open_passes.clear()
        if owner.buffers_are_due:
            owner.buffers_are_due = False
            broadcast_together(
                self.communicator, Call("DDP broadcast", owner.label, UNEVEN_DATA), owner.buffers(), root
            )


def _report_of(unit: Unit) -> _UnitReport:
    arrivals, parameters = unit.arrivals or [], unit.parameters
    gradients = {position: gradient for position in unit.dirty if (gradient := parameters[position].grad) is not None}
    sparse = [position for position, gradient in gradients.items() if gradient.is_sparse]
    last = {position: time for time, position in enumerate(arrivals)}
    repeated = sorted({position for time, position in enumerate(arrivals) if last[position] != time})
    late = [
        position
        for bucket in unit.order
        if bucket.started_at is not None and bucket.started_at < len(arrivals)
        for position in bucket.members
        if last.get(position, -1) >= bucket.started_at
    ]
    return _UnitReport(unit.spec, unit.trainable, list(gradients), sparse, repeated, late)


def _mark_as_averaged(unit: Unit, used: Iterable[int]) -> None:
    """On the tensors themselves, so that a step can tell those that the user has assigned or changed since."""
    unit.dirty.clear()
    unit.exchanges += 1
    for position in used:
        if (gradient := unit.parameters[position].grad) is not None:
            gradient.fabricore_averaged_at = version_of(gradient)  # type: ignore[attr-defined]
