"""A SpatialTensor behaves as the whole tensor. Warnings are errors, so only the tests that expect one gather."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fabricore.errors import FabricoreError
from fabricore.spatial import SpatialTensor, shard
from strips import check, draw, whole
from support import needs_torch, needs_torchscript


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def labels_of(x):
    return x.detach().argmax(1)


def whole_of(w, x):
    """A plain tensor with the image's size."""
    return w.view(4, 1, 1) * draw(*x.shape[-2:])


# Functions of two images of shape (2, 4, height, width), and of a parameter with a value for each channel.
GIVE_STRIPS = [
    lambda x, y, w: 2 - x * y / (y.abs() + 1) ** 2 + w.view(4, 1, 1) - w[0],
    lambda x, y, w: (whole_of(w, x) * x, torch.where(x > y, x, whole_of(w, x)), torch.max(x, y), x.clamp(min=w[0])),
    lambda x, y, w: (F.gelu(x), F.silu(x), F.leaky_relu(x, 0.2), x.sigmoid(), F.softplus(x), F.prelu(x, w), ~(x > 0)),
    lambda x, y, w: F.relu(x.clone().add_(y).mul_(w[0]), inplace=True),
    lambda x, y, w: (x - x.mean()) / x.std(),
    lambda x, y, w: (x[..., 1:, 1:].contiguous().relu_(), x.mT.contiguous().relu_(), x * 1),
    lambda x, y, w: (x.float(), x.to(y), x.type_as(w), x.contiguous(memory_format=torch.channels_last), x.data),
    lambda x, y, w: (torch.zeros_like(x), w.view(1, 4, 1, 1).expand_as(x), *torch.broadcast_tensors(x, w[0])),
    lambda x, y, w: (torch.cat([x, y, whole_of(w, x)[None].expand(2, -1, -1, -1)], 1), torch.stack([x, y], dim=1)),
    lambda x, y, w: (*x.chunk(2, 1), *x.split([1, 3], dim=1), *x.unbind(), x.select(1, 2), x.cumsum(1), F.glu(x, 1)),
    lambda x, y, w: (x.softmax(1), F.log_softmax(x, dim=1), x.softmax(-1), x.log_softmax(-2), F.normalize(x)),
    lambda x, y, w: (
        x.sum(1),
        x.mean((0, 1), keepdim=True),
        x.amax(0),
        *x.max(1),
        x.argmin(1),
        x.var(1),
        x.norm(dim=1),
    ),
    lambda x, y, w: (x[0], x[:, None, 1:3], x[..., 1:, 1:] + y[..., :-1, :-1], x[..., ::2, 1::3], x.narrow(-1, -1, 1)),
    lambda x, y, w: F.max_pool2d(x[..., 1:, 1:], 2, 1, 1),
    lambda x, y, w: (
        assigned(x, (0, ..., slice(1, None)), y[1, ..., :-1]),
        assigned(x, x > 0, 2.0),
        assigned(x, 1, w[0]),
    ),
    lambda x, y, w: (x.flip(-1), torch.flip(x, [1, 2]), x.roll(3, -1), x.roll((1, -7), (2, 3))),
    lambda x, y, w: (x.permute(0, 2, 3, 1), x.mT, x.movedim(1, -1), x.unsqueeze(2), x[:1].squeeze(0), x.flatten(0, 1)),
    lambda x, y, w: (x.view(2, 2, 2, *x.shape[2:]), x[:, :1].expand(-1, 3, -1, -1), x.repeat(2, 1, 1, 1), x.view_as(y)),
    lambda x, y, w: F.linear(F.layer_norm(x.permute(0, 2, 3, 1), (4,), w, w), w.outer(w), w) @ w.outer(w),
    lambda x, y, w: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2)),
    lambda x, y, w: (F.one_hot(labels_of(y)), x.gather(1, labels_of(y)[:, None])),
    lambda x, y, w: torch.zeros_like(x).scatter_(1, labels_of(y).unsqueeze(1), 1.0) * x,
    lambda x, y, w: (F.mse_loss(x, y, reduction="none"), F.cross_entropy(x, labels_of(y), reduction="none")),
]
GIVE_PLAIN_TENSORS = [
    lambda x, y, w: (x.sum(), x.mean(), x.mean((2, 3)), x.sum([0, -1, -2], keepdim=True), (x > 0).sum(), x.nansum()),
    lambda x, y, w: (
        x.max(),
        x.round().min(),
        x.round().amax((2, 3)),
        (x > 0).any(),
        (x > -9).all(),
        x.count_nonzero(),
    ),
    lambda x, y, w: (x.var(), x.std((2, 3), unbiased=False), *torch.var_mean(x, (0, 2, 3), correction=2)),
    lambda x, y, w: (x.norm(), x.norm(1, (2, 3)), torch.linalg.vector_norm(x, torch.inf), x.logsumexp((2, 3))),
    lambda x, y, w: (x.tanh().add(1).prod(), x.round().max(-1).values.max(-1).values, x.amin(-1).argmax(-1)),
    lambda x, y, w: F.avg_pool2d(x, x.shape[2:]).view(x.size(0), -1) @ w,
    lambda x, y, w: (F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum"), F.smooth_l1_loss(x, y), F.huber_loss(x, y)),
    lambda x, y, w: F.mse_loss(x[0], whole_of(w, x), weight=y[0].detach().abs()),
    lambda x, y, w: (nn.BCELoss()(x.sigmoid(), y.detach().sigmoid()), F.poisson_nll_loss(x, y.abs())),
    lambda x, y, w: F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=w.detach().abs().view(4, 1, 1)),
    lambda x, y, w: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
    lambda x, y, w: (F.cross_entropy(x, labels_of(y)), F.cross_entropy(x, whole(labels_of(y)), reduction="sum")),
    lambda x, y, w: nn.CrossEntropyLoss(w.detach().abs(), ignore_index=2, label_smoothing=0.1)(x, labels_of(y)),
    lambda x, y, w: F.cross_entropy(x, labels_of(y).masked_fill(y[:, 0] > 0, -100)),
    lambda x, y, w: (F.cross_entropy(x, y.softmax(1), w.detach().abs()), F.nll_loss(x, labels_of(y), w.detach().abs())),
]
GATHER = {
    "cumsum": lambda x, y, w: x.cumsum(-1).cumsum(-2) * y,
    "fft_rfft2": lambda x, y, w: torch.fft.rfft2(x * w[0]).abs(),
    "view": lambda x, y, w: x.view(2, -1) * y.view(2, -1),
    "__getitem__": lambda x, y, w: x[y > 0],
    "cat": lambda x, y, w: (torch.cat([x, y], -1), torch.cat([x, y], -2)),
    "einsum": lambda x, y, w: torch.einsum("nchw,ndhw,c->cd", x, y, w),
    "median": lambda x, y, w: x.median(),
    "index_fill_": lambda x, y, w: x.clone().index_fill_(-1, torch.tensor([1]), 7),
    "add_": lambda x, y, w: torch.ones(x.shape, dtype=x.dtype).add_(x),
    "mul": lambda x, y, w: x[..., :2, :2] * y[..., :2, :2].mT,
    "max_pool2d_with_indices": lambda x, y, w: F.max_pool2d(x, 2, return_indices=True),
}


def check_function(function, width, dim):
    shape = (2, 4, 3, width) if dim == -1 else (2, 4, width, 3)
    images = [draw(*shape, seed=seed).requires_grad_() for seed in (1, 2)]
    label = f"line {function.__code__.co_firstlineno}, shape {shape}"
    return check(function, images, [draw(4).requires_grad_()], dim, label=label)


@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.distributed(world_size=[1, 3])
def test_functions_on_strips(fabric, dim):
    for width in (2, 8):
        for function in GIVE_STRIPS:
            results = check_function(function, width, dim)
            assert all(isinstance(result, SpatialTensor) for result in results), inspect.getsource(function)
        for function in GIVE_PLAIN_TENSORS:
            results = [result.detach() for result in check_function(function, width, dim)]
            assert all(type(result) is torch.Tensor for result in results), inspect.getsource(function)
            assert_close(fabric.broadcast(results), results, rtol=0, atol=0)


@pytest.mark.distributed(world_size=3)
def test_other_functions_gather_and_warn_once(fabric):
    for name, function in GATHER.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for width, dim in ((2, -1), (7, -1), (7, -2)):
                check_function(function, width, dim)
        assert [(str(w.message).split()[0], w.filename) for w in caught] == [(f"`{name}`", __file__)]


@pytest.mark.distributed(world_size=2)
def test_what_a_strip_says_about_itself(fabric):
    image = draw(2, 3, 5)
    x = shard(image)
    assert (x.shape, x.size(), x.size(-1), x.numel(), len(x), x.ndim) == (image.shape, image.shape, 5, 30, 2, 3)
    assert x.bounds == [(0, 3), (3, 5)][fabric.global_rank]
    assert x.collective is fabric.strategy.collective and x.split_dim == 2
    assert torch.equal(x.to_local(), image[..., slice(*x.bounds)])
    assert x.to_local().untyped_storage().nbytes() == x.to_local().nbytes
    assert torch.equal(copy.deepcopy(x).full_tensor(), image)
    if fabric.is_global_zero:
        assert f"{x}".startswith("SpatialTensor(shape=(2, 3, 5), with 0:3 of dimension 2 here")
    assert F.mse_loss(shard(torch.tensor([0.0, 0, 3])), torch.zeros(3)).item() == 3
    uneven = SpatialTensor.from_local(image[..., :1] if fabric.is_global_zero else image[..., 1:])
    assert torch.equal((uneven - x).full_tensor(), torch.zeros_like(image))


@pytest.mark.filterwarnings("ignore:.*gathers the whole tensor")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.distributed(world_size=2)
def test_what_cannot_be_right_is_refused(fabric, mode):
    with mode():
        x = shard(draw(2, 4))
        with pytest.raises(FabricoreError, match="full_tensor"):
            pickle.dumps(x)
        with pytest.raises(FabricoreError, match="full_tensor"):
            fabric.all_gather_object(x)
        with pytest.raises(TypeError, match="to_local"):
            fabric.all_reduce(x)
        with pytest.raises(FabricoreError, match="reshape a SpatialTensor in place"):
            x.t_()
        with pytest.raises(RuntimeError, match="must match"):
            x + x.to_local()

        flat = x.view(-1)
        with pytest.raises(FabricoreError, match=r"`view`.*still in use"):
            x.add_(1)
        flat.zero_()
        with pytest.raises(FabricoreError, match=r"`view`.*was changed in place"):
            x.sum()

        y = shard(draw(2, 4))
        y.view(-1).sum()
        y.zero_()[:, 1] = 3
        assert y.sum() == 6


def centred(x):
    return x - x.mean()


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
@pytest.mark.distributed(world_size=2)
def test_code_that_would_see_only_the_strip_is_refused(fabric):
    x = shard(draw(2, 4))
    for function in (torch.vmap(centred), torch.tensor, torch.ones(1).new_tensor):
        with pytest.raises(RuntimeError, match="only this rank's strip"):
            function(x)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
@pytest.mark.distributed(world_size=2)
def test_a_scripted_function_is_refused(fabric):
    with pytest.raises(RuntimeError, match=r"only this rank's strip|TorchScript interpreter"):
        torch.jit.script(centred)(shard(draw(2, 4)))


class ScaledSwish(torch.autograd.Function):
    """Its backward pass reduces over the image, and mixes the gradient with a saved input and output."""

    @staticmethod
    def forward(ctx, x, scale):
        result = scale * x * x.sigmoid()
        ctx.save_for_backward(x, scale, result)
        return result

    @staticmethod
    def backward(ctx, grad):
        x, scale, result = ctx.saved_tensors
        gate = x.sigmoid()
        return grad * scale * gate * (1 + x * (1 - gate)) - grad.mean(), (grad * result).sum() / scale


@pytest.mark.distributed(world_size=3)
def test_autograd_sees_the_whole_tensor(fabric):
    def function(x, w):
        hidden = F.avg_pool1d(x, 3, 1, 1)
        hidden.register_hook(lambda grad: grad / grad.norm())
        layer = nn.Tanh()
        layer.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * outputs[0].max(),))
        return layer(ScaledSwish.apply(hidden, w) * 2)

    image = draw(1, 2, 7).requires_grad_()
    check(function, [image], [draw().requires_grad_()])

    shard(image).square().backward(shard(torch.ones_like(image)))
    assert_close(image.grad, 2 * image.detach())
    leaf = shard(image.detach()).requires_grad_()
    leaf.square().backward(torch.ones_like(image))
    assert_close(leaf.grad.full_tensor(), image.grad)
    with pytest.raises(RuntimeError, match="scalar"):
        leaf.square().backward()


@pytest.mark.distributed(world_size=2)
def test_dropout(fabric):
    torch.manual_seed(0)
    x = shard(torch.ones(4, 16, 3, 41)).requires_grad_()
    first, second = F.dropout(x, 0.25), F.dropout(x, 0.25)
    mask = first.full_tensor().detach()
    assert 0.7 < (mask > 0).float().mean() < 0.8 and mask.max() == pytest.approx(4 / 3)
    for one, other in ((mask[..., :20], mask[..., 21:]), (mask, second.full_tensor())):
        assert 0.57 < (one == other).float().mean() < 0.68
    assert_close(torch.autograd.grad(first.sum(), x)[0].full_tensor(), mask)
    assert F.dropout(x, training=False) is x
    next_draws = fabric.all_gather(torch.rand(()))
    assert next_draws[0] == next_draws[1]

    torch.manual_seed(fabric.global_rank)
    channels = nn.Dropout2d()(x).full_tensor().flatten(2)
    assert torch.equal(channels.amin(2), channels.amax(2)) and channels.unique().tolist() == [0, 2]


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.distributed(world_size=3)
def test_checkpointing_repeats_dropout_masks_also_with_empty_strips(fabric, inplace):
    def block(x):
        return F.dropout(F.pad(x.sin(), (1, -3), value=1.0), 0.5, inplace=inplace)

    x, grads = shard(draw(4, 9, 4)).requires_grad_(), []
    for function in (block, lambda x: checkpoint(block, x, use_reentrant=False)):
        torch.manual_seed(0)
        grads.append(torch.autograd.grad(function(x).sum(), x)[0].full_tensor())
    assert torch.equal(*grads) and 0 < grads[0].count_nonzero() < 36


@needs_torch("2.13", "torch refuses this itself")
@pytest.mark.distributed(world_size=2)
def test_a_strip_is_not_given_another_class(fabric):
    with pytest.raises(ValueError, match=r"only this rank's strip.*full_tensor"):
        shard(torch.arange(8.0).view(1, 8)).as_subclass(torch.Tensor)


@pytest.mark.distributed(world_size=2)
def test_a_bare_strip_is_refused(fabric):
    x = shard(torch.arange(8.0).view(1, 8))
    for convert in (torch.Tensor, torch.FloatTensor, torch.zeros(1).new):
        with pytest.raises(ValueError, match=r"only this rank's strip.*full_tensor"):
            convert(x)
    written = (x.requires_grad_() * 2).add_(1)
    with pytest.raises(ValueError, match="only this rank's strip"):
        torch.Tensor(written)
    # Autograd makes the same call for this, which is no reason to raise.
    written.to_local().mul_(2).sum().backward()
    assert x.grad.full_tensor().tolist() == [[4] * 8]
