"""A script for torchrun. Each word on its command line turns on one habit, good or bad."""

import os
import random
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

HABITS = set(sys.argv[1:])
has = HABITS.__contains__
dist.init_process_group("gloo")
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def sample(index):
    generator = torch.Generator().manual_seed(index)
    length = 2 + index * index % 5 if has("text") else 4
    return torch.randn(length, 6, generator=generator), torch.randint(5, (length,), generator=generator)


class Samples(Dataset):
    def __len__(self):
        return 20 if has("short epochs") else 96

    def __getitem__(self, index):
        x, y = sample(index)
        return x + torch.randn(6) * random.random() if has("augmentation") else x, y


class Stream(IterableDataset):
    def __iter__(self):
        start, stride = (0, 1) if has("whole stream") else (RANK, WORLD)
        worker = get_worker_info()
        return map(
            sample, range(96)[start::stride][worker.id :: worker.num_workers] if worker else range(96)[start::stride]
        )


def pad(samples):
    x, y = zip(*samples, strict=True)
    x, y = nn.utils.rnn.pad_sequence(x, True), nn.utils.rnn.pad_sequence(y, True, -100)
    return x * (torch.rand(y.shape) > 0.2)[..., None] if has("masking") else x, y


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.drop, self.head = nn.Linear(6, 12), nn.Dropout(0.3 * has("dropout")), nn.Linear(12, 5)
        self.norm = nn.BatchNorm1d(4) if has("batchnorm") else nn.LayerNorm(12)
        self.attention = nn.TransformerEncoderLayer(12, 2, 8, batch_first=True) if has("attention") else nn.Tanh()

    def forward(self, x):
        x = self.norm(self.stem(x))
        x = torch.utils.checkpoint.checkpoint(self.attention, x, use_reentrant=False) if has("attention") else x.tanh()
        return self.head(self.drop(x - x.mean(0) if has("centring") else x))


def gathered(rows):
    if has("differentiable"):
        return torch.cat(torch.distributed.nn.all_gather(rows))
    parts = [torch.empty_like(rows) for _ in range(WORLD)]
    dist.all_gather(parts, rows.detach())
    parts[RANK] = rows
    return torch.cat(parts)


def loss_of(x, y):
    if has("noise"):
        x = x + torch.randn_like(x)
    if has("numpy noise"):
        x = x + torch.from_numpy(generator.normal(size=tuple(x.shape))).float()
    if has("clock"):
        x = x + time.time_ns() % 1000 / 1000
    if has("own part"):
        x, y = x[RANK::WORLD], y[RANK::WORLD]
    with torch.autocast("cpu", torch.float16, enabled=has("mixed")):
        logits = (plain if has("plain module") else model)(x) * scale
    if has("contrastive"):
        pairs = [logits[:, 0], logits[:, 1]]
        left, right = map(gathered, pairs) if has("gather") else pairs
        return functional.cross_entropy(left @ right.T, torch.arange(len(left)))
    if has("dice"):
        return 1 - (logits.sigmoid()[..., 0] * (y == 0)).sum() / (logits.sigmoid()[..., 0].sum() + (y == 0).sum())
    if has("advantages"):
        return (logits[..., 0] * (y - y.float().mean()) / y.float().std()).mean()
    if has("global count"):
        dist.all_reduce(count := (y != -100).sum())
        total = functional.cross_entropy(logits.transpose(1, 2), y, reduction="sum")
        return total / count * (1 if has("no factor") else WORLD)
    weights = torch.arange(1.0, 6) if has("class weights") else None
    loss = functional.cross_entropy(logits.transpose(1, 2), y, weights, reduction="sum" if has("sum") else "mean")
    return loss / WORLD if has("divided") else loss * WORLD if has("multiplied") else loss


if not has("no seed"):
    torch.manual_seed(0)
model = plain = Model()
scale = nn.Parameter(torch.ones(())) if has("outside") else 1
if has("fsdp"):
    from torch.distributed.fsdp import fully_shard

    fully_shard(plain.stem), fully_shard(plain)
elif not has("no wrapper"):
    model = nn.parallel.DistributedDataParallel(plain)
if has("seed by rank"):
    torch.manual_seed(1 + RANK)
generator = np.random.default_rng(RANK * has("seed by rank"))
rate = 0.01 * (WORLD if has("scaled rate") else 1 + RANK if has("rate by rank") else 1)
parts = [[*plain.stem.parameters()], [*plain.parameters()][2:]] if has("two optimizers") else [[*plain.parameters()]]
optimizers = [torch.optim.AdamW(part + [scale] * has("outside"), rate) for part in parts]
dataset = Stream() if has("stream") or has("whole stream") else Samples()
is_divided = isinstance(dataset, Samples) and not HABITS & {"no sampler", "own part"}
loader = DataLoader(
    dataset,
    12 // WORLD if has("global batch") else 4,
    sampler=DistributedSampler(dataset) if is_divided else None,
    shuffle=has("shuffle"),
    num_workers=2 * has("workers"),
    collate_fn=pad if has("text") else None,
)
batches = [tuple(part[None] for part in sample(n)) for n in range(RANK, 9, WORLD)] if has("no loader") else loader
passes = 4 // WORLD if has("global accumulation") else 2 if has("accumulation") else 1
length = len(loader) * 2 // passes if has("schedule") else 10
schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length) for optimizer in optimizers]
scaler = torch.amp.GradScaler("cpu", enabled=has("mixed"))
try:
    for _ in range(2):
        if has("evaluation"):
            with torch.no_grad():
                for x, _ in DataLoader(Samples(), 50):
                    plain(x)
        for number, (x, y) in enumerate(batches, 1):
            scaler.scale(loss_of(x, y) / passes).backward()
            if number % passes:
                continue
            if has("summed again"):
                for parameter in plain.parameters():
                    dist.all_reduce(parameter.grad)
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                scaler.unscale_(optimizer)
                if has("clipping"):
                    nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
                scaler.step(optimizer)
                optimizer.zero_grad()
                for _ in range(WORLD if has("schedule by rank") else 1):
                    schedule.step()
            scaler.update()
finally:
    torch.save(plain.state_dict(), "last.pt")
