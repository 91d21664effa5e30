"""Making modules without paying for their initial values, and giving them those later."""

import ctypes
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fabricore._utils import torch_compat
from fabricore._utils.text import spec_of
from fabricore._utils.tree import map_leaves
from fabricore.collectives import Collective
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.groups import resolve_communicator
from fabricore.control.fingerprint import Call
from fabricore.serialization.buffers import buffer_of, readable, tensor_error
from fabricore.training.dtensor import Sharded, gather_whole, is_sharded, shard_like
from fabricore.training.hugging_face import model_initializers
from fabricore.training.unfilled import (
    MADE,
    RecordWrites,
    Write,
    blank_out,
    is_blank,
    note_unfilled,
    own_tensors,
    target_of,
    writes_to,
)

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_SAME_MODEL = "Every rank must set up the same model."
_TRIM_BYTES = 2**20  # Smaller tensors leave gaps that are not worth a system call.
# By layer and name, the last write to each tensor on the meta device, if there was one.
_constructed: weakref.WeakKeyDictionary[nn.Module, dict[str, list[Write]]] = weakref.WeakKeyDictionary()


def broadcast_together(communicator: Communicator, call: Call, tensors: Iterable[Tensor], root: int = 0) -> None:
    """Give every member the values of `root`, in one call for each device."""
    by_device: dict[torch.device, dict[torch.dtype, list[Tensor]]] = {}
    for tensor in tensors:
        if tensor_error(tensor) is None and tensor.numel():
            by_device.setdefault(tensor.device, {}).setdefault(tensor.dtype, []).append(tensor.data)
    for by_dtype in by_device.values():
        # The widest first, so that each dtype is aligned.
        groups = sorted(by_dtype.values(), key=lambda group: -group[0].element_size())
        flats = [torch.cat([tensor.reshape(-1) for tensor in group]).view(torch.uint8) for group in groups]
        whole = flats[0] if len(flats) == 1 else torch.cat(flats)
        count = sum(map(len, groups))
        described = Call(
            call.op, f"{call.arguments}, {count} tensors, {len(whole)} bytes", call.argument_hint, call.order_hint
        )
        communicator.broadcast(described, whole, root)
        for group, flat in zip(groups, whole.split([len(flat) for flat in flats]), strict=True):
            if communicator.group_rank != root:
                parts = flat.view(group[0].dtype).split([tensor.numel() for tensor in group])
                torch_compat.copy_all(group, [part.view_as(tensor) for part, tensor in zip(parts, group, strict=True)])


def copy_from_first_rank(tensors: Iterable[Tensor], collective: Collective) -> None:
    """Ranks may have been seeded differently, and must hold one and the same model."""
    communicator = resolve_communicator(collective)
    wanted = [tensor.detach() for tensor in tensors if not tensor.is_meta and not is_sharded(tensor)]
    is_local = communicator.size == 1 or communicator.transport.name == "shm"
    device = communicator.device
    if not is_local and device.type == "cpu":
        wanted = _differing(wanted, collective)
    for tensor in wanted:
        if is_local or tensor.device == device:
            collective.broadcast(tensor)
        else:
            # The accelerators' network is much faster than TCP. Only one tensor is on the device at a time.
            tensor.copy_(collective.broadcast(tensor.to(device)))


def _differing(tensors: Sequence[Tensor], collective: Collective) -> list[Tensor]:
    """Ranks that were seeded alike, or have read the same weights, need not be sent them."""
    sums = [zlib.crc32(buffer_of(readable(tensor)).as_tensor().numpy().data) for tensor in tensors]
    call = Call("setup", f"{len(tensors)} tensors", _SAME_MODEL)
    by_rank = resolve_communicator(collective).all_gather_object(call, [*zip(map(spec_of, tensors), sums, strict=True)])
    return [tensor for tensor, *theirs in zip(tensors, *by_rank, strict=True) if len(set(theirs)) > 1]


@torch.no_grad()
def scatter_rows_from_first_rank(tensors: Iterable[Tensor], mesh: "DeviceMesh", collective: Collective) -> None:
    """`copy_from_first_rank` for only those rows of each tensor that `fully_shard` will leave on this rank."""
    from torch.distributed.tensor import Replicate, Shard

    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    for tensor in tensors:
        if not tensor.is_meta and not is_sharded(tensor) and tensor.numel():
            rows = _scatter(tensor, mesh, placements, collective).to_local()
            if rows.numel():
                tensor.chunk(mesh.size(mesh.ndim - 1))[mesh.get_local_rank(mesh.ndim - 1)].copy_(rows)


def _scatter(whole: Tensor, mesh: "DeviceMesh", placements: Sequence[Any], collective: Collective) -> Any:
    """Rank 0's tensor as a DTensor. Each rank receives only its own part."""
    from torch.distributed.tensor import distribute_tensor

    # torch's scatter compares no shapes.
    resolve_communicator(collective).barrier(Call("setup", f"{whole.dtype} {tuple(whole.shape)}", _SAME_MODEL))
    return distribute_tensor(whole.detach(), mesh, placements)


def _part_of_first_rank(whole: Tensor, like: Tensor, collective: Collective, home: torch.device) -> Tensor:
    """What this rank keeps of rank 0's `whole`, if it is sharded as `like` is."""
    if not is_sharded(like):
        return collective.broadcast(whole)  # type: ignore[no-any-return]
    from torch.distributed.tensor import Replicate, Shard

    mesh = like.device_mesh
    if mesh.size() == collective.world_size and {*map(type, like.placements)} <= {Shard, Replicate}:
        return _scatter(whole, mesh, like.placements, collective).to(home, copy=True)  # type: ignore[no-any-return]
    return shard_like(collective.broadcast(whole), like, home)


def _meta_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in own_tensors(module).items() if tensor.is_meta}


def _initializer(module: nn.Module) -> Callable[[], object] | None:
    # torch's attention layer has it under the second name.
    methods = (getattr(module, name, None) for name in ("reset_parameters", "_reset_parameters"))
    return next(filter(callable, methods), None)


def without_initializer(module: nn.Module) -> list[str]:
    """The types of the layers that `materialize` cannot give values."""
    covered = model_initializers(module)
    lacking = (m for m in module.modules() if _meta_tensors(m) and _initializer(m) is None and m not in covered)
    return sorted({type(layer).__name__ for layer in lacking})


def note_constructed(module: nn.Module) -> None:
    """Call this before sharding, which replaces the tensors that know how their constructors filled them."""
    for layer in module.modules():
        if tensors := _meta_tensors(layer):
            _constructed[layer] = {name: writes_to(tensor)[-1:] for name, tensor in tensors.items()}


def materialize(module: nn.Module, collective: Collective, device: torch.device, home: torch.device) -> None:
    """Give the tensors that are on the meta device their values, one layer at a time, and keep this rank's part.

    Layers come in the order in which constructors finish, so a seed usually gives the weights that it gives without
    sharding. They are computed on `device`, and sharded parameters stay on `home`. A tensor that this does not fill as
    its constructor did is left blank.
    """
    _materialize_pretrained(module, collective, device, home)
    layers = {layer: own_tensors(layer) for layer in children_first(module) if _meta_tensors(layer)}
    # By the id of each tensor that is to be filled: the last thing that a constructor did to it, if that is known.
    wanted = {
        id(tensor): _wanted_write(layer, name)
        for layer, own in reversed(layers.items())
        for name, tensor in own.items()
        if tensor.is_meta
    }

    def is_lacking(tensor: Tensor) -> bool:
        return (write := wanted.get(id(tensor))) is not None and write not in writes_to(tensor)

    for layer in children_first(module):
        own = layers.get(layer, {})
        # A layer with no tensors of its own may initialize those inside it, unless any of them had values already.
        inner = [] if own or _initializer(layer) is None else list(layer.parameters())
        if not own and not (any(map(is_lacking, inner)) and all(id(parameter) in wanted for parameter in inner)):
            continue
        _assign(layer, {name: _stand_in(tensor, device) for name, tensor in own.items()})
        if (initialize := _initializer(layer)) is not None:
            with torch.no_grad(), _AsIfWhole(collective), RecordWrites():
                initialize()
        # A tied weight is filled for its first owner, unless only a later one does what the constructors did.
        chosen = {
            name: tensor
            for name, tensor in own.items()
            if tensor.is_meta or (is_lacking(tensor) and wanted[id(tensor)] in writes_to(getattr(layer, name)))
        }
        _keep_parts(layer, chosen, collective, device, home)
        _assign(layer, own)
    for layer, own in layers.items():
        for name, tensor in own.items():
            if is_lacking(tensor):
                blank_out(tensor)
                note_unfilled(layer, name)


def _wanted_write(layer: nn.Module, name: str) -> Write | None:
    last = next(iter(_constructed.get(layer, {}).get(name, ())), None)
    # A method that was assigned to the layer is meant to replace what its constructor did.
    if "reset_parameters" in vars(layer):
        return None
    # A layer may make a tensor with its values, and have a method that gives it the same ones. torch's layers call
    # their method instead, so there such a tensor has been put in the place of theirs.
    is_torchs = getattr(_initializer(layer), "__module__", "").startswith("torch.")
    return None if last == MADE and not is_torchs else last


@torch.no_grad()
def _materialize_pretrained(
    module: nn.Module, collective: Collective, device: torch.device, home: torch.device
) -> None:
    """For Hugging Face's models, where the code for one layer may also fill those inside it.

    So the code of every layer around a layer runs for it, while all other tensors are replaced by meta ones.
    """
    calls = model_initializers(module)
    originals = {layer: own_tensors(layer) for layer in children_first(module) if layer in calls}
    if not any(map(_meta_tensors, originals)):
        return
    blanks = {layer: {name: _stand_in(t, "meta") for name, t in own.items()} for layer, own in originals.items()}
    for layer in originals:
        _assign(layer, blanks[layer])
    try:
        for layer, own in originals.items():
            if not (unfilled := {name: tensor for name, tensor in own.items() if tensor.is_meta}):
                continue
            _assign(layer, {name: _stand_in(tensor, device) for name, tensor in own.items()})
            calls[layer]()
            # The model leaves some layers as their constructors filled them.
            if any(map(is_blank, own_tensors(layer).values())) and (reset := _initializer(layer)) is not None:
                reset()
                calls[layer]()
            _keep_parts(layer, unfilled, collective, device, home)
            _assign(layer, blanks[layer])
    finally:
        for layer, own in originals.items():
            _assign(layer, own)


def _stand_in(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A layer's own code works on whole tensors, also in place of those that have values already."""
    whole = blank_out(torch.empty(tensor.shape, dtype=tensor.dtype, device=device))
    return nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else whole


def _assign(layer: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        setattr(layer, name, tensor)


def _keep_parts(
    layer: nn.Module, tensors: Mapping[str, Tensor], collective: Collective, device: torch.device, home: torch.device
) -> None:
    """Fill these tensors of the layer from its stand-ins, as rank 0 has them."""
    for name, tensor in tensors.items():
        stand_in = getattr(layer, name)
        if stand_in.is_meta:
            stand_in = _stand_in(stand_in, device)
        if is_blank(stand_in):
            note_unfilled(layer, name)
        whole, writes = stand_in.detach().to(device, tensor.dtype), list(writes_to(stand_in))
        value = _part_of_first_rank(whole, tensor, collective, home)
        value = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
        vars(value).update(vars(tensor))
        # In place, since ties and FSDP hold on to the object.
        torch.utils.swap_tensors(tensor, value)
        writes_to(tensor)[:] = writes
        if whole.is_cpu and whole.nbytes >= _TRIM_BYTES:
            _return_free_memory()


def _return_free_memory() -> None:
    """glibc keeps the freed whole tensors that lie between the shards, which can double a rank's memory."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)


def children_first(module: nn.Module) -> list[nn.Module]:
    """Every layer once, each after those inside it."""
    inner = [layer for child in module.children() for layer in children_first(child)]
    return list(dict.fromkeys([*inner, module]))


class _AsIfWhole(TorchFunctionMode):
    """For a layer that also initializes its children. Filled shard by shard, all shards would get the same numbers."""

    def __init__(self, collective: Collective) -> None:
        super().__init__()
        self._collective = collective

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not is_sharded(target := target_of(func, args, kwargs)) or "out" in kwargs:
            return func(*args, **kwargs)
        args, kwargs = map_leaves((args, kwargs), Sharded, gather_whole)
        func(*args, **kwargs)
        whole = args[0] if args else kwargs["tensor"]
        return target.copy_(_part_of_first_rank(whole, target, self._collective, target.device))
