"""The tensor collectives, as work for `Communicator.run`. Roots and peers are indices in the group."""

import ctypes
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fabricore._utils.text import spec_of
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.small import workbench
from fabricore.control.fingerprint import describe, fingerprint_of
from fabricore.serialization.buffers import Landing, allocate, buffer_of, is_raw, overwrite, readable
from fabricore.transport import device
from fabricore.transport.reduce import reduce_local


def _is_native(communicator: Communicator, tensor: Tensor) -> bool:
    return (
        bool(communicator.native_devices)
        and tensor.device.type in communicator.native_devices
        and communicator.size > 1
    )


def _read(tensor: Tensor) -> bytes:
    raw = readable(tensor)
    return ctypes.string_at(raw.data_ptr(), raw.nbytes)


def _write(tensor: Tensor, data: bytes) -> None:
    raw = tensor if is_raw(tensor) else allocate(tensor.shape, tensor.dtype)
    ctypes.memmove(raw.data_ptr(), data, len(data))
    overwrite(tensor, raw)


def barrier(communicator: Communicator) -> None:
    communicator.agree()


def all_reduce(communicator: Communicator, jobs: Sequence[tuple[Tensor, Tensor, str]]) -> None:
    """Reduce each `(source, target, op)`, all under one agreement. A target may be its source."""
    size = 0
    for source, _, _ in jobs:
        size += (
            communicator.inline_limit + 1
            if communicator.native_devices and _is_native(communicator, source)
            else source.nbytes
        )
    if size <= communicator.inline_limit:
        _reduce_in_notes(communicator, jobs)
        return
    communicator.agree()
    for source, target, op in jobs:
        if communicator.size == 1:
            overwrite(target, source)
        elif _is_native(communicator, source):
            device.all_reduce(communicator, source, target, op)
        elif source.numel():
            raw_source = readable(source)
            if is_raw(target):
                raw_target = target
            else:
                raw_target = allocate(target.shape, target.dtype) if raw_source is source else raw_source
            with torch.inference_mode():
                communicator.transport.reduce(raw_source.data.view(-1), raw_target.data.view(-1), op)
            overwrite(target, raw_target)


def _reduce_in_notes(communicator: Communicator, jobs: Sequence[tuple[Tensor, Tensor, str]]) -> None:
    notes = communicator.agree(b"".join([_read(job[0]) for job in jobs]))
    start = 0
    for source, target, op in jobs:
        size = source.nbytes
        if size:
            bench, address = (
                workbench(communicator, source.dtype, size, op),
                target.data_ptr() if is_raw(target) else None,
            )
            bench.reduce(notes if len(jobs) == 1 else [note[start : start + size] for note in notes], address)
            if address is None:
                overwrite(target, bench.result.view(target.shape))
        start += size


def broadcast(communicator: Communicator, tensor: Tensor, root: int) -> None:
    is_root = communicator.index == root
    if _is_native(communicator, tensor):
        communicator.agree()
        device.broadcast(communicator, tensor, root)
    elif tensor.nbytes <= communicator.inline_limit:
        note = communicator.agree(_read(tensor) if is_root else b"")[root]
        if not is_root:
            _write(tensor, note)
    else:
        communicator.agree()
        if is_root:
            communicator.transport.all_gather_v([buffer_of(readable(tensor))], {}, tensor.nbytes)
        else:
            landing = Landing()
            communicator.transport.all_gather_v([], {root: [buffer_of(landing.place(tensor))]}, tensor.nbytes)
            landing.finish()


def all_gather(communicator: Communicator, outputs: list[Tensor], tensor: Tensor) -> None:
    if _is_native(communicator, tensor):
        communicator.agree()
        device.all_gather(communicator, outputs, tensor)
    elif tensor.nbytes <= communicator.inline_limit:
        for output, note in zip(outputs, communicator.agree(_read(tensor)), strict=True):
            _write(output, note)
    else:
        communicator.agree()
        landing = Landing()
        raw = [landing.place(output) for output in outputs]
        # Sent from its place in the output, the input is safe even if it is also one of the other outputs.
        overwrite(raw[communicator.index], tensor)
        recvs = {peer: [buffer_of(raw[peer])] for peer in communicator.transport.peers}
        communicator.transport.all_gather_v([buffer_of(raw[communicator.index])], recvs, tensor.nbytes)
        landing.finish()


def deliver(communicator: Communicator, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
    """Move tensors whose two ends are known to agree. A member may send to itself."""
    written = {tensor.untyped_storage().data_ptr() for tensor in recvs.values()}
    # An input that shares memory with an output could be overwritten before it has left.
    sends = {
        peer: tensor.detach().clone() if tensor.untyped_storage().data_ptr() in written else tensor
        for peer, tensor in sends.items()
    }
    me = communicator.index
    if me in recvs:
        overwrite(recvs[me], sends[me])

    def remote(tensors: Mapping[int, Tensor], native: bool) -> dict[int, Tensor]:
        return {peer: t for peer, t in tensors.items() if peer != me and _is_native(communicator, t) == native}

    landing = Landing()
    communicator.transport.send_recv(
        {peer: [buffer_of(readable(tensor))] for peer, tensor in remote(sends, False).items()},
        {peer: [buffer_of(landing.place(tensor))] for peer, tensor in remote(recvs, False).items()},
    )
    landing.finish()
    if communicator.native_devices:
        device.send_recv(communicator, remote(sends, True), remote(recvs, True))


def agree_and_deliver(communicator: Communicator, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
    communicator.agree()
    deliver(communicator, sends, recvs)


def all_to_all(communicator: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    # Pieces may differ in shape, so there is no one description to compare. Instead each piece is hashed at both
    # ends, and the hashes of all members cancel out exactly when every two ends agree.
    me, balance = communicator.index, 0
    for peer, (sent, received) in enumerate(zip(inputs, outputs, strict=True)):
        for piece in (f"{me} {peer} {spec_of(sent)}", f"{peer} {me} {spec_of(received)}"):
            balance ^= int.from_bytes(fingerprint_of(piece), "little")
    total = 0
    for note in communicator.agree(balance.to_bytes(16, "little")):
        total ^= int.from_bytes(note, "little")
    if total:
        pieces = f"sends [{', '.join(map(spec_of, inputs))}], expects [{', '.join(map(spec_of, outputs))}]"
        hint = "What one rank sends to another must have the dtype and shape that the other expects."
        communicator.disagree(describe(communicator.call.op, pieces, hint))
    deliver(communicator, dict(enumerate(inputs)), dict(enumerate(outputs)))


def reduce_scatter(communicator: Communicator, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
    communicator.agree()
    parts = [torch.empty_like(output, memory_format=torch.contiguous_format) for _ in inputs]
    deliver(communicator, dict(enumerate(inputs)), dict(enumerate(parts)))
    overwrite(output, reduce_local(parts, op, parts[0]))
