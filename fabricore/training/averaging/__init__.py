"""Averaging gradients over replicas, however they were computed.

torch's reducer is armed by the forward pass, and so misses whatever goes round it. Here each parameter has a hook, and
the ranks tell each other at the end of a backward pass which parameters got gradients. A mean of means is the same
mean, so a gradient can always be averaged once more, and a wrong prediction of a pass only costs time.
"""
