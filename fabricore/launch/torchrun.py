"""Running a script under torchrun, for `fabricore run`."""

import contextlib
import os
import signal
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from fabricore._utils.env import read_variable, where_unset
from fabricore._utils.text import name_exit
from fabricore.control.signing import SECRET, new_secret
from fabricore.launch.forkserver.reaper import parents
from fabricore.launch.signals import USER_SIGNALS
from fabricore.launch.store import LOOPBACK
from fabricore.launch.worker.inheritance import threads_per_rank


def run_script(command: list[str], local_ranks: int, num_nodes: int, node_rank: int, max_restarts: int) -> int:
    """Run `command`, a script with its arguments, on this node's ranks. Returns the exit code for the shell."""
    flags = [f"--nproc-per-node={local_ranks}", f"--max-restarts={max_restarts}"]
    port = read_variable("MASTER_PORT")
    if port is None:
        # torchrun picks a free port. Without an address it would use the host name, which may not resolve.
        flags += ["--standalone", f"--local-addr={LOOPBACK}"]
    else:
        address = (read_variable("MASTER_ADDR") or LOOPBACK).strip("[]")
        host = f"[{address}]" if ":" in address else address
        flags += [f"--nnodes={num_nodes}", f"--node-rank={node_rank}", f"--rdzv-endpoint={host}:{port}"]
    # Where this is unset, torchrun sets it to 1 and leaves most cores idle.
    os.environ.update(where_unset({"OMP_NUM_THREADS": str(threads_per_rank(local_ranks))}))
    if num_nodes == 1:
        os.environ[SECRET] = new_secret()
    for number in USER_SIGNALS:
        # These would kill torchrun, which leaves its ranks running with nobody to watch them.
        signal.signal(number, _pass_on)
    try:
        run.run(run.parse_args([*flags, "--", *command]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        print(f"fabricore run: rank {rank} {name_exit(failure.exitcode)}.", file=sys.stderr)
        return 1
    except SignalException as error:
        return 128 + int(error.sigval)
    return 0


def _pass_on(number: int, frame: object) -> None:
    """Send a signal to the ranks, which are the children of this process."""
    for pid, parent in parents().items():
        if parent == os.getpid():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
