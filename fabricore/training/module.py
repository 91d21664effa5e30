"""The module that `fabric.setup` returns."""

import copy
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fabricore._utils import torch_compat
from fabricore._utils.tree import cast_floats
from fabricore.errors import UsageError
from fabricore.training.dtensor import is_fsdp_unit, is_sharded
from fabricore.training.fsdp.whole import accept_shards
from fabricore.training.hugging_face import save_pretrained
from fabricore.training.precision import Precision
from fabricore.training.unfilled import check_when_first_used, require_filled

# Takes a memo as for `deepcopy`.
Gather = Callable[[dict[int, Any]], nn.Module]

_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")
# Methods of nn.Module that the user's class may override, or that would otherwise show the wrapper.
_DELEGATED = (
    "train eval apply to cpu cuda half float double bfloat16 type to_empty zero_grad requires_grad_ state_dict "
    "load_state_dict parameters named_parameters buffers named_buffers children named_children modules named_modules "
    "get_submodule set_submodule add_module register_module register_buffer register_parameter get_extra_state "
    "set_extra_state register_state_dict_pre_hook register_state_dict_post_hook register_load_state_dict_pre_hook "
    "register_load_state_dict_post_hook"
).split()


class FabricModule(nn.Module):
    """Calls go through the strategy's wrapper, in the chosen precision. Everything else is the plain module's.

    Args:
        module: The user's module.
        runner: What the strategy made of it, which may be the module itself.
        precision: What inputs are cast to.
        gather: Builds the whole module from every rank's part, if the strategy has split it.
    """

    _plain: nn.Module
    _runner: nn.Module
    _precision: Precision
    _gather: Gather | None
    _forward_methods: set[str]
    # By name: the plain module's methods from before the user assigned others.
    _unpatched: dict[str, Callable[..., Any]]

    def __init__(
        self, module: nn.Module, runner: nn.Module, precision: Precision, gather: Gather | None = None
    ) -> None:
        # Not `super().__init__()`, whose assignments would be forwarded.
        own = vars(self)
        own.update(vars(nn.Module()), _plain=module, _runner=runner, _precision=precision, _gather=gather)
        own.update(torch_compat.module_contents(module), _forward_methods=set(_STEP_METHODS), _unpatched={})
        del own["training"]
        check_when_first_used(module)

    @property
    def module(self) -> nn.Module:
        """The plain module. It runs outside the precision. Its gradients are averaged all the same."""
        return self._plain

    # Scripts written for Lightning reach for these two.
    _original_module = module

    @property
    def _forward_module(self) -> nn.Module:
        return self._runner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if "forward" in self._unpatched:
            return self._unpatched["forward"](*args, **kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._precision.dtype is None:
            return self._runner(*args, **kwargs)
        args, kwargs = self._precision.convert_inputs((args, kwargs))
        with self._precision.forward_context():
            output = self._runner(*args, **kwargs)
        return cast_floats(output, torch.get_default_dtype())

    def _patch(self, name: str, patch: Callable[..., Any]) -> None:
        """Replace a method that the plain module and the wrapper both have. A `forward` runs inside the strategy.

        In `model.forward = wrap(model.forward)` the patch calls the wrapper's earlier method. That must then mean the
        plain module's earlier one, or it would come back to the patch.
        """
        original = self._unpatched.setdefault(name, getattr(self._plain, name))
        if patch == types.MethodType(getattr(FabricModule, name), self):
            # The user is putting the original back. The plain module must not hold the wrapper, or copies would too.
            patch = original

        @functools.wraps(patch, updated=())
        def method(*args: Any, **kwargs: Any) -> Any:
            if name == "forward" and vars(self).get(name) is method:
                return self._run(args, kwargs)
            result = patch(*args, **kwargs)
            return self if result is self._plain else result

        setattr(self._plain, name, patch)
        vars(self)[name] = method

    def mark_forward_method(self, method: Callable[..., Any] | str) -> None:
        """Run another method as `forward` runs. FSDP then gathers once for it, and `"dp"` divides its batch."""
        name = method if isinstance(method, str) else getattr(method, "__name__", None)
        if name is None:
            raise TypeError(f"mark_forward_method needs a method of the module or its name, not {method!r}.")
        if name == "forward":
            raise ValueError("`forward` needs no mark: it always goes through the strategy.")
        if not inspect.ismethod(getattr(self._plain, name, None)):
            raise AttributeError(f"{type(self._plain).__name__} has no method {name!r} to mark.")
        self._forward_methods.add(name)

    def _call_as_forward(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wrappers only ever call `forward`, so the method stands in for it, for one call."""
        attributes = vars(self._plain)
        own_forward = attributes.get("forward")

        def step_aside() -> None:
            attributes.pop("forward", None)
            if own_forward is not None:
                attributes["forward"] = own_forward

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            step_aside()
            return method(*args, **kwargs)

        attributes["forward"] = stand_in
        try:
            return self._run(args, kwargs)
        finally:
            step_aside()

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._precision.dtype is None:
                return method(*args, **kwargs)
            return self._precision.call_method(method, *args, **kwargs)
        except RuntimeError as error:
            if "DTensor" not in str(error) or not is_fsdp_unit(self._plain):
                raise
            raise UsageError(
                f"`{method.__name__}` uses parameters outside a call of their layer, where FSDP has not gathered them. "
                f"Call `model.mark_forward_method({method.__name__!r})` after `fabric.setup`. ({error})"
            ) from error

    def __getattr__(self, name: str) -> Any:
        plain = self.__dict__["_plain"]
        if name in ("device", "dtype") and not hasattr(plain, name):
            tensors = (*plain.parameters(), *plain.buffers(), torch.empty(0))
            return getattr(next(t for t in tensors if name == "device" or t.is_floating_point()), name)
        value = getattr(plain, name)
        if inspect.ismethod(value) and value.__self__ is self._plain:
            if name in self._forward_methods:
                return functools.wraps(value)(functools.partial(self._call_as_forward, value))
            if name == "save_pretrained" and any(map(is_sharded, plain.parameters())):
                return functools.wraps(value)(functools.partial(save_pretrained, plain, value))
            is_changed = self._precision.dtype is not None or is_fsdp_unit(plain)
            if is_changed and not hasattr(nn.Module, name):
                return functools.wraps(value)(functools.partial(self._call_method, value))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward" or (name in _DELEGATED and callable(value)):
            self._patch(name, value)
        elif name in self.__dict__ or name in torch_compat.CALL_ATTRIBUTES:
            self.__dict__[name] = value
        else:
            setattr(self._plain, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._plain, name)
        if self._unpatched.pop(name, None) is not None:
            del vars(self)[name]

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._plain), "module", "mark_forward_method"})

    def __repr__(self) -> str:
        return repr(self._plain)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._plain)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._plain)  # type: ignore[call-overload,no-any-return]

    def __getitem__(self, key: Any) -> Any:
        return self._plain[key]  # type: ignore[index]

    def _whole(self, copies: dict[int, Any]) -> nn.Module:
        require_filled(self._plain)
        return self._plain if self._gather is None else self._gather(copies)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Unpickles as the plain module, also where fabricore is not installed."""
        return operator.getitem, ((self._whole({}),), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A copy talks to no other rank. It is wrapped only where it needs that to take the same inputs."""
        if self._gather is not None:
            require_filled(self._plain)
        twin = copy.deepcopy(self._plain, memo) if self._gather is None else accept_shards(self._gather(memo))
        return twin if self._precision.dtype is None else LocalCopy(twin, twin, self._precision)


class LocalCopy(FabricModule):
    """A deep copy of a set-up module. Unlike that, it may be set up again."""


def _delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(nn.Module, name))
    def method(self: FabricModule, *args: Any, **kwargs: Any) -> Any:
        result = (self._unpatched.get(name) or getattr(self._plain, name))(*args, **kwargs)
        return self if result is self._plain else result

    return method


for _name in (*_DELEGATED, *torch_compat.RECURSIVE_MODULE_METHODS):
    setattr(FabricModule, _name, _delegate(_name))


def runner_of(module: FabricModule) -> nn.Module:
    """What its forward passes call. A public attribute would hide the user's own of that name."""
    return module._runner


def whole_module(module: FabricModule, copies: dict[int, Any]) -> nn.Module:
    return module._whole(copies)


def plain_module(module: nn.Module) -> nn.Module:
    """Without the wrappers of `fabric.setup` and `torch.compile`."""
    module = torch_compat.uncompiled(module)
    return module.module if isinstance(module, FabricModule) else module
