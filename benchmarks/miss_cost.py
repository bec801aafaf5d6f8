"""What a miss and a hit of the call cache cost beside the library's own call.

python benchmarks/miss_cost.py [ROUNDS]
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import cv2
import numpy as np
import torchvision
from field_jobs import photos
from PIL import Image
from torch.utils.data import DataLoader

from autotune.fast.calls.store_files import private_store
from autotune.fast.library_stage import LibraryStage

BATCH = 32
READS: dict[str, Callable[[Path], object]] = {
    "Pillow, cropped": lambda file: Image.open(file).convert("RGB").crop((0, 0, 224, 224)),
    "Pillow, as an array": lambda file: np.asarray(Image.open(file)),
    "Pillow, shrunk": lambda file: Image.open(file).convert("RGB").resize((224, 168)),
    "OpenCV": lambda file: cv2.imread(str(file)),
    "torchvision": lambda file: torchvision.io.decode_image(str(file)),
}


def seconds(
    read: Callable[[Path], object], files: list[Path], around: AbstractContextManager[object]
) -> float:
    began = time.perf_counter()
    with around:
        for file in files:
            read(file)
    return time.perf_counter() - began


def one_round(read: Callable[[Path], object], files: list[Path]) -> list[float]:
    """For a file: the call, a miss and a hit. They take turns batch by batch."""
    stage, loader = LibraryStage(private_store(2**32), False), DataLoader(files)
    batches = [files[first : first + BATCH] for first in range(0, len(files), BATCH)]
    times = [
        [seconds(read, batch, way) for way in (nullcontext(), stage.opened(loader))]
        for batch in batches
    ]
    hits = sum(seconds(read, batch, stage.opened(loader)) for batch in batches)
    return [total / len(files) for total in (*np.sum(times, 0), hits)]


if __name__ == "__main__":
    files = photos(1280, (500, 375))
    for name, read in READS.items():
        rounds = [one_round(read, files) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 5)]
        call, miss, hit = map(statistics.median, zip(*rounds, strict=True))
        worst = max(one[1] / one[0] for one in rounds)
        print(
            f"{name:20} call {1e6 * call:5.0f} us, miss {miss / call - 1:+4.0%}"
            f" (at worst {worst - 1:+4.0%}), hit {1e6 * hit:4.0f} us"
        )
