import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fabricore.errors import FabricoreError
from fabricore.spatial import SpatialTensor
from fabricore.strategies import SpatialStrategy
from strips import ResNet, UNet, draw, saved_bytes
from support import cpu_fabric

group_norm = partial(nn.GroupNorm, 2)
NETWORKS = {
    "unet": UNet,
    "unet, reflect, instance norm": partial(UNet, norm=partial(nn.InstanceNorm2d, affine=True), mode="reflect"),
    "unet, circular, checkpointed": partial(UNet, mode="circular", reentrant=False),
    "unet, replicate, reentrant": partial(UNet, norm=group_norm, mode="replicate", reentrant=True),
    "resnet": ResNet,
}


def build(make, seed=0):
    torch.manual_seed(seed)
    model = make().double()
    return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def loss_of(model, step, place=lambda tensor: tensor, rows=slice(None)):
    size = (37, 33) if hasattr(model, "stem") else (13, 14)
    image = draw(4, 3, *size, seed=step)[rows]
    prediction = model(place(image))
    if prediction.ndim == 2:
        return F.cross_entropy(prediction, (torch.arange(4) % 3)[rows].to(prediction.device))
    return F.cross_entropy(prediction, place(image.argmax(1))) + F.mse_loss(prediction, place(image.flip(1)))


def train_alone(make, steps=4, max_norm=None):
    model, optimizer = build(make)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(loss := loss_of(model, step))
        loss.backward()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return model, torch.stack(losses).detach()


def check_training(fabric, make):
    reference, expected = train_alone(make)
    model, optimizer = fabric.setup(*build(make, seed=fabric.global_rank))
    for step, wanted in enumerate(expected):
        optimizer.zero_grad()
        loss = loss_of(model, step, fabric.strategy.shard)
        fabric.backward(loss)
        optimizer.step()
        assert_close(loss.detach().cpu(), wanted)
    assert_close(model.state_dict(), reference.state_dict(), check_device=False)
    with torch.inference_mode():
        assert_close(loss_of(model.eval(), 9, fabric.strategy.shard).cpu(), loss_of(reference.eval(), 9))


@pytest.mark.distributed(world_size=[2, 4], strategy="spatial")
@pytest.mark.slow_unless("world_size=2")
def test_networks_follow_the_single_process(fabric):
    for make in NETWORKS.values():
        check_training(fabric, make)


@pytest.mark.distributed(world_size=3, strategy=SpatialStrategy(dim=-2))
@pytest.mark.slow_unless("shm")
def test_cutting_rows(fabric, transport):
    assert fabric.strategy.shard(torch.ones(1, 1, 6, 2)).to_local().shape == (1, 1, 2, 2)
    check_training(fabric, UNet)
    check_training(fabric, ResNet)


@pytest.mark.gpu
@pytest.mark.distributed(world_size=2, strategy="spatial", accelerator="cuda")
def test_on_gpus(fabric):
    for make in NETWORKS.values():
        check_training(fabric, make)


@pytest.mark.distributed(world_size=4, strategy=SpatialStrategy(data_parallel_size=2))
def test_with_data_parallelism_accumulation_and_clipping(fabric):
    make, replica = partial(UNet, norm=group_norm), fabric.global_rank // 2
    assert fabric.strategy.distributed_sampler_kwargs == {"num_replicas": 2, "rank": replica}
    assert fabric.strategy.spatial_group.ranks == (2 * replica, 2 * replica + 1)
    reference, expected = train_alone(make, max_norm=0.5)
    model, optimizer = fabric.setup(*build(make, seed=fabric.global_rank))
    for step, wanted in enumerate(expected):
        optimizer.zero_grad()
        total = 0
        for row in (replica, replica + 2):
            with fabric.no_backward_sync(model, enabled=row < 2):
                loss = loss_of(model, step, fabric.strategy.shard, slice(row, row + 1)) / 2
                fabric.backward(loss)
            total += loss.detach()
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        assert_close(fabric.all_reduce(total), wanted)
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.distributed(world_size=3, strategy="spatial")
def test_ranks_stay_equal_when_the_head_is_random(fabric):
    model, optimizer = fabric.setup(*build(partial(ResNet, dropout=0.5)))
    for step in range(3):
        torch.rand(fabric.global_rank + 1), random.seed(fabric.global_rank)
        fabric.backward(loss_of(model, step, fabric.strategy.shard))
        optimizer.step()
    assert_close(fabric.broadcast(model.state_dict()), model.state_dict(), rtol=0, atol=0)
    assert len(set(fabric.all_gather_object(random.random()))) == 1
    if fabric.is_global_zero:
        assert model.eval()(draw(1, 3, 32, 32)).shape == (1, 3)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true", "64-true"])
def test_precision(precision):
    def first_step(fabric):
        torch.manual_seed(0)
        model = UNet()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
        place = getattr(fabric.strategy, "shard", lambda tensor: tensor)
        image = draw(2, 3, 16, 16, dtype=torch.float32)
        prediction = model(place(image))
        assert prediction.dtype is torch.float32
        fabric.backward(loss := F.mse_loss(prediction, place(image)))
        fabric.clip_gradients(model, optimizer, clip_val=9.0)
        optimizer.step()
        return loss.detach(), model.out.weight.grad

    expected = cpu_fabric(1, "single_device", precision=precision).launch(first_step)
    assert_close(cpu_fabric(2, "spatial", precision=precision).launch(first_step), expected, rtol=0.05, atol=0.01)


@pytest.mark.distributed(world_size=2, strategy="spatial")
def test_shard_takes_containers(fabric):
    batch = fabric.strategy.shard({"image": torch.ones(1, 3, 4, 6), "mask": [torch.ones(1, 4, 6)], "name": "a"})
    assert isinstance(batch["image"], SpatialTensor) and batch["mask"][0].to_local().shape == (1, 4, 3)
    assert fabric.strategy.shard(torch.ones(4, 6), dim=0).to_local().shape == (2, 6)
    with pytest.raises(TypeError, match="needs a tensor"):
        fabric.strategy.shard("image.png")


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(1, 2, 4) + index


@pytest.mark.distributed(world_size=4, strategy=SpatialStrategy(data_parallel_size=2))
def test_a_loader_gives_each_group_its_own_images(fabric):
    torch.manual_seed(fabric.global_rank)
    loader = fabric.setup_dataloaders(DataLoader(Noisy(), batch_size=2, shuffle=True))
    seen = [fabric.gather_for_metrics(fabric.strategy.shard(batch).amin((1, 2, 3)).floor()) for batch in loader]
    assert sorted(torch.cat(seen).tolist()) == list(range(8))


def test_checkpoints_and_results_are_those_of_the_plain_model(tmp_path):
    def train(fabric, steps, resume):
        model, optimizer = fabric.setup(*build(UNet, seed=resume))
        state = {"model": model, "optimizer": optimizer}
        if resume:
            fabric.load(tmp_path / "last.pt", state)
        for step in steps:
            optimizer.zero_grad()
            fabric.backward(loss_of(model, step, fabric.strategy.shard))
            optimizer.step()
        fabric.save(tmp_path / "last.pt", state)
        return model

    cpu_fabric(2, "spatial").launch(train, [0, 1], resume=False)
    returned = cpu_fabric(3, "spatial").launch(train, [2, 3], resume=True)
    plain = UNet().double()
    plain.load_state_dict(torch.load(tmp_path / "last.pt")["model"])
    assert type(returned) is UNet
    assert_close([plain.state_dict(), returned.state_dict()], [train_alone(UNet)[0].state_dict()] * 2)


@pytest.mark.distributed(world_size=2, strategy="spatial")
def test_a_rank_saves_only_its_share_of_the_activations(fabric):
    model, image = fabric.setup(UNet()), torch.ones(1, 3, 32, 128)
    strips = fabric.strategy.shard(image)
    ours, alone = (saved_bytes(model, lambda x=x: model(x).sum())[1] for x in (strips, image))
    assert ours < 0.6 * alone


@pytest.mark.distributed(world_size=2, strategy="spatial")
def test_a_compiled_module_runs_uncompiled(fabric):
    layer, image = nn.Conv2d(3, 2, 3).double(), draw(1, 3, 4, 9)
    with pytest.warns(UserWarning, match="uncompiled"):
        model = fabric.setup(torch.compile(layer, backend="eager"))
    assert_close(model(fabric.strategy.shard(image)).full_tensor(), layer(image))


def test_bad_settings():
    with pytest.raises(ValueError, match="does not divide the 3 ranks"):
        cpu_fabric(3, SpatialStrategy(data_parallel_size=2))
    with pytest.raises(ValueError, match="at least 1"):
        SpatialStrategy(data_parallel_size=0)
    with pytest.raises(TypeError, match="dim must be a whole number"):
        SpatialStrategy(dim=(2, 3))
    with pytest.raises(FabricoreError, match="not running"):
        cpu_fabric(2, "spatial").strategy.shard(torch.ones(2))
