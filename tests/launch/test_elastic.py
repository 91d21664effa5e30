"""`fabricore run --num-nodes 1:4`, on hosts that come and go."""

import contextlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import torch
from namespaces import FIRST_ADDRESS, two_hosts

from support import cpu_fabric, free_port, started, wait_until, write_script

TRAIN = """
    import json, pathlib, time, torch
    from fabricore import Fabric

    def train(fabric, folder, is_paced):
        torch.set_num_threads(1)
        torch.use_deterministic_algorithms(True)
        fabric.seed_everything(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        data = torch.rand(6 * 3000, 3)
        loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(data, 2, shuffle=True))
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        checkpoints = fabric.checkpoints(folder / "run")
        done = checkpoints.restore(state) or 0
        for number, step in enumerate(fabric.steps(loader, micro_batches=3), done + 1):
            optimizer.zero_grad()
            for batch in step:
                fabric.backward((model(batch) - batch.sum(1, keepdim=True)).square().mean())
            optimizer.step()
            if is_paced:
                checkpoints.save(state, number)
                with open(folder / f"steps-{fabric.global_rank}", "a") as file:
                    print(json.dumps([time.time(), fabric.world_size, number]), file=file)
                time.sleep(0.1)
            if fabric.broadcast((folder / "last").exists() and number >= int((folder / "last").read_text())):
                return model.state_dict()

    if __name__ == "__main__":
        fabric, folder = Fabric(), pathlib.Path(__file__).parent
        weights = train(fabric, folder, is_paced=True)
        fabric.save(folder / "weights.pt", {"weights": weights})
"""


def run(script, address, port, *flags):
    options = ["--accelerator=cpu", "--num-nodes=1:4", f"--main-address={address}", f"--main-port={port}", *flags]
    return sys.executable, "-m", "fabricore", "run", *options, script


def kill_host(node):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def node_running(*command, **options):
    with started(*command, stdout=subprocess.DEVNULL, **options) as node:
        try:
            yield node
        finally:
            kill_host(node)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_run_takes_in_a_host_and_outlasts_its_loss(tmp_path):
    def next_step(size):
        """The time and number of the next step that is taken on so many ranks."""
        began, file = time.time(), tmp_path / "steps-0"

        def find():
            assert first.poll() is None, first.stderr.read()
            rows = map(json.loads, file.read_text().split("\n")[:-1]) if file.exists() else ()
            return next(
                ((when - began, number) for when, its_size, number in rows if when > began and its_size == size), None
            )

        return wait_until(find, timeout=100)

    if (ip := shutil.which("ip")) is None:
        pytest.skip("needs ip")
    command = run(script := write_script(tmp_path, TRAIN), FIRST_ADDRESS, 29500)
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts(ip))
        except PermissionError as error:
            pytest.skip(str(error))
        first = stack.enter_context(node_running(*hosts[0], *command))
        next_step(1)
        for loss in ("killed", "cut off"):
            with node_running(*hosts[1], *command):
                next_step(2), next_step(2)
                if loss == "cut off":
                    subprocess.run([*hosts[1], ip, "link", "set", "wire", "down"], check=True)
            seconds, number = next_step(1)
            print(f"From a host being {loss} to the next step: {seconds:.1f} s")
        (tmp_path / "new").write_text(str(number + 20))
        (tmp_path / "new").rename(tmp_path / "last")
        assert first.wait(60) == 0, first.stderr.read()
    (reference := tmp_path / "reference").mkdir()
    shutil.copy(tmp_path / "last", reference)
    expected = cpu_fabric(1).launch(runpy.run_path(str(script))["train"], reference, is_paced=False)
    torch.testing.assert_close(dict(torch.load(tmp_path / "weights.pt")["weights"]), dict(expected), rtol=0, atol=0)


@pytest.mark.slow
def test_a_stranger_is_refused_and_a_script_that_fails_ends_the_job(tmp_path):
    source = """
        import pathlib, time
        from fabricore import Fabric

        fabric, folder = Fabric(), pathlib.Path(__file__).parent
        (folder / f"start {fabric.restart_count}").touch()
        while not (folder / "fail").exists():
            time.sleep(0.05)
        raise SystemExit(7)
    """
    command = run(write_script(tmp_path, source), "127.0.0.1", free_port(), "--max-restarts=1")
    with node_running(*command) as node:
        wait_until((tmp_path / "start 0").exists)
        with node_running(*command, env={**os.environ, "FABRICORE_SECRET": "another"}) as stranger:
            assert "FABRICORE_SECRET" in stranger.communicate(timeout=60)[1] and stranger.returncode == 1
        (tmp_path / "fail").touch()
        assert "rank 0 exited with code 7" in node.communicate(timeout=100)[1] and node.returncode == 1
    assert sorted(path.name for path in tmp_path.glob("start *")) == ["start 0", "start 1"]
