"""The tensor that is spread over ranks, and the table of rules by which it answers torch's functions."""

import dis
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional

from fabricore._utils import torch_compat
from fabricore._utils.stack import PACKAGE
from fabricore._utils.text import name_tensor
from fabricore._utils.torch_compat import no_compile
from fabricore._utils.tree import find_leaves
from fabricore.collectives import Collective
from fabricore.collectives.groups import Group, checked_communicator, resolve_group
from fabricore.control.fingerprint import Call
from fabricore.errors import UsageError
from fabricore.spatial import redistribute, view_guard
from fabricore.spatial.geometry import bounds_of
from fabricore.spatial.halos import take
from fabricore.spatial.shard_spec import ShardSpec, plain, with_length

Function = Callable[..., Any]
H = TypeVar("H", bound=Function)

_ATEN = torch.ops.aten


class SpatialTensor(Tensor):
    """One rank's strip of a tensor, which behaves as the whole tensor does.

    Make one with `fabric.strategy.shard`, `fabricore.spatial.shard` or `from_local`. Every rank of its collective must
    apply the same operations to it. Plain tensors that it meets must be equal on those ranks.
    """

    # To autograd and to C++ this is just the strip. Only Python is told the whole shape.
    _spec: ShardSpec

    def __new__(cls, *args: Any, **kwargs: Any) -> "SpatialTensor":
        raise TypeError("Make a SpatialTensor with `fabricore.spatial.shard` or `SpatialTensor.from_local`.")

    @staticmethod
    @no_compile
    def from_local(strip: Tensor, dim: int = -1, group: Group = None) -> "SpatialTensor":
        """The ranks' strips, of any lengths, side by side along `dim` in rank order. No rank needs the whole."""
        communicator = checked_communicator("SpatialTensor.from_local", group, strip)
        dim = checked_dim(dim, strip)
        shape = name_tensor(strip.dtype, tuple(with_length(strip.shape, dim, -1)), strip.device.type)
        hint = "Strips may differ only in their length along `dim`, and all or none must require a gradient."
        call = Call("SpatialTensor.from_local", f"{shape}, requires_grad={strip.requires_grad}", hint)
        strips = ShardSpec(resolve_group(group), dim, bounds_of(communicator.all_gather_object(call, strip.size(dim))))
        if not strips.length:
            raise ValueError(f"Every rank's strip is empty along dimension {dim}.")
        return wrap(strip.as_subclass(Tensor), strips)

    @property
    def collective(self) -> Collective:
        """The ranks that hold the strips."""
        return self._spec.collective

    @property
    def split_dim(self) -> int:
        """The dimension along which the strips are cut. It is never negative."""
        return self._spec.dim

    @property
    def bounds(self) -> tuple[int, int]:
        """Where this rank's strip starts and stops along `split_dim`."""
        return self._spec.own.start, self._spec.own.stop

    @no_compile
    def to_local(self) -> Tensor:
        """This rank's strip, as a plain view. Gradients are those of the sum of what the ranks make of their strips."""
        strip: Tensor = torch_compat.call_on_plain_tensors(_alias, self)
        return strip

    @no_compile
    def full_tensor(self) -> Tensor:
        """A plain copy of the whole tensor. Every rank calls this, and derives the same loss from it if any."""
        view_guard.check_unwritten(self)
        return redistribute.join("full_tensor", self.to_local(), self._spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # Without the other ranks, since often only one prints.
        start, stop = self.bounds
        where = f"{start}:{stop} of dimension {self.split_dim}"
        return f"SpatialTensor(shape={tuple(self.shape)}, with {where} here: {self.to_local().detach()})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UsageError("A SpatialTensor cannot be pickled or saved. Use its `full_tensor()` or `to_local()`.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return _answer(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only what has gone round `__torch_function__` comes here, and would take the strip for the whole."""
        if func is not _ATEN.detach.default and func is not _ATEN.alias.default and not torch_compat.is_in_backward():
            raise UsageError(
                f"`{func}` reached a SpatialTensor from code that would see only this rank's strip, such as "
                "TorchScript, `torch.func`, `torch.tensor` or a C++ extension. Pass it `full_tensor()`, or "
                "`to_local()` if the strip is meant."
            )
        if func is _ATEN.alias.default and _is_conversion(args[0], sys._getframe(1)):
            # Only one rank may be making this call, so it cannot gather.
            raise UsageError(
                "`torch.Tensor(x)` and `x.as_subclass(...)` would give only this rank's strip of a SpatialTensor. Use "
                "`x.full_tensor()` for the whole, or `x.to_local()` if the strip is meant."
            )
        # Autograd itself works on strips.
        result = torch_compat.call_on_plain_tensors(func, *args, **(kwargs or {}))
        return wrap(result, args[0]._spec) if func is _ATEN.detach.default else result


def _is_conversion(tensor: Tensor, caller: FrameType) -> bool:
    """Whether an alias is the user's. Autograd also makes one, to renew the graph of a view that was written to."""
    if torch_compat.is_in_backward() or caller.f_code.co_filename.startswith(PACKAGE):
        return False
    with torch_compat.without_torch_function():
        was_written = not tensor.is_inference() and torch_compat.version_of(tensor) > 0
    if was_written:
        # The two look alike here, so the names in the calling line decide.
        spans = [range(start, end) for start, end, line in caller.f_code.co_lines() if line == caller.f_lineno]
        steps = [step for step in dis.get_instructions(caller.f_code) if any(step.offset in span for span in spans)]
        return any(re.fullmatch(r"\w*Tensor|as_subclass|new", str(step.argval)) for step in steps)
    return True


@no_compile
def _answer(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    found = _rules.get(func)
    if found is not None and found.is_silent:
        return found.handler(func, *args, **kwargs)
    operands = find_leaves((args, kwargs), SpatialTensor)
    for operand in operands:
        view_guard.check_unwritten(operand)
    is_unary = len(operands) == 1 and operands[0] is (args[0] if args else kwargs.get("input"))
    if found is not None and kwargs.get("out") is None and (is_unary or not found.is_unary):
        try:
            result = found.handler(func, *args, **kwargs)
        except TypeError as error:
            # Without a frame of the handler, it is the call that failed: an overload that the rule does not know.
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
        else:
            if result is not NotImplemented:
                return result
    return _rules[None].handler(func, *args, **kwargs)


class _Rule(NamedTuple):
    handler: Function
    is_unary: bool
    is_silent: bool


# By torch function. `None` has the rule for all others.
_rules: dict[Function | None, _Rule] = {}
_NAMESPACES = (torch, Tensor, functional, torch.special)


def named(names: str, namespaces: Sequence[Any] = _NAMESPACES) -> list[Function]:
    """The functions and methods that have these names, which are separated by spaces."""
    found = [getattr(namespace, name, None) for name in names.split() for namespace in namespaces]
    return [function for function in found if callable(function) and not isinstance(function, type)]


def getters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


def rule(*functions: Function | None, unary: bool = True, silent: bool = False) -> Callable[[H], H]:
    """Answer these functions with `handler(func, *args, **kwargs)`.

    A handler may return `NotImplemented`, before it communicates and for a reason that all ranks see. The operands are
    then gathered, as they are if the arguments do not fit the handler, or if it is `unary` and `input` is not the only
    `SpatialTensor`. A `silent` handler reads no values and gets every call.
    """

    def register(handler: H) -> H:
        _rules.update(dict.fromkeys(functions, _Rule(handler, unary, silent)))
        return handler

    return register


def name_of(func: Function) -> str:
    name: str = getattr(func, "__name__", None) or getattr(func, "name", None) or repr(func)
    return getattr(getattr(func, "__self__", None), "__name__", name) if name in ("__get__", "__set__") else name


def checked_dim(dim: int, tensor: Tensor) -> int:
    if not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"dim={dim!r} is not a dimension of a tensor of shape {tuple(tensor.shape)}.")
    return dim % tensor.ndim


def wrap(strip: Tensor, strips: ShardSpec) -> SpatialTensor:
    """A `SpatialTensor` that takes the place of a fresh result, or is a view like it."""
    result: SpatialTensor
    if torch_compat.is_view(strip):
        result = strip.as_subclass(SpatialTensor)
    elif strip.grad_fn is None:
        result = torch_compat.detached_subclass(SpatialTensor, strip, strip.requires_grad)
    else:
        result = _Wrap.apply(strip)
    result._spec = strips
    return result


class _Wrap(torch.autograd.Function):
    """Unlike `as_subclass` this makes no view, for which each in-place activation would copy the gradient."""

    @staticmethod
    def forward(ctx: Any, strip: Tensor) -> Any:
        ctx.takes_strips = True
        ctx.set_materialize_grads(False)
        return torch_compat.detached_subclass(SpatialTensor, strip)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else plain(grad)


def wrap_gradient(grad: Tensor, strips: ShardSpec) -> SpatialTensor:
    return wrap(torch_compat.call_on_plain_tensors(Tensor.as_subclass, grad, Tensor), strips)


def _alias(tensor: SpatialTensor) -> Tensor:
    """A user's autograd function that returned `tensor` must get a `SpatialTensor` as its gradient too."""
    node = tensor.grad_fn
    if isinstance(node, BackwardCFunction) and "takes_strips" not in vars(node):
        if "spatial_outputs" not in vars(node):
            outputs: dict[int, ShardSpec] = vars(node).setdefault("spatial_outputs", {})
            node.register_prehook(
                lambda grads: tuple(
                    wrap_gradient(grad, outputs[index]) if index in outputs and grad is not None else grad
                    for index, grad in enumerate(grads)
                )
            )
        vars(node)["spatial_outputs"][tensor.output_nr] = tensor._spec
    return tensor.as_subclass(Tensor)


def strip_of(op: str, tensor: Tensor, strips: ShardSpec) -> Tensor:
    """This rank's part of any tensor that is as long as `strips` along their dimension, to read from."""
    if not isinstance(tensor, SpatialTensor):
        return redistribute.cut(op, plain(tensor), strips)
    if tensor._spec.bounds == strips.bounds:
        return tensor.to_local()
    return take(op, tensor.to_local(), tensor._spec, tuple((span,) for span in strips.bounds))
