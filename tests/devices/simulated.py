"""An accelerator called "sim", written in Python. Its tensors hold real numbers, and it counts waits for the device.

torch loads it as it loads any out-of-tree backend, through an entry point that `test_simulated.py` provides. It cannot
be unloaded, so it needs a process of its own. It has no streams, and so cannot run FSDP or show races.
"""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
# The operations so far whose result the host would have had to wait for.
waits = []
_READ_ON_HOST = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default)
_registrations = []


class OnDevice(torch.Tensor):
    """Wraps the CPU tensor `values`, and says that it is on the device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        # The wrapper would not know of a lazy conjugation.
        values = values.resolve_conj().resolve_neg()
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device="sim:0"
        )
        wrapper.values_ = values
        return wrapper

    def __repr__(self):
        return f"OnDevice({self.values_})"

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        goes_to_host = kwargs.get("device") == torch.device("cpu")
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        if goes_to_host or func in _READ_ON_HOST or (func is aten.copy_.default and args[0].is_cpu):
            waits.append(str(func))
        wrappers = {}

        def unwrap(value):
            if isinstance(value, OnDevice):
                wrappers[id(value.values_)] = value
                return value.values_
            if isinstance(value, torch.Tensor):
                # As on a GPU, only copies and scalars may mix devices.
                assert value.dim() == 0 or func in (aten.copy_.default, aten.index.Tensor), f"{func} got a CPU tensor"
                wrappers[id(value)] = value
            return value

        def wrap(value):
            if goes_to_host or not isinstance(value, torch.Tensor):
                return value
            return wrappers[id(value)] if func._schema.is_mutable and id(value) in wrappers else OnDevice(value)

        return tree_map(wrap, func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs)))


class DeviceModule:
    """`torch.sim`. Every rank has the same one device."""

    def __init__(self):
        self.generator = torch.Generator()

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)


def install():
    _setup_privateuseone_for_python_backend("sim", DeviceModule())
    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _registrations.extend([library, fallbacks])

    def empty(size, dtype=None, memory_format=None, **_):
        return OnDevice(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu"))

    def empty_strided(size, stride, dtype=None, **_):
        return OnDevice(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))

    def arange(start, end, step=1, dtype=None, **_):
        return OnDevice(torch.arange(start, end, step, dtype=dtype, device="cpu"))

    def copy_from(source, target, non_blocking=False):
        target.values_.copy_(source)
        return target

    def linear_under_autocast(*args):
        dtype = torch.get_autocast_dtype("sim")
        with torch.autocast("sim", enabled=False):
            return aten.linear(*(None if tensor is None else tensor.to(dtype) for tensor in args))

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    library.impl("linear", linear_under_autocast, "AutocastPrivateUse1")
    library.impl("empty.memory_format", empty, "PrivateUse1")
    library.impl("empty_strided", empty_strided, "PrivateUse1")
    library.impl("arange.start_step", arange, "PrivateUse1")
    library.impl("_copy_from", copy_from, "PrivateUse1")
    # gloo stands in for NCCL. The dispatch above hands it the CPU tensors, so it must be the group's CPU backend too.
    dist.Backend.register_backend("simccl", dist.ProcessGroupGloo, devices=["sim", "cpu"])
