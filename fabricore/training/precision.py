"""The dtypes that a model is kept and run in, and gradient scaling."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fabricore._utils import torch_compat
from fabricore._utils.tree import cast_floats, map_leaves
from fabricore.collectives import Collective
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.errors import UsageError
from fabricore.training import step_watch
from fabricore.training.dtensor import is_sharded, local_part
from fabricore.training.graph import leaves_of

PrecisionName = Literal[
    "32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true", "32", "64", "bf16", "16", 32, 64, 16
]
_DTYPES = {
    "32-true": None,
    "64-true": torch.float64,
    "bf16-mixed": torch.bfloat16,
    "bf16-true": torch.bfloat16,
    "16-mixed": torch.float16,
    "16-true": torch.float16,
}
_ALIASES = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


class Precision:
    """`precision` is the full name. `dtype` is what the forward pass computes in, or `None` to leave it alone."""

    priority = 1

    def __init__(self, precision: str | int | None = None, device_type: str = "cpu") -> None:
        name = "32" if precision is None else str(precision).strip().lower()
        self.precision = _ALIASES.get(name, name)
        if self.precision not in _DTYPES:
            raise ValueError(
                f"precision={precision!r} is not supported. Use one of: {', '.join([*_DTYPES, *_ALIASES])}."
            )
        self.dtype = _DTYPES[self.precision]
        if self.dtype is torch.float64 and device_type == "mps":
            raise ValueError('MPS has no float64. Use precision="32-true", or accelerator="cpu".')
        self._device_type = device_type
        self.is_mixed = self.precision.endswith("mixed")
        self.scales_gradients = self.precision == "16-mixed"
        self.reset()

    def reset(self) -> None:
        """Start the gradient scale afresh."""
        step_watch.unwatch(self)
        self._scaler: GradScaler | None = None
        # The optimizers that are unscaled, each with what the scaler got for it, and those that have stepped.
        self._unscaled: dict[Optimizer, Any] = {}
        self._stepped: set[Optimizer] = set()
        # Since the last backward pass: the parameters whose gradients have their true size, and those of them whose
        # gradients had overflowed and were cleared.
        self._true_sized: dict[Tensor, None] = {}
        self._overflowed: set[Tensor] = set()
        self._passes, self._update_is_due = 0, False
        # What gets scaled gradients, so that an optimizer that was not set up can be told from an unrelated one.
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._leaves = WeakIdKeyDictionary()

    def abandon_step(self) -> None:
        """A step that was left after unscaling must not make the next one skip that."""
        self._update_is_due |= bool(self._unscaled)

    def __reduce__(self) -> tuple[Any, ...]:
        scaler = None if self._passes else self._scaler
        return Precision, (self.precision, self._device_type), {"_scaler": scaler}

    @property
    def scaler(self) -> GradScaler | None:
        """The gradient scaler of `16-mixed`. It may be replaced before training starts."""
        if self._unscaled.keys() <= self._stepped:
            self._update_scale()
        return self._current_scaler() if self.scales_gradients else None

    @scaler.setter
    def scaler(self, scaler: GradScaler) -> None:
        if not self.scales_gradients:
            raise ValueError(f'Only precision="16-mixed" scales gradients, and this is {self.precision!r}.')
        modules = self._modules
        self.reset()
        self._scaler, self._modules = scaler, modules

    def _current_scaler(self) -> GradScaler:
        # Made late, because it asks for CUDA, after which the process cannot fork.
        if self._scaler is None:
            self._scaler = GradScaler(self._device_type)
        return self._scaler

    def convert_module(self, module: nn.Module) -> None:
        if self.scales_gradients:
            self._modules.add(module)
        if self.dtype is not None and not self.is_mixed:
            # `module.to(dtype)` would also drop the imaginary part of complex weights.
            {torch.float64: module.double, torch.bfloat16: module.bfloat16, torch.float16: module.half}[self.dtype]()

    def init_context(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.dtype is None or self.is_mixed else _default_dtype(self.dtype)

    def forward_context(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device_type, self.dtype) if self.is_mixed else self.init_context()

    def convert_inputs(self, inputs: Any) -> Any:
        """Autocast decides for each operation, so under it only float64 is converted, which it cannot mix with."""
        assert self.dtype is not None
        if not self.is_mixed:
            return cast_floats(inputs, self.dtype)
        return map_leaves(inputs, Tensor, lambda tensor: tensor.float() if tensor.dtype is torch.float64 else tensor)

    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a module's method other than `forward`. It may do anything, so less is converted than for that."""
        given = args, kwargs
        converted = given if self.is_mixed else self.convert_inputs(given)
        # Autocast would go on using its copies of weights that the method changes.
        context = torch.autocast(self._device_type, self.dtype, cache_enabled=False) if self.is_mixed else None
        with context or self.init_context():
            result = method(*converted[0], **converted[1])
        if converted is given and not self.is_mixed:
            return result
        wide = torch.get_default_dtype()

        def widen(tensor: Tensor) -> Tensor:
            return tensor.to(wide) if tensor.dtype is self.dtype and not isinstance(tensor, nn.Parameter) else tensor

        return map_leaves(result, Tensor, widen)

    # Gradient scaling

    def scale(self, loss: Tensor) -> Tensor:
        if not self.scales_gradients:
            return loss
        # A loop may clip, dislike the norm and go on without a step.
        self._update_is_due |= bool(self._unscaled)
        self._update_scale()
        scaler, leftovers = self._current_scaler(), _gradients(self._true_sized)
        self._stepped, self._true_sized, self._overflowed = set(), {}, set()
        self._passes += 1
        if self._passes & (self._passes - 1) == 0:
            # A walk of the graph takes as long as a small step, so it is made in passes 1, 2, 4, 8 and so on.
            self._leaves.update({leaf: None for leaf in leaves_of(loss) if isinstance(leaf, nn.Parameter)})
            step_watch.watch(self)
        scaled = scaler.scale(loss)
        if leftovers:
            # This pass adds to them.
            factor = scaler.scale(torch.ones((), device=loss.device))
            for part in map(local_part, leftovers):
                part.detach().mul_(factor.to(part.device))
        return scaled

    def _update_scale(self) -> None:
        """Put off until the scale is needed, since several optimizers may have to undo the same one."""
        if self._update_is_due:
            self._update_is_due = False
            self._unscaled.clear()
            self._current_scaler().update()

    def unscale(self, optimizer: Optimizer, collective: Collective | None) -> None:
        """Bring the optimizer's gradients to their true size, if that has not been done."""
        if not self.scales_gradients or not (parameters := _with_gradients(optimizer)):
            return
        if not self._passes or optimizer in self._stepped:
            raise UsageError(
                'With precision="16-mixed", call `fabric.backward(loss)` before each `optimizer.step()`. '
                "`loss.backward()` does not scale the gradients."
            )
        if optimizer not in self._unscaled:
            scaler, scaled = self._current_scaler(), [p for p in parameters if p not in self._true_sized]
            target: Any = optimizer
            if len(scaled) < len(parameters) or any(
                is_sharded(p) or p.device.type != self._device_type for p in scaled
            ):
                target = _LocalView(optimizer, scaled, scaler, collective, self._device_type)
            scaler.unscale_(target)
            self._unscaled[optimizer] = target
            self._true_sized.update(dict.fromkeys(scaled))

    def step(self, optimizer: Optimizer, collective: Collective, /, *args: Any, **kwargs: Any) -> Any:
        """Step, unless scaled gradients have overflowed."""
        if not self.scales_gradients:
            return step_watch.unwatched(optimizer.step, *args, **kwargs)
        if isinstance(optimizer, LBFGS):
            raise TypeError('LBFGS cannot work with the scaled gradients of "16-mixed". Use precision="bf16-mixed".')
        closure = args[0] if args else kwargs.pop("closure", None)
        loss = None if closure is None else torch.enable_grad()(closure)()
        if parameters := _with_gradients(optimizer):
            self.unscale(optimizer, collective)
            if self._overflowed.isdisjoint(parameters):
                step_watch.unwatched(self._current_scaler().step, self._unscaled[optimizer], *args[1:], **kwargs)
            self._stepped.add(optimizer)
            self._update_is_due = True
        return loss

    def unscale_for_own_step(self, optimizer: Optimizer) -> bool:
        """For a step that cannot be skipped from here. Overflowed gradients become zeros, and this is false."""
        parameters = _with_gradients(optimizer)
        if self._passes and any(parameter not in self._true_sized for parameter in parameters):
            self.unscale(optimizer, None)
            self._update_is_due = True
        if self._passes and parameters and not _largest(parameters, None).isfinite():
            self._overflowed.update(parameters)
            for gradient in _gradients(parameters):
                gradient.detach().zero_()
        return self._overflowed.isdisjoint(parameters)

    def before_plain_step(self, optimizer: Optimizer, arguments: step_watch.Arguments) -> step_watch.Arguments:
        if optimizer not in self._unscaled and torch_compat.scaler_has_seen(self._current_scaler(), optimizer):
            # The user is calling the scaler.
            return arguments
        known = {parameter for module in self._modules for parameter in module.parameters()}
        if not any(p in known or p in self._leaves for group in optimizer.param_groups for p in group["params"]):
            return arguments
        if any(arguments[0][:1]) or arguments[1].get("closure") is not None or torch_compat.is_in_backward():
            raise UsageError(
                f'With precision="16-mixed", {type(optimizer).__name__} would step on scaled gradients. Set the '
                "optimizer up with `fabric.setup_optimizers`, and step it after the backward pass."
            )
        if not self.unscale_for_own_step(optimizer):
            # An optimizer skips the parameters that have no gradient.
            for parameter in _with_gradients(optimizer):
                parameter.grad = None
        self._stepped.add(optimizer)
        return arguments

    def after_step(self, optimizer: Optimizer) -> None:
        """The scale is updated when it is next needed."""


def _with_gradients(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


@torch.no_grad()
def _largest(parameters: list[Tensor], collective: Collective | None) -> Tensor:
    """The largest magnitude among the gradients, on all ranks if they are sharded."""
    parts = [part.coalesce().values() if part.is_sparse else part for part in map(local_part, _gradients(parameters))]
    largest = nn.utils.get_total_norm([part for part in parts if part.numel()], math.inf).float().reshape(1)
    if any(map(is_sharded, parameters)):
        communicator = resolve_communicator(collective)
        largest = largest.to(communicator.device)
        communicator.all_reduce(Call("optimizer.step", order_hint=UNEVEN_DATA), largest, "max")
    return largest


class _LocalView:
    """An optimizer as the scaler needs it: with plain gradients on its device, that overflow on all ranks or none.

    Only the gradients of the `scaled` parameters are to be unscaled.
    """

    @torch.no_grad()
    def __init__(
        self,
        optimizer: Optimizer,
        scaled: list[Tensor],
        scaler: GradScaler,
        collective: Collective | None,
        device_type: str,
    ) -> None:
        largest = _largest(_with_gradients(optimizer), collective).to(device_type)
        parts = [part for part in map(local_part, _gradients(scaled)) if part.numel()]
        # The scaler would copy its scale to the host without waiting, and read it before it is there.
        if offloaded := [part for part in parts if part.device.type != device_type]:
            scale = scaler.get_scale()
            for part in offloaded:
                part.div_(scale)
        holders = []
        for part in (*(part for part in parts if part.device.type == device_type), largest):
            holders.append(holder := part.detach())
            holder.grad = part
        self.param_groups = [{"params": holders}]
        self.step = optimizer.step
