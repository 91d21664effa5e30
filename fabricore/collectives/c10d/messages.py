"""`isend` and `irecv` of the backend.

Unlike a communicator's calls, these do not queue: they match by peer and tag, in any order, beside the collectives. So
they travel on gloo. A header goes first, because gloo ends the process if it gets more bytes than were expected, and
says nothing if it gets fewer.
"""

import itertools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.stack import call_site
from fabricore._utils.text import name_tensor
from fabricore._utils.timeouts import FOREVER
from fabricore.collectives.communicator import Communicator
from fabricore.control.deadlock import HelperThread, calling_threads
from fabricore.control.fingerprint import Call, CallReport, explain_mismatch
from fabricore.control.watchdog import CHECK_INTERVAL_SECONDS
from fabricore.errors import DesyncError, FabricoreError
from fabricore.serialization.buffers import OutputStaging, buffer_of, readable, tensor_error
from fabricore.transport.gloo import close_connections

_HEADER_BYTES = 512  # Room for a tag, dtype, shape and file name, as lines of text. A pickle would need a signature.
_LONGEST_SITE = 200  # Characters.
_FIRST_BODY_TAG = 2**30  # Each body has a tag of its own from here on. Users' tags are below it.
_THREAD_EXIT_SECONDS = 0.2  # After the connections are closed, a waiting thread needs a moment to let go of them.
_HINT = "A send needs a receive with the same tag, dtype and number of elements."


class Messages:
    """The point-to-point calls of one group.

    Args:
        communicator: The group's. Its deadline applies, and a mismatch aborts it.
        gloo: A backend of the same members.
        name: Keeps the counts of two groups apart if they share the communicator.
    """

    def __init__(self, communicator: Communicator, gloo: Any, name: str) -> None:
        self._communicator, self._gloo, self._name = communicator, gloo, name
        self._body_tags = itertools.count()
        self._threads: set[threading.Thread] = set()

    def send(self, tensor: Tensor, peer: int, tag: int) -> "Message":
        message = self._begin("send", tensor, peer, tag)
        body, body_tag = buffer_of(readable(tensor)), _FIRST_BODY_TAG + next(self._body_tags) % (_FIRST_BODY_TAG - 1)
        lines = f"{body_tag}\n{tensor.dtype}\n{tensor.numel()}\n{message.call.arguments}\n{message.site}"
        header = bytearray(lines.encode(errors="replace")[:_HEADER_BYTES].ljust(_HEADER_BYTES))
        works = [self._gloo.send([buffer_of(header).as_tensor()], peer, tag)]
        if body.size:
            works.append(self._gloo.send([body.as_tensor()], peer, body_tag))
        return self._in_thread(message, lambda: [work.wait(FOREVER) for work in works])

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> "Message":
        """With `peer=None`, from whichever member sends with this tag."""
        message, header = self._begin("recv", tensor, peer, tag), bytearray(_HEADER_BYTES)
        into = [buffer_of(header).as_tensor()]
        # Posted by the caller, so that two receives with one peer and tag match in the caller's order.
        work = self._gloo.recv_anysource(into, tag) if peer is None else self._gloo.recv(into, peer, tag)

        def finish() -> None:
            work.wait(FOREVER)
            sender = message.peer = torch_compat.source_rank(work) if peer is None else peer
            if peer is None:
                self._count("recv", sender, tag)
            body_tag, dtype, numel, arguments, site = header.decode(errors="replace").rstrip().split("\n", 4)
            if (dtype, int(numel)) != (str(tensor.dtype), tensor.numel()):
                self._communicator.abort(self._mismatch(message, sender, Call("send", arguments, _HINT, _HINT), site))
            if tensor.numel():
                staging = OutputStaging()
                self._gloo.recv([buffer_of(staging.raw_for(tensor)).as_tensor()], sender, int(body_tag)).wait(FOREVER)
                staging.finish()

        return self._in_thread(message, finish)

    def close(self) -> None:
        if threads := list(self._threads):
            close_connections(self._gloo)
            for thread in threads:
                thread.join(_THREAD_EXIT_SECONDS)

    def _begin(self, op: str, tensor: Tensor, peer: int | None, tag: int) -> "Message":
        communicator = self._communicator
        communicator.check_usable()
        if (error := tensor_error(tensor)) is not None:
            raise error
        if peer == communicator.group_rank or not 0 <= tag < _FIRST_BODY_TAG:
            raise ValueError(f"{op} needs another rank than this one, and a tag from 0 to 2**30 - 1.")
        other = "any" if peer is None else communicator.ranks[peer]
        spec = name_tensor(tensor.dtype, tensor.shape[:8], "cpu")
        call = Call(op, f"{spec} {'to' if op == 'send' else 'from'} {other}, tag={tag}", _HINT, _HINT)
        # The peer has arrived once it has made as many of the matching calls. The watchdog compares the two counts.
        key = (self._name, "recv" if op == "send" else "send", communicator.group_rank, tag)
        if peer is None:
            numbers = communicator.sequence_numbers
            peers = communicator.transport.peers
            required = {each: numbers.get((self._name, op, each, tag), 0) + 1 for each in peers}
        else:
            required = {peer: self._count(op, peer, tag)}
        return Message(communicator, call, peer, key, required, tensor)

    def _count(self, op: str, peer: int, tag: int) -> int:
        numbers, key = self._communicator.sequence_numbers, (self._name, op, peer, tag)
        numbers[key] = numbers.get(key, 0) + 1
        return numbers[key]

    def _in_thread(self, message: "Message", wait: Callable[[], object]) -> "Message":
        """A wait on gloo's send or receive closes the connection if it times out, so a thread waits without a limit."""

        def run() -> None:
            try:
                wait()
            except Exception as error:
                message.error = error
            finally:
                message.done.set()
                self._threads.discard(thread)

        # A receive from any source counts only once it has matched, so until then no deadlock is certain.
        thread = (threading.Thread if message.peer is None else HelperThread)(
            target=run, name="fabricore-p2p", daemon=True
        )
        calling_threads.update([thread, threading.current_thread()])
        self._threads.add(thread)
        thread.start()
        return message

    def _mismatch(self, message: "Message", sender: int, call: Call, site: str) -> DesyncError:
        processes, me = self._communicator.processes, self._communicator.global_rank
        other = self._communicator.ranks[sender]
        reports = {
            me: CallReport(message.call, message.site, processes[me].host),
            other: CallReport(call, site, processes[other].host),
        }
        return DesyncError(explain_mismatch("in a point-to-point call", reports))


class Message(dist.Work):
    """One send or receive under way."""

    def __init__(
        self,
        communicator: Communicator,
        call: Call,
        peer: int | None,
        key: Any,
        required: dict[int, int],
        tensor: Tensor,
    ) -> None:
        super().__init__()
        self.call, self.peer, self.site = call, peer, call_site()[-_LONGEST_SITE:]
        self.done = threading.Event()
        self.error: Exception | None = None
        self._communicator, self._key, self._required, self._tensor = communicator, key, required, tensor

    def is_completed(self) -> bool:
        return self.done.is_set()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.done.wait(CHECK_INTERVAL_SECONDS) or self.error is not None:
            seconds = timeout.total_seconds() if timeout else None
            watchdog = self._communicator.watch_peers(self.call, self.site, self._key, self._required, seconds)
            while not self.done.wait(CHECK_INTERVAL_SECONDS):
                watchdog.check()
            if isinstance(self.error, FabricoreError):
                raise self.error
            if self.error is not None:
                watchdog.diagnose(self.error)
        return True

    def result(self) -> list[Tensor]:
        return [self._tensor]

    def _source_rank(self) -> int:
        assert self.peer is not None
        return self.peer

    source_rank = _source_rank
