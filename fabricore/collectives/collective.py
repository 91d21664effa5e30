"""The low-level collectives: in place, the caller allocates, and roots are global ranks."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from fabricore._utils.text import spec_of
from fabricore._utils.timeouts import Timeout, to_seconds
from fabricore._utils.torch_compat import no_compile
from fabricore.collectives import objects, p2p, tensors
from fabricore.collectives.arguments import (
    UNEVEN_GATHER,
    index_of,
    length_objection,
    list_objection,
    tensor_call,
    tensor_objection,
)
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.small import is_plain_and_raw, workbench
from fabricore.control.fingerprint import Call, describe
from fabricore.transport.reduce import objection_to, resolve_op

_BARRIER = describe("barrier")


class Collective(ABC):
    """A group of ranks and the calls between them.

    Every call fills and returns its output. `src` and `dst` are global ranks and default to the first member;
    lists follow ascending global rank. All members must make the same calls in the same order, which is checked.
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
        """Make the default group."""

    @classmethod
    @abstractmethod
    def new_group(cls, **kwargs: Any) -> Any:
        """Make a bare group, which no collective owns."""

    @classmethod
    @abstractmethod
    def destroy_group(cls, group: Any) -> None:
        """Destroy a bare group."""

    @abstractmethod
    def setup(self, main_address: str | None = None, main_port: str | int | None = None, **kwargs: Any) -> Self:
        """Make the default group unless it exists. `kwargs` are those of `init_process_group`."""

    @abstractmethod
    def create_group(self, **kwargs: Any) -> Self:
        """Make and own a group. Every rank of the world calls this. `kwargs` are those of torch's `new_group`."""

    @abstractmethod
    def teardown(self) -> Self:
        """Destroy what this object made. May be repeated."""

    @property
    @abstractmethod
    def group(self) -> Any:
        """The underlying group."""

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
        return self._channel().transport.name

    @abstractmethod
    def _channel_if_member(self) -> Communicator | None:
        """The group's channel, or `None` outside the group."""

    def _channel(self) -> Communicator:
        communicator = self._channel_if_member()
        if communicator is None:
            raise ValueError(
                f"This rank is not in the group of ranks {list(self.ranks)}. Only members may make calls in it: "
                "guard them with `if group.rank >= 0`."
            )
        return communicator

    @no_compile
    def broadcast(self, tensor: Tensor, src: int | None = None) -> Tensor:
        """Fill `tensor` with that of `src`."""
        communicator = self._channel()
        root = index_of(communicator, src, "src")
        call = tensor_call(communicator, "broadcast", tensor, f"src={communicator.ranks[root]}")
        communicator.run(call, tensors.broadcast, tensor, root)
        return tensor

    @no_compile
    def all_reduce(self, tensor: Tensor, op: Any = "sum") -> Tensor:
        """Reduce `tensor` over the members. `op` is a `ReduceOp` or its name."""
        communicator, op = self._channel(), resolve_op(op)
        key = (op, tensor.dtype, tensor.shape) if is_plain_and_raw(tensor) else None
        if key is not None and (known := communicator.cache.get(key)) is not None:
            communicator.run(known[0], known[1], tensor.data_ptr())
            return tensor
        call = tensor_call(communicator, "all_reduce", tensor, op)
        _insist(communicator, call, objection_to(op, tensor.dtype))
        communicator.run(call, tensors.all_reduce, ((tensor, tensor, op),))
        if (
            key is not None
            and 0 < tensor.nbytes <= communicator.inline_limit
            and "cpu" not in communicator.native_devices
        ):
            communicator.cache[key] = call, workbench(communicator, tensor.dtype, tensor.nbytes, op).reduce_in_place
        return tensor

    @no_compile
    def reduce(self, tensor: Tensor, dst: int | None = None, op: Any = "sum") -> Tensor:
        """Reduce into `tensor` on `dst`. The others' tensors stay as they were."""
        communicator, op = self._channel(), resolve_op(op)
        root = index_of(communicator, dst, "dst")
        call = tensor_call(communicator, "reduce", tensor, f"{op}, dst={communicator.ranks[root]}")
        _insist(communicator, call, objection_to(op, tensor.dtype))
        target = (
            tensor if communicator.index == root else torch.empty_like(tensor, memory_format=torch.contiguous_format)
        )
        communicator.run(call, tensors.all_reduce, ((tensor, target, op),))
        return tensor

    @no_compile
    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor) -> list[Tensor]:
        """Fill `tensor_list` with every member's `tensor`."""
        communicator = self._channel()
        call = tensor_call(communicator, "all_gather", tensor, hint=UNEVEN_GATHER)
        _insist(communicator, call, list_objection(communicator, "tensor_list", tensor_list, tensor))
        communicator.run(call, tensors.all_gather, tensor_list, tensor)
        return tensor_list

    @no_compile
    def gather(self, tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int | None = None) -> list[Tensor]:
        """Fill `gather_list` on `dst` with every member's `tensor`. Elsewhere the list is not needed or touched."""
        communicator = self._channel()
        root = index_of(communicator, dst, "dst")
        call = tensor_call(communicator, "gather", tensor, f"dst={communicator.ranks[root]}", UNEVEN_GATHER)
        recvs: dict[int, Tensor] = {}
        if communicator.index == root:
            _insist(communicator, call, list_objection(communicator, "gather_list", gather_list, tensor))
            recvs.update(enumerate(gather_list or ()))
        communicator.run(call, tensors.agree_and_deliver, {root: tensor}, recvs)
        return [] if gather_list is None else gather_list

    @no_compile
    def scatter(self, tensor: Tensor, scatter_list: list[Tensor] | None = None, src: int | None = None) -> Tensor:
        """Fill `tensor` with this member's item of the `scatter_list` of `src`."""
        communicator = self._channel()
        root = index_of(communicator, src, "src")
        call = tensor_call(communicator, "scatter", tensor, f"src={communicator.ranks[root]}")
        sends: dict[int, Tensor] = {}
        if communicator.index == root:
            _insist(communicator, call, list_objection(communicator, "scatter_list", scatter_list, tensor))
            sends.update(enumerate(scatter_list or ()))
        communicator.run(call, tensors.agree_and_deliver, sends, {root: tensor})
        return tensor

    @no_compile
    def reduce_scatter(self, output: Tensor, input_list: list[Tensor], op: Any = "sum") -> Tensor:
        """Fill `output` with the reduction of every member's item for this one."""
        communicator, op = self._channel(), resolve_op(op)
        objection = tensor_objection(output) or list_objection(communicator, "input_list", input_list)
        _insist(communicator, describe("reduce_scatter"), objection, described=False)
        call = describe("reduce_scatter", f"[{', '.join(map(spec_of, input_list))}], {op}")
        if spec_of(output) != (mine := spec_of(input_list[communicator.index])):
            communicator.refuse(
                call, ValueError(f"output must be {mine} like this rank's item, not {spec_of(output)}.")
            )
        for item in input_list:
            _insist(communicator, call, objection_to(op, item.dtype))
        communicator.run(call, tensors.reduce_scatter, output, input_list, op)
        return output

    @no_compile
    def all_to_all(self, output_tensor_list: list[Tensor], input_tensor_list: list[Tensor]) -> list[Tensor]:
        """Send the i-th input to the i-th member, and fill the i-th output from it. Pairs may differ in shape."""
        communicator, call = self._channel(), describe("all_to_all")
        _insist(communicator, call, list_objection(communicator, "output_tensor_list", output_tensor_list))
        _insist(communicator, call, list_objection(communicator, "input_tensor_list", input_tensor_list))
        communicator.run(call, tensors.all_to_all, output_tensor_list, input_tensor_list)
        return output_tensor_list

    @no_compile
    def send(self, tensor: Tensor, dst: int, tag: int = 0) -> None:
        """Send to `dst`, and wait until it has called `recv`."""
        self._pair("send", {dst: tensor}, {}, tag)

    @no_compile
    def recv(self, tensor: Tensor, src: int | None = None, tag: int = 0) -> Tensor:
        """Fill `tensor` from `src`, or from whichever member sends with this tag."""
        if src is not None:
            self._pair("recv", {}, {src: tensor}, tag)
            return tensor
        communicator = self._channel()
        if (objection := tensor_objection(tensor)) is not None:
            raise objection
        if communicator.size == 1:
            raise ValueError("recv needs another rank to send, and this group has only one.")
        call = describe("recv", f"{spec_of(tensor)} from any, tag={tag}")
        communicator.run(call, p2p.receive_from_any, tensor, operator.index(tag), paired=True)
        return tensor

    @no_compile
    def exchange(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        """Send and receive at once, with `{global rank: tensor}` each way. Only the ranks named need to take part."""
        self._pair("exchange", sends, recvs, 0)
        return recvs

    def _pair(self, op: str, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> None:
        communicator = self._channel()
        for tensor in (*sends.values(), *recvs.values()):
            if (objection := tensor_objection(tensor)) is not None:
                raise objection
        if None in sends or None in recvs:
            raise TypeError(f"{op} needs a global rank, not None.")
        outward = {index_of(communicator, rank, "dst"): tensor for rank, tensor in sends.items()}
        inward = {index_of(communicator, rank, "src"): tensor for rank, tensor in recvs.items()}
        to_self, from_self = outward.get(communicator.index), inward.get(communicator.index)
        if (to_self is not None and spec_of(to_self)) != (from_self is not None and spec_of(from_self)):
            raise ValueError(
                f"rank {communicator.rank} can only reach itself in an `exchange` that sends and receives the same dtype "
                "and shape."
            )
        parts = [f"{word} {sorted(ranks)}" for word, ranks in (("to", sends), ("from", recvs)) if ranks]
        communicator.run(
            describe(op, ", ".join(parts)), p2p.exchange, outward, inward, operator.index(tag), paired=True
        )

    @no_compile
    def all_gather_object(self, object_list: list[Any], obj: Any) -> list[Any]:
        """Fill `object_list` with a copy of every member's `obj`."""
        communicator, call = self._channel(), describe("all_gather_object")
        _insist(communicator, call, length_objection(communicator, "object_list", object_list))
        object_list[:] = objects.all_gather(communicator, call, obj)
        return object_list

    @no_compile
    def broadcast_object_list(
        self, object_list: list[Any], src: int | None = None, device: torch.device | None = None
    ) -> list[Any]:
        """Fill `object_list` with the items of `src`. `device` is not needed: objects always take the CPU path."""
        communicator = self._channel()
        root = index_of(communicator, src, "src")
        call = describe("broadcast_object_list", f"{len(object_list)} objects, src={communicator.ranks[root]}")
        received = objects.broadcast(communicator, call, list(object_list), root)
        if communicator.index != root:
            object_list[:] = received
        return object_list

    @no_compile
    def gather_object(self, obj: Any, object_gather_list: list[Any] | None = None, dst: int | None = None) -> list[Any]:
        """Fill `object_gather_list` on `dst`. Elsewhere the list is not needed or touched."""
        communicator = self._channel()
        root = index_of(communicator, dst, "dst")
        call = describe("gather_object", f"dst={communicator.ranks[root]}")
        if communicator.index == root:
            _insist(communicator, call, length_objection(communicator, "object_gather_list", object_gather_list))
        gathered = objects.gather(communicator, call, obj, root)
        if gathered is not None and object_gather_list is not None:
            object_gather_list[:] = gathered
        return [] if object_gather_list is None else object_gather_list

    @no_compile
    def scatter_object_list(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: list[Any] | None = None,
        src: int | None = None,
    ) -> list[Any]:
        """Put this member's item of the input list of `src` first in the output list."""
        communicator = self._channel()
        root = index_of(communicator, src, "src")
        call = describe("scatter_object", f"src={communicator.ranks[root]}")
        if not isinstance(scatter_object_output_list, list) or not scatter_object_output_list:
            communicator.refuse(call, ValueError("scatter_object_output_list must be a list with room for one item."))
        scatter_object_output_list[0] = objects.scatter(communicator, call, scatter_object_input_list, root)
        return scatter_object_output_list

    @no_compile
    def barrier(self, device_ids: list[int] | None = None) -> None:
        """Wait for every member. `device_ids` is not needed: the barrier takes the CPU path."""
        if (communicator := self._channel_if_member()) is not None:
            communicator.run(_BARRIER, tensors.barrier)

    @no_compile
    def monitored_barrier(self, timeout: Timeout | None = None, wait_all_ranks: bool = False) -> None:
        """A barrier with its own deadline. Every waiting rank learns of all absent ones, whatever `wait_all_ranks`."""
        seconds = None if timeout is None else to_seconds(timeout)
        if (communicator := self._channel_if_member()) is not None:
            communicator.run(describe("monitored_barrier"), tensors.barrier, timeout=seconds)


def _insist(communicator: Communicator, call: Call, objection: Exception | None, described: bool = True) -> None:
    if objection is not None:
        communicator.refuse(call, objection, described)


def channel_of(collective: Collective) -> Communicator:
    """For the layers above, which describe their own calls."""
    return collective._channel()


def named_barrier(collective: Collective, call: Call, timeout: float | None = None) -> None:
    """A barrier that the agreement check and messages know as `call`. Does nothing outside the group."""
    if (communicator := collective._channel_if_member()) is not None:
        communicator.run(call, tensors.barrier, timeout=timeout)
