"""Forwarding the ranks' output to the caller's streams: live, in whole lines, and without ever waiting for a stream.

A stream may block for as long as its reader likes, as under `| less`. So threads do the writing. When too much is
waiting for them, the ranks' pipes are left unread, and the ranks wait as any program would. Once they have been
signalled they must be able to end, and the excess is dropped instead.
"""

import _thread
import codecs
import contextlib
import contextvars
import functools
import io
import math
import os
import select
import selectors
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from fabricore._utils.poll import running_clock

_READ_BYTES = 2**20  # The most that a pipe can hold by default, so one read empties it.
_MAX_LINE_CHARACTERS = 2**24  # A longer line is forwarded unfinished, which bounds the caller's memory.
_MAX_WAITING_CHARACTERS = 2**22  # For one stream. It keeps a fast stream busy between two steps of the supervisor.
_LINE_SECONDS = 0.25  # How long the end of a line is waited for. A prompt never gets one.
_FLUSH_SECONDS = 0.2  # How often a rank flushes a line that it has not ended.
_HURRY_SECONDS = 120.0  # How long the excess is dropped after a signal, which a job may outlive. It covers a save.
_POLL_SECONDS = 0.05  # How late a wait notices that it should be given up.

# The streams that `reopen_standard_streams` has replaced in this process. They are kept alive because collecting one
# could close a descriptor that now belongs to its replacement.
_replaced_streams: list[object] = []


class _Writer:
    """Writes to one file, in order, from a thread that lives only while there is something to write."""

    def __init__(self) -> None:
        # How many characters have been put, and how many of those are done with. Each has one thread that adds to it.
        self._total = self.done = 0
        self._tasks: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_abandoned = False

    @property
    def waiting(self) -> int:
        return self._total - self.done

    def write(self, stream: Any, text: str) -> None:
        self._total += len(text)
        self._call(functools.partial(self._write, stream, text))

    def call(self, task: Callable[[], object], size: int) -> None:
        """For a task that writes about `size` characters by itself."""

        def run() -> None:
            try:
                task()
            finally:
                self.done += size

        self._total += size
        self._call(run)

    def _call(self, task: Callable[[], None]) -> None:
        with self._lock:
            self._tasks.append(task)
            if self._thread is not None:
                return
            # A notebook finds the cell that output belongs to in a context variable.
            run = functools.partial(contextvars.copy_context().run, self._run)
            thread = self._thread = threading.Thread(target=run, name="fabricore-output", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # Python 3.12 starts no thread once its exit functions run.
            self._run()

    def drain(self, patience: Callable[[], float]) -> None:
        """Wait until all is written, or nothing has been for `patience()` seconds."""
        done, moved_at = self.done, running_clock.monotonic()
        while (thread := self._thread) is not None:
            thread.join(_POLL_SECONDS)
            now = running_clock.monotonic()
            if self.done != done:
                done, moved_at = self.done, now
            elif now - moved_at > patience():
                return

    def abandon(self) -> None:
        self._is_abandoned = True

    def _run(self) -> None:
        while True:
            with self._lock:
                if self._is_abandoned or not self._tasks:
                    self._tasks.clear()
                    self._thread = None
                    return
                task = self._tasks.popleft()
            # A closed or broken stream, as after `| head`, is no reason to end a job.
            with contextlib.suppress(Exception):
                task()

    def _write(self, stream: Any, text: str) -> None:
        end = self.done + len(text)
        try:
            for piece in self._when_ready(stream, text) if _descriptor_of(stream) is not None else [text]:
                try:
                    stream.write(piece)
                except UnicodeEncodeError as error:
                    stream.write(piece.encode(error.encoding, "backslashreplace").decode(error.encoding))
                stream.flush()
                self.done += len(piece)
        finally:
            self.done = end

    def _when_ready(self, stream: Any, text: str) -> Iterator[str]:
        """Whole lines, as many as a pipe with any room takes. A write that blocked would hold the stream's lock."""
        poller = select.poll()
        poller.register(stream, select.POLLOUT)
        start, most = 0, select.PIPE_BUF if text.isascii() else select.PIPE_BUF // 4
        while start < len(text) and not self._is_abandoned:
            if poller.poll(_POLL_SECONDS * 1000):
                end = text.rfind("\n", start, start + most) + 1 or text.find("\n", start) + 1 or len(text)
                yield text[start:end]
                start = end


def _descriptor_of(stream: Any) -> int | None:
    """`None` for an object that only stands in for a file, as in a notebook."""
    with contextlib.suppress(OSError, ValueError):
        return stream.fileno() if type(stream) is io.TextIOWrapper else None
    return None


class _Pipe:
    """From one stream of one rank to the caller's stream of the same name."""

    def __init__(self, stream_name: str) -> None:
        self.stream_name = stream_name
        self.read_end, self.write_end = os.pipe()
        os.set_blocking(self.read_end, False)
        # A read can end in the middle of a character.
        self.decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self.unfinished_line = ""
        # When that is forwarded even without its end.
        self.due_at = math.inf
        # Whether another rank's output has ended this one's line for it.
        self.was_cut_off = False


class OutputForwarder:
    """The pipes of all ranks of a launch.

    Lines of different ranks never mix. They go to whatever `sys.stdout` or `sys.stderr` is at the time, because pytest
    and notebooks replace these objects and do not watch the descriptors.

    Args:
        selector: The supervisor's. It calls the data of each key that can be read.
    """

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self._selector = selector
        self._pipes: list[_Pipe] = []
        self._unread: list[_Pipe] = []
        # By file, so that the two streams stay in order on one terminal, and one goes on while the other is stalled.
        self._writers: dict[object, _Writer] = {}
        # By the name of a stream: the pipe whose unfinished line was the last thing written to it.
        self._open_lines: dict[str, _Pipe] = {}
        self._hurry_until = -math.inf
        self._dropped = 0

    def add_pipe(self, stream_name: str) -> int:
        """Return the end for the rank, which the caller of this closes."""
        self._pipes.append(pipe := _Pipe(stream_name))
        self._watch(pipe)
        return pipe.write_end

    def hurry(self) -> None:
        """For a while, drop what the streams cannot take instead of making the ranks wait."""
        self._hurry_until = running_clock.monotonic() + _HURRY_SECONDS

    @property
    def is_in_a_hurry(self) -> bool:
        return running_clock.monotonic() <= self._hurry_until

    @property
    def holds_ranks_up(self) -> bool:
        """Whether some rank may be waiting for a stream's reader."""
        return any(self._must_wait(pipe) for pipe in self._pipes)

    def stop_hurrying(self) -> None:
        self._hurry_until = -math.inf

    def call(self, task: Callable[[], object], size: int) -> None:
        """Have the thread of `sys.stderr` run something that may write there, after what the ranks have written."""
        for pipe in self._pipes:
            if not self._must_wait(pipe):
                self._read(pipe)
        self._writer_of("stderr").call(task, size)

    def step(self) -> None:
        """Forward the unfinished lines that are due, and read again where there is room."""
        now = running_clock.monotonic()
        for pipe in [pipe for pipe in self._unread if not self._must_wait(pipe)]:
            self._unread.remove(pipe)
            self._watch(pipe)
        for pipe in self._pipes:
            if now >= pipe.due_at and pipe not in self._unread:
                # The end of the line may be in the pipe.
                self._read(pipe)
                if now >= pipe.due_at:
                    self._forward(pipe, len(pipe.unfinished_line))

    def finish(self, patience: Callable[[], float]) -> None:
        """Forward all that the ranks have written, and end their lines. `patience` is as for `_Writer.drain`."""
        for pipe in self._pipes:
            self._read(pipe)
            if pipe.unfinished_line or self._open_lines.get(pipe.stream_name) is pipe:
                pipe.unfinished_line += "\n"
                self._forward(pipe, len(pipe.unfinished_line))
        for writer in self._writers.values():
            writer.drain(patience)

    def close(self, patience: Callable[[], float]) -> None:
        """`finish`, give up on what is left, and close the pipes."""
        try:
            for pipe in self._pipes:
                self._read(pipe)
                pipe.unfinished_line += pipe.decoder.decode(b"", final=True)
            self.finish(patience)
        finally:
            for pipe in self._pipes:
                os.close(pipe.read_end)
            for writer in self._writers.values():
                self._dropped += writer.waiting
                writer.abandon()
        if self._dropped and sys.stderr is not None:
            notice = _Writer()
            notice.write(sys.stderr, f"fabricore: dropped {self._dropped} characters of output that were not read.\n")
            notice.drain(lambda: _POLL_SECONDS)
            notice.abandon()

    def _watch(self, pipe: _Pipe) -> None:
        self._selector.register(pipe.read_end, selectors.EVENT_READ, functools.partial(self._on_readable, pipe))

    def _on_readable(self, pipe: _Pipe) -> None:
        if self._must_wait(pipe):
            self._unread.append(pipe)
        elif self._read(pipe):
            return
        self._selector.unregister(pipe.read_end)

    def _must_wait(self, pipe: _Pipe) -> bool:
        is_full = self._writer_of(pipe.stream_name).waiting > _MAX_WAITING_CHARACTERS
        return is_full and not self.is_in_a_hurry

    def _read(self, pipe: _Pipe) -> bool:
        """Forward the whole lines that have arrived. Returns `False` once every writer has closed the pipe."""
        try:
            data = os.read(pipe.read_end, _READ_BYTES)
        except BlockingIOError:
            return True
        text = pipe.unfinished_line = pipe.unfinished_line + pipe.decoder.decode(data)
        cut = text.rfind("\n") + 1
        # A progress bar redraws its line and may never end it.
        self._forward(pipe, len(text) if "\r" in text[cut:] or len(text) > _MAX_LINE_CHARACTERS else cut)
        return bool(data)

    def _forward(self, pipe: _Pipe, length: int) -> None:
        """Hand the first `length` characters that the pipe holds to their writer."""
        text, pipe.unfinished_line = pipe.unfinished_line[:length], pipe.unfinished_line[length:]
        if not pipe.unfinished_line:
            pipe.due_at = math.inf
        elif text or pipe.due_at == math.inf:
            pipe.due_at = running_clock.monotonic() + _LINE_SECONDS
        if text and pipe.was_cut_off:
            text, pipe.was_cut_off = text.removeprefix("\n"), False
        if not text or (stream := getattr(sys, pipe.stream_name)) is None:
            return
        writer = self._writer_of(pipe.stream_name)
        if writer.waiting > _MAX_WAITING_CHARACTERS and self.is_in_a_hurry:
            self._dropped += len(text)
            return
        if (other := self._open_lines.pop(pipe.stream_name, pipe)) is not pipe:
            text, other.was_cut_off = f"\n{text}", True
        if (last_line := text.rpartition("\n")[2]) and "\r" not in last_line:
            self._open_lines[pipe.stream_name] = pipe
        writer.write(stream, text)

    def _writer_of(self, stream_name: str) -> _Writer:
        file = None
        with contextlib.suppress(OSError):
            if (descriptor := _descriptor_of(getattr(sys, stream_name))) is not None:
                status = os.fstat(descriptor)
                file = status.st_dev, status.st_ino
        if file not in self._writers:
            self._writers[file] = _Writer()
        return self._writers[file]


def fill_closed_descriptors() -> None:
    """Open /dev/null as each standard descriptor that is closed, for good.

    A socket of the launch would otherwise get that number. It would then be taken for a stream, by us and by any
    native code that prints.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def reopen_standard_streams() -> None:
    """In a rank: make new streams over descriptors 0 to 2. The inherited ones may write to pytest or a notebook."""
    _replaced_streams.extend([sys.stdin, sys.stdout, sys.stderr])
    sys.stdin = io.TextIOWrapper(open(0, "rb", closefd=False))  # noqa: SIM115
    buffers = [open(number, "wb", closefd=False) for number in (1, 2)]  # noqa: SIM115
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True, write_through=True)
        for buffer in buffers
    )
    vars(sys).update(__stdin__=sys.stdin, __stdout__=sys.stdout, __stderr__=sys.stderr)
    # `threading` does not list this one, so a rank that counts its threads after a teardown still finds only its own.
    _thread.start_new_thread(_keep_flushing, (buffers,))


def _keep_flushing(buffers: list[io.BufferedWriter]) -> None:
    """Without buffers, the pieces of one `print` could mix with the lines of the rank's loader workers."""
    while True:
        time.sleep(_FLUSH_SECONDS)
        for buffer in buffers:
            with contextlib.suppress(OSError, ValueError):
                buffer.flush()


def flush_standard_streams() -> None:
    """Flush the current and the original streams, any of which may be missing, closed or broken."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
