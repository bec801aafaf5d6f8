"""Tune the loader of a small CNN on a folder of JPEGs. Given no folder, it writes its own.

    python examples/image_folder.py [FOLDER]
    autotune tune "examples/image_folder.py:make_loader('FOLDER')" \\
        --step "examples/image_folder.py:make_step()" -o loader.json
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import nn
from torch.utils.data import DataLoader, Dataset

import autotune

CLASSES = 10


def shrink(image):
    return image.resize((96, 72), Image.BILINEAR)


def random_crop(image):
    side = int(min(image.size) * random.uniform(0.6, 1))
    left, top = (random.randint(0, length - side) for length in image.size)
    return image.resize((48, 48), Image.BILINEAR, (left, top, left + side, top + side))


def jitter(image):
    return ImageEnhance.Color(image).enhance(random.uniform(0.6, 1.4))


def to_tensor(image):
    return torch.from_numpy(np.asarray(image, dtype=np.float32) / 255).permute(2, 0, 1)


class Photos(Dataset):
    """Each subfolder is a class."""

    def __init__(self, folder):
        files = sorted(Path(folder).rglob("*"))
        self.files = [file for file in files if file.suffix.lower() in (".jpg", ".jpeg")]
        folders = sorted({file.parent for file in self.files})
        self.labels = {name: number % CLASSES for number, name in enumerate(folders)}
        self.transforms = [shrink, random_crop, jitter, to_tensor]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        with Image.open(self.files[index]) as file:
            image = file.convert("RGB")
        for transform in self.transforms:
            image = transform(image)
        return image, self.labels[self.files[index].parent]


def write_photos(count=2000):
    folder = Path(tempfile.gettempdir(), "loader-autotune-photos")
    for number in range(count):
        file = folder / str(number % CLASSES) / f"{number}.jpg"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng(number).integers(0, 256, (48, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((500, 375), Image.BILINEAR).save(file)
    return folder


def make_loader(folder=None):
    return DataLoader(Photos(folder or write_photos()), batch_size=32, shuffle=True)


def make_step():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(
        *(
            nn.Conv2d(3, 16, 3, 2),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, 2),
            nn.ReLU(),
        ),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES)),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(batch):
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    result = autotune.tune(make_loader(*sys.argv[1:]), make_step(), space="fast", time_budget=60)
    print(result)
    result.config.save("loader.json")
