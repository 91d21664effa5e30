"""What a process holds for as long as it belongs to torch's default group: a store, a monitor and channels."""

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed as dist

from fabricore._utils import torch_compat
from fabricore._utils.env import variables_set
from fabricore._utils.python_compat import uncaught_exception
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.tracing import Recorder, TracingTransport, start_recording
from fabricore.control import store as link
from fabricore.control.events import RankExit, rank_exit_of
from fabricore.control.monitor import Monitor
from fabricore.control.peers import StackDump, this_process
from fabricore.control.rendezvous import Rendezvous
from fabricore.control.store import StoreConnection
from fabricore.errors import FabricoreError
from fabricore.serialization.buffers import CPU
from fabricore.serialization.exceptions import ExceptionInfo
from fabricore.transport.select import SHORTEST_LOCAL_JOIN, Topology

_LINGER = 2.0


class World:
    _current: "World | None" = None

    def __init__(self, connection: StoreConnection, rank: int, size: int, timeout: float) -> None:
        self.link = connection
        # What groups inherit. torch's own subgroups do not.
        self.timeout = timeout
        self.device = CPU
        # The variables that point gloo and NCCL at the right network interface.
        self.interfaces: dict[str, str] = {}
        self._recorder: Recorder | None = None
        self.rank = rank
        self.size = size
        # Whether a collective made the default group, and so may destroy it.
        self.is_ours = False
        # The collectives that work on this world.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        # Collectives that stand for the user's own torch groups, by the group's name.
        self.wrappers: dict[str, Any] = {}
        self._channels: dict[str, Communicator] = {}
        self._group: weakref.ref[dist.ProcessGroup] | None = None
        self._ranks_on_host = 0
        self._raises_root_causes = False
        self._warned_of_room = self._said_last_word = False
        self._closing = threading.Lock()
        self._pid = os.getpid()
        self.monitor = Monitor(connection, rank, size, self._tick)
        self._stack_dump = StackDump()
        self.process = this_process(self._stack_dump.descriptor)
        World._current = self
        atexit.register(self._at_exit)

    @classmethod
    def current(cls) -> "World | None":
        if cls._current is not None and cls._current._pid == os.getpid():
            cls._current._close_if_destroyed()
        return cls._current

    @classmethod
    def of_default_group(cls, timeout: float) -> "World":
        """The current world, made around the default group if someone else set that up."""
        world = cls.current()
        if world is None:
            group = dist.group.WORLD
            assert group is not None
            world = cls(link.adopt(torch_compat.default_store(), timeout), group.rank(), group.size(), timeout)
            world._group = weakref.ref(group)
        return world

    def make_default_group(self, init_group: Callable[[dist.Store], None]) -> Communicator:
        """Meet the others before torch does, because its wait cannot say who is missing and cannot be interrupted."""
        patience = max(self.timeout, SHORTEST_LOCAL_JOIN) if self.link.supervised else self.timeout
        meeting = Rendezvous(self.link, self.monitor, range(self.size), self.rank, patience)
        members = Topology(meeting, self.process)
        self.interfaces = members.interfaces
        with variables_set(self.interfaces):
            # torch's group names start again after a destroy, so each set-up needs its own prefix.
            init_group(dist.PrefixStore(f"{meeting.token}/torch", self.link.store))
        group = dist.group.WORLD
        assert group is not None
        self.is_ours, self._group = True, weakref.ref(group)
        return self._open(group, members, self.timeout)

    def communicator_for(self, group: dist.ProcessGroup, timeout: float) -> Communicator:
        """The group's one channel. Opening it is a collective call of the group."""
        communicator = self._channels.get(group.group_name)
        if communicator is None or communicator.native is None or communicator.native() is not group:
            if self._pid != os.getpid():
                raise FabricoreError(
                    "A fork of a rank cannot use that rank's groups. Make the call in the rank itself."
                )
            self.leave(communicator)
            meeting = Rendezvous(self.link, self.monitor, dist.get_process_group_ranks(group), self.rank, timeout)
            communicator = self._open(group, Topology(meeting, self.process), timeout)
        return communicator

    def _open(self, group: dist.ProcessGroup, members: Topology, timeout: float) -> Communicator:
        token = members.meeting.token
        self._ranks_on_host = max(self._ranks_on_host, members.on_this_host)
        self._recorder = self._recorder or start_recording(self.rank, self.process.host, token)
        transport = members.open_transport(self._ranks_on_host, warn_of_room=not self._warned_of_room)
        self._warned_of_room |= members.found_no_room
        if self._recorder is not None:
            transport = TracingTransport(transport)
        communicator = Communicator(transport, members.processes, timeout, members.object_limit, self.monitor, token)
        communicator.recorder = self._recorder
        communicator.raises_root_causes = self._raises_root_causes
        communicator.native, communicator.device = weakref.ref(group), self.device
        if "nccl" in dist.get_backend(group):
            communicator.native_devices = frozenset({"cuda"})
            communicator.device = torch.device("cuda", torch.cuda.current_device())
        self.monitor.sequence_numbers[token] = communicator.ledger
        self._channels[group.group_name] = communicator
        return communicator

    def raise_root_causes(self) -> None:
        self._raises_root_causes = True
        for communicator in self._channels.values():
            communicator.raises_root_causes = True

    def announce(
        self,
        how: Literal["finished", "exiting", "left"],
        error: BaseException | None = None,
        channels: list[Communicator] | None = None,
    ) -> None:
        """Tell the others that this rank makes no more calls on `channels`, or on any, and why."""
        final = self.link.supervised and how != "left" and channels is None
        chosen = list(self._channels.values()) if channels is None else channels
        if self._said_last_word or not (final or any(communicator.size > 1 for communicator in chosen)):
            return
        if error is None or isinstance(error, SystemExit | GeneratorExit):
            ended = RankExit(self.rank, self.process.host, how)
        elif (cause := rank_exit_of(error, self.monitor.exits[:])) is not None:
            ended = cause
        else:
            ended = RankExit(self.rank, self.process.host, "raised", failure=ExceptionInfo.capture(error, self.rank))
        self._post(ended, chosen, final)

    def announce_failure(self, ended: RankExit) -> None:
        self._post(ended, list(self._channels.values()), self.link.supervised)

    def announce_subgroups_finished(self, everyone: Communicator) -> None:
        self.announce("finished", channels=[other for other in self._channels.values() if other is not everyone])

    def _post(self, ended: RankExit, channels: list[Communicator], final: bool) -> None:
        # If another rank's failure ended this one, pass on that root cause and not its echo.
        root_rank = ended.rank if ended.root_rank is None and ended.rank != self.rank else ended.root_rank
        sequence_numbers = {communicator.token: communicator.ledger.copy() for communicator in channels}
        self.monitor.post(
            replace(
                ended.for_the_event_log(),
                rank=self.rank,
                sequence_numbers=sequence_numbers,
                final=final,
                root_rank=root_rank,
            )
        )
        self._said_last_word = final

    def recent_failure(self) -> FabricoreError | None:
        """Why a plain torch call lost its connection, if the news tells within a moment."""
        tokens = {communicator.token for communicator in self._channels.values()}
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            for ended in self.monitor.exits[:]:
                if ended.is_failure and (ended.final or tokens & ended.sequence_numbers.keys()):
                    return ended.as_error()
            self.monitor.nudge()
            time.sleep(0.01)
        return None

    def leave(self, communicator: Communicator | None) -> None:
        """Close one channel."""
        if communicator is not None and not communicator.is_closed:
            self.announce("left", sys.exc_info()[1], [communicator])
            self._channels = {name: other for name, other in self._channels.items() if other is not communicator}
            self.monitor.sequence_numbers.pop(communicator.token, None)
            communicator.close()

    def close(self, how: Literal["exiting", "left"] = "left", error: BaseException | None = None) -> None:
        if self._pid != os.getpid():
            return
        if not self._closing.acquire(blocking=not self.monitor.is_this_thread()):
            return
        try:
            if World._current is not self:
                return
            try:
                self.announce(how, error)
                if self.link.serves:
                    self._linger()
            finally:
                for communicator in self._channels.values():
                    communicator.close()
                self._channels.clear()
                self.wrappers.clear()
                self.monitor.stop()
                if self._recorder is not None:
                    self._recorder.close(self._ranks_on_host)
                self._stack_dump.close()
                self.link.close()
                atexit.unregister(self._at_exit)
                World._current = None
        finally:
            self._closing.release()

    def _linger(self) -> None:
        """Keep the store up until the others have left or had time to read that this rank has."""
        deadline = time.monotonic() + _LINGER
        for communicator in self._channels.values():
            while time.monotonic() < deadline:
                left = {ended.rank for ended in self.monitor.exits[:] if communicator.token in ended.sequence_numbers}
                if all(rank in left or process.state() == "gone" for rank, process in communicator.processes.items()):
                    break
                self.monitor.nudge()
                time.sleep(0.002)

    def _tick(self) -> None:
        if self._recorder is not None:
            self._recorder.flush()
        self._close_if_destroyed()

    def _close_if_destroyed(self) -> None:
        """People call `destroy_process_group` themselves, and we are not told."""
        if self._group is not None and (dist.group.WORLD is None or self._group() is not dist.group.WORLD):
            self.close()

    def _at_exit(self) -> None:
        if self._pid == os.getpid():
            self.end("exiting", uncaught_exception())

    def end(self, how: Literal["exiting", "left"], error: BaseException | None) -> None:
        """Close, and destroy the default group if a collective made it."""
        is_troubled = error is not None or any(communicator.fault for communicator in self._channels.values())
        on_nccl = any(communicator.native_devices for communicator in self._channels.values())
        try:
            self.close(how, error)
        finally:
            if self.is_ours and dist.is_initialized():
                if is_troubled and on_nccl:
                    torch_compat.abort_process_groups()
                else:
                    dist.destroy_process_group()
