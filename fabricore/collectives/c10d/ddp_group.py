"""A torch process group over a communicator, so that DDP's own traffic is checked and takes the fast path too.

A comm hook would not do, because DDP also broadcasts buffers, rebuilds buckets and finds unused parameters outside it.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.text import spec_of
from fabricore.collectives.c10d.backend import completed_work, future_of
from fabricore.collectives.collective import Collective
from fabricore.collectives.queue import Handle
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.control.peers import usable_cores
from fabricore.transport.reduce import resolve_op

_SUM = dist.ReduceOp.SUM
_SMALLEST_OVERLAPPED_BYTES = 2**18  # A smaller sum is over before another thread has woken up.
_ORDER_HINT = (
    f'{UNEVEN_DATA} If a branch of the model runs on only some ranks, use strategy="ddp_find_unused_parameters_true".'
)
_MISMATCH_HINT = f"{_ORDER_HINT} Otherwise, check that the model is the same on every rank."


class SumMode(Enum):
    """How the group treats one sum."""

    # Check that all ranks make this call, and then sum.
    CHECKED = auto()
    # The same for a backward pass's first bucket, which may run beside that pass.
    FIRST = auto()
    # Where a check is slow, leave it to the caller's next checked call.
    DEFERRED = auto()
    # Return the tensor as it is. The caller sums it later.
    SKIPPED = auto()


class CheckedProcessGroup(dist.ProcessGroup):
    """Has the methods that DDP calls. Errors name its calls with `label` in front, as in `DDP all_reduce`.

    CPU tensors on one host go through the communicator, on another thread if each rank has a core to spare. Other sums
    run on the real group, in the background. Either way, buckets overlap the backward pass.

    Attributes:
        sum_mode: Asked before each sum.
    """

    def __init__(self, collective: Collective, label: str) -> None:
        communicator = collective._communicator()
        super().__init__(communicator.group_rank, communicator.size)  # type: ignore[call-arg]
        self.sum_mode: Callable[[], SumMode] = lambda: SumMode.CHECKED
        self._collective = collective
        self._communicator = communicator
        self._label = label
        self._has_cpu_backend = "cpu:" in dist.get_backend_config(collective.group)
        self._has_spare_core = usable_cores() >= 2 * communicator.size
        self._started: list[Handle] = []
        communicator.watch_for_stalls()
        # `Join` and comm hooks ask torch for this rank's place in DDP's group.
        torch_compat.register_ranks(self, like=collective.group)

    @property
    def torch_group(self) -> Any:
        """The real group of the same ranks."""
        return self._collective.group

    def getBackendName(self) -> str:
        # Under the name of a real backend, DDP's logger would look for that backend's object in here.
        return "fabricore"

    def sums_in_background(self, tensor: Tensor) -> bool:
        """Whether the real group sums tensors like this one."""
        return self._communicator.defers_checks_for(tensor) and (self._has_cpu_backend or not tensor.is_cpu)

    def wait_for_sums(self) -> None:
        """Raise the error of a sum that ran on the other thread. The reducer would make it a `RuntimeError`."""
        started, self._started = self._started, []
        for handle in started:
            handle.wait()

    def forget_sums(self) -> None:
        """Drop the errors of sums whose backward pass has been given up."""
        self._started = []

    def check(self, op: str, arguments: str = "") -> None:
        """A barrier, which also checks the sums that were deferred."""
        self._communicator.barrier(self.call_for(op, arguments))

    def call_for(self, op: str, arguments: str) -> Call:
        return Call(f"{self._label} {op}", arguments, _MISMATCH_HINT, _ORDER_HINT)

    def _call(self, op: str, tensor: Tensor, options: str = "") -> Call:
        return self.call_for(op, f"{spec_of(tensor)}{options}")

    def allreduce(self, tensor_list: Any, options: Any = None) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensor_list = [tensor_list] if isinstance(tensor_list, Tensor) else tensor_list
        options = options or dist.AllreduceOptions()
        # Asking an op for its name takes as long as a small reduction.
        op = "sum" if options.reduceOp == _SUM else resolve_op(options.reduceOp)
        mode = self.sum_mode() if op == "sum" else SumMode.CHECKED
        if mode is SumMode.SKIPPED:
            return completed_work(tensor_list)
        call = self._call("all_reduce", tensor, f", sparse {op}" if tensor.is_sparse else f", {op}")
        in_background = op == "sum" and self.sums_in_background(tensor)
        if not in_background and not tensor.is_sparse:
            if mode is not SumMode.CHECKED and self._has_spare_core and tensor.nbytes >= _SMALLEST_OVERLAPPED_BYTES:
                handle = self._communicator.submit(lambda: self._communicator.all_reduce(call, tensor, op))
                self._started.append(handle)
                return torch_compat.work_from_future(future_of(handle, tensor_list))
            self._communicator.all_reduce(call, tensor, op)
            return completed_work(tensor_list)
        if in_background and mode is SumMode.DEFERRED:
            self._communicator.defer(call)
        else:
            self._communicator.barrier(call)
        group = self._collective.group
        # A group of our own backend would check the call again.
        return getattr(group, "unchecked", group).allreduce(tensor_list, options)  # type: ignore[no-any-return]

    def broadcast(self, tensor_list: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensor_list
        call = self._call("broadcast", tensor, f", src={self._communicator.ranks[options.rootRank]}")
        self._communicator.broadcast(call, tensor, options.rootRank)
        return completed_work(tensor_list)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any = None) -> dist.Work:  # type: ignore[override]
        self._communicator.all_gather(self._call("all_gather", inputs[0]), outputs[0], inputs[0])
        return completed_work(outputs[0])

    def barrier(self, options: Any = None) -> dist.Work:
        self.check("barrier")
        return completed_work([])
