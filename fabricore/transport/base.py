"""What a transport must do: move bytes between the members of one group. All ranks here are group ranks."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from fabricore.control.watchdog import Watchdog
from fabricore.serialization.buffers import Buffer, allocate, buffer_of
from fabricore.transport.reduce import ReduceScratch, reduce_local

BuffersByPeer = Mapping[int, Sequence[Buffer]]


class Transport(ABC):
    """The extension point for a new way to move bytes.

    A transport checks no arguments, because its communicator has done so. It must never block for longer than
    `CHECK_INTERVAL_SECONDS` at a time. When a wait lasts longer, it calls `make_watchdog()` once and then that
    watchdog's `check` after every interval. When it loses a connection, it calls the watchdog's `diagnose`.
    """

    # What `Collective.transport` returns.
    name: str
    # The most bytes that `all_gather_inline` takes from one member.
    frame_limit: int
    # Whether `send_recv_tagged` works. Only a transport whose rounds are slow has a use for it.
    supports_tags = False
    # Whether only this user's processes can write to it. On any other transport, pickles are signed.
    is_private = False
    # Set by the communicator that owns the transport.
    make_watchdog: Callable[[], Watchdog]

    def __init__(self, group_rank: int, size: int) -> None:
        self.group_rank = group_rank
        self.size = size
        self.peers = [peer for peer in range(size) if peer != group_rank]

    @abstractmethod
    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        """Give every member's short frame to every member, in one round. Frames may differ in length."""

    def all_gather_checked(self, fingerprint: bytes, payload: bytes) -> list[bytes] | None:
        """`all_gather_inline` of the two together. Returns the payloads, or `None` if the fingerprints differ."""
        frames = self.all_gather_inline(fingerprint + payload)
        if all(frame.startswith(fingerprint) for frame in frames):
            return [frame[len(fingerprint) :] for frame in frames]
        return None

    def reduce_checked(self, fingerprint: bytes, address: int, scratch: ReduceScratch) -> bool:
        """`all_gather_checked` of the bytes at `address`, which are then replaced by the members' reduction."""
        payloads = self.all_gather_checked(fingerprint, ctypes.string_at(address, scratch.size))
        if payloads is not None:
            scratch.reduce(payloads, address)
        return payloads is not None

    @abstractmethod
    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        """Send and receive at once. A sender and its receiver must list buffers of the same sizes."""

    @abstractmethod
    def receive_any(self, buffer: Buffer) -> int:
        """Receive one short buffer from whichever member sends first, and return that member."""

    def send_recv_tagged(self, sends: BuffersByPeer, recvs: BuffersByPeer, tag: int) -> None:
        """`send_recv` in which a send only ever meets a receive with the same `tag`, a number below 2**30."""
        raise NotImplementedError

    def all_gather_v(self, mine: Sequence[Buffer], recvs: BuffersByPeer, longest: int) -> None:
        """Give each member's buffers, if it has any, to all the others. `longest` is the most bytes that any has."""
        self.send_recv(dict.fromkeys(self.peers, mine), recvs)

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        """All-reduce flat, contiguous CPU tensors, which may be the same one.

        This is a reduce-scatter and then an all-gather. Each slice is computed by one member only, so all members get
        the same bits.
        """
        sources, targets = source.tensor_split(self.size), target.tensor_split(self.size)
        mine = targets[self.group_rank]
        theirs = {peer: allocate(mine.shape, mine.dtype) for peer in self.peers}
        self.send_recv(
            {peer: [buffer_of(sources[peer])] for peer in self.peers},
            {peer: [buffer_of(part)] for peer, part in theirs.items()},
        )
        reduce_local([sources[self.group_rank], *theirs.values()], op, mine)
        recvs = {peer: [buffer_of(targets[peer])] for peer in self.peers}
        self.all_gather_v([buffer_of(mine)], recvs, targets[0].nbytes)

    def absent(self) -> list[int] | None:
        """The members that have not reached this member's round, or `None` if the transport cannot see that."""
        return None

    @abstractmethod
    def abort(self) -> None:
        """Give up whatever is under way, so that a member that comes late fails instead of completing it."""

    @abstractmethod
    def close(self) -> None:
        """Release all memory and connections."""


class SoloTransport(Transport):
    """A group of one, which has nobody to send to."""

    name = "none"
    is_private = True
    frame_limit = 2**15  # Bytes, as for two ranks on shared memory, so that one rank takes the same code paths.

    def __init__(self) -> None:
        super().__init__(0, 1)

    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        return [frame]

    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        assert not sends and not recvs

    def receive_any(self, buffer: Buffer) -> int:
        raise AssertionError("a group of one has no sender")

    def abort(self) -> None:
        pass

    def close(self) -> None:
        pass
