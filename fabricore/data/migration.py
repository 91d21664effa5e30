"""Turning a loader state of version 1 or 2 into today's. Nothing else knows those versions.

They count steps where today's counts samples, and derive their seeds where today's stores them. They do not say how the
loader was made, so the loader that loads one is taken to be like the one that saved it. They hold no checksum of a
stream, so its state is trusted.
"""

import copy
from collections.abc import Mapping
from typing import Any

from fabricore._utils.rng import RngState, derive_seed, fork_rng
from fabricore.data import libraries
from fabricore.data.feed import Feed
from fabricore.data.indexed import IndexFeed
from fabricore.data.position import Anchor, Division, Frozen, Layout, LoaderState, Place, Position, Progress
from fabricore.data.randomness import GENERATORS, get_states
from fabricore.data.stream import StreamFeed


def is_stream(old: Mapping[str, Any]) -> bool:
    return "datasets" in old["notes"]


def migrate(
    old: Mapping[str, Any], feed: Feed, world_size: int, is_same_world: bool, is_this_rank: bool, is_rank_zero: bool
) -> LoaderState:
    old = copy.deepcopy(old)
    notes = old["notes"]
    notes.setdefault("is_version_1", "version" not in old)
    layout = _layout(old, feed, world_size, is_same_world)
    position = Position(old["epoch"], None, old.get("is_over", False), old["seed"], old.get("seed_source"))
    own = Frozen(old["loader"]) if "loader" in old else None
    state = LoaderState(position, layout, old["common_seed"], old.get("epochs"), own=own)
    if old["batches"] is not None:
        position.progress = progress = Progress(layout, old["batches"], handles_fillers=True)
        progress.epochs = state.epochs = old.get("epochs") or {"users": {}, "offsets": {}}
        progress.tells_datasets = not notes["is_version_1"]
        progress.draws, progress.draws_seed = notes.get("draws"), "drew_seed" in notes and not layout.is_stream
        progress.outer_random = {0: notes.get("start_random", {})}
        progress.is_one_to_one = notes.get("is_one_to_one", True)
    if isinstance(feed, IndexFeed):
        _migrate_indices(old, feed, state, is_same_world and is_rank_zero, is_same_world and is_this_rank)
    elif isinstance(feed, StreamFeed):
        _migrate_stream(old, feed, state, world_size, feed.shard.index if is_same_world and is_this_rank else 0)
    return state


def _layout(old: Mapping[str, Any], feed: Feed, world_size: int, is_same_world: bool) -> Layout:
    now, notes = feed.layout(), old["notes"]
    shards = now.shards if is_same_world else world_size
    is_permuted = not now.is_stream and (notes["sampler"]["shuffle_seed"] is not None or _has_own_permutation(feed))
    division: Division
    if is_permuted or (old["common_seed"] is not None and not (is_same_world and now.division != "shared")):
        division = "shared"
    elif world_size == 1 or (now.is_stream and now.division == "shared"):
        division = "whole"
    else:
        division = now.division if is_same_world else "own"
    # A step of a sampler that divides itself counted the samples of all ranks, and one of such a stream did not.
    counted_shards = shards if division == "shared" or (division == "own" and not now.is_stream) else 1
    batch_size = now.batch_size and old["samples_per_step"] // counted_shards
    workers = now.workers
    if now.is_stream and len(notes["datasets"]) != max(workers, 1):
        workers = len(notes["datasets"]) if len(notes["datasets"]) > 1 else 0
    return Layout(now.is_stream, division, shards, batch_size, workers)


def _has_own_permutation(feed: Feed) -> bool:
    return isinstance(feed, IndexFeed) and feed.sampling.is_torchs_distributed


def _outer_place(items: int, blocks: int, states: tuple[list[Any], list[Any]], draws: Any) -> Place:
    """For a loader that has its own `__iter__`. `states` is as in `LoaderSource`."""
    if not any(states):
        return Place(items, blocks, None)
    calls, after = (draws["calls"], draws["after"]) if draws else (blocks, {})
    return Place(items, blocks, None, anchor=Anchor(items, calls, 0, Frozen(states), after))


def _own_states(old: Mapping[str, Any], feed: Feed) -> list[Any]:
    return [old["loader"]] if "loader" in old and feed.uses_own_state else []


def _migrate_indices(
    old: Mapping[str, Any], feed: IndexFeed, state: LoaderState, is_first_shard: bool, is_this_rank: bool
) -> None:
    notes, layout, position = old["notes"], state.layout, state.position
    if (progress := position.progress) is None:
        state.snapshot = notes["sampler"]
        return
    is_shared, shuffle_seed = layout.division == "shared", notes["sampler"]["shuffle_seed"]
    progress.snapshot = notes["sampler"]
    progress.block_size = (layout.batch_size or 1) * (layout.shards if is_shared else 1)
    progress.places = [Place(progress.batches * progress.block_size, progress.batches, None)]
    progress.is_permuted = shuffle_seed is not None or _has_own_permutation(feed)
    if shuffle_seed is not None:
        assert progress.epochs is not None
        users = [epoch for epoch in progress.epochs["users"].get("sampler", ()) if epoch is not None]
        progress.permutation = (
            shuffle_seed + (users or [position.epoch + progress.epochs["offsets"].get("sampler", 0)])[0]
        )
    progress.is_seeded = is_shared and old["common_seed"] is not None
    progress.seed = derive_seed("order", old["common_seed"] if progress.is_seeded else old["seed"], position.epoch)
    is_eager = layout.division == "whole" and feed.sampling.draws_in_iter and not notes["is_version_1"]
    progress.eager_calls = is_eager * (1 + (layout.workers > 0))
    if "random" in notes:
        progress.draws = _draws_of_version_1(max(progress.batches, 1), notes["random"])
    if notes.get("checksum") and (is_first_shard if is_shared else is_this_rank):
        progress.old_checksum = layout.shards if is_shared else 1, notes["checksum"]
    own = _own_states(old, feed)
    # Such a loader ran with its own sampler, of which nothing was recorded.
    progress.is_opaque = bool(own) and feed.has_own_iterator and not is_shared
    if progress.is_opaque or (feed.has_own_iter and not libraries.is_library_iterator(feed.loader)):
        progress.outer, progress.old_checksum = _outer_place(progress.batches, progress.batches, (own, []), None), None


def _draws_of_version_1(calls: int, start: Mapping[str, Any]) -> dict[str, Any]:
    """It began the first call with the state `start`, and seeded all others."""
    with fork_rng():
        RngState.from_dict(start).restore()
        first_draws = {name: (0, state) for name, state in get_states().items()}
    return {"calls": calls, "first_draws": first_draws, "seeded_from": dict.fromkeys(GENERATORS, 1)}


def _migrate_stream(old: Mapping[str, Any], feed: StreamFeed, state: LoaderState, world_size: int, shard: int) -> None:
    notes, layout, position = old["notes"], state.layout, state.position
    snapshot = {"generators": {} if notes["generator"] is None else {"loader": notes["generator"]}}
    states = [None if each is None else Frozen(each) for each in notes["datasets"]]
    random = notes.get("worker_random", {})
    if (progress := position.progress) is None:
        if libraries.is_hugging_face_stream(feed.loader.dataset):
            states = [None] * len(states)
        state.snapshot = snapshot
        state.starts = [Anchor(state=each, random=random.get(worker, {})) for worker, each in enumerate(states)]
        return
    is_shared, epoch = layout.division == "shared", position.epoch
    shards = layout.shards if is_shared else 1
    progress.snapshot, progress.workers, progress.turn = snapshot, layout.workers, notes["turn"]
    progress.opens_in_common, progress.keeps_users_seeds = False, shards == 1
    progress.is_opaque = feed.needs_own_iterator or (feed.has_own_iter and not layout.workers and shards == 1)
    has_peers = feed.shard.has_model_parallel_peers and old["common_seed"] is not None
    own_seed = derive_seed(old["common_seed"] if has_peers else old["seed"], epoch, shard)
    progress.seed = derive_seed(old["common_seed"], epoch) if is_shared else own_seed
    in_workers = layout.workers > 0 and not progress.is_opaque
    progress.is_seeded = is_shared or notes["is_version_1"] or (in_workers and world_size > 1)
    base, place = (old["common_seed"], -1) if is_shared else (old["seed"], shard)
    progress.worker_generator = derive_seed(base, None if feed.keeps_workers else epoch, place)
    if world_size == 1 and position.seed_source is not None:
        progress.worker_generator = position.seed_source
    if progress.is_opaque:
        dataset = [notes["datasets"][0]] if states[0] is not None and progress.is_one_to_one else []
        progress.block_size, draws = shards, None if progress.is_seeded else progress.draws
        progress.outer = _outer_place(
            progress.batches * shards, progress.batches, (_own_states(old, feed), dataset), draws
        )
        return
    progress.block_size = old["samples_per_step"]
    for worker, blocks in enumerate(notes["batches"]):
        items, start = blocks * old["samples_per_step"], notes.get("start_of_workers", {}).get(worker, {})
        after = random.get(worker, {}) if in_workers else (progress.draws or {}).get("after", {})
        anchor = None if states[worker] is None else Anchor(items, blocks, 0, states[worker], after)
        has_ended = notes["is_done"][worker] and anchor is not None
        progress.places.append(
            Place(items, blocks, None, Anchor(random=start), anchor, blocks * (shards == 1), has_ended)
        )
    if feed.has_own_iter:
        progress.outer = _outer_place(progress.batches, progress.batches, (_own_states(old, feed), []), None)
