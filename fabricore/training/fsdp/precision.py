"""Mixed precision under FSDP.

Autocast alone would cast each gathered weight and save the copy for the backward pass, so every rank would hold the
whole model in the small dtype. With torch's policy FSDP gathers in that dtype, and frees what it gathered as usual.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fabricore._utils import torch_compat


def gather_in(dtype: torch.dtype, root: nn.Module, device_type: str) -> None:
    """Give the units that have no policy of the user's one that gathers in `dtype` and reduces in float32."""
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

    if any(parameter.is_complex() or parameter.dtype is torch.float64 for parameter in root.parameters()):
        # Autocast leaves these alone, and the policy would not.
        return
    # Autocast goes on casting the inputs of each operation, so those that need float32 still get it.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    seen: set[nn.Module] = set()

    def visit(layer: nn.Module, has_our_policy: bool) -> None:
        seen.add(layer)
        if isinstance(layer, FSDPModule):
            has_our_policy = torch_compat.default_mixed_precision(layer, policy)
        if has_our_policy and any(p.is_floating_point() and p.dtype is not dtype for p in layer.parameters(False)):
            _StoredDtypes(layer, device_type)
        for child in layer.children():
            if child not in seen:
                visit(child, has_our_policy)

    visit(root, False)


class _StoredDtypes:
    """Hooks that cast a layer's gathered parameters back to their stored dtype where autocast would not cast them.

    That is so in normalisation layers, whose kernels refuse half-precision weights beside float32 inputs or statistics,
    and wherever the model turns autocast off. The former are known by having only vectors, so the copies are small.
    """

    def __init__(self, layer: nn.Module, device_type: str) -> None:
        parameters = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        self._dtypes = {name: parameter.dtype for name, parameter in parameters.items()}
        self._has_only_vectors = all(parameter.dim() <= 1 for parameter in parameters.values())
        self._device_type = device_type
        self._gathered: dict[str, Tensor] = {}
        # If the layer is a unit itself, these two must run between FSDP's own hooks.
        layer.register_forward_pre_hook(self._cast)
        layer.register_forward_hook(self._restore, prepend=True, always_call=True)

    def _cast(self, layer: nn.Module, args: Any) -> None:
        if self._has_only_vectors or not torch.is_autocast_enabled(self._device_type):
            parameters = torch_compat.own_parameters(layer)
            for name, dtype in self._dtypes.items():
                if parameters.get(name) is not None and parameters[name].dtype != dtype:
                    self._gathered[name], parameters[name] = parameters[name], parameters[name].to(dtype)

    def _restore(self, layer: nn.Module, args: Any, output: Any) -> None:
        if self._gathered:
            torch_compat.own_parameters(layer).update(self._gathered)
            self._gathered.clear()
