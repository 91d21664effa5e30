"""One call on a communicator, and the fingerprint check with which every collective begins."""

import hmac
import pickle
from collections.abc import Mapping
from threading import get_ident
from typing import Any, NamedTuple, NoReturn

import torch

from fabricore._utils.stack import call_site
from fabricore._utils.text import name_ranks
from fabricore.control.deferred import DeferredCalls, first_mismatch
from fabricore.control.events import COLLECTIVES, SequenceNumbers
from fabricore.control.fingerprint import FINGERPRINT_SIZE, Call, CallReport, explain_mismatch
from fabricore.control.peers import Process
from fabricore.control.signing import SECRET, SIGNATURE_BYTES, Signer
from fabricore.errors import DesyncError, FabricoreError
from fabricore.serialization.buffers import CPU, buffer_of
from fabricore.transport.base import Transport
from fabricore.transport.device import DeviceGroup
from fabricore.transport.reduce import ReduceScratch

# Sent in place of a fingerprint by a member whose arguments are wrong. No call has it, so every member sees a mismatch.
_NO_FINGERPRINT = bytes(FINGERPRINT_SIZE)
_MOST_DEFERRED_CALLS = 10_000  # Bounds the log of a group that makes no checked call for a long time.


class Group:
    """What lasts from one call of a communicator to the next. The algorithms reach it through their `Work`."""

    def __init__(
        self, transport: Transport, processes: Mapping[int, Process], object_limit: int, id: str, signer: Signer | None
    ) -> None:
        self.transport = transport
        self.id = id
        # Signs the pickles that members send each other, unless nobody else can write to the transport.
        self.signer = None if transport.is_private else signer
        self.signature_size = 0 if self.signer is None else SIGNATURE_BYTES
        # By global rank. A member's group rank is its position in `ranks`.
        self.processes = processes
        self.ranks = tuple(processes)
        self.size = transport.size
        self.group_rank = transport.group_rank
        self.global_rank = self.ranks[self.group_rank]
        # The most bytes that can travel with the fingerprint, and that one object collective may carry.
        self.inline_limit = transport.frame_limit - FINGERPRINT_SIZE
        self.object_limit = object_limit
        # Where the accelerator tensors inside received objects land.
        self.device: torch.device = CPU
        # What carries accelerator tensors. Without it, they are copied to the host and go through the transport.
        self.device_group: DeviceGroup | None = None
        self.sequence_numbers: SequenceNumbers = {COLLECTIVES: 0}
        self.deferred = DeferredCalls()
        # By group rank: headers of sends that a receive from any source has read, and that belong to a later receive.
        self.unmatched_headers: dict[int, bytes] = {}
        # By dtype, size in bytes and op.
        self.scratch: dict[tuple[torch.dtype, int, str], ReduceScratch] = {}

    def signature(self, topic: object, sender: int, *pickles: Any) -> bytes:
        """What must come with the pickles that a member sends. It fits no other group, topic or sender."""
        return b"" if self.signer is None else self.signer.signature(f"{self.id}/{topic}/{sender}", *pickles)

    def check_signature(self, topic: object, sender: int, signature: bytes | bytearray, *pickles: Any) -> None:
        """Call this before unpickling. The error aborts the group, whose connections can no longer be trusted."""
        if not hmac.compare_digest(signature, self.signature(topic, sender, *pickles)):
            raise FabricoreError(
                f"What rank {self.global_rank} received from rank {self.ranks[sender]} has a wrong signature, and was "
                f"not unpickled. Both have the same {SECRET} or key file, so the data was damaged on its way, or "
                "somebody else is writing to this job's ports."
            )

    def signed(self, topic: object, data: bytes) -> bytes:
        return self.signature(topic, self.group_rank, data) + data

    def verified(self, topic: object, sender: int, signed: bytes | bytearray) -> bytes:
        """The data that `sender` passed to `signed`."""
        data = bytes(signed[self.signature_size :])
        self.check_signature(topic, sender, signed[: self.signature_size], data)
        return data


class AgreedError(Exception):
    """Wraps an error that every member has reached at the same step of a call, so the group stays usable."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Mismatch(NamedTuple):
    """What each member tells the others once their fingerprints have differed."""

    report: CallReport
    # The type and text of this member's own error, if it has one. The error itself may hold anything, so it stays here.
    error: tuple[type[Exception], str] | None
    has_arguments: bool
    # By sequence number: its deferred calls, and this one.
    history: dict[int, CallReport]


class Work:
    """The state of one call. None of it is kept on the communicator, so that calls can wait in a queue.

    Attributes:
        call: The description, with its fingerprint.
        sequence_number: How many collectives this rank has entered on the communicator, up to and with this call.
        is_collective: Whether all members take part, as opposed to a point-to-point call.
        timeout: Seconds that each wait of this call may last.
        buffers: The arguments of the algorithm, which must stay alive until the call is over.
        thread: The identifier of the thread that runs it.
        site: The user's line, for a call that will not run on the caller's stack. Otherwise it is looked up on demand.
        peer_sequence_numbers: For a point-to-point call, its number among the calls with each peer, by global rank.
        is_any_source: Whether the call waits for only one of those peers.
    """

    sequence_number = 0
    site: str | None = None
    peer_sequence_numbers: dict[int, int] | None = None
    is_any_source = False

    def __init__(self, group: Group, call: Call, is_collective: bool, timeout: float, buffers: tuple[Any, ...]) -> None:
        self.group = group
        self.call = call
        self.is_collective = is_collective
        self.timeout = timeout
        self.buffers = buffers
        self.thread = get_ident()

    def call_site(self) -> str:
        return self.site or call_site()

    def report(self, call: Call) -> CallReport:
        """This rank's row in a `DesyncError`."""
        return CallReport(call, self.call_site(), self.group.processes[self.group.global_rank].host)

    def check_and_gather(self, payload: bytes = b"") -> list[bytes]:
        """Check that every member is in the same call, and return their inline payloads.

        The payload travels in the same frame as the fingerprint, so a small call takes one round in all. The
        check covers the deferred calls that came before this one.
        """
        fingerprint, deferred = self.call.fingerprint, self.group.deferred
        if deferred.reports:
            fingerprint = deferred.followed_by(fingerprint)
        payloads = self.group.transport.all_gather_checked(fingerprint, payload)
        if payloads is None:
            self.raise_mismatch(self.call)
        if deferred.reports:
            deferred.confirm()
        return payloads

    def check_twice(self) -> None:
        """A frame that is relayed between hosts may arrive after its sender has given up, but a second one cannot."""
        self.check_and_gather()
        self.check_and_gather()

    def defer_check(self) -> int:
        """Leave the check to the next checked call. Returns a tag that is equal on members whose calls are equal."""
        deferred = self.group.deferred
        deferred.add(self.sequence_number, self.report(self.call))
        tag = int.from_bytes(deferred.fingerprint[:4], "little") >> 2
        if len(deferred.reports) >= _MOST_DEFERRED_CALLS:
            self.check_and_gather()
        return tag

    def check_and_any(self, flag: bool | None) -> bool:
        """Check that every member is in the same call, and return whether any member's flag is set."""
        return b"1" in self.check_and_gather(b"1" if flag else b"")

    def fail(self, error: Exception, has_arguments: bool) -> NoReturn:
        """Take the place of `check_and_gather` on a member that cannot make the call."""
        self.group.transport.all_gather_inline(_NO_FINGERPRINT)
        self.raise_mismatch(self.call, error, has_arguments)

    def raise_mismatch(self, call: Call, error: Exception | None = None, has_arguments: bool = True) -> NoReturn:
        """Exchange descriptions and raise. Every member gets here, because all have seen the same frames."""
        group = self.group
        report = self.report(call)
        history = {**group.deferred.reports, self.sequence_number: report}
        mine = _Mismatch(report, None if error is None else (type(error), str(error)), has_arguments, history)
        by_rank = dict(zip(group.ranks, self._all_gather_mismatches(mine), strict=True))
        histories = {rank: theirs.history for rank, theirs in by_rank.items()}
        # The last call of each history is this one. A difference before it is the cause, and this one only follows.
        deferred_fingerprints = {tuple(r.call.fingerprint for r in list(h.values())[:-1]) for h in histories.values()}
        if len(deferred_fingerprints) > 1 and (earlier := first_mismatch(histories)) is not None:
            raise earlier
        errors = {rank: theirs.error for rank, theirs in by_rank.items() if theirs.error}
        ops = {theirs.report.call.op for theirs in by_rank.values()}
        fingerprints = {theirs.report.call.fingerprint for theirs in by_rank.values() if theirs.has_arguments}
        if errors and len(ops) == 1 and len(fingerprints) <= 1:
            # The ranks are in step, and some had bad arguments. All raise the error of the first such rank.
            kind, text = next(iter(errors.values()))
            who = name_ranks(rank for rank, theirs in errors.items() if theirs == (kind, text))
            agreed = kind(f"{self.call.op} failed on {who}: {text}" if group.size > 1 else text)
            agreed.__cause__ = error and error.__cause__
            raise AgreedError(agreed)
        reports = {rank: theirs.report for rank, theirs in by_rank.items()}
        raise DesyncError(explain_mismatch(f"at collective {self.sequence_number}", reports))

    def _all_gather_mismatches(self, mine: _Mismatch) -> list[_Mismatch]:
        group = self.group
        transport, data = group.transport, group.signed("mismatch", pickle.dumps(mine))
        pickles = [bytearray(int(length)) for length in transport.all_gather_inline(b"%d" % len(data))]
        recvs = {peer: [buffer_of(pickles[peer])] for peer in transport.peers}
        transport.all_gather_v([buffer_of(data)], recvs, max(map(len, pickles)))
        pickles[transport.group_rank][:] = data
        return [pickle.loads(group.verified("mismatch", member, theirs)) for member, theirs in enumerate(pickles)]
