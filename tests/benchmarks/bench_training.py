"""Training steps beside Lightning Fabric and a plain torch loop, and the memory that FSDP saves."""

import itertools

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fabricore import Fabric
from harness import Row, interleave, rows_against

BATCH = 32
# The model, its input width, and how many times faster than Lightning a DDP step should be.
MODELS = {
    "MLP 64-64-10": (lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), 64, 1.8),
    "four layers of 1024": (lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))), 1024, 1.25),
}


def stepper(model, optimizer, backward, x):
    target = torch.arange(BATCH) % 10

    def step():
        optimizer.zero_grad()
        backward(nn.functional.cross_entropy(model(x), target))
        optimizer.step()

    return step


def checked_loops(fabrics, make_model, width, rank=0):
    """The arguments of `stepper` for each of two fabrics, seen to give the same weights. `None` is plain torch."""
    loops = {}
    for name, fabric in fabrics.items():
        torch.manual_seed(0)
        model, x = make_model(), torch.randn(2, BATCH, width)[rank]
        start = next(model.parameters()).clone()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        parts = (*fabric.setup(model, optimizer), fabric.backward) if fabric else (model, optimizer, Tensor.backward)
        loops[name] = (*parts, x)
        for _ in range(3):
            stepper(*loops[name])()
        assert not torch.equal(next(model.parameters()), start)
    torch.testing.assert_close(*(list(loop[0].parameters()) for loop in loops.values()), rtol=0, atol=0)
    return loops


def ddp_steps(fabric):
    from lightning.fabric import Fabric as LightningFabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    # It joins the group that these ranks have, and talks over gloo.
    peer = LightningFabric(accelerator="cpu", strategy="ddp", devices=2, plugins=[LightningEnvironment()])
    peer.launch()
    rows = []
    for name, (make_model, width, target) in MODELS.items():
        fabrics = {"fabricore": fabric, "Lightning Fabric": peer}
        loops = checked_loops(fabrics, make_model, width, fabric.global_rank)
        samples = interleave({who: stepper(*loop) for who, loop in loops.items()}, seconds=0.2)
        rows += rows_against(f"DDP step, {name}, 2 ranks", samples, {"Lightning Fabric": target})
    return rows


def transformer():
    layers = (nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True) for _ in range(12))
    return nn.Sequential(nn.Unflatten(1, (-1, 64)), *layers, nn.Flatten())


def against_torchs_ddp(fabric):
    """torch's DDP is given its fastest ordinary form: gradients that live in the buckets, and a static graph."""
    rows, large = [], MODELS["four layers of 1024"][0]
    for name, make_model, width, target in [
        ("four layers of 1024", large, 1024, 1.5),
        ("12 transformer layers of width 64", transformer, 8 * 64, 1.25),
    ]:
        loops = checked_loops({"fabricore": fabric, "torch's DDP": TorchsDDP()}, make_model, width, fabric.global_rank)
        samples = interleave({who: stepper(*loop) for who, loop in loops.items()}, rounds=15, seconds=0.2)
        rows += rows_against(f"DDP step, {name}, 2 ranks", samples, {"torch's DDP": target})
    return rows


class TorchsDDP:
    backward = staticmethod(Tensor.backward)

    def setup(self, model, optimizer):
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True), optimizer


def accumulation(fabric):
    """An epoch of two steps, each of 8 micro-batches. By hand, the tokens are counted first."""
    rows = []
    for name, make_model, width in [
        ("four layers of 1024", MODELS["four layers of 1024"][0], 1024),
        ("12 transformer layers of width 64", transformer, 8 * 64),
    ]:
        samples = interleave(accumulators(fabric, make_model, width), rounds=11, seconds=0.1)
        for who, target in [("`steps`", 1.05), ("`steps` with the same bits", 1.3)]:
            rows.append(
                Row(f"{who}, {name}, 2 ranks", "a loop by hand", samples[who], samples["by hand"], target, True)
            )
    return rows


def accumulators(fabric, make_model, width):
    torch.manual_seed(0)
    model, data = make_model(), TensorDataset(torch.randn(16 * BATCH, width), torch.arange(16 * BATCH) % 10)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1e-3))
    loader = fabric.setup_dataloaders(DataLoader(data, BATCH))

    def by_hand():
        batches = iter(loader)
        while window := list(itertools.islice(batches, 4)):
            total = fabric.all_reduce(sum((y != -100).sum() for _, y in window))
            optimizer.zero_grad()
            for number, (x, y) in enumerate(window, 1):
                with fabric.no_backward_sync(model, number < len(window)):
                    fabric.backward(nn.functional.cross_entropy(model(x), y, reduction="sum") / total)
            optimizer.step()

    def by_steps(has_same_bits):
        # Only the mode of `steps` is to be timed, and not torch's filling of new memory.
        torch.utils.deterministic.fill_uninitialized_memory = False
        torch.use_deterministic_algorithms(has_same_bits)
        for step in fabric.steps(loader, 8):
            optimizer.zero_grad()
            for x, y in step:
                fabric.backward(nn.functional.cross_entropy(model(x), y), weight=(y != -100).sum())
            optimizer.step()
        torch.use_deterministic_algorithms(False)

    return {
        "by hand": by_hand,
        "`steps`": lambda: by_steps(False),
        "`steps` with the same bits": lambda: by_steps(True),
    }


def same_bits_memory(fabric):
    """The peak of torch's own allocations, beyond that of the fast mode."""

    def peak(run):
        run()
        with torch.profiler.profile(profile_memory=True) as profile:
            run()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))

    make_model, width, _ = MODELS["four layers of 1024"]
    _, fast, exact = accumulators(fabric, make_model, width).values()
    gradients = sum(parameter.nbytes for parameter in make_model().parameters())
    extra = max(peak(exact) - peak(fast), 1)
    return Row(
        "Extra memory for the same bits, four layers of 1024", "the gradients", [extra], [gradients], 2, True, "B"
    )


def single_device_steps(_):
    # On a rank's one thread, where the library's share of a step is at its largest and the noise at its smallest.
    torch.set_num_threads(1)
    fabric = Fabric(accelerator="cpu", strategy="single_device")
    rows = []
    for name, (make_model, width, _) in MODELS.items():
        model, optimizer, backward, x = checked_loops({"ours": fabric, "plain": None}, make_model, width)["ours"]
        # Both are timed on the same tensors, since where the allocator put them matters more than the wrappers.
        plain = stepper(model.module, optimizer.optimizer, Tensor.backward, x)
        contenders = {"fabricore": stepper(model, optimizer, backward, x), "plain torch": plain}
        samples = interleave(contenders, rounds=41, together=False)
        rows += rows_against(f"Step on one device, {name}", samples, {"plain torch": 1.05}, at_most=True)
    return rows


def training_state(fabric):
    """The bytes behind this rank's parameters, gradients and Adam state after a step, and the next loss."""
    torch.manual_seed(0)
    make_model, width, _ = MODELS["four layers of 1024"]
    model, x = make_model(), torch.randn(BATCH, width)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=1e-5))
    fabric.backward(model(x).square().mean())
    optimizer.step()
    tensors = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
    storages = [(t.to_local() if hasattr(t, "to_local") else t).untyped_storage() for t in tensors]
    with torch.no_grad():
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()), model(x).square().mean()


def sharded_memory():
    ours, theirs = (
        Fabric(accelerator="cpu", strategy=s, devices=4).launch_all(training_state) for s in ("fsdp", "ddp")
    )
    torch.testing.assert_close(ours[0][1], theirs[0][1])
    most = [[max(size for size, _ in results)] for results in (ours, theirs)]
    return Row("FSDP training state of a rank, 4 ranks", "DDP", *most, target=0.35, at_most=True, unit="B")


def measure() -> list[Row]:
    return [
        *Fabric(accelerator="cpu", strategy="ddp", devices=2).launch(ddp_steps),
        *Fabric(accelerator="cpu", strategy="ddp", devices=2).launch(against_torchs_ddp),
        *Fabric(accelerator="cpu", strategy="ddp", devices=2).launch(accumulation),
        Fabric(accelerator="cpu", strategy="ddp", devices=2).launch(same_bits_memory),
        *Fabric(accelerator="cpu", strategy="ddp", devices=1).launch(single_device_steps),
        sharded_memory(),
    ]
