"""The transport for ranks on one Linux host.

Members move in rounds: each writes to its own slot, posts to everyone's semaphore, and waits for everyone's post.
No member can be more than one round ahead, so two alternating sets of slots and semaphores are enough. Pairs have
a lane each way besides. The semaphores also order memory, which plain flags would not on ARM.
"""

import ctypes
import mmap
import os
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from fabricore.control.peers import usable_cores
from fabricore.serialization.buffers import Buffer, Cursor
from fabricore.transport import segment as posix
from fabricore.transport.base import SLICE, BuffersByPeer, Transport
from fabricore.transport.reduce import reduce_local
from fabricore.transport.segment import NONCE_SIZE, SEMAPHORE_SIZE, Segment

_ABORTED = NONCE_SIZE
_LINE = 64
# Seconds. A spin must outlast a wake-up, or two members take turns at sleeping for ever.
_SPIN, _CROWDED_SPIN, _LOST_CORE, _REST = 1e-3, 100e-6, 1e-3, 20e-3


class Layout:
    """Where everything is in the segment of a group of `size`. At most 3.1 MiB a member, and 64 MiB for 256."""

    def __init__(self, size: int) -> None:
        self.slot_size = max(min(2**20, 2**23 // size), 2**16) // mmap.PAGESIZE * mmap.PAGESIZE
        self.lane_size = self.slot_size // (size - 1) // _LINE * _LINE
        self.frame_limit = max(2**16 // size, 2**10) // _LINE * _LINE
        self._frame_size = self.frame_limit + _LINE
        self._frames = (3 + 2 * size) * SEMAPHORE_SIZE
        self._slots = -(-(self._frames + 2 * self._frame_size) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._block = self._slots + 3 * self.slot_size
        self.total = self._start(size)

    def _start(self, member: int) -> int:
        return mmap.PAGESIZE + member * self._block

    def arrivals(self, member: int, parity: int) -> int:
        return self._start(member) + parity * SEMAPHORE_SIZE

    def bell(self, member: int) -> int:
        return self._start(member) + 2 * SEMAPHORE_SIZE

    def frame(self, member: int, parity: int) -> int:
        """Eight bytes of round number and eight of length come before the frame itself."""
        return self._start(member) + self._frames + parity * self._frame_size

    def slot(self, member: int, parity: int) -> int:
        return self._start(member) + self._slots + parity * self.slot_size

    def lane(self, sender: int, receiver: int) -> tuple[int, int, int]:
        """The lane's `free` and `full` semaphores, and its data."""
        free = self._start(sender) + (3 + 2 * receiver) * SEMAPHORE_SIZE
        return free, free + SEMAPHORE_SIZE, self.slot(sender, 2) + (receiver - (receiver > sender)) * self.lane_size


class _Lane(NamedTuple):
    free: ctypes.c_void_p
    full: ctypes.c_void_p
    address: int


class SharedMemoryTransport(Transport):
    name = "shm"

    def __init__(self, segment: Segment, index: int, size: int, ranks_on_host: int) -> None:
        """Prepares this member's semaphores. No member may start a round before all have been here."""
        super().__init__(index, size)
        layout = self._layout = Layout(size)
        self.frame_limit = layout.frame_limit
        self._memory = segment.memory
        self._words = memoryview(segment.memory).cast("q")
        self._views: dict[tuple[torch.dtype, int, int, int], list[Tensor]] = {}
        self._rounds = 0
        # A member that spins on a core that another member needs only delays what it waits for.
        has_a_core = ranks_on_host <= usable_cores()
        self._spin, self._tries = (_SPIN, range(20)) if has_a_core else (_CROWDED_SPIN, range(1))
        self._spin_again_at = 0.0

        def lane(sender: int, receiver: int) -> _Lane:
            free, full, data = layout.lane(sender, receiver)
            return _Lane(segment.semaphore(free), segment.semaphore(full), segment.address + data)

        members, parities = range(size), (0, 1)
        self._frames = [[layout.frame(member, parity) for member in members] for parity in parities]
        self._slots = [[segment.address + layout.slot(member, parity) for member in members] for parity in parities]
        self._my_arrivals = [segment.semaphore(layout.arrivals(index, parity)) for parity in parities]
        self._their_arrivals = [
            [segment.semaphore(layout.arrivals(p, parity)) for p in self.peers] for parity in parities
        ]
        self._bells = [segment.semaphore(layout.bell(member)) for member in members]
        self._outward = {peer: lane(index, peer) for peer in self.peers}
        self._inward = {peer: lane(peer, index) for peer in self.peers}
        for semaphore in (*self._my_arrivals, self._bells[index]):
            posix.sem_init(semaphore, 1, 0)
        for outward in self._outward.values():
            posix.sem_init(outward.free, 1, 1)
            posix.sem_init(outward.full, 1, 0)

    def _take(self, semaphore: ctypes.c_void_p) -> None:
        now = perf_counter()
        if now >= self._spin_again_at:
            trywait, until = posix.sem_trywait, now + self._spin
            while now < until:
                for _ in self._tries:
                    if not trywait(semaphore):
                        return
                # The scheduler may have put the awaited member on this very core.
                os.sched_yield()
                before, now = now, perf_counter()
                if now - before > _LOST_CORE:
                    # Something else wants the core. A sleeper gets it back at once, and a yielder does not.
                    self._spin_again_at = now + _REST
        if not posix.sem_wait_for(semaphore, SLICE):
            watch = self.watch()
            watch.check()
            while not posix.sem_wait_for(semaphore, SLICE):
                watch.check()

    def _round(self) -> int:
        """Meet the others. What they wrote for the returned parity may be read until this member's next round."""
        if self._memory[_ABORTED]:
            self.watch().explain(None)
        parity = self._rounds & 1
        self._rounds += 1
        self._words[self._frames[parity][self.index] >> 3] = self._rounds
        for semaphore in self._their_arrivals[parity]:
            posix.sem_post(semaphore)
        mine = self._my_arrivals[parity]
        for _ in self.peers:
            if posix.sem_trywait(mine):
                self._take(mine)
        return parity

    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        memory, words = self._memory, self._words
        starts = self._frames[self._rounds & 1]
        start = starts[self.index] + 16
        words[(start >> 3) - 1] = len(frame)
        memory[start : start + len(frame)] = frame
        self._round()
        return [memory[start + 16 : start + 16 + words[(start >> 3) + 1]] for start in starts]

    def all_gather_v(self, mine: Sequence[Buffer], recvs: BuffersByPeer, longest: int) -> None:
        slot_size = self._layout.slot_size
        outgoing = Cursor(mine)
        incoming = [(peer, Cursor(spans)) for peer, spans in recvs.items()]
        for _ in range(0, longest, slot_size):
            slots = self._slots[self._rounds & 1]
            outgoing.copy_to(slots[self.index], slot_size)
            self._round()
            for peer, cursor in incoming:
                cursor.copy_from(slots[peer], slot_size)

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        me, width, count = self.index, source.element_size(), source.numel()
        source_address, target_address = source.data_ptr(), target.data_ptr()
        step = self._layout.slot_size // width
        for first in range(0, count, step):
            length = min(step, count - first)
            cuts = [length * member // self.size for member in range(self.size + 1)]
            low, high = cuts[me], cuts[me + 1]

            # Offer the slices that the others reduce.
            slot, chunk = self._slots[self._rounds & 1][me], source_address + first * width
            if low:
                ctypes.memmove(slot, chunk, low * width)
            if high < length:
                ctypes.memmove(slot + high * width, chunk + high * width, (length - high) * width)
            parity = self._round()

            mine = target[first + low : first + high]
            own = mine if source_address == target_address else source[first + low : first + high]
            if high > low:
                reduce_local([own, *self._peer_views(source.dtype, parity, low, high)], op, mine)

            # Swap the reduced slices.
            slots, chunk = self._slots[1 - parity], target_address + first * width
            ctypes.memmove(slots[me], chunk + low * width, (high - low) * width)
            self._round()
            for peer in self.peers:
                ctypes.memmove(chunk + cuts[peer] * width, slots[peer], (cuts[peer + 1] - cuts[peer]) * width)

    def _peer_views(self, dtype: torch.dtype, parity: int, low: int, high: int) -> list[Tensor]:
        key = (dtype, parity, low, high)
        if key not in self._views:
            if len(self._views) >= 256:
                self._views.clear()
            starts = [self._layout.slot(peer, parity) + low * dtype.itemsize for peer in self.peers]
            self._views[key] = [torch.frombuffer(self._memory, dtype=dtype, count=high - low, offset=s) for s in starts]
        return self._views[key]

    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        lane_size = self._layout.lane_size
        # Each job waits for one semaphore, copies a laneful, and posts the other.
        jobs = []
        for peer, spans in sends.items():
            lane, cursor = self._outward[peer], Cursor(spans)
            jobs.append((cursor, cursor.copy_to, lane.address, lane.free, lane.full, self._bells[peer]))
        for peer, spans in recvs.items():
            lane, cursor = self._inward[peer], Cursor(spans)
            jobs.append((cursor, cursor.copy_from, lane.address, lane.full, lane.free, self._bells[peer]))
        while jobs := [job for job in jobs if job[0].remaining]:
            self._silence_bell()
            idle = True
            for _, copy, address, ready, done, bell in jobs:
                if not posix.sem_trywait(ready):
                    copy(address, lane_size)
                    posix.sem_post(done)
                    posix.sem_post(bell)
                    idle = False
            if idle:
                self._take(self._bells[self.index])

    def receive_any(self, span: Buffer) -> int:
        assert span.size <= self._layout.lane_size
        while True:
            self._silence_bell()
            for peer, lane in self._inward.items():
                if not posix.sem_trywait(lane.full):
                    ctypes.memmove(span.address, lane.address, span.size)
                    posix.sem_post(lane.free)
                    posix.sem_post(self._bells[peer])
                    return peer
            self._take(self._bells[self.index])

    def _silence_bell(self) -> None:
        """Forget old rings. Done before looking at the lanes, so that none is missed."""
        if self._memory[_ABORTED]:
            self.watch().explain(None)
        while not posix.sem_trywait(self._bells[self.index]):
            pass

    def absent(self) -> list[int]:
        reached = [max(self._words[a >> 3], self._words[b >> 3]) for a, b in zip(*self._frames, strict=True)]
        return [peer for peer in self.peers if reached[peer] < self._rounds]

    def abort(self) -> None:
        self._memory[_ABORTED] = 1

    def close(self) -> None:
        # The mapping goes with its last reference. Unmapping here would pull it from under any view still alive.
        self._views.clear()
        del self._words, self._memory
