"""The tensors of a deep copy of a sharded module. They are whole, and can be computed with the original's shards.

An averaged model or a target network is such a copy, and is updated from the original's parameters. torch refuses to
mix plain tensors and DTensors, so these gather the DTensors of each operation first.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fabricore._utils import torch_compat
from fabricore._utils.tree import find_leaves, map_leaves
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import Call
from fabricore.training.dtensor import Sharded, gather_whole, is_sharded

_EVERY_RANK = "Updating a copy from a sharded model gathers the model's parameters, so every rank must do that."


class WholeTensor(Tensor):
    """Results stay of this class only while no other tensor takes part, so a forward pass gives plain tensors."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch_compat.without_torch_function():
            return _call(func, args, kwargs or {})

    def _as_plain(self) -> Tensor:
        with torch_compat.without_torch_function():
            plain = self.detach()
        return nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = copy.deepcopy(self._as_plain(), memo)
        twin.__class__ = type(self)
        return twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._as_plain())


class WholeParameter(WholeTensor, nn.Parameter):
    """A parameter that is a `WholeTensor`."""


def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = find_leaves((args, kwargs), Tensor)
    if shards := [tensor for tensor in tensors if is_sharded(tensor)]:
        call = Call("gather_sharded_tensors", str([tuple(shard.shape) for shard in shards]), _EVERY_RANK, _EVERY_RANK)
        for group in shards[0].device_mesh.get_all_groups():
            resolve_communicator(group).barrier(call)
        device = next(tensor.device for tensor in tensors if isinstance(tensor, WholeTensor))
        args, kwargs = map_leaves((args, kwargs), Sharded, lambda shard: gather_whole(shard).to(device))
    result = func(*args, **kwargs)
    is_of_weights_only = all(isinstance(tensor, WholeTensor) or is_sharded(tensor) for tensor in tensors)
    # Reading `.grad` gives a tensor that exists already, and must keep its class.
    is_new = getattr(func, "__name__", "") != "__get__" or func == Tensor.data.__get__  # type: ignore[attr-defined]
    if is_of_weights_only and is_new and type(result) is Tensor:
        result.__class__ = WholeTensor
    return result


def accept_shards(module: nn.Module) -> nn.Module:
    """Let the module's parameters be computed with DTensors."""
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter:
            parameter.__class__ = WholeParameter
    return module


def make_plain(module: nn.Module) -> None:
    """Undo `accept_shards`, for a copy that is set up itself."""
    for parameter in module.parameters():
        if type(parameter) is WholeParameter:
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]
