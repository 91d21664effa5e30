"""The checks that DDP's replicas stay alike, which run by default and so must cost next to nothing."""

import struct
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fabricore._utils import torch_compat
from fabricore._utils.stack import warn_once_for_job
from fabricore.collectives.communicator import Communicator
from fabricore.control.events import COLLECTIVES
from fabricore.control.fingerprint import Call
from fabricore.serialization.buffers import tensor_error
from fabricore.training.dtensor import is_sharded
from fabricore.training.replicas import LIKELY_CAUSES, describe_difference

_PERIOD_STEPS = 9  # From one sample of the weights to the next. A sample's fixed cost is a tenth of the shortest steps.
_MOST_GROUPS = 10  # The parameters are sampled a group at a time, so each has its turn within 90 steps.
_FEWEST_GROUPS = 2  # So that a model of one large parameter does not read it at every sample.
_CHUNK_BYTES = 2**22  # Of one parameter in one sample. A large sparse embedding takes longer to read than its step.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_AT_SAVE = Call("save", "comparing the replicas")
_DETAILS = Call("DDP", "which parameter differs")


class _Sample(NamedTuple):
    names: list[str]
    # On the host. They are valid once `copied` has happened.
    sums: Sequence[Tensor]
    copied: Any


class DriftCheck:
    """Compares one DDP module's parameters between its ranks, by the sums of their bits as integers.

    Unlike sums of floats, these are exact, and equal for equal NaNs. A sample is taken in a forward pass, when a
    perturbation such as that of sharpness-aware training is not applied. It is sent some steps later, when a device
    has long computed it.

    Args:
        name: What to call the module.
        parameters: By name, in the same order on all ranks.
        communicator: That of the replicas.

    Attributes:
        key: Identifies the module on all its ranks.
        steps: How many backward passes have averaged the gradients. All ranks count alike.
        has_warned: After that, nothing is compared any more.
    """

    def __init__(self, name: str, parameters: Mapping[str, nn.Parameter], communicator: Communicator) -> None:
        self._name, self._communicator = name, communicator
        # Setting a module up makes calls, so no two have the same count.
        self.key = communicator.id, communicator.sequence_numbers[COLLECTIVES]
        self._parameters = [(name, parameter) for name, parameter in parameters.items() if not tensor_error(parameter)]
        self._groups = max(_FEWEST_GROUPS, min(_MOST_GROUPS, len(self._parameters)))
        self.restart()

    def restart(self) -> None:
        """Count from nothing again, as after a failure that has stopped the ranks in different steps."""
        self.steps = 0
        self._sampled_at = -1
        self._sample: _Sample | None = None
        self._warning: str | None = None
        self.has_warned = False

    def on_forward(self) -> None:
        """Take a sample if one is due. It makes no call and does not wait for a device."""
        if self.steps % _PERIOD_STEPS != 1 or self._sampled_at == self.steps:
            return
        self.warn()
        self._sampled_at, self._sample = self.steps, None
        cycle, group = divmod(self.steps // _PERIOD_STEPS, self._groups)
        if self.has_warned or not (chosen := self._parameters[group :: self._groups]):
            return
        sums, copied = [_sum_of_bits(_chunk_of(parameter.detach(), cycle)) for _, parameter in chosen], None
        if devices := {total.device for total in sums if not total.is_cpu}:
            if len(devices) > 1 or (copied := _new_event(device := devices.pop())) is None:
                return
            sums = [torch.stack([total.to(device, torch.int64) for total in sums]).to("cpu", non_blocking=True)]
            copied.record(torch.get_device_module(device).current_stream(device))
        self._sample = _Sample([name for name, _ in chosen], sums, copied)

    def count_step(self) -> bool:
        """Returns whether all ranks are to call `compare_sample` now."""
        self.steps += 1
        return self.steps % _PERIOD_STEPS == 0 and not self.has_warned

    def compare_sample(self, call: Call) -> None:
        """A barrier. A rank whose sample is not ready takes part without one."""
        sample, self._sample = self._sample, None
        sums: dict[str, int] = {}
        if sample is not None and (sample.copied is None or sample.copied.query()):
            values = [int(total) for total in sample.sums] if sample.copied is None else sample.sums[0].tolist()
            sums = dict(zip(sample.names, values, strict=True))
        digest = b"%x" % zlib.crc32(struct.pack(f"{len(sums)}q", *sums.values())) if sums else b""
        communicator = self._communicator
        if len(set(communicator.all_gather_inline(call, digest)) - {b""}) > 1:
            by_rank = dict(zip(communicator.ranks, communicator.all_gather_object(_DETAILS, sums), strict=True))
            self.record(self.explain(by_rank, f"after step {self.steps - _PERIOD_STEPS + 1}."))

    def checksums(self, checksum_of: Callable[[Tensor], int]) -> dict[str, int]:
        return {name: checksum_of(parameter) for name, parameter in self._parameters}

    def explain(self, by_rank: Mapping[int, Mapping[str, int]], when: str) -> str | None:
        """The warning, if the sums of this module's replicas differ. Ranks without any sums are left out."""
        by_rank = {rank: sums for rank, sums in by_rank.items() if sums and rank in self._communicator.ranks}
        for name in next(iter(by_rank.values()), ()):
            if found := describe_difference({rank: sums.get(name) for rank, sums in by_rank.items()}):
                return (
                    f"The replicas of {self._name} have diverged: the parameter {name} differs {found[0]} {when} "
                    f"{LIKELY_CAUSES} If that is meant, pass `DDPStrategy(check_replicas=False)`."
                )
        return None

    def record(self, warning: str | None) -> None:
        """All replicas call this at the same step, since it ends the comparisons."""
        if warning is not None and not self.has_warned:
            self._warning, self.has_warned = warning, True

    def warn(self) -> None:
        """Show what a comparison has found. That runs in autograd, where a warning would not name the user's line."""
        if self._warning is not None:
            warning, self._warning = self._warning, None
            warn_once_for_job(self._communicator.global_rank, warning)


def compare_at_save(
    world: Communicator, modules: Sequence[nn.Module], checksum_of: Callable[[Tensor], int]
) -> Callable[[], None]:
    """A collective call that compares all weights of the set-up ones among `modules`. Its result warns."""
    runners = (getattr(torch_compat.uncompiled(module), "_forward_module", None) for module in modules)
    found = (getattr(runner, "drift", None) for runner in runners)
    checks = [check for check in found if isinstance(check, DriftCheck) and not check.has_warned]
    gathered = world.all_gather_object(_AT_SAVE, {check.key: check.checksums(checksum_of) for check in checks})
    for check in checks:
        by_rank = {rank: theirs.get(check.key, {}) for rank, theirs in zip(world.ranks, gathered, strict=False)}
        check.record(check.explain(by_rank, f"at the save after step {check.steps}."))

    def warn() -> None:
        for check in checks:
            check.warn()

    return warn


class AveragedParameters:
    """Knows which parameters DDP averages: those that required a gradient when their module was set up."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        # `None` for a parameter that is averaged, or that the user has told DDP to ignore. Otherwise its name.
        self._known = WeakIdKeyDictionary()
        # By the id of each optimizer: a weak reference to it, its groups' sizes when last seen, and the suspects.
        self._suspects: dict[int, tuple[weakref.ref[Optimizer], list[int], list[tuple[int, Tensor]]]] = {}

    def add(self, module: nn.Module) -> None:
        self._suspects.clear()
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        for name, parameter in module.named_parameters():
            if parameter.requires_grad or name in ignored:
                self._known[parameter] = None
            else:
                self._known.setdefault(parameter, f"{name} of {type(module).__name__}")

    def warn_of_others(self, optimizer: Optimizer) -> None:
        """Warn once if the optimizer has gradients of parameters that are not averaged. It reads no tensor."""
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if (known := self._suspects.get(key := id(optimizer))) is None or known[1] != sizes:
            parameters = enumerate(parameter for group in optimizer.param_groups for parameter in group["params"])
            others = [(n, p) for n, p in parameters if self._known.get(p, "") is not None and not is_sharded(p)]
            known = self._suspects[key] = weakref.ref(optimizer, lambda _: self._suspects.pop(key, None)), sizes, others
        for number, parameter in known[2]:
            if parameter.grad is not None:
                known[2].clear()
                warn_once_for_job(self._rank, self._explain(optimizer, number, parameter))
                return

    def _explain(self, optimizer: Optimizer, number: int, parameter: Tensor) -> str:
        if (name := self._known.get(parameter)) is not None:
            cause = "It was frozen when its module was set up. Set the module up while it requires a gradient"
        else:
            name = f"its parameter {number}, of shape {tuple(parameter.shape)}"
            cause = "It is in no module that has been set up. Put it in the module before `setup`"
        return (
            f"{type(optimizer).__name__} has stepped {name}, whose gradient DDP does not average, so the ranks drift "
            f"apart. {cause}. If you average it yourself, pass `DDPStrategy(check_replicas=False)`."
        )


def _chunk_of(tensor: Tensor, number: int) -> Tensor:
    """Some rows. Consecutive numbers go through all of them, again and again."""
    if tensor.nbytes <= _CHUNK_BYTES:
        return tensor
    rows = max(1, len(tensor) * _CHUNK_BYTES // tensor.nbytes)
    start = number % -(-len(tensor) // rows) * rows
    return tensor[start : start + rows]


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """The sum wraps. A wider one would first convert the whole tensor."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    dtype = _INTEGERS[tensor.element_size()]
    return tensor.view(dtype).sum(dtype=dtype)


def _new_event(device: torch.device) -> Any:
    """`None` for a device on which only a wait could tell that a copy has ended."""
    return torch.get_device_module(device).Event() if device.type in ("cuda", "xpu") else None
