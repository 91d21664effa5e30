"""Samples, tokens and floating-point operations per second."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fabricore._utils.stack import warn_once_for_job
from fabricore.fabric import Fabric


class _Peak(NamedTuple):
    """Teraflops of dense matrix products. `None` where the GPU has no such format."""

    float64: float | None
    float32: float
    tfloat32: float | None
    bfloat16: float | None
    float16: float


# By the words in a GPU's name. The first entry that matches applies.
_PEAKS = {
    ("h100", "pcie"): _Peak(25.6, 51.2, 378, 756, 756),
    ("h100", "hbm3"): _Peak(33.5, 66.9, 494.7, 989.4, 989.4),
    ("a100",): _Peak(9.7, 19.5, 156, 312, 312),
    ("l40",): _Peak(None, 90.5, 90.5, 181, 181),
    ("l4",): _Peak(None, 30.3, 60, 121, 121),
    ("t4",): _Peak(None, 8.1, None, None, 65),
    ("v100", "pcie"): _Peak(7, 14, None, None, 112),
    ("v100",): _Peak(7.8, 15.7, None, None, 125),
}


class _Update(NamedTuple):
    time: float
    batches: int
    samples: int
    lengths: int | None
    flops: int | None


class Throughput:
    """Rates over the last updates of one device's running totals.

    Args:
        available_flops: The device's peak operations per second, for the key `device/mfu`.
        world_size: With more than one, rates for all devices are added, on the assumption that they work alike.
        window_size: How many updates the rates are taken over. There are no rates until so many have come.
        separator: What follows `device` in the keys.

    Raises:
        ValueError: If `world_size` is less than 1, or `window_size` less than 2.

    Example:
        ```python
        throughput = Throughput(window_size=10)
        throughput.update(time=time.perf_counter() - start, batches=step, samples=step * batch_size)
        print(throughput.compute().get("device/samples_per_sec"))
        ```
    """

    def __init__(
        self, available_flops: float | None = None, world_size: int = 1, window_size: int = 100, separator: str = "/"
    ) -> None:
        if world_size < 1 or window_size < 2:
            raise ValueError(f"world_size must be at least 1 and window_size 2, not {world_size} and {window_size}.")
        self.available_flops, self.world_size, self.separator = available_flops, world_size, separator
        self._updates: collections.deque[_Update] = collections.deque(maxlen=window_size)

    def update(
        self, *, time: float, batches: int, samples: int, lengths: int | None = None, flops: int | None = None
    ) -> None:
        """Record one device's progress. On a GPU, wait for its work before reading the clock.

        Args:
            time: Seconds so far.
            batches: Batches so far.
            samples: Samples so far.
            lengths: Items so far, such as tokens. Pass it in every update or in none.
            flops: Operations since the last update, as `measure_flops` counts them.

        Raises:
            ValueError: If a total has not grown, or there are fewer samples than batches, or fewer items than samples.
            RuntimeError: If only some updates have `lengths`.
        """
        update = _Update(time, batches, samples, lengths, flops)
        if samples < batches or (lengths is not None and lengths < samples):
            raise ValueError(
                f"Expected batches <= samples <= lengths, but they are {batches}, {samples} and {lengths}."
            )
        if self._updates:
            last = self._updates[-1]
            if (lengths is None) != (last.lengths is None):
                raise RuntimeError("Pass lengths in every update or in none.")
            for name in ("time", "batches", "samples", "lengths"):
                before, now = getattr(last, name), getattr(update, name)
                if now is not None and now <= before:
                    raise ValueError(f"{name} is a running total and must increase, but went from {before} to {now}.")
        self._updates.append(update)

    def compute(self) -> dict[str, float]:
        """The last totals, and once the window is full the rates.

        The totals are `time`, `batches`, `samples` and `lengths`. The rates are `device/batches_per_sec`, and likewise
        `samples`, `items` and `flops`, the same without `device/` for all devices, and `device/mfu`.

        Raises:
            RuntimeError: If there has been no update.
        """
        if not self._updates:
            raise RuntimeError("Call `update` before `compute`.")
        first, *later = self._updates
        last = self._updates[-1]
        metrics = {"time": last.time, "batches": last.batches, "samples": last.samples}
        amounts = {"batches": last.batches - first.batches, "samples": last.samples - first.samples}
        if last.lengths is not None:
            metrics["lengths"], amounts["items"] = last.lengths, last.lengths - (first.lengths or 0)
        if len(self._updates) != self._updates.maxlen:
            return metrics
        if all(update.flops is not None for update in self._updates):
            amounts["flops"] = sum(update.flops or 0 for update in later)
        rates = {name: amount / (last.time - first.time) for name, amount in amounts.items()}
        for name, rate in rates.items():
            metrics[f"device{self.separator}{name}_per_sec"] = rate
            if self.world_size > 1:
                metrics[f"{name}_per_sec"] = rate * self.world_size
        if "flops" in rates and self.available_flops:
            metrics[f"device{self.separator}mfu"] = rates["flops"] / self.available_flops
        return metrics

    def reset(self) -> None:
        """Forget all updates, so that the totals may start again."""
        self._updates.clear()


class ThroughputMonitor(Throughput):
    """A `Throughput` that logs to a `Fabric`'s loggers. On other ranks than 0 it does nothing, and gives empty dicts.

    Args:
        fabric: A launched `Fabric`, which gives the world size, and the device and precision for `device/mfu`.
        **kwargs: For `Throughput`. For a GPU whose peak is not known, pass `available_flops`.

    Raises:
        RuntimeError: If `fabric` has several ranks and has not been launched.

    Example:
        ```python
        monitor = ThroughputMonitor(fabric, window_size=50)
        monitor.update(time=time.perf_counter() - start, batches=step, samples=step * batch_size, flops=flops)
        monitor.compute_and_log(step)
        ```
    """

    def __init__(self, fabric: Fabric, **kwargs: Any) -> None:
        fabric.strategy.context.collective()
        if "available_flops" not in kwargs:
            kwargs["available_flops"] = _peak_flops(fabric)
        super().__init__(**{"world_size": fabric.world_size, **kwargs})
        self._fabric = fabric
        self.step = -1

    def update(
        self, *, time: float, batches: int, samples: int, lengths: int | None = None, flops: int | None = None
    ) -> None:
        if self._fabric.is_global_zero:
            super().update(time=time, batches=batches, samples=samples, lengths=lengths, flops=flops)

    def compute(self) -> dict[str, float]:
        return super().compute() if self._fabric.is_global_zero else {}

    def compute_and_log(self, step: int | None = None) -> dict[str, float]:
        """Log the result of `compute`, and return it.

        Args:
            step: By default, one more than in the last call.
        """
        self.step = self.step + 1 if step is None else step
        if metrics := self.compute():
            self._fabric.log_dict(metrics, self.step)
        return metrics


def _peak_flops(fabric: Fabric) -> float | None:
    if fabric.device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(fabric.device)
    words = set(name.lower().replace("-", " ").split())
    peak = next((peak for needed, peak in _PEAKS.items() if words.issuperset(needed)), None)
    dtype = str(fabric.strategy.precision.dtype or torch.float32).removeprefix("torch.")
    if dtype == "float32" and peak is not None and peak.tfloat32 and torch.get_float32_matmul_precision() != "highest":
        dtype = "tfloat32"
    teraflops: float | None = getattr(peak, dtype, None)
    if teraflops is None:
        warn_once_for_job(
            fabric.global_rank,
            f"The peak speed of the {name} in {dtype} is not known, so there is no `device/mfu`. Pass available_flops.",
        )
    return teraflops and teraflops * 1e12


def measure_flops(
    model: nn.Module, forward_fn: Callable[[], Tensor], loss_fn: Callable[[Tensor], Tensor] | None = None
) -> int:
    """Count the floating-point operations of one pass. A model on the meta device takes no time or memory for it.

    Args:
        model: The module that `forward_fn` runs.
        forward_fn: Runs the forward pass and returns its result.
        loss_fn: Makes a loss of that result. With it, the backward pass is run and counted too.

    Example:
        ```python
        with torch.device("meta"):
            model, x = Transformer(config), torch.zeros(8, 1024, dtype=torch.long)
        flops = measure_flops(model, lambda: model(x), lambda logits: logits.sum())
        ```
    """
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        result = forward_fn()
        if loss_fn is not None:
            loss_fn(result).backward()
    return int(counter.get_total_flops())
