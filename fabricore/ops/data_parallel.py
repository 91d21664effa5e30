"""Running one module on several devices of one process, each with a share of the batch."""

import contextlib
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from fabricore._utils import torch_compat
from fabricore._utils.python_compat import add_note
from fabricore._utils.treespec import flatten, outline, unflatten
from fabricore.ops.devices import Broadcast, Gather, Scatter


class Method(NamedTuple):
    """As the first argument of a `ParallelModule`, names what to call on the replicas instead of `forward`."""

    function: Callable[..., Any]


class ParallelModule(nn.Module):
    """Divides dimension 0 of its inputs among the devices, and joins the outputs on the first.

    The first share runs on `module` itself, so its buffers, such as running statistics, are the ones that last.
    """

    def __init__(self, module: nn.Module, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self.module, self.devices = module, list(devices)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        method = args[0].function if args and isinstance(args[0], Method) else None
        shares = _scatter((args[1:] if method else args, kwargs), self.devices)
        devices = self.devices[: len(shares)]
        replicas = [self.module, *_replicate(self.module, devices[1:])]

        def run(index: int) -> Any:
            (args, kwargs), replica = shares[index], replicas[index]
            return method(replica, *args, **kwargs) if method else replica(*args, **kwargs)

        return _gather(_in_threads(run, devices), devices[0])


def _scatter(data: Any, devices: Sequence[torch.device]) -> list[Any]:
    """One copy of `data` for each device that gets any rows."""
    leaves: list[Any] = []
    form = flatten(data, leaves, lambda _: "leaf")
    if _holds(form, PackedSequence.__name__):
        raise TypeError(
            'strategy="dp" cannot divide a PackedSequence. Pass the padded batch, and pack it in `forward`.'
        )
    lengths = {len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim}
    if len(lengths - {1}) > 1:
        raise ValueError(
            f'strategy="dp" divides dimension 0 of every tensor, but their lengths differ: {sorted(lengths)}. Give a '
            "tensor that all replicas need whole a dimension 0 of length 1, or make it a buffer of the module."
        )
    rows = min(lengths - {1}, default=1)
    devices = devices[: max(rows, 1)]
    sizes = [rows // len(devices) + (index < rows % len(devices)) for index in range(len(devices))]

    def spread(leaf: Any) -> Sequence[Any]:
        if not isinstance(leaf, Tensor):
            return [leaf] * len(devices)
        is_batch = leaf.ndim and len(leaf) == rows
        return Scatter.apply(devices, sizes, 0, leaf) if is_batch else Broadcast.apply(devices, leaf)  # type: ignore[no-any-return]

    # A tensor that is passed twice stays one tensor, which attention layers look for.
    columns = {key: spread(leaf) for key, leaf in {id(leaf): leaf for leaf in leaves}.items()}
    return [unflatten(data, iter([columns[id(leaf)][index] for leaf in leaves])) for index in range(len(devices))]


def _holds(form: Any, kind: str) -> bool:
    return getattr(form, "kind", None) == kind or any(_holds(child, kind) for child in getattr(form, "children", ()))


def _replicate(module: nn.Module, devices: Sequence[torch.device]) -> list[nn.Module]:
    if not devices:
        return []
    tensors = list({id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}.values())
    if any(map(is_lazy, tensors)):
        raise ValueError('strategy="dp" cannot copy a lazy module. Call the module once before `fabric.setup`.')
    copies, replicas = Broadcast.apply(devices, *tensors), []
    for index in range(len(devices)):
        theirs = dict(zip(map(id, tensors), copies[index * len(tensors) :], strict=False))
        twins: dict[int, Any] = {}
        replicas.append(torch_compat.replicate_module(module, theirs, twins))
        for twin in twins.values():
            # Attributes such as `self.step = self.fast_step` must not lead back to the original.
            for name, value in vars(twin).items():
                if isinstance(value, types.MethodType) and id(value.__self__) in twins:
                    vars(twin)[name] = types.MethodType(value.__func__, twins[id(value.__self__)])
    return replicas


def _in_threads(run: Callable[[int], Any], devices: Sequence[torch.device]) -> list[Any]:
    """`run(index)` for each device at once, in the caller's modes and streams, which threads do not inherit."""
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {
        kind: torch.get_autocast_dtype(kind)
        for kind in {"cpu", *(device.type for device in devices)}
        if torch.is_autocast_enabled(kind)
    }
    caches_casts = torch.is_autocast_cache_enabled()
    streams = [
        None if device.type in ("cpu", "meta") else torch.accelerator.current_stream(device) for device in devices
    ]
    results: list[Any] = [None] * len(devices)
    errors: dict[int, BaseException] = {}

    def work(index: int) -> None:
        try:
            with contextlib.ExitStack() as modes:
                modes.enter_context(torch.inference_mode(is_inference))
                modes.enter_context(torch.set_grad_enabled(has_grad))
                for kind, dtype in casts.items():
                    modes.enter_context(torch.autocast(kind, dtype, cache_enabled=caches_casts))
                if (stream := streams[index]) is not None:
                    # This sets the device too. Both are this thread's own, and end with it.
                    torch.accelerator.set_stream(stream)
                results[index] = run(index)
        except BaseException as error:
            errors[index] = error

    threads = [threading.Thread(target=work, args=(index,), name=f"replica-{index}") for index in range(len(devices))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        index = min(errors)
        add_note(errors[index], f"Raised in replica {index}, on {devices[index]}.")
        raise errors[index]
    return results


def _gather(outputs: Sequence[Any], device: torch.device) -> Any:
    rows: list[list[Any]] = [[] for _ in outputs]
    outlines = [
        outline(flatten(output, row, lambda leaf: isinstance(leaf, Tensor)))
        for output, row in zip(outputs, rows, strict=True)
    ]
    if len({(tuple(leaf[1:] for leaf in leaves), tuple(remarks)) for leaves, remarks in outlines}) > 1:
        raise ValueError("The replicas returned different containers or keys, so their outputs cannot be joined.")
    joined = list(rows[0])
    for places in zip(*(leaves for leaves, _ in outlines), strict=True):
        column = [row[position] for row, (position, _, _) in zip(rows, places, strict=True)]
        position, path, is_tensor = places[0]
        if is_tensor:
            joined[position] = Gather.apply(device, 0, *column)
        elif not all(item is column[0] or (item == column[0]) is True for item in column):
            raise TypeError(
                f"The replicas' output{path} is a {type(column[0]).__name__} that differs between them, and only "
                "tensors can be joined. Return a tensor with a row for each sample."
            )
    return unflatten(outputs[0], iter(joined))
