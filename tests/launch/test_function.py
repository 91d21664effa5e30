"""`launch(fn)`: what ranks start with, what comes back, and what is left."""

import atexit
import functools
import importlib
import importlib.util
import ipaddress
import multiprocessing
import os
import random
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fabricore
from fabricore import Fabric
from fabricore._utils import torch_compat
from fabricore.errors import FabricoreError, SerializationError
from fabricore.launch.forkserver.client import idle_server_pid
from fabricore.testing import assert_no_leaks
from support import cpu_fabric, free_port, is_alive, run_python, wait_until


@pytest.fixture(params=["ddp", "ddp_fork"])
def strategy(request):
    return request.param


def describe_rank(fabric):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")
    ranks = (fabric.global_rank, fabric.local_rank, fabric.node_rank, fabric.world_size, fabric.is_global_zero)
    return ranks, [os.environ[name] for name in names], dist.get_rank(), fabric.device


@pytest.mark.parametrize(
    "name", ["ddp", "ddp_spawn", "ddp_notebook", "ddp_fork", "ddp_find_unused_parameters_true", "auto"]
)
def test_results_come_back_by_rank(name):
    fabric = cpu_fabric(3, name)
    expected = [((r, r, 0, 3, r == 0), [str(r), str(r), "3", "127.0.0.1"], r, torch.device("cpu")) for r in range(3)]
    assert fabric.launch_all(describe_rank) == expected
    assert fabric.launch(lambda fabric, a, b=0: a + b + fabric.global_rank, 1, b=2) == 3


def test_one_process_runs_here():
    fabric = Fabric(accelerator="cpu")
    assert fabric.launch_all(lambda same: (os.getpid(), same is fabric)) == [(os.getpid(), True)]
    assert fabric.all_gather_object("before launch too") == ["before launch too"]
    assert cpu_fabric(1).launch(lambda fabric: os.getpid()) != os.getpid()


def test_without_the_linux_fast_paths(monkeypatch):
    monkeypatch.setenv("FABRICORE_START", "spawn")
    monkeypatch.setenv("FABRICORE_TRANSPORT", "torch")
    fabricore.shutdown()
    with assert_no_leaks():
        assert cpu_fabric().launch(lambda fabric: fabric.all_gather_object(fabric.global_rank)) == [0, 1]
    assert idle_server_pid() is None


def state_of_this_process():
    descriptors = {name: os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
    open_ones = {name: target for name, target in descriptors.items() if os.path.lexists(f"/proc/self/fd/{name}")}
    handlers = [signal.getsignal(number) for number in (2, 15)]
    return dict(os.environ), open_ones, threading.active_count(), handlers, sys.excepthook, dist.is_initialized()


@pytest.mark.parametrize("ending", ["return", "raise", "die"])
def test_nothing_is_left_not_even_a_daemon(strategy, ending, tmp_path, monkeypatch):
    def work(fabric):
        daemon = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 100"], start_new_session=True)
        pids = fabric.all_gather_object([os.getpid(), daemon.pid])
        daemon.returncode = 0
        if fabric.is_global_zero:
            (tmp_path / "pids").write_text(f"{os.environ['MASTER_PORT']} {' '.join(map(str, pids[0] + pids[1]))}")
            {"return": int, "raise": lambda: 1 / 0, "die": lambda: os._exit(1)}[ending]()

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    before = state_of_this_process()
    with assert_no_leaks():
        try:
            cpu_fabric(strategy=strategy).launch(work)
        except (ZeroDivisionError, FabricoreError):
            assert ending != "return"
        else:
            assert ending == "return"
    assert state_of_this_process() == before
    port, *pids = map(int, (tmp_path / "pids").read_text().split())
    assert not any(map(is_alive, pids)) and not list((tmp_path / "temporary").iterdir())
    socket.create_server(("127.0.0.1", port)).close()


def test_the_callers_own_group_is_untouched():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = dist.group.WORLD
        assert cpu_fabric().launch(lambda fabric: dist.get_world_size()) == 2
        assert dist.group.WORLD is group
        with pytest.raises(FabricoreError, match="process group"):
            cpu_fabric(strategy="ddp_fork").launch(describe_rank)
    finally:
        dist.destroy_process_group()


def test_the_fork_server_is_reused_replaced_and_ended(monkeypatch):
    fabric = cpu_fabric(1)
    parent = fabric.launch(lambda _: os.getppid())
    monkeypatch.setenv("FABRICORE_HARMLESS", "1")
    assert fabric.launch(lambda _: (os.getppid(), os.environ["FABRICORE_HARMLESS"])) == (parent, "1")
    os.kill(parent, 9)
    wait_until(lambda: not is_alive(parent))
    second = fabric.launch(lambda _: os.getppid())
    # torch reads this one at import.
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert cpu_fabric().launch(lambda _: torch.get_num_threads()) == 2
    third = idle_server_pid()
    assert len({parent, second, third}) == 3 and not is_alive(second)
    fabricore.shutdown()
    assert not is_alive(third)


def test_arguments_are_private_copies(strategy):
    def work(fabric, tensor, alias, items):
        tensor += fabric.global_rank + 1
        items.append(fabric.global_rank)
        fabric.barrier()
        return alias.sum().item(), items

    tensor, items = torch.zeros(100_000), []
    assert cpu_fabric(strategy=strategy).launch_all(work, tensor, tensor, items) == [(1e5, [0]), (2e5, [1])]
    assert not tensor.any() and not items


def draw_and_look(fabric=None):
    draws = random.random(), np.random.rand(), torch.rand(1).item(), torch.initial_seed()
    flags = torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(), torch.get_default_dtype()
    return draws, flags, torch.are_deterministic_algorithms_enabled(), os.getcwd(), sys.path


def test_ranks_start_from_the_callers_state(strategy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.manual_seed(7)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    try:
        assert cpu_fabric(strategy=strategy).launch_all(draw_and_look) == [draw_and_look()] * 2
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


def test_a_default_device_without_an_index_is_passed_on_without_starting_cuda(strategy):
    was_initialised = torch.cuda.is_initialized()
    torch.set_default_device("cuda")
    try:
        found = cpu_fabric(1, "ddp" if was_initialised else strategy).launch(lambda _: torch_compat.default_device())
    finally:
        torch.set_default_device(None)
    assert (found, torch.cuda.is_initialized()) == (torch.device("cuda"), was_initialised)


def test_seeds_that_wait_for_cuda_are_read_and_dropped():
    def work(fabric):
        seeds = []
        for seed, value in [(torch.manual_seed, 1), (torch.cuda.manual_seed, 2), (torch.cuda.manual_seed_all, 0)]:
            seed(value)
            seeds.append(torch_compat.pending_cuda_seed())
        torch_compat.drop_pending_cuda_seeds()
        return [*seeds, torch_compat.pending_cuda_seed()]

    assert cpu_fabric(1).launch(work) == [1, 2, 0, None]


def test_launching_after_threads_and_backward_and_starting_loader_workers(strategy, request):
    def work(fabric):
        weight = torch.ones(300, 300, requires_grad=True)
        (weight @ weight).sum().backward()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = sum(torch.utils.data.DataLoader(range(10), num_workers=2)).item()
        return weight.grad[0, 0].item(), loaded, torch.get_num_threads()

    torch.set_num_threads(2)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    work(None)
    threads = (
        1
        if strategy == "ddp_fork"
        else int(os.environ.get("OMP_NUM_THREADS") or max(1, len(os.sched_getaffinity(0)) // 2))
    )
    assert cpu_fabric(strategy=strategy).launch(work) == (600, 45, threads)


def test_forks_do_not_use_the_callers_multiprocessing_fork_server():
    def work(fabric):
        child = multiprocessing.get_context("forkserver").Process(target=int)
        child.start()
        child.join()
        return child.exitcode

    assert work(None) == cpu_fabric(strategy="ddp_fork").launch(work) == work(None) == 0


def test_an_edited_module_runs_in_its_edited_form(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for answer in (1, 22):
        (tmp_path / "edited.py").write_text(f"def work(fabric): return {answer}")
        sys.modules.pop("edited", None)
        importlib.invalidate_caches()
        assert cpu_fabric().launch(importlib.import_module("edited").work) == answer


def test_modules_that_import_would_not_find(tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text("def work(fabric): return 5")
    spec = importlib.util.spec_from_file_location("from_a_path", tmp_path / "elsewhere.py")
    from_a_path, in_memory = importlib.util.module_from_spec(spec), types.ModuleType("in_memory")
    spec.loader.exec_module(from_a_path)
    exec("def work(fabric): return 5", vars(in_memory))
    for module in (from_a_path, in_memory):
        monkeypatch.setitem(sys.modules, module.__name__, module)
        assert cpu_fabric().launch(module.work) == 5


def test_a_global_that_only_a_class_body_reads():
    def work(fabric):
        class Settings:
            _lock = None
            dtype, guard = np.float32, _lock

        return Settings.dtype

    assert cpu_fabric(1).launch(work) is np.float32


def test_forks_run_what_cannot_be_pickled():
    lock = threading.Lock()
    assert cpu_fabric(strategy="ddp_fork").launch_all(lambda _, held: held.acquire(), lock) == [True, True]
    assert not lock.locked()


def test_large_results_and_results_that_are_not_wanted():
    fabric = cpu_fabric()
    results = fabric.launch_all(lambda fabric: {"weights": torch.full((2**25,), fabric.global_rank + 0.5)})
    assert [result["weights"].unique().item() for result in results] == [0.5, 1.5]
    assert fabric.launch(lambda fabric: threading.Lock() if fabric.global_rank else "wanted") == "wanted"
    with pytest.raises(SerializationError, match="result of rank 1 cannot be pickled"):
        fabric.launch_all(lambda fabric: threading.Lock() if fabric.global_rank else "wanted")


def test_ranks_do_their_own_exit_work_but_not_the_callers(strategy, tmp_path):
    def work(fabric):
        fabric.unclosed = open(tmp_path / "unclosed", "w")  # noqa: SIM115
        fabric.unclosed.write("flushed")
        fabric.folder = tempfile.TemporaryDirectory(dir=tmp_path)
        atexit.register((tmp_path / "atexit").touch)
        threading.Timer(0.2, (tmp_path / "thread").touch).start()

    with tempfile.TemporaryDirectory(dir=tmp_path, prefix="callers") as callers:
        cpu_fabric(1, strategy).launch(work)
        assert {path.name for path in tmp_path.iterdir()} == {"unclosed", "atexit", "thread", Path(callers).name}
    assert (tmp_path / "unclosed").read_text() == "flushed"


def test_output_is_live_and_in_whole_lines(strategy, capsys, tmp_path):
    def work(fabric):
        for _ in range(50):
            for _ in range(3):
                print(str(fabric.global_rank) * 3000, end="", flush=True)
            print()
        fabric.print("é from rank 0")
        os.write(2, b"native, with no end of line")
        wait_until((tmp_path / "seen").exists)

    def watch():
        text = ""
        while "é from rank 0" not in text:
            time.sleep(0.05)
            text = sys.stdout.getvalue()
        (tmp_path / "seen").touch()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    cpu_fabric(strategy=strategy).launch(work)
    watcher.join()
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["0" * 9000] * 50 + ["1" * 9000] * 50 + ["é from rank 0"]
    # torch 2.16 warns in a fork whose parent once had another rank.
    err = "".join(line for line in err.splitlines(keepends=True) if "FlightRecorderHook: global rank" not in line)
    assert err == "native, with no end of line\n" * 2


def test_launches_side_by_side():
    def launch(number):
        return cpu_fabric().launch(lambda fabric: (fabric.all_reduce(number).item(), os.environ["MASTER_PORT"]))

    with assert_no_leaks(), ThreadPoolExecutor(2) as pool:
        results = list(pool.map(launch, range(6)))
    assert [number for number, _ in results] == list(range(6))


def listening_addresses(pids):
    """The address of each listening socket of these processes, by the inode of the socket."""
    links = {os.path.realpath(entry) for pid in pids for entry in Path(f"/proc/{pid}/fd").iterdir()}
    inodes = {link.rpartition("socket:[")[2].rstrip("]") for link in links}
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path(f"/proc/net/{name}").read_text().splitlines()[1:]]
    words = {row[9]: bytes.fromhex(row[1].split(":")[0]) for row in rows if row[3] == "0A" and row[9] in inodes}
    return {
        inode: ipaddress.ip_address(b"".join(raw[i : i + 4][::-1] for i in range(0, len(raw), 4)))
        for inode, raw in words.items()
    }


def test_a_local_launch_listens_on_loopback_only(transport):
    def work(fabric, caller):
        fabric.new_group()
        dist.new_group()
        return listening_addresses([os.getpid(), caller])

    before = listening_addresses([os.getpid()])
    addresses = [address for inode, address in cpu_fabric().launch(work, os.getpid()).items() if inode not in before]
    assert len(addresses) >= 2 and all(address.is_loopback for address in addresses)


def test_an_explicit_port(monkeypatch):
    port = str(free_port())
    monkeypatch.setenv("MASTER_PORT", port)
    for _ in range(2):
        assert cpu_fabric().launch(lambda _: os.environ["MASTER_PORT"]) == port
    with (
        socket.create_server(("127.0.0.1", int(port))),
        pytest.raises(FabricoreError, match=f"{port} is already in use"),
    ):
        cpu_fabric().launch(describe_rank)


@pytest.mark.distributed(world_size=8)
def test_the_segment_is_private_nameless_and_small(fabric):
    links = [entry for entry in Path("/proc/self/fd").iterdir() if os.path.realpath(entry).startswith("/dev/shm/#")]
    (status,) = [os.stat(link) for link in links]
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0) and status.st_size < 32 * 2**20
    assert fabric.all_reduce(torch.ones(2**20), reduce_op="sum").unique().item() == 8


def test_with_no_room_all_fall_back_together_with_one_warning():
    source = """if True:
        from fabricore import Fabric
        def work(fabric):
            return fabric.strategy.collective.transport, fabric.all_gather_object(1, fabric.new_group())
        print(Fabric(accelerator="cpu", devices=3).launch_all(work))
    """
    cramped = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
        "-",
    ]
    if subprocess.run([*cramped, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    done = subprocess.run([*cramped, sys.executable, "-c", source], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == str([("torch", [1, 1, 1])] * 3)
    assert done.stderr.count("fall back") == 1


def _takes_a_lock(fabric, size, guard):
    pass


_lock = threading.Lock()


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: Fabric(strategy="dpp_spawn"), ValueError, "Did you mean 'ddp_spawn'"),
        (lambda: Fabric(strategy=object()), TypeError, "Strategy object"),
        (lambda: Fabric(accelerator="tpu"), ValueError, "one of: auto, cpu"),
        (lambda: Fabric(accelerator="cuda", devices=99), ValueError, "needs 99 CUDA GPU"),
        (lambda: cpu_fabric(257), ValueError, "256"),
        (lambda: cpu_fabric(0), ValueError, "at least 1"),
        (lambda: cpu_fabric(2.0), TypeError, "devices must be"),
        (lambda: cpu_fabric("two"), ValueError, "devices must be"),
        (lambda: cpu_fabric("0,2"), ValueError, "devices=2"),
        (lambda: cpu_fabric(2, "single_device"), ValueError, "ddp"),
        (lambda: cpu_fabric(timeout=0), ValueError, "more than 0"),
        (lambda: cpu_fabric(timeout="5"), TypeError, "timedelta"),
        (lambda: cpu_fabric(max_restarts=-1), ValueError, "max_restarts"),
        (lambda: cpu_fabric(num_nodes=2).launch(describe_rank), ValueError, "MASTER_ADDR, MASTER_PORT, NODE_RANK"),
        (lambda: cpu_fabric().launch(None), TypeError, r"not `launch\(fn\(x\)\)`"),
        (lambda: cpu_fabric().launch(lambda: 1), TypeError, "`fabric` first"),
        (lambda: cpu_fabric().launch(_takes_a_lock, 1), TypeError, "guard"),
        (lambda: cpu_fabric().launch(lambda fabric: (yield)), TypeError, "would not run"),
        (lambda: cpu_fabric().barrier(), FabricoreError, "launch"),
        (lambda: cpu_fabric().launch(), FabricoreError, r"pytest.*launch\(fn\)"),
        (lambda: cpu_fabric().launch(_takes_a_lock, 1, _lock), TypeError, "Argument 2 of _takes_a_lock, `guard`"),
        (lambda: cpu_fabric().launch(_takes_a_lock, 1, guard=_lock), TypeError, "argument `guard`.*ddp_fork"),
        (lambda: cpu_fabric().launch(lambda fabric: _lock), TypeError, "`_lock`, which"),
        (lambda: cpu_fabric().launch(functools.partial(_takes_a_lock, size=1, guard=_lock)), TypeError, "pickled"),
    ],
)
def test_bad_arguments_fail_before_anything_starts(call, kind, text, monkeypatch):
    for name in ("fork_server_reaper", "command_reaper"):
        monkeypatch.delattr(f"fabricore.launch.forkserver.client.{name}")
    with pytest.raises(kind, match=text):
        call()


SCRIPT_CLASSES = """
import dataclasses, io, warnings, torch
from fabricore import Fabric, ops

@dataclasses.dataclass
class Sample:
    value: int

class Samples(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return Sample(index)

class Net(torch.nn.Linear):
    pass

def collate(batch):
    return batch[0]

def work(fabric, context):
    assert ops and torch.backends.cudnn
    file = io.BytesIO()
    torch.save(Net(1, 1), file)
    loader = torch.utils.data.DataLoader(Samples(), num_workers=1, collate_fn=collate, multiprocessing_context=context)
    return fabric.all_gather_object(list(loader)), file.getvalue()

print("top level")
for context in ("fork", "spawn", "forkserver"):
    samples, saved = Fabric(accelerator="cpu", strategy="ddp", devices=1 + (context == "fork")).launch(work, context)
    assert samples[-1] == [Sample(0), Sample(1)]
    assert type(torch.load(io.BytesIO(saved), weights_only=False)) is Net
"""


@pytest.mark.parametrize("source", ["file", "standard input"])
@pytest.mark.slow_unless("file")
def test_a_scripts_classes_work_with_torch_save_and_loader_workers(source, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT_CLASSES)
    done = run_python(tmp_path / "script.py") if source == "file" else run_python("-", input=SCRIPT_CLASSES)
    assert (done.stdout, done.stderr) == ("top level\n", "")


@pytest.mark.gpu
def test_launching_after_cuda_is_initialised():
    tensor, second = torch.ones(1, device="cuda"), 1 % torch.cuda.device_count()
    work = lambda fabric, tensor: (tensor.device.index, fabric.all_reduce(tensor, reduce_op="sum").item())  # noqa: E731
    assert Fabric(accelerator="cuda", devices=2).launch_all(work, tensor) == [(0, 2), (second, 2)]
    with pytest.raises(FabricoreError, match="CUDA is initialised"):
        Fabric(accelerator="cuda", devices=2, strategy="ddp_fork").launch(work, tensor)


@pytest.mark.distributed
def test_a_program_that_a_rank_starts_is_on_its_own(fabric):
    if fabric.is_global_zero:
        source = "from fabricore.launch.cluster import detect; print(detect())"
        assert run_python("-c", source).stdout == "None\n"
    assert Fabric(accelerator="cpu").launch_all(lambda inner: inner.global_rank) == [0, 1]
    assert fabric.all_gather_object(1) == [1, 1]
