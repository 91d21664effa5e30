"""The base class of strategies."""

import contextlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabricore._utils import torch_compat
from fabricore._utils.tree import Stateful
from fabricore.checkpoint import io as checkpoint
from fabricore.checkpoint.state import Filter
from fabricore.checkpoint.storage import StrPath
from fabricore.collectives import Collective, SingleDeviceCollective
from fabricore.strategies.loading import Loading
from fabricore.training.clipping import clip_by_norm, clip_by_value
from fabricore.training.init import SkipInitialization
from fabricore.training.module import FabricModule
from fabricore.training.optimizer import note_replacements
from fabricore.training.precision import Precision
from fabricore.training.results import plain_result


class Strategy(Loading):
    """Picks devices, owns one `Collective`, wraps modules and decides how they are saved.

    As it stands it runs one process for each device and leaves modules alone.

    Args:
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
    """

    _precision: Precision | None = None
    _saves_shards = False
    # Whether results may hold anything that was set up.
    _has_set_up = False

    @property
    def precision(self) -> Precision:
        """Its `precision` is the name, such as `"bf16-mixed"`, and its `scaler` the gradient scaler or `None`."""
        if self._precision is None:
            self._precision = Precision()
        return self._precision

    def _choose_precision(self, precision: str | int | None) -> None:
        self._precision = Precision(precision, self._settings.devices[0].type)

    def teardown(self) -> None:
        self.precision.reset()
        super().teardown()

    def setup_module(self, module: nn.Module) -> nn.Module:
        """Wrap a module that is already on `root_device`. The result is what forward passes call."""
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return optimizer

    def backward(self, tensor: Tensor, module: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        """`tensor` is already scaled. `module` is a result of `setup_module`, if the user named one."""
        tensor.backward(*args, **kwargs)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales the gradients, and skips the step if they have overflowed."""
        return self.precision.step(optimizer, self.collective, *args, **kwargs)

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        """A block in which a result of `setup_module` keeps its gradients to itself, if `enabled`."""
        return contextlib.nullcontext()

    def clip_gradients(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Clip the optimizer's gradients, which are already unscaled. Exactly one of the two limits is given."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if max_norm is not None:
            return clip_by_norm(self.collective, parameters, max_norm, float(norm_type), error_if_nonfinite)
        assert clip_val is not None
        clip_by_value(parameters, clip_val)
        return None

    def save_checkpoint(self, path: StrPath, state: Mapping[str, Any], filter: Filter | None = None) -> None:
        """Every rank calls this. `state` is the user's own dict."""
        is_sharded = self._saves_shards and self._joined is not None
        checkpoint.save(self._running_or_alone(), path, state, filter, is_sharded, self.is_global_zero)

    def load_checkpoint(self, path: StrPath, state: Any = None, strict: bool = True, weights_only: bool = True) -> Any:
        """Every rank calls this with a dict or `None`. One module or optimizer is loaded without the others."""
        collective = SingleDeviceCollective() if isinstance(state, Stateful) else self._running_or_alone()
        return checkpoint.load(collective, path, state, strict, weights_only)

    def _running_or_alone(self) -> Collective:
        """The caller of `launch` may read and write checkpoints too."""
        return SingleDeviceCollective() if self._joined is None else self.collective

    def _plain_result(self, result: Any) -> Any:
        return plain_result(result, self._running_or_alone()) if self._has_set_up else result

    @contextlib.contextmanager
    def _init_context(self, for_module: bool, empty_init: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for context in self._module_contexts(empty_init) if for_module else [torch.device(self.root_device)]:
                stack.enter_context(context)
            stack.enter_context(self.precision.init_context())
            yield

    def _module_contexts(self, empty_init: bool) -> list[AbstractContextManager[Any]]:
        return [torch.device(self.root_device), *([SkipInitialization()] if empty_init else [])]

    def _prepare_module(self, module: nn.Module, move_to_device: bool) -> FabricModule:
        """All of `fabric.setup_module`. `module` may be compiled."""
        plain, self._has_set_up = torch_compat.uncompiled(module), True
        before = dict(plain.named_parameters(remove_duplicate=False))
        self.precision.convert_module(plain)
        if move_to_device:
            self._move_module(plain)
        prepared = self._wrap_module(plain, None if module is plain else module)
        note_replacements(before, prepared.module)
        return prepared

    def _move_module(self, module: nn.Module) -> None:
        module.to(self.root_device)

    def _wrap_module(self, plain: nn.Module, compiled: nn.Module | None) -> FabricModule:
        runner = self.setup_module(plain)
        return FabricModule(plain, _compiled_like(compiled, runner), self.precision)


def _compiled_like(compiled: nn.Module | None, runner: nn.Module) -> nn.Module:
    return runner if compiled is None else torch_compat.compile_like(compiled, runner)
