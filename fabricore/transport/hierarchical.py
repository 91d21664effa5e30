"""The transport for several hosts with several ranks each: shared memory within a host, and gloo between hosts.

The first member on each host is its leader. A collective first combines the host's data in shared memory, then the
leaders exchange it, and then each leader hands the result to its host. So data crosses the network once for each host,
and not once for each rank.
"""

import struct
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fabricore.serialization.buffers import Buffer, buffer_of, total_size
from fabricore.transport.base import BuffersByPeer, Transport
from fabricore.transport.gloo import GlooTransport
from fabricore.transport.reduce import partial_results

FRAME_WIDTH = 256  # Bytes for each member. Every call sends all frames to every host, so they are kept short.
_FRAME_LENGTH = struct.Struct("<H")
_CHUNK_BYTES_PER_HOST = 2**20  # A sum goes in chunks, so that a host combines one while the network carries another.


class HierarchicalTransport(Transport):
    """Point-to-point traffic has nothing to combine, and goes straight to its peer.

    Args:
        hosts: The members on each host, ascending, with the hosts in the order of their leaders.
        local: Among the members on this host.
        leaders: Among the leaders, or `None` on the other members.
        direct: Among all members.
    """

    name = "torch"
    supports_tags = True
    frame_limit = FRAME_WIDTH - _FRAME_LENGTH.size

    def __init__(
        self, hosts: Sequence[Sequence[int]], local: Transport, leaders: GlooTransport | None, direct: GlooTransport
    ) -> None:
        super().__init__(direct.group_rank, direct.size)
        self._hosts, self._local, self._leaders, self._direct = hosts, local, leaders, direct
        self._host = next(members for members in hosts if self.group_rank in members)
        self._parts = [part for part in (local, leaders, direct) if part is not None]
        for part in self._parts:
            # The communicator sets `make_watchdog` on this object later, so it is looked up at each use.
            part.make_watchdog = lambda: self.make_watchdog()
        # Every member's frame, host by host. `_offsets` has each one's place, by group rank.
        self._table = bytearray(self.size * FRAME_WIDTH)
        self._table_buffer = buffer_of(self._table)
        self._offsets = (np.argsort(np.concatenate(hosts)) * FRAME_WIDTH).tolist()

    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        frames, table = self._local.all_gather_inline(frame), self._table
        if self._leaders is not None:
            block = b"".join([(_FRAME_LENGTH.pack(len(own)) + own).ljust(FRAME_WIDTH) for own in frames])
            memoryview(table)[:] = b"".join(self._leaders.all_gather_inline(block))
        self._broadcast_on_host([self._table_buffer])
        start = _FRAME_LENGTH.size
        return [bytes(table[at + start : at + start + _FRAME_LENGTH.unpack_from(table, at)[0]]) for at in self._offsets]

    def all_gather_v(self, mine: Sequence[Buffer], recvs: BuffersByPeer, longest: int) -> None:
        buffers = {**recvs, self.group_rank: mine}
        on_host = [buffers.get(member, ()) for member in self._host]
        neighbours = {peer: on_host[peer] for peer in self._local.peers}
        self._local.all_gather_v(mine, neighbours, max(map(total_size, on_host)))
        by_host = [[buffer for member in members for buffer in buffers.get(member, ())] for members in self._hosts]
        ours = by_host[self._hosts.index(self._host)]
        if self._leaders is not None:
            theirs = {peer: by_host[peer] for peer in self._leaders.peers}
            self._leaders.all_gather_v(ours, theirs, max(map(total_size, by_host)))
        self._broadcast_on_host([buffer for host in by_host if host is not ours for buffer in host])

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        with partial_results(source, target, op, self.size) as (total, combine):
            length = _CHUNK_BYTES_PER_HOST * len(self._hosts) // total.element_size()
            chunks, started = total.split(length), []
            for own, chunk in zip((source if total is target else total).split(length), chunks, strict=True):
                if self._local.size > 1:
                    self._local.reduce(own, chunk, combine)
                else:
                    chunk.copy_(own)
                started.append(self._leaders.start_reduce(chunk, combine) if self._leaders else None)
            for chunk, wait in zip(chunks, started, strict=True):
                if wait is not None:
                    wait()
                self._broadcast_on_host([buffer_of(chunk)])

    def _broadcast_on_host(self, buffers: Sequence[Buffer]) -> None:
        """Fill the buffers from those of this host's leader."""
        if self._leaders is None:
            self._local.all_gather_v([], {0: buffers}, total_size(buffers))
        else:
            self._local.all_gather_v(buffers, {}, total_size(buffers))

    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        self._direct.send_recv(sends, recvs)

    def send_recv_tagged(self, sends: BuffersByPeer, recvs: BuffersByPeer, tag: int) -> None:
        self._direct.send_recv_tagged(sends, recvs, tag)

    def receive_any(self, buffer: Buffer) -> int:
        return self._direct.receive_any(buffer)

    def abort(self) -> None:
        for part in self._parts:
            part.abort()

    def close(self) -> None:
        for part in self._parts:
            part.close()
            del part.make_watchdog
