"""Train a U-Net on one photograph that is cut into a strip for each rank, and draw the result.

The network sees the picture in noisy grey, and learns to find the flower. The target mask is not drawn by anyone: it
is where the colour picture is much more red than blue. The picture is scikit-learn's `flower.jpg`
(https://www.flickr.com/photos/vultilion/6056698931/), under CC BY 2.0, which that package attributes to danielbuechele.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

from fabricore import Fabric


def block(inputs, outputs):
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU(inplace=True)),
        *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU(inplace=True)),
    )


class UNet(nn.Module):
    """Nothing in here knows about strips."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(1, 8), block(8, 16)])
        self.bottom = block(16, 32)
        self.up = nn.ModuleList([block(32 + 16, 16), block(16 + 8, 8)])
        self.classify = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(layer(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for layer, skip in zip(self.up, reversed(skips), strict=True):
            x = layer(torch.cat([skip, F.interpolate(x, size=skip.shape[2:], mode="bilinear")], dim=1))
        return self.classify(x)


def train(fabric, image, mask, steps):
    torch.manual_seed(0)
    model = UNet()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    image, mask = fabric.strategy.shard((image, mask))

    for step in range(1, steps + 1):
        loss = F.cross_entropy(model(image), mask)
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
        if step % 10 == 0:
            fabric.print(f"step {step}: loss {loss:.4f}")

    with torch.no_grad():
        prediction = model.eval()(image).argmax(dim=1)
    overlap = (prediction & mask).sum() / (prediction | mask).sum()
    return fabric.gather_all_tensors(image.to_local()), prediction.full_tensor(), overlap.item()


def load_picture(shrink):
    from sklearn.datasets import load_sample_image

    colour = F.avg_pool2d(torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 255, shrink)
    grey = colour.mean(dim=1, keepdim=True)
    noise = torch.randn(grey.shape, generator=torch.Generator().manual_seed(0))
    return grey + 0.15 * noise, (colour[:, 0] - colour[:, 2] > 0.15).long()


def draw(path, image, strips, prediction):
    from matplotlib.figure import Figure

    left, middle, right = Figure(figsize=(12, 3), layout="constrained").subfigures(1, 3)
    widths = [max(strip.size(-1), 1) for strip in strips]
    panels = [("input", left.subplots(), image), ("prediction", right.subplots(), prediction)]
    for rank, axes in enumerate(middle.subplots(1, len(strips), width_ratios=widths, squeeze=False)[0]):
        panels.append((f"rank {rank}", axes, strips[rank]))
    for title, axes, values in panels:
        axes.imshow(values.flatten(0, -2).numpy(), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    left.figure.savefig(path, dpi=100)


def main(devices=4, steps=60, shrink=2, out="segmentation.png"):
    image, mask = load_picture(shrink)
    fabric = Fabric(accelerator="cpu", strategy="spatial", devices=devices)
    strips, prediction, overlap = fabric.launch(train, image, mask, steps)
    draw(out, image, strips, prediction)
    print(f"intersection over union on the training picture: {overlap:.3f}\nsaved {out}")
    return overlap


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--shrink", type=int, default=2, help="how many times smaller to make the picture")
    parser.add_argument("--out", default="segmentation.png")
    main(**vars(parser.parse_args()))
