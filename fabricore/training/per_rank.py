"""State that differs from rank to rank. Each rank describes its own, and `save` puts the ranks' parts together."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from fabricore._utils.tree import duck_type

T = TypeVar("T")

# The states are plain dicts, so that `weights_only=True` reads them.
RankStates = duck_type(
    "RankStates", lambda value: isinstance(value, dict) and value.keys() == {"world_size", "by_rank"}
)


class PerRank(Generic[T]):
    """Marks an entry of a checkpoint's state as each rank's own, even while the ranks agree.

    On more ranks than saved it, the new ones keep what they have.

    Args:
        obj: Anything that the state may hold, or a random generator of Python, NumPy or torch. It is loaded in place
            if it can be changed. A number or other fixed value is replaced, so read it from the attribute `obj`.

    Example:
        ```python
        state = {"model": model, "replay": PerRank(replay_buffer), "seen": PerRank(0)}
        fabric.load("last.pt", state)
        seen = state["seen"].obj
        ```
    """

    def __init__(self, obj: T) -> None:
        self.obj = obj

    def __repr__(self) -> str:
        return f"PerRank({self.obj!r})"


def own_state(rank: int, world_size: int, state: Any) -> dict[str, Any]:
    return {"world_size": world_size, "by_rank": {rank: state}}


def _is_saved_per_rank(value: Any) -> bool:
    parts = value["by_rank"].values() if isinstance(value, RankStates) else [None]
    return all(isinstance(part, dict) and part.keys() == {"obj"} for part in parts)


# What a `PerRank` is stored as. Each rank's state is `{"obj": ...}`, which tells it from that of a loader.
SavedPerRank = duck_type("SavedPerRank", _is_saved_per_rank)


def states_by_rank(saved: Any, owner: str) -> Mapping[int, Any]:
    if not isinstance(saved, RankStates):
        raise ValueError(f"This is not a saved state of {owner}. Load it under the key that it was saved with.")
    by_rank: Mapping[int, Any] = saved["by_rank"]
    return by_rank
