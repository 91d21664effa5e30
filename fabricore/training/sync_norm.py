"""`SyncBatchNorm` on CPU ranks. torch's own has kernels only for accelerators."""

import functools
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fabricore._utils import torch_compat
from fabricore.collectives.groups import Group, resolve_communicator
from fabricore.ops.differentiable import differentiable_all_reduce


class _OnCpu(nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and dist.is_initialized()):
            return super().forward(input)
        return self._forward_together(input)

    @torch_compat.no_compile
    def _forward_together(self, input: Tensor) -> Tensor:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        # As in torch, statistics are not kept in half precision.
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        others, count = [0, *range(2, input.dim())], input.numel() // input.size(1)
        variance, mean = torch.var_mean(values, others, correction=0) if count else (values.sum(others),) * 2
        # One exchange, of moments in float64, where their difference loses nothing that float32 would show.
        variance, mean = variance.double(), mean.double()
        moments = count * torch.stack([mean, variance + mean.square(), torch.ones_like(mean)])
        sums, squares, counts = differentiable_all_reduce(moments, self.process_group)
        if (total := int(counts[0].detach())) == 1:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.shape}")
        mean = sums / max(total, 1)
        variance = (squares / max(total, 1) - mean.square()).clamp_min(0)
        if self.track_running_stats and total:
            self._update_statistics(mean.detach(), variance.detach() * total / (total - 1))
        shape = (-1, *[1] * (input.dim() - 2))
        output = (values - mean.to(values).view(shape)) * (variance + self.eps).rsqrt().to(values).view(shape)
        output = output if self.weight is None else output * self.weight.view(shape)
        shifted: Tensor = output if self.bias is None else output + self.bias.view(shape)
        return shifted.to(input.dtype)

    def _update_statistics(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None and self.running_mean is not None and self.running_var is not None
        self.num_batches_tracked += 1
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean), weight)
        self.running_var.lerp_(variance.to(self.running_var), weight)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is of the user's class again, and needs no fabricore."""
        original = next(cls for cls in type(self).__mro__ if not issubclass(cls, _OnCpu))
        return object.__new__, (original,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _class_for(original: type) -> type:
    """A subclass stays in front, so that its `super().forward` comes here."""
    return type(original.__name__, (_OnCpu,) if original is nn.SyncBatchNorm else (original, _OnCpu), {})


def enable_on_cpu(module: nn.Module) -> None:
    for layer in module.modules():
        kind: type = type(layer)
        is_torchs = issubclass(kind, nn.SyncBatchNorm) and not issubclass(kind, _OnCpu)
        if is_torchs and resolve_communicator(cast(Group, layer.process_group)).size > 1:
            layer.__class__ = _class_for(kind)
