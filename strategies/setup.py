"""The order in which setting up a module or an optimizer reaches a strategy's hooks."""

from torch import nn
from torch.optim import Optimizer

from fabricore._utils import torch_compat
from fabricore.strategies.base import Strategy
from fabricore.training.fsdp.whole import make_plain
from fabricore.training.module import FabricModule, runner_of
from fabricore.training.optimizer import apply_replacements, record_replacements


def prepare_module(strategy: Strategy, module: nn.Module, move_to_device: bool) -> FabricModule:
    """`module` may be compiled."""
    plain, strategy.context.has_set_up = torch_compat.uncompiled(module), True
    make_plain(plain)
    before = dict(plain.named_parameters(remove_duplicate=False))
    strategy.precision.convert_module(plain)
    if move_to_device:
        strategy.module_to_device(plain)
    prepared = strategy.build_wrapper(module)
    record_replacements(strategy.context.replaced_parameters, before, prepared.module)
    is_torchs_ddp = type(runner_of(prepared)) is nn.parallel.DistributedDataParallel
    strategy.context.passes_communicate |= is_torchs_ddp or any(
        isinstance(m, nn.SyncBatchNorm) for m in plain.modules()
    )
    strategy.context.gradients.add_module(prepared.module)
    return prepared


def prepare_optimizer(strategy: Strategy, optimizer: Optimizer) -> Optimizer:
    apply_replacements(strategy.context.replaced_parameters, optimizer)
    prepared = strategy.setup_optimizer(optimizer)
    strategy.context.optimizers.add(prepared)
    return prepared
