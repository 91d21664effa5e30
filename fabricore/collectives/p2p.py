"""Point-to-point calls, as work for `Channel.run`. Peers are indices in the group.

The two ends first swap headers that say what each sends and expects. So a send lasts until it is received, no
message is ever left lying in a transport, and a mismatch is an error at both ends.
"""

import pickle
import struct
from collections.abc import Mapping

from torch import Tensor

from fabricore.collectives.communicator import Channel
from fabricore.collectives.tensors import deliver, spec_of
from fabricore.control.fingerprint import DIGEST_SIZE, Report, call_site, describe, digest_of, explain_disagreement
from fabricore.errors import DesyncError
from fabricore.serialization.buffers import span_of

# The tag, and digests of what is sent and of what is expected.
_HEADER = struct.Struct(f"<q{DIGEST_SIZE}s{DIGEST_SIZE}s")
_NOTHING = bytes(DIGEST_SIZE)
_REPORT_SIZE = 2**12
_HINT = "Each send needs a receive with the same tag, dtype and shape, and two ranks must pair up in the same order."


def exchange(channel: Channel, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> None:
    peers = sorted({*sends, *recvs} - {channel.index})
    channel.partners, channel.any_partner = [channel.ranks[peer] for peer in peers], False
    for rank in channel.partners:
        channel.ledger[rank] = channel.ledger.get(rank, 0) + 1

    digests = {peer: (_digest(sends.get(peer)), _digest(recvs.get(peer))) for peer in peers}
    theirs = {peer: bytearray(_HEADER.size) for peer in peers if peer not in channel.early_headers}
    channel.transport.move(
        {peer: [span_of(_HEADER.pack(tag, *digests[peer]))] for peer in peers},
        {peer: [span_of(header)] for peer, header in theirs.items()},
    )
    at_odds = [
        peer
        for peer in peers
        if (theirs.get(peer) or channel.early_headers.pop(peer)) != _HEADER.pack(tag, *reversed(digests[peer]))
    ]
    if at_odds:
        raise _disagreement(channel, at_odds, sends, recvs, tag)
    deliver(channel, sends, recvs)


def receive_from_any(channel: Channel, tensor: Tensor, tag: int) -> None:
    early = channel.early_headers
    while True:
        for peer, header in early.items():
            their_tag, sent, expected = _HEADER.unpack(header)
            if their_tag == tag and sent != _NOTHING and expected == _NOTHING:
                exchange(channel, {}, {peer: tensor}, tag)
                return
        channel.partners = [channel.ranks[peer] for peer in channel.transport.peers if peer not in early]
        channel.any_partner = True
        if not channel.partners:
            raise DesyncError(
                f"rank {channel.rank} waits in {channel.call} at {call_site()}, but every other rank waits for it in "
                f"a call that does not send with this tag.\n{_HINT}"
            )
        arrived = bytearray(_HEADER.size)
        sender = channel.transport.receive_any(span_of(arrived))
        early[sender] = bytes(arrived)


def _digest(tensor: Tensor | None) -> bytes:
    return _NOTHING if tensor is None else digest_of(spec_of(tensor))


def _disagreement(
    channel: Channel, peers: list[int], sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int
) -> DesyncError:
    def report(peer: int) -> Report:
        rank = channel.ranks[peer]
        parts = [f"{spec_of(sends[peer])} to {rank}"] if peer in sends else []
        parts += [f"{spec_of(recvs[peer])} from {rank}"] if peer in recvs else []
        call = describe(channel.call.op, f"{', '.join(parts)}, tag={tag}", _HINT, _HINT)
        return Report(call, call_site(), channel.processes[channel.rank].host)

    theirs = {peer: bytearray(_REPORT_SIZE) for peer in peers}
    channel.transport.move(
        {peer: [span_of(pickle.dumps(report(peer)).ljust(_REPORT_SIZE))] for peer in peers},
        {peer: [span_of(buffer)] for peer, buffer in theirs.items()},
    )
    peer = peers[0]
    reports = {channel.rank: report(peer), channel.ranks[peer]: pickle.loads(theirs[peer])}
    return DesyncError(explain_disagreement("in a point-to-point call", reports))
