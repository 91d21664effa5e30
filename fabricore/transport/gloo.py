"""The transport over torch.distributed's gloo, for ranks on any hosts."""

import contextlib
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.timeouts import FOREVER
from fabricore.control.watchdog import CHECK_INTERVAL_SECONDS
from fabricore.serialization.buffers import Buffer, Cursor, buffer_of, total_size
from fabricore.transport.base import BuffersByPeer, Transport

_FRAME_LENGTH = struct.Struct("<I")
_CHECK_INTERVAL = timedelta(seconds=CHECK_INTERVAL_SECONDS)
_DATA_TAG = 0
_UNUSED_TAG = 1  # Nothing is ever sent with it, so a receive with it always times out.
_FIRST_FREE_TAG = 2
_COALESCE_BELOW_BYTES = 2**16  # For a smaller buffer, a message of its own costs more than a copy.
_MESSAGE_BYTES = 2**20  # About the size of a message of coalesced buffers.
_MESSAGES_IN_FLIGHT = 4  # For each peer. Coalesced messages are copies, so this bounds the extra memory.
_THREAD_EXIT_SECONDS = 0.2  # After an abort, the waiting thread needs a moment to let go of the group.
# gloo's own sum is right for these. Its min and max drop NaNs, and it rounds half types at every step.
_SUMMED_BY_GLOO = frozenset({torch.float32, torch.float64, torch.int32, torch.int64})

# The buffers that travel as one send.
_Message = list[Buffer]


class GlooTransport(Transport):
    """Has a gloo group of its own. On the user's group, a stray plain call would be matched with one of ours.

    gloo's own timeouts are turned off, because the watchdog keeps the deadline and can say which rank is late.
    """

    name = "torch"
    supports_tags = True

    def __init__(self, store: dist.Store, group_rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(group_rank, size)
        self._group: Any = dist.ProcessGroupGloo(store, group_rank, size, timeout)
        self._all_to_all_options: Any = dist.AllToAllOptions()
        self._all_to_all_options.timeout = FOREVER
        self._reduce_options: Any = dist.AllreduceOptions()
        self._reduce_options.timeout = FOREVER
        # gloo needs equal sizes, so every frame is padded to this width. It shrinks as the group grows.
        width = max(2**13 // size, 2**8)
        self.frame_limit = width - _FRAME_LENGTH.size
        self._outbox, self._inbox = np.zeros((2, size, width), np.uint8)
        self._outbox_tensor, self._inbox_tensor = torch.from_numpy(self._outbox), torch.from_numpy(self._inbox)
        self._waiter: threading.Thread | None = None

    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        start = _FRAME_LENGTH.size
        self._outbox[:, : start + len(frame)] = np.frombuffer(_FRAME_LENGTH.pack(len(frame)) + frame, np.uint8)
        # An all-to-all takes one step, where gloo's all-gather takes one for each member.
        self._wait(self._group.alltoall_base(self._inbox_tensor, self._outbox_tensor, [], [], self._all_to_all_options))
        return [row[start : start + _FRAME_LENGTH.unpack_from(row)[0]].tobytes() for row in self._inbox]

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        if op not in ("sum", "mean") or source.dtype not in _SUMMED_BY_GLOO:
            super().reduce(source, target, op)
            return
        if source.data_ptr() != target.data_ptr():
            target.copy_(source)
        self._wait(self._group.allreduce([target], self._reduce_options))
        if op == "mean":
            target.div_(self.size)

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
        while True:
            try:
                work.wait(_CHECK_INTERVAL)
                return
            except RuntimeError:
                # An interval that runs out raises the same type as a failure.
                if work.is_completed():
                    break
            watchdog = watchdog or self.make_watchdog()
            watchdog.check()
        # The work may have succeeded just after the interval ran out, so ask once more.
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

        def wait() -> None:
            try:
                works.extend(start())
                for work in works:
                    work.wait(FOREVER)
            except Exception as error:
                symptoms.append(error)

        waiter = self._waiter = threading.Thread(target=wait, name="fabricore-gloo", daemon=True)
        waiter.start()
        waiter.join(CHECK_INTERVAL_SECONDS)
        if waiter.is_alive():
            watchdog = self.make_watchdog()
            while waiter.is_alive():
                watchdog.check()
                waiter.join(CHECK_INTERVAL_SECONDS)
        if symptoms:
            self.make_watchdog().diagnose(symptoms[0])
        return works

    def abort(self) -> None:
        # gloo's `abort` does nothing, but a receive that times out closes every connection and fails all work.
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                nothing = buffer_of(bytearray(1)).as_tensor()
                self._group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        if self._waiter is not None:
            self._waiter.join(_THREAD_EXIT_SECONDS)
        del self._group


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
