"""Runs a public training script with a sleep in place of its GPU.

    python without_gpu.py PROGRAM script.py ARGUMENTS

The models are tiny, and their first layer sleeps. With INPUTS set to a file, that layer also logs a
digest of each input there. The scripts and their loaders are not touched.
"""

from __future__ import annotations

import hashlib
import os
import runpy
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn


def on_the_gpu(inputs: torch.Tensor, seconds: float) -> None:
    """`seconds` are for a sample in training. Without gradients it takes a third."""
    time.sleep(len(inputs) * seconds / (1 if torch.is_grad_enabled() else 3))
    if log := os.environ.get("INPUTS"):
        with open(log, "a") as file:
            print(hashlib.sha1(inputs.detach().contiguous().numpy()).hexdigest(), file=file)


def images(seconds: float = 0.0006) -> None:
    """The first convolution cuts patches. It takes one pixel of each, to spare the cores."""
    usual = nn.Conv2d.forward

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        if self.in_channels != 3:
            return usual(self, input)
        on_the_gpu(input, seconds)
        corners = input[..., :: self.stride[0], :: self.stride[1]].contiguous()
        return nn.functional.conv2d(corners, self.weight[..., :1, :1], self.bias)

    nn.Conv2d.forward = forward  # type: ignore[method-assign]


def lightning() -> None:
    """Its layers are narrowed on the command line."""
    usual = nn.Linear.forward

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        if self.in_features == 28 * 28:
            on_the_gpu(input, 0.00002)
        return usual(self, input)

    nn.Linear.forward = forward  # type: ignore[method-assign]


def vision() -> None:
    from torchvision.models._api import register_model

    @register_model()
    def tiny(weights: None, num_classes: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(3, 8, 32, 32), nn.Flatten(), nn.Linear(392, num_classes))

    images()


def open_clip() -> None:
    import open_clip

    open_clip.add_model_config(Path("tiny.json"))
    images()


def transformers() -> None:
    """The script's metric would come from the hub."""
    import evaluate

    class Accuracy:
        def compute(self, predictions: Any, references: Any) -> dict[str, float]:
            return {"accuracy": float((predictions == references).mean())}

    evaluate.load = lambda name, **options: Accuracy()
    images()


def speech() -> None:
    """The recipe names its model and asks for GPUs. soundfile decodes its files."""
    import pytorch_lightning
    import soundfile
    import torchaudio

    class Tiny(nn.Linear):
        def forward(self, features: torch.Tensor, lengths: Any, *targets: Any) -> Any:
            on_the_gpu(features, 0.004)
            return super().forward(features[:, 0]), lengths, None, None

    def load(path: str) -> tuple[torch.Tensor, int]:
        wave, rate = soundfile.read(path, dtype="float32", always_2d=True)
        return torch.from_numpy(wave).t(), rate

    def trainer(usual: Any, accelerator: str, **options: Any) -> Any:
        return usual(accelerator="cpu", **options)

    def scheduler(self: Any, optimizer: Any, last_epoch: int, verbose: bool) -> None:
        torch.optim.lr_scheduler.LRScheduler.__init__(self, optimizer, last_epoch)

    torch.optim.lr_scheduler._LRScheduler.__init__ = scheduler  # torch has dropped `verbose`
    torchaudio.load = load
    models: Any = SimpleNamespace(conformer_rnnt_base=lambda: Tiny(80, 1))
    sys.modules["torchaudio.prototype.models"] = models
    torchaudio.transforms.RNNTLoss = lambda reduction: lambda output, *rest: output.square().sum()
    pytorch_lightning.Trainer = partial(trainer, pytorch_lightning.Trainer)


PREPARE = {
    "timm": images,
    "transformers": transformers,
    "open_clip": open_clip,
    "vision": vision,
    "ultralytics": partial(images, 0.002),
    "lightning": lightning,
    "speech": speech,
}

if __name__ == "__main__":
    program, *sys.argv = sys.argv[1:]
    is_file = sys.argv[0].endswith(".py")
    sys.path[0] = str(Path(sys.argv[0]).parent) if is_file else os.getcwd()
    torch.set_num_threads(1)  # a GPU's step leaves the cores free
    torch.manual_seed(0)  # not every script seeds
    PREPARE[program]()
    if is_file:
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
