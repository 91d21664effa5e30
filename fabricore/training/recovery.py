"""Making replicas alike again, after a failure has stopped the ranks at different places."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from fabricore.control.fingerprint import Call
from fabricore.control.watchdog import log
from fabricore.training import drift, step_watch
from fabricore.training.averaging.registry import Owner
from fabricore.training.dtensor import is_sharded
from fabricore.training.init import broadcast_together
from fabricore.training.optimizer import parameters_of
from fabricore.training.replica_group import ReplicaGroup

_CALL = Call("recovery")


@torch.no_grad()
def realign(group: ReplicaGroup) -> None:
    """Every member calls this, once its communicators work again.

    Each step begins with a collective call, so ranks can be a step apart only if one has failed in that call or in the
    step itself.
    """
    step_watch.forget_step()
    communicator, registry, averager = group.communicator, group.registry, group.averager
    if averager is not None:
        averager.abandon()
    for unit in registry.units:
        # One rank may have planned from an exchange that another has left.
        unit.forget_plan()
    # A module or optimizer may have been set up or collected on some ranks only.
    owners = {owner.key: owner for owner in registry.owners}
    steps = {key: group.progress[owner].steps if owner in group.progress else 0 for key, owner in owners.items()}
    unfinished = {owner.key for owner, progress in group.progress.items() if progress.is_stepping}
    said = communicator.all_gather_object(_CALL, (registry.count, steps, unfinished))
    counts, by_member, all_unfinished = zip(*said, strict=True)
    for progress in group.progress.values():
        progress.is_stepping = False
    registry.count = max(counts)
    group.restart_samples()
    for key in sorted(set(steps).intersection(*by_member)):
        owner, taken = owners[key], [theirs[key] for theirs in by_member]
        if owner.is_module and averager is not None:
            owner.buffers_are_due = owner.shares_buffers
            averager.share_buffers(owner)
        elif group.compares and (len(set(taken)) > 1 or any(key in theirs for theirs in all_unfinished)):
            # An interrupt may have stopped every rank at another parameter of one step.
            _finish_step(group, owner, max(taken), root=taken.index(max(taken)), are_level=len(set(taken)) == 1)


def _finish_step(group: ReplicaGroup, owner: Owner, steps: int, root: int, are_level: bool) -> None:
    """Give all the weights and the state of a rank that has got furthest. `are_level` if none has finished the step."""
    communicator, optimizer, progress = group.communicator, owner.ref(), group.progress_of(owner)
    assert isinstance(optimizer, Optimizer)
    progress.steps = steps
    parameters = parameters_of(optimizer)
    if any(map(is_sharded, parameters)) or hasattr(optimizer, "consolidate_state_dict"):
        if are_level:
            # Each part has one owner, so this is what an interrupt leaves in one process.
            return
        # No other rank has the missing part.
        progress.problem = (
            f"A failure came when only some ranks had taken step {steps} of {owner.label}, so their shards do not fit "
            "together. Load a checkpoint into the model and the optimizer, or set up new ones."
        )
        optimizer.register_load_state_dict_post_hook(lambda _: progress.forgive())
        return
    alike = set(drift.replicated(owner.units, communicator.size).values())
    shared: list[Tensor] = [parameter for parameter in parameters if parameter in alike]
    broadcast_together(communicator, _CALL, shared, root)
    states = communicator.broadcast_object(_CALL, [optimizer.state.get(parameter) for parameter in shared], root)
    optimizer.state.update({parameter: state for parameter, state in zip(shared, states, strict=True) if state})
    if communicator.group_rank == 0:
        log.warning(
            "The failure came before all ranks had finished a step of %s. All now have the weights and optimizer state "
            "of rank %d. If a scheduler has fallen behind, the first step with another setting raises.",
            owner.label,
            communicator.ranks[root],
        )
