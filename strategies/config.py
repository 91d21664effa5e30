"""The arguments of `Fabric` that concern a strategy, read and checked once."""

import operator
from collections.abc import Sequence

import torch

from fabricore._utils.accelerator import accelerator_type, device_count
from fabricore._utils.env import read_integer, read_variable
from fabricore._utils.timeouts import DEFAULT_TIMEOUT, Timeout, to_seconds
from fabricore.collectives.groups import is_inside_rank
from fabricore.collectives.world import World
from fabricore.launch.config import ClusterEnvironment, Settings

Devices = int | str | Sequence[int]

MOST_LOCAL_RANKS = 256
_ACCELERATORS = ("auto", "cpu", "cuda", "gpu", "mps")


def is_local_to_rank(outer: ClusterEnvironment | None, devices: Devices, num_nodes: int) -> bool:
    """Whether these arguments, in a rank of a larger world, ask for one device of the rank's own.

    A first `Fabric` under an outer launcher does not: its count is more likely a mistake. The ranks of fabricore's own
    launcher are different, because the caller has run the same line without a world.
    """
    if outer is None or outer.world_size == 1 or num_nodes != 1:
        return False
    wanted = _read_devices(devices)
    is_one = len(wanted) == 1 if isinstance(wanted, list) else wanted == 1
    return is_one and (outer.launcher == "fabricore" or is_inside_rank())


def resolve_settings(
    accelerator: str = "auto",
    devices: Devices = "auto",
    num_nodes: int = 1,
    timeout: Timeout = DEFAULT_TIMEOUT,
    max_restarts: int = 0,
    outer: ClusterEnvironment | None = None,
) -> Settings:
    num_nodes, max_restarts = _count("num_nodes", num_nodes, 1), _count("max_restarts", max_restarts, 0)
    wanted = _read_devices(devices)
    kind = _choose_accelerator(accelerator, wanted)
    if outer is not None:
        _check_against(outer, wanted, num_nodes)
        num_nodes = outer.num_nodes or (num_nodes if num_nodes > 1 else outer.count_nodes())
        wanted = wanted or outer.local_world_size
    node_rank = 0
    if outer is None and num_nodes > 1:
        node_rank = read_integer("NODE_RANK", read_variable("NODE_RANK") or 0, 0, num_nodes - 1)
    chosen = _choose_devices(kind, wanted, in_outer_world=outer is not None)
    world = World.current() if outer is None and wanted in (1, None) and is_inside_rank() else None
    if world is not None and world.device.type == kind:
        # The first device is that of local rank 0, which would otherwise get the work of every rank on its node.
        chosen = (world.device, *(device for device in chosen if device != world.device))[: len(chosen)]
    return Settings(chosen, wanted is not None, num_nodes, node_rank, to_seconds(timeout), max_restarts, outer)


def _count(name: str, value: int, lowest: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    return read_integer(name, operator.index(value), lowest)


def _read_devices(devices: Devices) -> int | list[int] | None:
    """A count, a list of indices, or `None` for all."""
    problem = f'devices must be "auto", a count, or a list of GPU indices such as [0, 2] or "0,2", not {devices!r}.'
    if isinstance(devices, str):
        text = devices.strip().strip("'\"").strip().lower()
        if text == "auto":
            return None
        try:
            is_list = "," in text or text.startswith("[")
            devices = [int(part) for part in text.strip("[]").split(",") if part.strip()] if is_list else int(text)
        except ValueError:
            raise ValueError(problem) from None
    if hasattr(devices, "__index__") and not isinstance(devices, bool):
        count = operator.index(devices)
        if count < 1 and count != -1:
            raise ValueError(f"devices must be at least 1, or -1 for all, not {count}.")
        return None if count == -1 else count
    if isinstance(devices, Sequence) and all(hasattr(index, "__index__") for index in devices):
        indices = [int(index) for index in devices]
        if not indices or min(indices) < 0 or len(set(indices)) != len(indices):
            raise ValueError(f"devices={indices} must list at least one GPU index, each once.")
        return indices
    raise TypeError(problem)


def _choose_accelerator(accelerator: str, wanted: int | list[int] | None) -> str:
    name = accelerator.strip().lower() if isinstance(accelerator, str) else accelerator
    if name in _ACCELERATORS and name not in ("auto", "gpu"):
        return name
    found = accelerator_type()
    if name not in (*_ACCELERATORS, found or "auto"):
        known = dict.fromkeys([*_ACCELERATORS, found or "auto"])
        raise ValueError(f"accelerator={accelerator!r} is not known. Use one of: {', '.join(known)}.")
    # MPS is one device, so several ranks can only be meant for the CPU.
    if found is not None and (found != "mps" or name == "gpu" or wanted in (None, 1, [0])):
        return found
    return "cpu" if name == "auto" else "cuda"


def _choose_devices(kind: str, wanted: int | list[int] | None, in_outer_world: bool) -> tuple[torch.device, ...]:
    if kind == "cpu":
        if isinstance(wanted, list):
            raise ValueError(
                f"devices={wanted} lists GPUs, but this runs on the CPU. Pass a count: devices={len(wanted)}."
            )
        if (wanted or 1) > MOST_LOCAL_RANKS and not in_outer_world:
            raise ValueError(f"devices={wanted} is more than the {MOST_LOCAL_RANKS} ranks that one host may run.")
        return (torch.device("cpu"),) * (wanted or 1)
    available = device_count(kind)
    if in_outer_world and available == 1 and not isinstance(wanted, list):
        # Schedulers can show each rank only its own GPU.
        return (torch.device(kind, 0),) * (wanted or 1)
    indices = wanted if isinstance(wanted, list) else list(range(wanted or max(available, 1)))
    if max(indices) >= available:
        raise ValueError(
            f"devices={wanted or 'auto'} needs {max(indices) + 1} {kind.upper()} GPU(s), but {available} can be used "
            'here. Ask for fewer, or pass accelerator="cpu".'
        )
    return tuple(torch.device(kind, index) for index in indices)


def check_device(device: torch.device, default: torch.device) -> torch.device:
    """A device that the user has named, with its index. `default` is the one that would have been chosen."""
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is None:
        device = default if default.type == device.type else torch.device(device.type, 0)
    available = device_count(device.type) if device.type == accelerator_type() else 0
    if device.index >= available:
        raise ValueError(f"There is no device {device}: {available} of its type can be used here. Name another.")
    return device


def _check_against(outer: ClusterEnvironment, wanted: int | list[int] | None, num_nodes: int) -> None:
    """`num_nodes=1` is the default, so it only contradicts the launcher together with `devices`."""
    count = len(wanted) if isinstance(wanted, list) else wanted
    fix = "Make them agree, leave the argument out, or set FABRICORE_CLUSTER=none to ignore the launcher."
    started = f"the launcher ({outer.launcher}) started"
    nodes = outer.num_nodes or (1 if outer.local_world_size == outer.world_size else None)
    if num_nodes > 1 and (num_nodes != (nodes or num_nodes) or num_nodes > outer.world_size):
        found = f"{nodes} node(s)" if nodes else f"{outer.world_size} rank(s)"
        raise ValueError(f"num_nodes={num_nodes}, but {started} {found}. {fix}")
    if count is None:
        return
    if outer.local_world_size is not None and count != outer.local_world_size:
        raise ValueError(f"devices={count}, but {started} {outer.local_world_size} rank(s) on this node. {fix}")
    if (outer.local_world_size is None or num_nodes > 1) and count * num_nodes != outer.world_size:
        raise ValueError(
            f"devices={count} with num_nodes={num_nodes} makes {count * num_nodes} rank(s), but {started} "
            f"{outer.world_size}. {fix}"
        )
