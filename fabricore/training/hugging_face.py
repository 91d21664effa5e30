"""How the models of transformers and peft initialize and export themselves. Neither library is imported."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from fabricore._utils.tree import find_leaves, map_leaves
from fabricore.collectives.groups import resolve_communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call
from fabricore.training.dtensor import Sharded, gather_whole, is_fsdp_unit, is_sharded, whole_copy
from fabricore.training.unfilled import require_filled

_Steps = tuple[Callable[[], object], ...]
_EVERY_RANK = "`save_pretrained` gathers a sharded model, so every rank must call it."
_SAVE_PRETRAINED = Call("save_pretrained", "", _EVERY_RANK, _EVERY_RANK)


def is_pretrained_model(module: nn.Module) -> bool:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return kind is not None and isinstance(module, kind)


def model_initializers(root: nn.Module) -> dict[nn.Module, Callable[[], object]]:
    """By layer, the call that initializes it. These models keep that code in one method, and not in their layers.

    A call runs that method for the layer and then for each layer around it, as the model does. GPT-2, for example,
    scales an output projection in the code for its attention block.
    """
    configs: dict[str, Any] = next((vars(m)["peft_config"] for m in root.modules() if "peft_config" in vars(m)), {})

    def visit(layer: nn.Module, owner: Any, steps: _Steps) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
        owner = layer if is_pretrained_model(layer) else owner
        if configs and hasattr(type(layer), "reset_lora_parameters"):
            # Adapters are added to a finished model, so their code comes last.
            steps = (*steps, functools.partial(_reset_lora, layer, configs))
        elif owner is not None:
            steps = (functools.partial(owner._init_weights, layer), *steps)
        if steps:
            yield layer, lambda: [step() for step in steps]
        for child in layer.children():
            yield from visit(child, owner, steps)

    return dict(visit(root, None, ()))


def _reset_lora(layer: Any, configs: dict[str, Any]) -> None:
    """An adapter must start as no change, which the defaults of its linear layers would not give."""
    for adapter in layer.r:
        layer.reset_lora_parameters(adapter, configs[adapter].init_lora_weights)


@contextlib.contextmanager
def without_fsdp_classes(model: nn.Module) -> Iterator[None]:
    """transformers looks a model up by its class, which `fully_shard` has replaced by a subclass."""
    sharded = {m: type(m) for m in model.modules() if is_fsdp_unit(m)}
    for layer, kind in sharded.items():
        layer.__class__ = kind.__bases__[-1]
    try:
        yield
    finally:
        for layer, kind in sharded.items():
            layer.__class__ = kind


def save_pretrained(model: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a sharded model's own `method` on rank 0, while the model there holds its whole weights in host memory."""
    given = kwargs.get("state_dict")
    if given is not None and not find_leaves(given, Sharded):
        return method(*args, **kwargs)
    communicator, wholes = resolve_communicator(None), dict[int, Any]()
    communicator.barrier(_SAVE_PRETRAINED)
    require_filled(model)
    is_writer = communicator.group_rank == 0

    def whole(tensor: Tensor) -> Tensor | None:
        if is_writer:
            return whole_copy(tensor, wholes)
        if id(tensor) not in wholes:
            # It takes part once for a tied tensor, as the writer does, and keeps nothing.
            gather_whole(tensor)
            wholes[id(tensor)] = None
        return None

    for layer in filter(is_fsdp_unit, model.modules()):
        layer.reshard()  # type: ignore[operator]
    places = [
        (layer, name, tensor)
        for layer in model.modules()
        for named in (layer.named_parameters, layer.named_buffers)
        for name, tensor in named(recurse=False, remove_duplicate=False)
        if is_sharded(tensor) and given is None
    ]
    gathered = [whole(tensor) for _, _, tensor in places]
    if given is not None:
        kwargs["state_dict"] = map_leaves(given, Sharded, whole)

    def write() -> Any:
        try:
            for (layer, name, _), tensor in zip(places, gathered, strict=True):
                setattr(layer, name, tensor)
            with without_fsdp_classes(model):
                return method(*args, **kwargs)
        finally:
            for layer, name, shard in places:
                setattr(layer, name, shard)

    return run_or_raise_on_all(communicator, _SAVE_PRETRAINED, write if is_writer else lambda: None)
