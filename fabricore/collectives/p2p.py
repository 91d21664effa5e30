"""The algorithms of the point-to-point calls. `Communicator` runs them. Peers are group ranks.

Two peers first exchange headers that say what each sends and expects. So a send lasts until it is received, no
message is ever left behind in a transport, and a mismatch is an error on both peers.
"""

import pickle
import struct
from collections.abc import Mapping

from torch import Tensor

from fabricore._utils.text import spec_of
from fabricore.collectives.tensors import send_recv
from fabricore.collectives.work import Work
from fabricore.control.fingerprint import FINGERPRINT_SIZE, Call, CallReport, explain_mismatch, fingerprint_of
from fabricore.errors import DesyncError
from fabricore.serialization.buffers import buffer_of

# The tag, the fingerprint of the tensor that is sent, and that of the tensor that is expected.
_HEADER = struct.Struct(f"<q{FINGERPRINT_SIZE}s{FINGERPRINT_SIZE}s")
_NO_TENSOR = bytes(FINGERPRINT_SIZE)
_REPORT_SIZE = 2**12  # Bytes. Both peers must know the size beforehand, so a pickled report is padded to this.
_HINT = "Each send needs a receive with the same tag, dtype and shape, and two ranks must pair up in the same order."


def exchange(work: Work, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> None:
    group = work.group
    peers = sorted({*sends, *recvs} - {group.group_rank})
    numbers = {group.ranks[peer]: group.sequence_numbers.get(group.ranks[peer], 0) + 1 for peer in peers}
    group.sequence_numbers.update(numbers.items())
    work.peer_sequence_numbers, work.is_any_source = numbers, False

    fingerprints = {peer: (_fingerprint(sends.get(peer)), _fingerprint(recvs.get(peer))) for peer in peers}
    theirs = {peer: bytearray(_HEADER.size) for peer in peers if peer not in group.unmatched_headers}
    group.transport.send_recv(
        {peer: [buffer_of(_HEADER.pack(tag, *fingerprints[peer]))] for peer in peers},
        {peer: [buffer_of(header)] for peer, header in theirs.items()},
    )
    # A peer agrees if it sends what this rank expects, and expects what this rank sends.
    mismatched = [
        peer
        for peer in peers
        if (theirs.get(peer) or group.unmatched_headers.pop(peer)) != _HEADER.pack(tag, *reversed(fingerprints[peer]))
    ]
    if mismatched:
        raise _mismatch_error(work, mismatched, sends, recvs, tag)
    send_recv(group, sends, recvs)


def receive_from_any(work: Work, tensor: Tensor, tag: int) -> None:
    """Read headers as they come, until one is a plain send with this tag. The others are kept for later calls."""
    group, unmatched = work.group, work.group.unmatched_headers
    while True:
        for peer, header in unmatched.items():
            their_tag, sent, expected = _HEADER.unpack(header)
            if their_tag == tag and sent != _NO_TENSOR and expected == _NO_TENSOR:
                exchange(work, {}, {peer: tensor}, tag)
                return
        # A peer whose header is kept is blocked in that call, so it cannot be the sender.
        candidates = [group.ranks[peer] for peer in group.transport.peers if peer not in unmatched]
        if not candidates:
            raise DesyncError(
                f"rank {group.global_rank} waits in {work.call} at {work.call_site()}, but every other rank waits for "
                f"it in a call that does not send with this tag.\n{_HINT}"
            )
        work.peer_sequence_numbers = {rank: group.sequence_numbers.get(rank, 0) + 1 for rank in candidates}
        work.is_any_source = True
        arrived = bytearray(_HEADER.size)
        sender = group.transport.receive_any(buffer_of(arrived))
        unmatched[sender] = bytes(arrived)


def _fingerprint(tensor: Tensor | None) -> bytes:
    return _NO_TENSOR if tensor is None else fingerprint_of(spec_of(tensor))


def _mismatch_error(
    work: Work, peers: list[int], sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int
) -> DesyncError:
    """Exchange descriptions with every mismatched peer, each of which does the same. The error shows the first."""
    group = work.group

    def report(peer: int) -> CallReport:
        rank = group.ranks[peer]
        parts = [f"{spec_of(sends[peer])} to {rank}"] if peer in sends else []
        parts += [f"{spec_of(recvs[peer])} from {rank}"] if peer in recvs else []
        return work.report(Call(work.call.op, f"{', '.join(parts)}, tag={tag}", _HINT, _HINT))

    theirs = {peer: bytearray(group.signature_size + _REPORT_SIZE) for peer in peers}
    group.transport.send_recv(
        {peer: [buffer_of(group.signed("p2p", pickle.dumps(report(peer)).ljust(_REPORT_SIZE)))] for peer in peers},
        {peer: [buffer_of(pickled)] for peer, pickled in theirs.items()},
    )
    first = peers[0]
    reports = {
        group.global_rank: report(first),
        group.ranks[first]: pickle.loads(group.verified("p2p", first, theirs[first])),
    }
    return DesyncError(explain_mismatch("in a point-to-point call", reports))
