"""A caller whose standard streams take nothing, or are not there."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from support import started, wait_until, write_script

FLOOD = """
    import pathlib, signal, sys, time
    from fabricore import Fabric

    folder, case = pathlib.Path(sys.argv[1]), sys.argv[2]

    def work(fabric):
        signals = []
        signal.signal(signal.SIGTERM, lambda *_: signals.append("TERM"))
        fabric.barrier()
        (folder / "started").touch()
        try:
            for number in range(10**4 if case == "ends" else 10**9):
                if case == "fails" and fabric.is_global_zero:
                    raise KeyError
                if signals:
                    break
                print(fabric.global_rank, number, "x" * 1000)
            fabric.barrier()
        finally:
            print("saving")
            (folder / f"saved {fabric.global_rank}").touch()

    fabric = Fabric(accelerator="cpu", devices=2, timeout=60)
    if case == "script":
        fabric.launch()
        work(fabric)
    else:
        fabric.launch(work)
"""


@pytest.mark.parametrize("case", ["SIGTERM", "SIGINT"])
@pytest.mark.slow_unless("SIGTERM")
def test_ranks_save_and_the_caller_ends_although_nobody_reads(tmp_path, case):
    with started(sys.executable, write_script(tmp_path, FLOOD), tmp_path, case) as caller:
        wait_until((tmp_path / "started").exists)
        memory = psutil.Process(caller.pid).memory_info().rss
        time.sleep(1)
        assert psutil.Process(caller.pid).memory_info().rss < memory + 2**25
        caller.send_signal(getattr(signal, case))
        assert caller.wait(20) == -getattr(signal, case)
        errors = caller.stderr.read()
    assert len(list(tmp_path.glob("saved *"))) == 2
    assert "characters of output" in errors


def test_the_first_rank_of_a_script_saves_although_nobody_reads(tmp_path):
    with started(sys.executable, write_script(tmp_path, FLOOD), tmp_path, "script") as caller:
        wait_until((tmp_path / "started").exists)
        time.sleep(0.5)
        caller.terminate()
        assert caller.wait(20) == 0 and "it is dropped" in caller.stderr.read()
    assert len(list(tmp_path.glob("saved *"))) == 2


def test_a_slow_reader_loses_nothing(tmp_path):
    with started(sys.executable, write_script(tmp_path, FLOOD), tmp_path, "ends") as caller:
        wait_until((tmp_path / "started").exists)
        time.sleep(1.5)
        lines = [line for line in caller.stdout if line[0].isdigit()]
        assert caller.wait() == 0
    for rank in "01":
        assert [line for line in lines if line[0] == rank] == [f"{rank} {n} {'x' * 1000}\n" for n in range(10**4)]


@pytest.mark.slow
def test_after_a_failure_output_waits_for_its_reader(tmp_path):
    with started(sys.executable, write_script(tmp_path, FLOOD), tmp_path, "fails") as caller:
        wait_until((tmp_path / "started").exists)
        time.sleep(7)
        output, errors = caller.communicate(timeout=30)
    numbers = [int(line.split()[1]) for line in output.splitlines() if line.startswith("1 ") and line.endswith("x")]
    assert numbers == list(range(len(numbers))) != [] and output.count("saving") == 2
    assert "KeyError" in errors and "dropped" not in errors and len(list(tmp_path.glob("saved *"))) == 2


@pytest.mark.slow
def test_a_launch_with_all_standard_streams_closed(tmp_path):
    source = """
        import os, pathlib, sys
        from fabricore import Fabric

        def work(fabric):
            print("unread", flush=True)
            os.write(2, b"unread")
            return fabric.all_gather_object(fabric.global_rank)

        is_first = "RANK" not in os.environ
        if sys.argv[2] == "script":
            with Fabric(accelerator="cpu", devices=2) as fabric:
                fabric.launch()
                results = [work(fabric)] * 2
        else:
            results = [Fabric(accelerator="cpu", devices=2, strategy=name).launch(work) for name in ("ddp_fork", "ddp")]
        if is_first:
            pathlib.Path(sys.argv[1], sys.argv[2]).write_text(str(results))
    """
    for mode in ("function", "script"):
        command = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", sys.executable, write_script(tmp_path, source)]
        subprocess.run([*command, tmp_path, mode], check=True, timeout=60)
        assert (tmp_path / mode).read_text() == "[[0, 1], [0, 1]]"
