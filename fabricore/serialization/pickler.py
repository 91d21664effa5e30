"""The wire format of objects: a pickle, with the tensors and arrays kept out of it as raw bytes.

The pickle is called the stream, the tensors and arrays are its leaves, and their bytes together are the body. A spec
says how to allocate a leaf, so that the receiver can have its bytes written straight into the final tensor.
"""

import dis
import functools
import inspect
import io
import marshal
import operator
import pickle
import pkgutil
import weakref
from collections.abc import Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize

from fabricore._utils.python_compat import reduce_mock
from fabricore._utils.torch_compat import empty_parametrized, is_python_backend_tensor
from fabricore.serialization import classes
from fabricore.serialization.buffers import CPU, Buffer, allocate, buffer_of, fill
from fabricore.serialization.handles import CallersHandle, is_loose_handle

Leaf = Tensor | np.ndarray
# (dtype, shape, strides, was on an accelerator) for a tensor, and (dtype, shape, order) for an array.
Spec = tuple[Any, ...]

_LARGEST_DEFINITION = 2**16  # Bytes of a class that is sent along in case the receiver lacks it.
_LARGE_LEAF = 2**20  # Bytes. Below this `clone` is the quickest way to copy, and above it huge pages are.
# Pickled classes, which are kept because an object collective may send the same class in every step.
_definitions: weakref.WeakKeyDictionary[type, bytes | None] = weakref.WeakKeyDictionary()
_idle_packers: list["Packer"] = []
# The packages that every rank has. What else an object needs, a receiver may fail to import or to rebuild.
_ALWAYS_THERE = frozenset({"builtins", "collections", "_operator", "torch", "numpy", "fabricore"})


class Packed:
    """A pickled object. Its leaves are still the caller's own, so packing copies no tensor."""

    __slots__ = ("body_size", "leaves", "may_fail", "specs", "stream")

    def __init__(self, stream: bytes, leaves: list[Leaf], may_fail: bool) -> None:
        self.stream = stream
        # Whether unpickling needs a class or function that another process may lack.
        self.may_fail = may_fail
        self.leaves = leaves
        self.specs: list[Spec] = []
        self.body_size = 0
        if not leaves:
            return
        # Equal specs become one object, which is pickled once.
        known: dict[Spec, Spec] = {}
        for leaf in leaves:
            spec = _spec_of(leaf)
            self.specs.append(known.setdefault(spec, spec) if len(spec) == 4 else spec)
            self.body_size += leaf.nbytes

    def copy_leaves(self) -> list[Leaf]:
        """Dense copies in host memory, as a receiver would have them."""
        return [_copy(leaf, spec) for leaf, spec in zip(self.leaves, self.specs, strict=True)]

    def local_copy(self) -> Any:
        """The object again, with each tensor copied on the device where it is."""
        leaves = [
            leaf.clone() if isinstance(leaf, Tensor) and not leaf.is_cpu else _copy(leaf, spec)
            for leaf, spec in zip(self.leaves, self.specs, strict=True)
        ]
        return unpack(self.stream, self.specs, leaves)

    def buffers(self) -> list[Buffer]:
        """The body. Only a leaf that has gaps or is not on the CPU is copied."""
        pairs = zip(self.leaves, self.specs, strict=True)
        return [buffer_of(leaf if _is_sendable(leaf, spec) else _copy(leaf, spec)) for leaf, spec in pairs]

    def to_bytes(self) -> bytes:
        """Everything in one piece, for small objects."""
        return pickle.dumps((self.stream, self.specs, b"".join([buffer.read() for buffer in self.buffers()])), 5)


def pack(obj: Any) -> Packed:
    """Pickle `obj` for another rank of the same job."""
    try:
        # Making a pickler takes longer than pickling a small dict. Taking it from the list keeps other threads off it.
        packer = _idle_packers.pop()
    except IndexError:
        packer = Packer()
    packed = packer.pack(obj)
    if not packed.may_fail and len(packed.stream) < _LARGEST_DEFINITION:
        packer.reset()
        _idle_packers.append(packer)
    return packed


def unpack(stream: Any, specs: Sequence[Spec], leaves: Sequence[Leaf], device: torch.device = CPU) -> Any:
    """Rebuild an object around filled leaves. Those that left an accelerator go to `device`."""
    return pickle.loads(stream, buffers=[leaves if device.type == "cpu" else _moved(specs, leaves, device)])


def _moved(specs: Sequence[Spec], leaves: Sequence[Leaf], device: torch.device) -> list[Leaf]:
    pairs = zip(leaves, specs, strict=True)
    return [leaf.to(device) if isinstance(leaf, Tensor) and spec[3] else leaf for leaf, spec in pairs]


class Unpacker(pickle.Unpickler):
    """`unpack` as an object. After `load`, its `memo` has each part of the result at the packer's `positions`."""

    def __init__(self, stream: Any, specs: Sequence[Spec], leaves: Sequence[Leaf], device: torch.device) -> None:
        super().__init__(io.BytesIO(stream), buffers=[_moved(specs, leaves, device)])


def from_bytes(data: bytes, device: torch.device = CPU) -> Any:
    """Undo `Packed.to_bytes`."""
    return unpack(*split_bytes(data), device)


def split_bytes(data: bytes) -> tuple[bytes, list[Spec], list[Leaf]]:
    """The stream, the specs and the filled leaves in the result of `Packed.to_bytes`."""
    stream, specs, body = pickle.loads(data)
    leaves = allocate_leaves(specs)
    fill([buffer_of(leaf) for leaf in leaves], body)
    return stream, specs, leaves


def allocate_leaves(specs: Sequence[Spec]) -> list[Leaf]:
    """Empty leaves in host memory, for a body to be received into."""
    leaves: list[Leaf] = []
    previous: Spec | None = None
    for spec in specs:
        # Equal specs are one object, and often come in runs. `empty_like` has fewer arguments to parse.
        last: Any = leaves[-1] if spec is previous else None
        leaves.append(torch.empty_like(last) if type(last) is Tensor and last.nbytes < _LARGE_LEAF else _allocate(spec))
        previous = spec
    return leaves


def _allocate(spec: Spec) -> Leaf:
    if len(spec) == 3:
        return np.empty(spec[1], spec[0], spec[2])
    return allocate(spec[1], spec[0], spec[2])


def _spec_of(leaf: Leaf) -> Spec:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, "F" if leaf.flags.fnc else "C"
    strides = leaf.stride() if not leaf.is_contiguous() and _is_dense(leaf) else None
    return leaf.dtype, leaf.shape, strides, not leaf.is_cpu


def _is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is a permutation of a contiguous one, as transposed and channels-last tensors are."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _is_sendable(leaf: Leaf, spec: Spec) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.flags.forc
    return leaf.is_cpu and (spec[2] is not None or leaf.is_contiguous()) and not leaf.is_conj() and not leaf.is_neg()


def _copy(leaf: Leaf, spec: Spec) -> Leaf:
    if isinstance(leaf, np.ndarray):
        return leaf.copy(spec[2])
    if leaf.nbytes < _LARGE_LEAF and spec[2] is None and not spec[3]:
        return leaf.clone(memory_format=torch.contiguous_format)
    return allocate(spec[1], spec[0], spec[2]).copy_(leaf)


def _same(leaves: list[Leaf]) -> list[Leaf]:
    return leaves


class _Leaves:
    """Stands in the stream for the list of leaves, which the unpickler is given as its one out-of-band buffer."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (_STAND_IN,)


_LEAVES, _STAND_IN = _Leaves(), pickle.PickleBuffer(bytearray())
# The pickler asks this of each `PickleBuffer`. Those of other libraries stay in the stream, and only ours does not.
_stays_in_stream = functools.partial(operator.is_not, _STAND_IN)


def _restore_tensor(tensor: Tensor, cls: type[Tensor], requires_grad: bool) -> Tensor:
    return (tensor if cls is Tensor else tensor.as_subclass(cls)).requires_grad_(requires_grad)


class _Leaf:
    """Marks a tensor to be taken out of the stream as it is."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _restore_backend_tensor(tensor: Tensor, kind: type[Tensor], requires_grad: bool) -> Tensor:
    return tensor.requires_grad_(requires_grad) if kind is Tensor else torch.nn.Parameter(tensor, requires_grad)


def _restore_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _is_plain(tensor: Tensor) -> bool:
    """Whether strided memory and attributes are all there is to the tensor. Torch's own pickling does the rest."""
    cls = type(tensor)
    if cls is not Tensor and (
        cls.__reduce_ex__ is not Tensor.__reduce_ex__
        or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
        or cls.__setstate__ is not Tensor.__setstate__
    ):
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Packs one object. With `defining`, classes that cannot be imported always travel with their definitions."""

    def __init__(self, defining: bool = False) -> None:
        self._file = io.BytesIO()
        self._defining = defining
        self._leaves: list[Leaf] = []
        self._may_fail = False
        super().__init__(self._file, 5, _stays_in_stream)

    def pack(self, obj: Any) -> Packed:
        self.dump(obj)
        return Packed(self._file.getvalue(), self._leaves, self._may_fail)

    def positions(self) -> dict[int, int]:
        """After `pack`: by `id`, the number of each object that was pickled and has an identity worth keeping."""
        plain = (str, bytes, tuple, _Leaves, pickle.PickleBuffer)
        return {key: number for key, (number, obj) in self.memo.copy().items() if type(obj) not in plain}

    def is_patch(self, function: FunctionType) -> bool:
        """Whether it travels by value even if it has another's name and place, as after `functools.wraps`."""
        return self._defining and function.__globals__.get("__name__") == "__main__"

    def reset(self) -> None:
        """Forget the last object, so that another can be packed."""
        self.clear_memo()
        self._file.seek(0)
        self._file.truncate()
        self._leaves = []

    def _take_out(self, leaf: Leaf) -> tuple[Any, ...]:
        self._leaves.append(leaf)
        return operator.getitem, (_LEAVES, len(self._leaves) - 1)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if issubclass(cls, Tensor):
            if not _is_plain(obj):
                if is_python_backend_tensor(obj):
                    kind = torch.nn.Parameter if isinstance(obj, torch.nn.Parameter) else Tensor
                    return _restore_backend_tensor, (_Leaf(obj.detach()), kind, obj.requires_grad)
                return NotImplemented
            if cls is Tensor and not obj.requires_grad and not obj.__dict__:
                return self._take_out(obj)
            arguments = (Tensor.as_subclass(obj.detach(), Tensor), cls, obj.requires_grad)
            return _restore_tensor, arguments, obj.__dict__ or None, None, None, _restore_attributes
        if cls is _Leaf:
            return self._take_out(obj.tensor)
        if cls is np.ndarray:
            return NotImplemented if obj.dtype.hasobject else self._take_out(obj)
        if cls is CodeType:
            # cloudpickle drops the file name, which tracebacks and our own messages need.
            return marshal.loads, (marshal.dumps(obj),)
        if not self._may_fail and (callable(obj) or cls is ModuleType):
            # Whatever rebuilds an object is pickled too, and so comes by here.
            self._may_fail = str(getattr(obj, "__module__", "")).partition(".")[0] not in _ALWAYS_THERE
        if cls is FunctionType:
            return self._reduce_function(obj)
        if issubclass(cls, type):
            return self._reduce_class(obj)
        if self._defining and is_loose_handle(obj):
            return CallersHandle, (obj.id,)
        if cls.__module__ == "unittest.mock" and (reduction := reduce_mock(obj)) is not None:
            return reduction
        if cls is not ModuleType and issubclass(cls, ModuleType):
            # cloudpickle does not know `torch.ops`, `torch.classes` or `torch.backends.cudnn` for modules.
            return pkgutil.resolve_name, (obj.__name__,)
        if cls.__module__ == parametrize.__name__ and parametrize.is_parametrized(obj):
            # torch makes a class for each such module, as for `weight_norm`, and has it refuse to be pickled.
            plain: Any = cls.__bases__[0]
            return empty_parametrized, (plain, list(obj.parametrizations)), plain.__getstate__(obj)
        return NotImplemented

    def _reduce_function(self, function: FunctionType) -> Any:
        reduction = (self._dynamic_function_reduce if self.is_patch(function) else super().reducer_override)(function)
        if reduction is not NotImplemented:
            names = _read_by_class_bodies(function.__code__) & function.__globals__.keys()
            reduction[2][1]["__globals__"].update((name, function.__globals__[name]) for name in names)
        return reduction

    def _reduce_class(self, cls: type) -> Any:
        if not self._defining:
            name = classes.script_name(cls)
            if name is not None or id(cls) in classes.shared:
                definition = None if id(cls) in classes.shared else _spare_definition(cls)
                return classes.resolve, (classes.token_of(cls), name, cls.__qualname__, from_bytes, definition)
        reduction = super().reducer_override(cls)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        return classes.by_value(cls, reduction)


@functools.lru_cache(maxsize=256)
def _read_by_class_bodies(code: CodeType) -> set[str]:
    """The outside names that classes defined in a function read in their bodies. cloudpickle misses these."""
    read, own = set(), {"__name__", "__annotations__"}
    for instruction in () if code.co_flags & inspect.CO_OPTIMIZED else dis.get_instructions(code):
        if instruction.opname == "STORE_NAME":
            own.add(instruction.argval)
        elif instruction.opname == "LOAD_NAME" and instruction.argval not in own:
            read.add(instruction.argval)
    return read.union(*(_read_by_class_bodies(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _spare_definition(cls: type) -> bytes | None:
    """The pickled class, for a receiver whose script has not defined it. `None` if it is large or unpicklable."""
    if cls not in _definitions:
        try:
            packed = Packer(defining=True).pack(cls)
            small = len(packed.stream) + packed.body_size <= _LARGEST_DEFINITION
            _definitions[cls] = packed.to_bytes() if small else None
        except Exception:
            _definitions[cls] = None
    return _definitions[cls]
