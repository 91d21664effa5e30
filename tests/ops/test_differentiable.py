"""Each rank also plays all ranks in one process, in float64, and compares its own part."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fabricore import ops
from fabricore.collectives.groups import resolve_communicator
from fabricore.errors import DesyncError
from support import cpu_fabric, free_port, needs_torchscript, run_python, write_script


def draw(shape, *seeds):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(hash(seeds) % 2**31))


def collectives(fabric, group, ranks, rows):
    """Name: the shapes of member i's inputs, the call, and what member i should get of everyone's inputs."""
    n = len(ranks)

    def even(i):
        return [(rows, 3)]

    def uneven(i):
        return [[(rows, 3), (0, 2), (), (2, 1, 4)][i]]

    def nested(i):
        return [(), (rows, 3), (2,), ()]

    def stacks(xs):
        return [torch.stack(column) for column in zip(*xs, strict=True)]

    def reduction(op, fold):
        return (
            nested,
            lambda x: fabric.all_reduce(x, group, op, sync_grads=True),
            lambda xs, i: [fold(stack, 0) for stack in stacks(xs)],
        )

    def everything(xs, i):
        return [x[0] for x in xs]

    return {
        "all_reduce": (
            even,
            lambda x: [ops.differentiable_all_reduce(x[0], group)],
            lambda xs, i: [stacks(xs)[0].sum(0)],
        ),
        "all_gather": (even, lambda x: ops.differentiable_all_gather(x[0], group), everything),
        "uneven all_gather": (uneven, lambda x: ops.differentiable_all_gather(x[0], group), everything),
        "broadcast": (even, lambda x: [ops.differentiable_broadcast(x[0], ranks[-1], group)], lambda xs, i: xs[-1]),
        "broadcast from first": (
            even,
            lambda x: [ops.differentiable_broadcast(x[0], group=group)],
            lambda xs, i: xs[0],
        ),
        "reduce_scatter": (
            lambda i: [(rows * j, 2) for j in range(n)],
            lambda x: [ops.differentiable_reduce_scatter(x, group)],
            lambda xs, i: [sum(x[i] for x in xs)],
        ),
        "reduce_scatter of a tensor": (
            lambda i: [(2 * n, rows)],
            lambda x: [ops.differentiable_reduce_scatter(x[0], group)],
            lambda xs, i: [sum(x[0][2 * i : 2 * i + 2] for x in xs)],
        ),
        "all_to_all": (
            lambda i: [(i + 1, rows * j) for j in range(n)],
            lambda x: ops.differentiable_all_to_all(x, group),
            lambda xs, i: [x[i] for x in xs],
        ),
        "all_to_all of a tensor": (
            lambda i: [(2 * n, rows)],
            lambda x: [ops.differentiable_all_to_all(x[0], group)],
            lambda xs, i: [torch.cat([x[0][2 * i : 2 * i + 2] for x in xs])],
        ),
        "fabric.gather_all_tensors": (uneven, lambda x: fabric.gather_all_tensors(x[0], group, True), everything),
        "fabric.all_gather": (nested, lambda x: fabric.all_gather(x, group, True), lambda xs, i: stacks(xs)),
        "fabric sum": reduction("sum", torch.sum),
        "fabric mean": reduction("mean", torch.mean),
        "fabric min": reduction("min", torch.amin),
        "fabric max": reduction("max", torch.amax),
        "fabric product": reduction("product", torch.prod),
    }


def loss_of(member, outputs):
    """Linear on member 1, whose gradients are then constants in a second backward pass."""
    curved = (lambda t: t) if member == 1 else torch.sin
    return sum((curved(out) * draw(out.shape, member, k)).sum() for k, out in enumerate(outputs))


def gradients(loss, inputs, **options):
    return torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True, **options)


def check_all(fabric, group, ranks, rows):
    me = ranks.index(fabric.global_rank)
    for name, (shapes, call, expected) in collectives(fabric, group, ranks, rows).items():
        xs = [[draw(s, i, k, 9).requires_grad_() for k, s in enumerate(shapes(i))] for i in range(len(ranks))]
        everyones = [x for inputs in xs for x in inputs]
        total = sum(loss_of(i, expected(xs, i)) for i in range(len(ranks)))
        penalty = sum(g.square().sum() for g in gradients(total, everyones, create_graph=True))
        wanted = expected(xs, me), gradients(total, xs[me], retain_graph=True), gradients(penalty, xs[me])

        mine = [x.detach().to(fabric.device).requires_grad_() for x in xs[me]]
        outputs = [out.cpu() for out in call(mine)]
        first = gradients(loss_of(me, outputs), mine, create_graph=True)
        second = gradients(sum(g.square().sum() for g in first), mine)
        assert_close(
            (outputs, first, second), wanted, check_device=False, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.distributed(world_size=[1, 2, 3, 4])
@pytest.mark.slow_unless("world_size=1", "world_size=3")
def test_values_and_gradients_of_two_orders_match_one_process(fabric, transport):
    for rows in (2, 5000):
        check_all(fabric, None, list(range(fabric.world_size)), rows)


@pytest.mark.distributed(world_size=4)
def test_subgroup_without_rank_0(fabric):
    for group in (fabric.new_group([1, 3]), dist.new_group([1, 3])):
        if fabric.global_rank in (1, 3):
            check_all(fabric, group, [1, 3], 2)
        else:
            with pytest.raises(ValueError, match="Only members"):
                ops.differentiable_all_gather(torch.ones(1), group)


@pytest.mark.gpu
@pytest.mark.distributed(world_size=2, accelerator="cuda")
def test_on_gpus(fabric):
    check_all(fabric, None, [0, 1], 5000)


def test_one_process_returns_the_input():
    x = torch.ones(2, requires_grad=True)
    for function in (ops.differentiable_all_reduce, ops.differentiable_broadcast, ops.differentiable_reduce_scatter):
        assert function(x) is x
    assert ops.differentiable_all_to_all(x) is x
    for (only,) in (ops.differentiable_all_gather(x), ops.gather_all_tensors(x), ops.differentiable_all_to_all([x])):
        assert only is x


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
@pytest.mark.distributed(world_size=3)
@needs_torchscript
def test_agrees_with_fvcore(fabric):
    from fvcore.nn import distributed as fvcore

    for name in ("differentiable_all_reduce", "differentiable_all_gather"):
        results = []
        for library in (ops, fvcore):
            x = draw((4, 3), fabric.global_rank).requires_grad_()
            out = getattr(library, name)(x)
            results.append((out, gradients(loss_of(fabric.global_rank, out), x)))
        assert_close(*results)


@pytest.mark.distributed(world_size=2)
def test_incoming_gradients_and_inputs_stay_as_they_were(fabric):
    for name, (shapes, call, _) in collectives(fabric, None, [0, 1], 3).items():
        inputs = [torch.ones(shape, requires_grad=True) for shape in shapes(fabric.global_rank)]
        outputs = call(inputs)
        incoming = [torch.full_like(out, 3.0) for out in outputs]
        torch.autograd.backward(outputs, incoming)
        assert all((grad == 3).all() for grad in incoming), name
        assert all((x == 1).all() for x in inputs), name


@pytest.mark.distributed(world_size=2)
def test_a_rank_whose_input_needs_no_gradient_still_sends_its_own(fabric):
    calls = {
        ops.differentiable_all_reduce: 3.0,
        ops.differentiable_broadcast: 3.0,
        lambda x: sum(ops.differentiable_all_gather(x)): 3.0,
        lambda x: fabric.all_gather({"x": x}, sync_grads=True)["x"]: 3.0,
        lambda x: fabric.all_reduce({"x": x}, sync_grads=True)["x"]: 1.5,
    }
    for call, expected in calls.items():
        x = torch.ones(2, requires_grad=fabric.global_rank == 0)
        (call(x).sum() * (fabric.global_rank + 1)).backward()
        assert x.grad is None if fabric.global_rank else x.grad.tolist() == [expected] * 2
        assert not call(x.detach()).requires_grad


@pytest.mark.distributed(world_size=2)
def test_results_can_be_changed_in_place_and_recomputed(fabric):
    def block(x):
        a, b = fabric.all_reduce([x.sum(), x.prod()], reduce_op="sum", sync_grads=True)
        return ops.differentiable_all_gather(x)[0].mul_(2).sin().sum() + a.mul_(3) + b.square()

    x = torch.tensor([1.0, 2.0], requires_grad=True)
    expected = 6 + 16 * torch.tensor([2.0, 1.0]) + (4 * (2 * x).cos() if fabric.global_rank == 0 else 0)
    assert_close(gradients(block(x), x)[0], expected)
    assert_close(gradients(checkpoint(block, x, use_reentrant=False), x)[0], expected)


@pytest.mark.distributed(world_size=3)
def test_backward_of_a_gather_sends_each_piece_only_to_its_owner(fabric):
    x = torch.ones(100_000 * (fabric.global_rank + 1), requires_grad=True)
    loss = torch.cat(ops.differentiable_all_gather(x)).sum()
    transport, received = resolve_communicator(fabric.strategy.collective).transport, []
    move = transport.send_recv

    def counting(sends, recvs):
        received.extend(span.size for spans in recvs.values() for span in spans)
        move(sends, recvs)

    transport.send_recv = counting
    loss.backward()
    assert sum(received) == 2 * x.nbytes
    assert (x.grad == 3).all()


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.distributed(world_size=2)
def test_inside_compiled_code(fabric):
    @torch.compile(backend="eager")
    def loss(x):
        return ops.differentiable_all_reduce(torch.cat(ops.differentiable_all_gather(x * 2)).sum() + 1) * 3

    x = torch.ones(50_000, requires_grad=True)
    assert (gradients(loss(x), x)[0] == 24).all()


def test_backward_through_different_collectives_is_an_error():
    def run(fabric):
        x = torch.ones(2, requires_grad=True)
        results = [ops.differentiable_all_reduce(x), ops.differentiable_all_reduce(2 * x)]
        results[fabric.global_rank].sum().backward()

    with pytest.raises(DesyncError, match=r"(?s)all_reduce\.backward\(of collective.*loss must depend"):
        cpu_fabric().launch(run)


@pytest.mark.distributed(world_size=2)
def test_bad_arguments_raise_on_every_rank(fabric):
    good = torch.ones(2)
    with pytest.raises(TypeError, match=r"rank 1.*expected a tensor"):
        ops.differentiable_all_gather([good, "text"][fabric.global_rank])
    with pytest.raises(ValueError, match="2 equal pieces"):
        ops.differentiable_reduce_scatter(torch.ones(3))
    with pytest.raises(ValueError, match="each of the 2 ranks"):
        ops.differentiable_all_to_all([good])
    with pytest.raises(ValueError, match="src=5"):
        ops.differentiable_broadcast(good, 5)
    assert ops.differentiable_all_reduce(good).tolist() == [2, 2]


@pytest.mark.slow
def test_in_a_torchrun_script_without_a_fabric(tmp_path):
    script = """
        import torch
        import torch.distributed as dist
        from fabricore import ops

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        x = torch.ones(rank + 1, requires_grad=True)
        loss = torch.cat(ops.differentiable_all_gather(x)).sum() * (rank + 1)
        ops.differentiable_all_reduce(loss).backward()
        grads = ops.gather_all_tensors(x.grad, dist.new_group([0, 1]))
        if rank == 0:
            print([grad.tolist() for grad in grads])
        dist.destroy_process_group()
    """
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = run_python("-m", "torch.distributed.run", *options, write_script(tmp_path, script))
    assert done.stdout == "[[6.0], [6.0, 6.0]]\n"
