"""The one script that test_clusters.py runs under every launcher. Each caller prints a line of JSON a launch."""

import json
import os
import signal
import subprocess
import sys
import time

import torch

from fabricore import Fabric
from fabricore.strategies import DDPStrategy


def healthy(fabric):
    torch.distributed.barrier()
    model = fabric.setup(torch.nn.Linear(300, 300))
    fabric.backward(model(torch.full((300,), float(fabric.global_rank))).sum())
    assert model.weight.grad.unique().item() == (fabric.world_size - 1) / 2
    place = [fabric.global_rank, fabric.local_rank, fabric.node_rank]
    return [*place, fabric.strategy.collective.transport, fabric.all_reduce(1, reduce_op="sum").item()]


def last_rank_does(action):
    def work(fabric):
        fabric.barrier()
        if fabric.global_rank == fabric.world_size - 1:
            action(fabric)
        elif action is cut_the_link:
            time.sleep(1)
        return fabric.all_gather_object(fabric.restart_count)[0]

    return work


def cut_the_link(fabric):
    time.sleep(0.5)
    subprocess.run(["ip", "link", "set", "wire", "down"], check=True)


def until_warned(fabric):
    """Rank 0 says when the signal may come. Each rank returns the step in which it stopped."""
    assert not fabric.should_stop()
    for step, _ in enumerate(fabric.setup_dataloaders(torch.utils.data.DataLoader(range(10**6), num_workers=1))):
        if step == 5 and fabric.is_global_zero:
            print(json.dumps(["ready", os.getpid()]), flush=True)
        if fabric.should_stop():
            # Longer than the grace that the tests give, and long enough for torch to notice a dead worker.
            time.sleep(0.7)
            return step
        time.sleep(0.005)


def over_a_slow_link(fabric):
    """The sum takes about 8 s, which is longer than the timeout and its first extension together."""
    limit = "tc qdisc replace dev wire root tbf rate 1mbit burst 16kb latency 50ms"
    if fabric.local_rank == 0:
        subprocess.run(limit.split(), check=True)
    fabric.barrier()
    began = time.monotonic()
    total = fabric.all_reduce(torch.ones(250_000), reduce_op="sum")
    return total.unique().item(), time.monotonic() - began


WORKS = {
    "slow": over_a_slow_link,
    "until warned": until_warned,
    "healthy": healthy,
    "raises": last_rank_does(lambda fabric: int("bad")),
    "disagrees": last_rank_does(lambda fabric: fabric.barrier()),
    "dies": last_rank_does(lambda fabric: os.kill(os.getpid(), signal.SIGKILL)),
    "dies once": last_rank_does(lambda fabric: fabric.restart_count or os.kill(os.getpid(), signal.SIGKILL)),
    "cut": last_rank_does(cut_the_link),
}

if __name__ == "__main__":
    for name, options in json.loads(sys.argv[1]):
        if options.get("strategy") == "popen":
            options["strategy"] = DDPStrategy(start_method="popen")
        try:
            outcome = Fabric(accelerator="cpu", **options).launch_all(WORKS[name])
        except Exception as error:
            outcome = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        sys.stdout.write(json.dumps([name, outcome]) + "\n")
        sys.stdout.flush()
