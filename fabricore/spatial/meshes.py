"""Seeing a DTensor as strips. Its own operators are not used, because some are wrong for a spatial shard."""

import sys
from typing import Any

import torch
from torch import Tensor

from fabricore.collectives.groups import resolve_communicator, resolve_group
from fabricore.spatial import redistribute
from fabricore.spatial.geometry import bounds_of
from fabricore.spatial.shard_spec import ShardSpec, with_length


def is_dtensor(tensor: Any) -> bool:
    """Without importing the class, which is slow."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def chunked(strips: ShardSpec, length: int) -> ShardSpec:
    """As DTensor divides: full chunks first, so the last strips may be empty."""
    chunk = -(-length // len(strips.bounds))
    lengths = [min(chunk, max(length - member * chunk, 0)) for member in range(len(strips.bounds))]
    return strips._replace(bounds=bounds_of(lengths))


def spec_of_dtensor(tensor: Any, first_spatial_dim: int) -> ShardSpec:
    """One mesh dimension must shard a spatial axis. The others may replicate, or shard the batch."""
    mesh, placements = tensor.device_mesh, tensor.placements
    if mesh.get_coordinate() is None:
        raise ValueError("This rank is not in the DTensor's mesh. Only members may make this call.")
    dims = [p.dim % tensor.ndim if type(p).__name__ == "Shard" else None for p in placements]
    spatial = [index for index, dim in enumerate(dims) if dim is not None and dim >= first_spatial_dim]
    fit = [p.is_replicate() or (dim == 0 and first_spatial_dim == 2) for p, dim in zip(placements, dims, strict=True)]
    if len(spatial) != 1 or sum(fit) != len(fit) - 1:
        raise ValueError(
            f"The DTensor must be sharded on exactly one spatial dimension, and otherwise at most on the batch, but "
            f"its placements are {placements}. Use `redistribute` first."
        )
    (index,) = spatial
    if not torch.equal(mesh.mesh, mesh.mesh.sort(index).values):
        raise ValueError(f"The mesh must list its ranks in ascending order, not as {mesh.mesh.tolist()}.")
    collective, dim = resolve_group(mesh.get_group(index)), placements[index].dim % tensor.ndim
    strips = chunked(ShardSpec(collective, dim, (range(0),) * collective.world_size), tensor.size(dim))
    if (found := tensor.to_local().size(dim)) != len(strips.own):
        raise ValueError(
            f"The DTensor's shape {tuple(tensor.shape)} gives this rank {len(strips.own)} positions of dimension "
            f"{dim}, but it holds {found}. Divide as `torch.chunk` does, and pass `shape` and `stride` to `from_local`."
        )
    return strips


def local_parameter(name: str, parameter: Any) -> Any:
    if not is_dtensor(parameter):
        return parameter
    if not all(placement.is_replicate() for placement in parameter.placements):
        raise ValueError(f"The {name} must be a plain tensor or a replicated DTensor, not {parameter.placements}.")
    return parameter.to_local()


def share_over_batch(tensor: Any, *parameters: Any) -> Any:
    """Where the mesh shards the batch too, the parameters' gradients are summed over those shards as well."""
    for index, placement in enumerate(tensor.placements):
        if placement.is_shard() and placement.dim % tensor.ndim == 0:
            communicator = resolve_communicator(tensor.device_mesh.get_group(index))
            parameters = tuple(redistribute.share("convolution", communicator, *parameters))
    return parameters


def dtensor_like(tensor: Any, strip: Tensor, strips: ShardSpec, is_batched: bool) -> Tensor:
    shape = list(strips.whole_shape(strip))
    whole = torch.empty(with_length(shape, 0, tensor.size(0)) if is_batched else shape, device="meta")
    if not strip.is_contiguous() and strip.ndim in (4, 5):
        whole = whole.contiguous(memory_format=torch.channels_last if strip.ndim == 4 else torch.channels_last_3d)
    result: Tensor = type(tensor).from_local(
        strip, tensor.device_mesh, tensor.placements, shape=whole.shape, stride=whole.stride()
    )
    return result
