"""Phrases that many messages share."""

import signal
from collections.abc import Iterable
from itertools import groupby

import torch


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """`rank 2`, or `ranks 0-3, 7`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"{noun} {listed}" if len(ordered) == 1 else f"{noun}s {listed}"


def name_bytes(count: int) -> str:
    """`1.5 MiB`."""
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
    """Keep about `limit` characters, from the start and the end."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit} characters ...] {text[-(limit // 2) :]}"


def name_tensor(dtype: torch.dtype, shape: tuple[int, ...], device_type: str = "cpu") -> str:
    """`float32 (2, 3)`."""
    place = "" if device_type == "cpu" else f" on {device_type}"
    return f"{str(dtype).removeprefix('torch.')} {tuple(shape)}{place}"


def spec_of(tensor: torch.Tensor) -> str:
    """What two ranks' tensors must have in common, such as `float32 (2, 3) on cuda`."""
    return name_tensor(tensor.dtype, tensor.shape, "cpu" if tensor.is_cpu else tensor.device.type)
