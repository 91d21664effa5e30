import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fabricore import Fabric
from fabricore.errors import DesyncError, FabricoreError
from fabricore.strategies import ModelParallelStrategy
from recipes import (
    Net,
    assert_same_bits,
    batch,
    follow_the_reference,
    make_net,
    reference,
    set_up,
    sgd,
    split_blocks,
    train,
    weights,
)
from support import cpu_fabric


def split_and_shard(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for unit in (*split_blocks(model, mesh).blocks, model):
        fully_shard(unit, mesh=mesh["data_parallel"])
    return model


def train_clip_and_return(fabric):
    follow_the_reference(fabric)
    torch.manual_seed(0)
    with fabric.init_module(empty_init=True):
        model = Net()
    model, optimizer = fabric.setup(model, sgd(model))
    assert_same_bits(weights(model), weights(make_net()))
    train(fabric, model, optimizer, range(2), max_norm=0.1)
    with torch.no_grad():
        model(batch(0)[0].to(fabric.device))
    return model


def check(fabric):
    model = fabric.launch(train_clip_and_return)
    expected = reference(2, sgd, functools.partial(nn.utils.clip_grad_norm_, max_norm=0.1))[1]
    assert type(model) is Net
    torch.testing.assert_close(weights(model), weights(expected))


@pytest.mark.parametrize(
    ("parallelize", "data", "tensor"), [(split_blocks, 1, 2), (split_blocks, 2, 2), (split_and_shard, 2, 2)]
)
def test_follows_the_single_process_loss_curve(parallelize, data, tensor):
    check(cpu_fabric(data * tensor, ModelParallelStrategy(parallelize, data, tensor)))


@pytest.mark.gpu
def test_follows_the_single_process_loss_curve_on_gpus():
    check(Fabric(accelerator="cuda", devices=2, strategy=ModelParallelStrategy(split_and_shard)))


@pytest.mark.distributed(world_size=2, strategy=ModelParallelStrategy(split_blocks), precision="16-mixed")
def test_gradient_scaling_with_sharded_and_whole_parameters(fabric):
    model, optimizer = set_up(fabric, sgd)
    fabric.strategy.precision.scaler = torch.amp.GradScaler("cpu", 1024.0)
    fabric.backward(model(batch(0)[0]).mean())
    if fabric.global_rank == 1:
        model.blocks[0].up.weight.grad.to_local().fill_(float("inf"))
    optimizer.step()
    assert_same_bits(weights(model), weights(make_net()))
    assert train(fabric, model, optimizer, range(3)) == pytest.approx(reference(3, sgd)[0], rel=0.02)


class Noisy(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


@pytest.mark.distributed(world_size=4, strategy=ModelParallelStrategy(split_blocks, tensor_parallel_size=2))
def test_ranks_that_split_a_model_share_their_batches(fabric):
    assert fabric.strategy.device_mesh.mesh.tolist() == [[0, 1], [2, 3]]
    fabric.seed_everything(fabric.global_rank)
    samples = []
    for step in fabric.setup_dataloaders(DataLoader(Noisy(), 2, shuffle=True)):
        by_rank = fabric.all_gather_object(step.tolist())
        assert by_rank[0] == by_rank[1] != by_rank[2] == by_rank[3]
        samples += fabric.gather_for_metrics(step.long()).tolist()
    assert sorted(samples) == list(range(7))


@pytest.mark.parametrize("skipped", ["forward", "backward"])
def test_uneven_steps_are_named(skipped):
    def uneven(fabric):
        model = fabric.setup(make_net())
        if fabric.is_global_zero or skipped == "backward":
            loss = model(batch(0)[0]).sum()
        if fabric.is_global_zero:
            fabric.backward(loss)
        fabric.barrier()

    with pytest.raises(DesyncError, match=f"(?s){skipped}.*uneven data"):
        cpu_fabric(2, ModelParallelStrategy(split_blocks), timeout=30).launch(uneven)


@pytest.mark.distributed(world_size=1, strategy=ModelParallelStrategy(lambda model, mesh: model))
def test_weights_that_nothing_initializes_are_reported(fabric):
    with fabric.init_module(empty_init=True):
        model = nn.ParameterList([torch.ones(2)])
    with pytest.raises(FabricoreError, match="0 of ParameterList never got values"):
        copy.deepcopy(fabric.setup(model))


def test_bad_arguments_name_the_fix():
    with pytest.raises(ValueError, match="must be the world size, which is 4"):
        cpu_fabric(4, ModelParallelStrategy(split_blocks, 3, 2))
    with pytest.raises(ValueError, match="tensor_parallel_size"):
        ModelParallelStrategy(split_blocks, 1, 0)
    with pytest.raises(TypeError, match="must return the module"):
        cpu_fabric(1, ModelParallelStrategy(lambda model, mesh: None)).launch(lambda fabric: fabric.setup(Net()))
