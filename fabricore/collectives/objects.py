"""The object collectives. Roots are indices in the group.

Small objects ride with the agreement check. Of a large one only the sizes do, so that every member can refuse it
before anything is allocated. Then its head moves (what leaves there are, and the pickle), and last its leaves,
straight into the tensors and arrays that the result will own.
"""

import pickle
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fabricore._utils.text import name_bytes, name_error
from fabricore.collectives.communicator import Communicator, Refusal
from fabricore.control.fingerprint import Call
from fabricore.errors import SerializationError
from fabricore.serialization.buffers import Buffer, buffer_of
from fabricore.serialization.pickler import Leaf, Packed, Spec, allocate_leaves, from_bytes, pack, unpack
from fabricore.transport.base import BuffersByPeer

# A note is a pickle (which starts with its protocol byte), a whole small object, or the sizes of a large one.
_PICKLE, _WHOLE, _LARGE = 0x80, b"w", b"l"
_SIZES = struct.Struct("<cQQQ")

_Build = Callable[[], Any]


class _Sizes(NamedTuple):
    specs: int
    stream: int
    body: int


class _Outgoing:
    """A large object on its way out."""

    def __init__(self, packed: Packed) -> None:
        self.packed = packed
        specs = pickle.dumps(packed.specs, 5)
        self.head = [buffer_of(specs), buffer_of(packed.stream)]
        self.note = _SIZES.pack(_LARGE, len(specs), len(packed.stream), packed.body_size)


class _Incoming:
    """A large object on its way in."""

    def __init__(self, sizes: _Sizes) -> None:
        self._specs, self._stream = np.empty(sizes.specs, np.uint8), np.empty(sizes.stream, np.uint8)
        self.head = [buffer_of(self._specs), buffer_of(self._stream)]

    def allocate_body(self) -> list[Buffer]:
        self.specs: list[Spec] = pickle.loads(self._specs)  # type: ignore[arg-type]
        self.leaves = allocate_leaves(self.specs)
        return [buffer_of(leaf) for leaf in self.leaves]

    def builder(self, communicator: Communicator) -> _Build:
        return _builder(communicator, self._stream, self.specs, self.leaves)


def all_gather(communicator: Communicator, call: Call, obj: Any) -> list[Any]:
    return _build(communicator, communicator.run(call, _share, _pack(communicator, call, obj), None))


def gather(communicator: Communicator, call: Call, obj: Any, root: int) -> list[Any] | None:
    parts = communicator.run(call, _share, _pack(communicator, call, obj), root)
    return _build(communicator, parts) if communicator.index == root else None


def broadcast(communicator: Communicator, call: Call, obj: Any, root: int) -> Any:
    packed = _pack(communicator, call, obj) if communicator.index == root else None
    return _build(communicator, [communicator.run(call, _share, packed, None)[root]])[0]


def scatter(communicator: Communicator, call: Call, objs: Sequence[Any] | None, root: int) -> Any:
    packs = []
    if communicator.index == root:
        if not isinstance(objs, Sequence) or isinstance(objs, str | bytes):
            problem = f"the source must pass a list with one object for each rank, not {type(objs).__name__}."
            communicator.refuse(call, (ValueError if objs is None else TypeError)(problem))
        if len(objs) != communicator.size:
            problem = f"the source must pass one object for each of the {communicator.size} ranks, not {len(objs)}."
            communicator.refuse(call, ValueError(problem))
        packs = [_pack(communicator, call, obj) for obj in objs]
    return _build(communicator, [communicator.run(call, _scatter, packs, root)])[0]


def _pack(communicator: Communicator, call: Call, obj: Any) -> Packed:
    try:
        return pack(obj)
    except Exception as cause:
        too_deep = isinstance(cause, RecursionError) or isinstance(cause.__cause__, RecursionError)
        reason = "it is nested too deeply. Flatten it" if too_deep else f"{name_error(cause)}. Leave that part out"
        error = SerializationError(f"the {type(obj).__name__} cannot be pickled: {reason}.")
        error.__cause__ = None if too_deep else cause
    communicator.refuse(call, error)


def _build(communicator: Communicator, parts: Sequence[bytes | _Build]) -> list[Any]:
    """Unpickling runs the user's code, so it waits until the call is over."""
    try:
        return [
            part()
            if not isinstance(part, bytes)
            else pickle.loads(part)
            if part[0] == _PICKLE
            else from_bytes(part[1:], communicator.device)
            for part in parts
        ]
    except Exception as cause:
        raise SerializationError(
            f"rank {communicator.rank} cannot unpickle what it received: {name_error(cause)}"
        ) from cause


def _builder(communicator: Communicator, stream: Any, specs: Sequence[Spec], leaves: Sequence[Leaf]) -> _Build:
    return lambda: unpack(stream, specs, leaves, communicator.device)


def _small_note(packed: Packed, limit: int) -> bytes | None:
    if len(packed.stream) + packed.body_size > limit:
        return None
    note = _WHOLE + packed.to_bytes() if packed.leaves else packed.stream
    return note if len(note) <= limit else None


def _check_limit(communicator: Communicator, total: int) -> None:
    if total > communicator.object_limit:
        raise Refusal(
            SerializationError(
                f"{communicator.call.op} would carry {name_bytes(total)}, over the limit of "
                f"{name_bytes(communicator.object_limit)}. Send less at a time, or raise FABRICORE_MAX_OBJECT_BYTES."
            )
        )


def _share(communicator: Communicator, packed: Packed | None, reader: int | None) -> list[Any]:
    """Give each member's object, if it has one, to `reader` or to all."""
    note = b"" if packed is None else _small_note(packed, communicator.inline_limit)
    outgoing = None
    if note is None:
        assert packed is not None
        outgoing = _Outgoing(packed)
        note = outgoing.note
    parts: list[Any] = communicator.agree(note)
    large, total = {}, 0
    for member, part in enumerate(parts):
        if part.startswith(_LARGE):
            large[member] = _Sizes(*_SIZES.unpack(part)[1:])
            total += sum(large[member])
        else:
            total += len(part)
    _check_limit(communicator, total)
    if not large:
        return parts

    me, transport = communicator.index, communicator.transport
    reads = reader is None or reader == me

    def carry(mine: list[Buffer], recvs: BuffersByPeer, longest: int) -> None:
        if reader is None:
            transport.all_gather_v(mine, recvs, longest)
        else:
            transport.send_recv({} if reads else {reader: mine}, recvs)

    incoming = {member: _Incoming(sizes) for member, sizes in large.items() if reads and member != me}
    heads = {member: parcel.head for member, parcel in incoming.items()}
    carry(outgoing.head if outgoing else [], heads, max(sizes.specs + sizes.stream for sizes in large.values()))

    body = []
    if outgoing is not None and reads:
        # This member's own result doubles as the dense copy to send from.
        own = outgoing.packed.copy_leaves()
        parts[me] = _builder(communicator, outgoing.packed.stream, outgoing.packed.specs, own)
        body = [buffer_of(leaf) for leaf in own]
    elif outgoing is not None:
        body = outgoing.packed.spans()
    bodies = {member: parcel.allocate_body() for member, parcel in incoming.items()}
    carry(body, bodies, max(sizes.body for sizes in large.values()))
    for member, parcel in incoming.items():
        parts[member] = parcel.builder(communicator)
    return parts


def _scatter(communicator: Communicator, packs: list[Packed], root: int) -> _Build:
    total = sum(len(packed.stream) + packed.body_size for packed in packs)
    _check_limit(communicator, int(communicator.agree(b"%d" % total)[root]))
    transport = communicator.transport
    if communicator.index == root:
        outgoing: Mapping[int, _Outgoing] = {peer: _Outgoing(packs[peer]) for peer in transport.peers}
        transport.send_recv({peer: [buffer_of(parcel.note)] for peer, parcel in outgoing.items()}, {})
        transport.send_recv({peer: parcel.head for peer, parcel in outgoing.items()}, {})
        for peer, parcel in outgoing.items():
            # One at a time, so that at most one object's views are copied at once.
            transport.send_recv({peer: parcel.packed.spans()}, {})
        return _builder(communicator, packs[root].stream, packs[root].specs, packs[root].copy_leaves())
    note = bytearray(_SIZES.size)
    transport.send_recv({}, {root: [buffer_of(note)]})
    incoming = _Incoming(_Sizes(*_SIZES.unpack(note)[1:]))
    transport.send_recv({}, {root: incoming.head})
    transport.send_recv({}, {root: incoming.allocate_body()})
    return incoming.builder(communicator)
