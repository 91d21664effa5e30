"""The transport for ranks on one Linux host, through one shared segment.

Collectives move in rounds. Each member writes to its own frame or slot, posts to every other member's semaphore, and
waits for every other member's post. No member can be more than one round ahead, so two sets of frames, slots and
semaphores are enough, and the parity of the round chooses between them.

Point-to-point calls use a mailbox for each ordered pair of members. A member that waits for any of its mailboxes
sleeps on its doorbell, a semaphore that its peers post whenever they have filled or emptied one.

The semaphores also order memory accesses, which plain flags would not do on ARM.
"""

import ctypes
import mmap
import os
from collections.abc import Sequence
from ctypes import memmove
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from fabricore.control.peers import usable_cores
from fabricore.control.watchdog import CHECK_INTERVAL_SECONDS
from fabricore.serialization.buffers import Buffer, Cursor
from fabricore.transport import segment as posix
from fabricore.transport.base import BuffersByPeer, Transport
from fabricore.transport.reduce import ReduceScratch, reduce_local
from fabricore.transport.segment import NONCE_SIZE, SEMAPHORE_SIZE, Segment

_ABORTED_OFFSET = NONCE_SIZE  # One byte, which any member sets to make the others leave their calls.
_CACHE_LINE = 64  # Bytes. What different members write must not share one.
_FRAME_HEADER = 16  # Bytes: the round number and the length of the frame, as two 64-bit words.
_MOST_CACHED_VIEWS = 256  # Bounds the cache in a job whose tensors keep changing size.

_SPIN_SECONDS = 1e-3  # Longer than a wake-up, or two ranks take turns at sleeping.
_OVERSUBSCRIBED_SPIN_SECONDS = 100e-6  # With more ranks than cores, spinning delays the rank that is waited for.
_TRIES_PER_YIELD = 20  # About as long as one `sched_yield` takes, so that a post is seen soon.
_PREEMPTED_SECONDS = 1e-3  # A yield that takes this long means that another process wants the core.
_NO_SPIN_SECONDS = 20e-3  # How long a rank that was preempted sleeps instead of spinning.


class Layout:
    """The offsets in the segment of a group of `size`. It takes at most 3.1 MiB a member, and 64 MiB for 256.

    The first page holds the nonce and the aborted flag. After it, each member has one block, with:

    - semaphores: arrivals for each parity, the doorbell, and `free` and `full` for its mailbox to each member;
    - one frame for each parity;
    - one slot for each parity, and a third slot that is divided into its mailboxes.
    """

    def __init__(self, size: int) -> None:
        self.slot_size = max(min(2**20, 2**23 // size), 2**16) // mmap.PAGESIZE * mmap.PAGESIZE
        self.mailbox_size = self.slot_size // (size - 1) // _CACHE_LINE * _CACHE_LINE
        self.frame_limit = max(2**16 // size, 2**10) // _CACHE_LINE * _CACHE_LINE
        self._frame_size = self.frame_limit + _CACHE_LINE
        self._first_frame = (3 + 2 * size) * SEMAPHORE_SIZE
        self._first_slot = -(-(self._first_frame + 2 * self._frame_size) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._block_size = self._first_slot + 3 * self.slot_size
        self.total = self._block(size)

    def _block(self, member: int) -> int:
        return mmap.PAGESIZE + member * self._block_size

    def arrivals(self, member: int, parity: int) -> int:
        return self._block(member) + parity * SEMAPHORE_SIZE

    def doorbell(self, member: int) -> int:
        return self._block(member) + 2 * SEMAPHORE_SIZE

    def frame(self, member: int, parity: int) -> int:
        """Where the frame's header begins."""
        return self._block(member) + self._first_frame + parity * self._frame_size

    def slot(self, member: int, parity: int) -> int:
        return self._block(member) + self._first_slot + parity * self.slot_size

    def mailbox(self, sender: int, receiver: int) -> tuple[int, int, int]:
        """The mailbox's `free` and `full` semaphores, and its data."""
        free = self._block(sender) + (3 + 2 * receiver) * SEMAPHORE_SIZE
        # A member has no mailbox to itself, so those of the later members move down by one.
        data = self.slot(sender, 2) + (receiver - (receiver > sender)) * self.mailbox_size
        return free, free + SEMAPHORE_SIZE, data


class _Mailbox(NamedTuple):
    free: ctypes.c_void_p
    full: ctypes.c_void_p
    address: int


class SharedMemoryTransport(Transport):
    """Making one initialises this member's semaphores, so no member may start a round before all have made theirs."""

    name = "shm"
    is_private = True

    def __init__(self, segment: Segment, group_rank: int, size: int, ranks_on_host: int) -> None:
        super().__init__(group_rank, size)
        layout = self._layout = Layout(size)
        self.frame_limit = layout.frame_limit
        self._memory, self._address = segment.memory, segment.address
        # The same memory as 64-bit words. A byte offset becomes an index by `>> 3`.
        self._words = memoryview(segment.memory).cast("q")
        self._views: dict[tuple[torch.dtype, int, int, int], list[Tensor]] = {}
        self._rounds = 0
        has_own_core = ranks_on_host <= usable_cores()
        self._spin_seconds = _SPIN_SECONDS if has_own_core else _OVERSUBSCRIBED_SPIN_SECONDS
        self._tries = range(_TRIES_PER_YIELD if has_own_core else 1)
        self._spin_again_at = 0.0

        def mailbox(sender: int, receiver: int) -> _Mailbox:
            free, full, data = layout.mailbox(sender, receiver)
            return _Mailbox(segment.semaphore(free), segment.semaphore(full), segment.address + data)

        # These tables are indexed by parity first. Frames are offsets, and slots are addresses.
        members, parities = range(size), (0, 1)
        self._frames = [[layout.frame(member, parity) for member in members] for parity in parities]
        self._slots = [[segment.address + layout.slot(member, parity) for member in members] for parity in parities]
        self._my_arrivals = [segment.semaphore(layout.arrivals(group_rank, parity)) for parity in parities]
        self._their_arrivals = [
            [segment.semaphore(layout.arrivals(peer, parity)) for peer in self.peers] for parity in parities
        ]
        self._doorbells = [segment.semaphore(layout.doorbell(member)) for member in members]
        self._outboxes = {peer: mailbox(group_rank, peer) for peer in self.peers}
        self._inboxes = {peer: mailbox(peer, group_rank) for peer in self.peers}
        for semaphore in (*self._my_arrivals, self._doorbells[group_rank]):
            posix.sem_init(semaphore, 1, 0)
        for outbox in self._outboxes.values():
            posix.sem_init(outbox.free, 1, 1)
            posix.sem_init(outbox.full, 1, 0)

    def _acquire(self, semaphore: ctypes.c_void_p) -> None:
        """Spin for a moment, since a peer is usually microseconds away, and then sleep under a watchdog."""
        now = perf_counter()
        if now >= self._spin_again_at:
            trywait, until = posix.sem_trywait, now + self._spin_seconds
            while now < until:
                for _ in self._tries:
                    if not trywait(semaphore):
                        return
                # The scheduler may have put the awaited member on this very core.
                os.sched_yield()
                before, now = now, perf_counter()
                if now - before > _PREEMPTED_SECONDS:
                    # A process that sleeps gets a contended core back at once, and one that yields does not.
                    self._spin_again_at = now + _NO_SPIN_SECONDS
        if not posix.sem_wait_for(semaphore, CHECK_INTERVAL_SECONDS):
            watchdog = self.make_watchdog()
            watchdog.check()
            while not posix.sem_wait_for(semaphore, CHECK_INTERVAL_SECONDS):
                watchdog.check()

    def _round(self) -> int:
        """Wait for every member, and return the parity. What they wrote for it may be read until the next round."""
        if self._memory[_ABORTED_OFFSET]:
            self.make_watchdog().diagnose(None)
        parity = self._rounds & 1
        self._rounds += 1
        # Only `absent` reads this number.
        self._words[self._frames[parity][self.group_rank] >> 3] = self._rounds
        for semaphore in self._their_arrivals[parity]:
            posix.sem_post(semaphore)
        mine = self._my_arrivals[parity]
        for _ in self.peers:
            # As in C, a result other than 0 means that the semaphore was not taken.
            if posix.sem_trywait(mine):
                self._acquire(mine)
        return parity

    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        memory, words = self._memory, self._words
        headers = self._frames[self._rounds & 1]
        start = headers[self.group_rank] + _FRAME_HEADER
        words[(start >> 3) - 1] = len(frame)
        memory[start : start + len(frame)] = frame
        self._round()
        return [memory[at + _FRAME_HEADER : at + _FRAME_HEADER + words[(at >> 3) + 1]] for at in headers]

    def all_gather_checked(self, fingerprint: bytes, payload: bytes) -> list[bytes] | None:
        # This is most of the time of a small call, so it avoids every copy and call that it can.
        memory, words, me = self._memory, self._words, self.group_rank
        headers, skip = self._frames[self._rounds & 1], _FRAME_HEADER + len(fingerprint)
        frame, at = fingerprint + payload, headers[me] + _FRAME_HEADER
        words[(at >> 3) - 1] = len(frame)
        memory[at : at + len(frame)] = frame
        self._round()
        payloads = [payload] * self.size
        for peer in self.peers:
            at = headers[peer]
            if memory[at + _FRAME_HEADER : at + skip] != fingerprint:
                return None
            payloads[peer] = memory[at + skip : at + _FRAME_HEADER + words[(at >> 3) + 1]]
        return payloads

    def reduce_checked(self, fingerprint: bytes, address: int, scratch: ReduceScratch) -> bool:
        # The members' payloads are reduced where they lie.
        memory, parity, size, length = self._memory, self._rounds & 1, scratch.size, len(fingerprint)
        headers = self._frames[parity]
        at = headers[self.group_rank] + _FRAME_HEADER
        self._words[(at >> 3) - 1] = length + size
        memory[at : at + length] = fingerprint
        memmove(self._address + at + length, address, size)
        self._round()
        for peer in self.peers:
            at = headers[peer] + _FRAME_HEADER
            if memory[at : at + length] != fingerprint:
                return False
        if (parts := scratch.views[parity]) is None:
            dtype, count = scratch.result.dtype, scratch.result.numel()
            starts = [header + _FRAME_HEADER + length for header in headers]
            parts = scratch.views[parity] = [
                torch.frombuffer(memory, dtype=dtype, count=count, offset=s) for s in starts
            ]
        scratch.reduce_parts(parts, address)
        return True

    def all_gather_v(self, mine: Sequence[Buffer], recvs: BuffersByPeer, longest: int) -> None:
        # Each member writes its bytes once, a slot in each round, and all the others copy them from there.
        slot_size = self._layout.slot_size
        outgoing = Cursor(mine)
        incoming = [(peer, Cursor(buffers)) for peer, buffers in recvs.items()]
        for _ in range(0, longest, slot_size):
            slots = self._slots[self._rounds & 1]
            outgoing.copy_to(slots[self.group_rank], slot_size)
            self._round()
            for peer, cursor in incoming:
                cursor.copy_from(slots[peer], slot_size)

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        me, width, count = self.group_rank, source.element_size(), source.numel()
        source_address, target_address = source.data_ptr(), target.data_ptr()
        chunk_length = self._layout.slot_size // width
        for first in range(0, count, chunk_length):
            length = min(chunk_length, count - first)
            cuts = [length * member // self.size for member in range(self.size + 1)]
            low, high = cuts[me], cuts[me + 1]

            # Reduce-scatter: publish the slices that the others reduce, then reduce this member's own from their slots.
            slot, chunk = self._slots[self._rounds & 1][me], source_address + first * width
            if low:
                memmove(slot, chunk, low * width)
            if high < length:
                memmove(slot + high * width, chunk + high * width, (length - high) * width)
            parity = self._round()

            mine = target[first + low : first + high]
            own = mine if source_address == target_address else source[first + low : first + high]
            if high > low:
                reduce_local([own, *self._peer_views(source.dtype, parity, low, high)], op, mine)

            # All-gather: publish the reduced slice, and copy those of the others.
            slots, chunk = self._slots[1 - parity], target_address + first * width
            memmove(slots[me], chunk + low * width, (high - low) * width)
            self._round()
            for peer in self.peers:
                memmove(chunk + cuts[peer] * width, slots[peer], (cuts[peer + 1] - cuts[peer]) * width)

    def _peer_views(self, dtype: torch.dtype, parity: int, low: int, high: int) -> list[Tensor]:
        """Elements `low` to `high` of each peer's slot. They are cached, since making a view takes microseconds."""
        key = (dtype, parity, low, high)
        if key not in self._views:
            if len(self._views) >= _MOST_CACHED_VIEWS:
                self._views.clear()
            starts = [self._layout.slot(peer, parity) + low * dtype.itemsize for peer in self.peers]
            self._views[key] = [torch.frombuffer(self._memory, dtype=dtype, count=high - low, offset=s) for s in starts]
        return self._views[key]

    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        mailbox_size = self._layout.mailbox_size
        # A transfer takes one semaphore of its mailbox, copies what fits, and posts the other. All transfers advance
        # in turn, so two members that send to each other cannot block each other.
        transfers = []
        for peer, buffers in sends.items():
            box, cursor = self._outboxes[peer], Cursor(buffers)
            transfers.append((cursor, cursor.copy_to, box.address, box.free, box.full, self._doorbells[peer]))
        for peer, buffers in recvs.items():
            box, cursor = self._inboxes[peer], Cursor(buffers)
            transfers.append((cursor, cursor.copy_from, box.address, box.full, box.free, self._doorbells[peer]))
        while transfers := [transfer for transfer in transfers if transfer[0].remaining]:
            self._drain_doorbell()
            is_idle = True
            for _, copy, address, ready, done, doorbell in transfers:
                if not posix.sem_trywait(ready):
                    copy(address, mailbox_size)
                    posix.sem_post(done)
                    posix.sem_post(doorbell)
                    is_idle = False
            if is_idle:
                self._acquire(self._doorbells[self.group_rank])

    def receive_any(self, buffer: Buffer) -> int:
        assert buffer.size <= self._layout.mailbox_size
        while True:
            self._drain_doorbell()
            for peer, inbox in self._inboxes.items():
                if not posix.sem_trywait(inbox.full):
                    memmove(buffer.address, inbox.address, buffer.size)
                    posix.sem_post(inbox.free)
                    posix.sem_post(self._doorbells[peer])
                    return peer
            self._acquire(self._doorbells[self.group_rank])

    def _drain_doorbell(self) -> None:
        """Discard old posts. This comes before looking at the mailboxes, so that a later post is never missed."""
        if self._memory[_ABORTED_OFFSET]:
            self.make_watchdog().diagnose(None)
        while not posix.sem_trywait(self._doorbells[self.group_rank]):
            pass

    def absent(self) -> list[int]:
        reached = [max(self._words[even >> 3], self._words[odd >> 3]) for even, odd in zip(*self._frames, strict=True)]
        return [peer for peer in self.peers if reached[peer] < self._rounds]

    def abort(self) -> None:
        self._memory[_ABORTED_OFFSET] = 1

    def close(self) -> None:
        # The mapping ends with its last reference. Unmapping it here would crash any view that is still alive.
        self._views.clear()
        del self._words, self._memory
