"""Differentiable copies between the devices of one process. Each function's backward pass is its partner.

A device is a `torch.device`, its name, an accelerator's index, or -1 for the CPU. Devices may repeat. Outputs are
always new tensors, so none changes when another does.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from fabricore.ops.buckets import Spec, make_buckets
from fabricore.serialization.buffers import CPU
from fabricore.transport.reduce import reduce_local

Device = torch.device | str | int


class Broadcast(Function):
    """`Broadcast.apply(target_gpus, *inputs)` copies every input to every device.

    The result is flat: all inputs on the first device, then all on the second, and so on.
    """

    @staticmethod
    def forward(ctx: Any, target_gpus: Sequence[Device], *inputs: Tensor) -> tuple[Tensor, ...]:
        targets = _resolve_all(target_gpus)
        _check_tensors(inputs)
        ctx.sources, ctx.targets = [tensor.device for tensor in inputs], targets
        ctx.set_materialize_grads(False)
        copies = _coalesced([inputs], lambda parts: [parts[0].to(target, copy=True) for target in targets])
        _mark_constants(ctx, copies, ctx.needs_input_grad[1:])
        return tuple(copy for on_device in copies for copy in on_device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.sources)
        # An input that no copy was used of gets no gradient, as in one module. Optimizers treat zeros differently.
        samples = {index % count: grad for index, grad in enumerate(grads) if grad is not None}
        if not samples:
            return (None,) * (count + 1)
        filled = [
            torch.zeros_like(sample, device=target) if (grad := grads[place * count + index]) is None else grad
            for place, target in enumerate(ctx.targets)
            for index, sample in samples.items()
        ]
        totals = dict(zip(samples, ReduceAddCoalesced.apply(ctx.sources[0], len(samples), *filled), strict=True))
        return None, *(totals[i].to(source) if i in totals else None for i, source in enumerate(ctx.sources))


class ReduceAddCoalesced(Function):
    """`ReduceAddCoalesced.apply(destination, num_inputs, *grads)` adds tensors that are laid out like `Broadcast`'s.

    It returns `num_inputs` sums on `destination`.
    """

    @staticmethod
    def forward(ctx: Any, destination: Device, num_inputs: int, *grads: Tensor) -> tuple[Tensor, ...]:
        target = _resolve(destination)
        _check_tensors(grads)
        if not grads and num_inputs == 0:
            return ()
        if num_inputs < 1 or not grads or len(grads) % num_inputs:
            raise ValueError(f"Expected num_inputs={num_inputs} tensors from each device, but got {len(grads)} in all.")
        for index, grad in enumerate(grads):
            first = grads[index % num_inputs]
            if (grad.dtype, grad.shape) != (first.dtype, first.shape):
                raise ValueError(
                    f"Input {index % num_inputs} must be alike on every device, but it is {first.dtype} "
                    f"{tuple(first.shape)} on one and {grad.dtype} {tuple(grad.shape)} on another."
                )
        ctx.sources = [grad.device for grad in grads]
        rows = [grads[start : start + num_inputs] for start in range(0, len(grads), num_inputs)]
        (totals,) = _coalesced(rows, lambda parts: [_add([part.to(target) for part in parts])])
        _mark_constants(ctx, [totals], [any(ctx.needs_input_grad[2 + i :: num_inputs]) for i in range(num_inputs)])
        return tuple(totals)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        copies = Broadcast.apply(ctx.sources[:: len(grads)], *grads)
        return None, None, *(copy.to(source) for copy, source in zip(copies, ctx.sources, strict=True))


class Gather(Function):
    """`Gather.apply(target_device, dim, *inputs)` concatenates on one device. 0-dim inputs become a vector."""

    @staticmethod
    def forward(ctx: Any, target_device: Device, dim: int, *inputs: Tensor) -> Tensor:
        target = _resolve(target_device)
        _check_tensors(inputs)
        if not inputs:
            raise ValueError("Gather needs at least one tensor.")
        ctx.were_scalars = all(tensor.ndim == 0 for tensor in inputs) and dim in (0, -1)
        if ctx.were_scalars:
            warnings.warn(
                "The tensors to gather are all scalars (0-dim), so the result is a vector with one value from each "
                "device. Its mean is the mean over the batch only if the devices had equal shares of it.",
                stacklevel=3,
            )
            inputs = tuple(tensor.unsqueeze(0) for tensor in inputs)
        elif len({tensor.ndim for tensor in inputs}) > 1:
            raise ValueError(f"Cannot gather tensors of shapes {[tuple(tensor.shape) for tensor in inputs]}.")
        ctx.dim, ctx.sources, ctx.sizes = dim, [t.device for t in inputs], [t.size(dim) for t in inputs]
        return torch.cat([tensor.to(target) for tensor in inputs], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pieces = Scatter.apply(ctx.sources, ctx.sizes, ctx.dim, grad)
        return None, None, *(piece.squeeze(0) if ctx.were_scalars else piece for piece in pieces)


class Scatter(Function):
    """`Scatter.apply(target_gpus, chunk_sizes, dim, input)` puts one chunk of `input` on each device.

    With `chunk_sizes=None` it divides as `torch.chunk` does, which may give fewer chunks than devices.
    """

    @staticmethod
    def forward(
        ctx: Any, target_gpus: Sequence[Device], chunk_sizes: Sequence[int] | None, dim: int, input: Tensor
    ) -> tuple[Tensor, ...]:
        targets = _resolve_all(target_gpus)
        _check_tensors([input])
        if input.ndim == 0:
            raise ValueError("A 0-dim tensor cannot be scattered. Use `Broadcast` to copy it to every device.")
        if chunk_sizes is None:
            chunks = input.chunk(len(targets), dim)
        elif len(chunk_sizes) == len(targets) and min(chunk_sizes) >= 0 and sum(chunk_sizes) == input.size(dim):
            chunks = input.split(list(chunk_sizes), dim)
        else:
            raise ValueError(
                f"chunk_sizes={list(chunk_sizes)} must have one size for each of the {len(targets)} devices, none "
                f"negative, and they must sum to {input.size(dim)}, the length of dimension {dim}."
            )
        ctx.dim, ctx.source = dim, input.device
        return tuple(_send(chunk, target) for chunk, target in zip(chunks, targets, strict=False))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, Gather.apply(ctx.source, ctx.dim, *grads)


def _resolve(device: Device) -> torch.device:
    if not isinstance(device, str | torch.device):
        index = operator.index(device)
        if index == -1:
            return CPU
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None:
            raise ValueError(f'Device {index} means an accelerator, and there is none. For the CPU, pass "cpu" or -1.')
        return torch.device(accelerator.type, index)
    device = torch.device(device)
    if device.index is None and device.type in ("cuda", "xpu"):
        return torch.device(device.type, torch.get_device_module(device).current_device())
    return device


def _resolve_all(devices: Sequence[Device]) -> list[torch.device]:
    if isinstance(devices, str | torch.device | int):
        raise TypeError(f"Expected a list of devices, such as [{devices!r}].")
    if not devices:
        raise ValueError("Expected at least one device.")
    return [_resolve(device) for device in devices]


def _check_tensors(inputs: Sequence[Any]) -> None:
    for tensor in inputs:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"Expected tensors as separate arguments, not a {type(tensor).__name__}.")


def _mark_constants(ctx: Any, rows: Sequence[Sequence[Tensor]], needs_grad: Sequence[bool]) -> None:
    ctx.mark_non_differentiable(*(out for row in rows for out, needs in zip(row, needs_grad, strict=True) if not needs))


def _coalesced(rows: Sequence[Sequence[Tensor]], move: Callable[[list[Tensor]], list[Tensor]]) -> list[list[Tensor]]:
    """Apply `move` to each column of tensors, which gives a new column. Small ones of one dtype go as one."""
    columns = [[row[index] for row in rows] for index in range(len(rows[0]))]
    # Joining would lose a memory format or a sparse layout.
    joinable = {
        index: Spec(column[0].dtype, column[0].shape, tuple(tensor.device for tensor in column))
        for index, column in enumerate(columns)
        if all(tensor.layout is torch.strided and tensor.is_contiguous() for tensor in column)
    }
    moved = {index: move(column) for index, column in enumerate(columns) if index not in joinable}
    for bucket in make_buckets(joinable.items()):
        pieces = [bucket.split(joined) for joined in move([bucket.join(row) for row in rows])]
        moved.update(zip(bucket.members, map(list, zip(*pieces, strict=True)), strict=True))
    return [list(row) for row in zip(*(moved[index] for index in range(len(columns))), strict=True)]


def _add(parts: list[Tensor]) -> Tensor:
    if all(part.layout is torch.strided for part in parts):
        return reduce_local(parts, "sum", torch.empty_like(parts[0]))
    # A dense tensor takes a sparse one, and not the other way round.
    first, *others = sorted(parts, key=lambda part: part.layout is not torch.strided)
    return functools.reduce(torch.add, others, first.clone())


def _send(chunk: Tensor, target: torch.device) -> Tensor:
    if not chunk.is_cpu or target.type not in ("cuda", "xpu"):
        return chunk.to(target, copy=True)
    # On a stream of its own, the copy overlaps what the device is still computing.
    backend, side = torch.get_device_module(target), _side_stream(target)
    with backend.stream(side):
        copy = chunk.to(target, non_blocking=True)
    main = backend.current_stream(target)
    main.wait_stream(side)
    # The memory belongs to the side stream, which must not reuse it while the main stream reads it.
    copy.record_stream(main)
    return copy


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)
