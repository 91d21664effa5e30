"""The public functions on strips."""

import zlib
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from fabricore._utils.text import spec_of
from fabricore._utils.torch_compat import no_compile
from fabricore.collectives.groups import Group, checked_communicator, resolve_group
from fabricore.control.fingerprint import Call
from fabricore.serialization.buffers import buffer_of, readable
from fabricore.spatial import meshes, redistribute, view_guard
from fabricore.spatial.conv import Sizes, convolve, per_axis
from fabricore.spatial.geometry import divide, with_padding
from fabricore.spatial.halos import take_copy
from fabricore.spatial.shard_spec import ShardSpec
from fabricore.spatial.tensor import SpatialTensor, checked_dim, wrap

T = TypeVar("T", bound=Tensor)

_SAME_IMAGE = (
    "The ranks that share an image must each pass the same whole tensor. Load it with `fabric.setup_dataloaders`, or "
    "seed random augmentations alike. If each rank has only its own strip, use `SpatialTensor.from_local`."
)
_PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "replicate", "circular": "circular"}


@no_compile
def shard(
    tensor: Tensor, dim: int = -1, group: Group = None, *, device: torch.device | str | None = None
) -> SpatialTensor:
    """A copy of this rank's strip of `tensor`, on `device`. Every rank passes the same tensor, which is checked."""
    if isinstance(tensor, SpatialTensor):
        raise TypeError("This tensor is sharded already. To cut it another way, pass its `full_tensor()`.")
    communicator = checked_communicator("shard", group, tensor)
    dim = checked_dim(dim, tensor)
    if not tensor.size(dim):
        raise ValueError(f"A tensor of shape {tuple(tensor.shape)} has nothing to divide along dimension {dim}.")
    strips = ShardSpec(resolve_group(group), dim, divide(tensor.size(dim), communicator.size))
    if communicator.size > 1:
        checksum = zlib.crc32(buffer_of(readable(tensor)).as_array().data) if tensor.numel() else 0
        arguments = f"{spec_of(tensor)}, dim={dim}, checksum {checksum:08x}"
        communicator.barrier(Call("shard", arguments, _SAME_IMAGE))
    return wrap(redistribute.cut("shard", tensor, strips).to(device or tensor.device, copy=True), strips)


@no_compile
def convolution(
    input: T,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> T:
    """`conv1d`, `conv2d` or `conv3d` of a `SpatialTensor`, or of a DTensor that is sharded on one spatial dimension.

    The result is of the same kind, and sharded on the same dimension. `weight` and `bias` are equal on all ranks, as
    plain tensors or replicated DTensors, and their gradients come out summed over the strips.
    """
    weight, bias = meshes.local_parameter("weight", weight), meshes.local_parameter("bias", bias)
    for name, parameter in (("weight", weight), ("bias", weight if bias is None else bias)):
        if not isinstance(parameter, Tensor) or isinstance(parameter, SpatialTensor):
            raise TypeError(f"The {name} must be a tensor that is whole on every rank, not {type(parameter).__name__}.")
    _check_sharded("convolution", input)
    if weight.ndim not in (3, 4, 5) or input.ndim not in (weight.ndim, weight.ndim - 1):
        raise ValueError(
            f"A weight of shape {tuple(weight.shape)} does not fit an input of shape {tuple(input.shape)}. For 1 to 3 "
            "spatial axes, they are (out_channels, in_channels / groups, *kernel) and (batch, in_channels, *sizes)."
        )
    first_spatial_dim = input.ndim - (weight.ndim - 2)
    options = stride, padding, dilation, groups
    result: Any
    if isinstance(input, SpatialTensor):
        if input.split_dim < first_spatial_dim:
            raise ValueError(
                f"The input is split along dimension {input.split_dim}, which is not spatial. Shard it along dimension "
                f"{first_spatial_dim} or later."
            )
        view_guard.check_unwritten(input)
        result = wrap(*convolve(input.to_local(), input._spec, weight, bias, *options))
    else:
        strips = meshes.spec_of_dtensor(input, first_spatial_dim)
        weight, bias = meshes.share_over_batch(input, weight, bias)
        strip = input.to_local()  # type: ignore[attr-defined]
        output, strips = convolve(strip, strips, weight, bias, *options, divide=meshes.chunked)
        result = meshes.dtensor_like(input, output, strips, is_batched=first_spatial_dim == 2)
    return result  # type: ignore[no-any-return]


@no_compile
def halo_exchange(
    input: Tensor,
    halo: int | Sequence[int],
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
) -> Tensor:
    """This rank's strip of a `SpatialTensor` or DTensor, with `halo` more positions on each side, as a plain tensor.

    `halo` is one width or `(before, after)`, and may exceed the neighbours' strips. `padding_mode` says what lies
    beyond the image. The halos' gradients go back to their owners and are added.
    """
    _check_sharded("halo_exchange", input)
    before, after = per_axis("halo", halo, 2)
    if before < 0 or after < 0:
        raise ValueError(f"halo must not be negative, but is {halo}.")
    if padding_mode not in _PADDING_MODES:
        raise ValueError(f"padding_mode={padding_mode!r} is not known. Use one of: {', '.join(_PADDING_MODES)}.")
    if isinstance(input, SpatialTensor):
        view_guard.check_unwritten(input)
        strips = input._spec
    else:
        # With no layer to say which dimensions are spatial, dimension 0 is the batch if another is sharded too.
        shards = sum(placement.is_shard() for placement in input.placements)  # type: ignore[attr-defined]
        strips = meshes.spec_of_dtensor(input, 2 if shards > 1 else 0)
    spans = [range(held.start - before, held.stop + after) for held in strips.bounds]
    wanted = tuple(with_padding(span, strips.length, _PADDING_MODES[padding_mode]) for span in spans)
    return take_copy("halo_exchange", input.to_local(), strips, wanted)  # type: ignore[attr-defined]


@no_compile
def replicated(tensor: Tensor, group: Group = None) -> Tensor:
    """`tensor`, with its gradient summed over the group. For parameters that your own code applies to plain strips."""
    shared: Tensor = redistribute.share("replicated", checked_communicator("replicated", group, tensor), tensor)[0]
    return shared


def _check_sharded(op: str, input: Any) -> None:
    if not isinstance(input, SpatialTensor) and not meshes.is_dtensor(input):
        raise TypeError(
            f"{op} needs a SpatialTensor or a DTensor, not {type(input).__name__}. Make one with "
            "`fabric.strategy.shard(image)` or `fabricore.spatial.shard(image)`."
        )
