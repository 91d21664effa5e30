"""Following the uses of sharded parameters, where FSDP follows only the inputs and outputs of its units.

FSDP gathers a unit when it is called, and again when a gradient reaches its output. So it misses a layer that is called
by itself, a loss on features from a hook, an output that is changed in place, and a second derivative. It then reads
memory that it has freed, or never reduces the gradients.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fabricore._utils import torch_compat
from fabricore._utils.tree import find_leaves, map_leaves
from fabricore.errors import UsageError
from fabricore.training.dtensor import class_name


class ParameterUses:
    """Hooks on the units of one sharded module, and on the layers that hold their parameters.

    Args:
        root: The module.
        units: Those in it.
        on_backward: Called once in each backward pass that reaches the module.
        marks_fillers: Whether to mark the gradients for which this rank had only zeros. If all ranks have marked one,
            the step sets it to `None`.
    """

    def __init__(self, root: nn.Module, units: list[Any], on_backward: Callable[[], None], marks_fillers: bool) -> None:
        self._root, self._on_backward, self._marks_fillers = root, on_backward, marks_fillers
        self._units = units
        self._hooked: set[int] = set()
        # The layer for whose call a unit has been gathered.
        self._entered: dict[Any, nn.Module] = {}
        # During a pass that makes or uses a derivative: the units that stay gathered, and the nodes with our hooks.
        self._held: dict[Any, None] = {}
        self._watched: set[Any] = set()
        self._handles: list[Any] = []
        # During a backward pass: the sharded parameters that had no gradient before it, and those that it has used.
        self._empty: list[Tensor] | None = None
        self._used: set[int] = set()
        disable: Any = torch.compiler.disable
        for unit in units:
            unit.register_forward_pre_hook(disable(lambda *_: torch_compat.init_fsdp_root(root)), prepend=True)
            unit.register_forward_pre_hook(disable(lambda unit, _: self._hook_parameters(unit)))
            unit.register_forward_hook(disable(self._after_unit), prepend=True)
            for layer in (layer for layer in torch_compat.fsdp_layers(unit) if layer not in units):
                layer.register_forward_pre_hook(
                    functools.partial(self._before_layer, unit), prepend=True, with_kwargs=True
                )
                layer.register_forward_hook(functools.partial(self._after_layer, unit), always_call=True)

    # The forward pass

    def _hook_parameters(self, unit: Any) -> None:
        """Only while it runs does the unit hold the whole parameters, which are the same objects in every pass."""
        pairs = torch_compat.fsdp_parameters(unit)
        new = [(shard, whole) for shard, whole in pairs if whole.requires_grad and id(whole) not in self._hooked]
        if new and self._hooked:
            torch_compat.renew_fsdp_dtypes(unit)
        for shard, whole in new:
            self._hooked.add(id(whole))
            whole.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, unit, id(shard)))

    def _after_unit(self, unit: Any, args: Any, output: Any) -> Any:
        # Changing a view in place drops the hooks that it had, FSDP's among them.
        output = map_leaves(output, Tensor, lambda t: t.clone() if t.grad_fn and torch_compat.is_view(t) else t)
        self._watch(unit, output)
        return output

    def _before_layer(self, unit: Any, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch_compat.is_fsdp_running(unit):
            return None
        torch_compat.init_fsdp_root(self._root)
        arguments = torch_compat.enter_fsdp_unit(unit, args, kwargs)
        self._entered[unit] = layer
        self._hook_parameters(unit)
        return arguments

    def _after_layer(self, unit: Any, layer: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        if self._entered.get(unit) is layer:
            del self._entered[unit]
            return torch_compat.leave_fsdp_unit(unit, args, self._after_unit(unit, args, output))
        self._watch(unit, output)
        return None

    def _watch(self, unit: Any, output: Any) -> None:
        for tensor in find_leaves(output, Tensor):
            if (node := torch_compat.base_of(tensor).grad_fn) is not None:
                node.register_prehook(functools.partial(self._before_node, unit))

    # The backward pass

    @torch_compat.no_compile
    def _before_node(self, unit: Any, _: Any) -> None:
        self._gather_for_backward(unit)
        # In a backward pass, gradients are on only if it is to be differentiated again.
        if torch.is_grad_enabled():
            self._hold(unit)
            self._watch_derivatives(torch_compat.running_node())

    def _watch_derivatives(self, first: Any) -> None:
        """The graph of a derivative refers to the weights too, and a later pass may enter it at any node."""
        nodes, units = [first], self._held
        for node in nodes:
            if node is not None and node not in self._watched:
                self._watched.add(node)
                self._handles.append(node.register_hook(functools.partial(self._after_differentiating, units)))
                nodes += (following for following, _ in node.next_functions)

    @torch_compat.no_compile
    def _after_differentiating(self, units: dict[Any, None], gradients: Any, _: Any) -> None:
        for gradient in gradients:
            if gradient is not None and gradient.grad_fn is not None:
                gradient.grad_fn.register_prehook(functools.partial(self._before_derivative, units))

    @torch_compat.no_compile
    def _before_derivative(self, units: dict[Any, None], _: Any) -> None:
        for unit in list(units):
            if unit not in self._held:
                self._gather_for_backward(unit)
                self._hold(unit)

    def _hold(self, unit: Any) -> None:
        self._held[unit] = None
        torch_compat.keep_gathered(unit, True)

    def _gather_for_backward(self, unit: Any) -> None:
        if self._empty is None:
            shards = (shard for other in self._units for shard in torch_compat.fsdp_shards(other))
            self._empty = [shard for shard in shards if shard.grad is None]
            # A callback that is queued by a callback runs after FSDP's.
            torch_compat.after_backward(lambda: torch_compat.after_backward(self._after_backward))
            self._on_backward()
        torch_compat.gather_for_backward(unit)

    @torch_compat.no_compile
    def _on_gradient(self, unit: Any, shard: int, _: Tensor) -> None:
        self._gather_for_backward(unit)
        self._used.add(shard)

    @torch_compat.no_compile
    def _after_backward(self) -> None:
        empty = {id(shard) for shard in self._empty or ()}
        for unit in self._units if self._marks_fillers else ():
            for shard in torch_compat.fsdp_shards(unit):
                if (gradient := shard.grad) is not None and (id(shard) in self._used or id(shard) in empty):
                    gradient.fabricore_is_filler = id(shard) not in self._used  # type: ignore[attr-defined]
        self._end_pass()

    def _end_pass(self) -> None:
        self._empty, self._used, self._watched = None, set(), set()
        while self._handles:
            self._handles.pop().remove()
        held, self._held = self._held, {}
        for unit in held:
            torch_compat.keep_gathered(unit, False)
            unit.reshard()

    def before_step(self) -> None:
        """A unit that is still gathered would go on with the old weights."""
        if torch_compat.is_in_backward():
            return
        self._end_pass()
        for unit in self._units:
            if torch_compat.has_unreduced_gradients(unit):
                raise UsageError(
                    f"{class_name(unit)} has gradients that FSDP has not reduced, so the step would miss them. Call "
                    "`set_requires_gradient_sync(True)` before the last backward pass."
                )
            unit.reshard()

    def abandon_pass(self) -> None:
        self._entered.clear()
        self._end_pass()
        for unit in self._units:
            torch_compat.abandon_fsdp_pass(unit)
            torch_compat.drop_unreduced_gradients(unit)
