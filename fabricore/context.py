"""What a strategy holds for as long as its process is a rank."""

import contextlib
import os
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fabricore._utils import accelerator
from fabricore._utils.env import variables_set
from fabricore._utils.stack import warning_arbiters
from fabricore.checkpoint.saver import Hooks, Saver
from fabricore.collectives import Collective, SingleDeviceCollective, TorchCollective, groups
from fabricore.collectives.c10d import backend
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.groups import Group, resolve_communicator, resolve_group
from fabricore.collectives.torch_collective import leave_world
from fabricore.collectives.world import World
from fabricore.control.warning_owner import owns_warning
from fabricore.data.setup import LoaderSetup
from fabricore.errors import UsageError
from fabricore.launch import cluster
from fabricore.launch.config import ClusterEnvironment, Settings
from fabricore.launch.preemption import StopRequests
from fabricore.launch.script import session
from fabricore.launch.store import LOOPBACK, RANK_PROCESS
from fabricore.steps.step import Accumulator
from fabricore.training.run_gradients import RunGradients
from fabricore.training.seed import Rank

_ALONE = ClusterEnvironment("none", 0, 1, 0, 1, 0, 1)


class Owner(Hooks, Rank, Protocol):
    """What a context needs of its strategy."""

    @property
    def runs_in_one_process(self) -> bool: ...

    @property
    def collective(self) -> Collective: ...

    @property
    def settings(self) -> Settings: ...


class RankContext:
    """The communicator, subgroups, saves, loaders and stop requests of one joined world. It is never pickled.

    Until `join` it stands for no world, which serves one device and a caller that loads a checkpoint.

    Args:
        owner: The strategy.
        has_own_save: Whether that overrides `save_checkpoint`.

    Attributes:
        saver: Saves and loads.
        loaders: Sets up loaders, and knows which are being iterated.
        has_set_up: Whether a module has been set up, so that a result may hold wrappers or shards.
        optimizers: Those that have been set up.
        gradients: Clears those that a failed run has changed.
        accumulator: The step of `fabric.steps` that is under way.
        passes_communicate: Whether a module has been set up whose passes communicate even under DDP.
        replaced_parameters: What setting up has made of each parameter that it replaced, for optimizers that still
            hold the old ones.
        num_nodes: How many there turned out to be, if no launcher told.
        nodes_are_equal_blocks: Whether each node has a run of ranks of one length, as a mesh over nodes assumes.
    """

    def __init__(self, owner: Owner, has_own_save: bool) -> None:
        self.saver = Saver(owner, has_own_save, lambda: self.communicator() if self.is_joined else None)
        self.loaders = LoaderSetup(owner)
        self.has_set_up = False
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.gradients = RunGradients(self.optimizers)
        self.accumulator = Accumulator()
        self.passes_communicate = False
        self.replaced_parameters = WeakIdKeyDictionary()
        self.num_nodes: int | None = None
        self.nodes_are_equal_blocks = True
        self.subgroups: list[Collective] = []
        self._owner = owner
        self._stop_requests = StopRequests()
        self._joined: ClusterEnvironment | None = None
        self._made_the_world = False
        # That of the owner's collective. Looking it up there would take a tenth of the time of a barrier.
        self._communicator: Communicator | None = None

    # Where this rank is

    @property
    def is_joined(self) -> bool:
        return self._joined is not None

    @property
    def environment(self) -> ClusterEnvironment:
        """This rank's place in the world. Before a launch, the caller counts as the first rank of its node."""
        if self._joined is not None:
            return self._joined
        settings = self._owner.settings
        if self._owner.runs_in_one_process:
            return _ALONE
        count, node = len(settings.devices), settings.node_rank
        return settings.outer or ClusterEnvironment("none", node * count, settings.world_size, 0, count, node)

    @property
    def device(self) -> torch.device:
        return self._device_of(self.environment)

    # Reaching the other ranks

    def collective(self, group: Group = None) -> Collective:
        """That of a `group` argument, where `None` is the whole world. Raises unless the ranks are running."""
        if group is not None:
            return resolve_group(group)
        if self._joined is None and not self._owner.runs_in_one_process:
            raise UsageError(
                "The ranks are not running. Make this call inside the function that you pass to `fabric.launch(fn)`, "
                "or after `fabric.launch()`."
            )
        return self._owner.collective

    def communicator(self, group: Group = None) -> Communicator:
        if group is None and (world := self._communicator) is not None and not world.is_closed:
            return world
        return resolve_communicator(self.collective(group))

    def forget_communicator(self) -> None:
        """The owner has been given another collective."""
        self._communicator = None

    def new_group(self, ranks: Iterable[int] | None, **options: Any) -> Collective:
        """A subgroup that ends with the world. `options` are those of torch's `new_group`."""
        self.collective()
        timeout = self._owner.settings.timeout
        group = SingleDeviceCollective() if self._owner.runs_in_one_process else TorchCollective(timeout)
        group.create_group(ranks=None if ranks is None else list(ranks), **options)
        # Those that have been torn down would pile up.
        self.subgroups = [*filter(groups.has_group, self.subgroups), group]
        return group

    def should_stop(self) -> bool:
        return self._stop_requests.poll(self.communicator(), has_ranks=not self._owner.runs_in_one_process)

    # The life cycle

    def join(self, backend_name: str | None) -> None:
        """Join the world that the launcher's variables describe, on the backend of that name or the device's own."""
        owner, settings, collective = self._owner, self._owner.settings, self._owner.collective
        environment = _ALONE if owner.runs_in_one_process else _find_world(settings)
        # A strategy that is local to a rank leaves the current device and the default group to the rank's world.
        is_local = owner.runs_in_one_process and TorchCollective.is_initialized()
        device = self._device_of(environment)
        if environment.local_rank is not None and not is_local:
            self._select_device(environment.local_rank)
        options: dict[str, Any] = {"backend": backend_name or accelerator.default_backend(device)}
        if backend.NAME in options["backend"]:
            backend.register_backend()
            if environment.local_rank is None:
                options["device_id"] = self._select_device_for_backend
        if "nccl" in options["backend"] and device.type == "cuda":
            # NCCL then connects at once, which point-to-point calls between only some ranks rely on. If the launcher
            # has not told the local rank, the device is chosen once the ranks have met.
            options["device_id"] = self._select_device if environment.local_rank is None else device
        options.update(rank=environment.rank, world_size=environment.world_size, timeout=settings.timeout)
        is_new = not collective.is_initialized()
        if is_new:
            accelerator.rank_device = device
            cluster.check_rank_zero_is_reachable(environment, settings.num_nodes, settings.timeout)
        with variables_set(cluster.variables_for_serving(environment, settings.num_nodes)):
            collective.setup(environment.address, environment.port, **options)
        self._made_the_world = is_new
        if is_new:
            os.environ[RANK_PROCESS] = str(os.getpid())
        communicator = self._communicator = resolve_communicator(collective)
        self._joined = environment if owner.runs_in_one_process else self._with_node_layout(environment, communicator)
        if environment.local_rank is None:
            device = self._select_device(self._joined.local_rank or 0)
        communicator.device, communicator.timeout = device, settings.timeout
        if not is_local:
            groups.running.append(collective)
        if not owner.runs_in_one_process:
            if (world := World.current()) is not None:
                world.device = device
            warning_arbiters.append(self._owns_warning)
            session.on_join()

    def recover(self) -> None:
        """Get back in step with the other ranks after a run has failed."""
        self.saver.background.close()
        if (world := World.current()) is not None and not self._owner.runs_in_one_process:
            world.recover()
        self.accumulator.reset()
        self.gradients.clear_if_changed(self.communicator())
        self.loaders.realign(self.communicator())

    def leave(self) -> None:
        """Leave the world, with every group made in it. May be repeated."""
        collective = self._owner.collective
        self.saver.close()
        self._stop_requests.close()
        self.loaders.reset()
        self.accumulator.reset()
        made_the_world, self._made_the_world, self._joined = self._made_the_world, False, None
        subgroups, self.subgroups, self._communicator = self.subgroups, [], None
        with contextlib.suppress(ValueError):
            groups.running.remove(collective)
        with contextlib.suppress(ValueError):
            warning_arbiters.remove(self._owns_warning)
        if made_the_world:
            os.environ.pop(RANK_PROCESS, None)
            accelerator.rank_device = None
        try:
            if made_the_world and isinstance(collective, TorchCollective):
                leave_world(collective)
            for group in (*subgroups, collective):
                group.teardown()
        finally:
            if made_the_world:
                session.on_leave()

    def _device_of(self, environment: ClusterEnvironment) -> torch.device:
        devices = self._owner.settings.devices
        return devices[(environment.rank if environment.local_rank is None else environment.local_rank) % len(devices)]

    def _select_device(self, local_rank: int) -> torch.device:
        """Make the device of this local rank the current one, and return it."""
        device = self._device_of(replace(self.environment, local_rank=local_rank))
        # This comes before any tensor is made, or a default device of "cuda" would put it on GPU 0.
        accelerator.set_current_device(device)
        return device

    def _select_device_for_backend(self, local_rank: int) -> None:
        """Our backend finds the device here. Given a `device_id`, torch would try to split its groups."""
        accelerator.rank_device = self._select_device(local_rank)

    def _with_node_layout(self, environment: ClusterEnvironment, communicator: Communicator) -> ClusterEnvironment:
        """Fill in what the launcher did not tell of the nodes, from where the ranks turned out to be."""
        hosts = [process.network for process in communicator.processes.values()]
        here, nodes = hosts[communicator.group_rank], list(dict.fromkeys(hosts))
        node_rank = nodes.index(here)
        if len(nodes) == 1:
            # Several nodes can be run on one machine, and then only the launcher's numbers tell them apart.
            node_rank = environment.rank // (environment.local_world_size or environment.world_size)
        else:
            self.nodes_are_equal_blocks = hosts == [node for node in nodes for _ in range(len(hosts) // len(nodes))]
            # So far this was an estimate from this node's number of ranks, unless the launcher or the user gave it.
            if environment.num_nodes is None and self._owner.settings.num_nodes == environment.count_nodes():
                self.num_nodes = len(nodes)
        if environment.local_rank is None:
            environment = replace(environment, local_rank=hosts[: communicator.group_rank].count(here))
        return replace(environment, node_rank=node_rank) if environment.node_rank is None else environment

    def _owns_warning(self, rank: int, topic: str) -> bool:
        """Whether this process shows a warning that `rank` has run into."""
        world = World.current()
        # The rank of a `Fabric` that is local to this one is 0, whatever the global rank.
        if world is None or world.size == 1 or rank != world.rank:
            return rank == 0
        communicator = resolve_communicator(self._owner.collective)
        if communicator.is_closed:
            # This is a fork of the rank, such as a loader worker, which cannot ask the others.
            return True
        return owns_warning(world.monitor, communicator.id, communicator.timeout, topic)


def _find_world(settings: Settings) -> ClusterEnvironment:
    environment = cluster.find_outer_world()
    if environment is not None:
        return environment
    if settings.world_size > 1:
        raise UsageError("No launcher has started the other ranks. Call `fabric.launch`, or use torchrun.")
    return replace(_ALONE, address=LOOPBACK, port=0)
