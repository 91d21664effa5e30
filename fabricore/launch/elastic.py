"""`fabricore run --num-nodes 1:4`: torchrun's elastic agent, which starts the ranks again when nodes come or go.

Who takes part is decided by torch's dynamic rendezvous. This adds what that lacks: its state is signed, the loss of a
node is noticed while the ranks still wait for it, and neither a loss nor an arrival uses up a restart.
"""

import contextlib
import os
import signal
import socket
import sys
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousError, RendezvousParameters
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from fabricore._utils import torch_compat
from fabricore._utils.poll import poll
from fabricore._utils.timeouts import DEFAULT_TIMEOUT
from fabricore.control.signing import SIGNATURE_BYTES, Signer
from fabricore.control.store import await_server, client, listen, serve
from fabricore.control.watchdog import log
from fabricore.errors import FabricoreError
from fabricore.launch.forkserver.reaper import own_children
from fabricore.launch.store import RESTART_COUNT

_RUN_ID = "fabricore"  # It can be fixed, since each job has a store of its own.
# In seconds. A node counts as lost after six heartbeats that it has missed, and a round waits a little for more nodes.
_TIMING = {
    "keep_alive_interval": 1,
    "keep_alive_max_attempt": 6,
    "last_call_timeout": 2,
    "join_timeout": int(DEFAULT_TIMEOUT),
}
_POLL_SECONDS = 0.1
_EXIT_BARRIER_SECONDS = 10.0  # For the other nodes' ranks to end. It covers the time in which a lost node is noticed.


class _SignedState(C10dRendezvousBackend):
    """The rendezvous keeps its state in the store as a pickle."""

    def __init__(self, store: dist.Store) -> None:
        super().__init__(store, _RUN_ID)
        self._signer = Signer()

    def get_state(self) -> Any:
        return self._verified(super().get_state())

    def set_state(self, state: bytes, token: Any = None) -> Any:
        return self._verified(super().set_state(self._signer.signature(self.name, state) + state, token))

    def _verified(self, answer: tuple[Any, ...] | None) -> Any:
        if answer is None:
            return None
        if not self._signer.is_genuine(self.name, answer[0]):
            raise FabricoreError(f"The other nodes' messages have a wrong signature. {self._signer.advice}")
        return answer[0][SIGNATURE_BYTES:], *answer[1:]


class ElasticNode:
    """This node's part of a job of `nodes` nodes. The one that has the `address` serves the store, and must stay."""

    def __init__(self, nodes: range, address: str, port: int) -> None:
        self._server, own_address = _serve_if_ours(address, port), address
        with await_server(address, port, DEFAULT_TIMEOUT) as probe:
            if self._server is None:
                own_address = probe.getsockname()[0]
        store = client(address, port, 0)
        parameters = RendezvousParameters("c10d", "", _RUN_ID, nodes[0], nodes[-1], own_address, **_TIMING)
        self._rendezvous = create_handler(store, _SignedState(store), parameters)
        self._count_waiting = self._rendezvous.num_nodes_waiting
        # The agent asks this while the ranks run, and starts them again if it is not 0.
        self._rendezvous.num_nodes_waiting = self._end_ranks_if_nodes_changed  # type: ignore[method-assign]
        # The agent of torch 2.6 closes the rendezvous whenever its ranks end, which would end the job on all nodes.
        self._end_job = self._rendezvous.shutdown
        self._rendezvous.shutdown = lambda: True  # type: ignore[method-assign]
        self._agent: LocalElasticAgent | None = None

    def run(self, command: list[str], local_ranks: int, max_restarts: int) -> RunResult | None:
        """Run the script to its end, or until it has failed too often. `None` if the job ended without this node."""
        # Rank 0 then serves a new store in each round. torch's shared one would stay with a node that may be lost.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        spec = WorkerSpec("default", local_ranks, self._rendezvous, entrypoint=sys.executable, args=("-u", *command))
        spec.max_restarts, spec.monitor_interval = 0, _POLL_SECONDS
        failures = 0
        while True:
            os.environ[RESTART_COUNT] = str(failures)
            self._agent = LocalElasticAgent(spec, DefaultLogsSpecs(), exit_barrier_timeout=_EXIT_BARRIER_SECONDS)
            try:
                result: RunResult | None = self._agent.run()
            except RendezvousClosedError:
                return None
            except RendezvousError as error:
                raise FabricoreError(
                    f"Too few nodes have come, or the one at the main address is lost: {error}"
                ) from None
            # Ranks that call `should_stop` also end well when one node is told to go.
            if result is not None and self._nodes_change(waits=result.is_failed()):
                log.warning("The nodes have changed. Starting the ranks again.")
            elif result is not None and result.is_failed() and failures < max_restarts:
                failures += 1
            else:
                self._end_job()
                return result

    def _have_nodes_changed(self) -> bool:
        """It is false once the job is over, and then also if the store has gone."""
        assert self._agent is not None
        with contextlib.suppress(RendezvousError):
            size = torch_compat.size_of_own_round(self._rendezvous)
            has_changed = self._count_waiting() > 0 or size != self._agent.get_worker_group().group_world_size
            return has_changed and not self._rendezvous.is_closed()
        return False

    def _nodes_change(self, waits: bool) -> bool:
        """Ranks fail at a lost connection sooner than the rendezvous misses that node's heartbeat."""
        settings = self._rendezvous.settings
        seconds = settings.keep_alive_interval.total_seconds() * (settings.keep_alive_max_attempt + 2)
        return self._have_nodes_changed() or (
            waits and any(self._have_nodes_changed() for _ in poll(_POLL_SECONDS, timeout=seconds))
        )

    def _end_ranks_if_nodes_changed(self) -> int:
        if not self._have_nodes_changed():
            return 0
        log.warning("The nodes have changed. Starting the ranks again.")
        # At the agent's SIGTERM, ranks that call `should_stop` would wait for a lost node, or quit for a new one.
        for pid in own_children():
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        return 1


def _serve_if_ours(address: str, port: int) -> dist.Store | None:
    """`None` if the address is another host's, or another node on this host has the port."""
    with contextlib.suppress(OSError, FabricoreError):
        family, *_, own = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        socket.create_server(own, family=family).close()
        return serve(listen(address, port), address, DEFAULT_TIMEOUT)
    return None
