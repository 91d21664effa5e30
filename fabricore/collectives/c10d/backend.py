"""The torch.distributed backend `"fabricore"`."""

import contextlib
import functools
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.accelerator import accelerator_type, default_backend
from fabricore._utils.env import variables_set
from fabricore._utils.text import spec_of
from fabricore._utils.timeouts import torch_timeout
from fabricore.collectives.c10d.messages import Messages
from fabricore.collectives.collective import Collective
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.queue import Handle
from fabricore.collectives.torch_collective import wrap_process_group
from fabricore.collectives.world import World
from fabricore.control.fingerprint import UNEVEN_GATHER, Call
from fabricore.errors import CollectiveTimeoutError
from fabricore.transport.gloo import close_connections
from fabricore.transport.reduce import resolve_op
from fabricore.transport.select import SHORTEST_JOIN_SECONDS

NAME = "fabricore"
_SUM = dist.ReduceOp.SUM
_BARRIER = Call("barrier")
_ALL_TO_ALL = Call("all_to_all")
_KEPT_COUNTS = 64  # One for each forward pass that may come before a backward pass.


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
    group = FabricoreGroup(world, communicator, options, owns_communicator=not is_shared)
    world.attach(group, options.group_id, communicator, is_default=not ranks)
    return group


class _Gloo(dist.ProcessGroupGloo):
    """torch changes the timeout of a group by telling its gloo backend."""

    communicator: Communicator

    def _set_default_timeout(self, timeout: timedelta) -> None:
        super()._set_default_timeout(timeout)
        self.communicator.timeout = timeout.total_seconds()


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
        self._counts: deque[dist.Work] = deque(maxlen=_KEPT_COUNTS)
        with variables_set(world.interfaces):
            for kind in dist.Backend.backend_capability[NAME][1:]:
                if (name := default_backend(torch.device(kind))) not in ("gloo", NAME):
                    self._backends[kind] = torch_compat.make_backend(name, self._store(), rank, size, options.timeout)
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
        with variables_set(self._world.interfaces):
            patience = torch_timeout(max(communicator.timeout, SHORTEST_JOIN_SECONDS))
            gloo = _Gloo(dist.PrefixStore("gloo", store), rank, size, patience)
        gloo.communicator = communicator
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

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.timeout = timeout.total_seconds()
        self.unchecked.set_timeout(timeout)

    def split_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f'A group on the backend "{NAME}" cannot be split or merged. Use `new_group`.')

    merge_remote_group = split_group

    def shutdown(self) -> None:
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

    def _start(self, options: Any, function: Callable[[], object], results: Any) -> dist.Work:
        """torch 2.6 does not say whether a call is asynchronous, and calls from C++ always say that they are."""
        # Only the functions of torch.distributed are known to keep the Python object. Other callers wait here.
        if torch_compat.LOSES_PYTHON_WORK and not _is_called_by_torch_distributed():
            function()
            return completed_work(results)
        if getattr(options, "asyncOp", True):
            return CollectiveWork(self._communicator.submit(function), results)
        function()
        return CollectiveWork(None, results)

    def _is_delegated(self, tensor: Tensor) -> bool:
        return tensor.is_sparse or (not tensor.is_cpu and tensor.device.type in self._delegated_devices)

    def _delegate(self, method: str, described: Sequence[Tensor], details: str, *args: Any) -> dist.Work:
        """Check the call on the host, and start it on the ordinary group, where it runs in the background."""
        # The communicator's own calls come here with their accelerator tensors, and have been checked.
        if not self._communicator.is_running_here:
            self._communicator.barrier(Call(method, ", ".join([*map(spec_of, described), details])))
        return torch_compat.group_method(self.unchecked, method)(*args)  # type: ignore[no-any-return]

    def barrier(self, opts: Any = None) -> dist.Work:
        timeout = opts.timeout.total_seconds() if opts is not None and opts.timeout > timedelta() else None

        def run() -> None:
            self._communicator.barrier(_BARRIER, timeout=timeout)

        # As with NCCL, programs rely on it to wait for the device.
        if any(torch.get_device_module(kind).is_initialized() for kind in self._delegated_devices):
            with contextlib.suppress(RuntimeError, NotImplementedError):
                torch.accelerator.synchronize()
        return self._start(opts, run, [])

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensors = _as_list(tensors)
        opts, op = _reduce_options(opts, dist.AllreduceOptions)
        if self._is_delegated(tensor):
            return self._delegate("allreduce", tensors, op, tensors, opts)
        work = self._start(opts, lambda: self._collective.all_reduce(tensor, op), tensors)
        if tensor.numel() == 1:
            # Under `join`, DDP counts the ranks so. It keeps only the C++ half of the work, which alone never ends.
            self._counts.append(work)
        return work

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        opts, op = _reduce_options(opts, dist.AllreduceCoalescedOptions)
        if tensors and self._is_delegated(tensors[0]):
            return self._delegate("allreduce_coalesced", tensors, op, tensors, opts)

        def run() -> None:
            for tensor in tensors:
                self._communicator.check_tensor("all_reduce_coalesced", tensor)
                self._communicator.check_op("all_reduce_coalesced", op, tensor.dtype)
            call = Call("all_reduce_coalesced", f"[{', '.join(map(spec_of, tensors))}], {op}")
            # A tensor that is listed twice must not be read again once it holds the result.
            listed = Counter(tensor.data_ptr() for tensor in tensors)
            entries = [(each.clone() if listed[each.data_ptr()] > 1 else each, each, op) for each in tensors]
            self._communicator.all_reduce_coalesced(call, entries)

        return self._start(opts, run, tensors)

    def broadcast(self, tensors: Any, opts: Any = None) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensors = _as_list(tensors)
        opts, root = self._rooted_options(opts, dist.BroadcastOptions)
        if self._is_delegated(tensor):
            return self._delegate("broadcast", tensors, f"src={root}", tensors, opts)
        return self._start(opts, lambda: self._collective.broadcast(tensor, root), tensors)

    def reduce(self, tensors: Any, opts: Any, op: Any = None) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensors = _as_list(tensors)
        opts, root = self._rooted_options(opts, dist.ReduceOptions)
        if op is not None:
            opts.reduceOp = op
        op = _name_of(opts.reduceOp)
        if self._is_delegated(tensor):
            return self._delegate("reduce", tensors, f"{op}, dst={root}", tensors, opts)
        return self._start(opts, lambda: self._collective.reduce(tensor, root, op), tensors)

    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> dist.Work:
        if isinstance(tensors, Tensor):
            outputs, tensors = [outputs], [tensors]
        (parts,), (tensor,) = outputs, tensors
        if self._is_delegated(tensor):
            return self._delegate("allgather", parts, "", outputs, tensors, *filter(None, [opts]))
        if any(part.shape != tensor.shape for part in parts):
            # As on NCCL, the ranks' tensors may differ in size if each rank expects that.
            return self._start(opts, lambda: self._collective.all_to_all(parts, [tensor] * len(parts)), parts)
        return self._start(opts, lambda: self._collective.all_gather(parts, tensor), parts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> dist.Work:
        if tensors and self._is_delegated(tensors[0]):
            return self._delegate("allgather_coalesced", tensors, "", outputs, tensors)

        def run() -> None:
            for index, tensor in enumerate(tensors):
                self._collective.all_gather([of_rank[index] for of_rank in outputs], tensor)

        return self._start(opts, run, [part for of_rank in outputs for part in of_rank])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        if self._is_delegated(input):
            return self._delegate("all_gather_single", [input], "", output, input, *filter(None, [opts]))
        return self._start(opts, lambda: self._all_gather_into(output, input), [output])

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        if inputs and self._is_delegated(inputs[0]):
            return self._delegate("all_gather_single_coalesced", inputs, "", outputs, inputs, *filter(None, [opts]))
        return self._start(opts, lambda: list(map(self._all_gather_into, outputs, inputs)), outputs)

    def _all_gather_into(self, output: Tensor, input: Tensor) -> None:
        call = Call("all_gather_single", spec_of(input), UNEVEN_GATHER)
        self._communicator.all_gather(call, self._pieces(call, output, input), input)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        (tensor,), parts, root = tensors, outputs[0] if outputs else [], self._communicator.ranks[opts.rootRank]
        if self._is_delegated(tensor):
            return self._delegate("gather", tensors, f"dst={root}", outputs, tensors, opts)
        return self._start(opts, lambda: self._collective.gather(tensor, parts, root), parts)

    def scatter(self, tensors: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> dist.Work:  # type: ignore[override]
        (tensor,), parts, root = tensors, inputs[0] if inputs else [], self._communicator.ranks[opts.rootRank]
        if self._is_delegated(tensor):
            return self._delegate("scatter", tensors, f"src={root}", tensors, inputs, opts)
        return self._start(opts, lambda: self._collective.scatter(tensor, parts, root), tensors)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> dist.Work:  # type: ignore[override]
        (output,), (parts,) = outputs, inputs
        opts, op = _reduce_options(opts, dist.ReduceScatterOptions)
        if self._is_delegated(output):
            return self._delegate("reduce_scatter", parts, op, outputs, inputs, opts)
        return self._start(opts, lambda: self._collective.reduce_scatter(output, parts, op), outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts, op = _reduce_options(opts, dist.ReduceScatterOptions)
        if self._is_delegated(input):
            return self._delegate("reduce_scatter_single", [input], op, output, input, opts)
        return self._start(opts, lambda: self._reduce_scatter_from(output, input, op), [output])

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        opts, op = _reduce_options(opts, dist.ReduceScatterOptions)
        if inputs and self._is_delegated(inputs[0]):
            return self._delegate("reduce_scatter_single_coalesced", inputs, op, outputs, inputs, opts)
        reduce_scatter = functools.partial(self._reduce_scatter_from, op=op)
        return self._start(opts, lambda: list(map(reduce_scatter, outputs, inputs)), outputs)

    def _reduce_scatter_from(self, output: Tensor, input: Tensor, op: str) -> None:
        call = Call("reduce_scatter_single", f"{spec_of(input)}, {op}")
        pieces = self._pieces(call, input.contiguous(), output)
        self._communicator.check_op(call, op, input.dtype)
        self._communicator.reduce_scatter(call, dict(enumerate(pieces)), op, out=output)

    def _pieces(self, call: Call, whole: Tensor, like: Tensor) -> Sequence[Tensor]:
        """`whole` as one view for each member, each with the shape of `like`."""
        communicator = self._communicator
        communicator.check_tensor(call, whole)
        communicator.check_tensor(call, like)
        if (whole.dtype, whole.numel()) != (like.dtype, communicator.size * like.numel()) or not whole.is_contiguous():
            problem = f"{spec_of(whole)} must be contiguous, and hold {communicator.size} times {spec_of(like)}."
            communicator.fail(call, ValueError(problem))
        return whole.detach().view(communicator.size, *like.shape).unbind()

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        if self._is_delegated(inputs[0]):
            return self._delegate("alltoall", [], "", outputs, inputs, *filter(None, [opts]))
        return self._start(opts, lambda: self._collective.all_to_all(outputs, inputs), outputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> dist.Work:
        if self._is_delegated(input):
            # With split sizes, the ranks' tensors need have nothing in common.
            described = [] if output_sizes or input_sizes else [input]
            arguments = (output, input, output_sizes, input_sizes, *filter(None, [opts]))
            return self._delegate("all_to_all_single", described, "", *arguments)

        def rows(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
            size = self._communicator.size
            sizes = sizes or [len(tensor) // size] * size
            if len(sizes) != size or sum(sizes) != len(tensor):
                problem = f"{spec_of(tensor)} cannot be split into {sizes} rows for {size} ranks."
                self._communicator.fail(_ALL_TO_ALL, ValueError(problem))
            # torch matches pieces by their number of elements, whatever their shapes.
            return [piece.view(-1) for piece in tensor.detach().split(sizes)]

        def run() -> None:
            dense = output.contiguous()
            self._collective.all_to_all(rows(dense, output_sizes), rows(input.contiguous(), input_sizes))
            if dense is not output:
                output.detach().copy_(dense)

        return self._start(opts, run, [output])

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        if self._is_delegated(tensors[0]):
            return self.unchecked.send(tensors, dstRank, tag)
        return self._messages.send(tensors[0], dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        if self._is_delegated(tensors[0]):
            return self.unchecked.recv(tensors, srcRank, tag)
        return self._messages.receive(tensors[0], srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self._messages.receive(tensors[0], None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        if device.type in self._delegated_devices:
            self.unchecked._start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        if device.type in self._delegated_devices:
            return self.unchecked._end_coalescing(device)
        # Calls run in order, so this one ends when all in the block have.
        return CollectiveWork(self._communicator.submit(self._communicator.check_usable), [])

    def _rooted_options(self, opts: Any, make: Callable[[], Any]) -> tuple[Any, int]:
        """torch's short forms take the root in place of the options."""
        if opts is None or isinstance(opts, int):
            root, opts = opts or 0, make()
            opts.rootRank = root
        return opts, self._communicator.ranks[opts.rootRank]


def _as_entry(method: Callable[..., dist.Work]) -> Callable[..., dist.Work]:
    """What every collective method does first. A compiled DDP model calls them, and must not trace them."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> dist.Work:
        if getattr(kwargs.get("opts", args[-1]), "asyncOp", True):
            args = tuple(map(_with_present_layout, args))
        return method(*args, **kwargs)

    return torch_compat.never_traced(call)


def _is_called_by_torch_distributed() -> bool:
    """Whether the first frame above this module and the compiler's wrapper is one of its functions."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__") in (__name__, *torch_compat.DISABLING_MODULES):
        frame = frame.f_back
    return frame.f_globals is vars(dist.distributed_c10d)


def _with_present_layout(argument: Any) -> Any:
    """Aliases of CPU tensors. The caller may change a tensor's strides or `data` before a queued call reads them."""
    if isinstance(argument, list):
        return list(map(_with_present_layout, argument))
    is_ours = isinstance(argument, Tensor) and argument.is_cpu and argument.layout == torch.strided
    return argument.detach() if is_ours else argument


for _name in (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "allgather", "allgather_coalesced", "gather"),
    *("scatter", "reduce_scatter", "alltoall", "barrier", *torch_compat.RENAMED_GROUP_METHODS),
):
    setattr(FabricoreGroup, _name, _as_entry(getattr(FabricoreGroup, _name)))

# Before torch 2.13 these methods had other names.
for _new, _old in torch_compat.RENAMED_GROUP_METHODS.items():
    setattr(FabricoreGroup, _old, getattr(FabricoreGroup, _new))


class CollectiveWork(dist.Work):
    """A handle as torch expects it. Without one, the call is over."""

    def __init__(self, handle: Handle | None, results: Any) -> None:
        super().__init__()
        self._handle, self._results = handle, results
        self._future: torch.futures.Future[Any] | None = None
        self._registered = handle is not None and torch_compat.register_for_wait_tensor(self, results)

    def is_completed(self) -> bool:
        return self._handle is None or self._handle.is_completed()

    def is_success(self) -> bool:
        """As in torch, this is true until the call has failed."""
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None if self._handle is None else self._handle._error

    @torch_compat.never_traced
    def wait(self, timeout: timedelta | None = None) -> bool:
        """After `timeout` the call goes on, until the group's own deadline."""
        if (handle := self._handle) is None:
            return True
        if timeout and timeout > timedelta():
            ended = threading.Event()
            handle._queue.add_callback(handle, ended.set)
            if not ended.wait(timeout.total_seconds()):
                seconds = timeout.total_seconds()
                raise CollectiveTimeoutError(f"The call at {handle._site} has not ended within {seconds:g} s.", [])
        handle.wait()
        if self._registered:
            self._registered = False
            # torch has no other way to drop the entry, which would keep the tensors alive.
            torch_compat.wait_for_tensors(self._results)
        return True

    def result(self) -> Any:
        return self._results

    def get_future(self) -> "torch.futures.Future[Any]":
        if self._future is None:
            self._future = future_of(self._handle, self._results)
        return self._future


def completed_work(results: Any) -> dist.Work:
    """torch's own kind of `Work`, for a call that is over."""
    return torch_compat.work_from_future(future_of(None, results))


def future_of(handle: Handle | None, results: Any) -> "torch.futures.Future[Any]":
    """A future that has `results`, or the call's error, once the call has completed."""
    ended: torch.futures.Future[Any] = torch.futures.Future()
    if handle is None:
        ended.set_result(results)
        return ended

    def outcome(_: object) -> Any:
        handle.wait()
        return results

    # C++ takes an exception that Python sets on a future for its value. One from a callback is an error there too.
    future = ended.then(outcome)
    handle._queue.add_callback(handle, lambda: ended.set_result(None))
    return future


def _as_list(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _name_of(op: Any) -> str:
    # Asking an op for its name takes as long as a small reduction.
    return "sum" if op == _SUM else resolve_op(op)


def _reduce_options(opts: Any, make: Callable[[], Any]) -> tuple[Any, str]:
    """torch's short forms take the op in place of the options."""
    if not hasattr(opts, "reduceOp"):
        op, opts = opts, make()
        opts.reduceOp = _SUM if op is None else op
    return opts, _name_of(opts.reduceOp)
