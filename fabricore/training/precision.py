"""The dtypes that a model is kept and run in, and gradient scaling."""

import contextlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer

from fabricore.collectives import Collective
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.errors import UsageError
from fabricore.training.dtensor import is_sharded, local_part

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
        self._scaler: GradScaler | None = None
        # The optimizers that are unscaled, each with what the scaler got for it, and those that have stepped.
        self._unscaled: dict[Optimizer, Any] = {}
        self._stepped: set[Optimizer] = set()
        self._has_scaled = self._update_is_due = False

    def abandon_step(self) -> None:
        """A step that was left after unscaling must not make the next one skip that."""
        self._update_is_due |= bool(self._unscaled)

    def __reduce__(self) -> tuple[Any, ...]:
        scaler = None if self._has_scaled else self._scaler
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
        self.reset()
        self._scaler = scaler

    def _current_scaler(self) -> GradScaler:
        # Made late, because it asks for CUDA, after which the process cannot fork.
        if self._scaler is None:
            self._scaler = GradScaler(self._device_type)
        return self._scaler

    def convert_module(self, module: nn.Module) -> None:
        if self.dtype is not None and not self.is_mixed:
            # `module.to(dtype)` would also drop the imaginary part of complex weights.
            {torch.float64: module.double, torch.bfloat16: module.bfloat16, torch.float16: module.half}[self.dtype]()

    def init_context(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.dtype is None or self.is_mixed else _default_dtype(self.dtype)

    def forward_context(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device_type, self.dtype) if self.is_mixed else self.init_context()

    def scale(self, loss: Tensor) -> Tensor:
        if not self.scales_gradients:
            return loss
        if self._unscaled and not self._update_is_due:
            # A loop may clip, dislike the norm and clear the gradients without a step.
            leftovers = (gradient for optimizer in self._unscaled for gradient in _gradients(optimizer))
            self._update_is_due = not any(local_part(gradient).any() for gradient in leftovers)
        self._update_scale()
        self._stepped.clear()
        self._has_scaled = True
        return self._current_scaler().scale(loss)

    def _update_scale(self) -> None:
        """Put off until the scale is needed, since several optimizers may have to undo the same one."""
        if self._update_is_due:
            self._update_is_due = False
            self._unscaled.clear()
            self._current_scaler().update()

    def unscale(self, optimizer: Optimizer, collective: Collective) -> None:
        """Bring the optimizer's gradients to their true size, if that has not been done."""
        if not self.scales_gradients or not _gradients(optimizer):
            return
        if not self._has_scaled or optimizer in self._stepped:
            raise UsageError(
                'With precision="16-mixed", call `fabric.backward(loss)` before each `optimizer.step()`. '
                "`loss.backward()` does not scale the gradients."
            )
        if optimizer not in self._unscaled:
            target: Any = (
                _LocalView(optimizer, collective) if any(map(is_sharded, _gradients(optimizer))) else optimizer
            )
            self._current_scaler().unscale_(target)
            self._unscaled[optimizer] = target

    def step(self, optimizer: Optimizer, collective: Collective, /, *args: Any, **kwargs: Any) -> Any:
        """Step, unless scaled gradients have overflowed."""
        if not self.scales_gradients:
            return optimizer.step(*args, **kwargs)
        if isinstance(optimizer, LBFGS):
            raise TypeError('LBFGS cannot work with the scaled gradients of "16-mixed". Use precision="bf16-mixed".')
        closure = args[0] if args else kwargs.pop("closure", None)
        loss = None if closure is None else torch.enable_grad()(closure)()
        if _gradients(optimizer):
            self.unscale(optimizer, collective)
            self._current_scaler().step(self._unscaled[optimizer], *args[1:], **kwargs)
            self._stepped.add(optimizer)
            self._update_is_due = True
        return loss


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [param.grad for group in optimizer.param_groups for param in group["params"] if param.grad is not None]


class _LocalView:
    """An optimizer of sharded parameters as the scaler needs it: with plain gradients, that overflow on all ranks or
    on none. By itself the scaler cannot mix sharded and whole ones."""

    @torch.no_grad()
    def __init__(self, optimizer: Optimizer, collective: Collective) -> None:
        parts = [part for part in map(local_part, _gradients(optimizer)) if part.numel()]
        communicator = resolve_communicator(collective)
        largest = nn.utils.get_total_norm(parts, math.inf).to(communicator.device, torch.float32).reshape(1)
        communicator.all_reduce(Call("optimizer.step", order_hint=UNEVEN_DATA), largest, "max")
        holders = []
        for part in (*parts, largest):
            holders.append(holder := part.detach())
            holder.grad = part
        self.param_groups = [{"params": holders}]
        self.step = optimizer.step
