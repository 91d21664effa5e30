"""Debuggers, prompts and Ctrl-Z, through a real pseudo-terminal."""

import contextlib
import os
import sys
import time

import pexpect
import psutil
import pytest

from support import is_alive, run_python, wait_until, write_script


@contextlib.contextmanager
def terminal(*command, **variables):
    child = pexpect.spawn(command[0], list(map(str, command[1:])), env=os.environ | variables, encoding="utf-8")
    child.timeout, child.delaybeforesend = 40, None
    try:
        yield child
    finally:
        child.close(force=True)


def answer(child, rank, *lines):
    """Type each line at that rank's prompt, and return what was shown before the last prompt."""
    for line in lines:
        child.expect_exact(f"[rank {rank}] (Pdb) ")
        child.sendline(line)
    return child.before


def exit_of(child):
    child.expect(pexpect.EOF)
    return child.wait(), child.before


def test_breakpoints_in_launched_functions(tmp_path):
    source = """
        import os, pdb, time
        import torch.distributed as dist
        from fabricore import Fabric

        def one_breaks(fabric):
            mine = fabric.global_rank + 40
            if fabric.global_rank == 1:
                breakpoint()
            return fabric.all_gather_object(mine)

        def both_break(fabric):
            fabric.barrier()
            pdb.set_trace()
            mine = fabric.global_rank
            return mine

        def fail(fabric):
            mine = fabric.global_rank + 50
            fabric.barrier() if mine == 50 else {}["key"]

        def ask(fabric):
            if fabric.is_global_zero:
                print("no end of line", end="")
                return os.read(0, 100), input("name? ")

        fabric = Fabric(accelerator="cpu", devices=2, timeout=0.5)
        print("result", fabric.launch(one_breaks))
        print("result", fabric.launch_all(both_break))
        fabric = Fabric(accelerator="cpu", devices=2)
        print("result", fabric.launch(ask))
        fabric.launch(lambda fabric: dist.breakpoint(rank=1))
        os.environ.update(PYTHONBREAKPOINT="0", FABRICORE_POST_MORTEM="1")
        print("result", fabric.launch(one_breaks))
        try:
            fabric.launch(fail)
        except KeyError as error:
            print("raised on", error.remote_rank)
        del os.environ["PYTHONBREAKPOINT"]
        fabric.launch(one_breaks)
        print("went on")
    """
    with terminal(sys.executable, write_script(tmp_path, source)) as child:
        answer(child, 1, "p mine + 1")
        time.sleep(2)
        assert "42" in answer(child, 1, "mine = 7")
        answer(child, 1, "c")
        child.expect_exact("result [40, 7]")

        child.expect(r"\[rank (\d)\] \(Pdb\) ")
        first = int(child.match[1])
        child.sendline("n")
        # From Python 3.13 on, pdb stops at the line of the breakpoint, and not at the next.
        next_line = "mine = fabric.global_rank" if sys.version_info >= (3, 13) else "return mine"
        assert f"-> {next_line}" in answer(child, first, "c")
        answer(child, 1 - first, "c")
        child.expect_exact("result [0, 1]")

        for prompt, line in [("no end of line", "go"), ("name? ", "Ada")]:
            child.expect_exact(prompt)
            child.sendline(line)
        child.expect_exact(r"result (b'go\n', 'Ada')")

        assert "<lambda>" in answer(child, 1, "up", "c")
        child.expect_exact("result [40, 41]")
        assert "KeyError: 'key'" in answer(child, 1, "p mine")
        assert "51" in answer(child, 1, "q")
        child.expect_exact("raised on 1")

        answer(child, 1, "")
        processes = psutil.Process(child.pid).children(recursive=True)
        answer(child, 1, "q")
        assert exit_of(child) == (1, "q\r\n")
    assert len(processes) == 3 and not any(is_alive(process.pid) for process in processes)


@pytest.mark.slow
def test_breakpoints_and_a_post_mortem_in_script_mode(tmp_path):
    source = """
        import os, sys
        from fabricore import Fabric

        if os.environ.get("RANK") == "1":
            breakpoint()
        with Fabric(accelerator="cpu", devices=2, timeout=2) as fabric:
            fabric.launch()
            for rank in (0, 1):
                if fabric.global_rank == rank:
                    breakpoint()
                fabric.barrier()
            fabric.barrier() if fabric.is_global_zero else {}["key"]
    """
    script = write_script(tmp_path, source)
    with terminal(sys.executable, script, FABRICORE_POST_MORTEM="1") as child:
        answer(child, 1, "c")
        answer(child, 0, "")
        time.sleep(3.5)
        answer(child, 0, "c")
        answer(child, 1, "c")
        assert "101" in answer(child, 1, "p fabric.world_size + rank + 98", "c")
        code, text = exit_of(child)
        assert code == 1 and "KeyError" in text and "Timeout" not in text
    with terminal(sys.executable, script) as child:
        answer(child, 1, "c")
        answer(child, 0, "q")
        assert exit_of(child) == (1, "q\r\n")


def test_pytest_lends_its_terminal_to_a_rank(tmp_path):
    source = """
        import pytest

        @pytest.mark.distributed
        def test_breaks(fabric):
            if fabric.global_rank == 1:
                breakpoint()
            fabric.barrier()

        @pytest.mark.distributed
        def test_skips(fabric):
            pytest.skip("not a failure")

        @pytest.mark.distributed
        def test_fails(fabric):
            mine = fabric.global_rank + 40
            assert mine == 40

        def test_plain():
            assert False

        @pytest.mark.distributed
        def test_fails_again(fabric):
            assert fabric.is_global_zero
    """
    with terminal(sys.executable, "-m", "pytest", "--pdb", "--color=no", write_script(tmp_path, source)) as child:
        assert "test_breaks" in answer(child, 1, "c")
        assert "42" in answer(child, 1, "p mine + 1", "c")
        child.expect_exact("(Pdb) ")
        assert "test_plain" in child.before
        child.sendline("c")
        answer(child, 1, "q")
        code, text = exit_of(child)
        assert code == 2 and "Quitting debugger" in text and "2 failed, 1 passed, 1 skipped" in text


def test_without_a_terminal_a_breakpoint_is_an_error_that_says_so(tmp_path):
    source = """
        import os, pytest
        from fabricore import Fabric
        from fabricore.errors import FabricoreError

        fabric = Fabric(accelerator="cpu", devices=2)
        for silent in (os.open(os.devnull, os.O_RDONLY), os.pipe()[0]):
            os.dup2(silent, 0)
            with pytest.raises(FabricoreError, match="rank 1 .* no terminal"):
                fabric.launch(lambda fabric: breakpoint() if fabric.global_rank else fabric.barrier())
        os.environ["FABRICORE_POST_MORTEM"] = "1"
        with pytest.raises(KeyError):
            fabric.launch(lambda fabric: {}["key"])
    """
    assert "no terminal" in run_python(write_script(tmp_path, source)).stderr


@pytest.mark.parametrize("launch", ["fabric.launch(work)", "fabric.launch(); work(fabric)"], ids=["function", "script"])
@pytest.mark.slow_unless("function")
def test_ctrl_z_suspends_the_ranks_and_uses_up_no_timeout(tmp_path, launch):
    source = f"""
        import os, time
        from fabricore import Fabric

        def work(fabric):
            fabric.print("pids", *fabric.all_gather_object(os.getpid()), "end")
            while fabric.global_rank == 1 and not os.path.exists("{tmp_path}/go"):
                time.sleep(0.01)
            time.sleep(0.5 * fabric.global_rank)
            fabric.barrier()

        fabric = Fabric(accelerator="cpu", devices=2, timeout=2)
        {launch}
    """
    with terminal("bash", "--norc", "--noprofile", HISTFILE="") as shell:
        shell.sendline(f"{sys.executable} {write_script(tmp_path, source)}")
        shell.expect(r"pids (\d+) (\d+) end")
        ranks = [psutil.Process(int(pid)) for pid in shell.match.groups()]
        time.sleep(0.2)
        shell.sendcontrol("z")
        shell.expect("Stopped")
        wait_until(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks), timeout=5)
        time.sleep(2.5)
        (tmp_path / "go").touch()
        shell.sendline("fg; echo code $?")
        shell.expect(r"code (\d+)")
        assert shell.match[1] == "0", shell.before
