"""`launch()` with no function."""

import json

import pytest
import torch

from fabricore.errors import UsageError
from fabricore.strategies import DDPStrategy
from support import cpu_fabric, is_alive, run_python, write_script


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
@pytest.mark.slow_unless("waiting", "killed")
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


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="FSDP needs torch 2.9")
def test_popen_runs_the_function_in_the_caller_and_ranks_agree_on_log_folders(tmp_path):
    source = """
        import os, signal, time
        import torch
        from fabricore import Fabric
        from fabricore.loggers import CSVLogger
        from fabricore.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy, SpatialStrategy
        from fabricore.testing import assert_no_leaks

        torch.nn.Identity.forward = lambda self, x: x + 1
        assert Fabric(accelerator="cpu", devices=1).launch(lambda fabric: fabric.world_size) == 1
        early, unattached = CSVLogger("logs"), CSVLogger("others")
        early.log_hyperparams({"lr": 0.1})
        unattached.log_hyperparams({"lr": 0.1})
        folder_before_launch, pid, signals = early.log_dir, os.getpid(), []
        signal.signal(signal.SIGUSR1, lambda *_: signals.append("USR1"))

        def work(fabric):
            assert os.getpid() == pid
            if fabric.is_global_zero:
                os.kill(pid, signal.SIGUSR1)
            while not signals:
                time.sleep(0.01)
            return torch.nn.Identity()(fabric.global_rank), folder_before_launch, unattached.version

        def make(logger):
            return Fabric(accelerator="cpu", devices=2, strategy=DDPStrategy(start_method="popen"), loggers=logger)

        with assert_no_leaks():
            results = make(early).launch_all(work)
            assert results == [(rank + 1, "logs/lightning_logs/version_0", 0) for rank in (0, 1)], results
            # Rank 1 has reached this launch before rank 0 makes the folder, and so has chosen version 0.
            os.makedirs("late/lightning_logs/version_0", exist_ok=True) if os.environ["RANK"] == "0" else None
            print(make(CSVLogger("late")).launch_all(lambda fabric: fabric.logger.version))
            popen = {"start_method": "popen"}
            for other in (FSDPStrategy(**popen), ModelParallelStrategy(max, **popen), SpatialStrategy(**popen)):
                pids = Fabric(accelerator="cpu", devices=2, strategy=other).launch_all(lambda _: os.getpid())
                assert pids.count(pid) == 1
    """
    done = run_python(write_script(tmp_path, source), cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("[1, 1]\n" * 2, "")


def test_popen_is_refused_where_there_is_no_script():
    with pytest.raises(UsageError, match=r'start_method="popen" would run all of pytest'):
        cpu_fabric(strategy=DDPStrategy(start_method="popen")).launch(lambda fabric: None)


HYDRA_JOB = """
    import json, os, hydra
    from hydra.core.hydra_config import HydraConfig

    @hydra.main(version_base="1.3", config_path=".")
    def main(config):
        from fabricore import Fabric
        from fabricore.loggers import CSVLogger

        fabric = Fabric(accelerator="cpu", devices=2, loggers=CSVLogger("logs"))
        fabric.launch()
        job = HydraConfig.get()
        seen = [config.lr, config.name, job.job.get("num"), job.runtime.output_dir, os.getcwd(), fabric.logger.log_dir]
        fabric.log("lr", config.lr)
        fabric.print("OUT", json.dumps(fabric.all_gather_object(seen)))

    main()
"""


@pytest.mark.parametrize("is_sweep", [False, True], ids=["run", "multirun"])
@pytest.mark.slow
def test_under_hydra_all_ranks_run_one_job_in_one_folder(tmp_path, is_sweep):
    (tmp_path / "settings.yaml").write_text("lr: 0\nname: ${hydra:job.name}\n")
    sweep = ["-m", "lr=1,2", "hydra.sweep.subdir='it\\'s ${hydra.job.override_dirname},'"]
    arguments = ["-cn", "settings", *(sweep if is_sweep else ["lr=1"]), "hydra.job.chdir=true"]
    done = run_python(write_script(tmp_path, HYDRA_JOB), *arguments, cwd=tmp_path)
    jobs = [json.loads(line[4:]) for line in done.stdout.splitlines() if line.startswith("OUT ")]
    expected = [[1, "script", 0], [2, "script", 1]] if is_sweep else [[1, "script", None]]
    assert [first[:3] for first, _ in jobs] == expected
    assert all(first == second and first[3] == first[4] for first, second in jobs)
    folders = sorted(first[3] for first, _ in jobs)
    assert sorted(str(path.parent) for path in tmp_path.rglob("script.log")) == folders
    assert sorted(str(path.parents[3]) for path in tmp_path.rglob("metrics.csv")) == folders
    assert done.stderr == ""


def test_the_other_ranks_get_the_command_line_as_it_was_typed(tmp_path):
    source = """
        import sys
        from fabricore import Fabric

        rate = sys.argv.pop(sys.argv.index("--lr") + 1)
        sys.argv.remove("--lr")
        with Fabric(accelerator="cpu", devices=2) as fabric:
            fabric.launch()
            fabric.print(fabric.all_gather_object([rate, *sys.argv[1:]]))
    """
    done = run_python("-X", "utf8", write_script(tmp_path, source), "--lr", "0.5", "script.py")
    assert done.stdout.splitlines()[-1] == str([["0.5", "script.py"]] * 2)
