"""What a tensor says about itself, and its part in autograd."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fabricore._utils import torch_compat
from fabricore._utils.tree import map_leaves
from fabricore.spatial.tensor import Function, SpatialTensor, getters, named, rule, strip_of, wrap, wrap_gradient

_HOLD_VALUES = frozenset("T mT H mH real imag data grad _grad shape nbytes".split())
_PROPERTIES = [
    name for name in dir(Tensor) if inspect.isgetsetdescriptor(getattr(Tensor, name)) and name not in _HOLD_VALUES
]


@rule(
    *getters(" ".join(_PROPERTIES)),
    *(getattr(Tensor, name).__set__ for name in _PROPERTIES),
    *named(
        "dim ndimension element_size get_device is_complex is_floating_point is_signed is_conj is_neg is_inference "
        "is_contiguous is_pinned is_shared has_names stride storage_offset dim_order untyped_storage data_ptr "
        "requires_grad_ detach_ retain_grad record_stream result_type __dir__ new_empty new_zeros new_ones new_full",
        (torch, Tensor),
    ),
    silent=True,
)
def as_for_the_strip(func: Function, *args: Any, **kwargs: Any) -> Any:
    return torch_compat.call_on_plain_tensors(func, *args, **kwargs)


@rule(*getters("shape"), Tensor.size, silent=True)
def size(func: Function, input: SpatialTensor, dim: int | None = None) -> Any:
    shape = as_for_the_strip(input._spec.whole_shape, input)
    return shape if dim is None else shape[dim]


@rule(*named("numel nelement"), silent=True)
def numel(func: Function, input: SpatialTensor) -> int:
    return math.prod(input.shape)


@rule(*getters("nbytes"), silent=True)
def nbytes(func: Function, input: SpatialTensor) -> int:
    return input.numel() * input.element_size()


@rule(Tensor.__len__, silent=True)
def length(func: Function, input: SpatialTensor) -> int:
    return input.shape[0]


@rule(*getters("grad _grad"), silent=True)
def read_gradient(func: Function, input: SpatialTensor) -> Tensor | None:
    grad = as_for_the_strip(func, input)
    return None if grad is None else wrap_gradient(grad, input._spec)


@rule(Tensor.grad.__set__, silent=True)  # type: ignore[union-attr]
def set_gradient(func: Function, input: SpatialTensor, grad: Tensor | None) -> None:
    as_for_the_strip(func, input, _gradient_for(input, grad))


@rule(Tensor.register_hook, silent=True)
def register_hook(func: Function, input: SpatialTensor, hook: Function) -> Any:
    strips = input._spec

    def on_whole(grad: Tensor) -> Tensor | None:
        changed = hook(wrap_gradient(grad, strips))
        return None if changed is None else strip_of("hook", changed, strips)

    return as_for_the_strip(func, input, on_whole)


@rule(Tensor.backward, silent=True)
def backward_from(func: Function, input: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
    run_backward(torch.autograd.backward, [input], [gradient], **options)


@rule(torch.autograd.backward, silent=True)
def run_backward(func: Function, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any) -> None:
    func(*_roots(tensors, grad_tensors), inputs=None if inputs is None else _edges(inputs), **options)


@rule(torch.autograd.grad, silent=True)
def gradients(
    func: Function, outputs: Any, inputs: Any, grad_outputs: Any = None, materialize_grads: bool = False, **options: Any
) -> tuple[Tensor | None, ...]:
    if options.get("is_grads_batched"):
        raise NotImplementedError("is_grads_batched does not work with a SpatialTensor. Loop over the gradients.")
    roots, seeds = _roots(outputs, grad_outputs)
    results = []
    for input, grad in zip(_listed(inputs), func(roots, _edges(inputs), seeds, **options), strict=True):
        if grad is None:
            results.append(torch.zeros_like(input) if materialize_grads else None)
        else:
            results.append(wrap_gradient(grad, input._spec) if isinstance(input, SpatialTensor) else grad)
    return tuple(results)


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, Sequence) else [tensors]


def _roots(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    """Plain arguments for the engine. Hiding the subclass instead would also hide it from layers that run again."""
    outputs = _listed(outputs)
    grads = [None] * len(outputs) if grads is None else _listed(grads)
    for index, (output, grad) in enumerate(zip(outputs, grads, strict=True)):
        if isinstance(output, SpatialTensor):
            if grad is None and output.numel() != 1:
                raise RuntimeError("A gradient can be left out only for a scalar. Reduce the SpatialTensor first.")
            # A reentrant checkpoint calls this with gradients off.
            with torch.enable_grad():
                outputs[index] = output.to_local()
            grads[index] = _gradient_for(output, torch.ones_like(output) if grad is None else grad)
        elif isinstance(grad, SpatialTensor):
            grads[index] = grad.full_tensor()
    return outputs, grads


def _gradient_for(tensor: SpatialTensor, grad: Tensor | None) -> Tensor | None:
    if grad is None:
        return None
    if grad.shape != tensor.shape:
        # The strip's own, as autograd passes for an output that was not used. It refuses any other shape itself.
        return grad.to_local() if isinstance(grad, SpatialTensor) else grad
    if isinstance(grad, SpatialTensor) and grad.split_dim != tensor.split_dim:
        grad = grad.full_tensor()
    return strip_of("backward", grad, tensor._spec)


def _edges(inputs: Any) -> list[Any]:
    return [as_for_the_strip(get_gradient_edge, x) if isinstance(x, SpatialTensor) else x for x in _listed(inputs)]


@rule(*getters("data real imag"), *named("detach contiguous clone resolve_conj resolve_neg pin_memory"))
@rule(
    *named("to type type_as cpu cuda double float half bfloat16 long int short char byte bool", [Tensor]), unary=False
)
def convert(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Another tensor among the arguments only lends its dtype and device."""
    args, kwargs = map_leaves((args, kwargs), Tensor, lambda t: t.new_empty(0) if isinstance(t, SpatialTensor) else t)
    if not isinstance(input, SpatialTensor):
        return func(input, *args, **kwargs)
    strip = input.to_local()
    result = func(strip, *args, **kwargs)
    if result is strip:
        # A strip can be contiguous where the whole is not. Writing to the result must then leave the input alone.
        may_be_luck = len(input._spec.own) <= 1 or as_for_the_strip(torch_compat.is_view, input)
        return input.clone() if func is Tensor.contiguous and may_be_luck else input
    return wrap(result, input._spec) if isinstance(result, Tensor) else result
