"""Spatial parallelism: each rank holds a strip of one image, and layers swap the columns that their windows share."""

from fabricore.spatial import rules as _rules  # noqa: F401
from fabricore.spatial.operators import convolution, halo_exchange, replicated, shard
from fabricore.spatial.tensor import SpatialTensor

__all__ = ["SpatialTensor", "convolution", "halo_exchange", "replicated", "shard"]
