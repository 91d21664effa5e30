"""Keeping tensors that `empty_init=True` has left without values out of forward passes and checkpoints.

Such a tensor is given a value that no filled one has, and its name is noted on its layer. Whatever fills it later, a
load or the user's own code, overwrites that value, so nothing has to be told.
"""

import math
from collections.abc import Callable
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fabricore.collectives.groups import resolve_communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call
from fabricore.errors import UsageError
from fabricore.serialization.buffers import tensor_error
from fabricore.training.dtensor import class_name, is_sharded, local_part

# A call that wrote to a tensor, by its name and its plain arguments.
Write = tuple[Any, ...]

MADE: Write = ("made",)
SKIPPED: Write = ("skipped",)
_NAMES, _HOOK = "_unfilled_names", "_unfilled_hook"
_BLANK_BYTE = 0xA5  # In every byte of an integer or a bool, which have no NaN.
_MOST_NAMED = 6
_NO_WRITES = ("requires_grad_", "detach_", "share_memory_", "rename_")
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")


def writes_to(tensor: Tensor) -> list[Write]:
    """They are kept on the storage, which views, `.data` and a parameter that is made of the tensor all share."""
    writes: list[Write] = vars(local_part(tensor.detach()).untyped_storage()).setdefault("fabricore_writes", [])
    return writes


def _has_storage(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.layout is torch.strided


def target_of(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that a call changes in place, by torch's convention for names."""
    name = getattr(func, "__name__", "")
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and name[0] != "_" and name not in _NO_WRITES)
    target = (args[0] if args else kwargs.get("tensor")) if is_in_place else kwargs.get("out")
    return target if _has_storage(target) else None


class RecordWrites(TorchFunctionMode):
    """Notes how each tensor is filled, so that a constructor can be compared with `reset_parameters`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if (target := target_of(func, args, kwargs)) is not None:
            plain = (value for value in (*args, *kwargs.values()) if isinstance(value, Number | str))
            writes_to(target).append((name, *plain))
        elif func == Tensor.is_meta.__get__ and _has_storage(args[0]):  # type: ignore[attr-defined]
            # `trunc_normal_` and `orthogonal_` ask this first, and do nothing more to a tensor on the meta device.
            writes_to(args[0]).append(("is_meta",))
        elif _has_storage(result) and result.is_meta and not writes_to(result):
            is_copy = name in ("clone", "__deepcopy__", "to") and _has_storage(args[0])
            writes_to(result).extend(writes_to(args[0]) if is_copy else [] if "empty" in name else [MADE])
        return result


class SkipInitialization(TorchFunctionMode):
    """Leaves out the random fills of `torch.nn.init`. Constant ones are cheap, and buffers rely on them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in (nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_):
            return func(*args, **kwargs)
        tensor = args[0] if args else kwargs["tensor"]
        if tensor.numel():
            # Both ends, since an embedding then clears one row. Filling all would touch all of its memory.
            for index in (0, -1):
                tensor.detach()[(index,) * tensor.dim()] = math.nan
            writes_to(tensor).append(SKIPPED)
        return tensor


def own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    return {
        **dict(layer.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(layer.named_buffers(recurse=False, remove_duplicate=False)),
    }


def blank_out(tensor: Tensor) -> Tensor:
    part = local_part(tensor.detach())
    if part.is_floating_point() or part.is_complex():
        part.fill_(math.nan)
    elif part.numel():
        part.view(-1).view(torch.uint8).fill_(_BLANK_BYTE)
    return tensor


def is_blank(tensor: Tensor) -> bool:
    """A float tensor is blank even if only a part of it is."""
    if tensor_error(part := local_part(tensor.detach())) or not part.numel():
        return False
    if part.is_floating_point() or part.is_complex():
        return bool(part.isnan().any())
    return bool((part.contiguous().view(-1).view(torch.uint8) == _BLANK_BYTE).all())


def note_unfilled(layer: nn.Module, name: str) -> None:
    vars(layer)[_NAMES] = sorted({name, *vars(layer).get(_NAMES, ())})


def check_when_first_used(module: nn.Module) -> None:
    """From `setup`. The first call of any layer that is in doubt, or of the module, checks them all."""
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if _has_storage(parameter) and not tensor_error(parameter) and SKIPPED in writes_to(parameter):
                note_unfilled(layer, name)
    if layers := [layer for layer in module.modules() if _NAMES in vars(layer)]:
        for layer in dict.fromkeys([module, *layers]):
            if _HOOK not in vars(layer):
                vars(layer)[_HOOK] = layer.register_forward_pre_hook(_FirstUse(module), prepend=True)


class _FirstUse:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *_: Any) -> None:
        # A graph cannot look at values. A blank tensor makes its loss NaN, and the next save raises.
        if not torch.compiler.is_compiling():
            require_filled(self._module)


def require_filled(module: nn.Module) -> None:
    """If the tensors in doubt are sharded, every rank calls this, since some may have no part of one."""
    layers = {prefix: layer for prefix, layer in module.named_modules() if _NAMES in vars(layer)}
    noted = {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, layer in layers.items()
        for name, tensor in own_tensors(layer).items()
        if name in vars(layer)[_NAMES]
    }

    def check() -> None:
        if names := [name for name, tensor in noted.items() if is_blank(tensor)]:
            more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
            raise UsageError(
                f"{', '.join(names[:_MOST_NAMED])}{more} of {class_name(module)} never got values, since the model "
                "was built with empty_init=True. Load or fill them before the first forward pass or save. Under "
                "sharding, `setup` fills only what `reset_parameters` methods do, and only if the constructors do "
                "nothing else to those tensors. Move that initialization there, or build without empty_init."
            )

    if any(map(is_sharded, noted.values())):
        run_or_raise_on_all(resolve_communicator(None), Call("forward", "the first, after empty_init"), check)
    else:
        check()
    for layer in layers.values():
        del vars(layer)[_NAMES]
    for layer in module.modules() if layers else ():
        if _HOOK in vars(layer):
            vars(layer).pop(_HOOK).remove()
