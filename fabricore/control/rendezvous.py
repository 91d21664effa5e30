"""How the members of a new group find each other in a store that may hold leftovers from earlier groups."""

import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from fabricore._utils.stack import call_site
from fabricore._utils.text import name_ranks
from fabricore.control.events import EventLog
from fabricore.control.fingerprint import fingerprint_of
from fabricore.control.monitor import Monitor
from fabricore.control.store import StoreConnection
from fabricore.control.watchdog import NOTICE_AFTER, log
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError


class StoreClosedError(FabricoreError):
    """The store went away during a meeting."""


class JoinRequests(EventLog):
    """The keys at which the members of a group wait to be told its token."""

    def __init__(self, store: dist.Store, ranks: Sequence[int]) -> None:
        super().__init__(store, f"knocks/{fingerprint_of(str(tuple(ranks))).hex()}")

    def any_unanswered(self) -> bool:
        """Whether any that is new since the last look is."""
        return not all(self._store.check([key]) for key in self.read())


class Rendezvous:
    """Each member knocks with a nonce, and the first member answers each nonce with the group's fresh `token`.

    Counting set-ups would be simpler, but counts drift apart when a rank is restarted or reaches a dying server.
    """

    def __init__(
        self, link: StoreConnection, monitor: Monitor, ranks: Sequence[int], rank: int, timeout: float
    ) -> None:
        self.link = link
        self.ranks = tuple(ranks)
        self.rank = rank
        self.timeout = timeout
        self._monitor = monitor
        self._knocks = JoinRequests(link.store, self.ranks)
        self.token = os.urandom(8).hex() if rank == self.ranks[0] else self._knock()

    def _knock(self) -> str:
        welcome = f"welcome/{os.urandom(8).hex()}"
        self._knocks.add(welcome)
        for _ in self._polls(lambda: [self.ranks[0]]):
            if self.link.store.check([welcome]):
                break
        return self.link.store.get(welcome).decode()

    def share(self, topic: str, value: object) -> list[Any]:
        """Every member's value, in order."""
        store = self.link.store
        keys = [f"{self.token}/{topic}/{rank}" for rank in self.ranks]
        store.set(f"{self.token}/{topic}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]

        def missing() -> list[int]:
            return [rank for rank, key in zip(self.ranks, keys, strict=True) if not store.check([key])]

        for _ in self._polls(missing):
            if self.rank == self.ranks[0]:
                welcomes = self._knocks.read()
                if welcomes:
                    store.multi_set(welcomes, [self.token] * len(welcomes))  # type: ignore[attr-defined]
            if store.check(keys):
                break
        return [pickle.loads(value) for value in store.multi_get(keys)]

    def _polls(self, missing: Callable[[], list[int]]) -> Iterator[None]:
        began, pause, noticed = time.monotonic(), 1e-4, False
        while True:
            if not self.link.is_open():
                raise StoreClosedError("rank 0 closed the store while a group was being set up.")
            yield
            waited = time.monotonic() - began
            for ended in self._monitor.exits[:]:
                if ended.final and ended.is_failure:
                    raise ended.as_error()
                if ended.final and ended.rank in missing():
                    raise DesyncError(
                        f"rank {ended.rank} has finished, but rank {self.rank} waits for it to set up a group "
                        f"at {call_site()}."
                    )
            if waited > self.timeout and (late := missing()):
                raise CollectiveTimeoutError(
                    f"{name_ranks(late)} did not join within {self.timeout:g} s, while rank {self.rank} waited at "
                    f"{call_site()}. Check that every rank was started, with the same MASTER_ADDR and MASTER_PORT.",
                    late,
                )
            if waited > NOTICE_AFTER and not noticed:
                noticed = True
                log.warning(
                    "rank %d: waiting for %s to join, for %.0f s so far.", self.rank, name_ranks(missing()), waited
                )
            time.sleep(pause)
            pause = min(pause * 1.3, 0.05)
