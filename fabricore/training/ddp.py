"""The wrapper of a replicated module."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel

from fabricore._utils import torch_compat
from fabricore._utils.tree import find_leaves, map_leaves
from fabricore.collectives.c10d.ddp_group import CheckedProcessGroup
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.training.averaging.averager import Averager
from fabricore.training.averaging.buckets import BucketOptions
from fabricore.training.averaging.registry import Owner
from fabricore.training.module import plain_module
from fabricore.training.replica_group import ReplicaGroup

_JOIN = Call("DDP forward", "under Join", UNEVEN_DATA, UNEVEN_DATA)


class Replicated(torch_compat.DDPWithoutReducer):
    """torch's DDP in its arguments, its start from rank 0's weights, comm hooks, `Join` and `torch.compile`.

    Its reducer is left out, since the group's `Averager` does that work. So a forward pass never communicates, and one
    rank can evaluate alone.
    """

    def __init__(self, module: nn.Module, group: ReplicaGroup, **options: Any) -> None:
        # These only tune the reducer.
        is_static = options.pop("static_graph", False)
        for name in ("delay_all_reduce_named_params", "param_to_hook_all_reduce"):
            options.pop(name, None)
        super().__init__(module, **options)
        self.static_graph = is_static
        limits = options.get("bucket_cap_mb_list") or [options.get("bucket_cap_mb")]
        buckets = BucketOptions(is_static=self.find_unused_parameters, as_views=self.gradient_as_bucket_view)
        if limits != [None]:
            buckets.limits = [int(megabytes * 2**20) for megabytes in limits]
        self._owner: Owner = group.add_module(plain_module(module), buckets, self.parameters_to_ignore)
        self._owner.shares_buffers = torch_compat.shares_buffers(self) and bool(self.modules_buffers)
        self._averager: Averager | None = group.averager
        self._has_sync_norm = self.device_type != "cpu" and any(
            isinstance(m, nn.SyncBatchNorm) for m in module.modules()
        )

    @property
    def require_backward_grad_sync(self) -> bool:
        """torch's `no_sync` sets this, and other libraries do too."""
        return not self._owner.is_paused

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, is_required: bool) -> None:
        if "_owner" in vars(self):
            self._owner.is_paused = not is_required

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As in torch. The hook gets an object with the methods of a `GradBucket`."""
        if not callable(hook):
            raise TypeError(f"A comm hook must be a function of a state and a bucket, not {hook!r}.")
        self._owner.options.hook = hook, state

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_sync_norm or torch_compat.is_in_join(self):
            self._meet()
        if self.device_ids:
            args, kwargs = map_leaves((args, kwargs), Tensor, lambda tensor: tensor.to(self.device))
        output = self.run_module(*args, **kwargs)
        if self._owner.shares_buffers and torch.is_grad_enabled():
            self._watch_backward(output)
        return output

    @torch_compat.no_compile
    def _meet(self) -> None:
        if self._averager is None:
            return
        if torch_compat.is_in_join(self):
            self._averager.is_joined = True
            if (work := Join.notify_join_context(self)) is not None:
                work.wait()
            will_average = torch.is_grad_enabled() and not self._owner.is_paused
            self._averager.communicator.all_gather_inline(_JOIN, b"1" * will_average)
        elif self.module.training:
            # SyncBatchNorm talks over torch's own group, where nothing would notice a rank that has stopped.
            self.process_group.barrier()

    @torch_compat.no_compile
    def _watch_backward(self, output: Any) -> None:
        """The buffers must stay as they are until a backward pass has been through this output."""
        nodes = [tensor.grad_fn for tensor in find_leaves(output, Tensor) if tensor.grad_fn is not None]
        if nodes and any(layer.training for layer in self.module.modules()):
            self._owner.open_passes.add(token := object())
            for node in nodes:
                node.register_prehook(functools.partial(_close_pass, weakref.ref(self._owner), token))

    @property
    def join_process_group(self) -> Any:
        """`Join` wants one group for all its members, and each model has a `CheckedProcessGroup` of its own."""
        return cast(CheckedProcessGroup, self.process_group).torch_group

    def join_hook(self, **options: Any) -> JoinHook:
        if self._averager is None:
            return JoinHook()
        self._averager.divides_by_all = options.get("divide_by_initial_world_size", True)
        return _StandIn(self, self._averager)


class _StandIn(JoinHook):
    """What a rank does under `Join` once it has run out of data."""

    def __init__(self, module: DistributedDataParallel, averager: Averager) -> None:
        self._module, self._averager = module, averager

    def main_hook(self) -> None:
        self._averager.is_joined = True
        if any(self._averager.communicator.all_gather_inline(_JOIN, b"")):
            self._averager.stand_in()

    def post_hook(self, is_last_joiner: bool) -> None:
        torch_compat.copy_from_last_joiner(self._module, is_last_joiner)


@torch_compat.no_compile
def _close_pass(ref: weakref.ref[Owner], token: object, _: Any) -> None:
    if (owner := ref()) is not None and not torch_compat.backward_keeps_graph():
        owner.open_passes.discard(token)
