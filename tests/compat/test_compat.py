"""Programs for Lightning Fabric on fabricore. `install` cannot be undone, so only ranks and scripts call it."""

import importlib.util
import os
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch

from fabricore import compat
from fabricore.compat.__main__ import main
from fabricore.errors import DesyncError, UsageError
from recipes import adam, make_net, my_batch, reference, split_blocks, weights
from support import cpu_fabric, run_python, write_script

JOB = str(Path(__file__).with_name("lightning_job.py"))


def check_same_as_lightning(folder):
    """Lightning takes these ranks for torchrun's, and so opens no port and starts no MPI."""
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    theirs, module = runpy.run_path(JOB)["run"](folder / "theirs")
    assert module == "lightning.fabric.fabric"
    compat.install()
    compat.install()
    ours, module = runpy.run_path(JOB)["run"](folder / "ours")
    assert module == "fabricore.compat.fabric"
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def check_sharding(folder):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
    from torch.distributed.fsdp.wrap import CustomPolicy

    linear = {torch.nn.Linear}
    for number, strategy in enumerate(
        [
            "fsdp",
            FSDPStrategy(auto_wrap_policy=linear, activation_checkpointing=list(linear), limit_all_gathers=True),
            FSDPStrategy(sharding_strategy="NO_SHARD", state_dict_type="full"),
            FSDPStrategy(auto_wrap_policy=CustomPolicy(lambda layer: type(layer) in linear), cpu_offload=False),
            ModelParallelStrategy(split_blocks),
        ]
    ):
        fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
        fabric.launch()
        assert isinstance(fabric.strategy, FSDPStrategy) == (number < 4)
        for step in range(2):
            # The second step is made by new objects, from the checkpoint of the first.
            net = make_net()
            model, optimizer = fabric.setup(net, adam(net))
            state = {"model": model, "optimizer": optimizer, "step": 0}
            if step:
                fabric.load(folder / f"{number}-0", state)
            x, y = my_batch(fabric, state["step"])
            fabric.backward(torch.nn.functional.mse_loss(model(x), y))
            fabric.clip_gradients(model, optimizer, max_norm=1e9)
            optimizer.step()
            fabric.save(folder / f"{number}-{fabric.global_rank}", {**state, "step": 1})
        torch.testing.assert_close(weights(model.module), weights(reference(2)[1]))
    for precision, dtype in [
        ("bf16-mixed", torch.bfloat16),
        ("16-mixed", torch.float16),
        ("bf16-true", torch.bfloat16),
    ]:
        fabric = Fabric(accelerator="cpu", devices=2, strategy="fsdp", precision=precision)
        fabric.launch()
        net, seen = make_net(), []
        net.register_forward_hook(lambda *arguments, seen=seen: seen.append(arguments[2].dtype))
        model, optimizer = fabric.setup(net, adam(net))
        fabric.backward(model(my_batch(fabric, 0)[0]).mean() * 1e-3)
        assert 0 < fabric.clip_gradients(model, optimizer, max_norm=1) < 0.1 and seen == [dtype]
        optimizer.step()


def check_refusals_and_checks():
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import BitsandbytesPrecision
    from lightning.fabric.strategies import DeepSpeedStrategy, XLAStrategy

    for name, use in [
        ("DeepSpeed", lambda: Fabric(strategy="deepspeed_stage_2")),
        ("DeepSpeed", DeepSpeedStrategy),
        ("XLA", lambda: Fabric(accelerator="tpu")),
        ("XLA", XLAStrategy),
        ("Bitsandbytes", lambda: BitsandbytesPrecision("nf4")),
    ]:
        with pytest.raises(UsageError, match=f"fabricore does not support {name}"):
            use()
    with pytest.raises(TypeError, match="needs a function"):
        Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn").launch()
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    assert fabric.strategy.collective.transport == "shm" and fabric.all_gather_object(1) == [1, 1]
    with pytest.raises(DesyncError, match="keys"):
        fabric.all_reduce(dict.fromkeys("ab" if fabric.is_global_zero else "ba", 1.0))


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="FSDP needs torch 2.9")
def test_lightnings_behaviour_with_our_sharding_and_checks(tmp_path):
    """These share one launch, because importing Lightning takes each rank several seconds."""

    def work(_):
        warnings.simplefilter("ignore")
        check_same_as_lightning(tmp_path)
        check_sharding(tmp_path)
        check_refusals_and_checks()

    cpu_fabric().launch(work)


@pytest.mark.slow
def test_the_command_runs_a_script_on_all_ranks(tmp_path):
    (tmp_path / "project").mkdir()
    write_script(tmp_path / "project", "from lightning.fabric import Fabric", "beside.py")
    source = """
        import os, sys
        assert "torch" not in sys.modules and __name__ == "__main__"
        os.chdir("project")
        from beside import Fabric

        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        mine = fabric.launch(lambda fabric: (fabric.global_rank, type(fabric).__module__, *sys.argv[1:]))
        fabric.print(fabric.all_gather_object(mine))
        fabric.barrier() if fabric.is_global_zero else fabric.broadcast(1)
    """
    write_script(tmp_path / "project", source)
    done = run_python("-m", "fabricore.compat", "project/script.py", "-m", "a b", cwd=tmp_path, check=False)
    assert str([(rank, "fabricore.compat.fabric", "-m", "a b") for rank in range(2)]) in done.stdout, done.stderr
    assert done.returncode == 1 and "DesyncError" in done.stderr and "script.py:10" in done.stderr


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_names_that_start_fresh_or_forked_ranks_launch_a_function(tmp_path):
    source = """
        import pytest
        from lightning.fabric import Fabric

        def work(fabric):
            return type(fabric).__module__, fabric.all_reduce(1.0, reduce_op="sum").item()

        if __name__ == "__main__":
            for name in ("ddp_fork", "ddp_notebook", "ddp_spawn"):
                with pytest.raises(TypeError, match="needs a function"):
                    Fabric(accelerator="cpu", devices=2, strategy=name).launch()
                print(*Fabric(accelerator="cpu", devices=2, strategy=name).launch(work))
    """
    done = run_python("-m", "fabricore.compat", write_script(tmp_path, source), timeout=280)
    assert done.stdout.splitlines() == ["fabricore.compat.fabric 2.0"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "ddp_find_unused_parameters_true", "dp", "fsdp", "fsdp_cpu_offload"])
@pytest.mark.parametrize("launch", ["fabric.launch(work)", "fabric.launch() or work(fabric)"])
def test_the_names_that_run_the_script_again_launch_in_both_forms(tmp_path, name, launch):
    if "fsdp" in name and torch.__version__ < (2, 9):
        pytest.skip("FSDP needs torch 2.9")
    source = f"""
        from lightning.fabric import Fabric

        def work(fabric):
            fabric.print(fabric.all_reduce(1.0, reduce_op="sum").item())

        fabric = Fabric(accelerator="cpu", devices=1, strategy="auto")
        assert fabric.launch() is None and fabric.launch(lambda fabric: fabric.world_size) == 1
        fabric = Fabric(accelerator="cpu", devices=2, strategy="{name}")
        {launch}
    """
    assert run_python("-m", "fabricore.compat", write_script(tmp_path, source)).stdout.split() == ["2.0"]


@pytest.mark.parametrize(
    ("arguments", "text"), [([], "usage"), (["-m"], "usage"), (["-c", "1"], "usage"), (["litgpt"], "-m litgpt")]
)
def test_bad_commands(arguments, text, capsys):
    assert main(arguments) == 2 and text in capsys.readouterr().err


def test_without_lightning_nothing_is_installed(monkeypatch):
    finders = list(sys.meta_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install lightning"):
        compat.install()
    assert sys.meta_path == finders
