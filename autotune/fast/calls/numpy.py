"""A compressed member of an .npz file. Other arrays are read as fast as the store is."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autotune.fast.calls.answers import Answers


def member(answers: Answers, usual: Callable[..., Any], archive: Any, name: object) -> Any:
    source = answers.opened_file(getattr(archive.zip, "fp", None))
    source = source and source.part(len(archive.files))
    return answers.answer("np.load", source, (np.__version__, name), partial(usual, archive, name))


CALLS = {"numpy.lib.npyio:NpzFile.__getitem__": member}
