"""How the members of a new group find each other in a store that may hold keys from earlier groups."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from fabricore._utils.poll import poll
from fabricore._utils.stack import call_site
from fabricore._utils.text import name_ranks
from fabricore.control.events import EventLog
from fabricore.control.fingerprint import fingerprint_of
from fabricore.control.key_file import new_secret
from fabricore.control.monitor import Monitor
from fabricore.control.signing import Signer
from fabricore.control.store import StoreConnection, delete_keys
from fabricore.control.watchdog import NOTICE_AFTER, log
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError

_FIRST_POLL_SECONDS = 1e-4  # Ranks that a launcher starts together arrive within a millisecond.
_LONGEST_POLL_SECONDS = 0.05  # Keeps the load on the store low while a rank is still importing.
_ERROR_LINGER_SECONDS = 0.5  # Keeps the store up for several polls, so that the others raise the same error.


class StoreClosedError(FabricoreError):
    """The store went away during a rendezvous."""


class JoinRequests(EventLog):
    """The requests to join a group of `ranks`. Each is the key under which its sender waits for the reply.

    They are plain text without a signature, so that a rank with another secret gets far enough to be told of that.
    """

    def __init__(self, store: dist.Store, ranks: Sequence[int]) -> None:
        # Nothing here is signed, so the user's key file is left alone.
        super().__init__(store, f"join/{fingerprint_of(str(tuple(ranks))).hex()}", Signer(new_secret()), is_paged=False)

    def _encode(self, entry: str) -> bytes:
        return entry.encode()

    def _decode(self, data: bytes) -> list[Any]:
        return [data.decode(errors="replace")]

    def any_unanswered(self) -> bool:
        """Whether any request that is new since the last read has no reply."""
        return not all(self._store.check([key]) for key in self.read())


class Rendezvous:
    """Gives the members of a group a fresh `group_id`, and lets them exchange values under it.

    Each member sends a request with a random key, and the first member replies to every request with the id. Counting
    set-ups would be simpler, but counts drift apart when a rank is restarted or reaches a server that is closing.

    A rendezvous that succeeds leaves no key behind, so a job can make any number of groups.

    Waits are measured by the monitor's clock, and end early if it learns that a rank has failed or finished.

    Args:
        connection: The store.
        monitor: This process's monitor on that store.
        ranks: The members' global ranks.
        rank: This process's global rank.
        timeout: Seconds that each step waits for the other members.
    """

    def __init__(
        self, connection: StoreConnection, monitor: Monitor, ranks: Sequence[int], rank: int, timeout: float
    ) -> None:
        self.connection = connection
        self.ranks = tuple(ranks)
        self.rank = rank
        self.timeout = timeout
        self.monitor = monitor
        self._requests = JoinRequests(connection.store, self.ranks)
        self._has_formed = False
        self.group_id = os.urandom(8).hex() if rank == self.ranks[0] else self._request_id()

    def _request_id(self) -> str:
        reply_key = f"reply/{os.urandom(8).hex()}"
        self._requests.add(reply_key)
        for _ in self._wait(lambda: [self.ranks[0]]):
            if self.connection.store.check([reply_key]):
                break
        group_id = self.connection.store.get(reply_key).decode()
        delete_keys(self.connection.store, reply_key)
        return group_id

    def all_gather(self, topic: str, value: object) -> list[Any]:
        """Every member's value, in the order of `ranks`. Each topic can be used once."""
        store = self.connection.store
        keys = [f"{self.group_id}/{topic}/{rank}" for rank in self.ranks]
        own_key, signer = f"{self.group_id}/{topic}/{self.rank}", self.connection.signer
        store.set(own_key, signer.dumps(own_key, value))  # type: ignore[arg-type]

        def missing() -> list[int]:
            absent = [rank for rank, key in zip(self.ranks, keys, strict=True) if not store.check([key])]
            return absent or ([] if is_first or store.check(keys + formed) else [self.ranks[0]])

        # No member may ask to join its next group until the first one has deleted the requests for this one.
        is_first, formed = self.rank == self.ranks[0], [] if self._has_formed else [f"{self.group_id}/formed"]
        for _ in self._wait(missing):
            if store.check(keys if is_first else keys + formed):
                break
            # The others cannot set their keys before they have the id, so the first member replies while it waits.
            if is_first and formed and (reply_keys := self._requests.read()):
                store.multi_set(reply_keys, [self.group_id] * len(reply_keys))  # type: ignore[attr-defined]
        if is_first and formed:
            self._requests.clear()
            store.set(formed[0], "")
        self._has_formed = True
        signed = list(zip(self.ranks, keys, store.multi_get(keys), strict=True))
        if strangers := [rank for rank, key, data in signed if not signer.is_genuine(key, data)]:
            # Rank 0 may also be serving a store that the user has made.
            if self.rank == 0:
                time.sleep(_ERROR_LINGER_SECONDS)
            raise FabricoreError(f"The messages of {name_ranks(strangers)} have a wrong signature. {signer.advice}")
        # The last to have read the values deletes them. By then, a member that serves the store may have closed it.
        with contextlib.suppress(RuntimeError):
            if store.add(readers := f"{self.group_id}/{topic}/readers", 1) == len(self.ranks):
                delete_keys(store, *keys, *formed, readers)
        return [signer.loads(key, data) for _, key, data in signed]

    def _wait(self, missing: Callable[[], list[int]]) -> Iterator[None]:
        """Yield each time that the caller should look at the store. Raise once the `missing` ranks cannot come."""
        has_given_notice = False
        began = self.monitor.deadline_time()
        for _ in poll(_FIRST_POLL_SECONDS, max_interval=_LONGEST_POLL_SECONDS, clock=self.monitor.clock):
            waited = self.monitor.deadline_time() - began
            if not self.connection.is_open():
                raise StoreClosedError("rank 0 closed the store while a group was being set up.")
            yield
            # Only final exits and those of this run count. Others may be those of an earlier group on this store.
            for rank_exit in self.monitor.exits:
                # A lasting rank leaves only if no member can get past this step. One that did would block in gloo's
                # connect, where it cannot be interrupted.
                if rank_exit.run is not None and rank_exit.rank not in missing():
                    continue
                if (rank_exit.final or rank_exit.run is not None) and rank_exit.is_failure:
                    raise rank_exit.as_error()
                if (rank_exit.final or rank_exit.run is not None) and rank_exit.rank in missing():
                    raise DesyncError(
                        f"rank {rank_exit.rank} has finished, but rank {self.rank} waits for it to set up a group "
                        f"at {call_site()}."
                    )
            if waited > self.timeout and (late := missing()):
                raise CollectiveTimeoutError(
                    f"{name_ranks(late)} did not join within {self.timeout:g} s, while rank {self.rank} waited at "
                    f"{call_site()}. Check that every rank was started, with the same MASTER_ADDR and MASTER_PORT.",
                    late,
                )
            if waited > NOTICE_AFTER and not has_given_notice:
                has_given_notice = True
                log.warning(
                    "rank %d: waiting for %s to join, for %.0f s so far.", self.rank, name_ranks(missing()), waited
                )
