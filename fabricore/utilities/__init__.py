"""The helpers that programs import from `lightning.fabric.utilities`, with its arguments and result keys."""

from fabricore.utilities.containers import AttributeDict, move_data_to_device
from fabricore.utilities.rank_zero import rank_zero_info, rank_zero_only, rank_zero_warn
from fabricore.utilities.throughput import Throughput, ThroughputMonitor, measure_flops

__all__ = [
    "AttributeDict",
    "Throughput",
    "ThroughputMonitor",
    "measure_flops",
    "move_data_to_device",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
]
