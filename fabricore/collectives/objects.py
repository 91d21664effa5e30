"""The algorithms of the object collectives. `Communicator` runs them. Roots are group ranks.

A small object travels inline with the fingerprint. Of a large one only the sizes do, so that every member can refuse
it before anything is allocated. Then its head moves, which is the pickle and the specs of its tensors and arrays. Last
comes its body, which is their bytes, straight into the tensors and arrays that the result will own.

Over a network, an inline payload and a head carry a signature, with the number of the call as its topic. A body is
never unpickled, and travels as any tensor does.
"""

import pickle
import signal
import struct
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fabricore._utils.text import name_bytes, name_error
from fabricore.collectives.work import AgreedError, Group, Work
from fabricore.errors import SerializationError
from fabricore.serialization.buffers import Buffer, buffer_of
from fabricore.serialization.pickler import Leaf, Packed, Spec, allocate_leaves, from_bytes, unpack
from fabricore.transport.base import BuffersByPeer

# The first byte of an inline payload says what it is.
_PLAIN_PICKLE = 0x80  # A small object without tensors. Every pickle starts with this byte, so it needs no prefix.
_WHOLE = b"w"  # A small object with its tensors.
_LARGE = b"l"  # The sizes of a large object.
_MAY_FAIL = b"?"  # In front of any of those: some member may be unable to unpickle the object.
_SIZES = struct.Struct("<cQQQ")

# An object that has arrived but is not unpickled yet: its inline payload, or a function that unpickles it.
Received = bytes | Callable[[], Any]
# The objects of a call, and whether unpickling may fail on any member. All members have the same answer to that.
Arrived = tuple[list[Received], bool]


class _Sizes(NamedTuple):
    """The bytes in each part of a large object."""

    specs: int
    stream: int
    body: int


class _Outgoing:
    """A large object that this member sends."""

    def __init__(self, work: Work, packed: Packed) -> None:
        self.packed = packed
        specs = pickle.dumps(packed.specs, 5)
        signature = work.group.signature(work.sequence_number, work.group.group_rank, specs, packed.stream)
        self.head = [buffer_of(part) for part in (signature, specs, packed.stream) if part]
        self.sizes = _SIZES.pack(_LARGE, len(specs), len(packed.stream), packed.body_size)


class _Incoming:
    """A large object that this member receives."""

    def __init__(self, work: Work, sender: int, sizes: _Sizes) -> None:
        self._work, self._sender, self._signature = work, sender, bytearray(work.group.signature_size)
        self._pickled_specs, self._stream = np.empty(sizes.specs, np.uint8), np.empty(sizes.stream, np.uint8)
        self.head = [buffer_of(part) for part in (self._signature, self._pickled_specs, self._stream) if len(part)]

    def allocate_body(self) -> list[Buffer]:
        """Call this once the head has arrived."""
        group, topic = self._work.group, self._work.sequence_number
        group.check_signature(topic, self._sender, self._signature, self._pickled_specs, self._stream)
        self._specs: list[Spec] = pickle.loads(self._pickled_specs)  # type: ignore[arg-type]
        self._leaves = allocate_leaves(self._specs)
        return [buffer_of(leaf) for leaf in self._leaves]

    def received(self, group: Group) -> Received:
        return _unpack_later(group, self._stream, self._specs, self._leaves)


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler runs wherever the main thread is, so what it raises inside pickle is no fault of the object."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def pickling_error(obj: Any, cause: Exception) -> SerializationError:
    """What every member raises if one cannot pickle its object."""
    too_deep = isinstance(cause, RecursionError) or isinstance(cause.__cause__, RecursionError)
    reason = "it is nested too deeply. Flatten it" if too_deep else f"{name_error(cause)}. Leave that part out"
    error = SerializationError(f"the {type(obj).__name__} cannot be pickled: {reason}.")
    # The traceback of a RecursionError is a thousand frames of the pickler.
    error.__cause__ = None if too_deep else cause
    return error


def unpickle(group: Group, parts: Sequence[Received]) -> list[Any]:
    """This runs the user's code, which may fail on one member only."""
    objects = []
    try:
        for part in parts:
            if not isinstance(part, bytes):
                objects.append(part())
            elif part[0] == _PLAIN_PICKLE:
                objects.append(pickle.loads(part))
            else:
                objects.append(from_bytes(part[1:], group.device))
    except Exception as cause:
        if is_from_signal_handler(cause):
            raise
        raise SerializationError(
            f"rank {group.global_rank} cannot unpickle what it received: {name_error(cause)}"
        ) from cause
    return objects


def _unpack_later(group: Group, stream: Any, specs: Sequence[Spec], leaves: Sequence[Leaf]) -> Received:
    return lambda: unpack(stream, specs, leaves, group.device)


def _inline_payload(packed: Packed, limit: int) -> bytes | None:
    """The whole object, or `None` if it does not fit."""
    if len(packed.stream) + packed.body_size > limit:
        return None
    payload = _WHOLE + packed.to_bytes() if packed.leaves else packed.stream
    return payload if len(payload) <= limit else None


def _too_large(work: Work, total: int) -> AgreedError:
    return AgreedError(
        SerializationError(
            f"{work.call.op} would carry {name_bytes(total)}, over the limit of "
            f"{name_bytes(work.group.object_limit)}. Send less at a time, or raise FABRICORE_MAX_OBJECT_BYTES."
        )
    )


def _keep(work: Work, packed: Packed) -> Received:
    """In a group of one nothing is sent, so accelerator tensors need not wait for a copy to the host."""
    if (total := len(packed.stream) + packed.body_size) > work.group.object_limit:
        raise _too_large(work, total)
    return packed.local_copy


def gather(work: Work, packed: Packed | None, root: int | None) -> Arrived:
    """Give the object of each member that has one to `root` or, if that is `None`, to every member."""
    group = work.group
    if group.size == 1 and packed is not None:
        return [_keep(work, packed)], False
    payload = b"" if packed is None else _inline_payload(packed, group.inline_limit - group.signature_size - 1)
    outgoing = None
    if payload is None:
        assert packed is not None
        outgoing = _Outgoing(work, packed)
        payload = outgoing.sizes
    if packed and packed.may_fail:
        payload = _MAY_FAIL + payload
    is_signed, topic = group.signer is not None, work.sequence_number
    parts: list[Any] = work.check_and_gather(group.signed(topic, payload) if is_signed else payload)
    if is_signed:
        parts = [group.verified(topic, member, part) for member, part in enumerate(parts)]
    large, total, may_fail = {}, 0, False
    for member, part in enumerate(parts):
        if part.startswith(_MAY_FAIL):
            part, may_fail = part[1:], True
            parts[member] = part
        if part.startswith(_LARGE):
            large[member] = _Sizes(*_SIZES.unpack(part)[1:])
            total += sum(large[member])
        else:
            total += len(part)
    if total > group.object_limit:
        raise _too_large(work, total)
    if large:
        for member, received in _gather_large(work, outgoing, large, root).items():
            parts[member] = received
    return parts, may_fail


def _gather_large(
    work: Work, outgoing: _Outgoing | None, large: dict[int, _Sizes], root: int | None
) -> dict[int, Received]:
    group = work.group
    me, transport = group.group_rank, group.transport
    is_receiver = root is None or root == me

    def transfer(mine: list[Buffer], recvs: BuffersByPeer, longest: int) -> None:
        if root is None:
            transport.all_gather_v(mine, recvs, longest)
        else:
            transport.send_recv({} if is_receiver else {root: mine}, recvs)

    incoming = {
        member: _Incoming(work, member, sizes) for member, sizes in large.items() if is_receiver and member != me
    }
    heads = {member: theirs.head for member, theirs in incoming.items()}
    longest = group.signature_size + max(sizes.specs + sizes.stream for sizes in large.values())
    transfer(outgoing.head if outgoing else [], heads, longest)

    results, body = {}, []
    if outgoing is not None and is_receiver:
        # This member's result needs a copy of its own tensors anyway, and that copy is dense, so send from it.
        own = outgoing.packed.copy_leaves()
        results[me] = _unpack_later(group, outgoing.packed.stream, outgoing.packed.specs, own)
        body = [buffer_of(leaf) for leaf in own]
    elif outgoing is not None:
        body = outgoing.packed.buffers()
    bodies = {member: theirs.allocate_body() for member, theirs in incoming.items()}
    transfer(body, bodies, max(sizes.body for sizes in large.values()))
    return results | {member: theirs.received(group) for member, theirs in incoming.items()}


def scatter(work: Work, packed: list[Packed], root: int) -> Arrived:
    """`packed` has an object for each member on `root`, and is empty elsewhere."""
    group, transport = work.group, work.group.transport
    if group.size == 1:
        return [_keep(work, packed[0])], False
    own_total = sum(len(item.stream) + item.body_size for item in packed)
    total, may_fail = map(
        int, work.check_and_gather(b"%d %d" % (own_total, any(p.may_fail for p in packed)))[root].split()
    )
    if total > group.object_limit:
        raise _too_large(work, total)
    if group.group_rank == root:
        outgoing = {peer: _Outgoing(work, packed[peer]) for peer in transport.peers}
        transport.send_recv({peer: [buffer_of(item.sizes)] for peer, item in outgoing.items()}, {})
        transport.send_recv({peer: item.head for peer, item in outgoing.items()}, {})
        for peer, item in outgoing.items():
            # Tensors with gaps are copied before they are sent. One peer at a time bounds the memory for that.
            transport.send_recv({peer: item.packed.buffers()}, {})
        own = packed[root]
        return [_unpack_later(group, own.stream, own.specs, own.copy_leaves())], bool(may_fail)
    sizes = bytearray(_SIZES.size)
    transport.send_recv({}, {root: [buffer_of(sizes)]})
    incoming = _Incoming(work, root, _Sizes(*_SIZES.unpack(sizes)[1:]))
    transport.send_recv({}, {root: incoming.head})
    transport.send_recv({}, {root: incoming.allocate_body()})
    return [incoming.received(group)], bool(may_fail)
