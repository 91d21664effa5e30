"""Matching the names in a Hugging Face checkpoint to those of a module, as `from_pretrained` does."""

import copy
import functools
import importlib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fabricore.training.hugging_face import is_pretrained_model, without_fsdp_classes

# What peft puts into the names of the layers that it wraps.
_PEFT_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
# Buffers that older versions of transformers saved, and that models now compute.
_OBSOLETE = r"rotary_emb\.inv_freq$|position_ids$|\.(attn|attention)\.(masked_)?bias$"


@dataclass
class Matches:
    """How the stored tensors fill a module's `state_dict`."""

    # By name in the module, the name in the files.
    stored_names: dict[str, str] = field(default_factory=dict)
    # Names in the module, each list with a function that makes their values from stored tensors.
    conversions: list[tuple[list[str], Callable[[], dict[str, Tensor]]]] = field(default_factory=list)
    # Names in the module that the files need not have.
    optional: set[str] = field(default_factory=set)
    unexpected: list[str] = field(default_factory=list)


def match_names(
    module: nn.Module, names: Collection[str], stored: Collection[str], read: Callable[[str], Tensor]
) -> Matches:
    """`names` are those of the module's `state_dict`, and `read` gives the tensor for one of `stored`."""
    known = set(names)
    exact = Matches({name: name for name in stored if name in known}, unexpected=[n for n in stored if n not in known])
    found = _pretrained_model_in(module)
    if found is None or (found[0] and not exact.unexpected):
        return exact
    prefix, model = found
    # By name in the model without adapters, the names in the module.
    targets: dict[str, list[str]] = {}
    for name in names:
        targets.setdefault(_PEFT_WRAPPER.sub("", name.removeprefix(prefix)), []).append(name)
    matches = Matches(optional=_optional_names(module, model, targets))
    rename, converters = _renamer(model, targets), {}
    ignored = "|".join([_OBSOLETE, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())])
    # Numbered experts are stacked in this order.
    for key in sorted(stored, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(12), key)):
        target, pattern, converter = rename(key)
        if target not in targets:
            matches.unexpected += [] if re.search(ignored, key) else [key]
        elif converter is None:
            matches.stored_names |= dict.fromkeys(targets[target], key)
        else:
            if target not in converters:
                converters[target] = copy.deepcopy(converter)
            converters[target].add_tensor(target, key, pattern, functools.partial(read, key))
    for target, converter in converters.items():
        first, *_ = patterns = converter.target_patterns
        made = [name for pattern in patterns for name in targets.get(target.replace(first, pattern), ())]
        matches.conversions.append((made, functools.partial(_convert, converter, target, model, targets)))
    return matches


def _convert(converter: Any, target: str, model: Any, targets: dict[str, list[str]]) -> dict[str, Tensor]:
    made = converter.convert(target, model=model, config=model.config)
    return {
        name: value[0] if isinstance(value, list) else value for key, value in made.items() for name in targets[key]
    }


def _pretrained_model_in(module: nn.Module) -> tuple[str, Any] | None:
    """The model that `module` is, or that it wraps with adapters, and the prefix of its names."""
    if is_pretrained_model(module):
        return "", module
    if not hasattr(module, "peft_config"):
        return None
    return next(((f"{name}.", inner) for name, inner in module.named_modules() if is_pretrained_model(inner)), None)


def _optional_names(module: nn.Module, model: Any, targets: dict[str, list[str]]) -> set[str]:
    """Adapters, and what the model itself says may be missing."""
    patterns = [*(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())]
    patterns += [rf"(^|\.){re.escape(adapter)}(\.|$)" for adapter in getattr(module, "peft_config", ())]
    return {name for key, names in targets.items() if any(re.search(p, key) for p in patterns) for name in names}


def _renamer(model: Any, targets: Collection[str]) -> Callable[[str], tuple[str, str | None, Any]]:
    """A function from a stored name to the model's, and to the pattern and converter that apply to it, if any."""
    try:
        loading: Any = importlib.import_module("transformers.core_model_loading")
        with without_fsdp_classes(model):
            mapping = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    except ModuleNotFoundError:
        # Before version 5, transformers stores tensors as the model has them.
        loading, mapping = None, []
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    base = f"{model.base_model_prefix}."

    def rename(key: str) -> tuple[str, str | None, Any]:
        renamed, pattern = loading.rename_source_key(key, renamings, converters) if mapping else (key, None)
        for name, its_pattern in ((renamed, pattern), (key, None)):
            # A checkpoint may be that of the base model, or of one with a head.
            for candidate in (name, name.removeprefix(base), base + name):
                if candidate in targets:
                    return candidate, its_pattern, by_pattern.get(its_pattern)
        return key, None, None

    return rename


def tied_copies(module: nn.Module) -> Collection[str]:
    """The names under which `from_pretrained` does not look for a tied tensor."""
    return getattr(module, "all_tied_weights_keys", None) or () if is_pretrained_model(module) else ()
