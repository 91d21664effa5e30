"""Replicas that have diverged are named, and right loops are left in peace."""

import contextlib

import pytest
import torch
from torch import nn

from fabricore.errors import DivergenceError
from fabricore.strategies import DDPStrategy, FSDPStrategy, SpatialStrategy
from support import cpu_fabric


def network(layers=2):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))


def step(fabric, model, optimizer, extra=0.0):
    optimizer.zero_grad()
    loss = (model(torch.rand(3, 4) + fabric.global_rank) + extra).square().mean()
    fabric.backward(loss)
    optimizer.step()
    return loss.item()


def flip_a_bit(tensor, position=-1):
    tensor.detach().view(-1).view(torch.uint8)[position * tensor.element_size()] ^= 1


def warnings_of_job(fabric, texts):
    return [text for theirs in fabric.all_gather_object(texts) for text in theirs]


@pytest.mark.distributed(world_size=3)
def test_check_replicas_names_one_flipped_bit(fabric):
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    step(fabric, model, optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    others = {
        "nan": torch.full((3,), torch.nan),
        "half": torch.ones(2, 3, dtype=torch.bfloat16).T,
        "none": torch.ones(0),
    }
    others |= {"sparse": torch.eye(3).to_sparse(), "scalar": torch.tensor(1j), "count": 3, "mask": torch.ones(2) > 0}
    everything = (model, optimizer, scheduler, others)
    fabric.check_replicas(*everything)
    for odd, tensor, name in [
        (0, model[1].bias, r"parameter 1\.bias of Sequential"),
        (2, optimizer.state[model[0].weight]["exp_avg_sq"], r"Adam .*0\.weight.*exp_avg_sq"),
        (1, others["nan"], r"argument 4\['nan'\]"),
    ]:
        if fabric.global_rank == odd:
            flip_a_bit(tensor)
        with pytest.raises(DivergenceError, match=f"{name}.* differs on rank {odd} ") as caught:
            fabric.check_replicas(*everything)
        assert caught.value.ranks == [odd]
        if fabric.global_rank == odd:
            flip_a_bit(tensor)
    optimizer.param_groups[0]["lr"] = fabric.global_rank
    with pytest.raises(DivergenceError, match=r"'lr'\] differs between ranks 0-2"):
        fabric.check_replicas(optimizer)
    with pytest.raises(DivergenceError, match="'best'] is missing on ranks 1-2"):
        fabric.check_replicas({"best": 1.0} if fabric.is_global_zero else {})
    for wrong in [(), (model.parameters(),)]:
        with pytest.raises(TypeError, match="check_replicas"):
            fabric.check_replicas(*wrong)


@pytest.mark.parametrize("strategy", [FSDPStrategy(device_mesh=(3, 2)), SpatialStrategy(data_parallel_size=3)])
def test_check_replicas_follows_the_replica_groups(strategy):
    def job(fabric):
        model = fabric.setup(network())
        fabric.check_replicas(model)
        if fabric.global_rank == 3:
            flip_a_bit(getattr(model[0].weight.detach(), "to_local", model[0].weight.detach)())
        with pytest.raises(DivergenceError, match=r"0\.weight") as caught:
            fabric.check_replicas(model)
        return caught.value.ranks

    assert cpu_fabric(6, strategy).launch_all(job) == [[3]] * 6


@pytest.mark.parametrize("fault", ["plateau", "one bit"])
@pytest.mark.parametrize("strategy", ["ddp", FSDPStrategy(device_mesh=(2, 1))], ids=["ddp", "hybrid"])
def test_drift_raises_within_100_steps(strategy, fault):
    def job(fabric):
        model = network(30 if fault == "one bit" else 2)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.01 * (fault == "plateau")))
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for number in range(105):
            step(fabric, model, optimizer)
            if fault == "plateau":
                scheduler.step(-number if fabric.is_global_zero else 1.0)
            elif number == 4 and fabric.is_global_zero:
                flip_a_bit(getattr(bias := model[29].bias.detach(), "to_local", bias.detach)())

    with pytest.raises(DivergenceError, match="`lr`.*all_reduce" if fault == "plateau" else r"29\.bias.*before step"):
        cpu_fabric(2, strategy).launch(job)


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize("blocking", [True, False])
def test_save_compares_all_weights_before_it_writes(tmp_path, is_on, blocking):
    def job(fabric):
        model = fabric.setup(nn.Sequential(network(), nn.Embedding(3000, 1000)))
        if fabric.global_rank == 2:
            flip_a_bit(model[1].weight)
        with contextlib.nullcontext() if not is_on else pytest.raises(DivergenceError, match=r"1.weight.* on rank 2"):
            saving = fabric.save(tmp_path / "last.pt", {"model": model}, blocking=blocking)
            blocking or saving.result()

    cpu_fabric(3, DDPStrategy(check_replicas=is_on)).launch(job)
    assert [path.name for path in tmp_path.iterdir()] == ["last.pt"] * (not is_on)


def test_right_loops_give_no_warning(transport, tmp_path):
    def job(fabric):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
        model[3].requires_grad_(False)
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for number in range(60):
            # Sharpness-aware training perturbs the weights by each rank's own gradient, and then restores them.
            optimizer.zero_grad()
            with fabric.no_backward_sync(model):
                fabric.backward(model(torch.rand(3, 4) + fabric.global_rank).square().mean())
            before = [parameter.detach().clone() for parameter in trained]
            for parameter in trained:
                parameter.data += parameter.grad
            fabric.backward(model(torch.rand(3, 4)).mean() * (torch.nan if number == 30 + fabric.global_rank else 1))
            for parameter, value in zip(trained, before, strict=True):
                parameter.data = value
            optimizer.step()
            if fabric.is_global_zero:
                with torch.no_grad():
                    model.eval()(torch.rand(1, 4))
                model.train()
        fabric.save(tmp_path / "last.pt", {"model": model})
        fabric.check_replicas(model, optimizer)
        return model[0].weight.isnan().all().item()

    assert cpu_fabric(3).launch(job)
