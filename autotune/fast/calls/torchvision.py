"""torchvision's decoders, on the CPU."""

from __future__ import annotations

import enum
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from autotune.fast.calls.answers import Answers, Packed, content
from autotune.loaders.torch_internals import is_plain_tensor
from autotune.state.values import as_array, tensor_of


def _decoding(
    name: str, answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any
) -> Any:
    source, first = None, given[0] if given else None
    if isinstance(first, str | os.PathLike):
        source = answers.file(first)
    elif is_plain_tensor(first) and given[0].is_contiguous() and given[0].numel():
        source = content(as_array(given[0]))
    options = [v.name if isinstance(v, enum.Enum) else v for v in (*given[1:], *named.values())]
    arguments = sys.modules["torchvision"].__version__, options, list(named)
    return answers.answer(name, source, arguments, partial(usual, *given, **named), _pack, _unpack)


def _pack(image: Any) -> Packed | None:
    """Its channels usually lie last in memory."""
    if not is_plain_tensor(image) or image.untyped_storage().nbytes() != image.nbytes:
        return None
    return as_array(image.as_strided((image.numel(),), (1,))), (image.shape, image.stride())


def _unpack(array: np.ndarray, layout: Any) -> torch.Tensor:
    return tensor_of(array).as_strided_(*layout)


CALLS = {
    f"torchvision.io:{name}": partial(_decoding, name)
    for name in ("read_image", "decode_image", "decode_jpeg", "decode_png", "decode_webp")
}
