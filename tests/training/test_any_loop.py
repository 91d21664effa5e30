"""Training loops put together at random from what users do. The reference is the same loop in one plain process."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fabricore.strategies import DDPStrategy, FSDPStrategy
from recipes import Block, Plain
from support import cpu_fabric

ROWS = 12


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body, self.head = nn.Linear(6, 6), nn.Sequential(Block(), Block()), nn.Linear(6, 2)
        self.experts, self.spare = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), nn.Linear(6, 6)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x, choice=None, twice=None):
        x = self.stem(x).tanh()
        if choice is not None:
            routed = torch.zeros_like(x)
            for number in choice.unique().tolist():
                routed[choice == number] = self.experts[number](x[choice == number])
            x = routed
        if twice is None:
            x = self.body(x)
        else:
            x = sum(checkpoint(self.body, part, use_reentrant=twice) for part in (x, x.flip(1)))
        return self.head(x[None])[0] * (self.scale if choice is None else 1)

    def distribution(self, x):
        return torch.distributions.Normal(self.head(self.body(self.stem(x))), 1.0)


def on_features(model, x, **_):
    features = []
    handle = model.body[0].up.register_forward_hook(lambda layer, args, output: features.append(output))
    model(x)
    handle.remove()
    return features[0].square().mean()


def penalty(model, x, **_):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def in_place(model, x, **_):
    logits = model(x, torch.zeros(len(x), dtype=torch.long))
    logits /= 2
    return logits.square().mean()


LOSSES = {
    "ordinary": lambda model, x, **_: model(x).square().mean(),
    "experts by rank": lambda model, x, choice, **_: model(x, choice).square().mean(),
    "another method": lambda model, x, **_: -model.distribution(x).log_prob(torch.zeros(2)).mean(),
    "inner layers": lambda model, x, **_: model.head(model.body[1](x)).square().mean() + model.body[0].up(x).mean(),
    "the plain module": lambda x, plain, **_: plain(x).square().mean(),
    "features from a hook": on_features,
    "a penalty alone": penalty,
    "a penalty and a loss": lambda model, x, **_: penalty(model, x) + model(x).mean(),
    "re-entrant, twice": lambda model, x, **_: model(x, twice=True).square().mean(),
    "recomputed, twice": lambda model, x, **_: model(x, twice=False).square().mean(),
    "re-entrant at the end": lambda model, x, **_: checkpoint(model.head, model.stem(x), use_reentrant=True).mean(),
    "changed in place": in_place,
    "outside the module": lambda model, x, outside, **_: (model(x) * outside).square().mean(),
    "outside, on some rows": lambda model, x, outside, choice, **_: (
        model(x).square().mean() + ((x[choice == 0, :2] * outside).sum() / len(x) if (choice == 0).any() else 0)
    ),
}


def run_loop(fabric, seed, is_sharded=False):
    """Three steps of one to three passes. Returns the weights, and which parameters had no gradient at each step."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    plain, outside, late = Model(), nn.Parameter(torch.ones(2)), nn.Linear(6, 6)
    frozen = draw.choice([plain.stem, plain.body[0], plain.head, nn.Identity()])
    frozen.requires_grad_(False)
    # With decay and momentum, a gradient of zeros gives another step than none.
    optimizer = torch.optim.SGD([*plain.parameters(), outside], 0.05, momentum=0.5, weight_decay=0.1, foreach=False)
    model, set_up = fabric.setup(plain, optimizer)
    optimizer = draw.choice([set_up, optimizer])
    names, are_none = draw.sample(sorted(LOSSES), draw.randint(1, 3)), []
    backward = draw.choice([fabric.backward, torch.Tensor.backward])
    adds_at, thaws_at, to_none, rows_seen = draw.randrange(6), draw.randrange(2), draw.random() < 0.7, 0
    for step in range(3):
        if step == thaws_at:
            frozen.requires_grad_(True)
        if step == adds_at:
            if not is_sharded:
                model.late = late
            optimizer.add_param_group({"params": late.parameters()})
        optimizer.zero_grad(to_none)
        passes = [(draw.choice(names), draw.random() < 0.4) for _ in range(draw.randint(1, 3))]
        are_apart, losses = draw.random() < 0.3, []
        for name, is_deferred in passes:
            x = torch.randn(ROWS, 6, generator=torch.Generator().manual_seed(rows_seen := rows_seen + 1))
            choice = torch.arange(ROWS) % draw.choice([2, 3])
            x, choice = (part[fabric.global_rank :: fabric.world_size] for part in (x, choice))
            with fabric.no_backward_sync(model, is_deferred):
                loss = LOSSES[name](model=model, plain=plain, x=x, choice=choice, outside=outside)
                losses.append(loss + late(x).mean() if step >= adds_at else loss)
                if not are_apart and losses[-1].requires_grad:
                    backward(losses[-1])
        for loss, (_, is_deferred) in zip(losses, passes, strict=True) if are_apart else ():
            with fabric.no_backward_sync(model, is_deferred):
                loss.requires_grad and backward(loss)
        if draw.random() < 0.3:
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        are_none.append([parameter.grad is None for parameter in parameters])
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach() for p in parameters], are_none, names


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("devices", "strategy", "transport", "loops"),
    [
        (2, DDPStrategy(), "shm", 120),
        (3, DDPStrategy(bucket_cap_mb=2e-4), "torch", 50),
        (2, DDPStrategy(bucket_cap_mb=2e-4, gradient_as_bucket_view=True), "torch", 50),
        (3, DDPStrategy(bucket_cap_mb=2e-4), "spare cores", 50),
        (2, FSDPStrategy(auto_wrap_policy={Block}), "shm", 50),
        (3, FSDPStrategy(auto_wrap_policy={Block}, sharding_strategy="SHARD_GRAD_OP"), "torch", 15),
    ],
)
def test_any_loop_takes_the_steps_of_one_process(devices, strategy, transport, loops, monkeypatch):
    is_sharded = isinstance(strategy, FSDPStrategy)
    if is_sharded and torch.__version__ < (2, 13):
        pytest.skip("this torch's FSDP cannot reduce unused parameters")
    monkeypatch.setenv("FABRICORE_TRANSPORT", "torch" if transport == "torch" else "shm")

    def job(fabric):
        from fabricore.training.averaging import buckets

        if transport == "spare cores":
            buckets.usable_cores = lambda: 64
        for seed in range(1000 * devices, 1000 * devices + loops):
            *right, names = run_loop(Plain(), seed, is_sharded)
            with contextlib.ExitStack() as stack:
                stack.push(lambda kind, *_: kind and print(f"seed {seed}: {names}"))  # noqa: B023
                assert_close(run_loop(fabric, seed, is_sharded)[:2], tuple(right), rtol=1e-4, atol=1e-5)

    cpu_fabric(devices, strategy, timeout=30).launch(job)
