"""Timing contenders in turns, and the rows of the report."""

import statistics
import time
from dataclasses import dataclass

import torch.distributed as dist


@dataclass
class Row:
    """Samples of fabricore and of one peer, in seconds or bytes.

    The ratio is the peer's median over ours and should be at least `target`. With `at_most` it is ours over the
    peer's and should be at most `target`.
    """

    work: str
    peer: str
    ours: list[float]
    theirs: list[float]
    target: float | None = None
    at_most: bool = False
    unit: str = "s"
    # Rows with a size in bytes are drawn in the plot instead of listed in the table.
    size: int | None = None

    @property
    def ratio(self):
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        return ours / theirs if self.at_most else theirs / ours

    @property
    def is_met(self):
        return self.target is None or (self.ratio <= self.target if self.at_most else self.ratio >= self.target)


def interleave(contenders, rounds=9, seconds=0.05, together=True):
    """Seconds a call for each of `{name: function}`, one sample a round. They take turns, so noise hits all alike.

    Every rank of torch's default group calls this alike. With `together=False` this process is on its own.
    """
    together = together and dist.is_initialized()
    repeats = {}
    for name, function in contenders.items():
        function()
        count = [max(1, int(seconds / _time(function, 3 if seconds else 0, together)))]
        if together:
            dist.broadcast_object_list(count)
        repeats[name] = count[0]
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            samples[name].append(_time(function, repeats[name], together))
    return samples


def _time(function, repeats, together):
    if not repeats:
        return 1.0
    if together:
        dist.barrier()
        # Untimed: ranks leave gloo's barrier far apart, and the last contender has left caches and free pages cold.
        function()
    began = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - began) / repeats


def rows_against(work, samples, targets, **options):
    """One row for each `{peer: target}`, against the contender called "fabricore"."""
    return [Row(work, peer, samples["fabricore"], samples[peer], target, **options) for peer, target in targets.items()]
