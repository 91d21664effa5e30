"""Under `empty_init=True`, nothing that was never filled reaches a forward pass or a save."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fabricore.errors import FabricoreError
from fabricore.strategies import ModelParallelStrategy
from recipes import Plain, assert_same_bits, make_net, weights
from support import cpu_fabric

X = torch.tensor([[1.0, 2.0]])


def changed(change):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        with torch.no_grad():
            change(model)
        return model

    return make


LOST = {
    "0.mask": changed(lambda model: model[0].register_buffer("mask", torch.ones(2))),
    "0.order": changed(lambda model: model[0].register_buffer("order", torch.tensor([1, 0]))),
    "0.flag": changed(lambda model: model[0].register_buffer("flag", torch.tensor(True))),
    "1.weight": changed(lambda model: nn.init.zeros_(model[1].weight)),
    "0.weight": changed(lambda model: nn.init.trunc_normal_(model[0].weight, std=0.02)),
    "0.bias": changed(lambda model: model[0].bias.data.mul_(2)),
    "1.bias": changed(lambda model: setattr(model[1], "bias", nn.Parameter(torch.ones(1)))),
}


def build(fabric, make):
    torch.manual_seed(0)
    with fabric.init_module(empty_init=True):
        model = make()
    return fabric.setup(model)


@pytest.mark.parametrize("strategy", ["fsdp", ModelParallelStrategy(lambda model, mesh: model)], ids=["fsdp", "tp"])
def test_what_setup_cannot_fill_must_be_loaded(strategy, tmp_path):
    def job(fabric):
        for name, make in LOST.items():
            model, whole = build(fabric, make), build(Plain(), make)
            for use in (
                lambda: model(X),  # noqa: B023
                lambda: model[int(name[0])](X),  # noqa: B023
                lambda: fabric.save(tmp_path / "last", {"model": model}),  # noqa: B023
                lambda: fabric.save_raw(tmp_path / "last.pt", model),  # noqa: B023
            ):
                with pytest.raises(FabricoreError, match=f"{name} of Sequential never got values"):
                    use()
            fabric.save_raw(tmp_path / "whole.safetensors", whole)
            fabric.load_raw(tmp_path / "whole.safetensors", model)
            assert_close(model(X), whole(X))
        assert not list(tmp_path.glob("last*"))
        model = build(fabric, LOST["1.weight"])
        nn.init.zeros_(model[1].weight)
        assert_close(model(X), build(Plain(), LOST["1.weight"])(X))

    cpu_fabric(2, strategy).launch(job)


@pytest.mark.distributed(world_size=2, strategy="fsdp")
def test_usual_models_need_no_load(fabric):
    def tied():
        model = nn.Sequential(nn.Embedding(3, 2, padding_idx=0), nn.LayerNorm(2), nn.Linear(2, 3))
        model[0].weight = model[2].weight
        return model

    model = build(fabric, tied)
    assert_same_bits(weights(model), weights(build(Plain(), tied)))
    assert model(torch.tensor([1])).isfinite().all()
    for make in (
        lambda: nn.GRU(2, 2),
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1, 4), 2, None, False),
    ):
        assert build(fabric, make)(X)[0].isfinite().all()
    assert build(fabric, lambda: nn.Transformer(2, 2, 1, 1, 4, batch_first=True))(X, X).isfinite().all()


@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (2, "ddp")])
def test_skipped_initialization_must_be_loaded_too(devices, strategy):
    def job(fabric):
        model = build(fabric, make_net)
        model.blocks.load_state_dict(make_net().blocks.state_dict())
        with pytest.raises(FabricoreError, match=r"head\.weight, head\.bias of Net never got values"):
            model(torch.ones(6))
        model.load_state_dict(make_net().state_dict())
        assert model(torch.ones(6)) == make_net()(torch.ones(6)) and not model.module._forward_pre_hooks

    cpu_fabric(devices, strategy).launch(job)
