"""Contrastive learning with negatives from all ranks. The loss follows that of one process with the whole batch.

Two noisy views of each digit should get similar embeddings, and views of all other digits different ones. The data
is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI).
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from fabricore import Fabric
from fabricore.ops import differentiable_all_gather

BATCH_SIZE, TEMPERATURE = 128, 0.2


def train(fabric, images, steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).double()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    # The shares need not be equal.
    mine = torch.arange(BATCH_SIZE).tensor_split(fabric.world_size)[fabric.global_rank]

    losses = []
    for _ in range(steps):
        batch = images[torch.randperm(len(images))[:BATCH_SIZE]]
        views = batch + 0.2 * torch.randn(2, *batch.shape, dtype=batch.dtype)
        queries, keys = F.normalize(model(views[:, mine]), dim=-1)
        # Gradients flow back through the gather, to the rank that made each key.
        all_keys = torch.cat(differentiable_all_gather(keys))
        total = F.cross_entropy(queries @ all_keys.T / TEMPERATURE, mine, reduction="sum")
        # DDP minimises the mean of the ranks' losses, and this makes that the mean over the batch.
        loss = total * fabric.world_size / BATCH_SIZE

        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
        losses.append(fabric.all_reduce(loss).item())
    return losses


def main(devices=3, steps=100):
    images = torch.tensor(load_digits().data / 16)
    alone = Fabric(accelerator="cpu", devices=1).launch(train, images, steps)
    together = Fabric(accelerator="cpu", strategy="ddp", devices=devices).launch(train, images, steps)
    for step in range(0, steps, max(steps // 10, 1)):
        print(f"step {step:3}: one process {alone[step]:.6f}, {devices} ranks {together[step]:.6f}")
    print(f"largest difference: {max(abs(a - b) for a, b in zip(alone, together, strict=True)):.1e}")
    return alone, together


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
