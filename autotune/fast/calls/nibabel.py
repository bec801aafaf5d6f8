"""The voxels of a compressed volume, before NiBabel scales them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.fast.calls.answers import Answers, packed_array

_COMPRESSED = (".gz", ".mgz", ".bz2", ".zst")  # other files are mapped


def voxels(answers: Answers, usual: Callable[..., Any], proxy: Any, slicer: object) -> Any:
    """A proxy that holds its file open goes on reading it when another has taken its name."""
    file, is_whole = proxy.file_like, slicer is ... or (type(slicer) is tuple and not slicer)
    is_known = type(file) is str and file.endswith(_COMPRESSED) and not proxy._persist_opener
    layout = proxy.shape, proxy.dtype.str, proxy.offset, proxy.order
    return answers.answer(
        "nibabel",
        answers.file(file) if is_whole and is_known and proxy.order == "F" else None,
        (sys.modules["nibabel"].__version__, repr(layout)),
        partial(usual, proxy, slicer),
        lambda array: packed_array(array.T),
        lambda array, _: array.T,
    )


CALLS = {"nibabel.arrayproxy:ArrayProxy._get_unscaled": voxels}
