"""Following a program through torch's hooks, up to the steps that are to be compared."""

import collections
import math
import os
import re
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fabricore._utils import torch_compat
from fabricore._utils.tree import find_leaves
from fabricore.data.loader import Batches
from fabricore.steps.step import Accumulator
from fabricore.testing.compare import batches, draws
from fabricore.testing.compare.trace import Draw, Loop, LoopKey, Moment, Rows, Step, Trace, users_line
from fabricore.training.dtensor import class_name, is_fsdp_unit, is_sharded
from fabricore.training.optimizer import parameters_of
from fabricore.training.replica_group import settings_of

_WRAPPERS = re.compile(r"\b(module|_orig_mod|_forward_module|_original_module|_checkpoint_wrapped_module)(\.|$)")
_MOST_LAYER_CALLS = 50_000


def whole(tensor: Tensor) -> Tensor:
    """If it is sharded, every rank calls this."""
    tensor = tensor.detach()
    return (tensor.full_tensor() if is_sharded(tensor) else tensor).to_dense()


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        return torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
    return whole(parameter.grad)


def pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    """Its values in float64. Converting a large tensor at once would take twice its memory, and far longer."""
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).cpu()
    return (piece.double() for piece in values.split(2**17))


def _summary(tensor: Tensor) -> tuple[float, float]:
    sums, norms = zip(*((piece.sum().item(), piece.norm().item()) for piece in pieces_of(tensor)), strict=True)
    return sum(sums), math.hypot(*norms)


def _rows_of(data: Any) -> Rows | None:
    tensor = next((leaf for leaf in find_leaves(data, Tensor) if leaf.dim() and leaf.numel()), None)
    if tensor is None or type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_complex():
        return None

    def project(part: Tensor) -> Tensor:
        # A plain sum would be constant after a normalization.
        flat = part.detach().reshape(len(part), -1).float()
        return (flat @ torch.arange(flat.size(1), device=flat.device, dtype=flat.dtype).cos()).cpu()

    return Rows(tuple(tensor.shape), project(tensor), project(tensor[:, 0] if tensor.dim() > 1 else tensor))


class Recorder:
    """Fills a trace. It calls `stop` once each optimizer has taken `steps`, or one is about to take more.

    Args:
        folder: Where the ranks keep their batches and tensors. `None` keeps none.
    """

    def __init__(
        self, rank: int, folder: Path | None, steps: int, allow: Collection[str], stop: Callable[[], None]
    ) -> None:
        self.trace = Trace(shard=rank)
        self._rank, self._folder, self._steps, self._allow, self._stop = rank, folder, steps, allow, stop
        self._pid, self._passes, self._batches, self._depth = os.getpid(), 0, 0, 0
        self._rows: int | None = None
        # The loops that have given batches since the last step, the latest last.
        self._fed: list[Loop] = []
        self._has_optimizer = False
        # How often each thing has been seen, by a key that means the same in every run.
        self._counts: collections.Counter[Any] = collections.Counter()
        self._loops: weakref.WeakKeyDictionary[Any, LoopKey] = weakref.WeakKeyDictionary()
        self._names, self._labels = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._taken: collections.Counter[str] = collections.Counter()
        # An optimizer may step others inside it.
        self._stepping: Optimizer | None = None

    def install(self) -> None:
        batches.watch_loaders(self._on_next, self._folder)
        draws.watch_draws(self._on_draw)
        register_module_forward_pre_hook(self._before_layer)
        register_module_forward_hook(self._after_layer, always_call=True)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        backward, initialize, deliver = torch.autograd.backward, Optimizer.__init__, Accumulator.deliver

        def count_pass(loss: Any, *args: Any, **kwargs: Any) -> None:
            is_outermost = not torch_compat.is_in_backward()
            backward(loss, *args, **kwargs)
            if is_outermost and type(loss) is Tensor and loss.numel() == 1:
                self.trace.losses[self._moment] = loss.item()
            self._passes += is_outermost

        def note_optimizer(*args: Any, **kwargs: Any) -> None:
            self._has_optimizer = True
            initialize(*args, **kwargs)

        def note_steps(*args: Any) -> None:
            self.trace.has_steps = True
            deliver(*args)

        torch.autograd.backward, Optimizer.__init__, Accumulator.deliver = count_pass, note_optimizer, note_steps  # type: ignore[assignment, method-assign]

    @property
    def _moment(self) -> Moment:
        return len(self.trace.steps), self._passes

    def _numbered(self, *key: Any) -> Any:
        self._counts[key] += 1
        return (*key, self._counts[key] - 1)

    # Batches and draws

    def _on_next(self, iterator: Any, loader: Any, advance: Callable[[], Any]) -> Any:
        if (key := self._loops.get(iterator)) is None:
            key = self._loops[iterator] = self._numbered(users_line())
            self.trace.loops[key] = Loop(batches.whole_dataset(loader))
            if isinstance(iterator, Batches):
                self.trace.shard = iterator.shard.index if iterator.shard.has_model_parallel_peers else self._rank
        loop = self.trace.loops[key]
        try:
            batch = self._next_batch(key, loader, advance)
        except StopIteration:
            # With persistent workers, the next loop has the same iterator.
            loop.has_ended = True
            del self._loops[iterator]
            raise
        self._batches += 1
        loop.batches.append(batches.keep(batch, self._folder and self._folder / f"batch-{self._rank}-{self._batches}"))
        self._rows = loop.batches[-1].rows or 0
        self._fed.append(loop)
        return batch

    def _next_batch(self, key: LoopKey, loader: Any, advance: Callable[[], Any]) -> Any:
        return advance()

    def _on_draw(self, name: str, value: Any) -> Any:
        if batches.Collating.on_draw is not None:
            return batches.Collating.on_draw(name, value)
        is_training = (self._has_optimizer or self._rows is not None) and os.getpid() == self._pid
        if not is_training or self.trace.has_steps or draws.is_part_of_a_source():
            return value
        place = f"`{name.split('.')[0]}` at {users_line()}"
        return self._drawn(self._numbered(self._moment, place), name, value)

    def _drawn(self, key: tuple[Moment, str, int], name: str, value: Any) -> Any:
        self.trace.draws[key] = Draw(draws.copy_of(value), self._rows)
        return value

    # Modules

    def _before_layer(self, layer: nn.Module, args: Any) -> None:
        self._depth += 1
        if self._depth == 1 and layer not in self._names:
            self._meet(layer)
        if "batchnorm" in self._allow and isinstance(layer, torch_compat.BatchNorm):
            layer.training = False

    @torch.no_grad()
    def _meet(self, model: nn.Module) -> None:
        """The first call of a module that is inside no other."""
        for name, member in (("", model), *model.named_modules(), *model.named_parameters()):
            self._names.setdefault(member, _WRAPPERS.sub("", name).rstrip("."))
        tensors = [t for t in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(t)]
        if any(map(is_sharded, tensors)) and not any(map(is_fsdp_unit, model.modules())):
            # Tensor parallelism alone.
            self.trace.shard = 0
        shapes = zlib.crc32(repr([tuple(tensor.shape) for tensor in tensors]).encode())
        name = "start-{}-{}".format(*self._numbered(shapes))
        for number, tensor in enumerate(tensors):
            self._at_start(f"{name}-{number}", tensor)

    def _at_start(self, name: str, tensor: Tensor) -> None:
        self._keep(name, whole(tensor))

    def _keep(self, name: str, tensor: Tensor) -> None:
        if self._folder is not None and self._rank == 0:
            torch.save(tensor.to("cpu", copy=True), self._folder / name)

    def _after_layer(self, layer: nn.Module, args: Any, output: Any) -> None:
        self._depth -= 1
        if len(self.trace.layers) < _MOST_LAYER_CALLS and not torch_compat.is_in_backward():
            kind = "BatchNorm" if isinstance(layer, torch_compat.BatchNorm) else class_name(layer)
            kind = class_name(layer) if isinstance(layer, nn.SyncBatchNorm) else kind
            place = f"{kind} `{name}`" if (name := self._names.get(layer)) else kind
            self.trace.layers[self._numbered(self._moment, place)] = _rows_of(args), _rows_of(output)

    # Steps

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._stepping is not None:
            return None
        if (label := self._labels.get(optimizer)) is None:
            shapes = [tuple(parameter.shape) for parameter in parameters_of(optimizer)]
            # A loop may make a new one for each step.
            label = self._labels[optimizer] = f"{len(self._labels)} {zlib.crc32(repr(shapes).encode())}"
        if self._taken[label] == self._steps or len(self.trace.steps) >= 20 * self._steps:
            self._stop()
        self._stepping, count = optimizer, len(self.trace.steps)
        if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
            return self._note_step(optimizer)

        def call_closure() -> Any:
            loss = closure()
            if len(self.trace.steps) == count:
                self._note_step(optimizer)
            return loss

        return (
            ((args[0], call_closure, *args[2:]), kwargs)
            if len(args) > 1
            else (args, {**kwargs, "closure": call_closure})
        )

    @torch.no_grad()
    def _note_step(self, optimizer: Optimizer) -> None:
        parameters, index = parameters_of(optimizer), len(self.trace.steps)
        step = Step(
            optimizer=type(optimizer).__name__,
            number=self._taken[self._labels[optimizer]] + 1,
            names=[self._names.get(p, f"parameter {number}") for number, p in enumerate(parameters)],
            settings={(number, name): value for number, name, value in settings_of(optimizer)},
            passes=self._passes,
            batches=self._batches,
            weights=[_summary(whole(parameter)) for parameter in parameters],
            gradients=[],
            epsilon=max(torch.finfo(parameter.dtype).eps for parameter in parameters),
        )
        self.trace.steps.append(step)
        # An evaluation may have come first, but that has ended.
        for loop in self._fed:
            loop.trains |= loop is self._fed[-1] or (not loop.has_ended and len(self.trace.steps) > 1)
        self._passes, self._fed = 0, []
        for number, parameter in enumerate(parameters):
            step.gradients.append(_summary(gradient := gradient_of(parameter)))
            self._at_gradient(f"gradient-{index}-{number}", parameter, gradient)

    def _at_gradient(self, name: str, parameter: Tensor, gradient: Tensor) -> None:
        self._keep(name, gradient)

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._stepping is not optimizer:
            return
        self._stepping = None
        for number, parameter in enumerate(parameters_of(optimizer)):
            self._at_weight(f"weight-{len(self.trace.steps) - 1}-{number}", parameter)
        self._taken[self._labels[optimizer]] += 1
        if min(self._taken.values()) == self._steps:
            self._stop()

    def _at_weight(self, name: str, parameter: Tensor) -> None:
        self._keep(name, whole(parameter))
