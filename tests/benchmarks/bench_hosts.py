"""Two hosts, as network namespaces on one wire of 1 Gbit/s, beside torch.distributed on gloo. It needs root."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from bench_training import BATCH, stepper
from torch import Tensor, nn

from fabricore import Fabric
from fabricore.strategies import DDPStrategy
from harness import interleave, rows_against

sys.path.insert(0, str(Path(__file__).parent.parent))
from namespaces import FIRST_ADDRESS, two_hosts

BUCKETS = 60
WIDTH = 64
# One layer's weights, so that each gets a bucket of its own.
BUCKET_MB = 4 * WIDTH * WIDTH / 2**20


def collectives(fabric):
    collective, large = fabric.strategy.collective, torch.zeros(2**22)
    barriers = interleave({"fabricore": fabric.barrier, "gloo": dist.barrier}, rounds=15, seconds=0.1)
    sums = interleave({"fabricore": lambda: collective.all_reduce(large), "gloo": lambda: dist.all_reduce(large)})
    return [
        *rows_against("Barrier, 2 hosts of 2 ranks", barriers, {"gloo": 1}),
        *rows_against("`all_reduce` of 16 MiB, 2 hosts of 2 ranks", sums, {"gloo": 1.3}),
    ]


def ddp_steps(fabric):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(BUCKETS)))
        for layer in model:
            nn.init.orthogonal_(layer.weight)
        return model, torch.optim.SGD(model.parameters(), lr=1e-3)

    x, (plain, optimizer) = torch.randn(BATCH, WIDTH), make()
    theirs = nn.parallel.DistributedDataParallel(plain, bucket_cap_mb=BUCKET_MB)
    contenders = {
        "fabricore": stepper(*fabric.setup(*make()), fabric.backward, x),
        "torch's DDP": stepper(theirs, optimizer, Tensor.backward, x),
    }
    samples = interleave(contenders, rounds=21, seconds=0.2)
    assert len(theirs.reducer._get_zeros_like_grad_buckets()) == BUCKETS
    return rows_against(f"DDP step, {BUCKETS} small buckets, 2 hosts", samples, {"torch's DDP": 0.95})


def on_each_host(output):
    torch.set_num_threads(1)
    rows = Fabric(accelerator="cpu", devices=2, num_nodes=2).launch(collectives)
    strategy = DDPStrategy(bucket_cap_mb=BUCKET_MB)
    more = Fabric(accelerator="cpu", devices=1, num_nodes=2, strategy=strategy).launch(ddp_steps)
    if os.environ["NODE_RANK"] == "0":
        Path(output).write_bytes(pickle.dumps(rows + more))


def measure():
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts(rate="1gbit"))
        except (PermissionError, FileNotFoundError) as error:
            print(f"Skipping the hosts: {error}")
            return []
        output = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "rows"
        variables = {**os.environ, "MASTER_ADDR": FIRST_ADDRESS, "MASTER_PORT": "29500"}
        nodes = [
            subprocess.Popen([*prefix, sys.executable, __file__, output], env={**variables, "NODE_RANK": str(node)})
            for node, prefix in enumerate(hosts)
        ]
        assert [node.wait() for node in nodes] == [0, 0]
        return pickle.loads(output.read_bytes())


if __name__ == "__main__":
    on_each_host(sys.argv[1])
