"""The transport over torch.distributed's gloo, for ranks on any hosts."""

import contextlib
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.timeouts import FOREVER
from fabricore.control.deadlock import HelperThread
from fabricore.control.watchdog import CHECK_INTERVAL_SECONDS
from fabricore.serialization.buffers import Buffer, Cursor, allocate, buffer_of, total_size
from fabricore.transport.base import BuffersByPeer, Transport
from fabricore.transport.reduce import partial_results, reduce_local

_FRAME_LENGTH = struct.Struct("<I")
_CHECK_INTERVAL = timedelta(seconds=CHECK_INTERVAL_SECONDS)
_DATA_TAG = 0
_UNUSED_TAG = 2**31 - 1  # Nothing is ever sent with it, so a receive with it always times out.
_FIRST_FREE_TAG = 1
_COALESCE_BELOW_BYTES = 2**16  # For a smaller buffer, a message of its own costs more than a copy.
_MESSAGE_BYTES = 2**20  # About the size of a message of coalesced buffers.
_MESSAGES_IN_FLIGHT = 4  # For each peer. Coalesced messages are copies, so this bounds the extra memory.
_THREAD_EXIT_SECONDS = 0.2  # After an abort, the waiting thread needs a moment to let go of the group.
_MOST_FOR_ALL_TO_ALL = 3  # Members. For more, a message between each pair costs more than going through one member.
# gloo's own sum is right for these. Its min and max drop NaNs, and it rounds half types at every step.
_SUMMED_BY_GLOO = frozenset({torch.float32, torch.float64, torch.int32, torch.int64})

# The buffers that travel as one send.
_Message = list[Buffer]


class GlooTransport(Transport):
    """Has a gloo group of its own. On the user's group, a stray plain call would be matched with one of ours.

    gloo's own timeouts are turned off, because the watchdog keeps the deadline and can say which rank is late.

    Args:
        store: Where the members find each other's addresses.
        group_rank: This member's.
        size: The number of members.
        timeout: For connecting.
        frame_limit: By default it shrinks as the group grows, since every frame is padded to it.
    """

    name = "torch"
    supports_tags = True

    def __init__(
        self, store: dist.Store, group_rank: int, size: int, timeout: timedelta, frame_limit: int | None = None
    ) -> None:
        super().__init__(group_rank, size)
        self._group: Any = dist.ProcessGroupGloo(store, group_rank, size, timeout)
        # The root of these is member 0.
        self._all_to_all_options, self._reduce_options, self._gather_options, self._broadcast_options = map(
            _without_timeout, (dist.AllToAllOptions, dist.AllreduceOptions, dist.GatherOptions, dist.BroadcastOptions)
        )
        self.frame_limit = frame_limit or max(2**13 // size, 2**8) - _FRAME_LENGTH.size
        width = self.frame_limit + _FRAME_LENGTH.size
        self._outbox = np.zeros((size if size <= _MOST_FOR_ALL_TO_ALL else 1, width), np.uint8)
        self._inbox = np.zeros((size, width), np.uint8)
        self._outbox_tensor, self._inbox_tensor = torch.from_numpy(self._outbox), torch.from_numpy(self._inbox)
        # Started by the first send or receive. It is kept, since torch loses some memory for each thread that calls it.
        self._waiter: threading.Thread | None = None
        self._waits: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        start, outbox, inbox = _FRAME_LENGTH.size, self._outbox_tensor, self._inbox_tensor
        self._outbox[:, : start + len(frame)] = np.frombuffer(_FRAME_LENGTH.pack(len(frame)) + frame, np.uint8)
        # gloo's all-gather is a ring, which takes one step for each member and a message between each pair.
        if self.size <= _MOST_FOR_ALL_TO_ALL:
            self._wait(self._group.alltoall_base(inbox, outbox, [], [], self._all_to_all_options))
        else:
            rows = [list(inbox.unbind())] if self.group_rank == 0 else []
            self._wait(self._group.gather(rows, [outbox[0]], self._gather_options))
            # gloo sends this down a binomial tree.
            self._wait(self._group.broadcast([inbox], self._broadcast_options))
        return [row[start : start + _FRAME_LENGTH.unpack_from(row.data)[0]].tobytes() for row in self._inbox]

    def all_gather_v(self, mine: Sequence[Buffer], recvs: BuffersByPeer, longest: int) -> None:
        """Bruck's algorithm: in each of log2(size) steps, a member passes on all that it has so far."""
        if self.size <= _MOST_FOR_ALL_TO_ALL:
            super().all_gather_v(mine, recvs, longest)
            return
        me, size = self.group_rank, self.size
        blocks = [mine, *(recvs.get((me + step) % size, ()) for step in range(1, size))]
        for distance, count in _bruck_steps(size):
            self.send_recv(
                {(me - distance) % size: [buffer for block in blocks[:count] for buffer in block]},
                {(me + distance) % size: [buffer for block in blocks[distance:][:count] for buffer in block]},
            )

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        if self._suits_ring(source, op):
            if source.data_ptr() != target.data_ptr():
                target.copy_(source)
            self._wait(self._group.allreduce([target], self._reduce_options))
            if op == "mean":
                target.div_(self.size)
        elif self.size <= _MOST_FOR_ALL_TO_ALL:
            super().reduce(source, target, op)
        else:
            with partial_results(source, target, op, self.size) as (total, combine):
                self._reduce_in_steps(total if total is not target else total.copy_(source), combine)

    def start_reduce(self, tensor: Tensor, op: str) -> Callable[[], None]:
        """Reduce in place, in the background if gloo can. The result is there once the returned function has run."""
        if op == "sum" and self._suits_ring(tensor, op):
            return functools.partial(self._wait, self._group.allreduce([tensor], self._reduce_options))
        return functools.partial(self.reduce, tensor, tensor, op)

    def _suits_ring(self, tensor: Tensor, op: str) -> bool:
        """gloo's ring takes a message for each pair of members, which is worth it only if each is large."""
        is_large = tensor.nbytes >= self.size * _COALESCE_BELOW_BYTES or self.size <= _MOST_FOR_ALL_TO_ALL
        return is_large and op in ("sum", "mean") and tensor.dtype in _SUMMED_BY_GLOO

    def _reduce_in_steps(self, tensor: Tensor, op: str) -> None:
        """A reduce-scatter that is Bruck's all-gather run backwards, and then that all-gather."""
        me, size, slices = self.group_rank, self.size, tensor.tensor_split(self.size)
        rotated = [*slices[me:], *slices[:me]]
        for distance, count in reversed(_bruck_steps(size)):
            arrived = [allocate(part.shape, part.dtype) for part in rotated[:count]]
            self.send_recv(
                {(me + distance) % size: [buffer_of(part) for part in rotated[distance:][:count]]},
                {(me - distance) % size: [buffer_of(part) for part in arrived]},
            )
            for part, theirs in zip(rotated, arrived, strict=False):
                reduce_local([part, theirs], op, part)
        recvs = {peer: [buffer_of(slices[peer])] for peer in self.peers}
        self.all_gather_v([buffer_of(slices[me])], recvs, slices[0].nbytes)

    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        self._send_recv(sends, recvs, _DATA_TAG)

    def send_recv_tagged(self, sends: BuffersByPeer, recvs: BuffersByPeer, tag: int) -> None:
        self._send_recv(sends, recvs, _FIRST_FREE_TAG + tag)

    def _send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer, tag: int) -> None:
        outgoing = {peer: list(_coalesce(buffers)) for peer, buffers in sends.items()}
        incoming = {peer: list(_coalesce(buffers)) for peer, buffers in recvs.items()}
        most = max(map(len, [*outgoing.values(), *incoming.values()]), default=0)
        for first in range(0, most, _MESSAGES_IN_FLIGHT):
            window = slice(first, first + _MESSAGES_IN_FLIGHT)
            self._send_recv_messages(
                [(peer, message) for peer, messages in outgoing.items() for message in messages[window]],
                [(peer, message) for peer, messages in incoming.items() for message in messages[window]],
                tag,
            )

    def _send_recv_messages(
        self, sends: list[tuple[int, _Message]], recvs: list[tuple[int, _Message]], tag: int
    ) -> None:
        incoming = [(peer, message, _staging_buffer(message)) for peer, message in recvs]
        outgoing = [(peer, message, _staging_buffer(message)) for peer, message in sends]
        for _, message, staged in outgoing:
            if len(message) > 1:
                Cursor(message).copy_to(staged.address, staged.size)
        self._wait_in_thread(
            lambda: (
                [self._group.recv([staged.as_tensor()], peer, tag) for peer, _, staged in incoming]
                + [self._group.send([staged.as_tensor()], peer, tag) for peer, _, staged in outgoing]
            )
        )
        for _, message, staged in incoming:
            if len(message) > 1:
                Cursor(message).copy_from(staged.address, staged.size)

    def receive_any(self, buffer: Buffer) -> int:
        (work,) = self._wait_in_thread(lambda: [self._group.recv_anysource([buffer.as_tensor()], _DATA_TAG)])
        return torch_compat.source_rank(work)

    def _wait(self, work: Any) -> None:
        """Wait for a collective of gloo's, under a watchdog."""
        watchdog = None
        while not ends_soon(work):
            watchdog = watchdog or self.make_watchdog()
            watchdog.check()
        try:
            work.wait()
            return
        except RuntimeError as error:
            symptom = error
        self.make_watchdog().diagnose(symptom)

    def _wait_in_thread(self, start: Callable[[], list[Any]]) -> list[Any]:
        """Start sends and receives and wait for them, under a watchdog.

        A wait on one of these closes the connection if it times out. So a thread waits without a timeout, and this
        one waits for the thread.
        """
        works: list[Any] = []
        symptoms: list[Exception] = []
        unfinished = threading.Lock()
        unfinished.acquire()

        def wait() -> None:
            try:
                works.extend(start())
                for work in works:
                    work.wait(FOREVER)
            except Exception as error:
                symptoms.append(error)
            finally:
                unfinished.release()

        if self._waiter is None:
            waiter = HelperThread(target=_run_each, args=(self._waits,), name="fabricore-gloo", daemon=True)
            waiter.start()
            self._waiter = waiter
        self._waits.put(wait)
        watchdog = None
        while not unfinished.acquire(timeout=CHECK_INTERVAL_SECONDS):
            watchdog = watchdog or self.make_watchdog()
            watchdog.check()
        if symptoms:
            self.make_watchdog().diagnose(symptoms[0])
        return works

    def abort(self) -> None:
        close_connections(self._group)

    def close(self) -> None:
        self._waits.put(None)
        if self._waiter is not None:
            self._waiter.join(_THREAD_EXIT_SECONDS)
        del self._group


def _run_each(functions: "SimpleQueue[Callable[[], None] | None]") -> None:
    while (function := functions.get()) is not None:
        function()
        # It holds the call's buffers.
        del function


def ends_soon(work: Any) -> bool:
    """Wait one interval at most for a collective of gloo's. Returns whether it has ended, well or not."""
    try:
        work.wait(_CHECK_INTERVAL)
    except RuntimeError:
        # An interval that runs out raises the same type as a failure.
        return bool(work.is_completed())
    return True


def close_connections(gloo: Any) -> None:
    """Fail all work on a gloo backend. Its `abort` does nothing, but a receive that times out closes everything."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            gloo.recv([buffer_of(bytearray(1)).as_tensor()], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _bruck_steps(size: int) -> list[tuple[int, int]]:
    """For each step, how far away a member's two partners are, and how many members' blocks it passes on."""
    return [(2**power, min(2**power, size - 2**power)) for power in range((size - 1).bit_length())]


def _without_timeout(make_options: Callable[[], Any]) -> Any:
    options = make_options()
    options.timeout = FOREVER
    return options


def _coalesce(buffers: Sequence[Buffer]) -> Iterator[_Message]:
    """Group buffers into messages. The sender and the receiver see the same sizes, so they group them alike."""
    message: _Message = []
    size = 0
    for buffer in buffers:
        if buffer.size >= _COALESCE_BELOW_BYTES:
            yield [buffer]
        elif buffer.size:
            message.append(buffer)
            size += buffer.size
            if size >= _MESSAGE_BYTES:
                yield message
                message, size = [], 0
    if message:
        yield message


def _staging_buffer(message: _Message) -> Buffer:
    """The contiguous memory that gloo reads or fills. A message of one buffer needs no copy."""
    return message[0] if len(message) == 1 else buffer_of(np.empty(total_size(message), np.uint8))
