"""Comm hooks for FSDP, and checks for DTensor. Without them, a rank that takes another branch hangs the others."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fabricore._utils import torch_compat
from fabricore._utils.text import spec_of
from fabricore._utils.tree import find_leaves
from fabricore.collectives import Collective
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call, fingerprint_of
from fabricore.errors import UsageError
from fabricore.training.dtensor import is_sharded
from fabricore.transport.reduce import resolve_op

_SAME_LAYERS = (
    "Every rank must run the same units in each pass. Branches that differ by rank must lie inside one unit, which "
    f"`auto_wrap_policy` decides, and need torch 2.13. If the model has no branches: {UNEVEN_DATA}"
)
_END_OF_PASS = Call("FSDP end of pass", "", _SAME_LAYERS, _SAME_LAYERS)


class PassChecks:
    """Checks the start and end of each pass through a strategy's sharded modules, so that their units need not.

    Between hosts and on accelerators, a check before each unit's collective would put a round trip on the critical
    path. A unit that runs outside such a pass, as when the user calls it directly, is checked at once.
    """

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._forward_depth = 0
        self._is_in_backward = False
        # The communicators that have deferred calls, in the order of their first one.
        self._unconfirmed: dict[Communicator, None] = {}

    def abandon_pass(self) -> None:
        """Forget a forward or backward pass that was left half-way."""
        self._forward_depth, self._is_in_backward, self._unconfirmed = 0, False, {}

    def install(self, module: nn.Module, name: str) -> None:
        """Add the checks to a root module."""
        forward, backward = (Call(op, name, UNEVEN_DATA, UNEVEN_DATA) for op in ("forward", "backward"))

        def before_forward(module: nn.Module, args: Any) -> None:
            self._forward_depth += 1
            # A backward pass that raised has not run its callbacks.
            self._is_in_backward &= torch_compat.is_in_backward()
            self._start_pass(forward)

        def after_forward(module: nn.Module, args: Any, output: Any) -> None:
            if results := [tensor for tensor in find_leaves(output, Tensor) if tensor.grad_fn is not None]:
                torch.autograd.graph.register_multi_grad_hook(results, before_backward, mode="any")
            else:
                # No backward pass will follow, whose first check would cover this pass too.
                self._confirm()

        def leave_forward(*_: Any) -> None:
            self._forward_depth = max(self._forward_depth - 1, 0)

        def before_backward(_: Any) -> None:
            self._start_pass(backward)
            self._is_in_backward = True
            # FSDP reduces the last unit in a callback of its own. One that is queued by a callback runs after that.
            torch_compat.after_backward(lambda: torch_compat.after_backward(after_backward))

        def after_backward() -> None:
            self._is_in_backward = False
            self._confirm()

        module.register_forward_pre_hook(torch.compiler.disable(before_forward), prepend=True)
        module.register_forward_hook(torch.compiler.disable(after_forward), prepend=True)
        module.register_forward_hook(torch.compiler.disable(leave_forward), always_call=True)

    def defers(self, communicator: Communicator, tensor: Tensor) -> bool:
        """Whether a unit's collective on this tensor goes unchecked for now. If so, the end of the pass checks it."""
        is_deferred = (self._forward_depth > 0 or self._is_in_backward) and communicator.defers_checks_for(tensor)
        if is_deferred and communicator not in self._unconfirmed:
            communicator.watch_for_stalls()
            self._unconfirmed[communicator] = None
        return is_deferred

    def _start_pass(self, call: Call) -> None:
        resolve_communicator(self._collective).barrier(call)

    def _confirm(self) -> None:
        communicators, self._unconfirmed = self._unconfirmed, {}
        for communicator in communicators:
            communicator.confirm(_END_OF_PASS)


def fsdp_units(module: nn.Module) -> list[Any]:
    from torch.distributed.fsdp import FSDPModule

    return [layer for layer in module.modules() if isinstance(layer, FSDPModule)]


def scalar_parameters(module: nn.Module) -> list[nn.Parameter]:
    """`fully_shard` refuses parameters without a dimension, so every rank keeps them whole."""
    return [parameter for parameter in module.parameters() if parameter.dim() == 0 and not is_sharded(parameter)]


def require_fsdp() -> None:
    from torch.distributed.fsdp import FSDPModule

    if not hasattr(FSDPModule, "set_custom_all_gather"):
        raise UsageError(
            f"FSDP needs torch 2.9 or newer, and this is {torch.__version__}, whose `fully_shard` cannot be checked. "
            'Upgrade torch, or use strategy="ddp".'
        )


def check_units(root: nn.Module, model: str, passes: PassChecks) -> None:
    """Route each FSDP unit's collectives through a communicator, which checks them and on one host is faster."""
    from torch.distributed.fsdp import FSDPModule

    for name, unit in root.named_modules():
        if isinstance(unit, FSDPModule):
            require_fsdp()
            label, used = f"{name} of {model}" if name else model, set[str]()
            unit.set_custom_all_gather(_AllGather(label, passes))  # type: ignore[arg-type]
            unit.set_custom_reduce_scatter(_ReduceScatter(label, passes, used))  # type: ignore[arg-type]
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            else:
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
    def __init__(self, label: str, passes: PassChecks) -> None:
        self._label = label
        self._passes = passes

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _call(self, op: str, tensor: Tensor, details: str = "") -> Call:
        return Call(f"FSDP {op}", f"{self._label}, {spec_of(tensor)}{details}", _SAME_LAYERS, _SAME_LAYERS)


class _AllGather(_CommHook):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        communicator, call = resolve_communicator(group), self._call("all_gather", input_tensor)
        is_deferred = self._passes.defers(communicator, input_tensor)
        if input_tensor.is_cpu:
            gather = communicator.all_gather_deferred if is_deferred else communicator.all_gather
            return gather(call, list(output_tensor.view(communicator.size, -1)), input_tensor.view(-1))
        (communicator.defer if is_deferred else communicator.barrier)(call)
        return torch_compat.all_gather_single(output_tensor, input_tensor, group=group, async_op=async_op)


class _ReduceScatter(_CommHook):
    def __init__(self, label: str, passes: PassChecks, used: set[str]) -> None:
        super().__init__(label, passes)
        self._used = used

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        usage = f", used parameters {fingerprint_of(str(sorted(self._used))).hex()[:8]}" if self._used else ""
        self._used.clear()
        communicator, call = resolve_communicator(group), self._call("reduce_scatter", input_tensor, usage)
        is_deferred = self._passes.defers(communicator, input_tensor)
        if input_tensor.is_cpu and op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            inputs, output = list(input_tensor.view(communicator.size, -1)), output_tensor.view(-1)
            if is_deferred:
                communicator.reduce_scatter_deferred(call, output, inputs, resolve_op(op))
            else:
                communicator.reduce_scatter(call, dict(enumerate(inputs)), resolve_op(op), out=output)
            return None
        (communicator.defer if is_deferred else communicator.barrier)(call)
        return torch_compat.reduce_scatter_single(output_tensor, input_tensor, op=op, group=group, async_op=async_op)
