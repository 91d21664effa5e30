"""A whole script with one launch, for the library named on the command line. Lightning's ranks import it again."""

import importlib
import sys

import torch


def make_fabric(library):
    options = {"accelerator": "cpu", "strategy": "ddp_spawn", "devices": 2}
    if library == "lightning.fabric":
        # Otherwise it looks for a cluster, and starts MPI to do so.
        options["plugins"] = [importlib.import_module(f"{library}.plugins.environments").LightningEnvironment()]
    return importlib.import_module(library).Fabric(**options)


def only_a_barrier(fabric):
    fabric.barrier()
    return fabric.world_size


def one_step(fabric):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1.0))
    # The gradients are -1 and -3, so one averaged step ends at 2.
    fabric.backward(model(torch.tensor([-1.0 - 2 * fabric.global_rank])).sum())
    optimizer.step()
    # Without this, a rank of Lightning sometimes aborts as it exits right after the gradients' reduction.
    fabric.barrier()
    return model.weight.item()


def launch(library, function):
    assert make_fabric(library).launch(function) == 2


if __name__ == "__main__":
    from launch_script import launch, one_step, only_a_barrier

    if len(sys.argv) == 2:
        launch(sys.argv[1], only_a_barrier)
    else:
        # Launch again for each line of input, and say when it is done.
        for line in sys.stdin:
            launch(sys.argv[1], {"only_a_barrier": only_a_barrier, "one_step": one_step}[line.strip()])
            print("done", flush=True)
