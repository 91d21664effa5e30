"""One process on the batches and draws of all ranks.

It takes over their gradients and weights once it has measured them. So rounding never adds up, not even through Adam,
which makes a whole step of a gradient that is nothing but rounding.
"""

import collections
import contextlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fabricore._utils import torch_compat
from fabricore.errors import UsageError
from fabricore.fabric import Fabric
from fabricore.testing.compare import batches, draws
from fabricore.testing.compare.record import Recorder, pieces_of, whole
from fabricore.testing.compare.trace import Difference, LoopKey, Moment, Plan
from fabricore.training.dtensor import local_part, shard_like


def _difference(theirs: Tensor, ours: Tensor) -> Difference:
    pairs = zip(pieces_of(theirs), pieces_of(ours), strict=True)
    parts = torch.stack([torch.stack([a.norm(), b.norm(), torch.dist(a, b), a.dot(b)]) for a, b in pairs])
    first, second, between = parts[:, :3].norm(dim=0).tolist()
    return Difference(first, second, between, parts[:, 3].sum().item())


class Replayer(Recorder):
    def __init__(self, plan: Plan, records: Path, steps: int, allow: Collection[str], stop: Callable[[], None]) -> None:
        super().__init__(0, None, steps, allow, stop)
        self._plan, self._records = plan, records
        self._own_settings: list[tuple[dict[str, Any], str, Any]] = []

    def install(self) -> None:
        super().install()
        batches.shorten_loaders(self._plan.growth)
        # It would notice that the batch is larger than its loader's.
        Fabric.gather_for_metrics = lambda self, data, loader=None: data  # type: ignore[method-assign]

    def _doubt(self, text: str) -> None:
        if not self.trace.doubts:
            self.trace.doubts.append(text)

    def _next_batch(self, key: LoopKey, loader: Any, advance: Callable[[], Any]) -> Any:
        shards, size = self._plan.shards, self._plan.batches
        loops = [shard.loops[key] for shard in shards if key in shard.loops]
        if self.trace.has_steps or len(loops) < sum(bool(shard.loops) for shard in shards) or not loops:
            # Only some ranks have made this loop, as to evaluate.
            return advance()
        most, start = max(len(loop.batches) for loop in loops), len(self.trace.loops[key].batches) * size
        in_turns = [loop.batches[turn] for turn in range(most) for loop in loops if turn < len(loop.batches)]
        if parts := in_turns[start : start + size]:
            # The loader keeps its own count.
            with contextlib.suppress(StopIteration):
                advance()
            return batches.join(parts, loader, self._doubt)
        if not any(loop.has_ended for loop in loops):
            self._doubt(f"one process takes more batches at {key[0]} than all ranks together")
            return advance()
        collections.deque(iter(advance, object()), maxlen=0)
        raise StopIteration

    def _drawn(self, key: tuple[Moment, str, int], name: str, value: Any) -> Any:
        moment, place, number = key
        found = [trace.draws.get((theirs, place, number)) for trace, theirs in self._plan.sources(moment)]
        parts = [draw for draw in found if draw is not None]
        rows = parts[0].rows if parts and self._plan.growth > 1 else None
        joined = draws.join(name, value, [draw.value for draw in parts], rows) if parts else None
        if joined is None or torch_compat.is_in_backward():
            if self._rows is not None:
                self._doubt(f"the ranks' random numbers from {place} cannot be joined for one process")
            return value
        return joined

    def _load(self, name: str, like: Tensor) -> Tensor:
        path = self._records / name
        theirs: Tensor | None = torch.load(path, mmap=True) if path.exists() else None
        if theirs is None or theirs.shape != like.shape:
            raise UsageError("One process steps other parameters than the ranks do.")
        return theirs.to(like.device, like.dtype)

    def _at_start(self, name: str, tensor: Tensor) -> None:
        if (self._records / name).exists():
            local_part(tensor.data).copy_(self._load(name, tensor))

    def _note_step(self, optimizer: Optimizer) -> None:
        super()._note_step(optimizer)
        # The weights after the step are to show only what neither settings nor gradients explain.
        for (number, name), value in self._plan.shards[0].steps[len(self.trace.steps) - 1].settings.items():
            group = optimizer.param_groups[number]
            if isinstance(value, float) and isinstance(group.get(name), float):
                self._own_settings.append((group, name, group[name]))
                group[name] = value

    def _at_gradient(self, name: str, parameter: Tensor, gradient: Tensor) -> None:
        theirs = self._load(name, gradient)
        self.trace.steps[-1].gradient_differences.append(_difference(theirs, gradient))
        if parameter.grad is not None:
            sparse = parameter.grad.is_sparse
            parameter.grad = theirs.to_sparse(1) if sparse else shard_like(theirs, parameter)

    def _at_weight(self, name: str, parameter: Tensor) -> None:
        while self._own_settings:
            group, setting, value = self._own_settings.pop()
            group[setting] = value
        theirs = self._load(name, parameter)
        self.trace.steps[-1].weight_differences.append(_difference(theirs, whole(parameter)))
        local_part(parameter.data).copy_(theirs)
