"""The tensor collectives, as work for `Channel.run`. Roots and peers are indices in the group."""

import ctypes
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fabricore.collectives.communicator import Channel
from fabricore.collectives.small import workbench
from fabricore.control.fingerprint import describe, digest_of, name_tensor
from fabricore.serialization.buffers import Landing, allocate, is_raw, overwrite, readable, span_of
from fabricore.transport import device
from fabricore.transport.reduce import fold


def spec_of(tensor: Tensor) -> str:
    return name_tensor(tensor.dtype, tensor.shape, "cpu" if tensor.is_cpu else tensor.device.type)


def _is_native(channel: Channel, tensor: Tensor) -> bool:
    return bool(channel.native_devices) and tensor.device.type in channel.native_devices and channel.size > 1


def _read(tensor: Tensor) -> bytes:
    raw = readable(tensor)
    return ctypes.string_at(raw.data_ptr(), raw.nbytes)


def _write(tensor: Tensor, data: bytes) -> None:
    raw = tensor if is_raw(tensor) else allocate(tensor.shape, tensor.dtype)
    ctypes.memmove(raw.data_ptr(), data, len(data))
    overwrite(tensor, raw)


def barrier(channel: Channel) -> None:
    channel.agree()


def all_reduce(channel: Channel, jobs: Sequence[tuple[Tensor, Tensor, str]]) -> None:
    """Reduce each `(source, target, op)`, all under one agreement. A target may be its source."""
    size = 0
    for source, _, _ in jobs:
        size += channel.note_limit + 1 if channel.native_devices and _is_native(channel, source) else source.nbytes
    if size <= channel.note_limit:
        _reduce_in_notes(channel, jobs)
        return
    channel.agree()
    for source, target, op in jobs:
        if channel.size == 1:
            overwrite(target, source)
        elif _is_native(channel, source):
            device.all_reduce(channel, source, target, op)
        elif source.numel():
            raw_source = readable(source)
            if is_raw(target):
                raw_target = target
            else:
                raw_target = allocate(target.shape, target.dtype) if raw_source is source else raw_source
            with torch.inference_mode():
                channel.transport.reduce(raw_source.data.view(-1), raw_target.data.view(-1), op)
            overwrite(target, raw_target)


def _reduce_in_notes(channel: Channel, jobs: Sequence[tuple[Tensor, Tensor, str]]) -> None:
    notes = channel.agree(b"".join([_read(job[0]) for job in jobs]))
    start = 0
    for source, target, op in jobs:
        size = source.nbytes
        if size:
            bench, address = workbench(channel, source.dtype, size, op), target.data_ptr() if is_raw(target) else None
            bench.reduce(notes if len(jobs) == 1 else [note[start : start + size] for note in notes], address)
            if address is None:
                overwrite(target, bench.result.view(target.shape))
        start += size


def broadcast(channel: Channel, tensor: Tensor, root: int) -> None:
    is_root = channel.index == root
    if _is_native(channel, tensor):
        channel.agree()
        device.broadcast(channel, tensor, root)
    elif tensor.nbytes <= channel.note_limit:
        note = channel.agree(_read(tensor) if is_root else b"")[root]
        if not is_root:
            _write(tensor, note)
    else:
        channel.agree()
        if is_root:
            channel.transport.spread([span_of(readable(tensor))], {}, tensor.nbytes)
        else:
            landing = Landing()
            channel.transport.spread([], {root: [span_of(landing.place(tensor))]}, tensor.nbytes)
            landing.finish()


def all_gather(channel: Channel, outputs: list[Tensor], tensor: Tensor) -> None:
    if _is_native(channel, tensor):
        channel.agree()
        device.all_gather(channel, outputs, tensor)
    elif tensor.nbytes <= channel.note_limit:
        for output, note in zip(outputs, channel.agree(_read(tensor)), strict=True):
            _write(output, note)
    else:
        channel.agree()
        landing = Landing()
        raw = [landing.place(output) for output in outputs]
        # Sent from its place in the output, the input is safe even if it is also one of the other outputs.
        overwrite(raw[channel.index], tensor)
        recvs = {peer: [span_of(raw[peer])] for peer in channel.transport.peers}
        channel.transport.spread([span_of(raw[channel.index])], recvs, tensor.nbytes)
        landing.finish()


def deliver(channel: Channel, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
    """Move tensors whose two ends are known to agree. A member may send to itself."""
    written = {tensor.untyped_storage().data_ptr() for tensor in recvs.values()}
    # An input that shares memory with an output could be overwritten before it has left.
    sends = {
        peer: tensor.detach().clone() if tensor.untyped_storage().data_ptr() in written else tensor
        for peer, tensor in sends.items()
    }
    me = channel.index
    if me in recvs:
        overwrite(recvs[me], sends[me])

    def remote(tensors: Mapping[int, Tensor], native: bool) -> dict[int, Tensor]:
        return {peer: t for peer, t in tensors.items() if peer != me and _is_native(channel, t) == native}

    landing = Landing()
    channel.transport.move(
        {peer: [span_of(readable(tensor))] for peer, tensor in remote(sends, False).items()},
        {peer: [span_of(landing.place(tensor))] for peer, tensor in remote(recvs, False).items()},
    )
    landing.finish()
    if channel.native_devices:
        device.move(channel, remote(sends, True), remote(recvs, True))


def agree_and_deliver(channel: Channel, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
    channel.agree()
    deliver(channel, sends, recvs)


def all_to_all(channel: Channel, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    # Pieces may differ in shape, so there is no one description to compare. Instead each piece is hashed at both
    # ends, and the hashes of all members cancel out exactly when every two ends agree.
    me, balance = channel.index, 0
    for peer, (sent, received) in enumerate(zip(inputs, outputs, strict=True)):
        for piece in (f"{me} {peer} {spec_of(sent)}", f"{peer} {me} {spec_of(received)}"):
            balance ^= int.from_bytes(digest_of(piece), "little")
    total = 0
    for note in channel.agree(balance.to_bytes(16, "little")):
        total ^= int.from_bytes(note, "little")
    if total:
        pieces = f"sends [{', '.join(map(spec_of, inputs))}], expects [{', '.join(map(spec_of, outputs))}]"
        hint = "What one rank sends to another must have the dtype and shape that the other expects."
        channel.disagree(describe(channel.call.op, pieces, hint))
    deliver(channel, dict(enumerate(inputs)), dict(enumerate(outputs)))


def reduce_scatter(channel: Channel, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
    channel.agree()
    parts = [torch.empty_like(output, memory_format=torch.contiguous_format) for _ in inputs]
    deliver(channel, dict(enumerate(inputs)), dict(enumerate(parts)))
    overwrite(output, fold(parts, op, parts[0]))
