"""Gathering tensors whose shapes differ between ranks."""

from torch import Tensor

from fabricore.collectives.collective import Collective
from fabricore.collectives.groups import Group, checked_communicator, guarded_by_group
from fabricore.control.fingerprint import Call
from fabricore.ops import linear
from fabricore.ops.autograd import Origin

_OP = "gather_all_tensors"


@guarded_by_group
def gather_all_tensors(result: Tensor, group: Group = None) -> list[Tensor]:
    """Every rank's tensor, by rank. Any dimension may differ or be 0, and so may the number of dimensions.

    This rank's entry is `result` itself, with its autograd graph, and the others are detached. Each keeps its dtype,
    except that an empty one takes that of the entries with data. Fits a torchmetrics metric's `dist_sync_fn`.
    """
    communicator = checked_communicator(_OP, group, result)
    call = Call(_OP, "cpu" if result.is_cpu else result.device.type, linear.SAME_DEVICE_TYPE)
    return _with_empties_converted(communicator.all_gather_v(call, result)[0])


@guarded_by_group
def gather_copies(collective: Collective, tensor: Tensor, sync_grads: bool) -> list[Tensor]:
    """For `fabric.gather_all_tensors`, whose results are all new."""
    if sync_grads:
        origin = Origin(f"{_OP} with sync_grads")
        return _with_empties_converted(
            linear.all_gather(checked_communicator(origin.op, collective, tensor), origin, [tensor])
        )
    return [piece.clone() if piece is tensor else piece for piece in gather_all_tensors(tensor, collective)]


def _with_empties_converted(pieces: list[Tensor]) -> list[Tensor]:
    """A rank with no data cannot know its dtype, and `torch.cat` would turn everyone's labels into its floats."""
    if len({piece.dtype for piece in pieces}) == 1:
        return pieces
    dtypes = [piece.dtype for piece in pieces if piece.numel()]
    if not dtypes:
        return pieces
    return [piece if piece.numel() else piece.to(dtypes[0]) for piece in pieces]
