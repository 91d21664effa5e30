"""Gradients that travel together, and the ways in which they are averaged."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.text import spec_of
from fabricore.collectives import Collective
from fabricore.collectives.c10d.waiting import wait_until_ended
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.control.peers import usable_cores
from fabricore.serialization.buffers import is_raw

_MIB = 2**20
# On one host, a gradient of this size is averaged where it lies. A smaller one is cheaper to copy than to send alone.
_ALONE_BYTES = 2**18


@dataclass
class BucketOptions:
    """What `DistributedDataParallel` was given.

    Attributes:
        limits: The bytes at which each bucket is closed. The last goes for all later ones.
        is_static: Whether the layout ignores the order of the first backward pass.
        as_views: Whether gradients live in their buckets, which saves a copy of them.
        hook: The comm hook and its state.
    """

    limits: Sequence[int] = (_MIB, 25 * _MIB)
    is_static: bool = False
    as_views: bool = False
    hook: tuple[Callable[..., Any], object] | None = None


class Bucket:
    """Has the methods of torch's `GradBucket`, which Python cannot make, so that comm hooks can take it.

    Attributes:
        members: The positions of its parameters in their unit.
        expected: Those that backward passes have given gradients so far.
        missing: How many of those this pass has yet to give.
        started_at: How many gradients the unit had got in this pass when the bucket was sent.
    """

    def __init__(self, label: str, number: int, members: list[int], parameters: list[Tensor]) -> None:
        self.members, self._parameters, self._number = members, parameters, number
        self.is_final = False
        self.expected: set[int] = set()
        self.missing = 0
        self.started_at: int | None = None
        first, count = parameters[0], sum(parameter.numel() for parameter in parameters)
        self.call = Call(
            "DDP all_reduce", f"{label}, bucket {number}, {first.dtype} ({count},)", UNEVEN_DATA, UNEVEN_DATA
        )
        self._flat: Tensor | None = None
        self._views: list[Tensor] = []
        # What is being averaged, which a comm hook may replace, and what waits for that.
        self._sent: Any = None
        self._wait: Callable[[], Any] | None = None
        # The parameters that were given their view as a gradient, though they had none.
        self._lent: set[int] = set()

    def index(self) -> int:
        return self._number

    def is_last(self) -> bool:
        return self.is_final

    def parameters(self) -> list[Tensor]:
        return list(self._parameters)

    def gradients(self) -> list[Tensor]:
        return list(self._views)

    def buffer(self) -> Tensor:
        sent: Tensor = self._sent
        return sent

    def set_buffer(self, buffer: Tensor) -> None:
        self._sent = buffer

    def _allocate(self) -> Tensor:
        if self._flat is None:
            first, sizes = self._parameters[0], [parameter.numel() for parameter in self._parameters]
            with torch.inference_mode(False):
                self._flat = torch.empty(sum(sizes), dtype=first.dtype, device=first.device)
                # A gradient lies in its bucket with the strides of its parameter, as in torch.
                self._views = [
                    chunk.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
                    for chunk, parameter in zip(self._flat.split(sizes), self._parameters, strict=True)
                ]
        return self._flat

    def start(self, network: "Network", options: BucketOptions, share: float, is_early: bool, is_blank: bool) -> None:
        """Begin to average the gradients that there are now, or zeros if `is_blank`. `share` is one rank's weight."""
        gradients: list[Any] = [None if is_blank else parameter.grad for parameter in self._parameters]
        is_alone = len(gradients) == 1 and options.hook is None and not is_early and network.is_in_memory(self)
        if is_alone and gradients[0] is not None and not gradients[0].is_sparse:
            gradient = gradients[0].detach()
            if is_raw(gradient) and self._parameters[0].is_contiguous():
                self._sent, self._wait = None, network.start(self.call, gradient, share, is_early)
                return
        self._sent = self._allocate()
        targets, sources = [], []
        for view, gradient in zip(self._views, gradients, strict=True):
            if gradient is None or gradient.is_sparse:
                view.zero_()
            elif gradient is not view:
                targets.append(view)
                sources.append(gradient)
        torch_compat.copy_all(targets, sources)
        if options.as_views and not is_blank:
            for member, parameter, view in zip(self.members, self._parameters, self._views, strict=True):
                if parameter.grad is None:
                    self._lent.add(member)
                if parameter.grad is None or not parameter.grad.is_sparse:
                    parameter.grad = view
        if options.hook is None:
            self._wait = network.start(self.call, self._sent, share, is_early)
        else:
            future = options.hook[0](options.hook[1], self)
            self._wait = lambda: self._take_result(network.wait_for(self.call, future, self._allocate()))

    def _take_result(self, result: Any) -> None:
        result, flat = result[0] if isinstance(result, list) else result, self._allocate()
        if result.data_ptr() != flat.data_ptr() or not flat.data_ptr():
            flat.copy_(result)

    def wait(self) -> None:
        wait, self._wait = self._wait, None
        if wait is not None:
            wait()

    def finish(self, used: Collection[int]) -> None:
        """Give the average to the parameters for which some rank had a new gradient. The others stay as they are."""
        self.wait()
        if self._sent is not None:
            targets, sources = [], []
            for member, parameter, view in zip(self.members, self._parameters, self._views, strict=True):
                if member not in used:
                    if member in self._lent and parameter.grad is view:
                        parameter.grad = None
                elif (gradient := parameter.grad) is None:
                    parameter.grad = view.clone()
                elif gradient is not view and not gradient.is_sparse:
                    targets.append(gradient)
                    sources.append(view)
            torch_compat.copy_all(targets, sources)
        self._sent = self.started_at = None
        self._lent.clear()

    def abandon(self) -> None:
        """A sum may still be writing to the buffer, so the next pass gets another."""
        self._flat = self._sent = self._wait = self.started_at = None
        self._views = []
        self._lent.clear()


def lay_out(
    label: str, parameters: Sequence[Tensor], order: Sequence[int], options: BucketOptions, large_alone: bool
) -> list[Bucket]:
    """By torch's rule: a bucket has one dtype and device, and is closed once it has reached its limit."""
    groups: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for position in order:
        parameter = parameters[position]
        size, kind = parameter.numel() * parameter.element_size(), (parameter.dtype, parameter.device)
        if large_alone and size >= _ALONE_BYTES:
            groups.append([position])
            continue
        members, filled = filling.pop(kind, ([], 0))
        members.append(position)
        if filled + size >= options.limits[min(len(groups), len(options.limits) - 1)]:
            groups.append(members)
        else:
            filling[kind] = members, filled + size
    groups += [members for members, _ in filling.values()]
    buckets = [Bucket(label, n, group, [parameters[position] for position in group]) for n, group in enumerate(groups)]
    for bucket in buckets[-1:]:
        bucket.is_final = True
    return buckets


class Network:
    """How one group averages a tensor.

    Between hosts and on accelerators, the sum runs on torch's own group in the background, and its check is deferred.
    On one host it goes through the communicator, on another thread if each rank has a core to spare.
    """

    def __init__(self, collective: Collective) -> None:
        self.communicator, self._collective = resolve_communicator(collective), collective
        self._has_cpu_backend = "cpu:" in dist.get_backend_config(collective.group)
        self._has_spare_core = usable_cores() >= 2 * self.communicator.size
        self.communicator.watch_for_stalls()

    def is_on_backend(self, tensor: Tensor) -> bool:
        return self.communicator.defers_checks_for(tensor) and (self._has_cpu_backend or not tensor.is_cpu)

    def is_in_memory(self, bucket: Bucket) -> bool:
        return not self.is_on_backend(bucket.parameters()[0])

    def runs_beside(self, tensor: Tensor) -> bool:
        """Whether sending such a tensor early lets the backward pass go on meanwhile."""
        return self.is_on_backend(tensor) or (self._has_spare_core and tensor.is_cpu)

    def start(self, call: Call, tensor: Tensor, share: float, is_early: bool) -> Callable[[], Any] | None:
        """Make `tensor` the sum of the ranks' values times `share`. Returns what waits for that."""
        communicator = self.communicator
        # As in torch, the factor comes first, so that a sum of half-precision values does not overflow.
        tensor = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).mul_(share)
        if self.is_on_backend(tensor):
            communicator.defer(call)
            group: Any = self._collective.group
            # A group of our own backend would check the call again.
            work = getattr(group, "unchecked", group).allreduce([tensor])
            return lambda: self.wait_for(call, work, tensor)
        # A device's tensor is copied on this thread, whose stream has the kernels that fill it.
        if is_early and tensor.is_cpu:
            return communicator.submit(lambda: communicator.all_reduce(call, tensor, "sum")).wait
        communicator.all_reduce(call, tensor, "sum")
        return None

    def wait_for(self, call: Call, work: Any, tensor: Tensor) -> Any:
        """The result of one of torch's works or futures, which fills `tensor`."""
        # On an accelerator, the wait only makes the stream wait.
        if tensor.is_cpu:
            wait_until_ended(work, self.communicator)
        try:
            return work.wait()
        except RuntimeError:
            # gloo only says that a connection has closed. A checked call names the rank and what became of it.
            self.communicator.barrier(call)
            raise

    def average_sparse(self, label: str, parameter: Tensor, share: float, is_blank: bool) -> None:
        call = Call("DDP all_reduce", f"{label}, sparse {spec_of(parameter)}", UNEVEN_DATA, UNEVEN_DATA)
        gradient = None if is_blank else parameter.grad
        if gradient is None:
            parts = parameter.new_zeros((1, 0), dtype=torch.long), parameter.new_zeros((0, *parameter.shape[1:]))
        else:
            gradient = (gradient if gradient.is_sparse else gradient.to_sparse(1)).coalesce()
            parts = gradient.indices(), gradient.values() * share
        indices, values = (self.communicator.all_gather_v(call, part.detach().contiguous())[0] for part in parts)
        given = [number for number, part in enumerate(values) if len(part)] or [self.communicator.group_rank]
        total = torch.sparse_coo_tensor(
            torch.cat([indices[number] for number in given], 1),
            torch.cat([values[number] for number in given]),
            parameter.shape,
            check_invariants=False,
        )
        if not is_blank:
            parameter.grad = total.coalesce()
