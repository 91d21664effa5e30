"""Storing what differs between the ranks for each of them, and finding it again.

An entry holds rank 0's value, so that plain `torch.load` shows that. Where another rank's differs, it is stored in the
header under its *place*: the keys that lead to it. Places go into dicts of tensors, so one buffer that differs does not
store its model again for each rank.
"""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fabricore._utils.env import object_limit
from fabricore._utils.tree import children_of, find_leaves, with_children
from fabricore.checkpoint.checksums import Checksums
from fabricore.checkpoint.format import EXTRAS
from fabricore.checkpoint.state import map_in_key_order
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.sync import run_or_raise_on_all
from fabricore.control.fingerprint import Call
from fabricore.serialization.pickler import from_bytes, pack
from fabricore.training.dtensor import Sharded
from fabricore.training.per_rank import RankStates

Place = tuple[Any, ...]

_SAME_STATE = "Every rank must have the same loaders, random state, `PerRank` entries and sharded tensors in its state."
_ROUND_BYTES = 2**28  # From all ranks together, in one call.
_ABSENT: Any = object()


def name_place(place: Place) -> str:
    if place[0] == EXTRAS:
        return f"the pending gradients of {place[2]}" if len(place) > 2 else "the pending gradients"
    return "state" + "".join(f"[{key!r}]" for key in place)


def _at(content: Any, place: Place) -> Any:
    return functools.reduce(operator.getitem, place, content)


def _collective_leaves(content: dict[str, Any], kind: Any) -> list[Any]:
    return find_leaves([content[key] for key in sorted(content, key=repr)], kind)


# Saving


class _Node(NamedTuple):
    """A container whose children can be compared and stored one by one."""

    checksums: dict[Any, int]
    is_dict: bool
    # Whether it holds something that all ranks store together, and so cannot be stored whole for one of them.
    is_joint: bool


def _describe(content: dict[str, Any], place: Place, checksums: Checksums) -> _Node | None:
    node = _at(content, place)
    is_dict = isinstance(node, Mapping)
    if place and not (all(type(key) in (str, int) for key in node) if is_dict else isinstance(node, list | tuple)):
        return None
    is_joint = not place or bool(find_leaves(node, (Sharded, RankStates)))
    if is_joint or (is_dict and find_leaves(node, Tensor)):
        return _Node(checksums.of_children(node), is_dict, is_joint)
    return None


def _can_be_entered(nodes: list[_Node | None]) -> bool:
    if (first := nodes[0]) is None or any(node is None or node.is_dict != first.is_dict for node in nodes):
        return False
    has_same_keys = all(node is not None and node.checksums.keys() == first.checksums.keys() for node in nodes)
    return has_same_keys or (first.is_joint and first.is_dict)


def _find_places(
    communicator: Communicator, call: Call, content: dict[str, Any], checksums: Checksums
) -> dict[Place, list[int]]:
    """Each place at which the ranks differ, with the members that differ from the first. One round for each level."""
    pending: dict[Place, list[int]] = {(): []}
    found: dict[Place, list[int]] = {}

    def describe() -> list[_Node | None]:
        return [_describe(content, place, checksums) for place in pending]

    while pending:
        by_member = communicator.gather_object(call, run_or_raise_on_all(communicator, call, describe), 0)
        deeper: dict[Place, list[int]] = {}
        for (place, members), *nodes in zip(pending.items(), *by_member, strict=True) if by_member else ():
            if not _can_be_entered(nodes):
                found[place] = members
                continue
            for key in dict.fromkeys(key for node in nodes for key in node.checksums):
                sums = [node.checksums.get(key) for node in nodes]
                if others := [member for member, own in enumerate(sums) if own not in (sums[0], None)]:
                    (found if None in sums else deeper)[(*place, key)] = others
        pending, found = communicator.broadcast_object(call, (deeper, found), 0)
    return found


class OwnParts:
    """What this rank has that rank 0 has not. Making it takes a copy, and every rank does that together."""

    def __init__(self, communicator: Communicator, content: dict[str, Any], checksums: Checksums) -> None:
        marked = _collective_leaves(content, RankStates)
        shapes = [tuple(tensor.shape) for tensor in _collective_leaves(content, Sharded)]
        self._call = Call("save", f"{len(marked)} entries by rank, sharded tensors {shapes}", _SAME_STATE)
        self._data = b""
        if communicator.size == 1:
            return
        places, me = _find_places(communicator, self._call, content, checksums), communicator.group_rank

        def take() -> bytes:
            differing = {place: _at(content, place) for place, members in places.items() if me in members}
            for place, value in differing.items():
                if find_leaves(value, (Sharded, RankStates)):
                    raise ValueError(f"{name_place(place)} is built differently on each rank. {_SAME_STATE}")
            return pack((marked, differing)).to_bytes() if me and (marked or differing) else b""

        self._data = run_or_raise_on_all(communicator, self._call, take)

    def merge(self, communicator: Communicator, content: dict[str, Any]) -> dict[str, Any]:
        """On rank 0, `content` with the parts of all ranks. Every rank calls this."""
        received = self._gather(communicator)
        return run_or_raise_on_all(communicator, self._call, lambda: _merged(content, received, communicator))

    def _gather(self, communicator: Communicator) -> dict[int, list[bytes]]:
        """In pieces, since the parts together may be more than one object collective carries."""
        data, self._data = self._data, b""
        longest = max(map(int, communicator.all_gather_inline(self._call, b"%d" % len(data))))
        size = max(1, min(object_limit() // 2, _ROUND_BYTES) // communicator.size)
        received: dict[int, list[bytes]] = {}
        for start in range(0, longest, size):
            pieces = communicator.gather_object(self._call, data[start : start + size], 0) or []
            for rank, piece in zip(communicator.ranks, pieces, strict=False):
                received.setdefault(rank, []).extend([piece] if piece else [])
        return received


def _merged(content: dict[str, Any], received: dict[int, list[bytes]], communicator: Communicator) -> dict[str, Any]:
    others = {rank: from_bytes(b"".join(received.pop(rank))) for rank in list(received) if received[rank]}
    if not others:
        return content
    marked = zip(*(theirs for theirs, _ in others.values()), strict=True)

    def with_other_ranks(first: dict[str, Any]) -> dict[str, Any]:
        parts = (first, *next(marked))
        return {**first, "by_rank": {rank: state for part in parts for rank, state in part["by_rank"].items()}}

    content = map_in_key_order(content, RankStates, with_other_ranks)
    places: dict[Place, dict[int, Any]] = {}
    for rank, (_, differing) in others.items():
        for place, value in differing.items():
            places.setdefault(place, {})[rank] = value
    if places:
        content[EXTRAS] = {**content[EXTRAS], "world_size": communicator.size, "places": places}
    return content


# Loading


class Differing(dict[str, Any]):
    """What was found to differ, in the form in which a `PerRank` is stored. A rank that had no such key has no part."""

    name: str


def with_all_parts(content: Any, rank: int, world_size: int) -> Any:
    """`content` with a `Differing` at each place that the header has."""
    extras = content.get(EXTRAS, {}) if isinstance(content, dict) else {}
    for place, others in extras.get("places", {}).items():
        parent, is_same_world = _at(content, place[:-1]), extras["world_size"] == world_size
        first = parent.get(place[-1], _ABSENT) if isinstance(parent, Mapping) else parent[place[-1]]
        # A rank that had `None` or nothing loses nothing by getting the value of rank 0.
        is_needless = (
            first is _ABSENT and rank not in others if is_same_world else all(v is None for v in others.values())
        )
        if not is_needless:
            parts = {number: others.get(number, first) for number in range(extras["world_size"])}
            by_rank = {number: {"obj": part} for number, part in parts.items() if part is not _ABSENT}
            (marker := Differing(world_size=extras["world_size"], by_rank=by_rank)).name = name_place(place)
            content = _with_value(content, place, marker)
    return content


def _with_value(node: Any, place: Place, value: Any) -> Any:
    """Dicts and lists have just been read, so they are changed. A tuple is made again."""
    key, *rest = place
    child = _with_value(node[key], tuple(rest), value) if rest else value
    if isinstance(node, tuple):
        keys, children = children_of(node) or ((), [])
        return with_children(node, keys, [child if other == key else old for other, old in enumerate(children)])
    node[key] = child
    return node
