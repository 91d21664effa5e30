"""Comm hooks for FSDP, and checks for DTensor. Without them, a rank that takes another branch hangs the others."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fabricore._utils.text import spec_of
from fabricore._utils.tree import find_leaves
from fabricore.collectives import Collective
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call, fingerprint_of
from fabricore.errors import UsageError
from fabricore.transport.reduce import resolve_op

_SAME_LAYERS = (
    "Every rank must run the same layers and use the same parameters in each pass. Where only parameters inside a "
    f"unit differ, pass find_unused_parameters=True to FSDPStrategy. If the model has no branches: {UNEVEN_DATA}"
)


def check_each_pass(module: nn.Module, collective: Collective) -> None:
    """Add a named barrier before the module's forward pass, and one before its backward pass."""
    forward, backward = (Call(op, type(module).__name__, UNEVEN_DATA, UNEVEN_DATA) for op in ("forward", "backward"))

    def before_forward(module: nn.Module, args: Any) -> None:
        resolve_communicator(collective).barrier(forward)

    def after_forward(module: nn.Module, args: Any, output: Any) -> None:
        if results := [tensor for tensor in find_leaves(output, Tensor) if tensor.grad_fn is not None]:
            torch.autograd.graph.register_multi_grad_hook(
                results, lambda _: resolve_communicator(collective).barrier(backward), mode="any"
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
    """Route each FSDP unit's collectives through a communicator, which checks them and on one host is faster."""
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


class _CommHook:
    def __init__(self, label: str) -> None:
        self._label = label

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _call(self, op: str, tensor: Tensor, details: str = "") -> Call:
        return Call(f"FSDP {op}", f"{self._label}, {spec_of(tensor)}{details}", _SAME_LAYERS, _SAME_LAYERS)


class _AllGather(_CommHook):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        communicator, call = resolve_communicator(group), self._call("all_gather", input_tensor)
        if input_tensor.is_cpu:
            outputs = list(output_tensor.view(communicator.size, -1))
            return communicator.all_gather(call, outputs, input_tensor.view(-1))
        communicator.barrier(call)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return gather(output_tensor, input_tensor, group=group, async_op=async_op)


class _ReduceScatter(_CommHook):
    def __init__(self, label: str, used: set[str]) -> None:
        super().__init__(label)
        self._used = used

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        usage = f", used parameters {fingerprint_of(str(sorted(self._used))).hex()[:8]}" if self._used else ""
        self._used.clear()
        communicator, call = resolve_communicator(group), self._call("reduce_scatter", input_tensor, usage)
        if input_tensor.is_cpu and op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            inputs = dict(enumerate(input_tensor.view(communicator.size, -1)))
            communicator.reduce_scatter(call, inputs, resolve_op(op), out=output_tensor.view(-1))
            return None
        communicator.barrier(call)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return scatter(output_tensor, input_tensor, op=op, group=group, async_op=async_op)
