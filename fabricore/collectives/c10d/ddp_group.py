"""A torch process group over a communicator, so that DDP's start, `Join` and comm hooks are checked and fast too."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.text import spec_of
from fabricore.collectives.c10d.works import completed_work
from fabricore.collectives.collective import Collective
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.transport.reduce import resolve_op

_MISMATCH_HINT = f"{UNEVEN_DATA} Otherwise, check that the model is the same on every rank."


class CheckedProcessGroup(dist.ProcessGroup):
    """Has the methods that DDP calls. Errors name its calls with `label` in front, as in `DDP all_reduce`."""

    def __init__(self, collective: Collective, label: str) -> None:
        communicator = collective._communicator()
        super().__init__(communicator.group_rank, communicator.size)  # type: ignore[call-arg]
        self._collective = collective
        self._communicator = communicator
        self._label = label
        self._has_cpu_backend = "cpu:" in dist.get_backend_config(collective.group)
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

    def _call(self, op: str, tensor: Tensor | None = None, options: str = "") -> Call:
        arguments = "" if tensor is None else f"{spec_of(tensor)}{options}"
        return Call(f"{self._label} {op}", arguments, _MISMATCH_HINT, UNEVEN_DATA)

    def allreduce(self, tensor_list: Any, options: Any = None) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensor_list = [tensor_list] if isinstance(tensor_list, Tensor) else tensor_list
        options = options or dist.AllreduceOptions()
        op = resolve_op(options.reduceOp)
        call = self._call("all_reduce", tensor, f", sparse {op}" if tensor.is_sparse else f", {op}")
        # Between hosts and on accelerators the real group sums in the background, beside the backward pass.
        in_background = self._communicator.defers_checks_for(tensor) and (self._has_cpu_backend or not tensor.is_cpu)
        if not (in_background and op == "sum") and not tensor.is_sparse:
            self._communicator.all_reduce(call, tensor, op)
            return completed_work(tensor_list)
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
        self._communicator.barrier(self._call("barrier"))
        return completed_work([])
