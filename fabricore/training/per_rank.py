"""State that differs from rank to rank. Each rank describes its own, and `save` puts the ranks' parts together."""

from collections.abc import Mapping
from typing import Any

from fabricore._utils.tree import duck_type

# The states are plain dicts, so that `weights_only=True` reads them.
RankStates = duck_type(
    "RankStates", lambda value: isinstance(value, dict) and value.keys() == {"world_size", "by_rank"}
)


def own_state(rank: int, world_size: int, state: Any) -> dict[str, Any]:
    return {"world_size": world_size, "by_rank": {rank: state}}


def states_by_rank(saved: Any, owner: str) -> Mapping[int, Any]:
    if not isinstance(saved, RankStates):
        raise ValueError(f"This is not a saved state of {owner}. Load it under the key that it was saved with.")
    by_rank: Mapping[int, Any] = saved["by_rank"]
    return by_rank
