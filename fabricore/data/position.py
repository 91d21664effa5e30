"""How far a loader has come, and the form in which checkpoints hold that.

The names and meanings of these fields are the stored format. A change needs a new `VERSION` and a migration.
"""

import copy
import dataclasses
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

VERSION = 3

# Who divides a loader's samples among the ranks.
# - "whole": nobody, as far as fabricore knows.
# - "shared": fabricore. All ranks read one order, and each takes its share.
# - "own": the user's sampler or stream, so each rank has an order of its own.
Division = Literal["whole", "shared", "own"]


class Frozen:
    """A user's state at one moment. A pickle is the fastest deep copy, and shows how large the state is."""

    def __init__(self, state: Any) -> None:
        self.pickled = pickle.dumps(state)

    def thaw(self) -> Any:
        return pickle.loads(self.pickled)


class Anchor(NamedTuple):
    """A place in an order from which reading can start: its beginning, or one for which its source gave a state."""

    items: int = 0
    blocks: int = 0
    checksum: int = 0
    state: Frozen | None = None
    # The states of global generators, and of those that are attributes of the source.
    random: Mapping[str, Any] = {}
    generators: Mapping[str, Any] = {}


class Place(NamedTuple):
    """A count of items into an order, which is read in blocks."""

    items: int = 0
    # How many blocks those items lie in, and a checksum of these blocks. An older version has left none.
    blocks: int = 0
    checksum: int | None = 0
    start: Anchor | None = None
    # Shortly before this place. Reading on from it to here shows whether the source's state can be trusted.
    anchor: Anchor | None = None
    # How many blocks were collated as they were read. A collate function may draw from the stream's generators.
    collated: int = 0
    # Set if the source had ended where `anchor` is, which a source that rewinds at its end does not show.
    has_ended: bool = False


class Layout(NamedTuple):
    """What decides how an order is cut into batches."""

    is_stream: bool
    division: Division
    shards: int
    batch_size: int | None
    workers: int


@dataclass
class Progress:
    """An epoch that has begun. `Epoch` fills in the fields that are `None`."""

    layout: Layout
    # The steps taken.
    batches: int = 0
    # One for each order. A stream has an order in each worker, and `turn` is the worker whose batch comes next.
    places: list[Place] = field(default_factory=list)
    turn: int = 0
    # The place among the batches of a loader that has its own `__iter__`.
    outer: Place | None = None
    # Whether that loader has passed on one batch for each step of the order, so that `places` tell what it has given.
    is_one_to_one: bool = True
    # Where the order began for that loader, if not at its start, and with how many steps taken.
    skipped: Place | None = None
    skipped_batches: int = 0
    # Whether a loader's own state is all there is, so that its own sampler and iterator must finish the epoch.
    is_opaque: bool = False
    # With `in_order=False`: the numbers of the steps beyond `places` that have been delivered.
    ahead: list[int] = field(default_factory=list)

    # What the order depends on. All of it is fixed when the epoch begins, so that it holds for another layout too.
    block_size: int | None = None
    workers: int | None = None
    # The base of the seeds for the blocks, and whether every block gets one. If not, `draws` tells which do.
    seed: int | None = None
    is_seeded: bool | None = None
    draws: dict[str, Any] | None = None
    # The seed or state of the generator from which torch's iterator seeds the workers of a stream.
    worker_generator: int | Tensor | None = None
    # Whether a stream of each rank's own gets the same random numbers on all ranks up to its first sample.
    opens_in_common: bool | None = None
    # Whether generators that `worker_init_fn` has seeded keep those seeds.
    keeps_users_seeds: bool | None = None
    # Whether the order is that of a `DistributedSampler` for one rank, and its seed plus its epoch.
    is_permuted: bool | None = None
    permutation: int | None = None
    # How often torch's iterator calls `iter` of a sampler that may draw in that call, and whether it draws a seed.
    eager_calls: int | None = None
    draws_seed: bool | None = None
    # The states of the samplers and their generators, and the epochs that the user has set.
    snapshot: dict[str, Any] | None = None
    epochs: dict[str, Any] | None = None
    # Version 1 did not tell datasets the epoch, and their saved states belong to the one that they had.
    tells_datasets: bool = True
    # A checksum of which samples the `Subset`s in the dataset select.
    subsets: int | None = None
    # From versions 1 and 2: the number of shards, and a checksum of the indices of shard 0.
    old_checksum: tuple[int, int] | None = None

    # The global generators before some calls of a loader that has its own `__iter__`, by the number of the call.
    outer_random: dict[int, Any] = field(default_factory=dict)
    # The base of the seeds that torch's generators get in the loop.
    loop_seed: int | None = None
    # Whether the loop calls `gather_for_metrics` or `backward`, which leave a filler out.
    handles_fillers: bool = False


@dataclass
class Position:
    epoch: int = 0
    # `None` before the epoch has begun.
    progress: Progress | None = None
    # Whether the loader has run out of batches, and stays in the epoch because other ranks have not.
    is_over: bool = False
    # The seed that torch's loader draws for its workers, and the state of the generator that it was drawn from.
    seed: int | None = None
    seed_source: Tensor | None = None
    # How many epochs were left unfinished.
    cut_epochs: int = 0

    def before(self, epoch: int) -> "Position":
        """Persistent workers keep their seed from one epoch to the next."""
        is_cut = self.progress is not None and not self.is_over
        return Position(epoch, None, False, self.seed, self.seed_source, self.cut_epochs + is_cut)


@dataclass
class LoaderState:
    """One rank's part of a loader's `state_dict`."""

    position: Position
    layout: Layout
    common_seed: int | None
    # The epochs that the user has set, as `EpochTeller` describes them.
    epochs: dict[str, Any] | None
    # What the next epoch starts from, if none has begun: the samplers' states, and by worker those of the stream.
    snapshot: dict[str, Any] | None = None
    starts: list[Anchor] = field(default_factory=list)
    # The loader's own `state_dict`.
    own: Frozen | None = None
    job_seed: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **_to_plain(self)}

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "LoaderState":
        state: LoaderState = _from_plain(cls, {name: value for name, value in plain.items() if name != "version"})
        return state


# The fields that hold one of these classes, or a list of them.
_TYPES: dict[str, Any] = {"position": Position, "progress": Progress, "layout": Layout, "own": Frozen, "state": Frozen}
_TYPES |= dict.fromkeys(("places", "outer", "skipped"), Place) | dict.fromkeys(("start", "starts", "anchor"), Anchor)


def _to_plain(value: Any) -> Any:
    if value is None or isinstance(value, list):
        return None if value is None else [_to_plain(item) for item in value]
    if isinstance(value, Frozen):
        # In a tuple, which tells a state that is `None` from none.
        return (value.thaw(),)
    fields = vars(value) if dataclasses.is_dataclass(value) else value._asdict()
    return {name: _to_plain(part) if name in _TYPES else copy.deepcopy(part) for name, part in fields.items()}


def _from_plain(kind: Any, plain: Any) -> Any:
    if plain is None:
        return None
    if kind is Frozen:
        return Frozen(plain[0])
    if isinstance(plain, list):
        return [_from_plain(kind, item) for item in plain]
    return kind(
        **{
            name: _from_plain(_TYPES[name], part) if name in _TYPES else copy.deepcopy(part)
            for name, part in plain.items()
        }
    )
