"""A torch process group over a communicator, so that DDP's own traffic is checked and takes the fast path too.

A comm hook would not do, because DDP also broadcasts buffers, rebuilds buckets and finds unused parameters outside it.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.text import spec_of
from fabricore.collectives.collective import Collective
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.transport.reduce import resolve_op

_SUM = dist.ReduceOp.SUM
_MISMATCH_HINT = f"{UNEVEN_DATA} Otherwise, check that the model is the same on every rank."


def _completed(result: Any) -> dist.Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch_compat.work_from_future(future)


class CheckedProcessGroup(dist.ProcessGroup):
    """Has the methods that DDP calls. Errors name its calls with `label` in front, as in `DDP all_reduce`.

    Small tensors, and all CPU tensors on one host, go through the communicator. For other sums the communicator only
    checks the fingerprint. The real group then works in the background, so buckets still overlap the backward pass.
    """

    def __init__(self, collective: Collective, label: str) -> None:
        communicator = collective._communicator()
        super().__init__(communicator.group_rank, communicator.size)  # type: ignore[call-arg]
        self._collective = collective
        self._communicator = communicator
        self._label = label
        self._has_gloo = "gloo" in str(dist.get_backend(collective.group))

    def getBackendName(self) -> str:
        # Under the name of a real backend, DDP's logger would look for that backend's object in here.
        return "fabricore"

    def _call(self, op: str, tensor: Tensor, options: str = "") -> Call:
        return Call(f"{self._label} {op}", f"{spec_of(tensor)}{options}", _MISMATCH_HINT, UNEVEN_DATA)

    def _sums_in_background(self, tensor: Tensor) -> bool:
        """Whether the real group should sum this tensor."""
        communicator = self._communicator
        if communicator.device_group is not None and tensor.device.type in communicator.device_group.device_types:
            return True
        is_large = communicator.transport.name == "torch" and tensor.nbytes > communicator.inline_limit
        return is_large and self._has_gloo and tensor.dtype in (torch.float32, torch.float64)

    def allreduce(self, tensor_list: Any, options: Any = None) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensor_list = [tensor_list] if isinstance(tensor_list, Tensor) else tensor_list
        options = options or dist.AllreduceOptions()
        # Asking an op for its name takes as long as a small reduction.
        op = "sum" if options.reduceOp == _SUM else resolve_op(options.reduceOp)
        call = self._call("all_reduce", tensor, f", sparse {op}" if tensor.is_sparse else f", {op}")
        if tensor.is_sparse or (op == "sum" and self._sums_in_background(tensor)):
            self._communicator.barrier(call)
            return self._collective.group.allreduce(tensor_list, options)  # type: ignore[no-any-return]
        self._communicator.all_reduce(call, tensor, op)
        return _completed(tensor_list)

    def broadcast(self, tensor_list: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensor_list
        call = self._call("broadcast", tensor, f", src={self._communicator.ranks[options.rootRank]}")
        self._communicator.broadcast(call, tensor, options.rootRank)
        return _completed(tensor_list)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any = None) -> dist.Work:  # type: ignore[override]
        self._communicator.all_gather(self._call("all_gather", inputs[0]), outputs[0], inputs[0])
        return _completed(outputs[0])

    def barrier(self, options: Any = None) -> dist.Work:
        self._communicator.barrier(Call(f"{self._label} barrier", order_hint=UNEVEN_DATA))
        return _completed([])
