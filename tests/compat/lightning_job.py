"""A program for Lightning Fabric that uses much of what differs in fabricore. `run` returns what it has seen."""

import copy
import os

import lightning as L
import numpy as np
import torch
from lightning.fabric import is_wrapped
from lightning.fabric.accelerators import CPUAccelerator
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.plugins.collectives import Collective, TorchCollective
from lightning.fabric.strategies import DDPStrategy, FSDPStrategy, ParallelStrategy, SingleDeviceStrategy
from lightning.fabric.utilities import ThroughputMonitor, rank_zero_only
from lightning.fabric.wrappers import _FabricModule, _FabricOptimizer
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.rand(4) + index / 21


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, x):
        return self(x).square().mean()


class Counting(DDPStrategy):
    modules = 0

    def setup_module(self, module):
        self.modules += 1
        return super().setup_module(module)


class Stamping(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint({**checkpoint, "stamp": 1}, path)


def collectives(fabric):
    rank = fabric.global_rank
    loss, count, matrix = torch.tensor(1.0 + rank), torch.tensor([2 + rank]), torch.eye(2) + rank
    yield fabric.all_reduce(loss) is loss, loss
    fabric.all_reduce({"count": count, "row": [matrix[0]]})
    yield count, matrix
    yield fabric.all_reduce([rank, 0.5, np.ones(2), True], reduce_op="sum")
    yield fabric.all_reduce(torch.tensor(rank), reduce_op=torch.distributed.ReduceOp.MAX)
    yield fabric.all_gather({"rank": rank, "name": "text"})["rank"], fabric.all_gather(matrix)
    weight = torch.ones(2, requires_grad=True)
    (fabric.all_reduce(weight * (rank + 2)).sum() + fabric.all_gather(weight * 3, sync_grads=True).sum()).backward()
    yield weight.grad
    mine = [rank]
    yield fabric.broadcast(mine) is mine, fabric.strategy.reduce_boolean_decision(rank == 0, all=False)
    fabric.barrier(f"rank {rank}")
    with fabric.rank_zero_first():
        yield rank_zero_only(lambda: 1, default=0)()


def training(fabric, folder):
    fabric.seed_everything(3 + fabric.global_rank)
    with fabric.init_module():
        net = Net()
    model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), 0.01))
    yield isinstance(model, _FabricModule), isinstance(optimizer, _FabricOptimizer), is_wrapped(model)
    yield net.fabric is fabric, isinstance(fabric.accelerator, CPUAccelerator), fabric._loggers == []
    yield ThroughputMonitor(fabric).world_size
    loader = fabric.setup_dataloaders(DataLoader(Noisy(), 4, shuffle=True, drop_last=True))
    for _ in range(2):
        for step, x in enumerate(loader):
            with fabric.no_backward_sync(model, enabled=step == 0):
                fabric.backward(model.training_step(x))
            if step > 0:
                yield fabric.clip_gradients(model, optimizer, max_norm=0.1)
                optimizer.step()
                optimizer.zero_grad()
    fabric.save(f"{folder}/{fabric.global_rank}.pt", {"model": model, "optimizer": optimizer})
    rest = fabric.load(f"{folder}/0.pt", {"optimizer": optimizer})
    yield len(os.listdir(folder)), rest, optimizer.state_dict()["state"]
    fabric.barrier()


def uneven_ranks(fabric):
    torch.manual_seed(0)
    model = fabric.setup(nn.Linear(2, 1))
    twin = copy.deepcopy(model)
    fabric.backward(twin(torch.ones(2) * fabric.global_rank).sum())
    yield twin.weight.grad, model.weight.grad is None
    head = fabric.setup(nn.Linear(1, 1))
    with Join([model._forward_module, head._forward_module]):
        for _ in range(1 + 2 * fabric.global_rank):
            model.zero_grad()
            fabric.backward(model(torch.ones(2)).sum())
            fabric.backward(head(torch.ones(1)).sum())
    yield model.weight.grad if fabric.global_rank else 0
    group = TorchCollective().setup().create_group(ranks=[0, 1])
    received = [0]
    group.scatter_object_list(received, [5, 6] if fabric.is_global_zero else None, src=0)
    yield isinstance(group, Collective), received, fabric.all_reduce(torch.ones(1), group.group, "sum")


def run(folder):
    strategy = Counting(gradient_as_bucket_view=True, process_group_backend="gloo", checkpoint_io=Stamping())
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy, precision="16-mixed")
    seen = [fabric.launch(lambda fabric: fabric.global_rank)]
    seen += [isinstance(fabric.strategy, kind) for kind in (Counting, ParallelStrategy, FSDPStrategy)]
    seen += [*collectives(fabric), *training(fabric, f"{folder}/both"), strategy.modules]
    alone = SingleDeviceStrategy(fabric.device, fabric.accelerator, precision=fabric._precision)
    local = L.Fabric(strategy=alone)
    seen += [local.all_gather(torch.ones(2)), *training(local, f"{folder}/{fabric.global_rank}")]
    again = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    again.launch()
    return [*seen, *uneven_ranks(again)], type(fabric).__module__
