"""Keeping what a failed run has put into the gradients out of the next step."""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabricore._utils.torch_compat import version_of
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.training.dtensor import local_part
from fabricore.training.optimizer import parameters_of


class RunGradients:
    """Gradients may add up over several runs, so they are cleared only if the run that failed has changed any."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers = optimizers
        # Walking the modules in every run would take longer than a short run does.
        self._parameters: weakref.WeakKeyDictionary[nn.Module, list[nn.Parameter]] = weakref.WeakKeyDictionary()
        self._at_start: list[tuple[weakref.ref[Tensor], int]] = []

    def add_module(self, module: nn.Module) -> None:
        self._parameters[module] = list(module.parameters())

    def _known(self) -> list[Tensor]:
        groups: list[Sequence[Tensor]] = [*self._parameters.values(), *map(parameters_of, self._optimizers)]
        return [parameter for group in groups for parameter in group]

    def current_parameters(self) -> list[Tensor]:
        """Also those that modules have got since their set-up. Some come twice."""
        return [*self._known(), *(parameter for module in self._parameters for parameter in module.parameters())]

    @torch.no_grad()
    def begin_run(self) -> None:
        self._at_start = [(weakref.ref(gradient), version) for gradient, version in self._versions().items()]

    def _versions(self) -> dict[Tensor, int]:
        return {p.grad: version_of(local_part(p.grad)) for p in self._known() if p.grad is not None}

    @torch.no_grad()
    def clear_if_changed(self, communicator: Communicator) -> None:
        """Every member calls this. All clear theirs if one does, or the next mean would have only some ranks' parts."""
        is_changed = self._versions() != {ref(): version for ref, version in self._at_start}
        if any(communicator.all_gather_object(Call("recovery", "gradients"), is_changed)):
            for parameter in self.current_parameters():
                parameter.grad = None
