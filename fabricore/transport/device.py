"""Accelerator tensors stay on their own backend (NCCL). The channel has checked agreement before anything here."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from fabricore.collectives.communicator import Communicator
from fabricore.serialization.buffers import overwrite
from fabricore.transport.reduce import accumulator_of, reduce_local

_SUMMED_NATIVELY = frozenset({torch.float32, torch.float64, torch.int32, torch.int64, torch.int8, torch.uint8})


def _group(communicator: Communicator) -> dist.ProcessGroup:
    group = None if communicator.native is None else communicator.native()
    assert group is not None
    return group


def _bytes(tensor: Tensor) -> Tensor:
    """The backends lack several dtypes, and all have bytes."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def _blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=like.device)


def all_reduce(communicator: Communicator, source: Tensor, target: Tensor, op: str) -> None:
    wide = accumulator_of(source.dtype)
    if op in ("sum", "mean") and wide in _SUMMED_NATIVELY:
        total = source.detach().to(wide, memory_format=torch.contiguous_format, copy=source is not target)
        if not total.is_contiguous():
            total = total.contiguous()
        dist.all_reduce(total, group=_group(communicator))
        overwrite(target, total.div_(communicator.size) if op == "mean" else total)
    else:
        # The backends differ from the CPU path on NaNs, bools and bits, so do the arithmetic here.
        parts = [_blank(source) for _ in communicator.ranks]
        all_gather(communicator, parts, source)
        overwrite(target, reduce_local(parts, op, parts[0]))


def broadcast(communicator: Communicator, tensor: Tensor, root: int) -> None:
    carrier = tensor if communicator.index == root else _blank(tensor)
    if tensor.numel():
        dist.broadcast(_bytes(carrier), communicator.ranks[root], group=_group(communicator))
    overwrite(tensor, carrier)


def all_gather(communicator: Communicator, outputs: list[Tensor], tensor: Tensor) -> None:
    carriers = [_blank(output) for output in outputs]
    if tensor.numel():
        dist.all_gather([_bytes(carrier) for carrier in carriers], _bytes(tensor), group=_group(communicator))
    for output, carrier in zip(outputs, carriers, strict=True):
        overwrite(output, carrier)


def send_recv(communicator: Communicator, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
    carriers = {peer: _blank(tensor) for peer, tensor in recvs.items()}
    operations = [
        dist.P2POp(function, _bytes(tensor), communicator.ranks[peer], _group(communicator))
        for function, tensors in ((dist.isend, sends), (dist.irecv, carriers))
        for peer, tensor in tensors.items()
        if tensor.numel()
    ]
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()
    for peer, carrier in carriers.items():
        overwrite(recvs[peer], carrier)
