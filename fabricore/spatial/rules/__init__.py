"""How a `SpatialTensor` answers torch's functions. Importing these fills its own table, and nothing in torch."""

from fabricore.spatial.rules import (  # noqa: F401
    attributes,
    axes,
    gathering,
    layers,
    losses,
    norms,
    pointwise,
    pooling,
    randomness,
    reductions,
    resampling,
    views,
)
