"""Phrases that many messages share."""

import signal
from collections.abc import Iterable
from itertools import groupby


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """`rank 2`, or `ranks 0-3, 7`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"{noun} {listed}" if len(ordered) == 1 else f"{noun}s {listed}"


def name_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count} B"


def name_exit(exitcode: int | None) -> str:
    """How a process ended, as the rest of a sentence."""
    if exitcode is None:
        return "is gone: its process was killed or exited, or its host went down"
    if exitcode >= 0:
        return f"exited with code {exitcode}"
    try:
        text = f"was killed by {signal.Signals(-exitcode).name}"
    except ValueError:
        return f"was killed by signal {-exitcode}"
    if exitcode == -signal.SIGKILL:
        text += ". The usual sender is the kernel when it is out of memory (OOM): check `dmesg`, and use less memory"
    return text


def name_error(error: BaseException) -> str:
    """The type and text of an exception, even of one whose `__str__` fails."""
    try:
        text = str(error)
    except Exception:
        text = "<unprintable>"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit} characters ...] {text[-(limit // 2) :]}"
