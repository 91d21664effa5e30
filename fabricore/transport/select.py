"""Choosing and opening the transport of a group whose members have met."""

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
from fabricore.transport.segment import Offer, Segment
from fabricore.transport.shm import Layout, SharedMemoryTransport

# Ranks reach a set-up at very different times, since some are still importing.
SHORTEST_LOCAL_JOIN = 60.0


class PeerInfo(NamedTuple):
    process: Process
    wants_shared_memory: bool
    object_limit: int


class Topology:
    """Who the members are, and what they agree on. Making one is a collective step."""

    def __init__(self, meeting: Rendezvous, me: Process) -> None:
        cards: list[PeerInfo] = meeting.share(
            "card", PeerInfo(me, segment.AVAILABLE and wants_shared_memory(), object_limit())
        )
        self.meeting = meeting
        self.processes = {rank: card.process for rank, card in zip(meeting.ranks, cards, strict=True)}
        self.object_limit = min(card.object_limit for card in cards)
        self.on_this_host = sum(card.process.network == me.network for card in cards)
        # The variables that point gloo and NCCL at the right network interface.
        is_local = self.on_this_host == len(cards)
        self.interfaces = loopback_interfaces() if is_local else interfaces_toward(meeting.link.address)
        self.found_no_room = False
        self._may_share = bool(me.space) and all(
            card.wants_shared_memory and card.process.space == me.space for card in cards
        )

    def open_transport(self, ranks_on_host: int, warn_of_room: bool) -> Transport:
        meeting, size = self.meeting, len(self.processes)
        index = meeting.ranks.index(meeting.rank)
        transport: Transport | None = None
        if size == 1:
            return SoloTransport()
        if self._may_share:
            transport = self._open_shared_memory(index, ranks_on_host, warn_of_room)
        if transport is None:
            store = dist.PrefixStore(f"{meeting.token}/gloo", meeting.link.store)
            with variables_set(self.interfaces):
                transport = GlooTransport(store, index, size, torch_timeout(max(meeting.timeout, SHORTEST_LOCAL_JOIN)))
            # Nobody may go on, and perhaps close a connection, while another is still connecting.
            meeting.share("connected", None)
        return transport

    def _open_shared_memory(self, index: int, ranks_on_host: int, warn_of_room: bool) -> Transport | None:
        """`None` on all members unless every one of them can attach."""
        size = len(self.processes)
        wanted = Layout(size).total
        shared: Segment | None = None
        mine: Offer | str | None = None
        if index == 0:
            try:
                shared, mine = Segment.create(wanted)
            except OSError as error:
                mine = str(error.strerror)
        try:
            offer = self.meeting.share("offer", mine)[0]
            if isinstance(offer, Offer):
                shared = shared or Segment.attach(offer)
                transport = None if shared is None else SharedMemoryTransport(shared, index, size, ranks_on_host)
                return transport if all(self.meeting.share("attached", transport is not None)) else None
        finally:
            if isinstance(mine, Offer):
                os.close(mine.descriptor)
        self.found_no_room = True
        if index == 0 and warn_of_room:
            warnings.warn(
                f"Cannot get {name_bytes(wanted)} of shared memory in {segment.DIRECTORY} ({offer}), so the ranks fall "
                "back to torch.distributed, which is slower. Make room (Docker: --shm-size), or set "
                "FABRICORE_TRANSPORT=torch.",
                RuntimeWarning,
                stacklevel=1,
            )
        return None
