"""A small model, its data, and the plain single-process loop that every strategy must follow."""

import contextlib

import torch
from torch import nn

GLOBAL_BATCH = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        # One row, so that some shards are empty.
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.blocks(x))

    def loss(self, x, y):
        return nn.functional.mse_loss(self(x), y)


def make_net(seed=0):
    torch.manual_seed(seed)
    return Net()


def batch(step, share=0, shares=1):
    generator = torch.Generator().manual_seed(step)
    x, y = torch.randn(GLOBAL_BATCH, 6, generator=generator), torch.randn(GLOBAL_BATCH, 1, generator=generator)
    return x[share::shares], y[share::shares]


def my_batch(fabric, step):
    sharing = fabric.strategy.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return fabric.to_device(batch(step, sharing["rank"], sharing["num_replicas"]))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def reference(steps, make_optimizer=adam, clip=None):
    """The losses and the trained model of plain torch."""
    model, losses = make_net(), []
    optimizer = make_optimizer(model)
    for step in range(steps):
        optimizer.zero_grad()
        loss = model.loss(*batch(step))
        loss.backward()
        if clip is not None:
            clip(model.parameters())
        optimizer.step()
        losses.append(loss.item())
    return losses, model


def train(fabric, model, optimizer, steps, **clipping):
    losses = []
    for step in steps:
        x, y = my_batch(fabric, step)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        fabric.backward(loss)
        if clipping:
            fabric.clip_gradients(model, optimizer, **clipping)
        optimizer.step()
        losses.append(fabric.all_reduce(loss.detach()).item())
    return losses


def set_up(fabric, make_optimizer=adam, seed=0):
    model = make_net(seed)
    return fabric.setup(model, make_optimizer(model))


def weights(model):
    """Whole CPU tensors by name. For a sharded model every rank calls this."""
    items = model.state_dict().items()
    return {name: (t.full_tensor() if hasattr(t, "full_tensor") else t).detach().cpu().clone() for name, t in items}


def assert_same_bits(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def split_blocks(model, mesh):
    """A `parallelize_fn`: tensor parallelism inside each block, and nothing else."""
    from torch.distributed.tensor import parallel

    for block in model.blocks:
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh["tensor_parallel"], plan)
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def follow_the_reference(fabric):
    """With SGD, whose steps show gradients that are off by a factor. Ranks are seeded differently."""
    model, optimizer = set_up(fabric, sgd, seed=fabric.global_rank)
    losses, expected = reference(4, sgd)
    torch.testing.assert_close(train(fabric, model, optimizer, range(4)), losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(weights(model), weights(expected))


class Plain:
    """One process of plain torch, behind the verbs that a training loop uses."""

    global_rank, world_size = 0, 1

    def setup(self, module, *optimizers):
        return (module, *optimizers) if optimizers else module

    def setup_optimizers(self, optimizer):
        return optimizer

    def backward(self, loss):
        loss.backward()

    def no_backward_sync(self, module, enabled=True):
        return contextlib.nullcontext()

    def init_module(self, empty_init=None):
        return contextlib.nullcontext()

    def clip_gradients(self, module, optimizer, max_norm):
        return nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], max_norm)
