"""The transport over torch.distributed, for ranks on any hosts."""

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
from fabricore.serialization.buffers import Buffer, Cursor, buffer_of, total_size
from fabricore.transport.base import SLICE, BuffersByPeer, Transport

_LENGTH = struct.Struct("<I")
_SLICE = timedelta(seconds=SLICE)
_DATA_TAG, _UNUSED_TAG = 0, 1
# Spans smaller than the first size travel together, in bundles of about the second.
_SMALL, _BUNDLE = 2**16, 2**20
# Bundles are copies, so only this many a peer are under way at once.
_WINDOW = 4
# gloo's own sum is right for these. Its min and max drop NaNs, and it rounds half types at every step.
_SUMMED_BY_GLOO = frozenset({torch.float32, torch.float64, torch.int32, torch.int64})


class GlooTransport(Transport):
    """Has a gloo group of its own. On the user's group, a stray plain call would be matched with one of ours."""

    name = "torch"

    def __init__(self, store: dist.Store, index: int, size: int, timeout: timedelta) -> None:
        super().__init__(index, size)
        self._group: Any = dist.ProcessGroupGloo(store, index, size, timeout)
        self._swap_options: Any = dist.AllToAllOptions()
        self._swap_options.timeout = FOREVER
        self._reduce_options: Any = dist.AllreduceOptions()
        self._reduce_options.timeout = FOREVER
        width = max(2**13 // size, 2**8)
        self.frame_limit = width - _LENGTH.size
        self._outbox, self._inbox = np.zeros((2, size, width), np.uint8)
        self._outbox_tensor, self._inbox_tensor = torch.from_numpy(self._outbox), torch.from_numpy(self._inbox)
        self._waiter: threading.Thread | None = None

    def all_gather_inline(self, frame: bytes) -> list[bytes]:
        self._outbox[:, : _LENGTH.size + len(frame)] = np.frombuffer(_LENGTH.pack(len(frame)) + frame, np.uint8)
        # One step, where gloo's all-gather takes one for each member.
        self._await(self._group.alltoall_base(self._inbox_tensor, self._outbox_tensor, [], [], self._swap_options))
        return [row[_LENGTH.size : _LENGTH.size + _LENGTH.unpack_from(row)[0]].tobytes() for row in self._inbox]

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        if op not in ("sum", "mean") or source.dtype not in _SUMMED_BY_GLOO:
            super().reduce(source, target, op)
            return
        if source.data_ptr() != target.data_ptr():
            target.copy_(source)
        self._await(self._group.allreduce([target], self._reduce_options))
        if op == "mean":
            target.div_(self.size)

    def send_recv(self, sends: BuffersByPeer, recvs: BuffersByPeer) -> None:
        outgoing = {peer: list(_bundle(spans)) for peer, spans in sends.items()}
        incoming = {peer: list(_bundle(spans)) for peer, spans in recvs.items()}
        for first in range(0, max(map(len, [*outgoing.values(), *incoming.values()]), default=0), _WINDOW):
            window = slice(first, first + _WINDOW)
            self._move_bundles(
                [(peer, bundle) for peer, bundles in outgoing.items() for bundle in bundles[window]],
                [(peer, bundle) for peer, bundles in incoming.items() for bundle in bundles[window]],
            )

    def _move_bundles(self, sends: list[tuple[int, list[Buffer]]], recvs: list[tuple[int, list[Buffer]]]) -> None:
        inward = [(peer, bundle, _carrier(bundle)) for peer, bundle in recvs]
        outward = [(peer, bundle, _carrier(bundle)) for peer, bundle in sends]
        for _, bundle, carrier in outward:
            if len(bundle) > 1:
                Cursor(bundle).copy_to(carrier.address, carrier.size)
        self._await_pairs(
            lambda: (
                [self._group.recv([carrier.as_tensor()], peer, _DATA_TAG) for peer, _, carrier in inward]
                + [self._group.send([carrier.as_tensor()], peer, _DATA_TAG) for peer, _, carrier in outward]
            )
        )
        for _, bundle, carrier in inward:
            if len(bundle) > 1:
                Cursor(bundle).copy_from(carrier.address, carrier.size)

    def receive_any(self, span: Buffer) -> int:
        (work,) = self._await_pairs(lambda: [self._group.recv_anysource([span.as_tensor()], _DATA_TAG)])
        return torch_compat.source_rank(work)

    def _await(self, work: Any) -> None:
        watch = None
        while True:
            try:
                work.wait(_SLICE)
                return
            except RuntimeError:
                # A slice that runs out and a failure look the same from here.
                if work.is_completed():
                    break
            watch = watch or self.watch()
            watch.check()
        try:
            work.wait()
            return
        except RuntimeError as error:
            symptom = error
        self.watch().explain(symptom)

    def _await_pairs(self, start: Callable[[], list[Any]]) -> list[Any]:
        """A timed-out wait on a send or receive closes the connection, so a thread waits and we watch the thread."""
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
        waiter.join(SLICE)
        if waiter.is_alive():
            watch = self.watch()
            while waiter.is_alive():
                watch.check()
                waiter.join(SLICE)
        if symptoms:
            self.watch().explain(symptoms[0])
        return works

    def abort(self) -> None:
        # gloo's `abort` does nothing, but a receive that times out closes every connection and fails all work.
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                nothing = buffer_of(bytearray(1)).as_tensor()
                self._group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        if self._waiter is not None:
            self._waiter.join(0.2)
        del self._group


def _bundle(spans: Sequence[Buffer]) -> Iterator[list[Buffer]]:
    """Group spans into messages. Both ends see the same sizes, so they group alike."""
    bundle: list[Buffer] = []
    size = 0
    for span in spans:
        if span.size >= _SMALL:
            yield [span]
        elif span.size:
            bundle.append(span)
            size += span.size
            if size >= _BUNDLE:
                yield bundle
                bundle, size = [], 0
    if bundle:
        yield bundle


def _carrier(bundle: list[Buffer]) -> Buffer:
    return bundle[0] if len(bundle) == 1 else buffer_of(np.empty(total_size(bundle), np.uint8))
