"""Comparing a function of strips with the same function of whole tensors, and two ordinary networks."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fabricore.spatial import SpatialTensor, shard


def draw(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def whole(result):
    return result.full_tensor() if isinstance(result, SpatialTensor) else result


def outcome(function, inputs, wrt, order):
    """The results, and the gradients up to `order` of a loss that weighs each of their elements differently."""
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple | list) else [results]
    found = terms = [whole(result) for result in results]
    for _ in range(order):
        losses = [(t.real.sin() * draw(*t.shape, seed=5).to(t.device)).sum() for t in terms if t.requires_grad]
        if not losses:
            break
        grads = torch.autograd.grad(sum(losses), wrt, create_graph=order > 1, allow_unused=True)
        terms = [torch.zeros_like(x.detach()) if g is None else g for g, x in zip(grads, wrt, strict=True)]
        terms = [whole(term) for term in terms]
        found = found + terms
    return results, found


def check(function, images, parameters=(), dim=-1, *, order=1, group=None, sharded=None, label="", **tolerances):
    """Check `function(*images, *parameters)` with the images cut along `dim`, and return what it gave for strips."""
    sides = []
    for is_cut in (False, True):
        inputs = [shard(x.detach(), dim, group) if is_cut else x.detach().clone() for x in images]
        inputs = [x.requires_grad_(image.requires_grad) for x, image in zip(inputs, images, strict=True)]
        inputs += parameters
        wrt = [x for x in inputs if x is not None and x.requires_grad]
        try:
            sides.append(outcome(sharded if is_cut and sharded else function, inputs, wrt, order))
        except Exception as error:
            raise AssertionError(f"{label} failed on {'strips' if is_cut else 'the whole'}") from error
    assert_close(sides[1][1], sides[0][1], equal_nan=True, msg=lambda text: f"{label}: {text}", **tolerances)
    return sides[1][0]


def double_conv(inputs, outputs, norm, mode):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode=mode),
        norm(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        norm(outputs),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    """`reentrant` turns activation checkpointing on, in one of its two kinds."""

    def __init__(self, width=4, norm=nn.BatchNorm2d, mode="zeros", reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        sizes = [(3, width), (width, 2 * width), (2 * width, 4 * width), (4 * width, 2 * width), (3 * width, width)]
        self.top, self.middle, self.bottom, self.rising, self.last = (double_conv(*s, norm, mode) for s in sizes)
        self.up = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.out = nn.Conv2d(width, 3, 1)

    def run(self, block, x):
        if self.reentrant is None or not self.training:
            return block(x)
        return checkpoint(block, x, use_reentrant=self.reentrant)

    def forward(self, x):
        top = self.top(x)
        middle = self.run(self.middle, F.max_pool2d(top, 2))
        x = self.up(self.run(self.bottom, F.avg_pool2d(middle, 2)))
        rows, columns = middle.size(2) - x.size(2), middle.size(3) - x.size(3)
        x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        x = self.run(self.rising, torch.cat([middle, x], dim=1))
        x = F.interpolate(x, size=top.shape[2:], mode="bilinear", align_corners=False)
        return self.out(self.last(torch.cat([top, x], dim=1)))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs, momentum=None)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(outputs, outputs, 1), nn.Sigmoid())
        projection = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        self.skip = nn.Identity() if stride == 1 else projection

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        out = out * self.gate(out)
        out += self.skip(x)
        return F.relu(out, inplace=True)


class ResNet(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 7, 2, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(Residual(4, 4, 1), Residual(4, 8, 2), Residual(8, 8, 2), nn.Dropout(dropout))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(8, 3))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def saved_bytes(model, forward):
    """The result of `forward()`, and the memory that autograd keeps for it, besides the model's own."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = forward()
    for tensor in model.state_dict().values():
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return result.detach(), sum(storage.nbytes() for storage in storages.values())
