"""A step of `fabric.steps` is one large batch. The reference is plain torch on that batch."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fabricore.errors import UsageError
from fabricore.strategies import FSDPStrategy, ModelParallelStrategy
from recipes import Block, assert_same_bits, sgd, split_blocks, weights
from support import blocking_checks, cpu_fabric

SAMPLES, LENGTH, WORDS = 23, 5, 7


def text(index):
    """Samples 4 and 5 make a batch without a label."""
    tokens = torch.randint(WORDS, (2, LENGTH), generator=torch.Generator().manual_seed(index))
    tokens[1, 0 if index in (4, 5) else 1 + index * index % LENGTH :] = -100
    return tokens[0], tokens[1]


class Stream(IterableDataset):
    def __iter__(self):
        return map(text, range(SAMPLES))


class Model(nn.Module):
    def __init__(self, dropout=0.0, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.blocks = nn.Embedding(WORDS, 6, sparse=sparse), nn.Sequential(Block(), Block())
        self.drop, self.head, self.spare = nn.Dropout(dropout), nn.Linear(6, WORDS), nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.head(self.drop(self.blocks(self.words(x)))) * self.scale


def token_loss(model, x, y):
    """Without a label this is 0 / 0, and so are its gradients."""
    losses = functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="none")
    return losses.sum() / (count := (y != -100).sum()), count


def sample_loss(model, x):
    return model(x).square().mean() / 4


def plain_run(micro_batches, has_two_losses=False):
    model, log = Model(), []
    optimizer = sgd(model)
    for x, y in DataLoader([*Stream()], 2 * micro_batches):
        optimizer.zero_grad()
        loss, count = token_loss(model, x, y)
        loss = (loss if count else model(x).sum() * 0) + (sample_loss(model, x) if has_two_losses else 0)
        loss.backward()
        optimizer.step()
        log.append([len(log), loss.item(), count.item()])
    return weights(model), log


def run(fabric, micro_batches, has_two_losses=False, is_stream=False):
    model, log = Model(), []
    model, optimizer = fabric.setup(model, sgd(model))
    steps = fabric.steps(fabric.setup_dataloaders(DataLoader(Stream() if is_stream else [*Stream()], 2)), micro_batches)
    for step in steps:
        optimizer.zero_grad(set_to_none=step.index % 2 == 0)
        for x, y in step:
            loss, count = token_loss(model, x, y)
            fabric.backward(loss, weight=count)
            if has_two_losses:
                fabric.backward(sample_loss(model, x))
        optimizer.step()
        log.append([step.index, step.loss.item(), int(step.weight)])
    assert is_stream or len(steps) == len(log)
    assert model.spare.weight.grad is None
    return weights(model), log


STRATEGIES = {
    "one device": (1, "auto"),
    "ddp": (3, "ddp"),
    "fsdp": (3, FSDPStrategy(auto_wrap_policy={Block})),
    "tensor parallel": (2, ModelParallelStrategy(split_blocks)),
}


@pytest.mark.parametrize("name", [*STRATEGIES, pytest.param("both", marks=pytest.mark.slow)])
def test_a_step_is_one_large_batch(name):
    def job(fabric):
        for is_deterministic in (False, True):
            torch.use_deterministic_algorithms(is_deterministic)
            for *options, is_stream in [(1, False, False), (5, True, False), (2, False, True), (7, True, True)]:
                assert_close(run(fabric, *options, is_stream), plain_run(*options), rtol=1e-4, atol=1e-5)
        torch.use_deterministic_algorithms(False)

    cpu_fabric(*STRATEGIES.get(name, (4, ModelParallelStrategy(split_blocks, 2, 2)))).launch(job)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-mixed"])
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_large_counts_do_not_overflow_half_precision(name, precision):
    def job(fabric):
        if precision == "16-mixed":
            fabric.strategy.precision.scaler = torch.amp.GradScaler("cpu", 2.0**12)
        model = Model()
        model, optimizer = fabric.setup(model, sgd(model))
        for step in fabric.steps(fabric.setup_dataloaders(DataLoader([*Stream()], 2)), 5):
            optimizer.zero_grad()
            for x, y in step:
                loss, count = token_loss(model, x, y)
                fabric.backward(loss, weight=count * 10**6)
            optimizer.step()
        return weights(model)

    assert_close(
        cpu_fabric(*STRATEGIES[name], precision=precision).launch(job),
        plain_run(5)[0],
        rtol=0,
        atol=0.01,
        check_dtype=False,
    )


class Augmented(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        x, y = text(index)
        return (x + random.randrange(3) + np.random.randint(3) + torch.randint(3, ())) % WORDS, y


def noisy_run(fabric, path=None, stops_after=None, workers=0, is_deterministic=True, sparse=False):
    """Shuffling, augmentation, dropout, a branch, clipping, a schedule and a parameter outside the module."""
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(is_deterministic)
    fabric.seed_everything(1)
    model, temperature = Model(0.2, sparse), nn.Parameter(torch.ones(1))
    kind = torch.optim.SGD if sparse else torch.optim.AdamW
    model, optimizer = fabric.setup(model, kind([*model.parameters(), temperature], 0.01, foreach=False))
    loader = fabric.setup_dataloaders(DataLoader(Augmented(), 2, shuffle=True, num_workers=workers))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(fabric.steps(loader, 5)))
    state = {"model": model, "optimizer": optimizer, "loader": loader, "schedule": schedule, "rng": fabric.rng}
    state |= {"temperature": temperature, "losses": []}
    if path is not None and path.exists():
        fabric.load(path, state)
    for _ in range(loader.epoch, 3):
        for step in fabric.steps(loader, 5):
            optimizer.zero_grad()
            for x, y in step:
                loss, count = token_loss(model, x, y)
                fabric.backward(loss * (temperature.sum() if random.random() < 0.3 else 1), weight=count)
            sparse or fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step(), schedule.step()
            state["losses"].append(step.loss)
            if len(state["losses"]) == stops_after:
                return fabric.save(path, state)
    return weights(model), temperature.detach(), state["losses"]


def test_the_same_bits_on_any_number_of_ranks(transport):
    def job(fabric):
        return noisy_run(fabric, workers=fabric.world_size % 2), noisy_run(fabric, sparse=True)

    right = cpu_fabric(1).launch(job)
    for devices in (2, 3, 4) if transport == "shm" else (2,):
        assert_same_bits(cpu_fabric(devices).launch(job), right)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_the_same_bits_in_other_precisions(precision):
    assert_same_bits(*(cpu_fabric(devices, precision=precision).launch(noisy_run) for devices in (1, 3)))


def test_a_resume_on_another_number_of_ranks_goes_on_with_the_same_run(tmp_path):
    for devices, stops_after in [(2, 2), (3, 3), (1, 7)]:
        cpu_fabric(devices).launch(noisy_run, tmp_path / "last", stops_after)
    assert_same_bits(cpu_fabric(4).launch(noisy_run, tmp_path / "last"), cpu_fabric(1).launch(noisy_run))


def test_ddp_and_fsdp_agree_to_rounding(tmp_path):
    cpu_fabric(3).launch(noisy_run, tmp_path / "last", 4, is_deterministic=False)
    result = cpu_fabric(2, "fsdp").launch(noisy_run, tmp_path / "last", is_deterministic=False)
    assert_close(result, cpu_fabric(1).launch(noisy_run), rtol=1e-4, atol=1e-5)


@pytest.mark.distributed(world_size=[1, 3])
def test_two_models_take_turns_in_one_step(fabric):
    def losses(maker, critic, x):
        yield lambda: critic(x).mean() - critic(maker(x).detach()).tanh().mean(), 1
        yield lambda: critic(maker(x)).tanh().mean(), 0

    def make():
        torch.manual_seed(0)
        return [nn.Linear(3, 3), nn.Linear(3, 1)]

    data, right = torch.randn(9, 3, generator=torch.Generator().manual_seed(0)), make()
    models, optimizers = zip(*(fabric.setup(model, sgd(model)) for model in make()), strict=True)
    for step in fabric.steps(fabric.setup_dataloaders(DataLoader(data, 2)), 4):
        for turn, trained in enumerate([1, 0]):
            optimizers[trained].zero_grad()
            for x in step:
                fabric.backward([*losses(*models, x)][turn][0]())
            optimizers[trained].step()
    plain = [sgd(model) for model in right]
    for x in data.split(8):
        for loss, trained in losses(*right, x):
            plain[trained].zero_grad()
            loss().backward()
            plain[trained].step()
    assert_close([*map(weights, models)], [*map(weights, right)])


@pytest.mark.distributed(world_size=2)
def test_ddp_exchanges_gradients_once_a_step(fabric, monkeypatch):
    from fabricore.training.averaging.buckets import Network

    sums, start = [], Network.start
    monkeypatch.setattr(Network, "start", lambda *args: sums.append(args[1]) or start(*args))
    model = Model()
    model, optimizer = fabric.setup(model, sgd(model))
    for step in fabric.steps(fabric.setup_dataloaders(DataLoader([*Stream()], 1)), 8):
        optimizer.zero_grad()
        with blocking_checks() as checks:
            for x, _ in step:
                fabric.backward(sample_loss(model, x))
            optimizer.step()
    assert len(sums) == 3 and len(checks) <= 4


@pytest.mark.distributed(world_size=2)
def test_outside_a_step_a_weight_makes_the_average_a_weighted_one(fabric):
    model, right = fabric.setup(Model()), Model()
    for rows in ([[0, 1, 2], [3]], [[4, 5], [6, 7]]):
        x, y = map(torch.stack, zip(*map(text, rows[fabric.global_rank]), strict=True))
        loss, count = token_loss(model, x, y)
        fabric.backward(loss, weight=count)
        token_loss(right, *map(torch.stack, zip(*map(text, rows[0] + rows[1]), strict=True)))[0].backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in right.parameters()])


@pytest.mark.distributed(world_size=[1, 2])
def test_misuse_names_the_cure(fabric, tmp_path):
    model = Model()
    model, optimizer = fabric.setup(model, sgd(model))
    loader, before = fabric.setup_dataloaders(plain := DataLoader([*Stream()], 2)), weights(model)

    def inside(action, match, error=UsageError):
        with pytest.raises(error, match=match):
            for step in fabric.steps(loader, 4):
                for x, _ in step:
                    action(sample_loss(model, x))
        model.zero_grad()

    with pytest.raises(TypeError, match="setup_dataloaders"):
        fabric.steps(plain, 2)
    for weight in (-1, float("nan"), torch.tensor(float("inf")), torch.ones(2)):
        inside(lambda loss: fabric.backward(loss, weight=weight), "`weight` must be one finite", ValueError)  # noqa: B023
    inside(lambda loss: loss.backward(), r"call `fabric.backward\(loss\)`")
    inside(lambda loss: (optimizer.zero_grad(), fabric.backward(loss)), "`zero_grad` before")
    for action in (optimizer.step, optimizer.optimizer.step, lambda: fabric.save(tmp_path / "last", {})):
        inside(lambda loss: (fabric.backward(loss), action()), "has not got to its end")  # noqa: B023
    for step in fabric.steps(loader, 4):
        for x, _ in step:
            fabric.backward(sample_loss(model, x))
            break
        for action in (optimizer.step, optimizer.optimizer.step, lambda: fabric.clip_gradients(model, optimizer, 1)):
            with pytest.raises(UsageError, match="left half-way"):
                action()
        with pytest.raises(UsageError, match="once `for batch in step` has ended"):
            step.loss  # noqa: B018
        batches = list(step)
        with pytest.raises(UsageError, match=r"list\(step\)"):
            fabric.backward(sample_loss(model, batches[0][0]))
    with pytest.raises(UsageError, match="step is over"):
        list(step)
    assert_same_bits(weights(model), before)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_language_model_on_text_of_uneven_length(strategy):
    def make():
        import transformers

        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, **sizes))

    def collate(texts):
        labels = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp_min(0), "attention_mask": labels != -100, "labels": labels}

    def job(fabric):
        texts = [torch.arange(1 + number * number % 11) % WORDS for number in range(13)]
        model, right = make(), make()
        (model, optimizer), plain = fabric.setup(model, sgd(model)), sgd(right)
        loader = fabric.setup_dataloaders(DataLoader(texts, 2, collate_fn=collate))
        for step, whole in zip(fabric.steps(loader, 3), DataLoader(texts, 6, collate_fn=collate), strict=True):
            optimizer.zero_grad(), plain.zero_grad()
            for batch in step:
                fabric.backward(model(**batch).loss, weight=(batch["labels"][:, 1:] != -100).sum())
            (loss := right(**whole).loss).backward()
            optimizer.step(), plain.step()
            assert_close(step.loss, loss.detach())
        assert_close(weights(model), weights(right))

    cpu_fabric(2, strategy).launch(job)
