import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from fabricore.ops import Broadcast, Gather, ReduceAddCoalesced, Scatter
from support import needs_two_gpus

CPUS = ["cpu", torch.device("cpu"), -1]


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda *xs: Broadcast.apply(CPUS, *xs), [(2,), (), (1, 2)]),
        (lambda *xs: ReduceAddCoalesced.apply("cpu", 2, *xs), [(2,), ()] * 3),
        (lambda *xs: Gather.apply("cpu", -1, *xs), [(2, 1), (2, 0), (2, 2)]),
        (lambda x: Scatter.apply(CPUS, [1, 0, 2], 1, x), [(2, 3)]),
        (lambda x: Scatter.apply(CPUS, None, 0, x), [(4,)]),
    ],
)
def test_gradients_match_finite_differences(function, shapes, dtype):
    inputs = leaves(*shapes, dtype=dtype)
    assert gradcheck(function, inputs) and gradgradcheck(function, inputs)


def mixed():
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    return [torch.randn(3), torch.arange(4), torch.randn(30_000), image, torch.randn(2, 2), torch.randn(3, 2).T.half()]


def test_broadcast_makes_independent_copies():
    inputs = mixed()
    originals = [x.clone() for x in inputs]
    copies = Broadcast.apply(CPUS, *inputs)
    assert_close(copies, originals * 3, check_stride=True)
    for copy in copies:
        copy += 1
    assert_close(copies, [x + 1 for x in originals] * 3)
    assert_close(inputs, originals)
    assert Broadcast.apply(CPUS) == ()


def test_small_tensors_are_copied_together():
    copies = Broadcast.apply(["cpu"], *mixed())
    storages = [copy.untyped_storage().data_ptr() for copy in copies]
    assert storages[0] == storages[4] and len(set(storages)) == 5


def test_reduce_add():
    rows = [mixed() for _ in range(3)]
    totals = ReduceAddCoalesced.apply("cpu", 6, *rows[0], *rows[1], *rows[2])
    expected = [sum(x.double() for x in column).to(column[0].dtype) for column in zip(*rows, strict=True)]
    assert_close(totals, expected)
    sparse = torch.eye(2).to_sparse()
    assert_close(ReduceAddCoalesced.apply("cpu", 1, sparse, torch.ones(2, 2), sparse)[0], 2 * torch.eye(2) + 1)


def test_constants_stay_constants_and_unused_inputs_get_no_gradient():
    used, unused = leaves((2,), (2,))
    constant = torch.ones(2, dtype=torch.float64)
    copies = Broadcast.apply(CPUS[:2], used, constant, unused)
    assert [copy.requires_grad for copy in copies] == [True, False, True] * 2
    copies[3].mul_(2).sum().backward()
    assert used.grad.tolist() == [2, 2] and unused.grad is None
    totals = ReduceAddCoalesced.apply("cpu", 2, constant, constant, used, constant)
    assert [total.requires_grad for total in totals] == [True, False]


def test_scatter_and_gather_undo_each_other():
    x = torch.arange(10.0).view(2, 5)
    for sizes, expected in ((None, [2, 2, 1]), ([4, 0, 1], [4, 0, 1])):
        chunks = Scatter.apply(CPUS, sizes, 1, x)
        assert [chunk.size(1) for chunk in chunks] == expected
        assert torch.equal(Gather.apply("cpu", 1, *chunks), x)
        assert chunks[0].data_ptr() != x.data_ptr()


def test_gather_of_scalars_is_a_vector():
    inputs = leaves((), ())
    with pytest.warns(UserWarning, match="scalars"):
        vector = Gather.apply("cpu", 0, *inputs)
    assert torch.equal(vector, torch.stack(inputs))
    vector.backward(torch.tensor([2.0, 3.0]))
    assert [x.grad.tolist() for x in inputs] == [2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: Scatter.apply(CPUS, [1, 1, 2], 0, x), "sum to 3"),
        (lambda x: Scatter.apply(CPUS, [3], 0, x), "each of the 3 devices"),
        (lambda x: Scatter.apply(CPUS, None, 0, x[0]), "0-dim"),
        (lambda x: Broadcast.apply([], x), "at least one device"),
        (lambda x: Broadcast.apply("cpu", x), "list of devices"),
        (lambda x: Broadcast.apply(CPUS, [x]), "separate arguments"),
        (lambda x: ReduceAddCoalesced.apply("cpu", 2, x, x, x), "got 3"),
        (lambda x: ReduceAddCoalesced.apply("cpu", 1, x, x[:1]), "alike on every device"),
        (lambda x: Gather.apply("cpu", 0, x, x[0]), "shapes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(3))


@pytest.mark.gpu
def test_a_copy_from_the_host_is_complete_before_the_callers_stream_reads_it():
    host = torch.arange(2**24, dtype=torch.float64).pin_memory().requires_grad_()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            total = sum(chunk.sum().cpu() for chunk in Scatter.apply([0, "cpu", "cuda:0"], None, 0, host))
            assert total == host.sum()
        total.backward()
    assert (host.grad == 1).all()


@pytest.mark.gpu
@needs_two_gpus
def test_between_gpus():
    x = torch.ones(3, device="cuda:1", requires_grad=True)
    copies = Broadcast.apply([0, 1, "cpu"], x)
    assert [str(copy.device) for copy in copies] == ["cuda:0", "cuda:1", "cpu"]
    Gather.apply(0, 0, *copies).sum().backward()
    assert_close(x.grad, torch.full_like(x, 3))
