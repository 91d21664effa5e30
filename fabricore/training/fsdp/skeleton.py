"""Rebuilding the plain module from one that has been sharded in place."""

import copy
import itertools
from typing import Any

from torch import Tensor, nn

from fabricore._utils.text import name_error
from fabricore.collectives import Collective
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import Call
from fabricore.errors import SerializationError
from fabricore.training.dtensor import whole_copy

_GATHER = Call(
    "gather_sharded_module",
    order_hint="A sharded module is put together when it is returned, copied or pickled, so every rank must do that. "
    "To store it, use `fabric.save`.",
)


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    pairs = itertools.chain(
        module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    )
    return {_bare(name): tensor for name, tensor in pairs}


def _bare(name: str) -> str:
    """Without the wrappers of torch.compile and of torch's activation checkpointing."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def _blank(tensor: Tensor) -> Tensor:
    blank = tensor.detach().to("meta")
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


class MetaSkeleton:
    """A module's structure from before it was sharded, without its values."""

    def __init__(self, module: nn.Module) -> None:
        self._skeleton: nn.Module | None = None
        self._problem = ""
        try:
            blanks = {id(t): _blank(t) for t in _named_tensors(module).values()}
            self._skeleton = copy.deepcopy(module, blanks)
        except Exception as error:
            # Most modules are never put together again, so this is no reason to refuse them.
            self._problem = name_error(error)

    def build(self, sharded: nn.Module, collective: Collective, copies: dict[int, Any]) -> nn.Module:
        """A new, plain module with the whole values, on the CPU. Every rank calls this."""
        resolve_communicator(collective).barrier(_GATHER)
        live = _named_tensors(sharded)
        blanks = {} if self._skeleton is None else _named_tensors(self._skeleton)
        if self._skeleton is None or blanks.keys() != live.keys():
            raise SerializationError(
                f"The sharded module cannot be put together ({self._problem or 'its layers have changed'}). "
                "Use `fabric.save`, and load that into a new module."
            )
        values = {id(blank): whole_copy(live[name], copies) for name, blank in blanks.items()}
        module = copy.deepcopy(self._skeleton, values)
        modes = {_bare(name): layer.training for name, layer in sharded.named_modules()}
        for name, layer in module.named_modules():
            layer.training = modes.get(_bare(name), layer.training)
        return module
