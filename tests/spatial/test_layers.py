"""Drawn shapes of the other windowed layers. A warning would fail these, so none of them gathers."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fabricore.spatial import SpatialTensor
from strips import check, draw


def numbers(rng, axes, low, high):
    return [rng.randint(low, high) for _ in range(axes)]


def transposed(rng, axes):
    stride, dilation = numbers(rng, axes, 1, 3), numbers(rng, axes, 1, 2)
    extra = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    options = {"stride": stride, "padding": numbers(rng, axes, 0, 2), "output_padding": extra, "dilation": dilation}
    layer = partial(getattr(F, f"conv_transpose{axes}d"), groups=(groups := rng.choice([1, 2])), **options)
    return layer, [draw(2, 3, *numbers(rng, axes, 1, 4)), draw(3 * groups)]


def pooling(rng, axes):
    kernel = numbers(rng, axes, 1, 4)
    options = {
        "kernel_size": kernel,
        "padding": [rng.randint(0, k // 2) for k in kernel],
        "ceil_mode": rng.random() < 0.5,
    }
    options.update({"stride": numbers(rng, axes, 1, 3)} if rng.random() < 0.8 else {})
    if rng.random() < 0.5:
        return partial(getattr(F, f"max_pool{axes}d"), dilation=rng.choice([1, 1, 2]), **options), []
    options.update({"divisor_override": 3} if axes > 1 and rng.random() < 0.2 else {})
    return partial(getattr(F, f"avg_pool{axes}d"), count_include_pad=rng.random() < 0.5, **options), []


def adaptive(rng, axes):
    if rng.random() < 0.4:
        return partial(getattr(F, f"adaptive_max_pool{axes}d"), output_size=1), []
    sizes = [rng.choice([1, 1, 2, 3, 7, None if axes > 1 else 5]) for _ in range(axes)]
    return partial(getattr(F, f"adaptive_avg_pool{axes}d"), output_size=sizes), []


def resizing(rng, axes):
    mode = rng.choice(["nearest", "nearest-exact", *[["linear", "bilinear", "trilinear"][axes - 1]] * 2])
    options = rng.choice(
        [
            {"size": numbers(rng, axes, 1, 25)},
            {"scale_factor": rng.choice([2, 2, 3, 4])},
            {"scale_factor": [rng.choice([0.5, 1.5, 2.0, 2.7]) for _ in range(axes)]},
            {"scale_factor": 1.7, "recompute_scale_factor": True},
        ]
    )
    if axes == 2 and rng.random() < 0.1:
        return partial(F.interpolate, scale_factor=rng.choice([2, 3]), mode="bicubic"), []
    return partial(
        F.interpolate, mode=mode, align_corners=rng.random() < 0.4 if "linear" in mode else None, **options
    ), []


def padding(rng, axes):
    mode = rng.choice(["constant", "reflect", "replicate", "circular"])
    if mode == "constant":
        return partial(F.pad, pad=numbers(rng, 2 * rng.randint(1, axes), -1, 4), value=rng.choice([None, 1.5])), []
    return partial(F.pad, pad=numbers(rng, 2 * axes, 0, 3), mode=mode), []


def is_valid(layer, image, parameters):
    """Torch itself refuses some of the drawn shapes, and a dilated window can miss the image altogether."""
    try:
        result = layer(image, *parameters)
    except (RuntimeError, ValueError):
        return False
    return result.numel() > 0 and bool(result.isfinite().all())


@pytest.mark.parametrize("kind", [transposed, pooling, adaptive, resizing, padding])
@pytest.mark.distributed(world_size=[2, 3, 4])
def test_drawn_layers_equal_the_unsharded(fabric, kind):
    rng, checked = random.Random(fabric.world_size), 0
    while checked < 50:
        axes = rng.choice([1, 2, 2, 3])
        dim, sizes = rng.randrange(-axes, 0), numbers(rng, axes, 3, 6)
        sizes[dim] = rng.choice([rng.randint(1, 4), rng.randint(5, 23)])
        # Rounding makes ties, which must give their gradient to the same position.
        image = draw(2, 2, *sizes, seed=checked).round(decimals=rng.choice([0, 9]))
        layer, parameters = kind(rng, axes)
        if is_valid(layer, image, parameters):
            checked += 1
            tensors = [tensor.requires_grad_() for tensor in (image, *parameters)]
            label = f"{layer} of {tuple(image.shape)}, dim={dim}"
            (result,) = check(layer, tensors[:1], tensors[1:], dim, order=1 + (checked % 10 == 0), label=label)
            # An axis of length 1 may be gathered.
            assert isinstance(result, SpatialTensor) or kind is adaptive or sizes[dim] == 1


@pytest.mark.distributed(world_size=3)
def test_resizing_in_float32_picks_the_same_pixels(fabric):
    image = draw(1, 2, 3, 334, dtype=torch.float32).requires_grad_()
    for mode in ("nearest", "nearest-exact", "bilinear"):
        for options in ({"size": (5, 1001)}, {"scale_factor": 3}, {"scale_factor": 0.7}, {"scale_factor": 2}):
            check(partial(F.interpolate, mode=mode, **options), [image], rtol=0, atol=1e-3, label=f"{mode} {options}")


@pytest.mark.parametrize("width", [2, 11])
@pytest.mark.distributed(world_size=3)
def test_norms_and_their_running_statistics(fabric, width):
    makers = [
        lambda: torch.nn.BatchNorm2d(4),
        lambda: torch.nn.BatchNorm2d(4, affine=False, momentum=None),
        lambda: torch.nn.BatchNorm2d(4, track_running_stats=False),
        lambda: torch.nn.InstanceNorm2d(4),
        lambda: torch.nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        lambda: torch.nn.GroupNorm(2, 4),
        lambda: torch.nn.GroupNorm(1, 4, affine=False),
        lambda: torch.nn.LayerNorm([4, 3, width]),
    ]
    for make in makers:
        reference, layer = make().double(), make().double()
        for index, parameter in enumerate(layer.parameters()):
            parameter.data = draw(*parameter.shape, seed=index)
        reference.load_state_dict(layer.state_dict())

        def through(module):
            names = [name for name, _ in module.named_parameters()]
            return lambda x, *values: torch.func.functional_call(module, dict(zip(names, values, strict=True)), x)

        for step, training in enumerate([True, True, False]):
            image = (draw(2, 4, 3, width, seed=step) + torch.arange(width) + 30).requires_grad_()
            parameters = list(layer.parameters())
            sharded = through(layer.train(training))
            check(through(reference.train(training)), [image], parameters, sharded=sharded, order=2, label=str(layer))
            torch.testing.assert_close(layer.state_dict(), reference.state_dict())
