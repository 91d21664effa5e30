"""Launches, `%%ranks` and breakpoints in a real Jupyter kernel."""

import json
import sys
from dataclasses import dataclass, field

import pytest
from jupyter_client.manager import KernelManager

from support import ROOT, is_alive, wait_until

pytestmark = pytest.mark.slow


@dataclass
class Output:
    # Streams, results and displayed objects as text, in their order.
    text: str = ""
    error: str = ""
    bundles: list = field(default_factory=list)
    prompts: list = field(default_factory=list)


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "kernel"), connection_file=str(folder / "k.json"))
        self.manager.start_kernel(cwd=folder)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, interrupt_at=None, answers=None, fails=False):
        output, remaining = Output(), list(answers or ())

        def collect(message):
            content = message["content"]
            output.text += content.get("text", "") + content.get("data", {}).get("text/plain", "")
            output.error += "\n".join(content.get("traceback", ()))
            output.bundles += [content["data"]] if "data" in content else []
            if interrupt_at is not None and interrupt_at in content.get("text", ""):
                self.manager.interrupt_kernel()

        def answer(message):
            output.prompts.append(message["content"]["prompt"])
            if remaining:
                self.client.input(remaining.pop(0))
            else:
                self.manager.interrupt_kernel()

        options = {"output_hook": collect, "stdin_hook": answer, "allow_stdin": answers is not None}
        reply = self.client.execute_interactive(code, timeout=60, stop_on_error=False, **options)
        assert (reply["content"]["status"] == "error") == fails, output
        return output

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("notebook"))
    try:
        notebook.run("%load_ext fabricore\nimport os, threading, torch\nfrom fabricore import Fabric")
        yield notebook
        notebook.run('last = Fabric(accelerator="cpu", devices=2).start()')
        pids = json.loads(notebook.run("last.run_all(lambda fabric: os.getpid())").text)
    finally:
        notebook.close()
    wait_until(lambda: not any(map(is_alive, pids)), timeout=10)


def test_the_example_keeps_its_model_through_an_interrupt(notebook):
    cells = json.loads((ROOT / "docs/examples/notebook.ipynb").read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    *_, trained, plot, is_better, returned = [
        notebook.run(source, interrupt_at="step 300", fails="while True" in source) for source in sources
    ]
    assert "KeyboardInterrupt" in trained.error and "only some ranks" not in trained.text
    assert ["image/png" in bundle for bundle in plot.bundles] == [True]
    assert (is_better.text, returned.text) == ("True", "Sequential 2\n")


def test_a_launch_from_a_notebook(notebook):
    notebook.run('fabric = Fabric(accelerator="cpu", devices=2)')
    for width in (1, 2):
        notebook.run(f"class Net(torch.nn.Linear):\n    def __init__(self): super().__init__(1, {width})")
        made = notebook.run("net = fabric.launch(lambda fabric: Net())\ntype(net) is Net, net.out_features")
        assert made.text == f"(True, {width})"
    endless = "fabric.launch(lambda fabric: (fabric.print('started'), threading.Event().wait()))"
    assert "KeyboardInterrupt" in notebook.run(endless, interrupt_at="started", fails=True).error
    source = "import inspect\ndef show(fabric): fabric.is_global_zero and display(inspect.getsource(show))"
    assert "def show" in notebook.run(f"{source}\nfabric.launch(show)").bundles[0]["text/plain"]
    assert "launch(fn)" in notebook.run("fabric.launch()", fails=True).error


def test_cells_share_variables_with_each_other_and_read_the_notebooks(notebook):
    def on_ranks(cell, **options):
        return notebook.run(f"%%ranks\n{cell}", **options)

    notebook.run('fabric = Fabric(accelerator="cpu", devices=2)\nx, scale, seen, lock = -1, 2, [], threading.Lock()')
    assert on_ranks("x = fabric.global_rank\nseen.append(scale)\nx").text.endswith("rank 0:\n0rank 1:\n1")
    notebook.run("x, scale = -2, 3\ndef total(): return fabric.all_reduce(x * scale, reduce_op='sum').item()")
    assert on_ranks("seen.append(scale)\ntotal(), seen").text == "(3, [2, 3])"
    assert notebook.run("x, seen").text == "(-2, [])"
    assert "`lock` cannot be pickled" in on_ranks("lock", fails=True).error
    failed = on_ranks("x += 10\nif fabric.global_rank: {}['key']\nfabric.barrier()", fails=True)
    assert "KeyError" in failed.error and "rank 1" in failed.error and "{}['key']" in failed.error
    assert on_ranks("%time y = fabric.all_gather_object(x)\ny;").bundles == []
    table = on_ranks(
        "import pandas\nif fabric.global_rank: print('before'); display(pandas.DataFrame(y)); print('after')"
    )
    assert "<td>11</td>" in table.bundles[0]["text/html"]
    assert table.text.startswith("before\n") and table.text.endswith("after\n")
    assert "state is gone" in on_ranks("os._exit(3)", fails=True).error
    assert on_ranks("x").text.endswith("earlier ones.\n-2")
    assert "number of ranks" in notebook.run("%%ranks scale\nx", fails=True).error
    assert notebook.run("%%ranks 3\nfabric.world_size").text.endswith("3")


def test_a_breakpoint_opens_an_input_box(notebook):
    notebook.run('fabric = Fabric(accelerator="cpu", devices=2)')
    work = "def work(fabric):\n    mine = fabric.global_rank + 40\n    if mine == 41: breakpoint()\n    return mine"
    output = notebook.run(f"{work}\nfabric.launch_all(work)", answers=["p mine + 1", "mine = 7", "c"])
    assert output.prompts == ["[rank 1] (Pdb) "] * 3
    # Since Python 3.13, pdb stops at the breakpoint's own line.
    line = "if mine == 41: breakpoint()" if sys.version_info >= (3, 13) else "return mine"
    assert f"-> {line}\n42\n" in output.text and output.text.endswith("[40, 7]")
    assert "no terminal" in notebook.run("fabric.launch(work)", fails=True).error
    cell = "%%ranks\nkept = 5\nif fabric.global_rank: breakpoint()\nfabric.barrier()"
    assert "Error" not in notebook.run(cell, answers=["q"], fails=True).error
    assert "KeyboardInterrupt" in notebook.run(cell, answers=[], fails=True).error
    assert notebook.run("%%ranks\nfabric.all_gather_object(kept)").text == "[5, 5]"
