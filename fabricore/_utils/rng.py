"""The one capture of random state, and seeds that are derived from other seeds."""

import contextlib
import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabricore._utils.tree import map_leaves

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


@dataclass(frozen=True)
class RngState:
    """The global generators of Python, NumPy and torch at one moment, each in its library's own form."""

    python: Any
    numpy: Any
    cpu: Tensor
    # The generators of those accelerator devices that were asked for.
    devices: Mapping[torch.device, Tensor]

    @classmethod
    def capture(cls, devices: Iterable[torch.device] = ()) -> "RngState":
        """CPU devices among `devices` add nothing. Asking for any other initialises its accelerator."""
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state(), cls.of_devices(devices))

    @staticmethod
    def of_devices(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
        return {each: torch.get_device_module(each).get_rng_state(each) for each in devices if each.type != "cpu"}

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        for device, state in self.devices.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def to_dict(self) -> dict[str, Any]:
        """As checkpoints hold it: tensors and primitives, with at most one device, under the name of its type."""
        state = {"python": _python_to_plain(self.python), "numpy": _numpy_to_plain(self.numpy), "torch": self.cpu}
        return state | {device.type: tensor for device, tensor in self.devices.items()}

    @classmethod
    def from_dict(cls, state: Mapping[str, Any], device: torch.device | None = None) -> "RngState":
        """Undo `to_dict`. The state of an accelerator is for `device`, and is dropped if that is of another type."""
        devices = {device: state[device.type].cpu()} if device is not None and device.type in state else {}
        return cls(
            _python_from_plain(state["python"]), _numpy_from_plain(state["numpy"]), state["torch"].cpu(), devices
        )


@contextlib.contextmanager
def fork_rng(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Like `torch.random.fork_rng`, for Python and NumPy too: what the block draws or seeds leaves no trace."""
    state = RngState.capture(devices)
    try:
        yield
    finally:
        state.restore()


def generator_state(generator: Any) -> Any:
    """The state of one of `GENERATOR_TYPES`, as tensors and primitives, which `weights_only=True` can load."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return _python_to_plain(generator.getstate())
    if isinstance(generator, np.random.Generator):
        return _numpy_to_plain(generator.bit_generator.state)
    return _numpy_to_plain(generator.get_state(legacy=False))


def set_generator_state(generator: Any, state: Any) -> None:
    """Undo `generator_state`."""
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, random.Random):
        generator.setstate(_python_from_plain(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _numpy_from_plain(state)
    else:
        generator.set_state(_numpy_from_plain(state))


def _python_to_plain(state: Any) -> dict[str, Any]:
    version, words, gauss = state
    return {"version": version, "words": torch.tensor(words, device="cpu"), "gauss": gauss}


def _python_from_plain(state: Mapping[str, Any]) -> tuple[Any, ...]:
    return state["version"], tuple(state["words"].tolist()), state["gauss"]


def _numpy_to_plain(state: Any) -> Any:
    return map_leaves(state, np.ndarray, lambda array: torch.from_numpy(array.copy()))


def _numpy_from_plain(state: Any) -> Any:
    return map_leaves(state, Tensor, lambda tensor: tensor.cpu().numpy())


def derive_seed(*parts: object) -> int:
    """A seed of 63 bits that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_cpu(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU."""
    random.seed(seed)
    # All three are Mersenne Twisters, so NumPy gets another key than Python or it would draw the same numbers.
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
    torch.default_generator.manual_seed(seed)


def seed_device(device: torch.device, seed: int) -> None:
    """Seed torch's global generator of one device, and no other."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    elif device.type == "cuda":
        # `manual_seed` would seed the current GPU, which may be another.
        torch.cuda.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
    else:
        # Devices from outside torch need to have only the second.
        module = torch.get_device_module(device)
        (getattr(module, "manual_seed", None) or module.manual_seed_all)(seed)
