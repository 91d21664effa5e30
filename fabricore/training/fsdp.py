"""Agreement checks for FSDP and DTensor, which would otherwise wait for ever on a rank that has gone another way."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fabricore._utils.text import spec_of
from fabricore._utils.tree import find_leaves
from fabricore.collectives import Collective, tensors
from fabricore.collectives.c10d import UNEVEN_DATA
from fabricore.collectives.collective import channel_of, named_barrier
from fabricore.collectives.torch_collective import collective_around
from fabricore.control.fingerprint import Call, describe, fingerprint_of
from fabricore.errors import UsageError
from fabricore.transport.reduce import resolve_op

_SAME_LAYERS = (
    "Every rank must run the same layers and use the same parameters in each pass. Where only parameters inside a "
    f"unit differ, pass find_unused_parameters=True to FSDPStrategy. If the model has no branches: {UNEVEN_DATA}"
)


def check_each_pass(module: nn.Module, collective: Collective) -> None:
    """All ranks meet before the module's forward pass, and before its backward pass."""
    forward, backward = (
        describe(op, type(module).__name__, UNEVEN_DATA, UNEVEN_DATA) for op in ("forward", "backward")
    )

    def before_forward(module: nn.Module, args: Any) -> None:
        named_barrier(collective, forward)

    def after_forward(module: nn.Module, args: Any, output: Any) -> None:
        if results := [tensor for tensor in find_leaves(output, Tensor) if tensor.grad_fn is not None]:
            torch.autograd.graph.register_multi_grad_hook(
                results, lambda _: named_barrier(collective, backward), mode="any"
            )

    module.register_forward_pre_hook(torch.compiler.disable(before_forward), prepend=True)
    module.register_forward_hook(torch.compiler.disable(after_forward), prepend=True)


def require_fsdp() -> None:
    from torch.distributed.fsdp import FSDPModule

    if not hasattr(FSDPModule, "set_custom_all_gather"):
        raise UsageError(
            f"FSDP needs torch 2.9 or newer, and this is {torch.__version__}, whose `fully_shard` cannot be checked. "
            'Upgrade torch, or use strategy="ddp".'
        )


def check_units(root: nn.Module, watch_usage: bool) -> None:
    """Route each FSDP unit's exchanges through the checked channel, which on one host is also the faster way."""
    from torch.distributed.fsdp import FSDPModule

    for name, unit in root.named_modules():
        if isinstance(unit, FSDPModule):
            require_fsdp()
            label, used = name or type(unit).__name__, set[str]()
            unit.set_custom_all_gather(_AllGather(label))  # type: ignore[arg-type]
            unit.set_custom_reduce_scatter(_ReduceScatter(label, used))  # type: ignore[arg-type]
            if watch_usage:
                _note_usage(unit, used)


def _note_usage(unit: Any, used: set[str]) -> None:
    """FSDP lines up the gradients that there are. Ranks that used other parameters of the same size would mix them."""

    def watch(module: nn.Module, args: Any) -> None:
        # Only now does the unit hold the whole parameters, which are the same objects in every pass.
        handle.remove()
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda _, name=name: used.add(name))

    handle = unit.register_forward_pre_hook(torch.compiler.disable(watch))


class _Exchange:
    def __init__(self, label: str) -> None:
        self._label = label

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _describe(self, op: str, tensor: Tensor, details: str = "") -> Call:
        return describe(f"FSDP {op}", f"{self._label}, {spec_of(tensor)}{details}", _SAME_LAYERS, _SAME_LAYERS)


class _AllGather(_Exchange):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        communicator, call = channel_of(collective_around(group)), self._describe("all_gather", input_tensor)
        if input_tensor.is_cpu:
            outputs = list(output_tensor.view(communicator.size, -1))
            return communicator.run(call, tensors.all_gather, outputs, input_tensor.view(-1))
        communicator.run(call, tensors.barrier)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return gather(output_tensor, input_tensor, group=group, async_op=async_op)


class _ReduceScatter(_Exchange):
    def __init__(self, label: str, used: set[str]) -> None:
        super().__init__(label)
        self._used = used

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        usage = f", used parameters {fingerprint_of(str(sorted(self._used))).hex()[:8]}" if self._used else ""
        self._used.clear()
        communicator, call = channel_of(collective_around(group)), self._describe("reduce_scatter", input_tensor, usage)
        if input_tensor.is_cpu and op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            inputs = list(input_tensor.view(communicator.size, -1))
            return communicator.run(call, tensors.reduce_scatter, output_tensor.view(-1), inputs, resolve_op(op))
        communicator.run(call, tensors.barrier)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return scatter(output_tensor, input_tensor, op=op, group=group, async_op=async_op)
