"""What a transport must do: move bytes between the members of one group. Members are counted from 0 here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, Protocol

from torch import Tensor

from fabricore.serialization.buffers import Buffer, allocate, buffer_of
from fabricore.transport.reduce import reduce_local

BuffersByPeer = Mapping[int, Sequence[Buffer]]

# The longest that a transport blocks before it lets signal handlers and `Watch.check` run.
SLICE = 0.04


class Watch(Protocol):
    """Looks after one wait of a transport."""

    def check(self) -> None:
        """Raise if waiting any longer is useless."""

    def explain(self, symptom: Exception | None) -> NoReturn:
        """The link is broken: find out why, and raise that."""


class Transport(ABC):
    name: str
    # The longest frame that `all_gather_inline` takes.
    frame_limit: int
    # Set by the channel that owns the transport.
    watch: Callable[[], Watch]

    def __init__(self, index: int, size: int) -> None:
        self.index = index
        self.size = size
        self.peers = [peer for peer in range(size) if peer != index]

    @abstractmethod
    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        """Give every member's frame to every member."""

    @abstractmethod
    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        """Send and receive at once. The two ends of a parcel list spans of the same sizes."""

    @abstractmethod
    def receive_any(self, span: Buffer) -> int:
        """Receive a short one-span parcel from whoever sends first, and say who did."""

    def all_gather_v(self, mine: Sequence[Buffer], recvs: BuffersByPeer, longest: int) -> None:
        """Give each member's spans to all the others. `longest` is the most bytes that any member has."""
        self.send_recv(dict.fromkeys(self.peers, mine), recvs)

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        """Reduce flat raw tensors, which may be the same one. Each member works out one slice for all."""
        sources, targets = source.tensor_split(self.size), target.tensor_split(self.size)
        mine = targets[self.index]
        theirs = {peer: allocate(mine.shape, mine.dtype) for peer in self.peers}
        self.send_recv(
            {peer: [buffer_of(sources[peer])] for peer in self.peers},
            {peer: [buffer_of(part)] for peer, part in theirs.items()},
        )
        reduce_local([sources[self.index], *theirs.values()], op, mine)
        self.all_gather_v(
            [buffer_of(mine)], {peer: [buffer_of(targets[peer])] for peer in self.peers}, targets[0].nbytes
        )

    def absent(self) -> list[int] | None:
        """The members that have not reached this member's round, if the transport can see that."""
        return None

    @abstractmethod
    def abort(self) -> None:
        """Give up whatever is under way, so that no late member completes it."""

    @abstractmethod
    def close(self) -> None:
        """Release everything."""


class SoloTransport(Transport):
    """A group of one."""

    name = "none"
    frame_limit = 2**15

    def __init__(self) -> None:
        super().__init__(0, 1)

    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        return [frame]

    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        assert not sends and not recvs

    def receive_any(self, span: Buffer) -> int:
        raise AssertionError("a group of one has no sender")

    def abort(self) -> None:
        pass

    def close(self) -> None:
        pass
