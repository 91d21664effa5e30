"""Point-to-point calls, as work for `Communicator.run`. Peers are indices in the group.

The two ends first swap headers that say what each sends and expects. So a send lasts until it is received, no
message is ever left lying in a transport, and a mismatch is an error at both ends.
"""

import pickle
import struct
from collections.abc import Mapping

from torch import Tensor

from fabricore._utils.stack import call_site
from fabricore._utils.text import spec_of
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.tensors import deliver
from fabricore.control.fingerprint import FINGERPRINT_SIZE, Report, describe, explain_disagreement, fingerprint_of
from fabricore.errors import DesyncError
from fabricore.serialization.buffers import buffer_of

# The tag, and digests of what is sent and of what is expected.
_HEADER = struct.Struct(f"<q{FINGERPRINT_SIZE}s{FINGERPRINT_SIZE}s")
_NOTHING = bytes(FINGERPRINT_SIZE)
_REPORT_SIZE = 2**12
_HINT = "Each send needs a receive with the same tag, dtype and shape, and two ranks must pair up in the same order."


def exchange(communicator: Communicator, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> None:
    peers = sorted({*sends, *recvs} - {communicator.index})
    communicator.partners, communicator.any_partner = [communicator.ranks[peer] for peer in peers], False
    for rank in communicator.partners:
        communicator.ledger[rank] = communicator.ledger.get(rank, 0) + 1

    digests = {peer: (_digest(sends.get(peer)), _digest(recvs.get(peer))) for peer in peers}
    theirs = {peer: bytearray(_HEADER.size) for peer in peers if peer not in communicator.early_headers}
    communicator.transport.send_recv(
        {peer: [buffer_of(_HEADER.pack(tag, *digests[peer]))] for peer in peers},
        {peer: [buffer_of(header)] for peer, header in theirs.items()},
    )
    at_odds = [
        peer
        for peer in peers
        if (theirs.get(peer) or communicator.early_headers.pop(peer)) != _HEADER.pack(tag, *reversed(digests[peer]))
    ]
    if at_odds:
        raise _disagreement(communicator, at_odds, sends, recvs, tag)
    deliver(communicator, sends, recvs)


def receive_from_any(communicator: Communicator, tensor: Tensor, tag: int) -> None:
    early = communicator.early_headers
    while True:
        for peer, header in early.items():
            their_tag, sent, expected = _HEADER.unpack(header)
            if their_tag == tag and sent != _NOTHING and expected == _NOTHING:
                exchange(communicator, {}, {peer: tensor}, tag)
                return
        communicator.partners = [communicator.ranks[peer] for peer in communicator.transport.peers if peer not in early]
        communicator.any_partner = True
        if not communicator.partners:
            raise DesyncError(
                f"rank {communicator.rank} waits in {communicator.call} at {call_site()}, but every other rank waits for it in "
                f"a call that does not send with this tag.\n{_HINT}"
            )
        arrived = bytearray(_HEADER.size)
        sender = communicator.transport.receive_any(buffer_of(arrived))
        early[sender] = bytes(arrived)


def _digest(tensor: Tensor | None) -> bytes:
    return _NOTHING if tensor is None else fingerprint_of(spec_of(tensor))


def _disagreement(
    communicator: Communicator, peers: list[int], sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int
) -> DesyncError:
    def report(peer: int) -> Report:
        rank = communicator.ranks[peer]
        parts = [f"{spec_of(sends[peer])} to {rank}"] if peer in sends else []
        parts += [f"{spec_of(recvs[peer])} from {rank}"] if peer in recvs else []
        call = describe(communicator.call.op, f"{', '.join(parts)}, tag={tag}", _HINT, _HINT)
        return Report(call, call_site(), communicator.processes[communicator.rank].host)

    theirs = {peer: bytearray(_REPORT_SIZE) for peer in peers}
    communicator.transport.send_recv(
        {peer: [buffer_of(pickle.dumps(report(peer)).ljust(_REPORT_SIZE))] for peer in peers},
        {peer: [buffer_of(buffer)] for peer, buffer in theirs.items()},
    )
    peer = peers[0]
    reports = {communicator.rank: report(peer), communicator.ranks[peer]: pickle.loads(theirs[peer])}
    return DesyncError(explain_disagreement("in a point-to-point call", reports))
