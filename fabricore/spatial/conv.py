"""Convolution of a strip.

The strip and its halos are saved apart. Saving them joined would double the activations, because the layer before
has usually saved the strip already.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fabricore.spatial import redistribute
from fabricore.spatial.geometry import Window, overlap
from fabricore.spatial.halos import over_windows, take_beside
from fabricore.spatial.shard_spec import ShardSpec, assemble, crop, plain, with_length

Sizes = int | Sequence[int]

# Halos that are this much thinner than the strip are cheaper to patch in than the strip is to copy.
_THIN = 8


class _Layer(NamedTuple):
    """The options of a convolution, with a value for each spatial axis, and which of those is split."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    axis: int

    def arguments(self, padding: int) -> tuple[Any, ...]:
        sides = with_length(self.padding, self.axis, padding)
        return self.stride, sides, self.dilation, False, [0] * len(sides), self.groups


class _Plan(NamedTuple):
    """One rank's ranges. `before` and `after` are its halos."""

    layer: _Layer
    window: Window
    before: range
    own: range
    after: range
    outputs: range

    @property
    def dim(self) -> int:
        return self.layer.axis + 2

    def own_padding(self) -> int | None:
        """The padding, if any, with which the strip alone gives all outputs, right but for those at the halos."""
        padding = self.own.start - self.window.reads(self.outputs).start
        room = len(self.own) + 2 * padding - self.window.extent
        fits = padding >= 0 and room >= 0 and room // self.window.stride + 1 == len(self.outputs)
        return padding if fits and _THIN * (len(self.before) + len(self.after)) < len(self.own) else None

    def pieces(self, strip: Tensor, halos: Tensor) -> list[tuple[range, Tensor]]:
        before, after = halos.split([len(self.before), len(self.after)], self.dim)
        return [(self.before, before), (self.own, strip), (self.after, after)]

    def border(self, halo: range, outputs: Tensor) -> tuple[Tensor, range]:
        """The part of the outputs that reads this halo, and all that it reads."""
        readers = overlap(self.window.readers(halo), self.outputs)
        return outputs.narrow(self.dim, readers.start - self.outputs.start, len(readers)), self.window.reads(readers)

    def all_reads(self) -> range:
        """A rank without outputs computes one from zeros, so that its graph is like the others'."""
        return self.window.reads(self.outputs) if self.outputs else range(-self.window.extent, 0)


def per_axis(name: str, sizes: Sizes, axes: int) -> list[int]:
    values = [sizes] if not isinstance(sizes, Sequence) else list(sizes)
    if len(values) not in (1, axes) or not all(hasattr(value, "__index__") for value in values):
        raise ValueError(f"{name} must be a whole number, or one for each of the {axes} spatial axes, not {sizes!r}.")
    return [int(value) for value in values] * (axes // len(values))


def convolve(
    strip: Tensor,
    strips: ShardSpec,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    divide: Callable[[ShardSpec, int], ShardSpec] = ShardSpec.resized,
) -> tuple[Tensor, ShardSpec]:
    """This rank's strip of the output, and how the output is cut, which `divide` decides from its length."""
    axes = weight.ndim - 2
    if strip.ndim == axes + 1:
        batch, batched = strip.unsqueeze(0), strips._replace(dim=strips.dim + 1)
        output, result = convolve(batch, batched, weight, bias, stride, padding, dilation, groups, divide)
        return output.squeeze(0).clone(), result._replace(dim=strips.dim)

    dim, axis = strips.dim, strips.dim - 2
    strides, dilations = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    sides, extra = _padding(padding, weight.shape[2:], strides, dilations)
    layer = _Layer(strides, sides, dilations, groups, axis)
    window = Window(weight.size(dim), strides[axis], sides[axis], dilations[axis])
    weight, bias = redistribute.share("convolution", strips.communicator, weight, bias)
    strip, weight, bias = _autocast(strip, weight, bias)

    # An empty batch makes torch check the arguments against the whole image, alike on every rank, at no cost.
    sizes = [size + more for size, more in zip(strips.whole_shape(strip)[2:], extra, strict=True)]
    with torch.no_grad():
        whole = torch.convolution(
            strip.new_empty(0, strip.size(1), *sizes), weight, bias, *layer.arguments(sides[axis])
        )
    result = divide(strips, whole.size(dim))
    if any(others := with_length(extra, axis, 0)):
        if strip.size(dim):
            strip = functional.pad(strip, [side for more in reversed(others) for side in (0, more)])
        else:
            # torch 2.6 refuses to pad a tensor along an empty axis, even by nothing.
            strip = strip.reshape(*strip.shape[:2], *with_length(sizes, axis, 0))

    if strip.is_complex():
        # These have no backward kernel of their own.
        def compute(inputs: Tensor, *_: range) -> Tensor:
            function = getattr(functional, f"conv{axes}d")
            return function(inputs, weight, bias, strides, with_length(sides, axis, 0), dilations, groups)  # type: ignore[no-any-return]

        return over_windows("convolution", strip, strips, result, window.reads, compute), result

    wanted = tuple(
        (overlap(reads, range(held.start)), overlap(reads, range(held.stop, strips.length)))
        for held, reads in zip(strips.bounds, map(window.reads, result.bounds), strict=True)
    )
    before, after = wanted[strips.collective.rank]
    op = f"convolution[{tuple(weight.shape)}, stride={strides}, padding={sides}, dilation={dilations}]"
    strip, halos = take_beside(op, strip, strips, wanted)
    plan = _Plan(layer, window, before, strips.own, after, result.own)
    return _Convolve.apply(plan, strip, halos, weight, bias), result


def _padding(
    padding: Sizes | str, kernel: Sequence[int], strides: list[int], dilations: list[int]
) -> tuple[list[int], list[int]]:
    """The padding on both sides of each axis, and how much more there is at its end."""
    if not isinstance(padding, str) or padding == "valid":
        return per_axis("padding", 0 if isinstance(padding, str) else padding, len(kernel)), [0] * len(kernel)
    if padding != "same":
        raise ValueError(f'padding must be "same", "valid" or whole numbers, not {padding!r}.')
    if set(strides) != {1}:
        raise ValueError(f'padding="same" needs a stride of 1, not {strides}. Give the padding as numbers.')
    totals = [dilation * (size - 1) for size, dilation in zip(kernel, dilations, strict=True)]
    return [total // 2 for total in totals], [total % 2 for total in totals]


def _autocast(strip: Tensor, *others: Any) -> Sequence[Any]:
    """Autocast does not reach into an autograd function's backward pass. Done first, it also halves the halos."""
    kind = strip.device.type
    if not torch.amp.is_autocast_available(kind) or not torch.is_autocast_enabled(kind):
        return strip, *others
    dtype = torch.get_autocast_dtype(kind)
    return [
        tensor.to(dtype) if tensor is not None and tensor.is_floating_point() and tensor.itemsize < 8 else tensor
        for tensor in (strip, *others)
    ]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, strip: Tensor, halos: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.plan = plan
        ctx.save_for_backward(strip, halos, weight)
        pieces, layer = plan.pieces(strip, halos), plan.layer

        def convolve_span(span: range) -> Tensor:
            return torch.convolution(assemble(pieces, span, plan.dim), weight, bias, *layer.arguments(0))

        if (padding := plan.own_padding()) is None:
            output = crop(convolve_span(plan.all_reads()), plan.dim, 0, len(plan.outputs))
        else:
            output = torch.convolution(strip, weight, bias, *layer.arguments(padding))
            for halo in filter(None, (plan.before, plan.after)):
                border, reads = plan.border(halo, output)
                border.copy_(convolve_span(reads))
        # Some kernels return a view, and autograd would then forbid an in-place activation.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: _Plan = ctx.plan
        strip, halos, weight = ctx.saved_tensors
        grad, pieces, dim = plain(grad), plan.pieces(strip, halos), plan.dim
        _, for_inputs, _, for_weight, for_bias = ctx.needs_input_grad

        def gradients(grad: Tensor, inputs: Tensor, padding: int, for_bias: bool) -> Any:
            mask = [for_inputs, for_weight, for_bias]
            options = plan.layer.arguments(padding)
            return torch.ops.aten.convolution_backward(grad, inputs, weight, [len(weight)], *options, mask)

        of_halos = []
        if (padding := plan.own_padding()) is None:
            reads = plan.all_reads()
            grad = grad if plan.outputs else assemble([(range(0), grad)], range(1), dim)
            of_strip, of_weight, of_bias = gradients(grad, assemble(pieces, reads, dim), 0, for_bias)
            if for_inputs:
                before, of_strip, after = (assemble([(reads, of_strip)], held, dim) for held, _ in pieces)
                of_halos = [before, after]
        else:
            # The output is a sum over the pieces, so each adds its own term to the gradients.
            of_strip, of_weight, of_bias = gradients(grad, strip, padding, for_bias)
            for halo, values in pieces[::2]:
                if halo:
                    border, reads = plan.border(halo, grad)
                    of_reads, more, _ = gradients(border, assemble([(halo, values)], reads, dim), 0, False)
                    of_weight = of_weight + more if for_weight else None
                    of_halos += [assemble([(reads, of_reads)], halo, dim)] if for_inputs else []
        return (
            None,
            of_strip if for_inputs else None,
            torch.cat(of_halos, dim) if of_halos else None,
            of_weight if for_weight else None,
            of_bias if for_bias else None,
        )
