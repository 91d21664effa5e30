"""Tensor ops on 2 CPU ranks, beside the libraries that people take them from."""

import os
import warnings
from unittest import mock

import torch
from torch.testing import assert_close

from fabricore import Fabric, ops
from harness import interleave, rows_against


def uneven_gather(fabric):
    from torchmetrics.utilities.distributed import gather_all_tensors

    pieces = [torch.full((rank + 3, 4), float(rank)) for rank in range(fabric.world_size)]
    mine, gathers = (
        pieces[fabric.global_rank],
        {"fabricore": ops.gather_all_tensors, "torchmetrics": gather_all_tensors},
    )
    for gather in gathers.values():
        assert_close(gather(mine), pieces)
    samples = interleave({name: lambda gather=gather: gather(mine) for name, gather in gathers.items()})
    return rows_against("`gather_all_tensors`, small and uneven", samples, {"torchmetrics": 30})


def differentiable(fabric, name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from fvcore.nn import distributed as fvcore

    x = torch.full((256, 512), fabric.global_rank + 1.0, requires_grad=True)
    # fvcore adds into the gradient that it is given, so timed calls pass zeros.
    zeros = [torch.zeros_like(x) for _ in range(fabric.world_size)]

    def both_passes(library, grads):
        result = getattr(library, name)(x)
        outputs = result if isinstance(result, list) else [result]
        return outputs, torch.autograd.grad(outputs, x, grads[: len(outputs)])

    assert_close(
        *(both_passes(library, [grad + 1 + fabric.global_rank for grad in zeros]) for library in (ops, fvcore))
    )
    samples = interleave({"fabricore": lambda: both_passes(ops, zeros), "fvcore": lambda: both_passes(fvcore, zeros)})
    return rows_against(f"`{name}`, 512 KiB, forward and backward", samples, {"fvcore": 5})


def dict_of_scalars(fabric, label, target):
    import lightning.fabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    # It finds the ranks running, and takes the default group as it is.
    theirs = lightning.fabric.Fabric(
        accelerator="cpu", strategy="ddp", devices=fabric.world_size, plugins=[LightningEnvironment()]
    )
    theirs.launch()
    assert (theirs.global_rank, theirs.world_size) == (fabric.global_rank, fabric.world_size)

    def scalars(offset):
        return {f"metric {index}": torch.tensor(index + offset) for index in range(20)}

    for library in (fabric, theirs):
        assert_close(library.all_reduce(scalars(float(fabric.global_rank))), scalars((fabric.world_size - 1) / 2))
    data = scalars(0.5)
    samples = interleave({"fabricore": lambda: fabric.all_reduce(data), "Lightning": lambda: theirs.all_reduce(data)})
    return rows_against(f"{label}`all_reduce`, a dict of 20 scalars", samples, {"Lightning": target})


def on_shared_memory(fabric):
    assert fabric.strategy.collective.transport == "shm"
    return [
        *uneven_gather(fabric),
        *differentiable(fabric, "differentiable_all_gather"),
        *differentiable(fabric, "differentiable_all_reduce"),
        *dict_of_scalars(fabric, "", 100),
    ]


def on_torch_transport(fabric):
    assert fabric.strategy.collective.transport == "torch"
    return dict_of_scalars(fabric, "torch transport: ", 10)


def measure():
    rows = []
    for transport, work in (("shm", on_shared_memory), ("torch", on_torch_transport)):
        with mock.patch.dict(os.environ, FABRICORE_TRANSPORT=transport):
            rows += Fabric(accelerator="cpu", strategy="ddp", devices=2).launch(work)
    return rows
