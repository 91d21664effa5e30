"""Plain torch.distributed on the backend "fabricore", beside the same calls on gloo."""

import functools

import torch
import torch.distributed as dist
from bench_collectives import MIB, checked_sum, launch
from bench_training import BATCH, stepper
from torch import Tensor, nn

import fabricore
from harness import interleave, rows_against


def on_both_backends(fabric):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    fabricore.register_backend()
    groups = {"fabricore": dist.new_group(backend="fabricore"), "gloo": dist.group.WORLD}
    reducers = {name: functools.partial(dist.all_reduce, group=group) for name, group in groups.items()}
    rows = []
    for label, size, target in [("4 B", 4, 6), ("1 MiB", MIB, 5)]:
        samples = interleave(checked_sum(fabric, size // 4, reducers))
        rows += rows_against(f"`dist.all_reduce`, {label}", samples, {"gloo": target})

    models, steps, x = {}, {}, torch.randn(BATCH, 64)
    for name, group in groups.items():
        torch.manual_seed(0)
        model = models[name] = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
        for unit in (*model, model):
            fully_shard(unit, mesh=DeviceMesh.from_group(group, "cpu"))
        steps[name] = stepper(model, torch.optim.SGD(model.parameters(), lr=1e-3), Tensor.backward, x)
        steps[name]()
    torch.testing.assert_close(*([p.to_local() for p in model.parameters()] for model in models.values()))
    return rows + rows_against(
        "A plain `fully_shard` step, 8 layers of 64", interleave(steps, seconds=0.2), {"gloo": 2}
    )


def measure():
    return launch(on_both_backends)
