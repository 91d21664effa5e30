"""Launching two ranks. Each library lives in a process of its own, whose main script imports nothing else."""

import contextlib
import functools
import multiprocessing
import random
import subprocess
import time
import timeit
import venv
from pathlib import Path

from fabricore import Fabric, shutdown
from harness import Row, interleave, rows_against

LIBRARIES = {"fabricore": "fabricore", "Lightning Fabric": "lightning.fabric"}
ROOT = Path(__file__).parents[2]


def lean_script():
    """The command of the script, in an environment with only the two libraries. Lightning imports what it finds."""
    folder = ROOT / "build/lean"
    if not (folder / "ready").exists():
        venv.create(folder, clear=True, with_pip=True)
        install = ["install", "--quiet", "--constraint", ROOT / "constraints.txt", "--editable", f"{ROOT}[compat]"]
        subprocess.run([folder / "bin/python", "-m", "pip", *install], check=True, capture_output=True)
        (folder / "ready").touch()
    return [folder / "bin/python", Path(__file__).with_name("launch_script.py")]


def launch_in(caller, function):
    print(function, file=caller.stdin, flush=True)
    assert caller.stdout.readline() == "done\n", f"{function} failed in {caller.args}"


def empty_runs():
    """A run on two lasting ranks, against a call on each of two idle workers of Python's own pool.

    The target is 2 ms, which is about 4.5 times what the pool takes.
    """
    with (
        multiprocessing.get_context("spawn").Pool(2) as pool,
        Fabric(accelerator="cpu", devices=2).start() as ranks,
    ):
        contenders = {
            "fabricore": functools.partial(ranks.run, lambda fabric: None),
            "multiprocessing.Pool": functools.partial(pool.map, abs, [0, 1], 1),
        }
        samples = interleave(contenders, together=False)
    return rows_against("Empty run on lasting ranks", samples, {"multiprocessing.Pool": 4.5}, at_most=True)


def warm_imports():
    """Three launches in a row, of which the first starts the fork server."""

    def make_a_model(fabric):
        from transformers import GPT2Config, GPT2LMHeadModel

        GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8, bos_token_id=0, eos_token_id=0))

    samples = []
    for _ in range(3):
        shutdown()
        fabric = Fabric(accelerator="cpu", devices=2)
        samples.append([timeit.timeit(functools.partial(fabric.launch, make_a_model), number=1) for _ in range(3)])
    shutdown()
    first, second, third = map(list, zip(*samples, strict=True))
    return [
        Row("Second launch that imports a transformers model", "the first", second, first, 1, at_most=True),
        Row("Third launch that imports a transformers model", "the first", third, first, 10),
    ]


def uneven_items():
    """No split can be better than half of the time for each rank."""
    draw = random.Random(0)
    costs = [min(draw.paretovariate(1.1) / 200, 0.3) for _ in range(150)]
    with Fabric(accelerator="cpu", devices=2).start() as ranks:
        samples = interleave({"map": lambda: list(ranks.map(lambda _, cost: time.sleep(cost), costs))}, 3, seconds=0)
    best = [sum(costs) / 2]
    return [Row("`map` over 150 items of 5 to 300 ms", "the best split", samples["map"], best, 1.1, True)]


def measure():
    script = lean_script()
    rows = warm_imports()
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        callers = {
            name: stack.enter_context(subprocess.Popen([*script, library, "repeatedly"], **pipes))
            for name, library in LIBRARIES.items()
        }
        for work, function, target in [
            ("Repeat launch, barrier only", "only_a_barrier", 80),
            ("Repeat launch with an optimizer and a DDP step", "one_step", 15),
        ]:
            contenders = {name: functools.partial(launch_in, caller, function) for name, caller in callers.items()}
            rows += rows_against(work, interleave(contenders, 7, seconds=0), {"Lightning Fabric": target})
    rows += empty_runs() + uneven_items()
    scripts = {
        name: functools.partial(subprocess.run, [*script, library], check=True, capture_output=True)
        for name, library in LIBRARIES.items()
    }
    return rows + rows_against(
        "Whole script with one launch", interleave(scripts, 5, seconds=0), {"Lightning Fabric": 1.8}
    )
