"""What a rank takes over from the caller, as the caller is at the moment of the launch.

A fork of the fork server has the state of that server, which may have started long ago. So the caller captures its
own state in two parts: `ProcessEnv` is applied before the user's modules are imported, and `GlobalState` after.
"""

import contextlib
import functools
import importlib
import linecache
import operator
import os
import sys
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from fabricore._utils import torch_compat
from fabricore._utils.env import read_variable
from fabricore._utils.rng import RngState
from fabricore.control.peers import usable_cores
from fabricore.launch.forkserver import usage
from fabricore.serialization.classes import find_in

# Attributes of `torch.backends`. A general flag comes before the specific ones, because setting it overwrites them.
_BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "opt_einsum.enabled",
    "opt_einsum.strategy",
    "quantized.engine",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
)


def _set_flag(path: str, value: Any) -> None:
    owner, _, name = f"backends.{path}".rpartition(".")
    setattr(operator.attrgetter(owner)(torch), name, value)


# The getter and the setter of each of torch's global settings, in the order in which they must be set.
_TORCH_SETTINGS: dict[str, tuple[Any, Any]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    # "cuda" stays without an index, and so means the current device, which each rank sets to its own.
    "device": (torch_compat.default_device, torch.set_default_device),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "deterministic": (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
    ),
    "anomaly": (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda mode: torch.set_anomaly_enabled(*mode),
    ),
    "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
    "warn_always": (torch.is_warn_always_enabled, torch.set_warn_always),
    "printing": (torch_compat.print_options, lambda options: torch.set_printoptions(**options)),
    "sharing": (torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy),
    # torch has no getter, but the processor then flushes Python's own arithmetic too.
    "denormals": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "stance": (torch_compat.compiler_stance, lambda stance: torch.compiler.set_stance(stance)),
    "validation": (torch_compat.validates_distributions, torch.distributions.Distribution.set_default_validate_args),
    "hub": (torch.hub.get_dir, torch.hub.set_dir),
    "attention": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    "fill": (
        lambda: torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        functools.partial(setattr, torch.utils.deterministic, "fill_uninitialized_memory"),
    ),
    **{
        name: (getattr(torch.__future__, f"get_{name}"), getattr(torch.__future__, f"set_{name}"))
        for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion")
    },
    **{
        kernel: (getattr(torch.backends.cuda, f"{kernel}_enabled"), getattr(torch.backends.cuda, f"enable_{kernel}"))
        for kernel in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
    },
    **{
        path: (functools.partial(operator.attrgetter(path), torch.backends), functools.partial(_set_flag, path))
        for path in _BACKEND_FLAGS
    },
}


def _read_setting(name: str) -> Any:
    """The value of one of `_TORCH_SETTINGS`, or `None` if this torch does not tell it."""
    try:
        return _TORCH_SETTINGS[name][0]()
    except (AttributeError, RuntimeError):
        # Older versions lack some, and newer ones refuse the old precision flags once the new ones are used.
        return None


def torch_settings() -> dict[str, Any]:
    return {name: _read_setting(name) for name in _TORCH_SETTINGS}


def working_directory() -> str | None:
    """The working directory, or `None` if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


@dataclass(frozen=True)
class ProcessEnv:
    """The settings of the process and the interpreter that must be in place before the user's code is imported."""

    environment: dict[str, str]
    directory: str | None
    path: list[str]
    argv: list[str]
    umask: int | None
    affinity: set[int] | None
    recursion_limit: int
    dont_write_bytecode: bool
    # The source of notebook cells, for tracebacks and `inspect`.
    cells: dict[str, Any]

    @classmethod
    def capture(cls) -> "ProcessEnv":
        return cls(
            dict(os.environ),
            working_directory(),
            [entry for entry in sys.path if isinstance(entry, str)],
            [str(argument) for argument in sys.argv],
            _umask(),
            os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
            sys.getrecursionlimit(),
            sys.dont_write_bytecode,
            notebook_cells(),
        )

    def apply(self) -> None:
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in self.environment.items() if os.environ.get(name) != value})
        if self.directory is not None:
            os.chdir(self.directory)
        if self.umask is not None:
            os.umask(self.umask)
        if self.affinity is not None:
            os.sched_setaffinity(0, self.affinity)
        sys.path[:], sys.argv = self.path, self.argv
        sys.setrecursionlimit(self.recursion_limit)
        sys.dont_write_bytecode = self.dont_write_bytecode
        linecache.cache.update(self.cells)
        # Files and folders may have appeared since the fork server last searched for a module.
        sys.path_importer_cache.clear()
        importlib.invalidate_caches()


def notebook_cells() -> dict[str, Any]:
    """The entries of `linecache` that hold the cells which have been run."""
    return {
        name: entry for name, entry in dict(linecache.cache).items() if len(entry) == 4 and _is_cell(name, entry[1])
    }


def _is_cell(name: str, modified: float | None) -> bool:
    """Whether an entry of `linecache` is a notebook cell, which has no file and so no time of modification."""
    return modified is None and ("ipython-input" in name or "ipykernel" in name)


def _umask() -> int | None:
    """Read the umask from /proc. `os.umask` can only read it by changing it, which other threads would see."""
    with contextlib.suppress(OSError), open("/proc/self/status") as status:
        return next((int(line.split()[1], 8) for line in status if line.startswith("Umask:")), None)
    return None


@dataclass(frozen=True)
class GlobalState:
    """Random state, torch's settings and warning filters.

    These are applied after the user's modules are imported, so that nothing those do at import undoes them.
    """

    # This has the generator of every GPU if the caller has initialised CUDA, and otherwise of none.
    rng: RngState
    # The caller's current GPU, if it has initialised CUDA.
    current_gpu: torch.device | None
    # Otherwise, the seed that its GPUs would have started with.
    cuda_seed: int
    torch_settings: dict[str, Any]
    warning_filters: list[tuple[Any, ...]]

    @classmethod
    def capture(cls) -> "GlobalState":
        """Read this process's state, without initialising CUDA."""
        gpus, current_gpu = [], None
        if torch.cuda.is_initialized():
            gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
            current_gpu = gpus[torch.cuda.current_device()]
        pending_seed = torch_compat.pending_cuda_seed()
        return cls(
            RngState.capture(gpus),
            current_gpu,
            torch.initial_seed() if pending_seed is None else pending_seed,
            torch_settings(),
            # Categories go by name, since unpickling one would import its whole package.
            [
                (action, text, (kind.__module__, kind.__qualname__), *rest)
                for action, text, kind, *rest in warnings.filters
                if isinstance(kind, type)
            ],
        )

    def apply(self, device: torch.device) -> None:
        """Take the state over, in the rank that computes on `device`."""
        self._restore_rng(device)
        for name, value in self.torch_settings.items():
            if value is not None and value != _read_setting(name):
                _TORCH_SETTINGS[name][1](value)
        # A filter is dropped if the rank has not imported its category.
        filters = [(action, text, find_in(*kind), *rest) for action, text, kind, *rest in self.warning_filters]
        warnings.resetwarnings()
        warnings.filters.extend(entry for entry in filters if entry[2] is not None)  # type: ignore[attr-defined]

    def _restore_rng(self, device: torch.device) -> None:
        """torch defers these calls until CUDA is initialised, and setting a generator makes no context on its GPU."""
        if self.current_gpu is None:
            self.rng.restore()
            if torch.backends.cuda.is_built():
                torch.cuda.manual_seed_all(self.cuda_seed)
            return
        # CUDA_VISIBLE_DEVICES may have changed since the caller initialised CUDA, and leave this rank fewer GPUs.
        visible = torch.cuda.device_count()
        states = {gpu: state for gpu, state in self.rng.devices.items() if gpu.index < visible}
        if device.type == "cuda":
            # Every rank goes on from the caller's draws on "cuda", so that all get the same numbers, as on the CPU.
            states[device] = self.rng.devices[self.current_gpu]
        # A module of the user's may have seeded when it was imported.
        torch_compat.drop_pending_cuda_seeds()
        replace(self.rng, devices=states).restore()


def threads_per_rank(ranks: int) -> int:
    """An equal share of the usable cores, unless the user has set OMP_NUM_THREADS."""
    chosen = (read_variable("OMP_NUM_THREADS") or "").partition(",")[0]
    return int(chosen) if chosen.isdigit() and int(chosen) else max(1, usable_cores() // ranks)


@functools.cache
def blas_libraries() -> Any:
    """The loaded BLAS libraries. Finding them is slow, so the fork server does it once for all its forks."""
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _openmp_libraries() -> Any:
    return ThreadpoolController().select(user_api="openmp")


def find_thread_pools_again() -> None:
    """Call this after imports that may have loaded libraries with thread pools of their own."""
    for find in (blas_libraries, _openmp_libraries):
        find.cache_clear()
        find()


def use_threads(count: int) -> None:
    """Limit torch and NumPy to `count` threads, so that the ranks of a node do not compete for its cores."""
    torch.set_num_threads(count)
    if usage.preloaded:
        # scikit-learn, for one, brings its own OpenMP, which read OMP_NUM_THREADS before this rank had it.
        _openmp_libraries().limit(limits=count)
    # NumPy's BLAS sized its pool when it was imported, for the whole machine.
    if not any(read_variable(name) for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")):
        blas_libraries().limit(limits=count)
