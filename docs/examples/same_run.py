"""One training run with shuffling, dropout and uneven token counts. It ends with the same bits on 1, 2 and 3 ranks."""

import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fabricore import Fabric


def train(fabric):
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    fabric.seed_everything(0)
    tokens = torch.randint(20, (100, 12))
    labels = tokens.masked_fill(torch.arange(12) > torch.randint(12, (100, 1)), -100)
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(tokens, labels), 4, shuffle=True))
    model = nn.Sequential(nn.Embedding(20, 16), nn.Dropout(0.1), nn.Linear(16, 20))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.03))
    for _ in range(3):
        for step in fabric.steps(loader, micro_batches=4):
            optimizer.zero_grad()
            for x, y in step:
                loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
                fabric.backward(loss, weight=(y != -100).sum())
            optimizer.step()
    return step.loss.item(), zlib.crc32(nn.utils.parameters_to_vector(model.parameters()).detach().numpy())


if __name__ == "__main__":
    for devices in (1, 2, 3):
        loss, checksum = Fabric(accelerator="cpu", devices=devices).launch(train)
        print(f"{devices} rank(s): loss {loss:.8f}, checksum of the weights {checksum:08x}")
