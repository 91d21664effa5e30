"""Making the replicas of a module alike again, after a failure has stopped the ranks at different places."""

import weakref
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.control.watchdog import log
from fabricore.training.ddp import Replicated
from fabricore.training.module import plain_module

_CALL = Call("recovery")


class Replicas:
    """The replicated modules of one strategy, and its optimizers. It keeps none of them alive."""

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # For each module: its group, and a key that is the same on all members.
        self._models: weakref.WeakKeyDictionary[Replicated, tuple[Communicator, tuple[str, int]]]
        self._models = weakref.WeakKeyDictionary()
        # By the id of the communicator, which changes at each recovery. So counts that a failure has parted restart.
        self._counts: Counter[str] = Counter()

    def add_model(self, model: Replicated, communicator: Communicator) -> None:
        self._counts[communicator.id] += 1
        self._models[model] = communicator, (communicator.id, self._counts[communicator.id])

    def realign(self, world: Communicator) -> None:
        """Every rank calls this, once the groups work again."""
        models = {key: (model, communicator) for model, (communicator, key) in self._models.items()}
        keys = world.all_gather_object(_CALL, set(models))
        for key, (model, communicator) in sorted(models.items()):
            # A module may have been set up or collected on some ranks only.
            if communicator.is_closed or any(key not in keys[rank] for rank in communicator.ranks):
                continue
            if _realign(model, self.optimizers, communicator) and communicator.group_rank == 0:
                log.warning(
                    "The failure came when only some ranks had stepped %s. All now have the weights and optimizer "
                    "state of rank %d. Your own counters and schedulers may still differ by a step.",
                    type(plain_module(model.module)).__name__,
                    communicator.global_rank,
                )


@torch.no_grad()
def _realign(model: Replicated, optimizers: Iterable[Optimizer], communicator: Communicator) -> bool:
    """If only some ranks have taken a step, give all the first rank's weights and optimizer state. Returns whether."""
    model.share_buffers()
    named = model.module.named_parameters()
    parameters = [parameter for name, parameter in named if name not in model.parameters_to_ignore]
    differs = False
    for parameter in parameters:
        if parameter.requires_grad:
            first = parameter.detach().clone()
            communicator.broadcast(_CALL, first, root=0)
            if not torch.equal(_bits(first), _bits(parameter)):
                differs = True
                parameter.copy_(first)
    if not any(communicator.all_gather_inline(_CALL, b"1" if differs else b"")):
        return False
    # An optimizer is known across ranks by its type and by the position of a parameter that it steps.
    holders = {
        (type(optimizer).__qualname__, position): optimizer
        for optimizer in optimizers
        for stepped in [{parameter for group in optimizer.param_groups for parameter in group["params"]}]
        for position, parameter in enumerate(parameters)
        if parameter in stepped
    }
    mine = {key: optimizer.state.get(parameters[key[1]], {}) for key, optimizer in holders.items()}
    for key, state in communicator.broadcast_object(_CALL, mine, root=0).items():
        if key in holders:
            holders[key].state[parameters[key[1]]] = state
    return True


def _bits(tensor: Tensor) -> Tensor:
    """As bytes, among which a NaN equals itself."""
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8)
