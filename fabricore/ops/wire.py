"""Moving tensors into new ones, as work for `Communicator.run`. Members are indices in the group."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fabricore.collectives import tensors
from fabricore.collectives.communicator import Communicator
from fabricore.serialization.buffers import Buffer, allocate, buffer_of, readable
from fabricore.transport import device
from fabricore.transport.reduce import reduce_local


class Header(NamedTuple):
    """What a member says about a tensor whose shape the others do not know."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    needs_grad: bool


def blank(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    """An empty tensor on the device of `like`."""
    return allocate(shape, dtype) if like.is_cpu else torch.empty(shape, dtype=dtype, device=like.device)


def _read(raw: Tensor) -> bytes:
    return ctypes.string_at(raw.data_ptr(), raw.nbytes) if raw.nbytes else b""


@functools.lru_cache(maxsize=1024)
def _encode(dtype: torch.dtype, shape: torch.Size, needs_grad: bool) -> bytes:
    return " ".join([str(dtype).removeprefix("torch."), *map(str, (int(needs_grad), *shape))]).encode() + b";"


@functools.lru_cache(maxsize=1024)
def _decode(text: bytes) -> Header:
    dtype, needs_grad, *shape = text.decode().split()
    return Header(getattr(torch, dtype), tuple(map(int, shape)), needs_grad == "1")


def gather_uneven(communicator: Communicator, tensor: Tensor, needs_grad: bool) -> tuple[list[Tensor], bool]:
    """Every member's tensor, with this one's own as it is, and whether any needs a gradient.

    Each header rides with the agreement check, and so does each tensor that is small enough.
    """
    note = _encode(tensor.dtype, tensor.shape, needs_grad)
    if tensor.is_cpu and len(note) + tensor.nbytes <= communicator.inline_limit:
        note += _read(readable(tensor))
    pieces: list[Tensor] = []
    large: dict[int, Tensor] = {}
    for member, theirs in enumerate(communicator.agree(note)):
        text, _, body = theirs.partition(b";")
        header = _decode(text)
        needs_grad |= header.needs_grad
        piece = tensor if member == communicator.index else blank(header.shape, header.dtype, tensor)
        pieces.append(piece)
        if not body:
            if piece.numel():
                large[member] = piece
        elif piece is not tensor:
            ctypes.memmove(piece.data_ptr(), body, len(body))
    if large:
        _spread(communicator, large)
    return pieces, needs_grad


def _spread(communicator: Communicator, pieces: Mapping[int, Tensor]) -> None:
    """Fill the other members' pieces, and give them this member's if it has one."""
    mine = pieces.get(communicator.index)
    theirs = {member: piece for member, piece in pieces.items() if member != communicator.index}
    if all(piece.is_cpu for piece in pieces.values()):
        communicator.transport.all_gather_v(
            [] if mine is None else [buffer_of(readable(mine))],
            {member: [buffer_of(piece)] for member, piece in theirs.items()},
            max(piece.nbytes for piece in pieces.values()),
        )
    else:
        tensors.deliver(communicator, {} if mine is None else dict.fromkeys(communicator.transport.peers, mine), theirs)


def any_member(communicator: Communicator, flag: bool) -> bool:
    """Check agreement, and learn on the way whether any member's flag is set."""
    return b"1" in communicator.agree(b"1" if flag else b"")


def broadcast(communicator: Communicator, tensor: Tensor, root: int, needs_grad: bool) -> tuple[Tensor, bool]:
    needs_grad = any_member(communicator, needs_grad)
    result = blank(tensor.shape, tensor.dtype, tensor)
    if communicator.index == root:
        result.copy_(tensor.detach())
    _spread(communicator, {root: result})
    return result, needs_grad


def sum_large(communicator: Communicator, tensor: Tensor, needs_grad: bool) -> tuple[Tensor, bool]:
    """The sum of CPU tensors that are too large for a note."""
    needs_grad = any_member(communicator, needs_grad)
    source, total = readable(tensor.detach()), allocate(tensor.shape, tensor.dtype)
    communicator.transport.reduce(source.view(-1), total.view(-1), "sum")
    return total, needs_grad


def sum_at_owners(
    communicator: Communicator, pieces: Mapping[int, Tensor], needs_grad: bool
) -> tuple[Tensor | None, bool]:
    """Send each piece only to the member it is for, which adds what it gets in rank order."""
    needs_grad = any_member(communicator, needs_grad)
    me = communicator.index
    sends = {member: piece for member, piece in pieces.items() if member != me}
    if me not in pieces:
        tensors.deliver(communicator, sends, {})
        return None, needs_grad
    own = pieces[me].detach()
    parts = [own if member == me else blank(own.shape, own.dtype, own) for member in range(communicator.size)]
    recvs = {peer: parts[peer] for peer in communicator.transport.peers}
    if all(piece.is_cpu for piece in pieces.values()):
        # Fresh tensors need none of the care that `deliver` takes.
        communicator.transport.send_recv(
            {peer: [buffer_of(readable(piece))] for peer, piece in sends.items()},
            {peer: [buffer_of(part)] for peer, part in recvs.items()},
        )
    else:
        tensors.deliver(communicator, sends, recvs)
    if me == 0 and recvs:
        # The sum may overwrite only the first part, and the first two can swap places without changing a bit.
        parts[:2] = parts[1], own
    return reduce_local(parts, "sum", parts[0] if recvs else blank(own.shape, own.dtype, own)), needs_grad


def gather_stacks(communicator: Communicator, sources: Sequence[Tensor]) -> list[Tensor]:
    """Stack each source over the members, which agree on the shapes. All that is not on NCCL moves at once."""
    native = [not source.is_cpu and source.device.type in communicator.native_devices for source in sources]
    raws = [readable(source) for source, is_native in zip(sources, native, strict=True) if not is_native]
    stacks = [allocate((communicator.size, *raw.shape), raw.dtype) for raw in raws]
    total = sum(raw.nbytes for raw in raws)
    if total <= communicator.inline_limit:
        notes, start = communicator.agree(b"".join(map(_read, raws))), 0
        for raw, stack in zip(raws, stacks, strict=True):
            stop = start + raw.nbytes
            ctypes.memmove(stack.data_ptr(), b"".join([note[start:stop] for note in notes]), stack.nbytes)
            start = stop
    else:
        communicator.agree()
        rows = {member: [_row(stack, member) for stack in stacks] for member in range(communicator.size)}
        mine = rows.pop(communicator.index)
        for raw, row in zip(raws, mine, strict=True):
            ctypes.memmove(row.address, raw.data_ptr(), row.size)
        communicator.transport.all_gather_v(mine, rows, total)

    landed, results = iter(stacks), []
    for source, is_native in zip(sources, native, strict=True):
        if is_native:
            results.append(blank((communicator.size, *source.shape), source.dtype, source))
            device.all_gather(communicator, list(results[-1].unbind()), source)
        else:
            results.append(next(landed).to(source.device))
    return results


def _row(stack: Tensor, member: int) -> Buffer:
    size = stack.nbytes // stack.shape[0]
    return buffer_of(stack).part(member * size, (member + 1) * size)
