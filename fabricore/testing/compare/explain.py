"""Reading the traces: the first difference, its likely cause and its cure. Each function returns a report or `None`."""

import math
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from fabricore.testing.compare.draws import are_equal
from fabricore.testing.compare.trace import Difference, Plan, Rows, Step, Trace

ALLOWANCES = ("batchnorm", "samples", "draws", "settings", "scale")
# In float32 right programs differ by 1e-7 to 1e-5, and wrong ones by 3e-3 or more.
_TOLERANCE = 1e-3
_FEWEST_DRAWS = 16  # Fewer whole numbers may be equal by chance.


def _report(what: str, cause: str, cure: str, allowance: str | None = None) -> str:
    past = f'\nIf it is meant: pass `--allow {allowance}`, or `allow=["{allowance}"]`, to look further.' * bool(
        allowance
    )
    paragraphs = (textwrap.fill(text, 110, subsequent_indent="  ") for text in (f"Cause: {cause}", f"Cure: {cure}"))
    return "\n".join([what, *paragraphs]) + past


def _when(step: Step) -> str:
    return f"Step {step.number} of {step.optimizer}"


def divide_one_batch(shards: Sequence[Trace]) -> bool:
    """Whether the ranks load the same batch, and each passes only a part of it to the model."""
    batches = [next((batch for loop in trace.loops.values() for batch in loop.batches), None) for trace in shards]
    inputs = [next((rows for rows, _ in trace.layers.values() if rows is not None), None) for trace in shards]
    if len({batch and batch.checksum for batch in batches}) > 1 or batches[0] is None or None in inputs:
        return False
    parts = [rows for rows in inputs if rows is not None]
    return sum(rows.shape[0] for rows in parts) == batches[0].rows and not are_equal([rows.whole for rows in parts])


def same_samples(shards: Sequence[Trace]) -> str | None:
    """All ranks may well evaluate on the same data, so only a loop that the steps have taken batches from counts."""
    first = shards[0]
    for key, loop in first.loops.items():
        loops = [trace.loops.get(key) for trace in shards]
        if None in loops or not loop.batches or len(shards) == 1 or not loop.trains:
            continue
        is_same = len({tuple(batch.checksum for batch in each.batches) for each in loops if each}) == 1
        if is_same or (loop.dataset is not None and len({each.dataset for each in loops if each}) == 1):
            return _report(
                f"The ranks read the same samples, in the loop at {key[0]}.",
                "The loader is not divided among them, so "
                + ("every rank computes the same gradient." if is_same else "each goes through the whole dataset."),
                "Pass the loader through `setup_dataloaders` or `prepare`, or give it a `DistributedSampler`. A stream "
                "must skip the samples of the other ranks.",
                "samples",
            )
    return None


def same_draws(shards: Sequence[Trace]) -> str | None:
    """Only numbers that are drawn for each sample count. A choice for the whole step is often meant to be common."""
    by_place: dict[str, list[list[Any]]] = {}
    for key, draw in shards[0].draws.items() if len(shards) > 1 else ():
        if np.shape(draw.value)[:1] == (draw.rows,) and "perm" not in key[1] and all(key in t.draws for t in shards):
            by_place.setdefault(key[1], []).append([trace.draws[key].value for trace in shards])
    for place, occurrences in by_place.items():
        values = np.concatenate([np.ravel(torch.as_tensor(parts[0]).double()) for parts in occurrences])
        is_telling = len(set(values)) > 1 and (len(values) >= _FEWEST_DRAWS or np.ptp(values) > 9 or np.any(values % 1))
        if is_telling and all(map(are_equal, occurrences)):
            return _report(
                f"The ranks drew the same random numbers, from {place}.",
                "They have one seed, so samples in the same place of their batches get the same noise. In one process "
                "each sample gets its own.",
                "Once the model is made, seed each rank differently, as with `torch.manual_seed(seed + rank)`.",
                "draws",
            )
    return None


def _are_close(a: tuple[float, float], b: tuple[float, float], tolerance: float = 1e-5) -> bool:
    return all(abs(x - y) <= 10 * tolerance * max(a[1], b[1]) or x != x or y != y for x, y in zip(a, b, strict=True))


def _other_setting(theirs: Step, ours: Step) -> tuple[str, Any, Any] | None:
    for key, value in theirs.settings.items():
        other = ours.settings.get(key, value)
        are_numbers = isinstance(value, float | int) and isinstance(other, float | int)
        if key[1] != "initial_lr" and not (math.isclose(value, other, rel_tol=1e-6) if are_numbers else value == other):
            return "the learning rate" if key[1] == "lr" else f"`{key[1]}`", value, other
    return None


def between_ranks(ranks: Sequence[Trace], index: int) -> str | None:
    """Whether they take this step alike."""
    first = ranks[0].steps[index]
    for rank, trace in enumerate(ranks[1:], 1):
        step, who = trace.steps[index], f"between ranks 0 and {rank}"
        if found := _other_setting(first, step):
            return _report(
                f"{_when(step)}: {found[0]} differs {who}: {found[1]} and {found[2]}.",
                "A scheduler gets a rank's own loss, or does not step on every rank.",
                "Step it on all ranks, with a value that is averaged over them.",
            )
        for number, name in enumerate(first.names[: len(step.names)]):
            if not _are_close(first.weights[number], step.weights[number]):
                cause = (
                    "They start from different values."
                    if step.number == 1
                    else "It is changed with a rank's own data or random numbers."
                )
                cure = "Broadcast it from rank 0, as wrapping its module does, and change it alike on all ranks."
                return _report(f"{_when(step)}: the weight `{name}` differs {who}.", cause, cure)
            if not _are_close(first.gradients[number], step.gradients[number]):
                return _report(
                    f"{_when(step)}: the gradient of `{name}` differs {who}.",
                    "It is not averaged over the ranks, so their weights drift apart.",
                    "Put the parameter into the wrapped module, call the wrapper and not `model.module`, and make the "
                    "last pass of a step outside `no_sync`.",
                )
    return None


def other_start(theirs: Step, ours: Step) -> str | None:
    """The name of a parameter that is in no module, and so could not be given the ranks' first values."""
    pairs = zip(ours.names, theirs.weights, ours.weights, strict=False)
    return next((name for name, a, b in pairs if not _are_close(a, b)), None)


def repeats(first: Step, second: Step) -> bool:
    floor = 1e-5 * math.hypot(*(norm for _, norm in first.gradients))
    pairs = zip(first.gradients, second.gradients, strict=False)
    return all(_are_close(a, b) or abs(a[1] - b[1]) + abs(a[0] - b[0]) < floor for a, b in pairs)


def size_of(differences: Sequence[Difference]) -> float:
    """Of all parameters together, as a share of the norm in one process."""
    total = math.hypot(*(each.ours for each in differences)) or math.hypot(*(each.theirs for each in differences))
    return math.hypot(*(each.between for each in differences)) / total if total else 0.0


def _worst(differences: Sequence[Difference], tolerance: float, factor: float = 1.0) -> tuple[int, float] | None:
    """The parameter that differs most from `factor` times that of one process, if any does, and by what share."""
    # A gradient that should be zero, such as that of a bias before a normalization, is all rounding.
    floor = 0.01 * factor * math.hypot(*(each.ours for each in differences))
    shares = []
    for theirs, ours, between, product in differences:
        if factor != 1:
            between = math.sqrt(max(theirs**2 - 2 * factor * product + (factor * ours) ** 2, 0))
        scale = max(theirs, factor * ours) + floor
        shares.append(between / scale if scale else 0.0)
    number = max(range(len(shares)), key=shares.__getitem__)
    return (number, shares[number]) if shares[number] > tolerance else None


def against_one_process(plan: Plan, replay: Trace, index: int, allow: Collection[str]) -> str | None:
    theirs, ours, size = plan.shards[0].steps[index], replay.steps[index], len(plan.shards)
    if "settings" not in allow and (found := _other_setting(theirs, ours)):
        return _report(
            f"{_when(ours)}: {found[0]} differs. It is {found[1]} on the ranks, and {found[2]} in one process.",
            "It depends on the number of ranks, or its schedule does. A scheduler may step once for each rank, or have "
            "its length from a loader before that was divided.",
            "Set it from the global batch, build schedules from the divided loader, and step them once for each step.",
            "settings",
        )
    differences, tolerance = ours.gradient_differences, max(_TOLERANCE, 10 * ours.epsilon)
    rounding = f"Rounding explains about {10 * ours.epsilon:.0e}."
    factor = sum(each.product for each in differences) / (sum(each.ours**2 for each in differences) or 1)
    if worst := _worst(differences, tolerance):
        what = f"{_when(ours)}: the gradient of `{ours.names[worst[0]]}` differs by {worst[1]:.1%}. {rounding}"
        if factor <= 0 or _worst(differences, tolerance, factor):
            return _explain_gradient(plan, replay, index, what)
        if "scale" not in allow:
            is_small = factor < 1
            return _report(
                what,
                f"The ranks' gradient is {factor:.3g} times that of one process. "
                + (
                    "The ranks' gradients are averaged, so the loss may be a sum, or be divided by the number of ranks "
                    "or a global count as well. Or `all_gather` passes a gradient only to a rank's own rows."
                    if is_small
                    else "The loss or the gradients may be summed over the ranks where they should be averaged."
                ),
                f"Make each rank's loss a mean, or {'multiply' if is_small else 'divide'} it by the number of ranks.",
                "scale",
            )
    if ours.weight_differences and (worst := _worst(ours.weight_differences, tolerance / 100)):
        return _report(
            f"{_when(ours)}: `{ours.names[worst[0]]}` differs by {worst[1]:.1e} after the step. {rounding}",
            f"Settings and gradients agree, so the optimizer is the cause. It may take norms of a rank's shard, or use "
            f"the number of ranks ({size}) or a rank's own loss.",
            "Reduce what it measures over all ranks.",
        )
    return None


def _differs(parts: Sequence[Rows | None], ours: Rows | None) -> bool | None:
    """`None` if the ranks' rows cannot be set beside those of one process."""
    theirs = [part for part in parts if part is not None]
    if ours is None or len(theirs) < len(parts) or sum(part.shape[0] for part in theirs) != ours.shape[0]:
        return None
    # With other padding, only the first position means the same.
    is_whole = all(part.shape[1:] == ours.shape[1:] for part in theirs)
    if not is_whole and (len(ours.shape) < 2 or any(part.shape[2:] != ours.shape[2:] for part in theirs)):
        return None
    joined, own = torch.cat([p.whole if is_whole else p.first for p in theirs]), ours.whole if is_whole else ours.first
    return bool(torch.dist(joined, own) > _TOLERANCE * own.norm())


def _explain_gradient(plan: Plan, replay: Trace, index: int, what: str) -> str:
    last: str | None = None
    for (moment, place, number), (given, output) in () if replay.has_steps else replay.layers.items():
        found = [trace.layers.get((theirs, place, number), (None, None)) for trace, theirs in plan.sources(moment)]
        if moment[0] != index or (differs := _differs([each[1] for each in found], output)) is None:
            continue
        if not differs:
            last = place
        elif place.startswith("BatchNorm") and not _differs([each[0] for each in found], given):
            return _report(
                what,
                f"{place} is the first layer whose output differs. Each rank normalizes by its own part of the batch.",
                "Use `SyncBatchNorm.convert_sync_batchnorm(model)`, or a layer such as `GroupNorm`.",
                "batchnorm",
            )
        else:
            is_before = _differs([each[0] for each in found], given)
            where = (
                f"The input of {place} is the first that differs"
                if is_before
                else f"{place} is the first layer whose output differs"
            )
            return _report(
                what,
                f"{where}. A sample's result depends on the others in its batch, as through a mean over the batch or "
                "padding without a mask, or on the rank.",
                "Compute such statistics over all ranks or for each sample alone, and mask the padding.",
            )
    pairs = [
        (loss, [trace.losses.get(at) for trace, at in plan.sources(moment)])
        for moment, loss in replay.losses.items()
        if moment[0] == index
    ]
    ours = sum(loss for loss, _ in pairs)
    theirs = sum(loss or 0 for _, losses in pairs for loss in losses) / len(plan.shards)
    agreement = "The model's outputs agree" if last else "The model's outputs could not be set side by side"
    if pairs and not replay.has_steps and math.isclose(ours, theirs, rel_tol=1e-5):
        return _report(
            what,
            f"{agreement}, and the losses agree, so the backward pass or what follows it is the cause. `all_gather` or "
            "`all_reduce` may pass no gradient to the other ranks' values, or gradients are clipped before they are "
            "averaged.",
            "Use a differentiable collective, such as `torch.distributed.nn.all_gather`, and clip after the last pass.",
        )
    losses = f" (the ranks' mean is {theirs:.6g}, and one process has {ours:.6g})" * (
        bool(pairs) and not replay.has_steps
    )
    return _report(
        what,
        f"{agreement}, so the loss is the {'' if last else 'likely '}cause{losses}. It may be a mean over a count that "
        "differs by rank, such as tokens, class weights or the samples of a short batch. Or it couples the samples of "
        "a batch, as in-batch negatives, Dice and normalized advantages do.",
        "Divide a sum by the count of all ranks, as `fabric.backward(loss, weight=count)` does. For a loss that "
        "couples samples, gather them from all ranks with their gradients.",
    )
