"""The torch.distributed backend. The reference is gloo, in a group of the same ranks."""

import os
import re
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing import assert_close

from fabricore.errors import CollectiveTimeoutError, DesyncError, RankDiedError
from fabricore.strategies import DDPStrategy, ModelParallelStrategy
from recipes import batch, follow_the_reference, make_net, sgd, split_blocks, weights
from support import cpu_fabric, free_port, needs_torch, run_python, wait_until, write_script

ON_BACKEND = DDPStrategy(process_group_backend="fabricore")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def every_collective(group, async_op):
    """Each call's outputs, by name."""
    me, size, last = group.rank(), group.size(), dist.get_process_group_ranks(group)[-1]
    options, results, works = {"group": group, "async_op": async_op}, {}, []

    def data(*shape, salt=0):
        return torch.randint(1, 4, shape, generator=torch.Generator().manual_seed(10 * me + salt)).float()

    def record(name, outputs, call, *args, **kwargs):
        results[name] = outputs
        works.append(call(*args, **kwargs, **options))

    def blanks(*shape):
        return [torch.zeros(shape) for _ in range(size)]

    is_root = me == size - 1
    for length in (3, 300_000):
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
            record(f"all_reduce {op} {length}", x := data(length), dist.all_reduce, x, op)
        record(f"broadcast {length}", x := data(length), dist.broadcast, x, last)
        record(f"all_gather {length}", out := blanks(length), dist.all_gather, out, data(length))
    record("complex", x := data(3) * 1j, dist.all_reduce, x)
    record("sparse", x := torch.eye(size)[me].to_sparse(), dist.all_reduce, x)
    x = data(3)
    record("reduce", x if is_root else [], dist.reduce, x, last)
    record("gather", out := blanks(3) if is_root else [], dist.gather, data(3), out or None, last)
    record("scatter", x := torch.zeros(3), dist.scatter, x, list(data(size, 3)) if is_root else None, last)
    record("into_tensor", x := torch.zeros(size * 2, 3), dist.all_gather_into_tensor, x, data(2, 3))
    record("from_tensor", x := torch.zeros(2, 3), dist.reduce_scatter_tensor, x, data(size * 2, 3))
    record("all_to_all_single", x := torch.zeros(size * 2), dist.all_to_all_single, x, data(size * 2))
    sizes = [rank + 1 for rank in range(size)]
    x = torch.zeros(size * (me + 1), 2)
    record("splits", x, dist.all_to_all_single, x, data(sum(sizes), 2), [me + 1] * size, sizes)
    record("coalesced", out := [data(2), data(3, salt=1)], dist.all_reduce_coalesced, out)
    out = [[torch.zeros(2), torch.zeros(3)] for _ in range(size)]
    record("gather coalesced", out, dist.all_gather_coalesced, out, [data(2), data(3)])
    record("barrier", [], dist.barrier)
    for work in reversed(works if async_op else []):
        work.wait()
    results["sparse"] = results["sparse"].to_dense()
    with dist._coalescing_manager(group):
        for x in results.setdefault("manager", [data(2), data(4)]):
            dist.all_reduce(x, group=group)
    dist.all_gather_object(results.setdefault("objects", [None] * size), me, group)
    results["functional"] = [
        functional.all_reduce(data(3), "sum", group) + 0,
        functional.all_gather_tensor(data(2, 3), 1, group) + 0,
        functional.reduce_scatter_tensor(data(size, 3), "sum", 0, group) + 0,
        functional.all_to_all_single(data(size), None, None, group) + 0,
        functional.broadcast(data(3), 0, group) + 0,
    ]
    return results


@pytest.mark.distributed(world_size=3, strategy=ON_BACKEND)
def test_every_collective_equals_gloo(fabric, transport):
    assert dist.get_backend() == "fabricore"
    for ranks in ([0, 1, 2], [0, 2]):
        ours, gloo = dist.new_group(ranks), dist.new_group(ranks, backend="gloo")
        if fabric.global_rank in ranks:
            expected = every_collective(gloo, False)
            for async_op in (False, True):
                assert_close(every_collective(ours, async_op), expected)
        dist.destroy_process_group(ours)
    follow_the_reference(fabric)


@pytest.mark.distributed(world_size=2, strategy=ON_BACKEND)
def test_calls_that_gloo_lacks(fabric):
    me = fabric.global_rank
    dist.all_gather(parts := [torch.zeros(1), torch.zeros(2)], torch.full((me + 1,), me + 1.0))
    assert torch.cat(parts).tolist() == [1, 2, 2]
    dist.all_to_all(parts := [torch.zeros(1), torch.zeros(1)], list(torch.tensor([[0.0], [1.0]]) + 10 * me))
    assert torch.cat(parts).tolist() == [me, 10 + me]
    dist.reduce_scatter(mean := torch.zeros(1), list(torch.tensor([[2.0], [4.0]]) * me), dist.ReduceOp.AVG)
    assert mean.item() == me + 1


@pytest.mark.distributed(world_size=3, strategy=ON_BACKEND)
def test_point_to_point_calls_match_in_any_order(fabric):
    me, left, right = fabric.global_rank, (fabric.global_rank - 1) % 3, (fabric.global_rank + 1) % 3
    sends = [dist.isend(torch.full((size,), me + tag + 0.5), right, tag=tag) for tag, size in enumerate([0, 2, 10**6])]
    dist.barrier()
    for tag, size in reversed(list(enumerate([0, 2, 10**6]))):
        arrived = torch.zeros(size)
        assert dist.recv(arrived, tag=tag) == left
        assert_close(arrived, torch.full((size,), left + tag + 0.5))
    assert all(send.wait() and send.is_completed() for send in sends)
    arrived = torch.zeros(2, 2)
    batch = [dist.P2POp(dist.isend, torch.ones(2) * me, right), dist.P2POp(dist.irecv, arrived[:, 0], left)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    assert arrived.tolist() == [[left, 0]] * 2


def plain_ddp(hook):
    def train(group):
        model = make_net()
        ddp, optimizer = nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=1e-4), sgd(model)
        if hook == "power":
            state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=0.1)
            # On gloo, this hook works with one bucket only.
            ddp = nn.parallel.DistributedDataParallel(model := make_net(), process_group=group)
            optimizer = sgd(model)
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif hook is not None:
            ddp.register_comm_hook(group, hook)
        return steps(ddp, optimizer, group)

    return train


def steps(model, optimizer, group, shares=2):
    for step in range(4):
        optimizer.zero_grad()
        x, y = batch(step, group.rank() % shares, shares)
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return weights(model)


def sharded(group):
    from torch.distributed.fsdp import fully_shard

    model, mesh = make_net(), DeviceMesh.from_group(group, "cpu")
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    return model


def fully_sharded(group):
    model = sharded(group)
    return steps(model, sgd(model), group)


def tensor_parallel(group):
    model = split_blocks(make_net(), {"tensor_parallel": DeviceMesh.from_group(group, "cpu")})
    return steps(model, sgd(model), group, shares=1)


def zero(group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(make_net(), process_group=group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, lr=0.01)
    trained = steps(model, optimizer, group)
    optimizer.consolidate_state_dict()
    return trained, optimizer.state_dict()["state"] if group.rank() == 0 else {}


def pipeline(group):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    net, (x, y) = make_net(), batch(0)
    part = (net.blocks, net.head)[group.rank()]
    stage = PipelineStage(part, group.rank(), 2, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    schedule.step(x) if group.rank() == 0 else schedule.step(target=y)
    return [parameter.grad for parameter in part.parameters()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.distributed(world_size=2, strategy=ON_BACKEND)
def test_torchs_own_parallelisms_equal_those_on_gloo(fabric, tmp_path):
    import torch.distributed.checkpoint as dcp

    gloo = dist.new_group(backend="gloo")
    ddps = [plain_ddp(hook) for hook in (None, default_hooks.fp16_compress_hook, "power")]
    for train in (*ddps, tensor_parallel, zero):
        assert_close(train(dist.group.WORLD), train(gloo), rtol=1e-3, atol=1e-4, msg=lambda text: f"{train}: {text}")  # noqa: B023
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data_parallel", "tensor_parallel"))
    assert dist.get_backend(mesh.get_group(1)) == "fabricore"
    dcp.save(split_blocks(make_net(), mesh).state_dict(), checkpoint_id=tmp_path)
    loaded = split_blocks(make_net(1), mesh)
    dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)
    assert_close(weights(loaded), weights(make_net()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "train",
    [
        pytest.param(pipeline, marks=needs_torch("2.13", "a pipeline hangs or aborts on gloo itself")),
        pytest.param(fully_sharded, marks=needs_torch("2.9", "FSDP does not run on a CPU")),
    ],
)
@pytest.mark.distributed(world_size=2, strategy=ON_BACKEND)
def test_pipelines_and_sharding_equal_those_on_gloo(fabric, train):
    assert_close(train(dist.group.WORLD), train(dist.new_group(backend="gloo")), rtol=1e-3, atol=1e-4)


FAULTS = {
    "shape": (lambda me: dist.all_reduce(torch.ones(2 + me)), DesyncError),
    "op": (lambda me: dist.broadcast(torch.ones(1), 0) if me else dist.barrier(), DesyncError),
    "asynchronous": (lambda me: dist.all_reduce(torch.ones(2 + me), async_op=True).wait(), DesyncError),
    "message": (lambda me: dist.recv(torch.ones(1), 0) if me else dist.send(torch.ones(2), 1), DesyncError),
    "both receive": (lambda me: dist.recv(torch.ones(1), 1 - me), DesyncError),
    "receive and sum": (lambda me: dist.recv(torch.ones(1), 0) if me else dist.all_reduce(torch.ones(1)), DesyncError),
    "death": (lambda me: os.kill(os.getpid(), signal.SIGKILL) if me else dist.recv(torch.ones(1), 1), RankDiedError),
    "late": (lambda me: time.sleep(60) if me else dist.irecv(torch.ones(1), 1).wait(), CollectiveTimeoutError),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_named(fault):
    action, kind = FAULTS[fault]
    with pytest.raises(kind) as caught:
        cpu_fabric(2, ON_BACKEND, timeout=1 if fault == "late" else 60).launch(lambda f: action(f.global_rank))
    assert kind is not DesyncError or str(caught.value).count("test_backend.py:") == 2


def test_dtensor_calls_on_a_strategys_mesh_are_checked():
    def job(fabric):
        model = fabric.setup(make_net())
        assert dist.get_backend() == "gloo"
        model.blocks[0].up.weight.full_tensor().sum() if fabric.is_global_zero else fabric.barrier()

    with pytest.raises(DesyncError, match="all_gather"):
        cpu_fabric(2, ModelParallelStrategy(split_blocks), timeout=5).launch(job)


def test_under_torchrun_without_a_fabric(tmp_path):
    source = """
        import os, threading, torch, torch.distributed as dist
        import fabricore

        fabricore.register_backend()
        fabricore.register_backend()
        for attempt in range(2):
            dist.init_process_group("fabricore")
            total = torch.ones(1)
            dist.all_reduce(total, group=dist.new_group([0, 1]), async_op=True).wait()
            try:
                dist.all_reduce(torch.ones(1 + attempt * dist.get_rank()))
            except fabricore.errors.DesyncError as error:
                total += str(error).count("script.py:")
            dist.destroy_process_group()
            os.write(1, f"total {total.item():g}, threads {threading.active_count()}\\n".encode())
    """
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    done = run_python(*launcher, "--master-addr=127.0.0.1", write_script(tmp_path, source))
    totals, threads = zip(*re.findall(r"total (\d+), threads (\d+)", done.stdout), strict=True)
    assert sorted(totals) == ["2", "2", "4", "4"]
    # torch 2.6 does not tell a group that it is destroyed, so its threads last until the next one is made.
    assert len(set(threads)) == 1 and (threads[0] == "1" or torch.__version__ < "2.7")


def test_asynchronous_calls_keep_torchs_contract():
    def work(fabric):
        me = fabric.global_rank

        def late_call(tensor):
            time.sleep(0.5 * me)
            return dist.all_reduce(tensor, async_op=True)

        with functional.allow_inflight_collective_as_graph_input_ctx():
            late_call(total := torch.ones(1))
            assert torch.ops._c10d_functional.wait_tensor(total).item() == 2
            late_call(total).wait()
            assert torch._C._distributed_c10d._get_work_registry_size() == 0
        # The second call is still queued when its tensor is transposed.
        first, square = late_call(torch.ones(1)), torch.arange(4.0).view(2, 2)
        second = dist.all_reduce(square, async_op=True)
        if me == 0:
            square.t_()
            with pytest.raises(RuntimeError, match="still under way"):
                first.wait(timedelta(seconds=0.01))
        assert second.wait(timedelta(seconds=60)) and first.is_success()
        assert (square if me else square.t()).tolist() == [[0, 2], [4, 6]]

        group = dist.new_group(timeout=timedelta(seconds=60))
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5), group)
        if me == 0:
            call = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            wait_until(call.is_completed, timeout=30)
            assert not call.is_success() and isinstance(call.exception(), CollectiveTimeoutError)
        dist.barrier()

    cpu_fabric(2, ON_BACKEND).launch(work)


def test_rare_forms_of_calls_work_or_raise():
    def work(fabric):
        me, world = fabric.global_rank, dist.group.WORLD
        for length in (3, 3_000_000):
            dist.all_reduce_coalesced([twice := torch.ones(length), twice])
            assert twice.unique().tolist() == [2]
        world.reduce(total := torch.ones(1), 0).wait()
        world.reduce(most := torch.tensor([1.0 + me]), 0, dist.ReduceOp.MAX).wait()
        assert me or total == most == 2
        dist.all_to_all_single(strided := torch.zeros(2, 2).t(), torch.arange(4.0).view(2, 2) + 10 * me)
        assert strided.tolist() == [[2 * me, 2 * me + 1], [10 + 2 * me, 11 + 2 * me]]
        with pytest.raises(NotImplementedError, match="new_group"):
            world.split_group([0, 1])
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
        with model.join(divide_by_initial_world_size=False):
            for _ in range(1 + me):
                model.zero_grad()
                model(torch.ones(1)).backward()
                assert model.module.weight.grad == 1

    cpu_fabric(2, ON_BACKEND).launch(work)


@pytest.mark.slow
def test_a_plain_ddp_model_can_be_compiled():
    def work(fabric):
        model = torch.compile(nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), backend="eager")
        for _ in range(2):
            model(torch.ones(1) + fabric.global_rank).backward()
        return model.module.weight.grad.item()

    assert cpu_fabric(2, ON_BACKEND).launch_all(work) == [3, 3]


def with_accelerate(model, samples, folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(samples, 2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for inputs in loader:
        accelerator.backward(model(**inputs).loss)
        optimizer.step(), optimizer.zero_grad()
    return accelerator.num_processes


def with_trainer(model, samples, folder):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(folder, per_device_train_batch_size=2, num_train_epochs=1, use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=samples, eval_dataset=samples)
    trainer.train(), trainer.evaluate()
    return arguments.world_size


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train", [with_accelerate, with_trainer])
def test_other_libraries_train_in_the_group_that_they_find(train, tmp_path):
    def work(fabric):
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=9))
        samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(9, (12, 4))]
        before = dist.group.WORLD._get_sequence_number_for_group()
        assert train(model, samples, str(tmp_path)) == 2
        assert dist.group.WORLD._get_sequence_number_for_group() >= before + 3
        return dist.get_backend(), model.state_dict()

    (name, ours), (_, on_gloo) = (
        cpu_fabric(2, DDPStrategy(process_group_backend=backend)).launch(work) for backend in ("fabricore", "gloo")
    )
    assert name == "fabricore"
    torch.testing.assert_close(ours, on_gloo)
