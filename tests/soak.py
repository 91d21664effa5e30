"""A long run under CPU contention: random kills, read errors, failed runs and suspensions, and verified collectives.

Every count must be zero.
"""

import argparse
import contextlib
import errno
import faulthandler
import gc
import itertools
import logging
import os
import random
import runpy
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import torch

from checked_calls import COLLECTIVES
from fabricore import Fabric
from fabricore.collectives.world import World
from fabricore.errors import CollectiveTimeoutError, DesyncError, DivergenceError, RankDiedError
from fabricore.launch.forkserver.client import idle_server_pid
from fabricore.testing import assert_no_leaks
from read_errors import failing_reads

HANG = 60
# Allocators keep some of what they were given. A leak of even 10 bytes a collective would pass this.
MEMORY_SLACK = 8 * 2**20


def resident(pid="self"):
    gc.collect()
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def segment_bytes():
    status = os.statvfs("/dev/shm")
    return (status.f_blocks - status.f_bfree) * status.f_frsize


def talk(fabric, draw, count):
    """How many of `count` random collectives gave a wrong value."""
    wrong, calls = 0, list(COLLECTIVES.values())
    for _ in range(count):
        length = draw.choices([1, 50, 10_000, 300_000], [700, 280, 19, 1])[0]
        try:
            draw.choice(calls)(fabric, length, draw.randrange(fabric.world_size))
        except AssertionError:
            wrong += 1
    return wrong


def talk_until_killed(fabric, seed, victim, delay):
    draw = random.Random(seed)
    if fabric.global_rank == victim:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    while not talk(fabric, draw, 20):
        if victim is None:
            return "right"
    raise AssertionError("a wrong value")


def talk_at_length(fabric, count):
    draw = random.Random(0)
    wrong = talk(fabric, draw, min(count // 10, 20_000))
    before = resident(), descriptors()
    wrong += talk(fabric, draw, count - min(count // 10, 20_000))
    return wrong, resident() - before[0], descriptors() - before[1]


def groups_come_and_go(fabric, count):
    """How many sums were wrong, and how many keys, bytes and descriptors were gained."""
    store, wrong = World.current().connection.store, 0
    for cycle in range(-20, count):
        if cycle == 0:
            before = store.num_keys(), resident(), descriptors()
        group = fabric.new_group()
        wrong += group.all_reduce(torch.tensor(cycle)).item() != cycle * fabric.world_size
        group.teardown()
    fabric.barrier()
    return wrong, store.num_keys() - before[0], resident() - before[1], descriptors() - before[2]


def one_launch(seed, faults):
    draw = random.Random(seed)
    os.environ["FABRICORE_TRANSPORT"] = draw.choice(["shm", "torch"])
    size = draw.randint(2, 4)
    victim = draw.randrange(size) if draw.random() < 0.9 else None
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=size, timeout=HANG)
    try:
        with assert_no_leaks():
            try:
                outcome = fabric.launch(talk_until_killed, seed, victim, draw.uniform(0, 0.05))
            except Exception as error:
                outcome = error
    except AssertionError as leak:
        faults["leaked segments" if "segment" in str(leak) else "leaked processes"] += 1
        print(f"launch {seed}: {leak}")
    if not (outcome == "right" if victim is None else isinstance(outcome, RankDiedError) and outcome.rank == victim):
        kinds = {CollectiveTimeoutError: "hangs", AssertionError: "wrong values"}
        faults[kinds.get(type(outcome), "wrong errors")] += 1
        print(f"launch {seed}: {outcome!r}")


def newest_step(folder):
    return max((int(path.stem[5:]) for path in folder.glob("checkpoints/step-*")), default=0)


def train_until_killed(fabric, train, folder, kills):
    """Each start but the last kills a rank at a random moment: in its restore, in a step or in a save."""
    draw, is_first_step = random.Random(fabric.restart_count), True

    def log(event):
        with open(folder / "times", "a") as file:
            file.write(f"{event} {time.monotonic()}\n")

    def die():
        log("kill")
        os.kill(os.getpid(), signal.SIGKILL)

    def after_step(step):
        nonlocal is_first_step
        if step == newest + steps_to_live and is_victim and not is_early:
            threading.Timer(draw.uniform(0, 0.3), die).start()
        if is_first_step and fabric.is_global_zero:
            log("step" if step == newest + 1 else "lost")
        is_first_step, countdown[0] = False, -1

    is_doomed, is_early = fabric.restart_count < kills, draw.random() < 0.15
    # With a time alone, a slow strategy on a busy machine would never reach a save, and so never restore.
    steps_to_live = draw.randint(1, 12)
    is_victim = is_doomed and fabric.global_rank == draw.randrange(fabric.world_size)
    if is_victim and is_early:
        threading.Timer(draw.uniform(0, 0.3), die).start()
    # Nothing is being written now. A rank that is killed early may die in this call.
    newest = fabric.broadcast(newest_step(folder))
    # A run that is to be killed must not end first.
    last = 10**7 if is_doomed else newest + 50
    for fails in (True, False):
        # Most starts first meet an error at one of the reads of their restore, on one rank.
        countdown = [draw.randint(1, 150) if fabric.global_rank == draw.randrange(fabric.world_size) and fails else -1]
        error = draw.choice([OSError(errno.EIO, "injected"), TimeoutError("injected"), MemoryError("injected")])
        try:
            with failing_reads(folder / "checkpoints", countdown, error):
                return train(fabric, folder / "checkpoints", last, 5, after_step)
        except (OSError, MemoryError) as raised:
            if "injected" not in str(raised):
                raise
            if fabric.is_global_zero:
                log("error")


def survive_kills(strategy, kills, faults):
    train = runpy.run_path(str(Path(__file__).parent.parent / "docs/examples/preemptible.py"))["train"]

    os.environ["FABRICORE_TRANSPORT"] = "shm"
    logging.getLogger("fabricore").setLevel(logging.ERROR)
    fabric = Fabric(accelerator="cpu", strategy=strategy, devices=2, timeout=HANG, max_restarts=kills)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        killed = fabric.launch(train_until_killed, train, folder, kills)
        steps = newest_step(folder)
        unbroken = fabric.launch(train, folder / "unbroken", steps, 10**7)
        faults["wrong values"] += not all(map(torch.equal, killed.parameters(), unbroken.parameters()))
        faults["leftover files"] += len(os.listdir(folder / "checkpoints")) - 2
        events = [line.split() for line in (folder / "times").read_text().splitlines()]
    errors = sum(event == "error" for event, _ in events)
    faults["runs that lost a checkpoint"] += sum(event == "lost" for event, _ in events)
    events = [event for event in events if event[0] != "error"]
    gaps = [float(b[1]) - float(a[1]) for a, b in itertools.pairwise(events) if (a[0], b[0]) == ("kill", "step")]
    count, median = sum(event == "kill" for event, _ in events), statistics.median(gaps)
    print(f"{strategy}: {count} kills and {errors} read errors in {steps} steps")
    print(f"  from a kill to the next step {median:.2f} s, at most {max(gaps):.2f} s")


def train_by_steps(fabric, folder, last, kill=None):
    """`kill` is a rank, and how long after the start of its restore it dies. Returns the weights after step `last`."""
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    fabric.seed_everything(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 8))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randn(101, 8), 3, shuffle=True))
    state, checkpoints = {"model": model, "optimizer": optimizer, "loader": loader}, fabric.checkpoints(folder, keep=2)
    if kill and fabric.global_rank == kill[0]:
        threading.Timer(kill[1], os.kill, (os.getpid(), signal.SIGKILL)).start()
    done = checkpoints.restore(state) or 0
    while True:
        for step in fabric.steps(loader, 5):
            optimizer.zero_grad()
            for x in step:
                fabric.backward((model(x + torch.randn_like(x)) - x).square().mean(), weight=(x > 0).sum())
            optimizer.step()
            if (done := done + 1) == last:
                return model.state_dict()
            if kill and done % 3 == 0:
                checkpoints.save(state, done)


def survive_resizes(kills, faults):
    """After each kill the run goes on with another number of ranks, and must end with the bits of one device."""
    draw, size = random.Random(0), 1
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # The fork server learns what to import ahead only from ranks that end well.
        Fabric(accelerator="cpu", strategy="ddp", devices=1).launch(train_by_steps, folder / "other", 1)
        for kills_left in range(kills, -1, -1):
            size = draw.choice([other for other in (1, 2, 3, 4) if other != size])
            fabric, last = (
                Fabric(accelerator="cpu", strategy="ddp", devices=size, timeout=HANG),
                newest_step(folder) + 20,
            )
            if not kills_left:
                result = fabric.launch(train_by_steps, folder / "checkpoints", last)
                break
            with contextlib.suppress(RankDiedError):
                fabric.launch(
                    train_by_steps, folder / "checkpoints", None, (draw.randrange(size), draw.uniform(0, 0.7))
                )
        unbroken = Fabric(accelerator="cpu", strategy="ddp", devices=1).launch(train_by_steps, folder / "other", last)
    faults["wrong values"] += not all(map(torch.equal, result.values(), unbroken.values()))
    faults["runs that lost a checkpoint"] += last < 20 + kills
    print(f"steps: {kills} kills in {last} steps, each followed by another number of ranks")


def set_up_training(fabric):
    torch.manual_seed(0)
    model = fabric.local.model = fabric.setup(torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3))))
    fabric.local.optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters()))


def train_until_disturbed(fabric, seed, caller):
    """Some rank raises at a random instant, interrupts the caller then, or makes a call of its own."""
    draw, local = random.Random(seed), fabric.local
    victim, kind, delay = draw.randrange(fabric.world_size), draw.randrange(3), draw.uniform(0.001, 0.1)
    strays = []
    if fabric.global_rank == victim:
        actions = [lambda *_: {}["key"], lambda *_: os.kill(caller, signal.SIGINT), lambda *_: strays.append(True)]
        signal.signal(signal.SIGALRM, actions[kind])
        signal.setitimer(signal.ITIMER_REAL, delay)
    try:
        while not talk(fabric, draw, 2):
            local.optimizer.zero_grad()
            fabric.backward(local.model(torch.full((4, 300), fabric.global_rank + 1.0)).square().mean())
            local.optimizer.step()
            if strays:
                fabric.barrier("stray")
    finally:
        # A run that is refused ends before its alarm, which would then disturb the next one.
        signal.setitimer(signal.ITIMER_REAL, 0)
    raise AssertionError("a wrong value")


def survive_failed_runs(runs, faults):
    """Lasting ranks come out of every failure with their groups right and their replicas alike."""
    for transport, strategy, size in [("shm", "ddp", 3), ("torch", "ddp", 2), ("shm", "fsdp", 2)]:
        os.environ["FABRICORE_TRANSPORT"] = transport
        with Fabric(accelerator="cpu", strategy=strategy, devices=size, timeout=HANG).start() as ranks:
            ranks.run(set_up_training)
            for seed in range(runs):
                try:
                    ranks.run(train_until_disturbed, seed, os.getpid())
                except (KeyError, KeyboardInterrupt, DesyncError):
                    pass
                except DivergenceError:
                    # The last failure came when only some ranks had stepped their shards, and this run is refused.
                    faults["wrong errors"] += strategy != "fsdp"
                    ranks.run(set_up_training)
                except Exception as error:
                    faults["wrong errors"] += 1
                    print(f"run {seed} of {strategy} on {transport}: {error!r}")
                faults["wrong values"] += ranks.run(lambda fabric: talk(fabric, random.Random(0), 5))
                if strategy == "ddp":
                    ranks.run(lambda fabric: fabric.check_replicas(fabric.local.model, fabric.local.optimizer))


def talk_through_suspensions(fabric, count):
    """Each time, all ranks are stopped in the midst of their calls for longer than their timeout."""
    pids, draw, wrong = fabric.all_gather_object(os.getpid()), random.Random(0), 0
    script = 'sleep 0.1; kill -STOP "$@"; sleep 3; kill -CONT "$@"'
    for _ in range(count):
        stopper = subprocess.Popen(["sh", "-c", script, "sh", *map(str, pids)]) if fabric.is_global_zero else None
        while fabric.broadcast(stopper and stopper.poll() is None):
            time.sleep(0.1 * fabric.global_rank)
            wrong += talk(fabric, draw, 5)
    return wrong


def survive_suspensions(count, faults):
    for transport in ("shm", "torch"):
        os.environ["FABRICORE_TRANSPORT"] = transport
        try:
            faults["wrong values"] += Fabric(accelerator="cpu", devices=2, timeout=2).launch(
                talk_through_suspensions, count
            )
        except CollectiveTimeoutError as error:
            faults["wrong errors"] += 1
            print(error)


def soak(launches, collectives, kills):
    names = "hangs,wrong values,wrong errors,leaked processes,leaked descriptors,leaked segments,leaked memory"
    faults = Counter(
        dict.fromkeys([*names.split(","), "leaked store keys", "leftover files", "runs that lost a checkpoint"], 0)
    )
    for strategy in ("ddp", "fsdp") if kills else ():
        survive_kills(strategy, kills, faults)
    survive_resizes(kills, faults)
    survive_failed_runs(launches // 10, faults)
    survive_suspensions(launches // 100, faults)
    for seed in range(-5, 0):
        one_launch(seed, faults)
    watched = ["self", idle_server_pid()]
    time.sleep(0.5)  # The fork server closes its end of a launch just after the caller has gone on.
    before, segments = {pid: (resident(pid), descriptors(pid)) for pid in watched}, segment_bytes()
    for seed in range(launches):
        faulthandler.dump_traceback_later(3 * HANG, exit=True)
        one_launch(seed, faults)
    faulthandler.cancel_dump_traceback_later()
    time.sleep(0.5)
    growth = [(resident(pid) - memory, descriptors(pid) - count) for pid, (memory, count) in before.items()]

    for transport, size, share in [("shm", 2, 0.7), ("shm", 3, 0.25), ("torch", 3, 0.05)]:
        os.environ["FABRICORE_TRANSPORT"] = transport
        fabric = Fabric(accelerator="cpu", strategy="ddp", devices=size, timeout=HANG)
        try:
            for wrong, *grown in fabric.launch_all(talk_at_length, round(collectives * share)):
                faults["wrong values"] += wrong
                growth.append(grown)
        except CollectiveTimeoutError as error:
            faults["hangs"] += 1
            print(error)
    for transport in ("shm", "torch"):
        os.environ["FABRICORE_TRANSPORT"] = transport
        fabric = Fabric(accelerator="cpu", strategy="ddp", devices=3, timeout=HANG)
        for wrong, keys, *grown in fabric.launch_all(groups_come_and_go, launches):
            faults["wrong values"] += wrong
            # The event log takes one more key for every hundred events or so.
            faults["leaked store keys"] += keys > 10 + launches // 20
            growth.append(grown)
    faults["leaked memory"] += sum(memory > MEMORY_SLACK for memory, _ in growth)
    faults["leaked descriptors"] += sum(max(0, count) for _, count in growth)
    faults["leaked segments"] += segment_bytes() > segments
    most = max(memory for memory, _ in growth) / 2**20
    print(f"{launches} launches, {collectives} collectives; most memory gained by a process: {most:.1f} MiB")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=1000)
    parser.add_argument("--collectives", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=100, help="of a training run, for each of DDP and FSDP")
    arguments = parser.parse_args()
    # A shell's background job ignores SIGINT, and some runs here end by it alone.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Hand large blocks back at once, so that resident memory shows leaks and not the allocator's moods.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", MALLOC_TRIM_THRESHOLD_="131072")
    burn = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"
    burners = [subprocess.Popen([sys.executable, "-c", burn]) for _ in range(max(1, os.cpu_count() // 2))]
    try:
        faults = soak(arguments.launches, arguments.collectives, arguments.kills)
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
    for name, count in faults.items():
        print(f"{name}: {count}")
    return 1 if any(faults.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
