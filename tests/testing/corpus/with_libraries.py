"""Scripts for libraries. The first word on the command line names one, and the others turn on habits."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

LIBRARY, *HABITS = sys.argv[1:]
has = HABITS.__contains__


def text(index):
    tokens = torch.randint(9, (3 + index * index % 5 * has("uneven"),), generator=torch.Generator().manual_seed(index))
    return {"input_ids": tokens}


class Stream(IterableDataset):
    def __iter__(self):
        return map(text, range(64))


def pad(samples):
    labels = nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], True, -100)
    return {"input_ids": labels.clamp_min(0), "labels": labels}


def parts():
    norm = nn.BatchNorm1d(3) if has("batchnorm") else nn.LayerNorm(8)
    model = nn.Sequential(nn.Embedding(9, 8), norm, nn.Dropout(), nn.Linear(8, 9))
    loader = (
        DataLoader(Stream(), 4, collate_fn=pad) if has("stream") else DataLoader([*Stream()], 4, True, collate_fn=pad)
    )
    return model, torch.optim.AdamW(model.parameters(), 0.01), loader


def loss_of(model, batch):
    reduction = "sum" if has("sum") else "mean"
    return nn.functional.cross_entropy(model(batch["input_ids"]).transpose(1, 2), batch["labels"], reduction=reduction)


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
    model, optimizer, loader = parts()
    length = 8 if has("stream") else len(loader) // 2
    if not has("unprepared"):
        loader = accelerator.prepare(loader)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(loader) // 2 if has("late schedule") else length)
    model, optimizer = accelerator.prepare(model, optimizer)
    schedule = schedule if has("stream") else accelerator.prepare(schedule)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            optimizer.step(), has("stream") or schedule.step(), optimizer.zero_grad()


def train(fabric):
    fabric.seed_everything(0)
    model, optimizer, loader = parts()
    model, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(loader)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 9 if has("stream") or has("steps") else len(loader))
    for step in fabric.steps(loader, 3) if has("steps") else ([batch] for batch in loader):
        optimizer.zero_grad()
        for batch in step:
            weight = {"weight": (batch["labels"] != -100).sum()} if has("weight") else {}
            fabric.backward(loss_of(model, batch), **weight)
        optimizer.step(), schedule.step()
        fabric.log("loss", 1)
        if LIBRARY == "fabricore":
            fabric.save("last.ckpt", {"model": model})


def with_fabricore():
    from fabricore import Fabric
    from fabricore.loggers import CSVLogger

    strategy = "fsdp" if has("fsdp") else "auto"
    Fabric(devices=4, strategy=strategy, precision="16-mixed", loggers=CSVLogger("logs")).launch(train)


def with_lightning():
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cuda", devices=8, precision="bf16-mixed")
    fabric.launch()
    train(fabric)


def with_trainer():
    import transformers

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 9}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "warmup_steps": 2}
    arguments = transformers.TrainingArguments(sys.path[0] + "/__pycache__", max_grad_norm=0, **options)
    kind = OwnLoss if has("own loss") else transformers.Trainer
    kind(model, arguments, pad, [*Stream()]).train()


globals()[f"with_{LIBRARY}"]()
