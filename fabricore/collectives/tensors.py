"""The algorithms of the tensor collectives. `Communicator` runs them, and documents what each one does.

Each takes one of three paths. Small tensors travel inline with the fingerprint. Accelerator tensors go to the device
group. The rest go through the transport, after being staged in contiguous host memory if they are not already there.
Roots and peers are group ranks.
"""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fabricore._utils.text import spec_of
from fabricore.collectives.work import Group, Work
from fabricore.control.fingerprint import FINGERPRINT_SIZE, Call, fingerprint_of
from fabricore.serialization.buffers import (
    Buffer,
    OutputStaging,
    allocate,
    allocate_on,
    buffer_of,
    is_raw,
    overwrite,
    readable,
)
from fabricore.transport.device import DeviceGroup, SoloDeviceGroup
from fabricore.transport.reduce import ReduceScratch, reduce_in_pieces, reduce_local

_MOST_SCRATCH_BUFFERS = 128  # Bounds the cache in a job whose small tensors keep changing size.
_SOLO_DEVICE_GROUP = SoloDeviceGroup()

# A source, a target that may be the source, and an op.
Reduction = tuple[Tensor, Tensor, str]


def _device_group_for(group: Group, tensor: Tensor) -> DeviceGroup | None:
    """What carries this tensor, unless it goes through the host."""
    if group.size == 1:
        return None if tensor.is_cpu else _SOLO_DEVICE_GROUP
    device_group = group.device_group
    if device_group is not None and tensor.device.type in device_group.device_types:
        return device_group
    return None


def _to_bytes(tensor: Tensor) -> bytes:
    raw = readable(tensor)
    return ctypes.string_at(raw.data_ptr(), raw.nbytes)


def _fill_from_bytes(tensor: Tensor, data: bytes) -> None:
    raw = tensor if is_raw(tensor) else allocate(tensor.shape, tensor.dtype)
    ctypes.memmove(raw.data_ptr(), data, len(data))
    overwrite(tensor, raw)


def all_reduce_raw(work: Work, tensor: Tensor, op: str) -> None:
    """The shortest path, for one contiguous CPU tensor that is reduced in place. Its cost is Python's overhead."""
    group, size = work.group, tensor.nbytes
    if 0 < size <= group.inline_limit and (group.device_group is None or not _device_group_for(group, tensor)):
        scratch = group.scratch.get((tensor.dtype, size, op)) or _make_scratch(group, tensor.dtype, size, op)
        address = tensor.data_ptr()
        if group.deferred.reports:
            scratch.reduce(work.check_and_gather(ctypes.string_at(address, size)), address)
        elif not group.transport.reduce_checked(work.call.fingerprint, address, scratch):
            work.raise_mismatch(work.call)
    else:
        all_reduce(work, [(tensor, tensor, op)])


def all_reduce(work: Work, reductions: Sequence[Reduction], flag: bool | None = None) -> bool:
    group, size = work.group, 0
    for source, _, _ in reductions:
        is_on_device = (group.device_group is not None or not source.is_cpu) and _device_group_for(group, source)
        size += group.inline_limit + 1 if is_on_device else source.nbytes
    if flag is None and size <= group.inline_limit:
        _all_reduce_inline(work, reductions)
        return False
    any_flag = work.check_and_any(flag)
    for source, target, op in reductions:
        if group.size == 1:
            overwrite(target, source)
        elif device_group := _device_group_for(group, source):
            device_group.all_reduce(source, target, op)
        elif source.numel():
            raw_source = readable(source)
            if is_raw(target):
                raw_target = target
            else:
                # A staged copy of the source is ours, so the result may overwrite it.
                raw_target = allocate(target.shape, target.dtype) if raw_source is source else raw_source
            with torch.inference_mode():
                flat = raw_source.data.view(-1), raw_target.data.view(-1)
                # Shared memory works in small pieces by itself, and has all members' values at hand for each.
                if group.transport.name == "shm":
                    group.transport.reduce(*flat, op)
                else:
                    reduce_in_pieces(group.transport, *flat, op)
            overwrite(target, raw_target)
    return any_flag


def _all_reduce_inline(work: Work, reductions: Sequence[Reduction]) -> None:
    group = work.group
    payloads = work.check_and_gather(b"".join([_to_bytes(source) for source, _, _ in reductions]))
    start = 0
    for source, target, op in reductions:
        size = source.nbytes
        if size:
            scratch = group.scratch.get((source.dtype, size, op)) or _make_scratch(group, source.dtype, size, op)
            parts = payloads if len(reductions) == 1 else [payload[start : start + size] for payload in payloads]
            address = target.data_ptr() if is_raw(target) else None
            scratch.reduce(parts, address)
            if address is None:
                overwrite(target, scratch.result.view(target.shape))
        start += size


def _make_scratch(group: Group, dtype: torch.dtype, size: int, op: str) -> ReduceScratch:
    if len(group.scratch) >= _MOST_SCRATCH_BUFFERS:
        group.scratch.clear()
    scratch = group.scratch[dtype, size, op] = ReduceScratch(group.size, dtype, size, op)
    return scratch


def broadcast(work: Work, tensor: Tensor, root: int, flag: bool | None) -> bool:
    group = work.group
    is_root, device_group = group.group_rank == root, _device_group_for(group, tensor)
    if flag is None and device_group is None and tensor.nbytes <= group.inline_limit:
        payload = work.check_and_gather(_to_bytes(tensor) if is_root else b"")[root]
        if not is_root:
            _fill_from_bytes(tensor, payload)
        return False
    any_flag = work.check_and_any(flag)
    if device_group is not None:
        device_group.broadcast(tensor, root)
    else:
        _all_gather_on_host(group, {root: tensor})
    return any_flag


def all_gather(work: Work, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    group = work.group
    if device_group := _device_group_for(group, tensor):
        work.check_and_gather()
        device_group.all_gather(outputs, tensor)
    elif tensor.nbytes <= group.inline_limit:
        for output, payload in zip(outputs, work.check_and_gather(_to_bytes(tensor)), strict=True):
            _fill_from_bytes(output, payload)
    else:
        work.check_and_gather()
        # The input is sent from its place in the output, so it is safe even if it is also one of the other outputs.
        overwrite(outputs[group.group_rank], tensor)
        _all_gather_on_host(group, dict(enumerate(outputs)))


def _all_gather_on_host(group: Group, pieces: Mapping[int, Tensor]) -> None:
    """Give this member's piece, if it has one, to all the others, and fill theirs. All members list the same ones."""
    me, staging = group.group_rank, OutputStaging()
    group.transport.all_gather_v(
        [buffer_of(readable(pieces[me]))] if me in pieces else [],
        {member: [buffer_of(staging.raw_for(piece))] for member, piece in pieces.items() if member != me},
        max(piece.nbytes for piece in pieces.values()),
    )
    staging.finish()


def all_gather_stacked(work: Work, sources: Sequence[Tensor]) -> list[Tensor]:
    group = work.group
    device_groups = [None if source.is_cpu else _device_group_for(group, source) for source in sources]
    # All that travels through the host does so together.
    raws = [readable(source) for source, device_group in zip(sources, device_groups, strict=True) if not device_group]
    stacks = [allocate((group.size, *raw.shape), raw.dtype) for raw in raws]
    total = sum(raw.nbytes for raw in raws)
    if total <= group.inline_limit:
        payloads, start = work.check_and_gather(b"".join(map(_to_bytes, raws))), 0
        for raw, stack in zip(raws, stacks, strict=True):
            stop = start + raw.nbytes
            ctypes.memmove(stack.data_ptr(), b"".join([payload[start:stop] for payload in payloads]), stack.nbytes)
            start = stop
    else:
        work.check_and_gather()
        rows = {member: [_row_of(stack, member) for stack in stacks] for member in range(group.size)}
        mine = rows.pop(group.group_rank)
        for raw, row in zip(raws, mine, strict=True):
            ctypes.memmove(row.address, raw.data_ptr(), row.size)
        group.transport.all_gather_v(mine, rows, total)

    from_host, results = iter(stacks), []
    for source, device_group in zip(sources, device_groups, strict=True):
        if device_group is None:
            results.append(next(from_host).to(source.device))
        else:
            results.append(device_group.all_gather_stacked(source))
    return results


def _row_of(stack: Tensor, member: int) -> Buffer:
    size = stack.nbytes // stack.shape[0]
    return buffer_of(stack).part(member * size, (member + 1) * size)


class _Header(NamedTuple):
    """What a member says about a tensor whose dtype and shape the others do not know."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    flag: bool


@functools.lru_cache(maxsize=1024)
def _encode_header(dtype: torch.dtype, shape: torch.Size, flag: bool) -> bytes:
    return " ".join([str(dtype).removeprefix("torch."), *map(str, (int(flag), *shape))]).encode() + b";"


@functools.lru_cache(maxsize=1024)
def _decode_header(text: bytes) -> _Header:
    dtype, flag, *shape = text.decode().split()
    return _Header(getattr(torch, dtype), tuple(map(int, shape)), flag == "1")


def all_gather_v(work: Work, tensor: Tensor, flag: bool) -> tuple[list[Tensor], bool]:
    group = work.group
    # The header always travels inline, and so does the tensor if it fits.
    payload = _encode_header(tensor.dtype, tensor.shape, flag)
    if tensor.is_cpu and len(payload) + tensor.nbytes <= group.inline_limit:
        payload += _to_bytes(tensor)
    pieces: list[Tensor] = []
    large: dict[int, Tensor] = {}
    for member, theirs in enumerate(work.check_and_gather(payload)):
        text, _, body = theirs.partition(b";")
        header = _decode_header(text)
        flag |= header.flag
        piece = tensor if member == group.group_rank else allocate_on(tensor, header.shape, header.dtype)
        pieces.append(piece)
        if not body:
            if piece.numel():
                large[member] = piece
        elif piece is not tensor:
            ctypes.memmove(piece.data_ptr(), body, len(body))
    if large and tensor.is_cpu:
        _all_gather_on_host(group, large)
    elif large:
        mine = large.pop(group.group_rank, None)
        _send_recv_unaliased(group, {} if mine is None else dict.fromkeys(group.transport.peers, mine), large)
    return pieces, flag


def reduce_scatter(
    work: Work, inputs: Mapping[int, Tensor], op: str, output: Tensor | None, flag: bool
) -> tuple[Tensor | None, bool]:
    group, any_flag = work.group, work.check_and_any(flag)
    me = group.group_rank
    sends = {member: piece for member, piece in inputs.items() if member != me}
    if me not in inputs:
        _send_recv_unaliased(group, sends, {})
        return None, any_flag
    own = inputs[me].detach()
    recvs = {peer: allocate_on(own, own.shape, own.dtype) for peer in group.transport.peers}
    _send_recv_unaliased(group, sends, recvs)
    # The result overwrites the first part that was received, which is the first or the second in rank order.
    total = next(iter(recvs.values())) if recvs else allocate_on(own, own.shape, own.dtype)
    reduce_local([recvs.get(member, own) for member in range(group.size)], op, total)
    if output is not None:
        overwrite(output, total)
    return total, any_flag


def all_gather_deferred(work: Work, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    group, tag = work.group, work.defer_check()
    overwrite(outputs[group.group_rank], tensor)
    peers, mine = group.transport.peers, [buffer_of(outputs[group.group_rank])]
    group.transport.send_recv_tagged(
        dict.fromkeys(peers, mine), {peer: [buffer_of(outputs[peer])] for peer in peers}, tag
    )


def reduce_scatter_deferred(work: Work, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
    group, tag = work.group, work.defer_check()
    recvs = {peer: allocate(output.shape, output.dtype) for peer in group.transport.peers}
    group.transport.send_recv_tagged(
        {peer: [buffer_of(inputs[peer])] for peer in recvs},
        {peer: [buffer_of(part)] for peer, part in recvs.items()},
        tag,
    )
    reduce_local([recvs.get(member, own) for member, own in enumerate(inputs)], op, output)


def all_to_all(work: Work, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    # Pieces may differ in shape, so there is no one description for all members to compare. Instead the sender and the
    # receiver each hash every piece, and the XOR of all hashes is zero exactly when each such pair agrees.
    me, mine = work.group.group_rank, 0
    for peer, (sent, received) in enumerate(zip(inputs, outputs, strict=True)):
        for piece in (f"{me} {peer} {spec_of(sent)}", f"{peer} {me} {spec_of(received)}"):
            mine ^= int.from_bytes(fingerprint_of(piece), "little")
    total = 0
    for payload in work.check_and_gather(mine.to_bytes(FINGERPRINT_SIZE, "little")):
        total ^= int.from_bytes(payload, "little")
    if total:
        pieces = f"sends [{', '.join(map(spec_of, inputs))}], expects [{', '.join(map(spec_of, outputs))}]"
        hint = "What one rank sends to another must have the dtype and shape that the other expects."
        work.raise_mismatch(Call(work.call.op, pieces, hint))
    send_recv(work.group, dict(enumerate(inputs)), dict(enumerate(outputs)))


def all_to_all_v(work: Work, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
    work.check_and_gather()
    send_recv(work.group, sends, recvs)


def _memory_of(tensor: Tensor) -> object:
    """Equal for tensors that share memory. Not every accelerator lets its addresses be read."""
    storage = tensor.untyped_storage()
    return storage.data_ptr() if tensor.is_cpu else storage


def send_recv(group: Group, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
    """Move tensors whose senders and receivers are known to agree. A member may send to itself."""
    written = {_memory_of(tensor) for tensor in recvs.values()}
    # An input that shares memory with an output could be overwritten before it has been sent.
    sends = {
        peer: tensor.detach().clone() if _memory_of(tensor) in written else tensor for peer, tensor in sends.items()
    }
    recvs = dict(recvs)
    if (me := group.group_rank) in recvs:
        overwrite(recvs.pop(me), sends.pop(me))
    _send_recv_unaliased(group, sends, recvs)


def _send_recv_unaliased(group: Group, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
    """`send_recv` with other members only, into tensors that share no memory with those that are sent."""

    def carried_by(device_group: DeviceGroup | None, tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
        return {peer: tensor for peer, tensor in tensors.items() if _device_group_for(group, tensor) is device_group}

    staging = OutputStaging()
    group.transport.send_recv(
        {peer: [buffer_of(readable(tensor))] for peer, tensor in carried_by(None, sends).items()},
        {peer: [buffer_of(staging.raw_for(tensor))] for peer, tensor in carried_by(None, recvs).items()},
    )
    staging.finish()
    if (device_group := group.device_group) is not None:
        device_group.send_recv(carried_by(device_group, sends), carried_by(device_group, recvs))
