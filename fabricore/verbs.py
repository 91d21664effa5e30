"""The part of `Fabric` that a training loop calls."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fabricore._utils import torch_compat
from fabricore._utils.tree import Stateful, move_to
from fabricore.checkpoint.state import Filter
from fabricore.checkpoint.storage import StrPath
from fabricore.data.loader import FabricDataLoader
from fabricore.reporting import Reporting
from fabricore.training.module import FabricModule, LocalCopy
from fabricore.training.optimizer import FabricOptimizer, follow_parameters
from fabricore.training.results import is_wrapped
from fabricore.training.seed import RandomState, seed_everything

T = TypeVar("T")


class TrainingVerbs(Reporting):
    seed_everything = staticmethod(seed_everything)
    is_wrapped = staticmethod(is_wrapped)

    @property
    def rng(self) -> RandomState:
        """Every rank's Python, NumPy and torch generators. Put it in the state to resume with the same numbers."""
        return RandomState(self._strategy)

    def setup(
        self,
        module: nn.Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
        _reapply_compile: bool = True,
    ) -> Any:
        """Set up a module and its optimizers.

        Returns the module alone, or a tuple of the module, the optimizers and, if one was given, the scheduler.
        `_reapply_compile` is Lightning's, and has no effect: a compiled module stays compiled.
        """
        _check_optimizers(optimizers)
        prepared = self.setup_module(module, move_to_device)
        ready = [self._setup_optimizer(optimizer) for optimizer in optimizers]
        self.call("on_after_setup", fabric=self, module=prepared)
        return (prepared, *ready, *([] if scheduler is None else [scheduler])) if ready else prepared

    def setup_module(self, module: nn.Module, move_to_device: bool = True, _reapply_compile: bool = True) -> Any:
        """Convert a module to the precision, move it to the device, and let the strategy wrap it."""
        self._strategy._joined_collective()
        if isinstance(module, LocalCopy):
            module = module.module
        if not isinstance(module, nn.Module):
            raise TypeError(f"setup needs a torch.nn.Module first, not {type(module).__name__}.")
        if isinstance(torch_compat.uncompiled(module), FabricModule):
            raise ValueError("This module is set up already. Set up each module only once.")
        return self._strategy._prepare_module(module, move_to_device)

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """Set up optimizers whose module is set up. Returns one, or a tuple for several."""
        self._strategy._joined_collective()
        if not optimizers:
            raise ValueError("setup_optimizers needs at least one optimizer.")
        _check_optimizers(optimizers)
        ready = tuple(self._setup_optimizer(optimizer) for optimizer in optimizers)
        return ready if len(ready) > 1 else ready[0]

    def _setup_optimizer(self, optimizer: Optimizer) -> FabricOptimizer:
        follow_parameters(optimizer)
        return FabricOptimizer(self._strategy.setup_optimizer(optimizer), self._step, self._strategy.precision)

    def _step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = self._strategy.optimizer_step(optimizer, *args, **kwargs)
        if self._callbacks:
            self.call("on_after_optimizer_step", strategy=self._strategy, optimizer=optimizer)
        return result

    def setup_dataloaders(
        self,
        *dataloaders: DataLoader[Any],
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
        shard_iterable: bool = False,
    ) -> Any:
        """Give each rank its share of each loader. Returns one, or a list for several.

        Args:
            use_distributed_sampler: Whether to divide map-style datasets among the ranks.
            move_to_device: Whether batches arrive on this rank's device.
            shard_iterable: Whether to divide iterable datasets, each of which every rank then reads in full.
        """
        if not dataloaders:
            raise ValueError("setup_dataloaders needs at least one DataLoader.")
        for loader in dataloaders:
            if isinstance(loader, FabricDataLoader):
                raise ValueError("This loader is set up already. Set up each loader only once.")
            if not isinstance(loader, DataLoader):
                raise TypeError(
                    f"setup_dataloaders needs torch DataLoaders, not {type(loader).__name__}. Wrap a dataset in one, "
                    "or move the batches of another iterable with `fabric.to_device`."
                )
        options = (use_distributed_sampler, move_to_device, shard_iterable)
        ready = [self._strategy._prepare_loader(loader, *options) for loader in dataloaders]
        return ready if len(ready) > 1 else ready[0]

    def backward(self, tensor: Tensor, *args: Any, model: nn.Module | None = None, **kwargs: Any) -> None:
        """In place of `tensor.backward(*args, **kwargs)`."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"backward needs the loss as a tensor, not {type(tensor).__name__}.")
        strategy = self._strategy
        runner = None if model is None else _runner_of(model, "backward")
        strategy.backward(strategy.precision.scale(tensor), runner, *args, **kwargs)

    def clip_gradients(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Clip the optimizer's gradients, each to `clip_val` or together to `max_norm`. The latter returns the norm."""
        limits = [limit for limit in (clip_val, max_norm) if limit is not None]
        if len(limits) != 1:
            raise ValueError("clip_gradients needs exactly one of `clip_val` (by value) and `max_norm` (by norm).")
        if not limits[0] >= 0:
            raise ValueError(f"Gradients cannot be clipped to {limits[0]}. Pass a limit that is not negative.")
        if type(optimizer) is FabricOptimizer:  # type: ignore[comparison-overlap]
            optimizer = optimizer.optimizer
        if isinstance(torch_compat.uncompiled(module), FabricModule):
            module = _runner_of(module, "clip_gradients")
        precision = self._strategy.precision
        precision.unscale(optimizer, self._strategy.collective)
        # An overflow is how the scale finds its size, and that step is skipped.
        strict = error_if_nonfinite and not precision.scales_gradients
        return self._strategy.clip_gradients(module, optimizer, clip_val, max_norm, norm_type, strict)

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        """A block, around forward and backward, in which gradients add up on each rank without being exchanged."""
        return self._strategy.no_backward_sync(_runner_of(module, "no_backward_sync"), enabled)

    def autocast(self) -> AbstractContextManager[Any]:
        """A block that computes in the chosen precision, as the forward pass of a set-up module does."""
        return self._strategy.precision.forward_context()

    def to_device(self, obj: T) -> T:
        """Move a module, or the tensors in any nesting, to this rank's device."""
        moved: T = move_to(obj, self._strategy.root_device)
        return moved

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        """A block in which modules are made on this rank's device, in the chosen precision.

        `empty_init` skips random initialization, for weights that will be loaded. With a sharding strategy it
        allocates nothing instead, and `setup` initializes one layer at a time.
        """
        self._strategy._joined_collective()
        return self._strategy._init_context(True, bool(empty_init))

    def init_tensor(self) -> AbstractContextManager[None]:
        """A block in which tensors are made on this rank's device, in the chosen precision."""
        return self._strategy._init_context(False)

    def gather_for_metrics(self, data: Any, loader: Any = None) -> Any:
        """This step's rows from all ranks, in the loader's order and without the sampler's padding.

        Dicts and tuples are structure. Lists, and dimension 0 of tensors and arrays, hold one row for each sample.
        `loader` defaults to the innermost one that is being iterated.
        """
        return self._strategy.gather_for_metrics(data, loader)

    def lockstep(self, iterable: Iterable[T]) -> Iterator[T]:
        """Yield from `iterable`, and stop on every rank when the first one runs out."""
        return self._strategy.lockstep(iterable)

    def rank_zero_first(self, local: bool = False) -> AbstractContextManager[None]:
        """A block that rank 0, or with `local` the first rank of each node, finishes before the others start it.

        It may take any time. If it raises on one rank, the others get a `RemoteError`.
        """
        return self._strategy.rank_zero_first(local)

    def save(self, path: StrPath, state: Mapping[str, Any], filter: Filter | None = None) -> None:
        """Write a checkpoint, atomically. Every rank calls this.

        Objects with a `state_dict` are stored as that. `filter` maps keys of `state` to functions of an entry's name
        and value, which say whether to keep it.
        """
        self._strategy.save_checkpoint(path, state, filter)

    def load(
        self,
        path: StrPath,
        state: dict[str, Any] | None = None,
        strict: bool = True,
        *,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Restore `state` in place, and return the checkpoint's other entries. Every rank calls this.

        With `strict`, keys that the checkpoint lacks are an error. Pickled code runs only with `weights_only=False`.
        """
        if isinstance(state, Stateful):
            raise TypeError('load needs a dict such as {"model": model}. For a file of bare weights use `load_raw`.')
        rest: dict[str, Any] = self._strategy.load_checkpoint(path, state, strict, weights_only is not False)
        return rest

    def load_raw(
        self, path: StrPath, obj: nn.Module | Optimizer, strict: bool = True, *, weights_only: bool | None = None
    ) -> None:
        """Load a file that holds nothing but the `state_dict` of one module or optimizer."""
        if not isinstance(obj, Stateful):
            raise TypeError(
                f"load_raw needs a module or an optimizer, not {type(obj).__name__}. For a dict use `load`."
            )
        self._strategy.load_checkpoint(path, obj, strict, weights_only is not False)


def _check_optimizers(optimizers: tuple[Any, ...]) -> None:
    for optimizer in optimizers:
        if isinstance(optimizer, FabricOptimizer):
            raise ValueError("This optimizer is set up already. Set up each optimizer only once.")
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(
                f"Expected an optimizer, not {type(optimizer).__name__}. Give each module its own `setup`, loaders "
                "go to `setup_dataloaders`, and a scheduler is passed as `scheduler=`."
            )


def _runner_of(module: nn.Module, verb: str) -> nn.Module:
    """What the strategy's `setup_module` returned."""
    prepared = torch_compat.uncompiled(module)
    if not isinstance(prepared, FabricModule):
        raise TypeError(f"{verb} needs the module that `fabric.setup` returned, not a plain {type(module).__name__}.")
    runner: nn.Module = torch_compat.uncompiled(prepared._runner)
    return runner
