"""The centre of the package. The layers above reach other ranks only through the methods of a `Communicator`."""

import contextlib
import operator
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from fabricore._utils.env import object_limit
from fabricore._utils.stack import call_site
from fabricore._utils.text import name_error, name_ranks, spec_of
from fabricore._utils.timeouts import DEFAULT_TIMEOUT, Timeout, to_seconds
from fabricore._utils.torch_compat import is_profiling
from fabricore.collectives import objects, p2p, tensors
from fabricore.collectives.queue import Handle, WorkQueue
from fabricore.collectives.tracing import Recorder, TracingTransport
from fabricore.collectives.work import AgreedError, Group, Work
from fabricore.control.deadlock import calling_threads
from fabricore.control.deferred import History, StallCheck
from fabricore.control.events import COLLECTIVES, AbortEvent, RankExit, SequenceNumbers, root_cause
from fabricore.control.fingerprint import Call, CallReport
from fabricore.control.monitor import Monitor
from fabricore.control.peers import Process, this_process
from fabricore.control.rendezvous import Rendezvous
from fabricore.control.store import DEFAULT_PREFIX, StoreConnection
from fabricore.control.watchdog import PendingOp, Watchdog
from fabricore.errors import FabricoreError, SerializationError, copy_error, mark_secondary
from fabricore.serialization.buffers import is_raw, tensor_error
from fabricore.serialization.pickler import Packed, pack
from fabricore.transport.base import SoloTransport, Transport
from fabricore.transport.device import DeviceGroup
from fabricore.transport.reduce import op_error
from fabricore.transport.select import Topology

T = TypeVar("T")

_MAIN_THREAD = threading.main_thread().ident

# All of this process's, so that a forked child can disable them.
_communicators: weakref.WeakSet["Communicator"] = weakref.WeakSet()


class Communicator:
    """One rank's end of one group. Its calls run one at a time, checked against the other ranks' and under a deadline.

    Each method takes a `Call` that describes it. The members must pass equal ones, or all raise a `DesyncError` that
    shows them. So a `Call` must name whatever has to match: the op, the root, dtypes and shapes. Roots and peers are
    group ranks, reduce ops are the names that `resolve_op` returns, and tensors must have passed `tensor_error`.

    Some methods take a `flag`, and return whether any member set it. It travels with the fingerprint, so it costs no
    round of its own. If one member passes a flag, all must.

    An error that interrupts a call aborts the communicator on every member, because they could not get back in step.
    An error from `fail` or from a `check_*` method is raised by all at the same step, and leaves it usable.

    Args:
        transport: Carries objects and CPU tensors. The communicator owns it.
        processes: The members, by global rank, ascending.
        timeout: Seconds that a call waits for the other members.
        object_limit: The most bytes that one object collective may carry.
        monitor: Tells of other ranks' failures. Only a group of one can do without.
        id: The name of this communicator in events, which is the same on all members.
        recorder: Where calls are traced, if they are.
    """

    def __init__(
        self,
        transport: Transport,
        processes: Mapping[int, Process],
        timeout: float,
        object_limit: int,
        monitor: Monitor | None = None,
        id: str = "",
        recorder: Recorder | None = None,
    ) -> None:
        if recorder is not None:
            transport = TracingTransport(transport)
        self.id = id
        self.timeout = timeout
        # Whether another rank's exception is raised here as its own type, and not as a `RemoteError`.
        self.raises_root_causes = False
        # Why no more calls can be made, once the communicator has been aborted or closed.
        self.error: FabricoreError | None = None
        self.is_closed = False
        self._group = Group(transport, processes, object_limit, id, monitor.signer if monitor else None)
        self._recorder = recorder
        self._monitor = monitor
        self._owns_monitor = False
        self._aborts = monitor.aborts if monitor else {}
        # The call that is under way. It is what keeps a second thread out: an interrupt could leave a lock held.
        self._running: Work | None = None
        # Made by the first asynchronous call.
        self._queue: WorkQueue | None = None
        transport.make_watchdog = self._make_watchdog
        if monitor is not None:
            monitor.sequence_numbers[id] = self._group.sequence_numbers
        _communicators.add(self)

    @classmethod
    def solo(cls) -> "Communicator":
        """A group of this process alone, which needs no store."""
        return cls(SoloTransport(), {0: Process("", "", 0)}, DEFAULT_TIMEOUT, object_limit())

    @classmethod
    def from_store(cls, store: dist.Store, rank: int, size: int, timeout: Timeout) -> "Communicator":
        """Build one from what torch gives a backend. It needs no process group. All `size` ranks call this together."""
        seconds = to_seconds(timeout)
        connection = StoreConnection(dist.PrefixStore(DEFAULT_PREFIX, store))
        monitor = Monitor(connection, rank, size)
        try:
            topology = Topology(Rendezvous(connection, monitor, range(size), rank, seconds), this_process())
            transport = topology.open_transport(topology.ranks_on_this_host)
        except BaseException:
            monitor.stop()
            raise
        communicator = cls(transport, topology.processes, seconds, topology.object_limit, monitor, topology.group_id)
        communicator._owns_monitor = True
        return communicator

    # The group

    @property
    def group_rank(self) -> int:
        """This rank's position among the members. Roots, peers and lists go by it."""
        return self._group.group_rank

    @property
    def global_rank(self) -> int:
        """This rank's number in the world. Messages to the user go by it."""
        return self._group.global_rank

    @property
    def size(self) -> int:
        return self._group.size

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' global ranks, by group rank."""
        return self._group.ranks

    @property
    def processes(self) -> Mapping[int, Process]:
        return self._group.processes

    @property
    def transport(self) -> Transport:
        return self._group.transport

    @property
    def inline_limit(self) -> int:
        """The most bytes that can travel with a fingerprint, and so cost no round of their own."""
        return self._group.inline_limit

    @property
    def monitor(self) -> Monitor | None:
        return self._monitor

    @property
    def sequence_numbers(self) -> SequenceNumbers:
        return self._group.sequence_numbers

    @property
    def device(self) -> torch.device:
        """Where the accelerator tensors inside received objects land."""
        return self._group.device

    @device.setter
    def device(self, device: torch.device) -> None:
        self._group.device = device

    @property
    def device_group(self) -> DeviceGroup | None:
        """What carries accelerator tensors. Without it they are copied through the host."""
        return self._group.device_group

    @device_group.setter
    def device_group(self, device_group: DeviceGroup | None) -> None:
        self._group.device_group = device_group

    @property
    def is_busy(self) -> bool:
        """Whether some thread is in a call."""
        return self._running is not None

    @property
    def is_running_here(self) -> bool:
        """Whether this thread is in a call."""
        work = self._running
        return work is not None and work.thread == threading.get_ident()

    def group_rank_of(self, global_rank: Any, argument: str) -> int:
        """Convert a user's root or peer, which errors call `argument`. `None` is the first member."""
        if global_rank is None:
            return 0
        try:
            return self._group.ranks.index(operator.index(global_rank))
        except TypeError:
            raise TypeError(f"{argument} must be a global rank, an integer, not {global_rank!r}.") from None
        except ValueError:
            raise ValueError(
                f"{argument}={global_rank} is not in this group. It has global {name_ranks(self.ranks)}."
            ) from None

    # Synchronisation

    def barrier(self, call: Call, *, timeout: float | None = None) -> None:
        """Wait until every member is in this call. Accelerators are not waited for."""
        self._run(call, Work.check_and_gather, (), timeout)

    def monitored_barrier(self, call: Call, timeout: float | None) -> None:
        """A barrier that no member passes if another has given up, even one that arrives just afterwards."""
        self._run(call, Work.check_twice, (), timeout)

    def all_gather_inline(self, call: Call, payload: bytes, *, timeout: float | None = None) -> list[bytes]:
        """A barrier that also returns every member's payload, which must fit in `inline_limit`."""
        return self._run(call, Work.check_and_gather, (payload,), timeout)

    # Tensors

    def all_reduce(
        self, call: Call, tensor: Tensor, op: str, *, out: Tensor | None = None, flag: bool | None = None
    ) -> bool:
        """Reduce `tensor` over the members, into `out` or else in place."""
        if out is None and flag is None and is_raw(tensor):
            self.all_reduce_raw(call, tensor, op)
            return False
        return self._run(call, tensors.all_reduce, ([(tensor, tensor if out is None else out, op)], flag))

    def all_reduce_raw(self, call: Call, tensor: Tensor, op: str) -> None:
        """`all_reduce` in place, of a tensor that is known to pass `is_raw`."""
        self._run(call, tensors.all_reduce_raw, (tensor, op))

    def all_reduce_coalesced(self, call: Call, reductions: Sequence[tensors.Reduction]) -> None:
        """Reduce each `(source, target, op)`, all under one check. Small ones take one round together."""
        self._run(call, tensors.all_reduce, (reductions,))

    def broadcast(self, call: Call, tensor: Tensor, root: int, *, flag: bool | None = None) -> bool:
        """Fill `tensor` with that of `root`."""
        return self._run(call, tensors.broadcast, (tensor, root, flag))

    def all_gather(self, call: Call, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        """Fill `outputs` with every member's `tensor`."""
        self._run(call, tensors.all_gather, (outputs, tensor))

    def all_gather_stacked(self, call: Call, sources: Sequence[Tensor]) -> list[Tensor]:
        """For each source, a new tensor of shape `(size, ...)` that holds every member's, all under one check."""
        return self._run(call, tensors.all_gather_stacked, (sources,))

    def all_gather_v(self, call: Call, tensor: Tensor, *, flag: bool = False) -> tuple[list[Tensor], bool]:
        """Every member's tensor, whatever its dtype and shape. This member's entry is `tensor` itself."""
        return self._run(call, tensors.all_gather_v, (tensor, flag))

    def reduce_scatter(
        self, call: Call, inputs: Mapping[int, Tensor], op: str, *, out: Tensor | None = None, flag: bool = False
    ) -> tuple[Tensor | None, bool]:
        """Reduce each input, in rank order, on the member that it is listed under. All list the same members.

        Returns this member's result as a new tensor, or `None` if it is not listed. It is also copied to `out`.
        """
        return self._run(call, tensors.reduce_scatter, (inputs, op, out, flag))

    def all_to_all(self, call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Send the i-th input to the i-th member, and fill the i-th output from it. Each pair's shapes are checked."""
        self._run(call, tensors.all_to_all, (outputs, inputs))

    def all_to_all_v(self, call: Call, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
        """`all_to_all` between some pairs only, as in a gather. `call` must ensure that each pair's shapes agree."""
        self._run(call, tensors.all_to_all_v, (sends, recvs))

    def exchange(self, call: Call, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int = 0) -> None:
        """Send and receive at once. Only the peers that are named take part, and each pair's shapes are checked."""
        self._run(call, p2p.exchange, (sends, recvs, tag), is_collective=False)

    def receive_from_any(self, call: Call, tensor: Tensor, tag: int = 0) -> None:
        """Fill `tensor` from whichever member sends with this tag."""
        self._run(call, p2p.receive_from_any, (tensor, tag), is_collective=False)

    # Calls whose check is deferred to the next ordinary call, for the many that one forward or backward pass makes

    def defers_checks_for(self, tensor: Tensor) -> bool:
        """Whether to use the calls below. On shared memory a check costs microseconds, so it is made at once."""
        device_group = self._group.device_group
        if device_group is not None and tensor.device.type in device_group.device_types:
            return True
        return tensor.is_cpu and self.transport.supports_tags

    def defer(self, call: Call) -> None:
        """Record a collective that the caller starts on torch's own group next. This does not wait for any rank.

        The caller must `confirm` before anything that cannot be undone uses the result, such as an optimizer step.
        """
        self._run(call, Work.defer_check, (), is_traced=False)

    def all_gather_deferred(self, call: Call, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        """`all_gather` into contiguous CPU tensors. Data is tagged with the fingerprint, so other calls never mix."""
        self._run(call, tensors.all_gather_deferred, (outputs, tensor), is_traced=False)

    def reduce_scatter_deferred(self, call: Call, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
        """`reduce_scatter` of one contiguous CPU tensor for each member, tagged in the same way."""
        self._run(call, tensors.reduce_scatter_deferred, (output, inputs, op), is_traced=False)

    def confirm(self, call: Call) -> None:
        """A barrier that checks the deferred calls. If there are none, it does nothing."""
        if self._group.deferred.reports:
            self.barrier(call)

    def watch_for_stalls(self) -> None:
        """Every member calls this before any defers a check, so that a mismatch is named even if it blocks them."""
        monitor, numbers = self._monitor, self.sequence_numbers
        if monitor is not None and self.size > 1 and self.id not in monitor.stall_checks:
            monitor.stall_checks[self.id] = StallCheck(
                self.id,
                self.ranks,
                self.global_rank,
                lambda: numbers[COLLECTIVES],
                self._history,
                monitor.clock,
                monitor.signer,
            )

    def _history(self) -> History:
        """This runs on the monitor's thread."""
        work, deferred = self._running, self._group.deferred.reports.copy()
        waiting: dict[int, CallReport] = {}
        if work is not None and work.is_collective:
            site, host = work.site or call_site(threading.main_thread().ident), self.processes[self.global_rank].host
            waiting[work.sequence_number] = CallReport(work.call, site, host)
        return History({**waiting, **deferred}, bool(deferred))

    # Objects. Every result is a copy, this member's own object included.

    def all_gather_object(self, call: Call, obj: Any) -> list[Any]:
        return self._unpickle(call, self._run(call, objects.gather, (self._pack(call, obj), None)))

    def gather_object(self, call: Call, obj: Any, root: int) -> list[Any] | None:
        """Every member's object on `root`, and `None` elsewhere."""
        parts, may_fail = self._run(call, objects.gather, (self._pack(call, obj), root))
        gathered = self._unpickle(call, (parts if self.group_rank == root else [], may_fail))
        return gathered if self.group_rank == root else None

    def broadcast_object(self, call: Call, obj: Any, root: int) -> Any:
        packed = self._pack(call, obj) if self.group_rank == root else None
        parts, may_fail = self._run(call, objects.gather, (packed, None))
        return self._unpickle(call, ([parts[root]], may_fail))[0]

    def scatter_object(self, call: Call, objs: Sequence[Any] | None, root: int) -> Any:
        """This member's item of the list that `root` passes."""
        packed = []
        if self.group_rank == root:
            if not isinstance(objs, Sequence) or isinstance(objs, str | bytes):
                problem = f"the source must pass a list with one object for each rank, not {type(objs).__name__}."
                self.fail(call, (ValueError if objs is None else TypeError)(problem))
            if len(objs) != self.size:
                problem = f"the source must pass one object for each of the {self.size} ranks, not {len(objs)}."
                self.fail(call, ValueError(problem))
            packed = [self._pack(call, obj) for obj in objs]
        return self._unpickle(call, self._run(call, objects.scatter, (packed, root)))[0]

    def _pack(self, call: Call, obj: Any) -> Packed:
        try:
            return pack(obj)
        except Exception as cause:
            if objects.is_from_signal_handler(cause):
                self.interrupt(call.op, cause)
                raise
            error = objects.pickling_error(obj, cause)
        self.fail(call, error)

    def _unpickle(self, call: Call, arrived: objects.Arrived) -> list[Any]:
        """This runs the user's code, so it comes after the call. If it may fail, one more round tells all members."""
        parts, may_fail = arrived
        if not may_fail:
            return objects.unpickle(self._group, parts)
        try:
            unpickled = objects.unpickle(self._group, parts)
        except SerializationError as cause:
            error = cause
        except Exception as interruption:
            self.interrupt(call.op, interruption)
            raise
        else:
            self._run(call, Work.check_and_gather, (), is_traced=False)
            return unpickled
        self.fail(call, error)

    # Asynchronous calls

    def submit(self, function: Callable[[], Any]) -> Handle:
        """Run a function that makes calls on this communicator after all earlier calls, and before all later ones."""
        if self._queue is None:
            self.check_usable()
            self._queue = WorkQueue(lambda error: self.interrupt("an asynchronous call", error))
        return self._queue.submit(function, call_site())

    def drain(self) -> None:
        """Wait for the asynchronous calls so far. Their errors stay with their handles."""
        if self._queue is not None:
            self._queue.drain()

    def watch_peers(
        self, call: Call, site: str, key: Hashable, required: Mapping[int, int], timeout: float | None
    ) -> Watchdog:
        """For a wait outside this communicator's transport, until one peer's sequence number under `key` is reached."""
        assert self._monitor is not None
        op = PendingOp(
            communicator_id=self.id,
            rank=self.global_rank,
            processes=self.processes,
            call=call,
            site=site,
            timeout=timeout or self.timeout,
            sequence_number=self.sequence_numbers[COLLECTIVES],
            peer_sequence_numbers={self.ranks[peer]: number for peer, number in required.items()},
            peer_key=key,
            is_any_source=len(required) > 1,
        )
        return Watchdog(self._monitor, op)

    def abort(self, error: FabricoreError) -> NoReturn:
        """Raise `error` here, and on every member in its current or next call."""
        assert self._monitor is not None
        self._monitor.post(AbortEvent(self.id, error))
        raise error

    def interrupt(self, op: str, error: BaseException) -> None:
        """Abort, because `error` has made this rank leave the function `op`, perhaps without making its call."""
        if self.error is None and self.size > 1:
            self._abort(Call(op), error)

    def check_usable(self) -> None:
        """Raise if the communicator has been aborted or closed."""
        if self.error is not None or self.id in self._aborts:
            self._raise_aborted()

    def known_failure(self) -> FabricoreError | None:
        """Why the collectives that are pending on torch's own group may never finish, if an event tells."""
        if (error := self._aborts.get(self.id)) is not None:
            return copy_error(error)
        for event in self._monitor.exits if self._monitor else ():
            if (
                event.is_failure
                and event.rank != self.global_rank
                and (event.final or self.id in event.sequence_numbers)
            ):
                return event.as_error()
        return None

    def check_members(self) -> None:
        """`check_usable`, which also raises once another rank has failed. For a wait that has no watchdog."""
        if (error := self.known_failure()) is not None:
            # The other members read the same event, so they need not be told.
            self._aborts.setdefault(self.id, error)
        self.check_usable()

    # Bad arguments. Raising on one rank alone would leave the others waiting, so these raise on every member.

    def fail(self, call: Call | str, error: Exception) -> NoReturn:
        """Enter `call` only to make every member raise `error`. If the others are in another call, that is raised.

        Pass only the op's name, or a call without arguments, if the error has kept this rank from describing them.
        """
        has_arguments = isinstance(call, Call) and call.arguments != ""
        self._run(call if isinstance(call, Call) else Call(call), Work.fail, (error, has_arguments))
        raise AssertionError("unreachable")

    def check_tensor(self, call: Call | str, tensor: Any) -> None:
        """Fail unless this is a dense tensor with memory of its own."""
        if (error := tensor_error(tensor)) is not None:
            self.fail(call, error)

    def check_op(self, call: Call | str, op: str, dtype: torch.dtype) -> None:
        """Fail unless `op` can reduce tensors of this dtype."""
        if (error := op_error(op, dtype)) is not None:
            self.fail(call, error)

    def check_list(self, call: Call | str, argument: str, items: Any) -> None:
        """Fail unless `items` has one item for each member."""
        if not isinstance(items, Sequence) or len(items) != self.size:
            found = len(items) if isinstance(items, Sequence) else type(items).__name__
            problem = f"{argument} must be a list with one item for each of the {self.size} ranks, not {found}."
            self.fail(call, ValueError(problem))

    def check_tensor_list(self, call: Call | str, argument: str, items: Any, like: Tensor | None = None) -> None:
        """Fail unless `items` has one tensor for each member, with the dtype, shape and device type of `like`."""
        self.check_list(call, argument, items)
        for item in items:
            self.check_tensor(call, item)
            if like is not None and spec_of(item) != spec_of(like):
                problem = f"every tensor in {argument} must be {spec_of(like)}, but one is {spec_of(item)}."
                self.fail(call, ValueError(problem))

    # The life of a call

    def _run(
        self,
        call: Call,
        algorithm: Callable[..., T],
        buffers: tuple[Any, ...],
        timeout: float | None = None,
        is_collective: bool = True,
        is_traced: bool = True,
    ) -> T:
        """Run `algorithm(work, *buffers)`. That of a collective must begin by checking the fingerprint."""
        if (queue := self._queue) is not None:
            queue.drain()
        if self.error is not None or self.id in self._aborts:
            self._raise_aborted()
        numbers = self._group.sequence_numbers
        work = Work(self._group, call, is_collective, timeout or self.timeout, buffers)
        if queue is not None:
            work.site = queue.site
        if work.thread != _MAIN_THREAD and self._monitor is not None:
            calling_threads.add(threading.current_thread())
        # Python switches threads and runs signal handlers only at calls and loops. There is none between this test
        # and the assignments, nor in the `finally` block.
        if self._running is not None:
            raise self._reentry_error(call)
        try:
            self._running = work
            work.sequence_number = numbers[COLLECTIVES] = numbers[COLLECTIVES] + is_collective
            if (self._recorder is None and not is_profiling()) or not is_traced:
                return algorithm(work, *buffers)
            return self._run_traced(work, algorithm)
        except AgreedError as agreed:
            error: BaseException = agreed.error
        except BaseException as interruption:
            self._abort(call, interruption)
            if not self.raises_root_causes or (error := root_cause(interruption)) is interruption:
                raise
        finally:
            self._running = None
        # Raising outside the `except` blocks keeps our own exception out of the user's traceback.
        raise error

    def _run_traced(self, work: Work, algorithm: Callable[..., T]) -> T:
        transport = self._group.transport
        with record_function(f"fabricore::{work.call.op}") if is_profiling() else contextlib.nullcontext():
            if self._recorder is not None and isinstance(transport, TracingTransport):
                return self._recorder.record(work, transport, lambda: algorithm(work, *work.buffers))
            return algorithm(work, *work.buffers)

    def _reentry_error(self, call: Call) -> FabricoreError:
        running = self._running
        return FabricoreError(
            f"{call} was entered while {running.call if running else 'another call'} is under way in the same group, "
            "from another thread or a signal handler. Make a group's calls from one thread, or give each thread its "
            "own `new_group`."
        )

    def _make_watchdog(self) -> Watchdog:
        work = self._running
        assert self._monitor is not None and work is not None
        op = PendingOp(
            communicator_id=self.id,
            rank=self.global_rank,
            processes=self.processes,
            call=work.call,
            site=work.call_site(),
            timeout=work.timeout,
            sequence_number=work.sequence_number,
            peer_sequence_numbers=work.peer_sequence_numbers,
            is_any_source=work.is_any_source,
            absent=self._absent_ranks,
        )
        return Watchdog(self._monitor, op)

    def _absent_ranks(self) -> list[int] | None:
        absent = self.transport.absent()
        return absent and [self.ranks[member] for member in absent]

    def _abort(self, call: Call, error: BaseException) -> None:
        """This rank has left `call` half-way. Tell the others, or they would pair that call with its next one."""
        if self._monitor is None:
            return
        if isinstance(error, FabricoreError):
            reason = copy_error(error)
        else:
            text = f"rank {self.global_rank} was interrupted in {call} by {name_error(error)}"
            reason = mark_secondary(FabricoreError(text))
        if self.id not in self._aborts:
            self._monitor.post(AbortEvent(self.id, reason))
        self.transport.abort()
        # This comes last. If a second interrupt cuts the above short, `interrupt` sees no error yet and repeats it.
        self.error = reason

    def _raise_aborted(self) -> NoReturn:
        if self.error is not None:
            raise copy_error(self.error, "" if self.is_closed else "the group is broken by an earlier error: ")
        # Another member has aborted, and this is the first call here since then.
        self.error = self._aborts[self.id]
        self.transport.abort()
        error = copy_error(self.error)
        raise root_cause(error) if self.raises_root_causes else error

    def reopen(self, transport: Transport, id: str) -> None:
        """Start afresh on a new transport, in whatever state the calls so far have left this member.

        Modules and meshes hold the communicator, so it stays the same object. No call may be under way.
        """
        old, monitor = self._group, self._monitor
        assert monitor is not None
        old.transport.abort()
        old.scratch.clear()
        old.transport.close()
        del old.transport.make_watchdog, monitor.sequence_numbers[self.id]
        was_watched = monitor.stall_checks.pop(self.id, None) is not None
        transport = transport if self._recorder is None else TracingTransport(transport)
        transport.make_watchdog = self._make_watchdog
        self._group = Group(transport, old.processes, old.object_limit, id, monitor.signer)
        self._group.device, self._group.device_group = old.device, old.device_group
        self.id, self.error = id, None
        monitor.sequence_numbers[id] = self._group.sequence_numbers
        if was_watched:
            self.watch_for_stalls()

    def close(self) -> None:
        """Release the transport. Later calls raise. May be repeated."""
        if self.is_closed:
            return
        self._disable("This group has been torn down.")
        if self._queue is not None:
            self._queue.close()
            self._queue = None
        if self._monitor is not None:
            self._monitor.stall_checks.pop(self.id, None)
        if self._owns_monitor and self._monitor is not None:
            host = self.processes[self.global_rank].host
            self._monitor.post(RankExit(self.global_rank, host, "left", {self.id: self.sequence_numbers.copy()}))
            self._monitor.stop()
        if self.is_busy:
            # Another thread is in a call and still uses the transport. Its watchdog finds this error and raises it.
            self._aborts[self.id] = FabricoreError("This group was torn down during the call.")
            return
        self._group.scratch.clear()
        self.transport.close()
        # This breaks a reference cycle, so that the memory is freed now and not by the garbage collector.
        del self.transport.make_watchdog

    def _disable(self, reason: str) -> None:
        self.is_closed = True
        self.error = FabricoreError(reason)


def _open_communicators() -> list[Communicator]:
    """Those that have a store. A solo communicator shares nothing with other processes."""
    return [communicator for communicator in _communicators if not communicator.is_closed and communicator.id]


def any_communicator_aborted() -> bool:
    """Whether a call in this process has failed in a way that its group cannot recover from."""
    return any(communicator.error for communicator in _open_communicators())


def _disable_in_child() -> None:
    """A forked child shares the rank's segment and sockets, so a call from it would corrupt the rank's own."""
    for communicator in _open_communicators():
        # A thread that was in a call does not exist in the child.
        communicator._running = communicator._queue = None
        communicator._disable(
            f"This process is a fork of rank {communicator.global_rank}, such as a DataLoader worker, and cannot use "
            "that rank's collectives. Make the call in the rank itself."
        )


os.register_at_fork(after_in_child=_disable_in_child)
