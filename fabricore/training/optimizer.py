"""The optimizer that `fabric.setup` returns."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fabricore._utils.torch_compat import version_of
from fabricore.training.dtensor import is_sharded, shard_like
from fabricore.training.precision import Precision

SCALER_KEY = "grad_scaler"


class FabricOptimizer:
    """`step` goes through the strategy, and the state includes the gradient scale. The rest is the optimizer's own."""

    optimizer: Optimizer
    _step: Callable[..., Any]
    _precision: Precision
    _on_new_parameters: Callable[[Optimizer], None]

    def __init__(
        self,
        optimizer: Optimizer,
        step: Callable[..., Any],
        precision: Precision,
        on_new_parameters: Callable[[Optimizer], None],
    ) -> None:
        vars(self).update(optimizer=optimizer, _step=step, _precision=precision, _on_new_parameters=on_new_parameters)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Schedulers and users ask `isinstance(optimizer, ...)`."""
        return type(self.optimizer)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def step(self, *args: Any, **kwargs: Any) -> Any:
        result = self._step(self.optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _mark_gradients(self.optimizer)
        return result

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._on_new_parameters(self.optimizer)

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        scaler = self._precision.scaler
        return state if scaler is None else {**state, SCALER_KEY: scaler.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        scale = state.pop(SCALER_KEY, None)
        self.optimizer.load_state_dict(state)
        if scale and (scaler := self._precision.scaler) is not None:
            scaler.load_state_dict(scale)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.optimizer, name)
        if self._precision.scales_gradients and inspect.ismethod(value) and not hasattr(Optimizer, name):
            return functools.wraps(value)(functools.partial(self._call_on_true_gradients, value))
        return value

    def _call_on_true_gradients(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An optimizer's own methods may move weights too, as the two halves of a sharpness-aware step do."""
        self._precision.unscale_for_own_step(self.optimizer)
        return method(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        # A patch, such as a scheduler's of `step`, calls the wrapper's method. In the optimizer it would call itself.
        if name in ("step", "zero_grad", "state_dict", "load_state_dict"):
            vars(self)[name] = value
        else:
            setattr(self.optimizer, name, value)

    def __repr__(self) -> str:
        return repr(self.optimizer)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickles and copies are the plain optimizer."""
        return operator.getitem, ((self.optimizer,), 0)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _mark_gradients(optimizer: Optimizer) -> None:
    """On the tensors themselves, since the next gradient often has the id and the version of the one before."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                gradient.fabricore_stepped_at = version_of(gradient)


def pending_gradients(optimizer: Any) -> dict[int, Tensor]:
    """By the number of their parameter, the gradients that no step of a set-up optimizer is known to have used."""
    pending = {}
    for number, parameter in enumerate(parameters_of(optimizer)):
        gradient = parameter.grad
        if gradient is None or getattr(gradient, "fabricore_stepped_at", None) == version_of(gradient):
            continue
        # All ranks must come to one answer for a sharded gradient, and one shard may be zero by chance.
        if is_sharded(gradient) or gradient.is_sparse or gradient.any():
            pending[number] = gradient.detach()
    return pending


def record_replacements(
    replacements: WeakIdKeyDictionary, before: Mapping[str, nn.Parameter], module: nn.Module
) -> None:
    """Map each parameter in `before` to the one that `module` now has under its name. Sharding makes new ones."""
    for name, new in module.named_parameters(remove_duplicate=False):
        if (old := before.get(name)) is not None and old is not new:
            replacements[old] = new


def apply_replacements(replacements: WeakIdKeyDictionary, optimizer: Optimizer) -> None:
    """Let an optimizer that was made before its module was set up work on what the parameters have become."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = replacements.get(old, old)
            if new.is_meta:
                raise ValueError(
                    "The optimizer holds parameters on the meta device. Set up the module first: "
                    "`model, optimizer = fabric.setup(model, optimizer)`."
                )
            if old not in optimizer.state:
                continue
            state = optimizer.state[new] = optimizer.state.pop(old)
            for key, value in state.items():
                if key == "step" and isinstance(value, Tensor) and (group.get("fused") or group.get("capturable")):
                    # These kernels read it on the device. For the others it stays on the host.
                    state[key] = value.to(new.device)
                elif isinstance(value, Tensor) and key != "step" and value.shape == new.shape:
                    if value.is_meta:
                        raise ValueError(
                            f"{type(optimizer).__name__} made its state on the meta device. Make the optimizer after "
                            "`model = fabric.setup_module(model)`, and pass it to `fabric.setup_optimizers`."
                        )
                    state[key] = shard_like(value.to(new.dtype) if value.is_floating_point() else value, new)
