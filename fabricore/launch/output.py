"""Passing ranks' output on to the caller's streams, live and in whole lines."""

import codecs
import contextlib
import io
import os
import sys

_LONGEST_LINE = 2**24


class OutputForwarder:
    """One stream of one rank. It writes to whatever `sys.stdout` is at the time, as pytest and notebooks need."""

    def __init__(self, stream_name: str) -> None:
        self.descriptor, self.write_end = os.pipe()
        os.set_blocking(self.descriptor, False)
        self._stream_name = stream_name
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._partial = ""

    def pump(self) -> bool:
        """Pass on what has arrived. False once nothing more can."""
        try:
            data = os.read(self.descriptor, 2**20)
        except BlockingIOError:
            return True
        text = self._partial + self._decoder.decode(data)
        cut = text.rfind("\n") + 1
        # A progress bar redraws its line and may never end it.
        if "\r" in text[cut:] or len(text) > _LONGEST_LINE:
            cut = len(text)
        self._write(text[:cut])
        self._partial = text[cut:]
        return bool(data)

    def close(self) -> None:
        self.pump()
        if rest := self._partial + self._decoder.decode(b"", final=True):
            self._write(rest + "\n")
        os.close(self.descriptor)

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
    """In a rank: streams over the descriptors, whatever the process that it was forked from had put in their place."""
    _replaced.extend([sys.stdin, sys.stdout, sys.stderr])
    sys.stdin = io.TextIOWrapper(open(0, "rb", closefd=False))  # noqa: SIM115
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(open(number, "wb", closefd=False), "utf-8", "backslashreplace", line_buffering=True)  # noqa: SIM115
        for number in (1, 2)
    )
    vars(sys).update(__stdin__=sys.stdin, __stdout__=sys.stdout, __stderr__=sys.stderr)


# Collecting a replaced stream could close a descriptor that is now ours.
_replaced: list[object] = []


def flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
