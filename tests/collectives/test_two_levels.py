"""Groups that span hosts. Here the ranks only say that they are on different ones; `test_clusters.py` has real ones."""

import contextlib
import math
import os
import signal
import socket
import struct
import time

import pytest
import torch
from conformance import check_everything

from fabricore.collectives.groups import resolve_communicator
from fabricore.collectives.world import World
from fabricore.errors import CollectiveTimeoutError, DesyncError, RankDiedError
from fabricore.transport.hierarchical import HierarchicalTransport
from support import cpu_fabric


def group_on(fabric, hosts):
    """A group of all ranks, each of which is on the host with its letter."""
    world, host = World.current(), hosts[fabric.global_rank]
    world.process = world.process._replace(network=host, pid_namespace=host)
    group = fabric.new_group(range(len(hosts)))
    assert isinstance(resolve_communicator(group).transport, HierarchicalTransport) == (len(set(hosts)) < len(hosts))
    return group


@pytest.mark.parametrize("hosts", ["abab", "abcdb"])
@pytest.mark.slow_unless("abab")
def test_conformance(hosts):
    def job(fabric):
        group = group_on(fabric, hosts)
        check_everything(group, fabric.global_rank)
        # Several chunks, and a last one that is shorter.
        large = torch.arange(2**21 + 5, dtype=torch.float64)
        assert torch.equal(group.all_reduce(large * fabric.global_rank), large * sum(range(len(hosts))))
        return group.all_reduce(torch.randn(70_000, generator=torch.Generator().manual_seed(fabric.global_rank)))

    first, *others = cpu_fabric(len(hosts)).launch_all(job)
    assert all(torch.equal(first, other) for other in others)


def writes():
    """How many times this process has written to a socket or file. Shared memory needs no system call."""
    with open("/proc/self/io") as file:
        return int(dict(line.split(": ") for line in file)["syscw"])


def test_messages_grow_with_the_hosts_and_not_with_the_ranks():
    def job(fabric):
        counts = {}
        for hosts in ("aabbccdd", "abcdefgh"):
            group = group_on(fabric, hosts)
            calls = {
                "barrier": group.barrier,
                "all_reduce": lambda: group.all_reduce(torch.ones(10_000)),  # noqa: B023
                "all_gather_object": lambda: fabric.all_gather_object(bytes(10_000), group=group),  # noqa: B023
            }
            for name, call in calls.items():
                fabric.barrier()
                before = writes()
                for _ in range(5):
                    call()
                counts[name, len(set(hosts))] = (writes() - before) / 5
        return fabric.all_reduce(counts, reduce_op="sum")

    counts = cpu_fabric(8).launch(job)
    # gloo writes up to three times for a message. A sum and an object each take a check and two more passes.
    for (name, hosts), count in counts.items():
        steps = {"barrier": 1, "all_reduce": 3, "all_gather_object": 3}[name]
        assert 0 < count <= 3 * steps * hosts * math.log2(hosts), (name, hosts)


@pytest.mark.distributed(world_size=2)
def test_a_waiting_rank_seldom_asks_the_store(fabric):
    fabric.new_group([0, 1])
    if fabric.is_global_zero:
        time.sleep(3)
    before = segments_sent()
    fabric.barrier()
    assert segments_sent() - before < 3 * 40


def segments_sent():
    """Over this process's TCP connections."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
            # `tcpi_segs_out` in Linux's `struct tcp_info`.
            total += struct.unpack_from("I", duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256), 136)[0]
    return total


@pytest.mark.parametrize("culprit", [2, 3], ids=["leader", "other"])
@pytest.mark.parametrize(
    ("fault", "error"), [("dies", RankDiedError), ("disagrees", DesyncError), ("is late", CollectiveTimeoutError)]
)
def test_faults_keep_their_names(culprit, fault, error):
    def job(fabric):
        group, is_culprit = group_on(fabric, "aabb"), fabric.global_rank == culprit
        resolve_communicator(group).timeout = 1 if fault == "is late" else 60
        if is_culprit and fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if is_culprit and fault == "is late":
            time.sleep(60)
        group.all_reduce(torch.ones(10**6 + is_culprit))

    with pytest.raises(error, match=f"rank {culprit}"):
        cpu_fabric(4).launch(job)
