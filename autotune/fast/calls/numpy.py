"""A compressed member of an .npz file. Other arrays are read as fast as the store is."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autotune.fast.calls.answers import Answers


def member(answers: Answers, usual: Callable[..., Any], archive: Any, name: object) -> Any:
    file, source = getattr(archive.zip, "fp", None), None
    if type(file) is io.BufferedReader and not file.closed:
        source = answers.file(file.fileno())
        source = source and source.part(len(archive.files))
    return answers.answer("np.load", source, (np.__version__, name), partial(usual, archive, name))


CALLS = {"numpy.lib.npyio:NpzFile.__getitem__": member}
