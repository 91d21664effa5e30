"""A long run under CPU contention: launches with random kills, then verified collectives. Every count must be zero."""

import argparse
import faulthandler
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from checked_calls import COLLECTIVES
from fabricore import Fabric
from fabricore.errors import CollectiveTimeoutError, RankDiedError
from fabricore.launch.forkserver.client import idle_server_pid
from fabricore.testing import assert_no_leaks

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


def soak(launches, collectives):
    names = "hangs,wrong values,wrong errors,leaked processes,leaked descriptors,leaked segments,leaked memory"
    faults = Counter(dict.fromkeys(names.split(","), 0))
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
    arguments = parser.parse_args()
    # Hand large blocks back at once, so that resident memory shows leaks and not the allocator's moods.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", MALLOC_TRIM_THRESHOLD_="131072")
    burn = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"
    burners = [subprocess.Popen([sys.executable, "-c", burn]) for _ in range(max(1, os.cpu_count() // 2))]
    try:
        faults = soak(arguments.launches, arguments.collectives)
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
    for name, count in faults.items():
        print(f"{name}: {count}")
    return 1 if any(faults.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
