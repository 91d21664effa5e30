"""Choosing the layers that are sharded as units, or whose activations are recomputed."""

import collections
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from fabricore.training.init import children_first

Policy = type[nn.Module] | Collection[type[nn.Module]] | Callable[..., bool]

_SMALLEST_DEFAULT_UNIT = 2**20


def check_policy(name: str, policy: Any) -> None:
    classes = policy if isinstance(policy, set | frozenset | list | tuple) else [policy]
    are_classes = all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in classes)
    if not (policy is None or are_classes or (callable(policy) and not isinstance(policy, type | nn.Module))):
        raise TypeError(
            f"{name} must be a set of module classes, such as {{Block}}, or a function that says of a module whether "
            f"it is one, not {policy!r}."
        )


def select(root: nn.Module, policy: Policy | None) -> list[nn.Module]:
    """The chosen layers below `root`, inner ones first. By default, the large items of lists and sequences."""
    sequences = (m for m in root.modules() if isinstance(m, nn.ModuleList | nn.ModuleDict | nn.Sequential))
    listed = {item for sequence in sequences for item in sequence.children()}
    chosen, taken = [], set[nn.Parameter]()
    for layer in children_first(root)[:-1]:
        if type(layer).forward is nn.Module.forward:
            # Containers are never called.
            continue
        size = sum(parameter.numel() for parameter in layer.parameters() if parameter not in taken)
        if layer in listed and size >= _SMALLEST_DEFAULT_UNIT if policy is None else _matches(policy, layer, size):
            chosen.append(layer)
            taken.update(layer.parameters())
    return chosen


def _matches(policy: Policy, layer: nn.Module, size: int) -> bool:
    if isinstance(policy, type | Collection):
        return isinstance(layer, policy if isinstance(policy, type) else tuple(policy))
    if "recurse" in inspect.signature(policy).parameters:
        # The policies of torch.distributed.fsdp.wrap.
        return policy(module=layer, recurse=False, nonwrapped_numel=size)
    return policy(layer)


def can_stand_alone(root: nn.Module, layers: list[nn.Module]) -> list[nn.Module]:
    """Those whose parameters nothing else uses. The others are left to the unit around them."""

    def uses(module: nn.Module) -> collections.Counter[nn.Parameter]:
        return collections.Counter(p for layer in module.modules() for p in layer.parameters(recurse=False))

    everywhere = uses(root)
    # torch's attention layer reads the weights of its output layer without calling it.
    borrowed = {layer.out_proj for layer in root.modules() if isinstance(layer, nn.MultiheadAttention)}
    return [m for m in layers if m not in borrowed and all(everywhere[p] == n for p, n in uses(m).items())]


def recompute_activations(layer: nn.Module) -> None:
    """In place, so that no name changes."""
    layer.forward = functools.partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
