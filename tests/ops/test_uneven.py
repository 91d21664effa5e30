import pytest
import torch
from torch.testing import assert_close

from fabricore import ops
from fabricore.collectives.groups import resolve_communicator

DTYPES = "bool uint8 int16 uint16 int64 float8_e4m3fn float16 bfloat16 float32 float64 complex64".split()
SHAPES = [
    [(2, 3), (4, 1), (1, 5), (3, 3)],
    [(), (), (), ()],
    [(0, 3), (2, 0), (2, 2), (0,)],
    [(), (3,), (0,), (1, 2, 3)],
    [(0,), (0,), (0,), (0,)],
    [(700, 900), (2, 2), (0, 1), (40_000, 1)],
]


def piece(shape, dtype, rank):
    return torch.randint(0, 9, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def same(actual, expected):
    assert [(t.dtype, t.shape) for t in actual] == [(t.dtype, t.shape) for t in expected]
    assert all(torch.equal(a.to(torch.cdouble), b.to(torch.cdouble)) for a, b in zip(actual, expected, strict=True))


@pytest.mark.distributed(world_size=[1, 2, 4])
def test_any_shapes_in_any_dtype(fabric, transport):
    for shapes in SHAPES:
        for name in DTYPES if shapes is not SHAPES[-1] else ["int16"]:
            pieces = [piece(shapes[rank], getattr(torch, name), rank) for rank in range(fabric.world_size)]
            same(ops.gather_all_tensors(pieces[fabric.global_rank]), pieces)
    views = [piece((3, rank + 2), torch.complex64, rank).add(1j).conj().T[1:] for rank in range(fabric.world_size)]
    with torch.inference_mode():
        same(fabric.gather_all_tensors(views[fabric.global_rank]), views)


@pytest.mark.distributed(world_size=2)
def test_only_the_local_entry_keeps_its_graph(fabric):
    x = torch.ones(fabric.global_rank + 1, requires_grad=True)
    for gather in (ops.gather_all_tensors, fabric.gather_all_tensors):
        pieces = gather(x)
        assert [piece.requires_grad for piece in pieces] == [rank == fabric.global_rank for rank in (0, 1)]
        assert (torch.autograd.grad(torch.cat(pieces).sum(), x)[0] == 1).all()
    assert ops.gather_all_tensors(x)[fabric.global_rank] is x
    assert fabric.gather_all_tensors(x)[fabric.global_rank].data_ptr() != x.data_ptr()


@pytest.mark.distributed(world_size=3)
def test_entries_keep_their_dtype_unless_empty(fabric):
    mine = [torch.tensor([]), torch.tensor([2**40 + 1]), torch.tensor([0.5])][fabric.global_rank]
    same(ops.gather_all_tensors(mine), [torch.tensor([]).long(), torch.tensor([2**40 + 1]), torch.tensor([0.5])])


@pytest.mark.distributed(world_size=2)
def test_nothing_is_padded(fabric):
    transport, sent = resolve_communicator(fabric.strategy.collective).transport, []
    spread = transport.all_gather_v

    def counting(mine, *others):
        sent.extend(span.size for span in mine)
        spread(mine, *others)

    transport.all_gather_v = counting
    mine = torch.ones((20_000, 1) if fabric.global_rank else (1, 30_000))
    assert [t.shape for t in ops.gather_all_tensors(mine)] == [(1, 30_000), (20_000, 1)]
    assert sent == [mine.nbytes]


@pytest.mark.filterwarnings("ignore:.*called before the ``update`` method")
@pytest.mark.distributed(world_size=2)
def test_with_torchmetrics(fabric):
    import torchmetrics
    from torchmetrics.utilities.distributed import gather_all_tensors

    for shapes in SHAPES[:3]:
        mine = piece(shapes[fabric.global_rank], torch.float32, fabric.global_rank)
        same(ops.gather_all_tensors(mine), gather_all_tensors(mine))

    torch.manual_seed(0)
    scores, labels = torch.randn(11, 3).softmax(1), torch.arange(11) % 3
    metrics = [
        (lambda **options: torchmetrics.AUROC("multiclass", num_classes=3, **options), (scores, labels)),
        (lambda **options: torchmetrics.Accuracy("multiclass", num_classes=3, **options), (scores, labels)),
        (torchmetrics.MeanSquaredError, (scores[:, 0], scores[:, 1])),
        (torchmetrics.MaxMetric, (scores.double(),)),
        (torchmetrics.CatMetric, (scores,)),
    ]
    for cut in (0, 4, 11):
        rows = slice(cut, None) if fabric.global_rank else slice(cut)
        for make, data in metrics:
            alone, shared = make(sync_on_compute=False), make(dist_sync_fn=ops.gather_all_tensors)
            alone.update(*data)
            if len(data[0][rows]):
                shared.update(*(column[rows] for column in data))
            assert_close(shared.compute(), alone.compute())
