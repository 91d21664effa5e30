"""Lightning reads the arguments of its `Fabric`, and the strategy that it makes of them is then put on fabricore."""

import os
from typing import Any

from lightning.fabric import strategies
from lightning.fabric.accelerators import XLAAccelerator
from lightning.fabric.connector import _Connector
from lightning.fabric.plugins import BitsandbytesPrecision, environments

from fabricore._utils.stack import warn_at_users_line
from fabricore.compat.sharding import FSDPStrategy, ModelParallelStrategy
from fabricore.compat.strategies import DataParallelStrategy, DDPStrategy, OnFabricore, SingleDeviceStrategy, convert
from fabricore.errors import UsageError

_NO_TPUS = 'Use strategy="ddp" or "fsdp" on GPUs'
# Lightning's classes that cannot run here, each with what to use in its place.
UNSUPPORTED: dict[type, str] = {
    strategies.DeepSpeedStrategy: 'To shard a model, use strategy="fsdp"',
    strategies.XLAStrategy: _NO_TPUS,
    strategies.XLAFSDPStrategy: _NO_TPUS,
    strategies.SingleDeviceXLAStrategy: _NO_TPUS,
    XLAAccelerator: _NO_TPUS,
    BitsandbytesPrecision: 'Use precision="bf16-true"',
}
_COUNTERPARTS: dict[type, type] = {
    strategies.SingleDeviceStrategy: SingleDeviceStrategy,
    strategies.DataParallelStrategy: DataParallelStrategy,
    strategies.DDPStrategy: DDPStrategy,
    strategies.FSDPStrategy: FSDPStrategy,
    strategies.ModelParallelStrategy: ModelParallelStrategy,
}


def unsupported(cls: type) -> UsageError:
    """The error for one of the classes in `UNSUPPORTED`."""
    return UsageError(
        f"fabricore does not support {cls.__name__}. {UNSUPPORTED[cls]}, or run this program without fabricore.compat."
    )


def _check_supported(cls: type) -> None:
    for other in UNSUPPORTED:
        if issubclass(cls, other):
            raise unsupported(other)


class Connector(_Connector):
    """Each method is a step of the base class's `__init__`."""

    def _check_config_and_set_final_flags(self, strategy: Any, accelerator: Any, precision: Any, plugins: Any) -> None:
        super()._check_config_and_set_final_flags(strategy, accelerator, precision, plugins)
        flag = self._strategy_flag
        _check_supported(type(self._precision_instance))
        _check_supported(XLAAccelerator if self._accelerator_flag in ("tpu", "xla") else type(self._accelerator_flag))
        if isinstance(flag, str) and flag != "auto":
            _check_supported(strategies.STRATEGY_REGISTRY[flag]["strategy"])
        _check_supported(type(flag))

    def _choose_and_init_cluster_environment(self) -> environments.ClusterEnvironment:
        """As in Lightning, but without the test for MPI, which would start it. fabricore finds the ranks itself."""
        if isinstance(self._cluster_environment_flag, environments.ClusterEnvironment):
            return self._cluster_environment_flag
        kinds = (environments.TorchElasticEnvironment, environments.SLURMEnvironment)
        return next((kind() for kind in kinds if kind.detect()), None) or environments.LightningEnvironment()

    def _check_strategy_and_fallback(self) -> None:
        """Lightning refuses its own FSDP on a CPU, so this comes first for FSDP."""
        if self._strategy_flag in ("fsdp", "fsdp_cpu_offload"):
            self._strategy_flag = strategies.STRATEGY_REGISTRY.get(str(self._strategy_flag))
        if isinstance(self._strategy_flag, strategies.FSDPStrategy):
            convert(self._strategy_flag, FSDPStrategy)
        super()._check_strategy_and_fallback()

    def _lazy_init_strategy(self) -> None:
        super()._lazy_init_strategy()
        strategy = self.strategy
        for kind, counterpart in _COUNTERPARTS.items():
            if isinstance(strategy, kind):
                convert(strategy, counterpart)
        if not isinstance(strategy, OnFabricore):
            warn_at_users_line(
                f"{type(strategy).__name__} derives from none of the strategies that fabricore has, so it runs on "
                "Lightning as before."
            )
            return
        if isinstance(strategy, strategies.ParallelStrategy) and self._cluster_environment_flag is not None:
            _follow(self.cluster_environment)
        strategy._attach(self._num_nodes_flag)


def _follow(environment: environments.ClusterEnvironment) -> None:
    """Set the variables that tell fabricore's launcher what a cluster environment of the user's choice says."""
    is_own = not type(environment).__module__.startswith("lightning.")
    if not environment.creates_processes_externally:
        # This is how a script starts its own ranks inside a scheduler's job.
        os.environ["FABRICORE_CLUSTER"] = "none"
    elif is_own:
        place = {"RANK": environment.global_rank(), "WORLD_SIZE": environment.world_size()}
        os.environ.update({name: str(value) for name, value in place.items()}, LOCAL_RANK=str(environment.local_rank()))
    if is_own:
        os.environ.setdefault("MASTER_ADDR", environment.main_address)
        os.environ.setdefault("MASTER_PORT", str(environment.main_port))
        os.environ.setdefault("NODE_RANK", str(environment.node_rank()))
