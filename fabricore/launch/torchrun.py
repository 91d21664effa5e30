"""Running a script under torchrun, for `fabricore run`."""

import contextlib
import os
import signal
import sys
import uuid

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from fabricore._utils.env import read_integer, read_variable, where_unset
from fabricore._utils.text import name_exit
from fabricore._utils.timeouts import DEFAULT_TIMEOUT
from fabricore.control.key_file import new_secret
from fabricore.control.network import loopback_interfaces
from fabricore.control.signing import SECRET
from fabricore.control.store import address_for_nodes, listen, serve
from fabricore.launch.elastic import ElasticNode
from fabricore.launch.forkserver.reaper import own_children
from fabricore.launch.inherit.process import threads_per_rank
from fabricore.launch.preemption import STOP_REQUESTED
from fabricore.launch.signals import USER_SIGNALS
from fabricore.launch.store import LOOPBACK


def run_script(command: list[str], local_ranks: int, nodes: int | range, node_rank: int, max_restarts: int) -> int:
    """Run `command`, a script with its arguments, on this node's ranks. Returns the exit code for the shell.

    With a range of `nodes`, they may come and go.
    """
    address = LOOPBACK if nodes == 1 else (read_variable("MASTER_ADDR") or LOOPBACK).strip("[]")
    port = read_integer("MASTER_PORT", read_variable("MASTER_PORT") or 0, int(nodes != 1), 65535)
    # Where this is unset, torchrun sets it to 1 and leaves most cores idle.
    os.environ.update(where_unset({"OMP_NUM_THREADS": str(threads_per_rank(local_ranks))}))
    for number in USER_SIGNALS:
        # These would kill torchrun, which leaves its ranks running with nobody to watch them.
        signal.signal(number, _pass_on)
    try:
        if isinstance(nodes, int):
            flags = [f"--nproc-per-node={local_ranks}", f"--max-restarts={max_restarts}"]
            _run_on_fixed_nodes([*flags, "--", *command], nodes, node_rank, address, port)
        elif (result := ElasticNode(nodes, address, port).run(command, local_ranks, max_restarts)) is None:
            print("fabricore run: the job has ended on the other nodes.", file=sys.stderr)
            return 1
        elif result.is_failed():
            raise ChildFailedError(command[0], result.failures)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        print(f"fabricore run: rank {rank} {name_exit(failure.exitcode)}.", file=sys.stderr)
        return 1
    except SignalException as error:
        return 128 + int(error.sigval)
    return 0


def _run_on_fixed_nodes(arguments: list[str], num_nodes: int, node_rank: int, address: str, port: int) -> None:
    server = None
    if node_rank == 0:
        # torchrun's own store would listen on every interface. It shares one that this process has on its port.
        own = address_for_nodes(address) if num_nodes > 1 else address
        server = serve(listen(own, port), own, DEFAULT_TIMEOUT)
        port = server.port
    host = f"[{address}]" if ":" in address else address
    # This is torchrun's static rendezvous. The dynamic one keeps a pickle in the store, which it does not sign.
    flags = [f"--nnodes={num_nodes}", f"--node-rank={node_rank}", f"--rdzv-endpoint={host}:{port}"]
    if num_nodes == 1:
        flags.append(f"--rdzv-id={uuid.uuid4()}")
        os.environ.update({SECRET: new_secret(), **loopback_interfaces()})
    run.run(run.parse_args([*flags, *arguments]))


def _pass_on(number: int, frame: object) -> None:
    """Send a signal to the ranks, which are the children of this process."""
    if number == signal.SIGUSR1:
        # For the ranks of a restart, which get this environment.
        os.environ[STOP_REQUESTED] = "1"
    for pid in own_children():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
