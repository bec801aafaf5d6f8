"""Whole rows of a compressed HDF5 dataset, in a file that is open for reading."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autotune.fast.calls.answers import Answers


def rows(
    answers: Answers, usual: Callable[..., Any], dataset: Any, key: Any, *given: Any, **named: Any
) -> Any:
    """A slice may be drawn at random, so only a row or all of it is kept."""
    source, is_row = None, type(key) is int or isinstance(key, np.integer)
    is_whole = repr(key) in ("()", repr(slice(None))) if type(key) in (tuple, slice) else key is ...
    if (is_row or is_whole) and not (given or named) and dataset and dataset.compression:
        if (
            (file := dataset.file).mode == "r"
            and file.driver == "sec2"
            and not file.swmr_mode
            and dataset.name
        ):
            source = answers.file(file.id.get_vfd_handle())
            source = source and source.part(len(dataset) if is_row else 1)
    arguments = source and (
        sys.modules["h5py"].__version__,
        dataset.name,
        int(key) if is_row else None,
    )
    return answers.answer("h5py", source, arguments, partial(usual, dataset, key, *given, **named))


CALLS = {"h5py:Dataset.__getitem__": rows}
