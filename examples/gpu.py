"""Tune pinning and the batch size too, for a mixed-precision step. Without a GPU it uses the CPU.

python examples/gpu.py [FOLDER]
"""

import sys

import torch
from image_folder import CLASSES, make_loader
from torch import nn

import autotune

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES)),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(device, enabled=device == "cuda")

    def step(batch):
        # non_blocking lets the copy of a pinned batch overlap with the step before it.
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        with torch.autocast(device, enabled=device == "cuda"):
            loss = nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    result = autotune.tune(make_loader(*sys.argv[1:]), step, space={"batch_size": "auto"})
    print(result)
    for batch in result.loader:  # the model, optimizer and scaler are as they were
        step(batch)
