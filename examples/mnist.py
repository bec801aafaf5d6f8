"""The classic torchvision MNIST recipe, before and after tuning. Needs torchvision.

python examples/mnist.py [FOLDER]     # downloads MNIST unless it is there
"""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import autotune


def epoch_seconds(loader, step):
    start = time.perf_counter()
    for batch in loader:
        step(batch)
    return time.perf_counter() - start


def main(folder="data"):
    transform = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))]
    )
    dataset = datasets.MNIST(folder, train=True, download=True, transform=transform)
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=4)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)).to(
        device
    )
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    result = autotune.tune(loader, step)
    print(result)
    print(f"An epoch before: {epoch_seconds(loader, step):.1f} s")
    print(f"An epoch after:  {epoch_seconds(result.loader, step):.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
