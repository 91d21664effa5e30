"""The caller's random state, the settings of torch and matplotlib, and the warning filters."""

import contextlib
import functools
import importlib
import operator
import sys
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from fabricore._utils import torch_compat
from fabricore._utils.rng import RngState
from fabricore._utils.text import name_error
from fabricore.errors import UnpicklableArgumentError
from fabricore.launch.imports import ImportWatcher
from fabricore.launch.installed import contents_of
from fabricore.serialization.classes import find_in
from fabricore.serialization.pickler import Packer, from_bytes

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


def _pickled(value: object) -> bytes:
    """Options may hold the script's own functions and classes."""
    return Packer(defining=True).pack(value).to_bytes()


def _plot_settings() -> list[tuple[str, str, Any]]:
    """matplotlib's, as an option. Each process chooses its own backend, and reading that one would make the choice."""
    settings = contents_of(sys.modules.get("matplotlib")).get("rcParams", {})
    chosen = {name: settings[name] for name in settings if name not in ("backend", "interactive")}
    return [("matplotlib", "rcParams", chosen)] if chosen else []


def _pickled_options() -> list[tuple[str, str, bytes]]:
    options = []
    for module, name, value in (*torch_compat.changed_options(), *_plot_settings()):
        try:
            options.append((module, name, _pickled(value)))
        except Exception as error:
            raise UnpicklableArgumentError(
                f"{module}.{name} cannot be pickled, so it cannot reach the ranks ({name_error(error)}). Set it inside "
                "the launched function."
            ) from error
    return options


def _set_option(module: str, name: str, pickled: bytes) -> None:
    owner, value = importlib.import_module(module), from_bytes(pickled)
    if module == "matplotlib":
        # Its other modules hold this very dict, which warns when a deprecated entry is set.
        owner.rcParams.update({key: each for key, each in value.items() if each != owner.rcParams.get(key)})
    else:
        setattr(owner, name, value)


@dataclass(frozen=True)
class TorchState:
    """It is applied after the user's modules are imported, so that nothing those do at import undoes it."""

    # This has the generator of every GPU if the caller has initialised CUDA, and otherwise of none.
    # It is packed, because plain pickle would take its tensors through `torch.save` and `torch.load`.
    rng: bytes
    # The caller's current GPU, if it has initialised CUDA.
    current_gpu: torch.device | None
    # Otherwise, the seed that its GPUs would have started with.
    cuda_seed: int
    torch_settings: dict[str, Any]
    warning_filters: list[tuple[Any, ...]]
    # The module, name and value of each of the compiler's options that is not at its default, and `rcParams`.
    options: list[tuple[str, str, bytes]]
    safe_globals: list[bytes]
    torch_logs: torch_compat.LogSettings

    @classmethod
    def capture(cls, is_for_fork: bool = False) -> "TorchState":
        """Read this process's state, without initialising CUDA. For a fork, nothing has to be pickled."""
        gpus, current_gpu = [], None
        if torch.cuda.is_initialized():
            gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
            current_gpu = gpus[torch.cuda.current_device()]
        pending_seed = torch_compat.pending_cuda_seed()
        safe_globals = []
        # An entry may be a pair of an object and its name. torch adds its own when their modules are imported.
        for entry in () if is_for_fork else torch.serialization.get_safe_globals():
            if not str(getattr(entry, "__module__", "")).startswith("torch."):
                # If one is missing, `torch.load` names it.
                with contextlib.suppress(Exception):
                    safe_globals.append(_pickled(entry))
        return cls(
            _pickled(RngState.capture(gpus)),
            current_gpu,
            torch.initial_seed() if pending_seed is None else pending_seed,
            {name: _read_setting(name) for name in _TORCH_SETTINGS},
            # Categories go by name, since unpickling one would import its whole package.
            [
                (action, text, (kind.__module__, kind.__qualname__), *rest)
                for action, text, kind, *rest in warnings.filters
                if isinstance(kind, type)
            ],
            [] if is_for_fork else _pickled_options(),
            safe_globals,
            torch_compat.log_settings(),
        )

    def apply(self, device: torch.device, watcher: ImportWatcher) -> None:
        """Take the state over, in the rank that computes on `device`."""
        if self.torch_logs != torch_compat.log_settings():
            torch_compat.set_log_settings(self.torch_logs)
        for module, name, pickled in self.options:
            # Importing the module can take seconds, so that is left to the function.
            watcher.after_import(module, functools.partial(_set_option, module, name, pickled))
        for pickled in self.safe_globals:
            with contextlib.suppress(Exception):
                torch.serialization.add_safe_globals([from_bytes(pickled)])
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
        rng: RngState = from_bytes(self.rng)
        if self.current_gpu is None:
            rng.restore()
            if torch.backends.cuda.is_built():
                torch.cuda.manual_seed_all(self.cuda_seed)
            return
        # CUDA_VISIBLE_DEVICES may have changed since the caller initialised CUDA, and leave this rank fewer GPUs.
        visible = torch.cuda.device_count()
        states = {gpu: state for gpu, state in rng.devices.items() if gpu.index < visible}
        if device.type == "cuda":
            # Every rank goes on from the caller's draws on "cuda", so that all get the same numbers, as on the CPU.
            states[device] = rng.devices[self.current_gpu]
        # A module of the user's may have seeded when it was imported.
        torch_compat.drop_pending_cuda_seeds()
        replace(rng, devices=states).restore()
