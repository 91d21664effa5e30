"""`launch()` with no function, and launching from a notebook."""

import pytest

from support import is_alive, run_python, write_script


def test_the_script_runs_on_every_rank_twice_over(tmp_path):
    (tmp_path / "package").mkdir()
    source = """
        import dataclasses, os, sys, threading
        import torch.distributed as dist
        from fabricore import Fabric
        from fabricore.testing import assert_no_leaks

        @dataclasses.dataclass
        class Record:
            rank: int
            cannot_be_pickled = threading.Lock()

        os.chdir("package")
        with assert_no_leaks():
            for turn in range(2):
                with Fabric(accelerator="cpu", strategy="ddp", devices=2) as fabric:
                    fabric.launch()
                    fabric.launch()
                    assert fabric.all_gather_object(Record(fabric.global_rank)) == [Record(0), Record(1)]
                    assert fabric.launch_all(lambda fabric: fabric.global_rank) == [0, 1]
                    if fabric.global_rank == 1:
                        class OnlyHere:
                            value = 5
                    assert fabric.broadcast(OnlyHere() if fabric.global_rank else None, 1).value == 5
                    print(turn, fabric.global_rank, *sys.argv[1:])
                assert not dist.is_initialized()
    """
    write_script(tmp_path / "package", source, "train.py")
    done = run_python("-m", "package.train", "--flag", cwd=tmp_path)
    assert sorted(done.stdout.splitlines()) == [f"{turn} {rank} --flag" for turn in (0, 1) for rank in (0, 1)]
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("fabric.barrier()", "int('bad')", ["ValueError", "Raised on rank 1"]),
        ("time.sleep(100)", "int('bad')", ["ValueError", "Raised on rank 1"]),
        ("pass", "time.sleep(1); int('bad')", ["ValueError", "Raised on rank 1"]),
        ("pass", "sys.exit(3)", ["RankDiedError", "rank 1", "code 3"]),
        ("fabric.barrier()", "os.kill(os.getpid(), 9)", ["RankDiedError", "rank 1", "SIGKILL"]),
        ("fabric.barrier()", "pass", ["DesyncError", "rank 1 has finished"]),
        ("pass", "fabric.barrier()", ["DesyncError", "rank 0 has finished"]),
        ("int('bad')", "time.sleep(100)", ["ValueError"]),
        ("signal.pthread_sigmask(0, range(34, 64)); time.sleep(100)", "int('bad')", ["ValueError"]),
    ],
    ids=["waiting", "busy", "after the end", "exit code", "killed", "1 ends", "0 ends", "0 raises", "deaf"],
)
def test_a_failure_on_any_rank_is_diagnosed_and_fails_the_script(tmp_path, first, second, expected):
    source = f"""
        import os, signal, sys, time
        from fabricore import Fabric
        fabric = Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        fabric.print(*fabric.all_gather_object(os.getpid()), flush=True)
        fabric.barrier()
        if fabric.global_rank == 0:
            {first}
        else:
            {second}
    """
    done = run_python(write_script(tmp_path, source), check=False, timeout=60)
    assert done.returncode == 1 and all(text in done.stderr for text in expected), done.stderr
    assert not any(is_alive(int(pid)) for pid in done.stdout.split())


def test_a_rank_that_fails_before_it_launches(tmp_path):
    source = """
        import os
        from fabricore import Fabric
        assert "RANK" not in os.environ, "only the first rank gets this far"
        Fabric(accelerator="cpu", devices=2).launch()
    """
    done = run_python(write_script(tmp_path, source), check=False)
    assert done.returncode == 1 and "only the first rank" in done.stderr and "rank 1" in done.stderr


def test_a_notebook_defines_launches_interrupts_edits_and_launches_again(tmp_path):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"), connection_file=str(tmp_path / "k.json"))
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()

    def run(code):
        output = []

        def hear(message):
            output.append(message["content"].get("text", "") + "".join(message["content"].get("traceback", ())))
            if "interrupt me" in output[-1] and message["msg_type"] == "stream":
                manager.interrupt_kernel()

        client.execute_interactive(code, output_hook=hear, timeout=60)
        return "".join(output)

    try:
        client.start_channels()
        client.wait_for_ready(60)
        run("import inspect, time, torch\nfrom fabricore import Fabric\nfabric = Fabric(accelerator='cpu', devices=2)")
        for factor in (2, 3):
            run(f"class Net(torch.nn.Module):\n    def forward(self, x): return {factor} * x")
            run(
                "def work(fabric):\n    fabric.print('def work' in inspect.getsource(work))\n    return Net(), Net()(1)"
            )
            assert run("net, value = fabric.launch(work)\nprint(type(net) is Net, value)") == f"True\nTrue {factor}\n"
            assert "KeyboardInterrupt" in run("fabric.launch(lambda f: f.print('interrupt me') or time.sleep(100))")
        assert "launch(fn)" in run("fabric.launch()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
