"""Train a digit classifier on two ranks, then gather every held-out prediction for an exact report.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI).
"""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from fabricore import Fabric

EPOCHS, BATCH_SIZE = 30, 64


@dataclass
class Prediction:
    index: int
    label: int
    predicted: int
    confidence: float


def train_and_evaluate(fabric, train_images, train_labels, test_images, test_labels):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=3e-3))

    for epoch in range(1, EPOCHS + 1):
        # Every rank draws the same full batches, and takes its share of each.
        for batch in torch.randperm(len(train_labels)).split(BATCH_SIZE)[:-1]:
            mine = batch[fabric.global_rank :: fabric.world_size]
            loss = nn.functional.cross_entropy(model(train_images[mine]), train_labels[mine])
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
        if epoch % 10 == 0:
            fabric.print(f"epoch {epoch}: loss {fabric.all_reduce(loss):.4f}")

    # The shares may differ in length, so no sample is dropped or counted twice.
    mine = list(range(fabric.global_rank, len(test_labels), fabric.world_size))
    with torch.no_grad():
        confidences, guesses = model(test_images[mine]).softmax(dim=1).max(dim=1)
    records = list(map(Prediction, mine, test_labels[mine].tolist(), guesses.tolist(), confidences.tolist()))
    return [record for share in fabric.all_gather_object(records) for record in share]


def load_data():
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images.astype("float32") / 16, labels, test_size=449, random_state=0, stratify=labels)
    train_images, test_images, train_labels, test_labels = map(torch.from_numpy, split)
    return train_images, train_labels, test_images, test_labels


def main():
    predictions = Fabric(accelerator="cpu", strategy="ddp", devices=2).launch(train_and_evaluate, *load_data())
    mistakes = sorted((p for p in predictions if p.predicted != p.label), key=lambda p: -p.confidence)
    correct = len(predictions) - len(mistakes)
    print(f"Held-out accuracy: {correct}/{len(predictions)} = {correct / len(predictions):.4f}")
    print("Worst mistakes:")
    for p in mistakes[:5]:
        print(f"  sample {p.index}: a {p.label} read as {p.predicted}, with confidence {p.confidence:.2f}")


if __name__ == "__main__":
    main()
