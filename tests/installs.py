"""Install the wheel, the sdist and the git URL into a new environment, and run the main job outside the checkout."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

JOB = """
import importlib.metadata, sys, torch
import fabricore
from fabricore import Fabric

def work(fabric):
    model = fabric.setup(torch.nn.Linear(1, 1))
    fabric.backward(model(torch.tensor([float(fabric.global_rank)])).sum())
    return fabric.all_gather_object(model.weight.grad.item())

assert Fabric(accelerator="cpu", strategy="ddp", devices=2).launch(work) == [0.5, 0.5]
assert fabricore.__file__.startswith(sys.prefix), fabricore.__file__
for name in set(dir(fabricore)) - {"testing"}:
    getattr(fabricore, name)
files = importlib.metadata.files("fabricore")
assert {file.parts[0] for file in files if "dist-info" not in file.parts[0]} == {"fabricore", ".."}
assert any(file.name == "py.typed" for file in files)
"""


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*command):
            subprocess.run(command, cwd=folder, check=True)

        # Here git leaves a text file in place of the link, as it does on Windows.
        run("git", "clone", "--quiet", "--config", "core.symlinks=false", ROOT, "without-link")
        run(sys.executable, "-m", "build", "--quiet", "--no-isolation", "--wheel", "--outdir", "dist", "without-link")
        run(sys.executable, "-m", "build", "--quiet", "--no-isolation", "--sdist", "--outdir", "dist", ROOT)
        run(sys.executable, "-m", "venv", "env")
        python = [folder / "env/bin/python", "-I"]
        for source in (*sorted((folder / "dist").iterdir()), f"git+{ROOT.as_uri()}"):
            # Only the declared dependencies carry over from one to the next.
            run(*python, "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", source)
            run(*python, "-c", JOB)
            run(folder / "env/bin/fabricore", "--version")
            run(*python, "-m", "pip", "uninstall", "--quiet", "--yes", "fabricore")
            print(f"{source}: ok", flush=True)


if __name__ == "__main__":
    main()
