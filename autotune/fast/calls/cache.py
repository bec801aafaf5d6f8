"""The calls that are answered. To add a library, give it a file with `CALLS`, and list it here."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import partial

from autotune.fast.calls import h5py, numpy, opencv, pillow, scipy, soundfile, torchvision
from autotune.fast.calls.answers import Answers
from autotune.loaders.patches import Patch, Slot
from autotune.state.file_events import patches_for

_CALLS: dict[str, Callable[..., object]] = {
    path: answer
    for library in (h5py, numpy, opencv, pillow, scipy, soundfile, torchvision)
    for path, answer in library.CALLS.items()
}


def call_patches(answers: Answers, aliases: list[Slot]) -> list[Patch]:
    """For the libraries that the program has imported."""
    if "PIL.Image" in sys.modules:
        importlib.import_module("PIL.ImageFile")  # the first read would, too late for its batch
    return [
        patch
        for path, answer in _CALLS.items()
        for patch in patches_for((path,), partial(answer, answers), aliases)
    ]
