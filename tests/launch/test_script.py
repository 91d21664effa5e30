"""`launch()` with no function, and launching from a notebook."""

import json

import pytest

from support import ROOT, is_alive, run_python, write_script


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


def test_the_example_notebook_launches_is_interrupted_and_launches_again(tmp_path):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"), connection_file=str(tmp_path / "k.json"))
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()

    def run(code):
        output = []

        def collect(message):
            output.append(message["content"].get("text", "") + "".join(message["content"].get("traceback", ())))
            if output[-1] == f"training for {10**9} steps\n":
                manager.interrupt_kernel()

        client.execute_interactive(code, output_hook=collect, timeout=60)
        return "".join(output)

    cells = json.loads((ROOT / "docs/examples/notebook.ipynb").read_text())["cells"]
    try:
        client.start_channels()
        client.wait_for_ready(60)
        *_, first, interrupted, edited = [run("".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]
        assert first.startswith("training for 200 steps\nTrue loss")
        assert "KeyboardInterrupt" in interrupted
        assert edited == "training for 200 steps\nTrue much better: True\n"
        assert "def train" in run(
            "import inspect; fabric.launch(lambda fabric: fabric.print(inspect.getsource(train)))"
        )
        assert "launch(fn)" in run("fabric.launch()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
