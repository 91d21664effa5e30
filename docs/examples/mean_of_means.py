"""A script for torchrun with a common fault: each rank takes the mean over its own tokens. Try `fabricore compare`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
tokens = torch.randint(20, (64, 12))
dataset = TensorDataset(tokens, tokens.masked_fill(torch.arange(12) > torch.randint(12, (64, 1)), -100))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20)))
optimizer = torch.optim.AdamW(model.parameters())
for x, y in DataLoader(dataset, 4, sampler=DistributedSampler(dataset)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
    optimizer.step()
dist.destroy_process_group()
