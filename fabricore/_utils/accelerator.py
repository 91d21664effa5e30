"""The accelerator that this torch has, whichever it is. Asking here leaves the process fit to fork."""

import ctypes
import os

import torch
import torch.distributed as dist

from fabricore._utils.torch_compat import torch_is_at_least


def accelerator_type() -> str | None:
    """Such as `"cuda"`, `"xpu"` or the name of an out-of-tree backend. `None` unless it has a device."""
    # CUDA's count goes through NVML. Older versions of `current_accelerator` start the driver.
    if torch.cuda.device_count():
        return "cuda"
    device = torch.accelerator.current_accelerator() if torch_is_at_least("2.7") else None
    kind = "mps" if device is None else device.type
    return kind if device_count(kind) else None


def device_count(kind: str) -> int:
    if kind == "mps":
        return int(torch.backends.mps.is_available())
    return int(torch.get_device_module(kind).device_count())


def set_current_device(device: torch.device) -> None:
    """Does nothing for the CPU and the meta device."""
    if device.type not in ("cpu", "meta") and device_count(device.type) > 1:
        torch.accelerator.set_device_index(device)


# Set while a strategy has made this process a rank. On the CPU its groups get no NCCL, which would put all ranks on
# the host's GPU.
rank_device: torch.device | None = None


def default_backend(device: torch.device) -> str:
    """NCCL for CUDA, and likewise for other accelerators. gloo for those that have registered none."""
    return dist.Backend.default_device_backend_map.get(device.type, "gloo")


def cuda_driver_has_started() -> bool:
    """Whether anything in this process has started NVIDIA's driver, after which no fork can use a GPU.

    `torch.cuda.is_available()` does so, and so do other libraries, while `torch.cuda.is_initialized()` stays false.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    # Until `cuInit` has been called, this returns CUDA_ERROR_NOT_INITIALIZED and starts nothing. Success is 0.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
