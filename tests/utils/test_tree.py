"""The walker keeps the types of containers, and never writes to the ones that it is given."""

import collections
import dataclasses
import types
from collections.abc import MutableMapping

import pytest
import torch
from torch import nn

from fabricore._utils.tree import find_leaves, map_leaves, map_with_paths, name_path
from support import cpu_fabric


class Wrapper(MutableMapping):
    """A shallow copy of it shares `store`."""

    def __init__(self, **items):
        self.store = items

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class InNamespace(Wrapper):
    def __init__(self, **items):
        self.inner = types.SimpleNamespace(items=items)

    store = property(lambda self: self.inner.items)


class InSlot(Wrapper):
    __slots__ = ("store",)


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def batch_encoding(**items):
    from transformers import BatchEncoding

    return BatchEncoding(items)


def model_output(x, name):
    from transformers.modeling_outputs import ModelOutput

    return ModelOutput(x=x, name=name)


MAPPINGS = [
    dict,
    collections.OrderedDict,
    collections.UserDict,
    lambda **items: collections.defaultdict(list, items),
    lambda **items: collections.ChainMap({}, items),
    Wrapper,
    InNamespace,
    InSlot,
    AttributeDict,
    batch_encoding,
    model_output,
]


@pytest.mark.parametrize("make", MAPPINGS)
def test_a_mapping_keeps_its_type_and_its_original_is_untouched(make):
    x = torch.ones(2)
    original = make(x=x, name="a")
    mapped = map_leaves(original, torch.Tensor, torch.Tensor.double)
    assert type(mapped) is type(original) and mapped["name"] == "a" and mapped["x"].dtype is torch.float64
    assert original["x"] is x
    assert getattr(mapped, "x", mapped["x"]) is mapped["x"] and getattr(original, "x", x) is x
    assert map_leaves(original, torch.Tensor, lambda tensor: tensor) is original


def test_a_mapping_whose_storage_cannot_be_copied_becomes_a_dict():
    outside = {"x": torch.ones(2)}
    original = type("Outside", (Wrapper,), {"store": outside, "__init__": lambda self: None})()
    assert map_leaves(original, torch.Tensor, len) == {"x": 2}
    assert isinstance(outside["x"], torch.Tensor)


@dataclasses.dataclass(frozen=True)
class Frozen:
    items: list


Pair = collections.namedtuple("Pair", "left right")


def test_other_containers_and_their_paths():
    data = {"a": Pair(1j, Frozen([2j, "text"]))}
    assert map_leaves(data, complex, abs) == {"a": Pair(1, Frozen([2, "text"]))}
    assert data == {"a": Pair(1j, Frozen([2j, "text"]))} and find_leaves(data, complex) == [1j, 2j]
    paths = map_with_paths(data, lambda path, _: name_path(path))
    assert paths == {"a": Pair("['a'][0]", Frozen(["['a'][1].items[0]", "['a'][1].items[1]"]))}


def test_save_and_mixed_precision_leave_a_users_mapping_alone(tmp_path):
    class Model(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    fabric = cpu_fabric(1, "auto", precision="bf16-mixed")
    x, model = torch.full((1, 1), 1001.0), fabric.setup(Model(1, 1))
    batch, state = Wrapper(x=x), Wrapper(model=model)
    model(batch)
    with pytest.warns(UserWarning, match="weights_only=False"):
        fabric.save(tmp_path / "last.pt", {"nested": state})
    assert batch["x"] is x and state["model"] is model
    assert torch.equal(fabric.load(tmp_path / "last.pt", weights_only=False)["nested"]["model"]["weight"], model.weight)


def test_data_that_contains_itself_is_named(tmp_path):
    fabric, config = cpu_fabric(1, "auto"), {"x": torch.ones(1), "model": {"layers": []}}
    config["model"]["layers"].append(config["model"])
    place = r"contains itself: data\['model'\]\['layers'\]\[0\] is data\['model'\]\."
    with pytest.raises(ValueError, match=place):
        fabric.to_device(config)
    with pytest.raises(ValueError, match=rf"state\['config'\] cannot be saved.*{place}"):
        fabric.save(tmp_path / "last.pt", {"config": config})
    assert not list(tmp_path.iterdir())
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ValueError, match="nested more than"):
        fabric.to_device(deep)
    shared = [torch.ones(1)]
    assert fabric.to_device({"a": shared, "b": shared}) == {"a": shared, "b": shared}
