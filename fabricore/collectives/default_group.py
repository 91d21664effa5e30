"""Making torch's default group, with the arguments and variables that `init_process_group` takes."""

import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from fabricore._utils.env import read_integer, read_variable
from fabricore._utils.timeouts import torch_timeout
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.world import World
from fabricore.control import store as link
from fabricore.control.rendezvous import StoreClosedError
from fabricore.control.store import StoreConnection


def _required(variable: str, argument: str) -> str:
    value = read_variable(variable)
    if value is None:
        raise ValueError(f"{variable} is not set. Set it, pass `{argument}` to `setup`, or use `Fabric.launch`.")
    return value


def join_world(init_group: Callable[..., None], timeout: float, options: dict[str, Any]) -> Communicator:
    """Make the default group through `init_group`. On failure nothing is left."""
    store, init_method = options.pop("store", None), options.pop("init_method", None) or "env://"
    rank, size = options.pop("rank", -1), options.pop("world_size", -1)
    address = None
    if store is not None and init_method != "env://":
        raise ValueError("Pass `store` or `init_method`, not both.")
    if store is None and init_method != "env://":
        store, rank, size = next(dist.rendezvous(init_method, rank, size, timeout=torch_timeout(timeout)))
    size = read_integer("WORLD_SIZE", _required("WORLD_SIZE", "world_size") if size == -1 else size, 1)
    rank = read_integer("RANK", _required("RANK", "rank") if rank == -1 else rank, 0, size - 1)
    if store is None:
        address = _required("MASTER_ADDR", "main_address").strip("[]")
        port = read_integer("MASTER_PORT", _required("MASTER_PORT", "main_port"), 0 if size == 1 else 1, 65535)

    def init(prefixed: dist.Store) -> None:
        hook = sys.excepthook
        try:
            init_group(store=prefixed, rank=rank, world_size=size, timeout=torch_timeout(timeout), **options)
        finally:
            # torch wraps the hook once more at every set-up, and never unwraps it.
            sys.excepthook = hook

    retries = 2 if address and rank != 0 else 0
    while True:
        world = connection = None
        try:
            if address is None:
                connection = StoreConnection(dist.PrefixStore(link.DEFAULT_PREFIX, store), serves=rank == 0)
            else:
                connection = link.connect(address, port, rank, timeout)
            world = World(connection, rank, size, timeout)
            return world.make_default_group(init)
        except BaseException as error:
            was_made = dist.is_initialized()
            if world is not None:
                world.close()
            elif connection is not None:
                connection.close()
            if was_made:
                dist.destroy_process_group()
            # A rank that is ahead reaches the server of the last set-up, just before rank 0 closes it.
            if was_made or not retries or not isinstance(error, StoreClosedError | dist.DistNetworkError):
                raise
            retries -= 1
