"""Mixed precision, against torch's own autocast and against float32."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fabricore.errors import FabricoreError
from fabricore.training.precision import _LocalView
from recipes import Plain, batch, make_net, sgd, weights
from support import cpu_fabric


class Denoiser(nn.Linear):
    def forward(self, timesteps):
        return super().forward(torch.sin(timesteps[:, None] * torch.tensor([1.0, 0.5])))

    def generate(self, x):
        self.seen = (output := super().forward(x)).dtype
        return output

    def fit(self, x):
        before = super().forward(x)
        nn.init.zeros_(self.weight), nn.init.zeros_(self.bias)
        return before, super().forward(x)


def test_mixed_precision_leaves_inputs_to_autocast():
    model, timesteps = cpu_fabric(1, "auto", precision="bf16-mixed").setup(Denoiser(2, 2)), torch.tensor([998.4, 873.9])
    with torch.autocast("cpu", torch.bfloat16):
        expected = model.module(timesteps).float()
    assert_close([model(timesteps), model(timesteps.double())], [expected] * 2, rtol=0, atol=0)
    before, after = model.fit(torch.ones(2))
    assert before.any() and not after.any()


@pytest.mark.parametrize("strategy", ["single_device", "ddp", "fsdp"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_other_methods_run_in_the_precision(strategy, precision):
    class Model(nn.Sequential):
        def generate(self, x):
            output = self[0](x)
            return output, str(output.dtype)

    def job(fabric):
        output, dtype = fabric.setup(Model(nn.Linear(2, 2))).generate(torch.ones(2))
        return output.dtype, dtype

    assert cpu_fabric(1, strategy, precision=precision).launch(job) == (torch.float32, "torch.bfloat16")


class SharpnessAware(torch.optim.Optimizer):
    def __init__(self, parameters, by_hand):
        super().__init__(parameters, {"lr": 0.1})
        self.base = None if by_hand else torch.optim.SGD(self.param_groups, 0.1)

    @torch.no_grad()
    def first_step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["before"] = parameter.clone()
            parameter += 0.1 * parameter.grad
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(self.state[parameter]["before"] - (0 if self.base else 0.1 * parameter.grad))
        self.base and self.base.step()
        self.zero_grad()


def loss_of(fabric, model):
    return (model(batch(0, fabric.global_rank, fabric.world_size)[0]) / 4).square().mean()


def with_plain_optimizers(fabric):
    model, temperature, unrelated = fabric.setup(make_net()), nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    fabric.backward(loss_of(fabric, model) * temperature)
    unrelated.square().backward()
    for parameters in (model.parameters(), [temperature], [unrelated]):
        torch.optim.SGD(parameters, 0.1).step()
    return weights(model), unrelated.detach(), temperature.detach() if fabric.world_size == 1 else None


def with_two_steps(fabric, by_hand):
    model = fabric.setup(make_net())
    optimizer = fabric.setup_optimizers(SharpnessAware(model.parameters(), by_hand))
    for half in (optimizer.first_step, optimizer.second_step):
        fabric.backward(loss_of(fabric, model))
        half()
    return weights(model)


def with_a_pass_after_clipping(fabric):
    model = fabric.setup(make_net())
    optimizer = fabric.setup_optimizers(sgd(model))
    for _ in range(2):
        fabric.backward(loss_of(fabric, model))
        fabric.clip_gradients(model, optimizer, max_norm=100)
    optimizer.step()
    return weights(model)


@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (2, "ddp"), (2, "fsdp")])
def test_no_optimizer_steps_on_scaled_gradients(devices, strategy):
    def job(fabric):
        count = 3 if fabric.world_size == 1 else 2
        assert_close(with_plain_optimizers(fabric)[:count], with_plain_optimizers(Plain())[:count], rtol=0, atol=1e-4)
        for loop, args in [(with_two_steps, [False]), (with_two_steps, [True]), (with_a_pass_after_clipping, [])]:
            assert_close(loop(fabric, *args), loop(Plain(), *args), rtol=0, atol=1e-4)
        model = fabric.setup(make_net())
        fabric.backward(loss_of(fabric, model) * 1e6)
        (optimizer := torch.optim.AdamW(model.parameters())).step()
        assert_close(weights(model), weights(make_net()), rtol=0, atol=0)
        assert fabric.strategy.precision.scaler.get_scale() == 2**15
        with pytest.raises(FabricoreError, match="setup_optimizers"):
            optimizer.step(lambda: fabric.backward(loss_of(fabric, model)))

    cpu_fabric(devices, strategy, precision="16-mixed").launch(job)


def test_the_user_may_call_the_scaler():
    fabric = cpu_fabric(1, "auto", precision="16-mixed")
    optimizer = sgd(model := fabric.setup(make_net()))
    fabric.backward(loss_of(fabric, model))
    fabric.strategy.precision.scaler.step(optimizer)
    assert_close(weights(model), with_plain_optimizers(Plain())[0], rtol=0, atol=1e-4)
    fabric.teardown()


def test_the_scaler_is_never_given_offloaded_gradients():
    """The meta device stands in for a GPU. No copy from it can be made."""
    scaler, parameter = torch.amp.GradScaler("cpu", 8.0), nn.Parameter(torch.ones(2))
    scaler.scale(parameter.sum()).backward()
    view = _LocalView(torch.optim.SGD([parameter]), [parameter], scaler, None, "meta")
    assert parameter.grad.tolist() == [1, 1]
    assert [holder.grad.device.type for holder in view.param_groups[0]["params"]] == ["meta"]
