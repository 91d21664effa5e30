"""How the models of transformers and peft initialize their layers. Neither library is imported."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_Steps = tuple[Callable[[], object], ...]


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
