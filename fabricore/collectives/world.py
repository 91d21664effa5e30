"""What a process holds for as long as it belongs to torch's default group: a store, a monitor and communicators."""

import atexit
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed as dist

from fabricore._utils import torch_compat
from fabricore._utils.env import read_integer, read_variable, variables_set
from fabricore._utils.poll import poll, running_clock
from fabricore._utils.python_compat import uncaught_exception
from fabricore._utils.timeouts import torch_timeout
from fabricore.collectives.c10d.census import GroupCensus, check_in_step
from fabricore.collectives.c10d.stalls import PlainStallCheck, plain_mismatch, recent_plain_calls
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.tracing import Recorder, start_recording
from fabricore.control.events import LARGEST_EVENT, RankExit, rank_exit_of
from fabricore.control.monitor import Monitor
from fabricore.control.peers import StackDump, this_process
from fabricore.control.rendezvous import Rendezvous, StoreClosedError
from fabricore.control.store import DEFAULT_PREFIX, StoreConnection, adopt, connect
from fabricore.control.watchdog import add_forced_stacks, log
from fabricore.errors import FabricoreError
from fabricore.serialization.buffers import CPU
from fabricore.serialization.exceptions import ExceptionInfo
from fabricore.transport.device import device_group_of
from fabricore.transport.device_watch import DeviceWatch
from fabricore.transport.select import SHORTEST_JOIN_SECONDS, Topology

_STORE_LINGER_SECONDS = 2.0  # How long rank 0 keeps serving for ranks that have not left. It covers many idle polls.
_FAILURE_EVENT_SECONDS = 0.5  # How long the event of a failure may take to arrive after the lost connection.
_RECONNECTS = 2  # For a rank that is ahead, and reaches the server of the last set-up just before that closes.


class World:
    """There is at most one in a process, as there is at most one default group.

    Args:
        connection: The store, which the world closes.
        rank: This process's global rank.
        size: The world size.
        timeout: Seconds that groups wait by default. torch's own subgroups do not inherit the default group's.
    """

    _current: "World | None" = None

    def __init__(self, connection: StoreConnection, rank: int, size: int, timeout: float) -> None:
        self.connection = connection
        self.rank = rank
        self.size = size
        # This rank's number on its host, once the default group's ranks have met.
        self.local_rank = 0
        self.timeout = timeout
        # Where new communicators put the accelerator tensors inside received objects.
        self.device = CPU
        # The variables that point gloo and NCCL at the right network interface.
        self.interfaces: dict[str, str] = {}
        # The backend's groups share these. Each has a thread that keeps waking, and hundreds would take up the cores.
        self.gloo_devices: list[Any] = []
        # Whether the errors of lasting ranks reach the user through a supervisor, and not through the other ranks.
        self.has_supervisor_for_runs = False
        # Whether a collective made the default group, and so may destroy it.
        self.owns_default_group = False
        # The collectives that work on this world.
        self.collectives: weakref.WeakSet[Any] = weakref.WeakSet()
        # The collectives that stand for the user's own torch groups, by the group's name.
        self.wrappers: dict[str, Any] = {}
        # By the name of the torch group. Names are used again after a destroy, so the group itself is kept too.
        self._communicators: dict[str, Communicator] = {}
        self._groups: dict[str, weakref.ref[dist.ProcessGroup]] = {}
        # By communicator id, what its transport has put in the store.
        self._keys: dict[str, list[tuple[dist.Store, str]]] = {}
        # The groups of the backend whose ranks and devices torch could not yet tell when they were attached.
        self._unfinished: set[str] = set()
        self._default_group: weakref.ref[dist.ProcessGroup] | None = None
        # A default group on our backend, from when the backend has made it until torch has registered it.
        self._new_default_group: weakref.ref[dist.ProcessGroup] | None = None
        # While torch makes the default group: the ranks that have just met, for our backend to use.
        self._default_topology: Topology | None = None
        self._recorder: Recorder | None = None
        self._ranks_on_host = 0
        self._raises_root_causes = False
        self._has_warned_of_full_shm = False
        self._has_posted_final_exit = False
        self._runs = 0
        self._closing = threading.Lock()
        self._pid = os.getpid()
        self._device_watch = DeviceWatch(running_clock)
        self.monitor = Monitor(connection, rank, size, self._on_poll)
        self._stack_dump = StackDump()
        self.process = this_process(self._stack_dump.descriptor)
        if size > 1:
            self.monitor.stall_checks["plain"] = PlainStallCheck(self.monitor, self.process.host)
        World._current = self
        atexit.register(self._at_exit)

    @classmethod
    def current(cls) -> "World | None":
        """This process's world. One whose default group has been destroyed is closed first."""
        if cls._current is not None and cls._current._pid == os.getpid():
            cls._current._close_if_destroyed()
        return cls._current

    @classmethod
    def of_default_group(cls, timeout: float) -> "World":
        """The current world, or a new one around a default group that someone else has set up."""
        world = cls.current()
        if world is None:
            group = dist.group.WORLD
            assert group is not None
            world = cls(adopt(torch_compat.default_store(), timeout), group.rank(), group.size(), timeout)
            world._default_group = weakref.ref(group)
        return world

    @classmethod
    def for_new_default_group(cls, store: dist.Store, rank: int, size: int, timeout: float) -> "World":
        """For the backend, inside `init_process_group`: the world that has called that, or else a new one."""
        world = cls.current()
        if world is not None and world._new_default_group is not None:
            # Its group has been destroyed already.
            world.close()
        return cls.current() or cls(adopt(store, timeout), rank, size, timeout)

    def make_default_group(self, init_group: Callable[[dist.Store], None]) -> Communicator:
        """Our rendezvous comes before torch's, whose wait cannot say who is missing and cannot be interrupted."""
        timeout = max(self.timeout, SHORTEST_JOIN_SECONDS) if self.connection.supervised else self.timeout
        rendezvous = Rendezvous(self.connection, self.monitor, range(self.size), self.rank, timeout)
        topology = Topology(rendezvous, self.process)
        self.interfaces, self._default_topology = topology.interfaces, topology
        self.local_rank = sum(topology.processes[rank].network == self.process.network for rank in range(self.rank))
        with variables_set(self.interfaces):
            # torch's group names start again after a destroy, so each set-up needs its own prefix.
            init_group(dist.PrefixStore(f"{topology.group_id}/torch", self.connection.store))
        group, self._default_topology = dist.group.WORLD, None
        assert group is not None
        self.owns_default_group, self._default_group = True, weakref.ref(group)
        if group.group_name in self._communicators:
            return self.communicator_for(group, self.timeout)
        return self._open(group.group_name, topology, self.timeout, group)

    def communicator_for(self, group: dist.ProcessGroup, timeout: float) -> Communicator:
        """The group's one communicator. Opening it is a collective call of the group."""
        communicator = self._communicators.get(group.group_name)
        if communicator is None or self._groups[group.group_name]() is not group:
            if self._pid != os.getpid():
                raise FabricoreError(
                    "A fork of a rank cannot use that rank's groups. Make the call in the rank itself."
                )
            communicator = self.open(group.group_name, dist.get_process_group_ranks(group), timeout, group)
        elif group.group_name in self._unfinished:
            self._unfinished.remove(group.group_name)
            self._use_devices_of(group, communicator)
        return communicator

    def open(
        self, name: str, ranks: Sequence[int], timeout: float, group: dist.ProcessGroup | None = None
    ) -> Communicator:
        """A new communicator for the torch group `name`. The backend has no group yet, and calls `attach` later."""
        self.leave(self._communicators.get(name))
        met, self._default_topology = self._default_topology, None
        topology = met or Topology(Rendezvous(self.connection, self.monitor, ranks, self.rank, timeout), self.process)
        self.interfaces = self.interfaces or (topology.interfaces if len(ranks) == self.size else {})
        return self._open(name, topology, timeout, group)

    def attach(self, group: dist.ProcessGroup, name: str, communicator: Communicator, is_default: bool) -> None:
        """Make `communicator` that of a group of the backend, so that plain calls and ours are checked together."""
        self._communicators[name], self._groups[name] = communicator, weakref.ref(group)
        self._unfinished.add(name)
        if is_default:
            self._new_default_group = weakref.ref(group)

    def detach(self, name: str) -> None:
        """Forget a group that has shared another's communicator."""
        self._communicators = {other: each for other, each in self._communicators.items() if other != name}

    def _open(self, name: str, topology: Topology, timeout: float, group: dist.ProcessGroup | None) -> Communicator:
        self._ranks_on_host = max(self._ranks_on_host, topology.ranks_on_this_host)
        self._recorder = self._recorder or start_recording(self.rank, self.process.host, topology.group_id)
        transport = topology.open_transport(self._ranks_on_host, warn_if_full=not self._has_warned_of_full_shm)
        self._has_warned_of_full_shm |= topology.shm_was_full
        communicator = Communicator(
            transport,
            topology.processes,
            timeout,
            topology.object_limit,
            self.monitor,
            topology.group_id,
            self._recorder,
        )
        communicator.raises_root_causes = self._raises_root_causes
        communicator.device = self.device
        self._communicators[name], self._keys[communicator.id] = communicator, topology.keys
        if group is not None:
            self._groups[name] = weakref.ref(group)
            self._use_devices_of(group, communicator)
        return communicator

    def _use_devices_of(self, group: dist.ProcessGroup, communicator: Communicator) -> None:
        """Let the group's backend carry the communicator's accelerator tensors, if it has one for them."""
        communicator.device_group = device_group = device_group_of(group)
        accelerator = torch.accelerator.current_accelerator() if device_group else None
        if device_group and accelerator is not None and accelerator.type in device_group.device_types:
            communicator.device = torch.device(accelerator.type, torch.get_device_module(accelerator).current_device())

    def raise_root_causes(self) -> None:
        """From now on, raise another rank's exception here as its own type, and not as a `RemoteError`."""
        self._raises_root_causes = True
        for communicator in self._communicators.values():
            communicator.raises_root_causes = True

    def announce(
        self,
        how: Literal["finished", "exiting", "left"],
        error: BaseException | None = None,
        communicators: list[Communicator] | None = None,
    ) -> None:
        """Tell the other ranks that this one makes no more calls on `communicators`, or on any, and why."""
        # In a store that outlives this run, a final exit would fail the ranks of the next run.
        final = self.connection.supervised and how != "left" and communicators is None
        chosen = list(self._communicators.values()) if communicators is None else communicators
        if self._has_posted_final_exit or not (final or any(communicator.size > 1 for communicator in chosen)):
            return
        if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
            # The rank is unwinding from SIGTERM. A peer that waits for it has made no wrong call.
            rank_exit = RankExit(self.rank, self.process.host, "died", exitcode=-signal.SIGTERM)
        elif error is None or isinstance(error, SystemExit | GeneratorExit):
            # The others would otherwise be told that this rank never makes the calls that are still in its queues.
            for communicator in chosen:
                communicator.drain()
            rank_exit = RankExit(self.rank, self.process.host, how, plain_calls=recent_plain_calls())
        elif (cause := rank_exit_of(error, self.monitor.exits)) is not None:
            rank_exit = cause
        else:
            failure = ExceptionInfo.capture(error, self.rank)
            rank_exit = RankExit(self.rank, self.process.host, "raised", failure=failure)
        self._post(rank_exit, chosen, final)

    def announce_failure(self, rank_exit: RankExit) -> None:
        """Tell the other ranks of the failure, this rank's own or another's, that has ended this one."""
        self._post(rank_exit, list(self._communicators.values()), self.connection.supervised)

    def announce_subgroups_finished(self, everyone: Communicator) -> None:
        """For a rank that still needs `everyone` to share its result. A peer that waits in a subgroup then raises."""
        others = [other for other in self._communicators.values() if other.id != everyone.id]
        self.announce("finished", communicators=others)

    def _post(self, rank_exit: RankExit, communicators: list[Communicator], final: bool) -> None:
        self.monitor.post(self._event(rank_exit, communicators, final, None if final else self.monitor.run))
        self._has_posted_final_exit = final

    def _event(self, rank_exit: RankExit, communicators: list[Communicator], final: bool, run: int | None) -> RankExit:
        # If another rank's failure has ended this one, the event describes that root cause and names its rank.
        root_rank = rank_exit.root_rank
        if root_rank is None and rank_exit.rank != self.rank:
            root_rank = rank_exit.rank
        numbers = {communicator.id: communicator.sequence_numbers.copy() for communicator in communicators}
        # Only ranks that raise root causes need the exception itself, and the log of lasting ranks only ever grows.
        event = rank_exit.for_the_event_log(LARGEST_EVENT if run is None or not self.has_supervisor_for_runs else 0)
        return replace(event, rank=self.rank, sequence_numbers=numbers, final=final, root_rank=root_rank, run=run)

    def begin_run(self) -> None:
        """On a lasting rank: from now on, the events of this run count. Every rank makes the same runs."""
        self.monitor.run = self._runs = self._runs + 1

    def end_run(self, failure: RankExit | None) -> RankExit:
        """Return the event which tells the other ranks that this one has left the run. It is not yet published.

        Without `begin_run`, the run was this rank's only one, and the event is its last.
        """
        run, self.monitor.run = self.monitor.run, None
        self._has_posted_final_exit |= run is None
        plain_calls = recent_plain_calls() if run is None else {}
        rank_exit = failure or RankExit(self.rank, self.process.host, "finished", plain_calls=plain_calls)
        return self._event(rank_exit, list(self._communicators.values()), self.connection.supervised, run)

    def drain(self) -> None:
        """Wait for the asynchronous calls in all groups."""
        for communicator in list(self._communicators.values()):
            communicator.drain()

    def refuse_calls(self, error: BaseException) -> None:
        """Raise `error` in this rank's next call, in any group. A call that is under way goes on."""
        for communicator in list(self._communicators.values()):
            communicator.error = communicator.error or error  # type: ignore[assignment]

    def recover(self) -> None:
        """Make all groups usable again, wherever each rank has left its calls. Every rank calls this.

        Raises:
            FabricoreError: If the ranks are out of step on a backend of torch's, which cannot be given new connections.
        """
        for communicator in self._communicators.values():
            self.monitor.aborts.setdefault(communicator.id, FabricoreError("The run that made this call has failed."))
        self.drain()
        timeout = max(self.timeout, SHORTEST_JOIN_SECONDS)
        # The backend opens a communicator before it has a group to attach, and a failure may come in between.
        mine = GroupCensus.take({name: each.id for name, each in self._communicators.items() if name in self._groups})
        everyone = Rendezvous(self.connection, self.monitor, range(self.size), self.rank, timeout)
        censuses: list[GroupCensus] = everyone.all_gather("census", mine)
        check_in_step(censuses)
        torch_compat.set_groups_made(max(census.groups_made for census in censuses))
        # Every rank takes the groups in the same order.
        reopened = set()
        for name, communicator in sorted(self._communicators.items()):
            ids = {censuses[rank].communicators.get(name) for rank in communicator.ranks}
            if None in ids or len(ids) > 1:
                # The failure came while the group was being made or torn down, so only some members have it.
                del self._communicators[name]
                self.monitor.sequence_numbers.pop(communicator.id, None)
                communicator.close()
                continue
            if communicator not in reopened:
                reopened.add(communicator)
                rendezvous = Rendezvous(self.connection, self.monitor, communicator.ranks, self.rank, timeout)
                topology = Topology(rendezvous, self.process)
                old_id = communicator.id
                communicator.reopen(topology.open_transport(self._ranks_on_host, False), topology.group_id)
                self.monitor.forget(old_id, self._keys.pop(old_id, []))
                self.monitor.aborts.pop(old_id, None)
                self._keys[communicator.id] = topology.keys
            # A group of our backend also has connections of its own.
            if (reopen := getattr(self._groups[name](), "reopen", None)) is not None:
                reopen()

    def recent_failure(self, site: str) -> FabricoreError | None:
        """Why the plain torch call at `site` has lost its connection, if an event tells within a moment."""
        ids = {communicator.id for communicator in self._communicators.values()}
        mine = (recent_plain_calls(), site, self.process.host)
        for _ in poll(0.01, timeout=_FAILURE_EVENT_SECONDS):
            for event in self.monitor.exits:
                if event.is_failure and (event.final or ids & event.sequence_numbers.keys()):
                    return event.as_error()
                # With different sizes, gloo may let one rank pass the call, and the other then waits until it has gone.
                if mismatch := plain_mismatch(
                    {self.rank: mine, event.rank: (event.plain_calls, "a line that it passed", event.host)}
                ):
                    return mismatch
            self.monitor.nudge()
        return None

    def leave(self, communicator: Communicator | None, destroyed: dist.ProcessGroup | None = None) -> None:
        """Close one communicator, and tell its other members. `destroyed` is its torch group, if that goes too."""
        if communicator is not None and not communicator.is_closed:
            keys = self._keys.pop(communicator.id, [])
            if destroyed is not None and destroyed in torch_compat.process_groups():
                keys.append(torch_compat.address_key_of(destroyed))
                self._groups.pop(destroyed.group_name, None)
            self.monitor.forget(communicator.id, keys)
            self.announce("left", sys.exc_info()[1], [communicator])
            self._communicators = {
                name: other for name, other in self._communicators.items() if other is not communicator
            }
            self.monitor.sequence_numbers.pop(communicator.id, None)
            communicator.close()

    def close(self, how: Literal["exiting", "left"] = "left", error: BaseException | None = None) -> None:
        """Release everything but torch's groups. May be repeated, and does nothing in a fork of the rank."""
        if self._pid != os.getpid():
            return
        # Another thread that is closing waits for the monitor's thread, so that thread must not wait for it in turn.
        if not self._closing.acquire(blocking=not self.monitor.is_this_thread()):
            return
        try:
            if World._current is not self:
                return
            try:
                self.announce(how, error)
                if self.connection.serves:
                    self._wait_for_clients()
            finally:
                for communicator in self._communicators.values():
                    communicator.close()
                self._communicators.clear()
                self.wrappers.clear()
                self.gloo_devices.clear()
                self.monitor.stop()
                if self._recorder is not None:
                    self._recorder.close(self._ranks_on_host)
                self._stack_dump.close()
                self.connection.close()
                atexit.unregister(self._at_exit)
                World._current = None
        finally:
            self._closing.release()

    def _wait_for_clients(self) -> None:
        """Keep the store up until the others have left, or have had time to read that this rank has."""

        def all_have_left(communicator: Communicator) -> bool:
            left = {event.rank for event in self.monitor.exits if communicator.id in event.sequence_numbers}
            return all(rank in left or process.state() == "gone" for rank, process in communicator.processes.items())

        for _ in poll(0.002, timeout=_STORE_LINGER_SECONDS):
            if all(map(all_have_left, self._communicators.values())):
                return
            self.monitor.nudge()

    def _on_poll(self) -> None:
        if self._recorder is not None:
            self._recorder.flush()
        self._watch_device()
        self._close_if_destroyed()

    def _watch_device(self) -> None:
        communicators = list(self._communicators.values())
        # A rank that is in one of our calls has a watchdog, which raises the same error.
        if not any(communicator.is_busy for communicator in communicators):
            for communicator in communicators:
                if communicator.device_group is not None and (error := communicator.known_failure()) is not None:
                    self._device_watch.check(communicator.device, error)
                    return

    def _close_if_destroyed(self) -> None:
        """Users may call `destroy_process_group` themselves, and torch has no hook for it."""
        if self._new_default_group is not None and self._new_default_group() is dist.group.WORLD:
            self._default_group, self._new_default_group = self._new_default_group, None
        made = self._default_group
        if made is not None and (dist.group.WORLD is None or made() is not dist.group.WORLD):
            self.close()

    def _at_exit(self) -> None:
        if self._pid == os.getpid():
            self.end("exiting", uncaught_exception())

    def end(self, how: Literal["exiting", "left"], error: BaseException | None) -> None:
        """Close, and destroy the default group if a collective made it."""
        communicators = list(self._communicators.values())
        has_failed = error is not None or any(communicator.error for communicator in communicators)
        has_device_group = any(communicator.device_group for communicator in communicators)
        try:
            # At exit, Python has printed the error already.
            if (stacks := add_forced_stacks(error)) and how == "exiting":
                log.warning("%s", stacks)
            self.close(how, error)
        finally:
            if self.owns_default_group and dist.is_initialized():
                if has_failed and has_device_group:
                    torch_compat.abort_process_groups()
                else:
                    dist.destroy_process_group()


def _required_variable(variable: str, argument: str) -> str:
    value = read_variable(variable)
    if value is None:
        raise ValueError(f"{variable} is not set. Set it, pass `{argument}` to `setup`, or use `Fabric.launch`.")
    return value


def join_world(init_group: Callable[..., None], timeout: float, options: dict[str, Any]) -> Communicator:
    """Make the world, and the default group through `init_group`. On failure nothing is left.

    `options` are those of `init_process_group`, and the variables that it reads are read here too.
    """
    store, init_method = options.pop("store", None), options.pop("init_method", None) or "env://"
    rank, size = options.pop("rank", -1), options.pop("world_size", -1)
    address = None
    if store is not None and init_method != "env://":
        raise ValueError("Pass `store` or `init_method`, not both.")
    if store is None and init_method != "env://":
        store, rank, size = next(dist.rendezvous(init_method, rank, size, timeout=torch_timeout(timeout)))
    size = read_integer("WORLD_SIZE", _required_variable("WORLD_SIZE", "world_size") if size == -1 else size, 1)
    rank = read_integer("RANK", _required_variable("RANK", "rank") if rank == -1 else rank, 0, size - 1)
    if store is None:
        address = _required_variable("MASTER_ADDR", "main_address").strip("[]")
        # Port 0 lets the kernel choose, which only works if no other rank has to know the port.
        port = read_integer("MASTER_PORT", _required_variable("MASTER_PORT", "main_port"), int(size > 1), 65535)

    def init(prefixed: dist.Store) -> None:
        hook = sys.excepthook
        try:
            init_group(store=prefixed, rank=rank, world_size=size, timeout=torch_timeout(timeout), **options)
        finally:
            # torch wraps the hook once more at every set-up, and never unwraps it.
            sys.excepthook = hook

    retries = _RECONNECTS if address and rank != 0 else 0
    while True:
        world = connection = None
        try:
            if address is None:
                connection = StoreConnection(dist.PrefixStore(DEFAULT_PREFIX, store), serves=rank == 0)
            else:
                connection = connect(address, port, rank, timeout)
            world = World(connection, rank, size, timeout)
            return world.make_default_group(init)
        except BaseException as error:
            was_made = dist.is_initialized()
            if world is not None:
                world.close()
            elif connection is not None:
                connection.close()
            if was_made:
                dist.destroy_process_group()
            if was_made or not retries or not isinstance(error, StoreClosedError | dist.DistNetworkError):
                raise
            retries -= 1
