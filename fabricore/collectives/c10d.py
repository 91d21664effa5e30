"""A torch process group over a collective, so that DDP's own traffic is checked and takes the fast path too.

A comm hook would not do: DDP also broadcasts buffers, rebuilds buckets and finds unused parameters outside it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.text import spec_of
from fabricore.collectives import tensors
from fabricore.collectives.collective import Collective, channel_of
from fabricore.control.fingerprint import Call, describe
from fabricore.transport.reduce import resolve_op

UNEVEN_DATA = (
    "The likely cause is uneven data: some ranks ran more forward or backward passes of the model than others. "
    "Give every rank the same number of batches, or iterate over `fabric.lockstep(loader)`."
)
_SUM = dist.ReduceOp.SUM


def _done(result: Any) -> dist.Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch_compat.work_from_future(future)


class CheckedProcessGroup(dist.ProcessGroup):
    """Small tensors and shared memory go through the channel. Otherwise the channel only checks agreement, and the
    real group then works in the background, so that buckets still overlap the rest of the backward pass."""

    def __init__(self, collective: Collective, label: str) -> None:
        communicator = channel_of(collective)
        super().__init__(communicator.index, communicator.size)  # type: ignore[call-arg]
        self._collective, self._channel = collective, communicator
        self._label = label
        self._backend_name = str(dist.get_backend(collective.group))

    def getBackendName(self) -> str:
        # Under the name of a real backend, DDP's logger would look for that backend's object in here.
        return "fabricore"

    def _describe(self, op: str, tensor: Tensor, options: str = "") -> Call:
        hint = f"{UNEVEN_DATA} Otherwise, check that the model is the same on every rank."
        return describe(f"{self._label} {op}", f"{spec_of(tensor)}{options}", hint, UNEVEN_DATA)

    def _native_for(self, tensor: Tensor) -> Any:
        """The real group, if it should carry this tensor."""
        communicator = self._channel
        if tensor.device.type in communicator.native_devices:
            return communicator.native and communicator.native()
        large = communicator.transport.name == "torch" and tensor.nbytes > communicator.inline_limit
        if large and "gloo" in self._backend_name and tensor.dtype in (torch.float32, torch.float64):
            return communicator.native and communicator.native()
        return None

    def _run(self, call: Call, result: Any, work: Callable[..., None], *args: Any) -> dist.Work:
        self._channel.run(call, work, *args)
        return _done(result)

    def allreduce(self, tensor_list: Any, options: Any = None) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensor_list = [tensor_list] if isinstance(tensor_list, Tensor) else tensor_list
        options = options or dist.AllreduceOptions()
        # Asking an op for its name takes as long as a small reduction.
        op = "sum" if options.reduceOp == _SUM else resolve_op(options.reduceOp)
        if tensor.is_sparse:
            self._channel.run(self._describe("all_reduce", tensor, f", sparse {op}"), tensors.barrier)
            return self._collective.group.allreduce(tensor_list, options)  # type: ignore[no-any-return]
        call = self._describe("all_reduce", tensor, f", {op}")
        if op == "sum" and (native := self._native_for(tensor)) is not None:
            self._channel.run(call, tensors.barrier)
            return native.allreduce(tensor_list, options)  # type: ignore[no-any-return]
        return self._run(call, tensor_list, tensors.all_reduce, ((tensor, tensor, op),))

    def broadcast(self, tensor_list: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensor_list
        call = self._describe("broadcast", tensor, f", src={self._channel.ranks[options.rootRank]}")
        return self._run(call, tensor_list, tensors.broadcast, tensor, options.rootRank)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any = None) -> dist.Work:  # type: ignore[override]
        return self._run(self._describe("all_gather", inputs[0]), outputs[0], tensors.all_gather, outputs[0], inputs[0])

    def barrier(self, options: Any = None) -> dist.Work:
        return self._run(describe(f"{self._label} barrier", order_hint=UNEVEN_DATA), [], tensors.barrier)
