"""Local SGD: each rank trains on its own, and the weights are averaged every few steps.

Install this folder with pip, and then use `Fabric(strategy="local_sgd")` or `Fabric(strategy=LocalSGD(period=8))`.
"""

from collections import Counter

from fabricore.strategies import Strategy


class LocalSGD(Strategy):
    def __init__(self, period=4):
        super().__init__()
        self.period = period
        self.steps = Counter()

    def setup_module(self, module):
        for tensor in module.state_dict().values():
            self.collective.broadcast(tensor, src=0)
        return module

    def optimizer_step(self, optimizer, *args, **kwargs):
        result = super().optimizer_step(optimizer, *args, **kwargs)
        self.steps[optimizer] += 1
        if self.steps[optimizer] % self.period == 0:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    self.collective.all_reduce(parameter, op="mean")
        return result
