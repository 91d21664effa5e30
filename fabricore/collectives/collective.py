"""The public view of a communicator: calls work in place, the caller allocates, and roots are global ranks."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from fabricore._utils.text import name_tensor, spec_of
from fabricore._utils.timeouts import Timeout, to_seconds
from fabricore._utils.tree import find_leaves
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.guard import guarded
from fabricore.collectives.queue import Handle
from fabricore.control.fingerprint import SAME_ARGUMENTS, UNEVEN_GATHER, Call
from fabricore.serialization.buffers import is_plain_raw, tensor_error
from fabricore.transport.reduce import op_error, resolve_op

_guarded = guarded(lambda self, **_: self._communicator())
_BARRIER = Call("barrier")
_ALL_GATHER_OBJECT = Call("all_gather_object")


class Collective(ABC):
    """A group of ranks and the calls between them.

    Every call fills and returns its output. `src` and `dst` are global ranks and default to the first member. Lists
    follow ascending global rank. All members must make the same calls in the same order, which is checked.

    With `async_op=True`, a call on tensors returns at once, with a handle that has `wait()` and `is_completed()`. Calls
    still run in the order in which they were made, blocking ones included. `wait()` returns the output.

    Any call can raise these errors from `fabricore.errors`, after which the group is unusable:

    - `DesyncError` if the members make different calls, or pass different roots, ops, dtypes or shapes.
    - `RemoteError` or `RankDiedError` if a rank has raised or died.
    - `CollectiveTimeoutError` if a rank does not arrive in time.

    A bad tensor or list on one member raises the same `TypeError` or `ValueError` on all, and the group stays usable.

    Example:
        ```python
        collective = fabric.strategy.collective
        total = collective.all_reduce(torch.ones(3))
        ```
    """

    manages_default_group: ClassVar[bool] = False
    """Whether a collective made torch's default group, and so will destroy it."""

    @classmethod
    @abstractmethod
    def is_available(cls) -> bool:
        """Whether this kind of collective can be used here."""

    @classmethod
    @abstractmethod
    def is_initialized(cls) -> bool:
        """Whether the default group exists."""

    @classmethod
    @abstractmethod
    def init_group(cls, **kwargs: Any) -> None:
        """Make the default group. `kwargs` are those of torch's `init_process_group`."""

    @classmethod
    @abstractmethod
    def new_group(cls, **kwargs: Any) -> Any:
        """Make a bare group, which no collective owns. `kwargs` are those of torch's `new_group`."""

    @classmethod
    @abstractmethod
    def destroy_group(cls, group: Any) -> None:
        """Destroy a bare `group`, unless it has been destroyed already."""

    @abstractmethod
    def setup(self, main_address: str | None = None, main_port: str | int | None = None, **kwargs: Any) -> Self:
        """Make the default group unless it exists, and return this collective. Every rank calls this.

        Args:
            main_address: The host of rank 0, for when MASTER_ADDR is not set.
            main_port: A free port on that host, for when MASTER_PORT is not set.
            **kwargs: Those of torch's `init_process_group`.

        Raises:
            ValueError: The rank, the world size or the address is missing or out of range.
            CollectiveTimeoutError: A rank did not join in time.

        Example:
            ```python
            collective = TorchCollective().setup("127.0.0.1", 29500, rank=rank, world_size=2)
            ```
        """

    @abstractmethod
    def create_group(self, **kwargs: Any) -> Self:
        """Make a group that this collective owns and works on. Every rank of the world calls this, member or not.

        Args:
            **kwargs: Those of torch's `new_group`, such as `ranks` and `timeout`.

        Raises:
            ValueError: `ranks` is empty, repeats a rank or names one outside the world.
            FabricoreError: There is no default group, or this collective has a group already.

        Example:
            ```python
            pair = TorchCollective().create_group(ranks=[0, 1])
            ```
        """

    @abstractmethod
    def teardown(self) -> Self:
        """Destroy what this object made. May be repeated."""

    @property
    @abstractmethod
    def group(self) -> Any:
        """The underlying group, for plain `torch.distributed` calls."""

    @property
    @abstractmethod
    def ranks(self) -> tuple[int, ...]:
        """The members' global ranks, ascending."""

    @property
    @abstractmethod
    def rank(self) -> int:
        """This rank's position in the group, or -1 outside it."""

    @property
    def world_size(self) -> int:
        """The number of members, or -1 outside the group."""
        return len(self.ranks) if self.rank >= 0 else -1

    @property
    def transport(self) -> str:
        """What carries objects and CPU tensors: `"shm"`, `"torch"`, or `"none"` in a group of one."""
        return self._communicator().transport.name

    @abstractmethod
    def _communicator_if_member(self) -> Communicator | None:
        """The group's communicator, or `None` outside the group."""

    def _communicator(self) -> Communicator:
        communicator = self._communicator_if_member()
        if communicator is None:
            raise ValueError(
                f"This rank is not in the group of ranks {list(self.ranks)}. Only members may make calls in it: "
                "guard them with `if group.rank >= 0`."
            )
        return communicator

    def _start(self, method: Callable[..., Any], *args: Any) -> Handle:
        if all(tensor.is_cpu for tensor in find_leaves(args, Tensor)):
            return self._communicator().submit(lambda: method(self, *args))
        # An accelerator works in the background anyway, and must get its work from the thread whose stream it is on.
        result = method(self, *args)
        return self._communicator().submit(lambda: result)

    @_guarded
    def broadcast(self, tensor: Tensor, src: int | None = None, *, async_op: bool = False) -> Any:
        """Fill `tensor` with that of `src`, and return it.

        Args:
            tensor: Of the same dtype and shape on every member.
            src: The global rank that sends.

        Example:
            ```python
            collective.broadcast(model.weight, src=0)
            ```
        """
        if async_op:
            return self._start(Collective.broadcast, tensor, src)
        communicator = self._communicator()
        root = communicator.group_rank_of(src, "src")
        call = _tensor_call(communicator, "broadcast", tensor, f"src={communicator.ranks[root]}")
        communicator.broadcast(call, tensor, root)
        return tensor

    @_guarded
    def all_reduce(self, tensor: Tensor, op: Any = "sum", *, async_op: bool = False) -> Any:
        """Reduce `tensor` over the members, and return it. Every member gets the same bits.

        Args:
            tensor: Of the same dtype and shape on every member.
            op: A `ReduceOp` or its name: sum, mean, product, min, max, band, bor or bxor.

        Raises:
            TypeError: The op does not fit the dtype, as with a mean of integers.

        Example:
            ```python
            collective.all_reduce(parameter.grad, op="mean")
            ```
        """
        if async_op:
            return self._start(Collective.all_reduce, tensor, op)
        communicator = self._communicator()
        if type(op) is str and is_plain_raw(tensor) and (known := _valid_reduction(op, tensor.dtype, tensor.shape)):
            communicator.all_reduce_raw(known[0], tensor, known[1])
            return tensor
        op = resolve_op(op)
        call = _tensor_call(communicator, "all_reduce", tensor, op)
        communicator.check_op(call, op, tensor.dtype)
        communicator.all_reduce(call, tensor, op)
        return tensor

    @_guarded
    def reduce(self, tensor: Tensor, dst: int | None = None, op: Any = "sum", *, async_op: bool = False) -> Any:
        """Reduce into `tensor` on `dst`, and return it. The other members' tensors stay as they were.

        Args:
            tensor: Of the same dtype and shape on every member.
            dst: The global rank that gets the result.
            op: As for `all_reduce`.
        """
        if async_op:
            return self._start(Collective.reduce, tensor, dst, op)
        communicator, op = self._communicator(), resolve_op(op)
        root = communicator.group_rank_of(dst, "dst")
        call = _tensor_call(communicator, "reduce", tensor, f"{op}, dst={communicator.ranks[root]}")
        communicator.check_op(call, op, tensor.dtype)
        is_root = communicator.group_rank == root
        out = None if is_root else torch.empty_like(tensor, memory_format=torch.contiguous_format)
        communicator.all_reduce(call, tensor, op, out=out)
        return tensor

    @_guarded
    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor, *, async_op: bool = False) -> Any:
        """Fill `tensor_list` with every member's `tensor`, and return it.

        Args:
            tensor_list: One tensor like `tensor` for each member.
            tensor: Of the same dtype and shape on every member.

        Example:
            ```python
            parts = collective.all_gather([torch.empty_like(x) for _ in collective.ranks], x)
            ```
        """
        if async_op:
            return self._start(Collective.all_gather, tensor_list, tensor)
        communicator = self._communicator()
        call = _tensor_call(communicator, "all_gather", tensor, hint=UNEVEN_GATHER)
        communicator.check_tensor_list(call, "tensor_list", tensor_list, tensor)
        communicator.all_gather(call, tensor_list, tensor)
        return tensor_list

    @_guarded
    def gather(
        self, tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int | None = None, *, async_op: bool = False
    ) -> Any:
        """Fill `gather_list` on `dst` with every member's `tensor`, and return it.

        Args:
            tensor: Of the same dtype and shape on every member.
            gather_list: On `dst`, one tensor like `tensor` for each member. Elsewhere it is not needed or touched.
            dst: The global rank that receives.
        """
        if async_op:
            return self._start(Collective.gather, tensor, gather_list, dst)
        communicator = self._communicator()
        root = communicator.group_rank_of(dst, "dst")
        call = _tensor_call(communicator, "gather", tensor, f"dst={communicator.ranks[root]}", UNEVEN_GATHER)
        recvs: dict[int, Tensor] = {}
        if communicator.group_rank == root:
            communicator.check_tensor_list(call, "gather_list", gather_list, tensor)
            recvs.update(enumerate(gather_list or ()))
        communicator.all_to_all_v(call, {root: tensor}, recvs)
        return [] if gather_list is None else gather_list

    @_guarded
    def scatter(
        self,
        tensor: Tensor,
        scatter_list: list[Tensor] | None = None,
        src: int | None = None,
        *,
        async_op: bool = False,
    ) -> Any:
        """Fill `tensor` with this member's item of the `scatter_list` of `src`, and return it.

        Args:
            tensor: Of the same dtype and shape on every member.
            scatter_list: On `src`, one tensor like `tensor` for each member. Elsewhere it is not needed.
            src: The global rank that sends.
        """
        if async_op:
            return self._start(Collective.scatter, tensor, scatter_list, src)
        communicator = self._communicator()
        root = communicator.group_rank_of(src, "src")
        call = _tensor_call(communicator, "scatter", tensor, f"src={communicator.ranks[root]}")
        sends: dict[int, Tensor] = {}
        if communicator.group_rank == root:
            communicator.check_tensor_list(call, "scatter_list", scatter_list, tensor)
            sends.update(enumerate(scatter_list or ()))
        communicator.all_to_all_v(call, sends, {root: tensor})
        return tensor

    @_guarded
    def reduce_scatter(
        self, output: Tensor, input_list: list[Tensor], op: Any = "sum", *, async_op: bool = False
    ) -> Any:
        """Fill `output` with the reduction of every member's item for this one, and return it.

        Args:
            output: Like this member's own item of `input_list`.
            input_list: One tensor for each member. Items may differ in shape, and the lists must be alike.
            op: As for `all_reduce`.

        Example:
            ```python
            mine = collective.reduce_scatter(torch.empty(4), list(torch.ones(collective.world_size, 4)))
            ```
        """
        if async_op:
            return self._start(Collective.reduce_scatter, output, input_list, op)
        communicator, op = self._communicator(), resolve_op(op)
        communicator.check_tensor("reduce_scatter", output)
        communicator.check_tensor_list("reduce_scatter", "input_list", input_list)
        call = Call("reduce_scatter", f"[{', '.join(map(spec_of, input_list))}], {op}")
        if spec_of(output) != (mine := spec_of(input_list[communicator.group_rank])):
            communicator.fail(call, ValueError(f"output must be {mine} like this rank's item, not {spec_of(output)}."))
        for item in input_list:
            communicator.check_op(call, op, item.dtype)
        communicator.reduce_scatter(call, dict(enumerate(input_list)), op, out=output)
        return output

    @_guarded
    def all_to_all(
        self, output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], *, async_op: bool = False
    ) -> Any:
        """Send the i-th input to the i-th member, fill the i-th output from it, and return the outputs.

        Args:
            output_tensor_list: For each member, a tensor like the one that it sends to this member.
            input_tensor_list: One tensor for each member. They may differ in shape, and may also be the outputs.
        """
        if async_op:
            return self._start(Collective.all_to_all, output_tensor_list, input_tensor_list)
        communicator, call = self._communicator(), Call("all_to_all")
        communicator.check_tensor_list(call, "output_tensor_list", output_tensor_list)
        communicator.check_tensor_list(call, "input_tensor_list", input_tensor_list)
        communicator.all_to_all(call, output_tensor_list, input_tensor_list)
        return output_tensor_list

    @_guarded
    def send(self, tensor: Tensor, dst: int, tag: int = 0, *, async_op: bool = False) -> Any:
        """Send `tensor` to `dst`, and wait until that rank has called `recv`.

        Args:
            tensor: Of the dtype and shape that `dst` expects.
            dst: Another member's global rank.
            tag: Must equal that of the `recv`.

        Example:
            ```python
            collective.send(x, dst=1) if collective.rank == 0 else collective.recv(x, src=0)
            ```
        """
        if async_op:
            return self._start(Collective.send, tensor, dst, tag)
        self._exchange("send", {dst: tensor}, {}, tag)
        return None

    @_guarded
    def recv(self, tensor: Tensor, src: int | None = None, tag: int = 0, *, async_op: bool = False) -> Any:
        """Fill `tensor` from another member's `send`, and return it.

        Args:
            tensor: Of the dtype and shape that is sent.
            src: The sender's global rank. By default, whichever member sends with this tag.
            tag: Must equal that of the `send`.
        """
        if async_op:
            return self._start(Collective.recv, tensor, src, tag)
        if src is not None:
            self._exchange("recv", {}, {src: tensor}, tag)
            return tensor
        communicator = self._communicator()
        if (error := tensor_error(tensor)) is not None:
            raise error
        if communicator.size == 1:
            raise ValueError("recv needs another rank to send, and this group has only one.")
        call = Call("recv", f"{spec_of(tensor)} from any, tag={tag}")
        communicator.receive_from_any(call, tensor, operator.index(tag))
        return tensor

    @_guarded
    def exchange(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], *, async_op: bool = False) -> Any:
        """Send and receive at once, and return `recvs`. Only the ranks that are named need to take part.

        Args:
            sends: The tensor for each global rank to send to.
            recvs: The tensor to fill for each global rank to receive from.

        Example:
            ```python
            collective.exchange({right: outgoing}, {left: incoming})  # One step around a ring.
            ```
        """
        if async_op:
            return self._start(Collective.exchange, sends, recvs)
        self._exchange("exchange", sends, recvs, 0)
        return recvs

    def _exchange(self, op: str, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> None:
        # Not every member takes part, so a bad argument is raised on this rank alone.
        communicator = self._communicator()
        for tensor in (*sends.values(), *recvs.values()):
            if (error := tensor_error(tensor)) is not None:
                raise error
        if None in sends or None in recvs:
            raise TypeError(f"{op} needs a global rank, not None.")
        outgoing = {communicator.group_rank_of(rank, "dst"): tensor for rank, tensor in sends.items()}
        incoming = {communicator.group_rank_of(rank, "src"): tensor for rank, tensor in recvs.items()}
        to_self, from_self = outgoing.get(communicator.group_rank), incoming.get(communicator.group_rank)
        if (to_self is not None and spec_of(to_self)) != (from_self is not None and spec_of(from_self)):
            raise ValueError(
                f"rank {communicator.global_rank} can only reach itself in an `exchange` that sends and receives the "
                "same dtype and shape."
            )
        parts = [f"{word} {sorted(ranks)}" for word, ranks in (("to", sends), ("from", recvs)) if ranks]
        communicator.exchange(Call(op, ", ".join(parts)), outgoing, incoming, operator.index(tag))

    @_guarded
    def all_gather_object(self, object_list: list[Any], obj: Any) -> list[Any]:
        """Fill `object_list` with a copy of every member's `obj`, and return it.

        Args:
            object_list: A list with one item for each member.
            obj: Anything that cloudpickle can pickle.

        Raises:
            SerializationError: An object cannot be pickled, or they are over the size limit together.

        Example:
            ```python
            hosts = collective.all_gather_object([None] * collective.world_size, socket.gethostname())
            ```
        """
        communicator = self._communicator()
        communicator.check_list(_ALL_GATHER_OBJECT, "object_list", object_list)
        object_list[:] = communicator.all_gather_object(_ALL_GATHER_OBJECT, obj)
        return object_list

    @_guarded
    def broadcast_object_list(
        self, object_list: list[Any], src: int | None = None, device: torch.device | None = None
    ) -> list[Any]:
        """Fill `object_list` with copies of the items of `src`, and return it. Errors are as for `all_gather_object`.

        Args:
            object_list: Of the same length on every member.
            src: The global rank that sends.
            device: Not needed, since objects always travel through the host.
        """
        communicator = self._communicator()
        root = communicator.group_rank_of(src, "src")
        call = Call("broadcast_object_list", f"{len(object_list)} objects, src={communicator.ranks[root]}")
        received = communicator.broadcast_object(call, list(object_list), root)
        if communicator.group_rank != root:
            object_list[:] = received
        return object_list

    @_guarded
    def gather_object(self, obj: Any, object_gather_list: list[Any] | None = None, dst: int | None = None) -> list[Any]:
        """Fill `object_gather_list` on `dst` with every member's `obj`. Errors are as for `all_gather_object`.

        Args:
            obj: Anything that cloudpickle can pickle.
            object_gather_list: On `dst`, a list with one item for each member. Elsewhere it is not needed or touched.
            dst: The global rank that receives.
        """
        communicator = self._communicator()
        root = communicator.group_rank_of(dst, "dst")
        call = Call("gather_object", f"dst={communicator.ranks[root]}")
        if communicator.group_rank == root:
            communicator.check_list(call, "object_gather_list", object_gather_list)
        gathered = communicator.gather_object(call, obj, root)
        if gathered is not None and object_gather_list is not None:
            object_gather_list[:] = gathered
        return [] if object_gather_list is None else object_gather_list

    @_guarded
    def scatter_object_list(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: list[Any] | None = None,
        src: int | None = None,
    ) -> list[Any]:
        """Give each member its item of the input list of `src`. Errors are as for `all_gather_object`.

        Args:
            scatter_object_output_list: Its first item is replaced, and it is returned.
            scatter_object_input_list: On `src`, one object for each member. Elsewhere it is not needed.
            src: The global rank that sends.
        """
        communicator = self._communicator()
        root = communicator.group_rank_of(src, "src")
        call = Call("scatter_object", f"src={communicator.ranks[root]}")
        if not isinstance(scatter_object_output_list, list) or not scatter_object_output_list:
            communicator.fail(call, ValueError("scatter_object_output_list must be a list with room for one item."))
        scatter_object_output_list[0] = communicator.scatter_object(call, scatter_object_input_list, root)
        return scatter_object_output_list

    @_guarded
    def barrier(self, device_ids: list[int] | None = None, *, async_op: bool = False) -> Any:
        """Wait for every member. Outside the group this does nothing.

        Args:
            device_ids: Not needed, since the barrier runs on the host and does not wait for any device.
        """
        if async_op and self.rank >= 0:
            return self._start(Collective.barrier, device_ids)
        if (communicator := self._communicator_if_member()) is not None:
            communicator.barrier(_BARRIER)
        return None

    @_guarded
    def monitored_barrier(self, timeout: Timeout | None = None, wait_all_ranks: bool = False) -> None:
        """A barrier with its own deadline. Outside the group this does nothing.

        Args:
            timeout: Seconds or a `timedelta`. By default, that of the group.
            wait_all_ranks: Not needed, since every waiting rank always learns of all absent ones.
        """
        seconds = None if timeout is None else to_seconds(timeout)
        if (communicator := self._communicator_if_member()) is not None:
            communicator.monitored_barrier(Call("monitored_barrier"), seconds)


def _tensor_call(
    communicator: Communicator, op: str, tensor: Tensor, options: str = "", hint: str = SAME_ARGUMENTS
) -> Call:
    """Describe a call on one tensor. If this member's tensor cannot be sent, every member raises."""
    if (error := tensor_error(tensor)) is not None:
        communicator.fail(op, error)
    return _cached_call(op, tensor.dtype, tensor.shape, "cpu" if tensor.is_cpu else tensor.device.type, options, hint)


@functools.lru_cache(maxsize=1024)
def _valid_reduction(op: str, dtype: torch.dtype, shape: torch.Size) -> tuple[Call, str] | None:
    """The call and the op's plain name for a CPU tensor. The checks cost as much as a small sum, so they are cached."""
    op = resolve_op(op)
    return None if op_error(op, dtype) else (_cached_call("all_reduce", dtype, shape, "cpu", op, SAME_ARGUMENTS), op)


@functools.lru_cache(maxsize=1024)
def _cached_call(op: str, dtype: torch.dtype, shape: torch.Size, device_type: str, options: str, hint: str) -> Call:
    # `Fabric` has calls of the same names that move other bytes. "in place" keeps the two from ever matching.
    return Call(op, ", ".join(filter(None, [name_tensor(dtype, shape, device_type), options, "in place"])), hint)
