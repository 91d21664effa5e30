"""Keeping the ranks' copies of a module alike."""

import functools
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fabricore._utils import torch_compat
from fabricore._utils.text import spec_of
from fabricore._utils.tree import find_leaves
from fabricore.collectives import Collective
from fabricore.collectives.c10d.ddp_group import CheckedProcessGroup, SumMode
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import UNEVEN_DATA, Call
from fabricore.errors import FabricoreError, UsageError
from fabricore.training.drift import DriftCheck
from fabricore.training.dtensor import is_sharded

_MOST_NAMED = 8  # Parameters in an error. The first few show which layers are meant.


class Replicated(DistributedDataParallel):
    """torch's DDP, with its work between two steps moved to the end of the backward pass.

    torch regroups the buckets and broadcasts rank 0's buffers at the start of the next forward pass. If that is an
    evaluation on one rank, it waits for ever. Under `Join`, the ranks that have run out of data repeat torch's own
    sequence of collectives, so there nothing is moved.

    Attributes:
        expects_reduction: Whether the next backward pass through this module will average its gradients.
        has_local_gradients: Whether the gradients have changed since they were last averaged. The strategy sets it.
        drift: Compares the replicas, if the strategy has set it.
    """

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        if options.get("init_sync", True):
            self.require_forward_param_sync = False
        self.expects_reduction = False
        self.has_local_gradients = True
        self.drift: DriftCheck | None = None
        self._has_sync_norm = any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())
        self._has_comm_hook = getattr(self, "_has_comm_hook", False)
        self._may_regroup = hasattr(self, "reducer") and not self.find_unused_parameters
        # By the reducer's index.
        self._trained_names = [
            name for name, p in module.named_parameters() if p.requires_grad and name not in self.parameters_to_ignore
        ]
        # The training passes whose graphs may still read this module's buffers. They are counted, and not watched for
        # garbage collection, so that every rank comes to the same answer.
        self._open_passes: set[object] = set()
        # How many buckets this backward pass has started, or `None` outside one.
        self._buckets: int | None = None
        self._group = self.process_group if isinstance(self.process_group, CheckedProcessGroup) else None
        if self._group is not None:
            # The group outlives this module, and must not keep it alive.
            self._group.sum_mode = functools.partial(_sum_mode_of, weakref.ref(self))

    def abandon_pass(self) -> None:
        """Forget a forward or backward pass that was left half-way. Every rank calls this, wherever it has stopped."""
        if hasattr(self, "reducer"):
            torch_compat.renew_reducer(self)
            self._may_regroup = not self.find_unused_parameters
        if self._group is not None:
            self._group.forget_sums()
        if self.drift is not None:
            self.drift.restart()
        self.expects_reduction, self._buckets = False, None
        self.require_forward_param_sync = True

    @property
    def join_process_group(self) -> Any:
        """`Join` wants one group for all its members, and each model has a `CheckedProcessGroup` of its own."""
        return self.process_group if self._group is None else self._group.torch_group

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        # A hook may start more sums from the backend's own threads, in an order that differs between ranks.
        self._has_comm_hook = True
        super().register_comm_hook(state, hook)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch_compat.is_in_join(self):
            self.expects_reduction, self.has_local_gradients = True, False
            return super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        if self._has_sync_norm and self.module.training:
            # It talks over torch's own group, where nothing would notice a rank that has stopped.
            self.process_group.barrier()
        has_grad = torch.is_grad_enabled()
        is_training = has_grad and (self.module.training or any(layer.training for layer in self.module.modules()))
        if is_training:
            output = super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        else:
            is_due, self.require_forward_param_sync = self.require_forward_param_sync, False
            try:
                output = super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
            finally:
                self.require_forward_param_sync = is_due
        if has_grad:
            self._watch_backward(output, is_training)
        return output

    @torch_compat.no_compile
    def _pre_forward(self, *args: Any, **kwargs: Any) -> Any:
        """torch's advice for unused parameters names an argument of a class that the user has never seen."""
        try:
            return super()._pre_forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            if self.find_unused_parameters or "Expected to have finished reduction" not in str(error):
                raise
            listed = re.search(r"did not receive grad for rank \d+: ([\d ]+)", str(error))
            indices = set(map(int, listed[1].split())) if listed else set()
            names = [name for index, name in enumerate(self._trained_names) if index in indices]
            raise UsageError(
                f"The last backward pass gave no gradient to {', '.join(names[:_MOST_NAMED]) or 'some parameters'}"
                f"{' and others' * (len(names) > _MOST_NAMED)} on this rank, so DDP could not average the gradients. "
                'If the model has branches or unused layers, use strategy="ddp_find_unused_parameters_true", or '
                "DDPStrategy(find_unused_parameters=True)."
            ) from None

    @torch_compat.no_compile
    def _watch_backward(self, output: Any, is_training: bool) -> None:
        if not torch_compat.is_in_backward():
            # A backward pass that raised has not run its callbacks.
            self._buckets = None
            if self.drift is not None:
                self.drift.on_forward()
        if self.require_backward_grad_sync:
            self.expects_reduction, self.has_local_gradients = True, False
        token = object()
        if is_training and self.modules_buffers:
            self._open_passes.add(token)
        # The graph must not keep this module alive: a parameter's hook could then hold both in a cycle.
        hook = functools.partial(_on_output_gradient, weakref.ref(self), token)
        for tensor in find_leaves(output, Tensor):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(hook)

    def _begin_backward(self) -> None:
        """Called from the first hook of a backward pass, so that our callback is queued before the reducer's."""
        if self._buckets is None:
            self._buckets = 0
            torch_compat.after_backward(self._before_reducer_waits)

    def _sum_mode(self) -> SumMode:
        if self._has_comm_hook or torch_compat.is_in_join(self) or not torch_compat.is_in_backward():
            return SumMode.CHECKED
        self._begin_backward()
        assert self._buckets is not None
        self._buckets += 1
        if self._sums_after_regrouping:
            return SumMode.SKIPPED
        # The first bucket is checked at once. gloo ends the process if it is given different sizes, as it would be by
        # ranks that are in different models.
        return SumMode.FIRST if self._buckets == 1 else SumMode.DEFERRED

    @functools.cached_property
    def _has_sparse_gradients(self) -> bool:
        return any(
            isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse for layer in self.module.modules()
        )

    @property
    def _sums_after_regrouping(self) -> bool:
        """With three ranks or more, rounding depends on where a gradient lies in its bucket.

        The first step of a resumed run would then differ from that of an unbroken one. So the first backward pass only
        observes the order, and its gradients are summed afterwards, in the buckets that all later steps use.
        """
        is_affected = self._may_regroup and self.process_group.size() > 2
        return is_affected and not self.static_graph and not self._has_sparse_gradients

    def _before_reducer_waits(self) -> None:
        """The reducer waits for its buckets without a watchdog, so first check that every rank has started them all."""
        buckets, self._buckets = self._buckets, None
        if buckets and self._group is not None:
            self._group.wait_for_sums()
            is_deferred = self._group.sums_in_background(next(self.module.parameters()))
            if self.drift is not None and self.drift.count_step():
                self.drift.compare_sample(self._group.call_for("backward", f"{buckets} buckets"))
            elif is_deferred or self._sums_after_regrouping:
                self._group.check("backward", f"{buckets} buckets")
        # A pass without buckets is one under `no_sync`, or one of `torch.autograd.grad`, which a rank may make alone.
        # If the buckets do not come through our group, the next best sign is that the parameters' hooks have run.
        if buckets or (
            self.expects_reduction and (self._has_comm_hook or self._group is None) and self.module.training
        ):
            torch_compat.after_backward(functools.partial(self._after_reducer_waits, bool(buckets)))

    def _after_reducer_waits(self, has_seen_buckets: bool) -> None:
        if has_seen_buckets:
            self.expects_reduction = self.has_local_gradients = False
        if self._may_regroup:
            self._regroup(was_skipped=has_seen_buckets and self._sums_after_regrouping)
        if not self._open_passes:
            self.share_buffers()

    def _regroup(self, was_skipped: bool) -> None:
        try:
            was_rebuilt = torch_compat.rebuild_buckets(self)
        except FabricoreError:
            raise
        except RuntimeError:
            # Some parameter got no gradient. torch raises the same error in the next forward pass.
            return
        self._may_regroup = not was_rebuilt and self.static_graph
        if was_skipped:
            self._sum_gradients()

    @torch.no_grad()
    def _sum_gradients(self) -> None:
        """Do what the reducer does in later steps. It has already divided the gradients by the number of ranks."""
        for bucket in torch_compat.empty_buckets(self):
            flat, parameters = bucket.buffer(), bucket.parameters()
            chunks = flat.split([parameter.numel() for parameter in parameters])
            # As in the reducer, a gradient lies in its bucket with the strides of its parameter.
            views = [
                chunk.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
                for chunk, parameter in zip(chunks, parameters, strict=True)
            ]
            gradients: list[Any] = [parameter.grad for parameter in parameters]
            for view, gradient in zip(views, gradients, strict=True):
                view.copy_(gradient)
            self.process_group.allreduce([flat], dist.AllreduceOptions()).wait()
            for view, gradient in zip(views, gradients, strict=True):
                gradient.copy_(view)

    @property
    def buffers_are_due(self) -> bool:
        """Whether a training pass has changed the buffers since they were last broadcast."""
        return bool(self.modules_buffers and self.will_sync_module_buffers() and not torch_compat.is_in_join(self))  # type: ignore[no-untyped-call]

    def share_buffers(self) -> None:
        """Broadcast rank 0's buffers, in place. No backward pass that needs the old values may follow."""
        self._open_passes.clear()
        if self.buffers_are_due:
            torch_compat.broadcast_buffers(self)
            self.require_forward_param_sync = False


def _sum_mode_of(module: weakref.ref[Replicated]) -> SumMode:
    replicated = module()
    return SumMode.CHECKED if replicated is None else replicated._sum_mode()


def _on_output_gradient(module: weakref.ref[Replicated], token: object, _: Any) -> None:
    if (replicated := module()) is not None and not torch_compat.is_in_join(replicated):
        if not torch_compat.backward_keeps_graph():
            replicated._open_passes.discard(token)
        replicated._begin_backward()


def gradient_versions(module: nn.Module) -> list[tuple[int, int] | None]:
    """A value that changes whenever a gradient is set or added to. It reads no data, so it never waits for a device."""
    gradients = (parameter.grad for parameter in module.parameters())
    return [None if grad is None else (id(grad), torch_compat.version_of(grad)) for grad in gradients]


def share_statistics(norms: Iterable[nn.Module], collective: Collective) -> None:
    """Give every rank the running statistics of rank 0, in one collective."""
    buffers = [buffer.data for norm in norms for buffer in norm.buffers(recurse=False) if buffer.is_floating_point()]
    if buffers := [buffer for buffer in buffers if not is_sharded(buffer)]:
        flat = torch.cat([buffer.flatten() for buffer in buffers])
        call = Call("optimizer.step", spec_of(flat), order_hint=UNEVEN_DATA)
        resolve_communicator(collective).broadcast(call, flat, root=0)
        for buffer, values in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(values.view_as(buffer))
