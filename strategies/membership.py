"""A strategy's place in the world: its devices and ranks, joining, leaving and launching."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

import torch

from fabricore._utils.timeouts import Timeout, to_seconds
from fabricore.collectives import Collective, SingleDeviceCollective, TorchCollective, groups
from fabricore.collectives.collective import channel_of
from fabricore.collectives.torch_collective import leave_world
from fabricore.collectives.world import World
from fabricore.errors import UsageError
from fabricore.launch import script
from fabricore.launch.cluster import ClusterEnvironment
from fabricore.launch.config import LaunchConfig
from fabricore.launch.function import launch_function
from fabricore.launch.job import Job, explain
from fabricore.launch.store import RANK_PROCESS
from fabricore.strategies.communication import Communication
from fabricore.strategies.config import Settings, find_outer_world, resolve_settings


class Membership(Communication):
    # Whether all devices belong to the calling process, as opposed to one process a device.
    _one_process: ClassVar[bool] = False

    # Class-level defaults, so that a subclass works whether or not it calls `super().__init__()`.
    _backend: str | None = None
    _timeout: float | None = None
    _forks_caller = False
    _configured: Settings | None = None
    _collective: Collective | None = None
    # Set between `setup_environment` and `teardown`.
    _joined: ClusterEnvironment | None = None
    _made_the_world = False
    _subgroups: tuple[Collective, ...] = ()

    def __init__(self, process_group_backend: str | None = None, timeout: Timeout | None = None) -> None:
        self._backend = process_group_backend
        self._timeout = None if timeout is None else to_seconds(timeout)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has not joined any world."""
        return {**vars(self), "_joined": None, "_made_the_world": False, "_subgroups": ()}

    def _configure(self, settings: Settings) -> None:
        """Take the `Fabric`'s arguments. A subclass rejects here what it cannot do."""
        if self._joined is not None and not self._one_process:
            return
        if self._one_process and settings.num_nodes > 1:
            raise ValueError(f'{type(self).__name__} stays in one process. For several nodes use strategy="ddp".')
        self._configured = settings if self._timeout is None else replace(settings, timeout=self._timeout)

    @property
    def _settings(self) -> Settings:
        if self._configured is None:
            self._configure(resolve_settings(outer=None if self._one_process else find_outer_world()))
        assert self._configured is not None
        return self._configured

    @property
    def _placement(self) -> ClusterEnvironment:
        settings = self._settings
        if self._one_process:
            return ClusterEnvironment("none", 0, 1, 0, 1, 0, 1)
        count = len(settings.devices)
        before_launch = ClusterEnvironment(
            "none", settings.node_rank * count, settings.world_size, 0, count, settings.node_rank
        )
        return self._joined or settings.outer or before_launch

    @property
    def collective(self) -> Collective:
        """The low-level collective of the whole world."""
        if self._collective is None:
            self._collective = SingleDeviceCollective() if self._one_process else TorchCollective()
        return self._collective

    @collective.setter
    def collective(self, collective: Collective) -> None:
        self._collective = collective

    @property
    def root_device(self) -> torch.device:
        """The device that this rank computes on."""
        return self._device_of(self._placement)

    def _device_of(self, placement: ClusterEnvironment) -> torch.device:
        devices = self._settings.devices
        return devices[(placement.rank if placement.local_rank is None else placement.local_rank) % len(devices)]

    @property
    def global_rank(self) -> int:
        return (self._joined or self._placement).rank

    @property
    def local_rank(self) -> int:
        return self._placement.local_rank or 0

    @property
    def node_rank(self) -> int:
        return self._placement.node_rank or 0

    @property
    def world_size(self) -> int:
        return (self._joined or self._placement).world_size

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def restart_count(self) -> int:
        """How many times the ranks have been started again after a death."""
        return self._placement.restart_count

    def setup_environment(self) -> None:
        """Join the world that the launcher's variables describe. Does nothing if already joined."""
        if self._joined is not None:
            return
        placement = self._placement if self._one_process else self._find_world()
        device = self._device_of(placement)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        options: dict[str, Any] = {"backend": self._backend or ("nccl" if device.type == "cuda" else "gloo")}
        if "nccl" in options["backend"] and device.type == "cuda":
            # NCCL then connects at once, which point-to-point calls between only some ranks rely on.
            options["device_id"] = device
        options.update(rank=placement.rank, world_size=placement.world_size, timeout=self._settings.timeout)
        is_new = not self.collective.is_initialized()
        self.collective.setup(placement.address, placement.port, **options)
        self._made_the_world = is_new
        if is_new:
            os.environ[RANK_PROCESS] = str(os.getpid())
        communicator = channel_of(self.collective)
        communicator.device, communicator.timeout = device, self._settings.timeout
        if not self._one_process and (world := World.current()) is not None:
            world.device = device
        # What the launcher did not say follows from where the ranks turned out to be.
        hosts = [process.network for process in communicator.processes.values()]
        here = hosts[communicator.index]
        self._joined = replace(
            placement,
            local_rank=hosts[: communicator.index].count(here)
            if placement.local_rank is None
            else placement.local_rank,
            node_rank=list(dict.fromkeys(hosts)).index(here) if placement.node_rank is None else placement.node_rank,
        )
        groups.running.append(self.collective)
        script.on_join()

    def _find_world(self) -> ClusterEnvironment:
        placement = find_outer_world()
        if placement is not None:
            return placement
        if self._settings.world_size > 1:
            raise UsageError("No launcher has started the other ranks. Call `fabric.launch`, or use torchrun.")
        return ClusterEnvironment("none", 0, 1, 0, 1, 0, 1, "127.0.0.1", 0)

    def teardown(self) -> None:
        """Leave the world, with every group made in it. May be repeated."""
        made_the_world, self._made_the_world, self._joined = self._made_the_world, False, None
        subgroups, self._subgroups = self._subgroups, ()
        with contextlib.suppress(ValueError):
            groups.running.remove(self.collective)
        if made_the_world:
            os.environ.pop(RANK_PROCESS, None)
        try:
            if made_the_world and isinstance(self.collective, TorchCollective):
                leave_world(self.collective)
            for group in (*subgroups, self.collective):
                group.teardown()
        finally:
            if made_the_world:
                script.on_leave()

    def new_group(self, ranks: Iterable[int] | None = None) -> Collective:
        """A collective of some global ranks, to pass as `group=`. Every rank calls this, member or not."""
        self._joined_collective()
        group: Collective = SingleDeviceCollective() if self._one_process else TorchCollective(self._settings.timeout)
        self._subgroups += (group.create_group(ranks=None if ranks is None else list(ranks)),)
        return group

    def _joined_collective(self) -> Collective:
        if self._joined is None and not self._one_process:
            raise UsageError(
                "The ranks are not running. Make this call inside the function that you pass to `fabric.launch(fn)`, "
                "or after `fabric.launch()`."
            )
        return self.collective

    def _plan(self) -> LaunchConfig:
        settings = self._settings
        return LaunchConfig(
            settings.devices, settings.num_nodes, settings.node_rank, settings.timeout, settings.max_restarts
        )

    def _launch_script(self) -> None:
        """Make this process a rank until `teardown`."""
        if self._joined is None and not self._one_process and find_outer_world() is None:
            script.start(self._plan())
            try:
                self.setup_environment()
            except BaseException as error:
                cause = explain(error)
                script.on_leave()
                raise cause from cause.__cause__
        self.setup_environment()

    def _launch_job(self, job: Job) -> list[Any]:
        """The wanted results, by rank."""
        if self._joined is not None:
            return [job.call()] if self._one_process else job.share(job.call())
        if self._one_process or find_outer_world() is not None:
            return job.run_here(self._one_process)
        return launch_function(job, self._plan(), self._forks_caller)
