"""Making one rank's `LoaderState` from what a checkpoint holds for a loader."""

from collections.abc import Mapping
from typing import Any

from fabricore.data import libraries, migration
from fabricore.data.feed import Feed
from fabricore.data.position import VERSION, Anchor, Frozen, LoaderState, Place, Position, Progress
from fabricore.training.per_rank import states_by_rank


def check(state_dict: Mapping[str, Any], feed: Feed) -> None:
    """The refusals that need no data."""
    state = next(iter(states_by_rank(state_dict, "a loader").values()), None)
    if not isinstance(state, Mapping) or not ("samples_per_step" in state or "version" in state):
        raise ValueError("This is not a saved state of a loader. Load it under the key that it was saved with.")
    if (version := state.get("version", 1)) not in range(1, VERSION + 1):
        raise ValueError(
            f"This loader state has version {version!r}, and this fabricore reads versions up to {VERSION}. It was "
            "saved by a newer release, so upgrade fabricore."
        )
    is_stream = state["layout"]["is_stream"] if version == VERSION else migration.is_stream(state)
    if is_stream != feed.layout().is_stream:
        kinds = ("a map-style", "iterable") if not is_stream else ("an iterable", "map-style")
        raise ValueError(f"This state is that of a loader over {kinds[0]} dataset, and this dataset is {kinds[1]}.")


def read(state_dict: Mapping[str, Any], feed: Feed, rank: int, world_size: int) -> LoaderState:
    check(state_dict, feed)
    by_rank, is_same_world = state_dict["by_rank"], state_dict["world_size"] == world_size

    def state_of(saved_rank: int) -> LoaderState:
        plain = by_rank[saved_rank]
        if plain.get("version") == VERSION:
            return LoaderState.from_dict(plain)
        return migration.migrate(
            plain, feed, state_dict["world_size"], is_same_world, saved_rank == rank, saved_rank == 0
        )

    # A rank is ahead of the others if it has looked at a batch alone.
    progress = {saved_rank: _how_far(plain) for saved_rank, plain in sorted(by_rank.items())}
    last = min(progress, key=lambda saved_rank: progress[saved_rank])
    if not (is_same_world and rank in by_rank):
        state = state_of(last)
    else:
        state, now = state_of(rank), feed.layout()
        is_same_division = (state.layout.shards, state.layout.division) == (now.shards, now.division)
        if feed.division == "shared" and not (is_same_division and progress[rank][:2] == progress[last][:2]):
            state = state_of(last)
    if (saved := state.position.progress) is not None and saved.outer is not None:
        # A subclass may have dropped batches on another rank.
        saved.is_one_to_one &= all(each == progress[last] for each in progress.values())
    return state


def _how_far(plain: Mapping[str, Any]) -> tuple[int, bool, int]:
    """The epoch, whether it has begun, and the steps taken in it."""
    position = plain.get("position", plain)
    batches = (position["progress"] or {}).get("batches") if "progress" in position else position["batches"]
    return position["epoch"] + position.get("is_over", False), batches is not None, batches or 0


def from_plain_loader(own: Any, feed: Feed, present: Position) -> LoaderState:
    """From the `state_dict` of the plain loader. Only the loader knows what that means, so it is trusted."""
    epoch, batches = libraries.place_in(feed.loader, own)
    position, layout = present.before(present.epoch if epoch is None else epoch), feed.layout()
    progress = position.progress = Progress(layout, batches or 0, handles_fillers=True)
    if libraries.is_library_iterator(feed.loader) and not layout.is_stream and feed.division == "shared":
        progress.places = [Place(progress.batches * feed.share().step_size, checksum=None)]
    else:
        progress.is_opaque = layout.is_stream or feed.division != "shared"
        # An anchor at the start would not be used.
        items = max(progress.batches, 1)
        progress.outer = Place(items, items, None, anchor=Anchor(items, items, state=Frozen(([own], []))))
    return LoaderState(position, layout, None, feed.epochs.state_dict(feed.epoch_groups()), own=Frozen(own))
