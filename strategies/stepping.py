"""How `fabric.steps` divides a step among the ranks of a strategy."""

import functools

from fabricore.collectives.communicator import Communicator
from fabricore.data.loader import FabricDataLoader
from fabricore.steps.accumulation import Accumulation, Layout
from fabricore.steps.step import Steps
from fabricore.strategies.base import Strategy
from fabricore.strategies.ddp import DDPStrategy


def make_steps(strategy: Strategy, loader: FabricDataLoader, micro_batches: int) -> Steps:
    context = strategy.context

    def start(layout: Layout) -> Accumulation:
        parameters = context.gradients.current_parameters()
        return Accumulation(layout, strategy.precision, parameters, micro_batches, strategy.root_device)

    return Steps(loader, micro_batches, context.accumulator, functools.partial(_layout_of, strategy), start)


def _layout_of(strategy: Strategy) -> Layout:
    shards = (strategy.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    if shards == 1:
        return Layout(1, Communicator.solo())
    if isinstance(strategy, DDPStrategy) and len(strategy._groups) == 1 and not strategy.context.passes_communicate:
        averager = strategy._groups[0].averager
        if averager is not None and averager.communicator.size == shards:
            return Layout(shards, averager.communicator, averager)
    return Layout(shards, strategy.context.communicator())
