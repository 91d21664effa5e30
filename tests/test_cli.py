import os

import pytest
import torch

from fabricore.cli import main
from fabricore.cli.check import examine
from support import cpu_fabric, run_python, write_script


@pytest.fixture(autouse=True)
def own_environment():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.mark.slow
def test_run_gives_its_flags_to_a_script_that_may_or_may_not_launch(tmp_path):
    source = """
        import sys
        from fabricore import Fabric
        fabric = Fabric()
        if fabric.restart_count == 0:
            sys.exit(fabric.global_rank)
        ranks = fabric.all_gather_object(fabric.global_rank)
        fabric.launch()
        assert fabric.launch_all(lambda fabric: fabric.global_rank) == ranks
        fabric.print(ranks, fabric.strategy.precision.precision, *sys.argv[1:])
        try:
            Fabric(precision="32-true")
        except ValueError as error:
            fabric.print(error)
    """
    flags = "--accelerator cpu --strategy ddp --devices 2 --precision 64 --max-restarts 1".split()
    done = run_python("-m", "fabricore", "run", *flags, write_script(tmp_path, source), "--devices", "9")
    assert done.stdout.splitlines() == [
        "[0, 1] 64-true --devices 9",
        "The script has precision='32-true', but the command line has --precision=64. Drop one.",
    ]


def test_run_fails_when_the_script_does(tmp_path):
    done = run_python("-m", "fabricore", "run", write_script(tmp_path, "raise SystemExit(7)"), check=False)
    assert done.returncode == 1 and "rank 0 exited with code 7" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["run", "missing.py"], "no script 'missing.py'"),
        (["run", "--strategy", "dpp", __file__], "Did you mean"),
        (["run", "--precision", "17", __file__], "bf16-mixed"),
        (["run", "--devices", "many", __file__], "devices must be"),
        (["run", "--num-nodes", "2", "--node-rank", "2", __file__], "--node-rank=2"),
        (["run", "--num-nodes", "1:2", "--node-rank", "0", __file__], "Leave out --node-rank"),
        (["check", "--accelerator", "tpu"], "accelerator"),
    ],
)
def test_bad_usage(arguments, text, capsys):
    assert main(arguments) == 2
    assert text in capsys.readouterr().err


def test_check(capsys, transport):
    assert main(["check", "--accelerator", "cpu", "--devices", "3"]) == 0
    report = capsys.readouterr().out
    assert all(text in report for text in ("ranks 0-2 on cpu", f"transport: {transport}", "latency", "GB/s", "passed"))


def test_check_notices_a_wrong_result():
    def sabotaged(fabric):
        collective = fabric.strategy.collective
        honest = collective.scatter
        collective.scatter = lambda *args: honest(*args) + fabric.global_rank
        return examine(fabric)

    report, passed = cpu_fabric().launch(sabotaged)
    assert not passed and report.count("WRONG") == 1 and "WRONG on rank 1" in report


def test_consolidate(tmp_path, capsys):
    def save(fabric):
        model = torch.nn.Linear(3, 5)
        weights = {key: value.clone() for key, value in model.state_dict().items()}
        fabric.save(tmp_path / "sharded", {"model": fabric.setup(model), "step": 7})
        return weights

    weights = cpu_fabric(strategy="fsdp").launch(save)
    assert main(["consolidate", str(tmp_path / "sharded")]) == 0
    loaded = torch.load(tmp_path / "sharded.consolidated", weights_only=True)
    torch.testing.assert_close(dict(loaded["model"]), weights, rtol=0, atol=0)
    assert loaded["step"] == 7
    assert main(["consolidate", str(tmp_path / "absent"), str(tmp_path / "out")]) == 1
    assert "absent" in capsys.readouterr().err
