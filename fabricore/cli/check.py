"""What `fabricore check` runs on every rank."""

import socket
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from fabricore._utils.text import name_bytes, name_ranks
from fabricore.fabric import Fabric

_BANDWIDTH_BYTES = 2**24  # Large enough that the time is that of moving bytes, and not of the call.
_LATENCY_REPEATS = 50  # Enough calls for a steady median.
_BANDWIDTH_REPEATS = 5  # Few, because each can take a second on a slow link.
_CHECKED_LENGTHS = (3, 2**16)  # In elements. Small tensors and large ones take different paths.


def examine(fabric: Fabric) -> tuple[str, bool]:
    """Return the report as text, and whether every collective gave the right result on every rank."""
    collective = fabric.strategy.collective
    ranks_by_node: dict[tuple[int, str], list[tuple[int, str]]] = {}
    for rank, (node, host, device) in enumerate(
        fabric.all_gather_object((fabric.node_rank, socket.gethostname(), str(fabric.device)))
    ):
        ranks_by_node.setdefault((node, host), []).append((rank, device))
    transport = {"shm": "shm (shared memory)", "torch": "torch (torch.distributed on gloo)"}.get(
        collective.transport, "none"
    )
    lines = [f"world size: {fabric.world_size}", f"torch: {torch.__version__}", "hosts and devices:"]
    for (node, host), members in ranks_by_node.items():
        devices = ", ".join(dict.fromkeys(device for _, device in members))
        lines.append(f"  node {node}, host {host}: {name_ranks(rank for rank, _ in members)} on {devices}")
    lines += [f"transport: {transport}", f"backend: {dist.get_backend()}", "collectives:"]

    by_rank = fabric.all_gather_object(_verify(fabric))
    for name in by_rank[0]:
        wrong = [rank for rank, results in enumerate(by_rank) if not results[name]]
        lines.append(f"  {name:<20}{f'WRONG on {name_ranks(wrong)}' if wrong else 'ok'}")

    small, large = torch.zeros(1, device=fabric.device), torch.zeros(_BANDWIDTH_BYTES // 4, device=fabric.device)
    # `item` waits for the device, so that the time is that of the collective and not of queueing it.
    barrier = _median_seconds(fabric.barrier, _LATENCY_REPEATS)
    reduce = _median_seconds(lambda: collective.all_reduce(small).item(), _LATENCY_REPEATS)
    bulk = _median_seconds(lambda: collective.all_reduce(large)[0].item(), _BANDWIDTH_REPEATS)
    passed = all(all(results.values()) for results in by_rank)
    lines += [
        f"latency: barrier {barrier * 1e6:.1f} us, all_reduce of 4 B {reduce * 1e6:.1f} us",
        f"bandwidth: all_reduce of {name_bytes(_BANDWIDTH_BYTES)} at {_BANDWIDTH_BYTES / bulk / 1e9:.2f} GB/s",
        "All checks passed." if passed else "Some checks FAILED.",
    ]
    return "\n".join(lines), passed


def _verify(fabric: Fabric) -> dict[str, bool]:
    """Call every collective, and return by name whether its result on this rank was the expected one."""
    collective, me, ranks = fabric.strategy.collective, fabric.global_rank, range(fabric.world_size)
    last, total = ranks[-1], sum(ranks)
    results: dict[str, bool] = {}
    for length in _CHECKED_LENGTHS:

        def full(value: int, length: int = length) -> torch.Tensor:
            return torch.full((length,), value, dtype=torch.float64, device=fabric.device)

        def each() -> list[torch.Tensor]:
            return [full(me + rank) for rank in ranks]

        before, after = (me - 1) % len(ranks), (me + 1) % len(ranks)
        # For each collective, the tensors that it gave and the value that each should be filled with.
        outcomes = {
            "broadcast": ([collective.broadcast(full(me), last)], [last]),
            "all_reduce": ([collective.all_reduce(full(me))], [total]),
            "reduce": ([collective.reduce(full(me), last)], [total if me == last else me]),
            "all_gather": (collective.all_gather(each(), full(-me)), [-rank for rank in ranks]),
            "gather": (collective.gather(full(-me), each() if me == 0 else None), [-rank for rank in ranks if me == 0]),
            "scatter": ([collective.scatter(full(-1), each(), last)], [last + me]),
            "reduce_scatter": ([collective.reduce_scatter(full(-1), each())], [total + me * len(ranks)]),
            "all_to_all": (collective.all_to_all([full(-1) for _ in ranks], each()), [me + rank for rank in ranks]),
            "exchange": (list(collective.exchange({after: full(me)}, {before: full(-1)}).values()), [before]),
        }
        if last:
            # A chain from the first rank to the last.
            received = collective.recv(full(-1), before) if me else full(last)
            if me != last:
                collective.send(full(me), after)
            outcomes["send and recv"] = ([received], [before])
        for name, (tensors, values) in outcomes.items():
            is_right = all(torch.equal(tensor, full(value)) for tensor, value in zip(tensors, values, strict=True))
            results[name] = results.get(name, True) and is_right
    collective.barrier()
    collective.monitored_barrier()
    return {
        **results,
        "all_gather_object": fabric.all_gather_object({"rank": me}) == [{"rank": rank} for rank in ranks],
        "gather_object": fabric.gather_object(me) == (list(ranks) if me == 0 else None),
        "broadcast (object)": fabric.broadcast([me], last) == [last],
        "scatter_object": fabric.scatter_object([-rank for rank in ranks]) == -me,
    }


def _median_seconds(function: Callable[[], object], repeats: int) -> float:
    samples = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)
