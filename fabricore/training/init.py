"""Making modules without paying for their initial values, and giving them those later."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fabricore._utils.tree import map_leaves
from fabricore.collectives import Collective
from fabricore.training.dtensor import Sharded, gather_whole, is_sharded, shard_like


class SkipInitialization(TorchFunctionMode):
    """Leaves out the random fills of `torch.nn.init`. Constant ones are cheap, and buffers rely on them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def copy_from_first_rank(module: nn.Module, collective: Collective) -> None:
    """Ranks may have been seeded differently, and must hold one and the same model."""
    for tensor in (*module.parameters(), *module.buffers()):
        if not tensor.is_meta and not is_sharded(tensor):
            collective.broadcast(tensor.detach())


def _meta_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in _own_tensors(module).items() if tensor.is_meta}


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    }


def _initializer(module: nn.Module) -> Callable[[], object] | None:
    # torch's attention layer has it under the second name.
    methods = (getattr(module, name, None) for name in ("reset_parameters", "_reset_parameters"))
    return next(filter(callable, methods), None)


def without_initializer(module: nn.Module) -> list[str]:
    """The types of the layers that `materialize` cannot give values."""
    return sorted({type(m).__name__ for m in module.modules() if _meta_tensors(m) and _initializer(m) is None})


def materialize(module: nn.Module, collective: Collective, device: torch.device, home: torch.device) -> None:
    """Give the tensors that are on the meta device their values, one layer at a time, and keep this rank's part.

    Layers come in the order in which constructors finish, so a seed usually gives the weights that it gives without
    sharding. They are computed on `device`, and sharded parameters stay on `home`.
    """
    layers = [(layer, names) for layer in children_first(module) if (names := _meta_tensors(layer).keys())]
    for layer, names in layers:
        own = _own_tensors(layer)
        # The layer's own code works on whole tensors. Of those that have values already it only gets stand-ins.
        for name, tensor in own.items():
            filling = math.nan if tensor.is_floating_point() else 0
            whole = torch.full(tensor.shape, filling, dtype=tensor.dtype, device=device)
            setattr(
                layer, name, nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else whole
            )
        if (initialize := _initializer(layer)) is not None:
            with torch.no_grad(), _AsIfWhole(collective):
                initialize()
        for name, tensor in own.items():
            # A tied weight has been filled for its first owner.
            if name in names and tensor.is_meta:
                whole = collective.broadcast(getattr(layer, name).detach().to(device, tensor.dtype))
                value = shard_like(whole, tensor, home) if is_sharded(tensor) else whole
                value = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
                vars(value).update(vars(tensor))
                # In place, since ties and FSDP hold on to the object.
                torch.utils.swap_tensors(tensor, value)
            setattr(layer, name, tensor)


def children_first(module: nn.Module) -> list[nn.Module]:
    """Every layer once, each after those inside it."""
    inner = [layer for child in module.children() for layer in children_first(child)]
    return list(dict.fromkeys([*inner, module]))


class _AsIfWhole(TorchFunctionMode):
    """For a layer that also initializes its children. Filled shard by shard, all shards would get the same numbers."""

    def __init__(self, collective: Collective) -> None:
        super().__init__()
        self._collective = collective

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.startswith(("_", "requires_grad")))
        if not is_in_place or not is_sharded(target):
            return func(*args, **kwargs)
        args, kwargs = map_leaves((args, kwargs), Sharded, gather_whole)
        func(*args, **kwargs)
        whole = self._collective.broadcast(args[0] if args else kwargs["tensor"])
        return target.copy_(shard_like(whole, target))
