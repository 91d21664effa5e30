"""What the strategies have in common whose ranks train one model together."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fabricore._utils import torch_compat
from fabricore._utils.timeouts import Timeout
from fabricore.collectives import Collective
from fabricore.collectives.groups import resolve_communicator
from fabricore.strategies.base import StartMethod, Strategy
from fabricore.training.recovery import realign
from fabricore.training.replica_group import ReplicaGroup


class ReplicaStrategy(Strategy):
    """Passes the hooks of a step on to its `ReplicaGroup`s. A subclass adds each module to `_group()`."""

    check_replicas: bool = True

    # There are several only if modules were set up for different process groups.
    _groups: tuple[ReplicaGroup, ...] = ()

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: Timeout | None = None,
        *,
        start_method: StartMethod = "spawn",
        check_replicas: bool | None = None,
    ) -> None:
        super().__init__(process_group_backend, timeout, start_method=start_method)
        if check_replicas is not None:
            self.check_replicas = check_replicas

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_groups": ()}

    def _collectives(self) -> tuple[Collective, Collective | None]:
        """The ranks that step together, and those of them that get different data."""
        raise NotImplementedError

    def _group(self) -> ReplicaGroup:
        everyone, replicas = self._collectives()
        communicator = resolve_communicator(everyone)
        if (group := next((known for known in self._groups if known.communicator is communicator), None)) is None:
            self._groups += (group := ReplicaGroup(everyone, replicas),)
        group.is_checked = self.check_replicas
        return group

    def _groups_of(self, optimizer: Optimizer) -> list[ReplicaGroup]:
        return [group for group in self._groups if group.holds(optimizer)]

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        # If modules have been set up without a group, a subclass has its own way to train them.
        if self._groups or not self.context.has_set_up:
            for group in self._groups_of(optimizer) or [self._group()]:
                group.add_optimizer(optimizer)
        return super().setup_optimizer(optimizer)

    @torch_compat.no_compile
    def backward(self, tensor: Tensor, module: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        for group in self._groups:
            group.before_backward()
        try:
            super().backward(tensor, module, *args, **kwargs)
        finally:
            for group in self._groups:
                group.after_backward()

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        groups, (args, kwargs) = self._before_step(optimizer, args, kwargs)
        result = super().optimizer_step(optimizer, *args, **kwargs)
        for group in groups:
            group.after_step(optimizer)
        return result

    @torch_compat.no_compile
    def _before_step(self, optimizer: Optimizer, *arguments: Any) -> tuple[list[ReplicaGroup], Any]:
        groups = self._groups_of(optimizer)
        for group in groups:
            arguments = group.before_step(optimizer, (arguments[0], arguments[1]))
        return groups, arguments

    def recover(self) -> None:
        super().recover()
        for group in self._groups:
            realign(group)

    def teardown(self) -> None:
        groups, self._groups = self._groups, ()
        for group in groups:
            group.close()
        super().teardown()
