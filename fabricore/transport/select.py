"""Choosing and opening the transport of a group whose members have completed their rendezvous."""

import os
import warnings
from typing import NamedTuple

import torch.distributed as dist

from fabricore._utils.env import object_limit, variables_set, wants_shared_memory
from fabricore._utils.text import name_bytes
from fabricore._utils.timeouts import torch_timeout
from fabricore.control.network import interfaces_toward, loopback_interfaces
from fabricore.control.peers import Process
from fabricore.control.rendezvous import Rendezvous
from fabricore.transport import segment
from fabricore.transport.base import SoloTransport, Transport
from fabricore.transport.gloo import GlooTransport
from fabricore.transport.segment import Segment, SegmentHandle
from fabricore.transport.shm import Layout, SharedMemoryTransport

SHORTEST_JOIN_SECONDS = 60.0  # Whatever the timeout for calls, since some ranks may still be importing at set-up.


class PeerInfo(NamedTuple):
    """What each member tells the others before they choose a transport."""

    process: Process
    wants_shared_memory: bool
    object_limit: int


class Topology:
    """Where the members of a group are, and the settings that they agree on. All members make one together."""

    def __init__(self, rendezvous: Rendezvous, me: Process) -> None:
        mine = PeerInfo(me, segment.AVAILABLE and wants_shared_memory(), object_limit())
        peers: list[PeerInfo] = rendezvous.all_gather("peer", mine)
        self.group_id = rendezvous.group_id
        # By global rank.
        self.processes = {rank: peer.process for rank, peer in zip(rendezvous.ranks, peers, strict=True)}
        self.object_limit = min(peer.object_limit for peer in peers)
        self.ranks_on_this_host = sum(peer.process.network == me.network for peer in peers)
        # The variables that point gloo and NCCL at the right network interface.
        is_one_host = self.ranks_on_this_host == len(peers)
        self.interfaces = loopback_interfaces() if is_one_host else interfaces_toward(rendezvous.connection.address)
        # Set by `open_transport` if the members could have shared memory, but there was no room for it.
        self.shm_was_full = False
        self._rendezvous = rendezvous
        self._group_rank = rendezvous.ranks.index(rendezvous.rank)
        self._can_share_memory = bool(me.pid_namespace) and all(
            peer.wants_shared_memory and peer.process.pid_namespace == me.pid_namespace for peer in peers
        )

    def open_transport(self, ranks_on_host: int, warn_if_full: bool = True) -> Transport:
        """Shared memory if every member can attach to it, and otherwise gloo. All members call this together.

        `ranks_on_host` counts the ranks that compete for this host's cores, those outside the group included.
        """
        rendezvous, size = self._rendezvous, len(self.processes)
        if size == 1:
            return SoloTransport()
        if self._can_share_memory and (shared := self._open_shared_memory(ranks_on_host, warn_if_full)) is not None:
            return shared
        store = dist.PrefixStore(f"{self.group_id}/gloo", rendezvous.connection.store)
        timeout = torch_timeout(max(rendezvous.timeout, SHORTEST_JOIN_SECONDS))
        with variables_set(self.interfaces):
            transport = GlooTransport(store, self._group_rank, size, timeout)
        # A member that went on, and perhaps closed its connections, would fail one that is still connecting.
        rendezvous.all_gather("connected", None)
        return transport

    def _open_shared_memory(self, ranks_on_host: int, warn_if_full: bool) -> Transport | None:
        """The first member creates the segment. The result is `None` on all members unless each of them can attach."""
        size = len(self.processes)
        wanted = Layout(size).total
        shared: Segment | None = None
        # On the first member: the handle, or the reason why there is none.
        mine: SegmentHandle | str | None = None
        if self._group_rank == 0:
            try:
                shared, mine = Segment.create(wanted)
            except OSError as error:
                mine = str(error.strerror)
        try:
            handle = self._rendezvous.all_gather("segment", mine)[0]
            if isinstance(handle, SegmentHandle):
                shared = shared or Segment.attach(handle)
                transport = SharedMemoryTransport(shared, self._group_rank, size, ranks_on_host) if shared else None
                return transport if all(self._rendezvous.all_gather("attached", transport is not None)) else None
        finally:
            if isinstance(mine, SegmentHandle):
                os.close(mine.descriptor)
        self.shm_was_full = True
        if self._group_rank == 0 and warn_if_full:
            warnings.warn(
                f"Cannot get {name_bytes(wanted)} of shared memory in {segment.DIRECTORY} ({handle}), so the ranks "
                "fall back to torch.distributed, which is slower. Make room (Docker: --shm-size), or set "
                "FABRICORE_TRANSPORT=torch.",
                RuntimeWarning,
                stacklevel=1,
            )
        return None
