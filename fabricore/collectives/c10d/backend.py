"""The torch.distributed backend `"fabricore"`."""

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from fabricore._utils import accelerator, torch_compat
from fabricore._utils.accelerator import accelerator_type, default_backend
from fabricore._utils.env import variables_set
from fabricore._utils.text import spec_of
from fabricore._utils.timeouts import to_seconds, torch_timeout
from fabricore._utils.torch_compat import is_profiling, no_compile_callback
from fabricore.collectives.c10d.messages import Messages
from fabricore.collectives.c10d.works import CollectiveWork, completed_work
from fabricore.collectives.collective import Collective
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.room import agree_on_room
from fabricore.collectives.torch_collective import wrap_process_group
from fabricore.collectives.world import World
from fabricore.control.events import COLLECTIVES
from fabricore.control.fingerprint import UNEVEN_GATHER, Call
from fabricore.control.traffic import Traffic
from fabricore.control.watchdog import CHECK_INTERVAL_SECONDS
from fabricore.errors import FabricoreError
from fabricore.serialization.buffers import CPU, overwrite
from fabricore.transport.gloo import close_connections
from fabricore.transport.reduce import resolve_op
from fabricore.transport.select import SHORTEST_JOIN_SECONDS

NAME = "fabricore"
_SUM = dist.ReduceOp.SUM
_BARRIER = Call("barrier")
_ALL_TO_ALL = Call("all_to_all")
_NO_TIME = timedelta()
_KEPT_SUMS = 1024  # Far more sums of one number than a forward pass starts.
# The fields of torch's options, by the names that the short forms of its calls have for them.
_OPTION_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}
_AllgatherOptions = dist.distributed_c10d.AllgatherOptions  # type: ignore[attr-defined]


def register_backend() -> None:
    """Add the torch.distributed backend `"fabricore"`. It needs no `Fabric`, and calling this again does nothing.

    On that backend, plain calls on CPU tensors go through shared memory on one host, and all calls are checked as
    fabricore's own are. Accelerator tensors go through their usual backend, such as NCCL.

    Example:
        ```python
        fabricore.register_backend()
        torch.distributed.init_process_group("fabricore")
        ```
    """
    if NAME not in dist.Backend.backend_list:
        kind = accelerator_type()
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", *([kind] if kind else [])])


def _create(options: Any, shared: Any) -> "FabricoreGroup":
    """torch calls this on each member. `shared` is `pg_options`: a strategy passes a communicator to use."""
    timeout, ranks = options.timeout.total_seconds(), options.global_ranks_in_group
    if ranks:
        world = World.of_default_group(timeout)
    else:
        world = World.for_new_default_group(options.store, options.group_rank, options.group_size, timeout)
    is_shared = isinstance(shared, Communicator)
    communicator = shared if is_shared else world.open(options.group_id, ranks or range(options.group_size), timeout)
    if ranks and not is_shared:
        try:
            agree_on_room(communicator, Call("new_group"), len(ranks))
        except FabricoreError:
            world.leave(communicator)
            raise
    group = FabricoreGroup(world, communicator, options, owns_communicator=not is_shared)
    world.attach(group, options.group_id, communicator, is_default=not ranks)
    return group


class FabricoreGroup(dist.ProcessGroup):
    """A process group in Python. It replaces torch's whole group, so it also owns the accelerator's backend.

    Attributes:
        unchecked: An ordinary group of the same members, on gloo and the accelerator's backend.
    """

    def __init__(self, world: World, communicator: Communicator, options: Any, owns_communicator: bool) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._world, self._communicator, self._owns_communicator = world, communicator, owns_communicator
        self._is_default = not options.global_ranks_in_group
        self._name: str = options.group_id
        self._backends: dict[str, Any] = {}
        self._recent_sums: deque[dist.Work] = deque(maxlen=_KEPT_SUMS)
        device = accelerator.rank_device
        with variables_set(world.interfaces):
            for kind in [] if device == CPU else dist.Backend.backend_capability[NAME][1:]:
                if (name := default_backend(torch.device(kind))) not in ("gloo", NAME):
                    self._backends[kind] = torch_compat.make_backend(name, self._store(), options, device)
        self._delegated_devices = set(self._backends)
        self._connect()
        # torch keeps a group's name in its backends, so this group needs them too.
        torch_compat.set_backends(self, self._backends)

    def _store(self) -> dist.Store:
        # torch's prefix repeats after a destroy, and gloo would then read the addresses of the earlier group.
        return dist.PrefixStore(f"{self._communicator.id}/backend/{self._name}", self._world.connection.store)

    def _connect(self) -> None:
        """Make the gloo backend, and the objects that use it."""
        communicator, store = self._communicator, self._store()
        rank, size = communicator.group_rank, communicator.size
        with variables_set(self._world.interfaces), contextlib.ExitStack() as stack:
            if len({process.network for process in communicator.processes.values()}) > 1:
                # A message on a slow link is not late while its bytes move, and the watchdog must see that they do.
                stack.enter_context(self._world.monitor.traffic.setdefault(communicator.id, Traffic()).connecting())
            patience = torch_timeout(max(communicator.timeout, SHORTEST_JOIN_SECONDS))
            addresses = dist.PrefixStore("gloo", store)
            gloo = torch_compat.ObservedGloo.connect(addresses, rank, size, patience, self._world.gloo_devices)

        def on_timeout(timeout: timedelta) -> timedelta:
            communicator.timeout = to_seconds(timeout)
            return torch_timeout(communicator.timeout)

        gloo.on_timeout = on_timeout
        self._backends["cpu"] = gloo
        self.unchecked = dist.ProcessGroup(store, rank, size)
        torch_compat.set_backends(self.unchecked, self._backends)
        self._messages = Messages(communicator, gloo, self._name)
        # A member that went on, and perhaps closed its connections, would fail one that is still connecting.
        communicator.barrier(Call("new_group"))

    def reopen(self) -> None:
        """Once the communicator has been reopened: drop what is pending on gloo, and connect anew."""
        self._messages.close()
        if torch_compat.calls_so_far(self.unchecked):
            close_connections(self._backends["cpu"])
        self._connect()
        torch_compat.name_like(self.unchecked, self)

    def getBackendName(self) -> str:
        return NAME

    def name(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self.unchecked.get_group_store()

    def _get_sequence_number_for_group(self) -> int:
        return self._communicator.sequence_numbers[COLLECTIVES]

    def set_timeout(self, timeout: timedelta) -> None:
        for backend in self._backends.values():
            torch_compat.set_timeout(backend, timeout)

    def split_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "The backend 'fabricore' cannot split a group. Use `new_group`, and give `init_process_group` no "
            "`device_id`, with which torch splits groups by itself."
        )

    def merge_remote_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The backend 'fabricore' cannot merge groups. Use `new_group`.")

    def abort(self) -> None:
        """Fail the calls that are under way and all later ones, on every member."""
        communicator = self._communicator
        if communicator.error is None:
            with contextlib.suppress(FabricoreError):
                communicator.abort(FabricoreError(f"rank {communicator.global_rank} has aborted the group."))
        self._messages.close()
        if self._delegated_devices:
            self.unchecked.abort()

    def shutdown(self) -> None:
        self._recent_sums.clear()
        if not self._owns_communicator:
            self._world.detach(self.group_name)
        elif World.current() is self._world:
            self._world.leave(self._communicator)
            if self._is_default and not self._world.owns_default_group:
                self._world.close()
        self._messages.close()
        if self._delegated_devices:
            self.unchecked.shutdown()

    @functools.cached_property
    def _collective(self) -> Collective:
        return wrap_process_group(self)

    def _start(self, name: str, opts: Any, results: Any, function: Callable[..., object], *arguments: Any) -> dist.Work:
        """Start `function(*arguments)`, which fills `results`. torch's profiler knows the call by `name`."""
        if opts.timeout > _NO_TIME:
            function = functools.partial(self._within, opts.timeout.total_seconds(), function)
        # Only the functions of torch.distributed are known to keep the Python object. Other callers wait here.
        # There, the caller's frame is above those of the method and of its decorator.
        is_lost = torch_compat.LOSES_PYTHON_WORK and sys._getframe(3).f_globals is not vars(dist.distributed_c10d)
        # torch 2.6 does not say whether a call is asynchronous, and calls from C++ always say that they are.
        is_queued = getattr(opts, "asyncOp", True) and not is_lost
        if not is_profiling():
            work = self._call(is_queued, results, function, arguments)
        else:
            with record_function(f"{NAME}:{name}") as event:
                work = self._call(is_queued, results, function, arguments)
                if is_queued:
                    torch_compat.end_with(event, work.get_future())
        return completed_work(results) if is_lost else work

    def _call(self, is_queued: bool, results: Any, function: Callable[..., object], arguments: Any) -> dist.Work:
        if not is_queued:
            function(*arguments)
            return CollectiveWork(None, results)
        work = CollectiveWork(self._communicator.submit(functools.partial(function, *_pinned(arguments))), results)
        work.register()
        return work

    def _within(self, seconds: float, function: Callable[..., object], *arguments: Any) -> None:
        """Make one call under a timeout of its own. The calls before it keep the group's."""
        communicator = self._communicator
        communicator.drain()
        usual = communicator.timeout
        try:
            communicator.timeout = seconds
            function(*arguments)
        finally:
            if communicator.timeout == seconds:
                communicator.timeout = usual

    def _is_delegated(self, tensor: Tensor) -> bool:
        return tensor.is_sparse or (not tensor.is_cpu and tensor.device.type in self._delegated_devices)

    def _delegate(self, method: str, described: Sequence[Tensor], details: str, *args: Any) -> dist.Work:
        """Check the call on the host, and start it on the ordinary group, where it runs in the background."""
        # The communicator's own calls come here with their accelerator tensors, and have been checked.
        if not self._communicator.is_running_here:
            self._communicator.barrier(Call(method, ", ".join([*map(spec_of, described), details])))
        return torch_compat.group_method(self.unchecked, method)(*args)  # type: ignore[no-any-return]

    @no_compile_callback
    def barrier(self, *given: Any, **named: Any) -> dist.Work:
        opts = _options(dist.BarrierOptions, (), given, named)
        # As with NCCL, programs rely on it to wait for the device.
        if any(torch.get_device_module(kind).is_initialized() for kind in self._delegated_devices):
            with contextlib.suppress(RuntimeError, NotImplementedError):
                torch.accelerator.synchronize()
        return self._start("barrier", opts, [], self._communicator.barrier, _BARRIER)

    @no_compile_callback
    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """The error always names all absent ranks."""
        # To the communicator, 0 would mean the group's timeout.
        seconds = None if timeout is None else max(timeout.total_seconds(), CHECK_INTERVAL_SECONDS)
        self._communicator.monitored_barrier(Call("monitored_barrier"), seconds)

    @no_compile_callback
    def allreduce(self, tensors: Any, *given: Any, **named: Any) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensors = _as_list(tensors)
        opts = _options(dist.AllreduceOptions, ("op",), given, named)
        op = _name_of(opts.reduceOp)
        if self._is_delegated(tensor):
            return self._delegate("allreduce", tensors, op, tensors, opts)
        work = self._start("all_reduce", opts, tensors, self._collective.all_reduce, tensor, op)
        # Under `Join`, DDP counts the ranks with a sum of one number, and hands that `Work` to its reducer. The reducer
        # keeps only the half that is in C++, and would wait on it for ever once the half in Python has been freed.
        if getattr(opts, "asyncOp", True) and _is_lone_number(tensor):
            self._recent_sums.append(work)
        return work

    @no_compile_callback
    def allreduce_coalesced(self, tensors: list[Tensor], *given: Any, **named: Any) -> dist.Work:
        opts = _options(dist.AllreduceCoalescedOptions, ("op",), given, named)
        op = _name_of(opts.reduceOp)
        if tensors and self._is_delegated(tensors[0]):
            return self._delegate("allreduce_coalesced", tensors, op, tensors, opts)
        return self._start("all_reduce", opts, tensors, self._all_reduce_each, tensors, op)

    def _all_reduce_each(self, tensors: list[Tensor], op: str) -> None:
        for tensor in tensors:
            self._communicator.check_tensor("all_reduce_coalesced", tensor)
            self._communicator.check_op("all_reduce_coalesced", op, tensor.dtype)
        call = Call("all_reduce_coalesced", f"[{', '.join(map(spec_of, tensors))}], {op}")
        # Large tensors are reduced one after the other, so memory that is listed twice would be reduced twice.
        sources = [tensor.detach().clone() for tensor in tensors] if _may_overlap(tensors) else tensors
        self._communicator.all_reduce_coalesced(call, [(*pair, op) for pair in zip(sources, tensors, strict=True)])

    @no_compile_callback
    def broadcast(self, tensors: Any, *given: Any, **named: Any) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensors = _as_list(tensors)
        opts = _options(dist.BroadcastOptions, ("root",), given, named)
        root = self._root_of(opts)
        if self._is_delegated(tensor):
            return self._delegate("broadcast", tensors, f"src={root}", tensors, opts)
        return self._start("broadcast", opts, tensors, self._collective.broadcast, tensor, root)

    @no_compile_callback
    def reduce(self, tensors: Any, *given: Any, **named: Any) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensors = _as_list(tensors)
        opts = _options(dist.ReduceOptions, ("root", "op"), given, named)
        op, root = _name_of(opts.reduceOp), self._root_of(opts)
        if self._is_delegated(tensor):
            return self._delegate("reduce", tensors, f"{op}, dst={root}", tensors, opts)
        return self._start("reduce", opts, tensors, self._collective.reduce, tensor, root, op)

    @no_compile_callback
    def allgather(self, outputs: Any, tensors: Any, *given: Any, **named: Any) -> dist.Work:  # type: ignore[override]
        if isinstance(tensors, Tensor):
            outputs, tensors = [outputs], [tensors]
        (parts,), (tensor,), opts = outputs, tensors, _options(_AllgatherOptions, (), given, named)
        if self._is_delegated(tensor):
            return self._delegate("allgather", parts, "", outputs, tensors, opts)
        if any(part.shape != tensor.shape for part in parts):
            # As on NCCL, the ranks' tensors may differ in size if each rank expects that.
            return self._start("all_gather", opts, parts, self._collective.all_to_all, parts, [tensor] * len(parts))
        return self._start("all_gather", opts, parts, self._collective.all_gather, parts, tensor)

    @no_compile_callback
    def allgather_coalesced(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> dist.Work:
        if tensors and self._is_delegated(tensors[0]):
            return self._delegate("allgather_coalesced", tensors, "", outputs, tensors)

        def run(outputs: list[list[Tensor]], tensors: list[Tensor]) -> None:
            for index, tensor in enumerate(tensors):
                self._collective.all_gather([of_rank[index] for of_rank in outputs], tensor)

        results = [part for of_rank in outputs for part in of_rank]
        return self._start("all_gather", opts or _AllgatherOptions(), results, run, outputs, tensors)

    @no_compile_callback
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = opts or _AllgatherOptions()
        if self._is_delegated(input):
            return self._delegate("all_gather_single", [input], "", output, input, opts)
        return self._start("all_gather", opts, [output], self._all_gather_into, output, input)

    @no_compile_callback
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        opts = opts or _AllgatherOptions()
        if inputs and self._is_delegated(inputs[0]):
            return self._delegate("all_gather_single_coalesced", inputs, "", outputs, inputs, opts)
        return self._start("all_gather", opts, outputs, _for_each, self._all_gather_into, outputs, inputs)

    def _all_gather_into(self, output: Tensor, input: Tensor) -> None:
        call = Call("all_gather_single", spec_of(input), UNEVEN_GATHER)
        whole = output.contiguous()
        self._communicator.all_gather(call, self._pieces(call, whole, input), input)
        overwrite(output, whole)

    @no_compile_callback
    def gather(self, outputs: Any, tensors: Any, *given: Any, **named: Any) -> dist.Work:  # type: ignore[override]
        opts = _options(dist.GatherOptions, ("root",), given, named)
        if isinstance(tensors, Tensor):
            outputs, tensors = [outputs] if opts.rootRank == self.rank() else [], [tensors]
        (tensor,), parts, root = tensors, outputs[0] if outputs else [], self._root_of(opts)
        if self._is_delegated(tensor):
            return self._delegate("gather", tensors, f"dst={root}", outputs, tensors, opts)
        return self._start("gather", opts, parts, self._collective.gather, tensor, parts, root)

    @no_compile_callback
    def scatter(self, tensors: Any, inputs: Any, *given: Any, **named: Any) -> dist.Work:  # type: ignore[override]
        opts = _options(dist.ScatterOptions, ("root",), given, named)
        if isinstance(tensors, Tensor):
            tensors, inputs = [tensors], [inputs] if opts.rootRank == self.rank() else []
        (tensor,), parts, root = tensors, inputs[0] if inputs else [], self._root_of(opts)
        if self._is_delegated(tensor):
            return self._delegate("scatter", tensors, f"src={root}", tensors, inputs, opts)
        return self._start("scatter", opts, tensors, self._collective.scatter, tensor, parts, root)

    @no_compile_callback
    def reduce_scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> dist.Work:  # type: ignore[override]
        if isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        (output,), (parts,), opts = outputs, inputs, _options(dist.ReduceScatterOptions, ("op",), given, named)
        op = _name_of(opts.reduceOp)
        if self._is_delegated(output):
            return self._delegate("reduce_scatter", parts, op, outputs, inputs, opts)
        return self._start("reduce_scatter", opts, outputs, self._collective.reduce_scatter, output, parts, op)

    @no_compile_callback
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = opts or dist.ReduceScatterOptions()
        op = _name_of(opts.reduceOp)
        if self._is_delegated(input):
            return self._delegate("reduce_scatter_single", [input], op, output, input, opts)
        return self._start("reduce_scatter", opts, [output], self._reduce_scatter_from, output, input, op)

    @no_compile_callback
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        opts = opts or dist.ReduceScatterOptions()
        op = _name_of(opts.reduceOp)
        if inputs and self._is_delegated(inputs[0]):
            return self._delegate("reduce_scatter_single_coalesced", inputs, op, outputs, inputs, opts)
        reduce_scatter = functools.partial(self._reduce_scatter_from, op=op)
        return self._start("reduce_scatter", opts, outputs, _for_each, reduce_scatter, outputs, inputs)

    def _reduce_scatter_from(self, output: Tensor, input: Tensor, op: str) -> None:
        call = Call("reduce_scatter_single", f"{spec_of(input)}, {op}")
        pieces = self._pieces(call, input.contiguous(), output)
        self._communicator.check_op(call, op, input.dtype)
        self._communicator.reduce_scatter(call, dict(enumerate(pieces)), op, out=output)

    def _pieces(self, call: Call, whole: Tensor, like: Tensor) -> Sequence[Tensor]:
        """A contiguous `whole` as one view for each member, each with the shape of `like`."""
        communicator = self._communicator
        communicator.check_tensor(call, whole)
        communicator.check_tensor(call, like)
        if (whole.dtype, whole.numel()) != (like.dtype, communicator.size * like.numel()):
            problem = f"{spec_of(whole)} must hold {communicator.size} times {spec_of(like)}."
            communicator.fail(call, ValueError(problem))
        return whole.detach().view(communicator.size, *like.shape).unbind()

    @no_compile_callback
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        opts = opts or dist.AllToAllOptions()
        if self._is_delegated(inputs[0]):
            return self._delegate("alltoall", [], "", outputs, inputs, opts)
        return self._start("all_to_all", opts, outputs, self._collective.all_to_all, outputs, inputs)

    @no_compile_callback
    def all_to_all_single(  # type: ignore[override]
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        *given: Any,
        **named: Any,
    ) -> dist.Work:
        opts = _options(dist.AllToAllOptions, (), given, named)
        arguments = output, input, output_split_sizes, input_split_sizes
        if self._is_delegated(input):
            # With split sizes, the ranks' tensors need have nothing in common.
            described = [] if output_split_sizes or input_split_sizes else [input]
            return self._delegate("all_to_all_single", described, "", *arguments, opts)

        def rows(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
            size = self._communicator.size
            sizes = sizes or [len(tensor) // size] * size
            if len(sizes) != size or sum(sizes) != len(tensor):
                problem = f"{spec_of(tensor)} cannot be split into {sizes} rows for {size} ranks."
                self._communicator.fail(_ALL_TO_ALL, ValueError(problem))
            # torch matches pieces by their number of elements, whatever their shapes.
            return [piece.view(-1) for piece in tensor.detach().split(sizes)]

        def run(output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int]) -> None:
            whole = output.contiguous()
            self._collective.all_to_all(rows(whole, output_sizes), rows(input.contiguous(), input_sizes))
            overwrite(output, whole)

        return self._start("all_to_all", opts, [output], run, *arguments)

    @no_compile_callback
    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        if self._is_delegated(tensors[0]):
            return self._as_batch(torch_compat.enclosing_p2p_batch()) or self.unchecked.send(tensors, dstRank, tag)
        with _event("send"):
            return self._messages.send(tensors[0], dstRank, tag)

    @no_compile_callback
    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        if self._is_delegated(tensors[0]):
            return self._as_batch(torch_compat.enclosing_p2p_batch()) or self.unchecked.recv(tensors, srcRank, tag)
        with _event("recv"):
            return self._messages.receive(tensors[0], srcRank, tag)

    @no_compile_callback
    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        with _event("recvAnySource"):
            return self._messages.receive(tensors[0], None, tag)

    def _as_batch(self, batch: tuple[list[dist.P2POp], list[dist.Work]] | None) -> dist.Work | None:
        """The one work of a whole batch, which its first operation starts. `None` if each is to go alone.

        NCCL runs single calls one after the other, so two ranks that each send first would wait for ever.
        """
        if batch is None:
            return None
        operations, works = batch
        device, group = operations[0].tensor.device, self.unchecked
        if not getattr(self._backends.get(device.type), "supports_coalescing", False):
            return None
        if works:
            return works[0]
        group._start_coalescing(device)
        for each in operations:
            tensor = torch.view_as_real(each.tensor) if each.tensor.is_complex() else each.tensor
            (group.send if each.op is dist.isend else group.recv)([tensor], each.group_peer, each.tag)
        return group._end_coalescing(device)

    def _start_coalescing(self, device: torch.device) -> None:
        if device.type in self._delegated_devices:
            self.unchecked._start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        if device.type in self._delegated_devices:
            return self.unchecked._end_coalescing(device)
        # Calls run in order, so this one ends when all in the block have.
        return CollectiveWork(self._communicator.submit(self._communicator.check_usable), [])

    def _root_of(self, opts: Any) -> int:
        """As a global rank."""
        ranks: tuple[int, ...] = self._communicator.ranks
        if not 0 <= (root := int(opts.rootRank)) < len(ranks):
            raise ValueError(f"The root must be a rank of the group, from 0 to {len(ranks) - 1}, not {root}.")
        return ranks[root]


# Before torch 2.13 these methods had other names.
for _new, _old in torch_compat.RENAMED_GROUP_METHODS.items():
    setattr(FabricoreGroup, _old, getattr(FabricoreGroup, _new))


def _event(name: str) -> contextlib.AbstractContextManager[object]:
    return record_function(f"{NAME}:{name}") if is_profiling() else contextlib.nullcontext()


def _pinned(value: Any) -> Any:
    """The same memory with its present strides, in new lists. The caller may change both once a call returns."""
    if isinstance(value, Tensor):
        return value.detach()
    return [_pinned(item) for item in value] if type(value) in (list, tuple) else value


def _may_overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether some tensor begins between the first and the last element of another."""
    end = 0
    for tensor in sorted(filter(Tensor.numel, tensors), key=Tensor.data_ptr):
        if tensor.data_ptr() < end:
            return True
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end = tensor.data_ptr() + (last + 1) * tensor.element_size()
    return False


def _is_lone_number(tensor: Tensor) -> bool:
    """Whether keeping the tensor keeps one number, and no larger tensor or graph."""
    return tensor.shape == (1,) and tensor.grad_fn is None and not torch_compat.is_view(tensor)


def _for_each(function: Callable[[Tensor, Tensor], None], outputs: list[Tensor], inputs: list[Tensor]) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        function(output, input)


def _as_list(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _name_of(op: Any) -> str:
    # Asking an op for its name takes as long as a small reduction.
    return "sum" if op == _SUM else resolve_op(op)


def _options(make: Callable[[], Any], names: tuple[str, ...], given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """A call's options. In their place, torch's short forms take the arguments `names` and then a timeout."""
    if given and hasattr(given[0], "timeout"):
        return given[0]
    if "opts" in named:
        return named["opts"]
    opts, names = make(), (*names, "timeout")
    if len(given) > len(names) or named.keys() - names[len(given) :]:
        raise TypeError(f"After its tensors, this call takes its options or else ({', '.join(names)}).")
    for name, value in (dict(zip(names, given, strict=False)) | named).items():
        if value is not None:
            setattr(opts, _OPTION_FIELDS[name], value)
    return opts
