"""A run that a scheduler may stop at any time. Started again, it goes on, and ends with the bits of an unbroken one.

python preemptible.py runs/sines --devices 2     # stop it with `kill`, and run the same line again
sbatch preemptible.sbatch
"""

import argparse
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fabricore import Fabric

NOT_FINISHED = 75  # The exit code at which the batch script puts the job back in the queue.


def train(fabric, folder, steps, save_every=100, after_step=lambda step: None):
    """Returns the trained model, or `None` if the run was told to stop."""
    # From here on SIGTERM and SIGUSR1 only set a flag, also in the loader's workers.
    fabric.should_stop()
    fabric.seed_everything(0, verbose=False)
    inputs = torch.rand(2048, 8)
    data = TensorDataset(inputs, (6 * inputs).sin().sum(1, keepdim=True))
    loader = fabric.setup_dataloaders(DataLoader(data, batch_size=32, shuffle=True))
    model = nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Dropout(0.05), nn.Linear(128, 1))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=3e-3))

    state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": fabric.rng}
    checkpoints = fabric.checkpoints(folder, keep=2)
    step = checkpoints.restore(state) or 0
    while step < steps:
        for x, y in loader:
            optimizer.zero_grad()
            fabric.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            step += 1
            after_step(step)
            stop = fabric.should_stop()
            if stop or step % save_every == 0 or step == steps:
                # This returns once the state is copied. The end of the launch waits for the last one.
                checkpoints.save(state, step)
            if step == steps:
                break
            if stop:
                fabric.print(f"Stopped after step {step}.")
                return None
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--devices", type=int, help="leave it out under srun or torchrun")
    arguments = parser.parse_args()
    fabric = Fabric(devices=arguments.devices or "auto")
    if fabric.launch(train, arguments.folder, arguments.steps) is None:
        sys.exit(NOT_FINISHED)
    fabric.print("Finished.")


if __name__ == "__main__":
    main()
