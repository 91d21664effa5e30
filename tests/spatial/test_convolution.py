import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fabricore.errors import DesyncError
from fabricore.spatial import SpatialTensor, convolution, halo_exchange, replicated, shard
from strips import check, draw
from support import cpu_fabric

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


def draw_layer(rng, dtype=torch.float64):
    """An image, a weight, a bias, the other arguments, and the dimension to cut."""
    axes, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2])
    dim = rng.randrange(-axes, 0)
    kernel, dilation, stride = ([rng.randint(1, most) for _ in range(axes)] for most in (5, 3, 3))
    sides = [rng.randint(0, 5) for _ in range(axes)]
    extents = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = rng.choice([sides, sides, [extent // 2 for extent in extents], "same", "valid"])
    margins = {"same": extents, "valid": [0] * axes}[padding] if isinstance(padding, str) else padding
    sizes = [max(extent - 2 * margin, 1) + rng.randint(0, 2) for extent, margin in zip(extents, margins, strict=True)]
    # From strips that are thinner than their halos to ones that are much wider.
    sizes[dim] += rng.choice([0, 0, rng.randint(1, 12), rng.randint(100, 200) if axes < 3 else 3])
    image = draw(*rng.choice([[2], [2], [1], []]), 2 * groups, *sizes, seed=rng.randrange(99), dtype=dtype)
    if image.ndim == axes + 2 > 3 and rng.random() < 0.3:
        image = image.contiguous(memory_format=torch.channels_last if axes == 2 else torch.channels_last_3d)
    weight = draw(3 * groups, 2, *kernel, seed=1, dtype=dtype).requires_grad_(rng.random() < 0.8)
    bias = draw(3 * groups, seed=2, dtype=dtype).requires_grad_() if rng.random() < 0.7 else None
    options = {"stride": 1 if padding == "same" else stride, "padding": padding, "dilation": dilation, "groups": groups}
    return image.requires_grad_(rng.random() < 0.8), weight, bias, options, dim


def check_layers(count, seed, dtype=torch.float64, device="cpu", **settings):
    rng = random.Random(seed)
    for index in range(count):
        image, weight, bias, options, dim = draw_layer(rng, dtype)
        reference = getattr(F, f"conv{weight.ndim - 2}d")
        (result,) = check(
            lambda *tensors, reference=reference, options=options: reference(*tensors, **options),
            [image.to(device)],
            [weight.to(device), None if bias is None else bias.to(device)],
            dim,
            sharded=lambda *tensors, options=options: convolution(*tensors, **options),
            label=f"layer {index}: {tuple(image.shape)} * {tuple(weight.shape)}, {options}, dim={dim}",
            **settings,
        )
        assert isinstance(result, SpatialTensor) and result.split_dim == image.ndim + dim


@pytest.mark.distributed(world_size=[1, 2, 3, 4])
def test_drawn_layers_equal_the_unsharded(fabric):
    check_layers(80, fabric.world_size)
    check_layers(20, 10 + fabric.world_size, order=2, rtol=1e-6, atol=1e-6)
    check_layers(15, 20 + fabric.world_size, torch.float32, rtol=1e-3, atol=1e-2)
    check_layers(5, 30 + fabric.world_size, torch.complex128)


@pytest.mark.distributed(world_size=4)
def test_in_a_subgroup(fabric, transport):
    group = fabric.new_group([1, 2, 3])
    if group.rank >= 0:
        check_layers(10, 7, group=group)


@pytest.mark.gpu
@pytest.mark.distributed(world_size=2, accelerator="cuda")
def test_on_gpus(fabric):
    check_layers(40, 8, device=fabric.device)


@pytest.mark.distributed(world_size=2)
def test_autocast_and_channels_last(fabric):
    weight, bias = (draw(*shape, dtype=torch.float32).requires_grad_() for shape in ((4, 3, 3, 3), (4,)))
    for width in (7, 64):
        image = draw(2, 3, 5, width, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
        layer = torch.autocast("cpu")(lambda *tensors: F.conv2d(*tensors, padding=1))
        (result,) = check(layer, [image.requires_grad_()], [weight, bias], rtol=0.03, atol=0.3)
        assert result.dtype is torch.bfloat16
        assert result.to_local().is_contiguous(memory_format=torch.channels_last)


@pytest.mark.distributed(world_size=4)
def test_dtensors(fabric):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    line, part, square = (DeviceMesh("cpu", ranks) for ranks in ([0, 1, 2, 3], [1, 2, 3], [[0, 1], [2, 3]]))
    rng = random.Random(0)
    for mesh, others in ((line, []), (part, []), (square, [Replicate()]), (square, [Shard(0)])):
        for index in range(8):
            image, weight, bias, options, dim = draw_layer(rng)
            if mesh.get_coordinate() is None or (image.ndim < weight.ndim and others == [Shard(0)]):
                continue
            plain = [t.requires_grad_() for t in (image, weight, bias) if t is not None]
            expected = getattr(F, f"conv{weight.ndim - 2}d")(*plain, **options)
            placements = [*others, Shard(image.ndim + dim)]
            inputs = [distribute_tensor(image.detach(), mesh, placements).requires_grad_()]
            inputs += [distribute_tensor(t.detach(), mesh).requires_grad_() if index % 2 else t for t in plain[1:]]
            result = convolution(*inputs, **options)
            assert isinstance(result, DTensor) and list(result.placements) == placements
            assert_close(result.full_tensor(), expected)
            grads = torch.autograd.grad(result.full_tensor().sin().sum(), inputs)
            grads = [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]
            assert_close(grads, torch.autograd.grad(expected.sin().sum(), plain))

    image, weight = torch.arange(8.0).view(1, 1, 8), torch.ones(4, 1, 3)
    strip = halo_exchange(distribute_tensor(image, line, [Shard(2)]), 1)
    assert torch.equal(strip, F.pad(image, (1, 1))[..., 2 * fabric.global_rank :][..., :4])
    with pytest.raises(ValueError, match="exactly one spatial dimension"):
        convolution(distribute_tensor(image, line, [Shard(1)]), weight)
    with pytest.raises(ValueError, match="replicated DTensor"):
        convolution(distribute_tensor(image, line, [Shard(2)]), distribute_tensor(weight, line, [Shard(0)]))


@pytest.mark.distributed(world_size=3)
def test_only_halos_travel(fabric):
    collective, sent = fabric.strategy.collective, []
    exchange = collective.exchange

    def recording(sends, recvs):
        sent.append({rank: tuple(parcel.shape) for rank, parcel in sends.items()})
        return exchange(sends, recvs)

    collective.exchange = recording
    image = shard(draw(1, 2, 6, 90)).requires_grad_()
    convolution(image, draw(4, 2, 5, 5), padding=2).to_local().sum().backward()
    neighbours = [rank for rank in range(3) if abs(rank - fabric.global_rank) == 1]
    assert sent == [dict.fromkeys(neighbours, (1, 2, 6, 2))] * 2


@pytest.mark.distributed(world_size=[1, 4])
def test_a_stencil_of_ones_own(fabric):
    def stencil(padded, weight):
        return padded[..., :-4] * weight[0] + padded[..., 4:].square() * weight[1]

    for width in (4, 5, 17):
        for mode in ("zeros", "reflect", "replicate", "circular"):
            check(
                lambda x, w, mode=mode: stencil(F.pad(x, (1, 3), mode.replace("zeros", "constant")), w),
                [draw(1, 2, width).requires_grad_()],
                [draw(2).requires_grad_()],
                sharded=lambda x, w, mode=mode: SpatialTensor.from_local(
                    stencil(halo_exchange(x, (1, 3), mode), replicated(w))
                ),
                order=2,
            )


@pytest.mark.distributed(world_size=2)
def test_bad_arguments_raise_on_every_rank(fabric):
    image, weight = draw(1, 2, 4, 4), draw(2, 2, 3, 3)
    strips = shard(image)
    for call, kind, message in [
        (lambda: convolution(image, weight), TypeError, "SpatialTensor or a DTensor"),
        (lambda: convolution(shard(image, 1), weight), ValueError, "not spatial"),
        (lambda: convolution(strips, weight[0]), ValueError, "does not fit"),
        (lambda: convolution(strips, weight, stride=2, padding="same"), ValueError, "stride of 1"),
        (lambda: convolution(strips, weight, padding="full"), ValueError, "valid"),
        (lambda: convolution(strips, weight, dilation=(1, 2, 3)), ValueError, "dilation"),
        (lambda: convolution(strips, weight, dilation=2), RuntimeError, "Kernel size"),
        (lambda: convolution(strips, weight, groups=2), RuntimeError, "channels"),
        (lambda: halo_exchange(strips, -1), ValueError, "negative"),
        (lambda: halo_exchange(strips, 1, "mirror"), ValueError, "reflect"),
        (lambda: shard(image, 4), ValueError, "not a dimension"),
        (lambda: shard(strips), TypeError, "sharded already"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert_close(convolution(strips, weight).full_tensor(), F.conv2d(image, weight))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda rank: shard(draw(4, seed=rank)), "same whole tensor"),
        (lambda rank: convolution(shard(draw(1, 1, 8)), draw(1, 1, 3), padding=rank), "spatial convolution"),
        (lambda rank: SpatialTensor.from_local(draw(rank + 1, 2)), "differ only in their length"),
    ],
)
def test_ranks_that_disagree(step, message):
    with pytest.raises(DesyncError, match=message):
        cpu_fabric().launch(lambda fabric: step(fabric.global_rank))
