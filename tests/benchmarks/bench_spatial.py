"""Strips against the whole image in one process, with one thread a rank."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fabricore import Fabric
from fabricore.spatial import convolution
from harness import Row, interleave, rows_against


def convolution_speed(fabric):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    image, grad = torch.randn(2, 1, 32, 256, 512)
    layer = torch.nn.Conv2d(32, 32, 3)

    def both_passes(convolve, x, grad):
        output = convolve(x, layer.weight, layer.bias, padding=1)
        return output, *torch.autograd.grad(output, [x, layer.weight, layer.bias], grad)

    on_strips = convolution, fabric.strategy.shard(image).requires_grad_(), fabric.strategy.shard(grad)
    on_whole = F.conv2d, image.requires_grad_(), grad
    output, of_input, *of_parameters = both_passes(*on_strips)
    found = output.full_tensor(), of_input.full_tensor(), *of_parameters
    assert_close(found, both_passes(*on_whole), rtol=1e-3, atol=2e-2)

    def alone():
        # The other rank sleeps in the barrier that starts the next sample.
        if fabric.is_global_zero:
            both_passes(*on_whole)

    samples = interleave({"fabricore": lambda: both_passes(*on_strips), "one process": alone}, rounds=15, seconds=0.3)
    return rows_against("3x3 convolution of 32x256x512, forward and backward, 2 ranks", samples, {"one process": 1.7})


def saved_activations(fabric):
    from strips import UNet, saved_bytes

    torch.manual_seed(0)
    model, image = fabric.setup(UNet(width=16)), torch.randn(1, 3, 256, 512)
    strips = fabric.strategy.shard(image)
    loss, ours = saved_bytes(model, lambda: F.mse_loss(model(strips), strips))
    expected, theirs = saved_bytes(model, lambda: F.mse_loss(model(image), image))
    assert_close(loss, expected, rtol=1e-4, atol=0)
    work = f"Saved activations of a U-Net on the fullest of {fabric.world_size} ranks"
    fullest = fabric.all_reduce(ours, reduce_op="max").item()
    return [Row(work, "one process", [fullest], [theirs], 1.2 / fabric.world_size, at_most=True, unit="B")]


def measure():
    # The network is that of the tests.
    sys.path.append(str(Path(__file__).parent.parent))
    works = (convolution_speed, 2), (saved_activations, 2), (saved_activations, 4)
    return [
        row
        for work, ranks in works
        for row in Fabric(accelerator="cpu", strategy="spatial", devices=ranks).launch(work)
    ]
