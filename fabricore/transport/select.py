"""Choosing and opening the transport of a group whose members have completed their rendezvous."""

import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from fabricore._utils import torch_compat
from fabricore._utils.env import object_limit, variables_set, wants_shared_memory
from fabricore._utils.text import name_bytes
from fabricore._utils.timeouts import torch_timeout
from fabricore.control.network import interfaces_toward, loopback_interfaces
from fabricore.control.peers import Process
from fabricore.control.rendezvous import Rendezvous
from fabricore.control.traffic import Traffic
from fabricore.transport import segment
from fabricore.transport.base import SoloTransport, Transport
from fabricore.transport.gloo import GlooTransport
from fabricore.transport.hierarchical import FRAME_WIDTH, HierarchicalTransport
from fabricore.transport.segment import Segment, SegmentHandle
from fabricore.transport.shm import Layout, SharedMemoryTransport

SHORTEST_JOIN_SECONDS = 60.0  # Whatever the timeout for calls, since some ranks may still be importing at set-up.


class PeerInfo(NamedTuple):
    """What each member tells the others before they choose a transport."""

    process: Process
    wants_shared_memory: bool
    object_limit: int
    store_address: str | None


class Topology:
    """Where the members of a group are, and the settings that they agree on. All members make one together."""

    def __init__(self, rendezvous: Rendezvous, me: Process) -> None:
        store_address = rendezvous.connection.server_address()
        mine = PeerInfo(me, segment.AVAILABLE and wants_shared_memory(), object_limit(), store_address)
        peers: list[PeerInfo] = rendezvous.all_gather("peer", mine)
        self.group_id = rendezvous.group_id
        # By global rank.
        self.processes = {rank: peer.process for rank, peer in zip(rendezvous.ranks, peers, strict=True)}
        self.object_limit = min(peer.object_limit for peer in peers)
        self.ranks_on_this_host = sum(peer.process.network == me.network for peer in peers)
        # The store's own host may know it only by a loopback address. The other hosts tell which one they have reached.
        store_address = store_address or next((peer.store_address for peer in peers if peer.store_address), None)
        # The variables that point gloo and NCCL at the right network interface.
        is_one_host = self.ranks_on_this_host == len(peers)
        self.interfaces = loopback_interfaces() if is_one_host else interfaces_toward(store_address)
        # Set by `open_transport` if the members could have shared memory, but there was no room for it.
        self.shm_was_full = False
        # What this member's transport has put in the store, to be deleted when it leaves the group.
        self.keys: list[tuple[dist.Store, str]] = []
        self._rendezvous = rendezvous
        self._group_rank = rendezvous.ranks.index(rendezvous.rank)
        self._can_share_memory = bool(me.pid_namespace) and all(
            peer.wants_shared_memory and peer.process.pid_namespace == me.pid_namespace for peer in peers
        )
        # The group ranks on each host. A member that cannot share memory counts as a host of its own.
        hosts: dict[object, list[int]] = {}
        for member, (process, wants_shared, *_) in enumerate(peers):
            place = (process.network, process.pid_namespace) if wants_shared and process.pid_namespace else member
            hosts.setdefault(place, []).append(member)
        self._hosts = list(hosts.values())

    def open_transport(self, ranks_on_host: int, warn_if_full: bool = True) -> Transport:
        """Shared memory as far as the members can attach to it, and gloo for the rest. All call this together.

        `ranks_on_host` counts the ranks that compete for this host's cores, those outside the group included.
        """
        size = len(self.processes)
        if size == 1:
            return SoloTransport()
        if self._can_share_memory and (shared := self._open_shared_memory([range(size)], ranks_on_host, warn_if_full)):
            return shared
        transport: Transport
        direct = transport = self._open_gloo("gloo", range(size))
        has_two_levels = 1 < len(self._hosts) < size and not self.shm_was_full
        if has_two_levels and (local := self._open_shared_memory(self._hosts, ranks_on_host, warn_if_full)):
            firsts, frame_limit = [host[0] for host in self._hosts], max(map(len, self._hosts)) * FRAME_WIDTH
            leaders = self._open_gloo("leaders", firsts, frame_limit) if self._group_rank in firsts else None
            transport = HierarchicalTransport(self._hosts, local, leaders, direct)
        # A member that went on, and perhaps closed its connections, would fail one that is still connecting.
        self._rendezvous.all_gather("connected", None)
        return transport

    def _open_gloo(self, name: str, members: Sequence[int], frame_limit: int | None = None) -> GlooTransport:
        store = dist.PrefixStore(f"{self.group_id}/{name}", self._rendezvous.connection.store)
        timeout = torch_timeout(max(self._rendezvous.timeout, SHORTEST_JOIN_SECONDS))
        traffic = self._rendezvous.monitor.traffic.setdefault(self.group_id, Traffic())
        self.keys.append((store, torch_compat.gloo_address_key(members.index(self._group_rank))))
        with variables_set(self.interfaces), traffic.connecting():
            return GlooTransport(store, members.index(self._group_rank), len(members), timeout, frame_limit)

    def _open_shared_memory(
        self, hosts: Sequence[Sequence[int]], ranks_on_host: int, warn_if_full: bool
    ) -> Transport | None:
        """A transport among the members on this host, whose first member creates the segment.

        The result is `None` on all members of the group unless each of them can attach to its host's segment.
        """
        members = next(host for host in hosts if self._group_rank in host)
        size, me = len(members), members.index(self._group_rank)
        shared: Segment | None = None
        # On a host's first member: the handle, or the reason why there is none.
        mine: SegmentHandle | str | None = None
        if me == 0 and size > 1:
            wanted = Layout(size).total
            try:
                shared, mine = Segment.create(wanted)
            except OSError as error:
                mine = f"{name_bytes(wanted)} of shared memory in {segment.DIRECTORY} ({error.strerror})"
        try:
            handles = self._rendezvous.all_gather(f"segment/{len(hosts)}", mine)
            if not (problems := [handle for handle in handles if isinstance(handle, str)]):
                transport: Transport | None = SoloTransport()
                if size > 1:
                    shared = shared or Segment.attach(handles[members[0]])
                    transport = SharedMemoryTransport(shared, me, size, ranks_on_host) if shared else None
                attached = self._rendezvous.all_gather(f"attached/{len(hosts)}", transport is not None)
                return transport if all(attached) else None
        finally:
            if isinstance(mine, SegmentHandle):
                os.close(mine.descriptor)
        self.shm_was_full = True
        if self._group_rank == 0 and warn_if_full:
            warnings.warn(
                f"Cannot get {problems[0]}, so the ranks fall back to torch.distributed, which is slower. Make room "
                "(Docker: --shm-size), or set FABRICORE_TRANSPORT=torch.",
                RuntimeWarning,
                stacklevel=1,
            )
        return None
