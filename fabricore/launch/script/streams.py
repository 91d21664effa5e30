"""Freeing the first rank of script mode from a stalled stream. It writes to its streams itself, with no forwarder."""

import contextlib
import os
import select

from fabricore._utils.poll import running_clock

_STALL_SECONDS = 1.0  # A stream that takes nothing for this long has no reader for now.
_NOTICE = b"fabricore: nobody reads the standard output, so it is dropped until somebody does.\n"


class StalledStream:
    """Points a standard descriptor at /dev/null for as long as its file takes nothing."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._ready_at = running_clock.monotonic()
        # A copy of the real descriptor, while that is replaced.
        self._saved: int | None = None

    @property
    def is_blocked(self) -> bool:
        """Whether a write would wait now."""
        return not _is_ready(self._descriptor)

    def step(self, is_urgent: bool) -> bool:
        """Drop output only if it `is_urgent`. Returns whether that begins now, so that a blocked write must restart."""
        now = running_clock.monotonic()
        if _is_ready(self._descriptor if self._saved is None else self._saved):
            self._ready_at = now
            if self._saved is not None:
                os.dup2(self._saved, self._descriptor)
                self.close()
        elif is_urgent and self._saved is None and now - self._ready_at > _STALL_SECONDS:
            if _is_ready(2):
                with contextlib.suppress(OSError):
                    os.write(2, _NOTICE)
            self._saved = os.dup(self._descriptor)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._descriptor)
            return True
        return False

    def close(self) -> None:
        """A stream that is still stalled stays replaced, or Python would wait for it at exit."""
        if self._saved is not None:
            os.close(self._saved)
            self._saved = None


def _is_ready(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    return bool(poller.poll(0))
