"""Comparing the replicas' values in a few bytes, which runs by default and so must cost next to nothing."""

import struct
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.errors import DivergenceError
from fabricore.serialization.buffers import tensor_error
from fabricore.training.averaging.registry import Unit
from fabricore.training.dtensor import count_pieces, local_part, shard_of
from fabricore.training.replicas import LIKELY_CAUSES, describe_difference

PERIOD_STEPS = 9  # From one sample of the weights to the next. A sample's fixed cost is a tenth of the shortest steps.
_MOST_GROUPS = 10  # The parameters are sampled a group at a time, so each has its turn within 90 steps.
_FEWEST_GROUPS = 2  # So that a model of one large parameter does not read it at every sample.
_CHUNK_BYTES = 2**22  # Of one parameter in one sample. A large sparse embedding takes longer to read than its step.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_DIGESTS = 20  # More would not fit beside a fingerprint.
_DIGEST = struct.Struct("<II")

IF_MEANT = "If that is meant, pass `check_replicas=False` to the strategy."

# By what the value is called: which part of it this rank holds, and a checksum of that.
Sums = dict[str, tuple[Hashable, int]]


def replicated(units: Iterable[Unit], size: int) -> dict[str, Tensor]:
    """By what errors call them, the parameters of which more than one of `size` ranks hold the same part."""
    return {
        f"the parameter {name} of {unit.label}": parameter
        for unit in units
        for position, (name, parameter) in enumerate(zip(unit.names, unit.parameters, strict=True))
        if position not in unit.ignored and count_pieces(parameter) < size and not tensor_error(local_part(parameter))
    }


def digest(sums: Sums) -> bytes:
    """A checksum for each set of values that the same ranks hold, behind one that says which set it is."""
    by_shard: dict[Hashable, dict[str, int]] = defaultdict(dict)
    for name, (shard, value) in sums.items():
        by_shard[shard][name] = value
    pairs = [(repr((shard, list(values))), repr(list(values.values()))) for shard, values in by_shard.items()]
    return b"".join(_DIGEST.pack(*(zlib.crc32(text.encode()) for text in pair)) for pair in pairs[:_MOST_DIGESTS])


def raise_if_different(
    communicator: Communicator, call: Call, digests: Sequence[bytes], sums: Sums, when: str, advice: str = LIKELY_CAUSES
) -> None:
    """Every member calls this, with the `digest` of each."""
    pairs = {pair for theirs in set(digests) for pair in _DIGEST.iter_unpack(theirs)}
    if len(pairs) == len(dict(pairs)):
        return
    values: dict[tuple[str, Hashable], dict[int, Hashable]] = defaultdict(dict)
    for rank, theirs in zip(communicator.ranks, communicator.all_gather_object(call, sums), strict=True):
        for name, (shard, value) in theirs.items():
            values[name, shard][rank] = value
    for (name, _), by_rank in values.items():
        if found := describe_difference(by_rank):
            text = f"the replicas have diverged: {name} differs {found[0]} {when}. {advice} {IF_MEANT}"
            raise DivergenceError(text, found[1])


class _Sample(NamedTuple):
    shards: dict[str, Hashable]
    # On the host. They are valid once `copied` has happened.
    sums: Tensor
    copied: Any


class Sampler:
    """Takes turns through some parameters, and sums their bits as integers.

    Unlike sums of floats, these are exact, and equal for equal NaNs. The sample of a device is read one period later,
    when it has long been computed, so the host never waits for it.
    """

    def __init__(self) -> None:
        self.steps = 0
        self._pending: _Sample | None = None

    def count_step(self) -> bool:
        """Returns whether a sample is due."""
        self.steps += 1
        return self.steps % PERIOD_STEPS == 0

    def take(self, parameters: Mapping[str, Tensor]) -> Sums:
        groups = max(_FEWEST_GROUPS, min(_MOST_GROUPS, len(parameters)))
        cycle, group = divmod(self.steps // PERIOD_STEPS - 1, groups)
        chosen = list(parameters.items())[group::groups]
        # The step is part of the shard, so that a sample is never compared with a later one.
        shards: dict[str, Hashable] = {name: (shard_of(parameter), self.steps) for name, parameter in chosen}
        totals = {name: _sum_of_bits(_chunk_of(local_part(parameter.detach()), cycle)) for name, parameter in chosen}
        sums = {name: (shards.pop(name), int(total)) for name, total in totals.items() if total.is_cpu}
        earlier, self._pending = self._pending, None
        if earlier is not None and earlier.copied.query():
            sums |= dict(
                zip(earlier.shards, zip(earlier.shards.values(), earlier.sums.tolist(), strict=True), strict=True)
            )
        devices = {totals[name].device for name in shards}
        if len(devices) == 1 and (copied := _new_event(device := devices.pop())) is not None:
            stack = torch.stack([totals[name].to(torch.int64) for name in shards]).to("cpu", non_blocking=True)
            copied.record(torch.get_device_module(device).current_stream(device))
            self._pending = _Sample(shards, stack, copied)
        return sums


def _chunk_of(tensor: Tensor, number: int) -> Tensor:
    """Some rows. Consecutive numbers go through all of them, again and again."""
    if tensor.nbytes <= _CHUNK_BYTES:
        return tensor
    rows = max(1, len(tensor) * _CHUNK_BYTES // tensor.nbytes)
    start = number % -(-len(tensor) // rows) * rows
    return tensor[start : start + rows]


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """The sum wraps. A wider one would first convert the whole tensor."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    dtype = _INTEGERS[tensor.element_size()]
    return tensor.view(dtype).sum(dtype=dtype)


def _new_event(device: torch.device) -> Any:
    """`None` for a device on which only a wait could tell that a copy has ended."""
    return torch.get_device_module(device).Event() if device.type in ("cuda", "xpu") else None
