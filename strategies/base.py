"""The base class of strategies."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fabricore import _torch_private
from fabricore.strategies.membership import Membership
from fabricore.training.clipping import clip_by_norm, clip_by_value
from fabricore.training.module import FabricModule
from fabricore.training.optimizer import note_replacements
from fabricore.training.precision import Precision


class Strategy(Membership):
    """Picks devices, owns one `Collective`, wraps modules and decides how they are saved.

    As it stands it runs one process for each device and leaves modules alone.

    Args:
        process_group_backend: By default NCCL on CUDA and gloo elsewhere.
        timeout: Overrides that of the `Fabric`.
    """

    _precision: Precision | None = None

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
        return self.precision.step(optimizer, *args, **kwargs)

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

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        """Into how many shares loaders are cut (`num_replicas`) and which is this rank's (`rank`). `None` for whole."""
        return None if self._one_process else {"num_replicas": self.world_size, "rank": self.global_rank}

    def _prepare_module(self, module: nn.Module, move_to_device: bool) -> FabricModule:
        """All of `fabric.setup_module`. `module` may be compiled."""
        plain = _torch_private.uncompiled(module)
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
    return runner if compiled is None else _torch_private.compile_like(compiled, runner)
