"""The calls that are answered. To add a library, give it a file with `CALLS`, and list it here."""

from __future__ import annotations

import importlib
import inspect
import re
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from autotune.fast.calls import (
    h5py,
    librosa,
    nibabel,
    numpy,
    opencv,
    pillow,
    scipy,
    soundfile,
    tifffile,
    torchaudio,
    torchvision,
)
from autotune.fast.calls.answers import Answers
from autotune.loaders.patches import Patch, Slot, original_of
from autotune.state.file_events import patches_for

_IMAGES = nibabel, opencv, pillow, tifffile, torchvision
_CALLS: dict[str, Callable[..., object]] = {
    path: answer
    for library in (*_IMAGES, h5py, numpy, librosa, scipy, soundfile, torchaudio)
    for path, answer in library.CALLS.items()
}


def call_patches(answers: Answers, aliases: list[Slot]) -> list[Patch]:
    """For the libraries that the program has imported."""
    if "PIL.Image" in sys.modules:
        importlib.import_module("PIL.ImageFile")  # the first read would, too late for its batch
    return [
        patch
        for path, answer in _CALLS.items()
        for patch in patches_for((path,), partial(_while_open, answer, answers), aliases)
        if _is_the_librarys(original_of(patch[0].get()), path)
    ]


def _while_open(
    answer: Callable[..., object], answers: Answers, usual: Any, /, *given: object, **named: object
) -> object:
    """A read may keep a function, for the loop to call."""
    return answer(answers, usual, *given, **named) if answers.is_open else usual(*given, **named)


def _is_the_librarys(function: object, path: str) -> bool:
    """A program may have put a function of its own in that place."""
    if type(function) is not FunctionType:
        return inspect.isroutine(function)
    return function.__globals__.get("__name__", "").partition(".")[0] == re.split("[.:]", path)[0]
