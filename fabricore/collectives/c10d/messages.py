"""`isend` and `irecv` of the backend.

Unlike a communicator's calls, these do not queue: they match by peer and tag, in any order, beside the collectives. So
they travel on gloo. A header goes first, because gloo ends the process if it gets more bytes than were expected, and
says nothing if it gets fewer.

A wait on gloo's send or receive closes the connection if it times out, so threads of ours wait without a limit.
Messages with one direction, peer and tag form a lane. They complete in order, so one thread serves a whole lane.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.stack import call_site
from fabricore._utils.text import name_tensor
from fabricore._utils.timeouts import FOREVER
from fabricore.collectives.c10d.works import PythonWork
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
_MOST_UNASKED_THREADS = 4  # For sends that nobody waits for. These threads only free the buffers of finished ones.
_HINT = "A send needs a receive with the same tag, dtype and number of elements."

# The op, the peer and the tag.
_Lane = tuple[str, int | None, int]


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
        # Guards the three below.
        self._lock = threading.Lock()
        self._lanes: dict[_Lane, deque[tuple[Message, Callable[[], object]]]] = {}
        # The lanes that have no thread, oldest first, and the threads of the others.
        self._unserved: dict[_Lane, None] = {}
        self._threads: set[threading.Thread] = set()

    def send(self, tensor: Tensor, peer: int, tag: int) -> "Message":
        message = self._begin("send", tensor, peer, tag)
        body, body_tag = buffer_of(readable(tensor)), _FIRST_BODY_TAG + next(self._body_tags) % (_FIRST_BODY_TAG - 1)
        lines = f"{body_tag}\n{tensor.dtype}\n{tensor.numel()}\n{message.call.arguments}\n{message.site}"
        header = bytearray(lines.encode(errors="replace")[:_HEADER_BYTES].ljust(_HEADER_BYTES))
        works = [self._gloo.send([buffer_of(header).as_tensor()], peer, tag)]
        if body.size:
            works.append(self._gloo.send([body.as_tensor()], peer, body_tag))
        return self._enqueue(message, lambda: [work.wait(FOREVER) for work in works])

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> "Message":
        """With `peer=None`, from whichever member sends with this tag."""
        message, header = self._begin("recv", tensor, peer, tag), bytearray(_HEADER_BYTES)
        # The caller may give the tensor other strides once this has returned.
        tensor = tensor.detach()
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

        message.register()
        return self._enqueue(message, finish)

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
        return Message(communicator, call, (op, peer, tag), key, required, tensor, self._serve)

    def _count(self, op: str, peer: int, tag: int) -> int:
        numbers, key = self._communicator.sequence_numbers, (self._name, op, peer, tag)
        numbers[key] = numbers.get(key, 0) + 1
        return numbers[key]

    def _enqueue(self, message: "Message", wait: Callable[[], object]) -> "Message":
        calling_threads.add(threading.current_thread())
        with self._lock:
            if message.lane not in self._lanes:
                self._unserved[message.lane], self._lanes[message.lane] = None, deque()
            self._lanes[message.lane].append((message, wait))
        # gloo sends by itself, but a receive must ask for its body, or the sender would wait.
        if message.call.op == "recv" or len(self._threads) < _MOST_UNASKED_THREADS:
            self._serve(message.lane)
        return message

    def _serve(self, lane: _Lane) -> None:
        """Give the lane a thread, unless it has one."""
        if lane not in self._unserved:
            return
        # A receive from any source counts only once it has matched, so until then no deadlock is certain.
        kind = threading.Thread if lane[1] is None else HelperThread
        thread = kind(target=self._wait_in_lanes, args=(lane,), name="fabricore-p2p", daemon=True)
        calling_threads.add(thread)
        with self._lock:
            if lane in self._unserved:
                del self._unserved[lane]
                self._threads.add(thread)
                thread.start()

    def _wait_in_lanes(self, lane: _Lane) -> None:
        while True:
            message, wait = self._lanes[lane][0]
            try:
                wait()
            except Exception as error:
                message.error = error
            message.done.set()
            with self._lock:
                self._lanes[lane].popleft()
                if self._lanes[lane]:
                    continue
                del self._lanes[lane]
                sends = (each for each in self._unserved if each[0] == "send")
                if lane[1] is None or (following := next(sends, None)) is None:
                    self._threads.discard(threading.current_thread())
                    return
                lane = following
                del self._unserved[lane]

    def _mismatch(self, message: "Message", sender: int, call: Call, site: str) -> DesyncError:
        processes, me = self._communicator.processes, self._communicator.global_rank
        other = self._communicator.ranks[sender]
        reports = {
            me: CallReport(message.call, message.site, processes[me].host),
            other: CallReport(call, site, processes[other].host),
        }
        return DesyncError(explain_mismatch("in a point-to-point call", reports))


class Message(PythonWork):
    """One send or receive under way."""

    def __init__(
        self,
        communicator: Communicator,
        call: Call,
        lane: _Lane,
        key: Any,
        required: dict[int, int],
        tensor: Tensor,
        serve: Callable[[_Lane], None],
    ) -> None:
        super().__init__([tensor])
        self.call, self.lane, self.peer, self.site = call, lane, lane[1], call_site()[-_LONGEST_SITE:]
        self.done = threading.Event()
        self.error: Exception | None = None
        self._communicator, self._key, self._required, self._serve = communicator, key, required, serve

    def is_completed(self) -> bool:
        self._serve(self.lane)
        return self.done.is_set()

    def exception(self) -> BaseException | None:
        return self.error

    def _wait(self, seconds: float | None) -> None:
        self._serve(self.lane)
        if not self.done.wait(CHECK_INTERVAL_SECONDS) or self.error is not None:
            watchdog = self._communicator.watch_peers(self.call, self.site, self._key, self._required, seconds)
            while not self.done.wait(CHECK_INTERVAL_SECONDS):
                watchdog.check()
            if isinstance(self.error, FabricoreError):
                raise self.error
            if self.error is not None:
                watchdog.diagnose(self.error)

    def _source_rank(self) -> int:
        if self.peer is None:
            self.wait()
        assert self.peer is not None
        return self.peer

    source_rank = _source_rank
