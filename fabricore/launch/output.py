"""Forwarding the ranks' output to the caller's streams, live and in whole lines."""

import codecs
import contextlib
import io
import os
import sys

_MAX_LINE_CHARACTERS = 2**24  # A longer line is forwarded unfinished, which bounds the caller's memory.
_READ_BYTES = 2**20  # The most that a pipe can hold by default, so one read empties it.

# The streams that `reopen_standard_streams` has replaced in this process. They are kept alive because collecting one
# could close a descriptor that now belongs to its replacement.
_replaced_streams: list[object] = []


class OutputForwarder:
    """A pipe from one stream of one rank to the caller's stream of the same name.

    Only whole lines are forwarded, so that those of different ranks do not mix. They go to whatever `sys.stdout` or
    `sys.stderr` is at the time, because pytest and notebooks replace these objects and do not watch the descriptors.
    """

    def __init__(self, stream_name: str) -> None:
        self.read_end, self.write_end = os.pipe()
        os.set_blocking(self.read_end, False)
        self._stream_name = stream_name
        # A read can end in the middle of a character.
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._unfinished_line = ""

    def forward(self) -> bool:
        """Forward what has arrived. Returns `False` once every writer has closed the pipe."""
        try:
            data = os.read(self.read_end, _READ_BYTES)
        except BlockingIOError:
            return True
        text = self._unfinished_line + self._decoder.decode(data)
        cut = text.rfind("\n") + 1
        # A progress bar redraws its line and may never end it.
        if "\r" in text[cut:] or len(text) > _MAX_LINE_CHARACTERS:
            cut = len(text)
        self._write(text[:cut])
        self._unfinished_line = text[cut:]
        return bool(data)

    def close(self) -> None:
        self.finish()
        os.close(self.read_end)

    def finish(self) -> None:
        """Forward the rest, with an end of line if it lacks one."""
        self.forward()
        if rest := self._unfinished_line + self._decoder.decode(b"", final=True):
            self._write(rest + "\n")
        self._unfinished_line = ""

    def _write(self, text: str) -> None:
        stream = getattr(sys, self._stream_name)
        # A closed or broken stream, as after `| head`, is no reason to end a job.
        with contextlib.suppress(OSError, ValueError):
            if text and stream is not None:
                try:
                    stream.write(text)
                except UnicodeEncodeError as error:
                    stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
                stream.flush()


def reopen_standard_streams() -> None:
    """In a rank: make new streams over descriptors 0 to 2. The inherited ones may write to pytest or a notebook."""
    _replaced_streams.extend([sys.stdin, sys.stdout, sys.stderr])
    sys.stdin = io.TextIOWrapper(open(0, "rb", closefd=False))  # noqa: SIM115
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(open(number, "wb", closefd=False), "utf-8", "backslashreplace", line_buffering=True)  # noqa: SIM115
        for number in (1, 2)
    )
    vars(sys).update(__stdin__=sys.stdin, __stdout__=sys.stdout, __stderr__=sys.stderr)


def flush_standard_streams() -> None:
    """Flush the current and the original streams, any of which may be missing, closed or broken."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
